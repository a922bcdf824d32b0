"""Cutting series into runs, for windows that count rows and for those in calendar time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..kernels.rows import Rows
from ..kernels.windows import ENDLESS, LONGEST_SCANNED, Calendar, Runs, Window, triangle_size

_SUMMARY_BYTES = 1 << 27  # for one series; four such arrays are alive at once
_RUNS_AT_ONCE = 1 << 21  # of one series
_CALENDAR_BYTES = 96  # for each row, while the runs are found


class Timeline(NamedTuple):
    """The times of the rows, series by series, or of one series for all."""

    ranks: Tensor  # (positions,): into `ticks`
    ticks: Tensor  # the distinct times, in order
    window: int | None  # in ticks, if it is a duration
    ages: bool  # whether ages are in ticks


def window_of(length: int, rate: float, warm_up: int, rows: Rows, device: torch.device) -> Window:
    """Only a huge series lengthens the runs beyond the back end's choice, to bound memory."""
    needed = rows.longest // (_SUMMARY_BYTES // (8 * triangle_size(rows.n_features)))
    kernels = kernels_for(device)
    most = max(kernels.longest_run(rows.n_features), 1 << max(needed - 1, 0).bit_length())
    if rows.n_features <= 8:  # longer ones could not be scanned, and would save less than the results take
        most = min(most, LONGEST_SCANNED)
    return Window.of_rows(length, rate, warm_up, min(most, kernels.run_within(length)))


def row_bytes(rows: Rows, window: Window, dated: bool) -> float:
    """The scratch for each row, besides the kernels' own: its share of a run's place and triangles."""
    place = 0 if rows.starts is None else 12
    run_bytes = 8.0 * (place + (4 * triangle_size(rows.n_features) if window.core_runs else 0))
    return run_bytes / window.run_rows * (1 + 2 * dated) + _CALENDAR_BYTES * dated


def counted_runs(rows: Rows, window: Window) -> Iterator[tuple[Runs, Tensor | None]]:
    """Runs of one length, and the series of each. A dense batch needs no list of either."""
    if rows.starts is None:
        yield (
            Runs(rows._replace(cut=-(-rows.longest // window.run_rows), longest=window.run_rows), None),
            None,
        )
        return
    # Short windows make many runs, but runs without a core need nothing of each other.
    starts, stops = rows.ranges()
    step = rows.longest if window.core_runs else _RUNS_AT_ONCE * window.run_rows
    for skipped in range(0, rows.longest, step):
        part = rows
        if step < rows.longest:
            firsts, lasts = (torch.minimum(starts + end, stops) for end in (skipped, skipped + step))
            part = rows._replace(starts=firsts, stops=lasts, longest=step)
        pieces, owners = part.split(window.run_rows)
        yield Runs(pieces, pieces.ranges()[0] - starts[owners]), owners


def _reach(series: Tensor, depth: Tensor, window: Window, timeline: Timeline) -> Tensor:
    """How many earlier rows each row's window holds."""
    ranks, ticks = timeline.ranks, timeline.ticks
    if timeline.window is None:
        return depth.clamp(max=window.length - 1)
    earliest = torch.searchsorted(ticks, ticks - timeline.window, right=True)
    origins = series * len(ticks)  # so that one search serves all the series
    starts = torch.searchsorted(origins + ranks, origins.add_(earliest[ranks]))
    return torch.arange(len(ranks), device=ranks.device).sub_(starts)


def dated_runs(rows: Rows, window: Window, timeline: Timeline) -> tuple[Runs, Tensor, Window]:
    """Runs with a `Calendar`, the series of each, and the window with their counts. It waits for a GPU."""
    device, n_positions = rows.device, len(timeline.ranks)
    lengths = rows.lengths()[: 1 if rows.starts is None else None]
    series = torch.repeat_interleave(lengths, output_size=n_positions)
    depth = torch.arange(n_positions, device=device) - (lengths.cumsum(0) - lengths)[series]
    times, reach, run_rows = (
        timeline.ticks[timeline.ranks],
        _reach(series, depth, window, timeline),
        window.run_rows,
    )
    if timeline.window is not None:
        run_rows = min(run_rows, 1 << int(reach.sum() // n_positions).bit_length())
    is_first = depth % run_rows == 0
    if timeline.window is not None:
        # A run lasts less than a window, and its windows start less than a run apart.
        is_first[1:] |= ((times // timeline.window).diff() != 0) | (((depth - reach) // run_rows).diff() != 0)

    firsts = is_first.nonzero()[:, 0]
    lasts, numbers = (
        torch.cat([firsts[1:], firsts.new_full((1,), n_positions)]) - 1,
        torch.arange(len(firsts), device=device),
    )
    core = torch.searchsorted(firsts, lasts - reach[lasts])  # its first run
    core_runs, core_rows, owners, starts = (
        numbers - core,
        firsts - firsts[core],
        series[firsts],
        depth[firsts],
    )
    times = times if timeline.ages else depth
    by_run = [firsts, times[lasts], numbers - torch.searchsorted(owners, owners), core_runs, core_rows]
    most = torch.stack([reach.max() + 1, core_runs.max(), (reach[firsts] - core_rows).max()]).tolist()
    counts = lasts + 1 - firsts
    if rows.starts is None:
        owners = torch.arange(rows.n_items, device=device).repeat_interleave(len(firsts))
        starts, counts, *by_run = (own.repeat(rows.n_items) for own in (starts, counts, *by_run))
    positions = rows.ranges()[0][owners] + starts
    pieces = rows.take(owners)._replace(starts=positions, stops=positions + counts, longest=run_rows)
    length = ENDLESS if timeline.window is None and window.length == ENDLESS else most[0]
    window = window._replace(length=length, run_rows=run_rows, core_runs=most[1], head_rows=most[2])
    return Runs(pieces, starts, Calendar(times, reach, *by_run)), owners, window
