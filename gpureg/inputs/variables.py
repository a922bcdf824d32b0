"""A frame's columns as what a model reads: numbers, times or categories."""

import datetime
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..core.columns import column_values, filled, library_of, plain_values
from . import times
from .frames import NamedColumns
from .labels import Coded, encode_keys, is_period, objects
from .lookup import as_time, match_groups

_MISSING = ("nan", "NaT", "<NA>")
NUMBERS, CATEGORIES = "numbers", "categories"
_DURATIONS, _DATES, _ZONED = "durations", "dates without a time zone", "dates with a time zone"


def _times_of_objects(column: Any) -> tuple[str, np.ndarray] | None:
    """Python's dates and durations, and pandas' periods as the dates on which they start."""
    example = next((value for value in column if value is not None and str(value) not in _MISSING), None)
    if not (is_period(example) or isinstance(example, datetime.date | datetime.timedelta)):
        return None
    coded, is_duration = encode_keys(column), isinstance(example, datetime.timedelta)
    labels = [label.start_time if is_period(label) else label for label in objects(coded.labels)]
    if is_duration:
        return _DURATIONS, np.array([*labels, "NaT"], "m8[us]")[coded.codes]
    kind = _ZONED if getattr(example, "tzinfo", None) else _DATES
    return kind, np.array([*map(as_time, labels), "NaT"], "M8[us]")[coded.codes]


def _read(column: Any, title: str) -> tuple[str, Any]:
    """The kind of a column, and its values unless it holds categories."""
    if (values := plain_values(column)) is not None:
        return NUMBERS, values
    import narwhals as nw

    series = nw.from_native(column, series_only=True)
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum, nw.Binary):
        return CATEGORIES, None
    if dtype.is_nested():
        raise TypeError(f"{title} is of type {dtype}, not numbers. Give each of its parts a column.")
    if dtype == nw.Duration:
        return _DURATIONS, np.asarray(series.to_numpy(), f"m8[{getattr(dtype, 'time_unit', 'us')}]")
    if dtype in (nw.Date, nw.Datetime):
        if zone := getattr(dtype, "time_zone", None):
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        series = series.cast(nw.Datetime("ms")) if dtype == nw.Date else series
        return _ZONED if zone else _DATES, np.asarray(series.to_numpy(), f"M8[{series.dtype.time_unit}]")
    if dtype in (nw.Object, nw.Unknown) and library_of(column) == "pandas":
        if timed := _times_of_objects(column):
            return timed
        types = set(map(type, column.dropna()))
        if types and any(all(issubclass(own, text) for own in types) for text in (str, bytes)):
            return CATEGORIES, None
    return NUMBERS, column_values(series, title)


def _own_order(column: Any) -> Any:
    """The categories of a column that lists them, or None. Polars' Categorical sorts as text does."""
    library, dtype = library_of(column), getattr(column, "dtype", None)
    if library == "pandas" and hasattr(dtype, "pyarrow_dtype"):
        return _own_order(column.array.__arrow_array__())
    if library == "pyarrow":
        return column.combine_chunks().dictionary if hasattr(column.type, "index_type") else None
    return dtype.categories if type(dtype).__name__ in ("CategoricalDtype", "Enum") else None  # type: ignore[union-attr]


class Variables:
    """Each column is converted once, when it is first asked for."""

    def __init__(self, columns: NamedColumns, n_rows: int, clock: times.Clock | None = None) -> None:
        self.columns, self.n_rows, self.clock = columns, n_rows, clock
        self._values: dict[Hashable, tuple[str, Any]] = {}
        self._coded: dict[Hashable, Coded] = {}

    def _read(self, name: Hashable) -> tuple[str, Any]:
        if name not in self._values:
            self._values[name] = _read(self.columns[name], f"Column {name!r}")
        return self._values[name]

    def kind(self, name: Hashable) -> str:
        return self._read(name)[0]

    def set_clock(self, unit: str | None, names: Sequence[Hashable]) -> None:
        """Count the times among these columns in `unit`, from the earliest date in any."""
        timed = [name for name in dict.fromkeys(names) if self.kind(name) not in (NUMBERS, CATEGORIES)]
        if unit is not None or timed:
            times.check_unit(unit, timed)
            dates = [self._read(name)[1] for name in timed if self.kind(name) != _DURATIONS]
            origin = times.origin_of([times.earliest(own, ~np.isnat(own)) for own in dates])
            self.clock = times.Clock(str(unit), origin, tuple((name, self.kind(name)) for name in timed))

    def numbers(self, name: Hashable) -> np.ndarray:
        """As `as_array` gives them."""
        kind, values = self._read(name)
        wanted = NUMBERS if self.clock is None else dict(self.clock.kinds).get(name, NUMBERS)
        if kind == wanted:
            return values if self.clock is None or kind == NUMBERS else self.clock.counted(values)
        if self.is_missing(name).all():  # a column of nulls may have any type
            return np.full(self.n_rows, np.nan)
        raise TypeError(f"Column {name!r} holds {kind}, not {wanted}. Convert it to those.")

    def coded(self, name: Hashable) -> Coded:
        if name not in self._coded:
            self._coded[name] = encode_keys(self.columns[name])
        return self._coded[name]

    def level_order(self, name: Hashable) -> np.ndarray:
        """The positions of a column's labels, in its own order or else sorted."""
        coded, own = self.coded(name), _own_order(self.columns[name])
        if own is None or not len(coded.labels):
            return np.arange(len(coded.labels))
        places = match_groups(coded.labels, coded.keys, own).numpy()
        return places[places >= 0]

    def is_missing(self, name: Hashable) -> np.ndarray:
        kind, values = self._read(name)
        if kind == CATEGORIES:
            return self.coded(name).codes < self.coded(name).base
        return np.isnan(filled(values) if kind == NUMBERS else values)

    def operand(self, name: str, rows: np.ndarray | slice) -> np.ndarray:
        """Some rows that are not missing, as an expression takes them: bool, int64, float64 or objects."""
        if self.kind(name) == CATEGORIES:
            coded = self.coded(name)
            return objects(coded.labels)[coded.codes[rows] - coded.base]
        values = np.asarray(self.numbers(name))[rows]
        if values.dtype.kind in "iu" and int(values.max(initial=0)) < 2**63:
            return values.astype(np.int64, copy=False)
        return values if values.dtype == bool else np.asarray(values, np.float64)
