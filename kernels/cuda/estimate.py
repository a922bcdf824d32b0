"""The fit that a triangle stands for, under the rank rule, with one in each thread."""

import triton
import triton.language as tl

from .. import rules
from ..windows import Fits
from .entries import LANES, blank, get, put, zeros
from .rank import RuleView, or_nan
from .triangle import (
    FLAW,
    MEAN,
    N_OBS,
    POISON,
    SMALLEST_PIVOT,
    TINY,
    WEIGHT,
    factor_row,
    get_factor,
    put_factor,
    rotate,
)

SMALLEST_SQUARES = tl.constexpr(rules.SMALLEST_SQUARES)
_LARGEST_SQUARES = tl.constexpr(rules.LARGEST_SQUARES)
_ARITHMETIC_NOISE = tl.constexpr(rules.ARITHMETIC_NOISE)

_OK = tl.constexpr(rules.Status.OK.value)
_RANK_DEFICIENT = tl.constexpr(rules.Status.RANK_DEFICIENT.value)
_TOO_FEW_ROWS = tl.constexpr(rules.Status.TOO_FEW_ROWS.value)
_NONFINITE = tl.constexpr(rules.Status.NONFINITE.value)
_ILL_CONDITIONED = tl.constexpr(rules.Status.ILL_CONDITIONED.value)


def work_size(n_features: int) -> int:
    """The entries that `estimate` takes at `room`: a row, each column's rounding, and the basis."""
    return (n_features + 3) * (n_features + 1)


@triton.jit
def _measure(
    FORM: tl.constexpr, triangle: tl.tuple, rule: RuleView, ridge: tl.tensor, noise: tl.tuple
) -> tl.tuple:
    """Each column's rounding, y's sum of squares, and which threads are out of range."""
    weight, tiny = get(FORM, triangle, WEIGHT), get(FORM, triangle, FLAW) == TINY
    out_of_range = ~(weight < _LARGEST_SQUARES) | (tiny & (weight < SMALLEST_SQUARES))
    eps = tl.where(ridge > 0, 0.0, tl.cast(rule.eps, tl.float64))
    spread = weight
    for k in FORM.loop(FORM.columns):
        spread, mean = get_factor(FORM, triangle, k, k), get(FORM, triangle, MEAN + k)
        for j in FORM.loop(k):
            entry = get_factor(FORM, triangle, j, k)
            spread += get_factor(FORM, triangle, j, j) * entry * entry
        raw = weight * mean * mean + spread
        out_of_range |= ~(raw < _LARGEST_SQUARES) | (tiny & (raw < SMALLEST_SQUARES))
        spread = tl.where(rule.intercept, spread, raw)
        noise = put(FORM, noise, k, tl.sqrt(eps * eps * raw + spread * _ARITHMETIC_NOISE))
    return noise, spread, out_of_range


@triton.jit
def _complete(
    FORM: tl.constexpr, triangle: tl.tuple, rule: RuleView, ridge: tl.tensor, room: tl.tensor
) -> tl.tuple:
    """Add the mean to the factor if no intercept takes it, and a row for each penalised column."""
    if not rule.intercept:
        mean = blank(FORM, room, FORM.columns)
        for k in FORM.loop(FORM.columns):
            mean = put(FORM, mean, k, get(FORM, triangle, MEAN + k))
        triangle = rotate(FORM, triangle, mean, get(FORM, triangle, WEIGHT), 0)
    if rule.ridge is not None:
        for j in FORM.loop(FORM.columns - 1):
            unit = put(FORM, blank(FORM, room, FORM.columns), j, zeros() + 1.0)
            triangle = rotate(FORM, triangle, unit, ridge, j)
    return triangle


@triton.jit
def _invert_row(FORM: tl.constexpr, triangle: tl.tuple, j: tl.tensor, basis: tl.tuple) -> tl.tuple:
    """Fill row j of the basis, (K, K) and unit lower triangular: the inverse of R'."""
    basis = put(FORM, basis, j * FORM.columns + j, zeros() + 1.0)
    for k in FORM.loop(j):
        entry = zeros()
        for i in FORM.loop(k, j):
            entry -= get_factor(FORM, triangle, i, j) * get(FORM, basis, i * FORM.columns + k)
        basis = put(FORM, basis, j * FORM.columns + k, entry)
    return basis


@triton.jit
def _eliminate(
    FORM: tl.constexpr, triangle: tl.tuple, noise: tl.tuple, rank: tl.tensor, most: tl.tensor, room: tl.tensor
) -> tl.tuple:
    """The triangle with a zero row for each column that is dropped, its basis, and its rank."""
    row = blank(FORM, room, FORM.columns)
    basis = blank(FORM, room + 2 * FORM.columns * LANES, FORM.columns * FORM.columns)
    for j in FORM.loop(FORM.columns - 1):
        basis = _invert_row(FORM, triangle, j, basis)
        pivot, rounding = get_factor(FORM, triangle, j, j), zeros()
        for k in FORM.loop(j + 1):
            rounding += tl.abs(get(FORM, basis, j * FORM.columns + k)) * get(FORM, noise, k)
        dropped = (pivot <= rounding * rounding) | (pivot <= SMALLEST_PIVOT) | (rank >= most)
        rank += tl.where(dropped, 0.0, 1.0)
        if tl.max(dropped.to(tl.int32)) > 0:  # what the column explained goes back to the later ones
            lost = tl.where(dropped, pivot, 0.0)
            triangle = rotate(FORM, triangle, factor_row(FORM, triangle, j, row), lost, j + 1)
            for i in FORM.loop(j, FORM.columns):
                cleared = tl.where(dropped, 0.0, get_factor(FORM, triangle, j, i))
                triangle = put_factor(FORM, triangle, j, i, cleared)
    return triangle, _invert_row(FORM, triangle, FORM.columns - 1, basis), rank


@triton.jit
def _store_root(
    FORM: tl.constexpr, factor: tl.tuple, rule: RuleView, sigma: tl.tensor, root: tl.tensor, mask: tl.tensor
) -> None:
    """The root of the classical covariance, (p, p)."""
    triangle, basis = factor
    first = tl.cast(rule.intercept, tl.int32)
    n_params, with_intercept = first + FORM.columns - 1, mask & rule.intercept
    tl.store(root, sigma / tl.sqrt(get(FORM, triangle, WEIGHT)), mask=with_intercept)
    for j in FORM.loop(FORM.columns - 1):
        tl.store(root + (j + 1), zeros(), mask=with_intercept)
        pivot, at_zero, own = get_factor(FORM, triangle, j, j), zeros(), root + (first + j) * n_params
        scale = sigma * tl.where(pivot > 0, 1.0 / tl.sqrt(pivot), 0.0)
        for k in FORM.loop(j + 1):
            entry = scale * get(FORM, basis, j * FORM.columns + k)
            tl.store(own + (first + k), entry, mask=mask)
            at_zero -= entry * get(FORM, triangle, MEAN + k)
        for i in FORM.loop(j + 1, FORM.columns - 1):
            tl.store(own + (first + i), zeros(), mask=mask)
        tl.store(own, at_zero, mask=with_intercept)


@triton.jit
def estimate(
    FORM: tl.constexpr,
    triangle: tl.tuple,
    rule: RuleView,
    ridge: tl.tensor,
    early: tl.tensor,
    room: tl.tensor,
    out: Fits,
    place: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Fill `out[place]`, using up the triangle. `early` threads come before the first full window."""
    first = tl.cast(rule.intercept, tl.int32)
    n_obs, n_params = get(FORM, triangle, N_OBS), first + FORM.columns - 1
    noise = blank(FORM, room + FORM.columns * LANES, FORM.columns)
    noise, total_squares, out_of_range = _measure(FORM, triangle, rule, ridge, noise)
    triangle = _complete(FORM, triangle, rule, ridge, room)
    most = tl.where(ridge > 0, FORM.columns + 1.0, n_obs)
    triangle, basis, rank = _eliminate(FORM, triangle, noise, zeros() + first, most, room)

    fewest = tl.where(ridge > 0, 1, tl.maximum(n_params, 1))
    fewest = tl.where(tl.cast(rule.min_obs, tl.int64) > 0, rule.min_obs, fewest)
    status = tl.where(rank < n_params, _RANK_DEFICIENT, _OK)
    status = tl.where(get(FORM, triangle, WEIGHT) < SMALLEST_SQUARES, _TOO_FEW_ROWS, status)  # all faded
    status = tl.where(n_obs < fewest, _TOO_FEW_ROWS, tl.where(out_of_range, _ILL_CONDITIONED, status))
    status = tl.where(early, _TOO_FEW_ROWS, tl.where(get(FORM, triangle, FLAW) == POISON, _NONFINITE, status))
    solved = status <= _RANK_DEFICIENT

    intercept = get(FORM, triangle, MEAN + FORM.columns - 1)
    rss, target = (
        get_factor(FORM, triangle, FORM.columns - 1, FORM.columns - 1),
        out.params + place * n_params,
    )
    for k in FORM.loop(FORM.columns - 1):
        coef = 0.0 - get(FORM, basis, (FORM.columns - 1) * FORM.columns + k)
        intercept -= coef * get(FORM, triangle, MEAN + k)
        if rule.ridge is not None:
            rss -= coef * ridge * coef
        known = solved & (get_factor(FORM, triangle, k, k) > 0)
        tl.store(target + (first + k), or_nan(known, coef), mask=mask)
    tl.store(target, or_nan(solved, intercept), mask=mask & rule.intercept)
    rss = or_nan(solved, tl.where((rank < most) & (rss > 0), rss, 0.0))
    tl.store(out.status + place, status, mask=mask)
    tl.store(out.n_obs + place, n_obs.to(tl.int64), mask=mask)
    tl.store(out.rank + place, tl.where(solved, rank, 0.0).to(tl.int32), mask=mask)
    tl.store(out.rss + place, rss, mask=mask)
    tl.store(out.r2 + place, or_nan(total_squares > 0, 1.0 - rss / total_squares), mask=mask)
    if out.cov_root is not None:
        sigma = tl.sqrt(rss / or_nan(n_obs > rank, n_obs - rank))
        _store_root(FORM, (triangle, basis), rule, sigma, out.cov_root + place * n_params * n_params, mask)
