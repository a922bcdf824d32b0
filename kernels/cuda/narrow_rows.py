"""The functions of `math/reweighting.py` for few features, with no working memory.

A few threads share an item. Each pass reads the rows where they lie and whitens them again, and the equations
have a register for each entry.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..math import losses, systems
from ..math.lanes import Item
from .access import load, store
from .lane_rules import in_registers
from .lanes import lane_max, lane_sum
from .matrices import length_of, with_register
from .reader import Reader, Span, fetch_target, read_columns, row_at

_LOSSES, _SYSTEMS = map(in_registers(), (losses, systems))


class Source(NamedTuple):
    reader: Reader
    span: Span
    offsets: Reader | None
    offset_span: Span | None
    lane: tl.tensor
    centre: tuple[tl.tensor, ...]
    whitening: tuple[tuple[tl.tensor, ...], ...]  # the rows of the basis, without the intercept's column
    n_features: int  # constants, like the rest
    n_params: int
    lanes: int
    turns: int  # rows that each thread has in flight
    has_offsets: bool
    has_ridge: bool


@triton.jit
def whitening_of(basis: tl.tensor, P: tl.constexpr, FIRST: tl.constexpr) -> tl.tuple:
    rows: tl.tuple = ()
    for k in tl.static_range(P):
        entries: tl.tuple = ()
        for j in tl.static_range(FIRST if k > 0 else 0, k + 1):
            entries += (load(basis + k * P + j),)
        rows += (entries,)
    return rows


@triton.jit
def total_of(item: Item, value: tl.tensor) -> tl.tensor:
    return lane_sum(value, item.source.lanes)


@triton.jit
def largest_of(item: Item, value: tl.tensor) -> tl.tensor:
    return lane_max(value, item.source.lanes)


@triton.jit
def _fetched(source: Source, t: tl.tensor, n_rows: tl.tensor) -> tl.tuple:
    position, mask = source.span.start + t, t < n_rows
    values, weight, used, _ = read_columns(
        source.reader, source.span, position, mask, source.n_features, True
    )
    offset = tl.full(t.shape, 0.0, tl.float64)
    if source.has_offsets:
        row = row_at(source.offsets, position, mask, True)
        offset = fetch_target(source.offsets, source.offset_span, row, mask, ALONE=True)[0]
    return values, tl.where(used, weight, 0.0), offset, t - n_rows


@triton.jit
def tile_at(item: Item, start: tl.tensor, is_first: tl.tensor) -> tl.tuple:
    """All its loads come first, so that they are in flight together."""
    rows: tl.tuple = ()
    for turn in tl.static_range(item.source.turns):
        rows += (_fetched(item.source, item.source.lane + start + turn * item.source.lanes, item.n_rows),)
    return rows


@triton.jit
def row_of(item: Item, tile: tl.tuple, turn: tl.constexpr) -> tl.tuple:
    D: tl.constexpr = item.source.n_features
    FIRST: tl.constexpr = item.source.n_params - D
    values, weight, offset, place = tile[turn]
    if not item.source.has_ridge:
        place = tl.full(place.shape, -1, tl.int32)  # a row past the end has no weight anyway
    is_used = weight > 0
    y, weight, offset, factor = _LOSSES.prepared_row(
        values[D].to(tl.float64), weight.to(tl.float64), offset, place, D, item.ridge, item.scales
    )
    centred: tl.tuple = ()
    whitened: tl.tuple = ()
    if FIRST:
        whitened += (tl.where(is_used, factor * item.source.whitening[0][0], 0.0),)
    for k in tl.static_range(D):
        value = (values[k].to(tl.float64) - item.source.centre[k]) * factor
        centred += (tl.where(is_used, value, (place == k).to(tl.float64)),)
        value = centred[0] * item.source.whitening[FIRST + k][0]
        for j in tl.static_range(1, k + 1):
            value = tl.fma(centred[j], item.source.whitening[FIRST + k][j], value)
        whitened += (value,)
    return y, weight, offset, whitened


@triton.jit
def combined(item: Item, x: tl.tuple, vector: tl.tuple) -> tl.tensor:
    value = item.blank
    for k in tl.static_range(len(x)):
        value = tl.fma(x[k], vector[k], value)
    return value


@triton.jit
def recalled(item: Item, x: tl.tuple, vector: tl.tuple, is_known: tl.tensor) -> tl.tensor:
    return combined(item, x, vector)


@triton.jit
def no_equations(item: Item) -> tl.tuple:
    """The curvatures' triangle, with the slopes as one more row."""
    return (item.blank,) * (item.source.n_params * (item.source.n_params + 3) // 2 + 1)


@triton.jit
def with_row(
    item: Item, equations: tl.tuple, x: tl.tuple, slope: tl.tensor, curvature: tl.tensor
) -> tl.tuple:
    updated: tl.tuple = ()
    for i in tl.static_range(len(x) + 1):
        left = x[i] * curvature if i < len(x) else slope
        for j in tl.static_range(i + 1 if i < len(x) else i):
            updated += (tl.fma(left, x[j], equations[len(updated)]),)
    return updated + equations[len(updated) :]


@triton.jit
def end_tile(item: Item, tile: tl.tuple) -> None:
    pass


@triton.jit
def solved(item: Item, equations: tl.tuple, step: tl.tuple, finishes: tl.tensor) -> tl.tuple:
    P: tl.constexpr = item.source.n_params
    totals: tl.tuple = ()
    for k in tl.static_range(len(equations)):
        totals += (total_of(item, equations[k]),)
    factor, spare, weakest = totals, step, item.zero + 1.0
    for i in tl.static_range(P):
        factor, spare, taken = _SYSTEMS.eliminated(factor, spare, i, i, totals, i, item.zero)
        own, own_basis = totals[i * (i + 3) // 2], item.source.whitening[i][len(item.source.whitening[i]) - 1]
        unit, weakest = _LOSSES.judged_pivot(own - taken, own, own_basis, weakest)
        factor = with_register(factor, i, i, unit)
    factor, spare, gain = _SYSTEMS.eliminated(factor, spare, P, P, totals, P, item.zero)
    factor = _SYSTEMS.substituted(factor, P)
    return factor[P * (P + 1) // 2 : P * (P + 3) // 2], gain, weakest, factor


@triton.jit
def set_root(item: Item, factor: tl.tuple) -> None:
    P: tl.constexpr = item.source.n_params
    roots: tl.tuple = ()
    for j in tl.static_range(P):
        column = (item.zero,) * j
        for k in tl.static_range(j, P):
            value = load(item.basis + k * P + j)
            for m in tl.static_range(j, k):
                value = tl.fma(column[m], -factor[k * (k + 1) // 2 + m], value)
            column += (value,)
        roots += (column,)
    tl.debug_barrier()  # all the item's lanes have read its basis
    for k in tl.static_range(P):
        scale = tl.sqrt(factor[k * (k + 3) // 2])
        for j in tl.static_range(k + 1):
            store(item.basis + k * P + j, roots[j][k] * scale, item.is_live & (item.source.lane == 0))


_OWN = (
    total_of,
    largest_of,
    tile_at,
    row_of,
    combined,
    recalled,
    no_equations,
    with_row,
    end_tile,
    solved,
    set_root,
)
FUNCTIONS = {function.fn.__name__: function for function in _OWN} | {"n_turns": length_of}
