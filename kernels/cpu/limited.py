"""Fits under `Rule.limits`."""

import math

import numpy as np
from torch import Tensor

from ..math import active_set
from ..records import CPU, Rule, RuleView, Solution, Sums
from ..rows import Rows
from .gram import SumsView, mirror, places_of
from .lane_rules import ACTIVE_SET, work_at
from .launch import address, addresses, kernel, parallel_for, scratch
from .simd import advance, keep_loops, pointer, splat
from .solve import through_cache

_LANES = 8


@kernel
def _fill_limited(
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
    is_lower: bool,
) -> None:
    """The first slot of `sums` is item `origin`. If it `is_lower`, the rest of each gram is filled in."""
    keep_loops()
    work, p = work_at(space, d, (d + _LANES) // _LANES * _LANES, splat(0.0, _LANES)), d + rule.intercept
    for item in range(first, last):
        slot, own_limits = item - origin, advance(pointer(limits, 0.0), item * apart)
        shift, gram = places_of(sums, slot, d)
        if is_lower:
            mirror(gram, sums.pitch, d + 2, gram, sums.pitch)
        ridge = pointer(rule.ridge, 0.0)[item] if rule.ridge else 0.0
        squares, n_obs = advance(pointer(sums.squares, 0.0), slot * (d + 1)), pointer(sums.n_obs, 0)[slot]
        status, level, n_inside, rss, tss, scale = ACTIVE_SET.solve(
            work, gram, sums.pitch, shift, squares, own_limits, ridge, rule.intercept
        )
        fewest = ACTIVE_SET.fewest_rows(np.float64(rule.min_obs), np.float64(p), ridge, own_limits, d)
        poisoned = pointer(sums.poisoned, np.int8(0))[slot] != 0
        status, is_answered, norm, r2 = ACTIVE_SET.outcome(
            status, np.float64(n_obs), fewest, poisoned, rss, tss, scale * rule.rss_accurate
        )
        for k in range(p):
            value = level if k < p - d else work.space[ACTIVE_SET.COEF * work.pitch + k - (p - d)]
            pointer(out.params, 0.0)[item * p + k] = value if is_answered else math.nan
            if out.rounded:
                pointer(out.rounded, np.float32(0))[item * p + k] = value if is_answered else math.nan
        pointer(out.status, np.int8(0))[item], pointer(out.n_obs, 0)[item] = int(status), n_obs
        pointer(out.rank, np.int32(0))[item] = int(n_inside) + p - d if is_answered else 0
        pointer(out.residual_norm, 0.0)[item], pointer(out.r2, 0.0)[item] = norm, r2


def _work_values(d: int) -> int:
    return active_set.n_runs(d) * (d + _LANES)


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
        _fill_limited(view, 0, first, last, *operands, space.address, False)

    parallel_for(task, n_items, _cost(d), max(1, int(1e9 / _cost(d))))
    return out


def solve_limited(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor_limited(moments(rows), rule)`."""
    d = rows.n_features
    out = Solution.of_limited(rows.n_items, d, rule, CPU)
    operands = _operands(rule, d, out)

    def finish(sums: SumsView, first: int, last: int, space: int) -> None:
        _fill_limited(sums, first, first, last, *operands, space, True)

    through_cache(rows, finish, _work_values(d), _cost(d))
    return out
