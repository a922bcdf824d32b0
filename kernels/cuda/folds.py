"""The held-out losses of ridge fits. A program takes item after item, with a penalty in each thread."""

import triton
import triton.language as tl
from torch import Tensor

from ..math import ridge_path
from ..records import Sums, allocate
from . import plan
from .lane_rules import RIDGE_PATH, work_at
from .launch import WARP, gpu_of, launch


@triton.jit(do_not_specialize=["n_items", "d", "n_ridges", "n_values", "intercept"])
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
    LANES: tl.constexpr,
) -> None:
    pitch = tl.cdiv(d + 1, LANES) * LANES
    space += tl.program_id(0).to(tl.int64) * n_values
    moments, work = (
        work_at(space, d, pitch, LANES),
        work_at(space + RIDGE_PATH.n_runs(d) * pitch, d, d * 0 + LANES, LANES),
    )
    for number in range(tl.program_id(0), n_items, tl.num_programs(0)):
        item = tl.cast(number, tl.int64)
        gram, shift = totals.gram + item * (d + 2) * (d + 2), totals.shift + item * (d + 1)
        for done in range(0, n_ridges, LANES):
            k = done + work.lanes
            ridge, loss = tl.load(grid + k, mask=k < n_ridges, other=0.0), tl.full((LANES,), 0.0, tl.float64)
            for fold in range(tl.load(offsets + item), tl.load(offsets + item + 1)):
                own_gram, own_shift = folds.gram + fold * (d + 2) * (d + 2), folds.shift + fold * (d + 1)
                if tl.load(own_gram) > 0.0:
                    RIDGE_PATH.set_moments(moments, gram, shift, own_gram, own_shift, intercept != 0)
                    loss += RIDGE_PATH.held_out_loss(moments, work, gram, tl.load(own_gram), ridge)
            tl.store(out + item * n_ridges + k, loss / tl.load(gram), mask=k < n_ridges)


def fold_losses(totals: Sums, folds: Sums, offsets: Tensor, grid: Tensor, intercept: bool) -> Tensor:
    """(items, K): the weighted mean squared error of each ridge of the `grid`, over all the held-out rows.

    Item i has the `folds` from `offsets[i]` to `offsets[i + 1]`, which add up to its `totals`.
    """
    (n_items, width), device = totals.shift.shape, grid.device
    out, d = allocate((n_items, len(grid)), device), width - 1
    n_values = (ridge_path.n_runs(d) * plan.ceil_div(width, WARP) + ridge_path.n_factor_runs(d)) * WARP
    most = min(plan.resident_warps(gpu_of(device)), plan.SCRATCH_BYTES // (8 * n_values))
    n_programs = min(n_items, max(1, most))
    tensors = totals, folds, offsets, grid, out, allocate((n_programs, n_values), device)
    numbers = n_items, d, len(grid), n_values, int(intercept), WARP
    launch(_fold_losses, n_programs, device, *tensors, *numbers, roomy=True)
    return out
