"""Full-batch gradient descent, which reads the rows once and iterates on their moments."""

from functools import partial
from typing import NamedTuple

from ..algebra.sums import sums_bytes
from ..core.backends import kernels_for
from ..inputs.spec import Inputs, Spec
from ..kernels.training import Policy
from ..results.fit import Fit
from .histories import Histories
from .options import Rates, untracked
from .runs import ChunkRuns, Course, Ranges

_TOL = 1e-8
_FIRST_RANGE = {None: 1024, "auto": 256, "full": 32}  # iterations; a history is allocated for all of them
_DRAWN_LOSSES = 1 << 21  # what history="auto" keeps of a whole call
_FEWEST_DRAWN = 8  # iterations
_RANGE_WORK = 1 << 32  # multiplications for one run: a few seconds


class Descent(NamedTuple):
    """The options of `fit_gd`."""

    rates: Rates
    tol: float | None
    max_iter: int
    standardize: bool
    history: str | None

    def fit(self, inputs: Inputs, spec: Spec) -> Fit:
        problems, init = untracked(inputs, spec, self.standardize)
        n_rates, tol = len(self.rates.values), _TOL if self.tol is None else self.tol
        width, n_runs = problems.rows.n_features + 1, max(1, problems.rows.n_items * n_rates)
        recorded = {"auto": max(_FEWEST_DRAWN, _DRAWN_LOSSES // n_runs), "full": self.max_iter, None: 0}
        longest, dtype = _RANGE_WORK // (width + 8) ** 2, problems.output.dtype
        ranges = Ranges(self.max_iter, _FIRST_RANGE[self.history], longest, 1, recorded[self.history], dtype)
        policy = Policy(
            intercept=problems.intercept,
            standardize=self.standardize,
            has_moments=True,
            has_forms=True,
            has_init=init is not None,
            weighted=problems.rows.weights is not None,
            automatic=self.rates.automatic,
            full_batch=True,
            until_close=self.tol is None,
            must_converge=True,
            must_settle=True,
        )

        def descend(runs: ChunkRuns) -> None:
            runs.prepare_from_moments(problems.device, may_wait=runs.rows.y.is_cpu)
            job, kernels = runs.job, kernels_for(runs.rows.device)
            runs.follow(ranges, None, partial(kernels.descend, job.forms, job.terms, job.tols, runs.progress))

        scratch = 4 * sums_bytes(problems.rows) + 96 * width * n_rates
        histories = Histories(
            Course(problems, init, self.rates, policy, tol, self.max_iter), self.history, None
        )
        return histories.fit("gd", descend, item_bytes=scratch, passes=4, streams_rows=True)
