"""Moments of few features: a few lanes for each item, and one register for each matrix entry."""

import triton
import triton.language as tl

from ..records import Sums
from .lanes import lane_items, lane_min, lane_sum, store_run
from .reader import Reader, Span, locate, read_columns


@triton.jit
def first_used_row(
    reader: Reader,
    span: Span,
    length: tl.tensor,
    lane: tl.tensor,
    D: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """x and y of the first used row among `length` that lie STEP apart from each start, or else zeros."""
    found: tl.tuple = (tl.full(lane.shape, 0.0, reader.x.dtype.element_ty),) * D
    found += (tl.full(lane.shape, 0.0, reader.y.dtype.element_ty),)
    first, searched, searching = length, 0, True
    while searching:
        t = searched + lane
        values, _weight, used, _poison = read_columns(reader, span, span.start + t * STEP, t < first, D)
        first = lane_min(tl.where(used, t, first), LANES)
        updated: tl.tuple = ()
        for j in tl.static_range(D + 1):
            updated += (tl.where(used & (t == first), values[j], found[j]),)
        found = updated
        searched += LANES
        searching = tl.max(first) > searched
    row: tl.tuple = ()
    for j in tl.static_range(D + 1):
        row += (lane_sum(found[j], LANES),)
    return row


@triton.jit
def add_products(reader: Reader, gram: tl.tuple, shift: tl.tuple, row: tl.tuple) -> tl.tuple:
    values, weight, used, _ = row
    weight = tl.where(used, weight, 0.0).to(tl.float64)
    weighted: tl.tuple = ()
    updated: tl.tuple = ((gram[0][0] + weight,),)
    for i in tl.static_range(len(values)):
        if values[i].dtype == tl.float32 and len(values) <= 6:  # one select instead of two, for a register
            value = tl.where(used, values[i], shift[i]).to(tl.float64) - shift[i].to(tl.float64)
        else:
            value = tl.where(used, values[i].to(tl.float64) - shift[i].to(tl.float64), 0.0)
        weighted += (value if reader.weights is None else value * weight,)
        entries: tl.tuple = (gram[i + 1][0] + weighted[i],)
        for j in tl.static_range(i + 1):
            entries += (gram[i + 1][j + 1] + value * weighted[j],)
        updated += (entries,)
    return updated


@triton.jit
def sum_columns(
    reader: Reader, span: Span, lane: tl.tensor, D: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr
) -> Sums:
    """`Sums` in every lane of each item, as tuples: `gram[i][j]` is there for j <= i."""
    first_row = first_used_row(reader, span, (span.stop - span.start).to(tl.int32), lane, D, LANES, 1)
    position, remaining = span.start + lane, (span.stop - span.start).to(tl.int32) - lane
    gram: tl.tuple = ()
    for i in tl.static_range(D + 2):
        gram += ((tl.full(lane.shape, 0.0, tl.float64),) * (i + 1),)
    n_obs, poisoned = lane * 0, lane < 0
    for _step in range(0, tl.max(remaining), LANES * UNROLL):
        # All loads come first, so that they are in flight together.
        rows: tl.tuple = ()
        for u in tl.static_range(UNROLL):
            rows += (read_columns(reader, span, position + u * LANES, remaining > u * LANES, D),)
        for u in tl.static_range(UNROLL):
            gram = add_products(reader, gram, first_row, rows[u])
            n_obs += rows[u][2].to(tl.int32)
            poisoned |= rows[u][3]
        position += LANES * UNROLL
        remaining -= LANES * UNROLL
    n_obs = lane_sum(n_obs, LANES)
    totals: tl.tuple = ((n_obs.to(tl.float64) if reader.weights is None else lane_sum(gram[0][0], LANES),),)
    shift: tl.tuple = ()
    squares: tl.tuple = ()
    for i in tl.static_range(1, D + 2):
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (lane_sum(gram[i][j], LANES),)
        totals += (entries,)
        shift += (first_row[i - 1].to(tl.float64),)
        squares += (entries[i],)
    return Sums(shift, totals, squares, n_obs, lane_sum(poisoned.to(tl.int32), LANES) > 0)


@triton.jit(do_not_specialize=["first", "last"])
def narrow_moments(
    reader: Reader,
    out: Sums,
    first: tl.tensor,
    last: tl.tensor,
    D: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """The moments of items `first:last`, in the slots of `out` from 0 on."""
    slot, lane = lane_items(tl.program_id(0), LANES, 32)
    sums = sum_columns(reader, locate(reader, first + slot, first + slot < last), lane, D, LANES, UNROLL)
    writes = (first + slot < last) & (lane == 0)
    for i in tl.static_range(D + 2):
        entries = sums.gram[i]
        for j in tl.static_range(i + 1, D + 2):
            entries += (sums.gram[j][i],)
        store_run(out.gram + (slot * (D + 2) + i) * (D + 2), entries, writes)
    store_run(out.shift + slot * (D + 1), sums.shift, writes)
    store_run(out.squares + slot * (D + 1), sums.squares, writes)
    tl.store(out.n_obs + slot, sums.n_obs, mask=writes)
    tl.store(out.poisoned + slot, sums.poisoned, mask=writes)
