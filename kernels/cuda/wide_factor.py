"""The root-free Cholesky factorisation of any width: left-looking, a few rows at a time, through scratch.

Finished row k holds row k of the inverse of L up to the diagonal, and L's column k times its pivot
beyond, so one update of a later row serves both. A row is a tile (threads, DEPTH), and lane l of an
item has its columns l, l + LANES and so on. All that belongs to a whole item is repeated in its lanes.
"""

import triton
import triton.language as tl

from ..records import RuleView, Solution, Sums
from .lanes import lane_items, lane_sum
from .rank import (
    ARITHMETIC_EPS,
    Totals,
    about_means,
    about_zero,
    column_of,
    column_scales,
    conclude,
    find_constant,
    judge_pivot,
    store_outcome,
    store_param,
    totals_of,
)
from .rules import RANK, or_nan

_STEP = tl.constexpr(4)  # rows that share each load of a finished row


@triton.jit
def _row_sum(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return lane_sum(tl.sum(tile, 1), LANES)[:, None]


@triton.jit
def _column_at(sums: Sums, totals: Totals, slot: tl.tensor, width: tl.tensor, j: tl.tensor) -> tl.tuple:
    """Column j of x and y. One before the first or past the last repeats the nearest."""
    j = tl.minimum(tl.maximum(j, 0), width - 1)
    first = tl.load(sums.gram + slot * (width + 1) * (width + 1) + (j + 1))
    return column_of(totals, tl.load(sums.shift + slot * width + j), first)


@triton.jit
def _entry(rule: RuleView, totals: Totals, product: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tensor:
    centred = about_means(product, a, b)
    return tl.where(rule.intercept, centred, about_zero(totals, centred, a, b))


@triton.jit
def _start_rows(
    sums: Sums,
    rule: RuleView,
    totals: Totals,
    slot: tl.tensor,
    width: tl.tensor,
    c: tl.tensor,
    columns: tl.tuple,
    top: tl.tensor,
) -> tuple[tl.tuple, tl.tuple]:
    """The rows from `top`, right of their diagonal block, and the lower triangle of that block."""
    gram = sums.gram + slot * (width + 1) * (width + 1) + (width + 2)
    beyond = (c >= top + _STEP) & (c < width)
    own: tl.tuple = ()
    rows: tl.tuple = ()
    block: tl.tuple = ()
    for t in tl.static_range(_STEP):
        own += (_column_at(sums, totals, slot, width, top + t),)
        source = gram + tl.maximum(top + t, 0) * (width + 1)
        products = tl.load(source + c, mask=beyond, other=0.0)
        rows += (tl.where(beyond, _entry(rule, totals, products, own[t], columns), 0.0),)
        entries: tl.tuple = ()
        for s in tl.static_range(t + 1):
            entries += (_entry(rule, totals, tl.load(source + tl.maximum(top + s, 0)), own[t], own[s]),)
        block += (entries,)
    return rows, block


@triton.jit
def _margin(moment: tl.tensor) -> tl.tensor:
    """What is added to y's moment for torch, so that a perfect fit does not end its factorisation."""
    return tl.where(moment > 0, moment, 1.0)


@triton.jit(do_not_specialize=["origin", "width"])
def centre_moments(
    sums: Sums, rule: RuleView, out: tl.tensor, origin: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """The matrices that `wide_factor` factors, (items, width, width), for torch. One program a row."""
    slot, j, c = (tl.program_id(0) // width).to(tl.int64), tl.program_id(0) % width, tl.arange(0, COLUMNS)
    gram = sums.gram + slot * (width + 1) * (width + 1)
    totals = totals_of(rule, origin + slot, slot >= 0, tl.load(gram), tl.load(sums.n_obs + slot), slot < 0)
    products = tl.load(gram + (j + 1) * (width + 1) + 1 + c, mask=c < width, other=0.0)
    own, columns = _column_at(sums, totals, slot, width, j), _column_at(sums, totals, slot, width, c)
    row = _entry(rule, totals, products, own, columns)
    row += tl.where(c != j, 0.0, tl.where(c < width - 1, totals.ridge, _margin(row)))
    tl.store(out + (slot * width + j) * width + c, row, mask=c < width)


@triton.jit
def _subtract(
    rows: tl.tuple, block: tl.tuple, finished: tl.tensor, above: tl.tuple, reciprocal: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    """Take a finished row out of `rows` and their `block`. `above` is its part in the block's columns."""
    new_rows: tl.tuple = ()
    new_block: tl.tuple = ()
    for t in tl.static_range(len(rows)):
        multiplier = above[t] * reciprocal
        new_rows += (rows[t] - multiplier * finished,)
        entries: tl.tuple = ()
        for s in tl.static_range(t + 1):
            entries += (block[t][s] - multiplier * above[s],)
        new_block += (entries,)
    return new_rows, new_block


@triton.jit
def _subtract_finished(
    rows: tl.tuple, block: tl.tuple, scratch: tl.tensor, c: tl.tensor, top: tl.tensor, width: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    """The same for all the rows before `top`."""
    beyond = (c >= top + _STEP) & (c < width)
    for k in tl.range(top, loop_unroll_factor=2):
        source = scratch + k * (width + 1)
        above: tl.tuple = ()
        for t in tl.static_range(_STEP):
            above += (tl.load(source + (top + t)),)
        finished = tl.load(source + c, mask=(c <= k) | beyond, other=0.0)
        rows, block = _subtract(rows, block, finished, above, tl.load(source + width))
    return rows, block


@triton.jit
def _subtract_first(
    rows: tl.tuple, block: tl.tuple, finished: tl.tensor, kept: tl.tensor, reciprocal: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    """The same for the block's own first row, once it is finished. Returns the other rows."""
    above: tl.tuple = ()
    rest: tl.tuple = ()
    for t in tl.static_range(1, len(rows)):
        above += (tl.where(kept, block[t][0], 0.0),)
        rest += (block[t][1:],)
    return _subtract(rows[1:], rest, finished, above, reciprocal)


@triton.jit
def _carried_rounding(
    rounding: tl.tensor, place: tl.tensor, inverse: tl.tensor, c: tl.tensor, j: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Row j of the inverse times a repair pass's `rounding`. It passes through `place`, its own scratch."""
    tl.store(place + c, inverse, mask=c <= j)
    tl.debug_barrier()
    carried = tl.full(inverse.shape, 0.0, tl.float64)
    for i in range(j + 1):
        carried += tl.load(place + i) * tl.load(rounding + i * width + c, mask=c <= i, other=0.0)
    tl.debug_barrier()
    return carried


@triton.jit
def _store_basis_row(
    out: Solution,
    item: tl.tensor,
    writes: tl.tensor,
    c: tl.tensor,
    width: tl.tensor,
    j: tl.tensor,
    inverse: tl.tensor,
    pivot: tl.tensor,
) -> None:
    """The row of feature j, or of the constant if j is -1, by all lanes. `inverse` is zero past column j."""
    place = item * (width + 1) + (j + 1)
    tl.store(out.basis + place * (width + 1) + 1 + c, inverse, mask=writes & (c < width))
    tl.store(out.basis + place * (width + 1) + c, tl.where(j < 0, 1.0, 0.0), mask=writes & (c == 0))
    tl.store(out.pivots + place + c, pivot, mask=writes & (c == 0))


@triton.jit(do_not_specialize=["first", "last", "width"])
def wide_factor(
    sums: Sums,
    rule: RuleView,
    out: Solution,
    scratch: tl.tensor,
    roots: tl.tensor,
    undone: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Solve items `first:last`. The first has the first slot of `sums`, and `width` is d + 1.

    `scratch` has `width` rows for each item of each program. Each ends with the reciprocal of its pivot.
    In its place may come `roots`, the inverse Cholesky factors of `centre_moments`. They hold only if every
    column is kept, so other items are marked `undone`, for a launch with scratch that passes over the rest.
    """
    place, lane = lane_items(tl.program_id(0), LANES, THREADS)
    place, lane = place[:, None], lane[:, None]
    live, item = first + place < last, tl.minimum(first + place, last - 1)
    slot, pitch, n_features = item - first, width + 1, width - 1
    c = lane + LANES * tl.arange(0, DEPTH)[None, :]
    if roots is None:
        scratch += place * width * pitch
        if undone is not None:  # noqa: SIM102
            if tl.max(tl.load(undone + slot)) == 0:
                return

    gram, inside = sums.gram + slot * pitch * pitch, tl.minimum(c, n_features)
    poisoned = tl.load(sums.poisoned + slot) != 0
    totals = totals_of(rule, item, live, tl.load(gram), tl.load(sums.n_obs + slot), poisoned)
    columns = _column_at(sums, totals, slot, width, c)
    means, products = columns[2], tl.load(gram + (inside + 1) * (pitch + 1))
    noises, sizes, out_of_range, norms = column_scales(
        rule,
        totals,
        inside,
        tl.load(sums.shift + slot * width + inside),
        columns,
        products,
        tl.load(sums.squares + slot * width + inside),
        tl.load(gram + width * pitch + (inside + 1)),
    )
    flagged = _row_sum(out_of_range.to(tl.int32), LANES) > 0
    has_intercept = tl.cast(rule.intercept, tl.int32)
    rank, n_params = tl.full(item.shape, 0, tl.int32) + has_intercept, n_features + has_intercept
    inverse = tl.full(c.shape, 0.0, tl.float64)
    if out.basis is not None:
        constant = tl.where(rule.intercept, totals.weight, 0.0)
        _store_basis_row(out, item, live, c, width, tl.full((), -1, tl.int32), inverse, constant)
        tl.store(out.norms + item * width + c, norms, mask=live & (c < width))
    if out.root is not None and out.has_constant is None:
        constant = tl.where(c == 0, 1.0 / tl.sqrt(totals.weight), 0.0)
        tl.store(out.root + item * width * width + c, constant, mask=live & (c < width))

    # The steps end on y's row, so the first may begin with rows that do not exist.
    left, tol, scale, moment = totals.weight, totals.weight, totals.weight, totals.weight
    explained = tl.full(item.shape, 0.0, tl.float64)
    for top in range(width - (width + _STEP - 1) // _STEP * _STEP, width, _STEP):
        rows, block = _start_rows(sums, rule, totals, slot, width, c, columns, top)
        moment = block[_STEP - 1][_STEP - 1]
        if roots is None:
            rows, block = _subtract_finished(rows, block, scratch, c, top, width)
        for t in tl.static_range(_STEP):
            j = tl.cast(top, tl.int32) + t
            if roots is None:
                row, left, own = tl.where(c == j, 1.0, rows[0]), block[0][0], scratch + j * pitch
            else:
                own = roots + (slot * width + j) * width
                size = 1.0 / tl.load(own + j, mask=slot * 0 + j >= 0, other=1.0)
                row = tl.where(c == j, 1.0, tl.load(own + c, mask=c < j, other=0.0) * size)
                left = size * size - tl.where(j < n_features, totals.ridge, _margin(moment))
            inverse = tl.where(c <= j, row, 0.0)
            if rule.carried is None:
                noise = _row_sum(tl.where(c <= j, tl.abs(row) * noises, 0.0), LANES)
            else:
                carried = _carried_rounding(rule.carried + item * width * width, own, inverse, c, j, width)
                noise = _row_sum(tl.abs(carried), LANES)
            tol, scale = noise * noise, _row_sum(tl.where(c <= j, row * row * sizes, 0.0), LANES)
            pivot, kept, doubtful = judge_pivot(rule, totals, left, tol, scale, rank)
            feature = (item * 0 + j >= 0) & (item * 0 + j < n_features)
            kept &= feature
            flagged |= doubtful & feature
            rank += kept.to(tl.int32)
            row, reciprocal = tl.where(kept, row, 0.0), tl.where(kept, 1.0 / pivot, 0.0)
            if out.has_constant is not None or out.root is not None:
                mean = _row_sum(tl.where(c <= j, row * means, 0.0), LANES)
                if out.has_constant is not None:
                    explained += RANK.share_of_constant(totals.weight, mean, reciprocal, scale)
                if out.root is not None:
                    root, unit = (
                        out.root + (item * n_params + j + has_intercept) * n_params,
                        tl.sqrt(reciprocal),
                    )
                    tl.store(root + has_intercept + c, unit * inverse, mask=live & feature & (c < n_features))
                    tl.store(root, 0.0 - unit * mean, mask=live & feature & (lane == 0) & rule.intercept)
            if roots is None:
                tl.store(own + c, row, mask=feature & (c < width))
                tl.store(own + width, reciprocal, mask=feature & (lane == 0))
            if out.basis is not None:
                _store_basis_row(out, item, live & feature, c, width, j, inverse, tl.where(kept, pivot, 0.0))
            if roots is None and t < _STEP - 1:
                rows, block = _subtract_first(rows, block, row, kept, reciprocal)
        tl.debug_barrier()

    coef = tl.where(c < n_features, 0.0 - inverse, 0.0)
    tss = moment
    if out.has_constant is not None:
        y = _column_at(sums, totals, slot, width, n_features)
        about_mean = about_means(tl.load(gram + width * (pitch + 1)), y, y)
        tss = tl.where(find_constant(rule, out, item, live & (lane == 0), explained), about_mean, moment)
    target = (left, tol, scale, moment, _row_sum(tl.where(c == n_features, sizes, 0.0), LANES), tss)
    outcome = conclude(rule, totals, target, _row_sum(coef * coef, LANES), rank, flagged, n_params)
    intercept = _row_sum(tl.where(c < width, inverse * means, 0.0), LANES)
    store_param(out, item * n_params, or_nan(outcome[1], intercept), live & (lane == 0) & rule.intercept)
    known = outcome[1]
    if roots is None:
        known &= tl.load(scratch + c * pitch + width, mask=c < n_features, other=0.0) > 0
    else:
        tl.store(undone + slot, 1, mask=live & (lane == 0) & (rank < n_params))
    store_param(out, item * n_params + has_intercept + c, or_nan(known, coef), live & (c < n_features))
    if out.centre is not None:
        tl.store(out.centre + item * width + c, tl.where(rule.intercept, means, 0.0), mask=live & (c < width))
    if out.root is not None:
        terms = _row_sum(tl.where(c < width, tl.abs(inverse) * norms, 0.0), LANES)
        tl.store(out.rounding + item, terms * ARITHMETIC_EPS, mask=live & (lane == 0))
    if out.basis is not None:
        _store_basis_row(out, item, live, c, width, n_features, inverse, outcome[5])
    store_outcome(rule, out, item, live & (lane == 0), totals.n_obs, outcome)
