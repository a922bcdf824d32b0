"""Logistic, Poisson and robust fits. An item's steps run on a copy of its rows, or of a tile of them."""

import math

import numpy as np
import torch
from torch import Tensor

from ..math import reweighted
from ..math.lanes import Item, Work
from ..math.reweighting import COLUMNS, OFFSET, TARGET, WEIGHT, n_equation_runs
from ..records import CPU, Solution
from ..reweighted import Loss, Steps
from ..rows import Rows
from ..rules import RANK_DEFICIENT
from .lane_rules import Space, bound, work_at
from .launch import address, addresses, inline, kernel, parallel_for, scratch
from .reader import PITCH, TILE_ROWS, Reader, Span, locate, read_tile, reader_of, row_at
from .simd import Pointer, advance, keep_loops, load, pointer, splat, store, where

_COLUMNS, _LANES = 8, 16
_COPIED_BYTES = 1 << 28  # of all threads


@inline
def _copy_rows(
    source: tuple[Reader, Span, Reader, Pointer, Pointer, Pointer],
    work: Work,
    start: int,
    stop: int,
    origin: int,
) -> None:
    keep_loops()
    reader, span, offsets, own_offsets, shift, tile = source
    d, zero, pitch = reader.n_features, splat(0.0, _COLUMNS), work.pitch
    count, position, own = stop - start, span.start + start, advance(work.space, origin)
    if count > 0:  # a tile may hold only the rows of a ridge
        read_tile(reader, span, position, count, shift, tile)
        for t in range(count if reader.weights else 0):
            tile[t] *= span.weights[row_at(reader, position + t) * reader.weight_row]
        for t in range(0, count, _COLUMNS):
            weight = load(tile, t, zero)
            store(own, WEIGHT * pitch + t, where(weight > 0.0, weight, 0.0))
            store(own, TARGET * pitch + t, load(tile, (d + 1) * PITCH + t, zero))
            store(own, OFFSET * pitch + t, zero)
            for j in range(d):
                store(own, (COLUMNS + work.d - d + j) * pitch + t, load(tile, (j + 1) * PITCH + t, zero))
        for t in range(count if offsets.y else 0):
            own[OFFSET * pitch + t] = own_offsets[row_at(offsets, position + t) * offsets.y_row]


_RULES, _n_equation_runs = bound(copy_rows=_copy_rows)(reweighted), inline(n_equation_runs)


@inline
def _pitch(length: int) -> int:
    """An odd number of cache lines."""
    return (length + _LANES - 1) // _LANES * _LANES + _LANES + _COLUMNS


@kernel
def _reweighted(
    reader: Reader,
    offsets: Reader,
    first: int,
    last: int,
    options: tuple[int, int, bool, bool],
    settings: tuple[float, float] | None,
    ridges: int,
    out: Solution,
    steps: Steps,
    space: int,
    room: int,
) -> None:
    """`room` is how many rows a copy may have."""
    keep_loops()
    kind, most_steps, has_root, is_rebased = options
    d, first_slope = reader.n_features, 0 if out.has_constant else 1
    p, tile = d + first_slope, pointer(space, 0.0)
    shift, padded = advance(tile, (d + 2) * PITCH), (2 * p + _COLUMNS) // _COLUMNS * _COLUMNS
    vectors, space = Space(advance(shift, padded), 0.0), space + 8 * ((d + 2) * PITCH + 3 * padded)
    small = work_at(space, p, padded, splat(0.0, _COLUMNS))
    space += 8 * _n_equation_runs(p) * padded
    for number in range(first, last):
        status = pointer(out.status, np.int8(0))[number]
        if status > RANK_DEFICIENT:
            pointer(steps.n_iter, 0)[number], pointer(steps.scale, 0.0)[number] = 0, math.nan
            pointer(steps.error_scale, 0.0)[number] = 0.0
            continue
        span, ridge = locate(reader, number), pointer(ridges, 0.0)[number] if ridges else 0.0
        n_rows = span.stop - span.start
        length = n_rows + d if ridge > 0.0 else n_rows
        work = work_at(space, p, _pitch(length if length <= room else TILE_ROWS), splat(0.0, _LANES))
        for j in range(d + 1):
            shift[j] = pointer(out.centre, 0.0)[number * (d + 1) + j] if j < d else 0.0
        params = advance(pointer(out.params, 0.0), number * p)
        item = Item(
            *(length, TILE_ROWS, 0.0, splat(0.0, _LANES), True, first_slope, ridge),
            *(advance(pointer(out.root, 0.0), number * p * p), n_rows),
            *(
                (reader, span, offsets, locate(offsets, number).y, shift, tile),
                work,
                small,
                settings is not None,
            ),
        )
        fitted = (
            status * 1.0,
            pointer(out.n_obs, 0)[number] * 1.0,
            pointer(out.rank, np.int32(0))[number] * 1.0,
        )
        answer, (found, norm, r2, n_steps, scale, error_scale) = _RULES.refit(
            item, vectors, p, params, fitted, kind, most_steps, has_root, is_rebased, settings
        )
        for j in range(p):
            params[j] = answer.start[j]
        pointer(out.status, np.int8(0))[number], pointer(steps.n_iter, 0)[number] = int(found), int(n_steps)
        pointer(out.residual_norm, 0.0)[number], pointer(out.r2, 0.0)[number] = norm, r2
        pointer(steps.scale, 0.0)[number], pointer(steps.error_scale, 0.0)[number] = scale, error_scale
        if math.isnan(norm):
            pointer(out.rank, np.int32(0))[number] = 0


def reweight(
    rows: Rows, offsets: Tensor | None, loss: Loss, ridge: Tensor | None, solution: Solution, is_rebased: bool
) -> Steps:
    """Turn a least-squares `solution` that has its root and centre into that under the `loss`, in place.

    `offsets`, float64 and shaped like y, are added to the linear predictor. Failed items stay so. If it
    `is_rebased`, the solution left out rows that count.
    """
    reader, d = reader_of(rows), rows.n_features
    extra = (
        reader._replace(y=0, y_like=np.float64(0)) if offsets is None else reader_of(rows._replace(y=offsets))
    )
    n_copies, n_runs = max(1, min(rows.n_items, torch.get_num_threads())), COLUMNS + d + 1
    room = max(TILE_ROWS, min(rows.longest + d, _COPIED_BYTES // (8 * n_copies * n_runs)))
    n_values = (d + 2) * PITCH + (n_equation_runs(d + 1) + 3) * (2 * d + 2 + _COLUMNS)
    n_values += n_runs * (room + 3 * _LANES)
    steps = Steps.empty(rows.n_items, CPU)
    operands = (*loss[:3], is_rebased), loss.settings, address(ridge), addresses(solution), addresses(steps)

    def task(first: int, last: int) -> None:
        space = scratch(n_values)
        _reweighted(reader, extra, first, last, *operands, space.address, room)

    typical = rows.longest if rows.starts is None else rows.y.shape[-1] / max(1, rows.n_items)
    cost = 8 * (500 + typical * (d + 4) * (1 + d / 8))
    parallel_for(task, rows.n_items, cost, max(1, int(1e9 / cost)))
    return steps
