"""Moments and factorisation together: in one launch for narrow rows, else through bounded scratch."""

import triton
import triton.language as tl

from ..records import Rule, Solution
from ..rows import Rows
from . import plan
from .factor import fill_solution
from .lanes import lane_items
from .launch import gpu_of, launch
from .moments import moments_between
from .narrow_factor import factor_columns
from .narrow_moments import sum_columns
from .rank import RuleView, view_of
from .reader import Reader, locate, reader_of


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
    factor_columns(sums, rule, out, item, (item < n_items) & (lane == 0))


def solve(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor(moments(rows), rule)`."""
    device, shape, view = rows.device, plan.shape_of(rows), view_of(rule)
    n_items, n_features = shape.n_items, shape.n_features
    out = Solution.empty(n_items, n_features, rule, device)
    if n_features <= plan.WIDEST_NARROW and not rule.keep_factor:
        n_programs, lanes, unroll = plan.narrow(shape, gpu_of(device))
        arguments = (reader_of(rows), view, out, n_items, n_features, lanes, unroll)
        launch(_narrow_solve, n_programs, device, *arguments)
        return out
    step = plan.items_in_scratch(n_features)
    for first in range(0, n_items, step):
        fill_solution(moments_between(rows, first, min(first + step, n_items)), view, out, first)
    return out
