"""The held-out losses of ridge fits, for many penalties at a time."""

import torch
from torch import Tensor

from ..math import ridge_path
from ..records import CPU, Sums, allocate
from .gram import SumsView, places_of
from .lane_rules import RIDGE_PATH, work_at
from .launch import address, inline, kernel, parallel_for, scratch
from .simd import advance, keep_loops, load, load_part, pointer, splat, store

_COLUMNS, _LANES = 8, 16  # two vectors of penalties hide each other's latency


@inline
def _pitch(d: int) -> int:
    return (d + _COLUMNS) // _COLUMNS * _COLUMNS


@kernel
def _fold_losses(
    totals: SumsView,
    folds: SumsView,
    offsets: int,
    first: int,
    last: int,
    d: int,
    grid: int,
    n_ridges: int,
    intercept: bool,
    out: int,
    space: int,
) -> None:
    keep_loops()
    moments = work_at(space, d, _pitch(d), splat(0.0, _COLUMNS))
    work = work_at(space + 8 * RIDGE_PATH.n_runs(d) * moments.pitch, d, _LANES, splat(0.0, _LANES))
    sums = advance(work.space, RIDGE_PATH.n_factor_runs(d) * _LANES)
    for item in range(first, last):
        shift, gram = places_of(totals, item, d)
        for done in range(0, n_ridges, _LANES):
            store(sums, done, splat(0.0, _LANES))
        for fold in range(pointer(offsets, 0)[item], pointer(offsets, 0)[item + 1]):
            own_shift, own_gram = places_of(folds, fold, d)
            if own_gram[0] > 0.0:
                RIDGE_PATH.set_moments(moments, gram, shift, own_gram, own_shift, intercept)
                for done in range(0, n_ridges, _LANES):
                    ridge = load_part(pointer(grid, 0.0), done, work.lanes, n_ridges - done)
                    loss = RIDGE_PATH.held_out_loss(moments, work, gram, own_gram[0], ridge)
                    store(sums, done, load(sums, done, loss) + loss)
        for k in range(n_ridges):
            pointer(out, 0.0)[item * n_ridges + k] = sums[k] * (1.0 / gram[0])


def fold_losses(totals: Sums, folds: Sums, offsets: Tensor, grid: Tensor, intercept: bool) -> Tensor:
    """(items, K): the weighted mean squared error of each ridge of the `grid`, over all the held-out rows.

    Item i has the `folds` from `offsets[i]` to `offsets[i + 1]`, which add up to its `totals`.
    """
    n_items, d = len(totals.shift), totals.shift.shape[1] - 1
    out, sums = allocate((n_items, len(grid)), CPU, torch.float64), (SumsView.of(totals), SumsView.of(folds))

    def task(first: int, last: int) -> None:
        space = scratch(
            ridge_path.n_runs(d) * (d + _COLUMNS) + (ridge_path.n_factor_runs(d) + 1) * _LANES + len(grid)
        )
        operands = d, address(grid), len(grid), intercept, address(out), space.address
        _fold_losses(*sums, address(offsets), first, last, *operands)

    cost = len(folds.shift) / max(1, n_items) * (len(grid) + _LANES) / _LANES * (d + 2) ** 2 * (10 + d / 3)
    parallel_for(task, n_items, cost, max(1, int(1e9 / max(cost, 1))))
    return out
