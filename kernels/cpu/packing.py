"""Rows as SGD trains on them: in training units and type, times the root of their weight.

A packed row has the slots x, 1, y, and is all zeros if it is not used. Narrow items of one length are
packed *across*, eight at a time: each slot is a vector with one lane an item. Any other item is packed
*along*: its slots run through the lanes, padded with zeros to whole vectors.
"""

from typing import NamedTuple

from .launch import inline
from .reader import Reader, Span, locate, row_at
from .simd import (
    Pointer,
    Vector,
    address_of,
    advance,
    any_lane,
    collect,
    keep_loops,
    load,
    pointer,
    prefetch,
    splat,
    sqrt,
    store,
    where,
)

LANES = 8


class Units(NamedTuple):
    """Float64 vectors, the first two laid out like a packed row."""

    centre: Pointer
    scale: Pointer
    weight_scale: Vector
    scaled: bool


@inline
def pack_across(
    reader: Reader, items: Pointer, n_rows: int, units: Units, addresses: Pointer, packed: Pointer
) -> None:
    """Pack eight `items` of `n_rows` rows. `addresses` is scratch for 7 * LANES integers."""
    keep_loops()
    zero, d = splat(0.0, LANES), reader.n_features
    x, y, weights = addresses, advance(addresses, LANES), advance(addresses, 2 * LANES)
    origins, starts = advance(addresses, 3 * LANES), advance(addresses, 6 * LANES)
    x_step = address_of(advance(pointer(0, reader.x_like), reader.x_row))  # in bytes
    y_step = address_of(advance(pointer(0, reader.y_like), reader.y_row))
    weight_step = address_of(advance(pointer(0, reader.weight_like), reader.weight_row))
    for k in range(LANES):
        span = locate(reader, items[k])
        origins[k], origins[LANES + k] = address_of(span.x), address_of(span.y)
        origins[2 * LANES + k], starts[k] = address_of(span.weights), span.start
    for t in range(n_rows):
        ahead = 0 if reader.row_index else t  # of the rows that `x`, `y` and `weights` point at
        if not ahead:
            for k in range(LANES):
                row = row_at(reader, starts[k] + t)
                x[k], y[k] = origins[k] + row * x_step, origins[LANES + k] + row * y_step
                weights[k] = origins[2 * LANES + k] + row * weight_step
        root, target = zero + 1.0, advance(packed, t * (d + 2) * LANES)
        value = collect(y, ahead * reader.y_row, reader.y_like, zero)
        unused = value != value
        if reader.weights:
            weight = collect(weights, ahead * reader.weight_row, reader.weight_like, zero)
            root = sqrt(weight * units.weight_scale)
            unused |= ~(weight > 0.0)
        store(target, d * LANES, root)
        store(target, (d + 1) * LANES, _in_units(value, (d + 1) * LANES, units) * root)
        for j in range(d):
            value = collect(x, ahead * reader.x_row + j * reader.x_column, reader.x_like, zero)
            unused |= value != value
            store(target, j * LANES, _in_units(value, j * LANES, units) * root)
        if any_lane(unused):
            for place in range(0, (d + 2) * LANES, LANES):
                store(target, place, where(unused, zero, load(target, place, zero)))


@inline
def _in_units(value: Vector, place: int, units: Units) -> Vector:
    if units.scaled:
        return (value - load(units.centre, place, value)) * load(units.scale, place, value)
    return value


@inline
def pack_along(reader: Reader, span: Span, row: int, root: float, units: Units, target: Pointer) -> None:
    """Pack one row, given the root of its scaled weight."""
    keep_loops()
    zero, d = splat(0.0, LANES), reader.n_features
    source, gaps = advance(span.x, row * reader.x_row), zero != zero
    whole = d - d % LANES if reader.x_column == 1 else 0
    store(target, (d + 1) & -LANES, zero)  # the padding
    if root == 1 and not units.scaled:  # a copy, with no detour through float64
        like = splat(target[d + 1], LANES)
        for j in range(0, whole, LANES):
            copied = load(source, j, like)
            gaps |= copied != copied
            store(target, j, copied)
    else:
        for j in range(0, whole, LANES):
            values = load(source, j, zero)
            gaps |= values != values
            store(target, j, _in_units(values, j, units) * root)
    value = span.y[row * reader.y_row]
    used = (root > 0) & (value == value) & ~any_lane(gaps)
    target[d], target[d + 1] = root, (value - units.centre[d + 1]) * units.scale[d + 1] * root
    for j in range(whole, d):
        feature = source[j * reader.x_column]
        used &= feature == feature
        target[j] = (feature - units.centre[j]) * units.scale[j] * root
    if not used:
        for j in range(d + 2):
            target[j] = 0.0


@inline
def prefetch_row(reader: Reader, span: Span, row: int) -> None:
    keep_loops()
    prefetch(span.y, row * reader.y_row)
    if reader.weights:
        prefetch(span.weights, row * reader.weight_row)
    line = 8 if address_of(advance(pointer(0, reader.x_like), 1)) == 8 else 16  # elements
    x, column = advance(span.x, row * reader.x_row), reader.n_features - 1
    while column > 0:  # a range would divide by its step
        prefetch(x, column * reader.x_column)
        column -= line if reader.x_column == 1 else 1
    prefetch(x, 0)
