"""The fits of many targets, from their products with the orthonormal columns of their one design."""

import math

import numpy as np
from torch import Tensor

from ..records import CPU, Rule, RuleView, Solution
from .factor import store_lanes, store_param
from .launch import address, addresses, kernel, parallel_for, scratch
from .rules import TARGETS, or_nan
from .simd import advance, fma, gather, keep_loops, load, pointer, splat, store

_LANES = 8


@kernel
def _finish_targets(
    sums: int,
    design: Solution,
    weight: float,
    rule: RuleView,
    d: int,
    first: int,
    last: int,
    out: Solution,
    space: int,
) -> None:
    keep_loops()
    zero, products, lead = splat(0.0, _LANES), pointer(space, 0.0), np.int64(rule.intercept)
    p, root, byte = d + lead, pointer(design.root, 0.0), np.int8(0)
    has_constant = rule.intercept or pointer(design.has_constant, byte)[0] != 0
    step = 1 if last - first >= _LANES else 0  # as in the factorisation
    for start in range(first, last, _LANES if step else 1):
        item = min(start, last - _LANES) if step else start
        own, apart = advance(pointer(sums, 0.0), item * (d + 3)), step * (d + 3)
        shift, squares = gather(own, 0, apart, zero), gather(own, 1, apart, zero)
        explained = coef_squares = terms = mean = zero
        for k in range(p):
            product = gather(own, 2 + k, apart, zero)
            explained = fma(product, product, explained)
            store(products, k * _LANES, product)
        for j in range(p):
            param = zero
            for k in range(j, p):  # the root is lower triangular
                param = fma(load(products, k * _LANES, zero), root[k * p + j], param)
            is_kept = not math.isnan(pointer(design.params, 0.0)[j])
            if j < lead:
                mean = param = param + shift
            elif is_kept:
                coef_squares = fma(param, param, coef_squares)
                terms = fma(abs(param), pointer(design.norms, 0.0)[j - lead], terms)
                mean = fma(param, pointer(design.centre, 0.0)[j - lead], mean)
            store_param(out, item * p + j, step * p, or_nan(is_kept, param))

        level = gather(own, 2 if lead else 2 + d, apart, zero) if has_constant else zero
        penalty = coef_squares * pointer(rule.ridge, 0.0)[0] if rule.ridge else zero
        status, norm, r2 = TARGETS.outcome(
            zero + pointer(design.status, byte)[0], squares, explained, level, penalty, rule.rss_accurate
        )
        store_lanes(pointer(out.status, byte), item, step, status)
        store_lanes(pointer(out.n_obs, 0), item, step, zero + pointer(design.n_obs, 0)[0])
        store_lanes(pointer(out.rank, np.int32(0)), item, step, zero + pointer(design.rank, np.int32(0))[0])
        store_lanes(pointer(out.residual_norm, 0.0), item, step, norm)
        store_lanes(pointer(out.r2, 0.0), item, step, r2)
        if out.has_constant:
            store_lanes(pointer(out.has_constant, byte), item, step, zero + np.float64(has_constant))
        if out.rounding:
            store_lanes(
                pointer(out.rounding, 0.0),
                item,
                step,
                TARGETS.rounding_of(terms, squares, shift, zero + weight),
            )
        if lead and (out.root != 0 or out.basis != 0):
            store_lanes(pointer(out.centre, 0.0), item * (d + 1) + d, step * (d + 1), mean)


def finish_targets(sums: Tensor, design: Solution, weight: Tensor, rule: Rule, out: Solution) -> None:
    """Fill in what differs from target to target, and the fields that have one number for each.

    `sums` is from `cross`, for the p columns that `design.root` gives, and without intercept then for the
    constant, all of length 1. `weight` is the total. A target that needs its own fit is ILL_CONDITIONED.
    """
    n_items, d = sums.shape[0], sums.shape[1] - 3
    operands = address(sums), addresses(design), float(weight), addresses(RuleView.of(rule, CPU)), d

    def task(first: int, last: int) -> None:
        space = scratch(_LANES * (d + 1))
        _finish_targets(*operands, first, last, addresses(out), space.address)

    parallel_for(task, n_items, 30 + (d + 8) ** 2 / 8)
