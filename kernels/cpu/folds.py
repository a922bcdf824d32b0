"""The held-out losses of ridge fits, for many penalties at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from ..math import ridge_path
from ..records import CPU, Sums, allocate
from .gram import SumsView, places_of
from .lane_rules import RIDGE_PATH, Space, work_at
from .launch import address, kernel, parallel_for, scratch
from .simd import advance, fma, keep_loops, largest, load, load_part, pointer, splat, store, total, where

_FEW_LANES, _MANY_LANES = 8, 32  # several vectors of penalties hide each other's latency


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
    min_obs: int,
    out: int,
    space: int,
    lanes_like: tuple[int, ...],
) -> None:
    keep_loops()
    zero, width = splat(0.0, lanes_like), len(lanes_like)
    lanes = Space(pointer(space, 0.0), zero)
    sums = advance(lanes.start, RIDGE_PATH.n_factor_elements(d) * width)
    scalars = Space(advance(sums, n_ridges + width), 0.0)
    least_ridge, places = math.inf, work_at(0, d, 0, zero).lanes
    for k in range(n_ridges):
        least_ridge = min(least_ridge, pointer(grid, 0.0)[k])
    for item in range(first, last):
        shift, gram = places_of(totals, item, d)
        every = gram, shift, advance(pointer(totals.squares, 0.0), item * (d + 1))
        n_obs, most_terms, flaws = pointer(totals.n_obs, 0)[item], zero, zero
        is_void = pointer(totals.poisoned, np.int8(0))[item] != 0 or n_obs < min_obs
        for done in range(0, n_ridges + 1, width):
            store(sums, done, zero)
        for fold in range(pointer(offsets, 0)[item], pointer(offsets, 0)[item + 1]):
            own_shift, own_gram = places_of(folds, fold, d)
            is_void |= pointer(folds.n_obs, 0)[fold] == n_obs
            if own_gram[0] > 0.0:
                moments = RIDGE_PATH.fold_moments(scalars, every, own_gram, own_shift, d, intercept)
                for done in range(0, n_ridges + 1, width):
                    is_probe = places >= n_ridges - done
                    ridge = where(
                        is_probe, least_ridge, load_part(pointer(grid, 0.0), done, zero, n_ridges - done)
                    )
                    loss, terms = RIDGE_PATH.held_out_loss(lanes, moments, d, own_gram[0], ridge, is_probe)
                    store(sums, done, load(sums, done, loss) + loss)
                    most_terms, flaws = where(terms > most_terms, terms, most_terms), fma(terms, 0.0, flaws)
        least = math.inf
        for k in range(n_ridges):
            least = min(least, sums[k])
        flaw = RIDGE_PATH.flaw(least, largest(most_terms), total(flaws), is_void)
        for k in range(n_ridges):
            pointer(out, 0.0)[item * n_ridges + k] = sums[k] * (1.0 / gram[0]) if flaw == 0.0 else flaw


def fold_losses(
    totals: Sums, folds: Sums, offsets: Tensor, grid: Tensor, intercept: bool, min_obs: int
) -> Tensor:
    """(items, K): the weighted mean squared error of each ridge of the `grid`, over all the held-out rows.

    Item i has those of the `folds` from `offsets[i]` to `offsets[i + 1]` that have weight, and `totals` for
    all its rows. Its losses are all NaN if any lacks digits, and infinite if it is poisoned, has one fold, or
    has fewer rows than `min_obs`.
    """
    n_items, d = len(totals.shift), totals.shift.shape[1] - 1
    out, sums = allocate((n_items, len(grid)), CPU, torch.float64), (SumsView.of(totals), SumsView.of(folds))
    width = _FEW_LANES if len(grid) < _FEW_LANES else _MANY_LANES

    def task(first: int, last: int) -> None:
        space = scratch(
            ridge_path.n_moment_elements(d) + (ridge_path.n_factor_elements(d) + 1) * width + len(grid)
        )
        operands = d, address(grid), len(grid), intercept, min_obs, address(out), space.address, (0,) * width
        _fold_losses(*sums, address(offsets), first, last, *operands)

    cost = len(folds.shift) / max(1, n_items) * (len(grid) + width) / width * (d + 2) ** 2 * (10 + d / 3)
    parallel_for(task, n_items, cost, max(1, int(1e9 / max(cost, 1))))
    return out
