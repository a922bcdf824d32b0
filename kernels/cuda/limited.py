"""Fits under `Rule.limits`: by pivoting, with an item in each thread, and then what is left one by one."""

import triton
import triton.language as tl

from .. import rules
from ..math import active_set, pivoting
from ..records import Rule, RuleView, Solution, Sums, allocate
from ..rows import Rows
from . import plan
from .access import load, store
from .lane_rules import ACTIVE_SET, LIMITS, PIVOTING, work_at
from .launch import WARP, gpu_of, launch
from .moments import moments_between
from .rules import or_nan

_MOST_LANES = 8 * WARP
_NOT_CONVERGED = tl.constexpr(rules.NOT_CONVERGED)


@triton.jit
def _inputs(sums: Sums, rule: RuleView, item: tl.tensor, d: tl.tensor) -> tl.tuple:
    ridge = tl.full(item.shape, 0.0, tl.float64)
    if rule.ridge is not None:
        ridge = load(rule.ridge + item)
    gram = sums.gram + item * (d + 2) * (d + 2)
    return (gram, sums.shift + item * (d + 1), sums.squares + item * (d + 1)), ridge


@triton.jit
def _store_param(out: Solution, place: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    store(out.params + place, value, mask)
    if out.rounded is not None:
        store(out.rounded + place, value, mask)


@triton.jit
def _store(
    sums: Sums,
    rule: RuleView,
    out: Solution,
    item: tl.tensor,
    d: tl.tensor,
    limits: tl.tensor,
    ridge: tl.tensor,
    level: tl.tensor,
    found: tl.tuple,
) -> tl.tensor:
    """All but the coefficients. Returns whether those count."""
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    n_obs, zero = load(sums.n_obs + item), tl.full(item.shape, 0.0, tl.float64)
    status, is_answered, rank, norm, r2 = LIMITS.outcome(
        found,
        zero + n_obs,
        load(sums.poisoned + item) != 0,
        zero + rule.min_obs,
        zero + d + FIRST,
        ridge + load(limits + 2 * d),
        load(limits + 2 * d + 1),
        rule.rss_accurate,
    )
    if FIRST:
        _store_param(out, item * (d + 1), or_nan(is_answered, level), None)
    store(out.status + item, status.to(tl.int8))
    store(out.n_obs + item, n_obs)
    store(out.rank + item, tl.where(is_answered, rank + FIRST, 0.0).to(tl.int32))
    store(out.residual_norm + item, norm)
    store(out.r2 + item, r2)
    return is_answered


@triton.jit(do_not_specialize=["apart", "n_items"])
def _by_pivoting(
    sums: Sums,
    rule: RuleView,
    limits: tl.tensor,
    out: Solution,
    apart: tl.tensor,
    n_items: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Threads past the end repeat the last item."""
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    item = tl.minimum(tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32), n_items - 1)
    sources, ridge = _inputs(sums, rule, item, D)
    own, zero = limits + item * apart, tl.full((32,), 0.0, tl.float64)
    coef, level, found = PIVOTING.solve(zero, sources, D + 2, D, own, ridge, FIRST == 1)
    is_answered = _store(sums, rule, out, item, D, own, ridge, level, found)
    for j in tl.static_range(D):
        _store_param(out, item * (D + FIRST) + FIRST + j, or_nan(is_answered, coef[j]), None)


@triton.jit(do_not_specialize=["apart", "n_items", "d", "pitch", "n_runs", "run", "skips"])
def _by_active_set(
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
    run: tl.tensor,
    skips: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """A program looks at a `run` of items at a time. If it `skips`, it solves only what is left."""
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    work = work_at(space + tl.program_id(0).to(tl.int64) * n_runs * pitch, d, pitch, LANES)
    for start in range(tl.program_id(0).to(tl.int64) * run, n_items, tl.num_programs(0) * run):
        is_left = (work.lanes < run) & (start + work.lanes < n_items)
        is_left &= (skips == 0) | (tl.load(out.status + start + work.lanes, mask=is_left) == _NOT_CONVERGED)
        place = tl.min(tl.where(is_left, work.lanes, LANES))
        while place < LANES:
            item = tl.cast(start, tl.int64) + place
            sources, ridge = _inputs(sums, rule, item, d)
            own = limits + item * apart
            level, found = ACTIVE_SET.solve(work, sources, d + 2, own, ridge, d * 0 < FIRST)
            is_answered = _store(sums, rule, out, item, d, own, ridge, level, found)
            for first in range(0, d, LANES):
                k = first + work.lanes
                coef = tl.load(work.space + ACTIVE_SET.COEF * pitch + k)
                _store_param(out, item * (d + FIRST) + FIRST + k, or_nan(is_answered, coef), k < d)
            place = tl.min(tl.where(is_left & (work.lanes > place), work.lanes, LANES))


def _fill(sums: Sums, rule: Rule, out: Solution) -> None:
    (n_items, width), device = sums.shift.shape, sums.shift.device
    assert rule.limits is not None
    d, lanes = width - 1, min(_MOST_LANES, max(WARP, plan.power_above(width)))
    n_runs = active_set.n_runs(d)
    tensors = sums, RuleView.of(rule, device), rule.limits, out
    numbers, is_narrow = (rule.limits.stride(0), n_items, d), d <= pivoting.WIDEST
    if is_narrow:
        launch(_by_pivoting, plan.ceil_div(n_items, WARP), device, *tensors, *numbers, roomy=True)
        if rule.repairing and not (out.status == rules.NOT_CONVERGED).any():  # only such a rule may wait
            return
    pitch = plan.ceil_div(width, lanes) * lanes
    n_programs = plan.programs_with_scratch(n_items, lanes, n_runs * pitch, gpu_of(device))
    run = max(1, min(lanes, n_items // max(1, 4 * n_programs))) if is_narrow else 1
    launch(
        _by_active_set,
        n_programs,
        device,
        *(*tensors, allocate((n_programs, n_runs, pitch), device)),
        *(*numbers, pitch, n_runs, run, int(is_narrow), lanes),
        warps=lanes // WARP,
        roomy=True,
        enable_fp_fusion=False,  # an item's lanes must agree to the bit on what they branch on
    )


def factor_limited(sums: Sums, rule: Rule) -> Solution:
    """An item whose moments have lost their digits is ILL_CONDITIONED, and an rss that has is NaN."""
    out = Solution.of_limited(len(sums.shift), sums.shift.shape[1] - 1, rule, sums.shift.device)
    _fill(sums, rule, out)
    return out


def solve_limited(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor_limited(moments(rows), rule)`."""
    out, step = (
        Solution.of_limited(rows.n_items, rows.n_features, rule, rows.device),
        plan.items_in_scratch(rows.n_features),
    )
    step -= step % WARP if step > WARP else 0  # so that each run's results are aligned alike
    for first in range(0, rows.n_items, step):
        items = slice(first, min(first + step, rows.n_items))
        own = Solution._make(field if field is None else field[items] for field in out)
        _fill(moments_between(rows, items.start, items.stop), rule.take(items), own)
    return out
