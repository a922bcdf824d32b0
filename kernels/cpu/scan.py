"""Rolling fits from moments, which pass through the cache to the usual factorisation.

`kernels/windows.py` gives the method. Here a row is `pitch` values of `sqrt(w) * (1, row - shift)`, then one
vector of *tallies*: 1 if it is used, its decay, and that squared. Decays are as of the run's first row.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..records import CPU, Rule, RuleView, Solution, allocate
from ..rules import ILL_CONDITIONED
from ..windows import (
    COUNTLESS,
    DECAY_SQUARES,
    DECAYS,
    ENDLESS,
    FLAW,
    MEAN,
    N_OBS,
    SMALLEST_DECAYS,
    SQUARES_UNIT,
    WEIGHT,
    Extras,
    Runs,
    Window,
    triangle_size,
)
from .factor import factor_cost, factor_values, fill_solution, lanes_for
from .gram import Ahead, SumsView, add_gram, gram_pitch, places_of, sums_at, sums_values
from .launch import address, addresses, inline, kernel, parallel_for, scratch
from .reader import BLOCK, PITCH, TILE_ROWS, Reader, Span, read_row, read_weighted_tile, reader_of, row_at
from .rolling import longest_run
from .rules import RANK
from .runs import Run, Slide, locate_run, time_of, window_start
from .simd import (
    Pointer,
    Vector,
    advance,
    exp,
    fma,
    keep_loops,
    lane,
    load,
    load_transposed,
    pack,
    pointer,
    splat,
    store,
    total,
    where,
)

_FEWEST_FACTORED = 32  # windows at a time, so that short runs fill the factorisation's lanes
_fill_solution = fill_solution.dispatcher


class _Work(NamedTuple):
    """Scratch. A *slot* is a window whose sums are waiting to be factored."""

    tile: int  # as the reader fills it
    shift: int  # (d + 1,)
    common: int  # (pitch, pitch): the gram of the rows that all of a run's windows hold
    head: int  # (run_rows, pitch + BLOCK), like the next
    own: int
    suffixes: int  # (run_rows, BLOCK, BLOCK)
    skipped: int  # (run_rows,) int64: the rows of the head that each window lacks
    fading: int  # (run_rows,): what makes its decays those as of its own row
    places: int  # (slots,) int64, in the results
    runs: int  # (slots,) int64
    ridge: int  # (slots,)
    n_obs: int  # (slots,) int64; the sums may have another number, to steer the status
    factor: int


@inline
def _pitch(width: int) -> int:
    return -(-width // BLOCK) * BLOCK


@inline
def _read(reader: Reader, slide: Slide, span: Span, run: Run, offset: int, count: int, work: _Work) -> None:
    """Fill the tile with rows from `offset`, decay and all. Their tallies are its last columns."""
    keep_loops()
    tile, width, zero = pointer(work.tile, 0.0), reader.n_features + 2, splat(0.0, BLOCK)
    read_weighted_tile(reader, span, span.start + offset, count, pointer(work.shift, 0.0), tile)
    tallies, now = advance(tile, _pitch(width) * PITCH), time_of(slide, run, 0)
    for t in range(count if slide.rate else 0):
        tallies[t] = (time_of(slide, run, offset + t) - now) * (slide.rate / 2)
    for t in range(0, count, BLOCK):
        used = load(tile, t, zero) > 0.0
        if slide.rate:
            root = where(used, exp(load(tallies, t, zero)), 0.0)
            for column in range(width):
                store(tile, column * PITCH + t, load(tile, column * PITCH + t, zero) * root)
            store(tallies, PITCH + t, root * root)
            store(tallies, 2 * PITCH + t, root * root * (root * root))
        store(tallies, t, where(used, 1.0, 0.0))


@inline
def _turn(tile: Pointer, count: int, pitch: int, rows: Pointer) -> None:
    """A tile's columns as rows."""
    keep_loops()
    for column in range(0, pitch + BLOCK, BLOCK):
        for t in range(0, count, BLOCK):
            a, b, c, d = load_transposed(tile, column * PITCH + t, PITCH, splat(0.0, BLOCK))
            own, step = advance(rows, t * (pitch + BLOCK) + column), pitch + BLOCK
            store(own, 0, a)
            store(own, step, b)
            store(own, 2 * step, c)
            store(own, 3 * step, d)


@inline
def _take_core(
    core: Pointer, columns: int, decay: float, pitch: int, shift: Pointer, gram: Pointer
) -> Vector:
    """A triangle's moments about the high part of its mean, and its tallies. A flaw counts as poison."""
    keep_loops()
    gram[0] = weight = math.nan if core[FLAW] else core[WEIGHT] * decay
    for i in range(columns):
        low = core[MEAN + columns + i]
        shift[i], gram[(i + 1) * pitch] = core[MEAN + i] if core[WEIGHT] > 0 else shift[i], weight * low
        for j in range(i + 1):
            product = 0.0
            for k in range(j + 1):
                row = advance(core, MEAN + (k + 2) * columns - k * (k + 1) // 2)
                product += row[k] * (row[i] if i > k else 1.0) * (row[j] if j > k else 1.0)
            gram[(i + 1) * pitch + j + 1] = product * decay + weight * low * core[MEAN + columns + j]
    squared = core[DECAY_SQUARES] / SQUARES_UNIT * decay * decay
    return pack((core[N_OBS], core[DECAYS] * decay, squared, 0.0), splat(0.0, BLOCK))


@inline
def _find_shift(reader: Reader, span: Span, earliest: int, shift: Pointer) -> None:
    """The last used row from offset `earliest` to the run's first, or else zeros."""
    keep_loops()
    for offset in range(0, earliest - 1, -1):
        if read_row(reader, span, span.start + offset, shift) != 0:
            return
    for column in range(reader.n_features + 1):
        shift[column] = 0.0


@inline
def _scan_block(i: int, j: int, n_head: int, count: int, width: int, work: _Work, gram: Pointer) -> None:
    """Rows i to i + 3 and columns j to j + 3 of each window's gram.

    Grams have no padding, to stay in the first cache. So a last block runs over into the next row, and
    must come before the blocks to its left.
    """
    keep_loops()
    pitch = _pitch(width)
    zero, step, suffixes = splat(0.0, BLOCK), pitch + BLOCK, pointer(work.suffixes, 0.0)
    start = advance(pointer(work.common, 0.0), i * pitch + j)
    a, b, c, d = (
        load(start, 0, zero),
        load(start, pitch, zero),
        load(start, 2 * pitch, zero),
        load(start, 3 * pitch, zero),
    )
    for t in range(n_head, -1, -1):
        if t < n_head:
            row = advance(pointer(work.head, 0.0), t * step)
            v = load(row, j, zero)
            a, b, c, d = (
                fma(v, row[i], a),
                fma(v, row[i + 1], b),
                fma(v, row[i + 2], c),
                fma(v, row[i + 3], d),
            )
        own = advance(suffixes, t * BLOCK * BLOCK)
        store(own, 0, a)
        store(own, BLOCK, b)
        store(own, 2 * BLOCK, c)
        store(own, 3 * BLOCK, d)
    a = b = c = d = zero
    for t in range(count):
        row, fading = advance(pointer(work.own, 0.0), t * step), pointer(work.fading, 0.0)[t]
        v = load(row, j, zero)
        a, b, c, d = fma(v, row[i], a), fma(v, row[i + 1], b), fma(v, row[i + 2], c), fma(v, row[i + 3], d)
        rest = advance(suffixes, pointer(work.skipped, 0)[t] * BLOCK * BLOCK)
        own = advance(gram, (t * width + i) * width + j)
        store(own, 0, (a + load(rest, 0, zero)) * fading)
        if i + 1 < width:
            store(own, width, (b + load(rest, BLOCK, zero)) * fading)
        if i + 2 < width:
            store(own, 2 * width, (c + load(rest, 2 * BLOCK, zero)) * fading)
        if i + 3 < width:
            store(own, 3 * width, (d + load(rest, 3 * BLOCK, zero)) * fading)


@inline
def _sum_run(
    reader: Reader, slide: Slide, span: Span, run: Run, core: int, sums: SumsView, slot: int, work: _Work
) -> tuple[int, Vector]:
    """Fill the grams of a run's windows from `slot` on. Returns its head's rows, and the common tallies."""
    keep_loops()
    width, pitch, tile, zero = sums.pitch, _pitch(sums.pitch), pointer(work.tile, 0.0), splat(0.0, BLOCK)
    shift, gram, tallies = pointer(work.shift, 0.0), pointer(work.common, 0.0), zero
    earliest, common = window_start(slide, run, 0), window_start(slide, run, slide.run_rows - 1)
    end = -run.core_rows if core else 0

    # The rows from `common` to the run's first are in all its windows, so the shift comes from those.
    _find_shift(reader, span, 0 if core else common, shift)
    for place in range(pitch * pitch):
        gram[place] = 0.0
    if end:
        decay = math.exp(slide.rate * (time_of(slide, run, -1) - time_of(slide, run, 0)))
        tallies = _take_core(pointer(core, 0.0), width - 1, decay, pitch, shift, gram)
    for column in range(width - 1):
        if not abs(shift[column]) < math.inf:  # a row less it could be NaN, and pass for a gap
            shift[column] = 0.0

    offset = earliest
    while offset < run.length:  # the head, the rest of the common rows, and the run
        stop = common if offset < common else min(offset + TILE_ROWS, end) if offset < end else run.length
        offset = offset if offset < end else 0
        _read(reader, slide, span, run, offset, stop - offset, work)
        if common <= offset < end:
            add_gram(
                tile,
                stop - offset,
                width,
                gram,
                pitch,
                np.bool_(False),
                Ahead(pointer(work.tile, np.int8(0)), 0),
            )
            a = b = c = zero
            for t in range(pitch * PITCH, pitch * PITCH + stop - offset, BLOCK):
                a, b, c = (
                    a + load(tile, t, zero),
                    b + load(tile, PITCH + t, zero),
                    c + load(tile, 2 * PITCH + t, zero),
                )
            tallies += pack((total(a), total(b), total(c), 0.0), zero)
        else:
            _turn(tile, stop - offset, pitch, pointer(work.head if offset < 0 else work.own, 0.0))
        offset = stop

    for t in range(run.length):
        pointer(work.skipped, 0)[t] = window_start(slide, run, t) - earliest
        age = time_of(slide, run, t) - time_of(slide, run, 0) if slide.rate else 0
        pointer(work.fading, 0.0)[t] = math.exp(-slide.rate * age) if age else 1.0
    for i in range(pitch - BLOCK, -1, -BLOCK):
        for j in range(i, -1, -BLOCK):
            _scan_block(i, j, common - earliest, run.length, width, work, places_of(sums, slot, width - 2)[1])
    return common - earliest, tallies


@inline
def _finish_run(
    reader: Reader,
    slide: Slide,
    span: Span,
    run: Run,
    head: tuple[int, Vector],
    sums: SumsView,
    slot: int,
    work: _Work,
    extras: Extras,
) -> None:
    """Scan the tallies, and fill in the extras and the rest of the sums. `head` is from `_sum_run`."""
    keep_loops()
    (n_head, tallies), pitch, columns = head, _pitch(sums.pitch), reader.n_features + 1
    suffixes, so_far, shifts = pointer(work.suffixes, 0.0), splat(0.0, BLOCK), pointer(work.shift, 0.0)
    store(suffixes, n_head * BLOCK, tallies)
    for t in range(n_head - 1, -1, -1):
        tallies += load(pointer(work.head, 0.0), t * (pitch + BLOCK) + pitch, tallies)
        store(suffixes, t * BLOCK, tallies)
    for t in range(run.length):
        own = load(pointer(work.own, 0.0), t * (pitch + BLOCK) + pitch, so_far)
        so_far += own
        tallies = so_far + load(suffixes, pointer(work.skipped, 0)[t] * BLOCK, so_far)
        (shift, gram), n_obs = places_of(sums, slot + t, columns - 1), int(lane(tallies, 0))
        place = span.output + row_at(reader, span.start + t)
        pointer(extras.left_out, np.int8(0))[place] = lane(own, 0) == 0
        if extras.n_effective:
            fading = pointer(work.fading, 0.0)[t]
            decays, squared = lane(tallies, 1) * fading, lane(tallies, 2) * fading * fading
            if n_obs and not SMALLEST_DECAYS < squared < math.inf:
                gram[0] = math.nan
            effective = decays / squared * decays
            pointer(extras.n_effective, 0.0)[place] = effective if effective < n_obs else n_obs
            pointer(extras.decay_sum, 0.0)[place] = decays
        trace = gram[0]
        for k in range(columns):
            shift[k], square = shifts[k], gram[(k + 1) * (sums.pitch + 1)]
            pointer(sums.squares, 0.0)[(slot + t) * columns + k] = square
            trace += square
        is_early = run.depth + t < slide.warm_up
        pointer(sums.n_obs, 0)[slot + t] = 0 if is_early else n_obs if trace < math.inf else COUNTLESS
        pointer(sums.poisoned, np.int8(0))[slot + t] = 0
        # Without intercept the factorisation does not check y's moment about its mean, which r2 may need.
        y_sum, y_squares = gram[columns * sums.pitch], gram[columns * (sums.pitch + 1)]
        if RANK.has_lost_target(y_squares - y_sum / gram[0] * y_sum, y_squares):
            gram[0] = math.nan
        pointer(work.places, 0)[slot + t], pointer(work.n_obs, 0)[slot + t] = place, n_obs


@inline
def _scatter(source: int, target: int, like: float, width: int, places: Pointer, count: int) -> None:
    keep_loops()
    for slot in range(count if target else 0):
        for k in range(width):
            pointer(target, like)[places[slot] * width + k] = pointer(source, like)[slot * width + k]


@inline
def _hand_over(solved: Solution, out: Solution, p: int, count: int, places: Pointer) -> None:
    keep_loops()
    one, byte = np.int64(1), np.int8(0)
    _scatter(solved.params, out.params, 0.0, p, places, count)
    _scatter(solved.status, out.status, byte, one, places, count)
    _scatter(solved.rank, out.rank, np.int32(0), one, places, count)
    _scatter(solved.residual_norm, out.residual_norm, 0.0, one, places, count)
    _scatter(solved.r2, out.r2, 0.0, one, places, count)
    _scatter(solved.has_constant, out.has_constant, byte, one, places, count)
    _scatter(solved.root, out.root, 0.0, p * p, places, count)
    _scatter(solved.rounding, out.rounding, 0.0, one, places, count)


@kernel
def _scan(
    reader: Reader,
    slide: Slide,
    rule: RuleView,
    tensors: tuple[int, int, int, int],
    first: int,
    last: int,
    out: Solution,
    extras: Extras,
    sums: SumsView,
    solved: Solution,
    work: _Work,
    lanes_like: tuple[int, ...],
) -> None:
    """`tensors` are the cores, the size of one, the ridge of each run, and the mask of doubtful runs."""
    keep_loops()
    (cores, size, ridges, doubtful), d, slot = tensors, reader.n_features, 0
    for place in range((_pitch(sums.pitch) + BLOCK) * PITCH):  # stray denormals in the padding would be slow
        pointer(work.tile, 0.0)[place] = 0.0
    for number in range(first, last):
        span, run = locate_run(reader, slide, number)
        pointer(doubtful, np.int8(0))[number] = 0
        if run.length:
            head = _sum_run(
                reader, slide, span, run, cores and cores + 8 * size * (number - 1), sums, slot, work
            )
            _finish_run(reader, slide, span, run, head, sums, slot, work, extras)
        for own in range(slot, slot + run.length):
            pointer(work.runs, 0)[own] = number
            pointer(work.ridge, 0.0)[own] = pointer(ridges, 0.0)[number] if ridges else 0.0
        slot += run.length
        if slot >= _FEWEST_FACTORED or number == last - 1:
            # Results that follow each other go straight to their places, unless the ridge is by slot.
            places = pointer(work.places, 0)
            in_place = places[max(slot - 1, 0)] - places[0] == slot - 1 and not (reader.row_index or ridges)
            start = places[0] if in_place else 0
            _fill_solution(
                sums,
                start,
                start,
                start + slot,
                d,
                rule,
                out if in_place else solved,
                work.factor,
                lanes_like,
            )
            if not in_place:
                _hand_over(solved, out, d + rule.intercept, slot, places)
            for own in range(slot):
                pointer(out.n_obs, 0)[places[own]] = pointer(work.n_obs, 0)[own]
                if pointer(out.status, np.int8(0))[places[own]] >= ILL_CONDITIONED:
                    pointer(doubtful, np.int8(0))[pointer(work.runs, 0)[own]] = 1
            slot = 0


def run_within(length: int) -> int:
    """The best run for a window. A long one has each row read only twice, but leaves few to shift by."""
    return length - length // 8


def takes_scan(n_features: int, length: int) -> bool:
    """Triangles are as quick for a window without a head, and quicker for a short and narrow one."""
    return length != ENDLESS and (length >= 16 or n_features >= 8)


def direct_rows(n_features: int) -> int:
    """The longest window whose core a scan sums from its rows sooner than triangles would give it."""
    return 8 * longest_run(n_features)


def scan(
    runs: Runs, window: Window, cores: Tensor | None, rule: Rule, out: Solution, extras: Extras
) -> Tensor:
    """Fit the window that ends at each row, as `roll` does. Returns the mask of the runs that need repair.

    Without `cores`, it sums their rows itself.
    """
    reader, slide, d = reader_of(runs.rows), Slide.of(runs, window), runs.rows.n_features
    doubtful, pitch, n_rows = (
        allocate((slide.n_runs,), CPU, torch.bool),
        gram_pitch(d),
        window.run_rows + BLOCK,
    )
    n_slots, rows = _FEWEST_FACTORED + window.run_rows, n_rows * (pitch + BLOCK)
    parts = _Work(
        *((pitch + BLOCK) * PITCH, d + 1, pitch * pitch, rows, rows, n_rows * BLOCK * BLOCK, n_rows, n_rows),
        *(n_slots, n_slots, n_slots, n_slots, factor_values(d)),
    )
    starts = (8 * np.cumsum([0, *(-(-size // 8) * 8 for size in parts)])).tolist()
    tensors = address(cores), triangle_size(d), address(rule.ridge), address(doubtful)
    view, targets = addresses(RuleView.of(rule, CPU)), (addresses(out), addresses(extras))

    def task(first: int, last: int) -> None:
        space = scratch(starts[-1] // 8 + n_slots * sums_values(d))
        work, solved = (
            _Work._make(space.address + start for start in starts[:-1]),
            Solution.empty((n_slots,), d, rule, CPU),
        )
        own = (
            sums_at(space.address + starts[-1], n_slots, d)._replace(pitch=d + 2),
            addresses(solved._replace(centre=None)),
            work,
        )
        _scan(
            reader,
            slide,
            view._replace(ridge=view.ridge and work.ridge),
            tensors,
            first,
            last,
            *targets,
            *own,
            lanes_for(d),
        )

    parallel_for(task, slide.n_runs, runs.rows.longest * 2 * factor_cost(d))
    return doubtful
