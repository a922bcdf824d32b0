"""The loss on one fold of ridge fits to the other folds, with a penalty in each lane.

One more lane than the grid has is a *probe*, at the least penalty. It gives NaN unless the training set's
moments stay positive definite with a margin taken from their diagonal.
"""

from ..rules import SMALLEST_SQUARES
from .lanes import Matrix, element, entry, matrix, steps, sync, with_element
from .primitives import Mask, Real, Several, fma, where
from .systems import eliminated, substituted

# For a loss to keep its digits:
_LEAST_EIGENVALUE = 2.0**-26  # of a training set's moments, as shares of the squares that they came from
_LEAST_SHARE = 2.0**-29  # of the squares of a fit's terms
_LEAST_LEFT = 2.0**-20  # of all the folds' weight, in a training set

_OFFSET, _OWN_OFFSET, _APART, _MEAN, _LEVEL, _SQUARES, _PER_COLUMN = range(7)


def n_moment_elements(d: int) -> int:
    return (d + 1) * (d + 2 + _PER_COLUMN)


def n_factor_elements(d: int) -> int:
    return (d + 1) * (d + 4) // 2


def fold_moments(
    space: Real, sums: Several, own_gram: Real, own_shift: Real, d: int, intercept: Mask
) -> tuple[Matrix, Matrix, Matrix]:
    """From the sums of all the folds and from one's own: the others' moments, its own, and `_PER_COLUMN`
    values for each column. An item's lanes share them."""
    others, owns = (
        matrix(space, 0, (d + 1) * (d + 2) // 2),
        matrix(space, (d + 1) * (d + 2) // 2, (d + 1) * (d + 2) // 2),
    )
    columns = matrix(space, (d + 1) * (d + 2), (d + 1) * _PER_COLUMN)
    gram, shift, all_squares = sums
    weight, own_weight = entry(gram, 0), entry(own_gram, 0)
    share, own_share, rest = 1.0 / weight, 1.0 / own_weight, 1.0 / (weight - own_weight)
    rest = where(weight - own_weight > weight * _LEAST_LEFT, rest, (weight - weight) / (weight - weight))
    sync()
    for i in steps(d + 1):
        total, own_total = entry(gram, i + 1), entry(own_gram, i + 1)
        base, own_base = entry(shift, i), entry(own_shift, i)
        offset, own_offset = total * share, own_total * own_share
        apart = (own_base - base) + (own_offset - offset)
        mean = base + offset - apart * (own_weight * rest)
        level = where(intercept, apart * (weight * rest), own_base + own_offset)  # the fold's mean, as fitted
        columns = with_element(columns, 0, i * _PER_COLUMN + _OFFSET, offset)
        columns = with_element(columns, 0, i * _PER_COLUMN + _OWN_OFFSET, own_offset)
        columns = with_element(columns, 0, i * _PER_COLUMN + _APART, apart)
        columns = with_element(columns, 0, i * _PER_COLUMN + _MEAN, mean)
        columns = with_element(columns, 0, i * _PER_COLUMN + _LEVEL, level)
        spread, pull = apart * own_weight * weight * rest, where(intercept, 0.0, mean * (weight - own_weight))
        for j in steps(i + 1):
            own, every = entry(own_gram, (i + 1) * (d + 2) + j + 1), entry(gram, (i + 1) * (d + 2) + j + 1)
            own = fma(element(columns, 0, j * _PER_COLUMN + _OWN_OFFSET), -own_total, own)
            every = fma(element(columns, 0, j * _PER_COLUMN + _OFFSET), -total, every)
            left = fma(element(columns, 0, j * _PER_COLUMN + _APART), -spread, every - own)
            others = with_element(others, i, j, fma(element(columns, 0, j * _PER_COLUMN + _MEAN), pull, left))
            owns = with_element(owns, i, j, own)
        squares = entry(all_squares, i) + element(others, i, i)
        columns = with_element(columns, 0, i * _PER_COLUMN + _SQUARES, squares)
    return others, owns, columns


def held_out_loss(
    space: Real, moments: Several, d: int, own_weight: Real, ridge: Real, is_probe: Mask
) -> tuple[Real, Real]:
    """The weighted sum of the fold's squared errors, from its `fold_moments`; and that of the fit's terms."""
    others, owns, columns = moments
    undivided, factor, zero = (
        matrix(space, 0, d + 1),
        matrix(space, d + 1, (d + 1) * (d + 2) // 2),
        ridge * 0.0,
    )
    ridge = where(ridge > SMALLEST_SQUARES, ridge, zero + SMALLEST_SQUARES)  # for a constant column
    margin = where(is_probe, zero + _LEAST_EIGENVALUE, zero)
    for i in steps(d):
        factor, undivided, taken = eliminated(factor, undivided, i, i, others, i, zero)
        pivot = fma(
            margin, -element(columns, 0, i * _PER_COLUMN + _SQUARES), ridge + element(others, i, i) - taken
        )
        factor = with_element(factor, i, i, where(pivot > 0.0, 1.0 / pivot, zero / zero))
    factor = substituted(eliminated(factor, undivided, d, d, others, d, zero)[0], d)
    level, loss = zero + element(columns, 0, d * _PER_COLUMN + _LEVEL), zero + element(owns, d, d)
    terms = zero + element(columns, 0, d * _PER_COLUMN + _SQUARES)
    for i in steps(d):
        coef, products = element(factor, d, i), zero - element(owns, d, i)
        for j in steps(i):
            products = fma(element(factor, d, j), element(owns, i, j), products)
        loss = fma(coef, fma(coef, element(owns, i, i), products * 2.0), loss)
        level = fma(coef, -element(columns, 0, i * _PER_COLUMN + _LEVEL), level)
        terms = fma(coef * element(columns, 0, i * _PER_COLUMN + _SQUARES), coef, terms)
    loss = where(loss < 0.0, 0.0, loss) + level * level * own_weight
    return loss, where(is_probe, zero, terms) + loss * 0.0


def flaw(least_loss: Real, most_terms: Real, flaws: Real, is_void: Mask) -> Real:
    """What takes the place of an item's losses, unless it is 0: infinity if it `is_void`, or NaN if they lack
    digits. `flaws` is NaN if any lane's terms were not finite."""
    zero = where(is_void, 0.0, flaws)
    has_digits = (least_loss + SMALLEST_SQUARES >= most_terms * _LEAST_SHARE) & (flaws == 0.0)
    return where(is_void, 1.0 / zero, where(has_digits, zero, zero / zero))
