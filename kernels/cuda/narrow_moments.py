"""Moments of few features: a few lanes for each item, and one register for each matrix entry."""

import triton
import triton.language as tl

from ..records import Sums
from .lanes import lane_items, lane_min, lane_sum
from .reader import Reader, Span, locate, read_columns


@triton.jit
def _first_used_row(
    reader: Reader, span: Span, lane: tl.tensor, D: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """x and y of each item's first used row in float64, or zeros if there is none."""
    length = (span.stop - span.start).to(tl.int32)
    first, searched = length, 0
    while tl.max((first >= searched).to(tl.int32) & (length > searched).to(tl.int32)) > 0:
        t = searched + lane
        used = read_columns(reader, span, span.start + t, t < first, D)[2]
        first = lane_min(tl.where(used, t, first), LANES)
        searched += LANES
    values = read_columns(reader, span, span.start + first, first < length, D)[0]
    shift: tl.tuple = ()
    for j in tl.static_range(D + 1):
        shift += (values[j].to(tl.float64),)
    return shift


@triton.jit
def _add_row(reader: Reader, gram: tl.tuple, shift: tl.tuple, row: tl.tuple) -> tl.tuple:
    values, weight, used, _ = row
    weight = tl.where(used, weight, 0.0).to(tl.float64)
    weighted: tl.tuple = ()
    updated: tl.tuple = ((gram[0][0] + weight,),)
    for i in tl.static_range(len(values)):
        value = tl.where(used, values[i].to(tl.float64) - shift[i], 0.0)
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
    shift = _first_used_row(reader, span, lane, D, LANES)
    length = (span.stop - span.start).to(tl.int32)
    gram: tl.tuple = ()
    for i in tl.static_range(D + 2):
        gram += ((tl.full(lane.shape, 0.0, tl.float64),) * (i + 1),)
    n_obs, poisoned = lane * 0, lane < 0
    for step in range(0, tl.max(length), LANES * UNROLL):
        # All loads come first, so that they are in flight together.
        rows: tl.tuple = ()
        for u in tl.static_range(UNROLL):
            t = step + u * LANES + lane
            rows += (read_columns(reader, span, span.start + t, t < length, D),)
        for u in tl.static_range(UNROLL):
            gram = _add_row(reader, gram, shift, rows[u])
            n_obs += rows[u][2].to(tl.int32)
            poisoned |= rows[u][3]
    totals: tl.tuple = ()
    squares: tl.tuple = ()
    for i in tl.static_range(D + 2):
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (lane_sum(gram[i][j], LANES),)
        totals += (entries,)
        squares += (entries[i],)
    return Sums(
        shift, totals, squares[1:], lane_sum(n_obs, LANES), lane_sum(poisoned.to(tl.int32), LANES) > 0
    )


@triton.jit(do_not_specialize=["n_items"])
def narrow_moments(
    reader: Reader, out: Sums, n_items: tl.tensor, D: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr
) -> None:
    item, lane = lane_items(tl.program_id(0), LANES, 32)
    sums = sum_columns(reader, locate(reader, item, item < n_items), lane, D, LANES, UNROLL)
    writes = (item < n_items) & (lane == 0)
    gram = out.gram + item * ((D + 2) * (D + 2))
    for i in tl.static_range(D + 2):
        for j in tl.static_range(i + 1):
            tl.store(gram + (i * (D + 2) + j), sums.gram[i][j], mask=writes)
            if j < i:
                tl.store(gram + (j * (D + 2) + i), sums.gram[i][j], mask=writes)
    for i in tl.static_range(D + 1):
        tl.store(out.shift + item * (D + 1) + i, sums.shift[i], mask=writes)
        tl.store(out.squares + item * (D + 1) + i, sums.squares[i], mask=writes)
    tl.store(out.n_obs + item, sums.n_obs, mask=writes)
    tl.store(out.poisoned + item, sums.poisoned, mask=writes)
