"""Robust covariances in one pass: the moments of each row's score, in units of the classical errors."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..records import CPU, Sandwich, Solution, allocate
from ..rows import Rows
from .gram import Ahead, add_gram, gram_pitch
from .launch import address, addresses, inline, kernel, parallel_for, scratch
from .moments import moments_cost
from .project import combine, transform
from .reader import BLOCK, PITCH, TILE_ROWS, Reader, locate, read_weighted_tile, reader_of, row_at
from .refine import residual_factors
from .rules import INFERENCE
from .simd import Pointer, advance, fma, keep_loops, lane, load, load_transposed, pointer, splat, sqrt, store

SUMS_CLUSTERS_IN_ORDER = False
_LARGEST_RING = 1 << 24  # values
_FEW_ROWS = 1 << 12


@inline
def _prepare(
    solution: Solution, item: int, d: int, small_sample: bool, basis: Pointer, influence: Pointer
) -> None:
    """`basis` makes (1, row - centre) orthonormal, then a residual. `influence` turns those into scores."""
    keep_loops()
    first = 0 if solution.has_constant else 1
    p, width, skipped = d + first, d + 2, 1 - first
    root = advance(pointer(solution.root, 0.0), item * p * p)
    for j in range(d + 1):
        basis[j * width] = root[0] if first and not j else 0.0
    for k in range(p):
        peak, squares = 0.0, 0.0
        for j in range(k, p):
            peak = max(peak, abs(root[j * p + k]))
            if k >= first:
                basis[(j + skipped) * width + k + skipped] = root[j * p + k]
        for j in range(k, p):
            squares += (root[j * p + k] / peak) ** 2
        unit = 1.0 / (peak * math.sqrt(squares)) if peak else 0.0
        for j in range(k, p):
            influence[k * p + j] = root[j * p + k] * unit
    n_obs, norm = pointer(solution.n_obs, 0)[item], splat(pointer(solution.residual_norm, 0.0)[item], 1)
    divisor = n_obs if small_sample else n_obs - pointer(solution.rank, np.int32(0))[item]
    unit = lane(INFERENCE.residual_unit(norm, splat(np.float64(divisor), 1)), 0)
    residual_factors(solution, item, d, unit, advance(basis, (d + 1) * width))


@inline
def _scores(tile: Pointer, count: int, d: int, p: int, power: int, influence: Pointer) -> None:
    """Turn orthonormal columns and their residual into scores, in the first p columns."""
    keep_loops()
    zero, columns = splat(0.0, BLOCK), advance(tile, (d + 1 - p) * PITCH)
    for t in range(0, count, BLOCK):
        residual, leverage = load(tile, (d + 1) * PITCH + t, zero), zero
        if power:
            for k in range(p):
                value = load(columns, k * PITCH + t, zero)
                leverage = fma(value, value, leverage)
            discount = INFERENCE.leverage_discount(leverage)
            residual /= discount if power == 2 else sqrt(discount)
        for k in range(p):
            store(columns, k * PITCH + t, load(columns, k * PITCH + t, zero) * residual)
    for k in range(p):  # in place: a score needs only its own column and those after it
        combine(
            advance(columns, k * PITCH),
            count,
            advance(influence, k * (p + 1)),
            p - k,
            advance(tile, k * PITCH),
        )


@inline
def _window_sums(
    tile: Pointer, count: int, p: int, used: Pointer, ring: Pointer, span: int, slot: int
) -> tuple[int, int]:
    """Replace the scores by the sums of the last `span` used ones. Returns their number and the slot.

    `ring` holds the current sums, then the last `span` scores.
    """
    keep_loops()
    n_used = 0
    for t in range(count):
        if used[t] > 0.0:
            oldest = advance(ring, (slot + 1) * p)
            for k in range(p):
                score = tile[k * PITCH + t]
                tile[k * PITCH + n_used] = ring[k] = ring[k] + (score - oldest[k])
                oldest[k] = score
            n_used, slot = n_used + 1, slot + 1 if slot + 1 < span else 0
    for k in range(p):
        store(tile, k * PITCH + n_used, splat(0.0, BLOCK))
    return n_used, slot


@inline
def _number_clusters(
    labels: Reader,
    source: Pointer,
    position: int,
    count: int,
    used: Pointer,
    table: Pointer,
    size: int,
    n_clusters: int,
) -> int:
    """Turn each row's weight in `used` into its cluster's number, from 1, and return how many there now are.

    `table` is a hash table of `size` labels, or -1, each with its number. An unused row gets zero.
    """
    keep_loops()
    for t in range(count):
        if used[t] > 0.0:
            label = source[row_at(labels, position + t) * labels.y_row]
            slot = 2 * ((int(label) * 0x9E3779B1 >> 15) & (size - 1))
            while table[slot] != label:
                if table[slot] < 0.0:
                    n_clusters += 1
                    table[slot], table[slot + 1] = label, n_clusters
                else:
                    slot = (slot + 2) & (2 * size - 1)
            used[t] = table[slot + 1]
        else:
            used[t] = 0.0
    store(used, count, splat(0.0, BLOCK))
    return n_clusters


@inline
def _add_to_clusters(tile: Pointer, count: int, width: int, numbers: Pointer, sums: Pointer) -> None:
    """Add each row's scores to the `width` sums of its cluster."""
    keep_loops()
    zero = splat(0.0, BLOCK)
    for t in range(0, count, BLOCK):
        i, j = int(numbers[t]) * width, int(numbers[t + 1]) * width
        m, n = int(numbers[t + 2]) * width, int(numbers[t + 3]) * width
        for k in range(0, width, BLOCK):
            a, b, c, d = load_transposed(tile, k * PITCH + t, PITCH, zero)
            store(sums, i + k, load(sums, i + k, zero) + a)
            store(sums, j + k, load(sums, j + k, zero) + b)
            store(sums, m + k, load(sums, m + k, zero) + c)
            store(sums, n + k, load(sums, n + k, zero) + d)


@inline
def _table_size(n_clusters: int) -> int:
    size = 2
    while size < 2 * n_clusters:
        size *= 2
    return size


@kernel
def _sandwich(
    reader: Reader,
    labels: Reader,
    most_clusters: int,
    first: int,
    last: int,
    solution: Solution,
    kind: Any,
    pitch: int,
    out: int,
    space: int,
) -> None:
    keep_loops()
    d, tile, nothing = reader.n_features, pointer(space, 0.0), Ahead(pointer(space, np.int8(0)), 0)
    p, used = d + (0 if solution.has_constant else 1), advance(tile, pitch * PITCH)
    gram, width = advance(used, PITCH), -(-p // BLOCK) * BLOCK
    basis, influence = advance(gram, pitch * pitch), advance(gram, 2 * pitch * pitch)
    ring = advance(influence, pitch * pitch)
    for place in range((pitch + 1) * PITCH):  # stray denormals would be slow
        tile[place] = 0.0
    for item in range(first, last):
        span, slot = locate(reader, item), 0
        centre = advance(pointer(solution.centre, 0.0), item * (d + 1))
        _prepare(solution, item, d, kind.small_sample, basis, influence)
        # All of an item's scores sum to zero, so longer windows add nothing.
        lags = min(kind.lags, span.stop - span.start)
        for place in range((lags + 2) * p):
            ring[place] = 0.0
        size, n_clusters = _table_size(min(most_clusters, span.stop - span.start)), 0
        sums = advance(ring, 2 * size)
        for place in range(size if kind.clustered else 0):
            ring[2 * place] = -1.0
        position, end = span.start, span.stop + lags  # past the rows, the windows run out
        while position < end or position == span.start:
            count = min(TILE_ROWS, (span.stop if position < span.stop else end) - position)
            if position < span.stop:
                read_weighted_tile(reader, span, position, count, centre, tile)
                for t in range(0, count if lags or kind.clustered else 0, BLOCK):
                    store(used, t, load(tile, t, splat(0.0, BLOCK)))
                transform(tile, count, d + 2, basis)
                _scores(tile, count, d, p, kind.power, influence)
            else:
                for t in range(count):
                    used[t] = 1.0
                    for k in range(p):
                        tile[k * PITCH + t] = 0.0
            n_terms = count
            if lags:
                n_terms, slot = _window_sums(tile, count, p, used, ring, lags + 1, slot)
            elif kind.clustered:
                known, source, n_terms = n_clusters, locate(labels, item).y, 0
                n_clusters = _number_clusters(labels, source, position, count, used, ring, size, known)
                for place in range((known + 1) * width if known else 0, (n_clusters + 1) * width, BLOCK):
                    store(sums, place, splat(0.0, BLOCK))
                _add_to_clusters(tile, count, width, used, sums)
            add_gram(tile, n_terms, p, gram, pitch, position == span.start, nothing)
            position += max(count, 1)
        ratio, share = advance(pointer(out, 0.0), item * p * p), 1.0 / (kind.lags + 1.0)
        for done in range(0, n_clusters, TILE_ROWS):
            count = min(TILE_ROWS, n_clusters - done)
            for k in range(p):
                for t in range(count):
                    tile[k * PITCH + t] = sums[(done + t + 1) * width + k]
                store(tile, k * PITCH + count, splat(0.0, BLOCK))
            add_gram(tile, count, p, gram, pitch, np.bool_(False), nothing)
        if kind.clustered:
            pointer(solution.n_clusters, 0)[item], one = n_clusters, splat(1.0, 1)
            n_obs, rank = pointer(solution.n_obs, 0)[item], pointer(solution.rank, np.int32(0))[item]
            share = lane(INFERENCE.cluster_factor(one * n_clusters, one * n_obs, one * rank), 0)
        for i in range(p):
            for j in range(i + 1):
                ratio[i * p + j] = ratio[j * p + i] = gram[i * pitch + j] * share


def _most_clusters(rows: Rows, kind: Sandwich) -> int:
    """In any item. Only long items are worth a look at their labels."""
    if not kind.clustered or rows.labels is None:
        return 0
    return (
        rows.longest
        if rows.longest <= _FEW_ROWS
        else min(rows.longest, int(rows.labels.numpy().max(initial=0)) + 1)
    )


def _ring_values(rows: Rows, kind: Sandwich, most_clusters: int) -> int:
    """The scratch for `_window_sums` or `_add_to_clusters`."""
    return (min(kind.lags or 0, rows.longest) + 2) * (rows.n_features + 1) + (most_clusters + 1) * (
        rows.n_features + 12
    )


def takes_sandwich(rows: Rows, kind: Sandwich) -> bool:
    """Whether `sandwich` suits these rows. With lags or clusters, that is however long they are."""
    return _ring_values(rows, kind, _most_clusters(rows, kind)) <= _LARGEST_RING


def sandwich(rows: Rows, solution: Solution, kind: Sandwich) -> Tensor:
    """(items, p, p): each entry of the covariance over its two classical errors.

    Without lags or clusters, it adds up over rows. Clusters are the first of `rows.labels`, and are counted
    in `solution.n_clusters`.
    """
    reader, pitch, p = reader_of(rows), gram_pitch(rows.n_features), solution.params.shape[1]
    out, lags = allocate((rows.n_items, p, p), CPU), kind.lags or 0
    most_clusters = _most_clusters(rows, kind)
    labels = reader._replace(y_like=np.float64(0))
    if rows.labels is not None:
        labels = reader_of(rows._replace(y=rows.labels[..., 0]))
    operands = addresses(solution), kind._replace(lags=lags), pitch, address(out)

    def task(first: int, last: int) -> None:
        space = scratch((pitch + 1) * PITCH + 3 * pitch * pitch + _ring_values(rows, kind, most_clusters))
        _sandwich(reader, labels, most_clusters, first, last, *operands, space.address)

    parallel_for(task, rows.n_items, 3 * moments_cost(rows))
    return out
