"""The rules of `kernels/math`, compiled for Numba's vectors."""

import math

from ..math import binder, givens, inference, permutation, rank, student, sums, targets
from . import simd
from .launch import inline
from .simd import Mask, Vector, where


@inline
def or_nan(known: Mask, value: Vector) -> Vector:
    return where(known, value, math.nan)


_PRIMITIVES = {name: getattr(simd, name) for name in ("where", "sqrt", "log", "exp", "fma")}
bound = binder(inline, lambda value: value, _PRIMITIVES | {"or_nan": or_nan})

GIVENS, INFERENCE, PERMUTATION = map(bound, (givens, inference, permutation))
RANK, STUDENT, SUMS, TARGETS = map(bound, (rank, student, sums, targets))
