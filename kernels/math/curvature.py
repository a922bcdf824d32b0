"""The loss as a quadratic form in training units, and a bound on its largest curvature."""

from ..training import StageJob
from .memory import FLOAT64, At, get, largest, read, single, sync, total, write
from .primitives import Real, or_nan, sqrt, where
from .units import moments_of, units_of

EXACT_ROW_SUMS = 2  # features up to which the row sums are exact for standardized columns
SQUARED_IN_STAGE = 8  # and up to which a stage squares the Hessian itself


def _scaled(job: StageJob, at: At, j: int, weight: Real) -> tuple[Real, Real, Real, Real]:
    """A column's offset, variance, scale, and mean in training units. Column -1 is the constant."""
    offset, mean, variance = moments_of(job, at, j, weight)
    centre, scale = units_of(job, at, j)
    constant = where(at.policy.intercept, at.zero + 1.0, 0.0)
    return offset, variance, scale, where(j < 0, constant, (mean - centre) * scale)


def set_forms(job: StageJob, at: At, weight: Real, ridge: Real) -> Real:
    """Returns the largest row sum of the Hessian, which bounds its eigenvalues (Gershgorin, 1931)."""
    bound, every = at.zero, at.zero
    for first in range(0, at.d + 2, at.step):
        j = first + at.column - 1
        offset, variance, scale, mean = _scaled(job, at, j, weight)
        variance, row_sum = variance + where(j < at.d, ridge / weight, 0.0), at.zero + j * 0
        for row in range(at.d + 2):
            i, place = at.item * 0 + row - 1, (at.item * (at.d + 2) + row) * (at.d + 2) + j + 1
            other_offset, _, other_scale, other_mean = _scaled(job, at, i, weight)
            covariance = read(job.gram, place, j <= at.d) / weight - offset * other_offset
            covariance = where(i == j, variance, covariance) * scale * other_scale
            entry = mean * other_mean + where((i >= 0) & (j >= 0), covariance, 0.0)
            write(job.forms, place, entry, j <= at.d, FLOAT64)
            row_sum += where(i < at.d, abs(entry), 0.0)
        most, every = largest(row_sum, j < at.d), every + total(row_sum, j < at.d)
        bound = where(most > bound, most, bound)
    return or_nan(every == every, where(bound == 0.0, 1.0, bound))


def _square(at: At, source: Real, pitch: int, unit: Real, target: Real) -> Real:
    """Square a symmetric matrix of d + 1 rows, over `unit`. Returns the largest row sum."""
    bound, share = at.zero, 1.0 / unit
    for first in range(0, at.d + 1, at.step):
        j = first + at.column
        row_sum = at.zero + j * 0
        for i in range(at.d + 1):
            entry = at.zero + j * 0
            for k in range(at.d + 1):
                row = (at.item * pitch + k) * pitch
                entry += get(source, row + i, FLOAT64) * share * (read(source, row + j, j <= at.d) * share)
            write(target, (at.item * (at.d + 1) + i) * (at.d + 1) + j, entry, j <= at.d, FLOAT64)
            row_sum += abs(entry)
        most = largest(row_sum, j <= at.d)
        bound = where(most > bound, most, bound)
    return bound


def curvature_of(job: StageJob, at: At, bound: Real) -> Real:
    """`bound`, tightened by the largest row sum of (Hessian / bound)^4: mostly to within a tenth.

    For wide items that is a matter for matrix products, and comes as `job.power_norm`.
    """
    norm = get(job.power_norm, at.item, FLOAT64)
    if (at.d > EXACT_ROW_SUMS) & (at.d <= SQUARED_IN_STAGE):
        sync()
        _square(at, job.forms, at.d + 2, bound, job.powers)
        sync()
        norm = _square(at, job.powers, at.d + 1, at.zero + 1.0, job.power_norm)  # which is None
    share = single(sqrt(sqrt(norm)))  # without the last bits of the products, which depend on the batch
    return where(share > 0.0, share * bound, bound)
