"""The stored kinds of pandas, xarray, Polars and Arrow. Each library is imported when a file needs it."""

import io
from operator import attrgetter
from typing import Any

import numpy as np

from .stored_kinds import Kind, library


def _pandas() -> Any:
    return library("pandas")


def _values(column: Any) -> Any:
    """Of an index or a series: a NumPy array, or one of pandas' own."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _index_parts(index: Any) -> tuple[Any, ...]:
    step = index.freqstr if index.dtype.kind in "Mm" and hasattr(index, "freqstr") else None
    try:  # a name does not tell every frequency, such as business days with holidays
        is_named = step and _pandas().tseries.frequencies.to_offset(step) == index.freq
    except ValueError:
        is_named = False
    return _values(index), index.name, step if is_named else None


def _index(values: Any, name: Any, step: str | None) -> Any:
    index = _pandas().Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    return index if step is None else type(index)(index, freq=step)


def _frame(index: Any, names: Any, *columns: Any) -> Any:
    pd = _pandas()
    series = {place: pd.Series(values, dtype=values.dtype) for place, values in enumerate(columns)}
    return pd.DataFrame(series, range(len(index))).set_axis(index).set_axis(names, axis=1)


def _zoned(times: Any, zone: Any) -> Any:
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone)


def _nullable(values: np.ndarray, missing: np.ndarray) -> Any:
    arrays = _pandas().arrays
    own = {"b": arrays.BooleanArray, "f": arrays.FloatingArray}.get(values.dtype.kind, arrays.IntegerArray)
    return own(values, missing)


def _text(values: np.ndarray, storage: str, has_na: bool) -> Any:
    pd = _pandas()
    return pd.array(values, pd.StringDtype(storage) if has_na else pd.StringDtype(storage, np.nan))


def _arrow_parts(table: Any) -> tuple[np.ndarray]:
    pa = library("pyarrow")
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return (np.frombuffer(sink.getvalue(), np.uint8),)


def _arrow(stream: np.ndarray) -> Any:
    table = library("pyarrow").ipc.open_stream(stream.tobytes()).read_all()
    table.validate(full=True)  # Arrow trusts the offsets in a stream
    return table


def _polars_parts(column: Any) -> tuple[str, Any]:
    if column.dtype == library("polars").Object:  # Polars would write their addresses
        return column.name, column.to_list()
    return column.name, np.frombuffer(column.to_frame().write_ipc_stream(None).getvalue(), np.uint8)


def _polars(name: str, values: Any) -> Any:
    pl = library("polars")
    if isinstance(values, list):
        return pl.Series(name, values, pl.Object)
    return pl.read_ipc_stream(io.BytesIO(values.tobytes())).to_series()


FRAME_KINDS = {
    "pandas.NA": Kind("pandas.NAType", lambda _: (), lambda: _pandas().NA),
    "pandas.NaT": Kind("pandas.NaTType", lambda _: (), lambda: _pandas().NaT),
    "pandas.timestamp": Kind(
        "pandas.Timestamp", attrgetter("asm8", "tz"), lambda utc, zone: _zoned(_pandas().Timestamp(utc), zone)
    ),
    "pandas.timedelta": Kind(
        "pandas.Timedelta", lambda span: (span.asm8,), lambda span: _pandas().Timedelta(span)
    ),
    "pandas.period": Kind(
        "pandas.Period",
        attrgetter("ordinal", "freqstr"),
        lambda ordinal, step: _pandas().Period(ordinal=ordinal, freq=step),
    ),
    "pandas.interval": Kind(
        "pandas.Interval", attrgetter("left", "right", "closed"), lambda *parts: _pandas().Interval(*parts)
    ),
    "pandas.times": Kind(
        "pandas.DatetimeArray",
        lambda times: (times.to_numpy(f"M8[{times.unit}]"), times.tz),
        lambda utc, zone: _zoned(_pandas().array(utc), zone),
    ),
    "pandas.periods": Kind(
        "pandas.PeriodArray",
        attrgetter("asi8", "freqstr"),
        lambda ordinals, step: _pandas().arrays.PeriodArray(ordinals, _pandas().PeriodDtype(step)),
    ),
    "pandas.intervals": Kind(
        "pandas.IntervalArray",
        attrgetter("left", "right", "closed"),
        lambda *parts: _pandas().arrays.IntervalArray.from_arrays(*parts),
    ),
    "pandas.categorical": Kind(
        "pandas.Categorical",
        attrgetter("codes", "categories", "ordered"),
        lambda *parts: _pandas().Categorical.from_codes(*parts),
    ),
    "pandas.nullable": Kind(
        "pandas.BooleanArray pandas.FloatingArray pandas.IntegerArray",
        lambda values: (values.to_numpy(values.dtype.numpy_dtype, na_value=False), values.isna()),
        _nullable,
    ),
    "pandas.text": Kind(
        "pandas.StringArray pandas.ArrowStringArray",
        lambda text: (
            text.to_numpy(object, na_value=None),
            text.dtype.storage,
            text.dtype.na_value is _pandas().NA,
        ),
        _text,
    ),
    "pandas.arrow": Kind(
        "pandas.ArrowExtensionArray",
        lambda values: (library("pyarrow").table({"values": values.__arrow_array__()}),),
        lambda table: _pandas().arrays.ArrowExtensionArray(table[0]),
    ),
    "pandas.index": Kind(
        "pandas.Index pandas.CategoricalIndex pandas.DatetimeIndex pandas.IntervalIndex pandas.PeriodIndex "
        "pandas.TimedeltaIndex",
        _index_parts,
        _index,
    ),
    "pandas.range": Kind(
        "pandas.RangeIndex",
        attrgetter("name", "start", "stop", "step"),
        lambda name, *ends: _pandas().RangeIndex(*ends, name=name),
    ),
    "pandas.levels": Kind(
        "pandas.MultiIndex",
        lambda index: (list(index.levels), list(index.codes), list(index.names)),
        lambda levels, codes, names: _pandas().MultiIndex(levels, codes, names=names),
    ),
    "pandas.frame": Kind(
        "pandas.DataFrame",
        lambda frame: (frame.index, frame.columns, *(_values(column) for _, column in frame.items())),
        _frame,
    ),
    "xarray.cftimes": Kind(
        "xarray.CFTimeIndex",
        attrgetter("values", "name"),
        lambda times, name: library("xarray").CFTimeIndex(times, name=name),
    ),
    "arrow.table": Kind("pyarrow.Table", _arrow_parts, _arrow),
    "polars.series": Kind("polars.Series", _polars_parts, _polars),
    "polars.frame": Kind(
        "polars.DataFrame",
        lambda frame: frame.get_columns(),
        lambda *columns: library("polars").DataFrame(list(columns)),
    ),
}
