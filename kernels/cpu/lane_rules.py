"""The rules with loops and branches, compiled with Numba's vectors as their rows."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ..math import active_set, binder, limits, pivoting, ridge_path
from ..math.lanes import Work
from . import elementary, simd
from .launch import inline
from .simd import Pointer, Vector, advance, keep_loops, pointer, width_of, with_lane


class Space(NamedTuple):
    """Working memory, or a matrix in it, whose elements are vectors or scalars."""

    start: Pointer
    like: Any


class Strided(NamedTuple):
    """A source for each lane."""

    start: Pointer
    stride: int  # from lane to lane
    pitch: int  # from entry to entry
    like: Vector


@inline
def _set_row(target: Pointer, place: int, _: Vector, value: Vector) -> None:
    simd.store(target, place, value)


@inline
def _entry(source: Pointer, place: int) -> float:
    return source[place]


@inline
def _lane_entry(source: Strided, place: int) -> Vector:
    if source.stride == 1:
        return simd.load(source.start, place * source.pitch, source.like)
    return simd.gather(source.start, place * source.pitch, source.stride, source.like)


@inline
def _set_entry(target: Pointer, place: int, value: float) -> None:
    target[place] = value


@inline
def _matrix(space: Space, start: int, _: int) -> Space:
    return Space(advance(space.start, start * width_of(space.like)), space.like)


@inline
def element(matrix: Space, i: int, j: int) -> Any:
    return simd.load(matrix.start, ((i * (i + 1) >> 1) + j) * width_of(matrix.like), matrix.like)


@inline
def _with_element(matrix: Space, i: int, j: int, value: Any) -> Space:
    simd.store(matrix.start, ((i * (i + 1) >> 1) + j) * width_of(matrix.like), value)
    return matrix


@inline
def work_at(space: int, d: int, pitch: int, lanes: Vector) -> Work:
    """`lanes` is any vector of the width to work in."""
    for k in range(width_of(lanes)):
        lanes = with_lane(lanes, k, k)
    return Work(pointer(space, 0.0), lanes, width_of(lanes), d, pitch, 0.0)


_PRIMITIVES = {
    **{"where": simd.where, "sqrt": simd.sqrt, "fma": simd.fma, "exp": elementary.exp, "log": elementary.log},
    **{"row": simd.load, "row_part": simd.load_part, "set_row": _set_row, "entry": _entry, "whole": int},
    **{"set_entry": _set_entry, "lane_sum": simd.total, "lane_max": simd.largest, "sync": keep_loops},
    **{"matrix": _matrix, "element": element, "with_element": _with_element, "steps": range},
    **{"any_lane": simd.any_lane},
}


def bound(**own: Any) -> Callable[[ModuleType], Any]:
    """A `binder` with its `own` primitives besides."""
    return binder(inline, lambda value: value, _PRIMITIVES | own)


ACTIVE_SET, LIMITS, RIDGE_PATH = map(bound(), (active_set, limits, ridge_path))
PIVOTING = bound(entry=_lane_entry)(pivoting)
