"""Logistic, Poisson and robust fits of resident rows: least squares, then one kernel for all the steps.

The last of `Rows.labels` holds any offsets, so that they go wherever the rows go.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.arrays import quiet
from ..core.backends import kernels_for
from ..core.chunks import map_items
from ..core.records import put, taken
from ..core.staging import alone
from ..kernels.math import losses
from ..kernels.predictions import Predictors
from ..kernels.records import Rule, Sandwich, Solution, allocate
from ..kernels.reweighted import Loss, Steps
from ..kernels.rows import Rows
from ..kernels.rules import ILL_CONDITIONED, INEXACT, SEPARATED
from .covariance import for_tensors
from .local import LocalData
from .solver import solve
from .sums import sums_bytes

ROW_BYTES = 120  # of torch's work on a row
_RULES = for_tensors(losses)
_MOST_REBASES = 2
_ROWS_AT_ONCE = 1 << 20  # of one item


class Refit(NamedTuple):
    solution: Solution
    steps: Steps


class Reweighter(NamedTuple):
    loss: Loss
    has_offsets: bool

    def _slopes(self, rows: Rows, linear: Tensor) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Some of the rows at a time: their key, slopes and variances, at `linear` plus their offsets."""
        for first in range(0, linear.shape[-1], _ROWS_AT_ONCE):
            key = ..., slice(first, first + _ROWS_AT_ONCE)
            eta = linear[key] + rows.labels[..., -1][key] if self.has_offsets else linear[key]  # type: ignore[index]
            _, slope, variance = _RULES.likelihood(self.loss.kind, rows.y[key].double(), eta)
            yield key, slope, variance

    def _basis(self, rows: Rows, rule: Rule, last: Refit) -> Solution:
        """Least squares on those rows of a table that the `last` fit has not settled, under its weights."""
        weights = _linear(rows, last.solution.params)
        rates = last.steps.scale
        rates = rates.repeat_interleave(rows.lengths()) if len(rates) > 1 else rates.expand_as(weights)
        for key, slope, variance in self._slopes(rows, weights):
            own = torch.maximum(slope.abs(), variance)
            own.masked_fill_(_RULES.is_settled(self.loss.kind, rows.y[key], slope, rates[key]), 0.0)
            weights[key] = own if rows.weights is None else own * rows.weights[key]
        data = LocalData(rows._replace(weights=weights, omit_nan=True, labels=None), rows.device)
        return solve(data, rule._replace(min_obs=1))._replace(n_obs=last.solution.n_obs)

    def _checked(self, rows: Rows, rule: Rule, last: Refit, n_rebases: int) -> Refit:
        """Rows that are not settled and have the full rank have a finite optimum, and so have all the rows.
        The steps then start anew from their basis, in which a row far out hides no other."""
        solution, basis = last.solution, self._basis(rows, rule, last)
        status, is_full = quiet(solution.status), quiet(basis.rank) >= quiet(solution.rank)
        status -= INEXACT
        if n_rebases == _MOST_REBASES:
            status[is_full & (status == SEPARATED)] = ILL_CONDITIONED
        is_failed = (status == SEPARATED) | (status == ILL_CONDITIONED)
        for field in (solution.params, solution.residual_norm, solution.r2, last.steps.scale):
            quiet(field)[is_failed] = math.nan
        quiet(solution.rank)[is_failed] = 0
        if n_rebases < _MOST_REBASES and len(items := torch.as_tensor(is_full).nonzero()[:, 0]):
            put(
                last,
                items,
                self._from(rows.take(items), rule.take(items), taken(basis, items), n_rebases + 1),
            )
        return last

    def _from(self, rows: Rows, rule: Rule, solution: Solution, n_rebases: int) -> Refit:
        offsets = rows.labels[..., -1] if self.has_offsets else None  # type: ignore[index]
        steps = kernels_for(rows.device).reweight(
            rows, offsets, self.loss, rule.ridge, solution, n_rebases > 0
        )
        found = Refit(solution._replace(rounded=None), steps)
        if self.loss.settings is not None or not (is_doubted := quiet(solution.status) >= INEXACT).any():
            return found
        doubted = torch.as_tensor(is_doubted).nonzero()[:, 0]

        def job(some: Rows, items: slice) -> Refit:
            return self._checked(
                alone(some), rule.take(doubted[items]), taken(found, doubted[items]), n_rebases
            )

        costs = {"item_bytes": 3 * sums_bytes(rows), "row_bytes": ROW_BYTES + 16 * rows.n_features}
        put(found, doubted, map_items(rows.take(doubted), rows.device, job, **costs))  # type: ignore[arg-type]
        return found

    def fit(self, rows: Rows, rule: Rule) -> Refit:
        rule = rule._replace(keep_root=True)
        found = self._from(rows, rule, solve(LocalData(rows, rows.device), rule), 0)
        if self.loss.settings is None:  # a likelihood's scale is 1, and NaN if it failed
            quiet(found.steps.scale)[:] = quiet(found.steps.scale).clip(1, 1)
        return found

    def sandwich(self, rows: Rows, rule: Rule, solution: Solution, kind: Sandwich) -> Solution:
        """The least-squares problem which a last Newton step solves, with its `ratio`."""
        targets, weights = (
            _linear(rows, solution.params, solution.status),
            allocate(rows.y.shape, rows.device),
        )
        for key, slope, variance in self._slopes(rows, targets):
            targets[key] += slope / variance.clamp_(min=2.0**-300)
            weights[key] = variance if rows.weights is None else variance * rows.weights[key]
        labels = rows.labels[..., : rows.labels.shape[-1] - self.has_offsets] if kind.clustered else None  # type: ignore[index, union-attr]
        data = LocalData(rows._replace(y=targets, weights=weights, omit_nan=True, labels=labels), rows.device)
        return solve(data, rule._replace(precise=True, cov=True, keep_root=True), kind)


def _linear(rows: Rows, params: Tensor, status: Tensor | None = None) -> Tensor:
    """The linear predictors, without offsets."""
    linear = allocate(rows.y.shape, rows.device).zero_()
    kernels_for(rows.device).residuals(rows, Predictors(params, status), linear, True)
    return linear
