"""Many targets against one design: all that is left to do once the design is factored."""

import torch
from torch import Tensor

from ..records import allocate
from ..rows import Rows
from .launch import address, inline, kernel, parallel_for
from .reader import Reader, locate, reader_of
from .simd import (
    Pointer,
    Vector,
    advance,
    any_lane,
    fma,
    gather,
    keep_loops,
    load,
    load_transposed,
    pointer,
    prefetch,
    splat,
    store,
)

_LANES = 8
# Targets and rows in a tile, so that memory is read in long runs whichever way it lies.
_TIME_FIRST_TILE = (2048, 16)
_TIME_LAST_TILE = (_LANES, 64)


@inline
def _with_row(sums: tuple[Vector, ...], value: Vector, row: Pointer) -> tuple[Vector, ...]:
    a, b, c, d = sums
    return fma(value, row[0], a), fma(value, row[1], b), fma(value, row[2], c), fma(value, row[3], d)


@inline
def _add_four(target: Pointer, sums: tuple[Vector, ...]) -> None:
    a, b, c, d = sums
    store(target, 0, load(target, 0, a) + a)
    store(target, _LANES, load(target, _LANES, a) + b)
    store(target, 2 * _LANES, load(target, 2 * _LANES, a) + c)
    store(target, 3 * _LANES, load(target, 3 * _LANES, a) + d)


@inline
def _add_products(values: Pointer, count: int, design: Pointer, pitch: int, sums: Pointer) -> None:
    """Add the products of eight targets with the design's columns from 3 on: eight at a time, then four."""
    keep_loops()
    zero = splat(0.0, _LANES)
    for j in range(3, pitch, 8):
        low = high = zero, zero, zero, zero
        if j + 4 < pitch:
            for t in range(count):
                value, row = load(values, t * _LANES, zero), advance(design, t * pitch + j)
                low, high = _with_row(low, value, row), _with_row(high, value, advance(row, 4))
            _add_four(advance(sums, (j + 5) * _LANES), high)
        else:
            for t in range(count):
                low = _with_row(low, load(values, t * _LANES, zero), advance(design, t * pitch + j))
        _add_four(advance(sums, (j + 1) * _LANES), low)


@inline
def _copy_targets(source: Pointer, step: int, stride: int, count: int, values: Pointer) -> None:
    """`count` rows, `stride` apart, of eight targets that are `step` apart."""
    keep_loops()
    zero, half = splat(0.0, _LANES), splat(0.0, 4)
    done = count - count % 4 if stride == 1 else 0
    for t in range(0, done, 4):
        for k in range(0, _LANES, 4):
            a, b, c, d = load_transposed(source, k * step + t, step, half)
            prefetch(source, (_LANES + k + t // 4 % 4) * step + t)
            store(values, t * _LANES + k, a)
            store(values, (t + 1) * _LANES + k, b)
            store(values, (t + 2) * _LANES + k, c)
            store(values, (t + 3) * _LANES + k, d)
    for t in range(done, count):
        store(values, t * _LANES, gather(source, t * stride, step, zero))


def _pitch(n_columns: int) -> int:
    """A row of the design: the root of its weight, two columns that go with the reading, then fours."""
    return 3 + (n_columns + 1) // 4 * 4


@kernel
def _cross(
    reader: Reader,
    first: int,
    last: int,
    design: int,
    n_columns: int,
    pitch: int,
    shifted: bool,
    tile: tuple[int, int],
    out: int,
    scratch: int,
) -> None:
    keep_loops()
    zero = splat(0.0, _LANES)
    slots = pitch + 1  # the shift, the squares, the products
    values = pointer(scratch, 0.0)
    run, apart = reader.levels[0, 0], reader.levels[0, 2]
    tile_targets, tile_rows = tile
    all_sums = advance(values, tile_rows * _LANES)
    item = first
    while item < last:
        # Targets at even strides. As in the factorisation, the last vector overlaps the one before.
        n_targets = min(tile_targets, last - item, run - item % run)
        step = apart
        if n_targets < _LANES:
            n_targets, step = 1, 0
        y, n_vectors = locate(reader, item).y, (n_targets + _LANES - 1) // _LANES
        last_vector = max(n_targets - _LANES, 0)
        for place in range(n_vectors * slots * _LANES):
            all_sums[place] = 0.0
        for position in range(0, reader.n_rows, tile_rows):
            count, complete = min(tile_rows, reader.n_rows - position), False
            rows = advance(pointer(design, 0.0), position * pitch)
            for vector in range(n_vectors):
                sums = advance(all_sums, vector * slots * _LANES)
                source = advance(y, min(vector * _LANES, last_vector) * step + position * reader.y_row)
                if step != 1:
                    _copy_targets(source, step, reader.y_row, count, values)
                if shifted and position == 0:
                    store(sums, 0, load(source, 0, zero) if step == 1 else load(values, 0, zero))
                shift, squares, one, two = load(sums, 0, zero), zero, zero, zero
                for t in range(count):
                    if step == 1:
                        prefetch(source, t * reader.y_row + 8 * _LANES)
                        value = load(source, t * reader.y_row, zero)
                    else:
                        value = load(values, t * _LANES, zero)
                    value = (value - shift) * rows[t * pitch]
                    squares = fma(value, value, squares)
                    one, two = fma(value, rows[t * pitch + 1], one), fma(value, rows[t * pitch + 2], two)
                    store(values, t * _LANES, value)
                squares += load(sums, _LANES, zero)
                store(sums, _LANES, squares)
                store(sums, 2 * _LANES, load(sums, 2 * _LANES, zero) + one)
                store(sums, 3 * _LANES, load(sums, 3 * _LANES, zero) + two)
                complete |= any_lane(squares == squares)
                _add_products(values, count, rows, pitch, sums)
            if not complete:
                break
        for vector in range(n_vectors):
            for k in range(min(_LANES, n_targets)):
                target = item + min(vector * _LANES, last_vector) + k
                for j in range(n_columns + 2):
                    pointer(out, 0.0)[target * (n_columns + 2) + j] = all_sums[
                        (vector * slots + j) * _LANES + k
                    ]
        item += n_targets


def cross(rows: Rows, design: Tensor, roots: Tensor, shifted: bool) -> Tensor:
    """For each target of dense rows: its shift, the sum of `z**2` and `z @ design`, as (items, 2 + J).

    `z` is `roots * (y - shift)`, and the shift is y's first value, or zero unless `shifted`. `design`
    is (n, J) and `roots` (n,). Only `rows.y` is read. A target with a NaN gets NaN squares, and its
    products mean nothing: the kernel may give up on it early.
    """
    reader, n_columns = reader_of(rows), design.shape[1]
    pitch, tile = _pitch(n_columns), _TIME_LAST_TILE if reader.y_row == 1 else _TIME_FIRST_TILE
    padded = torch.nn.functional.pad(torch.cat([roots[:, None], design], 1), (0, pitch - 1 - n_columns))
    out = allocate((rows.n_items, n_columns + 2), rows.device)

    def task(first: int, last: int) -> None:
        scratch = out.new_empty(tile[1] * _LANES + tile[0] * (pitch + 1))
        _cross(
            reader,
            first,
            last,
            address(padded),
            n_columns,
            pitch,
            shifted,
            tile,
            address(out),
            address(scratch),
        )

    parallel_for(task, rows.n_items, rows.longest * (0.5 + n_columns / 8))
    return out
