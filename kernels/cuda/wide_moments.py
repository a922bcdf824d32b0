"""Moments of up to 64 features, as float64 matrix products whose operands are loaded where they are used.

Tensor cores take rows r, r + 4, r + 8, r + 12 of two columns of a 16 x 16 tile from thread 4 c + r. Any order
of the columns gives the same products, so a thread takes V neighbouring ones in each load, and nothing passes
through shared memory. The products with y and with 1 would fill a tile with padding, so they are plain sums.
"""

import triton
import triton.language as tl

from ..records import Sums
from .lanes import lane_sum, stacked
from .plan import Tiling
from .reader import INFINITY, Reader, Span, fetch_run, fetch_target, find_row, locate, row_at, store_row

_SEARCHED = tl.constexpr(4)  # rows at a time


@triton.jit
def _column(c: tl.tensor, k: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The feature that is the k-th value in each row of threads 4 c to 4 c + 3."""
    return c * V + k + k // V * (7 * V)


@triton.jit
def _fetch(
    reader: Reader, span: Span, first: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Each thread's COUNT features of its row from `first`, then y and the weight."""
    c, row = tl.arange(0, 32) // 4, row_at(reader, first, mask)
    values: tl.tuple = ()
    for k in tl.static_range(0, COUNT, V):
        column = _column(c, k, V)
        inside = mask if k + max(V, 2) < COUNT else mask & (column < reader.n_features)
        values += fetch_run(reader, span, row, inside, column, V)
    return values + fetch_target(reader, span, row, mask)


@triton.jit
def _fetch_step(reader: Reader, span: Span, step: tl.tensor, length: tl.tensor, tiling: Tiling) -> tl.tuple:
    t = step + tl.arange(0, 32) % 4
    rows: tl.tuple = ()
    for k in tl.static_range(4 * tiling.tiles):
        rows += (
            _fetch(
                reader, span, span.start + t + 4 * k, t + 4 * k < length, 2 * tiling.blocks, tiling.vector
            ),
        )
    return rows


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _unused(reader: Reader, rows: tl.tuple, n_left: tl.tensor) -> tl.tensor:
    """Bit k is set in all the threads that share a k-th row which is not used, or not among the `n_left`."""
    bits = -1 << ((tl.minimum(n_left, 4 * len(rows)) + 3 - tl.arange(0, 32) % 4) >> 2)
    for k in tl.static_range(len(rows)):
        size = tl.abs(rows[k][0])  # a sum of sizes is NaN only if a term is
        for j in tl.static_range(1, len(rows[k]) - (reader.weights is None)):
            size += tl.abs(rows[k][j])
        bits |= tl.where((size != size) | (rows[k][len(rows[k]) - 1] == 0), 1 << k, 0)
    shared = tl.reduce(tl.reshape(bits, (8, 4)), 0, _either)
    return tl.reshape(tl.broadcast_to(shared[None, :], (8, 4)), (32,))


@triton.jit
def _shifted(
    reader: Reader, value: tl.tensor, shift: tl.tensor, used: tl.tensor, root: tl.tensor
) -> tl.tensor:
    """`root * (value - shift)` in float64, or zero for a row that is not used."""
    difference = tl.where(used, value, shift).to(tl.float64) - shift.to(tl.float64)
    return difference if reader.weights is None else difference * root


@triton.jit
def _operand(values: tl.tuple) -> tl.tensor:
    """Each thread's eight values, by row and then by column, as the tile that already lies there."""
    # A sum of one term costs nothing, and hides the join of float32 loads, on which Triton 3.6 would abort.
    tile = tl.sum(tl.reshape(stacked(values), (8, 4, 4, 2, 1)), 4)
    return tl.reshape(tl.permute(tile, (2, 1, 3, 0)), (16, 16))


@triton.jit
def _add_tile(
    reader: Reader, sums: tl.tuple, rows: tl.tuple, unused: tl.tensor, shifts: tl.tuple, LOW: tl.constexpr
) -> tl.tuple:
    """Add each thread's four `rows`. `shifts` has two for each block up to this part's last, then y's."""
    blocks, by_one, by_y, totals = sums
    weight_sum, y_sum, y_squares, n_obs = totals
    used: tl.tuple = ()
    roots: tl.tuple = ()
    ys: tl.tuple = ()
    for k in tl.static_range(4):
        y, weight = rows[k][len(rows[k]) - 2 :]
        used += (unused & (1 << k) == 0,)
        roots += (1.0 if reader.weights is None else tl.sqrt(tl.where(used[k], weight, 1.0).to(tl.float64)),)
        ys += (_shifted(reader, y, shifts[len(shifts) - 1], used[k], roots[k]),)
        y_sum, y_squares, n_obs = (
            y_sum + ys[k] * roots[k],
            y_squares + ys[k] * ys[k],
            n_obs + used[k].to(tl.int32),
        )
        if reader.weights is not None:
            weight_sum += tl.where(used[k], weight, 0.0).to(tl.float64)

    tiles: tl.tuple = ()
    new_blocks: tl.tuple = ()
    new_by_one: tl.tuple = ()
    new_by_y: tl.tuple = ()
    for i in tl.static_range(len(shifts) // 2):
        values: tl.tuple = ()
        for k in tl.static_range(4):
            for j in tl.static_range(2 * i, 2 * i + 2):
                values += (_shifted(reader, rows[k][j], shifts[j], used[k], roots[k]),)
        tiles += (_operand(values),)
        if i >= LOW:
            for j in tl.static_range(2):
                with_one, with_y = by_one[len(new_by_one)], by_y[len(new_by_y)]
                for k in tl.static_range(4):
                    with_one, with_y = (
                        with_one + values[2 * k + j] * roots[k],
                        with_y + values[2 * k + j] * ys[k],
                    )
                new_by_one, new_by_y = new_by_one + (with_one,), new_by_y + (with_y,)  # noqa: RUF005
            for j in tl.static_range(i + 1):
                so_far = blocks[len(new_blocks)]
                new_blocks += (
                    tl.dot(
                        tl.trans(tiles[i]), tiles[j], so_far, input_precision="ieee", out_dtype=tl.float64
                    ),
                )
    return new_blocks, new_by_one, new_by_y, (weight_sum, y_sum, y_squares, n_obs)


@triton.jit
def _over_rows(values: tl.tuple) -> tl.tensor:
    """(8, 8): the sums over r of up to eight values of each thread. Fewer are repeated."""
    return tl.sum(tl.reshape(stacked((values * 8)[:8]), (8, 4, 8)), 1)


@triton.jit
def _store_part(
    reader: Reader, out: Sums, slot: tl.tensor, sums: tl.tuple, LOW: tl.constexpr, V: tl.constexpr
) -> None:
    blocks, by_one, by_y, _ = sums
    d, e = reader.n_features, tl.arange(0, 16)
    gram = out.gram + slot * (d + 2) * (d + 2)
    for i in tl.static_range(LOW, LOW + len(by_y) // 2):
        own = _column(e % 8, 2 * i + e // 8, V)
        for j in tl.static_range(i + 1):
            down, across = own[:, None] + 1, _column(e % 8, 2 * j + e // 8, V)[None, :] + 1
            block = blocks[(i * (i + 1) - LOW * (LOW + 1)) // 2 + j]
            tl.store(gram + (down * (d + 2) + across), block, mask=(down <= d) & (across <= d))
            if j < i:
                tl.store(gram + (across * (d + 2) + down), block, mask=(down <= d) & (across <= d))
        diagonal = tl.sum(tl.where(e[:, None] == e[None, :], block, 0.0), 1)
        tl.store(out.squares + slot * (d + 1) + own, diagonal, mask=own < d)

    # One store takes the products with 1 and with y, and another their mirror images.
    c, k = tl.arange(0, 8)[:, None, None], tl.arange(0, 8)[None, :, None]
    down, across = _column(c, 2 * LOW + k, V) + 1, tl.arange(0, 2) * (d + 1)
    edges, inside = tl.join(_over_rows(by_one), _over_rows(by_y)), (down <= d) & (k < len(by_y))
    tl.store(gram + (down * (d + 2) + across), edges, mask=inside)
    tl.store(gram + (across * (d + 2) + down), edges, mask=inside)


@triton.jit
def _finish(reader: Reader, span: Span, out: Sums, slot: tl.tensor, sums: tl.tuple, tiling: Tiling) -> None:
    """Store what is no feature's own. Only the last part can, whose blocks have met every feature."""
    blocks, _, _, totals = sums
    d, length, thread = reader.n_features, (span.stop - span.start).to(tl.int32), tl.arange(0, 32)
    n_obs = lane_sum(totals[3], 4)
    weight = n_obs.to(tl.float64) if reader.weights is None else lane_sum(totals[0], 4)
    y_sum, y_squares = lane_sum(totals[1], 4), lane_sum(totals[2], 4)
    corner = (slot * (d + 2) + thread // 2 * (d + 1)) * (d + 2) + thread % 2 * (d + 1)
    tl.store(
        out.gram + corner,
        tl.where(thread == 0, weight, tl.where(thread == 3, y_squares, y_sum)),
        mask=thread < 4,
    )
    tl.store(out.squares + slot * (d + 1) + d + thread, y_squares, mask=thread == 0)
    tl.store(out.n_obs + slot + thread, n_obs, mask=thread == 0)

    # A poisoned row leaves something that is not finite, but so does an overflow.
    size = tl.abs(blocks[len(blocks) - 1])
    for k in tl.static_range(len(blocks) - tiling.blocks, len(blocks) - 1):
        size += tl.abs(blocks[k])
    first_poisoned = length
    if ~(tl.sum(size) + tl.sum(y_squares + weight) < INFINITY) | (
        (tl.max(n_obs) < length) & ~reader.omit_nan
    ):
        first_poisoned = find_row(reader, span, length, tiling.width, _SEARCHED, True)
    tl.store(out.poisoned + slot, first_poisoned < length)


@triton.jit
def _sum_part(
    reader: Reader,
    span: Span,
    out: Sums,
    slot: tl.tensor,
    shift: tl.tuple,
    tiling: Tiling,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
) -> None:
    """Rows LOW to HIGH of the lower triangle of blocks."""
    length, zero = (span.stop - span.start).to(tl.int32), tl.full((32,), 0.0, tl.float64)
    shifts = shift[: 2 * HIGH] + shift[2 * tiling.blocks : 2 * tiling.blocks + 1]
    blocks = (tl.full((16, 16), 0.0, tl.float64),) * ((HIGH * (HIGH + 1) - LOW * (LOW + 1)) // 2)
    columns = (zero,) * (2 * (HIGH - LOW))
    sums = (blocks, columns, columns, (zero, zero, zero, tl.full((32,), 0, tl.int32)))
    if tiling.ahead:
        coming = _fetch_step(reader, span, 0, length, tiling)
    for step in range(0, length, 16 * tiling.tiles):
        if tiling.ahead:
            rows, coming = coming, _fetch_step(reader, span, step + 16 * tiling.tiles, length, tiling)
        else:
            rows = _fetch_step(reader, span, step, length, tiling)
        unused = _unused(reader, rows, length - step)
        for t in tl.static_range(tiling.tiles):
            sums = _add_tile(reader, sums, rows[4 * t : 4 * t + 4], unused >> (4 * t), shifts, LOW)
    _store_part(reader, out, slot, sums, LOW, tiling.vector)
    if tiling.blocks == HIGH:
        _finish(reader, span, out, slot, sums, tiling)


@triton.jit(do_not_specialize=["first"])
def wide_moments(reader: Reader, out: Sums, first: tl.tensor, tiling: Tiling) -> None:
    """One program for each part of each item's triangle. Item `first` has the first slot of `out`."""
    slot, thread = (tl.program_id(0) // tiling.parts).to(tl.int64), tl.arange(0, 32)
    span = locate(reader, first + slot, slot >= 0)
    length = (span.stop - span.start).to(tl.int32)
    position = span.start + find_row(reader, span, length, tiling.width, _SEARCHED, False)
    shift = _fetch(
        reader, span, position, position + thread * 0 < span.stop, 2 * tiling.blocks, tiling.vector
    )
    store_row(reader, span, position, out.shift + slot * (reader.n_features + 1), tiling.width)
    for k in tl.static_range(tiling.parts):
        if tl.program_id(0) % tiling.parts == k:
            _sum_part(reader, span, out, slot, shift, tiling, 3 * k, min(3 * k + 3, tiling.blocks))
