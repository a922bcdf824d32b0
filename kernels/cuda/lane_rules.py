"""The rules with loops and branches, compiled with a GPU's threads as their lanes."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from ..math import active_set, binder, limits, pivoting, ridge_path
from ..math.lanes import Item, Work
from . import rules
from .access import load
from .matrices import MEMORY, REGISTERS


@triton.jit
def _row(source: tl.tensor, place: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return tl.load(source + place + lanes)


@triton.jit
def _row_part(source: tl.tensor, place: tl.tensor, lanes: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(source + place + lanes, mask=lanes < count, other=0.0)


@triton.jit
def _set_row(target: tl.tensor, place: tl.tensor, lanes: tl.tensor, value: tl.tensor) -> None:
    tl.store(target + place + lanes, value)


@triton.jit
def _entry(source: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(source + place)


@triton.jit
def _own_entry(source: tl.tensor, place: tl.tensor) -> tl.tensor:
    return load(source + place)


@triton.jit
def _set_entry(target: tl.tensor, place: tl.tensor, value: tl.tensor) -> None:
    tl.debug_barrier()
    tl.store(target + place, value)
    tl.debug_barrier()


@triton.jit
def _lane_sum(value: tl.tensor) -> tl.tensor:
    return tl.sum(value, 0)


@triton.jit
def _lane_max(value: tl.tensor) -> tl.tensor:
    return tl.max(value, 0)


@triton.jit
def _any_lane(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0 if len(mask.shape) else mask


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Fused also where the launch fuses nothing."""
    return tl.fma(a, b, c)


@triton.jit
def _whole(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32)


@triton.jit
def _sync() -> None:
    tl.debug_barrier()


@triton.jit
def work_at(space: tl.tensor, d: tl.tensor, pitch: tl.tensor, LANES: tl.constexpr) -> Work:
    return Work(space, tl.arange(0, LANES), d * 0 + LANES, d, pitch, tl.full((), 0.0, tl.float64))


_PRIMITIVES = {
    **{
        name: getattr(rules.RANK, name)
        for name in ("where", "abs", "sqrt", "exp", "log", "tl", "Real", "Mask")
    },
    **{"row": _row, "row_part": _row_part, "set_row": _set_row, "entry": _entry, "set_entry": _set_entry},
    **{"lane_sum": _lane_sum, "lane_max": _lane_max, "whole": _whole, "sync": _sync, "Work": Work},
    **{"any_lane": _any_lane, "fma": _fma, "Matrix": tl.tuple, "Several": tl.tuple, "Item": Item},
}


def in_memory(**own: Any) -> Callable[[ModuleType], Any]:
    """A `binder` for matrices in memory, with its `own` primitives besides."""
    return binder(triton.jit, tl.constexpr, _PRIMITIVES | MEMORY | own)


def in_registers(**own: Any) -> Callable[[ModuleType], Any]:
    return binder(triton.jit, tl.constexpr, _PRIMITIVES | REGISTERS | {"entry": _own_entry} | own)


ACTIVE_SET, LIMITS, RIDGE_PATH = map(in_memory(), (active_set, limits, ridge_path))
PIVOTING, NARROW_RIDGE_PATH = map(in_registers(), (pivoting, ridge_path))
