"""Products of a tile's columns, and where an item's sums are kept."""

import math
from typing import NamedTuple

import numpy as np
from numba.core.registry import cpu_target
from torch import Tensor

from ..records import CPU, Sums, allocate
from .launch import address, inline, kernel
from .reader import BLOCK, PITCH, Reader, Span, is_poisoned
from .simd import (
    Pointer,
    Vector,
    advance,
    fma,
    folded,
    keep_loops,
    load,
    pointer,
    prefetch,
    splat,
    store,
    totals,
    width_of,
)

# The rows in a vector of products. Only AVX-512 has the registers for ten sums of two blocks.
WIDE = 2 * BLOCK if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else BLOCK

Products = tuple[Vector, ...]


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
def folded_ten(sums: Products) -> Products:
    zero = splat(0.0, BLOCK)
    a, b, c, d, e, f, g, h, i, j = sums
    return (
        *(folded(a, zero), folded(b, zero), folded(c, zero), folded(d, zero), folded(e, zero)),
        *(folded(f, zero), folded(g, zero), folded(h, zero), folded(i, zero), folded(j, zero)),
    )


@inline
def _diagonal_products(columns: Pointer, first: int, stop: int, sums: Products, ahead: Ahead) -> Products:
    keep_loops()
    aa, ba, bb, ca, cb, cc, da, db, dc, dd = sums
    for t in range(first, stop, width_of(aa)):
        prefetch(ahead.bytes, t * ahead.pace >> 4)
        a, b = load(columns, t, aa), load(columns, PITCH + t, aa)
        c, d = load(columns, 2 * PITCH + t, aa), load(columns, 3 * PITCH + t, aa)
        aa, ba, bb, ca, cb = fma(a, a, aa), fma(b, a, ba), fma(b, b, bb), fma(c, a, ca), fma(c, b, cb)
        cc, da, db, dc, dd = fma(c, c, cc), fma(d, a, da), fma(d, b, db), fma(d, c, dc), fma(d, d, dd)
    return aa, ba, bb, ca, cb, cc, da, db, dc, dd


@inline
def _add_diagonal_block(
    columns: Pointer, count: int, gram: Pointer, pitch: int, fresh: bool, ahead: Ahead
) -> None:
    """Four columns against each other."""
    z, whole = splat(0.0, WIDE), count - count % WIDE
    sums = folded_ten(_diagonal_products(columns, 0, whole, (z, z, z, z, z, z, z, z, z, z), ahead))
    aa, ba, bb, ca, cb, cc, da, db, dc, dd = _diagonal_products(columns, whole, count, sums, ahead)
    _add(gram, 0, totals(aa, aa, aa, aa), fresh)
    _add(gram, pitch, totals(ba, bb, ba, bb), fresh)
    _add(gram, 2 * pitch, totals(ca, cb, cc, cc), fresh)
    _add(gram, 3 * pitch, totals(da, db, dc, dd), fresh)


@inline
def _products(
    pair: Pointer, columns: Pointer, first: int, stop: int, sums: Products, ahead: Ahead
) -> Products:
    """The last two of the ten sums are spare."""
    keep_loops()
    ua, ub, uc, ud, va, vb, vc, vd, spare, _ = sums
    for t in range(first, stop, width_of(ua)):
        prefetch(ahead.bytes, t * ahead.pace >> 4)
        u, v = load(pair, t, ua), load(pair, PITCH + t, ua)
        a, b = load(columns, t, ua), load(columns, PITCH + t, ua)
        c, d = load(columns, 2 * PITCH + t, ua), load(columns, 3 * PITCH + t, ua)
        ua, ub, uc, ud = fma(u, a, ua), fma(u, b, ub), fma(u, c, uc), fma(u, d, ud)
        va, vb, vc, vd = fma(v, a, va), fma(v, b, vb), fma(v, c, vc), fma(v, d, vd)
    return ua, ub, uc, ud, va, vb, vc, vd, spare, spare


@inline
def _add_block(
    pair: Pointer, columns: Pointer, count: int, gram: Pointer, pitch: int, fresh: bool, ahead: Ahead
) -> None:
    """Two columns against four earlier ones."""
    z, whole = splat(0.0, WIDE), count - count % WIDE
    sums = folded_ten(_products(pair, columns, 0, whole, (z, z, z, z, z, z, z, z, z, z), ahead))
    ua, ub, uc, ud, va, vb, vc, vd, _, _ = _products(pair, columns, whole, count, sums, ahead)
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


@inline
def places_of(sums: SumsView, slot: int, n_features: int) -> tuple[Pointer, Pointer]:
    """One item's shift and gram."""
    shift = advance(pointer(sums.shift, 0.0), slot * (n_features + 1))
    return shift, advance(pointer(sums.gram, 0.0), slot * sums.pitch * sums.pitch)


@inline
def finish(reader: Reader, span: Span, sums: SumsView, slot: int, n_obs: int, space: Pointer) -> None:
    """Fill in the rest of an item's sums once its gram is there. `space` is scratch for a row."""
    keep_loops()
    gram, columns = places_of(sums, slot, reader.n_features)[1], reader.n_features + 1
    trace = gram[0]
    for column in range(columns):
        square = gram[(column + 1) * (sums.pitch + 1)]
        pointer(sums.squares, 0.0)[slot * columns + column] = square
        trace += square
    pointer(sums.n_obs, 0)[slot] = n_obs
    pointer(sums.poisoned, np.int8(0))[slot] = not trace < math.inf and is_poisoned(reader, span, space)


@inline
def mirror(source: Pointer, pitch: int, width: int, target: Pointer, target_pitch: int) -> None:
    """A lower triangle as a symmetric matrix, which may be in the same place."""
    keep_loops()
    for i in range(width):
        for j in range(i + 1):
            target[i * target_pitch + j] = target[j * target_pitch + i] = source[i * pitch + j]


@kernel
def mirror_all(source: int, pitch: int, count: int, width: int, target: int) -> None:
    """`count` padded lower triangles as packed symmetric matrices."""
    keep_loops()
    for slot in range(count):
        own = advance(pointer(target, 0.0), slot * width * width)
        mirror(advance(pointer(source, 0.0), slot * pitch * pitch), pitch, width, own, width)


def mirrored(gram: Tensor, width: int) -> Tensor:
    out = allocate((len(gram), width, width), CPU)
    mirror_all(address(gram), gram.shape[-1], len(gram), width, address(out))
    return out
