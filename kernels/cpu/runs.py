"""Where a run lies in its series, and which rows its windows hold: by counting, or by a `Calendar`.

An *offset* counts rows from a run's first.
"""

import math
from typing import NamedTuple

from ..windows import Calendar, Runs, Window
from .launch import address, addresses, inline
from .reader import Reader, Span, locate
from .simd import pointer

_NO_CALENDAR = Calendar(*(0 for _ in Calendar._fields))


class Slide(NamedTuple):
    """`Runs` and `Window` for a kernel, with addresses."""

    n_runs: int
    depth: int
    length: int
    rate: float
    row_decay: float  # for an age of 1
    warm_up: int
    run_rows: int
    core_rows: int
    # From `Calendar`.
    times: int
    reach: int
    firsts: int
    ends: int
    earlier: int
    own_core_runs: int
    own_core_rows: int

    @staticmethod
    def of(runs: Runs, window: Window) -> "Slide":
        calendar = _NO_CALENDAR if runs.calendar is None else addresses(runs.calendar)
        counts = window.warm_up, window.run_rows, window.core_runs * window.run_rows
        decay = window.rate, math.exp(-window.rate)
        return Slide(runs.rows.n_items, address(runs.depth), window.length, *decay, *counts, *calendar)


class Run(NamedTuple):
    length: int
    depth: int
    core_rows: int
    first: int  # as in `Calendar.firsts`


@inline
def locate_run(reader: Reader, slide: Slide, number: int) -> tuple[Span, Run]:
    span = locate(reader, number)
    depth = pointer(slide.depth, 0)[number] if slide.depth else span.start
    core_rows, first = min(depth, slide.core_rows), depth
    if slide.times:
        core_rows, first = pointer(slide.own_core_rows, 0)[number], pointer(slide.firsts, 0)[number]
    return span, Run(span.stop - span.start, depth, core_rows, first)


@inline
def window_start(slide: Slide, run: Run, offset: int) -> int:
    """The offset, at most 0, of the first row in the window that ends at `offset`."""
    if not slide.times:
        return min(0, max(offset + 1 - slide.length, -run.depth))
    last = min(offset, run.length - 1)
    return last - pointer(slide.reach, 0)[run.first + last]


@inline
def time_of(slide: Slide, run: Run, offset: int) -> int:
    """An offset outside the series, or past the run, has the nearest time within."""
    nearest = max(min(offset, run.length - 1), -run.depth)
    return pointer(slide.times, 0)[run.first + nearest] if slide.times else nearest
