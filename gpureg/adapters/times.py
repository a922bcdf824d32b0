"""Dates and durations of a cube as numbers of a unit."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core.extras import require
from ..inputs import times
from ..inputs.labels import is_period

_DAYS_IN_YEAR = {"360_day": 360, "noleap": 365, "365_day": 365, "all_leap": 366, "366_day": 366}


def _first_object(feature: Any) -> Any:
    """The first entry that is not missing, if the entries are Python objects."""
    entries = feature.values.flat if feature.dtype == object else ()
    return next((entry for entry in entries if entry is not None and str(entry) not in ("nan", "NaT")), None)


def with_plain_dates(xr: Any, feature: Any) -> Any:
    """Periods as the dates on which they start, and zoned times as NumPy's, in UTC."""
    feature = feature.compute() if feature.dtype == object else feature
    example, pd = _first_object(feature), require("pandas", "xarray")
    index = feature.indexes.get(feature.name)
    if getattr(index, "tz", None) and feature.variable.identical(feature[feature.name].variable):
        dates = index.tz_convert(None)  # older xarray gives a zoned coordinate's values as integers
    elif is_period(example) or isinstance(feature.dtype, pd.PeriodDtype):
        dates = pd.PeriodIndex(feature.values.ravel()).to_timestamp()
    elif getattr(feature.dtype, "tz", None) or getattr(example, "tzinfo", None):
        dates = pd.to_datetime(np.ravel(feature.values), utc=True).tz_convert(None)
    else:
        return feature
    return xr.DataArray(dates.to_numpy().reshape(feature.shape), feature.coords, feature.dims)


def _is_date(feature: Any) -> bool:
    """NumPy's dates, or objects such as those of a climate model's calendar."""
    return feature.dtype.kind == "M" or hasattr(_first_object(feature), "timetuple")


def is_time(feature: Any) -> bool:
    return _is_date(feature) or feature.dtype.kind == "m"


def _days_in_year(arrays: list[Any]) -> float:
    """In the calendar of the first of `arrays` that holds dates."""
    calendar = next(
        (getattr(_first_object(array), "calendar", "") for array in arrays if _is_date(array)), ""
    )
    return _DAYS_IN_YEAR.get(calendar, 365.25)


def counted_in(
    unit: str | None, features: dict[Hashable, Any], coordinate: Any
) -> tuple[dict[Hashable, Any], dict[str, str]]:
    """The features with times as numbers of `unit`, and the attributes that say so.

    Durations take their calendar from the dates among the features, or else from `coordinate`.
    """
    dates = [name for name, feature in features.items() if _is_date(feature)]
    durations = [name for name, feature in features.items() if feature.dtype.kind == "m"]
    times.check_unit(unit, dates + durations)
    if unit is None:
        return features, {}
    length = times.seconds_in(unit, _days_in_year([*features.values(), coordinate]))
    attrs, counted = {"time_unit": unit}, dict(features)
    for name in durations:
        counted[name] = features[name] / np.timedelta64(1, "s") / length
    given = {name: (features[name].data, features[name].notnull().data) for name in dates}
    firsts = {name: times.earliest(*own) for name, own in given.items()}
    origin = times.origin_of(list(firsts.values()))
    for name, own in given.items():
        attrs["time_origin"] = "NaT" if origin is None else str(origin)
        counted[name] = features[name].copy(data=times.seconds_since(origin, *own, firsts[name]) / length)
    return counted, attrs
