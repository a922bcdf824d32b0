"""Linear combinations of each row: residuals, and the changes of basis for repair and robust errors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..records import allocate
from ..rows import Rows
from .launch import address, inline, kernel, spread
from .reader import (
    BLOCK,
    PITCH,
    TILE_ROWS,
    Reader,
    locate,
    new_tile,
    read_tile,
    read_weighted_tile,
    reader_of,
    row_at,
)
from .simd import Pointer, advance, fma, load, pointer, splat, store

_STRIDE = 4 * BLOCK  # four sums in flight


@inline
def combine(tile: Pointer, count: int, factors: Pointer, n_columns: int, out: Pointer) -> None:
    """`out[t]` is the sum of `factors[c] * tile[c, t]`. It is written up to a multiple of 16 rows."""
    zero = splat(0.0, _STRIDE)
    for t in range(0, count, _STRIDE):
        value = zero
        for column in range(n_columns):
            value = fma(load(tile, column * PITCH + t, zero), factors[column], value)
        store(out, t, value)


@kernel
def _project(
    reader: Reader, first: int, last: int, centres: int, matrices: int, out: int, length: int, scratch: int
) -> None:
    width, tile = reader.n_features + 2, pointer(scratch, 0.0)
    combined = advance(tile, width * PITCH)
    for item in range(first, last):
        span = locate(reader, item)
        centre = advance(pointer(centres, 0.0), item * (width - 1))
        matrix = advance(pointer(matrices, 0.0), item * width * width)
        target = advance(pointer(out, 0.0), item * width * length)
        for position in range(span.start, span.stop, TILE_ROWS):
            count = min(TILE_ROWS, span.stop - position)
            read_weighted_tile(reader, span, position, count, centre, tile)
            for j in range(width):
                combine(tile, count, advance(matrix, j * width), j + 1, combined)
                column = advance(target, j * length + position - span.start)
                for t in range(count):
                    column[t] = combined[t]
        for j in range(width):
            for t in range(span.stop - span.start, length):
                target[j * length + t] = 0.0


def project(rows: Rows, centre: Tensor, matrix: Tensor) -> Tensor:
    """`sqrt(w) * matrix @ (1, row - centre)` for every row, as (items, d + 2, rows.longest).

    `centre` is (items, d + 1) and `matrix` (items, d + 2, d + 2), lower triangular. Rows that are not
    used keep their place, and they and the places past an item's end are zero.
    """
    reader, width = reader_of(rows), rows.n_features + 2
    out = allocate((rows.n_items, width, rows.longest), rows.device)

    def task(first: int, last: int) -> None:
        tile = new_tile(width + 1).zero_()
        _project(
            reader, first, last, address(centre), address(matrix), address(out), rows.longest, address(tile)
        )

    spread(task, rows.n_items, 100 + rows.longest * width * (2 + width / 14))
    return out


@kernel
def _residuals(reader: Reader, first: int, last: int, params: int, out: int, like: Any, scratch: int) -> None:
    width, tile = reader.n_features + 2, pointer(scratch, 0.0)
    combined = advance(tile, width * PITCH)
    factors = advance(combined, PITCH)
    no_shift = advance(factors, width)
    factors[width - 1] = 1.0
    for item in range(first, last):
        span = locate(reader, item)
        target = advance(pointer(out, like), span.output)
        for column in range(width - 1):
            factors[column] = -pointer(params, 0.0)[item * (width - 1) + column]
        for position in range(span.start, span.stop, TILE_ROWS):
            count = min(TILE_ROWS, span.stop - position)
            read_tile(reader, span, position, count, no_shift, tile)
            combine(tile, count, factors, width, combined)
            for t in range(count):
                target[row_at(reader, position + t)] = combined[t]


def residuals(rows: Rows, params: Tensor, out: Tensor) -> None:
    """Write `y - params @ (1, x)`, taken in float64, for each row of each item. Weights play no part.

    `params` is (items, d + 1). `out` is contiguous, float32 or float64, and laid out like `rows.y`.
    """
    reader, width = reader_of(rows), rows.n_features + 2
    like = np.float64(0) if out.dtype == torch.float64 else np.float32(0)

    def task(first: int, last: int) -> None:
        tile = new_tile(width + 2 + 2 * width // PITCH).zero_()
        _residuals(reader, first, last, address(params), address(out), like, address(tile))

    spread(task, rows.n_items, 50 + rows.longest * width)
