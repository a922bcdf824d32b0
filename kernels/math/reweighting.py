"""The rows and the equations of one item of `reweighted`, in working memory.

These functions are all that `newton` and `robust` know of either, and `cuda/narrow_rows.py` has others of the
same names, for registers. A pass takes the rows tile by tile, a row in each lane. Their features are
*whitened*: made orthonormal by the root of the item's least-squares fit. So its rank rule holds here too, and
the steps keep their digits whatever the columns' means, sizes and correlations. A ridge is d more rows, whose
weights are its negative.

Here an item's rows are copied once if they fit, and otherwise for each pass. The equations have a column in
each lane.
"""

from typing import Any

from .lanes import Item, Matrix, Work, element, entry, lane_max, lane_sum, set_entry, sync, with_element
from .losses import judged_pivot, prepared_row
from .primitives import Mask, Real, Several, fma, sqrt, where
from .working import get, get_one, put

# (source, work, start, stop, origin): the centred features, y, the weight or 0, and the offset of some rows.
copy_rows: Any = None

# The runs of the rows' `Work.space`, whose `d` counts the parameters. Their columns follow.
TARGET, WEIGHT, OFFSET, _FITTED, _SLOPE, _CURVATURE, COLUMNS = range(7)
# Those of the equations. Then each has a run: the curvatures, the slope, and a row of the root.
_DIAGONAL, _EQUATIONS = range(2)


def n_equation_runs(p: int) -> int:
    return _EQUATIONS + p


def total_of(item: Item, value: Real) -> Real:
    return lane_sum(value)


def largest_of(item: Item, value: Real) -> Real:
    return lane_max(value)


def _fill(item: Item, start: int, stop: int, origin: int) -> None:
    """Put those rows in the runs, from place `origin` on."""
    work, p, first_slope, basis = item.work, item.work.d, item.first_slope, item.basis
    sync()
    copy_rows(item.source, work, start, stop if stop < item.n_rows else item.n_rows, origin)
    for first in range(origin, origin + stop - start, work.step):
        place = work.lanes + (start + first - origin - item.n_rows)
        y, weight, offset, factor = prepared_row(
            get(work, TARGET, first),
            get(work, WEIGHT, first),
            get(work, OFFSET, first),
            place,
            p - first_slope,
            item.ridge,
            item.scales,
        )
        put(work, TARGET, first, y)
        put(work, WEIGHT, first, weight)
        put(work, OFFSET, first, offset)
        for k in range(first_slope, p):
            own = where(place == k - first_slope, factor * 0.0 + 1.0, 0.0)
            put(work, COLUMNS + k, first, where(weight > 0.0, get(work, COLUMNS + k, first) * factor, own))
        for k in range(p - 1, first_slope - 1, -1):  # in place: a column needs only those up to its own
            value = item.blank
            for j in range(first_slope, k + 1):
                value = fma(get(work, COLUMNS + j, first), entry(basis, k * p + j), value)
            put(work, COLUMNS + k, first, value)
        if first_slope > 0:
            put(work, COLUMNS, first, where(weight > 0.0, factor * entry(basis, 0), 0.0))


def tile_at(item: Item, start: int, is_first: Mask) -> Several:
    """Its first place in the runs, and its rows. The pass that `is_first` finds nothing there."""
    count = item.length - start if item.length - start < item.tile_rows else start * 0 + item.tile_rows
    is_kept = item.length <= item.work.pitch - item.work.step
    if is_first | ~is_kept:
        _fill(item, start, start + count, start if is_kept else start * 0)
    return start if is_kept else start * 0, count, is_kept


def n_turns(item: Item, tile: Several) -> int:
    """How many rows a tile has for each lane."""
    return (tile[1] + item.work.step - 1) // item.work.step


def row_of(item: Item, tile: Several, turn: int) -> Several:
    """y, the weight, the offset, and what stands for the features."""
    first = tile[0] + turn * item.work.step
    work = item.work
    return get(work, TARGET, first), get(work, WEIGHT, first), get(work, OFFSET, first), (first, tile[2])


def combined(item: Item, x: Several, vector: Matrix) -> Real:
    value = item.blank
    for k in range(item.work.d):
        value = fma(get(item.work, COLUMNS + k, x[0]), element(vector, 0, k), value)
    return value


def recalled(item: Item, x: Several, vector: Matrix, is_known: Mask) -> Real:
    """The same. If it `is_known`, the last pass that called this had that vector too."""
    if is_known & x[1]:
        value = get(item.work, _FITTED, x[0])
    else:
        value = combined(item, x, vector)
        put(item.work, _FITTED, x[0], value)
    return value


def no_equations(item: Item) -> Several:
    small = item.small
    sync()
    for i in range(small.d):
        for first in range(0, small.pitch, small.step):
            put(small, _EQUATIONS + i, first, small.lanes * small.zero)
    sync()
    return (small.zero,)


def with_row(item: Item, equations: Several, x: Several, slope: Real, curvature: Real) -> Several:
    put(item.work, _SLOPE, x[0], slope)
    put(item.work, _CURVATURE, x[0], curvature)
    return equations


def _add_entries(small: Work, i: int, j: int, values: Several) -> None:
    """Four of row i, which is the slopes' if it is the last. Only the upper triangle is kept."""
    for k in range(j, j + 4):
        if (k <= i) & (k < small.d) & (i <= small.d):
            value = where(
                k < j + 2, where(k == j, values[0], values[1]), where(k == j + 2, values[2], values[3])
            )
            place = (_EQUATIONS + k) * small.pitch + i
            set_entry(small.space, place, entry(small.space, place) + lane_sum(value))


def end_tile(item: Item, tile: Several) -> None:
    """After `with_row` for each of its rows. Two columns meet four at a time."""
    work, p = item.work, item.work.d
    last = COLUMNS + p - 1
    for i in range(0, p + 1, 2):
        upper, lower = (
            COLUMNS + i if i < p else i * 0 + _SLOPE,
            COLUMNS + i + 1 if i + 1 < p else i * 0 + _SLOPE,
        )
        for j in range(0, i + 2 if i + 2 < p else p, 4):
            a, b, c, e, k = item.blank, item.blank, item.blank, item.blank, COLUMNS + j
            f, g, h, m = a, a, a, a
            second, third, fourth = (
                (k + 1 if k < last else k),
                (k + 2 if k + 1 < last else k),
                (k + 3 if k + 2 < last else k),
            )
            for first in range(tile[0], tile[0] + tile[1], work.step):
                curvature = get(work, _CURVATURE, first)
                one = get(work, upper, first) * where(i < p, curvature, 1.0)
                other = get(work, lower, first) * where(i + 1 < p, curvature, 1.0)
                value = get(work, k, first)
                a, f = fma(one, value, a), fma(other, value, f)
                value = get(work, second, first)
                b, g = fma(one, value, b), fma(other, value, g)
                value = get(work, third, first)
                c, h = fma(one, value, c), fma(other, value, h)
                value = get(work, fourth, first)
                e, m = fma(one, value, e), fma(other, value, m)
            _add_entries(item.small, i, j, (a, b, c, e))
            _add_entries(item.small, i + 1, j, (f, g, h, m))


def solved(item: Item, equations: Several, step: Matrix, finishes: Mask) -> Several:
    """The step; its product with the slopes; the least pivot, as a share of its diagonal entry; and the
    factor, which `set_root` can take if this `finishes`."""
    small, basis = item.small, item.basis
    p, gain, weakest = small.d, small.zero, small.zero + 1.0
    for k in range(p):
        set_entry(small.space, _DIAGONAL * small.pitch + k, get_one(small, _EQUATIONS + k, k))
        for j in range(k + 1 if finishes else k * 0):
            set_entry(small.space, (_EQUATIONS + k) * small.pitch + p + 1 + j, entry(basis, k * p + j))
    for k in range(p):
        unit, weakest = judged_pivot(
            get_one(small, _EQUATIONS + k, k), get_one(small, _DIAGONAL, k), entry(basis, k * p + k), weakest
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
    for k in range(p - 1, -1, -1):
        rest, unit = get_one(small, _EQUATIONS + k, p), get_one(small, _DIAGONAL, k)
        gain += rest * rest * unit
        for j in range(k + 1, p):
            rest -= get_one(small, _EQUATIONS + k, j) * element(step, 0, j)
        step = with_element(step, 0, k, rest * unit)
    return step, gain, weakest, equations


def set_root(item: Item, factor: Several) -> None:
    """Make the basis the root of the inverse of the curvatures."""
    small = item.small
    for k in range(small.d):
        for j in range(k + 1):
            value = get_one(small, _EQUATIONS + k, small.d + 1 + j) * sqrt(get_one(small, _DIAGONAL, k))
            set_entry(item.basis, k * small.d + j, value)
