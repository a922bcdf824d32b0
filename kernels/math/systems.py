"""A small symmetric system in each lane, by LDL'.

A factor has the reciprocals of D on its diagonal, and a zero there leaves that column out. Right-hand sides
are further rows.
"""

from .lanes import Matrix, element, steps, with_element
from .primitives import Real, fma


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
