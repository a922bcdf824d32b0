"""Full-batch gradient descent (Cauchy, 1847) on the moments, with a range of iterations in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from .. import training
from ..training import EpochRange, Progress
from . import plan, training_plan
from .launch import WARP, launch
from .reader import INFINITY

_WIDEST_IN_REGISTERS = 8  # parameters


@triton.jit
def _run_at(items: tl.tensor, number: tl.tensor, n_slots: tl.tensor, n_rates: tl.tensor) -> tuple:
    """A run's item, and its place in `Progress` and in the history. Neighbours share a rate and pace."""
    slot, rate = number % n_slots, number // n_slots
    item = slot if items is None else tl.load(items + slot)
    return item, item * n_rates + rate, slot * n_rates + rate


@triton.jit
def _state_after(state: tl.tensor, distance: tl.tensor, tol: tl.tensor) -> tl.tensor:
    stopped = tl.where(
        distance <= tol, training.SETTLED, tl.where(distance < INFINITY, training.RUNNING, training.ENDED)
    )
    return tl.where(state == training.RUNNING, stopped, state)


@triton.jit
def _narrow_gradient(form: tl.tuple, params: tl.tuple) -> tuple:
    """`form` times (params, -1). Only `form[i][j]` with j <= i is there."""
    P: tl.constexpr = len(params)
    gradient: tl.tuple = ()
    for i in tl.static_range(P + 1):
        value = -form[P][i]
        for j in tl.static_range(P):
            value += (form[i][j] if j <= i else form[j][i]) * params[j]
        gradient += (value,)
    return gradient


@triton.jit(do_not_specialize=["n_slots", "n_rates", "first", "n_steps", "n_entries"])
def _narrow_descend(
    forms: tl.tensor,
    terms: tl.tensor,
    tols: tl.tensor,
    progress: Progress,
    items: tl.tensor,
    history: tl.tensor,
    n_slots: tl.tensor,
    n_rates: tl.tensor,
    first: tl.tensor,
    n_steps: tl.tensor,
    n_entries: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One thread for each run. Spare threads repeat the last."""
    number = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    n_runs = n_slots.to(tl.int64) * n_rates
    live = number < n_runs
    item, run, curve = _run_at(items, tl.minimum(number, n_runs - 1), n_slots, n_rates)
    form: tl.tuple = ()
    params: tl.tuple = ()
    for i in tl.static_range(P + 1):
        entries: tl.tuple = ()
        for j in tl.static_range(i + 1):
            entries += (tl.load(forms + (item * (P + 1) + i) * (P + 1) + j),)
        form += (entries,)
        if i < P:
            params += (tl.load(progress.params + run * P + i),)
    state, rate, tol, unit = (
        tl.load(progress.state + run).to(tl.int32),
        tl.load(progress.rate + run),
        tl.load(tols + run),
        tl.load(terms + item * training.N_TERMS + training.LOSS_UNIT),
    )
    gradient, n_iter, step = _narrow_gradient(form, params), state * 0, n_steps * 0
    while (step < n_steps) & (tl.min(state) == training.RUNNING):
        ran, distance = state == training.RUNNING, tl.full(rate.shape, 0.0, tl.float64)
        moved: tl.tuple = ()
        for k in tl.static_range(P):
            move = rate * gradient[k]
            moved += (tl.where(ran, params[k] - move, params[k]),)
            distance = tl.where(tl.abs(move) <= distance, distance, tl.abs(move))
        params, gradient = moved, _narrow_gradient(form, moved)
        if history is not None:  # noqa: SIM102
            if step < n_entries:
                loss = -gradient[P]
                for k in tl.static_range(P):
                    loss += gradient[k] * params[k]
                tl.store(
                    history + curve * n_entries + step,
                    tl.where(loss < 0, 0.0, loss) * unit / 2,
                    mask=live & ran,
                )
        state = _state_after(state, distance, tol)
        n_iter, step = n_iter + ran.to(tl.int32), step + 1
    for k in tl.static_range(P):
        tl.store(progress.params + run * P + k, params[k], mask=live)
    tl.store(progress.state + run, state, mask=live)
    tl.store(progress.n_iter + run, first.to(tl.int64) + n_iter, mask=live & (n_iter > 0))


@triton.jit
def _wide_gradient(
    form: tl.tensor, params: tl.tensor, p: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The first p entries of `form` times (params, -1), with both in memory."""
    columns, terms = tl.arange(0, COLUMNS)[None, :], tl.full((ROWS, COLUMNS), 0.0, tl.float64)
    for top in range(0, p + 1, ROWS):
        k = top + tl.arange(0, ROWS)[:, None]
        block = tl.load(form + k * (p + 1) + columns, mask=(k <= p) & (columns < p), other=0.0)
        terms += block * tl.load(params + k, mask=k < p, other=-1.0)
    return tl.sum(terms, 0)


@triton.jit(do_not_specialize=["p", "n_slots", "n_rates", "first", "n_steps", "n_entries"])
def _wide_descend(
    forms: tl.tensor,
    terms: tl.tensor,
    tols: tl.tensor,
    progress: Progress,
    items: tl.tensor,
    history: tl.tensor,
    p: tl.tensor,
    n_slots: tl.tensor,
    n_rates: tl.tensor,
    first: tl.tensor,
    n_steps: tl.tensor,
    n_entries: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each run. Its matrix streams from the cache, and its parameters pass through it."""
    number, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    item, run, curve = _run_at(items, number, n_slots, n_rates)
    form, stored = forms + item * (p + 1) * (p + 1), progress.params + run * p
    params = tl.load(stored + columns, mask=columns < p, other=0.0)
    with_y, y_squares = (
        tl.load(form + p * (p + 1) + columns, mask=columns < p, other=0.0),
        tl.load(form + p * (p + 2)),
    )
    state, rate, tol, unit = (
        tl.load(progress.state + run).to(tl.int32),
        tl.load(progress.rate + run),
        tl.load(tols + run),
        tl.load(terms + item * training.N_TERMS + training.LOSS_UNIT),
    )
    gradient, step = _wide_gradient(form, stored, p, ROWS, COLUMNS), n_steps * 0
    for _ in range(n_steps):  # Triton 3.6 may fail to lay out a `while`
        if state == training.RUNNING:
            move = tl.where(columns < p, rate * gradient, 0.0)
            params -= move
            tl.debug_barrier()  # every thread has read the old parameters
            tl.store(stored + columns, params, mask=columns < p)
            tl.debug_barrier()
            gradient = _wide_gradient(form, stored, p, ROWS, COLUMNS)
            if history is not None:  # noqa: SIM102
                if step < n_entries:
                    loss = y_squares + tl.sum((gradient - with_y) * params)
                    tl.store(history + curve * n_entries + step, tl.where(loss < 0, 0.0, loss) * unit / 2)
            distance = tl.max(tl.where(move == move, tl.abs(move), INFINITY))
            state, step = _state_after(state, distance, tol), step + 1
    if step > 0:
        tl.store(progress.state + run, state)
        tl.store(progress.n_iter + run, first.to(tl.int64) + step)


def descend(forms: Tensor, terms: Tensor, tols: Tensor, progress: Progress, span: EpochRange) -> None:
    """Descend through one range at `progress.rate`. The loss is `v' forms v / 2`, with v = (params, -1).

    The tensors are as in `StageJob`. The history may end before the range does.
    """
    p, n_rates, device = forms.shape[1] - 1, tols.shape[1], forms.device
    n_slots = forms.shape[0] if span.items is None else len(span.items)
    tensors = (forms, terms, tols, progress, span.items, span.history)
    n_entries = 0 if span.history is None else span.history.shape[-1]
    numbers = (n_slots, n_rates, span.first, span.last - span.first, n_entries)
    if p <= _WIDEST_IN_REGISTERS:
        launch(_narrow_descend, plan.ceil_div(n_slots * n_rates, WARP), device, *tensors, *numbers, p)
    else:
        tile = training_plan.float64_tile(p, (p + 1) // 2)
        launch(_wide_descend, n_slots * n_rates, device, *tensors, p, *numbers, *tile[:2], warps=tile.warps)
