"""Adding rows and triangles to a triangle, for several at once in vector lanes.

`kernels/windows.py` gives the layout. Here each entry, of a triangle or of a row, is one vector.
Adding a finite row of weight zero changes nothing, so lanes with nothing to add pass that.
"""

from ..windows import DECAY_SQUARES, DECAYS, FLAW, MEAN, N_OBS, SQUARES_UNIT, WEIGHT
from .launch import inline
from .rules import GIVENS, RANK
from .simd import Pointer, Vector, advance, any_lane, fma, keep_loops, load, splat, store

LANES = 8


@inline
def zeros() -> Vector:
    return splat(0.0, LANES)


@inline
def get(entries: Pointer, place: int) -> Vector:
    return load(entries, place * LANES, splat(0.0, LANES))


@inline
def put(entries: Pointer, place: int, value: Vector) -> None:
    store(entries, place * LANES, value)


@inline
def skip(entries: Pointer, count: int) -> Pointer:
    return advance(entries, count * LANES)


@inline
def factor_row(triangle: Pointer, j: int, columns: int) -> Pointer:
    """Row j of the factor, indexed by column: entry j is the pivot, and only later ones exist."""
    return skip(triangle, MEAN + 2 * columns + j * columns - (j * (j + 1) >> 1))


@inline
def clear(entries: Pointer, count: int) -> None:
    keep_loops()
    for place in range(count):
        put(entries, place, zeros())


@inline
def copy(source: Pointer, target: Pointer, count: int) -> None:
    keep_loops()
    for place in range(count):
        put(target, place, get(source, place))


@inline
def fade(triangle: Pointer, columns: int, factor: Vector) -> None:
    """Multiply every row's weight by `factor`."""
    keep_loops()
    if any_lane(factor != 1.0):
        put(triangle, WEIGHT, get(triangle, WEIGHT) * factor)
        put(triangle, DECAYS, get(triangle, DECAYS) * factor)
        put(triangle, DECAY_SQUARES, get(triangle, DECAY_SQUARES) * factor * factor)
        for j in range(columns):
            own = factor_row(triangle, j, columns)
            put(own, j, get(own, j) * factor)


@inline
def rotate(triangle: Pointer, columns: int, row: Pointer, weight: Vector, first: int) -> Vector:
    """Add a centred row, which is zero before column `first`, to the factor. `row` is overwritten.

    Returns what the features leave of its weight.
    """
    keep_loops()
    for j in range(first, columns - 1):
        own, lead = factor_row(triangle, j, columns), get(row, j)
        pivot, kept, gain = GIVENS.rotation(get(own, j), lead, weight)
        put(own, j, pivot)
        weight *= kept
        for k in range(j + 1, columns):
            entry, rest = GIVENS.rotated(get(own, k), get(row, k), lead, kept, gain)
            put(row, k, rest)
            put(own, k, entry)
    own, lead = factor_row(triangle, columns - 1, columns), get(row, columns - 1)
    put(own, columns - 1, fma(weight * lead, lead, get(own, columns - 1)))
    return weight


@inline
def _move_mean(triangle: Pointer, columns: int, k: int, high: Vector, low: Vector, shares: tuple) -> Vector:
    """Move column k's mean toward `high + low`. Returns how far from it that lay."""
    own_high, own_low = get(triangle, MEAN + k), get(triangle, MEAN + columns + k)
    own_high, own_low, distance = GIVENS.moved_mean(own_high, own_low, high, low, shares[0], shares[1])
    put(triangle, MEAN + k, own_high)
    put(triangle, MEAN + columns + k, own_low)
    return distance


@inline
def _add_totals(triangle: Pointer, counts: tuple, flaw: Vector, weight: Vector) -> tuple[Vector, Vector]:
    """`counts` are N_OBS, DECAYS and DECAY_SQUARES. Returns the shares of the old weight and of the new."""
    put(triangle, N_OBS, get(triangle, N_OBS) + counts[0])
    put(triangle, DECAYS, get(triangle, DECAYS) + counts[1])
    put(triangle, DECAY_SQUARES, get(triangle, DECAY_SQUARES) + counts[2])
    put(triangle, FLAW, RANK.larger(get(triangle, FLAW), flaw))
    old = get(triangle, WEIGHT)
    put(triangle, WEIGHT, old + weight)
    kept, reciprocal = GIVENS.shares(old, old + weight)
    return kept, weight * reciprocal


@inline
def add_row(
    triangle: Pointer, columns: int, row: Pointer, n_obs: Vector, flaw: Vector, weight: Vector, decay: Vector
) -> None:
    """Add a row that has faded by `decay`. `row` is overwritten."""
    keep_loops()
    weight *= decay
    shares = _add_totals(
        triangle, (n_obs, n_obs * decay, n_obs * (decay * SQUARES_UNIT * decay)), flaw, weight
    )
    for k in range(columns):
        put(row, k, _move_mean(triangle, columns, k, get(row, k), zeros(), shares))
    rotate(triangle, columns, row, weight * shares[0], 0)


@inline
def add_factor_row(
    triangle: Pointer, columns: int, source: Pointer, j: int, weight: Vector, first: int, row: Pointer
) -> None:
    """Add row j of a factor, from column `first` on. `row` is scratch."""
    keep_loops()
    put(row, j, zeros() + 1.0)
    for k in range(j + 1, columns):
        put(row, k, get(source, k))
    rotate(triangle, columns, row, weight, first)


@inline
def add_triangle(triangle: Pointer, columns: int, other: Pointer, row: Pointer) -> None:
    """`row` is scratch."""
    keep_loops()
    weight = get(other, WEIGHT)
    counts = get(other, N_OBS), get(other, DECAYS), get(other, DECAY_SQUARES)
    shares = _add_totals(triangle, counts, get(other, FLAW), weight)
    for k in range(columns):
        high, low = get(other, MEAN + k), get(other, MEAN + columns + k)
        put(row, k, _move_mean(triangle, columns, k, high, low, shares))
    rotate(triangle, columns, row, weight * shares[0], 0)
    for j in range(columns):
        source = factor_row(other, j, columns)
        add_factor_row(triangle, columns, source, j, get(source, j), j, row)
