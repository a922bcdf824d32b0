"""Fits under `Rule.limits`: by pivoting, several items at a time, and then what is left one by one."""

from typing import Any

import numpy as np
from torch import Tensor

from ..math import active_set, pivoting
from ..records import CPU, Rule, RuleView, Solution, Sums
from ..rows import Rows
from ..rules import NOT_CONVERGED
from .factor import load_lanes, store_lanes, store_param
from .gram import SumsView, mirror, places_of
from .lane_rules import ACTIVE_SET, LIMITS, PIVOTING, Space, Strided, element, work_at
from .launch import address, addresses, inline, kernel, parallel_for, scratch
from .rules import or_nan
from .simd import Vector, advance, any_lane, gather, keep_loops, pointer, splat, store, where
from .solve import through_cache

_LANES = 8


@inline
def _store(
    sums: SumsView,
    slot: int,
    item: int,
    step: int,
    d: int,
    rule: RuleView,
    out: Solution,
    answer: tuple[Space, Vector, tuple[Vector, ...]],
    penalties: Vector,
    wanted: Vector,
) -> bool:
    """Lanes are `step` items apart. Returns whether any is NOT_CONVERGED."""
    keep_loops()
    coef, level, found = answer
    zero, p = where(False, level, 0.0), d + rule.intercept
    n_obs = load_lanes(pointer(sums.n_obs, 0), slot, step, zero)
    poisoned = load_lanes(pointer(sums.poisoned, np.int8(0)), slot, step, zero) != 0.0
    status, is_answered, rank, norm, r2 = LIMITS.outcome(
        found, n_obs, poisoned, zero + rule.min_obs, zero + p, penalties, wanted, rule.rss_accurate
    )
    for k in range(p):
        value = level if k < p - d else element(coef, 0, k - (p - d))
        store_param(out, item * p + k, step * p, or_nan(is_answered, value))
    store_lanes(pointer(out.status, np.int8(0)), item, step, status)
    store_lanes(pointer(out.n_obs, 0), item, step, n_obs)
    store_lanes(pointer(out.rank, np.int32(0)), item, step, where(is_answered, rank + (p - d), 0.0))
    store_lanes(pointer(out.residual_norm, 0.0), item, step, norm)
    store_lanes(pointer(out.r2, 0.0), item, step, r2)
    return any_lane(status == NOT_CONVERGED)


@kernel
def _by_pivoting(
    sums: SumsView,
    origin: int,
    first: int,
    last: int,
    d: int,
    rule: RuleView,
    limits: int,
    apart: int,
    out: Solution,
    space: int,
) -> bool:
    """The first slot of `sums` is item `origin`. Returns whether any item is left."""
    keep_loops()
    zero, is_left = splat(0.0, _LANES), False
    own = Strided(pointer(space, 0.0), 1, _LANES, zero)
    lanes = Space(advance(own.start, (2 * d + 2) * _LANES), zero)
    # The last run overlaps the one before it. Fewer items than lanes go one by one, in every lane.
    step = 1 if last - first >= _LANES else 0
    for start in range(first, last, _LANES if step else 1):
        item = min(start, last - _LANES) if step else start
        slot = item - origin
        for k in range(2 * d + 2 if apart or start == first else 0):
            store(own.start, k * _LANES, gather(pointer(limits, 0.0), item * apart + k, step * apart, zero))
        shift, gram = places_of(sums, slot, d)
        sources = (
            Strided(gram, step * sums.pitch * sums.pitch, 1, zero),
            Strided(shift, step * (d + 1), 1, zero),
            Strided(advance(pointer(sums.squares, 0.0), slot * (d + 1)), step * (d + 1), 1, zero),
        )
        ridge = load_lanes(pointer(rule.ridge, 0.0), item, step, zero) if rule.ridge else zero
        answer = PIVOTING.solve(lanes, sources, sums.pitch, d, own, ridge, rule.intercept)
        lasso, wanted = PIVOTING.entry(own, 2 * d), PIVOTING.entry(own, 2 * d + 1)
        is_left |= _store(sums, slot, item, step, d, rule, out, answer, ridge + lasso, wanted)
    return is_left


@kernel
def _by_active_set(
    sums: SumsView,
    origin: int,
    first: int,
    last: int,
    d: int,
    rule: RuleView,
    limits: int,
    apart: int,
    out: Solution,
    space: int,
    skips: bool,
    is_lower: bool,
) -> None:
    """If it `skips`, only what is left. If `sums` `is_lower`, the rest of each gram is filled in."""
    keep_loops()
    work, zero = work_at(space, d, (d + _LANES) // _LANES * _LANES, splat(0.0, _LANES)), splat(0.0, 1)
    for item in range(first, last):
        if skips and pointer(out.status, np.int8(0))[item] != NOT_CONVERGED:
            continue
        slot, own = item - origin, advance(pointer(limits, 0.0), item * apart)
        shift, gram = places_of(sums, slot, d)
        if is_lower:
            mirror(gram, sums.pitch, d + 2, gram, sums.pitch)
        ridge = pointer(rule.ridge, 0.0)[item] if rule.ridge else 0.0
        sources = gram, shift, advance(pointer(sums.squares, 0.0), slot * (d + 1))
        level, (status, n_inside, rss, tss, scale) = ACTIVE_SET.solve(
            work, sources, sums.pitch, own, ridge, rule.intercept
        )
        coef = Space(advance(work.space, ACTIVE_SET.COEF * work.pitch), zero)
        answer = coef, zero + level, (zero + status, zero + n_inside, zero + rss, zero + tss, zero + scale)
        _store(sums, slot, item, 0, d, rule, out, answer, zero + ridge + own[2 * d], zero + own[2 * d + 1])


def _fill(
    sums: SumsView, origin: int, first: int, last: int, operands: tuple[Any, ...], space: int, is_lower: bool
) -> None:
    is_narrow = operands[0] <= pivoting.WIDEST
    if not is_narrow or _by_pivoting(sums, origin, first, last, *operands, space):
        _by_active_set(sums, origin, first, last, *operands, space, is_narrow, is_lower)


def _work_values(d: int) -> int:
    in_lanes = (pivoting.n_elements(d) + 2 * d + 2) * _LANES
    return max(active_set.n_runs(d) * (d + _LANES), in_lanes * (d <= pivoting.WIDEST))


def _cost(d: int) -> float:
    return 300 + d * (100 + d * d / 4)


def _operands(rule: Rule, d: int, out: Solution) -> tuple[int, RuleView, int, int, Solution]:
    limits: Tensor = rule.limits  # type: ignore[assignment]
    view = RuleView.of(rule, CPU)
    return d, addresses(view), address(limits), limits.stride(0), addresses(out)


def factor_limited(sums: Sums, rule: Rule) -> Solution:
    """An item whose moments have lost their digits is ILL_CONDITIONED, and an rss that has is NaN."""
    n_items, d = len(sums.shift), sums.shift.shape[1] - 1
    out = Solution.of_limited(n_items, d, rule, CPU)
    view, operands = SumsView.of(sums), _operands(rule, d, out)

    def task(first: int, last: int) -> None:
        space = scratch(_work_values(d))
        _fill(view, 0, first, last, operands, space.address, False)

    parallel_for(task, n_items, _cost(d), max(1, int(1e9 / _cost(d))))
    return out


def solve_limited(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor_limited(moments(rows), rule)`."""
    d = rows.n_features
    out = Solution.of_limited(rows.n_items, d, rule, CPU)
    operands = _operands(rule, d, out)

    def finish(sums: SumsView, first: int, last: int, space: int) -> None:
        _fill(sums, first, first, last, operands, space, True)

    through_cache(rows, finish, _work_values(d), _cost(d))
    return out
