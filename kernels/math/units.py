"""An item's columns, and its parameters in the user's units and in training units.

Columns `j` are x's and then y. Training units are `(row - centre) * scale`. A dropped feature has scale 0,
so it is never trained.
"""

import math

from ..training import EPS, N_COUNTS, N_OBS, POISONED, WEIGHT, StageJob
from .memory import FLOAT64, INT8, INT64, At, get, largest, put, read, total, write
from .primitives import Mask, Real, sqrt, where

INFINITY = math.inf


def number(job: StageJob, at: At, entry: int) -> Real:
    return get(job.numbers, at.item * 0 + entry, FLOAT64)


def counts_of(job: StageJob, at: At, row: int) -> tuple[Real, Mask, Real]:
    """The rows used, whether any poisons the item, and their weight: from the moments or `row` of totals."""
    place = row * at.sizes.n_totals
    n_obs = get(job.n_obs, at.item, INT64) + get(job.totals, place + N_OBS, FLOAT64)
    poisoned = get(job.poisoned, at.item, INT8) + get(job.totals, place + POISONED, FLOAT64)
    weight = get(job.gram, at.item * (at.d + 2) * (at.d + 2), FLOAT64)
    return n_obs, poisoned > 0.0, weight + get(job.totals, place + WEIGHT, FLOAT64)


def moments_of(job: StageJob, at: At, j: int, weight: Real) -> tuple[Real, Real, Real]:
    """A column's mean less the shift of the moments, its mean, and its variance."""
    inside, gram = (j >= 0) & (j <= at.d), at.item * (at.d + 2) * (at.d + 2)
    offset = read(job.gram, gram + j + 1, inside) / weight
    variance = read(job.gram, gram + (j + 1) * (at.d + 3), inside) / weight - offset * offset
    mean = offset + read(job.shift, at.item * (at.d + 1) + j, inside)
    return offset, mean, where(variance < 0.0, 0.0, variance)


def best_coefficient(job: StageJob, at: At, j: int) -> Real:
    """That of the exact fit, NaN if it drops the column; 0 for y."""
    return read(job.best, at.item * (at.d + at.sizes.lead) + at.sizes.lead + j, j < at.d)


def known(value: Real) -> Real:
    return where(value == value, value, 0.0)


def best_intercept(job: StageJob, at: At) -> Real:
    return known(read(job.best, at.item * (at.d + 1), (at.item >= 0) & at.policy.intercept))


def units_of(job: StageJob, at: At, j: int) -> tuple[Real, Real]:
    """A column's centre and scale."""
    inside, place = (j >= 0) & (j <= at.d), at.item * 2 * (at.d + 1) + j
    scale = read(job.scaling, place + at.d + 1, inside)
    return read(job.scaling, place, inside), where(at.policy.standardize | at.policy.has_moments, scale, 1.0)


def set_units(job: StageJob, at: At, weight: Real, ridge: Real) -> None:
    """Unit variance, or unit mean square without an intercept. A ridge adds to a feature's.

    Without moments, the only columns that can be told to be redundant are those that do not vary.
    """
    intercept, standardize = at.policy.intercept, at.policy.standardize
    for first in range(0, at.d + 1, at.step):
        j = first + at.column
        inside, is_feature = j <= at.d, j < at.d
        if at.policy.has_moments:
            _, mean, variance = moments_of(job, at, j, weight)
            best = best_coefficient(job, at, j)
            kept = best == best
        else:
            place = at.item * at.sizes.n_totals + N_COUNTS + j
            mean, variance = (
                read(job.totals, place, inside),
                read(job.totals, place + at.d + 1, inside) / weight,
            )
            rounding = mean * (read(job.eps, at.item * 0 + j, inside) + number(job, at, EPS))
            varies = variance > where(intercept, rounding * rounding, -mean * mean)
            kept = ((varies | (ridge > 0.0)) & (variance + mean * mean < INFINITY)) | ~is_feature
        size = where(intercept, variance, variance + mean * mean) + where(is_feature, ridge / weight, 0.0)
        scale = where(standardize, 1.0 / sqrt(size), 1.0)
        scale = where(kept & (scale < INFINITY), scale, 0.0)
        own = at.item * 2 * (at.d + 1) + j
        write(job.scaling, own, where(standardize & intercept, mean, 0.0), inside, FLOAT64)
        write(job.scaling, own + at.d + 1, where(is_feature | (scale > 0.0), scale, 1.0), inside, FLOAT64)


def to_training(
    job: StageJob, at: At, intercept: Real, source: Real, first_coef: int, target: Real, row: int
) -> Real:
    """Write parameters in training units to `row` of `target`. Returns the largest of them.

    All zeros stay zeros, so that a cold start is at the mean of y.
    """
    y_centre, y_scale = units_of(job, at, at.item * 0 + at.d)
    shift, given, most = at.zero, abs(intercept), at.zero
    for first in range(0, at.d, at.step):
        j = first + at.column
        centre, scale = units_of(job, at, j)
        coef = known(read(source, first_coef + j, j < at.d))
        slope = where(scale > 0.0, coef / scale, 0.0) * y_scale
        write(target, row * (at.d + 1) + 1 + j, slope, j < at.d, FLOAT64)
        shift, given = shift + total(coef * centre, j < at.d), given + total(abs(coef), j < at.d)
        steepest = largest(abs(slope), j < at.d)
        most = where(steepest > most, steepest, most)
    level = where(given > 0.0, (intercept + shift - y_centre) * y_scale, 0.0)
    put(target, row * (at.d + 1), level, FLOAT64)
    return where(abs(level) > most, abs(level), most)


def to_user(job: StageJob, at: At, run: int) -> tuple[Real, Real]:
    """Write a run's parameters to `job.answer`. Returns the intercept and the slopes' sum of squares."""
    y_centre, y_scale = units_of(job, at, at.item * 0 + at.d)
    shift, squares, place = at.zero, at.zero, run * (at.d + at.sizes.lead)
    for first in range(0, at.d, at.step):
        j = first + at.column
        centre, scale = units_of(job, at, j)
        coef = read(job.params, run * (at.d + 1) + 1 + j, j < at.d) / y_scale * scale
        write(job.answer, place + at.sizes.lead + j, coef, j < at.d, FLOAT64)
        shift, squares = shift + total(coef * centre, j < at.d), squares + total(coef * coef, j < at.d)
    intercept = get(job.params, run * (at.d + 1), FLOAT64) / y_scale + (y_centre - shift)
    write(job.answer, place, intercept, at.item * 0 < at.sizes.lead, FLOAT64)
    return intercept, squares


def unscale(job: StageJob, at: At) -> None:
    """A stage: the parameters of every run in the user's units, for a pass over the rows."""
    for k in range(at.sizes.n_rates):
        to_user(job, at, at.item * at.sizes.n_rates + k)
