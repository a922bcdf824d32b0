"""Rolling fits by triangles, with one run of rows in each thread. `kernels/windows.py` gives the method.

A program is one warp. It takes every so-manyth set of 32 runs, so that its scratch is used again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import rules
from ..records import Rule, RuleView, Solution
from ..rows import Rows
from ..windows import Extras, Runs, Window, triangle_size
from . import plan
from .entries import LANES, Storage, blank, copied, get, keep, loaded, place_of, put, zeros
from .estimate import SMALLEST_SQUARES, estimate, work_size
from .launch import WARP, gpu_of, launch
from .rank import raise_flag
from .reader import INFINITY, Reader, Span, fetch_target, judge, locate, reader_of, row_at
from .runs import Run, Slide, decay_of, is_early, locate_run, time_of, window_start
from .triangle import DECAY_SQUARES, DECAYS, N_OBS, POISON, SQUARES_UNIT, TINY, add_row, add_triangle, fade

_ILL_CONDITIONED = tl.constexpr(rules.ILL_CONDITIONED)
_LONGEST_ROTATED = tl.constexpr(rules.LONGEST_ROTATED)

_SCRATCH_BYTES = 1 << 28


@triton.jit
def _read_row(
    STORAGE: tl.constexpr, reader: Reader, span: Span, row: tl.tensor, mask: tl.tensor, room: tl.tensor
) -> tl.tuple:
    """x and y, whether the row is used, its flaw and its weight. An unused row is all zeros."""
    y, weight = fetch_target(reader, span, row, mask)
    values = put(STORAGE, blank(STORAGE, room, STORAGE.columns), STORAGE.columns - 1, y.to(tl.float64))
    source, gap, infinite = reader.x + (span.x + row * reader.x_row), zeros() != 0, zeros() != 0
    for j in STORAGE.loop(STORAGE.columns - 1):
        feature = tl.load(source + tl.cast(reader.x_column, tl.int64) * j, mask=mask, other=0.0)
        gap, infinite = gap | (feature != feature), infinite | (tl.abs(feature) == INFINITY)
        values = put(STORAGE, values, j, feature.to(tl.float64))
    used, poison = judge(reader, (gap, infinite), y, weight, mask)
    weight, least = tl.where(used, weight.to(tl.float64), 0.0), zeros() + 1.0
    for k in STORAGE.loop(STORAGE.columns):
        value = tl.where(used, get(STORAGE, values, k), 0.0)
        least = tl.where((tl.abs(value) < least) & (value != 0), tl.abs(value), least)
        values = put(STORAGE, values, k, value)
    tiny = used & (weight * least * least < SMALLEST_SQUARES)
    return values, used, tl.where(poison, POISON, tl.where(tiny, TINY, zeros())), weight


@triton.jit
def _own_scratch(scratch: tl.tensor, n_entries: tl.tensor) -> tl.tensor:
    """Each thread's first entry. `scratch` is (programs, n_entries, LANES)."""
    return scratch + (tl.program_id(0).to(tl.int64) * n_entries * LANES + tl.arange(0, LANES))


@triton.jit
def _add_row_at(
    STORAGE: tl.constexpr,
    triangle: tl.tuple,
    reader: Reader,
    span: Span,
    offset: tl.tensor,
    mask: tl.tensor,
    work: tl.tensor,
    decay: tl.tensor = 1.0,
) -> tuple[tl.tuple, tl.tensor]:
    """Also returns whether the row is used."""
    row = row_at(reader, span.start + offset, mask)
    values, used, flaw, weight = _read_row(STORAGE, reader, span, row, mask, work)
    return add_row(STORAGE, triangle, values, used.to(tl.float64), flaw, weight, decay), used


@triton.jit(do_not_specialize=["n_entries", "n_runs"])
def _summarise(
    reader: Reader,
    slide: Slide,
    out: tl.tensor,
    scratch: tl.tensor,
    n_entries: tl.tensor,
    n_runs: tl.tensor,
    decay_rate: tl.float64,
    STORAGE: tl.constexpr,
) -> None:
    room, rate = _own_scratch(scratch, n_entries), tl.full((), decay_rate, tl.float64)
    for group in range(tl.program_id(0), tl.cdiv(n_runs, LANES), tl.num_programs(0)):
        number = tl.cast(group, tl.int64) * LANES + tl.arange(0, LANES)
        span, run = locate_run(reader, slide, number, number < n_runs)
        triangle = blank(STORAGE, room, STORAGE.size)
        for t in range(tl.max(run.length)):
            triangle = fade(STORAGE, triangle, rate, time_of(slide, run, t) - time_of(slide, run, t - 1))
            triangle = _add_row_at(
                STORAGE, triangle, reader, span, t, t < run.length, room + STORAGE.size * LANES
            )[0]
        keep(STORAGE, place_of(STORAGE, out, number), triangle)


@triton.jit(do_not_specialize=["n_entries", "n_runs", "run_rows", "back", "bit"])
def _join(
    reader: Reader,
    slide: Slide,
    sources: tl.tuple,
    out: tl.tensor,
    scratch: tl.tensor,
    n_entries: tl.tensor,
    n_runs: tl.tensor,
    run_rows: tl.int64,
    back: tl.int64,
    bit: tl.int64,
    decay_rate: tl.float64,
    STORAGE: tl.constexpr,
) -> None:
    room, rate = _own_scratch(scratch, n_entries), tl.full((), decay_rate, tl.float64)
    for group in range(tl.program_id(0), tl.cdiv(n_runs, LANES), tl.num_programs(0)):
        number = tl.cast(group, tl.int64) * LANES + tl.arange(0, LANES)
        live, apart = number < n_runs, number * 0 + back
        if slide.calendar is None:
            age = apart * run_rows
            taken = live & (locate_run(reader, slide, number, live)[1].depth >= age)
        else:
            wanted = tl.load(slide.calendar.core_runs + number + 1, mask=number + 1 < n_runs, other=0)
            apart += wanted & tl.maximum(bit - 1, 0)
            taken = (
                live & (tl.load(slide.calendar.earlier + number, mask=live) >= apart) & (wanted & bit == bit)
            )
            ends = slide.calendar.ends + number
            age = tl.load(ends, mask=taken, other=0) - tl.load(ends - apart, mask=taken, other=0)
        older = fade(
            STORAGE, loaded(STORAGE, room, place_of(STORAGE, sources[0], number - apart), taken), rate, age
        )
        newer = loaded(STORAGE, room + STORAGE.size * LANES, place_of(STORAGE, sources[1], number), live)
        row = blank(STORAGE, room + 2 * STORAGE.size * LANES, STORAGE.columns)
        keep(STORAGE, place_of(STORAGE, out, number), add_triangle(STORAGE, newer, older, row))


@triton.jit
def _scan_heads(
    STORAGE: tl.constexpr,
    reader: Reader,
    span: Span,
    slide: Slide,
    run: Run,
    rate: tl.tensor,
    rooms: tl.tuple,
) -> None:
    """Keep the triangles of the 1, 2, ... rows before the core, as of the time of the last of them."""
    room, work, heads = rooms
    head, last = blank(STORAGE, room, STORAGE.size), -run.core_rows - 1
    length = (last + 1 - window_start(slide, run, 0)).to(tl.int32)
    for t in range(tl.max(tl.where(run.length > 0, length, 0))):
        decay = decay_of(rate, time_of(slide, run, last) - time_of(slide, run, last - t))
        head = _add_row_at(
            STORAGE, head, reader, span, last - t, (t < length) & (run.length > 0), work, decay
        )[0]
        keep(STORAGE, heads + tl.cast(t, tl.int64) * (STORAGE.size * LANES), head)


@triton.jit
def _store_extras(
    STORAGE: tl.constexpr, triangle: tl.tuple, used: tl.tensor, out: Extras, place: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(out.left_out + place, ~used, mask=mask)
    if out.n_effective is not None:
        decays, n_obs = get(STORAGE, triangle, DECAYS), get(STORAGE, triangle, N_OBS)
        effective = decays * SQUARES_UNIT / get(STORAGE, triangle, DECAY_SQUARES) * decays
        tl.store(out.n_effective + place, tl.where(effective < n_obs, effective, n_obs), mask=mask)
        tl.store(out.decay_sum + place, decays, mask=mask)


@triton.jit(do_not_specialize=["n_entries", "n_listed"])
def _roll(
    reader: Reader,
    slide: Slide,
    rule: RuleView,
    out: Solution,
    extras: Extras,
    cores: tl.tensor,
    chosen: tl.tensor,
    scratch: tl.tensor,
    n_entries: tl.tensor,
    n_listed: tl.tensor,
    decay_rate: tl.float64,
    STORAGE: tl.constexpr,
    WORK: tl.constexpr,
) -> None:
    room, rate = _own_scratch(scratch, n_entries), tl.full((), decay_rate, tl.float64)
    spare, work = room + STORAGE.size * LANES, room + 2 * STORAGE.size * LANES
    heads = work + WORK * LANES
    for group in range(tl.program_id(0), tl.cdiv(n_listed, LANES), tl.num_programs(0)):
        number = tl.cast(group, tl.int64) * LANES + tl.arange(0, LANES)
        live, ridge = number < n_listed, zeros()
        if chosen is not None:
            number = tl.load(chosen + number, mask=live, other=0)
        span, run = locate_run(reader, slide, number, live)
        if rule.ridge is not None:
            ridge = tl.load(rule.ridge + number, mask=live, other=0.0)
        _scan_heads(STORAGE, reader, span, slide, run, rate, (room, work, heads))
        if cores is None:
            so_far = blank(STORAGE, room, STORAGE.size)
        else:
            so_far = loaded(STORAGE, room, place_of(STORAGE, cores, number - 1), run.core_rows > 0)

        for t in range(tl.max(run.length)):
            # The head is loaded first, so that it arrives while the row is added.
            inside, now = t < run.length, time_of(slide, run, t)
            taken = tl.where(inside, -run.core_rows - window_start(slide, run, t), 0)
            whole = loaded(STORAGE, spare, heads + (taken - 1) * (STORAGE.size * LANES), taken > 0)
            so_far = fade(STORAGE, so_far, rate, now - time_of(slide, run, t - 1))
            so_far, used = _add_row_at(STORAGE, so_far, reader, span, t, inside, work)
            if tl.max(taken) > 0:
                whole = fade(STORAGE, whole, rate, now - time_of(slide, run, -run.core_rows - 1))
                whole = add_triangle(STORAGE, whole, so_far, blank(STORAGE, work, STORAGE.columns))
            else:
                whole = copied(STORAGE, spare, so_far)
            place = span.output + row_at(reader, span.start + t, inside)
            if chosen is not None:
                inside &= tl.load(out.status + place, mask=inside, other=0) >= _ILL_CONDITIONED
            _store_extras(STORAGE, whole, used, extras, place, inside)
            estimate(STORAGE, whole, rule, ridge, is_early(slide, run, t), work, out, place, inside)


@triton.jit(do_not_specialize=["n_entries", "n_listed"])
def _rotate_items(
    reader: Reader,
    rule: RuleView,
    out: Solution,
    items: tl.tensor,
    scratch: tl.tensor,
    n_entries: tl.tensor,
    n_listed: tl.tensor,
    STORAGE: tl.constexpr,
) -> None:
    room = _own_scratch(scratch, n_entries)
    work = room + STORAGE.size * LANES
    for group in range(tl.program_id(0), tl.cdiv(n_listed, LANES), tl.num_programs(0)):
        number = tl.cast(group, tl.int64) * LANES + tl.arange(0, LANES)
        item = tl.load(items + number, mask=number < n_listed, other=0)
        live = tl.load(out.status + item, mask=number < n_listed, other=0) >= _ILL_CONDITIONED
        span, ridge = locate(reader, item, live), zeros()
        raise_flag(rule, span.stop - span.start > _LONGEST_ROTATED)
        live &= span.stop - span.start <= _LONGEST_ROTATED
        length = tl.where(live, span.stop - span.start, 0).to(tl.int32)
        if rule.ridge is not None:
            ridge = tl.load(rule.ridge + item, mask=live, other=0.0)
        triangle = blank(STORAGE, room, STORAGE.size)
        for t in range(tl.max(length)):
            triangle = _add_row_at(STORAGE, triangle, reader, span, t, t < length, work)[0]
        estimate(STORAGE, triangle, rule, ridge, length < 0, work, out, item, live)


def _programs(
    n_runs: int, device: torch.device, n_entries: int
) -> tuple[int, torch.device, tuple[Tensor, int]]:
    """How many programs to launch and where, and their scratch of `n_entries` a thread."""
    wave, most = plan.resident_warps(gpu_of(device)), _SCRATCH_BYTES // (8 * WARP * n_entries)
    # Programs have equal work, so a part of a wave would take as long as a whole one.
    n_programs = min(-(-n_runs // WARP), most // wave * wave or max(1, most))
    scratch = torch.empty((n_programs, n_entries, WARP), dtype=torch.float64, device=device)
    return n_programs, device, (scratch, n_entries)


def longest_run(n_features: int) -> int:
    """The most rows to put in a run. Shorter runs need more merging, and longer ones more scratch."""
    return 32 if n_features <= 8 else 16


def summarise(runs: Runs, window: Window) -> Tensor:
    """The triangle of each run as of its last row, in a layout that only this back end reads."""
    n_runs, d, size = runs.rows.n_items, runs.rows.n_features, triangle_size(runs.rows.n_features)
    n_programs, device, scratch = _programs(n_runs, runs.rows.device, size + d + 1)
    out = torch.empty((-(-n_runs // WARP), size, WARP), dtype=torch.float64, device=device)
    records = reader_of(runs.rows), Slide.of(runs, window), out
    launch(_summarise, n_programs, device, *records, *scratch, n_runs, window.rate, Storage.of(d), roomy=True)
    return out


def join(runs: Runs, window: Window, older: Tensor, newer: Tensor, back: int, bit: int = 0) -> Tensor:
    """Each run's triangle of `newer`, plus the one of `older` that lies `back` runs earlier in its series.

    With a `bit`, only if the next run's `core_runs` has it, and further back by that number's lower bits.
    """
    n_runs, d, out = runs.rows.n_items, runs.rows.n_features, torch.empty_like(newer)
    n_programs, device, scratch = _programs(n_runs, runs.rows.device, 2 * triangle_size(d) + d + 1)
    records = reader_of(runs.rows), Slide.of(runs, window), (older, newer), out
    sizes = n_runs, window.run_rows, back, bit, window.rate, Storage.of(d)
    launch(_join, n_programs, device, *records, *scratch, *sizes, roomy=True)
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
    d, n_listed = runs.rows.n_features, runs.rows.n_items if chosen is None else len(chosen)
    n_entries = (2 + window.head_rows) * triangle_size(d) + work_size(d)
    n_programs, device, scratch = _programs(n_listed, runs.rows.device, n_entries)
    records = reader_of(runs.rows), Slide.of(runs, window), RuleView.of(rule, device), out, extras
    sizes = n_listed, window.rate, Storage.of(d), work_size(d)
    launch(_roll, n_programs, device, *records, cores, chosen, *scratch, *sizes, roomy=True)


def rotate_items(rows: Rows, items: Tensor, rule: Rule, out: Solution) -> None:
    """Solve again those of `items` that need repair, by Givens rotations. Long ones raise the flag."""
    d = rows.n_features
    n_programs, device, scratch = _programs(len(items), rows.device, triangle_size(d) + work_size(d))
    records = reader_of(rows), RuleView.of(rule, device), out
    launch(
        _rotate_items, n_programs, device, *records, items, *scratch, len(items), Storage.of(d), roomy=True
    )
