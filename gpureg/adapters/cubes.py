"""`fit_xarray`: a regression along one dimension of a labelled array, at every other place."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..core import checks
from ..core.arrays import on_host
from ..core.columns import as_array
from ..core.extras import require
from ..core.tracing import untraced
from ..inputs.numbers import Numbers, of_columns, read
from ..results.tables import Text, named_results
from ..rolling.solver import Sliding
from .cube_inputs import PER_PLACE, WAYS, covariates_of, features_of, labelled_options, readable
from .methods import fit_function

_CUBES = ("fitted", "residuals")


@untraced
def fit_xarray(
    y: Any,
    x: Any = None,
    *,
    dim: Hashable,
    time_unit: str | None = None,
    degree: int = 1,
    harmonics: int = 0,
    keep: str | Sequence[str] = (),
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
        degree: The highest power of the coordinate `dim`. Those of "time" are "time2", "time3" and so on.
        harmonics: The pairs of yearly waves, "sin1", "cos1", "sin2" and so on, of a coordinate of times.
        keep: "fitted" and "residuals" add those, shaped like `y`.
        method: "exact", "cv", "glm", "robust", "sgd", "gd" or "rolling".
        options: Those of the method's own function. `weights`, `order`, `clusters` and `ridge` may be
            DataArrays, and all but the last the names of coordinates. `covariates` may be given like `x`.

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
    y, keep = readable(xr, "y", y), (keep,) if isinstance(keep, str) else tuple(keep or ())
    for name in keep:
        checks.choice("keep", name, _CUBES)
    fit_function(method, options)
    features, attrs = features_of(xr, y, x, dim, time_unit, degree, harmonics)
    if options.get("covariates") is not None:
        if keep:
            raise ValueError(
                "keep= needs every coefficient, and covariates= keeps none of theirs. Put them in x."
            )
        options["covariates"] = covariates_of(xr, y, options["covariates"], dim)
    is_dated = method == "rolling" and Sliding.of(options.get("window"), options.get("halflife")).is_dated
    if is_dated and options.get("order") is None:
        options["order"] = y[dim]
    labelled, names = labelled_options(xr, options, y, dim, method == "cv"), tuple(map(str, features))
    block = functools.partial(
        _fit_block, method=method, names=names, labelled=list(labelled), keep=keep, options=options
    )
    inputs, rolls = [y, *features.values(), *labelled.values()], method == "rolling"

    def core(name: str) -> list[Hashable]:
        return [dim] if rolls or name in keep else []

    like, results = _results(xr, block, inputs, dim, core)
    variables = {
        name: ([*(own for own in like.dims if own != dim), *core(name)], results[name]) for name in results
    }
    dataset = xr.Dataset(variables, like.coords, attrs)
    if keep:
        dataset = dataset.assign_coords({name: own for name, own in y.coords.items() if dim in own.dims})
    return dataset.transpose(*y.dims, ...) if rolls or keep else dataset


def _results(
    xr: Any, block: Any, inputs: list[Any], dim: Hashable, core: Callable[[str], list[Hashable]]
) -> tuple[Any, dict[str, Any]]:
    """A DataArray with the dimensions and coordinates of `status`, and each result's NumPy or Dask array."""
    cores = [[dim] if dim in array.dims else [] for array in inputs]
    # The attributes are kept for the coordinates' sake.
    apply = functools.partial(xr.apply_ufunc, input_core_dims=cores, keep_attrs="drop_conflicts")
    if all(array.chunks is None for array in inputs):
        results: dict[str, np.ndarray] = {}

        def fit(*arrays: np.ndarray) -> np.ndarray:
            results.update(block(*arrays))
            return results["status"]

        return apply(fit, *inputs, output_core_dims=[core("status")]), results
    # A fit of no problems checks the options, and tells the names and types of the results.
    n_rows, options = inputs[0].sizes[dim], block.keywords["options"]
    shape = (0, 1 if options.get("covariates") is None else n_rows)
    empty = [np.ones(shape[: 1 + (dim in array.dims)], array.dtype) for array in inputs]
    template = block(*empty, options=options | {"device": None})
    arrays = apply(
        lambda *arrays: tuple(block(*arrays).values()),
        *(_whole_along(array, dim) for array in inputs),
        output_core_dims=list(map(core, template)),
        output_dtypes=[values.dtype for values in template.values()],
        dask="parallelized",
        dask_gufunc_kwargs={"allow_rechunk": True},
    )
    return arrays[0], {name: array.data for name, array in zip(template, arrays, strict=True)}


def _whole_along(array: Any, dim: Hashable) -> Any:
    if array.dtype == object:  # whose size Dask cannot tell, so it would not choose chunks
        return array.chunk({dim: -1} if dim in array.dims else {})
    if len(array.chunksizes.get(dim, ())) <= 1:
        return array
    return array.chunk(dict.fromkeys(array.dims, "auto") | {dim: -1})


def _fit_block(
    y: np.ndarray,
    *arrays: np.ndarray,
    method: str,
    names: tuple[str, ...],
    labelled: list[str],
    keep: tuple[str, ...],
    options: dict[str, Any],
) -> dict[str, np.ndarray]:
    """Arrays have their rows last, and broadcast. The features come first, then the labelled options."""
    columns, extras = arrays[: len(names)], dict(zip(labelled, arrays[len(names) :], strict=True))
    shapes = [(*array.shape, 1) if key in PER_PLACE else array.shape for key, array in extras.items()]
    y = np.broadcast_to(y, np.broadcast_shapes(y.shape, *shapes, *(column.shape for column in columns)))
    if ways := tuple(extras.pop(key) for key in WAYS if key in extras):
        extras["clusters"] = ways  # type: ignore[assignment]
    X = _design(columns, y.shape)._replace(names=names)
    fit = fit_function(method)(X, y, **extras, **options)
    beside: dict[str, Any] = {key: own for key, own in (options | extras).items() if key == "exposure"}
    results = {
        name: np.array(own.words).take(own.places) if isinstance(own, Text) else own
        for name, own in named_results(fit.with_setup(names=names)).items()
    }
    return results | {
        name: on_host(fit.predict(X, **beside) if name == "fitted" else fit.residuals(X, y, **beside))
        for name in keep
    }


def _design(columns: tuple[np.ndarray, ...], like: tuple[int, ...]) -> Numbers:
    """X, with as many leading axes as a y of shape `like`."""
    shape = np.broadcast_shapes((1,) * (len(like) - 1) + like[-1:], *(column.shape for column in columns))
    if len(columns) == 1:
        return read(columns[0].reshape(*shape, 1), "x")
    if any(column.dtype == np.float32 for column in columns):  # masks do not widen it
        columns = tuple(column.astype(np.float32) if column.dtype == bool else column for column in columns)
    flat = [np.broadcast_to(as_array(column, "x"), shape).ravel() for column in columns]
    return of_columns(flat, math.prod(shape), by_row=True).viewed(lambda X: X.reshape(*shape, len(flat)))
