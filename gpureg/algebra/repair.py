"""Repair of the problems whose moments lost too many digits.

Each pass takes the moments again, of the rows times the inverse factor so far. The columns come out
nearer to orthogonal each time, and the answer reaches the accuracy of a QR factorisation.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..core.parts import put, taken
from ..kernels import rules
from ..kernels.records import Rule, Solution, Sums
from ..kernels.rows import Rows
from ..kernels.rules import Status
from .projection import projected, projected_gram
from .sums import rebased, sums_of
from .whitening import small_sum

_MOST_PASSES = 10
_SAFE_SQUARES = rules.LARGEST_SQUARES**0.5


class Passes(Protocol):
    """All that repair asks of the rows, which may lie on other machines. Results have an entry an item."""

    def take(self, items: Tensor) -> "Passes": ...

    def sums(self) -> Sums: ...

    def gram(self, centre: Tensor, basis: Tensor) -> Tensor:
        """(items, d + 2, d + 2): the moments of `basis @ (1, row - centre)`."""

    def peak(self) -> Tensor:
        """(items, d + 2): the largest size in each column, times the root of its row's weight."""


class LocalPasses(NamedTuple):
    rows: Rows
    device: torch.device

    def take(self, items: Tensor) -> "LocalPasses":
        return self._replace(rows=self.rows.take(items))

    def sums(self) -> Sums:
        return sums_of(self.rows, self.device)

    def gram(self, centre: Tensor, basis: Tensor) -> Tensor:
        return projected_gram(self.rows, centre, basis)

    def peak(self) -> Tensor:
        rows = self.rows
        centre = torch.zeros(rows.n_items, rows.n_features + 1, dtype=torch.float64, device=rows.device)
        peak = centre.new_zeros(rows.n_items, rows.n_features + 2)
        for items, blocks in projected(rows, centre, torch.diag_embed(peak + 1)):
            for block in blocks:
                peak[items] = torch.maximum(peak[items], block.abs().amax(2))
        return peak


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, 1, 2)


def _remeasure(rows: Passes, intercept: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A centre, a power of two for each column, and the moments in those terms, trusting nothing."""
    peak = rows.peak()
    centre = peak.new_zeros(len(peak), peak.shape[1] - 1)
    scale = torch.exp2(-torch.frexp(peak).exponent.clamp(-1000, 1000).double())
    gram = rows.gram(centre, torch.diag_embed(scale))
    if intercept:
        centre = gram[:, 0, 1:] / gram[:, 0, :1] * (scale[:, :1] / scale[:, 1:])
        gram = rows.gram(centre, torch.diag_embed(scale))
    return centre, scale, gram


def starting_point(rows: Passes, intercept: bool) -> tuple[Tensor, Tensor, Sums]:
    """A centre, column scales, and sums about that centre whose diagonal can be trusted."""
    sums = rows.sums()
    mean = sums.shift + sums.gram[:, 0, 1:] / sums.gram[:, 0, :1]
    centre = mean if intercept else torch.zeros_like(mean)
    sums = rebased(sums, centre)
    spread = _diagonal(sums.gram)
    trusted = (spread < _SAFE_SQUARES) & (spread > 1 / _SAFE_SQUARES)
    trusted[:, 1:] &= spread[:, 1:] > rules.PIVOT_USABLE * sums.squares
    scale = torch.ones_like(spread)
    doubtful = (~trusted.all(1)).nonzero()[:, 0]
    if len(doubtful):
        centre[doubtful], scale[doubtful], sums.gram[doubtful] = _remeasure(rows.take(doubtful), intercept)
        sums.squares[doubtful] = spread[doubtful, 1:]
    return centre, scale, sums._replace(shift=torch.zeros_like(centre))


def _column_noise(centre: Tensor, scale: Tensor, gram: Tensor, rule: Rule) -> Tensor:
    """The rounding of each of the user's columns, in the user's units times the root of a weight."""
    spread = _diagonal(gram).sqrt()
    centred = spread[:, 1:] / scale[:, 1:]
    raw = torch.hypot(centred, centre * (spread[:, :1] / scale[:, :1]))
    if rule.ridge is not None:
        raw = torch.where(rule.ridge[:, None] > 0, 0.0, raw)
    return torch.hypot(rule.eps * raw, math.sqrt(rules.ARITHMETIC_NOISE) * centred)


def _change_of(step: Solution) -> Tensor:
    """A pass's basis as a map of the previous pass's columns, rather than of these less their means."""
    mean, change, _ = step.factor
    change[:, 1:, 0] = -small_sum(change[:, 1:, 1:] * mean[:, None, :], 2)
    return change


def _penalised(sums: Sums, basis: Tensor, ridge: Tensor | None) -> Sums:
    """With the penalty as d more rows, each its root in one column of X."""
    if ridge is None:
        return sums
    rows = basis[:, :, 1:-1] * ridge.sqrt()[:, None, None]
    penalty = rows @ rows.mT
    return sums._replace(gram=sums.gram + penalty, squares=sums.squares + _diagonal(penalty)[:, 1:])


def _drop_stale(basis: Tensor, pivots: Tensor) -> Tensor:
    """Take a column that this pass leaves out, and an earlier one kept, out of the later columns too.

    Returns the mask of the items that had none.
    """
    items, columns = (pivots[:, 1:-1] == 0).nonzero().T
    entries = basis[items, :, columns + 1]
    later = torch.arange(basis.shape[1], device=basis.device) > columns[:, None] + 1
    stale = (later & (entries != 0)).any(1)
    basis[items, :, columns + 1] = entries.masked_fill_(later, 0.0)
    return torch.ones_like(pivots[:, 0], dtype=torch.bool).index_fill_(0, items[stale], False)


class _Columns(NamedTuple):
    """What stays the same from pass to pass."""

    centre: Tensor
    noise: Tensor
    y_scale: Tensor
    total_squares: Tensor  # in y's scaled unit


def _answer(step: Solution, rss: Tensor, basis: Tensor, columns: _Columns, rule: Rule) -> Solution:
    """A pass's solution in the user's columns and units. Its last combination is the residual."""
    centre, _, y_scale, total_squares = columns
    residual = basis[:, -1, :-1] / -y_scale[:, None]
    residual[:, 0] += centre[:, -1] - small_sum(residual[:, 1:] * centre[:, :-1], 1)
    params = residual[:, int(not rule.intercept) :] + 0 * step.params  # NaN where the pass has none
    r2 = torch.where(total_squares > 0, 1 - rss / total_squares, math.nan)
    factor = (centre, basis, step.pivots) if rule.keep_factor else ()
    return Solution(params, step.status, step.n_obs, step.rank, rss / y_scale / y_scale, r2, *factor)


def repair(rows: Rows, rule: Rule, device: torch.device) -> Solution:
    """Solve every item to full accuracy. One that never settles stays ILL_CONDITIONED."""
    return repair_by(LocalPasses(rows, device), rule)


def repair_by(rows: Passes, rule: Rule) -> Solution:
    centre, scale, sums = starting_point(rows, rule.intercept)
    total_squares = sums.gram[:, -1, -1].clone()
    if rule.intercept:
        total_squares -= sums.gram[:, -1, 0] ** 2 / sums.gram[:, 0, 0]
    columns = _Columns(centre, _column_noise(centre, scale, sums.gram, rule), scale[:, -1], total_squares)

    def factor(basis: Tensor) -> Solution:
        rounding = basis[:, 1:, 1:] * columns.noise[:, None, :]
        own_rule = rule._replace(keep_factor=True)
        return kernels_for(basis.device).factor(_penalised(sums, basis, rule.ridge), own_rule, rounding)

    basis = _change_of(factor(torch.diag_embed(scale))).mul_(scale[:, None, :])
    result, pending = None, torch.arange(len(centre), device=centre.device)
    for _ in range(_MOST_PASSES):
        gram = rows.gram(columns.centre, basis)
        sums = sums._replace(gram=gram, squares=_diagonal(gram)[:, 1:].contiguous())
        step = factor(basis)
        change = _change_of(step)
        basis = change @ basis
        settled = _drop_stale(basis, step.factor[2]) & (step.status != Status.ILL_CONDITIONED)
        unsettled = (~settled).nonzero()[:, 0]
        step.status[unsettled], step.rank[unsettled] = Status.ILL_CONDITIONED.value, 0
        step.params[unsettled] = step.rss[unsettled] = math.nan
        rss = step.rss
        if rule.ridge is not None:  # without the penalty
            rss = (change[:, -1:] @ gram @ change[:, -1:].mT)[:, 0, 0].clamp(min=0) + 0 * rss
        answer = _answer(step, rss, basis, columns, rule)
        if result is None:
            result = answer
        else:
            put(result, pending, answer)
        if not len(unsettled):
            break
        rows, rule, columns = rows.take(unsettled), rule.take(unsettled), taken(columns, unsettled)
        pending, basis, sums = pending[unsettled], basis[unsettled], taken(sums, unsettled)
    assert result is not None
    return result
