"""The loss of any parameters from an item's moments, and how near the optimum is close."""

from ..rules import FLOAT64_EPS
from ..training import StageJob
from .memory import FLOAT64, At, any_item, get, read, total
from .primitives import Mask, Real, sqrt, where
from .units import INFINITY, best_coefficient, best_intercept, known, moments_of

AIM = 0.25  # of the allowance: half a standard error, so that rounding the parameters keeps them within one
_CLOSE_TO_OPTIMUM = 0.01  # of the least loss

# Errors in a prediction, as shares of the size of its terms.
_ROUNDING = 4 * FLOAT64_EPS  # of one sum
_TRAINING_ROUNDING = 16 * FLOAT64_EPS  # of a step
_CENTRED_ROUNDING = FLOAT64_EPS / 16  # of y's mean, where centring has taken it out of the arithmetic
_PERFECT_ROUNDING = 2.0**-40  # where steps along a valley vanish; only for fits with no error to speak of


def penalty_of(ridge: Real, squares: Real) -> Real:
    return where(ridge == 0.0, 0.0, ridge * squares)


def allowance_of(
    rss: Real, optimum: Real, freedom: Real, weight: Real, size: Real, level: Real, mean: Real, centred: Mask
) -> Real:
    """How far above the optimum is close. One residual variance is one standard error at most.

    `size` is that of the terms of the optimum's residual about their means, and `level` that of the means.
    """
    rounding = (size + level) * _ROUNDING
    floor = where(rss <= weight * (rounding * rounding), size * _PERFECT_ROUNDING, size * _TRAINING_ROUNDING)
    # A constant y has no other size than its mean, and zeros have none.
    floor += where(centred, abs(mean) * _CENTRED_ROUNDING, level * _TRAINING_ROUNDING)
    floor = where(floor == 0.0, _PERFECT_ROUNDING, floor)
    variance, share = rss / where(freedom > 1.0, freedom, 1.0), optimum * _CLOSE_TO_OPTIMUM
    allowed, least = where(share < variance, share, variance), weight * floor * floor
    allowed = where(allowed < least, least, allowed)
    return where(allowed + least < INFINITY, allowed, 0.0)


def _factor(job: StageJob, at: At, place: int, j: int, from_best: Mask) -> Real:
    """Of column j in the residual of the coefficients at `place`, or in its difference from the best's."""
    coef = read(job.answer, place + j, j < at.d)
    return where(from_best, coef - known(best_coefficient(job, at, j)), where(j == at.d, -1.0, coef))


def _mean_and_variance(job: StageJob, at: At, place: int, weight: Real, from_best: Mask) -> tuple[Real, Real]:
    """Of `factors @ row`. Rounding may leave less than zero; an overflow must not pass for it."""
    mean, offset, squares = at.zero, at.zero, at.zero
    for first in range(0, at.d + 1, at.step):
        j = first + at.column
        inside, factor, pull = j <= at.d, _factor(job, at, place, j, from_best), at.zero + j * 0
        for i in range(at.d + 1):
            entry = read(job.gram, (at.item * (at.d + 2) + i + 1) * (at.d + 2) + j + 1, inside)
            pull += entry * _factor(job, at, place, at.item * 0 + i, from_best)
        own_offset, own_mean, _ = moments_of(job, at, j, weight)
        mean, offset = mean + total(factor * own_mean, inside), offset + total(factor * own_offset, inside)
        squares += total(pull / weight * factor, inside)
    return mean, abs(squares - offset * offset)


def measure(job: StageJob, at: At, run: int, intercept: Real, weight: Real, level: Real) -> tuple[Real, Real]:
    """For a run in `job.answer`: the rss, and at least the loss above the optimum, but for rounding.

    Both are measured from the optimum, so that no digits are lost in a difference of losses.
    """
    place, ridge = run * (at.d + at.sizes.lead) + at.sizes.lead, get(job.ridge, at.item, FLOAT64)
    gap_size, own_size, slope, gap_squares = at.zero, at.zero, at.zero, at.zero
    for first in range(0, at.d + 1, at.step):
        j = first + at.column
        inside, deviation = j <= at.d, sqrt(moments_of(job, at, j, weight)[2])
        gap, own = _factor(job, at, place, j, at.zero == 0.0), _factor(job, at, place, j, at.zero != 0.0)
        gap_size += total(abs(gap) * deviation, inside)
        own_size += total(abs(own) * deviation, inside)
        slope += total(known(best_coefficient(job, at, j)) * gap, inside)
        gap_squares += total(gap * gap, inside)
    mean, variance = _mean_and_variance(job, at, place, weight, at.zero == 0.0)
    bias, norm = intercept - best_intercept(job, at) + mean, get(job.best_norm, at.item, FLOAT64)
    # With a ridge, rss has a slope at the optimum.
    rss = abs((variance + bias * bias) * weight + norm * norm - penalty_of(ridge, slope * 2.0))
    bias = abs(bias) - level * _ROUNDING
    bias = where(bias < 0.0, 0.0, bias)
    variance += gap_size * _ROUNDING * gap_size  # all that a flat valley could hide
    excess = (variance + bias * bias) * weight + penalty_of(ridge, gap_squares)
    near = gap_size <= own_size
    if any_item(~near):  # zero is nearer, and loses fewer
        mean, variance = _mean_and_variance(job, at, place, weight, at.zero != 0.0)
        rss = where(near, rss, (variance + (intercept + mean) * (intercept + mean)) * weight)
    return rss, excess
