"""Moments and factorisation together: in one launch for narrow rows, else through bounded scratch."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ..records import Rule, RuleView, Solution
from ..rows import Rows
from . import plan
from .factor import fill_solution
from .lanes import lane_items
from .launch import gpu_of, launch, launcher
from .moments import moments_between, piece_rows
from .narrow_factor import factor_columns
from .narrow_moments import sum_columns
from .reader import Reader, layout_of, locate, reader_of
from .shared import solve_shared

ABSENT = None


@triton.jit(do_not_specialize=["n_items"])
def _narrow_solve(
    reader: Reader,
    rule: RuleView,
    out: Solution,
    n_items: tl.tensor,
    D: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    item, lane = lane_items(tl.program_id(0), LANES, 32)
    sums = sum_columns(reader, locate(reader, item, item < n_items), lane, D, LANES, UNROLL)
    factor_columns(sums, rule, out, item, (item < n_items) & (lane == 0), item)


def _is_fused(rows: Rows, rule: Rule) -> bool:
    return rows.n_features <= plan.WIDEST_NARROW and not rule.keep_factor


def _is_shared(rows: Rows, rule: Rule) -> bool:
    """That path leaves some targets to repair that `moments` would get right at once."""
    has_one_design = rows.shares(rows.x) and rows.shares(rows.weights) and rows.index is None
    return has_one_design and rule.repairing and rows.omit_nan and plan.pays_to_share(plan.shape_of(rows))


def _fused_launch(rows: Rows, rule: Rule, out: Solution) -> tuple[Any, ...]:
    device, shape = rows.device, plan.shape_of(rows)
    n_programs, lanes, unroll = plan.narrow(shape, gpu_of(device))
    records = reader_of(rows), RuleView.of(rule, device), out
    return _narrow_solve, n_programs, device, *records, shape.n_items, shape.n_features, lanes, unroll


def solve(rows: Rows, rule: Rule) -> Solution:
    """`factor(moments(rows), rule)`, to rounding."""
    device, n_items = rows.device, rows.n_items
    out = Solution.empty((n_items,), rows.n_features, rule, device)
    if _is_shared(rows, rule):
        solve_shared(rows, RuleView.of(rule, device), out)
        return out
    if _is_fused(rows, rule):
        launch(*_fused_launch(rows, rule, out), roomy=plan.is_roomy(gpu_of(device)))
        return out
    step, view = plan.items_in_scratch(rows.n_features), RuleView.of(rule, device)
    for first in range(0, n_items, step):
        fill_solution(moments_between(rows, first, min(first + step, n_items)), view, out, first)
    return out


def prepared(rows: Rows, rule: Rule, out: Solution) -> Callable[..., None] | None:
    """`solve` for other tensors that are laid out and aligned like these, if it is a single launch.

    The result takes the addresses of x, y, the weights and the ridge, then those of a solution's fields,
    with `ABSENT` for None. It keeps none of the tensors.
    """
    if not _is_fused(rows, rule) or _is_shared(rows, rule) or rows.longest > piece_rows(rows):
        return None
    kernel, n_programs, device, reader, view, _, *sizes = _fused_launch(rows, rule, out)
    relaunch = launcher(
        kernel, n_programs, device, reader, view, out, *sizes, roomy=plan.is_roomy(gpu_of(device))
    )
    if relaunch is None:
        return None
    layout, view = layout_of(reader), view._replace(ridge=None, flag=None, gate=None)
    return lambda sources, ridge, fields: relaunch(
        sources + layout, view.readdressed(ridge, device), fields, *sizes
    )
