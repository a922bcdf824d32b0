"""Weighted least-squares steps on one item's rows, which lie in working memory with a row in each lane.

The features are first made orthonormal by the root of the item's least-squares fit. So its rank rule holds
here too, and the steps keep their digits whatever the columns' means, sizes and correlations. A ridge is d
more rows, whose weights are its negative. A second, small `Work` holds the equations, a column in each lane.
"""

from .lanes import Work, entry, lane_sum, set_entry, sync
from .primitives import Mask, Real, fma, sqrt, where
from .working import get, get_one, put

# The runs of the rows' `Work.space`, whose `d` counts the parameters. Their columns follow.
TARGET, WEIGHT, LINEAR, CHANGE, SLOPE, CURVATURE, COLUMNS = range(7)
# Those of the equations. Then each has a run: the curvatures, the slope, and a row of the root.
THETA, STEP, SPARE, _DIAGONAL, _EQUATIONS = range(5)

_TILE = 1024  # rows that stay in the cache for all their products
_LEAST_PIVOT = 2.0**-44  # of its diagonal entry


def n_equation_runs(p: int) -> int:
    return _EQUATIONS + p


def zeros(work: Work) -> Real:
    return work.lanes * work.zero


def whiten(work: Work, n: int, n_rows: int, basis: Real, first_slope: int, ridge: Real, scales: Mask) -> None:
    """The first `n_rows` of `n` places hold centred features, y, the weight or 0, and an offset in LINEAR.

    If it `scales`, each row is multiplied by the root of its weight, which becomes 1.
    """
    p = work.d
    sync()
    for first in range(0, n, work.step):
        place, weight = work.lanes + first - n_rows, get(work, WEIGHT, first)
        is_used, is_penalty = (place < 0) & (weight > 0.0), (place >= 0) & (place < p - first_slope)
        factor = where(is_used & scales, sqrt(weight), 1.0)
        put(
            work,
            WEIGHT,
            first,
            where(is_used, where(scales, factor * 0.0 + 1.0, weight), where(is_penalty, -ridge, 0.0)),
        )
        put(work, TARGET, first, where(is_used, get(work, TARGET, first) * factor, 0.0))
        put(work, LINEAR, first, where(is_used, get(work, LINEAR, first), 0.0))
        put(work, CHANGE, first, factor * 0.0)
        for k in range(first_slope, p):
            own = where(place == k - first_slope, factor, 0.0)
            put(work, COLUMNS + k, first, where(is_used, get(work, COLUMNS + k, first) * factor, own))
        for done in range(p - first_slope):  # in place: a column needs only those up to its own
            k, value = p - 1 - done, factor * 0.0
            for j in range(first_slope, k + 1):
                value = fma(get(work, COLUMNS + j, first), entry(basis, k * p + j), value)
            put(work, COLUMNS + k, first, value)
        if first_slope > 0:
            put(work, COLUMNS, first, where(is_used, factor * entry(basis, 0), 0.0))


def combined(work: Work, first: int, small: Work, run: int) -> Real:
    """The columns of some rows, times a run of the equations' memory."""
    value = zeros(work)
    for k in range(work.d):
        value = fma(get(work, COLUMNS + k, first), get_one(small, run, k), value)
    return value


def clear(small: Work, run: int) -> None:
    sync()
    for first in range(0, small.pitch, small.step):
        put(small, run, first, zeros(small))
    sync()


def add(small: Work, target: int, run: int, factor: Real) -> None:
    sync()
    for first in range(0, small.d, small.step):
        put(small, target, first, fma(get(small, run, first), factor, get(small, target, first)))
    sync()


def _add_entry(small: Work, i: int, j: int, value: Real) -> None:
    """Row i is the slopes' if it is the last. Only the upper triangle is kept."""
    if (j <= i) & (j < small.d):
        place = (_EQUATIONS + j) * small.pitch + i
        set_entry(small.space, place, entry(small.space, place) + lane_sum(value))


def _set_equations(work: Work, n: int, small: Work) -> None:
    p, last = work.d, COLUMNS + work.d - 1
    for i in range(p):
        clear(small, _EQUATIONS + i)
    for start in range(0, n, _TILE):
        stop = start + _TILE if start + _TILE < n else n
        for i in range(p + 1):
            left = COLUMNS + i if i < p else i * 0 + SLOPE
            for j in range(0, i + 1 if i < p else p, 4):
                a = zeros(work)
                b, c, e, k = a, a, a, COLUMNS + j
                second, third, fourth = (
                    (k + 1 if k < last else k),
                    (k + 2 if k + 1 < last else k),
                    (k + 3 if k + 2 < last else k),
                )
                for first in range(start, stop, work.step):
                    value = get(work, left, first) * where(i < p, get(work, CURVATURE, first), 1.0)
                    a, b = fma(value, get(work, k, first), a), fma(value, get(work, second, first), b)
                    c, e = fma(value, get(work, third, first), c), fma(value, get(work, fourth, first), e)
                _add_entry(small, i, j, a)
                _add_entry(small, i, j + 1, b)
                _add_entry(small, i, j + 2, c)
                _add_entry(small, i, j + 3, e)


def set_step(work: Work, n: int, small: Work, basis: Real, finishes: Mask) -> tuple[Real, Mask]:
    """Set STEP from the rows' SLOPE and CURVATURE. Returns its product with the slopes, and whether the
    curvature has vanished in some direction, which then has no part in it.

    If it `finishes`, `set_root` may follow.
    """
    p, gain, is_lost = small.d, small.zero, small.d < 0
    _set_equations(work, n, small)
    clear(small, STEP)
    for k in range(p):
        set_entry(small.space, _DIAGONAL * small.pitch + k, get_one(small, _EQUATIONS + k, k))
        for j in range(k + 1 if finishes else k * 0):
            set_entry(small.space, (_EQUATIONS + k) * small.pitch + p + 1 + j, entry(basis, k * p + j))
    for k in range(p):
        pivot = get_one(small, _EQUATIONS + k, k)
        is_kept = pivot > get_one(small, _DIAGONAL, k) * _LEAST_PIVOT
        unit, is_lost = (
            where(is_kept, 1.0 / pivot, small.zero),
            is_lost | (~is_kept & (entry(basis, k * p + k) != 0.0)),
        )
        set_entry(small.space, _DIAGONAL * small.pitch + k, unit)
        for i in range(k + 1, p):
            factor = -get_one(small, _EQUATIONS + k, i) * unit
            for first in range(i // small.step * small.step, p + 2 + k if finishes else p + 1, small.step):
                put(
                    small,
                    _EQUATIONS + i,
                    first,
                    fma(get(small, _EQUATIONS + k, first), factor, get(small, _EQUATIONS + i, first)),
                )
        sync()
    for done in range(p):
        k = p - 1 - done
        rest, unit = get_one(small, _EQUATIONS + k, p), get_one(small, _DIAGONAL, k)
        gain += rest * rest * unit
        for j in range(k + 1, p):
            rest -= get_one(small, _EQUATIONS + k, j) * get_one(small, STEP, j)
        set_entry(small.space, STEP * small.pitch + k, rest * unit)
    return gain, is_lost


def set_params(small: Work, basis: Real, params: Real) -> None:
    """From THETA. Those that are NaN stay so: their columns were dropped."""
    for j in range(small.d):
        value = entry(params, j) * 0.0
        for k in range(j, small.d):
            value += entry(basis, k * small.d + j) * get_one(small, THETA, k)
        set_entry(params, j, value)


def set_root(small: Work, basis: Real) -> None:
    """Make `basis` the root of the inverse of the curvatures, after a step that `finishes`."""
    for k in range(small.d):
        for j in range(k + 1):
            value = get_one(small, _EQUATIONS + k, small.d + 1 + j) * sqrt(get_one(small, _DIAGONAL, k))
            set_entry(basis, k * small.d + j, value)
