"""The fit that ends at each row of resident series. `kernels/windows.py` gives the method."""

import torch
from torch import Tensor

from ..algebra.data import hides_constant
from ..algebra.local import LocalData
from ..algebra.solver import any_flagged, solve
from ..core.backends import kernels_for
from ..core.records import mapped, put
from ..core.staging import row_numbers
from ..kernels.records import Rule, Solution
from ..kernels.rows import Rows
from ..kernels.rules import Status
from ..kernels.windows import LONGEST_SCANNED, Extras, Runs, Window
from .runs import Timeline, counted_runs, dated_runs

_LONGEST_RESCALED = 1 << 12  # refitting costs a pass over the window, so longer ones stay ILL_CONDITIONED
_RESCALED_VALUES = 1 << 21  # at once


def _cores(runs: Runs, window: Window, longest: int) -> Tensor | None:
    """For each run, the triangle of the next run's core, merged by doubling."""
    dated, wanted = runs.calendar is not None, window.core_runs
    earlier = wanted if dated else (longest - 1) // window.run_rows  # the most runs that come before another
    if not earlier or not wanted:
        return None
    if not dated and wanted >= earlier:  # every core reaches the start, so one more run does no harm
        wanted = 1 << (earlier - 1).bit_length()
    kernels = kernels_for(runs.rows.device)
    blocks, covered = kernels.summarise(runs, window), 0
    cores = torch.zeros_like(blocks) if dated else None
    for bit in range(wanted.bit_length()):
        span = 1 << bit
        if bit:
            blocks = kernels.join(runs, window, blocks, blocks, span // 2)
        if dated:
            cores = kernels.join(runs, window, blocks, cores, 0, span)
        elif wanted & span:
            cores = blocks if cores is None else kernels.join(runs, window, blocks, cores, covered)
            covered += span
    return cores


def _refit(ends: Rows, moments: Tensor, runs: Runs, window: Window, rule: Rule) -> Solution:
    """Solve each item of `ends` as a problem of its own. `moments` place their last rows in the calendar."""
    lengths, batch = ends.lengths(), ends.y.shape[:-1]
    owners, lasts = torch.repeat_interleave(lengths), lengths.cumsum(0)
    problems = () if ends.problems is None or not batch else torch.unravel_index(ends.problems[owners], batch)
    key, ages = (
        (*problems, row_numbers(ends)),
        lasts[owners] - 1 - torch.arange(len(owners), device=ends.device),
    )
    if runs.calendar is not None:
        ages = runs.calendar.times[moments[owners]] - runs.calendar.times[moments[owners] - ages]
    weights = torch.exp(-window.rate * ages.double()) * (1.0 if ends.weights is None else ends.weights[key])
    table = Rows(ends.x[key], ends.y[key], weights, ends.longest, ends.omit_nan, None, lasts - lengths, lasts)
    return solve(LocalData(table, ends.device), rule)


def _rescale_flagged(runs: Runs, numbers: Tensor, window: Window, rule: Rule, out: Solution) -> None:
    """Refit the windows of some runs whose squares overflow or vanish in float64."""
    ndim, longest = runs.rows.y.ndim, min(window.length, _LONGEST_RESCALED)
    flat = mapped(lambda field: field.flatten(0, ndim - 1), out)
    at_once = max(1, _RESCALED_VALUES // (longest * (runs.rows.n_features + 2)))
    for some in numbers.split(max(1, _RESCALED_VALUES // window.run_rows)):
        rows = runs.rows.take(some)
        singles, owners = rows.split(1)
        firsts, (positions, stops) = rows.ranges()[0], singles.ranges()
        moments = (firsts if runs.depth is None else runs.depth[some])[owners] + positions - firsts[owners]
        lengths = (moments + 1).clamp_(max=window.length)
        if runs.calendar is not None:
            moments = runs.calendar.firsts[some][owners] + positions - firsts[owners]
            lengths = runs.calendar.reach[moments] + 1
        present = ((stops > positions) & (lengths <= longest)).nonzero()[:, 0]
        places = row_numbers(singles.take(present))
        if singles.problems is not None and ndim > 1:
            places += singles.problems[present] * rows.y.shape[-1]
        flagged = (flat.status[places] == Status.ILL_CONDITIONED).nonzero()[:, 0]
        ends = singles._replace(starts=stops - lengths, longest=longest)
        for chosen in flagged.split(at_once) if len(flagged) else ():
            items = present[chosen]
            own = _refit(ends.take(items), moments[items], runs, window, rule.take(some[owners[items]]))
            put(flat, places[chosen], own)


def _fit_runs(runs: Runs, window: Window, longest: int, rule: Rule, out: Solution, extras: Extras) -> None:
    """From moments; where those lose digits, from triangles; where those overflow, one by one."""
    device, d = runs.rows.device, runs.rows.n_features
    kernels, cores, chosen = kernels_for(device), None, None
    if (
        kernels.takes_scan(d, window.length)
        and window.run_rows <= LONGEST_SCANNED
        and not hides_constant(rule)
    ):
        cores = _cores(runs, window, longest) if window.length > kernels.direct_rows(d) else None
        doubtful = kernels.scan(runs, window, cores, rule, out, extras)
        if not any_flagged(device) or not len(chosen := doubtful.nonzero()[:, 0]):
            return
    kernels.roll(
        runs, window, _cores(runs, window, longest) if cores is None else cores, chosen, rule, out, extras
    )
    if any_flagged(device):
        numbers = torch.arange(runs.rows.n_items, device=device) if chosen is None else chosen
        _rescale_flagged(runs, numbers, window, rule, out)


def fill_fits(
    rows: Rows, window: Window, timeline: Timeline | None, rule: Rule, out: Solution, extras: Extras
) -> None:
    """Fit the window that ends at each row of each item, where an item is a whole series."""
    if not rows.longest or not rows.y.numel() or not rows.n_items:
        return
    if timeline is not None:
        runs, series, window = dated_runs(rows, window, timeline)
        _fit_runs(runs, window, rows.longest, rule.take(series), out, extras)
        return
    for runs, owners in counted_runs(rows, window):
        if owners is None and rule.ridge is not None:
            owners = torch.arange(runs.rows.n_items, device=rows.device) // runs.rows.cut
        _fit_runs(runs, window, rows.longest, rule if owners is None else rule.take(owners), out, extras)
