"""Checks of scalar options, with errors that give the remedy."""

import datetime
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np


def choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _refuse_duration(name: str, value: Any) -> None:
    """NumPy counts its durations among the integers."""
    if isinstance(value, np.timedelta64 | datetime.timedelta):
        raise TypeError(
            f"{name} must be a plain number, not the duration {value!r}. Only window and halflife may be."
        )


def whole_number(name: str, value: Any, least: float = -math.inf) -> int:
    _refuse_duration(name, value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> float:
    """A positive number under `below`, or zero if that is allowed."""
    _refuse_duration(name, value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not (0 < float(value) < below or (zero and value == 0)):
        upper = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be {'at least' if zero else 'above'} 0 and {upper}, not {value}.")
    return float(value)
