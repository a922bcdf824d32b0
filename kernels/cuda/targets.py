"""The fits of many targets, from their products with the orthonormal columns of their one design."""

import triton
import triton.language as tl
from torch import Tensor

from ..records import Rule, RuleView, Solution
from . import plan
from .launch import launch
from .rank import store_param
from .rules import TARGETS, or_nan

_TILE = tl.constexpr(16)  # targets and parameters


@triton.jit(do_not_specialize=["n_items", "d"])
def _finish_targets(
    sums: tl.tensor,
    design: Solution,
    weight: tl.tensor,
    rule: RuleView,
    out: Solution,
    n_items: tl.tensor,
    d: tl.tensor,
) -> None:
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    item, p = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)[:, None], d + FIRST
    live, sums, tile = item < n_items, sums + tl.minimum(item, n_items - 1) * (d + 3), tl.arange(0, _TILE)
    shift, squares, zero = tl.load(sums), tl.load(sums + 1), tl.full((_TILE, _TILE), 0.0, tl.float64)
    explained, coef_squares, terms, mean = zero, zero, zero, zero
    for left in range(0, p, _TILE):
        j, params = left + tile[None, :], zero
        for top in range(left, p, _TILE):  # the root is lower triangular
            k = top + tile[:, None]
            products = tl.load(sums + 2 + top + tile[None, :], mask=top + tile[None, :] < p, other=0.0)
            root = tl.load(design.root + k * p + j, mask=(k < p) & (j < p), other=0.0)
            params = tl.dot(products, root, params, input_precision="ieee", out_dtype=tl.float64)
            if left == 0:
                explained += products * products
        known, is_slope = tl.load(design.params + j, mask=j < p, other=0.0), (j >= FIRST) & (j < p)
        params = tl.where(known == known, tl.where(j < FIRST, params + shift, params), 0.0)
        store_param(out, item * p + j, or_nan(known == known, params), live & (j < p))
        coef_squares += tl.where(is_slope, params * params, 0.0)
        terms += tl.abs(params) * tl.load(design.norms + j - FIRST, mask=is_slope, other=0.0)
        mean += params * tl.load(design.centre + j - FIRST, mask=is_slope, other=1.0)

    level, penalty = tl.load(sums + (2 if FIRST else 2 + d)), 0.0
    if not FIRST:
        level = tl.where(tl.load(design.has_constant + item * 0) != 0, level, 0.0)
        tl.store(out.has_constant + item, tl.load(design.has_constant), mask=live)
    if rule.ridge is not None:
        penalty = tl.sum(coef_squares, 1)[:, None] * tl.load(rule.ridge)
    explained = tl.sum(explained, 1)[:, None]
    status, norm, r2 = TARGETS.outcome(
        tl.load(design.status + item * 0), squares, explained, level, penalty, rule.rss_accurate
    )
    tl.store(out.status + item, status, mask=live)
    tl.store(out.n_obs + item, tl.load(design.n_obs), mask=live)
    tl.store(out.rank + item, tl.load(design.rank), mask=live)
    tl.store(out.residual_norm + item, norm, mask=live)
    tl.store(out.r2 + item, r2, mask=live)
    if out.rounding is not None:
        rounding = TARGETS.rounding_of(tl.sum(terms, 1)[:, None], squares, shift, tl.load(weight))
        tl.store(out.rounding + item, rounding, mask=live)
    if FIRST and (out.root is not None or out.basis is not None):
        tl.store(out.centre + item * (d + 1) + d, tl.sum(mean, 1)[:, None], mask=live)


def finish_targets(sums: Tensor, design: Solution, weight: Tensor, rule: Rule, out: Solution) -> None:
    """Fill in what differs from target to target, and the fields that have one number for each.

    `sums` is from `cross`, for the p columns that `design.root` gives, and without intercept then for the
    constant, all of length 1. `weight` is the total. A target that needs its own fit is ILL_CONDITIONED.
    """
    view, (n_items, width) = RuleView.of(rule, sums.device), sums.shape
    n_programs = plan.ceil_div(n_items, _TILE.value)
    launch(
        _finish_targets,
        n_programs,
        sums.device,
        sums,
        design,
        weight,
        view,
        out,
        n_items,
        width - 3,
        warps=2,
        roomy=True,
    )
