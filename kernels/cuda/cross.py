"""Many targets against one design: all that is left to do once the design is factored."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ..records import allocate
from ..rows import Rows
from . import plan
from .launch import gpu_of, launch
from .reader import Reader, Span, fetch_target, locate, reader_of

ROWS = tl.constexpr(16)  # in a step. Tables of a design's rows are padded with zeros to whole steps.
_LONGEST_SUM = tl.constexpr(plan.LONGEST_SUM)


@triton.jit
def fetch_targets(reader: Reader, span: Span, step: tl.tensor) -> tl.tensor:
    """(targets, ROWS): y from row `step`, and zeros past its end."""
    row = step + tl.arange(0, ROWS)[None, :]
    return fetch_target(reader, span, row.to(tl.int64), row < span.stop.to(tl.int32))[0]


@triton.jit
def add_products(
    operand: tl.tensor, table: tl.tensor, pitch: tl.tensor, step: tl.tensor, sums: tl.tensor
) -> tl.tensor:
    """`sums`, plus `operand` times the rows of `table` from `step`."""
    places = (step + tl.arange(0, ROWS))[:, None] * pitch + tl.arange(0, sums.shape[1])[None, :]
    return tl.dot(operand, tl.load(table + places), sums, input_precision="ieee", out_dtype=tl.float64)


@triton.jit
def sum_run(
    reader: Reader,
    span: Span,
    shift: tl.tensor,
    design: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums of `z**2` and of `z * columns` over rows `begin:end`, where z is `roots * (y - shift)`."""
    roots, columns, pitch = design
    squares = tl.full((shift.shape[0], ROWS), 0.0, tl.float64)
    products = tl.full((shift.shape[0], COLUMNS), 0.0, tl.float64)
    for step in tl.range(begin, end, ROWS, num_stages=5):
        root = tl.load(roots + step + tl.arange(0, ROWS))[None, :]
        z = (fetch_targets(reader, span, step).to(tl.float64) - shift.to(tl.float64)) * root
        squares, products = squares + z * z, add_products(z, columns, pitch, step, products)
    return tl.sum(squares, 1)[:, None], products


@triton.jit(do_not_specialize=["n_columns", "n_splits", "split_rows"])
def _cross(
    reader: Reader,
    design: tl.tuple,
    out: tl.tensor,
    shifted: tl.tensor,
    n_items: tl.tensor,
    n_columns: tl.tensor,
    n_splits: tl.tensor,
    split_rows: tl.tensor,
    TARGETS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each run of targets, of rows and of the design's columns. `out` is (splits, ...)."""
    roots, columns, pitch = design
    block, rest = tl.program_id(0) % (pitch // COLUMNS), (tl.program_id(0) // (pitch // COLUMNS)).to(tl.int64)
    split, item = rest % n_splits, rest // n_splits * TARGETS + tl.arange(0, TARGETS)[:, None]
    live, j = item < n_items, block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    span = locate(reader, item, live)
    shift = fetch_target(reader, span, span.start, (span.start < span.stop) & shifted)[0]

    squares = tl.full((TARGETS, 1), 0.0, tl.float64)
    products = tl.full((TARGETS, COLUMNS), 0.0, tl.float64)
    start = split.to(tl.int32) * split_rows
    begin, stop = start, tl.minimum(start + split_rows, reader.n_rows)
    while begin < stop:
        # The first run is short, so that targets which all have gaps are given up soon.
        end = tl.minimum(begin + tl.where(begin == start, 2 * ROWS, _LONGEST_SUM), stop)
        run = sum_run(reader, span, shift, (roots, columns + block * COLUMNS, pitch), begin, end, COLUMNS)
        squares, products = squares + run[0], products + run[1]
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
    targets, columns, warps = plan.cross(n_columns, gpu_of(device))
    pitch, padding = max(1, plan.ceil_div(n_columns, columns)) * columns, -n_rows % ROWS.value
    n_tiles = plan.ceil_div(n_items, targets) * pitch // columns
    n_splits = plan.row_splits(n_tiles * warps, n_rows, plan.LONGEST_SUM, gpu_of(device))
    split_rows = plan.ceil_div(n_rows, n_splits * ROWS.value) * ROWS.value
    out = allocate((n_splits, n_items, n_columns + 2), device)
    tables = (
        pad(roots, (0, padding)).contiguous(),
        pad(design, (0, pitch - n_columns, 0, padding)).contiguous(),
        pitch,
    )
    tensors = (reader_of(rows._replace(weights=None)), tables, out)
    sizes = (n_items, n_columns, n_splits, split_rows, targets, columns)
    launch(_cross, n_tiles * n_splits, device, *tensors, bool(shifted), *sizes, warps=warps, roomy=True)
    return out[0] if n_splits == 1 else out.sum(0)
