"""The held-out losses of ridge fits. A few threads share an item, and take a penalty each at a time."""

import triton
import triton.language as tl
from torch import Tensor

from ..math import ridge_path
from ..records import Sums, allocate
from . import plan
from .access import load, store
from .lane_rules import NARROW_RIDGE_PATH, RIDGE_PATH
from .launch import WARP, gpu_of, launch

_WIDEST_IN_REGISTERS = 16


@triton.jit(do_not_specialize=["n_items", "d", "n_ridges", "lanes", "n_values", "intercept"])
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
    lanes: tl.tensor,
    n_values: tl.tensor,
    intercept: tl.tensor,
    D: tl.constexpr,
) -> None:
    """With a `space`, the matrices lie there, and D is not used."""
    thread, at_once, zero = tl.arange(0, 32), 32 // lanes, tl.full((32,), 0.0, tl.float64)
    if space is not None:
        own_space = space + tl.program_id(0).to(tl.int64) * n_values
        factor = own_space + thread, 32
        shared = own_space + RIDGE_PATH.n_factor_elements(d) * 32 + thread // lanes, at_once
    for first in range(tl.program_id(0).to(tl.int64) * at_once, n_items, tl.num_programs(0) * at_once):
        number = tl.cast(first, tl.int64) + thread // lanes
        item = tl.minimum(number, n_items - 1)
        gram, shift = totals.gram + item * (d + 2) * (d + 2), totals.shift + item * (d + 1)
        start, share = load(offsets + item), 1.0 / load(gram)
        count = tl.where(number < n_items, load(offsets + item + 1) - start, 0).to(tl.int32)
        for done in range(tl.max(count)):
            fold = start + tl.where(done < count, done, 0)
            own_gram, own_shift = folds.gram + fold * (d + 2) * (d + 2), folds.shift + fold * (d + 1)
            weight = load(own_gram)
            if space is None:
                moments = NARROW_RIDGE_PATH.fold_moments(
                    zero, gram, shift, own_gram, own_shift, D, intercept != 0
                )
            else:
                moments = RIDGE_PATH.fold_moments(shared, gram, shift, own_gram, own_shift, d, intercept != 0)
            for base in range(0, n_ridges, lanes):
                k = base + thread % lanes
                places, counts = out + item * n_ridges + k, (k < n_ridges) & (done < count)
                ridge = load(grid + k, mask=counts)
                before = load(places, mask=counts & (done > 0))
                if space is None:
                    loss = NARROW_RIDGE_PATH.held_out_loss(zero, moments, D, weight, ridge)
                else:
                    loss = RIDGE_PATH.held_out_loss(factor, moments, d, weight, ridge)
                store(places, before + tl.where(weight > 0.0, loss, 0.0) * share, mask=counts)


def fold_losses(totals: Sums, folds: Sums, offsets: Tensor, grid: Tensor, intercept: bool) -> Tensor:
    """(items, K): the weighted mean squared error of each ridge of the `grid`, over all the held-out rows.

    Item i has the `folds` from `offsets[i]` to `offsets[i + 1]`, which add up to its `totals`.
    """
    (n_items, width), device = totals.shift.shape, grid.device
    out, d = allocate((n_items, len(grid)), device), width - 1
    gpu, is_narrow = gpu_of(device), d <= _WIDEST_IN_REGISTERS
    # An item's lanes each repeat its `fold_moments`. More of them fill the GPU, or spare memory.
    lanes = plan.power_above(plan.resident_warps(gpu) * WARP // max(1, n_items)) if is_narrow else WARP
    lanes = min(WARP, max(4, lanes), plan.power_above(len(grid)))
    n_values = ridge_path.n_factor_elements(d) * WARP + ridge_path.n_moment_elements(d) * (WARP // lanes)
    n_programs, space = plan.ceil_div(n_items * lanes, WARP), None
    if not is_narrow:
        n_programs = plan.programs_with_scratch(n_programs, WARP, n_values, gpu)
        space = allocate((n_programs, n_values), device)
    numbers = n_items, d, len(grid), lanes, n_values, int(intercept), d * is_narrow
    launch(_fold_losses, n_programs, device, totals, folds, offsets, grid, out, space, *numbers, roomy=True)
    return out
