"""Durations and dates as whole numbers, so that the edge of a window is exact."""

import datetime
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..inputs.labels import is_period

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "min": 60 * 10**9}
_NANOSECONDS |= {"h": 3600 * 10**9, "d": 86_400 * 10**9, "w": 7 * 86_400 * 10**9}
_NANOSECONDS |= {unit.upper(): _NANOSECONDS[unit] for unit in "hdw"}
_TERM = r"\s*(\d+\.?\d*)?\s*(min|[num]?s|[mhHdDwW])(?![a-zA-Z])"


class Duration(NamedTuple):
    nanoseconds: Fraction


def duration_of(name: str, value: Any) -> Duration | None:
    """An option that is text or a time delta. None for any other."""
    given = value.to_timedelta64() if hasattr(value, "to_timedelta64") else value  # pandas' has nanoseconds
    if isinstance(given, datetime.timedelta):
        given = f"{given // datetime.timedelta(microseconds=1)}us"  # NumPy would wrap a long one round
    if isinstance(given, np.timedelta64):
        unit, count = np.datetime_data(given.dtype)
        if unit in "YM":
            raise TypeError(
                f"{name} cannot be {value!r}: months and years differ in length. Pass a number of days."
            )
        given = f"{int(given.astype(np.int64)) * count}{unit}"
    if not isinstance(given, str):
        return None
    terms = re.findall(_TERM, given) if re.fullmatch(f"(?:{_TERM})+", given.strip()) else ()
    if total := sum(Fraction(count or 1) * _NANOSECONDS[unit] for count, unit in terms):
        return Duration(Fraction(total))
    raise ValueError(
        f"{name} must be a number of rows, or a positive duration such as '365D', '12h' or '30min', not "
        f"{value!r}. Months and years differ in length: pass a number of days."
    )


def ticks_of(labels: Array) -> tuple[np.ndarray, int]:
    """Sorted dates or durations as int64 ticks since the first, and the nanoseconds in a tick."""
    if not len(labels):
        return np.zeros(0, np.int64), 1
    if is_period(labels[0]):
        labels = np.array([period.start_time.to_datetime64() for period in labels])
    elif hasattr(labels[0], "timetuple"):
        # Python subtracts two times of one zone by their clocks, which may have been put forward.
        times = [time.astimezone(datetime.UTC) if getattr(time, "tzinfo", None) else time for time in labels]
        labels = np.array([time - times[0] for time in times], "m8[us]")
    elif isinstance(labels[0], datetime.timedelta):
        labels = labels.astype("m8[us]")
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "Mm":
        raise TypeError(
            f"A window or halflife that is a duration needs dates in order=, not values like {labels[0]!r}. "
            "Convert them to dates, or pass a number of rows."
        )
    if np.datetime_data(labels.dtype)[0] not in _NANOSECONDS:
        labels = labels.astype(
            f"{labels.dtype.kind}8[{'D' if np.datetime_data(labels.dtype)[0] in 'YM' else 'ns'}]"
        )
    (unit, count), counts = np.datetime_data(labels.dtype), labels.view(np.int64)
    ticks = (counts - counts[0]).view(np.uint64)  # unsigned, the difference of any two dates fits
    step = max(1, int(np.gcd.reduce(ticks)))
    if int(ticks[-1]) // step >= 2**63:
        raise ValueError("order spans more than 292 years of nanoseconds. Convert it to microseconds.")
    return (ticks // np.uint64(step)).view(np.int64), _NANOSECONDS[unit] * count * step
