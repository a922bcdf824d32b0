"""The stage before training: an item's units, its terms, and the start of its runs."""

from ..rules import FLOAT64_EPS, ILL_CONDITIONED, NOT_CONVERGED, OK, RANK_DEFICIENT, TOO_FEW_ROWS
from ..training import (
    ALLOWANCE,
    BATCH_SIZE,
    BATCH_VARIANCE,
    BEST_STATUS,
    CURVATURE,
    DIVISOR,
    DOUBTFUL,
    ENDED,
    FEWEST_ROWS,
    FIRST_LOSS,
    GOAL,
    LEVEL,
    LIMIT,
    LOSS_UNIT,
    MOMENTUM,
    MOST_EPOCHS,
    N_NUMBERS,
    N_TERMS,
    OFF_CENTRE,
    OPTIMUM,
    PENALTY,
    POLYAK_UNTIL,
    ROW_BUDGET,
    RUNNING,
    TOL,
    WEIGHT_SCALE,
    StageJob,
)
from .closeness import AIM, allowance_of, measure, penalty_of
from .curvature import curvature_of, set_forms
from .memory import FLOAT64, INT8, INT32, INT64, At, get, put, read, sync, total, write
from .primitives import Mask, Real, sqrt, where
from .units import (
    INFINITY,
    best_coefficient,
    best_intercept,
    counts_of,
    known,
    moments_of,
    number,
    set_units,
    to_training,
    to_user,
    units_of,
)

_RESOLVED_VARIANCE = 2.0**-44  # of the scale of rss's error
_TRUSTED_VARIANCE = 2.0**-20  # of the squares about the first row, which a wild and light one inflates
_SMALLEST_SQUARE = 2.0**-960  # a smaller mean square leaves no room for those of small residuals

_FEWEST_EPOCHS = 256  # that a budget of rows may leave
_HALVINGS = 9  # from the most that it may leave
_CALM_EPOCHS = 32  # at the safe rate before the limit, to undo the last of Polyak's overshoots


def has_no_answer(status: Real, poisoned: Mask) -> Mask:
    """Whatever training does."""
    return poisoned | ((status > RANK_DEFICIENT) & (status < NOT_CONVERGED))


def _set_term(job: StageJob, at: At, column: int, value: Real) -> None:
    put(job.terms, at.item * N_TERMS + column, value, FLOAT64)


def _is_lost(square: Real, weight: Real) -> Mask:
    """Training cannot see a column whose squares overflow or vanish, though the exact fit can."""
    return ~((square * where(weight < 1.0, weight, 1.0) > _SMALLEST_SQUARE) & (square < INFINITY))


def _survey_optimum(job: StageJob, at: At, n_obs: Real, poisoned: Mask, weight: Real, ridge: Real) -> tuple:
    """The best status, the least penalised rss, the allowance and the level. Raises DOUBTFUL."""
    size, level, coef_squares, error_scale = at.zero, at.zero, at.zero, at.zero
    given, n_lost, n_off_centre = abs(best_intercept(job, at)), at.zero, at.zero
    for first in range(0, at.d + 1, at.step):
        j = first + at.column
        inside, coef = j <= at.d, known(best_coefficient(job, at, j))
        factor, squares = where(j < at.d, coef, 1.0), read(job.squares, at.item * (at.d + 1) + j, inside)
        offset, mean, variance = moments_of(job, at, j, weight)
        size += total(abs(factor) * sqrt(variance), inside)
        level += total(abs(factor * mean), inside)
        coef_squares, given = coef_squares + total(coef * coef, inside), given + total(abs(coef), inside)
        n_lost += total(at.zero + 1.0 + j * 0, (coef != 0.0) & _is_lost(variance + mean * mean, weight))
        n_off_centre += total(at.zero + 1.0 + j * 0, variance * weight < squares * _TRUSTED_VARIANCE)
        squares += where(at.policy.intercept, 0.0, weight * (mean - offset) * (mean - offset))
        error_scale += total(known(factor * factor * squares), inside)
    status, norm = get(job.best_status, at.item, INT8), get(job.best_norm, at.item, FLOAT64)
    rss, freedom = norm * norm, n_obs - get(job.best_rank, at.item, INT32)

    # The allowance needs rss right to a small share of one residual variance, which the exact fit does not.
    rough = (rss < error_scale * _RESOLVED_VARIANCE * freedom) & at.policy.doubts
    off_centre = (n_off_centre > 0.0) & ~poisoned & at.policy.weighted
    sync()
    write(job.best_status, at.item, at.zero + ILL_CONDITIONED, rough, INT8)
    doubtful = (rough | off_centre | (status >= ILL_CONDITIONED)) & at.policy.doubts
    write(job.flags, at.item * 0 + DOUBTFUL, at.zero + 1.0, doubtful, INT32)
    _set_term(job, at, OFF_CENTRE, where(off_centre, at.zero + 1.0, 0.0))

    _, y_mean, y_variance = moments_of(job, at, at.item * 0 + at.d, weight)
    lost = (n_lost > 0.0) | (
        ((given > 0.0) | (y_mean != 0.0)) & _is_lost(y_variance + y_mean * y_mean, weight)
    )
    optimum, centred = rss + penalty_of(ridge, coef_squares), at.policy.standardize & at.policy.intercept
    allowance = allowance_of(rss, optimum, freedom, weight, size, level, y_mean, centred)
    return (
        where(lost & (status <= RANK_DEFICIENT), at.zero + NOT_CONVERGED, status),
        optimum,
        allowance,
        level,
    )


def _set_sgd_terms(job: StageJob, at: At, n_obs: Real) -> None:
    """Those that depend on an item's length."""
    length = get(job.stops, at.item, INT64) - get(job.starts, at.item, INT64) + at.sizes.n_rows
    limit, budget = number(job, at, MOST_EPOCHS), number(job, at, ROW_BUDGET)
    for _ in range(_HALVINGS):
        limit = where((limit * length > budget) & (limit > _FEWEST_EPOCHS), limit * 0.5, limit)
    batch_size = number(job, at, BATCH_SIZE)
    # Dividing every minibatch by one number gives a short one no more say than its rows have.
    divisor, whole = where(n_obs < batch_size, n_obs, batch_size), length <= batch_size
    # Without shuffling, neighbouring rows may be all alike.
    variance = where(at.policy.shuffled, (length - batch_size) / (length - 1.0) / divisor, 1.0)
    _set_term(job, at, LIMIT, limit)
    _set_term(job, at, DIVISOR, divisor)
    _set_term(job, at, BATCH_VARIANCE, where(whole, 0.0, variance) / (1.0 - number(job, at, MOMENTUM)))
    _set_term(job, at, POLYAK_UNTIL, where(whole & at.policy.polyak, limit - _CALM_EPOCHS, 0.0))


def _fine_tol(gain: Real, rate: Real, n_moves: Real, best_size: Real, coarsest: Real) -> Real:
    """A move so small that `n_moves` such could not lower the mean square by `gain`, unless it is rounding.

    A move gains at most `2 * |move|^2 / rate`, and no later move is longer.
    """
    tol, rounding = sqrt(gain * rate / (n_moves * 2.0)), best_size * FLOAT64_EPS
    tol = where(tol < rounding, rounding, tol)
    return where(tol < coarsest, tol, coarsest)


def prepare(job: StageJob, at: At) -> None:
    """A stage. Without moments, FIRST_LOSS is the penalty alone, and `job.answer` holds the start."""
    n_obs, poisoned, weight = counts_of(job, at, at.item)
    ridge = get(job.ridge, at.item, FLOAT64)
    if at.policy.standardize | at.policy.has_moments:
        set_units(job, at, weight, ridge)
    sync()
    status = where(n_obs < number(job, at, FEWEST_ROWS), at.zero + TOO_FEW_ROWS, at.zero + OK)
    optimum, allowance, level, curvature, best_size = at.zero, at.zero, at.zero, at.zero, at.zero
    if at.policy.has_moments:
        status, optimum, allowance, level = _survey_optimum(job, at, n_obs, poisoned, weight, ridge)
    if at.policy.has_forms:
        curvature = set_forms(job, at, weight, ridge)
        if at.policy.automatic:
            curvature = curvature_of(job, at, curvature)
        first_coef = at.item * (at.d + at.sizes.lead) + at.sizes.lead
        best_size = to_training(
            job, at, best_intercept(job, at), job.best, first_coef, job.scaled_best, at.item
        )

    y_scale = units_of(job, at, at.item * 0 + at.d)[1]
    unit = 1.0 / (y_scale * y_scale)
    share, goal = 0.5 / (weight * unit), known(optimum) + allowance * AIM
    _set_term(job, at, WEIGHT_SCALE, n_obs / weight)
    _set_term(job, at, PENALTY, where(ridge == 0.0, 0.0, ridge / weight))
    _set_term(job, at, LOSS_UNIT, unit)
    _set_term(job, at, OPTIMUM, known(optimum) * share)
    _set_term(job, at, GOAL, where(at.policy.until_close, goal * share, at.zero - INFINITY))
    _set_term(job, at, CURVATURE, curvature)
    _set_term(job, at, BEST_STATUS, status)
    _set_term(job, at, ALLOWANCE, allowance)
    _set_term(job, at, LEVEL, level)
    if ~at.policy.full_batch:
        _set_sgd_terms(job, at, n_obs)

    state = where(has_no_answer(status, poisoned), at.zero + ENDED, at.zero + RUNNING)
    init, tol = at.item * (at.d + 1), number(job, at, TOL)
    n_moves, gain = number(job, at, MOST_EPOCHS) * (at.d + 1), allowance * AIM / (weight * unit)
    for k in range(at.sizes.n_rates):
        run = at.item * at.sizes.n_rates + k
        to_training(job, at, get(job.init, init, FLOAT64), job.init, init + 1, job.params, run)
        for first in range(0, at.d + 1, at.step):
            j = first + at.column
            write(job.velocity, run * (at.d + 1) + j, at.zero, j <= at.d, FLOAT64)
        rate = where(
            at.policy.automatic & at.policy.full_batch, 1.0 / curvature, number(job, at, k + N_NUMBERS)
        )
        put(job.rate, run, rate, FLOAT64)
        put(
            job.tols,
            run,
            where(at.policy.until_close, _fine_tol(gain, rate, n_moves, best_size, tol), tol),
            FLOAT64,
        )
        put(job.state, run, state, INT8)
        put(job.n_iter, run, at.zero, INT64)

    loss = at.zero
    if at.policy.has_init:
        sync()
        intercept, coef_squares = to_user(job, at, at.item * at.sizes.n_rates)
        loss = penalty_of(ridge, coef_squares)
        sync()
        if at.policy.has_moments:
            loss += measure(job, at, at.item * at.sizes.n_rates, intercept, weight, level)[0]
    _set_term(job, at, FIRST_LOSS, loss)
