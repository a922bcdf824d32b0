"""Logistic, Poisson and robust fits, with all their steps in one launch.

Narrow items stay in registers. Otherwise a program takes item after item, and copies each to its own memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..math import reweighted, reweighting
from ..math.lanes import Item, Work
from ..records import Solution, allocate
from ..reweighted import Loss, Steps
from ..rows import Rows
from ..rules import RANK_DEFICIENT
from . import narrow_rows, plan
from .access import load, store
from .lane_rules import in_memory, in_registers, work_at
from .lanes import lane_items
from .launch import WARP, Gpu, gpu_of, launch
from .narrow_rows import Source, whitening_of
from .reader import Reader, Span, fetch_run, fetch_target, locate, reader_of, row_at
from .rules import or_nan

_RANK_DEFICIENT, _N_VECTORS = tl.constexpr(RANK_DEFICIENT), tl.constexpr(reweighted.N_VECTORS)
_TARGET, _WEIGHT, _OFFSET, _COLUMNS = map(
    tl.constexpr, (reweighting.TARGET, reweighting.WEIGHT, reweighting.OFFSET, reweighting.COLUMNS)
)
_TILE_ROWS = tl.constexpr(1024)  # of a wide item, which stay in the cache for all their products
_COPIED_BYTES = plan.SCRATCH_BYTES
_LONGEST_BEFORE_PROGRAMS = 8192  # rows: room for longer copies would leave too few programs


class _Copied(NamedTuple):
    """The `source` of an item in working memory."""

    reader: Reader
    span: Span
    offsets: Reader | None
    number: Any
    centre: Any
    has_offsets: bool  # a constant


@triton.jit
def _copy_rows(source: _Copied, work: Work, start: tl.tensor, stop: tl.tensor, origin: tl.tensor) -> None:
    d = source.reader.n_features
    for first in range(start, stop, work.step):
        t = first + work.lanes
        row, own = row_at(source.reader, source.span.start + t, t < stop), work.space + (origin - start + t)
        y, weight = fetch_target(source.reader, source.span, row, t < stop)
        is_used, offset = (y == y) & (weight > 0), tl.full(t.shape, 0.0, tl.float64)
        for j in range(d):
            value = fetch_run(source.reader, source.span, row, t < stop, j, 1)[0].to(tl.float64)
            tl.store(own + (_COLUMNS + work.d - d + j) * work.pitch, value - tl.load(source.centre + j))
            is_used &= value == value
        if source.has_offsets:
            span = locate(source.offsets, source.number, source.number >= 0)
            offset = fetch_target(source.offsets, span, row, t < stop)[0]
        tl.store(own + _TARGET * work.pitch, y.to(tl.float64))
        tl.store(own + _WEIGHT * work.pitch, tl.where(is_used, weight.to(tl.float64), 0.0))
        tl.store(own + _OFFSET * work.pitch, offset)


_NARROW = in_registers(**narrow_rows.FUNCTIONS)(reweighted)
_WIDE, _WIDE_ROWS = map(in_memory(copy_rows=_copy_rows), (reweighted, reweighting))


@triton.jit
def _inputs(out: Solution, ridges: tl.tensor, number: tl.tensor) -> tl.tuple:
    """What least squares `fitted`, and the ridge."""
    status, ridge = load(out.status + number).to(tl.float64), tl.full(number.shape, 0.0, tl.float64)
    if ridges is not None:
        ridge = load(ridges + number)
    return (status, load(out.n_obs + number).to(tl.float64), load(out.rank + number).to(tl.float64)), ridge


@triton.jit
def _store(
    out: Solution, steps: Steps, number: tl.tensor, fitted: tl.tuple, found: tl.tuple, mask: tl.tensor
) -> None:
    """All but the parameters. What was `found` does not count for an item that had failed."""
    status, norm, r2, n_steps, scale, error_scale = found
    is_live = fitted[0] <= _RANK_DEFICIENT
    store(out.status + number, status.to(tl.int8), mask & is_live)
    store(out.rank + number, tl.where(norm == norm, fitted[2], 0.0).to(tl.int32), mask & is_live)
    store(out.residual_norm + number, norm, mask & is_live)
    store(out.r2 + number, r2, mask & is_live)
    store(steps.n_iter + number, tl.where(is_live, n_steps, 0.0).to(tl.int64), mask)
    store(steps.scale + number, or_nan(is_live, scale), mask)
    store(steps.error_scale + number, tl.where(is_live, error_scale, 0.0), mask)


@triton.jit(do_not_specialize=["most_steps", "has_root", "is_rebased", "n_items"])
def _narrow_reweighted(
    reader: Reader,
    offsets: Reader,
    ridges: tl.tensor,
    out: Solution,
    steps: Steps,
    tuning: tl.float64,
    tolerance: tl.float64,
    most_steps: tl.tensor,
    has_root: tl.tensor,
    is_rebased: tl.tensor,
    n_items: tl.tensor,
    LOSS: tl.constexpr,
    IS_ROBUST: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    D: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    P: tl.constexpr = D + FIRST
    slot, lane = lane_items(tl.program_id(0), LANES, 32 if LANES < 32 else LANES)
    number, zero = tl.minimum(slot, n_items - 1), tl.full(lane.shape, 0.0, tl.float64)
    fitted, ridge = _inputs(out, ridges, number)
    is_live = (slot < n_items) & (fitted[0] <= _RANK_DEFICIENT)
    span, basis, params = locate(reader, number, is_live), out.root + number * P * P, out.params + number * P
    centre: tl.tuple = ()
    for j in tl.static_range(D):
        centre += (load(out.centre + number * (D + 1) + j),)
    n_rows = span.stop - span.start
    # A tuple that is given a name loses its constants.
    answer, found = _NARROW.refit(
        Item(
            tl.max(n_rows) + (0 if ridges is None else D),
            LANES * TURNS,
            zero,
            zero,
            is_live,
            FIRST,
            ridge,
            basis,
            n_rows,
            Source(
                reader,
                span,
                offsets,
                locate(offsets, number, is_live) if HAS_OFFSETS else None,
                lane,
                centre,
                whitening_of(basis, P, FIRST),
                D,
                P,
                LANES,
                TURNS,
                HAS_OFFSETS,
                ridges is not None,
            ),
            None,
            None,
            IS_ROBUST and reader.weights is not None,
        ),
        zero,
        P,
        params,
        fitted,
        LOSS,
        most_steps,
        has_root != 0,
        is_rebased != 0,
        (tl.full((), tuning, tl.float64), tl.full((), tolerance, tl.float64)) if IS_ROBUST else None,
    )
    tl.debug_barrier()  # all the item's lanes have read its parameters
    writes = (slot < n_items) & (lane == 0)
    for j in tl.static_range(P):
        store(params + j, answer[j], writes & is_live)
    _store(out, steps, number, fitted, found, writes)


@triton.jit(do_not_specialize=["most_steps", "has_root", "is_rebased", "n_items", "d", "room", "n_values"])
def _wide_reweighted(
    reader: Reader,
    offsets: Reader,
    ridges: tl.tensor,
    out: Solution,
    steps: Steps,
    tuning: tl.float64,
    tolerance: tl.float64,
    most_steps: tl.tensor,
    has_root: tl.tensor,
    is_rebased: tl.tensor,
    n_items: tl.tensor,
    LOSS: tl.constexpr,
    IS_ROBUST: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    space: tl.tensor,
    d: tl.tensor,
    room: tl.tensor,
    n_values: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """`room` is how many rows a copy may have."""
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    p, vectors = d + FIRST, space + tl.program_id(0).to(tl.int64) * n_values
    padded = tl.cdiv(2 * p + 1, LANES) * LANES
    small = work_at(vectors + _N_VECTORS // 2 * padded, p, padded, LANES)
    for slot in range(tl.program_id(0), n_items, tl.num_programs(0)):
        number = tl.cast(slot, tl.int64)
        fitted, ridge = _inputs(out, ridges, number)
        found = (small.zero,) * 6
        if fitted[0] <= _RANK_DEFICIENT:
            span, params = locate(reader, number, number >= 0), out.params + number * p
            n_rows = span.stop - span.start
            length = n_rows + tl.where(ridge > 0.0, d, 0)
            pitch = (tl.cdiv(tl.where(length <= room, length, _TILE_ROWS), LANES) + 1) * LANES
            work = work_at(small.space + _WIDE_ROWS.n_equation_runs(p) * padded, p, pitch, LANES)
            answer, found = _WIDE.refit(
                Item(
                    length,
                    _TILE_ROWS,
                    work.zero,
                    tl.full((LANES,), 0.0, tl.float64),
                    number >= 0,
                    d * 0 + FIRST,
                    ridge,
                    out.root + number * p * p,
                    n_rows,
                    _Copied(reader, span, offsets, number, out.centre + number * (d + 1), HAS_OFFSETS),
                    work,
                    small,
                    IS_ROBUST,
                ),
                (vectors, d * 0 + 1),
                p,
                params,
                fitted,
                LOSS,
                most_steps,
                has_root != 0,
                is_rebased != 0,
                (tl.full((), tuning, tl.float64), tl.full((), tolerance, tl.float64)) if IS_ROBUST else None,
            )
            for first in range(0, p, LANES):
                k = first + work.lanes
                tl.store(params + k, tl.load(answer[0] + k, mask=k < p), mask=k < p)
        tl.debug_barrier()
        _store(out, steps, number, fitted, found, number >= 0)


def _wide_plan(shape: plan.Shape, p: int, gpu: Gpu) -> tuple[int, int, int, int]:
    """The programs; the rows that each one's copy may have; all its float64 values; and its lanes."""
    lanes, n_runs, longest = plan.wide_step_lanes(shape), reweighting.COLUMNS + p, shape.longest + p
    n_small_runs = reweighting.n_equation_runs(p) + reweighted.N_VECTORS // 2
    fixed = (n_small_runs * plan.ceil_div(2 * p + 1, lanes) + 2 * n_runs) * lanes
    wanted = min(shape.typical + p, _LONGEST_BEFORE_PROGRAMS)
    n_programs = plan.programs_with_scratch(shape.n_items, lanes, fixed + n_runs * wanted, gpu)
    room = min(longest, max(_TILE_ROWS.value, _COPIED_BYTES // (8 * max(1, n_programs) * n_runs)))
    return n_programs, room, fixed + n_runs * room, lanes


def reweight(
    rows: Rows, offsets: Tensor | None, loss: Loss, ridge: Tensor | None, solution: Solution, is_rebased: bool
) -> Steps:
    """Turn a least-squares `solution` that has its root and centre into that under the `loss`, in place.

    `offsets`, float64 and shaped like y, are added to the linear predictor. Failed items stay so. If it
    `is_rebased`, the solution left out rows that count.
    """
    shape, device, p = plan.shape_of(rows), rows.device, solution.params.shape[1]
    steps, d, gpu = Steps.empty(shape.n_items, device), shape.n_features, gpu_of(device)
    extra = None if offsets is None else reader_of(rows._replace(y=offsets, weights=None))
    arguments = (
        *(reader_of(rows), extra, ridge, solution, steps, *(loss.settings or (0.0, 0.0))),
        *(loss.most_steps, int(loss.has_root), int(is_rebased), shape.n_items),
        *(loss.kind, loss.settings is not None, extra is not None),
    )
    # An item's lanes must agree to the bit on what they branch on.
    options: dict[str, Any] = {"roomy": True, "enable_fp_fusion": False}
    if p and d <= plan.WIDEST_NARROW:
        n_programs, lanes, turns = plan.narrow_steps(shape, gpu)
        warps = max(1, lanes // WARP)
        launch(_narrow_reweighted, n_programs, device, *arguments, d, lanes, turns, warps=warps, **options)
        return steps
    n_programs, room, n_values, lanes = _wide_plan(shape, p, gpu)
    sizes = allocate((n_programs, n_values), device), d, room, n_values, lanes
    launch(_wide_reweighted, n_programs, device, *arguments, *sizes, warps=lanes // WARP, **options)
    return steps
