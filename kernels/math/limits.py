"""Least squares with an L1 penalty, bounds and a fixed sum: what `pivoting` and `active_set` share.

They minimise b'Gb / 2 - c'b + penalty |b|. A coefficient is *free*, with a slope of zero, or is *held* where
it is. A free one stays between its *floor* and its *ceiling*: its bounds, or zero if there is a penalty.
"""

from ..rules import LARGEST_SQUARES, NONFINITE, NOT_CONVERGED, OK, SMALLEST_SQUARES, TOO_FEW_ROWS
from .primitives import Mask, Real, Several, sqrt, where

FLAT = 2.0**-46  # of the largest that a slope's terms could be: no more than its rounding
MOST_DRIFT = 2.0**-38  # of the coefficients' sizes, from their fixed sum
_OPTIMAL = 2.0**-27  # of the largest that the slope itself could be
_LEAST_CENTRED = 2.0**-20  # of a column's squares about its shift


def clipped(value: Real, low: Real, high: Real) -> Real:
    return where(value < low, low, where(value > high, high, value))


def has_digits(own: Real, total: Real, raw_mean: Real, squares: Real) -> Mask:
    """`own` is a column's entry on G's diagonal, without the ridge; `total` and `squares` are its sums about
    its shift; and `raw_mean` is its mean, times 0 if there is an intercept."""
    is_zero = (own == 0.0) & (total == 0.0) & (raw_mean == 0.0)
    return (own >= squares * _LEAST_CENTRED) & (own < LARGEST_SQUARES) & ((own > SMALLEST_SQUARES) | is_zero)


def fall(coef: Real, slope: Real, low: Real, high: Real, penalty: Real) -> Real:
    """The steepest that a coefficient's bounds allow, up or down. `slope` leaves the penalty out."""
    up = where(coef < high, where(coef < 0.0, penalty, -penalty) - slope, 0.0)
    down = where(coef > low, where(coef > 0.0, penalty, -penalty) + slope, 0.0)
    return where(up > down, up, down)


def heading(coef: Real, slope: Real, high: Real, penalty: Real) -> tuple[Mask, Mask]:
    """Whether a coefficient rises on its way down the slope, and whether it is positive then."""
    rises = (coef < high) & (slope < where(coef < 0.0, penalty, -penalty))
    return rises, (coef > 0.0) | ((coef == 0.0) & rises)


def floor_and_ceiling(is_positive: Mask, low: Real, high: Real, penalty: Real) -> tuple[Real, Real]:
    return (
        where((penalty > 0.0) & is_positive & (low < 0.0), 0.0, low),
        where((penalty > 0.0) & ~is_positive & (high > 0.0), 0.0, high),
    )


def is_optimal(steepest: Real, tss: Real, change: Real, terms: Real) -> Mask:
    """`steepest` is the largest fall over its column's norm, `change` is b'Gb - 2c'b, and `terms` the sum of
    each coefficient's size times its norm."""
    # A constant y that is fitted exactly leaves no scale but that of the terms' rounding.
    rounding = where(tss > 0.0, 0.0, terms * (FLAT * 4.0))
    return steepest <= (sqrt(tss) + sqrt(abs(tss + change))) * _OPTIMAL + rounding


def is_inside(coef: Real, low: Real, high: Real, penalty: Real) -> Mask:
    """Whether a coefficient counts towards the rank."""
    return (coef > low) & (coef < high) & (abs(coef) + where(penalty > 0.0, 0.0, penalty + 1.0) > 0.0)


def outcome(
    found: Several,
    n_obs: Real,
    poisoned: Mask,
    min_obs: Real,
    n_params: Real,
    penalties: Real,
    wanted: Real,
    rss_accurate: float,
) -> tuple[Real, Mask, Real, Real, Real]:
    """The status to store, whether the parameters count, the coefficients' rank, the residual norm and r2.

    A solver has `found` its status, how many coefficients are inside, the rss and tss, and the scale of that
    rss's rounding. An rss that has lost its digits is NaN. A `min_obs` of 0 stands for the default: 1 with
    any `penalties`, and else the parameters that a `wanted` sum leaves to choose.
    """
    status, n_inside, rss, tss, scale = found
    zero = n_obs * 0.0
    n_fixed = where(wanted == wanted, zero + 1.0, zero)
    fewest = where((penalties > 0.0) | (n_params - n_fixed < 1.0), 1.0, n_params - n_fixed)
    status = where(n_obs < where(min_obs > 0.0, min_obs, fewest), zero + TOO_FEW_ROWS, status)
    status = where(poisoned, zero + NONFINITE, status)
    is_answered = (status == OK) | (status == NOT_CONVERGED)
    norm = sqrt(where(is_answered & (rss >= scale * rss_accurate), rss, zero / zero))
    r2 = where(is_answered & (tss > 0.0), (tss - abs(rss)) / tss, zero / zero)
    return status, is_answered, where(n_inside > 0.0, n_inside - n_fixed, zero), norm, r2
