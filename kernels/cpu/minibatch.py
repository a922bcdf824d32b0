"""The arithmetic of SGD on packed rows. Packed along, every lane of a sum holds the one item's value."""

from typing import NamedTuple

import numpy as np

from .launch import inline
from .packing import LANES
from .simd import (
    Mask,
    Pointer,
    Vector,
    advance,
    fma,
    keep_loops,
    lane,
    load,
    prefetch,
    splat,
    spread_totals,
    store,
    total,
    where,
)

_AHEAD = 12  # rows


class Model(NamedTuple):
    """Vectors laid out like a packed row. With -1 in y's slot, a row times `params` is its residual."""

    params: Pointer
    gradient: Pointer  # summed over the rows so far
    velocity: Pointer
    penalty: Pointer
    trained: Pointer  # 1 in the slots of parameters, else 0
    blank: Pointer  # zeros
    pitch: int  # elements in a packed row
    root: int  # the place of the constant's slot
    along: bool
    zero: Vector


@inline
def summed(model: Model, values: Vector) -> Vector:
    """Finish a sum over the slots."""
    return splat(total(values), LANES) if model.along else values


@inline
def _used(model: Model, row: Pointer) -> Vector:
    """1 if the row is used. Packed along, only the constant's lane means that: see `_counted`."""
    return where(load(row, model.root & -LANES, model.zero) > 0.0, model.zero + 1.0, model.zero)


@inline
def _counted(model: Model, n_used: Vector) -> Vector:
    return splat(lane(n_used, model.root % LANES), LANES) if model.along else n_used


@inline
def _row(model: Model, packed: Pointer, order: Pointer, t: int, stop: int) -> Pointer:
    return advance(packed, np.int64(order[t]) * model.pitch) if t < stop else model.blank


@inline
def _prefetch_rows(packed: Pointer, order: Pointer, pitch: int) -> None:
    keep_loops()
    a, b, c, d = order[0] * pitch, order[1] * pitch, order[2] * pitch, order[3] * pitch
    for place in range(0, pitch, 2 * LANES):
        prefetch(packed, a + place)
        prefetch(packed, b + place)
        prefetch(packed, c + place)
        prefetch(packed, d + place)


@inline
def _add_rows(
    gradient: Pointer, place: int, rows: tuple[Pointer, ...], residuals: tuple[Vector, ...]
) -> None:
    (a, b, c, d), (ra, rb, rc, rd) = rows, residuals
    value = fma(load(b, place, ra), rb, fma(load(a, place, ra), ra, load(gradient, place, ra)))
    store(gradient, place, value + fma(load(c, place, ra), rc, load(d, place, ra) * rd))


@inline
def add_gradient(
    model: Model, packed: Pointer, order: Pointer, stop: int, fetch_until: int
) -> tuple[Vector, Vector]:
    """Add the gradients of rows `order[:stop]`. Returns their squared residuals and number used."""
    keep_loops()
    squares = n_used = pa = pb = pc = pd = zero = model.zero
    held = (model.blank, model.blank, model.blank, model.blank)
    # Four rows' residuals are found while the four before add their gradients, which hides their latency.
    for t in range(0, stop, 4):
        a, b = advance(packed, np.int64(order[t]) * model.pitch), _row(model, packed, order, t + 1, stop)
        c, d = _row(model, packed, order, t + 2, stop), _row(model, packed, order, t + 3, stop)
        if t + _AHEAD + 4 <= fetch_until:
            _prefetch_rows(packed, advance(order, t + _AHEAD), model.pitch)
        ra = rb = rc = rd = zero
        for place in range(0, model.pitch, LANES):
            params = load(model.params, place, zero)
            ra, rb = fma(load(a, place, zero), params, ra), fma(load(b, place, zero), params, rb)
            rc, rd = fma(load(c, place, zero), params, rc), fma(load(d, place, zero), params, rd)
            _add_rows(model.gradient, place, held, (pa, pb, pc, pd))
        pa, pb, pc, pd = ra, rb, rc, rd
        if model.along:
            pa, pb, pc, pd = spread_totals(ra, rb, rc, rd)
        held = (a, b, c, d)
        squares += fma(pa, pa, pb * pb) + fma(pc, pc, pd * pd)
        n_used += (_used(model, a) + _used(model, b)) + (_used(model, c) + _used(model, d))
    for place in range(0, model.pitch, LANES):
        _add_rows(model.gradient, place, held, (pa, pb, pc, pd))
    return squares, _counted(model, n_used)


@inline
def survey(model: Model, packed: Pointer, count: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Over `count` rows: the sums of squared residuals and gradients, the longest row, the number used."""
    keep_loops()
    squares = noise = reach = n_used = zero = model.zero
    for t in range(count):
        row, residual, length = advance(packed, t * model.pitch), zero, zero
        for place in range(0, model.pitch, LANES):
            values = load(row, place, zero)
            residual = fma(values, load(model.params, place, zero), residual)
            length = fma(values * load(model.trained, place, zero), values, length)
        residual, length = summed(model, residual), summed(model, length)
        squares, noise = fma(residual, residual, squares), fma(residual * residual, length, noise)
        reach, n_used = where(length > reach, length, reach), n_used + _used(model, row)
    return squares, noise, reach, _counted(model, n_used)


@inline
def penalty_of(model: Model) -> Vector:
    """Twice the ridge's part of the loss."""
    keep_loops()
    penalty = model.zero
    for place in range(0, model.pitch, LANES):
        params = load(model.params, place, penalty)
        penalty = fma(load(model.penalty, place, penalty) * params, params, penalty)
    return summed(model, penalty)


@inline
def add_penalty(model: Model, n_used: Vector) -> None:
    keep_loops()
    for place in range(0, model.pitch, LANES):
        pull = load(model.penalty, place, n_used) * load(model.params, place, n_used)
        store(model.gradient, place, fma(pull, n_used, load(model.gradient, place, n_used)))


@inline
def squared_gradient(model: Model) -> Vector:
    keep_loops()
    squares = model.zero
    for place in range(0, model.pitch, LANES):
        gradient = load(model.gradient, place, squares) * load(model.trained, place, squares)
        squares = fma(gradient, gradient, squares)
    return summed(model, squares)


@inline
def take_step(model: Model, share: Vector, rate: Vector, momentum: float, moving: Mask) -> None:
    """Move against `share` of the summed gradient, and clear it."""
    keep_loops()
    zero = model.zero
    for place in range(0, model.pitch, LANES):
        chosen = moving & (load(model.trained, place, zero) != 0.0)
        direction, params = load(model.gradient, place, zero) * share, load(model.params, place, zero)
        if momentum:
            velocity = load(model.velocity, place, zero)
            direction = fma(velocity, momentum, direction)
            store(model.velocity, place, where(chosen, direction, velocity))
        store(model.params, place, where(chosen, fma(-rate, direction, params), params))
        store(model.gradient, place, zero)


@inline
def n_moved(model: Model, before: Pointer, tol: float) -> Vector:
    """How many parameters differ from `before` by more than `tol`."""
    keep_loops()
    count = zero = model.zero
    for place in range(0, model.pitch, LANES):
        change = abs(load(model.params, place, zero) - load(before, place, zero))
        count += where(change > tol, zero + 1.0, zero)
    return summed(model, count)
