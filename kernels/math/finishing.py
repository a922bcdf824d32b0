"""The stages after a pass or after training: results in the user's units, and the status of each run."""

from ..rules import DIVERGED, NONFINITE, NOT_CONVERGED, OK, RANK_DEFICIENT, TOO_FEW_ROWS
from ..training import (
    ALLOWANCE,
    BEST_STATUS,
    FEWEST_ROWS,
    FIRST_LOSS,
    LEVEL,
    MEAN,
    N_TERMS,
    N_TOTALS,
    RSS,
    RUNNING,
    SETTLED,
    TOL,
    TSS,
    UNFINISHED,
    StageJob,
)
from .closeness import measure, penalty_of
from .memory import FLOAT32, FLOAT64, INT8, INT32, INT64, At, any_item, get, put, read, sync, total, write
from .preparing import has_no_answer
from .primitives import Mask, Real, or_nan, sqrt, where
from .units import best_coefficient, counts_of, moments_of, number, to_user, units_of

_BLOWN_UP = 100.0  # times both the first loss and the loss at zero


def _would_settle(job: StageJob, at: At, run: int) -> Mask:
    """Whether a step of full-batch descent would now move no parameter by more than TOL."""
    rate, tol, n_moving = get(job.rate, run, FLOAT64), number(job, at, TOL), at.zero
    for first in range(0, at.d + 1, at.step):
        j = first + at.column
        forms, slope = at.item * (at.d + 2) * (at.d + 2) + j, at.zero + j * 0
        for i in range(at.d + 1):
            entry = read(job.forms, forms + i * (at.d + 2), j <= at.d)
            slope += entry * get(job.params, run * (at.d + 1) + i, FLOAT64)
        slope -= read(job.forms, forms + (at.d + 1) * (at.d + 2), j <= at.d)
        n_moving += total(where(abs(slope) * rate <= tol, 0.0, at.zero + 1.0), j <= at.d)
    return n_moving == 0.0


def _hand_over(job: StageJob, at: At, run: int, intercept: Real, answered: Mask) -> Real:
    """Put NaN in `job.answer` where there is none, and round it. Returns the number of dropped columns."""
    place, n_dropped = run * (at.d + at.sizes.lead), at.zero
    for first in range(0, at.d + at.sizes.lead, at.step):
        entry = first + at.column
        j = entry - at.sizes.lead
        best = best_coefficient(job, at, j)
        kept = ((best == best) & ((units_of(job, at, j)[1] != 0.0) | at.policy.has_moments)) | (j < 0)
        value = or_nan(kept & answered, where(j < 0, intercept, read(job.answer, place + entry, j < at.d)))
        sync()
        write(job.answer, place + entry, value, j < at.d, FLOAT64)
        write(job.answer32, place + entry, value, j < at.d, FLOAT32)
        n_dropped += total(where(kept, 0.0, at.zero + 1.0), j < at.d)
    return n_dropped


def _end_history(job: StageJob, at: At, k: int, n_iter: Real) -> None:
    """NaN after a run's last entry."""
    place, nan = (at.slot * at.sizes.n_rates + k) * at.sizes.n_entries, or_nan(at.zero != 0.0, at.zero)
    n_written = n_iter * at.sizes.epoch_entries
    if any_item(n_written < at.sizes.n_entries):
        for first in range(0, at.sizes.n_entries, at.step):
            entry = first + at.column
            unwritten = (n_written <= entry) & (entry < at.sizes.n_entries)
            write(job.losses, place + entry, nan, unwritten, FLOAT64)
            write(job.losses32, place + entry, nan, unwritten, FLOAT32)


def finish(job: StageJob, at: At) -> None:
    """A stage. Without moments, `job.totals` is from a pass at each run's parameters. Raises UNFINISHED."""
    terms, ridge = at.item * N_TERMS, get(job.ridge, at.item, FLOAT64)
    for k in range(at.sizes.n_rates):
        run = at.item * at.sizes.n_rates + k
        n_obs, poisoned, weight = counts_of(job, at, run)
        intercept, coef_squares = to_user(job, at, run)
        state, n_iter = get(job.state, run, INT8), get(job.n_iter, run, INT64)
        sync()
        if at.policy.has_moments:
            status = get(job.terms, terms + BEST_STATUS, FLOAT64)
            rss, excess = measure(job, at, run, intercept, weight, get(job.terms, terms + LEVEL, FLOAT64))
            _, mean, variance = moments_of(job, at, at.item * 0 + at.d, weight)
            tss = variance * weight
        else:
            status = where(n_obs < number(job, at, FEWEST_ROWS), at.zero + TOO_FEW_ROWS, at.zero + OK)
            rss, excess = get(job.totals, run * N_TOTALS + RSS, FLOAT64), at.zero
            mean = get(job.totals, run * N_TOTALS + MEAN, FLOAT64)
            tss = get(job.totals, run * N_TOTALS + TSS, FLOAT64)

        settled = (state == SETTLED) | ~at.policy.must_settle
        if at.policy.has_forms:  # noqa: SIM102
            if at.policy.until_close & any_item(~settled):  # the finer tol is only a means of getting close
                settled |= _would_settle(job, at, run)
        converged = (
            settled & (excess <= get(job.terms, terms + ALLOWANCE, FLOAT64))
        ) | ~at.policy.must_converge

        loss, at_zero = rss + penalty_of(ridge, coef_squares), tss + weight * mean * mean
        start = get(job.terms, terms + FIRST_LOSS, FLOAT64) + get(
            job.first_totals, at.item * N_TOTALS + RSS, FLOAT64
        )
        start = where(
            at.policy.has_init, start, where(at.policy.standardize & at.policy.intercept, tss, at_zero)
        )
        missing = has_no_answer(status, poisoned)
        answered = (
            loss - where(start <= at_zero, at_zero, start) * _BLOWN_UP <= 0.0
        ) & ~missing  # not for NaN
        n_dropped = _hand_over(job, at, run, intercept, answered)
        status = where((status == OK) & (n_dropped > 0.0), at.zero + RANK_DEFICIENT, status)
        status = where(answered & ~converged, at.zero + NOT_CONVERGED, status)
        status = where(poisoned, at.zero + NONFINITE, where(answered | missing, status, at.zero + DIVERGED))

        is_centred = (get(job.has_constant, at.item, INT8) > 0.0) | at.policy.intercept
        explainable, n_iter = where(is_centred, tss, at_zero), where(missing, 0.0, n_iter)
        put(job.status, run, status, INT8)
        put(job.n_used, run, n_obs, INT64)
        put(job.rank, run, where(answered, get(job.best_rank, at.item, INT32), 0.0), INT32)
        put(job.residual_norm, run, or_nan(answered, sqrt(rss)), FLOAT64)
        put(job.r2, run, or_nan(answered & (explainable != 0.0), (explainable - rss) / explainable), FLOAT64)
        put(job.loss_sums, run * 3, or_nan(~poisoned, start), FLOAT64)
        put(job.loss_sums, run * 3 + 1, or_nan(answered, loss), FLOAT64)
        put(job.loss_sums, run * 3 + 2, weight, FLOAT64)
        put(job.n_iter, run, n_iter, INT64)
        write(job.flags, at.item * 0 + UNFINISHED, at.zero + 1.0, state == RUNNING, INT32)
        _end_history(job, at, k, n_iter)


def mean_loss(job: StageJob, at: At) -> None:
    """A stage: the loss and its gradient, from their sums in `job.totals`."""
    _, poisoned, weight = counts_of(job, at, at.item)
    weight, totals, width = or_nan(~poisoned, weight), at.item * at.sizes.n_totals, at.d + at.sizes.lead
    loss = get(job.totals, totals + RSS, FLOAT64) / (weight * 2.0)
    put(job.losses, at.item, loss, FLOAT64)
    put(job.losses32, at.item, loss, FLOAT32)
    for first in range(0, width, at.step):
        j = first + at.column
        gradient = read(job.totals, totals + at.sizes.n_totals - width + j, j < width) / weight
        write(job.answer, at.item * width + j, gradient, j < width, FLOAT64)
        write(job.answer32, at.item * width + j, gradient, j < width, FLOAT32)
