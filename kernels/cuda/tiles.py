"""Tiles of wide rows for the float64 tensor cores. Their columns run x, y, so x's loads stay aligned."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rows import Rows
from .launch import launch
from .reader import (
    Reader,
    fetch_target,
    fetch_tile,
    judge,
    locate,
    magnitude,
    reader_of,
    row_at,
    tile_flaws,
)


@triton.jit
def with_target(reader: Reader, x: tl.tensor, y: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of x in float64, with y in the column after the last feature."""
    return tl.where(columns == reader.n_features, y.to(tl.float64)[:, None], x.to(tl.float64))


@triton.jit
def weigh(reader: Reader, tile: tl.tensor, weight: tl.tensor, used: tl.tensor) -> tl.tensor:
    """Used rows times the roots of their weights, and zeros for the others."""
    if reader.weights is not None:
        tile *= tl.sqrt(weight.to(tl.float64))[:, None]
    return tl.where(used[:, None], tile, 0.0)


@triton.jit(do_not_specialize=["longest"])
def _mark_rows(
    reader: Reader,
    marks: tl.tensor,
    longest: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    n_tiles = tl.cdiv(longest, ROWS)
    slot = (tl.program_id(0) // n_tiles).to(tl.int64)
    t = (tl.program_id(0) % n_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    span = locate(reader, slot, slot >= 0)
    mask = span.start + t < span.stop
    row = row_at(reader, span.start + t, mask)
    size = tl.full((ROWS, COLUMNS), 0.0, reader.x.dtype.element_ty)
    for left in range(0, reader.n_features, COLUMNS):
        size += magnitude((fetch_tile(reader, span, row, mask, left + tl.arange(0, COLUMNS)),))
    y, weight = fetch_target(reader, span, row, mask)
    used, _ = judge(reader, tile_flaws((size,)), y, weight, mask)
    tl.store(marks + slot * longest + t, used, mask=t < longest)


def mark_rows(rows: Rows) -> Tensor:
    """1 for each row that is used, for kernels that see only part of a row.

    The result is (items, rows.longest), but at least one column, and zero past an item's end. It is int32
    because Triton 3.6 cannot compile a float64 product whose operands depend on a narrower load.
    """
    longest, tile_rows = max(rows.longest, 1), 16
    marks = torch.empty((rows.n_items, longest), dtype=torch.int32, device=rows.device)
    n_programs = rows.n_items * -(-longest // tile_rows)
    launch(_mark_rows, n_programs, rows.device, reader_of(rows), marks, longest, tile_rows, 32)
    return marks


@triton.jit
def is_used(marks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(marks, mask=mask, other=0) != 0
