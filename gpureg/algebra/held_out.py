"""Held-out losses of ridge fits from the rows themselves, fold by fold."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..kernels.rows import Rows
from . import elimination, spectral
from .blocks import (
    Block,
    alike_targets,
    block_bytes,
    blocks_of,
    centred,
    centred_closely,
    is_large,
    piece_length,
    piece_of,
)
from .condensing import Table, each_with_the_rest, narrowed, shortened
from .elimination import Path

_LEAST_LOSS = 2.0**-24  # of y's variance: the least that singular values leave its digits
_LARGE_MEAN = 2.0**6  # of y's spread: a larger mean leaves enough rounding to take out
_MOST_APART = 2.0**-21  # of a loss: how far two ways to condense a large design may disagree


def fold_starts(n_used: Array, n_folds: int) -> Array:
    """(..., folds): the used rows before each, where the first folds take the remainder."""
    xp: Any = torch if isinstance(n_used, Tensor) else np
    folds, n_used = xp.arange(n_folds, device=n_used.device), n_used[..., None]
    return folds * (n_used // n_folds) + xp.minimum(folds, n_used % n_folds)


class Validation(NamedTuple):
    """The folds are the rows' labels, or `n_folds` blocks, or else single rows."""

    grid: Tensor  # on the device that does the work
    n_folds: int | None
    intercept: bool
    eliminates: bool  # otherwise singular values serve, and a loss that they cannot give is NaN
    share: float = 1.0  # of the longest piece of a large design

    def _folds(self, block: Block) -> Tensor | None:
        """(D, n): each used row's, from 1."""
        used = block.weights > 0
        if block.labels is not None:  # each design numbers its own labels
            ranked, order = block.labels.where(used, -1.0).sort(1)
            numbers = (ranked.diff(prepend=torch.full_like(ranked[:, :1], -1.0)) != 0).cumsum(1)
            return torch.empty_like(numbers).scatter_(1, order, numbers)
        if self.n_folds is None:
            return None
        return torch.searchsorted(fold_starts(used.sum(1), self.n_folds), used.cumsum(1)) * used

    def _paths(self, block: Block, folds: Tensor | None, scored: Tensor, grid: Tensor) -> Iterator[Path]:
        method = elimination if self.eliminates else spectral
        if folds is None:
            path, is_apart = method.leave_one_out(block, scored, self.intercept, grid)
            yield path
            folds = is_apart.cumsum(1) * is_apart
        for fold in range(int(folds.max())):
            yield method.held_out(block, folds == fold + 1, self.intercept, grid)

    def _runs(self) -> Iterator[range]:
        """Of the ridges that share a decomposition."""
        kinds = ((self.grid == 0) & self.eliminates).tolist()
        for _, run in itertools.groupby(range(len(kinds)), kinds.__getitem__):
            places = list(run)
            yield range(places[0], places[-1] + 1)

    def _targets(self, block: Block, most: int, floors: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Items and their y as a path takes it, `most` at a time. Raises any `floors` to what they need."""
        weights = block.weights
        roots, total = weights.sqrt()[:, None], weights.sum(1)[:, None, None]
        is_unweighted = bool((roots == 1).all())
        for items, y in block.targets():
            if not self.eliminates:
                y, mean = (own.mT for own in centred(y.mT, weights, self.intercept))
                y = y if is_unweighted else y * roots
                spread = torch.linalg.vector_norm(y, dim=2, keepdim=True) / total.sqrt()
                if (mean.abs() > spread * _LARGE_MEAN).any():
                    y = y - y @ roots.mT / total * roots
                if floors is not None:
                    floors[items] = (spread[..., 0].square() * _LEAST_LOSS).to(floors.device)
            yield from zip(items.split(most, 1), y.split(most, 1), strict=True)

    def _narrow(self, block: Block) -> Block:
        x = block.weights.new_zeros(*block.weights.shape, 1)
        for piece in block.columns(self.share) if block.is_raw else ():
            x = narrowed(torch.cat([x, centred_closely(piece, block.weights, self.intercept)[0]], 2))
        return block._replace(x=x, is_raw=False) if block.is_raw or not block.x.shape[2] else block

    def _add(self, block: Block, out: Tensor, floors: Tensor, n_scored: int | None = None) -> None:
        """Add the losses of the block's rows, or of the first `n_scored`, to `out`. Set the least loss that
        each of its items can trust, or minus infinity for one that has no loss."""
        block, folds, scored = self._narrow(block), self._folds(block), block.weights > 0
        is_void = block.poisoned | ((scored.sum(1) if folds is None else folds.amax(1)) < 2)
        (count, n, d), total = block.x.shape, block.weights.sum(1)[:, None, None]
        scored[:, n if n_scored is None else n_scored :] = False
        room = max(1, block_bytes(self.grid.device) // (2 * count * (min(n, d) + 1)))  # ridges times rows
        step = min(max(1, room // n), len(self.grid))
        unset: Tensor | None = floors
        for run in self._runs():
            for path in self._paths(block, folds, scored, self.grid[run.start : run.stop]):
                for first in run[::step]:
                    some = slice(first, min(first + step, run.stop))
                    losses = path(self.grid[some])
                    for items, y in self._targets(block, max(1, room // step), unset):
                        found = losses(y).div_(total).flatten(0, 1).to(out.device)
                        out[:, some].index_add_(0, items.flatten(), found)
                    unset = None
        for items, _ in block.targets() if is_void.any() else ():
            floors[items[is_void.to(out.device)]] = -math.inf

    def _add_tall(self, rows: Rows, items: Tensor, out: Tensor, floors: Tensor) -> None:
        """`_add`, for targets of one design that has too many rows to copy."""
        length, device = piece_length(rows.n_features + len(items), self.share), self.grid.device
        firsts = range(0, int(rows.lengths()[items[0]]), length)

        def table(piece: Block) -> Table:
            values = torch.cat([*piece.columns(), next(piece.targets())[1].mT], 2)
            labels, used = piece.weights * 0 if piece.labels is None else piece.labels, piece.weights > 0
            return Table(values[used], piece.weights[used], labels[used])

        before, origin, is_poisoned = [0], None, False
        for piece in (piece_of(rows, items, first, length, device) for first in firsts):
            before.append(before[-1] + int((piece.weights > 0).sum()))
            is_poisoned |= bool(piece.poisoned)
            if origin is None and before[-1]:  # a large mean would take the digits of the condensed rows
                origin = table(piece).values.median(0).values * self.intercept
        if is_poisoned or origin is None:
            floors[items] = -math.inf
            return

        def read(number: int) -> Table:
            own = table(piece_of(rows, items, firsts[number], length, device))
            own.values.sub_(origin)
            if self.n_folds is None:
                return own
            starts = fold_starts(torch.tensor(before[-1], device=device), self.n_folds)
            places = torch.arange(before[number], before[number + 1], device=device)
            return own._replace(labels=torch.searchsorted(starts, places, right=True).double())

        if self.n_folds is not None or rows.labels is not None:
            self._add(shortened(map(read, range(len(firsts)))).block(items), out, floors)
            return
        for own, n_scored in each_with_the_rest(read, range(len(firsts))):
            self._add(own.block(items)._replace(labels=None), out, floors, n_scored)

    def fill(self, out: Tensor, rows: Rows, only: Tensor) -> None:
        """Set the losses, (items, K), of the items in the mask `only`. All of an item's are NaN if any lacks
        digits, and infinite if it is poisoned or has one fold."""
        out.masked_fill_(only[:, None], 0.0)
        lengths, rank = rows.lengths(), min(rows.longest, rows.n_features) + 1
        floors = out.new_zeros(len(out)).masked_fill_(lengths == 0, -math.inf)
        is_condensed = is_large(lengths, rows.n_features + 1) & only
        is_tall = is_condensed & (lengths > 4 * rows.n_features)
        for items in alike_targets(rows, is_tall.nonzero()[:, 0]) if is_tall.any() else ():
            self._add_tall(rows, items, out, floors)
        for block in blocks_of(rows, self.grid.device, rank * min(len(self.grid), 8), only=only & ~is_tall):
            if block.x.shape[1]:
                self._add(block, out, floors)
        out[~((out.amin(1) >= floors) & (out.amax(1) < math.inf)) & only] = math.nan
        out[floors == -math.inf] = math.inf
        if self.eliminates and self.share == 1 and is_condensed.any():
            # Condensing rounds, which elimination cannot see. Other pieces round differently.
            first = out[is_condensed]
            self._replace(share=0.75).fill(out, rows, is_condensed)
            is_apart = ((out[is_condensed] - first).abs() > first * _MOST_APART).any(1)
            out[is_condensed.nonzero()[is_apart, 0]] = math.nan
