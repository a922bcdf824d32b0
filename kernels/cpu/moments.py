"""Float64 moments of each item, in one pass over its rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..records import Sums, allocate
from ..rows import Rows
from .launch import address, inline, kernel, scratch, spread
from .reader import (
    BLOCK,
    PITCH,
    TILE_ROWS,
    Reader,
    is_poisoned,
    locate,
    read_first_used,
    read_weighted_tile,
    reader_of,
)
from .simd import (
    Pointer,
    Vector,
    address_of,
    advance,
    fma,
    keep_loops,
    load,
    pointer,
    prefetch,
    splat,
    store,
    totals,
)
from .transpose import with_targets_in_rows


class SumsView(NamedTuple):
    """`Sums` as addresses. Only the lower triangle of a gram counts, and its rows are `pitch` apart."""

    shift: int
    gram: int
    squares: int
    n_obs: int
    poisoned: int
    pitch: int

    @staticmethod
    def of(sums: Sums) -> "SumsView":
        shift, gram, squares, n_obs, poisoned = map(address, sums)
        return SumsView(shift, gram, squares, n_obs, poisoned, sums.gram.shape[-1])


class Ahead(NamedTuple):
    """The next tile's features. The products ask for them bit by bit, so that memory is never idle."""

    bytes: Pointer
    pace: int  # sixteenths of a byte, for each row of each block of products


def gram_pitch(n_features: int) -> int:
    return -(-(n_features + 2) // BLOCK) * BLOCK


def sums_values(n_features: int) -> int:
    """The float64 values that `sums_at` takes for each item."""
    return gram_pitch(n_features) ** 2 + 2 * (n_features + 2)


def sums_at(place: int, n_items: int, n_features: int) -> SumsView:
    """Sums laid out in scratch memory, with grams padded to whole vectors."""
    pitch, rows = gram_pitch(n_features), 8 * n_items * (n_features + 1)
    shift = place + 8 * n_items * pitch * pitch
    return SumsView(shift, place, shift + rows, shift + 2 * rows, shift + 2 * rows + 8 * n_items, pitch)


@inline
def _add(gram: Pointer, place: int, sums: Vector, fresh: bool) -> None:
    store(gram, place, sums if fresh else sums + load(gram, place, sums))


@inline
def _add_diagonal_block(
    columns: Pointer, count: int, gram: Pointer, pitch: int, fresh: bool, ahead: Ahead
) -> None:
    """Four columns against each other."""
    keep_loops()
    aa = ba = bb = ca = cb = cc = da = db = dc = dd = zero = splat(0.0, BLOCK)
    for t in range(0, count, BLOCK):
        prefetch(ahead.bytes, t * ahead.pace >> 4)
        a, b = load(columns, t, zero), load(columns, PITCH + t, zero)
        c, d = load(columns, 2 * PITCH + t, zero), load(columns, 3 * PITCH + t, zero)
        aa, ba, bb, ca, cb = fma(a, a, aa), fma(b, a, ba), fma(b, b, bb), fma(c, a, ca), fma(c, b, cb)
        cc, da, db, dc, dd = fma(c, c, cc), fma(d, a, da), fma(d, b, db), fma(d, c, dc), fma(d, d, dd)
    _add(gram, 0, totals(aa, aa, aa, aa), fresh)
    _add(gram, pitch, totals(ba, bb, ba, bb), fresh)
    _add(gram, 2 * pitch, totals(ca, cb, cc, cc), fresh)
    _add(gram, 3 * pitch, totals(da, db, dc, dd), fresh)


@inline
def _add_block(
    pair: Pointer, columns: Pointer, count: int, gram: Pointer, pitch: int, fresh: bool, ahead: Ahead
) -> None:
    """Two columns against four earlier ones."""
    keep_loops()
    ua = ub = uc = ud = va = vb = vc = vd = zero = splat(0.0, BLOCK)
    for t in range(0, count, BLOCK):
        prefetch(ahead.bytes, t * ahead.pace >> 4)
        u, v = load(pair, t, zero), load(pair, PITCH + t, zero)
        a, b = load(columns, t, zero), load(columns, PITCH + t, zero)
        c, d = load(columns, 2 * PITCH + t, zero), load(columns, 3 * PITCH + t, zero)
        ua, ub, uc, ud = fma(u, a, ua), fma(u, b, ub), fma(u, c, uc), fma(u, d, ud)
        va, vb, vc, vd = fma(v, a, va), fma(v, b, vb), fma(v, c, vc), fma(v, d, vd)
    _add(gram, 0, totals(ua, ub, uc, ud), fresh)
    _add(gram, pitch, totals(va, vb, vc, vd), fresh)


@inline
def add_gram(
    tile: Pointer, count: int, width: int, gram: Pointer, pitch: int, fresh: bool, ahead: Ahead
) -> None:
    """Add the products of a tile's columns to the lower triangle of `gram`, or replace it if `fresh`."""
    keep_loops()
    share = count * ahead.pace >> 4
    for j in range(0, width, BLOCK):
        columns = advance(tile, j * PITCH)
        _add_diagonal_block(columns, count, advance(gram, j * pitch + j), pitch, fresh, ahead)
        ahead = Ahead(advance(ahead.bytes, share), ahead.pace)
        for i in range(j + BLOCK, width, 2):
            _add_block(
                advance(tile, i * PITCH), columns, count, advance(gram, i * pitch + j), pitch, fresh, ahead
            )
            ahead = Ahead(advance(ahead.bytes, share), ahead.pace)


@kernel
def _fill_sums(reader: Reader, first: int, last: int, sums: SumsView, origin: int, space: int) -> None:
    keep_loops()
    width, pitch = reader.n_features + 2, sums.pitch
    tile = pointer(space, 0.0)
    for place in range(width * PITCH, pitch * PITCH):  # stray denormals in the padding would be slow
        tile[place] = 0.0
    n_blocks = 0
    for j in range(0, width, BLOCK):
        n_blocks += 1 + max(0, width - j - BLOCK + 1) // 2
    row_bytes = address_of(advance(pointer(0, reader.x_like), reader.x_row))
    streaming = reader.x_column == 1 and reader.x_row <= 2 * reader.n_features and not reader.row_index
    pace = -(-16 * row_bytes // n_blocks) if streaming else 0
    run = TILE_ROWS // 2 if 12 < width <= 32 else TILE_ROWS  # the shorter tile fits the first cache
    for item in range(first, last):
        span, slot = locate(reader, item), item - origin
        shift = advance(pointer(sums.shift, 0.0), slot * (width - 1))
        gram = advance(pointer(sums.gram, 0.0), slot * pitch * pitch)
        read_first_used(reader, span, shift)
        n_obs = 0
        for position in range(span.start, max(span.stop, span.start + 1), run):
            count = min(run, span.stop - position)
            n_obs += read_weighted_tile(reader, span, position, count, shift, tile)
            ahead = Ahead(pointer(address_of(span.x) + (position + count) * row_bytes, np.int8(0)), pace)
            add_gram(tile, count, width, gram, pitch, position == span.start, ahead)
        trace = gram[0]
        for column in range(1, width):
            square = gram[column * (pitch + 1)]
            pointer(sums.squares, 0.0)[slot * (width - 1) + column - 1] = square
            trace += square
        pointer(sums.n_obs, 0)[slot] = n_obs
        pointer(sums.poisoned, np.int8(0))[slot] = not trace < math.inf and is_poisoned(reader, span, tile)


def fill_sums(reader: Reader, first: int, last: int, sums: SumsView, origin: int, tile: int) -> None:
    """Take the moments of items `first:last`. Item `origin` has the first slot of `sums`.

    `tile` is the address of `sums.pitch * PITCH` values of scratch.
    """
    for own_reader, start, stop in with_targets_in_rows(reader, first, last):
        _fill_sums(own_reader, start, stop, sums, origin, tile)


def moments_cost(rows: Rows) -> float:
    width = rows.n_features + 2
    return 100 + rows.longest * width * (1 + width / 14)


def mirrored(gram: Tensor, width: int) -> Tensor:
    """Padded lower triangles as symmetric (items, width, width)."""
    gram, lower = (
        gram[:, :width, :width],
        torch.ones(width, width, dtype=torch.bool, device=gram.device).tril_(),
    )
    return torch.where(lower, gram, gram.mT).contiguous()


def moments(rows: Rows) -> Sums:
    """The moments of each item, which has at most `piece_rows(rows)` rows."""
    n_items, columns, pitch = rows.n_items, rows.n_features + 1, gram_pitch(rows.n_features)
    sums = Sums(
        allocate((n_items, columns), rows.device),
        allocate((n_items, pitch, pitch), rows.device),
        allocate((n_items, columns), rows.device),
        allocate((n_items,), rows.device, torch.int64),
        allocate((n_items,), rows.device, torch.bool),
    )
    reader, view = reader_of(rows), SumsView.of(sums)

    def task(first: int, last: int) -> None:
        tile = scratch(pitch * PITCH)
        fill_sums(reader, first, last, view, 0, tile.address)

    spread(task, n_items, moments_cost(rows))
    return sums._replace(gram=mirrored(sums.gram, columns + 1))


def piece_rows(rows: Rows) -> int:
    """The longest item to give a kernel. Callers cut longer ones, so that every core has work."""
    return 1 << 15 if rows.n_features <= 32 else max(1 << 13, 64 * rows.n_features)
