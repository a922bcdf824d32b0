"""Many targets against one design: all that is left to do once the design is factored."""

import triton
import triton.language as tl
from torch import Tensor

from ..records import allocate
from ..rows import Rows
from . import plan
from .launch import gpu_of, launch
from .reader import Reader, fetch_target, locate, reader_of

_LONGEST_SUM = tl.constexpr(plan.LONGEST_SUM)


@triton.jit(do_not_specialize=["n_items", "n_columns", "n_splits", "split_rows"])
def _cross(
    reader: Reader,
    design: tl.tensor,
    roots: tl.tensor,
    out: tl.tensor,
    shifted: tl.tensor,
    n_items: tl.tensor,
    n_columns: tl.tensor,
    n_splits: tl.tensor,
    split_rows: tl.tensor,
    TARGETS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each run of targets, of rows and of the design's columns. `out` is (splits, ...)."""
    n_blocks = tl.maximum(tl.cdiv(n_columns, COLUMNS), 1)
    block, rest = tl.program_id(0) % n_blocks, (tl.program_id(0) // n_blocks).to(tl.int64)
    split, item = rest % n_splits, rest // n_splits * TARGETS + tl.arange(0, TARGETS)[:, None]
    live, j = item < n_items, block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    span = locate(reader, item, live)
    shift = fetch_target(reader, span, span.start, (span.start < span.stop) & shifted)[0].to(tl.float64)
    squares = tl.full((TARGETS, 1), 0.0, tl.float64)
    products = tl.full((TARGETS, COLUMNS), 0.0, tl.float64)
    start = split * split_rows
    begin, stop = start, tl.minimum(start + split_rows, reader.n_rows)
    while begin < stop:
        # The runs grow, so that targets which all have gaps are given up soon.
        end = tl.minimum(begin + tl.minimum(tl.maximum(begin - start, 2 * ROWS), _LONGEST_SUM), stop)
        run_squares = tl.full((TARGETS, ROWS), 0.0, tl.float64)
        run_products = tl.full((TARGETS, COLUMNS), 0.0, tl.float64)
        for step in tl.range(begin, end, ROWS, num_stages=3):
            row = step + tl.arange(0, ROWS).to(tl.int64)
            inside = row < end
            y = fetch_target(reader, span, row[None, :], live & inside[None, :])[0].to(tl.float64)
            z = (y - shift) * tl.load(roots + row, mask=inside, other=0.0)[None, :]
            part = tl.load(
                design + row[:, None] * n_columns + j, mask=inside[:, None] & (j < n_columns), other=0.0
            )
            run_squares += z * z
            run_products = tl.dot(z, part, run_products, input_precision="ieee", out_dtype=tl.float64)
        squares += tl.sum(run_squares, 1)[:, None]
        products += run_products
        begin = tl.where(tl.max((live & (squares == squares)).to(tl.int32)) > 0, end, stop)
    out += (split * n_items + item) * (n_columns + 2)
    if block == 0:
        tl.store(out, tl.where(split == 0, shift, 0.0), mask=live)
        tl.store(out + 1, squares, mask=live)
    tl.store(out + 2 + j, products, mask=live & (j < n_columns))


def cross(rows: Rows, design: Tensor, roots: Tensor, shifted: bool) -> Tensor:
    """For each target of dense rows: its shift, the sum of `z**2` and `z @ design`, as (items, 2 + J).

    `z` is `roots * (y - shift)`, and the shift is y's first value, or zero unless `shifted`. `design`
    is (n, J) and `roots` (n,). Only `rows.y` is read. A target with a NaN gets NaN squares, and its
    products mean nothing: the kernel may give up on it early.
    """
    device, n_items, (n_rows, n_columns) = rows.device, rows.n_items, design.shape
    targets, (tile_rows, columns, warps) = plan.cross(n_columns, gpu_of(device))
    n_tiles = plan.ceil_div(n_items, targets) * max(1, plan.ceil_div(n_columns, columns))
    n_splits = plan.row_splits(n_tiles * warps, n_rows, plan.LONGEST_SUM, gpu_of(device))
    out = allocate((n_splits, n_items, n_columns + 2), device)
    tensors = (reader_of(rows._replace(weights=None)), design.contiguous(), roots.contiguous(), out)
    sizes = (n_items, n_columns, n_splits, plan.ceil_div(n_rows, n_splits), targets, tile_rows, columns)
    launch(_cross, n_tiles * n_splits, device, *tensors, bool(shifted), *sizes, warps=warps, roomy=True)
    return out[0] if n_splits == 1 else out.sum(0)
