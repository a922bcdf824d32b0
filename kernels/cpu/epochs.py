"""The epochs of one crew at one rate. `reader` is for streamed items, and None if there are none."""

import math
from typing import Any

import numpy as np

from .. import training
from ..training import ENDED, RUNNING, SETTLED
from .crew import CHUNK, Crew, Job, exchange, pack_chunk, record, term
from .launch import inline
from .minibatch import (
    Model,
    add_gradient,
    add_penalty,
    n_moved,
    penalty_of,
    squared_gradient,
    survey,
    take_step,
)
from .packing import LANES
from .reader import Reader
from .simd import (
    Pointer,
    Vector,
    advance,
    any_lane,
    converted,
    keep_loops,
    lane,
    load,
    pointer,
    splat,
    store,
    where,
)

_IN_CACHE = 1 << 16  # packed values


@inline
def _measure(reader: Reader | None, crew: Crew, model: Model) -> tuple[Vector, Vector, Vector]:
    """The loss, `noise` and `reach` on all rows."""
    keep_loops()
    squares = noise = reach = n_used = zero = splat(0.0, LANES)
    for first in range(0, crew.n_rows, CHUNK):
        stop = min(first + CHUNK, crew.n_rows)
        if reader is not None and crew.streamed:
            pack_chunk(reader, crew, model.pitch, np.int64(0), first, stop)
        sums = survey(model, advance(crew.packed, 0 if crew.streamed else first * model.pitch), stop - first)
        squares, noise = squares + converted(sums[0], zero), noise + converted(sums[1], zero)
        longest, n_used = converted(sums[2], zero), n_used + converted(sums[3], zero)
        reach = where(longest > reach, longest, reach)
    return (squares / n_used + converted(penalty_of(model), zero)) * 0.5, noise / n_used, reach


@inline
def _minibatch(
    reader: Reader | None, crew: Crew, model: Model, order: int, start: int, stop: int, carry: Pointer
) -> tuple[Vector, Vector]:
    """Sum the gradient of places `start:stop`. Returns their squared residuals and the number used."""
    keep_loops()
    squares = n_used = zero = model.zero
    far = crew.n_rows if crew.n_rows * model.pitch > _IN_CACHE else 0
    for first in range(start, stop, CHUNK):
        last = min(first + CHUNK, stop)
        packed, places, fetch_until = crew.packed, advance(pointer(order, np.int32(0)), first), far - first
        if reader is not None and crew.streamed:
            pack_chunk(reader, crew, model.pitch, order, first, last)
        if crew.streamed or not order:
            packed = advance(packed, 0 if crew.streamed else first * model.pitch)
            places, fetch_until = crew.counting, 0
        sums = add_gradient(model, packed, places, last - first, fetch_until)
        squares, n_used = squares + sums[0], n_used + sums[1]
        if stop - start > CHUNK:
            for place in range(0, model.pitch, LANES):
                gradient = load(model.gradient, place, zero) + load(carry, place, zero)
                store(carry, place, gradient if last < stop else zero)
                store(model.gradient, place, zero if last < stop else gradient)
    return squares, n_used


@inline
def train(
    reader: Reader | None, job: Job, crew: Crew, model: Model, terms: Pointer, run: int, like: Any
) -> None:
    """Take the crew's runs at rate number `run` through the leg."""
    keep_loops()
    zero, tally = splat(0.0, LANES), advance(terms, -LANES)
    before, carry = advance(model.blank, model.pitch), advance(model.blank, 2 * model.pitch)
    for k in range(LANES):
        tally[k] = pointer(job.state, np.int8(0))[crew.items[k] * job.n_rates + run]
    state, n_epochs, safe = load(tally, 0, zero), zero, zero
    ran = state != state
    half_unit, n_steps = term(terms, training.LOSS_UNIT) * 0.5, -(-crew.n_rows // job.batch_size)
    penalised = any_lane(term(terms, training.PENALTY) != 0.0)
    divisor = converted(term(terms, training.DIVISOR), model.zero)
    exchange(crew, model, job, run, np.bool_(False))
    for epoch in range(job.first, job.last + 1):
        done, loss, noise, reach = epoch - job.first, zero, zero, zero
        if job.watches or (job.history_kind == training.FULL_HISTORY and done):
            loss, noise, reach = _measure(reader, crew, model)
        if job.history_kind == training.FULL_HISTORY and done:
            record(job, crew, run, done - 1, loss * half_unit * 2.0, ran, like)
        over = term(terms, training.LIMIT) <= epoch
        if job.watches and done:
            over |= ~((loss > term(terms, training.GOAL)) & (loss < math.inf))
        state = where(over & (state == RUNNING), ENDED, state)
        ran = state == RUNNING
        if epoch == job.last or not any_lane(ran):
            break

        rate, excess = zero + 1.0, loss - term(terms, training.OPTIMUM)
        if job.boldness:
            scatter, excess = term(terms, training.SCATTER), where(excess > 0.0, excess, zero)
            safe = 1.0 / (term(terms, training.CURVATURE) + scatter * reach)
            calm = excess * pointer(job.boldness, 0.0)[done] / (scatter * noise)
            rate = where(calm < safe, calm, safe)
        rate *= pointer(job.rates, 0.0)[run * (job.last - job.first) + done]
        leaping = (term(terms, training.LEAP_UNTIL) > epoch) & (epoch >= training.LEAP_FROM)
        leaps, step_rate = any_lane(leaping), converted(rate, model.zero)
        order = job.order + 4 * done * job.order_stride
        if job.order_starts:
            order += 4 * pointer(job.order_starts, 0)[crew.slot]
        for place in range(0, model.pitch if job.tol >= 0 else 0, LANES):
            store(before, place, load(model.params, place, model.zero))
        met = n_met = zero
        for step in range(n_steps):
            start = step * job.batch_size
            stop = min(start + job.batch_size, crew.n_rows)
            squares, n_used = _minibatch(reader, crew, model, order, start, stop, carry)
            if penalised:
                squares += penalty_of(model) * n_used
                add_penalty(model, n_used)
            met, n_met = met + converted(squares, zero), n_met + converted(n_used, zero)
            if job.history_kind == training.STEP_HISTORY:
                loss = converted(squares / n_used, zero) * half_unit
                record(job, crew, run, done * n_steps + step, loss, ran, like)
            if leaps:
                steepness = converted(squared_gradient(model), zero) / (n_met * n_met)
                leap = where(leaping & (steepness > 0.0), excess * training.LEAP / steepness, rate)
                step_rate = converted(leap, model.zero)
            share = 1.0 / (divisor if job.boldness else n_used)
            take_step(model, share, step_rate, job.momentum, ran & (n_used > 0.0))
        n_epochs += where(ran, 1.0, 0.0)
        if job.history_kind == training.EPOCH_HISTORY:
            record(job, crew, run, done, met / n_met * half_unit, ran, like)
        if job.tol >= 0:
            state = where(ran & (n_moved(model, before, job.tol) == 0.0), SETTLED, state)
    exchange(crew, model, job, run, np.bool_(True))
    for k in range(crew.size):
        place = crew.items[k] * job.n_rates + run
        pointer(job.state, np.int8(0))[place] = lane(state, k)
        pointer(job.n_iter, 0)[place] += int(lane(n_epochs, k))
        if job.boldness and lane(n_epochs, k):
            pointer(job.rate, 0.0)[place] = lane(safe, k)
