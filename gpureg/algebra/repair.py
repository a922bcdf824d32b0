"""Repair by repeated CholeskyQR (Yamamoto, Nakatsukasa, Yanagisawa and Fukaya, 2015).

Each pass takes the moments again, of the rows times the inverse factor so far. The columns come out
nearer to orthogonal each time, and the answer reaches the accuracy of a QR factorisation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..core.records import put, taken
from ..kernels import rules
from ..kernels.records import Rule, Solution, Sums
from ..kernels.rules import Status
from .data import Data
from .sums import means_of, rebased
from .whitening import null_projector, with_root

_MOST_PASSES = 10
_SAFE_SQUARES = rules.LARGEST_SQUARES**0.5


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, 1, 2)


def _remeasure(rows: Data, intercept: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A centre, a power of two for each column, and the moments in those terms, trusting nothing."""
    peak = rows.peak()
    centre = peak.new_zeros(len(peak), peak.shape[1] - 1)
    scale = torch.exp2(-torch.frexp(peak).exponent.clamp(-1000, 1000).double())
    gram = rows.gram(centre, torch.diag_embed(scale))
    if intercept:
        centre = gram[:, 0, 1:] / gram[:, 0, :1] * (scale[:, :1] / scale[:, 1:])
        gram = rows.gram(centre, torch.diag_embed(scale))
    return centre, scale, gram


def starting_point(rows: Data, sums: Sums, intercept: bool) -> tuple[Tensor, Tensor, Sums]:
    """From the rows' `sums`: a centre, column scales, and sums about that centre with a trusted diagonal."""
    mean = means_of(sums)
    centre = mean if intercept else torch.zeros_like(mean)
    sums = rebased(sums, centre)
    squares = _diagonal(sums.gram)
    trusted = (squares < _SAFE_SQUARES) & (squares > 1 / _SAFE_SQUARES)
    trusted[:, 1:] &= squares[:, 1:] > rules.PIVOT_USABLE * sums.squares
    scale = torch.ones_like(squares)
    doubtful = (~trusted.all(1)).nonzero()[:, 0]
    if len(doubtful):
        centre[doubtful], scale[doubtful], sums.gram[doubtful] = _remeasure(rows.take(doubtful), intercept)
        sums.squares[doubtful] = squares[doubtful, 1:]
    return centre, scale, sums._replace(shift=torch.zeros_like(centre))


def _column_sizes(centre: Tensor, scale: Tensor, gram: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The rounding and the norm of each of the user's columns, in their units times the root of a weight."""
    lengths = _diagonal(gram).sqrt()
    centred = lengths[:, 1:] / scale[:, 1:]
    norms = torch.hypot(centred, centre * (lengths[:, :1] / scale[:, :1]))
    of_type = norms * rule.eps
    if rule.ridge is not None:
        of_type.masked_fill_(rule.ridge[:, None] > 0, 0.0)
    return torch.hypot(of_type, rules.ARITHMETIC_EPS * centred), norms


def _change_of(step: Solution) -> Tensor:
    """A pass's basis as a map of the previous pass's columns, rather than of these less their means."""
    mean, change, _ = step.factor
    change[:, 1:, 0] = -(change[:, 1:, 1:] * mean[:, None, :]).sum(2)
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


class _Scales(NamedTuple):
    """What stays the same from pass to pass."""

    centre: Tensor
    noise: Tensor
    norms: Tensor
    y_scale: Tensor


def _answer(step: Solution, rss: Tensor, basis: Tensor, columns: _Scales, rule: Rule) -> Solution:
    """A pass's solution in the user's columns and units, but for `r2`. `basis` ends with the residual."""
    centre, _, norms, y_scale = columns
    residual = basis[:, -1, :-1] / -y_scale[:, None]
    residual[:, 0] += centre[:, -1] - (residual[:, 1:] * centre[:, :-1]).sum(1)
    params = residual[:, int(not rule.intercept) :] + 0 * step.params  # NaN where the pass has none
    return step._replace(
        params=params, residual_norm=rss.sqrt() / y_scale, centre=centre, basis=basis, norms=norms
    )


def _total_norm(scale: Tensor, gram: Tensor, centred: bool) -> Tensor:
    """The root of y's sum of squares, from a starting point."""
    squares = gram[:, -1, -1] - (gram[:, -1, 0] ** 2 / gram[:, 0, 0] if centred else 0)
    return squares.sqrt() / scale[:, -1]


def _share_equally(basis: Tensor, unpenalised: Solution) -> None:
    """Take the null space out of ridge coefficients, whose part in it is rounding over the penalty."""
    items = (unpenalised.status == Status.RANK_DEFICIENT).nonzero()[:, 0]
    if len(items):
        coef = basis[items, -1, 1:-1]
        basis[items, -1, 1:-1] = coef - (coef[:, None] @ null_projector(taken(unpenalised, items)))[:, 0]


def _give_up(solution: Solution, items: Tensor) -> None:
    solution.status[items], solution.rank[items] = Status.ILL_CONDITIONED.value, 0
    solution.params[items] = solution.residual_norm[items] = math.nan


def cholesky_qr(rows: Data, rule: Rule) -> Solution:
    """Solve every item to full accuracy, with its factor. One that never settles stays ILL_CONDITIONED."""
    first_sums = rows.sums()
    first_row, (centre, scale, sums) = first_sums.shift, starting_point(rows, first_sums, rule.intercept)
    total_norm, every_row = _total_norm(scale, sums.gram, rule.intercept), rows
    columns = _Scales(centre, *_column_sizes(centre, scale, sums.gram, rule), scale[:, -1])

    def factor(basis: Tensor, rule: Rule) -> Solution:
        rounding = basis[:, 1:, 1:] * columns.noise[:, None, :]
        own_rule = rule._replace(keep_factor=True, keep_root=False)
        return kernels_for(basis.device).factor(_penalised(sums, basis, rule.ridge), own_rule, rounding)

    # A value times the root of its weight can vanish altogether, and pass for a column of zeros.
    is_tiny = first_row.abs() * first_sums.gram[:, 0, :1].sqrt() < rules.SMALLEST_SQUARES
    vanished = ((columns.norms == 0) & (first_row != 0) & is_tiny).any(1)
    basis = _change_of(factor(torch.diag_embed(scale), rule)).mul_(scale[:, None, :])
    result, pending = None, torch.arange(len(centre), device=centre.device)
    for _ in range(_MOST_PASSES):
        gram = rows.gram(columns.centre, basis)
        sums = sums._replace(gram=gram, squares=_diagonal(gram)[:, 1:].contiguous())
        step = factor(basis, rule)
        change = _change_of(step)
        before, basis = basis, change @ basis
        settled = _drop_stale(basis, step.factor[2]) & (step.status != Status.ILL_CONDITIONED)
        unsettled = (~settled).nonzero()[:, 0]
        _give_up(step, unsettled)
        rss = step.residual_norm.square()
        if rule.ridge is not None:
            rss = (change[:, -1:] @ gram @ change[:, -1:].mT)[:, 0, 0].clamp(min=0) + 0 * rss  # no penalty
            plain = factor(before, rule._replace(ridge=None, min_obs=1, repairing=False))
            # An item without a ridge, or one that drops a column all the same, keeps its coefficients.
            plain.status.masked_fill_((rule.ridge == 0) | (step.status != Status.OK), Status.OK.value)
            _share_equally(basis, plain._replace(basis=_change_of(plain) @ before, norms=columns.norms))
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
    _give_up(result, vanished)
    if result.has_constant is not None and len(items := result.has_constant.nonzero()[:, 0]):
        _, scale, sums = starting_point(every_row.take(items), taken(first_sums, items), True)
        total_norm[items] = _total_norm(scale, sums.gram, True)
    r2 = torch.where(total_norm > 0, 1 - (result.residual_norm / total_norm) ** 2, math.nan)
    result = result._replace(r2=r2, rounded=result.params)
    return with_root(result, rule.intercept) if rule.keep_root else result
