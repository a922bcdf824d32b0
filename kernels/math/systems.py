"""A small symmetric system in each lane, by LDL', and sums of vectors.

A factor has the reciprocals of D on its diagonal, and a zero there leaves that column out. Right-hand sides
are further rows.
"""

from .lanes import Matrix, element, steps, with_element
from .primitives import Mask, Real, fma, where


def eliminated(
    factor: Matrix, undivided: Matrix, i: int, count: int, source: Matrix, k: int, zero: Real
) -> tuple[Matrix, Matrix, Real]:
    """Set `count` elements of the factor's row i from row k of `source`, and the vector of them times D.

    Also returns what they take from that row's diagonal.
    """
    taken = zero
    for j in steps(count):
        value = zero + element(source, k, j)
        for m in steps(j):
            value = fma(element(undivided, 0, m), -element(factor, j, m), value)
        divided = value * element(factor, j, j)
        taken = fma(value, divided, taken)
        undivided = with_element(undivided, 0, j, value)
        factor = with_element(factor, i, j, divided)
    return factor, undivided, taken


def substituted(factor: Matrix, d: int) -> Matrix:
    """Turn row d, a right-hand side that was `eliminated`, into the answer."""
    for i in steps(d - 2, -1, -1):
        value = element(factor, d, i)
        for j in steps(d - 1, i, -1):
            value = fma(element(factor, j, i), -element(factor, d, j), value)
        factor = with_element(factor, d, i, value)
    return factor


def zeroed(vector: Matrix, count: int, zero: Real) -> Matrix:
    for k in steps(count):
        vector = with_element(vector, 0, k, zero)
    return vector


def added(target: Matrix, vector: Matrix, step: Matrix, share: Real, count: int) -> Matrix:
    """With a `share` of 0 the step need not be finite."""
    for k in steps(count):
        own = element(vector, 0, k)
        target = with_element(target, 0, k, where(share == 0.0, own, fma(element(step, 0, k), share, own)))
    return target


def chosen(vector: Matrix, is_replaced: Mask, other: Matrix, count: int) -> Matrix:
    for k in steps(count):
        vector = with_element(vector, 0, k, where(is_replaced, element(other, 0, k), element(vector, 0, k)))
    return vector


def squared_norm(vector: Matrix, count: int, zero: Real) -> Real:
    total = zero
    for k in steps(count):
        total = fma(element(vector, 0, k), element(vector, 0, k), total)
    return total
