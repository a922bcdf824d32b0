"""Fits of many targets with one design, with or without gaps, in one pass over the targets.

A target's gram is its mask of used rows times a table of the design's products, which is a float64 matrix
product for many targets at once. So is the product of the targets with the design.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..records import RuleView, Solution, Sums, allocate
from ..rows import Rows
from . import plan
from .cross import ROWS, add_products, fetch_targets, sum_run
from .factor import fill_solution
from .lanes import lane_items
from .launch import WARP, gpu_of, launch
from .narrow_factor import factor_columns
from .reader import INFINITY, Reader, Span, fetch_run, find_row, locate, read_tile, reader_of, store_row
from .rules import or_nan

_COLUMNS = tl.constexpr(16)  # in a block of the design
_RUN_ROWS = tl.constexpr(256)  # that are summed before looking for gaps


class Tables(NamedTuple):
    """Of the design's rows a = (1, x - shift), with zeros for those that are not used."""

    shift: Any  # (d + 1,); y's is of no use
    roots: Any  # (n,): of the weights, and NaN for a row that poisons
    columns: Any  # (n, blocks * 16): root * a
    products: Any  # (n, blocks * width): the lower triangle of w a a' by rows, and then 1
    totals: Any  # (n / ROWS, blocks * width): the sums of those in each step


class Moments(NamedTuple):
    """Entry (i, j) of a gram has the place `i * (d + 2) + j`, or in a packed one `i * (i + 1) / 2 + j`."""

    gram: Any  # (items, places), or packed (places, items)
    y_shift: Any  # (items,)
    n_obs: Any
    poisoned: Any


@triton.jit
def _pair(place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column of a place in a packed triangle."""
    # The exact rule has 8 * place + 1. The margin is for a rough root.
    i = ((tl.sqrt((8 * place + 5).to(tl.float32)) - 1) * 0.5).to(tl.int32)
    return i, place - i * (i + 1) // 2


@triton.jit
def _shifted(
    reader: Reader, span: Span, origin: tl.tensor, row: tl.tensor, used: tl.tensor, j: tl.tensor
) -> tl.tensor:
    """(rows, columns): columns `j` of a, where the shift is row `origin`. Past the last they are zero."""
    inside = used & (j > 0) & (j <= reader.n_features)
    value = fetch_run(reader, span, row, inside, j - 1, 1)[0].to(tl.float64)
    shift = fetch_run(reader, span, origin + row * 0, inside, j - 1, 1)[0].to(tl.float64)
    return tl.where(used & (j == 0), 1.0, value - shift)


@triton.jit(do_not_specialize=["n_blocks"])
def _tabulate(
    reader: Reader, out: Tables, n_blocks: tl.tensor, WIDTH: tl.constexpr, WHOLE: tl.constexpr
) -> None:
    """One program for each block of each step of rows. `reader` has the design, and a y without gaps."""
    block, step, k = tl.program_id(0) % n_blocks, tl.program_id(0) // n_blocks, tl.arange(0, 64)[None, :]
    span, t = locate(reader, step * 0, step >= 0), step * ROWS + tl.arange(0, ROWS)
    origin = find_row(reader, span, span.stop.to(tl.int32), WHOLE, ROWS, False).to(tl.int64)
    if tl.program_id(0) == 0:
        store_row(reader, span, origin, out.shift, WHOLE)
    _, _, weight, used, poison = read_tile(reader, span, t, t < span.stop, tl.arange(0, WHOLE))
    weight = or_nan(~poison, tl.where(used, weight.to(tl.float64), 0.0))
    root = tl.sqrt(weight)
    if block == 0:
        tl.store(out.roots + t, root)

    row, used, column = (
        t.to(tl.int64)[:, None],
        used[:, None],
        block * _COLUMNS + tl.arange(0, _COLUMNS)[None, :],
    )
    values = _shifted(reader, span, origin, row, used, column) * root[:, None]
    tl.store(out.columns + row * (n_blocks * _COLUMNS) + column, values)
    i, j = _pair(block * WIDTH + k)
    products = _shifted(reader, span, origin, row, used, i) * _shifted(reader, span, origin, row, used, j)
    products = tl.where(
        (i == reader.n_features + 1) & (j == 0), used.to(tl.float64), products * weight[:, None]
    )
    tl.store(out.products + (row * n_blocks + block) * WIDTH + k, products, mask=k < WIDTH)
    tl.store(out.totals + (step * n_blocks + block) * WIDTH + k, tl.sum(products, 0)[None, :], mask=k < WIDTH)


@triton.jit
def _find_shift(reader: Reader, span: Span, roots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An early value of each target from a used row, or 0; and whether a gap came up in the search."""
    shift, step, has_gaps = tl.where(span.stop > 0, -INFINITY, 0.0).to(reader.y.dtype.element_ty), 0, False
    while step < reader.n_rows:
        y, root = fetch_targets(reader, span, step), tl.load(roots + step + tl.arange(0, ROWS))[None, :]
        largest = tl.max(tl.where((y == y) & (root > 0), y, -INFINITY), 1)[:, None]
        shift = tl.where(shift == -INFINITY, largest, shift)
        has_gaps |= tl.max((y != y).to(tl.int32)) > 0
        step = tl.where(tl.min(shift) == -INFINITY, step + ROWS, reader.n_rows)
    return tl.where(shift == -INFINITY, 0.0, shift), has_gaps


@triton.jit
def _find_poison(reader: Reader, span: Span, roots: tl.tensor, suspected: tl.tensor) -> tl.tensor:
    """Squares that are not finite may also come from an overflow, or from a bad row that is not used."""
    found = tl.full(suspected.shape, 0, tl.int32)
    for step in range(0, tl.max(suspected.to(tl.int32)) * reader.n_rows, ROWS):
        y, root = fetch_targets(reader, span, step), tl.load(roots + step + tl.arange(0, ROWS))[None, :]
        poison = ((tl.abs(y) == INFINITY) & (root > 0)) | ((y == y) & ~(root < INFINITY))
        found |= tl.max(poison.to(tl.int32), 1)[:, None]
    return found > 0


@triton.jit
def _store(
    out: Moments,
    slot: tl.tensor,
    n_slots: tl.tensor,
    width: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    sums: tl.tensor,
    mask: tl.tensor,
    PACKED: tl.constexpr,
) -> None:
    """Entries (i, j) of the lower triangle."""
    if PACKED:
        tl.store(out.gram + (i * (i + 1) // 2 + j).to(tl.int64) * n_slots + slot, sums, mask=mask)
    else:
        tl.store(out.gram + slot * width * width + (i * width + j), sums, mask=mask)
        tl.store(out.gram + slot * width * width + (j * width + i), sums, mask=mask)


@triton.jit
def _shared_moments(
    reader: Reader,
    tables: Tables,
    out: Moments,
    first: tl.tensor,
    n_slots: tl.tensor,
    n_blocks: tl.tensor,
    TARGETS: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """Until one of a program's targets has a gap, their grams are the table's totals, and cost nothing."""
    block, pitch, d = tl.program_id(0) % n_blocks, n_blocks * (WIDE + NARROW), reader.n_features
    slot = (tl.program_id(0) // n_blocks).to(tl.int64) * TARGETS + tl.arange(0, TARGETS)[:, None]
    span = locate(reader, first + slot, slot < n_slots)
    shift, has_gaps = _find_shift(reader, span, tables.roots)
    design = (tables.roots, tables.columns + block * _COLUMNS, n_blocks * _COLUMNS)
    places: tl.tuple = (block * (WIDE + NARROW) + tl.arange(0, WIDE)[None, :],)
    if NARROW:
        places += (block * (WIDE + NARROW) + WIDE + tl.arange(0, NARROW)[None, :],)

    y_squares, by_y = tl.full((TARGETS, 1), 0.0, tl.float64), tl.full((TARGETS, _COLUMNS), 0.0, tl.float64)
    begin = 0
    while (begin < reader.n_rows) & ~has_gaps:
        end = tl.minimum(begin + _RUN_ROWS, reader.n_rows)
        run = sum_run(reader, span, shift, design, begin, end, _COLUMNS)
        has_gaps = tl.max((run[0] != run[0]).to(tl.int32)) > 0
        if ~has_gaps:
            y_squares, by_y, begin = y_squares + run[0], by_y + run[1], end
    grams: tl.tuple = ()
    for k in tl.static_range(len(places)):
        total = tl.full((ROWS, places[k].shape[1]), 0.0, tl.float64)
        for done in range(0, begin, ROWS * ROWS):
            steps = done // ROWS + tl.arange(0, ROWS)[:, None]
            total += tl.load(tables.totals + steps * pitch + places[k], mask=steps * ROWS < begin, other=0.0)
        grams += (tl.broadcast_to(tl.sum(total, 0)[None, :], (TARGETS, total.shape[1])),)

    squares = tl.full((TARGETS, ROWS), 0.0, tl.float64)
    for step in tl.range(begin, reader.n_rows, ROWS, num_stages=3):
        y, root = (
            fetch_targets(reader, span, step),
            tl.load(tables.roots + step + tl.arange(0, ROWS))[None, :],
        )
        z = (tl.where(y == y, y, shift).to(tl.float64) - shift.to(tl.float64)) * root
        squares, by_y = squares + z * z, add_products(z, design[1], design[2], step, by_y)
        used = tl.where(y == y, 1.0, 0.0).to(tl.float64)
        updated: tl.tuple = ()
        for k in tl.static_range(len(grams)):
            updated += (
                add_products(
                    used, tables.products + block * (WIDE + NARROW) + k * WIDE, pitch, step, grams[k]
                ),
            )
        grams = updated
    y_squares += tl.sum(squares, 1)[:, None]

    live, column = slot < n_slots, block * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    _store(out, slot, n_slots, d + 2, column * 0 + d + 1, column, by_y, live & (column <= d), PACKED)
    for k in tl.static_range(len(grams)):
        i, j = _pair(places[k])
        _store(out, slot, n_slots, d + 2, i, j, grams[k], live & (i <= d), PACKED)
        tl.store(out.n_obs + slot + i * 0, grams[k], mask=live & (i == d + 1) & (j == 0))
    if block == 0:
        _store(out, slot, n_slots, d + 2, slot * 0 + d + 1, d + 1, y_squares, live, PACKED)
        tl.store(out.y_shift + slot, shift, mask=live)
        tl.store(
            out.poisoned + slot, _find_poison(reader, span, tables.roots, ~(y_squares < INFINITY)), mask=live
        )


@triton.jit(do_not_specialize=["first", "n_slots"])
def _factor_packed(
    moments: Moments,
    shifts: tl.tensor,
    rule: RuleView,
    out: Solution,
    first: tl.tensor,
    n_slots: tl.tensor,
    D: tl.constexpr,
) -> None:
    """One thread for each item."""
    slot = lane_items(tl.program_id(0), 1, 32)[0]
    live, slot = slot < n_slots, tl.minimum(slot, n_slots - 1)
    gram: tl.tuple = ()
    shift: tl.tuple = ()
    squares: tl.tuple = ()
    for i in tl.static_range(D + 2):
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (tl.load(moments.gram + tl.cast(n_slots, tl.int64) * (i * (i + 1) // 2 + j) + slot),)
        gram += (entries,)
        if i > 0:
            shift += (tl.load(shifts + (i - 1) + slot * 0) if i <= D else tl.load(moments.y_shift + slot),)
            squares += (entries[i],)
    sums = Sums(shift, gram, squares, tl.load(moments.n_obs + slot), tl.load(moments.poisoned + slot) != 0)
    factor_columns(sums, rule, out, first + slot, live, first + slot)


def _tables_of(rows: Rows, n_blocks: int, width: int) -> Tables:
    device, d, n_steps = rows.device, rows.n_features, plan.ceil_div(rows.longest, ROWS.value)
    n, pitch = n_steps * ROWS.value, n_blocks * width
    shapes = (d + 1,), (n,), (n, n_blocks * _COLUMNS.value), (n, pitch), (n_steps, pitch)
    tables, first = Tables._make(allocate(shape, device) for shape in shapes), (0,) * (rows.y.ndim - 1)
    x, weights = rows.x[first], None if rows.weights is None else rows.weights[first]
    arguments = (
        reader_of(Rows(x, x[:, 0], weights, rows.longest)),
        tables,
        n_blocks,
        width,
        plan.power_above(d),
    )
    launch(_tabulate, n_steps * n_blocks, device, *arguments, warps=4, roomy=True)
    return tables


def solve_shared(rows: Rows, rule: RuleView, out: Solution) -> None:
    """Solve dense rows that share x and any weights. An infinity in an unused row calls for repair."""
    device, d, tiling = rows.device, rows.n_features, plan.shared(rows.n_features, gpu_of(rows.device))
    width, n_places = tiling.wide + tiling.narrow, (d + 2) * (d + 3) // 2
    n_blocks, packed = plan.ceil_div(n_places - d - 1, width), d <= plan.WIDEST_NARROW and out.basis is None
    tables, reader = _tables_of(rows, n_blocks, width), reader_of(rows._replace(weights=None))
    step = plan.SCRATCH_BYTES // (8 * n_places * WARP) * WARP if packed else plan.items_in_scratch(d)
    for first in range(0, rows.n_items, step):
        count = min(step, rows.n_items - first)
        gram = allocate((n_places, count) if packed else (count, d + 2, d + 2), device)
        moments = Moments(
            gram, *(allocate((count,), device, kind) for kind in (torch.float64, torch.int64, torch.bool))
        )
        arguments = (reader, tables, moments, first, count, n_blocks, *tiling[:-2], packed)
        n_programs = plan.ceil_div(count, tiling.targets) * n_blocks
        launch(_shared_moments, n_programs, device, *arguments, warps=tiling.warps, maxnreg=tiling.registers)
        if packed:
            operands = (moments, tables.shift, rule, out, first, count, d)
            launch(_factor_packed, plan.ceil_div(count, WARP), device, *operands, roomy=True)
        else:
            shift = torch.cat([tables.shift[:-1].expand(count, d), moments.y_shift[:, None]], 1)
            squares = gram.diagonal(0, 1, 2)[:, 1:].contiguous()
            fill_solution(Sums(shift, gram, squares, moments.n_obs, moments.poisoned), rule, out, first)
