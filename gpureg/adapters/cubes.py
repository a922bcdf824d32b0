"""`fit_xarray`: a regression along one dimension of a labelled array, at every other place."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from ..core.arrays import as_tensor
from ..core.backends import CPU
from ..core.columns import as_array, library_of, native, unmasked
from ..core.extras import require
from ..core.tracing import untraced
from ..inputs.axes import axes_of, shared_axes
from ..inputs.frames import repeated
from ..inputs.labelling import Labelling, for_each_problem
from ..inputs.labels import category_ranks
from ..inputs.numbers import Numbers, of_columns, read
from ..results.tables import named_results
from ..rolling.solver import Sliding
from .methods import fit_function
from .times import counted_in, with_plain_dates

_LABELLED_OPTIONS = ("weights", "order", "ridge")


@untraced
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
        time_unit: For features that are times: "s", "m", "h", "D" or "Y", which is 365.25 days or a
            model calendar's own year. Dates count from the earliest one.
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
    for key in {"groups", "offsets", "axis"} & set(options):
        raise TypeError(f"fit_xarray takes no {key}=. Its problems lie along the other dimensions of y.")
    y, given = _readable(xr, "y", y), _features(y, x, dim)
    titles = {name: f"The feature {name!r}" for name in given}
    beside = {key: options.get(key) for key in ("weights", "order")}
    _check_labels({"y": y} | {titles[name]: given[name] for name in given} | beside, dim)
    features = {name: _along(xr, titles[name], feature, dim) for name, feature in given.items()}
    for name, feature in features.items():
        if dim not in feature.dims:
            raise ValueError(f"{titles[name]} has dimensions {feature.dims}, without {dim!r}.")
    features, attrs = counted_in(time_unit, features, y[dim])
    is_dated = method == "rolling" and Sliding.of(options.get("window"), options.get("halflife")).is_dated
    if is_dated and options.get("order") is None:
        options["order"] = y[dim]
    labelled = _labelled_options(xr, options, y, dim)
    for name, feature in features.items():
        as_tensor(np.empty(0, feature.dtype), titles[name])  # which refuses all but numbers
    names = tuple(map(str, features))
    block = functools.partial(
        _fit_block, method=method, names=names, labelled=list(labelled), options=options
    )
    inputs, rolls = [y, *features.values(), *labelled.values()], method == "rolling"
    like, results = _results(xr, block, inputs, dim, [dim] if rolls else [])
    dataset = xr.Dataset({name: (like.dims, own) for name, own in results.items()}, like.coords, attrs)
    return dataset.transpose(*y.dims, ...) if rolls else dataset


def _results(
    xr: Any, block: Any, inputs: list[Any], dim: Hashable, core: list[Hashable]
) -> tuple[Any, dict[str, Any]]:
    """A DataArray with the dimensions and coordinates of the results, and each one's NumPy or Dask array."""
    cores = [[dim] if dim in array.dims else [] for array in inputs]
    # The attributes are kept for the coordinates' sake.
    apply = functools.partial(xr.apply_ufunc, input_core_dims=cores, keep_attrs="drop_conflicts")
    if all(array.chunks is None for array in inputs):
        results: dict[str, np.ndarray] = {}

        def fit(*arrays: np.ndarray) -> np.ndarray:
            results.update(block(*arrays))
            return results["status"]

        return apply(fit, *inputs, output_core_dims=[core]), results
    # A fit of no problems checks the options, and tells the names and types of the results.
    empty = [np.ones((0, 1)[: 1 + (dim in array.dims)], array.dtype) for array in inputs]
    template = block(*empty, options=block.keywords["options"] | {"device": None})
    arrays = apply(
        lambda *arrays: tuple(block(*arrays).values()),
        *(_whole_along(array, dim) for array in inputs),
        output_core_dims=[core] * len(template),
        output_dtypes=[values.dtype for values in template.values()],
        dask="parallelized",
        dask_gufunc_kwargs={"allow_rechunk": True},
    )
    return arrays[0], {name: array.data for name, array in zip(template, arrays, strict=True)}


def _features(y: Any, x: Any, dim: Hashable) -> dict[Hashable, Any]:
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
    return _readable(xr, title, with_plain_dates(xr, values))


def _readable(xr: Any, title: str, array: Any) -> Any:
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


def _by_label(ridge: Any, y: Any) -> Any:
    """A penalty for each of y's places, whatever the order of its own coordinates."""
    for place, axis in enumerate(axes_of(ridge)):
        if axis.labels is not None and axis.dim in y.indexes:
            own = torch.arange(ridge.shape[place], device=CPU)
            labelling = Labelling(batch=axes_of(y[axis.dim]))
            order = for_each_problem(own, (axis,), "ridge", labelling, None)
            ridge = ridge.isel({axis.dim: order.numpy()}).drop_vars(axis.dim)
    return ridge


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
        else:
            labelled[key] = _by_label(values, y)
    return labelled


def _whole_along(array: Any, dim: Hashable) -> Any:
    if len(array.chunksizes.get(dim, ())) <= 1:
        return array
    return array.chunk(dict.fromkeys(array.dims, "auto") | {dim: -1})


def _fit_block(
    y: np.ndarray,
    *arrays: np.ndarray,
    method: str,
    names: tuple[str, ...],
    labelled: list[str],
    options: dict[str, Any],
) -> dict[str, np.ndarray]:
    """Arrays have their rows last, and broadcast. The features come first, then the labelled options."""
    columns, extras = arrays[: len(names)], dict(zip(labelled, arrays[len(names) :], strict=True))
    shapes = [(*array.shape, 1) if key == "ridge" else array.shape for key, array in extras.items()]
    y = np.broadcast_to(y, np.broadcast_shapes(y.shape, *shapes, *(column.shape for column in columns)))
    result = fit_function(method)(_design(columns, y.shape)._replace(names=names), y, **extras, **options)
    return named_results(result.with_setup(names=names))


def _design(columns: tuple[np.ndarray, ...], like: tuple[int, ...]) -> Numbers:
    """X, with as many leading axes as a y of shape `like`."""
    shape = np.broadcast_shapes((1,) * (len(like) - 1) + like[-1:], *(column.shape for column in columns))
    if len(columns) == 1:
        return read(columns[0].reshape(*shape, 1), "x")
    if any(column.dtype == np.float32 for column in columns):  # masks do not widen it
        columns = tuple(column.astype(np.float32) if column.dtype == bool else column for column in columns)
    flat = [np.broadcast_to(as_array(column, "x"), shape).ravel() for column in columns]
    return of_columns(flat, math.prod(shape), by_row=True).viewed(lambda X: X.reshape(*shape, len(flat)))
