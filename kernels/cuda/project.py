"""Linear combinations of each row: the changes of basis for repair and robust errors."""

import triton
import triton.language as tl
from torch import Tensor

from ..records import allocate
from ..rows import Rows
from . import plan
from .lanes import lane_items
from .launch import WARP, launch
from .reader import (
    Reader,
    fetch_target,
    fetch_tile,
    locate,
    read_columns,
    reader_of,
    row_at,
)
from .tiles import is_used, mark_rows, weigh, with_target

_THREADS = 4 * WARP


@triton.jit(do_not_specialize=["n_items", "longest"])
def _narrow_project(
    reader: Reader,
    centres: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    n_items: tl.tensor,
    longest: tl.tensor,
    D: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """One thread for each row of the result."""
    place = lane_items(tl.program_id(0), 1, THREADS)[0]
    live, item = place // longest < n_items, tl.minimum(place // longest, n_items - 1)
    span, t = locate(reader, item, live), place % longest
    values, weight, used, _ = read_columns(reader, span, span.start + t, span.start + t < span.stop, D)
    root = tl.sqrt(weight.to(tl.float64))
    row: tl.tuple = (root,)
    for k in tl.static_range(D + 1):
        row += ((values[k].to(tl.float64) - tl.load(centres + item * (D + 1) + k)) * root,)
    for j in tl.static_range(D + 2):
        factors = matrices + (item * (D + 2) + j) * (D + 2)
        value = tl.load(factors) * row[0]
        for k in tl.static_range(1, j + 1):
            value += tl.load(factors + k) * row[k]
        tl.store(out + (item * (D + 2) + j) * longest + t, tl.where(used, value, 0.0), mask=live)


@triton.jit(do_not_specialize=["longest"])
def _wide_project(
    reader: Reader,
    centres: tl.tensor,
    matrices: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    longest: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each tile of the result."""
    width = reader.n_features + 2
    n_blocks, n_tiles = tl.cdiv(width, COLUMNS), tl.cdiv(longest, ROWS)
    top, tile = tl.program_id(0) % n_blocks * COLUMNS, (tl.program_id(0) // n_blocks).to(tl.int64)
    item, t = tile // n_tiles, tile % n_tiles * ROWS + tl.arange(0, ROWS)
    span, j = locate(reader, item, item >= 0), top + tl.arange(0, COLUMNS)[None, :]
    mask = span.start + t < span.stop
    row, used = row_at(reader, span.start + t, mask), is_used(marks + item * longest + t, mask)
    y, weight = fetch_target(reader, span, row, mask)
    factors = matrices + (item * width + j) * width
    value = tl.broadcast_to(tl.load(factors, mask=j < width, other=0.0), (ROWS, COLUMNS))
    for left in range(0, tl.minimum(top + COLUMNS, width - 1), 16):
        k = left + tl.arange(0, 16)
        centre = tl.load(centres + item * (width - 1) + k, mask=k < width - 1, other=0.0)
        part = with_target(reader, fetch_tile(reader, span, row, mask, k), y, k) - centre
        lower = tl.load(factors + 1 + k[:, None], mask=(k[:, None] < j) & (j < width), other=0.0)
        value = tl.dot(part, lower, value, input_precision="ieee", out_dtype=tl.float64)
    places = out + (item * width + j) * longest + t[:, None]
    tl.store(places, weigh(reader, value, weight, used), mask=(j < width) & (t[:, None] < longest))


def project(rows: Rows, centre: Tensor, matrix: Tensor) -> Tensor:
    """`sqrt(w) * matrix @ (1, row - centre)` for every row, as (items, d + 2, rows.longest).

    `centre` is (items, d + 1) and `matrix` (items, d + 2, d + 2), lower triangular. Rows that are not
    used keep their place, and they and the places past an item's end are zero.
    """
    device, reader = rows.device, reader_of(rows)
    n_items, d, longest = rows.n_items, rows.n_features, rows.longest
    out = allocate((n_items, d + 2, longest), device)
    if d <= plan.WIDEST_NARROW:
        arguments = (reader, centre, matrix, out, n_items, longest, d, _THREADS)
        n_programs = plan.ceil_div(n_items * longest, _THREADS)
        launch(_narrow_project, n_programs, device, *arguments, warps=_THREADS // WARP)
    else:
        marks, (tile_rows, columns, warps) = mark_rows(rows), plan.wide_project(d)
        n_programs = n_items * plan.ceil_div(longest, tile_rows) * plan.ceil_div(d + 2, columns)
        sizes = (longest, tile_rows, columns)
        launch(_wide_project, n_programs, device, reader, centre, matrix, marks, out, *sizes, warps=warps)
    return out


def projected_gram(rows: Rows, centre: Tensor, matrix: Tensor) -> Tensor:
    """(items, d + 2, d + 2): the moments of the columns that `project` gives."""
    block = project(rows, centre, matrix)
    return block @ block.mT
