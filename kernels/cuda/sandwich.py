"""Robust covariances of few features: the moments of the scores, in units of the classical errors."""

import triton
import triton.language as tl
from torch import Tensor

from ..records import Sandwich, Solution, allocate
from ..rows import Rows
from . import plan
from .lanes import lane_items, lane_sum, store_run
from .launch import WARP, gpu_of, launch
from .reader import Reader, fetch_target, locate, read_columns, reader_of, row_at
from .rules import INFERENCE, RANK

SUMS_CLUSTERS_IN_ORDER = True
_WIDEST_HELD = tl.constexpr(6)  # parameters; a larger fit leaves no registers, and is read again for each row
_LONGEST_SERIAL = 4096  # rows for one thread, unless there are items enough to fill the GPU


@triton.jit
def _load_run(first: tl.tensor, COUNT: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    for k in tl.static_range(COUNT):
        values += (tl.load(first + k, mask=mask, other=0.0),)
    return values


@triton.jit
def _line(places: tl.tuple, D: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    """A fit's centre and coefficients, with zero for a dropped one."""
    given = _load_run(places[1], D, mask)
    coef: tl.tuple = ()
    for k in tl.static_range(D):
        coef += (tl.where(given[k] == given[k], given[k], 0.0),)
    return _load_run(places[0], D + 1, mask), coef


@triton.jit
def _units(root: tl.tensor, P: tl.constexpr, live: tl.tensor) -> tl.tuple:
    """The reciprocal of each column's norm, or zero."""
    units: tl.tuple = ()
    for k in tl.static_range(P):
        peak = tl.full(live.shape, 0.0, tl.float64)
        squares = peak
        for j in range(k, P):
            peak = RANK.larger(tl.abs(tl.load(root + (j * P + k), mask=live, other=0.0)), peak)
        for j in range(k, P):
            entry = tl.load(root + (j * P + k), mask=live, other=0.0) / peak
            squares += entry * entry
        units += (tl.where(peak > 0.0, 1.0 / (peak * tl.sqrt(squares)), 0.0),)
    return units


@triton.jit
def _scores(
    fit: tl.tuple, values: tl.tuple, weight: tl.tensor, used: tl.tensor, power: tl.tensor
) -> tl.tuple:
    """A row's score for each parameter, or zeros unless it is `used`."""
    root, held, units, places, line, residual_unit = fit
    D: tl.constexpr = len(values) - 1
    P: tl.constexpr = len(units)
    centre, coef = line if P <= _WIDEST_HELD else _line(places, D, used)
    scale = tl.sqrt(weight.to(tl.float64))
    residual, leverage = (values[D].to(tl.float64) - centre[D]) * scale, tl.full(used.shape, 0.0, tl.float64)
    centred: tl.tuple = ()
    for k in tl.static_range(D):
        centred += ((values[k].to(tl.float64) - centre[k]) * scale,)
        residual -= coef[k] * centred[k]
    influence: tl.tuple = ()
    for j in tl.static_range(P):
        row = held[j] if P <= _WIDEST_HELD else _load_run(root + j * P, j + 1, used)
        # About the centre, only the first row has a constant.
        orthonormal = row[j] * (scale if j < P - D else centred[j - (P - D)])
        for k in tl.static_range(P - D, j):
            orthonormal += row[k] * centred[k - (P - D)]
        leverage += orthonormal * orthonormal
        updated: tl.tuple = ()
        for k in tl.static_range(j):
            updated += (influence[k] + row[k] * orthonormal,)
        influence = updated + (row[j] * orthonormal,)  # noqa: RUF005
    residual *= residual_unit
    if power > 0:
        discount = INFERENCE.leverage_discount(leverage)
        residual /= tl.where(power == 2, discount, tl.sqrt(discount))
    scores: tl.tuple = ()
    for k in tl.static_range(P):
        scores += (tl.where(used, influence[k] * units[k] * residual, 0.0),)
    return scores


@triton.jit
def _fit_of(
    solution: Solution,
    item: tl.tensor,
    live: tl.tensor,
    small_sample: tl.tensor,
    D: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    root = solution.root + item * (P * P)
    held: tl.tuple = ()
    if P <= _WIDEST_HELD:
        for j in tl.static_range(P):
            held += (_load_run(root + j * P, j + 1, live),)
    places = solution.centre + item * (D + 1), solution.params + item * P + (P - D)
    rank = tl.where(small_sample, 0, tl.load(solution.rank + item, mask=live, other=0))
    divisor = (tl.load(solution.n_obs + item, mask=live, other=0) - rank).to(tl.float64)
    unit = INFERENCE.residual_unit(tl.load(solution.residual_norm + item, mask=live, other=0.0), divisor)
    return root, held, _units(root, P, live), places, _line(places, D, live), unit


@triton.jit(do_not_specialize=["n_items", "power", "lags", "ring_rows"])
def _sandwich(
    reader: Reader,
    labels: Reader,
    solution: Solution,
    out: tl.tensor,
    ring: tl.tensor,
    n_items: tl.tensor,
    power: tl.tensor,
    small_sample: tl.tensor,
    lags: tl.int64,
    ring_rows: tl.tensor,
    D: tl.constexpr,
    P: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """With lags, one thread takes an item, and keeps its last scores in `ring`, (programs, rows, P, 32).

    So it does with `labels`, whose y holds each row's cluster. A cluster's rows must follow each other.
    """
    CLUSTERED: tl.constexpr = 0 if solution.n_clusters is None else 1
    for group in range(tl.program_id(0), tl.cdiv(n_items, 32 // LANES), tl.num_programs(0)):
        item, lane = lane_items(tl.cast(group, tl.int64), LANES, 32)
        span, fit = (
            locate(reader, item, item < n_items),
            _fit_of(solution, item, item < n_items, small_sample, D, P),
        )
        length, zero = (span.stop - span.start).to(tl.int32), tl.full(item.shape, 0.0, tl.float64)
        # All of an item's scores sum to zero, so longer windows add nothing.
        own_lags = tl.minimum(length, lags).to(tl.int32)
        gram: tl.tuple = ()
        for i in tl.static_range(P):
            gram += ((zero,) * (i + 1),)
        windows, slot, is_full = (zero,) * P, length * 0, length < 0
        cluster, n_clusters = zero - 1.0, length * 0
        for step in range(0, tl.max(length + own_lags) + CLUSTERED, LANES):
            t = step + lane
            values, weight, used, _ = read_columns(reader, span, span.start + t, t < length, D)
            terms = _scores(fit, values, weight, used, power)
            if (
                ring is not None
            ):  # Bartlett's sum is the Gram matrix of the sums of `lags + 1` scores in a row
                used |= (t >= length) & (t < length + own_lags)
                oldest = (
                    ring + (tl.program_id(0).to(tl.int64) * ring_rows + slot) * (P * 32) + tl.arange(0, 32)
                )
                moved: tl.tuple = ()
                for k in tl.static_range(P):
                    moved += (
                        windows[k] + (terms[k] - tl.load(oldest + k * 32, mask=used & is_full, other=0.0)),
                    )
                windows, scores, terms = moved, terms, ()
                for k in tl.static_range(P):
                    tl.store(oldest + k * 32, scores[k], mask=used)
                    terms += (tl.where(used, windows[k], 0.0),)
                slot += used.to(tl.int32)
                is_full, slot = is_full | (slot > own_lags), tl.where(slot > own_lags, 0, slot)
            if CLUSTERED:  # a cluster's sum counts once the next begins, or the rows end
                row = row_at(labels, span.start + t, used)
                label = fetch_target(labels, locate(labels, item, item < n_items), row, used)[0]
                begins = used & (label != cluster)
                ends, cluster, n_clusters = (
                    begins | (t == length),
                    tl.where(used, label, cluster),
                    n_clusters + begins.to(tl.int32),
                )
                so_far, scores, windows, terms = windows, terms, (), ()
                for k in tl.static_range(P):
                    terms += (tl.where(ends, so_far[k], 0.0),)
                    windows += (tl.where(ends, 0.0, so_far[k]) + scores[k],)
            updated: tl.tuple = ()
            for i in tl.static_range(P):
                entries: tl.tuple = ()
                for j in tl.static_range(i + 1):
                    entries += (gram[i][j] + terms[i] * terms[j],)
                updated += (entries,)
            gram = updated
        share, live = 1.0 / (tl.cast(lags, tl.float64) + 1.0), item < n_items
        if CLUSTERED:
            n_obs, rank = tl.load(solution.n_obs + item, mask=live), tl.load(solution.rank + item, mask=live)
            share = INFERENCE.cluster_factor(
                n_clusters.to(tl.float64), n_obs.to(tl.float64), rank.to(tl.float64)
            )
            tl.store(solution.n_clusters + item, n_clusters, mask=live)
        _store_ratio(out + item * (P * P), gram, share, live & (lane == 0), LANES)


@triton.jit
def _store_ratio(
    out: tl.tensor, gram: tl.tuple, share: tl.tensor, mask: tl.tensor, LANES: tl.constexpr
) -> None:
    totals: tl.tuple = ()
    for i in tl.static_range(len(gram)):
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (lane_sum(gram[i][j], LANES) * share,)
        totals += (entries,)
    for i in tl.static_range(len(gram)):
        row = totals[i]
        for j in tl.static_range(i + 1, len(gram)):
            row += (totals[j][i],)
        store_run(out + i * len(gram), row, mask)


def _ring_rows(rows: Rows, kind: Sandwich) -> int:
    return min(kind.lags or 0, rows.longest) + 1


def takes_sandwich(rows: Rows, kind: Sandwich) -> bool:
    """Whether `sandwich` suits these rows. With lags or clusters, that is however long they are."""
    if rows.n_features > plan.WIDEST_NARROW:
        return False
    shape = plan.shape_of(rows)
    is_even = rows.longest <= max(_LONGEST_SERIAL, shape.n_items * shape.typical // _LONGEST_SERIAL)
    return not (kind.lags or kind.clustered) or (is_even and _ring_rows(rows, kind) <= _LONGEST_SERIAL)


def sandwich(rows: Rows, solution: Solution, kind: Sandwich) -> Tensor:
    """(items, p, p): each entry of the covariance over its two classical errors.

    Without lags or clusters, it adds up over rows. Clusters are the first of `rows.labels`, and are counted
    in `solution.n_clusters`.
    """
    device, shape, p = rows.device, plan.shape_of(rows), solution.params.shape[1]
    out, ring, ring_rows = allocate((shape.n_items, p, p), device), None, _ring_rows(rows, kind)
    if not out.numel():
        return out
    n_programs, lanes, _ = plan.narrow(shape, gpu_of(device))
    if kind.lags:
        most = min(plan.resident_warps(gpu_of(device)), plan.SCRATCH_BYTES // (8 * WARP * p * ring_rows))
        n_programs, lanes = min(plan.ceil_div(shape.n_items, WARP), most), 1
        ring = allocate((n_programs, ring_rows, p, WARP), device)
    labels = None
    if kind.clustered and rows.labels is not None:
        labels = reader_of(rows._replace(y=rows.labels[..., 0], weights=None))
        n_programs, lanes = plan.ceil_div(shape.n_items, WARP), 1
    numbers = (
        shape.n_items,
        kind.power,
        kind.small_sample,
        kind.lags or 0,
        ring_rows,
        shape.n_features,
        p,
        lanes,
    )
    launch(_sandwich, n_programs, device, reader_of(rows), labels, solution, out, ring, *numbers, roomy=True)
    return out
