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
from .simd import (
    Mask,
    Pointer,
    Vector,
    advance,
    any_lane,
    gather,
    keep_loops,
    load,
    load_pairs,
    load_transposed,
    pack,
    pointer,
    prefetch,
    splat,
    sqrt,
    store,
    total,
    where,
)

BLOCK = 4  # rows in a vector
_TWO_BLOCKS = 2 * BLOCK  # the shortest loops take two at a time; a column has room for that
TILE_ROWS = 256
PITCH = TILE_ROWS + 8  # keeps columns in different cache sets
_ROWS_AHEAD = 32

LIKE = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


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
    n_positions: int  # in the row index
    levels: np.ndarray  # (levels, 4), from `Rows.levels`
    cut: int  # as in `Rows`
    piece_rows: int
    y_by_item: bool = False  # y is a copy with the rows of item i at `i * n_rows`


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
        x.data_ptr(),
        y.data_ptr(),
        address(rows.weights),
        LIKE[x.dtype],
        LIKE[y.dtype],
        LIKE[weights.dtype],
        x_row,
        x_column,
        y.stride(-1),
        weights.stride(-1),
        n_rows,
        n_features,
        rows.omit_nan,
        address(rows.problems),
        address(rows.starts),
        address(rows.stops),
        address(rows.index),
        0 if rows.index is None else len(rows.index),
        np.array(rows.levels(), np.int64),
        rows.cut,
        rows.longest,
    )


def layout_of(reader: Reader) -> tuple[Any, ...]:
    """The fields that follow x, y and the weights, for a plan to put other data before them."""
    return reader[Reader._fields.index("weights") + 1 :]


def new_tile(n_columns: int) -> torch.Tensor:
    return torch.empty(n_columns * PITCH, dtype=torch.float64, device="cpu")


@inline
def locate(reader: Reader, item: int) -> Span:
    keep_loops()
    levels = reader.levels
    outermost = levels.shape[0] - 1
    problem = pointer(reader.problems, 0)[item] if reader.problems else item
    start, stop = 0, reader.n_rows
    if reader.starts:
        start, stop = pointer(reader.starts, 0)[item], pointer(reader.stops, 0)[item]
    elif reader.cut:
        problem, start = item // reader.cut, item % reader.cut * reader.piece_rows
        stop = min(stop, start + reader.piece_rows)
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
        advance(pointer(reader.y, reader.y_like), item * reader.n_rows if reader.y_by_item else y),
        advance(pointer(reader.weights, reader.weight_like), weights),
        start,
        stop,
        problem * reader.n_rows,
    )


@inline
def row_at(reader: Reader, position: int) -> int:
    return pointer(reader.row_index, 0)[position] if reader.row_index else position


@inline
def read_row(reader: Reader, span: Span, position: int, values: Pointer) -> float:
    """Copy one row's x and y into `values`. Returns its weight, or 0 if it is not used."""
    keep_loops()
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
    keep_loops()
    for position in range(span.start, span.stop):
        if read_row(reader, span, position, values) != 0:
            for column in range(reader.n_features + 1):
                if abs(values[column]) == math.inf:  # less itself it would be NaN, and pass for a gap
                    values[column] = 0.0
            return
    for column in range(reader.n_features + 1):
        values[column] = 0.0


@inline
def is_poisoned(reader: Reader, span: Span, values: Pointer) -> bool:
    """The slow and exact test, for items whose sums came out non-finite. `values` is scratch for a row."""
    keep_loops()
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
def _block_rows(reader: Reader, position: int, stop: int) -> tuple[int, ...]:
    last = stop - 1
    return (
        row_at(reader, position),
        row_at(reader, min(position + 1, last)),
        row_at(reader, min(position + 2, last)),
        row_at(reader, min(position + 3, last)),
    )


@inline
def _fetch(source: Pointer, rows: tuple[int, ...], stride: int, like: Vector) -> Vector:
    a, b, c, d = rows
    return pack((source[a * stride], source[b * stride], source[c * stride], source[d * stride]), like)


@inline
def read_tail(source: Pointer, stride: int, row: int, stop: int) -> Vector:
    """The last one to three rows of a column, straight into a vector, and then NaN."""
    zero = splat(0.0, BLOCK)
    values = _fetch(source, (row, min(row + 1, stop - 1), stop - 1, stop - 1), stride, zero)
    return where(pack((0.0, 1.0, 2.0, 3.0), zero) < stop - row, values, math.nan)


@inline
def _copy_column(source: Pointer, stride: int, count: int, shift: float, target: Pointer) -> Mask:
    """Copy whole blocks of one column, less the shift. All four copies return the lanes that met NaN."""
    keep_loops()
    zero = splat(0.0, BLOCK)
    gaps = zero != zero
    if stride == 1:
        for t in range(0, count, BLOCK):
            value = load(source, t, zero)
            gaps |= value != value
            store(target, t, value - shift)
    else:
        for t in range(0, count, BLOCK):
            value = gather(source, t * stride, stride, zero)
            gaps |= value != value
            store(target, t, value - shift)
    return gaps


@inline
def _copy_panel(source: Pointer, stride: int, count: int, shift: Pointer, target: Pointer) -> Mask:
    """Copy whole blocks of four columns that lie side by side."""
    keep_loops()
    zero = splat(0.0, BLOCK)
    gaps = zero != zero
    shift_a, shift_b, shift_c, shift_d = shift[0], shift[1], shift[2], shift[3]
    for t in range(0, count, BLOCK):
        a, b, c, d = load_transposed(source, t * stride, stride, zero)
        gaps |= ((a != a) | (b != b)) | ((c != c) | (d != d))
        store(target, t, a - shift_a)
        store(target, PITCH + t, b - shift_b)
        store(target, 2 * PITCH + t, c - shift_c)
        store(target, 3 * PITCH + t, d - shift_d)
    return gaps


@inline
def _copy_pairs(source: Pointer, count: int, shift: Pointer, target: Pointer) -> Mask:
    """Copy whole blocks of two columns that are all there is to a row."""
    keep_loops()
    zero, shift_a, shift_b = splat(0.0, BLOCK), shift[0], shift[1]
    gaps = zero != zero
    for t in range(0, count, BLOCK):
        prefetch(source, 2 * (t + TILE_ROWS))
        a, b = load_pairs(source, 2 * t, zero)
        gaps |= (a != a) | (b != b)
        store(target, t, a - shift_a)
        store(target, PITCH + t, b - shift_b)
    return gaps


@inline
def _copy_features(reader: Reader, x: Pointer, count: int, shift: Pointer, target: Pointer) -> Mask:
    """Copy whole blocks of every feature."""
    keep_loops()
    zero, n_features = splat(0.0, BLOCK), reader.n_features
    if (n_features, reader.x_row, reader.x_column) == (2, 2, 1):
        return _copy_pairs(x, count, shift, target)
    gaps = zero != zero
    # A last panel may overlap the one before, which is quicker than two single columns.
    in_panels = n_features - (n_features % BLOCK == 1) if reader.x_column == 1 and n_features >= BLOCK else 0
    run = TILE_ROWS if n_features <= 16 else 32  # rows that stay in the first cache for all their columns
    for first in range(0, count, run):
        source, length = advance(x, first * reader.x_row), min(run, count - first)
        for start in range(0, in_panels, BLOCK):
            column = min(start, n_features - BLOCK)
            panel = advance(target, column * PITCH + first)
            gaps |= _copy_panel(advance(source, column), reader.x_row, length, advance(shift, column), panel)
        for column in range(in_panels, n_features):
            values, copy = advance(source, column * reader.x_column), advance(target, column * PITCH + first)
            gaps |= _copy_column(values, reader.x_row, length, shift[column], copy)
    return gaps


@inline
def read_tile(reader: Reader, span: Span, first: int, count: int, shift: Pointer, tile: Pointer) -> bool:
    """Copy `count` rows from position `first`, less `shift`, gaps and all. Returns whether any holds a NaN.

    Column 0 is 1, or NaN in a row with a NaN. The last row repeats to fill the last block.
    """
    keep_loops()
    zero, n_features = splat(0.0, BLOCK), reader.n_features
    targets, y_shift = advance(tile, (n_features + 1) * PITCH), shift[n_features]
    plain = 0 if reader.row_index else count - count % BLOCK
    x_gaps = _copy_features(reader, advance(span.x, first * reader.x_row), plain, shift, advance(tile, PITCH))
    y_gaps = _copy_column(advance(span.y, first * reader.y_row), reader.y_row, plain, y_shift, targets)
    for t in range(plain, count, BLOCK):
        ahead = first + t + _ROWS_AHEAD  # scattered rows are asked for early, also those of the next item
        for position in range(ahead, min(ahead + BLOCK, reader.n_positions)):
            row = row_at(reader, position)
            prefetch(span.x, row * reader.x_row)
            prefetch(span.x, row * reader.x_row + (n_features - 1) * reader.x_column)
            prefetch(span.y, row * reader.y_row)
        rows = _block_rows(reader, first + t, first + count)
        value = _fetch(span.y, rows, reader.y_row, zero)
        y_gaps |= value != value
        store(targets, t, value - y_shift)
        for column in range(n_features):
            value = _fetch(advance(span.x, column * reader.x_column), rows, reader.x_row, zero)
            x_gaps |= value != value
            store(tile, (column + 1) * PITCH + t, value - shift[column])
    pair = splat(0.0, _TWO_BLOCKS)
    for t in range(0, count, _TWO_BLOCKS):
        value = load(targets, t, pair)
        store(tile, t, where(value == value, 1.0, math.nan))
    for column in range(1, n_features + 1 if any_lane(x_gaps) else 0):
        for t in range(0, count, _TWO_BLOCKS):
            value = load(tile, column * PITCH + t, pair)
            store(tile, t, where(value == value, load(tile, t, pair), math.nan))
    return any_lane(x_gaps | y_gaps)


@inline
def read_weighted_tile(
    reader: Reader, span: Span, first: int, count: int, shift: Pointer, tile: Pointer
) -> int:
    """`read_tile`, each row times the root of its weight. Returns the number of used rows.

    Other rows, and the padding, are all zeros. A poisoned row leaves something non-finite.
    """
    keep_loops()
    has_gaps = read_tile(reader, span, first, count, shift, tile)
    zero, whole = splat(0.0, BLOCK), count - count % BLOCK
    clean = 0 if has_gaps or reader.weights else whole
    if clean == count:
        return count
    for t in range(0, count if reader.weights else 0, BLOCK):
        weight = _fetch(span.weights, _block_rows(reader, first + t, first + count), reader.weight_row, zero)
        # An infinite root marks a negative weight, since a NaN one would be left out.
        root = where(weight < 0.0, math.inf, sqrt(weight)) * load(tile, t, zero)
        store(tile, t, where(weight == 0.0, 0.0, root))
    pair = splat(0.0, _TWO_BLOCKS)
    padding = pack((0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0), pair) >= count - whole
    store(tile, whole, where(padding, 0.0, load(tile, whole, pair)))
    n_used, gap = pair, 0.0 if reader.omit_nan else math.nan
    for t in range(clean, count, _TWO_BLOCKS):
        root = load(tile, t, pair)
        n_used += where(root > 0.0, 1.0, 0.0)
        store(tile, t, where(root == root, root, gap))
    for column in range(1, reader.n_features + 2):
        values = advance(tile, column * PITCH)
        for t in range(clean, count, _TWO_BLOCKS):
            root = load(tile, t, pair)
            store(values, t, where(root > 0.0, load(values, t, pair) * root, 0.0))
    return clean + int(total(n_used))
