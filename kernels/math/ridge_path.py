"""The loss on one fold of ridge fits to the other folds, with a penalty in each lane."""

from .lanes import Work, choose, entry, row_part, set_row, sync
from .primitives import Mask, Real, fma, where
from .working import get, get_one

# Of a column's squares in all the folds.
_LEAST_PIVOT = 2.0**-42  # what is less may be their rounding, so with no ridge the column is dropped
_LEAST_TRUSTED = 2.0**-36  # what is less has too few digits, so with a ridge the loss is NaN

# The runs of the moments' `Work.space`. Then d + 1 hold the other folds' moments, and d + 1 the fold's own.
_OFFSET, _OWN_OFFSET, _APART, _MEAN, _LEVEL, _MOMENTS = range(6)


def n_runs(d: int) -> int:
    return _MOMENTS + 2 * (d + 1)


def n_factor_runs(d: int) -> int:
    """Of the factor's `Work.space`, whose pitch is its step: a triangle of d + 1 rows, then one more row."""
    return (d + 1) * (d + 4) // 2


def set_moments(
    work: Work, gram: Real, shift: Real, own_gram: Real, own_shift: Real, intercept: Mask
) -> None:
    """From the sums of all the folds and from one's own, with a column in each lane."""
    d, lanes, space, pitch = work.d, work.lanes, work.space, work.pitch
    weight, own_weight = entry(gram, 0), entry(own_gram, 0)
    rest, pull = 1.0 / (weight - own_weight), choose(intercept, work.zero, weight - own_weight)
    sync()
    for first in range(0, pitch, work.step):
        count = d + 1 - first
        base, own_base = row_part(shift, first, lanes, count), row_part(own_shift, first, lanes, count)
        offset = row_part(gram, 1 + first, lanes, count) * (1.0 / weight)
        own_offset = row_part(own_gram, 1 + first, lanes, count) * (1.0 / own_weight)
        apart = (own_base - base) + (own_offset - offset)
        set_row(space, _OFFSET * pitch + first, lanes, offset)
        set_row(space, _OWN_OFFSET * pitch + first, lanes, own_offset)
        set_row(space, _APART * pitch + first, lanes, apart)
        set_row(space, _MEAN * pitch + first, lanes, base + offset - apart * (own_weight * rest))
        level = where(intercept, apart * (weight * rest), own_base + own_offset)  # the fold's mean, as fitted
        set_row(space, _LEVEL * pitch + first, lanes, level)
    sync()
    for i in range(d + 1):
        spread, mean = get_one(work, _APART, i) * own_weight * weight * rest, get_one(work, _MEAN, i) * pull
        for first in range(0, i + 1, work.step):
            place, count = (i + 1) * (d + 2) + 1 + first, d + 1 - first
            own = fma(
                get(work, _OWN_OFFSET, first),
                -entry(own_gram, i + 1),
                row_part(own_gram, place, lanes, count),
            )
            every = fma(get(work, _OFFSET, first), -entry(gram, i + 1), row_part(gram, place, lanes, count))
            others = fma(get(work, _MEAN, first), mean, fma(get(work, _APART, first), -spread, every - own))
            set_row(space, (_MOMENTS + i) * pitch + first, lanes, others)
            set_row(space, (_MOMENTS + d + 1 + i) * pitch + first, lanes, own)
    sync()


def held_out_loss(moments: Work, work: Work, gram: Real, own_weight: Real, ridge: Real) -> Real:
    """The weighted sum of the fold's squared errors, after `set_moments`."""
    d, lanes, step, space, zero = work.d, work.lanes, work.step, work.space, ridge * 0.0
    last, undivided = d * (d + 1) // 2, (d + 1) * (d + 2) // 2
    lost = where(ridge > 0.0, zero / zero, zero)
    sync()
    # LDL' of the other folds' moments, with reciprocals on the diagonal. y's row is then L^-1 X'y over D.
    for i in range(d + 1):
        own, pivot = i * (i + 1) // 2, ridge + get_one(moments, _MOMENTS + i, i)
        for j in range(i):
            other, value = j * (j + 1) // 2, zero + get_one(moments, _MOMENTS + i, j)
            for k in range(j):
                value = fma(get(work, undivided + k, 0), -get(work, other + k, 0), value)
            divided = value * get(work, other + j, 0)
            pivot = fma(value, -divided, pivot)
            set_row(space, (undivided + j) * step, lanes, value)
            set_row(space, (own + j) * step, lanes, divided)
        if i < d:
            squares = entry(gram, (i + 1) * (d + 3)) + get_one(moments, _MOMENTS + i, i)
            least = where(ridge > 0.0, zero + squares * _LEAST_TRUSTED, zero + squares * _LEAST_PIVOT)
            set_row(space, (own + i) * step, lanes, where(pivot > least, 1.0 / pivot, lost))
    # Back-substitution turns it into the coefficients.
    held = _MOMENTS + d + 1
    level, loss = zero + get_one(moments, _LEVEL, d), zero + get_one(moments, held + d, d)
    for done in range(d):
        i = d - 1 - done
        coef, products = get(work, last + i, 0), zero - get_one(moments, held + d, i)
        for j in range(i + 1, d):
            later = get(work, last + j, 0)
            coef = fma(get(work, j * (j + 1) // 2 + i, 0), -later, coef)
            products = fma(later, get_one(moments, held + j, i), products)
        set_row(space, (last + i) * step, lanes, coef)
        loss = fma(coef, fma(coef, get_one(moments, held + i, i), products * 2.0), loss)
        level = fma(coef, -get_one(moments, _LEVEL, i), level)
    return where(loss < 0.0, 0.0, loss) + level * level * own_weight
