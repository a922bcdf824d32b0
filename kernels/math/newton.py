"""Logistic and Poisson fits by Newton's method (Nelder and Wedderburn, 1972), after `reweighting.whiten`.

A step that raises the loss is halved. Once a step gains next to nothing, the fit is done if no row's linear
predictor moves. If some still does, step after step, the loss has no least value: the rows are separated.
"""

from ..rules import NONFINITE, NOT_CONVERGED, OK, SEPARATED
from .lanes import Work, entry, lane_max, lane_sum, set_entry
from .losses import BINOMIAL, least_loss, likelihood
from .primitives import Mask, Real, exp, fma, log, where
from .reweighting import (
    CHANGE,
    CURVATURE,
    LINEAR,
    SLOPE,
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

_LEAST_GAIN = 2.0**-27  # for rows of weight 1
_LEAST_MOVE = 2.0**-7
_STRIKES = 3  # steps running that gain nothing and yet move
_LOSS_ROUNDING = 2.0**-44
_LIGHTEST = 2.0**-30  # of the mean weight: that of a row which is still heard before a strike


def _survey(work: Work, n: int, family: int) -> tuple[Real, Real, Real, Real, Real, Real, Mask]:
    """The mean and least weights; the weighted sums of y, of what the mean is a share of, and of 1 - y; the
    least loss; and whether every y and offset is one that the family can have."""
    count = zeros(work)
    weights, events, exposed, misses, least, flaws = count, count, count, count, count, count
    lightest = count - 1.0 / work.zero  # negated
    for first in range(0, n, work.step):
        y, weight, offset = get(work, TARGET, first), get(work, WEIGHT, first), get(work, LINEAR, first)
        weight = where(weight > 0.0, weight, 0.0)
        count, weights, events = (
            count + where(weight > 0.0, 1.0, 0.0),
            weights + weight,
            fma(weight, y, events),
        )
        lightest = where((weight > 0.0) & (-weight > lightest), -weight, lightest)
        misses = fma(weight, 1.0 - y, misses)
        flaws += where((y < 0.0) | ((y > 1.0) & (family == BINOMIAL)), 1.0, offset * 0.0)
        if family != BINOMIAL:
            exposed = fma(weight, exp(offset), exposed)
        if lane_max(abs(y * (1.0 - y)) + where(family == BINOMIAL, y * 0.0, y)) > 0.0:
            least = fma(weight, least_loss(family, y), least)
    mean = lane_sum(weights) / lane_sum(count)
    return (
        mean,
        -lane_max(lightest),
        lane_sum(events),
        lane_sum(exposed),
        lane_sum(misses),
        lane_sum(least),
        lane_sum(flaws) == 0.0,
    )


def _evaluate(work: Work, n: int, family: int, share: Real) -> tuple[Real, Real]:
    """Set the slopes and curvatures after a `share` of CHANGE. Returns the loss, and the penalty."""
    losses = zeros(work)
    penalties = losses
    for first in range(0, n, work.step):
        weight, eta = get(work, WEIGHT, first), fma(get(work, CHANGE, first), share, get(work, LINEAR, first))
        loss, slope, curvature = likelihood(family, get(work, TARGET, first), where(weight > 0.0, eta, 0.0))
        put(work, SLOPE, first, weight * where(weight > 0.0, slope, eta))
        put(work, CURVATURE, first, where(weight > 0.0, weight * curvature, -weight))
        losses += where(weight > 0.0, weight * loss, 0.0)
        penalties -= where(weight < 0.0, weight * eta * eta, 0.0)
    return lane_sum(losses), lane_sum(penalties) * 0.5


def _aim(work: Work, n: int, small: Work, share: Real) -> Real:
    """Take a `share` of CHANGE for good, and set the next from STEP. Returns its largest size in a row."""
    largest = zeros(work)
    for first in range(0, n, work.step):
        put(work, LINEAR, first, fma(get(work, CHANGE, first), share, get(work, LINEAR, first)))
        change = combined(work, first, small, STEP)
        put(work, CHANGE, first, change)
        largest = where((abs(change) > largest) & (get(work, WEIGHT, first) > 0.0), abs(change), largest)
    return lane_max(largest)


def newton(
    work: Work,
    n: int,
    small: Work,
    basis: Real,
    family: int,
    intercept: Mask,
    has_ridge: Mask,
    has_root: Mask,
    most_steps: int,
) -> tuple[Real, Real, Real, int]:
    """Leave the answer in THETA. Returns the status, the deviance, that of the null model, and the steps.

    If it `has_root`, the last step is one that `finishes`, at the answer.
    """
    zero, n_steps = work.zero, most_steps * 0
    unit, lightest, events, exposed, misses, least, is_valid = _survey(work, n, family)
    rarer = where((family == BINOMIAL) & (misses < events), misses, events)
    least_gain = where((rarer > 0.0) & (rarer < unit), rarer, unit) * _LEAST_GAIN
    # Heavy rows may be separated among themselves, and held back only by light ones.
    strike_gain = where(lightest > unit * _LIGHTEST, lightest, unit * _LIGHTEST) * _LEAST_GAIN
    strike_gain = where(strike_gain < least_gain, strike_gain, least_gain)
    slack = (abs(least) + abs(misses) + events) * _LOSS_ROUNDING
    status = where(
        is_valid, where(intercept & (rarer <= 0.0), zero + SEPARATED, zero - 1.0), zero + NONFINITE
    )
    clear(small, THETA)
    clear(small, STEP)
    if intercept & (status < 0.0):  # the null model
        level = lane_max(log(zeros(small) + events / where(family == BINOMIAL, misses, exposed)))
        set_entry(small.space, STEP * small.pitch, level / entry(basis, 0))
    _aim(work, n, small, zero)
    share, strikes, loss, null, last = zero + 1.0, n_steps, zero, zero, 1.0 / zero
    is_last = n_steps < 0
    while status < 0.0:
        loss, penalty = _evaluate(work, n, family, share)
        if ~(loss + penalty <= last + slack + abs(last) * _LOSS_ROUNDING) & (share > 0.0) & (n_steps > 0):
            share = where(share > 2.0**-100, share * 0.5, zero)
        else:
            add(small, THETA, STEP, share)
            null, last = where(n_steps == 0, loss, null), loss + penalty
            is_spent = n_steps >= most_steps
            gain, is_lost = set_step(work, n, small, basis, has_root & (is_last | is_spent))
            if is_last | is_spent:
                status = where(is_last & ~(has_ridge & is_lost), zero + OK, zero + NOT_CONVERGED)
            else:
                is_still, is_flat = (
                    _aim(work, n, small, share) < _LEAST_MOVE,
                    gain < least_gain + slack * _LOSS_ROUNDING,
                )
                strikes = strikes + 1 if gain < strike_gain + slack * _LOSS_ROUNDING else strikes * 0
                share, n_steps, is_last = zero + 1.0, n_steps + 1, is_flat & is_still
                if ~has_ridge & (is_lost | (~is_last & (strikes >= _STRIKES))):
                    status = zero + SEPARATED
                elif is_last & ~has_root & ~has_ridge:
                    add(small, THETA, STEP, share)
                    status, loss = zero + OK, loss - gain * 0.5
    return status, where(loss > least, (loss - least) * 2.0, zero), (null - least) * 2.0, n_steps
