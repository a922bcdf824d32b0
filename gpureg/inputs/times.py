"""Dates and durations as numbers of a unit."""

import datetime
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..core import checks

_SECONDS = {"s": 1, "m": 60, "h": 3600, "D": 86_400}
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second; dates must have one of these units


def check_unit(unit: str | None, timed: Sequence[Hashable]) -> None:
    """`timed` names the features that hold times."""
    checks.choice("time_unit", unit, (None, *_SECONDS, "Y"))
    if unit is None and timed:
        raise ValueError(
            f"{timed[0]!r} holds times, so its slope needs a unit. Pass time_unit='s', 'D' or 'Y'."
        )
    if unit is not None and not timed:
        raise ValueError("time_unit applies to dates and durations, and no feature holds any. Leave it out.")


def seconds_in(unit: str, days_in_year: float = 365.25) -> float:
    return _SECONDS.get(unit) or _SECONDS["D"] * days_in_year


def earliest(dates: Any, present: Any) -> Any:
    """Of a NumPy or Dask array; None if no date is `present`."""
    return np.asarray(dates[present].min())[()] if present.any() else None


def origin_of(firsts: Sequence[Any]) -> Any:
    """The earliest of some results of `earliest`."""
    known = [first for first in firsts if first is not None]
    return min(known, key=lambda first: seconds_between(known[0], first), default=None)


def _ticks(dtype: np.dtype) -> int:
    return _TICKS[np.datetime_data(dtype)[0]]


def seconds_between(first: Any, last: Any) -> Fraction:
    """Exactly. NumPy would take the finer of their units, in which three centuries may overflow."""
    if not (isinstance(first, np.datetime64) or isinstance(last, np.datetime64)):
        return Fraction((last - first) // datetime.timedelta(microseconds=1), _TICKS["us"])
    times = [time if isinstance(time, np.datetime64) else np.datetime64(time, "us") for time in (first, last)]
    start, end = (Fraction(int(time.astype(np.int64)), _ticks(time.dtype)) for time in times)
    return end - start


def seconds_since(origin: Any, dates: Any, present: Any, first: Any) -> Any:
    """NaN where no date is `present`. `first` is the `earliest` of these dates."""
    if first is None or origin is None:
        return np.full(dates.shape, np.nan)
    if dates.dtype == object:
        elapsed = (np.where(present, dates, first) - first).astype("m8[us]") / np.timedelta64(1, "s")
    else:  # unsigned, the difference of any two dates fits
        elapsed = (dates.astype(np.int64) - first.astype(np.int64)).astype(np.uint64) / _ticks(dates.dtype)
    return np.where(present, elapsed + float(seconds_between(origin, first)), np.nan)


class Clock(NamedTuple):
    """How a fit counts the times in a frame's columns."""

    unit: str
    origin: np.datetime64 | None  # in UTC, for dates that have a zone
    kinds: tuple[tuple[Hashable, str], ...]  # each column's name, and what it held in words

    def counted(self, times: np.ndarray) -> np.ndarray:
        if times.dtype.kind == "m":
            return times / np.timedelta64(1, "s") / seconds_in(self.unit)
        present = ~np.isnat(times)
        return seconds_since(self.origin, times, present, earliest(times, present)) / seconds_in(self.unit)
