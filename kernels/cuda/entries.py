"""A thread's own array of float64 entries: in registers where it is small, and otherwise in scratch.

Code that loops with `STORAGE.loop` and goes through these helpers serves both. Unrolled, an array is a
tuple and every place is a constant, so a place must be written out where it is used: assigning it to a
name would make it a run-time value. Otherwise an array is one pointer for each thread of the warp,
which no other thread follows, so nothing needs a barrier. Always keep the array that a helper returns.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from ..windows import triangle_size
from .launch import WARP
from .matrices import with_register

LANES = tl.constexpr(WARP)

_WIDEST_UNROLLED = 4  # features; two wider triangles overflow the registers, and compile slowly


@dataclass(frozen=True)
class Storage:
    """A kernel's constant argument. Its fields are `tl.constexpr`, which `tl.static_range` insists on."""

    n_features: int
    n_entries: int  # of a triangle. Triton's cache is keyed on fields, and not on what properties call.

    @staticmethod
    def of(n_features: int) -> "Storage":
        return Storage(n_features, triangle_size(n_features))

    @property
    def unrolled(self) -> Any:
        return tl.constexpr(self.n_features <= _WIDEST_UNROLLED)

    @property
    def loop(self) -> Any:
        return tl.static_range if self.unrolled else tl.range

    @property
    def columns(self) -> Any:
        return tl.constexpr(self.n_features + 1)

    @property
    def size(self) -> Any:
        """Of a triangle."""
        return tl.constexpr(self.n_entries)


@triton.jit
def zeros() -> tl.tensor:
    return tl.full((LANES,), 0.0, tl.float64)


@triton.jit
def get(STORAGE: tl.constexpr, entries: tl.tuple, place: tl.tensor) -> tl.tensor:
    return entries[place] if STORAGE.unrolled else tl.load(entries + place * LANES)


@triton.jit
def put(STORAGE: tl.constexpr, entries: tl.tuple, place: tl.tensor, value: tl.tensor) -> tl.tuple:
    if STORAGE.unrolled:
        entries = with_register(entries, 0, place, value)
    else:
        tl.store(entries + place * LANES, value)
    return entries


@triton.jit
def blank(STORAGE: tl.constexpr, room: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """An array of zeros, which lives at `room` if it needs memory."""
    if STORAGE.unrolled:
        entries = (zeros(),) * COUNT
    else:
        entries = room
        for place in range(COUNT):
            tl.store(room + place * LANES, zeros())
    return entries


@triton.jit
def loaded(STORAGE: tl.constexpr, room: tl.tensor, source: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The triangle whose entries lie `LANES` apart from `source`, or an empty one outside `mask`."""
    if STORAGE.unrolled:
        entries: tl.tuple = ()
        for place in tl.static_range(STORAGE.size):
            entries += (tl.load(source + place * LANES, mask=mask, other=0.0),)
    else:
        entries = room
        for place in range(STORAGE.size):
            tl.store(room + place * LANES, tl.load(source + place * LANES, mask=mask, other=0.0))
    return entries


@triton.jit
def copied(STORAGE: tl.constexpr, room: tl.tensor, triangle: tl.tuple) -> tl.tuple:
    if not STORAGE.unrolled:
        keep(STORAGE, room, triangle)
        triangle = room
    return triangle


@triton.jit
def keep(STORAGE: tl.constexpr, target: tl.tensor, triangle: tl.tuple) -> None:
    """Store a triangle for `loaded`."""
    for place in STORAGE.loop(STORAGE.size):
        tl.store(target + place * LANES, get(STORAGE, triangle, place))


@triton.jit
def place_of(STORAGE: tl.constexpr, triangles: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Where an int64 run's triangle starts in an array of shape (runs / LANES, size, LANES)."""
    return triangles + (run // LANES * (STORAGE.size * LANES) + run % LANES)
