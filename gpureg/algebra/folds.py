"""Held-out losses from the moments of each fold, which one pass over the rows gives."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import quiet
from ..core.backends import kernels_for
from ..core.records import mapped, put, taken
from ..core.sorting import sorted_by
from ..core.staging import row_numbers
from ..inputs.gaps import used_rows
from ..kernels.records import Rule, Sums
from ..kernels.rows import Rows
from ..kernels.rules import NOT_CONVERGED, SMALLEST_SQUARES
from .held_out import fold_starts
from .limited import residual_factors
from .projection import projected_gram
from .sums import by_owner, means_of, merged, rebased, retaken, sums_bytes, sums_of

_LEAST_CENTRED = 2.0**-42  # of the squares that a column's came from; what is less may be their rounding
_LEAST_LEFT = 2.0**-20  # of a sum of squares or weights: the least that a difference may leave
_LEAST_OTHERS = 2.0**-6  # the same for the other folds, which can be added up instead
_ROUNDING, _FLAT = 2.0**-50, 2.0**-44  # of its terms: the error of a sum, and a slope that may count as none
_MOST_ERROR, _LEAST_LOSS = 2.0**-19, 2.0**-20  # of a loss; and of y's squares, the least that counts for that
_MERGED_BYTES, _ITEM_BYTES = 1 << 24, 1 << 25  # of sums at once: to add up, and of one item


class Folds(NamedTuple):
    sums: Sums
    owners: Tensor  # the item of each, in order. Every item has one at least.
    offsets: Tensor  # (items + 1,): where each item's begin
    totals: Sums  # of each item
    is_part: bool = False  # then the first and the last fold stand for all that are not held out this time

    def held(self) -> Sums:
        """The sums, which are empty for a fold that is not held out."""
        if not self.is_part:
            return self.sums
        sums = mapped(Tensor.clone, self.sums)
        sums.gram[[0, -1]], sums.n_obs[[0, -1]] = 0.0, 0
        return sums


def _centred_squares(sums: Sums) -> Tensor:
    return sums.gram.diagonal(0, 1, 2)[:, 1:] - sums.gram[:, 0, 1:].square() / sums.gram[:, 0, :1]


def _close_sums(pieces: Rows) -> Sums:
    """`sums_of`, taken again about the mean where a light, wild first row cost them their digits."""
    sums = sums_of(pieces, pieces.device)
    if pieces.weights is None:
        return sums
    if len(lost := (_centred_squares(sums) < sums.squares * _LEAST_LEFT).any(1).nonzero()[:, 0]):
        put(sums, lost, retaken(taken(sums, lost), functools.partial(projected_gram, pieces.take(lost))))
    return sums


def _sums(rows: Rows, owners: Tensor, firsts: Tensor) -> Sums:
    """Of the folds that begin `firsts` rows into their `owners`, and end where the next begin."""
    pieces = rows.take(owners)
    starts, stops = pieces.ranges()
    starts = starts + firsts
    stops = torch.cat([torch.where(owners[1:] == owners[:-1], starts[1:], stops[:-1]), stops[-1:]])
    longest = int((stops - starts).max()) if len(owners) else 0
    return _close_sums(pieces._replace(starts=starts, stops=stops, longest=longest))


def _alike(rows: Rows, ends: list[int]) -> Folds:
    """The folds of dense rows that all have the same `ends`, from 0 to n."""
    count, longest = len(ends) - 1, max(np.diff(ends).tolist())
    xp: Any = np if rows.y.is_cpu else torch  # as in `quiet`
    place = {"device": quiet(rows.y).device}
    owners, offsets = (
        torch.as_tensor(own)
        for own in (
            xp.arange(rows.n_items * count, **place) // count,
            xp.arange(0, rows.n_items * count + 1, count, **place),
        )
    )
    starts, stops = torch.as_tensor(xp.tile(xp.asarray([ends[:-1], ends[1:]], **place), (1, rows.n_items)))
    sums = _close_sums(rows._replace(problems=owners, starts=starts, stops=stops, longest=longest))
    return Folds(sums, owners, offsets, kernels_for(rows.device).merge(sums, rows.n_items))


def _listed(rows: Rows, owners: Tensor, firsts: Tensor) -> Folds:
    offsets = torch.searchsorted(owners, torch.arange(rows.n_items + 1, device=owners.device))
    sums = _sums(rows, owners, firsts)
    return Folds(sums, owners, offsets, kernels_for(owners.device).merge(sums, rows.n_items, offsets))


def _used(rows: Rows, items: Tensor) -> Tensor:
    """For the rows of these items, one item after another."""
    if rows.starts is None:
        return used_rows(rows).reshape(rows.n_items, -1)[items].flatten()
    numbers = row_numbers(rows.take(items))
    weights = None if rows.weights is None else rows.weights[numbers]
    return used_rows(Rows(rows.x[numbers], rows.y[numbers], weights, len(numbers)))


def _block_starts(rows: Rows, items: Tensor, n_folds: int) -> Tensor:
    """(items, folds): the rows, used or not, before each block of used ones."""
    counts, lengths = (
        torch.nn.functional.pad(_used(rows, items), (1, 0)).cumsum(0),
        rows.lengths()[items, None],
    )
    before = lengths.cumsum(0) - lengths
    wanted = counts[before] + fold_starts((counts[before + lengths] - counts[before])[:, 0], n_folds)
    return (torch.searchsorted(counts[1:], wanted, right=True) - before).clamp_(max=lengths)


def _in_blocks(rows: Rows, n_folds: int) -> Folds:
    """Consecutive blocks of each item's used rows. Only an item with gaps is read again."""
    if rows.starts is None:
        folds = _alike(rows, [*fold_starts(np.array(rows.longest), n_folds).tolist(), rows.longest])
        if (quiet(folds.totals.n_obs) == rows.longest).all():
            return folds
    else:
        owners = torch.arange(rows.n_items, device=rows.device).repeat_interleave(n_folds)
        folds = _listed(rows, owners, fold_starts(rows.lengths(), n_folds).flatten())
    if len(items := (folds.totals.n_obs != rows.lengths()).nonzero()[:, 0]):
        firsts = _block_starts(rows, items, n_folds)
        places = (items[:, None] * n_folds + torch.arange(n_folds, device=rows.device)).flatten()
        put(folds.sums, places, _sums(rows, folds.owners[places], firsts.flatten()))
    return folds


def _label_starts(rows: Rows, labels: Tensor, is_dense: bool) -> tuple[Tensor, Tensor]:
    """For `rows` sorted by their `labels`: the item of each fold, and its rows before that fold."""
    ranked, lengths = (
        labels.sort().values.flatten() if is_dense else labels[row_numbers(rows)],
        rows.lengths(),
    )
    before, changes = lengths.cumsum(0) - lengths, ranked.diff().nonzero()[:, 0] + 1
    owners, every = (
        torch.searchsorted(before, changes, right=True) - 1,
        torch.arange(rows.n_items, device=rows.device),
    )
    firsts = changes - before[owners]
    owners, order = torch.cat([every, owners[firsts > 0]]).sort(stable=True)
    return owners, torch.cat([every * 0, firsts[firsts > 0]])[order]


def _in_parts(rows: Rows, firsts: Tensor, most: int) -> Iterator[Folds]:
    """The folds of one item, `most` at a time."""
    firsts = torch.cat([firsts, rows.lengths()])
    for first in range(0, len(firsts) - 1, most):
        own = torch.nn.functional.pad(firsts[first : first + most + 1], (1, 0))
        yield _listed(rows, own * 0, own)._replace(is_part=True)


def folds_of(rows: Rows, n_folds: int | None) -> Iterable[Folds]:
    """So many blocks, or else by label. An item with too many comes in parts, whose losses add up."""
    most = max(2, _ITEM_BYTES // sums_bytes(rows)) if rows.n_items == 1 else sys.maxsize
    if n_folds is not None:
        if n_folds <= most:
            return [_in_blocks(rows, n_folds)]
        return _in_parts(rows, _block_starts(rows, rows.lengths() * 0, n_folds)[0], most)
    assert rows.labels is not None
    labels, is_dense = rows.labels[..., 0], rows.starts is None
    is_shared, rows = rows.shares(labels) and labels.numel(), sorted_by(rows, labels)._replace(labels=None)
    if is_shared:
        ends = labels[(0,) * (labels.ndim - 1)].unique(return_counts=True)[1].cumsum(0)
        ends = torch.nn.functional.pad(ends, (1, 0))
        return [_alike(rows, ends.tolist())] if len(ends) <= most + 1 else _in_parts(rows, ends[:-1], most)
    owners, firsts = _label_starts(rows, labels, is_dense)
    return [_listed(rows, owners, firsts)] if len(owners) <= most else _in_parts(rows, firsts, most)


def _about_mean(pieces: Sums, owners: Tensor, totals: Sums) -> tuple[Sums, Sums]:
    """The pieces about the mean of their `totals`, and those again: the first may be light, and far off."""
    pieces = rebased(pieces, means_of(totals)[owners])
    return pieces, merged(pieces, owners, len(totals.n_obs))


def _merged_others(folds: Folds, some: Tensor) -> Sums:
    """The sums of the others of `some` folds, added up. Each must have others."""
    firsts = folds.offsets[folds.owners[some]]
    counts = folds.offsets[folds.owners[some] + 1] - firsts - 1
    owners = torch.repeat_interleave(counts)
    pieces = torch.arange(len(owners), device=owners.device) + (firsts + counts - counts.cumsum(0))[owners]
    others = taken(folds.sums, pieces + (pieces >= some[owners]))
    return _about_mean(others, owners, merged(others, owners, len(some)))[1]


def _others(folds: Folds) -> Sums:
    """For each fold, the sums of its item's others. A column that is constant there comes out exactly so."""
    own, totals = _about_mean(folds.sums, folds.owners, folds.totals)
    totals = taken(totals, folds.owners)
    rest = totals._replace(gram=totals.gram - own.gram, n_obs=totals.n_obs - own.n_obs)
    rest = rebased(rest, means_of(rest))
    # A fold with an outlier, or with nearly all the weight, takes the others' digits with it.
    wholes, counts = torch.cat([totals.gram[:, :1, 0], totals.squares], 1), folds.offsets.diff()[folds.owners]
    is_lost = ~(rest.gram.diagonal(0, 1, 2) >= wholes * _LEAST_OTHERS).all(1) & (rest.n_obs > 0)
    if len(lost := is_lost.nonzero()[:, 0]):
        for some in lost.split(max(1, _MERGED_BYTES // (rest.gram[0].nbytes * int(counts[lost].max())))):
            own = _merged_others(folds, some)
            put(rest, some, rebased(own, means_of(own)))
    varies = rest.gram.diagonal(0, 1, 2)[:, 1:] > rest.squares * _LEAST_CENTRED
    varies = torch.nn.functional.pad(varies, (1, 0), value=True)
    rest.gram.mul_(varies[:, :, None] & varies[:, None])
    return rest._replace(squares=rest.gram.diagonal(0, 1, 2)[:, 1:].contiguous())


def _voided(loss: Tensor, folds: Folds, min_obs: int) -> Tensor:
    """All NaN for an item if any is not finite, and all infinite if it is poisoned, short or one fold."""
    if not (quiet(loss) < math.inf).all():
        loss[~(loss.amax(1) < math.inf)] = math.nan
    is_whole = quiet(folds.held().n_obs) == quiet(folds.totals.n_obs)[quiet(folds.owners)]
    is_void = quiet(folds.totals.poisoned) | (quiet(folds.totals.n_obs) < min_obs)
    quiet(loss)[quiet(folds.owners)[is_whole]] = quiet(loss)[is_void] = math.inf
    return loss


def ridge_losses(folds: Folds, grid: Tensor, rule: Rule) -> Tensor:
    """The weighted mean squared error at each ridge, (items, K). All of an item's are NaN where the moments
    lack the digits, and infinite if it cannot be validated."""
    kernels = kernels_for(grid.device)
    return kernels.fold_losses(folds.totals, folds.held(), folds.offsets, grid, rule.intercept, rule.min_obs)


def _products(sums: Sums, centre: Tensor) -> Tensor:
    """(items, d + 1, d + 1): the moments of x and y about `centre`."""
    return rebased(sums, centre).gram[:, 1:, 1:]


def _errors(gram: Tensor, held: Tensor, weight: Tensor, coef: Tensor, rule: Rule) -> Tensor:
    """What rounding may add to each fold's loss, from the `_products` of the others and of their own.

    It tilts each slope, and the coefficients that no limit holds firmly follow as far as the curvature lets
    them. Equal optima are no error, but a penalty that should choose among them and is lost in rounding is.
    """
    assert rule.limits is not None
    low, high, lasso, total = rule.limits.split([coef.shape[1], coef.shape[1], 1, 1], 1)
    ridge, lasso = coef.new_zeros(1, 1) if rule.ridge is None else rule.ridge[:, None], lasso * weight
    factors, norms = torch.nn.functional.pad(-coef, (0, 1), value=1.0), gram.diagonal(0, 1, 2).sqrt()
    terms = norms[:, :-1] * (factors.abs() * norms).sum(1, True)
    slopes, flat = ridge * coef - (gram[:, :-1] @ factors[:, :, None])[:, :, 0], terms * _FLAT
    rises = (coef < high) & (slopes + lasso.where(coef >= 0, -lasso) <= flat)
    falls = (coef > low) & (slopes + lasso.where(coef > 0, -lasso) >= -flat)
    is_faint = (ridge + lasso > 0) & (lasso * _MOST_ERROR <= flat)
    is_open = ((coef > low) & (coef < high) & (coef != 0)) | ((rises | falls) & is_faint)
    squares = (norms[:, :-1].square() + ridge).where(is_open & (norms[:, :-1] > 0), math.inf)
    # As in the kernel, a constant added to every entry stands for the sum.
    lift = squares.amin(1, True).nan_to_num(posinf=0.0) * ~total.isnan()
    unit = (squares + lift).rsqrt()
    # The rest is for the open columns alone, which are few in a wide design.
    unit, order = unit.topk(int((unit > 0).sum(1).amax()), 1)
    pull, terms = (held @ factors[:, :, None]).mT.gather(2, order[:, None]), terms.gather(1, order)
    key = torch.arange(len(order), device=order.device)[:, None, None], order[:, :, None], order[:, None]
    scaled = (gram[key] + lift[:, :, None]) * unit[:, :, None] * unit[:, None]
    scaled.diagonal(0, 1, 2).fill_(1 + _FLAT)
    tilts = torch.diag_embed(unit * terms * _ROUNDING)
    moves = torch.cholesky_solve(tilts, torch.linalg.cholesky_ex(scaled).L).mul_(unit[:, :, None])
    return 2 * (pull @ moves).norm(dim=(1, 2)) + (held[key] @ moves).mul_(moves).sum((1, 2)).abs()


def limited_losses(folds: Folds, grid: Tensor, rule_at: Callable[[Tensor], Rule]) -> tuple[Tensor, Tensor]:
    """As `ridge_losses`, under a rule with limits at each value; and whether a fit fell short."""
    least, loss = rule_at(grid.min()), grid.new_empty(len(folds.totals.n_obs), len(grid))
    rest, own, n_items = _others(folds), folds.held(), len(folds.totals.n_obs)
    is_short, is_empty, weight = torch.zeros_like(own.poisoned), own.n_obs == 0, folds.totals.gram[:, 0, 0]
    centre, offsets = rest.shift * least.intercept, rest.gram[:, 0, 1:] / rest.gram[:, 0, :1]
    apart = own.shift - centre - offsets * least.intercept
    # Only a training set that is nearly singular, or a y that is far from zero, can put a loss in doubt.
    lowered, spread = _products(rest, centre), _centred_squares(folds.totals)[:, -1]
    margins = (lowered[:, -1, -1] / spread[folds.owners]).nan_to_num(1.0).clamp(min=1.0).sqrt() * _LEAST_LEFT
    lowered = lowered[:, :-1, :-1]
    diagonal = lowered.diagonal(0, 1, 2).mul_(1 - margins[:, None]).add_(SMALLEST_SQUARES)
    diagonal += 0.0 if least.ridge is None else least.ridge[folds.owners, None]
    doubted = ((torch.linalg.cholesky_ex(lowered).info != 0) & ~is_empty).nonzero()[:, 0]
    products = [_products(taken(sums, doubted), centre[doubted]) for sums in (rest, own)]
    floor, norms = spread * _LEAST_LOSS, own.gram[doubted].diagonal(0, 1, 2).sqrt()
    for column, value in zip(loss.T, grid, strict=True):
        rule = rule_at(value).take(folds.owners)._replace(min_obs=1, precise=True)
        fits = kernels_for(own.gram.device).factor_limited(rest, rule)
        is_short |= fits.status == NOT_CONVERGED
        # A fit with an intercept goes through the mean. Its value at zero would lose digits to a large one.
        coef = fits.params[:, int(rule.intercept) :]
        factors = residual_factors(coef, apart, intercept=False)
        losses = ((own.gram @ factors[:, :, None])[:, :, 0] * factors).sum(1).clamp_(min=0.0)
        sums = by_owner(losses.masked_fill_(is_empty, 0.0), folds.owners, n_items)
        if len(doubted):
            errors = torch.zeros_like(losses)
            errors[doubted] = (factors[doubted] * norms).abs().sum(1).square() * _ROUNDING + _errors(
                products[0], products[1], rest.gram[doubted, 0, :1], coef[doubted], rule.take(doubted)
            )
            errors = by_owner(errors.masked_fill_(is_short, 0.0), folds.owners, n_items)
            sums = sums.where((errors <= (sums + floor) * _MOST_ERROR) | (floor == 0), math.nan)
        column.copy_(sums / weight)
    return _voided(loss, folds, least.min_obs), by_owner(
        (is_short & ~is_empty).double(), folds.owners, n_items
    ) > 0
