"""The features and the labelled options of `fit_xarray`, as DataArrays."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from ..core import checks
from ..core.arrays import as_tensor
from ..core.backends import CPU
from ..core.columns import as_array, is_frame, library_of, native, unmasked
from ..core.extras import require
from ..inputs.axes import axes_of, shared_axes
from ..inputs.frames import repeated
from ..inputs.labelling import Labelling, for_each_problem
from ..inputs.labels import category_ranks
from ..inputs.row_labels import ways_of
from ..kernels.rules import MAX_FEATURES
from .times import counted_in, is_time, with_plain_dates

WAYS = ("clusters", "clusters[1]")
_LIKE_Y = ("weights", "exposure", "order", "folds", *WAYS)
PER_PLACE = ("ridge", "lasso", "sum_to")


def features_of(
    xr: Any, y: Any, x: Any, dim: Hashable, time_unit: str | None, degree: int, harmonics: int
) -> tuple[dict[Hashable, Any], dict[str, str]]:
    """The features as numbers, by name; and the attributes that say how times were counted."""
    degree, harmonics = (
        checks.whole_number("degree", degree, 0),
        checks.whole_number("harmonics", harmonics, 0),
    )
    if degree + 2 * harmonics > MAX_FEATURES:
        raise ValueError(
            f"degree and harmonics make more than {MAX_FEATURES:,} features, which is the limit."
        )
    given = _features(y, x) if x is not None else {dim: y[dim]} if degree else {}
    if degree > 1 and dim not in given:
        given[dim] = y[dim]
    features = _along_rows(xr, "The feature", given, y, dim)
    seasons: dict[Hashable, Any] = {}
    attrs: dict[str, str] = {}
    if harmonics:
        coordinate = _along(xr, "The coordinate", y[dim], dim)
        if not is_time(coordinate):
            raise ValueError(
                f"harmonics are yearly, so the coordinate {dim!r} must hold dates or durations, not "
                f"{coordinate.dtype}. For another period, pass its sine and cosine as x."
            )
        years, attrs = counted_in("Y", features | {None: coordinate}, y[dim])
        del attrs["time_unit"]
        for k in range(1, harmonics + 1):
            turns = k * years[None]
            for function in (np.sin, np.cos):
                wave = function(2 * np.pi * (turns % 1))
                # A wave that is zero at every row must not leave its rounding to be fitted.
                seasons[f"{function.__name__}{k}"] = wave.where(~(abs(wave) < abs(turns) * 2.0**-46), 0.0)
    if not harmonics or any(map(is_time, features.values())):
        features, own = counted_in(time_unit, features, y[dim])
        attrs = own | attrs
    for name, feature in features.items():
        as_tensor(np.empty(0, feature.dtype), f"The feature {name!r}")  # which refuses all but numbers
    powers = {f"{dim}{k}": features[dim].astype(np.float64) ** k for k in range(2, degree + 1)}
    if twice := repeated([*features, *powers, *seasons]):
        raise ValueError(f"degree or harmonics adds a feature {twice[0]!r}, and x has one too. Rename yours.")
    return features | powers | seasons, attrs


def _along_rows(xr: Any, role: str, given: dict[Hashable, Any], y: Any, dim: Hashable) -> dict[Hashable, Any]:
    titles = {name: f"{role} {name!r}" for name in given}
    _check_labels({"y": y} | {titles[name]: given[name] for name in given}, dim)
    features = {name: _along(xr, titles[name], feature, dim) for name, feature in given.items()}
    for name, feature in features.items():
        if dim not in feature.dims:
            raise ValueError(f"{titles[name]} has dimensions {feature.dims}, without {dim!r}.")
    return features


def covariates_of(xr: Any, y: Any, given: Any, dim: Hashable) -> Any:
    """(n, c), from such an array or DataArray, or from what `x` may be."""
    if isinstance(given, str | list | tuple | Mapping):
        columns = _along_rows(xr, "The covariate", _features(y, given), y, dim)
        columns, _ = counted_in("Y" if any(map(is_time, columns.values())) else None, columns, y[dim])
        if all(column.ndim == 1 for column in columns.values()):
            return require("pandas", "xarray").DataFrame(
                {k: own.values for k, own in enumerate(columns.values())}, range(y.sizes[dim])
            )
    else:
        _check_labels(
            {"y": y, "covariates": given.iloc[:, 0] if is_frame(given) and hasattr(given, "iloc") else given},
            dim,
        )
        if not isinstance(given, xr.DataArray):
            return given
        if set(given.dims) & set(y.dims) == {dim}:
            return given.transpose(dim, ...).values
    raise ValueError(
        f"covariates are shared by all the problems, so of y's dimensions they must have {dim!r} "
        "alone. Put others in x."
    )


def _features(y: Any, x: Any) -> dict[Hashable, Any]:
    if isinstance(x, Mapping):
        names, given = list(x), list(x.values())
    else:
        given = list(x) if isinstance(x, list | tuple) else [x]
        names = [one if isinstance(one, str) else getattr(one, "name", None) for one in given]
        names = [f"x{number}" if name is None else name for number, name in enumerate(names)]
    if twice := repeated(names):
        raise ValueError(
            f"Two features are called {twice[0]!r}. Name them in a dict: x={{'a': ..., 'b': ...}}."
        )
    return {
        name: _coordinate(y, one) if isinstance(one, str) else one
        for name, one in zip(names, given, strict=True)
    }


def _coordinate(y: Any, name: str) -> Any:
    if name not in y.coords and name not in y.dims:
        raise ValueError(f"y has no coordinate {name!r}. It has {list(y.coords)}.")
    return y[name]


def _along(xr: Any, title: str, values: Any, dim: Hashable) -> Any:
    if not isinstance(values, xr.DataArray):
        if np.ndim(values) != 1:
            raise TypeError(f"{title} must be a DataArray, or a 1-D array along {dim!r}.")
        column = native(values)
        kind = getattr(getattr(column, "dtype", None), "kind", "")
        if library_of(column) == "pandas" and kind in ("M", "m"):
            column = column.to_numpy()  # Arrow's times as NumPy's, and zoned ones as objects
        elif library_of(column) in ("polars", "pyarrow") and np.asarray(column).dtype.kind == "f":
            column = unmasked(as_array(column, title))
        values = xr.DataArray(getattr(column, "values", column), dims=[dim])
    return readable(xr, title, with_plain_dates(xr, values))


def readable(xr: Any, title: str, array: Any) -> Any:
    """pandas' nullable numbers as NumPy's. Integers with gaps become Python's, which keep their digits."""
    if library_of(array.dtype) != "pandas" or getattr(array.dtype, "kind", "") not in ("b", "i", "u", "f"):
        return array
    return xr.DataArray(unmasked(as_array(array, title)), array.coords, array.dims, array.name)


def _check_labels(inputs: dict[str, Any], rows: Hashable) -> None:
    """The rule of `axes.py`, with axes that meet by name. A pandas series lies along `rows`."""
    axes = {name: axes_of(array) for name, array in inputs.items()}
    for dim in {axis.dim for own in axes.values() for axis in own}:
        along = {
            name: [axis for axis in own if (rows if axis.dim is None else axis.dim) == dim]
            for name, own in axes.items()
        }
        shared_axes({name: tuple(own[:1]) for name, own in along.items()})


def _by_label(values: Any, name: str, y: Any) -> Any:
    """An option for each of y's places, whatever the order of its own coordinates."""
    for place, axis in enumerate(axes_of(values)):
        if axis.labels is not None and axis.dim in y.indexes:
            own = torch.arange(values.shape[place], device=CPU)
            labelling = Labelling(batch=axes_of(y[axis.dim]))
            order = for_each_problem(own, (axis,), name, labelling, None)
            values = values.isel({axis.dim: order.numpy()}).drop_vars(axis.dim)
    return values


def labelled_options(
    xr: Any, options: dict[str, Any], y: Any, dim: Hashable, has_grid: bool
) -> dict[str, Any]:
    """Take out of `options` those that vary from place to place."""
    clusters = options.pop("clusters", None)
    is_listed = isinstance(clusters, list | tuple) and len(clusters) <= 2 and y.sizes[dim] > 2
    ways = tuple(clusters) if is_listed else (clusters,) if isinstance(clusters, str) else ways_of(clusters)
    options |= dict(zip(WAYS, ways, strict=False))
    _check_labels({"y": y} | {key: options.get(key) for key in _LIKE_Y}, dim)
    for key in _LIKE_Y:
        if isinstance(options.get(key), str) and (key, options[key]) != ("folds", "loo"):
            options[key] = _coordinate(y, options[key])
    labelled = {
        key: options.pop(key)
        for key in (*_LIKE_Y, *PER_PLACE[2 * has_grid :])
        if np.ndim(options.get(key, 0)) > 0
    }
    for key, values in labelled.items():
        if key in _LIKE_Y:
            array = _along(xr, key, values, dim)
            if key == "order" and getattr(array.dtype, "ordered", False):
                column = require("pandas", "xarray").Categorical(array.values, dtype=array.dtype)
                array = xr.DataArray(category_ranks(column), array.coords, array.dims)
            labelled[key] = array if dim in array.dims else array.expand_dims({dim: y.sizes[dim]})
        elif dim in getattr(values, "dims", [dim]):
            raise TypeError(f"{key} must be a number, or a DataArray without the dimension {dim!r}.")
        else:
            labelled[key] = _by_label(values, key, y)
    return labelled
