"""Logistic, Poisson and robust fits. An item's rows are read once, and its steps run on a copy."""

import math

import numpy as np
from torch import Tensor

from ..math import reweighting
from ..records import Solution
from ..reweighted import Reweighting
from ..rows import Rows
from ..rules import RANK_DEFICIENT
from .lane_rules import REWEIGHTED, work_at
from .launch import addresses, inline, kernel, parallel_for, scratch
from .reader import PITCH, TILE_ROWS, Reader, Span, locate, read_tile, reader_of, row_at
from .simd import Pointer, advance, keep_loops, load, pointer, splat, store, where

_COLUMNS, _LANES = 8, 16
_TARGET, _WEIGHT, _LINEAR, _FIRST_COLUMN = (
    reweighting.TARGET,
    reweighting.WEIGHT,
    reweighting.LINEAR,
    reweighting.COLUMNS,
)


@inline
def _copy_rows(
    reader: Reader, span: Span, shift: Pointer, tile: Pointer, target: Pointer, pitch: int, first_slope: int
) -> None:
    keep_loops()
    d, zero = reader.n_features, splat(0.0, _COLUMNS)
    for position in range(span.start, span.stop, TILE_ROWS):
        count, own = min(TILE_ROWS, span.stop - position), advance(target, position - span.start)
        read_tile(reader, span, position, count, shift, tile)
        for t in range(count if reader.weights else 0):
            tile[t] *= span.weights[row_at(reader, position + t) * reader.weight_row]
        for t in range(0, count, _COLUMNS):
            weight = load(tile, t, zero)
            store(own, _WEIGHT * pitch + t, where(weight > 0.0, weight, 0.0))
            store(own, _TARGET * pitch + t, load(tile, (d + 1) * PITCH + t, zero))
            store(own, _LINEAR * pitch + t, zero)
            for j in range(d):
                store(
                    own, (_FIRST_COLUMN + first_slope + j) * pitch + t, load(tile, (j + 1) * PITCH + t, zero)
                )


@inline
def _small_pitch(p: int) -> int:
    return (2 * p + _COLUMNS) // _COLUMNS * _COLUMNS


@kernel
def _reweighted(
    reader: Reader, offsets: Reader, first: int, last: int, job: Reweighting, out: Solution, space: int
) -> None:
    keep_loops()
    d, first_slope = reader.n_features, 0 if out.has_constant else 1
    p, tile = d + first_slope, pointer(space, 0.0)
    shift, space = advance(tile, (d + 2) * PITCH), space + 8 * ((d + 2) * PITCH + _small_pitch(p + 1))
    small = work_at(space, p, _small_pitch(p), splat(0.0, _COLUMNS))
    space += 8 * REWEIGHTED.n_equation_runs(p) * small.pitch
    for item in range(first, last):
        status = pointer(out.status, np.int8(0))[item]
        if status > RANK_DEFICIENT:
            continue
        span = locate(reader, item)
        n_rows = span.stop - span.start
        work = work_at(space, p, (n_rows + d) // _LANES * _LANES + _LANES + _COLUMNS, splat(0.0, _LANES))
        for j in range(d + 1):
            shift[j] = pointer(out.centre, 0.0)[item * (d + 1) + j] if j < d else 0.0
        _copy_rows(reader, span, shift, tile, work.space, work.pitch, first_slope)
        source = locate(offsets, item).y
        for t in range(n_rows if offsets.y else 0):
            work.space[_LINEAR * work.pitch + t] = source[row_at(offsets, span.start + t) * offsets.y_row]
        params, root = (
            advance(pointer(out.params, 0.0), item * p),
            advance(pointer(out.root, 0.0), item * p * p),
        )
        n_obs, rank = pointer(out.n_obs, 0)[item], pointer(out.rank, np.int32(0))[item]
        ridge, settings = pointer(job.ridge, 0.0)[item] if job.ridge else 0.0, pointer(job.settings, 0.0)
        found, norm, r2, n_steps, scale, error_scale = REWEIGHTED.refit(
            work,
            small,
            n_rows,
            first_slope,
            params,
            root,
            status * 1.0,
            n_obs * 1.0,
            rank * 1.0,
            ridge,
            job.loss,
            job.most_steps,
            job.has_root,
            settings,
        )
        pointer(out.status, np.int8(0))[item], pointer(job.n_iter, 0)[item] = int(found), n_steps
        pointer(out.residual_norm, 0.0)[item], pointer(out.r2, 0.0)[item] = norm, r2
        pointer(job.scale, 0.0)[item], pointer(job.error_scale, 0.0)[item] = scale, error_scale
        if math.isnan(norm):
            pointer(out.rank, np.int32(0))[item] = 0


def reweight(rows: Rows, offsets: Tensor | None, job: Reweighting, solution: Solution) -> None:
    """Turn a least-squares `solution` that has its root and centre into that under `job.loss`, in place.

    `offsets`, float64 and shaped like y, are added to the linear predictor. Failed items are skipped.
    """
    reader, d = reader_of(rows), rows.n_features
    extra = (
        reader._replace(y=0, y_like=np.float64(0)) if offsets is None else reader_of(rows._replace(y=offsets))
    )
    n_values = (d + 2) * PITCH + (reweighting.n_equation_runs(d + 1) + 1) * (2 * d + 4 + _COLUMNS)
    n_values += (_FIRST_COLUMN + d + 1) * (rows.longest + d + 2 * _LANES)
    operands = addresses(job), addresses(solution)

    def task(first: int, last: int) -> None:
        space = scratch(n_values)
        _reweighted(reader, extra, first, last, *operands, space.address)

    typical = rows.longest if rows.starts is None else rows.y.shape[-1] / max(1, rows.n_items)
    cost = 8 * (500 + typical * (d + 4) * (1 + d / 8))
    parallel_for(task, rows.n_items, cost, max(1, int(1e9 / cost)))
