"""M-estimates by reweighted least squares (Holland and Welsch, 1977), after `reweighting.whiten`."""

from ..rules import NONFINITE, NOT_CONVERGED, OK
from .lanes import Work, entry, lane_max, lane_sum
from .losses import robust_weight
from .primitives import Mask, Real, fma, sqrt, where
from .reweighting import (
    CHANGE,
    CURVATURE,
    LINEAR,
    SLOPE,
    SPARE,
    STEP,
    TARGET,
    THETA,
    WEIGHT,
    add,
    clear,
    combined,
    set_step,
    zeros,
)
from .working import get, put

_NORMAL_MEDIAN = 0.6744897501960817  # of the size of a standard normal value
_ROUNDING = 2.0**-46  # of the fitted values
_LEVEL_ROUNDING = 2.0**-51  # of the intercept, under which no step can move it
_STEPS_BETWEEN_LEAPS = 12


def _set_residuals(work: Work, n: int, small: Work) -> tuple[Real, Real]:
    """In LINEAR, and their sizes in CHANGE, or -1 where there is no row. Returns the largest, and the rss."""
    largest = zeros(work)
    squares = largest
    for first in range(0, n, work.step):
        residual = get(work, TARGET, first) - combined(work, first, small, THETA)
        size = where(get(work, WEIGHT, first) > 0.0, abs(residual), -1.0)
        put(work, LINEAR, first, residual)
        put(work, CHANGE, first, size)
        largest, squares = (
            where(size > largest, size, largest),
            where(size > 0.0, fma(size, size, squares), squares),
        )
    return lane_max(largest), lane_sum(squares)


def _least_size(work: Work, n: int, largest: Real) -> Real:
    """Of the sizes that are not zero."""
    negated = zeros(work) - largest
    for first in range(0, n, work.step):
        size = get(work, CHANGE, first)
        negated = where((size > 0.0) & (-size > negated), -size, negated)
    return -lane_max(negated)


def _median(work: Work, n: int, n_obs: Real, largest: Real, guess: Real) -> Real:
    """Of the sizes, which stay where they are. A pass counts those above a guess and finds its neighbours."""
    wanted, low, high, median = n_obs * 0.5, work.zero, largest, work.zero - 1.0
    n_passes = n * 0
    while median < 0.0:
        count = zeros(work)
        below, above = count - 1.0, count - largest  # the second is negated
        for first in range(0, n, work.step):
            size = get(work, CHANGE, first)
            is_above = size > guess
            count += where(is_above, 1.0, 0.0)
            below, above = (
                where(~is_above & (size > below), size, below),
                where(is_above & (-size > above), -size, above),
            )
        n_above, before, after = lane_sum(count), lane_max(below), -lane_max(above)
        if n_above == wanted:
            median = (before + after) * 0.5
        elif abs(n_above - wanted) < 1.0:
            median = where(n_above > wanted, after, before)
        else:
            low, high = where(n_above > wanted, after, low), where(n_above > wanted, high, before)
            n_passes += 1
            # Near its median, the count under a size is about in proportion to it. Halving the range in
            # exponents now and then bounds the passes whatever it is.
            guess = where(n_passes % 4 == 0, sqrt(low) * sqrt(high), guess * wanted / (n_obs - n_above))
            guess = where(guess > low, where(guess < high, guess, (low + high) * 0.5), low)
            guess = where(guess < high, guess, low)
            median = where(low < high, median, low)
    return median


def _reweigh(work: Work, n: int, loss: int, unit: Real, trims: Mask) -> None:
    """`unit` is one over the size at the tuning constant. If it `trims`, only smaller residuals count."""
    for first in range(0, n, work.step):
        residual, own = get(work, LINEAR, first), get(work, WEIGHT, first)
        weight = robust_weight(loss, abs(residual) * unit)[0]
        weight = where(
            own > 0.0, where(trims, where(abs(residual) * unit > 1.0, own * 0.0, own), weight), -own
        )
        put(work, SLOPE, first, weight * residual)
        put(work, CURVATURE, first, weight)


def _error_scale(work: Work, n: int, loss: int, unit: Real, n_obs: Real, rank: Real) -> Real:
    """What takes the place of sigma in the covariance: Huber's (1981) first estimate."""
    squares = zeros(work)
    slopes, slope_squares = squares, squares
    for first in range(0, n, work.step):
        residual, is_row = get(work, LINEAR, first), get(work, WEIGHT, first) > 0.0
        weight, slope = robust_weight(loss, abs(residual) * unit)
        pull, slope = where(is_row, weight * residual, 0.0), where(is_row, slope, 0.0)
        squares, slopes, slope_squares = (
            fma(pull, pull, squares),
            slopes + slope,
            fma(slope, slope, slope_squares),
        )
    mean = lane_sum(slopes) / n_obs
    correction = 1.0 + rank / n_obs * (lane_sum(slope_squares) / n_obs / (mean * mean) - 1.0)
    return correction * sqrt(lane_sum(squares) / (n_obs - rank)) / abs(mean)


def _norm(small: Work, run: int, start: int) -> Real:
    """Its squares neither overflow nor vanish."""
    total, squares = small.zero, small.zero
    for k in range(start, small.d):
        total += abs(entry(small.space, run * small.pitch + k))
    total = where(total > 0.0, total, small.zero + 1.0)
    for k in range(start, small.d):
        value = entry(small.space, run * small.pitch + k) / total
        squares += value * value
    return sqrt(squares) * total


def m_estimate(
    work: Work,
    n: int,
    small: Work,
    basis: Real,
    loss: int,
    first_slope: int,
    n_obs: Real,
    rank: Real,
    tuning: Real,
    tolerance: Real,
    most_steps: int,
) -> tuple[Real, Real, Real, int, Real, Real]:
    """Leave the answer in THETA. Returns the status, rss and tss, the steps, the scale, and `_error_scale`.

    Where most rows fit exactly, the scale falls to zero only by a share in each step. So while it keeps
    falling, a fit of the small residuals' rows alone is tried, and kept if it leaps towards zero.
    """
    zero, n_steps, status = work.zero, most_steps * 0 - 1, work.zero - 1.0
    median, earlier, rss, tss, unit, leaps = zero, zero, zero, zero, zero, n_steps > 0
    clear(small, THETA)
    # Where most y are 0, the fitted values fall with the scale, and their rounding is no floor for it.
    floor = _least_size(work, n, _set_residuals(work, n, small)[0]) * _ROUNDING
    while status < 0.0:  # the first step, in which every residual counts as small, is least squares
        _reweigh(work, n, loss, unit, leaps)
        set_step(work, n, small, basis, n < 0)
        clear(small, SPARE)
        add(small, SPARE, THETA, zero + 1.0)
        add(small, THETA, STEP, zero + 1.0)
        largest, rss = _set_residuals(work, n, small)
        found = _median(work, n, n_obs, largest, where(n_steps < 0, sqrt(rss / n_obs) * 0.5, median))
        if leaps & (found > median * 2.0**-10):
            clear(small, THETA)
            add(small, THETA, SPARE, zero + 1.0)
            rss = _set_residuals(work, n, small)[1]
        else:
            size, explained = _norm(small, THETA, n * 0), _norm(small, THETA, first_slope)
            tss, n_steps = where(n_steps < 0, rss + explained * explained, tss), n_steps + 1
            median = where(found * sqrt(n_obs) > size * _ROUNDING + floor, found, zero)
            rounding = explained * _ROUNDING + size * _LEVEL_ROUNDING
            is_done = (median == 0.0) | (
                (n_steps > 0) & (_norm(small, STEP, n * 0) <= median * tolerance + rounding)
            )
            status = where(is_done, zero + OK, where(n_steps >= most_steps, zero + NOT_CONVERGED, status))
            status = where((size + largest) * 0.0 == 0.0, status, zero + NONFINITE)
            unit = (zero + 1.0) * _NORMAL_MEDIAN / (median * tuning)
        is_due = (n_steps % _STEPS_BETWEEN_LEAPS == 0) & ~leaps
        leaps, earlier = is_due & (median < earlier * 0.75), where(is_due, median, earlier)
    errors = where(
        median > 0.0, _error_scale(work, n, loss, unit, n_obs, rank), where(n_obs > rank, zero, zero / zero)
    )
    return status, rss, tss, n_steps, median / _NORMAL_MEDIAN, errors
