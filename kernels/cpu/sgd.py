"""Minibatch SGD: pack eight items or one into the cache, then run all their epochs at every rate."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import training
from ..rows import Rows
from ..training import ENDED, N_TERMS, RUNNING, SETTLED, Epochs, Leg, Runs, Setting
from .launch import address, inline, kernel, spread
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
from .packing import LANES, Units, pack_across, pack_along, prefetch_row
from .reader import Reader, Span, locate, reader_of, row_at
from .simd import (
    Mask,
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

_WIDEST_ACROSS = 12  # features
_MOST_ACROSS = 1 << 20  # packed values; a larger item is packed along
_MOST_ALONG = 1 << 22  # and one larger still is packed afresh for each chunk of a minibatch
_IN_CACHE = 1 << 16
_CHUNK = 256  # rows; also the longest running sum
_AHEAD = 16  # rows
_N_VECTORS = 8  # packed rows of scratch, besides the data's
_N_INTEGERS = 8 * LANES


class _Job(NamedTuple):
    """`Setting`, `Runs`, `Leg` and `Epochs` as numbers and addresses, 0 for none."""

    intercept: bool
    batch_size: int
    momentum: float
    history_kind: int
    tol: float  # negative for none
    watches: bool
    scaling: int
    terms: int
    params: int
    n_iter: int
    state: int
    rate: int
    velocity: int
    items: int
    first: int
    last: int
    history: int
    n_entries: int
    n_rates: int
    rates: int
    boldness: int
    order: int
    order_stride: int
    order_starts: int


class _Crew(NamedTuple):
    """The items in training together. Spare lanes repeat the last."""

    slot: int  # of the first in the leg
    size: int
    items: Pointer
    n_rows: int
    span: Span  # of the first
    units: Units
    packed: Pointer
    streamed: bool  # whether `packed` holds only the chunk at hand
    counting: Pointer  # 0, 1, 2 and so on: a chunk in its own order


@inline
def _place(model: Model, slot: int, k: int) -> int:
    return slot if model.along else slot * LANES + k


@inline
def _term(terms: Pointer, column: int) -> Vector:
    return load(terms, column * LANES, splat(0.0, LANES))


@inline
def _prepare(reader: Reader, job: _Job, items: Pointer, model: Model, terms: Pointer) -> Units:
    """Lay out the items' terms, scaling and penalty. `terms` has room for two packed rows after them."""
    keep_loops()
    d, centre = reader.n_features, advance(terms, N_TERMS * LANES)
    scale = advance(centre, model.pitch)
    for k in range(LANES):
        for column in range(N_TERMS if job.terms else 0):
            terms[column * LANES + k] = pointer(job.terms, 0.0)[items[k] * N_TERMS + column]
        if k == 0 or not model.along:
            scaling = advance(pointer(job.scaling, 0.0), items[k] * 2 * (d + 1))
            for j in range(d + 1):
                place = _place(model, j + (j == d), k)
                centre[place] = scaling[j] if job.scaling else 0.0
                scale[place] = scaling[d + 1 + j] if job.scaling else 1.0
                model.trained[_place(model, j, k)] = j < d or job.intercept
                if j < d:
                    model.penalty[place] = terms[training.PENALTY * LANES + k] * scale[place] * scale[place]
    return Units(centre, scale, _term(terms, training.WEIGHT_SCALE), job.scaling != 0)


@inline
def _pack_chunk(reader: Reader, crew: _Crew, model: Model, order: int, first: int, stop: int) -> None:
    """Pack places `first:stop` of one item along. `order` is an address, or 0 for the input's order."""
    keep_loops()
    places, span = pointer(order, np.int32(0)), crew.span
    for t in range(first, stop):
        if order and t + _AHEAD < crew.n_rows:
            prefetch_row(reader, span, row_at(reader, span.start + places[t + _AHEAD]))
        row, root = row_at(reader, span.start + (places[t] if order else t)), 1.0
        if reader.weights:
            root = math.sqrt(span.weights[row * reader.weight_row] * lane(crew.units.weight_scale, 0))
        pack_along(reader, span, row, root, crew.units, advance(crew.packed, (t - first) * model.pitch))


@inline
def _exchange(crew: _Crew, model: Model, d: int, job: _Job, run: int, saving: bool) -> None:
    """Load or save the parameters and velocity of the crew's runs at rate number `run`."""
    keep_loops()
    for k in range(crew.size if saving or model.along else LANES):
        start = (crew.items[k] * job.n_rates + run) * (d + 1)
        params, velocity = pointer(job.params, 0.0), pointer(job.velocity, 0.0)
        model.params[_place(model, d + 1, k)] = -1.0
        for j in range(d + 1):
            place = _place(model, j - 1 if j else d, k)
            if saving:
                params[start + j] = model.params[place]
            else:
                model.params[place] = params[start + j]
            if job.velocity and saving:
                velocity[start + j] = model.velocity[place]
            elif job.velocity:
                model.velocity[place] = velocity[start + j]


@inline
def _record(job: _Job, crew: _Crew, run: int, entry: int, loss: Vector, chosen: Mask, like: Any) -> None:
    keep_loops()
    loss = where(chosen, loss, math.nan)
    for k in range(crew.size):
        place = ((crew.slot + k) * job.n_rates + run) * job.n_entries + entry
        pointer(job.history, like)[place] = lane(loss, k)


@inline
def _measure(reader: Reader, crew: _Crew, model: Model) -> tuple[Vector, Vector, Vector]:
    """The loss, `noise` and `reach` on all rows."""
    keep_loops()
    squares = noise = reach = n_used = zero = splat(0.0, LANES)
    for first in range(0, crew.n_rows, _CHUNK):
        stop = min(first + _CHUNK, crew.n_rows)
        if crew.streamed:
            _pack_chunk(reader, crew, model, 0, first, stop)
        sums = survey(model, advance(crew.packed, 0 if crew.streamed else first * model.pitch), stop - first)
        squares, noise = squares + converted(sums[0], zero), noise + converted(sums[1], zero)
        longest, n_used = converted(sums[2], zero), n_used + converted(sums[3], zero)
        reach = where(longest > reach, longest, reach)
    return (squares / n_used + converted(penalty_of(model), zero)) * 0.5, noise / n_used, reach


@inline
def _minibatch(
    reader: Reader, crew: _Crew, model: Model, order: int, start: int, stop: int, carry: Pointer
) -> tuple[Vector, Vector]:
    """Sum the gradient of places `start:stop`. Returns their squared residuals and the number used."""
    keep_loops()
    squares = n_used = zero = model.zero
    far = crew.n_rows if crew.n_rows * model.pitch > _IN_CACHE else 0
    for first in range(start, stop, _CHUNK):
        last = min(first + _CHUNK, stop)
        packed, places, fetch_until = crew.packed, advance(pointer(order, np.int32(0)), first), far - first
        if crew.streamed:
            _pack_chunk(reader, crew, model, order, first, last)
        if crew.streamed or not order:
            packed = advance(packed, 0 if crew.streamed else first * model.pitch)
            places, fetch_until = crew.counting, 0
        sums = add_gradient(model, packed, places, 0, last - first, fetch_until)
        squares, n_used = squares + sums[0], n_used + sums[1]
        if stop - start > _CHUNK:
            for place in range(0, model.pitch, LANES):
                gradient = load(model.gradient, place, zero) + load(carry, place, zero)
                store(carry, place, gradient if last < stop else zero)
                store(model.gradient, place, zero if last < stop else gradient)
    return squares, n_used


@inline
def _train(reader: Reader, job: _Job, crew: _Crew, model: Model, terms: Pointer, run: int, like: Any) -> None:
    """Take the crew's runs at rate number `run` through the leg."""
    keep_loops()
    zero, tally = splat(0.0, LANES), advance(terms, -LANES)
    before, carry = advance(model.blank, model.pitch), advance(model.blank, 2 * model.pitch)
    for k in range(LANES):
        tally[k] = pointer(job.state, np.int8(0))[crew.items[k] * job.n_rates + run]
    state, n_epochs, safe = load(tally, 0, zero), zero, zero
    ran = state != state
    half_unit, n_steps = _term(terms, training.LOSS_UNIT) * 0.5, -(-crew.n_rows // job.batch_size)
    penalised = any_lane(_term(terms, training.PENALTY) != 0.0)
    divisor = converted(_term(terms, training.DIVISOR), model.zero)
    _exchange(crew, model, reader.n_features, job, run, False)
    for epoch in range(job.first, job.last + 1):
        done, loss, noise, reach = epoch - job.first, zero, zero, zero
        if job.watches or (job.history_kind == training.FULL_HISTORY and done):
            loss, noise, reach = _measure(reader, crew, model)
        if job.history_kind == training.FULL_HISTORY and done:
            _record(job, crew, run, done - 1, loss * half_unit * 2.0, ran, like)
        over = _term(terms, training.LIMIT) <= epoch
        if job.watches and done:
            over |= ~((loss > _term(terms, training.GOAL)) & (loss < math.inf))
        state = where(over & (state == RUNNING), ENDED, state)
        ran = state == RUNNING
        if epoch == job.last or not any_lane(ran):
            break

        rate, excess = zero + 1.0, loss - _term(terms, training.OPTIMUM)
        if job.boldness:
            scatter, excess = _term(terms, training.SCATTER), where(excess > 0.0, excess, zero)
            safe = 1.0 / (_term(terms, training.CURVATURE) + scatter * reach)
            calm = excess * pointer(job.boldness, 0.0)[done] / (scatter * noise)
            rate = where(calm < safe, calm, safe)
        rate *= pointer(job.rates, 0.0)[run * (job.last - job.first) + done]
        leaping = (_term(terms, training.LEAP_UNTIL) > epoch) & (epoch >= training.LEAP_FROM)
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
                _record(job, crew, run, done * n_steps + step, loss, ran, like)
            if leaps:
                steepness = converted(squared_gradient(model), zero) / (n_met * n_met)
                leap = where(leaping & (steepness > 0.0), excess * training.LEAP / steepness, rate)
                step_rate = converted(leap, model.zero)
            share = 1.0 / (divisor if job.boldness else n_used)
            take_step(model, share, step_rate, job.momentum, ran & (n_used > 0.0))
        n_epochs += where(ran, 1.0, 0.0)
        if job.history_kind == training.EPOCH_HISTORY:
            _record(job, crew, run, done, met / n_met * half_unit, ran, like)
        if job.tol >= 0:
            state = where(ran & (n_moved(model, before, job.tol) == 0.0), SETTLED, state)
    _exchange(crew, model, reader.n_features, job, run, True)
    for k in range(crew.size):
        place = crew.items[k] * job.n_rates + run
        pointer(job.state, np.int8(0))[place] = lane(state, k)
        pointer(job.n_iter, 0)[place] += int(lane(n_epochs, k))
        if job.boldness and lane(n_epochs, k):
            pointer(job.rate, 0.0)[place] = lane(safe, k)


@inline
def _item(job: _Job, slot: int) -> int:
    return pointer(job.items, 0)[slot] if job.items else slot


@inline
def _length(reader: Reader, item: int) -> int:
    if reader.starts:
        return pointer(reader.stops, 0)[item] - pointer(reader.starts, 0)[item]
    return reader.n_rows


@kernel
def _sgd(reader: Reader, job: _Job, first: int, last: int, scratch: int, like: Any) -> None:
    keep_loops()
    d = reader.n_features
    widest = (d + 2) * LANES if d <= _WIDEST_ACROSS else (d + 1 + LANES) // LANES * LANES
    items, counting = pointer(scratch, 0), pointer(scratch + 8 * _N_INTEGERS, np.int32(0))
    terms = pointer(scratch + 8 * _N_INTEGERS + 4 * _CHUNK + 8 * LANES, 0.0)
    vectors = pointer(scratch + _fixed_bytes(widest), like)
    for t in range(_CHUNK):
        counting[t] = t
    for place in range(N_TERMS * LANES):
        column = place // LANES
        terms[place] = column == training.WEIGHT_SCALE or column == training.LOSS_UNIT
        if column == training.LIMIT:
            terms[place] = math.inf
    slot = first
    while slot < last:
        size, n_rows = 1, _length(reader, _item(job, slot))
        along = d > _WIDEST_ACROSS or n_rows * widest > _MOST_ACROSS
        while (
            not along
            and size < min(LANES, last - slot)
            and _length(reader, _item(job, slot + size)) == n_rows
        ):
            size += 1
        for k in range(LANES):
            items[k] = _item(job, slot + min(k, size - 1))
        pitch = (d + 1 + LANES) // LANES * LANES if along else widest
        streamed = n_rows * pitch > _MOST_ALONG
        for place in range(_N_VECTORS * pitch):
            vectors[place] = 0.0
        root = d if along else d * LANES
        model = Model(
            vectors,
            advance(vectors, pitch),
            advance(vectors, 2 * pitch),
            advance(vectors, 3 * pitch),
            advance(vectors, 4 * pitch),
            advance(vectors, 5 * pitch),
            pitch,
            root,
            along,
            splat(like, LANES),
        )
        units, packed = _prepare(reader, job, items, model, terms), advance(vectors, _N_VECTORS * pitch)
        crew = _Crew(slot, size, items, n_rows, locate(reader, items[0]), units, packed, streamed, counting)
        if along:
            for t in range(_CHUNK if streamed else n_rows):
                store(packed, (t + 1) * pitch - LANES, model.zero)
            _pack_chunk(reader, crew, model, 0, 0, 0 if streamed else n_rows)
        else:
            pack_across(reader, items, n_rows, units, advance(items, LANES), packed)
        for run in range(job.n_rates):
            _train(reader, job, crew, model, terms, run, like)
        slot += size


@inline
def _fixed_bytes(widest: int) -> int:
    return 8 * _N_INTEGERS + 4 * _CHUNK + 8 * ((N_TERMS + 1) * LANES + 2 * widest)


def sgd(rows: Rows, setting: Setting, runs: Runs, leg: Leg, epochs: Epochs) -> None:
    """Train through one leg."""
    reader, d, order = reader_of(rows), rows.n_features, epochs.order
    job = _Job(
        *(setting.intercept, setting.batch_size, setting.momentum, setting.history),
        *(-1.0 if setting.tol is None else setting.tol, setting.watches),
        *map(address, (setting.scaling, setting.terms, *runs, leg.items)),
        *(leg.first, leg.last, address(leg.history), 0 if leg.history is None else leg.history.shape[2]),
        *(epochs.rates.shape[0], address(epochs.rates), address(epochs.boldness), address(order)),
        *(0 if order is None or order.shape[0] == 1 else order.shape[1], address(epochs.order_starts)),
    )
    like = np.float64(0) if setting.dtype == torch.float64 else np.float32(0)
    pitch = -(-(d + 2) // LANES) * LANES
    widest = (d + 2) * LANES if d <= _WIDEST_ACROSS else pitch
    n_values = max(min(rows.longest * widest, _MOST_ALONG), _CHUNK * pitch) + _N_VECTORS * widest
    n_bytes = _fixed_bytes.py_func(widest) + n_values * like.itemsize
    n_items = rows.n_items if leg.items is None else leg.items.shape[0]
    # Dense items go to threads in whole crews.
    unit = (
        LANES if rows.starts is None and d <= _WIDEST_ACROSS and rows.longest * widest <= _MOST_ACROSS else 1
    )

    def task(first: int, last: int) -> None:
        scratch = torch.empty(n_bytes, dtype=torch.uint8, device="cpu")
        _sgd(reader, job, first * unit, min(last * unit, n_items), address(scratch), like)

    passes = 2 + job.n_rates * (leg.last - leg.first)
    cost = 300 + passes * (50 + rows.longest * (4 + (widest if unit > 1 else pitch) / 5))
    n_units = -(-n_items // unit)
    spread(task, n_units, cost, n_units if rows.starts is None else max(1, n_units // 64))
