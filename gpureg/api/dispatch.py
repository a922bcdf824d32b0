"""Running a solver here, or on Dask if its inputs lie there."""

from collections.abc import Callable

from ..core.arrays import is_lazy
from ..core.extras import require
from ..core.tracing import untraced
from ..inputs.spec import Inputs, Spec
from ..results.fit import Fit


@untraced
def run(solver: Callable[[Inputs, Spec], Fit], inputs: Inputs, spec: Spec) -> Fit:
    if not any(
        map(is_lazy, (inputs.X, inputs.y, inputs.weights, inputs.groups, inputs.order, inputs.exposure))
    ):
        return solver(inputs, spec)
    require("dask.array", "dask")
    from ..cluster.blocks import fit_blocks

    return fit_blocks(solver, inputs, spec)
