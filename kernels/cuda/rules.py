"""The rules of `kernels/math`, compiled for Triton's tensors."""

import triton
import triton.language as tl

from ..math import binder, givens, inference, permutation, rank, student, sums, targets

_NAN = tl.constexpr(0x7FF8 << 48)  # as bits: Triton compares its globals with their former selves


@triton.jit
def or_nan(known: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(known, value, tl.full((), _NAN, tl.int64).to(tl.float64, bitcast=True))


# The interpreter replaces the attributes of `tl`, so these must look them up when they run.
@triton.jit
def _where(mask: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(mask, chosen, otherwise)


@triton.jit
def _abs(value: tl.tensor) -> tl.tensor:
    return tl.abs(value)


@triton.jit
def _sqrt(value: tl.tensor) -> tl.tensor:
    return tl.sqrt(value)


@triton.jit
def _log(value: tl.tensor) -> tl.tensor:
    return tl.log(value)


@triton.jit
def _exp(value: tl.tensor) -> tl.tensor:
    return tl.exp(value)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return a * b + c


_PRIMITIVES = {
    "where": _where,
    "abs": _abs,
    "sqrt": _sqrt,
    "log": _log,
    "exp": _exp,
    "fma": _fma,
    "or_nan": or_nan,
}
bound = binder(triton.jit, tl.constexpr, _PRIMITIVES | {"tl": tl, "Real": tl.tensor, "Mask": tl.tensor})

GIVENS, INFERENCE, PERMUTATION = map(bound, (givens, inference, permutation))
RANK, STUDENT, SUMS, TARGETS = map(bound, (rank, student, sums, targets))
