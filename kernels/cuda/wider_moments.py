"""Moments of more than 64 features: a kernel writes shifted float64 rows, and torch multiplies them."""

import torch
import triton
import triton.language as tl

from ..records import Sums, allocate
from ..rows import Rows
from . import plan
from .launch import launch
from .reader import Reader, find_row, locate, read_tile, reader_of, store_row

_ROWS_IN_PROGRAM = tl.constexpr(64)


@triton.jit(do_not_specialize=["first", "longest"])
def _shift_rows(
    reader: Reader,
    out: tl.tensor,
    shifts: tl.tensor,
    counts: tl.tensor,
    first: tl.tensor,
    longest: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out`, (items, longest, d + 2), gets `sqrt(w) * (1, row - shift)`, or zeros for a row that is not used.

    `counts` is (programs, 2): the rows that are used, and those that poison.
    """
    n_parts, d, columns = tl.cdiv(longest, _ROWS_IN_PROGRAM), reader.n_features, tl.arange(0, COLUMNS)
    slot, begin = (tl.program_id(0) // n_parts).to(tl.int64), tl.program_id(0) % n_parts * _ROWS_IN_PROGRAM
    span, only = locate(reader, first + slot, slot >= 0), tl.arange(0, 1)
    length = (span.stop - span.start).to(tl.int32)
    position = span.start + find_row(reader, span, length, COLUMNS, ROWS, False)
    x_shift, y_shift = read_tile(reader, span, position, position + only < span.stop, columns)[:2]
    if begin == 0:
        store_row(reader, span, position, shifts + slot * (d + 1), COLUMNS)

    n_used, n_poisoned = tl.full((ROWS,), 0, tl.int32), tl.full((ROWS,), 0, tl.int32)
    for step in range(begin, tl.minimum(begin + _ROWS_IN_PROGRAM, longest), ROWS):
        t = step + tl.arange(0, ROWS)
        x, y, weight, used, poison = read_tile(reader, span, span.start + t, t < length, columns)
        n_used, n_poisoned = n_used + used.to(tl.int32), n_poisoned + poison.to(tl.int32)
        root, own = tl.sqrt(weight.to(tl.float64)), out + (slot * longest + t) * (d + 2)
        features = tl.where(used[:, None], (x.to(tl.float64) - x_shift.to(tl.float64)) * root[:, None], 0.0)
        tl.store(own[:, None] + 1 + columns, features, mask=(t < longest)[:, None] & (columns < d))
        tl.store(own, tl.where(used, root, 0.0), mask=t < longest)
        target = tl.where(used, (y.to(tl.float64) - y_shift.to(tl.float64)) * root, 0.0)
        tl.store(own + d + 1, target, mask=t < longest)
    tl.store(counts + 2 * tl.program_id(0), tl.sum(n_used))
    tl.store(counts + 2 * tl.program_id(0) + 1, tl.sum(n_poisoned))


@triton.jit(do_not_specialize=["n_parts", "width"])
def _finish(
    out: Sums, counts: tl.tensor, n_parts: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """One program for each row of each gram, which a matrix product leaves symmetric only to rounding."""
    slot, j, c = (tl.program_id(0) // width).to(tl.int64), tl.program_id(0) % width, tl.arange(0, COLUMNS)
    gram = out.gram + slot * width * width
    tl.store(gram + c * width + j, tl.load(gram + j * width + c, mask=c < j), mask=c < j)
    if j > 0:
        tl.store(out.squares + slot * (width - 1) + (j - 1), tl.load(gram + j * (width + 1)))
    else:
        n_used, n_poisoned = 0, 0
        for part in range(n_parts):
            n_used += tl.load(counts + 2 * (slot * n_parts + part))
            n_poisoned += tl.load(counts + 2 * (slot * n_parts + part) + 1)
        tl.store(out.n_obs + slot, n_used)
        tl.store(out.poisoned + slot, n_poisoned > 0)


def fill_by_products(rows: Rows, sums: Sums, origin: int) -> None:
    """Fill `sums` with the moments of the items from `origin` on."""
    device, reader, n_items = rows.device, reader_of(rows), len(sums.n_obs)
    longest, width = max(1, rows.longest), rows.n_features + 2
    n_parts, (*tile, warps) = (
        plan.ceil_div(longest, _ROWS_IN_PROGRAM.value),
        plan.whole_rows(rows.n_features, longest),
    )
    step = max(1, plan.SCRATCH_BYTES // (8 * longest * width))
    shifted = allocate((min(step, n_items), longest, width), device)
    counts = allocate((n_items, n_parts, 2), device, torch.int32)
    for first in range(0, n_items, step):
        items, block = slice(first, first + step), shifted[: n_items - first]
        arguments = (reader, block, sums.shift[items], counts[items], origin + first, longest, *tile)
        launch(_shift_rows, len(block) * n_parts, device, *arguments, warps=warps)
        torch.bmm(block.mT, block, out=sums.gram[items])
    launch(_finish, n_items * width, device, sums, counts, n_parts, width, plan.power_above(width), warps=4)
