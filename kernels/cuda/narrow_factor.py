"""The root-free Cholesky factorisation of few features, with each item whole in one thread's registers."""

import triton
import triton.language as tl

from ..records import Solution, Sums
from .lanes import lane_items
from .rank import (
    RuleView,
    column_of,
    column_scales,
    conclude,
    judge_pivot,
    matrix_entry,
    or_nan,
    store_outcome,
    totals_of,
)


@triton.jit
def _eliminate(rows: tl.tuple, J: tl.constexpr, kept: tl.tensor, reciprocal: tl.tensor) -> tl.tuple:
    """Take `rows[0]`, which is row J of the matrix, out of the others, and return those.

    Left of column J a row holds the inverse of L, and from there to the diagonal what is left to factor.
    """
    others: tl.tuple = ()
    for i in tl.static_range(1, len(rows)):
        multiplier = tl.where(kept, rows[i][J] * reciprocal, 0.0)
        entries: tl.tuple = ()
        for k in tl.static_range(J):
            entries += (rows[i][k] - multiplier * rows[0][k],)
        entries += (0.0 - multiplier,)
        for k in tl.static_range(1, i + 1):
            entries += (rows[i][J + k] - multiplier * rows[k][J],)
        others += (entries,)
    return others


@triton.jit
def _store_basis_row(
    out: Solution, item: tl.tensor, mask: tl.tensor, row: tl.tuple, pivot: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """`row` runs from the column after the constant's to the diagonal, whose entry is not read."""
    tl.store(out.pivots + item * WIDTH + len(row), pivot, mask=mask)
    places = out.basis + (item * WIDTH + len(row)) * WIDTH
    for k in tl.static_range(WIDTH):
        if k > 0 and k < len(row):
            tl.store(places + k, row[k - 1], mask=mask)
        else:
            tl.store(places + k, 1.0 if k == len(row) else 0.0, mask=mask)


@triton.jit
def factor_columns(sums: Sums, rule: RuleView, out: Solution, item: tl.tensor, writes: tl.tensor) -> None:
    """Solve `sums`, tuples as `sum_columns` gives them, into `out[item]` where `writes` is true."""
    D: tl.constexpr = len(sums.shift) - 1
    gram = sums.gram
    totals = totals_of(rule, item, writes, gram[0][0], sums.n_obs, sums.poisoned)
    columns: tl.tuple = ()
    means: tl.tuple = ()
    scales: tl.tuple = ()
    rows: tl.tuple = ()
    flagged = item < 0
    for i in tl.static_range(D + 1):
        columns += (column_of(totals, sums.shift[i], gram[i + 1][0]),)
        means += (columns[i][2],)
        scales += (
            column_scales(
                rule,
                totals,
                sums.shift[i],
                columns[i],
                gram[i + 1][i + 1],
                sums.squares[i],
                gram[D + 1][i + 1],
            ),
        )
        flagged |= scales[i][2]
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (matrix_entry(rule, totals, gram[i + 1][j + 1], columns[i], columns[j]),)
        rows += (entries,)
    if out.basis is not None:
        constant = tl.where(rule.intercept, totals.weight, 0.0)
        _store_basis_row(out, item, writes, (), constant, D + 2)
        for i in tl.static_range(D + 1):
            tl.store(out.centre + item * (D + 1) + i, tl.where(constant != 0, means[i], 0.0), mask=writes)

    tss, has_intercept = rows[D][D], tl.cast(rule.intercept, tl.int32)
    rank = tl.full(item.shape, 0, tl.int32) + has_intercept
    known: tl.tuple = ()
    for j in tl.static_range(D + 1):
        noise, scale, _ = scales[j]
        for k in tl.static_range(j):
            noise += tl.abs(rows[0][k]) * scales[k][0]
            scale += rows[0][k] * rows[0][k] * scales[k][1]
        if j < D:
            pivot, kept, doubtful = judge_pivot(rule, totals, rows[0][j], noise * noise, scale, rank)
            flagged |= doubtful
            rank += kept.to(tl.int32)
            known += (kept,)
            if out.basis is not None:
                _store_basis_row(out, item, writes, rows[0], tl.where(kept, pivot, 0.0), D + 2)
            rows = _eliminate(rows, j, kept, 1.0 / pivot)

    negated = rows[0]  # the coefficients, negated, then y's pivot
    intercept, coef_squares = means[D], tl.full(item.shape, 0.0, tl.float64)
    for k in tl.static_range(D):
        intercept += negated[k] * means[k]
        coef_squares += negated[k] * negated[k]
    target = (negated[D], noise * noise, scale, tss, scales[D][1])
    outcome = conclude(rule, totals, target, coef_squares, rank, flagged, D + has_intercept)
    store_outcome(out, item, writes, totals, outcome)
    params = out.params + item * (D + has_intercept)
    tl.store(params, or_nan(outcome[1], intercept), mask=writes & rule.intercept)
    for k in tl.static_range(D):
        tl.store(params + has_intercept + k, or_nan(outcome[1] & known[k], 0.0 - negated[k]), mask=writes)
    if out.basis is not None:
        _store_basis_row(out, item, writes, negated, outcome[5], D + 2)


@triton.jit(do_not_specialize=["n_items"])
def narrow_factor(sums: Sums, rule: RuleView, out: Solution, n_items: tl.tensor, D: tl.constexpr) -> None:
    item = lane_items(tl.program_id(0), 1, 32)[0]
    source = tl.minimum(item, n_items - 1)
    shift: tl.tuple = ()
    squares: tl.tuple = ()
    gram: tl.tuple = ()
    for i in tl.static_range(D + 1):
        shift += (tl.load(sums.shift + source * (D + 1) + i),)
        squares += (tl.load(sums.squares + source * (D + 1) + i),)
    for i in tl.static_range(D + 2):
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (tl.load(sums.gram + source * ((D + 2) * (D + 2)) + (i * (D + 2) + j)),)
        gram += (entries,)
    loaded = Sums(shift, gram, squares, tl.load(sums.n_obs + source), tl.load(sums.poisoned + source) != 0)
    factor_columns(loaded, rule, out, item, item < n_items)
