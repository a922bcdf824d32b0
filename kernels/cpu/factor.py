"""The root-free Cholesky factorisation under the rank rule, for several items at once in vector lanes."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..records import CPU, Rule, RuleView, Solution, Sums
from ..rules import ARITHMETIC_EPS, INEXACT
from .gram import SumsView
from .launch import addresses, inline, kernel, parallel_for, scratch
from .rules import RANK, or_nan
from .simd import (
    Mask,
    Pointer,
    Vector,
    advance,
    any_lane,
    fma,
    gather,
    keep_loops,
    lane,
    load,
    pointer,
    splat,
    sqrt,
    store,
    total,
    where,
    width_of,
)

_LANES = 8
_WIDEST_IN_LANES = 64  # beyond this, eight matrices overflow the cache


class _Work(NamedTuple):
    """Scratch of vectors, one lane an item. K is d + 1: the columns of x, then y."""

    lower: Pointer  # (K, K): the centred moments, which turn into L
    inverse: Pointer  # (K, K): the inverse of L, transposed
    scaled: Pointer  # (K,): one row of L times the pivots
    pivots: Pointer  # (K,)
    mean: Pointer  # (K,)
    noise: Pointer  # (K,): the rounding of each column
    size: Pointer  # (K,): each column's error scale
    raw: Pointer  # (K,): each column's squares about zero


@inline
def _dot(left: Pointer, right: Pointer, count: int, zero: Vector) -> Vector:
    keep_loops()
    lanes, done, even, odd = width_of(zero), 0, zero, zero
    if lanes == 1:  # one wide item: its vectors run along the row instead
        wide = splat(0.0, 8)
        while done + 8 <= count:
            wide = fma(load(left, done, wide), load(right, done, wide), wide)
            done += 8
        even += total(wide)
    while done + 2 <= count:
        even = fma(load(left, done * lanes, zero), load(right, done * lanes, zero), even)
        odd = fma(load(left, (done + 1) * lanes, zero), load(right, (done + 1) * lanes, zero), odd)
        done += 2
    if done < count:
        even = fma(load(left, done * lanes, zero), load(right, done * lanes, zero), even)
    return even + odd


@inline
def _centre(
    sums: SumsView, slot: int, step: int, columns: int, rule: RuleView, ridge: Vector, work: _Work
) -> tuple[Vector, Vector, Mask]:
    """Fill `work` from the sums. Returns the weight, y's centred squares, and the lanes out of range."""
    keep_loops()
    lanes, pitch = width_of(ridge), sums.pitch
    gram, apart = advance(pointer(sums.gram, 0.0), slot * pitch * pitch), step * pitch * pitch
    weight = gather(gram, 0, apart, ridge)
    share = 1.0 / weight
    out_of_range = ridge != ridge  # a bad one, which a graph could not refuse
    about_mean = ridge
    for i in range(columns):
        row = advance(gram, (i + 1) * pitch)
        shift = gather(pointer(sums.shift, 0.0), slot * columns + i, step * columns, ridge)
        squares = gather(pointer(sums.squares, 0.0), slot * columns + i, step * columns, ridge)
        first_moment = gather(row, 0, apart, ridge)
        offset = first_moment * share
        mean = shift + offset
        store(work.scaled, i * lanes, offset)
        store(work.mean, i * lanes, mean)
        centred = raw = ridge
        for j in range(i + 1):
            centred = fma(
                -first_moment, load(work.scaled, j * lanes, ridge), gather(row, j + 1, apart, ridge)
            )
            raw = fma(weight * mean, load(work.mean, j * lanes, ridge), centred)
            store(work.lower, (i * columns + j) * lanes, centred if rule.intercept else raw)
        # Squares that vanished look like a constant column, but leave traces in the other sums.
        with_y = gather(gram, columns * pitch + i + 1, apart, ridge)
        varies = (squares > 0.0) | (first_moment != 0.0) | (with_y != 0.0)
        out_of_range |= RANK.is_out_of_range(weight, shift, squares, raw, varies)
        about_mean, eps = centred, pointer(rule.column_eps, 0.0)[i] if rule.column_eps else rule.eps
        store(work.raw, i * lanes, abs(raw))
        store(work.noise, i * lanes, RANK.column_noise(eps, ridge, raw, where(rule.intercept, centred, raw)))
        store(work.size, i * lanes, squares if rule.intercept else RANK.larger(squares, raw))
    return weight, about_mean, out_of_range


@inline
def _invert_row(j: int, columns: int, work: _Work, zero: Vector) -> tuple[Vector, Vector]:
    """Find row j of the inverse of L. Returns the pivot's rounding `tol` and its error scale N."""
    keep_loops()
    lanes = width_of(zero)
    store(work.inverse, (j * columns + j) * lanes, zero + 1.0)
    noise, scale = load(work.noise, j * lanes, zero), load(work.size, j * lanes, zero)
    for k in range(j):
        row, column = (
            advance(work.lower, (j * columns + k) * lanes),
            advance(work.inverse, k * (columns + 1) * lanes),
        )
        entry = -_dot(row, column, j - k, zero)
        store(work.inverse, (k * columns + j) * lanes, entry)
        noise = fma(abs(entry), load(work.noise, k * lanes, zero), noise)
        scale = fma(entry * load(work.size, k * lanes, zero), entry, scale)
    return noise * noise, scale


@inline
def _mean_of(j: int, columns: int, work: _Work, zero: Vector) -> Vector:
    """The mean of orthogonal column j."""
    keep_loops()
    lanes, mean = width_of(zero), zero
    for k in range(j + 1):
        mean = fma(
            load(work.inverse, (k * columns + j) * lanes, zero), load(work.mean, k * lanes, zero), mean
        )
    return mean


@inline
def _carried_rounding(
    rounding: Pointer, step: int, j: int, columns: int, work: _Work, zero: Vector
) -> Vector:
    """`tol` in a repair pass, whose columns are combinations of the user's."""
    keep_loops()
    noise = zero
    for k in range(j + 1):
        entry = zero
        for i in range(k, j + 1):
            carried = gather(rounding, i * columns + k, step * columns * columns, zero)
            entry = fma(load(work.inverse, (i * columns + j) * width_of(zero), zero), carried, entry)
        noise += abs(entry)
    return noise * noise


@inline
def load_lanes(source: Pointer, offset: int, step: int, zero: Vector) -> Vector:
    return load(source, offset, zero) if step else zero + source[offset]


@inline
def store_lanes(target: Pointer, offset: int, stride: int, values: Vector) -> None:
    if stride == 1:
        store(target, offset, values)
    else:
        for k in range(width_of(values)):
            target[offset + k * stride] = lane(values, k)


@inline
def _store_factor(out: Solution, item: int, step: int, columns: int, weight: Vector, work: _Work) -> None:
    """`weight` is zero without an intercept."""
    keep_loops()
    lanes, width = width_of(weight), columns + 1
    for k in range(lanes if step else 1):
        basis = advance(pointer(out.basis, 0.0), (item + k) * width * width)
        pivots = advance(pointer(out.pivots, 0.0), (item + k) * width)
        for place in range(width * width):
            basis[place] = 0.0
        basis[0], pivots[0] = 1.0, lane(weight, k)
        for i in range(columns):
            pivots[i + 1] = work.pivots[i * lanes + k]
            pointer(out.norms, 0.0)[(item + k) * columns + i] = math.sqrt(work.raw[i * lanes + k])
            for j in range(i + 1):
                basis[(i + 1) * width + j + 1] = work.inverse[(j * columns + i) * lanes + k]


@inline
def _store_root(out: Solution, item: int, step: int, d: int, first: int, weight: Vector, work: _Work) -> None:
    """`first` is the place of the first coefficient."""
    keep_loops()
    lanes, p, zero = width_of(weight), d + first, where(False, weight, 0.0)
    root, apart = advance(pointer(out.root, 0.0), item * p * p), step * p * p
    for k in range(p * first):
        store_lanes(root, k, apart, zero if k else 1.0 / sqrt(weight))
    terms = sqrt(load(work.raw, d * lanes, zero))
    for j in range(d):
        pivot, own = load(work.pivots, j * lanes, zero), advance(root, (j + first) * p)
        scale = where(pivot > 0.0, 1.0 / sqrt(pivot), 0.0)
        if first:
            store_lanes(own, 0, apart, -scale * _mean_of(j, d + 1, work, zero))
        for k in range(d):
            entry = scale * load(work.inverse, (k * (d + 1) + j) * lanes, zero) if k <= j else zero
            store_lanes(own, k + first, apart, entry)
        coef = load(work.inverse, (j * (d + 1) + d) * lanes, zero)
        terms = fma(abs(coef), sqrt(load(work.raw, j * lanes, zero)), terms)
    store_lanes(pointer(out.rounding, 0.0), item, step, terms * ARITHMETIC_EPS)


@inline
def store_param(out: Solution, place: int, apart: int, value: Vector) -> None:
    store_lanes(pointer(out.params, 0.0), place, apart, value)
    if out.rounded:
        store_lanes(pointer(out.rounded, np.float32(0)), place, apart, value)


@kernel
def fill_solution(
    sums: SumsView,
    origin: int,
    first: int,
    last: int,
    n_features: int,
    rule: RuleView,
    out: Solution,
    space: int,
    lanes_like: tuple[int, ...],
) -> None:
    """Solve items `first:last`. The first slot of `sums` is item `origin`."""
    keep_loops()
    zero = splat(0.0, lanes_like)
    lanes, columns, n_params = width_of(zero), n_features + 1, n_features + rule.intercept
    row, matrix = columns * lanes, columns * columns * lanes
    rest = advance(pointer(space, 0.0), 2 * matrix)
    work = _Work(
        *(advance(rest, -2 * matrix), advance(rest, -matrix), rest, advance(rest, row)),
        *(advance(rest, 2 * row), advance(rest, 3 * row), advance(rest, 4 * row), advance(rest, 5 * row)),
    )
    # The last run overlaps the one before it. Fewer items than lanes go one by one, in every lane.
    step = 1 if last - first >= lanes else 0
    for start in range(first, last, lanes if step else 1):
        item = min(start, last - lanes) if step else start
        slot = item - origin
        ridge = gather(pointer(rule.ridge, 0.0), item, step, zero) if rule.ridge else zero
        n_obs = load_lanes(pointer(sums.n_obs, 0), slot, step, zero)
        poisoned = load_lanes(pointer(sums.poisoned, np.int8(0)), slot, step, zero) != 0.0
        has_constant = zero != 0.0
        if rule.has_constant:
            has_constant = load_lanes(pointer(rule.has_constant, np.int8(0)), item, step, zero) != 0.0
        weight, about_mean, flagged = _centre(sums, slot, step, columns, rule, ridge, work)
        rank, most = zero + np.float64(rule.intercept), RANK.highest_rank(n_obs, ridge)
        moment = load(work.lower, matrix - lanes, zero)
        pivot = tol = scale = explained = zero  # the last is a share of the constant column
        carried = advance(pointer(rule.carried, 0.0), item * columns * columns)
        for i in range(columns if rule.carried else 0):
            noise = zero
            for k in range(i + 1):
                noise += abs(gather(carried, i * columns + k, step * columns * columns, zero))
            store(work.noise, i * lanes, noise)
        penalised = zero if rule.carried else ridge  # a repair pass has the penalty in its sums
        for j in range(columns):
            tol, scale = _invert_row(j, columns, work, zero)
            own = advance(work.lower, j * row)
            for k in range(j):
                store(work.scaled, k * lanes, load(own, k * lanes, zero) * load(work.pivots, k * lanes, zero))
            pivot = load(own, j * lanes, zero) - _dot(own, work.scaled, j, zero)
            # So far `tol` is only a bound in a repair pass. It clears most pivots at far less cost.
            if rule.carried and (j == n_features or any_lane(~(pivot > tol))):
                tol = _carried_rounding(carried, step, j, columns, work, zero)
            if j == n_features:
                break
            pivot += penalised
            kept, doubtful = RANK.judge_pivot(pivot, tol, scale, rank, most, rule.pivot_accurate)
            flagged |= doubtful
            rank += where(kept, 1.0, 0.0)
            store(work.pivots, j * lanes, where(kept, pivot, 0.0))
            reciprocal = where(kept, 1.0 / pivot, 0.0)
            if not rule.intercept:
                explained += RANK.share_of_constant(
                    weight, _mean_of(j, columns, work, zero), reciprocal, scale
                )
            for i in range(j + 1, columns):
                below = advance(work.lower, i * row)
                entry = load(below, j * lanes, zero) - _dot(below, work.scaled, j, zero)
                store(below, j * lanes, where(kept, entry * reciprocal, 0.0))
        store(work.pivots, n_features * lanes, RANK.larger(pivot, zero))

        intercept, penalty = load(work.mean, n_features * lanes, zero), zero
        for k in range(n_features):
            negated = load(work.inverse, k * row + n_features * lanes, zero)
            intercept = fma(negated, load(work.mean, k * lanes, zero), intercept)
            penalty = fma(negated * penalised, negated, penalty)
        rss, y_size = (
            RANK.residual_squares(pivot, penalty, rank, most),
            load(work.size, n_features * lanes, zero),
        )
        inexact = RANK.is_inexact(rss, scale, rank, most, rule.rss_accurate)
        if rule.carried:
            inexact &= RANK.is_improvable(scale, tol)
            flagged |= inexact & rule.repairing
        flagged |= RANK.has_lost_target(moment, y_size)
        has_constant |= explained >= 1.0
        too_few = n_obs < RANK.fewest_rows(rule.min_obs, n_params, ridge)
        status = RANK.status_of(rank, n_params, flagged, too_few, poisoned)
        solved, tss = RANK.is_solved(status), where(has_constant, about_mean, moment)
        status, norm, r2 = RANK.outcome(status, rss, tss, scale, inexact, rule.flag != 0)

        if rule.intercept:
            store_param(out, item * n_params, step * n_params, or_nan(solved, intercept))
        for k in range(n_features):
            coef = 0.0 - load(work.inverse, k * row + n_features * lanes, zero)
            known = solved & (load(work.pivots, k * lanes, zero) > 0.0)
            store_param(out, item * n_params + k + rule.intercept, step * n_params, or_nan(known, coef))
        store_lanes(pointer(out.status, np.int8(0)), item, step, status)
        store_lanes(pointer(out.n_obs, 0), item, step, n_obs)
        store_lanes(pointer(out.rank, np.int32(0)), item, step, where(solved, rank, 0.0))
        store_lanes(pointer(out.residual_norm, 0.0), item, step, norm)
        store_lanes(pointer(out.r2, 0.0), item, step, r2)
        if rule.flag and any_lane(RANK.needs_repair(status)) and not pointer(rule.flag, np.int32(0))[0]:
            pointer(rule.flag, np.int32(0))[0] = 1
        if out.has_constant:
            store_lanes(pointer(out.has_constant, np.int8(0)), item, step, where(has_constant, 1.0, 0.0))
        wants_centre = out.centre != 0 and (out.root != 0 or out.basis != 0 or any_lane(status >= INEXACT))
        for k in range(columns if wants_centre else 0):
            mean = where(rule.intercept, load(work.mean, k * lanes, zero), 0.0)
            store_lanes(pointer(out.centre, 0.0), item * columns + k, step * columns, mean)
        if out.root:
            _store_root(out, item, step, n_features, np.int64(rule.intercept), weight, work)
        if out.basis:
            _store_factor(out, item, step, columns, weight if rule.intercept else zero, work)


def lanes_for(n_features: int) -> tuple[int, ...]:
    return (0,) * (_LANES if n_features <= _WIDEST_IN_LANES else 1)


def factor_values(n_features: int) -> int:
    """The scratch that `fill_solution` takes."""
    return (2 * n_features + 8) * (n_features + 1) * len(lanes_for(n_features))


def factor_cost(n_features: int) -> float:
    return 60 + (n_features + 2) ** 2 * (2 + n_features / 12)


def factor(sums: Sums, rule: Rule, carried: Tensor | None = None) -> Solution:
    """Solve each item from its sums.

    A pass of CholeskyQR gives `carried`, (items, d + 1, d + 1) and lower triangular: how much of each
    original column's rounding each of its own columns carries. Its sums already hold the penalty, so
    `rule.ridge` then only says which items have one.
    """
    n_items, d = sums.shift.shape[0], sums.shift.shape[1] - 1
    solution, view = Solution.empty((n_items,), d, rule, CPU), SumsView.of(sums)
    operands = d, addresses(RuleView.of(rule, CPU, carried)), addresses(solution)

    def task(first: int, last: int) -> None:
        work = scratch(factor_values(d))
        fill_solution(view, 0, first, last, *operands, work.address, lanes_for(d))

    parallel_for(task, n_items, factor_cost(d))
    return solution
