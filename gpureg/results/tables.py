"""Writing a fit as named columns, and as a pandas, Polars or PyArrow table."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import checks
from ..core.arrays import on_host
from ..core.extras import require
from ..inputs.frames import NamedColumns, repeated
from ..inputs.labels import objects
from ..kernels.rules import Status
from ..kernels.windows import GROUP_SHIFT
from .estimates import Estimates
from .values import TARGET

# A key with one of these names takes that result's place.
_FURTHER = ("sigma", "adj_r2", "df_resid", "status_name", "lr", "n_iter", "ridge", "lasso", "deviance")


class Text(NamedTuple):
    """A result that is one of a few `words`."""

    words: Sequence[str]
    places: np.ndarray


def series_of(library: str, name: Hashable, values: np.ndarray, index: Any = None) -> Any:
    """Polars and Arrow order NaN above every number, so a filter would let it pass. They get nulls."""
    module = sys.modules[library]
    if library == "pandas":
        return module.Series(values, index, name=name, copy=False)
    # They take neither arrays of objects nor most of NumPy's units of time.
    coarse = values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] != "ns"
    entries = values.tolist() if values.dtype == object or coarse else values
    if library == "polars":
        return module.Series(name, entries, nan_to_null=True)
    return module.chunked_array([module.array(entries, from_pandas=True)])


def frame_of(library: str, columns: NamedColumns, index: Any = None) -> Any:
    """A table of NumPy arrays and of the library's own columns, paired by position."""
    module = require(library, "test")
    if library == "pandas":
        own = {name: c.reset_index(drop=True) if hasattr(c, "iloc") else c for name, c in columns.items()}
        frame = module.DataFrame(own, None if index is None else range(len(index)), copy=False)
        return frame if index is None else frame.set_axis(index)
    own = {
        name: series_of(library, name, c) if isinstance(c, np.ndarray) else c for name, c in columns.items()
    }
    return module.DataFrame(own) if library == "polars" else module.table(own)


def taken_rows(library: str, table: Any, rows: np.ndarray) -> Any:
    return table[rows] if library == "polars" else table.take(rows)


def repeated_names(library: str, title: str, names: Sequence[Any], places: np.ndarray) -> Any:
    """A column of `names[places]`."""
    return taken_rows(library, series_of(library, title, objects(names)), places)


def check_distinct(names: Sequence[str]) -> None:
    if twice := repeated(names):
        raise ValueError(f"Two parameters are called {twice[0]!r}. Rename that feature and fit again.")


def named_results(fit: Estimates) -> dict[str, Any]:
    """The results that frames and datasets hold, each of the batch's shape."""
    setup, names = fit.setup, fit.param_names
    params, first = on_host(fit.params), int(setup.intercept)
    check_distinct(names if setup.cov else names[first:])
    results: dict[str, Any] = {}
    if not setup.covariates:
        results["intercept"] = params[..., 0] if first else np.zeros(fit.shape, params.dtype)
    results |= {f"coef_{name}": params[..., k] for k, name in enumerate(names) if k >= first}
    for field in ("stderr", "tvalue", "pvalue") if setup.cov else ():
        values = on_host(getattr(fit, field))
        results |= {f"{field}_{name}": values[..., k] for k, name in enumerate(names)}
    results |= {field: on_host(getattr(fit, field)) for field in ("r2", "n_obs", "status", *_FURTHER[:3])}
    results["status_name"] = Text([status.name for status in Status], results["status"])
    return results | {
        field: on_host(own) for field in _FURTHER[4:] if (own := getattr(fit, field)) is not None
    }


def _array_keys(fit: Estimates, has_source: bool) -> dict[str, np.ndarray]:
    """Where each problem lies: its place on each axis that the row order does not tell, and its label."""
    windows, labels = fit.tensors.windows, fit.setup.labels
    group = fit.tensors.group if windows is None else windows.place >> GROUP_SHIFT
    last_is_named = has_source or (labels is not None and fit.setup.method != "rolling")
    places = np.indices(fit.shape) if len(fit.shape) > 1 else ()
    keys = {
        f"axis_{axis}": place.ravel() for axis, place in enumerate(places[: -1 if last_is_named else None])
    }
    if group is not None and labels is not None and not has_source:
        positions = on_host(group).ravel()
        keys["group"] = on_host(labels)[positions[positions >= 0]]
        if (positions < 0).any():  # the rows of a rolling fit that have no label
            known, keys["group"] = keys["group"], np.full(len(positions), None)
            keys["group"][positions >= 0] = list(known)
    return keys


def _frame_keys(fit: Estimates) -> tuple[NamedColumns, Any]:
    """The keys of each problem, in the fitted frame's own types, and the pandas index of a rolling fit."""
    source, windows = fit.setup.source, fit.tensors.windows
    if source is None or source.keys is None:
        return {}, None
    keys, rows = source.keys, on_host(windows.row if windows else fit.tensors.group).ravel()
    if not np.array_equal(rows, np.arange(len(keys))):
        keys = taken_rows(source.library, keys, rows)
    index = keys.index if windows and source.library == "pandas" else None
    return {name: keys[name] for name in (*source.by, *[TARGET] * source.has_target_key)}, index


def to_frame(fit: Estimates, library: str | None) -> Any:
    results = {
        name: own._replace(places=own.places.ravel()) if isinstance(own, Text) else own.flatten()
        for name, own in named_results(fit).items()
    }
    return keyed_frame(fit, library, results)


def keyed_frame(
    fit: Estimates, library: str | None, results: dict[str, Any], problems: np.ndarray | None = None
) -> Any:
    """The problems' keys, then `results`. In a long table, `problems` is each row's."""
    import narwhals as nw

    source = fit.setup.source
    checks.choice("library", library, (None, "pandas", "polars", "pyarrow"))
    own = source.library if source else library or "pandas"
    places, (keys, index) = _array_keys(fit, source is not None), _frame_keys(fit)
    if problems is not None:
        is_told = fit.setup.method != "rolling" and (keys or "group" in places)
        if fit.shape and not is_told:
            places[f"axis_{len(fit.shape) - 1}"] = np.indices(fit.shape)[-1].ravel()
        places = {name: place[problems] for name, place in places.items()}
        keys = {name: taken_rows(own, key, problems) for name, key in keys.items()}
        index = None if index is None else index.take(problems)
    results = {
        name: repeated_names(own, name, *values) if isinstance(values, Text) else values
        for name, values in results.items()
        if name not in _FURTHER or name not in keys
    }
    if clashes := repeated([*places, *keys, *results]):
        raise ValueError(
            f"The key {clashes[0]!r} has the name of a result. Rename that column and fit again."
        )
    frame = frame_of(own, {**places, **keys, **results}, index)
    is_time = "group" in places and places["group"].dtype.kind == "M"
    if is_time and any(key.is_local for key in fit.setup.labelling.keys):  # or they would pass for local
        frame = nw.from_native(frame).with_columns(nw.col("group").dt.replace_time_zone("UTC")).to_native()
    if library in (None, own):
        return frame
    require(str(library), "test")
    return getattr(nw.from_native(frame), "to_arrow" if library == "pyarrow" else f"to_{library}")()
