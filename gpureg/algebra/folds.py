"""Held-out losses from the moments of each fold, which one pass over the rows gives."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import quiet
from ..core.backends import kernels_for
from ..core.records import put, taken
from ..core.sorting import sorted_by
from ..core.staging import row_numbers
from ..inputs.gaps import used_rows
from ..kernels.records import Rule, Sums
from ..kernels.rows import Rows
from ..kernels.rules import NOT_CONVERGED
from .limited import residual_factors
from .spectral import fold_starts
from .sums import by_owner, means_of, merged, rebased, sums_of

_LEAST_CENTRED = 2.0**-42  # of the squares that a column's came from; what is less may be their rounding
_LEAST_LEFT = 2.0**-20  # of all the folds' squares or weight: the least that subtracting one may leave
_MERGED_BYTES = 1 << 24  # of sums at once


class Folds(NamedTuple):
    sums: Sums
    owners: Tensor  # the item of each, in order. Every item has one at least.
    offsets: Tensor  # (items + 1,): where each item's begin
    totals: Sums  # of each item


def _sums(rows: Rows, owners: Tensor, firsts: Tensor) -> Sums:
    """Of the folds that begin `firsts` rows into their `owners`, and end where the next begin."""
    pieces = rows.take(owners)
    starts, stops = pieces.ranges()
    starts = starts + firsts
    stops = torch.cat([torch.where(owners[1:] == owners[:-1], starts[1:], stops[:-1]), stops[-1:]])
    longest = int((stops - starts).max()) if len(owners) else 0
    return sums_of(pieces._replace(starts=starts, stops=stops, longest=longest), rows.device)


def _alike(rows: Rows, ends: list[int]) -> Folds:
    """The folds of dense rows that all have the same `ends`, from 0 to n."""
    count, longest = len(ends) - 1, max(np.diff(ends).tolist())
    xp: Any = np if rows.y.is_cpu else torch  # as in `quiet`
    every, bounds = (
        xp.arange(rows.n_items + 1, device=quiet(rows.y).device),
        xp.asarray(ends, device=quiet(rows.y).device),
    )
    tables = (
        every[:-1, None] + bounds[1:] * 0,
        every[:-1, None] * 0 + bounds[:-1],
        every[:-1, None] * 0 + bounds[1:],
    )
    owners, starts, stops, offsets = (torch.as_tensor(own.reshape(-1)) for own in (*tables, every * count))
    sums = sums_of(rows._replace(problems=owners, starts=starts, stops=stops, longest=longest), rows.device)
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


def in_blocks(rows: Rows, n_folds: int) -> Folds:
    """Consecutive blocks of each item's used rows. Only an item with gaps is read again."""
    if rows.starts is None:
        folds = _alike(rows, [*fold_starts(torch.tensor(rows.longest), n_folds).tolist(), rows.longest])
        if (quiet(folds.totals.n_obs) == rows.longest).all():
            return folds
    else:
        owners = torch.arange(rows.n_items, device=rows.device).repeat_interleave(n_folds)
        folds = _listed(rows, owners, fold_starts(rows.lengths(), n_folds).flatten())
    lengths = rows.lengths()
    if len(items := (folds.totals.n_obs != lengths).nonzero()[:, 0]):
        counts, lengths, n_obs = _used(rows, items).cumsum(0), lengths[items], folds.totals.n_obs[items]
        before = lengths.cumsum(0) - lengths
        wanted = torch.nn.functional.pad(counts, (1, 0))[before, None] + fold_starts(n_obs, n_folds)
        firsts = (torch.searchsorted(counts, wanted, right=True) - before[:, None]).clamp_(
            max=lengths[:, None]
        )
        places = (items[:, None] * n_folds + torch.arange(n_folds, device=rows.device)).flatten()
        put(folds.sums, places, _sums(rows, folds.owners[places], firsts.flatten()))
    return folds


def by_label(rows: Rows) -> Folds:
    assert rows.labels is not None
    labels, is_dense = rows.labels[..., 0], rows.starts is None
    is_shared, rows = rows.shares(labels), sorted_by(rows, labels)._replace(labels=None)
    if is_shared and labels.numel():
        return _alike(
            rows, [0, *labels[(0,) * (labels.ndim - 1)].unique(return_counts=True)[1].cumsum(0).tolist()]
        )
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
    return _listed(rows, owners, torch.cat([every * 0, firsts[firsts > 0]])[order])


def _merged_others(folds: Folds, some: Tensor) -> Sums:
    """The sums of the others of `some` folds, added up. Each must have others."""
    firsts = folds.offsets[folds.owners[some]]
    counts = folds.offsets[folds.owners[some] + 1] - firsts - 1
    owners = torch.repeat_interleave(counts)
    pieces = torch.arange(len(owners), device=owners.device) + (firsts + counts - counts.cumsum(0))[owners]
    return merged(taken(folds.sums, pieces + (pieces >= some[owners])), owners, len(some))


def _others(folds: Folds) -> Sums:
    """For each fold, the sums of its item's others. A column that is constant there comes out exactly so."""
    totals = taken(folds.totals, folds.owners)
    rest = totals._replace(
        gram=totals.gram - rebased(folds.sums, totals.shift).gram, n_obs=totals.n_obs - folds.sums.n_obs
    )
    rest = rebased(rest, means_of(rest))
    # A fold with an outlier, or with nearly all the weight, takes the others' digits with it.
    wholes, counts = torch.cat([totals.gram[:, :1, 0], totals.squares], 1), folds.offsets.diff()[folds.owners]
    is_lost = ~(rest.gram.diagonal(0, 1, 2) >= wholes * _LEAST_LEFT).all(1) & (rest.n_obs > 0)
    if len(lost := is_lost.nonzero()[:, 0]):
        for some in lost.split(max(1, _MERGED_BYTES // (rest.gram[0].nbytes * int(counts[lost].max())))):
            own = _merged_others(folds, some)
            put(rest, some, rebased(own, means_of(own)))
    varies = rest.gram.diagonal(0, 1, 2)[:, 1:] > rest.squares * _LEAST_CENTRED
    rest.gram[:, 1:, 1:] *= varies[:, :, None] & varies[:, None]
    rest.gram[:, 0, 1:] = rest.gram[:, 1:, 0] = 0.0
    return rest._replace(squares=rest.gram.diagonal(0, 1, 2)[:, 1:].contiguous())


def limited_losses(folds: Folds, rules: Iterable[Rule]) -> tuple[Tensor, Tensor]:
    """The weighted mean squared error under each of the `rules`, which have limits, (items, K); and whether
    any of an item's fits fell short."""
    rest, own, n_items = _others(folds), folds.sums, len(folds.totals.n_obs)
    columns, is_short = [], torch.zeros_like(own.poisoned)
    for rule in rules:
        fits = kernels_for(own.gram.device).factor_limited(
            rest, rule.take(folds.owners)._replace(min_obs=1, precise=True)
        )
        is_short |= fits.status == NOT_CONVERGED
        factors = residual_factors(fits.params, own.shift, rule.intercept)
        losses = ((own.gram @ factors[:, :, None])[:, :, 0] * factors).sum(1).clamp_(min=0.0)
        columns.append(by_owner(losses.masked_fill_(own.n_obs == 0, 0.0), folds.owners, n_items))
    n_short = by_owner((is_short & (own.n_obs > 0)).double(), folds.owners, n_items)
    return torch.stack(columns, 1).div_(folds.totals.gram[:, :1, 0]), n_short > 0
