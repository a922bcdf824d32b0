"""The root-free Cholesky factorisation of few features, with each item whole in one thread's registers."""

import triton
import triton.language as tl

from ..records import RuleView, Solution, Sums
from .lanes import store_run
from .rank import (
    ARITHMETIC_EPS,
    INEXACT,
    Totals,
    about_means,
    about_zero,
    column_of,
    column_scales,
    conclude,
    find_constant,
    judge_pivot,
    store_outcome,
    totals_of,
)
from .rules import RANK, or_nan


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
def _pass_over(rows: tl.tuple, J: tl.constexpr) -> tl.tuple:
    """`_eliminate` for a column that no item keeps."""
    others: tl.tuple = ()
    for i in tl.static_range(1, len(rows)):
        zero = (tl.full(rows[i][J].shape, 0.0, tl.float64),)
        others += (rows[i][:J] + zero + rows[i][J + 1 :],)
    return others


@triton.jit
def _uncentred(totals: Totals, rows: tl.tuple, columns: tl.tuple) -> tl.tuple:
    raw: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (about_zero(totals, rows[i][j], columns[i], columns[j]),)
        raw += (entries,)
    return raw


@triton.jit
def factor_columns(
    sums: Sums, rule: RuleView, out: Solution, item: tl.tensor, writes: tl.tensor, owner: tl.tensor
) -> tl.tensor:
    """Solve `sums`, tuples as `sum_columns` gives them, into `out[item]` where `writes` is true.

    The ridge is that of `owner`, and the factor is not kept. Returns the status.
    """
    D: tl.constexpr = len(sums.shift) - 1
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0  # the place of the first coefficient
    P: tl.constexpr = D + FIRST
    gram, zero = sums.gram, tl.full(item.shape, 0.0, tl.float64)
    totals = totals_of(rule, owner, writes, gram[0][0], sums.n_obs, sums.poisoned)
    columns: tl.tuple = ()
    scales: tl.tuple = ()
    rows: tl.tuple = ()
    flagged = item < 0
    for i in tl.static_range(D + 1):
        columns += (column_of(totals, sums.shift[i], gram[i + 1][0]),)
        scales += (
            column_scales(
                rule,
                totals,
                i,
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
            entries += (about_means(gram[i + 1][j + 1], columns[i], columns[j]),)
        rows += (entries,)
    # Left alone, the compiler puts work off and spills its inputs. This store and the branches pin it down.
    tl.store(out.status + item, flagged, mask=writes)
    if out.root is not None:
        if FIRST:
            store_run(out.root + item * (P * P), (1.0 / tl.sqrt(totals.weight),) + (zero,) * D, writes)
        norms: tl.tuple = ()
        for i in tl.static_range(D + 1):
            norms += (scales[i][3],)
        if out.centre is not None:
            store_run(out.centre + item * (D + 1), norms, writes)  # for now, to free their registers
    tss, explained = rows[D][D], zero
    if ~rule.intercept:
        rows = _uncentred(totals, rows, columns)

    moment, rank = rows[D][D], tl.full(item.shape, FIRST, tl.int32)
    known: tl.tuple = ()
    for j in tl.static_range(D + 1):
        noise, scale = scales[j][:2]
        for k in tl.static_range(j):
            noise += tl.abs(rows[0][k]) * scales[k][0]
            scale += rows[0][k] * rows[0][k] * scales[k][1]
        if j < D:
            pivot, kept, doubtful = judge_pivot(rule, totals, rows[0][j], noise * noise, scale, rank)
            flagged |= doubtful
            rank += kept.to(tl.int32)
            known += (kept,)
            mean = columns[j][2]
            for k in tl.static_range(j):
                mean += rows[0][k] * columns[k][2]
            if not FIRST:
                explained += RANK.share_of_constant(
                    totals.weight, mean, tl.where(kept, 1.0 / pivot, 0.0), scale
                )
            if out.root is not None:
                unit = tl.where(kept, 1.0 / tl.sqrt(pivot), 0.0)
                own = out.root + (item * P + (j + FIRST)) * P + FIRST
                if FIRST:
                    tl.store(own - 1, 0.0 - unit * mean, mask=writes)
                for k in tl.static_range(j):  # one by one, since a tile would take 32 more registers
                    tl.store(own + k, unit * rows[0][k], mask=writes)
                tl.store(own + j, unit, mask=writes)
                for later in range(j + 1, D):
                    tl.store(own + later, zero, mask=writes)
            others = _pass_over(rows, j)
            if tl.max(kept.to(tl.int32)) > 0:
                others = _eliminate(rows, j, kept, 1.0 / pivot)
            rows = others

    negated = rows[0]  # the coefficients, negated, then y's pivot
    intercept, coef_squares = columns[D][2], tl.full(item.shape, 0.0, tl.float64)
    for k in tl.static_range(D):
        intercept += negated[k] * columns[k][2]
        coef_squares += negated[k] * negated[k]
    if out.has_constant is None:
        tss = moment
    else:
        tss = tl.where(find_constant(rule, out, item, writes, explained), tss, moment)
    target = (negated[D], noise * noise, scale, moment, scales[D][1], tss)
    outcome = conclude(rule, totals, target, coef_squares, rank, flagged, P)
    params = (or_nan(outcome[1], intercept),) * FIRST
    for k in tl.static_range(D):
        params += (or_nan(outcome[1] & known[k], 0.0 - negated[k]),)
    store_run(out.params + item * P, params, writes)
    if out.rounded is not None:
        store_run(out.rounded + item * P, params, writes)
    if out.root is not None and out.centre is None:
        terms = norms[D]
        for k in tl.static_range(D):
            terms += tl.abs(negated[k]) * norms[k]
        tl.store(out.rounding + item, terms * ARITHMETIC_EPS, mask=writes)
    if out.centre is not None:
        centre, wanted = out.centre + item * (D + 1), writes
        if out.root is None:
            wanted = writes & (outcome[0] >= INEXACT)
        else:
            tl.debug_barrier()
            terms = tl.load(centre + D, mask=writes, other=0.0)
            for k in tl.static_range(D):
                terms += tl.abs(negated[k]) * tl.load(centre + k, mask=writes, other=0.0)
            tl.store(out.rounding + item, terms * ARITHMETIC_EPS, mask=writes)
            tl.debug_barrier()
        means: tl.tuple = ()
        for k in tl.static_range(D + 1):
            means += (columns[k][2] if FIRST else zero,)
        if out.root is not None or tl.max(wanted.to(tl.int32)) > 0:
            store_run(centre, means, wanted)
    store_outcome(rule, out, item, writes, totals.n_obs, outcome)
    return outcome[0]
