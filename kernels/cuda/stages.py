"""The stages of an iterative fit that `math/` defines, run on tiles of items by columns."""

import torch
import triton
import triton.language as tl

from .. import training
from ..math import binder, finishing, preparing, units
from ..math.memory import At
from ..training import Policy, Sizes, StageJob
from . import launch, rules, training_plan
from .plan import ceil_div


@triton.jit
def _read(source: tl.tensor, place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if source is None:
        value = tl.full(place.shape, 0.0, tl.float64)
    else:
        value = tl.load(source + place, mask=inside, other=0.0)
    return value


@triton.jit
def _write(
    target: tl.tensor, place: tl.tensor, value: tl.tensor, inside: tl.tensor, like: tl.constexpr
) -> None:
    if target is not None:
        tl.store(target + place, value.to(target.dtype.element_ty), mask=inside)


@triton.jit
def _get(source: tl.tensor, place: tl.tensor, like: tl.constexpr) -> tl.tensor:
    if source is None:
        value = tl.full(place.shape, 0.0, tl.float64)
    else:
        value = tl.load(source + place).to(tl.float64)
    return value


@triton.jit
def _put(target: tl.tensor, place: tl.tensor, value: tl.tensor, like: tl.constexpr) -> None:
    if target is not None:
        tl.store(target + place, value.to(target.dtype.element_ty))


@triton.jit
def _total(value: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, value, 0.0), 1, keep_dims=True)


@triton.jit
def _largest(value: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(inside, value, 0.0), 1, keep_dims=True)


@triton.jit
def _any_item(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _single(value: tl.tensor) -> tl.tensor:
    return value.to(tl.float32).to(tl.float64)


@triton.jit
def _sync() -> None:
    tl.debug_barrier()


_PRIMITIVES = {
    **{name: getattr(rules.RANK, name) for name in ("where", "abs", "sqrt", "or_nan", "tl", "Real", "Mask")},
    **dict.fromkeys(("INT8", "INT32", "INT64", "FLOAT32", "FLOAT64"), tl.constexpr(0)),  # pointers have types
    **{"read": _read, "write": _write, "get": _get, "put": _put, "total": _total, "largest": _largest},
    **{"any_item": _any_item, "single": _single, "sync": _sync, "StageJob": StageJob, "At": At},
}
_CONSTANTS = {value: tl.constexpr(value) for value in (False, True)}
_bound = binder(triton.jit, tl.constexpr, _PRIMITIVES)
_prepare, _unscale = _bound(preparing).prepare, _bound(units).unscale
_finish, _mean_loss = _bound(finishing).finish, _bound(finishing).mean_loss


@triton.jit(do_not_specialize=list(Sizes._fields))
def _each_item(
    job: StageJob,
    policy: Policy,
    n_slots: tl.tensor,
    n_features: tl.tensor,
    lead: tl.tensor,
    n_rates: tl.tensor,
    n_totals: tl.tensor,
    n_rows: tl.tensor,
    n_entries: tl.tensor,
    epoch_entries: tl.tensor,
    STAGE: tl.constexpr,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Spare lanes repeat the last slot."""
    slot = tl.minimum(tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None], n_slots - 1)
    item = slot if job.items is None else tl.load(job.items + slot)
    sizes = Sizes(n_slots, n_features, lead, n_rates, n_totals, n_rows, n_entries, epoch_entries)
    zero = tl.full((ITEMS, 1), 0.0, tl.float64)
    at = At(slot, item, tl.arange(0, COLUMNS)[None, :], lead * 0 + COLUMNS, zero, n_features, sizes, policy)
    if STAGE == training.PREPARE:
        _prepare(job, at)
    elif STAGE == training.UNSCALE:
        _unscale(job, at)
    elif STAGE == training.FINISH:
        _finish(job, at)
    else:
        _mean_loss(job, at)


def each_item(stage: int, job: StageJob, sizes: Sizes, policy: Policy, device: torch.device) -> None:
    """Run a stage for each of `job.items`."""
    tile = training_plan.item_tile(sizes.n_features, policy.has_moments)
    # These choose which tensors there are, so as constants they cost no further compilation.
    policy = policy._replace(
        has_moments=_CONSTANTS[policy.has_moments], has_forms=_CONSTANTS[policy.has_forms]
    )
    launch.launch(
        _each_item,
        ceil_div(sizes.n_slots, tile.rows),
        device,
        *(job, policy, *sizes, stage, tile.rows, tile.columns),
        warps=tile.warps,
        roomy=True,
        enable_fp_fusion=False,  # an item's lanes must agree to the bit on what they branch on
    )
