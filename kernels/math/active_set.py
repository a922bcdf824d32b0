"""The problem of `limits` for one item of any width, by a primal active-set method.

The held coefficient with the steepest slope moves, and the free ones follow so as to keep theirs, until it is
free too or reaches its floor or ceiling. A free one that gets there first is held. This is Dantzig's method
for quadratic programmes. Its *tableau* is G swept on the free coefficients (Goodnight, 1979), with a last
row for the sum, so a step costs d^2 however correlated the columns are. Rounding builds up in the tableau,
so the slopes are then taken from G again, and another round starts from there if they are not yet flat.
"""

from ..rules import ILL_CONDITIONED, NOT_CONVERGED, OK
from .lanes import Work, entry, lane_max, lane_sum, row_part, set_entry, sync, whole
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
from .working import get, get_one, put

# The runs of `Work.space`. G and then c take d + 1 from _GRAM on, and so does the tableau after them.
COEF, _SLOPE, _STATE, _NORM, _LOW, _HIGH, _FLOOR, _CEILING, _COLUMN, _MEAN, _GRAM = range(11)
_HELD, _FREE, _STUCK = 0.0, 1.0, 2.0

_LEAST_PIVOT = 2.0**-46  # of a diagonal entry of G
_MOST_ROUNDS = 8


def n_runs(d: int) -> int:
    return _GRAM + 2 * (d + 1)


def _set_one(work: Work, run: int, k: int, value: Real) -> None:
    set_entry(work.space, run * work.pitch + k, value)


def _load(work: Work, gram: Real, pitch: int, shift: Real, limits: Real, ridge: Real, pull: Real) -> None:
    """`pull` is the total weight if there is no intercept, and else zero."""
    d, lanes, weight = work.d, work.lanes, entry(gram, 0)
    sync()
    for first in range(0, work.pitch, work.step):
        offset = row_part(gram, 1 + first, lanes, d - first) / weight
        low, high = row_part(limits, first, lanes, d - first), row_part(limits, d + first, lanes, d - first)
        put(work, _COLUMN, first, offset)
        put(work, _MEAN, first, row_part(shift, first, lanes, d - first) + offset)
        put(work, _LOW, first, low)
        put(work, _HIGH, first, high)
        put(work, COEF, first, clipped(where(low == low, 0.0, low), low, high))
    sync()
    for i in range(d + 1):
        total = entry(gram, i + 1)
        mean = (entry(shift, i) + total / weight) * pull
        for first in range(0, work.pitch, work.step):
            value = row_part(gram, (i + 1) * pitch + 1 + first, lanes, d - first)
            value = fma(get(work, _MEAN, first), mean, fma(get(work, _COLUMN, first), -total, value))
            put(
                work,
                _GRAM + i,
                first,
                where((lanes + first == i) & (lanes + first < d), value + ridge, value),
            )
    sync()


def _squares_of(gram: Real, pitch: int, shift: Real, squares: Real, i: int, pull: Real) -> tuple[Real, Mask]:
    """A column's entry on G's diagonal, without the ridge, and whether it has kept its digits."""
    weight, total, most = entry(gram, 0), entry(gram, i + 1), entry(squares, i)
    mean = entry(shift, i) + total / weight
    own = entry(gram, (i + 1) * (pitch + 1)) - total * (total / weight) + mean * mean * pull
    return own, has_digits(own, total, mean * pull, most)


def _meet_sum(work: Work, wanted: Real, slack: Real) -> None:
    """Share out what the coefficients lack of their sum, as far as their bounds allow, unless that is
    within `slack` of their sizes."""
    lacking, size = wanted, work.zero
    for first in range(0, work.pitch, work.step):
        lacking -= lane_sum(get(work, COEF, first))
        size += lane_sum(abs(get(work, COEF, first)))
    k, lacking = work.d * 0, where(abs(lacking) > size * slack, lacking, work.zero)
    while (k < work.d) & (lacking != 0.0):
        value, low, high = get_one(work, COEF, k), get_one(work, _LOW, k), get_one(work, _HIGH, k)
        moved = value + lacking
        kept = clipped(moved, low, high)
        _set_one(work, COEF, k, kept)
        lacking, k = moved - kept, k + 1


def _take_slopes(work: Work, multiplier: Real) -> tuple[Real, Real, Real]:
    """Set them from G. Returns b'Gb - 2c'b, b'b, and the sum of each coefficient's size times its norm."""
    change, squares, terms = work.zero, work.zero, work.zero
    for first in range(0, work.pitch, work.step):
        target, coef = get(work, _GRAM + work.d, first), get(work, COEF, first)
        slope = -target
        for i in range(work.d):
            slope = fma(get(work, _GRAM + i, first), get_one(work, COEF, i), slope)
        put(work, _SLOPE, first, slope + multiplier)
        put(work, _STATE, first, where(coef == coef, _HELD, coef))
        change += lane_sum(coef * (slope - target))
        squares += lane_sum(coef * coef)
        terms += lane_sum(abs(coef) * get(work, _NORM, first))
    sync()
    return change, squares, terms


def _steepest(work: Work, penalty: Real) -> tuple[Real, Real]:
    """Of the held coefficients: the steepest fall that one is allowed, over its norm, and its number."""
    best = get(work, _STATE, 0) * 0.0
    place = best
    for first in range(0, work.pitch, work.step):
        coef, slope = get(work, COEF, first), get(work, _SLOPE, first)
        own = fall(coef, slope, get(work, _LOW, first), get(work, _HIGH, first), penalty)
        own /= get(work, _NORM, first)
        is_better = (own > best) & (get(work, _STATE, first) == _HELD)
        best, place = where(is_better, own, best), where(is_better, work.lanes + first, place)
    steepest = lane_max(best)
    return steepest, lane_max(where(best == steepest, place, 0.0))


def _sweep(work: Work, k: int, sign: Real) -> None:
    """Free a coefficient if `sign` is 1, or hold it if -1."""
    tableau = _GRAM + work.d + 1
    unit = 1.0 / get_one(work, tableau + k, k)
    sync()
    for first in range(0, work.pitch, work.step):
        put(work, _COLUMN, first, get(work, tableau + k, first))
    sync()
    for first in range(0, work.pitch, work.step):
        is_own, scaled = work.lanes + first == k, get(work, _COLUMN, first) * -unit
        factors = where(is_own, unit * sign, scaled)
        for i in range(work.d + 1):
            before = where(is_own, 0.0, get(work, tableau + i, first))
            put(work, tableau + i, first, fma(factors, get_one(work, _COLUMN, i), before))
        put(work, tableau + k, first, where(is_own, -unit, scaled * -sign))
        put(work, _STATE, first, where(is_own, (sign + 1.0) * 0.5, get(work, _STATE, first)))
    sync()


def _set_off(work: Work, k: int, penalty: Real) -> tuple[Real, Real]:
    """Set a coefficient's floor and ceiling on its way down the slope. Returns that way's sign, and what
    the penalty adds to the slope there."""
    coef, slope = get_one(work, COEF, k), get_one(work, _SLOPE, k)
    low, high = get_one(work, _LOW, k), get_one(work, _HIGH, k)
    rises, is_positive = heading(coef, slope, high, penalty)
    floor, ceiling = floor_and_ceiling(is_positive, low, high, penalty)
    _set_one(work, _FLOOR, k, floor)
    _set_one(work, _CEILING, k, ceiling)
    return where(rises, work.zero + 1.0, work.zero - 1.0), where(is_positive, penalty, -penalty)


def _multiplier_rate(work: Work, k: int) -> Real:
    """How fast the sum's multiplier must change for the free coefficients to make up for coefficient k."""
    tableau, own, of_sum = _GRAM + work.d + 1, work.zero + 1.0, work.zero
    for first in range(0, work.pitch, work.step):
        is_free = get(work, _STATE, first) == _FREE
        own -= lane_sum(where(is_free, get(work, tableau + k, first), 0.0))
        of_sum += lane_sum(where(is_free, get(work, tableau + work.d, first), 0.0))
    return own / of_sum


def _blocker(work: Work, k: int, sign: Real, rate: Real) -> tuple[Real, Real, Real]:
    """Set the column of changes for each unit that coefficient k moves. Returns how far it can move before a
    coefficient gets to its floor or ceiling, which one that is, and the curvature on the way."""
    tableau, coef = _GRAM + work.d + 1, get(work, COEF, 0)
    nearest, place = where(coef == coef, work.zero - 1.0, coef) / work.zero, coef * 0.0  # negated
    for first in range(0, work.pitch, work.step):
        column = fma(get(work, tableau + work.d, first), rate, get(work, tableau + k, first)) * sign
        put(work, _COLUMN, first, column)
        is_own = work.lanes + first == k
        speed = where(is_own, sign, where(get(work, _STATE, first) == _FREE, -column, 0.0))
        end = where(speed > 0.0, get(work, _CEILING, first), get(work, _FLOOR, first))
        room = (get(work, COEF, first) - end) / speed
        is_nearer = (speed != 0.0) & (room > nearest)
        nearest, place = where(is_nearer, room, nearest), where(is_nearer, work.lanes + first, place)
    sync()
    room = lane_max(nearest)
    return -room, lane_max(where(nearest == room, place, 0.0)), get_one(work, _COLUMN, k) * sign


def _move(work: Work, k: int, sign: Real, length: Real, blocker: Real) -> None:
    """The `blocker`, unless it is -1, lands exactly on its floor or ceiling."""
    sync()
    for first in range(0, work.pitch, work.step):
        column, coef, is_free = (
            get(work, _COLUMN, first),
            get(work, COEF, first),
            get(work, _STATE, first) == _FREE,
        )
        floor, ceiling, is_own = (
            get(work, _FLOOR, first),
            get(work, _CEILING, first),
            work.lanes + first == k,
        )
        speed = where(is_own, sign, -column)
        moved = clipped(fma(speed, length, coef), floor, ceiling)
        moved = where(work.lanes + first == blocker, where(speed > 0.0, ceiling, floor), moved)
        put(work, COEF, first, where(is_free | is_own, moved, coef))
        put(work, _SLOPE, first, fma(where(is_free, 0.0, column), length, get(work, _SLOPE, first)))
    sync()


def _descend(work: Work, penalty: Real, lift: Real, flat: Real, multiplier: Real) -> Real:
    """One round, from a tableau with nothing free. Returns the multiplier.

    `lift` is positive if the sum is fixed. It is added to every entry of G, which changes no step that keeps
    the sum, and lets the tableau free columns that only the sum tells apart.
    """
    d, tableau = work.d, _GRAM + work.d + 1
    for i in range(d + 1):
        for first in range(0, work.pitch, work.step):
            is_column, value = work.lanes + first < d, get(work, _GRAM + i, first) + lift
            of_sum = where(work.lanes + first == d, where(i < d, work.zero + 1.0, work.zero), 0.0)
            put(work, tableau + i, first, where(is_column, where(i < d, value, 1.0), of_sum))
    sync()
    n_free, n_steps, is_moving, sign, extra = d * 0, d * 0, d < 0, work.zero, work.zero
    steepest, place = _steepest(work, penalty)
    while (is_moving | (steepest > flat)) & (n_steps < 12 * d + 60):
        k = whole(place)
        if ~is_moving:
            sign, extra = _set_off(work, k, penalty)
        slope, least = get_one(work, _SLOPE, k) + extra, (get_one(work, _GRAM + k, k) + lift) * _LEAST_PIVOT
        swept, turn, is_moving = k, work.zero, d < 0
        if (lift > 0.0) & (
            n_free == 0
        ):  # nothing could make up for a move, so the multiplier takes the slope
            sync()
            for first in range(0, work.pitch, work.step):
                put(work, _SLOPE, first, get(work, _SLOPE, first) - slope)
            multiplier, turn = multiplier - slope, work.zero + 1.0
        else:
            rate = work.zero
            if lift > 0.0:
                rate = _multiplier_rate(work, k)
            room, blocker, curvature = _blocker(work, k, sign, rate)
            length = where(slope * sign < 0.0, abs(slope), work.zero) / where(
                curvature > least, curvature, least
            )
            is_blocked = room <= length
            if is_blocked | ((curvature > least) & (get_one(work, tableau + k, k) > least)):
                length = where(is_blocked, room, length)
                _move(work, k, sign, length, where(is_blocked, blocker, work.zero - 1.0))
                multiplier += rate * sign * length
                is_moving, swept = is_blocked & (blocker != place), whole(where(is_blocked, blocker, place))
                turn = where(is_moving, work.zero - 1.0, where(is_blocked, work.zero, work.zero + 1.0))
            else:  # the free columns explain this one, and nothing ends the way
                _set_one(work, _STATE, k, work.zero + _STUCK)
        if turn != 0.0:
            _sweep(work, swept, turn)
            n_free += whole(turn)
        if ~is_moving:
            steepest, place = _steepest(work, penalty)
        n_steps += 1
    return multiplier


def solve(
    work: Work, sums: Several, pitch: int, limits: Real, ridge: Real, intercept: Mask
) -> tuple[Real, Several]:
    """As `pivoting.solve`, but the coefficients are left in the run COEF, and the gram must be whole."""
    gram, shift, squares = sums
    d, zero = work.d, work.zero
    pull, wanted = where(intercept, zero, entry(gram, 0)), entry(limits, 2 * d + 1)
    penalty, smallest = entry(limits, 2 * d) * entry(gram, 0), zero
    _load(work, gram, pitch, shift, limits, ridge, pull)
    tss, is_sound = _squares_of(gram, pitch, shift, squares, d, pull)
    for i in range(d):
        own, is_own_sound = _squares_of(gram, pitch, shift, squares, i, pull)
        is_sound, own = is_sound & is_own_sound, own + ridge
        smallest = where((own > 0.0) & ((own < smallest) | (smallest == 0.0)), own, smallest)
        _set_one(work, _NORM, i, own)
    smallest = where(smallest > 0.0, smallest, zero + 1.0)
    lift, multiplier = where(wanted == wanted, smallest, zero), zero
    for first in range(0, work.pitch, work.step):
        own_squares = where(work.lanes + first < d, get(work, _NORM, first), 0.0)
        put(work, _NORM, first, sqrt(where(own_squares > 0.0, own_squares, smallest)))
    sync()

    n_rounds, goes_on, is_done, rss, size = d * 0, is_sound, d < 0, zero, zero
    while goes_on:
        if lift > 0.0:  # steps keep the sum only as well as the tableau has kept its digits
            _meet_sum(work, wanted, where(n_rounds > 0, zero + MOST_DRIFT, zero))
        change, coef_squares, terms = _take_slopes(work, multiplier)
        rss, size, steepest = (
            tss + change - ridge * coef_squares,
            sqrt(tss) + terms,
            _steepest(work, penalty)[0],
        )
        is_done = is_optimal(steepest, tss, change, terms)
        is_flat = (steepest <= size * (FLAT * 4.0)) & (is_done | (n_rounds > 2))
        goes_on = ~(is_flat | (is_done & (n_rounds > 2))) & (n_rounds < _MOST_ROUNDS)
        if goes_on:
            flat = where(n_rounds > 1, sqrt(tss) + sqrt(abs(tss + change)), size) * FLAT
            multiplier = _descend(work, penalty, lift, flat, multiplier)
        n_rounds += 1

    level, n_inside = entry(shift, d) + entry(gram, d + 1) / entry(gram, 0), zero
    for first in range(0, work.pitch, work.step):
        coef = get(work, COEF, first)
        counts = is_inside(coef, get(work, _LOW, first), get(work, _HIGH, first), penalty)
        n_inside += lane_sum(where(counts, 1.0, 0.0))
        level -= lane_sum(coef * get(work, _MEAN, first))
    status = where(is_sound, where(is_done, zero + OK, zero + NOT_CONVERGED), zero + ILL_CONDITIONED)
    return level, (status, n_inside, rss, tss, size * size)
