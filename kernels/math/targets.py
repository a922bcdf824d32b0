"""The fit of one of many targets, from its products with the orthonormal columns of their one design."""

from ..rules import ARITHMETIC_EPS, ILL_CONDITIONED, LARGEST_SQUARES, PIVOT_USABLE, SMALLEST_SQUARES
from .primitives import Real, sqrt, where


def outcome(
    status: Real, squares: Real, explained: Real, level: Real, penalty: Real, accurate: Real
) -> tuple[Real, Real, Real]:
    """The design's `status`, or ILL_CONDITIONED for a target that needs a fit of its own; the norm; and r2.

    `explained` sums the squared products, and `level` is the product with the constant, if there is one.
    """
    rss, tss = squares - explained - penalty, squares - level * level
    rss = where(rss > 0.0, rss, 0.0)
    in_range = (squares > SMALLEST_SQUARES) & (squares < LARGEST_SQUARES)
    is_right = in_range & (tss >= squares * PIVOT_USABLE) & (rss >= squares * accurate)
    return where(is_right, status, ILL_CONDITIONED), sqrt(rss), (tss - rss) / tss


def rounding_of(terms: Real, squares: Real, shift: Real, weight: Real) -> Real:
    """As in `Solution`, where `terms` sums the coefficients' sizes times their columns' norms."""
    return (terms + sqrt(squares) + abs(shift) * sqrt(weight)) * ARITHMETIC_EPS
