"""Logistic, Poisson and robust fits, with all their steps in one launch.

A program takes item after item, with a row in each thread. It reads an item's rows once, into its own memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..math import reweighting
from ..records import Solution, allocate
from ..reweighted import Reweighting
from ..rows import Rows
from ..rules import RANK_DEFICIENT
from . import plan
from .lane_rules import REWEIGHTED, work_at
from .launch import WARP, gpu_of, launch
from .reader import Reader, fetch_run, fetch_target, locate, reader_of, row_at

_TARGET, _WEIGHT, _LINEAR, _FIRST_COLUMN = map(
    tl.constexpr, (reweighting.TARGET, reweighting.WEIGHT, reweighting.LINEAR, reweighting.COLUMNS)
)
_RANK_DEFICIENT = tl.constexpr(RANK_DEFICIENT)
_MOST_LANES, _ROWS_IN_LANE = 8 * WARP, 32


@triton.jit(do_not_specialize=["loss", "most_steps", "has_root", "n_items", "d", "n_values"])
def _reweighted(
    reader: Reader,
    offsets: Reader,
    job: Reweighting,
    out: Solution,
    space: tl.tensor,
    loss: tl.tensor,
    most_steps: tl.tensor,
    has_root: tl.tensor,
    n_items: tl.tensor,
    d: tl.tensor,
    n_values: tl.tensor,
    LANES: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = 1 if out.has_constant is None else 0
    p = d + FIRST
    small = work_at(
        space + tl.program_id(0).to(tl.int64) * n_values, p, tl.cdiv(2 * p + 1, LANES) * LANES, LANES
    )
    for number in range(tl.program_id(0), n_items, tl.num_programs(0)):
        item = tl.cast(number, tl.int64)
        status = tl.load(out.status + item)
        if status <= _RANK_DEFICIENT:
            span = locate(reader, item, item < n_items)
            n_rows = (span.stop - span.start).to(tl.int32)
            pitch = tl.cdiv(n_rows + d, LANES).to(tl.int64) * LANES
            work = work_at(small.space + REWEIGHTED.n_equation_runs(p) * small.pitch, p, pitch, LANES)
            tl.debug_barrier()
            for first in range(0, n_rows, LANES):
                t = first + work.lanes
                row = row_at(reader, span.start + t, t < n_rows)
                y, weight = fetch_target(reader, span, row, t < n_rows)
                is_used, offset = (y == y) & (weight > 0), tl.full((LANES,), 0.0, tl.float64)
                for j in range(d):
                    value = fetch_run(reader, span, row, t < n_rows, j, 1)[0].to(tl.float64)
                    centre = tl.load(out.centre + item * (d + 1) + j)
                    tl.store(work.space + (_FIRST_COLUMN + FIRST + j) * pitch + t, value - centre)
                    is_used &= value == value
                if HAS_OFFSETS:
                    offset = fetch_target(offsets, locate(offsets, item, item < n_items), row, t < n_rows)[0]
                tl.store(work.space + _TARGET * pitch + t, y.to(tl.float64))
                tl.store(work.space + _WEIGHT * pitch + t, tl.where(is_used, weight.to(tl.float64), 0.0))
                tl.store(work.space + _LINEAR * pitch + t, offset)
            ridge, rank = work.zero, tl.load(out.rank + item)
            if job.ridge is not None:
                ridge = tl.load(job.ridge + item)
            found, norm, r2, n_steps, scale, error_scale = REWEIGHTED.refit(
                work,
                small,
                n_rows,
                d * 0 + FIRST,
                out.params + item * p,
                out.root + item * p * p,
                status.to(tl.float64),
                tl.load(out.n_obs + item).to(tl.float64),
                rank.to(tl.float64),
                ridge,
                loss,
                most_steps,
                has_root,
                job.settings,
            )
            tl.debug_barrier()
            tl.store(out.status + item, found.to(tl.int8))
            tl.store(out.rank + item, tl.where(norm == norm, rank, 0))
            tl.store(out.residual_norm + item, norm)
            tl.store(out.r2 + item, r2)
            tl.store(job.n_iter + item, n_steps)
            tl.store(job.scale + item, scale)
            tl.store(job.error_scale + item, error_scale)


def reweight(rows: Rows, offsets: Tensor | None, job: Reweighting, solution: Solution) -> None:
    """Turn a least-squares `solution` that has its root and centre into that under `job.loss`, in place.

    `offsets`, float64 and shaped like y, are added to the linear predictor. Failed items are skipped.
    """
    shape, device, p = plan.shape_of(rows), rows.device, solution.params.shape[1]
    lanes = min(_MOST_LANES, max(WARP, plan.power_above(shape.typical // _ROWS_IN_LANE)))
    n_values = reweighting.n_equation_runs(p) * plan.ceil_div(2 * p + 1, lanes)
    n_values = lanes * (
        n_values + (reweighting.COLUMNS + p) * plan.ceil_div(shape.longest + shape.n_features, lanes)
    )
    most = min(plan.resident_warps(gpu_of(device)) * WARP // lanes, plan.SCRATCH_BYTES // (8 * n_values))
    n_programs = min(shape.n_items, max(1, most))
    extra = None if offsets is None else reader_of(rows._replace(y=offsets, weights=None))
    launch(
        _reweighted,
        n_programs,
        device,
        *(reader_of(rows), extra, job._replace(loss=0, most_steps=0, has_root=0), solution),
        *(
            allocate((n_programs, n_values), device),
            *job[:3],
            shape.n_items,
            shape.n_features,
            n_values,
            lanes,
        ),
        extra is not None,
        warps=lanes // WARP,
        roomy=True,
        enable_fp_fusion=False,  # an item's lanes must agree to the bit on what they branch on
    )
