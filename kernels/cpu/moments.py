"""Float64 moments of each item, in one pass over its rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..records import Sums, allocate
from ..rows import Rows
from .launch import address, inline, kernel, spread
from .reader import (
    BLOCK,
    PITCH,
    TILE_ROWS,
    Reader,
    is_poisoned,
    locate,
    new_tile,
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


class _Ahead(NamedTuple):
    """The next tile's features. The products ask for them bit by bit, so that memory is never idle."""

    bytes: Pointer
    pace: int  # sixteenths of a byte, for each row of each block of products


def gram_pitch(n_features: int) -> int:
    return -(-(n_features + 2) // BLOCK) * BLOCK


def padded_sums(n_items: int, n_features: int) -> Sums:
    """Room for `fill_sums`, with grams padded to whole vectors."""
    cpu, pitch = torch.device("cpu"), gram_pitch(n_features)
    return Sums(
        allocate((n_items, n_features + 1), cpu),
        allocate((n_items, pitch, pitch), cpu),
        allocate((n_items, n_features + 1), cpu),
        allocate((n_items,), cpu, torch.int64),
        allocate((n_items,), cpu, torch.bool),
    )


@inline
def _add(gram: Pointer, place: int, sums: Vector, fresh: bool) -> None:
    store(gram, place, sums if fresh else sums + load(gram, place, sums))


@inline
def _add_diagonal_block(
    columns: Pointer, count: int, gram: Pointer, pitch: int, fresh: bool, ahead: _Ahead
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
    pair: Pointer, columns: Pointer, count: int, gram: Pointer, pitch: int, fresh: bool, ahead: _Ahead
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
def _add_gram(
    tile: Pointer, count: int, width: int, gram: Pointer, pitch: int, fresh: bool, ahead: _Ahead
) -> None:
    """Add the products of a tile's columns to the lower triangle of `gram`, or replace it if `fresh`."""
    keep_loops()
    share = count * ahead.pace >> 4
    for j in range(0, width, BLOCK):
        columns = advance(tile, j * PITCH)
        _add_diagonal_block(columns, count, advance(gram, j * pitch + j), pitch, fresh, ahead)
        ahead = _Ahead(advance(ahead.bytes, share), ahead.pace)
        for i in range(j + BLOCK, width, 2):
            _add_block(
                advance(tile, i * PITCH), columns, count, advance(gram, i * pitch + j), pitch, fresh, ahead
            )
            ahead = _Ahead(advance(ahead.bytes, share), ahead.pace)


@kernel
def _fill_sums(reader: Reader, first: int, last: int, sums: SumsView, origin: int, scratch: int) -> None:
    keep_loops()
    width, pitch = reader.n_features + 2, sums.pitch
    tile = pointer(scratch, 0.0)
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
            ahead = _Ahead(pointer(address_of(span.x) + (position + count) * row_bytes, np.int8(0)), pace)
            _add_gram(tile, count, width, gram, pitch, position == span.start, ahead)
        trace = gram[0]
        for column in range(1, width):
            square = gram[column * (pitch + 1)]
            pointer(sums.squares, 0.0)[slot * (width - 1) + column - 1] = square
            trace += square
        pointer(sums.n_obs, 0)[slot] = n_obs
        pointer(sums.poisoned, np.int8(0))[slot] = not trace < math.inf and is_poisoned(reader, span, tile)


def fill_sums(reader: Reader, first: int, last: int, sums: SumsView, origin: int) -> None:
    """Take the moments of items `first:last`. Item `origin` has the first slot of `sums`."""
    tile = new_tile(sums.pitch)
    for own_reader, start, stop in with_targets_in_rows(reader, first, last):
        _fill_sums(own_reader, start, stop, sums, origin, address(tile))


def moments_cost(rows: Rows) -> float:
    width = rows.n_features + 2
    return 100 + rows.longest * width * (1 + width / 14)


def _mirrored(gram: Tensor) -> Tensor:
    lower = torch.ones(gram.shape[1:], dtype=torch.bool, device=gram.device).tril_()
    return torch.where(lower, gram, gram.mT).contiguous()


def moments(rows: Rows) -> Sums:
    """The moments of each item, which has at most `piece_rows(rows)` rows."""
    reader, sums = reader_of(rows), padded_sums(rows.n_items, rows.n_features)
    view, width = SumsView.of(sums), rows.n_features + 2
    spread(lambda first, last: fill_sums(reader, first, last, view, 0), rows.n_items, moments_cost(rows))
    return sums._replace(gram=_mirrored(sums.gram[:, :width, :width]))


def piece_rows(rows: Rows) -> int:
    """The longest item to give a kernel. Callers cut longer ones, so that every core has work."""
    return 1 << 15 if rows.n_features <= 32 else 1 << 13
