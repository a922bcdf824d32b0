"""Repair of the problems whose moments lost too many digits.

Each pass takes the moments again, of the rows times the inverse factor so far. The columns come out
nearer to orthogonal each time, and the answer reaches the accuracy of a QR factorisation.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .backends import kernels_for
from .kernels import rules
from .kernels.records import Rule, Solution, Sums
from .kernels.rows import Rows
from .kernels.rules import Status
from .parts import put, taken
from .projection import projected
from .sums import rebased, sums_of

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
        gram = torch.zeros_like(basis)
        for items, blocks in projected(self.rows, centre, basis):
            gram[items] = sum(block @ block.mT for block in blocks)  # type: ignore[assignment]
        return gram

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


def _composed(step: Solution, basis: Tensor) -> Tensor:
    """The basis after a pass, whose own basis is about the mean of the previous columns."""
    mean, change, _ = step.factor
    change[:, 1:, 0] = -(change[:, 1:, 1:] * mean[:, None, :]).sum(2)
    return change @ basis


def repair(rows: Rows, rule: Rule, device: torch.device) -> Solution:
    """Solve every item to full accuracy. One that never settles stays ILL_CONDITIONED."""
    return repair_by(LocalPasses(rows, device), rule)


def repair_by(rows: Passes, rule: Rule) -> Solution:
    rule = rule._replace(keep_factor=True)
    centre, scale, sums = starting_point(rows, rule.intercept)
    noise, basis = _column_noise(centre, scale, sums.gram, rule), torch.diag_embed(scale)
    total_squares, y_scale = sums.gram[:, -1, -1].clone(), scale[:, -1]
    if rule.intercept:
        total_squares -= sums.gram[:, -1, 0] ** 2 / sums.gram[:, 0, 0]
    result = Solution.empty(len(centre), centre.shape[1] - 1, rule, centre.device)
    pending = torch.arange(len(centre), device=centre.device)
    for number in range(_MOST_PASSES):
        own_rule, data_gram = rule.take(pending), sums.gram
        if own_rule.ridge is not None:  # as d more rows, each the root of the penalty in one column of X
            penalty_rows = basis[:, :, 1:-1] * own_rule.ridge.sqrt()[:, None, None]
            penalty = penalty_rows @ penalty_rows.mT
            sums = sums._replace(gram=data_gram + penalty, squares=sums.squares + _diagonal(penalty)[:, 1:])
        step = kernels_for(centre.device).factor(sums, own_rule, basis[:, 1:, 1:] * noise[pending, None, :])
        basis = _composed(step, basis)
        _, change, pivots = step.factor

        # A column that an earlier pass kept and this one leaves out must leave the later columns too.
        stale = (pivots[:, None, :-1] == 0) & (basis[:, :, :-1] != 0).tril(-1)
        basis[:, :, :-1].masked_fill_(stale, 0.0)
        settled = (step.status != Status.ILL_CONDITIONED) & ~stale.flatten(1).any(1) & (number > 0)

        residual = basis[:, -1, :-1] / -y_scale[pending, None]
        coef, mean = residual[:, 1:], centre[pending]
        intercept = residual[:, :1] + mean[:, -1:] - (coef * mean[:, :-1]).sum(1, keepdim=True)
        params = torch.cat([intercept, coef], 1) if rule.intercept else coef
        rss = step.rss
        if own_rule.ridge is not None:
            rss = (change[:, -1:] @ data_gram @ change[:, -1:].mT)[:, 0, 0].clamp(min=0) + 0 * rss
        rss = torch.where(settled, rss, math.nan)
        answer = Solution(
            torch.where(settled[:, None] & ~step.params.isnan(), params + 0.0, math.nan),
            torch.where(settled, step.status, Status.ILL_CONDITIONED.value),
            step.n_obs,
            step.rank * settled,
            rss / y_scale[pending] / y_scale[pending],
            torch.where(total_squares[pending] > 0, 1 - rss / total_squares[pending], math.nan),
            *(mean, basis, pivots),
        )
        put(result, pending, answer)
        unsettled = (~settled).nonzero()[:, 0]
        if not len(unsettled):
            break
        pending, basis, sums = pending[unsettled], basis[unsettled], taken(sums, unsettled)
        gram = rows.take(pending).gram(centre[pending], basis)
        sums = sums._replace(gram=gram, squares=_diagonal(gram)[:, 1:].contiguous())
    return result
