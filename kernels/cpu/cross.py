"""Many targets against one design: all that is left to do once the design is factored."""

import torch
from torch import Tensor

from ..records import allocate
from ..rows import Rows
from .launch import address, inline, kernel, spread
from .reader import Reader, locate, reader_of
from .simd import Pointer, advance, any_lane, fma, gather, keep_loops, load, pointer, prefetch, splat, store

_LANES = 8
_TARGETS = 512  # in a tile, so that time-first data is read in long runs
_ROWS = 32


@inline
def _add_products(values: Pointer, count: int, design: Pointer, pitch: int, sums: Pointer) -> None:
    """Add the products of eight targets with four columns of the design."""
    a = b = c = d = zero = splat(0.0, _LANES)
    for t in range(count):
        value, row = load(values, t * _LANES, zero), advance(design, t * pitch)
        a, b, c, d = (
            fma(value, row[0], a),
            fma(value, row[1], b),
            fma(value, row[2], c),
            fma(value, row[3], d),
        )
    store(sums, 0, load(sums, 0, zero) + a)
    store(sums, _LANES, load(sums, _LANES, zero) + b)
    store(sums, 2 * _LANES, load(sums, 2 * _LANES, zero) + c)
    store(sums, 3 * _LANES, load(sums, 3 * _LANES, zero) + d)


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
    out: int,
    scratch: int,
) -> None:
    keep_loops()
    zero = splat(0.0, _LANES)
    slots = pitch + 1  # the shift, the squares, the products
    values = pointer(scratch, 0.0)
    all_sums = advance(values, _ROWS * _LANES)
    run, apart = reader.levels[0, 0], reader.levels[0, 2]
    item = first
    while item < last:
        # Targets at even strides. As in the factorisation, the last vector overlaps the one before.
        n_targets = min(_TARGETS, last - item, run - item % run)
        step = apart
        if n_targets < _LANES:
            n_targets, step = 1, 0
        y, n_vectors = locate(reader, item).y, (n_targets + _LANES - 1) // _LANES
        last_vector = max(n_targets - _LANES, 0)
        for place in range(n_vectors * slots * _LANES):
            all_sums[place] = 0.0
        for position in range(0, reader.n_rows, _ROWS):
            count, complete = min(_ROWS, reader.n_rows - position), False
            rows = advance(pointer(design, 0.0), position * pitch)
            for vector in range(n_vectors):
                sums = advance(all_sums, vector * slots * _LANES)
                source = advance(y, min(vector * _LANES, last_vector) * step + position * reader.y_row)
                if shifted and position == 0:
                    store(sums, 0, gather(source, 0, step, zero))
                shift, squares, one, two = load(sums, 0, zero), zero, zero, zero
                for t in range(count):
                    place = t * reader.y_row
                    if step == 1:
                        prefetch(source, place + _ROWS * reader.y_row)
                    value = load(source, place, zero) if step == 1 else gather(source, place, step, zero)
                    value = (value - shift) * rows[t * pitch]
                    squares = fma(value, value, squares)
                    one, two = fma(value, rows[t * pitch + 1], one), fma(value, rows[t * pitch + 2], two)
                    store(values, t * _LANES, value)
                squares += load(sums, _LANES, zero)
                store(sums, _LANES, squares)
                store(sums, 2 * _LANES, load(sums, 2 * _LANES, zero) + one)
                store(sums, 3 * _LANES, load(sums, 3 * _LANES, zero) + two)
                complete |= any_lane(squares == squares)
                for j in range(3, pitch, 4):
                    _add_products(values, count, advance(rows, j), pitch, advance(sums, (j + 1) * _LANES))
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
    pitch = _pitch(n_columns)
    padded = torch.nn.functional.pad(torch.cat([roots[:, None], design], 1), (0, pitch - 1 - n_columns))
    out = allocate((rows.n_items, n_columns + 2), rows.device)

    def task(first: int, last: int) -> None:
        scratch = out.new_empty(_ROWS * _LANES + _TARGETS * (pitch + 1))
        _cross(
            reader, first, last, address(padded), n_columns, pitch, shifted, address(out), address(scratch)
        )

    spread(task, rows.n_items, rows.longest * (0.5 + n_columns / 8))
    return out
