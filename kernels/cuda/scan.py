"""Rolling fits from moments, with a run's rows along the lanes. `kernels/windows.py` gives the method."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import windows
from ..records import Rule, RuleView, Solution, Sums, allocate
from ..windows import Extras, Runs, Window
from . import plan
from .entries import LANES as PITCH
from .entries import Storage, place_of
from .lanes import lane_items, lane_sum
from .launch import WARP, launch
from .narrow_factor import factor_columns
from .narrow_moments import first_used_row
from .reader import INFINITY, Reader, Span, read_columns, reader_of, row_at
from .rules import RANK, or_nan
from .runs import Run, Slide, is_early, locate_run, time_of, window_start
from .triangle import DECAY_SQUARES, DECAYS, FLAW, MEAN, N_OBS, SQUARES_UNIT, WEIGHT

_COUNTLESS = tl.constexpr(windows.COUNTLESS)
_SMALLEST_DECAYS = tl.constexpr(windows.SMALLEST_DECAYS)


@triton.jit
def _decay(slide: Slide, run: Run, rate: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Of a row, as of the run's first. That of a later one is above 1."""
    return tl.exp((time_of(slide, run, offset) - time_of(slide, run, 0)).to(tl.float64) * rate)


@triton.jit
def _read(
    reader: Reader,
    span: Span,
    slide: Slide,
    run: Run,
    shift: tl.tuple,
    rate: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    FADES: tl.constexpr,
) -> tl.tuple:
    """A row as `_terms` takes it. One that poisons has a weight of NaN."""
    values, weight, used, poison = read_columns(reader, span, span.start + offset, mask, len(shift) - 1)
    tallies: tl.tuple = (or_nan(~poison, tl.where(used, weight, 0.0).to(tl.float64)), used.to(tl.int32))
    if FADES:
        decay = tl.where(used, _decay(slide, run, rate, offset), 0.0)
        tallies = (tallies[0] * decay, tallies[1], decay, decay * decay)
    shifted: tl.tuple = ()
    for k in tl.static_range(len(shift)):
        shifted += (tl.where(used, values[k].to(tl.float64) - shift[k], 0.0),)
    return tallies, shifted


@triton.jit
def _terms(row: tl.tuple, LINE: tl.constexpr, WEIGHTED: tl.constexpr) -> tl.tuple:
    """What a row adds to one line of the gram's lower triangle.

    The first line is the weight, and goes on with the rows used, any decay, and that squared.
    """
    terms, values = row
    if LINE > 0:
        terms = (values[LINE - 1] * terms[0] if WEIGHTED else values[LINE - 1],)
        for j in tl.static_range(LINE):
            terms += (terms[0] * values[j],)
    return terms


@triton.jit
def _entry(core: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(core + place * PITCH, mask=mask, other=0.0)


@triton.jit
def _core_terms(
    core: tl.tensor, mask: tl.tensor, decay: tl.tensor, K: tl.constexpr, FADES: tl.constexpr
) -> tl.tuple:
    """Each line's `_terms` for a triangle's rows, about the high part of its mean. A flaw is poison."""
    weight = or_nan(_entry(core, FLAW, mask) == 0, _entry(core, WEIGHT, mask) * decay)
    terms: tl.tuple = (weight, _entry(core, N_OBS, mask).to(tl.int32))
    if FADES:
        terms += (
            _entry(core, DECAYS, mask) * decay,
            _entry(core, DECAY_SQUARES, mask) / SQUARES_UNIT * decay * decay,
        )
    lines: tl.tuple = (terms,)
    lows: tl.tuple = ()
    columns: tl.tuple = ()  # of the factor, each down to its pivot
    for i in tl.static_range(K):
        column: tl.tuple = ()
        for k in tl.static_range(i + 1):
            column += (_entry(core, MEAN + (k + 2) * K - k * (k + 1) // 2 + i, mask),)
        lows, columns = lows + (_entry(core, MEAN + K + i, mask),), columns + (column,)  # noqa: RUF005
        terms = (weight * lows[i],)
        for j in tl.static_range(i + 1):
            product = column[i] if j == i else columns[j][j] * column[j]
            for k in tl.static_range(j):
                product += columns[k][k] * column[k] * columns[j][k]
            terms += (product * decay + terms[0] * lows[j],)
        lines += (terms,)
    return lines


@triton.jit
def _windows(
    common: tl.tuple, head: tl.tuple, own: tl.tuple, n_heads: tl.tensor, LEVELS: tl.constexpr
) -> tl.tuple:
    """For some terms: all the lanes' `common`, the `head` of lanes 0 to `n_heads`, and `own` so far.

    The scans are those of Hillis and Steele (1986). `tl.cumsum` takes a third more instructions.
    """
    LANES: tl.constexpr = 1 << LEVELS
    thread = tl.arange(0, n_heads.shape[0])
    for level in range(LEVELS):
        has_source = thread % LANES >= 1 << level
        source, partner = tl.where(has_source, thread - (1 << level), thread), thread ^ (1 << level)
        commons: tl.tuple = ()
        heads: tl.tuple = ()
        owns: tl.tuple = ()
        for k in tl.static_range(len(own)):
            share = has_source.to(own[k].dtype)
            commons += (common[k] + tl.gather(common[k], partner, 0),)
            heads += (head[k] + tl.gather(head[k], source, 0) * share,)
            owns += (own[k] + tl.gather(own[k], source, 0) * share,)
        common, head, own = commons, heads, owns
    sums: tl.tuple = ()
    for k in tl.static_range(len(own)):
        total = common[k] + tl.gather(head[k], thread - thread % LANES + n_heads, 0) + own[k]
        # Each lane takes its own. Otherwise the compiler would put the sum off, and keep all three terms.
        sums += (tl.gather(total, thread + (n_heads >> 31), 0),)
    return sums


@triton.jit(do_not_specialize=["n_runs", "run_rows"])
def _scan(
    reader: Reader,
    slide: Slide,
    rule: RuleView,
    out: Solution,
    extras: Extras,
    cores: tl.tensor,
    doubtful: tl.tensor,
    n_runs: tl.tensor,
    run_rows: tl.tensor,
    decay_rate: tl.float64,
    STORAGE: tl.constexpr,
    LEVELS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    K: tl.constexpr = STORAGE.columns
    LANES: tl.constexpr = 1 << LEVELS
    FADES: tl.constexpr = extras.n_effective is not None
    WEIGHTED: tl.constexpr = FADES or reader.weights is not None
    number, lane = lane_items(tl.program_id(0), LANES, THREADS)
    span, run = locate_run(reader, slide, number, number < n_runs)
    inside, rate = lane < run.length, tl.full((), decay_rate, tl.float64)

    # The rows from `common` to the run's first are in all its windows, so the shift comes from those.
    common, end = window_start(slide, run, run_rows - 1), run.depth * 0
    if cores is not None:
        core, end = place_of(STORAGE, cores, number - 1), -run.core_rows
    n_searched = tl.where(run.length > 0, 1 - common if cores is None else 1, 0).to(tl.int32)
    found = first_used_row(reader, span, n_searched, lane, K - 1, LANES, -1)
    shift: tl.tuple = ()
    for k in tl.static_range(K):
        value = found[k].to(tl.float64)
        if cores is not None:
            value = tl.where(_entry(core, WEIGHT, end < 0) > 0, _entry(core, MEAN + k, end < 0), value)
        shift += (value,)

    if cores is None:
        zero = tl.full(lane.shape, 0.0, tl.float64)
        totals: tl.tuple = ((zero, lane * 0) + (zero,) * (2 * FADES),)
        for i in tl.static_range(K):
            totals += ((zero,) * (i + 2),)
    else:
        totals = _core_terms(
            core, (end < 0) & (lane == 0), _decay(slide, run, rate, -1) if FADES else 1.0, K, FADES
        )
    n_common = tl.where(run.length > 0, end - common, 0).to(tl.int32)
    for step in range(0, tl.max(n_common), LANES):
        row = _read(
            reader, span, slide, run, shift, rate, common + step + lane, step + lane < n_common, FADES
        )
        updated: tl.tuple = ()
        for i in tl.static_range(K + 1):
            terms = _terms(row, i, WEIGHTED)
            line: tl.tuple = ()
            for k in tl.static_range(len(terms)):
                line += (totals[i][k] + terms[k],)
            updated += (line,)
        totals = updated

    in_head = (lane > 0) & (common - lane >= window_start(slide, run, 0)) & (run.length > 0)
    head = _read(reader, span, slide, run, shift, rate, common - lane, in_head, FADES)
    own = _read(reader, span, slide, run, shift, rate, lane, inside, FADES)
    n_heads = tl.where(inside, common - window_start(slide, run, lane), 0).to(tl.int32)
    decay = 1.0 / _decay(slide, run, rate, lane) if FADES else 1.0
    tallies = _windows(totals[0], head[0], own[0], n_heads, LEVELS)
    place, weight, n_obs = (
        span.output + row_at(reader, span.start + lane, inside),
        tallies[0] * decay,
        tallies[1],
    )
    tl.store(extras.left_out + place, own[0][1] == 0, mask=inside)
    if FADES:
        decays, squared = tallies[2] * decay, tallies[3] * decay * decay
        weight = or_nan((n_obs == 0) | ((squared > _SMALLEST_DECAYS) & (squared < INFINITY)), weight)
        effective = decays / squared * decays
        tl.store(extras.n_effective + place, tl.where(effective < n_obs, effective, n_obs), mask=inside)
        tl.store(extras.decay_sum + place, decays, mask=inside)

    gram: tl.tuple = ((weight,),)
    squares: tl.tuple = ()
    for i in tl.static_range(1, K + 1):
        terms = _windows(totals[i], _terms(head, i, WEIGHTED), _terms(own, i, WEIGHTED), n_heads, LEVELS)
        line = ()
        for k in tl.static_range(i + 1):
            line += (terms[k] * decay,)
        gram, squares = gram + (line,), squares + line[i:]  # noqa: RUF005
    if out.has_constant is not None:  # then nothing else checks y's moment about its mean, which r2 may need
        lost = RANK.has_lost_target(gram[K][K] - gram[K][0] / weight * gram[K][0], gram[K][K])
        gram = ((or_nan(~lost, weight),),) + gram[1:]  # noqa: RUF005
    early = is_early(slide, run, lane)
    counted = tl.where(early, 0, tl.where(weight < INFINITY, n_obs.to(tl.int64), _COUNTLESS))
    status = factor_columns(Sums(shift, gram, squares, counted, lane < 0), rule, out, place, inside, number)
    tl.store(out.n_obs + place, n_obs, mask=inside & early)
    needs_repair = lane_sum((inside & RANK.needs_repair(status)).to(tl.int32), LANES) > 0
    tl.store(doubtful + number, needs_repair, mask=(number < n_runs) & (lane == 0))


def run_within(length: int) -> int:
    """The best run for a window: a power of two, which fills its lanes."""
    return 1 << length.bit_length() - 1


def takes_scan(n_features: int, length: int) -> bool:
    return n_features <= plan.WIDEST_NARROW


def direct_rows(n_features: int) -> int:
    """The longest window whose core a scan sums from its rows sooner than triangles would give it."""
    return 256 * max(2, n_features)


def scan(
    runs: Runs, window: Window, cores: Tensor | None, rule: Rule, out: Solution, extras: Extras
) -> Tensor:
    """Fit the window that ends at each row, as `roll` does. Returns the mask of the runs that need repair.

    Without `cores`, it sums their rows itself.
    """
    device, n_runs, d, lanes = (
        runs.rows.device,
        runs.rows.n_items,
        runs.rows.n_features,
        plan.power_above(window.run_rows),
    )
    doubtful, threads = allocate((n_runs,), device, torch.bool), max(lanes, WARP)
    records = (
        reader_of(runs.rows),
        Slide.of(runs, window),
        RuleView.of(rule, device),
        out,
        extras,
        cores,
        doubtful,
    )
    sizes = n_runs, window.run_rows, window.rate, Storage.of(d), lanes.bit_length() - 1, threads
    extra = cores, runs.depth, rule.ridge, runs.rows.weights, runs.rows.index
    is_plain = rule.intercept and not (window.rate or rule.keep_root) and all(own is None for own in extra)
    limit: dict[str, Any] = {"maxnreg": plan.scan_registers(d)} if is_plain else {"roomy": True}
    n_programs = plan.ceil_div(n_runs * lanes, threads)
    launch(_scan, n_programs, device, *records, *sizes, warps=threads // WARP, **limit)
    return doubtful
