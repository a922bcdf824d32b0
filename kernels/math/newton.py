"""Logistic and Poisson fits by Newton's method (Nelder and Wedderburn, 1972).

A step is halved until the loss falls by a share of what it promised (Armijo, 1966), so that none leaps to
where the loss is flat. Once a step gains next to nothing, the fit is done if no row's linear predictor moves.
If rows that are fitted perfectly still do, step after step, the loss seems to have no least value. So it does
if the curvature all but vanishes in some direction. But a row far out looks the same, so such a status has
INEXACT added, and the caller looks at the other rows.
"""

from ..rules import INEXACT, NONFINITE, NOT_CONVERGED, OK, SEPARATED
from .lanes import Item, Matrix, any_lane, element, entry, matrix, steps, with_element
from .losses import BINOMIAL, LEAST_PIVOT, is_settled, least_loss, likelihood
from .primitives import Mask, Real, Several, exp, fma, log, where
from .reweighting import (
    combined,
    end_tile,
    largest_of,
    n_turns,
    no_equations,
    row_of,
    solved,
    tile_at,
    total_of,
    with_row,
)
from .systems import added, chosen, squared_norm, zeroed

_LEAST_GAIN = 2.0**-27  # for rows of weight 1
_LEAST_MOVE = 2.0**-7
_FAR_OUT = 2.0**8  # a linear predictor beyond which moves count as shares of it
_STRIKES = 3  # steps running that gain nothing and yet move
_LOSS_ROUNDING = 2.0**-44
_WEAK_PIVOT = 2.0**-26  # under which a basis of the rows that matter would give more digits
_LEAST_KEPT = 2.0**-3  # of a step's gain; near the answer the loss falls by half of that
_LEAST_SHARE = 2.0**-100  # of a step
_LEAST_CURVATURE = 2.0**-34  # of a row's slope, so that one which is far wrong still bounds a step


def _survey(item: Item, family: int) -> Several:
    """The mean and least weights; the weighted sums of y, of what the mean is a share of, of 1 - y and of y
    times the offset; the least loss; and whether every y and offset is one that the family can have."""
    count = item.blank
    weights, events, exposed, misses, pulled, least, flaws = count, count, count, count, count, count, count
    lightest = count - 1.0 / item.zero  # negated
    for start in range(0, item.length, item.tile_rows):
        tile = tile_at(item, start, start == start)
        for turn in steps(n_turns(item, tile)):
            y, weight, offset, _ = row_of(item, tile, turn)
            weight = where(weight > 0.0, weight, 0.0)
            count, weights = count + where(weight > 0.0, 1.0, 0.0), weights + weight
            events, misses = fma(weight, y, events), fma(weight, 1.0 - y, misses)
            lightest = where((weight > 0.0) & (-weight > lightest), -weight, lightest)
            flaws += where((y < 0.0) | ((y > 1.0) & (family == BINOMIAL)), 1.0, offset * 0.0)
            if family != BINOMIAL:
                exposed, pulled = fma(weight, exp(offset), exposed), fma(weight * y, offset, pulled)
            if any_lane((y != 0.0) & ((y != 1.0) | (family != BINOMIAL))):
                least = fma(weight, least_loss(family, y), least)
    weight = total_of(item, weights)
    return (
        (weight, weight / total_of(item, count), -largest_of(item, lightest)),
        (total_of(item, events), total_of(item, exposed), total_of(item, misses), total_of(item, pulled)),
        total_of(item, least),
        total_of(item, flaws) == 0.0,
    )


def _evaluate(item: Item, family: int, theta: Matrix) -> Several:
    """The loss, the penalty, and the equations of a step."""
    losses, penalties, equations = item.blank, item.blank, no_equations(item)
    for start in range(0, item.length, item.tile_rows):
        tile = tile_at(item, start, start != start)
        for turn in steps(n_turns(item, tile)):
            y, weight, offset, x = row_of(item, tile, turn)
            eta, is_row = combined(item, x, theta) + offset, weight > 0.0
            loss, slope, curvature = likelihood(family, y, where(is_row, eta, 0.0))
            curvature = where(
                curvature > abs(slope) * _LEAST_CURVATURE, curvature, abs(slope) * _LEAST_CURVATURE
            )
            slope, curvature = weight * where(is_row, slope, eta), weight * where(is_row, curvature, -1.0)
            equations = with_row(item, equations, x, slope, curvature)
            losses, penalties = (
                fma(weight, where(is_row, loss, 0.0), losses),
                fma(where(is_row, 0.0, slope), eta, penalties),
            )
        end_tile(item, tile)
    return total_of(item, losses), total_of(item, penalties) * -0.5, equations


def _moves(item: Item, family: int, theta: Matrix, step: Matrix, rate: Real) -> tuple[Real, Real]:
    """The most that the step moves any row's linear predictor, and any that is not settled."""
    every, unsettled = item.blank, item.blank
    for start in range(0, item.length, item.tile_rows):
        tile = tile_at(item, start, start != start)
        for turn in steps(n_turns(item, tile)):
            y, weight, offset, x = row_of(item, tile, turn)
            eta = combined(item, x, theta) + offset
            move = abs(combined(item, x, step)) / (abs(eta) * (1.0 / _FAR_OUT) + 1.0)
            every = where((weight > 0.0) & (move > every), move, every)
            counts = (weight > 0.0) & ~is_settled(family, y, likelihood(family, y, eta)[1], rate)
            unsettled = where(counts & (move > unsettled), move, unsettled)
    return largest_of(item, every), largest_of(item, unsettled)


def _guess(
    item: Item, step: Matrix, params: Real, p: int, family: int, weight: Real, mean: Real, intercept: Mask
) -> tuple[Matrix, Real]:
    """From the null model to the answer, if the features were normal (Haggstrom, 1983); and Newton's gain.

    `params` are those of least squares, and `mean` is y's. Without an intercept there is no guess.
    """
    step, explained = zeroed(step, p, item.zero), item.zero
    for k in steps(p - 1, 0, -1):
        value, own = entry(params, k), entry(item.basis, k * p + k)
        for j in steps(k + 1, p):
            value -= entry(item.basis, j * p + k) * element(step, 0, j)
        value = where(intercept & (own != 0.0), value / own, 0.0)
        step, explained = with_element(step, 0, k, value), fma(value, value, explained)
    chance = where(family == BINOMIAL, mean, 0.0)
    variance = mean * (1.0 - chance)
    r2 = explained / weight / variance
    within = variance * where(family == BINOMIAL, where(r2 < 0.75, 1.0 - r2, 0.25), 1.0)
    for k in steps(p):
        value = element(step, 0, k) if k > 0 else (chance - 0.5) * r2 / entry(item.basis, 0)
        step = with_element(step, 0, k, where(explained > 0.0, value / within, 0.0))
    return step, where(explained > 0.0, explained / variance, 0.0)


def newton(
    item: Item,
    space: Real,
    params: Real,
    p: int,
    family: int,
    has_root: Mask,
    most_steps: int,
    is_rebased: Mask,
) -> Several:
    """The answer, whitened; the factor; the status; the deviance; the null model's; the steps; and the mean
    of the rarer outcome, or 1 if that is less.

    If it `has_root`, the last factor is at the answer. If it `is_rebased`, the basis leaves some rows out.
    """
    zero, intercept, has_ridge = item.zero, item.zero + item.first_slope > 0.0, item.ridge > 0.0
    theta, step, trial, found = (
        matrix(space, 0, p),
        matrix(space, p, p),
        matrix(space, 2 * p, p),
        matrix(space, 3 * p, p),
    )
    weights, sums, least, is_valid = _survey(item, family)
    weight, unit, lightest = weights
    events, exposed, misses, pulled = sums
    rarer = where((misses < events) & (family == BINOMIAL), misses, events)
    rate, exposed = (
        where((rarer > 0.0) & (rarer < weight), rarer / weight, 1.0),
        where(family == BINOMIAL, weight, exposed),
    )
    slack = (abs(least) + abs(misses) + events) * _LOSS_ROUNDING
    least_gain = where((rarer > 0.0) & (rarer < unit), rarer, unit) * _LEAST_GAIN + slack * _LOSS_ROUNDING
    status = where(
        is_valid, where(intercept & (rarer <= 0.0), zero + SEPARATED, zero - 1.0), zero + NONFINITE
    )
    status = where(item.is_live, status, zero + NONFINITE)

    level = log(item.blank + events / where(family == BINOMIAL, misses, exposed))
    level = where(intercept & (status < 0.0), level, 0.0)
    null = largest_of(item, likelihood(family, item.blank + events / exposed, level)[0]) * exposed - pulled
    theta = zeroed(theta, p, zero)
    if p > 0:
        theta = with_element(
            theta, 0, 0, where(intercept, largest_of(item, level) / entry(item.basis, 0), 0.0)
        )
    step, promised = _guess(item, step, params, p, family, weight, events / weight, intercept)
    share, strikes, n_steps, loss, last = zero + 1.0, zero, zero, zero, null
    factor, is_last = no_equations(item), zero != 0.0
    while any_lane(status < 0.0):
        is_going = status < 0.0
        trial = added(trial, theta, step, where(is_going, share, 0.0), p)
        own_loss, penalty, equations = _evaluate(item, family, trial)
        is_spent = (n_steps >= most_steps) | ((share == 0.0) & (n_steps > 0.0))
        found, gain, weakest, factor = solved(item, equations, found, has_root & (is_last | is_spent))
        highest = last + slack + abs(last) * _LOSS_ROUNDING - promised * share * _LEAST_KEPT
        is_taken = is_going & ((own_loss + penalty <= highest) | (share == 0.0))
        promised = where(is_taken, where(gain > least_gain, gain, 0.0), promised)
        theta, step = chosen(theta, is_taken, trial, p), chosen(step, is_taken, found, p)
        share = where(is_taken, 1.0, where((share > _LEAST_SHARE) & (n_steps > 0.0), share * 0.5, 0.0))
        loss, last = where(is_taken, own_loss, loss), where(is_taken, own_loss + penalty, last)

        # The rows of the basis have leverages of at most 1, which bounds their moves.
        goes_on = is_taken & ~is_last & ~is_spent
        is_flat = goes_on & (gain < least_gain)
        is_short = squared_norm(step, p, zero) < lightest * (_LEAST_MOVE * _LEAST_MOVE)
        move, unsettled = zero, zero
        if any_lane(is_flat & (is_rebased | ~is_short)):
            move, unsettled = _moves(item, family, theta, step, rate)
        is_still = is_flat & (move < _LEAST_MOVE)
        is_strike = is_flat & ~is_still & ~is_short & ~has_ridge & (unsettled < _LEAST_MOVE)
        strikes = where(is_strike, strikes + 1.0, where(is_taken, 0.0, strikes))
        skips_last = is_still & ~has_root & ~has_ridge  # the loss after it is known well enough
        theta = added(theta, theta, step, where(skips_last, zero + 1.0, zero), p)
        loss, n_steps = where(skips_last, loss - gain * 0.5, loss), where(goes_on, n_steps + 1.0, n_steps)

        ending = where(
            has_ridge, where(weakest > LEAST_PIVOT, zero + OK, zero + NOT_CONVERGED), zero + SEPARATED
        )
        is_sound = weakest > where(is_rebased, zero + LEAST_PIVOT, zero + _WEAK_PIVOT)
        status = where(is_taken & is_spent, zero + NOT_CONVERGED, status)
        status = where(
            (is_taken & is_last) | skips_last, where(is_sound, zero + OK, ending + INEXACT), status
        )
        status = where(is_taken & (strikes >= _STRIKES), ending + INEXACT, status)
        # Under the loss of one coin toss, every row is on its own side.
        is_parted = (least == 0.0) & (family == BINOMIAL) & ~has_ridge & (own_loss < lightest * 0.6875)
        status, is_last = where(is_going & is_parted, zero + SEPARATED, status), is_last | is_still
    return (
        theta,
        factor,
        status,
        where(loss > least, (loss - least) * 2.0, zero),
        where(null - least > slack, (null - least) * 2.0, zero),
        n_steps,
        rate,
    )
