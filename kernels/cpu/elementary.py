"""exp and log on whole vectors, to about an ulp. LLVM's own call the C library once for each lane."""

import math

from .launch import inline
from .simd import Vector, exponent_of, fma, power_of_two, where

_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")  # its products with exponents are exact
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_ROUNDER = 1.5 * 2.0**52
_EXP_TERMS = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_LOG_TERMS = tuple(2 / k for k in range(21, 0, -2))


@inline
def exp(x: Vector) -> Vector:
    """Below -708 and above 709 it is that of the limit."""
    x = where(x < -708.0, -708.0, where(x > 709.0, 709.0, x))
    twos = fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    r = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, x))
    a, b, c, d, e, f, g, h, i, j, k, m, n, o = _EXP_TERMS
    square = r * r  # two chains, which run side by side
    odd = fma(fma(fma(fma(fma(fma(square, a, c), square, e), square, g), square, i), square, k), square, n)
    even = fma(fma(fma(fma(fma(fma(square, b, d), square, f), square, h), square, j), square, m), square, o)
    return fma(odd, r, even) * power_of_two(twos)


@inline
def log(x: Vector) -> Vector:
    """Of positive, normal numbers: from the series of 2 atanh((m - 1) / (m + 1)), for m near 1."""
    twos = exponent_of(x * math.sqrt(2))
    near = x * power_of_two(-twos)
    s = (near - 1.0) / (near + 1.0)
    a, b, c, d, e, f, g, h, i, j, k = _LOG_TERMS
    square = s * s
    fourth = square * square
    even = fma(fma(fma(fma(fma(fourth, a, c), fourth, e), fourth, g), fourth, i), fourth, k)
    odd = fma(fma(fma(fma(fourth, b, d), fourth, f), fourth, h), fourth, j)
    return fma(twos, math.log(2), fma(odd, square, even) * s)
