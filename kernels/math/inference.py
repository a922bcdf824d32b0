"""Standard errors and tests, from the classical error of a parameter for residuals of size 1."""

from ..rules import FULL_LEVERAGE
from .primitives import Real, or_nan, sqrt, where

_ROUNDED_RATIO = 2.0**-40


def residual_freedom(count: Real, rank: Real) -> Real:
    return or_nan(count > rank, count - rank)


def standard_error(estimate: Real, unit_error: Real, ratio: Real, residual_norm: Real, freedom: Real) -> Real:
    """`ratio` is the robust variance over the classical one. A two-way one may be truly negative."""
    error = unit_error * (residual_norm / sqrt(freedom)) * sqrt(where(ratio < 0.0, 0.0, ratio))
    return or_nan((estimate == estimate) & (ratio > -_ROUNDED_RATIO), error)


def t_value(estimate: Real, error: Real, unit_error: Real, rounding: Real, freedom: Real) -> Real:
    """NaN where the estimate and its error are both rounding, whose ratio means nothing."""
    resolution = unit_error * rounding
    return or_nan(~((abs(estimate) <= resolution) & (error * sqrt(freedom) <= resolution)), estimate / error)


def residual_unit(residual_norm: Real, divisor: Real) -> Real:
    """What a sandwich multiplies residuals by, so that it comes out in units of the classical variance."""
    return where(residual_norm > 0.0, sqrt(divisor) / residual_norm, 0.0)


def leverage_discount(leverage: Real) -> Real:
    """It divides HC3's residuals, and its root HC2's (MacKinnon and White, 1985)."""
    return or_nan(leverage < FULL_LEVERAGE, 1.0 - leverage)


def cluster_factor(n_clusters: Real, n_obs: Real, rank: Real) -> Real:
    """The small-sample correction of Stata and statsmodels."""
    return or_nan(n_clusters > 1.0, n_clusters / (n_clusters - 1.0) * ((n_obs - 1.0) / (n_obs - rank)))
