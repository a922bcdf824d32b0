"""Rolling fits by triangles, with one run in each vector lane. `kernels/windows.py` gives the method."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..flags import flag_of
from ..records import CPU, Rule, RuleView, Solution, allocate
from ..rows import Rows
from ..rules import ILL_CONDITIONED, LONGEST_ROTATED, SMALLEST_SQUARES
from ..windows import (
    DECAY_SQUARES,
    DECAYS,
    ENDLESS,
    LONGEST_SCANNED,
    N_OBS,
    POISON,
    SQUARES_UNIT,
    TINY,
    Extras,
    Runs,
    Window,
    triangle_size,
)
from .estimate import estimate, store_answer, work_at, work_size
from .launch import Scratch, address, addresses, inline, kernel, parallel_for, scratch
from .reader import Reader, Span, is_poisoned, locate, read_row, reader_of, row_at
from .rules import RANK
from .runs import Slide, locate_run, time_of, window_start
from .simd import Pointer, Vector, address_of, advance, exp, gather, keep_loops, pointer, prefetch, where
from .triangle import LANES, add_row, add_triangle, clear, copy, fade, get, put, skip, zeros

_STACK_BYTES = 1 << 23  # of one thread's heads

_ROWS_AHEAD = 32


class _Lanes(NamedTuple):
    """The run in each lane, and scratch for their rows."""

    numbers: Pointer  # (LANES,) int64
    tile: Pointer  # (LANES, tile_rows, d + 3): x, y, the weight and an age
    tile_rows: int  # more than a run or a head has: a lane's last value holds its count
    size: int  # of a triangle


@inline
def _lanes_at(space: int, tile_rows: int, size: int) -> _Lanes:
    return _Lanes(pointer(space, 0), advance(pointer(space, 0.0), LANES), tile_rows, size)


def _lanes_size(tile_rows: int, n_features: int) -> int:
    """In vectors."""
    return 1 + tile_rows * (n_features + 3)


@inline
def _choose(lanes: _Lanes, first: int, n_listed: int, chosen: int) -> None:
    """Take the runs from `first` of a list, or of all. Spare lanes repeat the last."""
    for lane in range(LANES):
        place = min(first + lane, n_listed - 1)
        lanes.numbers[lane] = pointer(chosen, 0)[place] if chosen else place


@inline
def _read_tile(reader: Reader, slide: Slide, lanes: _Lanes, head: bool) -> int:
    """Copy each lane's run, or its head from the last row back. Returns the most rows that a lane has.

    An unused row is all zeros, but has a NaN weight if it poisons. A row of a run has the age
    of the row before it, and one of a head its own age at the head's end.
    """
    keep_loops()
    width, most = reader.n_features + 3, 0
    for lane in range(LANES):
        span, run = locate_run(reader, slide, lanes.numbers[lane])
        start, step, count = 0, 1, run.length
        if head:
            start, step = -run.core_rows - 1, -1
            count = start + 1 - window_start(slide, run, 0) if run.length else 0
        most, own = max(most, count), advance(lanes.tile, lane * lanes.tile_rows * width)
        for t in range(count):
            offset, values = start + t * step, advance(own, t * width)
            position = span.start + offset
            weight = read_row(reader, span, position, values)
            if weight == 0:
                alone = Span(span.x, span.y, span.weights, position, position + 1, span.output)
                if not reader.omit_nan and is_poisoned(reader, alone, values):
                    weight = math.nan
                for column in range(width):
                    values[column] = 0.0
            values[width - 2] = weight
            if slide.rate:
                later, earlier = (start, offset) if head else (offset, offset - 1)
                values[width - 1] = time_of(slide, run, later) - time_of(slide, run, earlier)
        own[lanes.tile_rows * width - 1] = count
    for lane in range(LANES):
        own = advance(lanes.tile, lane * lanes.tile_rows * width)
        for place in range(int(own[lanes.tile_rows * width - 1]) * width, most * width):
            own[place] = 0.0
    return most


@inline
def _decay(slide: Slide, age: Vector) -> Vector:
    return exp(age * -slide.rate) if slide.rate else zeros() + 1.0


@inline
def _add_tile_row(
    triangle: Pointer, columns: int, slide: Slide, lanes: _Lanes, t: int, head: bool, row: Pointer
) -> Vector:
    """Add row t of each lane's tile. Returns the decay that its age gives it, or else the triangle."""
    keep_loops()
    source, apart = advance(lanes.tile, t * (columns + 2)), lanes.tile_rows * (columns + 2)
    weight, age = gather(source, columns, apart, zeros()), gather(source, columns + 1, apart, zeros())
    decay = _decay(slide, age) if head or slide.times else where(age > 0.0, slide.row_decay, zeros() + 1.0)
    peak, least = weight, zeros() + 1.0
    for k in range(columns):
        value = gather(source, k, apart, weight)
        put(row, k, value)
        peak = RANK.larger(abs(value), peak)
        least = where((abs(value) < least) & (value != 0.0), abs(value), least)
    used = abs(weight) > 0.0
    flaw = where(used & (weight * least * least < SMALLEST_SQUARES), TINY, 0.0)
    flaw = where(~(weight >= 0.0) | (peak == math.inf), POISON, flaw)
    fade(triangle, columns, where(head, 1.0, decay))
    add_row(triangle, columns, row, where(used, 1.0, 0.0), flaw, weight, where(head, decay, 1.0))
    return decay


@inline
def _fetch(triangles: int, number: int, size: int, target: Pointer) -> None:
    """One run's triangle into the lane that `target` starts at, or an empty one for a number below 0."""
    keep_loops()
    for place in range(size):
        target[place * LANES] = pointer(triangles, 0.0)[number * size + place] if number >= 0 else 0.0


@inline
def _keep(source: Pointer, lanes: _Lanes, triangles: int) -> None:
    keep_loops()
    for lane in range(LANES):
        for place in range(lanes.size):
            pointer(triangles, 0.0)[lanes.numbers[lane] * lanes.size + place] = source[place * LANES + lane]


@inline
def _sum_tile(reader: Reader, slide: Slide, lanes: _Lanes, triangle: Pointer, row: Pointer) -> None:
    """The triangle of each lane's run."""
    keep_loops()
    clear(triangle, lanes.size)
    for t in range(_read_tile(reader, slide, lanes, np.bool_(False))):
        _add_tile_row(triangle, reader.n_features + 1, slide, lanes, t, np.bool_(False), row)


@kernel
def _summarise(
    reader: Reader, slide: Slide, sizes: tuple[int, int], first: int, last: int, out: int, space: int
) -> None:
    keep_loops()
    triangle = pointer(space, 0.0)
    row = skip(triangle, sizes[1])
    lanes = _lanes_at(address_of(skip(row, reader.n_features + 1)), *sizes)
    for first_run in range(first * LANES, last * LANES, LANES):
        _choose(lanes, first_run, slide.n_runs, np.int64(0))
        _sum_tile(reader, slide, lanes, triangle, row)
        _keep(triangle, lanes, out)


@kernel
def _join(
    reader: Reader,
    slide: Slide,
    size: int,
    step: tuple[int, int, int, int],
    first: int,
    last: int,
    out: int,
    space: int,
) -> None:
    """`step` has the arguments of `join`."""
    keep_loops()
    older_ones, newer_ones, back, bit = step
    columns, older = reader.n_features + 1, pointer(space, 0.0)
    newer, row = skip(older, size), skip(older, 2 * size)
    lanes = _lanes_at(address_of(skip(row, columns)), 0, size)
    for first_run in range(first * LANES, last * LANES, LANES):
        _choose(lanes, first_run, slide.n_runs, np.int64(0))
        for lane in range(LANES):
            number, apart, age = lanes.numbers[lane], back, back * slide.run_rows
            if slide.times:
                wanted = pointer(slide.own_core_runs, 0)[number + 1] if number + 1 < slide.n_runs else 0
                apart += wanted & max(bit - 1, 0)
                taken = pointer(slide.earlier, 0)[number] >= apart and wanted & bit == bit
                age = pointer(slide.ends, 0)[number] - pointer(slide.ends, 0)[number - apart * taken]
            else:
                taken = locate_run(reader, slide, number)[1].depth >= age
            _fetch(older_ones, number - apart if taken else -1, size, advance(older, lane))
            _fetch(newer_ones, number, size, advance(newer, lane))
            row[lane] = age
        fade(older, columns, _decay(slide, get(row, 0)))
        add_triangle(newer, columns, older, row)
        _keep(newer, lanes, out)


@inline
def _store_extras(triangle: Pointer, is_used: bool, out: Extras, place: int) -> None:
    pointer(out.left_out, np.int8(0))[place] = not is_used
    if out.n_effective:
        decays = triangle[DECAYS * LANES]
        effective = decays * SQUARES_UNIT / triangle[DECAY_SQUARES * LANES] * decays
        pointer(out.decay_sum, 0.0)[place] = decays
        pointer(out.n_effective, 0.0)[place] = (
            effective if effective < triangle[N_OBS * LANES] else triangle[N_OBS * LANES]
        )


@kernel
def _roll(
    reader: Reader,
    slide: Slide,
    sizes: tuple[int, int],
    rule: RuleView,
    sources: tuple[int, int, int],
    first: int,
    last: int,
    out: Solution,
    extras: Extras,
    spaces: tuple[int, int, int],
) -> None:
    """`sources` are the cores, the chosen runs, and how many there are to do."""
    keep_loops()
    (cores, chosen, n_listed), columns, size = sources, reader.n_features + 1, sizes[1]
    lanes, work = _lanes_at(spaces[0], *sizes), work_at(pointer(spaces[1], 0.0), columns)
    so_far = pointer(spaces[2], 0.0)
    whole, places = skip(so_far, size), skip(so_far, 2 * size)  # the latter is one vector: in `out`, or -1
    heads = skip(places, 1)  # head k has k rows
    for first_run in range(first * LANES, last * LANES, LANES):
        _choose(lanes, first_run, n_listed, chosen)
        clear(heads, size)
        for t in range(_read_tile(reader, slide, lanes, np.bool_(True))):
            head = skip(heads, (t + 1) * size)
            copy(skip(head, -size), head, size)
            _add_tile_row(head, columns, slide, lanes, t, np.bool_(True), work.row)

        for lane in range(LANES):
            number = lanes.numbers[lane]
            run = locate_run(reader, slide, number)[1]
            _fetch(cores, number - 1 if run.core_rows else -1, size, advance(so_far, lane))
            whole[lane], whole[LANES + lane] = (
                run.depth,
                pointer(rule.ridge, 0.0)[number] if rule.ridge else 0.0,
            )
            whole[2 * LANES + lane] = time_of(slide, run, -1) - time_of(slide, run, -run.core_rows - 1)
        depth, ridge, head_decay = get(whole, 0), get(whole, 1), _decay(slide, get(whole, 2))
        for t in range(_read_tile(reader, slide, lanes, np.bool_(False))):
            head_decay *= _add_tile_row(so_far, columns, slide, lanes, t, np.bool_(False), work.row)
            has_heads = False
            for lane in range(LANES):
                span, run = locate_run(reader, slide, lanes.numbers[lane])
                taken = -run.core_rows - window_start(slide, run, t) if t < run.length else 0
                has_heads |= taken > 0
                for place in range(lane, size * LANES, LANES):
                    whole[place] = heads[taken * size * LANES + place]
                place = span.output + row_at(reader, span.start + t) if t < run.length else -1
                if place >= 0 and chosen and pointer(out.status, np.int8(0))[place] < ILL_CONDITIONED:
                    place = -1
                places[lane] = place
            if has_heads:
                fade(whole, columns, head_decay)
                add_triangle(whole, columns, so_far, work.row)
            else:
                copy(so_far, whole, size)

            estimate(whole, columns, rule, ridge, depth + t < slide.warm_up, out.root != 0, work)
            for lane in range(LANES):
                place = int(places[lane])
                if place >= 0:
                    is_used = abs(lanes.tile[(lane * lanes.tile_rows + t) * (columns + 2) + columns]) > 0
                    store_answer(
                        advance(work.answer, lane), advance(whole, lane), columns - 1, rule, out, place
                    )
                    _store_extras(advance(whole, lane), is_used, extras, place)


@kernel
def _rotate_items(
    reader: Reader,
    slide: Slide,
    sizes: tuple[int, int],
    rule: RuleView,
    items: int,
    first: int,
    last: int,
    out: Solution,
    spaces: tuple[int, int],
) -> None:
    """Each of the `items` is one run. `slide.n_runs` counts them."""
    keep_loops()
    columns, lanes, triangle = reader.n_features + 1, _lanes_at(spaces[0], *sizes), pointer(spaces[1], 0.0)
    work = work_at(skip(triangle, lanes.size), columns)
    for first_run in range(first * LANES, last * LANES, LANES):
        for place in range(
            first_run + LANES, min(first_run + 2 * LANES, slide.n_runs)
        ):  # items lie far apart
            span = locate(reader, pointer(items, 0)[place])
            for position in range(span.start, min(span.stop, span.start + _ROWS_AHEAD), 4):
                prefetch(span.x, row_at(reader, position) * reader.x_row)
                prefetch(span.y, row_at(reader, position) * reader.y_row)
        _choose(lanes, first_run, slide.n_runs, items)
        _sum_tile(reader, slide, lanes, triangle, work.row)
        for lane in range(LANES):
            work.answer[lane] = pointer(rule.ridge, 0.0)[lanes.numbers[lane]] if rule.ridge else 0.0
        estimate(triangle, columns, rule, get(work.answer, 0), zeros() != 0.0, out.root != 0, work)
        for lane in range(LANES):
            store_answer(
                advance(work.answer, lane),
                advance(triangle, lane),
                columns - 1,
                rule,
                out,
                lanes.numbers[lane],
            )


def _n_vectors(n_runs: int) -> int:
    return -(-n_runs // LANES)


def _places(space: Scratch, *sizes: int) -> tuple[int, ...]:
    """The addresses of arrays of so many vectors, one after another."""
    return tuple(space.address + 8 * LANES * sum(sizes[:k]) for k in range(len(sizes)))


def longest_run(n_features: int) -> int:
    """The most rows to put in a run: a power of two."""
    rows = max(8, min(LONGEST_SCANNED, _STACK_BYTES // (16 * LANES * triangle_size(n_features))))
    return 1 << rows.bit_length() - 1


def summarise(runs: Runs, window: Window) -> Tensor:
    """The triangle of each run as of its last row, in a layout that only this back end reads."""
    reader, slide, d = reader_of(runs.rows), Slide.of(runs, window), runs.rows.n_features
    tile_rows, size = sizes = window.run_rows + 1, triangle_size(d)
    out = allocate((slide.n_runs, size), CPU)

    def task(first: int, last: int) -> None:
        space = scratch(LANES * (size + d + 1 + _lanes_size(tile_rows, d)))
        _summarise(reader, slide, sizes, first, last, address(out), space.address)

    parallel_for(task, _n_vectors(slide.n_runs), runs.rows.longest * 20 * size)
    return out


def join(runs: Runs, window: Window, older: Tensor, newer: Tensor, back: int, bit: int = 0) -> Tensor:
    """Each run's triangle of `newer`, plus the one of `older` that lies `back` runs earlier in its series.

    With a `bit`, only if the next run's `core_runs` has it, and further back by that number's lower bits.
    """
    reader, slide, d = reader_of(runs.rows), Slide.of(runs, window), runs.rows.n_features
    out, size, step = (
        allocate(newer.shape, CPU),
        triangle_size(d),
        (address(older), address(newer), back, bit),
    )

    def task(first: int, last: int) -> None:
        space = scratch(LANES * (2 * size + d + 2))
        _join(reader, slide, size, step, first, last, address(out), space.address)

    parallel_for(task, _n_vectors(slide.n_runs), (63 + 3 * d) * size)
    return out


def roll(
    runs: Runs,
    window: Window,
    cores: Tensor | None,
    chosen: Tensor | None,
    rule: Rule,
    out: Solution,
    extras: Extras,
) -> None:
    """Fit the window that ends at each row, or those of the `chosen` runs that need repair.

    `cores` has the core of the run after each, and `rule` is by run.
    """
    reader, slide, d = reader_of(runs.rows), Slide.of(runs, window), runs.rows.n_features
    tile_rows, size = sizes = max(window.run_rows, window.head_rows) + 1, triangle_size(d)
    sources = address(cores), address(chosen), slide.n_runs if chosen is None else len(chosen)
    view, targets = addresses(RuleView.of(rule, CPU)), (addresses(out), addresses(extras))
    parts = _lanes_size(tile_rows, d), work_size(d), (window.head_rows + 4) * size

    def task(first: int, last: int) -> None:
        space = scratch(LANES * sum(parts))
        _roll(reader, slide, sizes, view, sources, first, last, *targets, _places(space, *parts))

    parallel_for(task, _n_vectors(sources[2]), runs.rows.longest * (80 + 4 * d) * size)


def rotate_items(rows: Rows, items: Tensor, rule: Rule, out: Solution) -> None:
    """Solve again those of `items` that need repair, by Givens rotations. Long ones raise the flag."""
    chosen = items.numpy()[out.status.numpy()[items.numpy()] >= ILL_CONDITIONED]
    lengths = np.full(len(chosen), rows.longest)
    if rows.starts is not None and rows.stops is not None:
        lengths = rows.stops.numpy()[chosen] - rows.starts.numpy()[chosen]
    is_short = lengths <= LONGEST_ROTATED
    if not is_short.all():
        flag_of(CPU).set()
    if not is_short.any():
        return
    # The lanes of a vector should end together.
    chosen, longest = chosen[is_short][lengths[is_short].argsort(kind="stable")], int(lengths[is_short].max())
    reader, view, d = reader_of(rows), addresses(RuleView.of(rule, CPU)), rows.n_features
    slide = Slide.of(Runs(rows, None), Window.of_rows(ENDLESS, 0.0, 0, 1))._replace(n_runs=len(chosen))
    sizes = longest + 1, triangle_size(d)
    parts = _lanes_size(longest + 1, d), sizes[1] + work_size(d)

    def task(first: int, last: int) -> None:
        space = scratch(LANES * sum(parts))
        listed = chosen.ctypes.data
        _rotate_items(reader, slide, sizes, view, listed, first, last, addresses(out), _places(space, *parts))

    parallel_for(task, _n_vectors(len(chosen)), (longest + 20) * 20 * sizes[1])
