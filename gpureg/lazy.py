"""The door through which fit functions hand Dask collections over, without importing Dask."""

from collections.abc import Callable
from typing import Any

from .core.arrays import Array, is_lazy
from .core.extras import require
from .results.fit import Fit


def any_lazy(*values: Array) -> bool:
    return any(is_lazy(value) for value in values if value is not None)


def fit_lazy(function: Callable[..., Fit], arguments: dict[str, Any]) -> Fit:
    """`function(**arguments)` on the current Dask scheduler."""
    require("dask.array", "dask")
    from .cluster.blocks import fit_blocks

    return fit_blocks(function, dict(arguments))
