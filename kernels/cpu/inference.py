"""Standard errors and tests, for several items at once in vector lanes."""

import numpy as np
import torch

from ..math.student import NORMAL
from ..records import Estimated, Tests
from .launch import addresses, inline, kernel, parallel_for
from .rules import INFERENCE, RANK, STUDENT
from .simd import (
    Pointer,
    Vector,
    advance,
    exp,
    fma,
    gather,
    keep_loops,
    lane,
    pointer,
    splat,
    sqrt,
    where,
    with_lane,
)

_LANES = 8


@inline
def _column_norm(column: Pointer, p: int, apart: int, zero: Vector) -> Vector:
    """Squares overflow and vanish sooner than norms, so the entries are scaled first."""
    keep_loops()
    peak = squares = zero
    for j in range(p):
        peak = RANK.larger(abs(gather(column, j * p, apart, zero)), peak)
    unit = where(peak > 0.0, 1.0 / peak, 0.0)
    for j in range(p):
        entry = gather(column, j * p, apart, zero) * unit
        squares = fma(entry, entry, squares)
    return sqrt(squares) * peak


@inline
def _write(target: int, is_wide: bool, place: int, apart: int, values: Vector) -> None:
    for k in range(_LANES if target and is_wide else 0):
        pointer(target, 0.0)[place + k * apart] = lane(values, k)
    for k in range(_LANES if target and not is_wide else 0):
        pointer(target, np.float32(0))[place + k * apart] = lane(values, k)


@kernel
def _t_tests(
    first: int, last: int, p: int, given: Estimated, counts_rows: bool, out: Tests, is_wide: bool
) -> None:
    keep_loops()
    zero = splat(0.0, _LANES)
    # The last run overlaps the one before it. Fewer items than lanes go one by one, in every lane.
    step = 1 if last - first >= _LANES else 0
    for start in range(first, last, _LANES if step else 1):
        item, count, rank = min(start, last - _LANES) if step else start, zero, zero
        for k in range(_LANES):
            own = item + k * step
            count = with_lane(
                count, k, pointer(given.count, 0)[own] if counts_rows else pointer(given.count, 0.0)[own]
            )
            rank = with_lane(rank, k, pointer(given.rank, np.int32(0))[own])
        freedom, norm = (
            INFERENCE.residual_freedom(count, rank),
            gather(pointer(given.residual_norm, 0.0), item, step, zero),
        )
        tail_freedom = zero + NORMAL if given.ratio else freedom
        if given.n_clusters:
            tail_freedom = gather(pointer(given.n_clusters, 0), item, step, zero) - 1.0
        gammas = STUDENT.gamma_ratio(tail_freedom) if out.pvalue or out.log_pvalue else zero
        for k in range(p):
            place, apart = item * p + k, step * p
            estimate = gather(pointer(given.params, 0.0), place, apart, zero)
            unit_error = _column_norm(advance(pointer(given.root, 0.0), item * p * p + k), p, apart * p, zero)
            ratio = (
                gather(pointer(given.ratio, 0.0), place * p + k, apart * p, zero)
                if given.ratio
                else zero + 1.0
            )
            error = INFERENCE.standard_error(estimate, unit_error, ratio, norm, freedom)
            _write(out.stderr, is_wide, place, apart, error)
            if out.tvalue or out.pvalue or out.log_pvalue:
                rounding = gather(pointer(given.rounding, 0.0), item, step, zero)
                t = INFERENCE.t_value(estimate, error, unit_error, rounding, freedom)
                _write(out.tvalue, is_wide, place, apart, t)
                if out.pvalue or out.log_pvalue:
                    log_tail = STUDENT.log_tail(t, tail_freedom, gammas)
                    _write(out.log_pvalue, True, place, apart, log_tail)
                    _write(out.pvalue, True, place, apart, exp(log_tail))


def t_tests(given: Estimated, out: Tests) -> None:
    """Fill the fields that `out` has. Robust errors without clusters take the normal distribution."""
    (n_items, p), narrow = given.params.shape, out.tvalue if out.stderr is None else out.stderr
    counts_rows, is_wide = given.count.dtype == torch.int64, narrow is None or narrow.dtype == torch.float64
    operands = p, addresses(given), counts_rows, addresses(out), is_wide
    parallel_for(
        lambda first, last: _t_tests(first, last, *operands),
        n_items,
        p * (2 * p + (20 if narrow is not None else 200)),
    )
