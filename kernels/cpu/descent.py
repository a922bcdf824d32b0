"""Full-batch gradient descent (Cauchy, 1847) on the moments, for several items at once in vector lanes."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..training import ENDED, LOSS_UNIT, N_TERMS, RUNNING, SETTLED, EpochRange, Progress
from .launch import address, inline, kernel, parallel_for, scratch
from .simd import (
    Pointer,
    Vector,
    address_of,
    advance,
    any_lane,
    fma,
    keep_loops,
    lane,
    load,
    pointer,
    splat,
    store,
    total,
    where,
    width_of,
)

_LANES = 16  # enough to hide the latency of an iteration
_WIDEST_IN_LANES = 24


class _Launch(NamedTuple):
    """The arguments of `descend`, as numbers and addresses."""

    forms: int
    terms: int
    tols: int
    params: int
    n_iter: int
    state: int
    rate: int
    items: int
    history: int
    n_params: int
    n_slots: int
    n_rates: int
    n_steps: int
    n_entries: int


@inline
def _dot(left: Pointer, right: Pointer, count: int, zero: Vector) -> Vector:
    keep_loops()
    lanes, done, value = width_of(zero), 0, zero
    if lanes == 1:  # one wide item: its vectors run along the row instead
        wide = splat(0.0, _LANES)
        while done + _LANES <= count:
            wide = fma(load(left, done, wide), load(right, done, wide), wide)
            done += _LANES
        value += total(wide)
    for k in range(done, count):
        value = fma(load(left, k * lanes, zero), load(right, k * lanes, zero), value)
    return value


@inline
def _run(job: _Launch, number: int) -> tuple[int, int]:
    """A run's place in `Progress` and in the history. Neighbours share a rate, so that they stop together."""
    slot, rate = number % job.n_slots, number // job.n_slots
    item = pointer(job.items, 0)[slot] if job.items else slot
    return item * job.n_rates + rate, slot * job.n_rates + rate


@kernel
def _descend(job: _Launch, first: int, last: int, space: int, like: Any, lanes_like: tuple[int, ...]) -> None:
    keep_loops()
    zero = splat(0.0, lanes_like)
    lanes, p, width = width_of(zero), job.n_params, job.n_params + 1
    params = pointer(space, 0.0)
    gradient, form = advance(params, width * lanes), advance(params, (2 * width + 5) * lanes)
    settings, curves = advance(gradient, width * lanes), pointer(address_of(advance(form, -lanes)), 0)
    for start in range(first, last, lanes):
        size = min(lanes, last - start)
        for k in range(lanes):
            run, curves[k] = _run(job, start + min(k, size - 1))
            item = run // job.n_rates
            for place in range(width * width):
                form[place * lanes + k] = pointer(job.forms, 0.0)[item * width * width + place]
            for j in range(width):
                params[j * lanes + k] = pointer(job.params, 0.0)[run * p + j] if j < p else -1.0
            settings[k], settings[lanes + k] = (
                pointer(job.state, np.int8(0))[run],
                pointer(job.rate, 0.0)[run],
            )
            settings[2 * lanes + k] = pointer(job.terms, 0.0)[item * N_TERMS + LOSS_UNIT] / 2
            settings[3 * lanes + k] = pointer(job.tols, 0.0)[run]
        state, rate, half_unit = (
            load(settings, 0, zero),
            load(settings, lanes, zero),
            load(settings, 2 * lanes, zero),
        )
        tol, n_iter, ran = load(settings, 3 * lanes, zero), zero, zero != zero
        for step in range(job.n_steps + 1):
            for j in range(width if 0 < step <= job.n_entries else p):
                store(gradient, j * lanes, _dot(advance(form, j * width * lanes), params, width, zero))
            if 0 < step <= job.n_entries:
                loss = _dot(gradient, params, width, zero) * half_unit
                loss = where(ran, where(loss < 0.0, zero, loss), math.nan)
                for k in range(size):
                    pointer(job.history, like)[curves[k] * job.n_entries + step - 1] = lane(loss, k)
            ran = state == RUNNING
            if step == job.n_steps or not any_lane(ran):
                break
            farthest, speed = zero, where(ran, rate, zero)
            for j in range(p):
                move, old = speed * load(gradient, j * lanes, zero), load(params, j * lanes, zero)
                store(params, j * lanes, where(ran, old - move, old))
                farthest = where(abs(move) <= farthest, farthest, abs(move))
            n_iter += where(ran, 1.0, 0.0)
            stopped = where(farthest <= tol, SETTLED, where(farthest < math.inf, RUNNING, ENDED))
            state = where(ran, stopped, state)
        for k in range(size):
            run = _run(job, start + k)[0]
            for j in range(p):
                pointer(job.params, 0.0)[run * p + j] = params[j * lanes + k]
            pointer(job.state, np.int8(0))[run] = lane(state, k)
            pointer(job.n_iter, 0)[run] += int(lane(n_iter, k))


def descend(forms: Tensor, terms: Tensor, tols: Tensor, progress: Progress, span: EpochRange) -> None:
    """Descend through one range at `progress.rate`. The loss is `v' forms v / 2`, with v = (params, -1).

    The tensors are as in `StageJob`. The history may end before the range does.
    """
    n_params, n_rates = forms.shape[1] - 1, tols.shape[1]
    n_slots = forms.shape[0] if span.items is None else span.items.shape[0]
    n_runs, n_entries = n_slots * n_rates, 0 if span.history is None else span.history.shape[-1]
    states = (progress.params, progress.n_iter, progress.state, progress.rate)
    addresses = map(address, (forms, terms, tols, *states, span.items, span.history))
    job = _Launch._make((*addresses, n_params, n_slots, n_rates, span.last - span.first, n_entries))
    like = (
        np.float64(0) if span.history is not None and span.history.dtype == torch.float64 else np.float32(0)
    )
    lanes = _LANES if n_params <= _WIDEST_IN_LANES else 1

    def task(first: int, last: int) -> None:
        space = scratch(((n_params + 2) ** 2 + 4) * lanes)
        _descend(job, first * lanes, min(last * lanes, n_runs), space.address, like, (0,) * lanes)

    parallel_for(task, -(-n_runs // lanes), (job.n_steps + 4) * (20 + (n_params + 1) ** 2 * lanes / 6))
