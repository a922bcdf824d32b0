"""M-estimates by reweighted least squares (Holland and Welsch, 1977)."""

from ..rules import NONFINITE, NOT_CONVERGED, OK
from .lanes import Item, Matrix, any_lane, element, matrix, steps
from .losses import robust_weight
from .primitives import Mask, Real, Several, fma, sqrt, where
from .reweighting import (
    end_tile,
    largest_of,
    n_turns,
    no_equations,
    recalled,
    row_of,
    solved,
    tile_at,
    total_of,
    with_row,
)
from .systems import added, chosen, zeroed

_NORMAL_MEDIAN = 0.6744897501960817  # of the size of a standard normal value
_ROUNDING = 2.0**-46  # of the fitted values
_LEVEL_ROUNDING = 2.0**-51  # of the intercept, under which no step can move it
_LEAST_SPREAD = 2.0**-47  # of y about its mean, as a share of that; a constant leaves less
_STEPS_BETWEEN_LEAPS = 12


def _count(item: Item, theta: Matrix, guess: Real, is_known: Mask, is_first: Mask) -> Several:
    """Of the residuals' sizes: how many are above a guess, its two neighbours, the largest, and the rss."""
    count = item.blank
    below, largest, squares, above = count, count, count, count - 1.0 / item.zero  # the last is negated
    for start in range(0, item.length, item.tile_rows):
        tile = tile_at(item, start, is_first)
        for turn in steps(n_turns(item, tile)):
            y, weight, _, x = row_of(item, tile, turn)
            size = where(weight > 0.0, abs(y - recalled(item, x, theta, is_known)), 0.0)
            is_above = size > guess
            count, squares = count + where(is_above, 1.0, 0.0), fma(size, size, squares)
            below = where(~is_above & (size > below), size, below)
            above, largest = (
                where(is_above & (-size > above), -size, above),
                where(size > largest, size, largest),
            )
    return (
        total_of(item, count),
        largest_of(item, below),
        -largest_of(item, above),
        largest_of(item, largest),
        total_of(item, squares),
    )


def _median(item: Item, theta: Matrix, n_obs: Real, guess: Real, is_open: Mask) -> Several:
    """Of the residuals' sizes; then the largest, and the rss. Each pass moves the guess."""
    wanted, low, high, median = n_obs * 0.5, item.zero, 1.0 / item.zero, item.zero
    largest, rss, n_passes = item.zero, item.zero, 0
    while any_lane(is_open):
        n_above, before, after, largest, rss = _count(item, theta, guess, n_passes > 0, n_passes < 0)
        n_passes += 1
        is_low, is_found = n_above > wanted, abs(n_above - wanted) < 1.0
        low, high = where(is_low, after, low), where(is_low, where(high < largest, high, largest), before)
        own = where(n_above == wanted, (before + after) * 0.5, where(is_low, after, before))
        median, is_open = (
            where(is_open, where(is_found, own, low), median),
            is_open & ~is_found & (low < high),
        )
        # Near its median, the count under a size is about in proportion to it. Halving the range in
        # exponents now and then bounds the passes whatever it is.
        guess = where(guess > 0.0, guess * wanted / (n_obs - n_above), sqrt(rss / n_obs) * 0.5)
        guess = where(n_passes % 4 == 0, sqrt(low) * sqrt(high), guess)
        guess = where(guess > low, where(guess < high, guess, (low + high) * 0.5), low)
        guess = where(guess < high, guess, low)
    return median, largest, rss


def _reweigh(item: Item, theta: Matrix, loss: int, unit: Real, trims: Mask, is_known: Mask) -> Several:
    """The equations of a step. `unit` is one over the size at the tuning constant. If it `trims`, only
    smaller residuals count."""
    equations = no_equations(item)
    for start in range(0, item.length, item.tile_rows):
        tile = tile_at(item, start, start != start)
        for turn in steps(n_turns(item, tile)):
            y, own, _, x = row_of(item, tile, turn)
            residual = y - recalled(item, x, theta, is_known)
            weight = robust_weight(loss, abs(residual) * unit)[0]
            weight = where(own > 0.0, where(trims, where(abs(residual) * unit > 1.0, 0.0, own), weight), -own)
            equations = with_row(item, equations, x, weight * residual, weight)
        end_tile(item, tile)
    return equations


def _error_scale(item: Item, theta: Matrix, loss: int, unit: Real, n_obs: Real, rank: Real) -> Real:
    """What takes the place of sigma in the covariance: Huber's (1981) first estimate."""
    squares, slopes, slope_squares = item.blank, item.blank, item.blank
    for start in range(0, item.length, item.tile_rows):
        tile = tile_at(item, start, start != start)
        for turn in steps(n_turns(item, tile)):
            y, own, _, x = row_of(item, tile, turn)
            residual = y - recalled(item, x, theta, start == start)
            weight, slope = robust_weight(loss, abs(residual) * unit)
            pull, slope = where(own > 0.0, weight * residual, 0.0), where(own > 0.0, slope, 0.0)
            squares, slopes = fma(pull, pull, squares), slopes + slope
            slope_squares = fma(slope, slope, slope_squares)
    mean = total_of(item, slopes) / n_obs
    correction = 1.0 + rank / n_obs * (total_of(item, slope_squares) / n_obs / (mean * mean) - 1.0)
    return correction * sqrt(total_of(item, squares) / (n_obs - rank)) / abs(mean)


def _norm(vector: Matrix, start: int, p: int, zero: Real) -> Real:
    """Its squares neither overflow nor vanish."""
    total, squares = zero, zero
    for k in steps(start, p):
        total += abs(element(vector, 0, k))
    total = where(total > 0.0, total, 1.0)
    for k in steps(start, p):
        value = element(vector, 0, k) / total
        squares = fma(value, value, squares)
    return sqrt(squares) * total


def m_estimate(
    item: Item,
    space: Real,
    p: int,
    loss: int,
    n_obs: Real,
    rank: Real,
    tuning: Real,
    tolerance: Real,
    has_root: Mask,
    most_steps: int,
) -> Several:
    """The answer, whitened; the status; the rss and tss; the steps; the scale; and `_error_scale`.

    Where most rows fit exactly, the scale falls to zero only by a share in each step. So while it keeps
    falling, a fit of the small residuals' rows alone is tried, and kept if it leaps towards zero.
    """
    zero = item.zero
    theta, step, trial = zeroed(matrix(space, 0, p), p, zero), matrix(space, p, p), matrix(space, 2 * p, p)
    n_steps, since_leap, status = zero - 1.0, zero - 1.0, where(item.is_live, zero - 1.0, zero + NONFINITE)
    median, earlier, rss, tss, unit, leaps, is_taken = zero, zero, zero, zero, zero, zero != 0.0, zero == 0.0
    # Where most y are 0, the fitted values fall with the scale, and their rounding is no floor for it.
    _, _, least, largest, _ = _count(item, theta, zero, most_steps < 0, most_steps > 0)
    floor = where(least < largest, least, largest) * _ROUNDING
    while any_lane(status < 0.0):  # the first step, in which every residual counts as small, is least squares
        is_going = status < 0.0
        step = solved(item, _reweigh(item, theta, loss, unit, leaps, is_taken), step, zero != 0.0)[0]
        trial = added(trial, theta, step, where(is_going, zero + 1.0, zero), p)
        found, largest, own_rss = _median(item, trial, n_obs, median, is_going)
        is_taken = is_going & ~(leaps & (found > median * 2.0**-10))
        theta = chosen(theta, is_taken, trial, p)
        size = _norm(theta, 0, p, zero)
        explained = where(item.zero + item.first_slope > 0.0, _norm(theta, 1, p, zero), size)
        spread = own_rss + explained * explained
        spread = where(sqrt(spread) > size * _LEAST_SPREAD, spread, zero)
        rss, tss = where(is_taken, own_rss, rss), where(n_steps < 0.0, spread, tss)
        n_steps = where(is_taken, n_steps + 1.0, n_steps)
        median = where(is_taken, where(found * sqrt(n_obs) > size * _ROUNDING + floor, found, zero), median)
        least_step = median * tolerance + explained * _ROUNDING + size * _LEVEL_ROUNDING
        is_done = (median == 0.0) | ((n_steps > 0.0) & (_norm(step, 0, p, zero) <= least_step))
        ending = where(is_done, zero + OK, where(n_steps >= most_steps, zero + NOT_CONVERGED, status))
        status = where(is_taken, where((size + largest) * 0.0 == 0.0, ending, zero + NONFINITE), status)
        unit = (zero + 1.0) * _NORMAL_MEDIAN / (median * tuning)
        since_leap = where(
            is_taken, where(since_leap + 1.0 < _STEPS_BETWEEN_LEAPS, since_leap + 1.0, 0.0), since_leap
        )
        is_due = (since_leap == 0.0) & ~leaps
        leaps, earlier = is_due & (median < earlier * 0.75), where(is_due, median, earlier)
    errors = zero
    if has_root:
        errors = _error_scale(item, theta, loss, unit, n_obs, rank)
    errors = where(median > 0.0, errors, where(n_obs > rank, zero, zero / zero))
    return theta, status, rss, tss, n_steps, median / _NORMAL_MEDIAN, errors
