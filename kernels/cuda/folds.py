"""The held-out losses of ridge fits. A few threads share an item, and take a penalty each at a time."""

import triton
import triton.language as tl
from torch import Tensor

from ..math import ridge_path
from ..records import Sums, allocate
from . import plan
from .access import load, store
from .lane_rules import NARROW_RIDGE_PATH, RIDGE_PATH
from .lanes import lane_max, lane_min, lane_sum
from .launch import WARP, gpu_of, launch
from .reader import INFINITY

_WIDEST_IN_REGISTERS = 16


@triton.jit(do_not_specialize=["n_items", "d", "n_ridges", "n_values", "intercept", "min_obs"])
def _fold_losses(
    totals: Sums,
    folds: Sums,
    offsets: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    space: tl.tensor,
    n_items: tl.tensor,
    d: tl.tensor,
    n_ridges: tl.tensor,
    n_values: tl.tensor,
    intercept: tl.tensor,
    min_obs: tl.tensor,
    D: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """With a `space`, the matrices lie there, and D is not used."""
    thread, at_once, zero = tl.arange(0, 32), 32 // LANES, tl.full((32,), 0.0, tl.float64)
    if space is not None:
        own_space = space + tl.program_id(0).to(tl.int64) * n_values
        factor = own_space + thread, 32
        shared = own_space + RIDGE_PATH.n_factor_elements(d) * 32 + thread // LANES, at_once
    least_ridge = tl.full((), INFINITY, tl.float64)
    for base in range(0, n_ridges, 32):
        ridges = load(grid + base + thread, base + thread < n_ridges)
        least_ridge = tl.minimum(least_ridge, tl.min(tl.where(base + thread < n_ridges, ridges, INFINITY)))
    for first in range(tl.program_id(0).to(tl.int64) * at_once, n_items, tl.num_programs(0) * at_once):
        number = tl.cast(first, tl.int64) + thread // LANES
        item = tl.minimum(number, n_items - 1)
        every = (
            totals.gram + item * (d + 2) * (d + 2),
            totals.shift + item * (d + 1),
            totals.squares + item * (d + 1),
        )
        start, n_obs, most_terms, flaws = load(offsets + item), load(totals.n_obs + item), zero, zero
        count = tl.where(number < n_items, load(offsets + item + 1) - start, 0).to(tl.int32)
        is_void, least = (load(totals.poisoned + item) != 0) | (n_obs < min_obs), zero + INFINITY
        for done in range(tl.max(count)):
            fold = start + tl.where(done < count, done, 0)
            own_gram, own_shift = folds.gram + fold * (d + 2) * (d + 2), folds.shift + fold * (d + 1)
            weight = load(own_gram)
            is_void |= load(folds.n_obs + fold) == n_obs
            if space is None:
                moments = NARROW_RIDGE_PATH.fold_moments(zero, every, own_gram, own_shift, D, intercept != 0)
            else:
                moments = RIDGE_PATH.fold_moments(shared, every, own_gram, own_shift, d, intercept != 0)
            for base in range(0, n_ridges + 1, LANES):
                k = base + thread % LANES
                places, counts = out + item * n_ridges + k, (k < n_ridges) & (done < count)
                ridge = tl.where(k < n_ridges, load(grid + k, k < n_ridges), least_ridge)
                before = load(places, counts & (done > 0))
                if space is None:
                    loss, terms = NARROW_RIDGE_PATH.held_out_loss(
                        zero, moments, D, weight, ridge, k >= n_ridges
                    )
                else:
                    loss, terms = RIDGE_PATH.held_out_loss(factor, moments, d, weight, ridge, k >= n_ridges)
                loss, terms = before + tl.where(weight > 0.0, loss, 0.0), tl.where(weight > 0.0, terms, 0.0)
                store(places, loss, counts)
                most_terms, flaws = tl.where(terms > most_terms, terms, most_terms), flaws + terms * 0.0
                least = tl.where(counts & (done == count - 1) & (loss < least), loss, least)
        flaw = RIDGE_PATH.flaw(
            lane_min(least, LANES), lane_max(most_terms, LANES), lane_sum(flaws, LANES), is_void
        )
        share = 1.0 / load(every[0])
        for base in range(0, n_ridges, LANES):
            k = base + thread % LANES
            places, counts = out + item * n_ridges + k, (k < n_ridges) & (number < n_items)
            store(places, tl.where(flaw == 0.0, load(places, counts) * share, flaw), counts)


def fold_losses(
    totals: Sums, folds: Sums, offsets: Tensor, grid: Tensor, intercept: bool, min_obs: int
) -> Tensor:
    """(items, K): the weighted mean squared error of each ridge of the `grid`, over all the held-out rows.

    Item i has those of the `folds` from `offsets[i]` to `offsets[i + 1]` that have weight, and `totals` for
    all its rows. Its losses are all NaN if any lacks digits, and infinite if it is poisoned, has one fold, or
    has fewer rows than `min_obs`.
    """
    (n_items, width), device = totals.shift.shape, grid.device
    out, d = allocate((n_items, len(grid)), device), width - 1
    gpu, is_narrow = gpu_of(device), d <= _WIDEST_IN_REGISTERS
    # An item's lanes each repeat its `fold_moments`. More of them fill the GPU, or spare memory.
    lanes = 4 if is_narrow and 4 * n_items >= plan.resident_warps(gpu) * WARP else WARP
    n_values = ridge_path.n_factor_elements(d) * WARP + ridge_path.n_moment_elements(d) * (WARP // lanes)
    n_programs, space = plan.ceil_div(n_items * lanes, WARP), None
    if not is_narrow:
        n_programs = plan.programs_with_scratch(n_programs, WARP, n_values, gpu)
        space = allocate((n_programs, n_values), device)
    numbers = n_items, d, len(grid), n_values, int(intercept), min_obs, d * is_narrow, lanes
    launch(_fold_losses, n_programs, device, totals, folds, offsets, grid, out, space, *numbers, roomy=True)
    return out
