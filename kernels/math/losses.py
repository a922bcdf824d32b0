"""Losses other than the squared one, row by row, and the other elementwise rules of their steps."""

from .primitives import Mask, Real, exp, log, sqrt, where

BINOMIAL, POISSON, HUBER, BISQUARE = range(4)

LEAST_PIVOT = 2.0**-44  # of its diagonal entry
_SETTLED = 2.0**-12


def likelihood(family: int, y: Real, eta: Real) -> tuple[Real, Real, Real]:
    """At the linear predictor `eta`: the negative log-likelihood but for a constant, its downward slope,
    which is y less the mean, and its curvature, which is the variance."""
    if family == BINOMIAL:
        odds = exp(-abs(eta))  # of the less likely outcome
        likely = 1.0 / (odds + 1.0)
        unlikely, other = odds * likely, where(eta > 0.0, 1.0 - y, y)
        loss, variance = other * abs(eta) + log(odds + 1.0), likely * unlikely
        slope = where(eta > 0.0, unlikely - other, other - unlikely)
    else:
        variance = exp(eta)
        loss, slope = variance - y * eta, y - variance
    return loss, slope, variance


def least_loss(family: int, y: Real) -> Real:
    """That of `likelihood`, where the mean is y. Twice the excess over it is the deviance."""
    own, rest = where(y > 0.0, y, 1.0), where(y < 1.0, 1.0 - y, 1.0)
    return -(y * log(own)) + where(family == BINOMIAL, (y - 1.0) * log(rest), y)


def robust_weight(loss: int, size: Real) -> tuple[Real, Real]:
    """psi(u) / u and psi'(u), where the `size` of u is 1 at the tuning constant (Huber, 1964; Beaton and
    Tukey, 1974)."""
    left = where(size < 1.0, 1.0 - size * size, 0.0)
    if loss == HUBER:
        weight, slope = where(size > 1.0, 1.0 / size, 1.0), where(size > 1.0, left, left * 0.0 + 1.0)
    else:
        weight, slope = left * left, left * (left * 5.0 - 4.0)
    return weight, slope


def is_settled(family: int, y: Real, slope: Real, rate: Real) -> Mask:
    """Whether a row's y is at an end of its range and fitted all but perfectly, where the rarer
    outcome has a mean of `rate`. Such a row could go on for ever."""
    return ((y == 0.0) | ((y == 1.0) & (family == BINOMIAL))) & (abs(slope) < rate * _SETTLED)


def prepared_row(
    y: Real, weight: Real, offset: Real, place: Real, d: int, ridge: Real, scales: Mask
) -> tuple[Real, Real, Real, Real]:
    """A row's y, weight and offset as the steps take them, and the factor of its features.

    `place` counts from the end of the item's own rows, where those of the ridge begin. If it `scales`, a
    row is multiplied by the root of its weight, which becomes 1.
    """
    is_used = (place < 0) & (weight > 0.0)
    factor = where(is_used & scales, sqrt(weight), 1.0)
    weight = where(is_used, where(scales, 1.0, weight), where((place >= 0) & (place < d), -ridge, 0.0))
    return where(is_used, y * factor, 0.0), weight, where(is_used, offset, 0.0), factor


def judged_pivot(pivot: Real, diagonal: Real, own_basis: Real, weakest: Real) -> tuple[Real, Real]:
    """Of a step's equations: one over a pivot, or 0 to leave its column out; and the least share of its
    diagonal entry that any has kept so far. A column that the basis has dropped does not count."""
    share = where(diagonal > 0.0, pivot / diagonal, 0.0)
    return where(share > LEAST_PIVOT, 1.0 / pivot, 0.0), where(
        (own_basis == 0.0) | (share > weakest), weakest, share
    )
