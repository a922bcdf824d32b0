"""Fits under `Rule.limits`. A program takes one item after another, with a coefficient in each thread."""

import triton
import triton.language as tl

from ..math import active_set
from ..records import Rule, RuleView, Solution, Sums, allocate
from ..rows import Rows
from . import plan
from .lane_rules import ACTIVE_SET, work_at
from .launch import WARP, gpu_of, launch
from .moments import moments
from .rank import store_param
from .rules import or_nan

_MOST_LANES = 8 * WARP


@triton.jit(do_not_specialize=["apart", "n_items", "d", "pitch", "n_runs"])
def _limited(
    sums: Sums,
    rule: RuleView,
    limits: tl.tensor,
    out: Solution,
    space: tl.tensor,
    apart: tl.tensor,
    n_items: tl.tensor,
    d: tl.tensor,
    pitch: tl.tensor,
    n_runs: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    work = work_at(space + tl.program_id(0).to(tl.int64) * n_runs * pitch, d, pitch, LANES)
    for number in range(tl.program_id(0), n_items, tl.num_programs(0)):
        item, ridge = tl.cast(number, tl.int64), work.zero
        if rule.ridge is not None:
            ridge = tl.load(rule.ridge + item)
        gram, own_limits, n_obs = (
            sums.gram + item * (d + 2) * (d + 2),
            limits + item * apart,
            tl.load(sums.n_obs + item),
        )
        shift, squares = sums.shift + item * (d + 1), sums.squares + item * (d + 1)
        status, level, n_inside, rss, tss, scale = ACTIVE_SET.solve(
            work, gram, d + 2, shift, squares, own_limits, ridge, d * 0 < FIRST
        )
        fewest = ACTIVE_SET.fewest_rows(work.zero + rule.min_obs, work.zero + d + FIRST, ridge, own_limits, d)
        status, is_answered, norm, r2 = ACTIVE_SET.outcome(
            status,
            work.zero + n_obs,
            fewest,
            tl.load(sums.poisoned + item) != 0,
            rss,
            tss,
            scale * rule.rss_accurate,
        )
        for first in range(0, d + FIRST, LANES):
            k = first + work.lanes
            coef = tl.load(work.space + ACTIVE_SET.COEF * pitch + k - FIRST, mask=k >= FIRST, other=0.0)
            store_param(
                out,
                item * (d + FIRST) + k,
                or_nan(is_answered, tl.where(k < FIRST, level, coef)),
                k < d + FIRST,
            )
        tl.store(out.status + item, status.to(tl.int8))
        tl.store(out.n_obs + item, n_obs)
        tl.store(out.rank + item, tl.where(is_answered, n_inside + FIRST, 0.0).to(tl.int32))
        tl.store(out.residual_norm + item, norm)
        tl.store(out.r2 + item, r2)


def factor_limited(sums: Sums, rule: Rule) -> Solution:
    """An item whose moments have lost their digits is ILL_CONDITIONED, and an rss that has is NaN."""
    (n_items, width), device = sums.shift.shape, sums.shift.device
    assert rule.limits is not None
    d, lanes = width - 1, min(_MOST_LANES, max(WARP, plan.power_above(width)))
    out, n_runs, pitch = (
        Solution.of_limited(n_items, d, rule, device),
        active_set.n_runs(d),
        plan.ceil_div(width, lanes) * lanes,
    )
    most = min(
        plan.resident_warps(gpu_of(device)) * WARP // lanes, plan.SCRATCH_BYTES // (8 * n_runs * pitch)
    )
    n_programs = min(n_items, max(1, most))
    launch(
        _limited,
        n_programs,
        device,
        *(sums, RuleView.of(rule, device), rule.limits, out, allocate((n_programs, n_runs, pitch), device)),
        *(rule.limits.stride(0), n_items, d, pitch, n_runs, lanes),
        warps=lanes // WARP,
        roomy=True,
        enable_fp_fusion=False,  # an item's lanes must agree to the bit on what they branch on
    )
    return out


def solve_limited(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor_limited(moments(rows), rule)`."""
    return factor_limited(moments(rows), rule)
