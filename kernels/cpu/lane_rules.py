"""The rules that work on one item at a time, compiled with Numba's vectors as their rows."""

import math

from ..math import active_set, binder, reweighted, ridge_path
from ..math.lanes import Work
from . import elementary, simd
from .launch import inline
from .simd import Pointer, Vector, keep_loops, pointer, width_of, with_lane


@inline
def _set_row(target: Pointer, place: int, _: Vector, value: Vector) -> None:
    simd.store(target, place, value)


@inline
def _entry(source: Pointer, place: int) -> float:
    return source[place]


@inline
def _set_entry(target: Pointer, place: int, value: float) -> None:
    target[place] = value


@inline
def _choose(condition: bool, chosen: float, otherwise: float) -> float:
    return chosen if condition else otherwise


@inline
def work_at(space: int, d: int, pitch: int, lanes: Vector) -> Work:
    """`lanes` is any vector of the width to work in."""
    for k in range(width_of(lanes)):
        lanes = with_lane(lanes, k, k)
    return Work(pointer(space, 0.0), lanes, width_of(lanes), d, pitch, 0.0)


_PRIMITIVES = {
    **{"where": simd.where, "sqrt": simd.sqrt, "fma": simd.fma, "choose": _choose, "root": math.sqrt},
    **{"row": simd.load, "row_part": simd.load_part, "set_row": _set_row, "entry": _entry, "whole": int},
    **{"set_entry": _set_entry, "lane_sum": simd.total, "lane_max": simd.largest, "sync": keep_loops},
    **{"exp": elementary.exp, "log": elementary.log},
}
ACTIVE_SET, REWEIGHTED, RIDGE_PATH = map(
    binder(inline, lambda value: value, _PRIMITIVES), (active_set, reweighted, ridge_path)
)
