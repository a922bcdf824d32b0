"""The arithmetic of SGD on packed rows. Packed along, every lane of a sum holds the one item's value."""

from typing import NamedTuple

import numpy as np

from .launch import inline
from .packing import LANES
from .simd import Mask, Pointer, Vector, advance, fma, keep_loops, load, prefetch, splat, store, total, where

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
    root = splat(row[model.root], LANES) if model.along else load(row, model.root, model.zero)
    return where(root > 0.0, model.zero + 1.0, model.zero)


@inline
def _row(model: Model, packed: Pointer, order: Pointer, t: int, stop: int) -> Pointer:
    return advance(packed, np.int64(order[t]) * model.pitch) if t < stop else model.blank


@inline
def add_gradient(
    model: Model, packed: Pointer, order: Pointer, stop: int, fetch_until: int
) -> tuple[Vector, Vector]:
    """Add the gradients of rows `order[:stop]`. Returns their squared residuals and number used."""
    keep_loops()
    squares = n_used = zero = model.zero
    for t in range(0, stop, 4):
        a, b = advance(packed, np.int64(order[t]) * model.pitch), _row(model, packed, order, t + 1, stop)
        c, d = _row(model, packed, order, t + 2, stop), _row(model, packed, order, t + 3, stop)
        if t + _AHEAD + 4 <= fetch_until:
            for k in range(t + _AHEAD, t + _AHEAD + 4):
                for place in range(0, model.pitch, 2 * LANES):
                    prefetch(packed, np.int64(order[k]) * model.pitch + place)
        ra = rb = rc = rd = zero
        for place in range(0, model.pitch, LANES):
            params = load(model.params, place, zero)
            ra, rb = fma(load(a, place, zero), params, ra), fma(load(b, place, zero), params, rb)
            rc, rd = fma(load(c, place, zero), params, rc), fma(load(d, place, zero), params, rd)
        ra, rb, rc, rd = summed(model, ra), summed(model, rb), summed(model, rc), summed(model, rd)
        for place in range(0, model.pitch, LANES):
            left = fma(load(a, place, zero), ra, load(b, place, zero) * rb)
            right = fma(load(c, place, zero), rc, load(d, place, zero) * rd)
            store(model.gradient, place, load(model.gradient, place, zero) + (left + right))
        squares += fma(ra, ra, rb * rb) + fma(rc, rc, rd * rd)
        n_used += (_used(model, a) + _used(model, b)) + (_used(model, c) + _used(model, d))
    return squares, n_used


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
    return squares, noise, reach, n_used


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
