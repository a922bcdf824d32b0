"""Each row's prediction or residual under fitted parameters."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..predictions import ANSWERED, Predictors
from ..rows import Rows
from .launch import address, inline, kernel, parallel_for, scratch
from .reader import BLOCK, LIKE, TILE_ROWS, Reader, locate, reader_of, row_at
from .simd import (
    Pointer,
    advance,
    fma,
    gather,
    keep_loops,
    load,
    load_pairs,
    pointer,
    prefetch,
    splat,
    store,
    totals,
)

_PIECE_ROWS = 1 << 15  # long items are cut, so that every core has work
_CYCLES_AT_ONCE = 1 << 28  # Ctrl-C is heard between tasks
_ROWS_AHEAD = 16


class Request(NamedTuple):
    """`Predictors` and the output, as addresses; 0 for none."""

    params: int
    status: int
    owners: int
    n_params: int
    out: int
    like: Any
    predicts: bool
    n_pieces: int  # of each item


@inline
def _locate_fit(request: Request, fit: int, d: int) -> tuple[Pointer, float, float]:
    """A fit's slopes, what a NaN among them stands for, and its constant."""
    status = pointer(request.status, np.int8(0))[fit] if request.status else 0
    absent = 0.0 if (ANSWERED >> status) & 1 else math.nan
    own = advance(pointer(request.params, 0.0), fit * request.n_params)
    return advance(own, request.n_params - d), absent, _or(own[0], absent) if request.n_params > d else absent


@inline
def _or(param: float, absent: float) -> float:
    return param if param == param else absent


@kernel
def _row_residuals(reader: Reader, request: Request, first: int, last: int, _: int) -> None:
    """Dense items of one row each, along one axis."""
    keep_loops()
    d, x_step, y_step = reader.n_features, reader.levels[0, 1], reader.levels[0, 2]
    x, y, out = (
        pointer(reader.x, reader.x_like),
        pointer(reader.y, reader.y_like),
        pointer(request.out, request.like),
    )
    owners = pointer(request.owners, 0)
    for item in range(first, last):
        fit, value = item, math.nan
        if request.owners:
            fit = owners[item]
            prefetch(
                pointer(request.params, 0.0), owners[min(item + _ROWS_AHEAD, last - 1)] * request.n_params + 1
            )
        if fit >= 0:
            slopes, absent, value = _locate_fit(request, fit, d)
            for j in range(d):
                value += _or(slopes[j], absent) * x[item * x_step + j * reader.x_column]
        out[item] = value if request.predicts else y[item * y_step] - value


@inline
def _predict_tile(reader: Reader, x: Pointer, count: int, factors: Pointer, tile: Pointer) -> None:
    """Whole blocks of rows. Columns that lie side by side are read along the row, the rest down it."""
    keep_loops()
    d, step, zero, constant = reader.n_features, reader.x_row, splat(0.0, BLOCK), splat(factors[0], BLOCK)
    done = d - d % BLOCK if reader.x_column == 1 else 0
    if d == 2 and step == 2 and reader.x_column == 1:
        left, right = factors[1], factors[2]
        for t in range(0, count, BLOCK):
            a, b = load_pairs(x, 2 * t, zero)
            store(tile, t, fma(b, right, fma(a, left, constant)))
        return
    for t in range(0, count, BLOCK):
        a, b, c, e, rows = zero, zero, zero, zero, advance(x, t * step)
        for j in range(0, done, BLOCK):
            slopes = load(factors, 1 + j, zero)
            prefetch(rows, 16 * step + BLOCK * j)
            a, b = fma(load(rows, j, zero), slopes, a), fma(load(rows, step + j, zero), slopes, b)
            c, e = (
                fma(load(rows, 2 * step + j, zero), slopes, c),
                fma(load(rows, 3 * step + j, zero), slopes, e),
            )
        store(tile, t, constant + totals(a, b, c, e) if done else constant)
    for j in range(done, d):
        column, slope = advance(x, j * reader.x_column), factors[1 + j]
        for t in range(0, count, BLOCK):
            values = load(column, t, zero) if step == 1 else gather(column, t * step, step, zero)
            store(tile, t, fma(values, slope, load(tile, t, zero)))


@kernel
def _residuals(reader: Reader, request: Request, first: int, last: int, space: int) -> None:
    keep_loops()
    d, tile, zero = reader.n_features, pointer(space, 0.0), splat(0.0, BLOCK)
    factors = advance(tile, TILE_ROWS)
    item, piece = first // request.n_pieces, first % request.n_pieces
    for _ in range(first, last):
        span = locate(reader, item)
        fit, factors[0] = pointer(request.owners, 0)[item] if request.owners else item, math.nan
        if fit >= 0:
            slopes, absent, factors[0] = _locate_fit(request, fit, d)
            for j in range(d):
                factors[1 + j] = _or(slopes[j], absent)
        out, start = (
            advance(pointer(request.out, request.like), span.output),
            span.start + piece * _PIECE_ROWS,
        )
        stop = min(start + _PIECE_ROWS, span.stop)
        tail = start if reader.row_index else stop - max(0, stop - start) % BLOCK
        for row in range(start, tail, TILE_ROWS):
            count = min(TILE_ROWS, tail - row)
            _predict_tile(reader, advance(span.x, row * reader.x_row), count, factors, tile)
            y, step = advance(span.y, row * reader.y_row), reader.y_row
            for t in range(0, count, BLOCK):
                values = load(tile, t, zero)
                if not request.predicts:
                    values = (load(y, t, zero) if step == 1 else gather(y, t * step, step, zero)) - values
                store(out, row + t, values)
        for position in range(tail, stop):
            row, value = row_at(reader, position), factors[0]
            for j in range(d):
                value += factors[1 + j] * span.x[row * reader.x_row + j * reader.x_column]
            out[row] = value if request.predicts else span.y[row * reader.y_row] - value
        item, piece = (item + 1, 0) if piece + 1 == request.n_pieces else (item, piece + 1)


def residuals(rows: Rows, fits: Predictors, out: Tensor, predicts: bool = False) -> None:
    """Write `y - params @ (1, x)`, taken in float64, for each row of each item. Weights play no part.

    `out` is contiguous, float32 or float64, and laid out like `rows.y`. If it `predicts`, it gets
    `params @ (1, x)`, and y is not read.
    """
    reader, n_pieces = reader_of(rows), max(1, -(-rows.longest // _PIECE_ROWS))
    addresses = address(fits.params), address(fits.status), address(fits.owners)
    request = Request(*addresses, fits.params.shape[-1], address(out), LIKE[out.dtype], predicts, n_pieces)
    in_a_line = (
        rows.starts is None and rows.problems is None and rows.index is None and len(reader.levels) == 1
    )
    run = _row_residuals if in_a_line and reader.n_rows == 1 else _residuals

    def task(first: int, last: int) -> None:
        space = scratch(TILE_ROWS + reader.n_features + 1)
        run(reader, request, first, last, space.address)

    cost = 30 + min(rows.longest, _PIECE_ROWS) * (reader.n_features + 2) // 2
    parallel_for(task, rows.n_items * n_pieces, cost, max(1, _CYCLES_AT_ONCE // cost))
