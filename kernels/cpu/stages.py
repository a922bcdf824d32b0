"""The stages of an iterative fit that `math/` defines, run on one item after another."""

import math
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .. import training
from ..math import binder, finishing, preparing, units
from ..math.memory import At
from ..training import Policy, Sizes, StageJob
from .launch import inline, kernel, parallel_for
from .simd import keep_loops, pointer


# The primitives are intrinsics, since a function for each would take seconds longer to compile.
@intrinsic
def _where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.function.attributes.add("optsize")  # as `keep_loops` does
        return builder.select(*values)

    return types.float64(types.boolean, types.float64, types.float64), generate


@intrinsic
def _masked(_: Any, value: Any, inside: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[1], values[0], values[0].type(0))

    return types.float64(types.float64, types.boolean), generate


def _place(context: Any, builder: Any, address: Any, place: Any, inside: Any, kind: Any) -> Any:
    """A pointer to an entry, or to a spare zero if it is not `inside` or there is no tensor."""
    builder.function.attributes.add("optsize")
    stored = context.get_data_type(kind)
    spare, entry = (
        cgutils.alloca_once_value(builder, stored(0)),
        builder.inttoptr(address, stored.as_pointer()),
    )
    exists = builder.and_(inside, cgutils.is_not_null(builder, address))
    return builder.select(exists, builder.gep(entry, [place]), spare)


def _loader(kind: Any, masked: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _place(
            context, builder, values[0], values[1], values[2] if masked else cgutils.true_bit, kind
        )
        return context.cast(builder, builder.load(place), kind, types.float64)

    return types.float64(types.int64, types.int64, types.boolean if masked else kind), generate


def _storer(kind: Any, masked: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _place(
            context, builder, values[0], values[1], values[3] if masked else cgutils.true_bit, kind
        )
        builder.store(context.cast(builder, values[2], types.float64, kind), place)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.float64, *[types.boolean] * masked, kind), generate


@intrinsic
def _read(_: Any, source: Any, place: Any, inside: Any) -> Any:
    return _loader(types.float64, True)


@intrinsic
def _get(_: Any, source: Any, place: Any, like: Any) -> Any:
    return _loader(like, False)


@intrinsic
def _write(_: Any, target: Any, place: Any, value: Any, inside: Any, like: Any) -> Any:
    return _storer(like, True)


@intrinsic
def _put(_: Any, target: Any, place: Any, value: Any, like: Any) -> Any:
    return _storer(like, False)


@inline
def _or_nan(known: bool, value: float) -> float:
    return value if known else math.nan


@inline
def _single(value: float) -> float:
    return np.float64(np.float32(value))


_PRIMITIVES = {
    **{name.upper(): np.dtype(name).type(0) for name in ("int8", "int32", "int64", "float32", "float64")},
    **{"where": _where, "sqrt": math.sqrt, "or_nan": _or_nan, "single": _single, "any_item": bool},
    **{"read": _read, "write": _write, "get": _get, "put": _put, "total": _masked, "largest": _masked},
    "sync": keep_loops,  # one thread has nothing to wait for
}
# Numba would compile a function again for each Python int that it is given.
_bound = binder(inline, lambda value: np.array(value)[()], _PRIMITIVES)
_PREPARING, _UNITS, _FINISHING = map(_bound, (preparing, units, finishing))


@inline
def _at(job: StageJob, sizes: Sizes, policy: Policy, slot: int) -> At:
    item = pointer(job.items, 0)[slot] if job.items else slot
    return At(slot, item, np.int64(0), np.int64(1), 0.0, sizes.n_features, sizes, policy)


@kernel
def _prepare(job: StageJob, sizes: Sizes, policy: Policy, first: int, last: int) -> None:
    keep_loops()
    for slot in range(first, last):
        _PREPARING.prepare(job, _at(job, sizes, policy, slot))


@kernel
def _unscale(job: StageJob, sizes: Sizes, policy: Policy, first: int, last: int) -> None:
    keep_loops()
    for slot in range(first, last):
        _UNITS.unscale(job, _at(job, sizes, policy, slot))


@kernel
def _finish(job: StageJob, sizes: Sizes, policy: Policy, first: int, last: int) -> None:
    keep_loops()
    for slot in range(first, last):
        _FINISHING.finish(job, _at(job, sizes, policy, slot))


@kernel
def _mean_loss(job: StageJob, sizes: Sizes, policy: Policy, first: int, last: int) -> None:
    keep_loops()
    for slot in range(first, last):
        _FINISHING.mean_loss(job, _at(job, sizes, policy, slot))


_KERNELS = {
    training.PREPARE: _prepare,
    training.UNSCALE: _unscale,
    training.FINISH: _finish,
    training.MEAN_LOSS: _mean_loss,
}


def each_item(stage: int, job: StageJob, sizes: Sizes, policy: Policy, device: torch.device) -> None:
    """Run a stage for each of `job.items`."""
    addresses, run = (
        StageJob._make([0 if tensor is None else tensor.data_ptr() for tensor in job]),
        _KERNELS[stage],
    )
    width = sizes.n_features + 2
    cost = sizes.n_rates * (150 + sizes.n_entries + 10 * width * (width if policy.has_moments else 1))
    parallel_for(lambda first, last: run(addresses, sizes, policy, first, last), sizes.n_slots, cost)
