"""Cross-validation: each problem's loss at every penalty of a grid, and its fit at the best."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..algebra import folds as by_moments
from ..algebra.blocks import has_one_design
from ..algebra.data import Data
from ..algebra.held_out import Validation
from ..algebra.local import LocalData
from ..algebra.sums import sums_bytes
from ..core.arrays import quiet, unexpanded
from ..core.chunks import map_items
from ..core.operators import records_gradients
from ..core.records import mapped
from ..inputs.problems import Problems, problems_of
from ..inputs.shapes import check_width
from ..inputs.spec import Inputs, Spec
from ..kernels.records import Rule, Solution, Sums
from ..kernels.rows import Rows
from ..kernels.rules import ILL_CONDITIONED, MAX_FEATURES, NOT_CONVERGED, OK, TOO_FEW_ROWS
from ..results.fit import Fit, fit_of
from ..results.values import Tuning, values_of
from .dual import gathered
from .local import solve_any
from .values import solve_data

# The most features for which a Cholesky factor at each ridge is quicker than one decomposition.
_WIDEST_SHARED, _WIDEST_SHORT, _WIDEST_TALL = 16, 32, 256
_ELIMINATION_COST = 500  # of one row, over what a ridge costs for one feature on the moments
_EQUAL = 2.0**-40  # of a loss


class _Summed(LocalData):
    """Rows whose sums are known, so that only repair reads them."""

    def __init__(self, rows: Rows, sums: Sums) -> None:
        super().__init__(rows, rows.device)
        self._sums = sums

    sums, first_pass = Data.sums, Data.first_pass


class _Found(NamedTuple):
    loss: Tensor
    best: Tensor
    solution: Solution | None = None
    is_short: Tensor | None = None  # whether a fold's fit was NOT_CONVERGED
    is_sound: bool = False  # whether every loss is known to be finite


def _best(loss: Tensor, grid: Tensor) -> Tensor:
    """The first of those that are equal but for rounding, and of none."""
    own = quiet(loss)
    least = own.min(1, keepdims=True) if loss.is_cpu else own.amin(1, True)
    return torch.as_tensor(quiet(grid)[own.clip(min=least * (1 + _EQUAL)).argmin(1)])


def _lost(loss: Tensor) -> Tensor:
    return torch.as_tensor(~(quiet(loss)[:, 0] >= 0))


class Search(NamedTuple):
    """Without `n_folds` the folds are the labels `Inputs.folds`, or else single rows."""

    tuned: str  # "ridge" or "lasso"
    grid: tuple[float, ...]
    n_folds: int | None

    def _at(self, rule: Rule, values: Tensor) -> Rule:
        """With one of `values` for each item."""
        if self.tuned == "ridge":
            return rule._replace(ridge=values.contiguous())
        assert rule.limits is not None
        own, values = torch.broadcast_tensors(unexpanded(rule.limits), unexpanded(values)[:, None])
        return rule._replace(
            limits=torch.cat([own[:, :-2], values[:, :1], own[:, -1:]], 1).expand_as(rule.limits)
        )

    def _by_moments(self, problems: Problems, grid: Tensor, solves: bool) -> _Found:
        def job(rows: Rows, items: slice) -> _Found:
            rule = problems.rule_for(items, rows.device)
            loss, is_short = None, None
            for folds in by_moments.folds_of(rows, self.n_folds):
                if rule.limits is None:
                    own = by_moments.ridge_losses(folds, grid, rule)
                else:
                    own, short = by_moments.limited_losses(
                        folds, grid, lambda value: self._at(rule, value.expand(rows.n_items))
                    )
                    is_short = short if is_short is None else short | is_short
                loss = own if loss is None else own + loss
            assert loss is not None
            best, data = _best(loss, grid), _Summed(rows._replace(labels=None), folds.totals)
            return _Found(
                loss,
                best,
                solve_data(data, self._at(rule, best), problems.spec) if solves else None,
                is_short,
            )

        rows = problems.rows
        n_folds = self.n_folds or 1
        if rows.labels is not None and rows.y.numel():
            n_folds = min(rows.longest, int(unexpanded(rows.labels).max()) + 1)
        item_bytes = (n_folds + 2) * sums_bytes(rows) * (1 if problems.limits is None else 8) + 16 * len(
            self.grid
        )
        row_bytes = 48 if self.n_folds is None else 12 + rows.n_features
        # A ridge search holds little else, and on a GPU each chunk costs many launches.
        share = 3 / 8 if problems.limits is None and problems.device.type != "cpu" else 1
        costs = {"item_bytes": item_bytes * share, "row_bytes": row_bytes * share}
        return map_items(rows, problems.device, job, passes=2 + len(self.grid) / 4, **costs)  # type: ignore[arg-type]

    def _found(self, problems: Problems, solves: bool) -> _Found:
        """Moments, singular values and elimination each take the problems that the last left too few digits.

        A problem's losses are all NaN if none could give them, and all infinite if it cannot be validated.
        """
        rows, grid = problems.rows, torch.tensor(self.grid, dtype=torch.float64, device=problems.device)
        if self._is_spectral(problems):
            loss = grid.new_full((rows.n_items, len(grid)), math.nan, device=rows.device)
            found = _Found(loss, loss[:, 0])
        else:
            found = self._by_moments(problems, grid, solves)
        if (quiet(found.loss)[:, 0] < math.inf).all():
            return found._replace(is_sound=True)
        if problems.limits is not None:
            return found
        loss, validation = found.loss, Validation(grid, self.n_folds, problems.intercept, eliminates=False)
        if not (is_lost := _lost(loss)).any():
            return found
        validation.fill(loss, rows, is_lost)
        if self._is_spectral(problems) and self._pays_to_sum(rows, is_lost := _lost(loss)):
            loss = self._by_moments(problems, grid, False).loss.where(is_lost[:, None], loss)
        if (is_lost := _lost(loss)).any():
            validation._replace(eliminates=True).fill(loss, rows, is_lost)
        return _Found(loss, _best(loss, grid.to(rows.device)))

    def _pays_to_sum(self, rows: Rows, is_lost: Tensor) -> bool:
        """Whether to try the moments of all the items, which no column's scale harms, before elimination."""
        if (self.n_folds is None and rows.labels is None) or not rows.n_features < min(
            rows.longest, MAX_FEATURES
        ):
            return False
        n_designs = int(is_lost.any() if has_one_design(rows) else is_lost.sum())
        return rows.n_items * rows.n_features * len(self.grid) <= _ELIMINATION_COST * n_designs * rows.longest

    def _is_spectral(self, problems: Problems) -> bool:
        rows = problems.rows
        if self.n_folds is None and rows.labels is None:
            return True
        widest = _WIDEST_SHORT if rows.longest < rows.n_features else _WIDEST_TALL
        return problems.limits is None and rows.n_features > (
            _WIDEST_SHARED if has_one_design(rows) else widest
        )

    def _solved(self, problems: Problems, best: Tensor, is_recorded: bool) -> Solution:
        """The targets of one wide design that chose the same ridge share its factor."""
        rule, rows = self._at(problems.rule, best), problems.rows._replace(labels=None)
        problems = problems._replace(rows=rows, ridge=rule.ridge, limits=rule.limits)
        if (
            is_recorded
            or not has_one_design(rows)
            or rows.n_features <= _WIDEST_SHARED
            or problems.origin is not None
        ):
            return solve_any(problems)
        first, most = (0,) * (rows.y.ndim - 1), max(1, (1 << 24) // max(rows.n_features, rows.longest))

        def solved(items: Tensor) -> tuple[Tensor, Solution]:
            y = rows.y[torch.unravel_index(items, rows.y.shape[:-1])]
            x = rows.x[first].expand(*y.shape, -1)
            weights = None if rows.weights is None else rows.weights[first].expand_as(y)
            return items, solve_any(
                problems._replace(rows=rows._replace(x=x, y=y, weights=weights), ridge=best[items])
            )

        alike = ((best == value).nonzero()[:, 0] for value in best.unique())
        return gathered((solved(items) for own in alike for items in own.split(most)), len(best))

    def fit(self, inputs: Inputs, spec: Spec) -> Fit:
        spec = spec._replace(min_obs=max(spec.min_obs, self.n_folds or 2))
        # The largest value stands in for the grid, so that the problems have a place for it.
        options = {**inputs.per_problem, self.tuned: max(self.grid) or 1.0}
        problems = problems_of(
            inputs._replace(per_problem=options), spec, differentiable=True, may_be_wide=True
        )
        if problems.limits is not None or not min(self.grid):
            check_width(problems.sources[0].shape)
        is_recorded = records_gradients(*problems.sources)
        with torch.no_grad():
            plain = problems._replace(rows=mapped(Tensor.detach, problems.rows))
            # With more folds than rows, `min_obs` fails every problem however many there are.
            search = self._replace(n_folds=self.n_folds and min(self.n_folds, max(2, plain.rows.longest)))
            loss, best, solution, is_short, is_sound = search._found(plain, not is_recorded)
        values = values_of(solution or self._solved(problems, best, is_recorded), None)
        if not is_sound:
            values = values.failed(loss[:, 0] == math.inf, TOO_FEW_ROWS).failed(
                loss[:, 0].isnan(), ILL_CONDITIONED
            )
        if is_short is not None:
            values = values._replace(
                status=values.status.masked_fill(is_short & (values.status == OK), NOT_CONVERGED)
            )
        tuning, status = Tuning(best.clone(), loss), quiet(values.status)
        if (is_lost := status >= TOO_FEW_ROWS).any():
            is_lost &= status != NOT_CONVERGED
            quiet(tuning.best)[is_lost] = quiet(loss)[is_lost] = math.nan
        return fit_of(problems, values._replace(tuning=tuning), "cv").with_setup(
            tuned=self.tuned, grid=self.grid
        )
