"""Losses other than the squared one, row by row."""

from .primitives import Real, exp, log, where

BINOMIAL, POISSON, HUBER, BISQUARE = range(4)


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
