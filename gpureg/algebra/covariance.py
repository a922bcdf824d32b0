"""The covariance of the parameters, kept as `root' @ meat @ root`, with statsmodels' definitions."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..kernels.records import Solution
from ..kernels.rows import Rows
from .projection import projected, projected_gram
from .whitening import inverse_root, orthonormal_basis

KINDS = (None, "classical", "HC0", "HC1", "HC2", "HC3", "HAC")

_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def check_cov(cov: Any, lags: Any, ridge: Tensor | None, kinds: tuple[str | None, ...] = KINDS) -> None:
    checks.choice("cov", cov, kinds)
    if cov is not None and ridge is not None:
        raise ValueError("cov is not defined for a ridge fit, which is biased. Leave out cov or ridge.")
    if cov == "HAC" and lags is None:
        raise ValueError("cov='HAC' needs lags=, the longest lag at which errors may be correlated.")
    if lags is not None:
        checks.whole_number("lags", lags, 0)
        if cov != "HAC":
            raise ValueError(f"lags applies only to cov='HAC', not cov={cov!r}. Leave it out.")


def degrees_of_freedom(solution: Solution) -> Tensor:
    """Residual degrees of freedom, NaN where there are none."""
    freedom = (solution.n_obs - solution.rank).double()
    return freedom.masked_fill_(freedom <= 0, math.nan)


def covariance_root(solution: Solution, intercept: bool, cov: str) -> Tensor:
    """(items, p, p). The classical covariance is `root' @ root`; a robust one needs `robust_meat` between."""
    _, basis, pivots = solution.factor
    # Squared residuals may overflow or vanish in y's own unit, so that unit stays out of the squares.
    scale = 1 / basis[:, -1, -1]
    if cov == "classical":
        scale *= (pivots[:, -1] / degrees_of_freedom(solution)).sqrt_()
    return inverse_root(solution, intercept).mul_(scale[:, None, None])


def _autocorrelated(blocks: Iterator[Tensor], kept: slice, lags: int) -> Tensor:
    """Bartlett's sum, times `lags + 1`: the Gram matrix of all sums of `lags + 1` consecutive scores."""
    meat: Any = 0
    tail = None  # the last `lags` scores so far
    for block in blocks:
        scores, used = block[:, kept] * block[:, -1:], block[:, 0] != 0
        if tail is None:
            tail = scores.new_zeros(*scores.shape[:2], lags)
        scores = torch.cat([tail, scores], 2)
        if not (used.is_cpu and used.all()):
            # Close the gaps, so that a row left out is a row deleted: unused places move to the front.
            order = torch.nn.functional.pad(used, (lags, 0), value=True).byte().argsort(dim=1, stable=True)
            scores = scores.gather(2, order[:, None, :].expand_as(scores))
        running = torch.nn.functional.pad(scores.cumsum(2), (1, 0))
        is_new = torch.arange(used.shape[1], 0, -1, device=used.device) <= used.sum(1, keepdim=True)
        windows = (running[:, :, lags + 1 :] - running[:, :, : -lags - 1]).mul_(is_new[:, None, :])
        meat = meat + windows @ windows.mT
        tail = scores[:, :, used.shape[1] :]
    assert tail is not None
    closing = tail.flip(2).cumsum(2)
    return meat + closing @ closing.mT


def robust_meat(solution: Solution, rows: Rows, intercept: bool, cov: str, lags: int | None) -> Tensor:
    """(items, p, p): the covariance is `root' @ meat @ root`, with the root of `covariance_root`."""
    first, centre, matrix = int(not intercept), solution.factor[0], orthonormal_basis(solution)
    if lags is None:
        meat = projected_gram(rows, centre, matrix, _LEVERAGE_POWERS[cov])[:, first:, first:]
    else:
        if not intercept:
            matrix[:, 0, 0] = 1.0  # this column then only tells which rows are used
        meat = matrix.new_zeros(len(matrix), solution.params.shape[1], solution.params.shape[1])
        for items, blocks in projected(rows, centre, matrix):
            # All of an item's scores sum to zero, so longer windows add nothing.
            longest = rows.longest if rows.starts is None else int(rows.take(items).lengths().max())
            meat[items] = _autocorrelated(blocks, slice(first, -1), min(lags, longest)) / (lags + 1)
    freedom = degrees_of_freedom(solution)
    return meat.mul_(((solution.n_obs if cov == "HC1" else freedom) / freedom)[:, None, None])
