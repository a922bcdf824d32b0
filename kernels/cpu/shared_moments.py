"""Moments of targets with gaps against one design: the design's own, less those of the missing rows."""

from typing import NamedTuple

import numpy as np

from ..rows import Rows
from .gram import Ahead, SumsView, add_gram, finish, places_of
from .launch import inline, kernel
from .reader import BLOCK, PITCH, TILE_ROWS, Reader, Span, locate, read_first_used, read_tail
from .simd import (
    Pointer,
    advance,
    any_lane,
    fma,
    keep_loops,
    lane_bits,
    load,
    load_transposed,
    pointer,
    splat,
    store,
    total,
    where,
)

_FEWEST_VALUES = 1 << 16  # in all targets; below this, preparing the design does not pay
_FEWEST_TARGETS = 32
_LARGEST_DESIGN = 1 << 17  # values, which should stay in the cache
# Subtracting costs digits. A column must keep this share of its squares, which a constant one never does.
_LEAST_KEPT = 2.0**-6

# For each mask of four lanes: the set lanes, first; and their number, in four bits.
_SET_LANES = np.array([sorted(range(BLOCK), key=lambda lane: ~bits >> lane & 1) for bits in range(16)], float)
_BIT_COUNTS = sum(bits.bit_count() << 4 * bits for bits in range(16))


class SharedDesign(NamedTuple):
    """The columns (1, x - shift), padded with zeros to whole blocks."""

    shift: np.ndarray  # (d,)
    rows: np.ndarray  # (n and its padding, width), which ends in a zero row
    columns: np.ndarray  # (width, n and its padding)
    gram: np.ndarray  # (width, width)
    work_values: int


def has_shared_design(rows: Rows, reader: Reader) -> bool:
    """Whether the items have one design, and enough rows between them for it to pay."""
    if not rows.shares(rows.x) or rows.weights is not None or not rows.omit_nan:
        return False
    if (
        not reader.n_features
        or rows.n_items < _FEWEST_TARGETS
        or rows.n_items * reader.n_rows < _FEWEST_VALUES
    ):
        return False
    return reader.n_rows * _width(reader) <= _LARGEST_DESIGN


def _width(reader: Reader) -> int:
    return -(-(reader.n_features + 1) // BLOCK) * BLOCK


def shared_design_of(rows: Rows, reader: Reader) -> SharedDesign | None:
    """The design of rows that have one, unless it has gaps."""
    n_rows, width = reader.n_rows, _width(reader)
    x = rows.x[(0,) * (rows.y.ndim - 1)].numpy(force=True).astype(np.float64)
    length = -(-n_rows // (2 * BLOCK)) * 2 * BLOCK
    design = np.zeros((length + 1, width))
    with np.errstate(all="ignore"):
        shift = np.sort(x, 0)[n_rows // 2]  # central, and exact for a constant column
        design[:n_rows, 0], design[:n_rows, 1 : x.shape[1] + 1] = 1.0, x - shift
        columns = design[:-1].T.copy()
        gram = np.einsum("it,jt->ij", columns, columns)  # BLAS would leave its threads spinning
    if not np.isfinite(gram).all():
        return None
    return SharedDesign(shift, design, columns, gram, 2 * length + 2 * BLOCK)


@inline
def _read_target(
    reader: Reader, span: Span, shift: float, length: int, values: Pointer, gaps: Pointer
) -> int:
    """Copy consecutive y less its shift, with zeros for gaps, and list the gaps. Returns their number."""
    keep_loops()
    zero, n_gaps, whole = splat(0.0, BLOCK), 0, reader.n_rows - reader.n_rows % BLOCK
    set_lanes = pointer(_SET_LANES.ctypes.data, 0.0)
    store(values, length - BLOCK, zero)
    wide, clean = splat(0.0, 8), 0
    while clean + 2 * BLOCK <= whole:  # up to the first gap
        run = load(span.y, clean, wide)
        if any_lane(run != run):
            break
        store(values, clean, run - shift)
        clean += 2 * BLOCK
    for row in range(clean, whole, BLOCK):
        y = load(span.y, row, zero)
        store(values, row, where(y == y, y - shift, 0.0))
        bits = lane_bits(y != y)
        store(gaps, n_gaps, load(set_lanes, bits * BLOCK, zero) + row)
        n_gaps += _BIT_COUNTS >> 4 * bits & 7
    if whole < reader.n_rows:
        y = read_tail(span.y, 1, whole, reader.n_rows)
        store(values, whole, where(y == y, y - shift, 0.0))
        for row in range(whole, reader.n_rows):
            gaps[n_gaps] = row
            n_gaps += span.y[row] != span.y[row]
    return n_gaps


@inline
def _sum_gaps(
    design: SharedDesign, gaps: Pointer, n_gaps: int, tile: Pointer, gram: Pointer, pitch: int
) -> None:
    keep_loops()
    width, rows = design.rows.shape[1], pointer(design.rows.ctypes.data, 0.0)
    zero, nothing = splat(0.0, BLOCK), Ahead(pointer(design.rows.ctypes.data, np.int8(0)), 0)
    for place in range(n_gaps, n_gaps + BLOCK):
        gaps[place] = design.rows.shape[0] - 1
    for first in range(0, n_gaps, TILE_ROWS):
        count = min(TILE_ROWS, n_gaps - first)
        for t in range(0, count, BLOCK):
            for column in range(0, width, BLOCK):
                spare = advance(tile, column * PITCH + TILE_ROWS)  # past the rows of four columns
                for k in range(BLOCK):
                    store(spare, k * PITCH, load(rows, int(gaps[first + t + k]) * width + column, zero))
                a, b, c, d = load_transposed(spare, 0, PITCH, zero)
                store(tile, column * PITCH + t, a)
                store(tile, (column + 1) * PITCH + t, b)
                store(tile, (column + 2) * PITCH + t, c)
                store(tile, (column + 3) * PITCH + t, d)
        add_gram(tile, count, len(design.shift) + 1, gram, pitch, first == 0, nothing)


@inline
def _sum_target(design: SharedDesign, values: Pointer, out: Pointer) -> None:
    """The products of the target with each column, then with itself."""
    keep_loops()
    n_columns, length = len(design.shift) + 1, design.columns.shape[1]
    zero, columns = splat(0.0, 8), pointer(design.columns.ctypes.data, 0.0)
    for j in range(0, n_columns + 1, BLOCK):
        # Past the design's columns, the target stands in.
        first = advance(columns, j * length) if j < n_columns else values
        second = advance(columns, (j + 1) * length) if j + 1 < n_columns else values
        third = advance(columns, (j + 2) * length) if j + 2 < n_columns else values
        fourth = advance(columns, (j + 3) * length) if j + 3 < n_columns else values
        a = b = c = d = zero
        for t in range(0, length, 2 * BLOCK):
            value = load(values, t, zero)
            a, b = fma(value, load(first, t, zero), a), fma(value, load(second, t, zero), b)
            c, d = fma(value, load(third, t, zero), c), fma(value, load(fourth, t, zero), d)
        out[j], out[j + 1], out[j + 2], out[j + 3] = total(a), total(b), total(c), total(d)


@kernel
def subtract_gaps(
    reader: Reader, first: int, last: int, sums: SumsView, origin: int, space: int, design: SharedDesign
) -> int:
    """Fill the sums. Items that would lose digits get a negative `n_obs` instead; returns their number."""
    keep_loops()
    n_features, pitch, length = reader.n_features, sums.pitch, design.columns.shape[1]
    tile = pointer(space, 0.0)
    values, gaps = advance(tile, pitch * PITCH), advance(tile, pitch * PITCH + length)
    n_left, zero = 0, splat(0.0, BLOCK)
    whole, width = pointer(design.gram.ctypes.data, 0.0), design.gram.shape[1]
    for item in range(first, last):
        span, slot = locate(reader, item), item - origin
        shift, gram = places_of(sums, slot, n_features)
        read_first_used(reader, span, shift)
        n_gaps = _read_target(reader, span, shift[n_features], length, values, gaps)
        if n_gaps:
            _sum_gaps(design, gaps, n_gaps, tile, gram, pitch)
        accurate = True
        for i in range(n_features + 1):
            for j in range(0, i + 1, BLOCK):
                own = load(whole, i * width + j, zero)
                store(gram, i * pitch + j, own - load(gram, i * pitch + j, zero) if n_gaps else own)
            if i:
                shift[i - 1] = design.shift[i - 1]
                centred = gram[i * pitch + i] - gram[i * pitch] ** 2 / gram[0]
                accurate &= centred >= _LEAST_KEPT * design.gram[i, i]
        if accurate:
            _sum_target(design, values, advance(gram, (n_features + 1) * pitch))
            finish(reader, span, sums, slot, reader.n_rows - n_gaps, tile)
            for i in range(n_features):
                pointer(sums.squares, 0.0)[slot * (n_features + 1) + i] = design.gram[i + 1, i + 1]
        else:
            pointer(sums.n_obs, 0)[slot] = -1
            n_left += 1
    return n_left
