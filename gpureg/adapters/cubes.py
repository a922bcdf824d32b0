"""`fit_xarray`: a regression along one dimension of a labelled array, at every other place."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..core import checks
from ..core.arrays import as_tensor, stays_float32
from ..core.extras import require
from ..inputs.labels import category_ranks, is_period
from ..results.tables import named_results, repeated
from .methods import fit_function

_SECONDS = {"s": 1, "m": 60, "h": 3600, "D": 86_400, "Y": 31_557_600}  # a year of 365.25 days
_LABELLED_OPTIONS = ("weights", "order", "ridge")


def fit_xarray(
    y: Any,
    x: Any = None,
    *,
    dim: Hashable,
    time_unit: str | None = None,
    method: str = "exact",
    **options: Any,
) -> Any:
    """Regress a DataArray along `dim`, once for each place on its other dimensions.

    Args:
        y: A DataArray. The result is lazy if any input is backed by Dask.
        x: The features, each broadcast against `y` by dimension name: a DataArray, the name of a
            coordinate, a list or dict of those, or a Dataset. None fits a trend on the coordinate `dim`.
        dim: The dimension that holds the rows.
        time_unit: For features that are times: "s", "m", "h", "D" or "Y" (365.25 days). Dates count
            from the earliest one.
        method: "exact", "sgd", "gd" or "rolling".
        options: Those of the method's own function. `weights`, `order` and `ridge` may be DataArrays,
            and the first two the names of coordinates.

    Returns:
        A Dataset over the other dimensions, with the variables of `Fit.to_frame`, and `time_unit`
        and `time_origin` in its `attrs`.

    >>> import gpureg, xarray as xr
    >>> y = xr.DataArray([[1, 3, 5], [5, 4, 3]], coords={"site": ["a", "b"], "year": [0, 1, 2]})
    >>> gpureg.fit_xarray(y, dim="year").coef_year.round(6).values.tolist()
    [2.0, -1.0]
    """
    xr = require("xarray", "xarray")
    if not isinstance(y, xr.DataArray):
        raise TypeError(f"y must be a DataArray, not {type(y).__name__}. From a Dataset, pass ds['name'].")
    if dim not in y.dims:
        raise ValueError(f"y has no dimension {dim!r}. Pass dim= as one of {y.dims}.")
    for name in {"groups", "offsets", "axis"} & set(options):
        raise TypeError(f"fit_xarray takes no {name}=. Its problems lie along the other dimensions of y.")
    features, attrs = _counted_in(time_unit, _features(xr, y, x, dim))
    labelled = _labelled_options(xr, options, y, dim)
    names = [str(name) for name in features]
    block = functools.partial(_fit_block, method=method, names=names, labelled=list(labelled))
    inputs = [y, *features.values(), *labelled.values()]
    if any(array.chunks is not None for array in inputs):
        inputs = [_whole_along(array, dim) for array in inputs]
    cores = [[dim] if dim in array.dims else [] for array in inputs]

    # A fit of no problems checks the options, and tells the names and types of the results.
    empty = [np.ones((0, 1)[: 1 + len(core)], array.dtype) for array, core in zip(inputs, cores, strict=True)]
    for name, column in zip(names, empty[1:], strict=False):
        as_tensor(column, f"The feature {name!r}")
    template = block(*empty, options=options | {"device": None})
    results = xr.apply_ufunc(
        lambda *arrays: tuple(block(*arrays, options=options).values()),
        *inputs,
        input_core_dims=cores,
        output_core_dims=[[dim] if method == "rolling" else []] * len(template),
        output_dtypes=[values.dtype for values in template.values()],
        dask="parallelized",
        dask_gufunc_kwargs={"allow_rechunk": True},
        keep_attrs="drop_conflicts",  # for the coordinates' sake
    )
    if method == "rolling":
        results = [array.transpose(*y.dims, ...) for array in results]
    variables = {name: array.drop_attrs(deep=False) for name, array in zip(template, results, strict=True)}
    return xr.Dataset(variables, attrs=attrs)


def _features(xr: Any, y: Any, x: Any, dim: Hashable) -> dict[Hashable, Any]:
    if isinstance(x, Mapping):
        names, given = list(x), list(x.values())
    else:
        given = [dim] if x is None else list(x) if isinstance(x, list | tuple) else [x]
        names = [one if isinstance(one, str) else getattr(one, "name", None) for one in given]
        names = [f"x{number}" if name is None else name for number, name in enumerate(names)]
    if twice := repeated(names):
        raise ValueError(
            f"Two features are called {twice[0]!r}. Name them in a dict: x={{'a': ..., 'b': ...}}."
        )
    features = {}
    for name, feature in zip(names, given, strict=True):
        feature = _coordinate(y, feature) if isinstance(feature, str) else feature
        features[name] = _along(xr, f"The feature {name!r}", feature, dim)
        if dim not in features[name].dims:
            raise ValueError(f"The feature {name!r} has dimensions {feature.dims}, without {dim!r}.")
    return features


def _coordinate(y: Any, name: str) -> Any:
    if name not in y.coords and name not in y.dims:
        raise ValueError(f"y has no coordinate {name!r}. It has {list(y.coords)}.")
    return y[name]


def _first_object(feature: Any) -> Any:
    """The first entry that is not missing, if the entries are Python objects."""
    entries = feature.values.flat if feature.dtype.kind == "O" else ()
    return next((entry for entry in entries if entry is not None and str(entry) not in ("nan", "NaT")), None)


def _without_periods(xr: Any, feature: Any) -> Any:
    """pandas' periods as the dates on which they start."""
    if not is_period(_first_object(feature)):
        return feature
    starts = require("pandas", "xarray").PeriodIndex(feature.values.ravel()).to_timestamp()
    return xr.DataArray(starts.to_numpy().reshape(feature.shape), feature.coords, feature.dims)


def _along(xr: Any, title: str, values: Any, dim: Hashable) -> Any:
    if isinstance(values, xr.DataArray):
        return _without_periods(xr, values)
    if np.ndim(values) != 1:
        raise TypeError(f"{title} must be a DataArray, or a 1-D array along {dim!r}.")
    return _without_periods(xr, xr.DataArray(getattr(values, "values", values), dims=[dim]))


def _labelled_options(xr: Any, options: dict[str, Any], y: Any, dim: Hashable) -> dict[str, Any]:
    """Take out of `options` those that vary from place to place."""
    for key in ("weights", "order"):
        if isinstance(options.get(key), str):
            options[key] = _coordinate(y, options[key])
    labelled = {key: options.pop(key) for key in _LABELLED_OPTIONS if np.ndim(options.get(key, 0)) > 0}
    for key, values in labelled.items():
        if key != "ridge":
            array = _along(xr, key, values, dim)
            if key == "order" and getattr(array.dtype, "ordered", False):
                column = require("pandas", "xarray").Categorical(array.values, dtype=array.dtype)
                array = xr.DataArray(category_ranks(column), array.coords, array.dims)
            labelled[key] = array if dim in array.dims else array.expand_dims({dim: y.sizes[dim]})
        elif dim in getattr(values, "dims", [dim]):
            raise TypeError(f"ridge must be a number, or a DataArray without the dimension {dim!r}.")
    return labelled


def _is_date(feature: Any) -> bool:
    """NumPy's dates, or objects such as those of a climate model's calendar."""
    return feature.dtype.kind == "M" or hasattr(_first_object(feature), "timetuple")


def _earliest(features: list[Any]) -> Any:
    """The first date that is not missing, or NaT."""
    known = [(feature.data, feature.notnull().data) for feature in features]
    firsts = [np.asarray(dates[present].min())[()] for dates, present in known if present.any()]
    return min(firsts, default=np.datetime64("NaT", "s"))


def _since(origin: Any, feature: Any) -> Any:
    if feature.dtype != object:
        return feature.copy(data=feature.data - origin)
    present = feature.notnull()
    elapsed = np.where(present, feature.values, origin) - origin
    return feature.copy(data=np.where(present, elapsed.astype("m8[us]"), np.timedelta64("NaT", "us")))


def _counted_in(
    unit: str | None, features: dict[Hashable, Any]
) -> tuple[dict[Hashable, Any], dict[str, str]]:
    """The features with times as numbers of `unit`, and the attributes that say so."""
    checks.choice("time_unit", unit, (None, *_SECONDS))
    dates = [name for name, feature in features.items() if _is_date(feature)]
    times = dates + [name for name, feature in features.items() if feature.dtype.kind == "m"]
    if unit is None:
        if times:
            raise ValueError(
                f"{times[0]!r} holds times, so its slope needs a unit. Pass time_unit='s', 'D' or 'Y'."
            )
        return features, {}
    if not times:
        raise ValueError("time_unit applies to dates and durations, and no feature holds any. Leave it out.")
    attrs, counted = {"time_unit": unit}, dict(features)
    if dates:
        origin = _earliest([features[name] for name in dates])
        attrs["time_origin"] = str(origin)
        counted |= {name: _since(origin, features[name]) for name in dates}
    for name in times:
        counted[name] = counted[name] / np.timedelta64(_SECONDS[unit], "s")
    return counted, attrs


def _whole_along(array: Any, dim: Hashable) -> Any:
    if len(array.chunksizes.get(dim, ())) <= 1:
        return array
    return array.chunk(dict.fromkeys(array.dims, "auto") | {dim: -1})


def _fit_block(
    y: np.ndarray,
    *arrays: np.ndarray,
    method: str,
    names: list[str],
    labelled: list[str],
    options: dict[str, Any],
) -> dict[str, np.ndarray]:
    """Arrays have their rows last, and broadcast. The features come first, then the labelled options."""
    columns, extras = arrays[: len(names)], dict(zip(labelled, arrays[len(names) :], strict=True))
    if stays_float32(columns) and np.result_type(*columns) == np.float64:  # y keeps the results wide
        y = y.astype(np.float64, copy=False) if y.dtype.kind == "f" else y
        columns = tuple(column.astype(np.float32, copy=False) for column in columns)
    shapes = [(*array.shape, 1) if key == "ridge" else array.shape for key, array in extras.items()]
    y = np.broadcast_to(y, np.broadcast_shapes(y.shape, *shapes, *(column.shape for column in columns)))
    if len(columns) > 1:
        X = np.stack(np.broadcast_arrays(*columns), -1)
    else:
        X = columns[0][..., None] if columns else np.empty((y.shape[-1], 0), np.float32)
    result = fit_function(method)(X[(None,) * (y.ndim + 1 - X.ndim)], y, **extras, **options)
    result._setup = result._setup._replace(names=tuple(names))
    return named_results(result)
