"""The kinds of value that a file may hold, each as a way to take it apart and a way to build it again.

A kind's name and the order of its parts belong to the stored format. This file has those of Python,
torch and cftime.
"""

import datetime
import decimal
import functools
import uuid
import zoneinfo
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import on_host, unexpanded
from .extras import require


class Kind(NamedTuple):
    types: str  # as `type_name` gives them, with spaces between; or a whole library
    parts: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any]


def type_name(cls: type) -> str:
    """Such as "pandas.Period". Names tell a type without importing its library."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


@functools.cache
def library(name: str) -> Any:
    return require(name, "test")


_DTYPES = {
    str(dtype): dtype
    for dtype in (
        *(torch.bool, torch.bfloat16, torch.float16, torch.float32, torch.float64),
        *(torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    )
}
_DAY, _CLOCK = ("year", "month", "day"), ("hour", "minute", "second", "microsecond")
_DAY_AND_CLOCK = attrgetter(*_DAY, *_CLOCK)


def _tensor(values: np.ndarray, dtype: str, *shape: int) -> Tensor:
    return torch.from_numpy(values).to(_DTYPES[dtype]).contiguous().expand(shape)


def _zone_parts(zone: Any) -> tuple[Any, ...]:
    """Its key in the time zone database, or else its fixed offset and that offset's name."""
    if key := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo's, pytz's
        return key, None, None
    if (offset := zone.utcoffset(None)) is None:
        raise TypeError(
            f"The time zone {zone!r}, a {type_name(type(zone))}, cannot be saved. "
            "Convert the times to a zoneinfo.ZoneInfo(key), and fit again."
        )
    name = zone.tzname(None)
    return None, offset, None if name == datetime.timezone(offset).tzname(None) else name


def _zone(key: str | None, offset: datetime.timedelta, name: str | None) -> datetime.tzinfo:
    if key is None:
        return datetime.timezone(offset) if name is None else datetime.timezone(offset, name)
    try:
        return zoneinfo.ZoneInfo(key)
    except zoneinfo.ZoneInfoNotFoundError as error:
        raise ImportError(f"This machine lacks the time zone {key!r}. Run pip install -U tzdata.") from error


def _datetime_parts(time: Any) -> tuple[Any, ...]:
    if hasattr(time.tzinfo, "localize"):  # pytz tells a repeated hour by the zone, and zoneinfo by `fold`
        time = time.astimezone(_zone(*_zone_parts(time.tzinfo)))
    return time.fold, *_DAY_AND_CLOCK(time), time.tzinfo


def _cftime_kind(name: str) -> Kind:
    def build(calendar: str, has_year_zero: bool, *fields: int) -> Any:
        return getattr(library("cftime"), name)(*fields, calendar=calendar, has_year_zero=has_year_zero)

    return Kind(f"cftime.{name}", attrgetter("calendar", "has_year_zero", *_DAY, *_CLOCK), build)


_CALENDARS = ("360Day", "AllLeap", "Gregorian", "Julian", "NoLeap", "ProlepticGregorian")

BASIC_KINDS = {
    "tuple": Kind("builtins.tuple torch.Size", tuple, lambda *items: items),
    "list": Kind("builtins.list", lambda items: items, lambda *items: list(items)),
    "dict": Kind(
        "builtins.dict",
        lambda entries: (list(entries), list(entries.values())),
        lambda keys, values: dict(zip(keys, values, strict=True)),
    ),
    "float": Kind("builtins.float", lambda number: (number.hex(),), float.fromhex),  # JSON has no NaN
    "bytes": Kind("builtins.bytes", lambda text: (text.hex(),), bytes.fromhex),
    "numpy.str": Kind("numpy.str_", lambda text: (str(text),), np.str_),
    "numpy.bytes": Kind("numpy.bytes_", lambda text: (bytes(text),), np.bytes_),
    "decimal": Kind("decimal.Decimal", lambda number: (str(number),), decimal.Decimal),
    "uuid": Kind("uuid.UUID", lambda value: (value.hex,), uuid.UUID),
    "date": Kind("datetime.date", attrgetter(*_DAY), datetime.date),
    "time": Kind(
        "datetime.time",
        attrgetter("fold", *_CLOCK, "tzinfo"),
        lambda fold, *fields: datetime.time(*fields, fold=fold),
    ),
    "datetime": Kind(
        "datetime.datetime", _datetime_parts, lambda fold, *fields: datetime.datetime(*fields, fold=fold)
    ),
    "timedelta": Kind(
        "datetime.timedelta", attrgetter("days", "seconds", "microseconds"), datetime.timedelta
    ),
    "zone": Kind(
        "zoneinfo.ZoneInfo datetime.timezone dateutil.tzutc dateutil.tzoffset pytz", _zone_parts, _zone
    ),
    "tensor": Kind(
        "torch.Tensor",
        lambda tensor: (on_host(unexpanded(tensor)), str(tensor.dtype), *tensor.shape),
        _tensor,
    ),
    "dtype": Kind("torch.dtype", lambda dtype: (str(dtype),), _DTYPES.__getitem__),
    "device": Kind("torch.device", lambda _: (), lambda: torch.device("cpu")),
    "cftime.datetime": _cftime_kind("datetime"),
    **{f"cftime.{name}": _cftime_kind(f"Datetime{name}") for name in _CALENDARS},
}
