"""The row reader that every Triton kernel uses: strides, ranges, the row index, weights and gaps.

A kernel takes `reader_of(rows)` as one argument, finds its items with `locate`, and reads rows in one
of two forms. Both give the data in its own type, gaps and all: mask it with `used`.

    span = locate(reader, item, item < n_items)
    position = span.start + t
    values, weight, used, poison = read_columns(reader, span, position, position < span.stop, D)
    x, y, weight, used, poison = read_tile(reader, span, position, position < span.stop, tl.arange(0, C))

`item` and `position` may be scalars or tensors of any shapes that broadcast together, and `mask` has the
shape of the result. Tensors with one element a thread, such as `tl.arange(0, 32)` on one warp, have only
one layout, so they never pass through shared memory. A kernel that loads ahead, or takes its columns in
several tiles, calls the steps itself: `row_at`, `fetch_*`, `*_flaws` and `judge`.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..rows import Rows
from . import access
from .plan import vector_of

INFINITY = tl.constexpr(math.inf)
_SMALL = tl.constexpr(2.0**-16)  # a whole row of finite values times this has a finite sum
_NO_HINT = tl.constexpr("")


class Reader(NamedTuple):
    """`Rows` as a kernel argument. Strides count elements. Test an optional field with `is None`."""

    x: Any  # tensors here, pointers inside a kernel
    y: Any
    weights: Tensor | None
    problems: Tensor | None
    starts: Tensor | None
    stops: Tensor | None
    row_index: Tensor | None
    levels: tuple[tuple[int, int, int, int], ...]  # from `Rows.levels`, without the outermost size
    x_row: int
    x_column: int
    y_row: int
    weight_row: int
    n_rows: int  # 0 with ranges
    cut: tuple[int, int] | None  # the pieces of a problem, and the rows of a piece
    output_stride: int
    n_features: int
    omit_nan: bool
    vector: Any  # a constant: how many columns of x one aligned load can take


class Span(NamedTuple):
    """Items inside a kernel, all int64: the offsets of row 0 of their problems, and their positions."""

    x: tl.tensor
    y: tl.tensor
    weights: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    output: tl.tensor  # the place of row 0 in a contiguous array shaped like y


_VECTORS = {size: tl.constexpr(size) for size in (1, 2, 4)}


def reader_of(rows: Rows) -> Reader:
    """Values that a kernel will not use are given as 0, so that they cause no recompiling."""
    x, y, weights, levels = rows.x, rows.y, rows.weights, rows.levels()
    vector = vector_of(x, levels)
    n_rows, n_features = x.shape[-2:]
    x_row, x_column = x.stride()[-2:]
    output_stride = n_rows if levels[-1][0] > 1 else 0
    levels[-1] = (0, *levels[-1][1:])
    tensors = (x, y, weights, rows.problems, rows.starts, rows.stops, rows.index)
    strides = (x_row, x_column, y.stride(-1), 0 if weights is None else weights.stride(-1))
    cut = (rows.cut, rows.longest) if rows.cut else None
    sizes = (n_rows if rows.starts is None else 0, cut, output_stride, n_features)
    return Reader._make((*tensors, tuple(levels), *strides, *sizes, rows.omit_nan, _VECTORS[vector]))


def layout_of(reader: Reader) -> tuple[Any, ...]:
    """The fields that follow x, y and the weights, for a plan to put other data before them."""
    return reader[Reader._fields.index("weights") + 1 :]


@triton.jit
def _aligned(reader: Reader, count: tl.tensor) -> tl.tensor:
    """A stride or width of x, unchanged, in a form that shows the compiler it is whole vectors."""
    return count // reader.vector * reader.vector


@triton.jit
def _along_columns(mask: tl.tensor) -> tl.tensor:
    # The interpreter broadcasts a scalar comparison in the type of its operands: compare again.
    return tl.expand_dims(mask, -1) != 0


@triton.jit
def locate(reader: Reader, item: tl.tensor, live: tl.tensor) -> Span:
    """The span of each item, shaped like `item`. Items that are not `live` have no rows."""
    problem = item.to(tl.int64)
    zero = problem * 0
    if reader.problems is not None:
        problem = tl.load(reader.problems + item, mask=live, other=0)
    if reader.cut is not None:
        problem //= reader.cut[0]
    rest, x, y, weights = problem, zero, zero, zero
    for level in tl.static_range(len(reader.levels)):
        place = rest
        if level < len(reader.levels) - 1:
            rest = rest // reader.levels[level][0]
            place -= rest * reader.levels[level][0]
        x += place * _aligned(reader, reader.levels[level][1])
        y += place * reader.levels[level][2]
        weights += place * reader.levels[level][3]
    if reader.cut is not None:
        start = (item - problem * reader.cut[0]) * reader.cut[1]
        stop = tl.where(live, tl.minimum(start + reader.cut[1], reader.n_rows), start)
    elif reader.starts is None:
        start, stop = zero, tl.where(live, zero + reader.n_rows, zero)
    else:
        start = tl.load(reader.starts + item, mask=live, other=0)
        stop = tl.load(reader.stops + item, mask=live, other=0)
    return Span(x, y, weights, start, stop, problem * reader.output_stride)


@triton.jit
def _load(
    place: tl.tensor, mask: tl.tensor, ALONE: tl.constexpr, EVICT: tl.constexpr = _NO_HINT
) -> tl.tensor:
    """Zero outside `mask`. A load that goes ALONE is one of `access`."""
    return access.load(place, mask) if ALONE else tl.load(place, mask=mask, other=0, eviction_policy=EVICT)


@triton.jit
def row_at(reader: Reader, position: tl.tensor, mask: tl.tensor, ALONE: tl.constexpr = False) -> tl.tensor:
    """The int64 row of each position, shaped like `mask`."""
    row = tl.broadcast(position.to(tl.int64), mask)[0]
    if reader.row_index is not None:
        row = _load(reader.row_index + row, mask, ALONE)
    return row


@triton.jit
def fetch_target(
    reader: Reader,
    span: Span,
    row: tl.tensor,
    mask: tl.tensor,
    EVICT: tl.constexpr = _NO_HINT,
    ALONE: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """y, zero outside `mask`, and the weight, which is a float32 one if there are no weights."""
    y = _load(reader.y + (span.y + row * reader.y_row), mask, ALONE, EVICT)
    if reader.weights is None:
        weight = tl.full(y.shape, 1.0, tl.float32)
    else:
        weight = _load(reader.weights + (span.weights + row * reader.weight_row), mask, ALONE)
    return y, weight


@triton.jit
def fetch_tile(
    reader: Reader,
    span: Span,
    row: tl.tensor,
    mask: tl.tensor,
    columns: tl.tensor,
    CACHE: tl.constexpr = _NO_HINT,
) -> tl.tensor:
    """The 1-D `columns` of x, along a new last axis. Zero outside `mask` and past the last feature."""
    first = tl.expand_dims(reader.x + (span.x + row * _aligned(reader, reader.x_row)), -1)
    inside = _along_columns(mask) & (columns < _aligned(reader, reader.n_features))
    return tl.load(
        first + columns.to(tl.int64) * reader.x_column, mask=inside, other=0.0, cache_modifier=CACHE
    )


@triton.jit
def fetch_run(
    reader: Reader,
    span: Span,
    row: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    V: tl.constexpr,
    ALONE: tl.constexpr = False,
) -> tuple:
    """V columns of x from `column`, in one load: each shaped like `mask`, and zero outside it.

    V divides `reader.vector` and `column`.
    """
    first = reader.x + (span.x + row * _aligned(reader, reader.x_row))
    values: tl.tuple = ()
    if V == 1:
        values += (_load(first + tl.cast(reader.x_column, tl.int64) * column, mask, ALONE),)
    else:
        places = tl.expand_dims(first + column, -1) + tl.arange(0, V)
        run = tl.load(places, mask=_along_columns(mask), other=0.0)
        if V == 2:
            values += tl.split(run)
        else:
            even, odd = tl.split(tl.reshape(run, run.shape[:-1] + (2, 2)))  # noqa: RUF005
            a, c = tl.split(even)
            b, d = tl.split(odd)
            values += (a, b, c, d)
    return values


@triton.jit
def fetch_columns(
    reader: Reader, span: Span, row: tl.tensor, mask: tl.tensor, D: tl.constexpr, ALONE: tl.constexpr = False
) -> tuple:
    """A tuple of x's D columns, each shaped like `mask` and zero outside it."""
    values: tl.tuple = ()
    V: tl.constexpr = 1 if ALONE else reader.vector  # Triton 3.6 cannot compile a vector of `access`
    for j in tl.static_range(0, D, V):
        values += fetch_run(reader, span, row, mask, j, V, ALONE)
    return values


@triton.jit
def magnitude(values: tl.tuple) -> tl.tensor:
    """NaN where a value is NaN, else infinite only where one is: one instruction a value tests for both."""
    size = tl.abs(values[0]) * _SMALL
    for j in tl.static_range(1, len(values)):
        size += tl.abs(values[j]) * _SMALL
    return size


@triton.jit
def column_flaws(values: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Which rows of a tuple of columns hold a NaN, and which of the others an infinity."""
    size = magnitude(values)
    return size != size, size == INFINITY


@triton.jit
def tile_flaws(tiles: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The same for a tuple of tiles of one shape."""
    size = tl.sum(magnitude(tiles), -1)
    return size != size, size == INFINITY


@triton.jit
def _judge_weight(
    reader: Reader, gap: tl.tensor, wrong: tl.tensor, weight: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if reader.weights is not None:
        mask &= weight != 0
        gap |= weight != weight
        wrong |= (weight < 0) | (weight == INFINITY)
    return mask & ~gap, mask & ((gap & ~reader.omit_nan) | (wrong & ~gap))


@triton.jit
def judge(
    reader: Reader, flaws: tl.tuple, y: tl.tensor, weight: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Which rows are used, and which poison their item, as `Rows` defines them. `flaws` are x's."""
    gap, wrong = flaws[0] | (y != y), flaws[1] | (tl.abs(y) == INFINITY)
    return _judge_weight(reader, gap, wrong, weight, mask)


@triton.jit
def read_columns(
    reader: Reader,
    span: Span,
    position: tl.tensor,
    mask: tl.tensor,
    D: tl.constexpr,
    ALONE: tl.constexpr = False,
) -> tuple:
    """The narrow form: `values`, a tuple of x's D columns and then y; `weight`; `used`; `poison`."""
    row = row_at(reader, position, mask, ALONE)
    y, weight = fetch_target(reader, span, row, mask, ALONE=ALONE)
    values: tl.tuple = (y,)
    if D > 0:
        values = fetch_columns(reader, span, row, mask, D, ALONE) + values
    gap, infinite = column_flaws(values)
    used, poison = _judge_weight(reader, gap, infinite, weight, mask)
    return values, weight, used, poison


@triton.jit
def read_tile(reader: Reader, span: Span, position: tl.tensor, mask: tl.tensor, columns: tl.tensor) -> tuple:
    """The wide form: `x`, with `columns` covering every feature; `y`; `weight`; `used`; `poison`."""
    row = row_at(reader, position, mask)
    x = fetch_tile(reader, span, row, mask, columns)
    y, weight = fetch_target(reader, span, row, mask)
    used, poison = judge(reader, tile_flaws((x,)), y, weight, mask)
    return x, y, weight, used, poison


@triton.jit
def find_row(
    reader: Reader,
    span: Span,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    POISON: tl.constexpr,
) -> tl.tensor:
    """How many of one item's rows precede the first that is used, or that is POISON. WIDTH covers a row."""
    first, searched = length, 0
    while searched < first:
        t = searched + tl.arange(0, ROWS)
        found = read_tile(reader, span, span.start + t, t < length, tl.arange(0, WIDTH))[4 if POISON else 3]
        first, searched = tl.min(tl.where(found, t, length)), searched + ROWS
    return first


@triton.jit
def store_row(
    reader: Reader, span: Span, position: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Copy x and y of one item's row, or zeros if `position` is past its end."""
    found, columns = position < span.stop, tl.arange(0, WIDTH)
    row = row_at(reader, position, found)
    tl.store(
        target + columns, fetch_tile(reader, span, row, found, columns), mask=columns < reader.n_features
    )
    tl.store(target + reader.n_features, fetch_target(reader, span, row, found)[0])
