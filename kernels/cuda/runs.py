"""Where a run lies in its series, and which rows its windows hold: by counting, or by a `Calendar`.

An *offset* counts rows from a run's first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..windows import Runs, Window
from .reader import Reader, Span, locate


class Slide(NamedTuple):
    """`Runs` and `Window` as a kernel argument, but for the rate, which needs one of its own."""

    depth: Any
    calendar: Any
    length: int
    core_rows: int
    warm_up: int

    @staticmethod
    def of(runs: Runs, window: Window) -> "Slide":
        """The counts are made large and odd, so that none of their values compiles a kernel anew."""
        counts = window.length, window.core_runs * window.run_rows, window.warm_up
        return Slide(runs.depth, runs.calendar, *(2 * count + _LARGE for count in counts))


_LARGE = (1 << 32) + 1
_TAG = tl.constexpr(_LARGE)


class Run(NamedTuple):
    """Runs inside a kernel, in int64 but for their `length`."""

    length: tl.tensor
    depth: tl.tensor
    core_rows: tl.tensor
    first: tl.tensor  # as in `Calendar.firsts`


@triton.jit
def _untagged(count: tl.tensor) -> tl.tensor:
    return (count - _TAG) >> 1


@triton.jit
def locate_run(reader: Reader, slide: Slide, number: tl.tensor, live: tl.tensor) -> tuple[Span, Run]:
    span = locate(reader, number, live)
    depth = (
        tl.where(live, span.start, 0)
        if slide.depth is None
        else tl.load(slide.depth + number, mask=live, other=0)
    )
    if slide.calendar is None:
        core_rows, first = tl.minimum(depth, _untagged(slide.core_rows)), depth
    else:
        core_rows = tl.load(slide.calendar.core_rows + number, mask=live, other=0)
        first = tl.load(slide.calendar.firsts + number, mask=live, other=0)
    return span, Run((span.stop - span.start).to(tl.int32), depth, core_rows, first)


@triton.jit
def is_early(slide: Slide, run: Run, offset: tl.tensor) -> tl.tensor:
    """Whether a row comes before the first full window."""
    return run.depth + offset < _untagged(slide.warm_up)


@triton.jit
def window_start(slide: Slide, run: Run, offset: tl.tensor) -> tl.tensor:
    """The offset, at most 0, of the first row in the window that ends at `offset`."""
    if slide.calendar is None:
        start = tl.maximum(offset + 1 - _untagged(slide.length), -run.depth)
    else:
        last = tl.maximum(tl.minimum(offset, run.length - 1), 0)
        start = last - tl.load(slide.calendar.reach + (run.first + last))
    return tl.minimum(start, 0)


@triton.jit
def time_of(slide: Slide, run: Run, offset: tl.tensor) -> tl.tensor:
    """An offset outside the series, or past the run, has the nearest time within."""
    time = tl.maximum(tl.minimum(offset, run.length - 1), -run.depth)
    if slide.calendar is not None:
        time = tl.load(slide.calendar.times + (run.first + time))
    return time


@triton.jit
def decay_of(rate: tl.tensor, age: tl.tensor) -> tl.tensor:
    decay = tl.full(age.shape, 1.0, tl.float64)
    if rate != 0:
        decay = tl.exp(age.to(tl.float64) * (0.0 - rate))
    return decay
