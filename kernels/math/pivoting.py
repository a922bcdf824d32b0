"""A quick first try at the problem of `limits`, for few features, with an item in each lane.

Each round solves for the free coefficients afresh. The first rounds free and hold all that ask for it at
once (Judice and Pires, 1994), which mostly is enough. That can cycle, so later ones free the steepest alone,
and move only until one more is held (Lawson and Hanson, 1974). An item whose free columns are nearly
dependent, or that is not optimal in the end, is NOT_CONVERGED, and left to `active_set`.
"""

from ..rules import ILL_CONDITIONED, NOT_CONVERGED, OK
from .lanes import Matrix, any_lane, element, entry, matrix, steps, with_element
from .limits import (
    FLAT,
    MOST_DRIFT,
    clipped,
    fall,
    floor_and_ceiling,
    has_digits,
    heading,
    is_inside,
    is_optimal,
)
from .primitives import Mask, Real, Several, fma, sqrt, where
from .systems import eliminated, substituted

WIDEST = 16
_BLOCK_ROUNDS = 3
_LEAST_PIVOT = 2.0**-36  # of a diagonal entry of G


def n_elements(d: int) -> int:
    return (d + 2) * (d + 3) + 6 * (d + 1)


def _moments(
    moments: Matrix,
    units: Matrix,
    offsets: Matrix,
    means: Matrix,
    sums: Several,
    pitch: int,
    d: int,
    ridge: Real,
    pull: Real,
) -> tuple[Matrix, Matrix, Mask]:
    """G, with c and the tss as its last row; one over each column's norm; and whether all have digits."""
    gram, shift, squares = sums
    share, is_sound = 1.0 / entry(gram, 0), ridge == ridge
    for i in steps(d + 1):
        total = entry(gram, (i + 1) * pitch)
        mean = entry(shift, i) + total * share
        offsets = with_element(offsets, 0, i, total * share)
        means = with_element(means, 0, i, mean)
        for j in steps(i + 1):
            value = fma(element(offsets, 0, j), -total, entry(gram, (i + 1) * pitch + j + 1))
            moments = with_element(moments, i, j, fma(element(means, 0, j), mean * pull, value))
        own = element(moments, i, i)
        is_sound &= has_digits(own, total, mean * pull, entry(squares, i))
        if i < d:
            moments = with_element(moments, i, i, own + ridge)
            units = with_element(units, 0, i, where(own + ridge > 0.0, 1.0 / sqrt(own + ridge), 1.0))
    return moments, units, is_sound


def _slopes(slopes: Matrix, moments: Matrix, coef: Matrix, d: int, is_zero: Mask) -> Matrix:
    """Gb - c. The coefficients are not read if every lane's `is_zero`."""
    for i in steps(d):
        slopes = with_element(slopes, 0, i, -element(moments, d, i))
    if any_lane(~is_zero):
        for i in steps(d):
            own = element(coef, 0, i)
            slope = fma(element(moments, i, i), own, element(slopes, 0, i))
            for j in steps(i):
                slope = fma(element(moments, i, j), element(coef, 0, j), slope)
                slopes = with_element(slopes, 0, j, fma(element(moments, i, j), own, element(slopes, 0, j)))
            slopes = with_element(slopes, 0, i, slope)
    return slopes


def _n_free(sides: Matrix, d: int, zero: Real) -> Real:
    count = zero
    for j in steps(d):
        count += abs(element(sides, 0, j))
    return count


def _solved(
    factor: Matrix,
    first: Matrix,
    second: Matrix,
    moments: Matrix,
    coef: Matrix,
    sides: Matrix,
    d: int,
    penalty: Real,
    wanted: Real,
    is_alone: Mask,
) -> tuple[Matrix, Real, Mask]:
    """The factor, whose row d has the free coefficients; the sum's multiplier; and whether a pivot was lost.

    `first` and `second` are spare vectors. A free coefficient that `is_alone` is what the sum lacks.
    """
    zero = penalty * 0.0
    multiplier, is_zero, is_lost = zero, zero == 0.0, zero != 0.0
    for j in steps(d):
        held = where(element(sides, 0, j) == 0.0, element(coef, 0, j), 0.0)
        first = with_element(first, 0, j, held)
        wanted, is_zero = wanted - held, is_zero & (held == 0.0)
    second = _slopes(second, moments, first, d, is_zero)
    for i in steps(d):
        second = with_element(second, 0, i, -fma(element(sides, 0, i), penalty, element(second, 0, i)))
        factor, first, taken = eliminated(factor, first, i, i, moments, i, zero)
        own, is_free = element(moments, i, i), element(sides, 0, i) != 0.0
        is_kept = is_free & (own - taken > own * _LEAST_PIVOT)
        factor = with_element(factor, i, i, where(is_kept, 1.0 / (own - taken), 0.0))
        is_lost |= is_free & ~is_kept
    factor, first, taken = eliminated(factor, first, d, d, second, 0, zero)
    if any_lane(wanted == wanted):
        for j in steps(d):
            second = with_element(second, 0, j, zero + 1.0)
        factor, first, of_ones = eliminated(factor, first, d + 1, d, second, 0, zero)
        excess = -wanted
        for j in steps(d):
            excess = fma(element(factor, d, j), element(first, 0, j), excess)
        is_lost |= (wanted == wanted) & (of_ones == 0.0)
        multiplier = where((wanted == wanted) & ~is_lost, excess / of_ones, 0.0)
        for j in steps(d):
            value = fma(element(factor, d + 1, j), -multiplier, element(factor, d, j))
            factor = with_element(factor, d, j, where(is_alone, abs(element(sides, 0, j)) * wanted, value))
    return substituted(factor, d), multiplier, is_lost


def _moved(
    coef: Matrix,
    sides: Matrix,
    rooms: Matrix,
    ends: Matrix,
    trial: Matrix,
    units: Matrix,
    limits: Real,
    d: int,
    penalty: Real,
    rounding: Real,
    is_whole: Mask,
    is_alone: Mask,
) -> tuple[Matrix, Matrix, Mask]:
    """Go towards the `trial`, and hold those that get to their ends. Also returns whether any did.

    Unless the move `is_whole`, it stops at the first. One that `is_alone` stays free at its end, since the
    sum has no multiplier otherwise.
    """
    nearest = penalty * 0.0 + 2.0
    for j in steps(d):
        side, old, new = element(sides, 0, j), element(coef, 0, j), element(trial, 0, j)
        floor, ceiling = floor_and_ceiling(side > 0.0, entry(limits, j), entry(limits, d + j), penalty)
        near = rounding * element(units, 0, j)
        end = where(new - near <= floor, floor, ceiling)
        room = (end - old) / (new - old)
        is_out = (side != 0.0) & ((new - near <= floor) | (new + near >= ceiling))
        is_out &= ~(is_alone & (new >= floor) & (new <= ceiling))
        room = where(is_out, where(room < 1.0, where(room > 0.0, room, 0.0), 1.0), 2.0)
        rooms = with_element(rooms, 0, j, room)
        ends = with_element(ends, 0, j, end)
        nearest = where(room < nearest, room, nearest)
    share = where((nearest > 1.0) | is_whole, 1.0, nearest)
    for j in steps(d):
        old, new, is_held = element(coef, 0, j), element(trial, 0, j), element(rooms, 0, j) <= share
        value = where(share < 1.0, fma(new - old, share, old), new)
        coef = with_element(coef, 0, j, where(is_held, element(ends, 0, j), value))
        sides = with_element(sides, 0, j, where(is_held, 0.0, element(sides, 0, j)))
    return coef, sides, nearest <= 1.0


def solve(
    space: Real, sums: Several, pitch: int, d: int, limits: Real, ridge: Real, intercept: Mask
) -> tuple[Matrix, Real, Several]:
    """The coefficients, the intercept, and what `limits.outcome` takes.

    `sums` are the gram, shift and squares of `Sums`, and `limits` is a row of `Rule.limits`.
    """
    coef, sides, trial, units = (  # a side is the sign of a free coefficient, and 0 for a held one
        matrix(space, 0, d + 1),
        matrix(space, d + 1, d + 1),
        matrix(space, 2 * (d + 1), d + 1),
        matrix(space, 3 * (d + 1), d + 1),
    )
    first, second = matrix(space, 4 * (d + 1), d + 1), matrix(space, 5 * (d + 1), d + 1)
    factor = matrix(space, 6 * (d + 1), (d + 2) * (d + 3) // 2)
    moments = matrix(space, 6 * (d + 1) + (d + 2) * (d + 3) // 2, (d + 1) * (d + 2) // 2)
    weight, wanted, zero = entry(sums[0], 0), entry(limits, 2 * d + 1), where(ridge == ridge, 0.0, ridge)
    penalty, pull = entry(limits, 2 * d) * weight, where(intercept, zero, weight)
    moments, units, is_sound = _moments(moments, units, first, second, sums, pitch, d, ridge, pull)
    tss, is_zero = element(moments, d, d), zero == 0.0
    for j in steps(d):
        start = clipped(zero, entry(limits, j), entry(limits, d + j))
        coef, trial = with_element(coef, 0, j, start), with_element(trial, 0, j, start)
        sides, is_zero = with_element(sides, 0, j, zero), is_zero & (start == 0.0)

    multiplier, change, terms, worst, is_lost = zero, zero, zero, zero, ~is_sound
    is_blocked, n_rounds, goes_on = wanted == wanted, 0, any_lane(zero == zero)
    while goes_on:
        slopes = _slopes(first, moments, trial, d, is_zero & (n_rounds == 0))
        falls, change, terms, worst, steepest = second, zero, zero, zero, zero
        for j in steps(d):
            value, unit, slope = element(trial, 0, j), element(units, 0, j), element(slopes, 0, j)
            change = fma(value, slope - element(moments, d, j), change)
            terms = fma(abs(value), element(moments, j, j) * unit, terms)
            own = fall(value, slope + multiplier, entry(limits, j), entry(limits, d + j), penalty) * unit
            worst = where(own > worst, own, worst)
            own = where((element(sides, 0, j) == 0.0) & (value == element(coef, 0, j)), own, 0.0)
            falls, steepest = with_element(falls, 0, j, own), where(own > steepest, own, steepest)
        flat = (sqrt(tss) + terms) * FLAT
        is_open = ~is_lost & (is_blocked | (steepest > flat))
        goes_on = any_lane(is_open) & (n_rounds < 3 * d + 8)
        if goes_on:
            least = where(n_rounds < _BLOCK_ROUNDS, zero, where(is_blocked, 1.0 / zero, steepest))
            is_stuck, lacking = (wanted == wanted) & (_n_free(sides, d, zero) == 0.0), wanted
            for j in steps(d):
                lacking -= element(coef, 0, j)
            for j in steps(d):
                low, high, own = entry(limits, j), entry(limits, d + j), element(falls, 0, j)
                helps = where(lacking > 0.0, high - element(coef, 0, j), element(coef, 0, j) - low)
                is_freed = where(is_stuck, helps, where(own >= least, own - flat, 0.0)) > 0.0
                slope = where(
                    is_stuck,
                    where(lacking > 0.0, -1.0 / zero, 1.0 / zero),
                    element(slopes, 0, j) + multiplier,
                )
                side = where(heading(element(coef, 0, j), slope, high, penalty)[1], zero + 1.0, -1.0)
                sides = with_element(sides, 0, j, where(is_freed, side, element(sides, 0, j)))
            is_alone = (wanted == wanted) & (_n_free(sides, d, zero) == 1.0)
            solved, multiplier, loses = _solved(
                factor, first, second, moments, coef, sides, d, penalty, wanted, is_alone
            )
            for j in steps(d):
                value = where(element(sides, 0, j) == 0.0, element(coef, 0, j), element(solved, d, j))
                trial = with_element(trial, 0, j, value)
            rounding, is_whole = sqrt(tss) * (FLAT * 0.25), n_rounds < _BLOCK_ROUNDS
            coef, sides, is_blocked = _moved(
                coef, sides, first, second, trial, units, limits, d, penalty, rounding, is_whole, is_alone
            )
            is_lost |= loses
        n_rounds += 1

    level = entry(sums[1], d) + entry(sums[0], (d + 1) * pitch) / weight
    n_inside, squares, total, size = zero, zero, zero, zero
    for j in steps(d):
        value = element(coef, 0, j)
        n_inside += where(is_inside(value, entry(limits, j), entry(limits, d + j), penalty), zero + 1.0, zero)
        level -= value * (entry(sums[1], j) + entry(sums[0], (j + 1) * pitch) / weight)
        squares, total, size = fma(value, value, squares), total + value, size + abs(value)
    scale = sqrt(tss) + terms
    is_done = ~(is_lost | is_blocked | (abs(total - wanted) > size * MOST_DRIFT))
    is_done &= (worst <= scale * (FLAT * 4.0)) & is_optimal(worst, tss, change, terms)
    status = where(is_sound, where(is_done, zero + OK, zero + NOT_CONVERGED), zero + ILL_CONDITIONED)
    return coef, level, (status, n_inside, tss + change - ridge * squares, tss, scale * scale)
