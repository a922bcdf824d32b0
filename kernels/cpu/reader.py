"""The row reader that every CPU kernel uses: strides, ranges, the row index, weights and gaps.

Rows arrive in *tiles*: float64 scratch with column c of row t at `c * pitch + t`. Column 0 is the
constant, then come x and y. A tile's length is rounded up to `BLOCK` rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ..rows import Rows
from .launch import address, inline
from .simd import Pointer, Vector, advance, any_lane, load, pack, pointer, splat, sqrt, store, total, where

BLOCK = 4  # rows in a vector
TILE_ROWS = 256
PITCH = TILE_ROWS + 8  # keeps columns in different cache sets

_LIKE = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


class Reader(NamedTuple):
    """`Rows` as addresses and element strides. Only the float types specialise a kernel."""

    x: int
    y: int
    weights: int  # 0 for none, like problems, starts, stops and index
    x_like: Any
    y_like: Any
    weight_like: Any
    x_row: int
    x_column: int
    y_row: int
    weight_row: int
    n_rows: int
    n_features: int
    omit_nan: bool
    problems: int
    starts: int
    stops: int
    row_index: int
    levels: np.ndarray  # (levels, 4), from `Rows.levels`


class Span(NamedTuple):
    """One item: pointers to row 0 of its problem, and its positions."""

    x: Pointer
    y: Pointer
    weights: Pointer
    start: int
    stop: int
    output: int  # the place of row 0 in a contiguous array shaped like y


def reader_of(rows: Rows) -> Reader:
    x, y, weights = rows.x, rows.y, rows.y if rows.weights is None else rows.weights
    x_row, x_column = x.stride()[-2:]
    n_rows, n_features = x.shape[-2:]
    return Reader(
        *(address(x), address(y), address(rows.weights)),
        *(_LIKE[x.dtype], _LIKE[y.dtype], _LIKE[weights.dtype]),
        *(x_row, x_column, y.stride(-1), weights.stride(-1), n_rows, n_features, rows.omit_nan),
        *(address(rows.problems), address(rows.starts), address(rows.stops), address(rows.index)),
        np.array(rows.levels(), np.int64),
    )


def new_tile(n_columns: int) -> torch.Tensor:
    return torch.empty(n_columns * PITCH, dtype=torch.float64, device="cpu")


@inline
def locate(reader: Reader, item: int) -> Span:
    levels = reader.levels
    outermost = levels.shape[0] - 1
    problem = pointer(reader.problems, 0)[item] if reader.problems else item
    if levels[outermost, 0] == 1:
        problem = 0
    rest, x, y, weights = problem, 0, 0, 0
    for level in range(outermost + 1):
        place = rest
        if level < outermost:
            rest //= levels[level, 0]
            place -= rest * levels[level, 0]
        x += place * levels[level, 1]
        y += place * levels[level, 2]
        weights += place * levels[level, 3]
    return Span(
        advance(pointer(reader.x, reader.x_like), x),
        advance(pointer(reader.y, reader.y_like), y),
        advance(pointer(reader.weights, reader.weight_like), weights),
        pointer(reader.starts, 0)[item] if reader.starts else 0,
        pointer(reader.stops, 0)[item] if reader.stops else reader.n_rows,
        problem * reader.n_rows,
    )


@inline
def row_at(reader: Reader, position: int) -> int:
    return pointer(reader.row_index, 0)[position] if reader.row_index else position


@inline
def read_row(reader: Reader, span: Span, position: int, values: Pointer) -> float:
    """Copy one row's x and y into `values`. Returns its weight, or 0 if it is not used."""
    row = row_at(reader, position)
    value = span.y[row * reader.y_row]
    values[reader.n_features] = value
    complete = value == value
    for column in range(reader.n_features):
        feature = span.x[row * reader.x_row + column * reader.x_column]
        values[column] = feature
        complete &= feature == feature
    weight = np.float64(span.weights[row * reader.weight_row]) if reader.weights else 1.0
    return weight if complete and weight == weight else 0.0


@inline
def read_first_used(reader: Reader, span: Span, values: Pointer) -> None:
    """Copy the first used row into `values`, or zeros if there is none."""
    for position in range(span.start, span.stop):
        if read_row(reader, span, position, values) != 0:
            return
    for column in range(reader.n_features + 1):
        values[column] = 0.0


@inline
def is_poisoned(reader: Reader, span: Span, values: Pointer) -> bool:
    """The slow and exact test, for items whose sums came out non-finite. `values` is scratch for a row."""
    for position in range(span.start, span.stop):
        weight = read_row(reader, span, position, values)
        if weight == 0:
            absent = reader.weights and span.weights[row_at(reader, position) * reader.weight_row] == 0
            if not (reader.omit_nan or absent):
                return True
        elif not 0 < weight < math.inf:
            return True
        else:
            for column in range(reader.n_features + 1):
                if abs(values[column]) == math.inf:
                    return True
    return False


@inline
def _fetch(source: Pointer, rows: tuple[int, ...], stride: int, like: Vector) -> Vector:
    a, b, c, d = rows
    return pack((source[a * stride], source[b * stride], source[c * stride], source[d * stride]), like)


@inline
def _copy_block(reader: Reader, span: Span, rows: tuple[int, ...], shift: Pointer, block: Pointer) -> Vector:
    """Copy four rows less the shift, with their weights in column 0. Returns the mask of NaN rows."""
    zero = splat(0.0, BLOCK)
    value = _fetch(span.y, rows, reader.y_row, zero)
    gaps = value != value
    store(block, (reader.n_features + 1) * PITCH, value - shift[reader.n_features])
    source, target = span.x, block
    for column in range(reader.n_features):
        value = _fetch(source, rows, reader.x_row, zero)
        gaps |= value != value
        source, target = advance(source, reader.x_column), advance(target, PITCH)
        store(target, 0, value - shift[column])
    return gaps


@inline
def read_tile(reader: Reader, span: Span, first: int, count: int, shift: Pointer, tile: Pointer) -> bool:
    """Copy `count` rows from position `first`, less `shift`, gaps and all. Returns whether any holds a NaN.

    Column 0 is 1, or NaN in a row with a NaN. The last row repeats to fill the last block.
    """
    zero = splat(0.0, BLOCK)
    any_gaps = zero != zero
    plain = 0 if reader.row_index else count - count % BLOCK
    for t in range(0, plain, BLOCK):
        row = first + t
        gaps = _copy_block(reader, span, (row, row + 1, row + 2, row + 3), shift, advance(tile, t))
        store(tile, t, where(gaps, math.nan, 1.0))
        any_gaps |= gaps
    for t in range(plain, count, BLOCK):
        gaps = _copy_block(
            reader, span, _block_rows(reader, first + t, first + count), shift, advance(tile, t)
        )
        store(tile, t, where(gaps, math.nan, 1.0))
        any_gaps |= gaps
    return any_lane(any_gaps)


@inline
def _block_rows(reader: Reader, position: int, stop: int) -> tuple[int, ...]:
    last = stop - 1
    return (
        row_at(reader, position),
        row_at(reader, min(position + 1, last)),
        row_at(reader, min(position + 2, last)),
        row_at(reader, min(position + 3, last)),
    )


@inline
def read_weighted_tile(
    reader: Reader, span: Span, first: int, count: int, shift: Pointer, tile: Pointer
) -> int:
    """`read_tile`, each row times the root of its weight. Returns the number of used rows.

    Other rows, and the padding, are all zeros. A poisoned row leaves something non-finite.
    """
    has_gaps = read_tile(reader, span, first, count, shift, tile)
    zero = splat(0.0, BLOCK)
    clean = 0 if has_gaps or reader.weights else count - count % BLOCK
    n_used = zero
    for t in range(clean, count, BLOCK):
        root = load(tile, t, zero)
        present = pack((0.0, 1.0, 2.0, 3.0), zero) < count - t
        known = root == root
        if reader.weights:
            weight = _fetch(
                span.weights, _block_rows(reader, first + t, first + count), reader.weight_row, zero
            )
            present &= weight != 0.0
            known &= weight == weight
            root *= sqrt(weight)
        used = present & known
        n_used += where(used, 1.0, 0.0)
        store(tile, t, where(used if reader.omit_nan else present, root, 0.0))
        for column in range(1, reader.n_features + 2):
            place = column * PITCH + t
            store(tile, place, where(used, load(tile, place, zero) * root, 0.0))
    return clean + int(total(n_used))
