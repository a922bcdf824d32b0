"""Adding rows and triangles to a triangle, with one in each thread. `kernels/windows.py` gives the layout.

Adding a finite row of weight zero changes nothing, so threads with nothing to add pass that.
"""

import triton
import triton.language as tl

from .. import windows
from .entries import get, put, zeros
from .rules import GIVENS
from .runs import decay_of

N_OBS = tl.constexpr(windows.N_OBS)
FLAW = tl.constexpr(windows.FLAW)
WEIGHT = tl.constexpr(windows.WEIGHT)
DECAYS = tl.constexpr(windows.DECAYS)
DECAY_SQUARES = tl.constexpr(windows.DECAY_SQUARES)
SQUARES_UNIT = tl.constexpr(windows.SQUARES_UNIT)
MEAN = tl.constexpr(windows.MEAN)
TINY = tl.constexpr(windows.TINY)
POISON = tl.constexpr(windows.POISON)
SMALLEST_PIVOT = tl.constexpr(windows.SMALLEST_PIVOT)


@triton.jit
def get_factor(STORAGE: tl.constexpr, triangle: tl.tuple, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Column k of the factor's row j, which is the pivot if they are equal."""
    return get(STORAGE, triangle, MEAN + (j + 2) * STORAGE.columns - j * (j + 1) // 2 + k)


@triton.jit
def put_factor(
    STORAGE: tl.constexpr, triangle: tl.tuple, j: tl.tensor, k: tl.tensor, value: tl.tensor
) -> tl.tuple:
    return put(STORAGE, triangle, MEAN + (j + 2) * STORAGE.columns - j * (j + 1) // 2 + k, value)


@triton.jit
def fade(STORAGE: tl.constexpr, triangle: tl.tuple, rate: tl.tensor, age: tl.tensor) -> tl.tuple:
    """Make every row older."""
    if rate != 0:
        factor = decay_of(rate, age)
        triangle = put(STORAGE, triangle, WEIGHT, get(STORAGE, triangle, WEIGHT) * factor)
        triangle = put(STORAGE, triangle, DECAYS, get(STORAGE, triangle, DECAYS) * factor)
        triangle = put(
            STORAGE, triangle, DECAY_SQUARES, get(STORAGE, triangle, DECAY_SQUARES) * factor * factor
        )
        for j in STORAGE.loop(STORAGE.columns):
            triangle = put_factor(STORAGE, triangle, j, j, get_factor(STORAGE, triangle, j, j) * factor)
    return triangle


@triton.jit
def rotate(
    STORAGE: tl.constexpr, triangle: tl.tuple, row: tl.tuple, weight: tl.tensor, first: tl.tensor
) -> tl.tuple:
    """Add a centred row, which is zero before column `first`, to the factor. `row` is used up.

    Also returns what the features leave of its weight.
    """
    left = weight
    for j in STORAGE.loop(first, STORAGE.columns):
        left = weight
        lead = get(STORAGE, row, j)
        pivot, kept, gain = GIVENS.rotation(get_factor(STORAGE, triangle, j, j), lead, weight)
        triangle, weight = put_factor(STORAGE, triangle, j, j, pivot), weight * kept
        for k in STORAGE.loop(j + 1, STORAGE.columns):
            entry, rest = GIVENS.rotated(
                get_factor(STORAGE, triangle, j, k), get(STORAGE, row, k), lead, kept, gain
            )
            row = put(STORAGE, row, k, rest)
            triangle = put_factor(STORAGE, triangle, j, k, entry)
    return triangle, left


@triton.jit
def _move_mean(
    STORAGE: tl.constexpr, triangle: tl.tuple, k: tl.tensor, high: tl.tensor, low: tl.tensor, shares: tl.tuple
) -> tuple[tl.tuple, tl.tensor]:
    """Move column k's mean toward `high + low`. Also returns how far from it that lay."""
    own_high, own_low = get(STORAGE, triangle, MEAN + k), get(STORAGE, triangle, MEAN + STORAGE.columns + k)
    own_high, own_low, distance = GIVENS.moved_mean(own_high, own_low, high, low, shares[0], shares[1])
    triangle = put(STORAGE, triangle, MEAN + k, own_high)
    return put(STORAGE, triangle, MEAN + STORAGE.columns + k, own_low), distance


@triton.jit
def _add_totals(
    STORAGE: tl.constexpr, triangle: tl.tuple, counts: tl.tuple, flaw: tl.tensor, weight: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    """`counts` are N_OBS, DECAYS and DECAY_SQUARES. Also returns the shares of the old and the new weight."""
    triangle = put(STORAGE, triangle, N_OBS, get(STORAGE, triangle, N_OBS) + counts[0])
    triangle = put(STORAGE, triangle, DECAYS, get(STORAGE, triangle, DECAYS) + counts[1])
    triangle = put(STORAGE, triangle, DECAY_SQUARES, get(STORAGE, triangle, DECAY_SQUARES) + counts[2])
    triangle = put(STORAGE, triangle, FLAW, tl.maximum(get(STORAGE, triangle, FLAW), flaw))
    old = get(STORAGE, triangle, WEIGHT)
    kept, reciprocal = GIVENS.shares(old, old + weight)
    return put(STORAGE, triangle, WEIGHT, old + weight), (kept, weight * reciprocal)


@triton.jit
def add_row(
    STORAGE: tl.constexpr,
    triangle: tl.tuple,
    row: tl.tuple,
    n_obs: tl.tensor,
    flaw: tl.tensor,
    weight: tl.tensor,
    decay: tl.tensor = 1.0,
) -> tl.tuple:
    """Add a row that has faded by `decay`. `row` is used up."""
    weight, counts = weight * decay, (n_obs, n_obs * decay, n_obs * SQUARES_UNIT * decay * decay)
    triangle, shares = _add_totals(STORAGE, triangle, counts, flaw, weight)
    for k in STORAGE.loop(STORAGE.columns):
        triangle, distance = _move_mean(STORAGE, triangle, k, get(STORAGE, row, k), zeros(), shares)
        row = put(STORAGE, row, k, distance)
    return rotate(STORAGE, triangle, row, weight * shares[0], 0)[0]


@triton.jit
def factor_row(STORAGE: tl.constexpr, triangle: tl.tuple, j: tl.tensor, row: tl.tuple) -> tl.tuple:
    """Fill `row`, from column j on, with row j of R."""
    row = put(STORAGE, row, j, zeros() + 1.0)
    for k in STORAGE.loop(j + 1, STORAGE.columns):
        row = put(STORAGE, row, k, get_factor(STORAGE, triangle, j, k))
    return row


@triton.jit
def add_triangle(STORAGE: tl.constexpr, triangle: tl.tuple, other: tl.tuple, row: tl.tuple) -> tl.tuple:
    """`row` is scratch."""
    weight = get(STORAGE, other, WEIGHT)
    counts = (get(STORAGE, other, N_OBS), get(STORAGE, other, DECAYS), get(STORAGE, other, DECAY_SQUARES))
    triangle, shares = _add_totals(STORAGE, triangle, counts, get(STORAGE, other, FLAW), weight)
    for k in STORAGE.loop(STORAGE.columns):
        high, low = get(STORAGE, other, MEAN + k), get(STORAGE, other, MEAN + STORAGE.columns + k)
        triangle, distance = _move_mean(STORAGE, triangle, k, high, low, shares)
        row = put(STORAGE, row, k, distance)
    triangle = rotate(STORAGE, triangle, row, weight * shares[0], 0)[0]
    for j in STORAGE.loop(STORAGE.columns):
        pivot = get_factor(STORAGE, other, j, j)
        triangle = rotate(STORAGE, triangle, factor_row(STORAGE, other, j, row), pivot, j)[0]
    return triangle
