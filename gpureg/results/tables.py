"""Data frames in and out, through Narwhals: columns as arrays, and a fit as named columns."""

import difflib
import math
import uuid
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..core import checks
from ..core.arrays import Array, as_tensor, is_lazy, stays_float32
from ..core.extras import require
from ..inputs.labels import as_column, combined, encode
from .display import param_names

if TYPE_CHECKING:
    from .fit import Fit

Frame = Any  # a Narwhals DataFrame

_VALUES_IN_CACHE = 1 << 16
_FEWEST_COPIED = 1 << 10


class Model(NamedTuple):
    """The columns of a frame that a fit reads."""

    y: Hashable
    x: tuple[Hashable, ...]
    by: tuple[Hashable, ...]


class Origin(NamedTuple):
    """What a fit remembers of its frame."""

    model: Model
    library: str
    keys: Any  # a native frame of the `by` columns, a row for each group or rolling fit; or None
    order: Hashable | None = None  # the column that ordered the rows


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def as_frame(table: Any) -> Frame:
    import narwhals as nw

    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return frame
    remedy = "Call .collect() on it." if isinstance(frame, nw.LazyFrame) else "For arrays, use gpureg.fit."
    raise TypeError(f"Expected a pandas, Polars or PyArrow table, not {type(table).__name__}. {remedy}")


def repeated(names: Sequence[Hashable]) -> list[Hashable]:
    return [name for name, count in Counter(names).items() if count > 1]


def column_names(table: Any) -> list[Hashable]:
    """With the named levels of a pandas or Dask index."""
    if hasattr(table, "column_names") and not hasattr(table, "iloc"):
        return list(table.column_names)
    index = getattr(table._meta if is_lazy(table) else table, "index", None)
    return [*table.columns, *(name for name in getattr(index, "names", ()) if name is not None)]


def check_columns(columns: Sequence[Hashable], wanted: Sequence[Hashable]) -> None:
    for name in wanted:
        if name not in columns:
            close = difflib.get_close_matches(str(name), list(map(str, columns)), 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {list(columns)[:50]}."
            raise ValueError(f"The frame has no column {name!r}. {hint}")


def frame_with(table: Any, wanted: Sequence[Hashable]) -> Frame:
    """`table`, checked to have the `wanted` columns. The levels of a pandas index count as columns."""
    frame = as_frame(table)
    if frame.implementation.is_pandas():
        levels = [name for name in wanted if name in table.index.names and name not in table.columns]
        if levels:
            table = table.copy(deep=False)
            for name in levels:
                table[name] = table.index.get_level_values(name)
            frame = as_frame(table)
    check_columns(frame.columns, wanted)
    if frame.implementation.is_pyarrow():  # it cannot take rows from a column of string views
        import narwhals as nw

        views = {name for name in wanted if str(table.schema.field(name).type) == "string_view"}
        frame = (
            frame.with_columns(frame.get_column(name).cast(nw.String) for name in views) if views else frame
        )
    return frame


def _numbers(frame: Frame, name: Hashable) -> np.ndarray:
    import narwhals as nw

    column, title = frame.get_column(name), f"Column {name!r}"
    dtype = column.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum, nw.Binary) or dtype.is_nested():
        raise TypeError(
            f"{title} is of type {dtype}, not numbers. Convert it to numbers or to indicator columns, "
            "or group by it with by=."
        )
    if dtype in (nw.Boolean, nw.Decimal, nw.Int128):
        column = column.cast(nw.Float64)
    if dtype.is_float() and frame.implementation.is_polars():  # quicker than what `to_numpy` does
        column = column.fill_null(math.nan)
    return as_tensor(column.to_native() if dtype == nw.Object else column.to_numpy(), title).numpy()


def design(frame: Frame, names: Sequence[Hashable]) -> np.ndarray:
    """(N, d) floats, NaN for nulls."""
    return _stacked([_numbers(frame, name) for name in names], len(frame))


def design_and_target(frame: Frame, model: Model, by_row: bool) -> tuple[np.ndarray, np.ndarray]:
    """X and y to fit. Where X `stays_float32`, y is widened, so that the results are still float64."""
    y, columns = numbers(frame, model.y), [_numbers(frame, name) for name in model.x]
    if stays_float32(columns):
        if any(column.dtype.kind != "f" or column.itemsize > 4 for column in columns):
            y = y.astype(np.float64, copy=False)
        columns = [column.astype(np.float32, copy=False) for column in columns]
    return _stacked(columns, len(frame), by_row), y


def _stacked(columns: Sequence[np.ndarray], n_rows: int, by_row: bool = False) -> np.ndarray:
    """With `by_row` a row's values lie together, for reading out of order."""
    from ..kernels.cpu.labels import map_slices

    if len(columns) == 1 and columns[0].dtype.kind == "f":
        return columns[0][:, None]
    types = [column.dtype if column.dtype.kind == "f" else np.float64 for column in columns]
    table = np.empty((n_rows, len(columns)), np.result_type(np.float32, *types), "C" if by_row else "F")
    step = max(_FEWEST_COPIED, _VALUES_IN_CACHE // (len(columns) + 1)) if by_row else n_rows + 1

    def fill(_: int, rows: slice) -> None:
        for first in range(rows.start, rows.stop, step):
            block = slice(first, min(first + step, rows.stop))
            for number, column in enumerate(columns):
                table[block, number] = column[block]

    map_slices(fill, n_rows, n_rows)
    return table


def numbers(frame: Frame, name: Hashable) -> np.ndarray:
    """(N,) floats. A float column without nulls is not copied."""
    return design(frame, [name])[:, 0]


def labels_of(frame: Frame, by: Sequence[Hashable]) -> Any:
    """One or more key columns as a `groups` argument."""
    keys = [frame.get_column(name).to_native() for name in by]
    return combined([encode(as_column(key)) for key in keys]) if len(keys) > 1 else keys[0]


def target_of(fit: "Fit", X: Any, y: Any) -> Any:
    """The `y` of a call of `residuals`, which for a frame is by default the column that was fitted."""
    if y is not None:
        return y
    if fit._setup.origin is None or not is_frame(X):
        raise TypeError("Residuals of arrays need the targets. Call residuals(X, y).")
    return fit._setup.origin.model.y


def frame_residuals(fit: "Fit", origin: Origin, table: Any, y: Any, groups: Array, **options: Any) -> Any:
    """Predictions for a frame, or its residuals from `y`, a name or an array: a column of its library."""
    import narwhals as nw

    by = origin.model.by if groups is None and fit.groups is not None else ()
    named = [y] if y is not None and np.isscalar(y) else []
    title = "prediction" if y is None else "residual"
    if is_lazy(table):
        check_columns(column_names(table), [*origin.model.x, *by, *named])
        if fit._setup.method == "rolling" or groups is not None or (y is not None and not named):
            raise TypeError("This call needs the whole frame at once. Pass frame.compute().")

        def of_partition(part: Any) -> Any:
            return frame_residuals(fit, origin, part, y, None, **options)

        token = uuid.uuid4().hex  # Dask would hash the fit's pickle, whose bytes vary
        of_partition.__dask_tokenize__ = lambda: token  # type: ignore[attr-defined]
        return table.map_partitions(of_partition, meta=(title, np.asarray(fit.r2).dtype))
    frame = frame_with(table, [*origin.model.x, *by, *named])
    X, groups = design(frame, origin.model.x), labels_of(frame, by) if by else groups
    y = numbers(frame, y) if named else y
    values = fit.predict(X, groups, **options) if y is None else fit.residuals(X, y, groups, **options)
    if values.ndim != 1:
        return values
    values = _on_host(values)
    if frame.implementation.is_pandas():
        return nw.get_native_namespace(frame).Series(values, table.index, name=title, copy=False)
    return nw.new_series(title, values, backend=frame.implementation).to_native()


def named_results(fit: "Fit") -> dict[str, np.ndarray]:
    """The results that frames and datasets hold, each of the batch's shape."""
    setup = fit._setup
    names = param_names(setup, fit.params.shape[-1])
    if twice := repeated(names if setup.cov else names[setup.intercept :]):
        raise ValueError(f"Two parameters are called {twice[0]!r}. Rename that feature and fit again.")
    results = {"intercept": fit.intercept}
    results |= {f"coef_{name}": fit.coef[..., k] for k, name in enumerate(names[setup.intercept :])}
    for field in ("stderr", "tvalue", "pvalue") if setup.cov else ():
        results |= {f"{field}_{name}": getattr(fit, field)[..., k] for k, name in enumerate(names)}
    results |= {"r2": fit.r2, "n_obs": fit.n_obs, "status": fit.status}
    return {name: _on_host(values) for name, values in results.items()}


def _on_host(values: Array) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def _array_keys(fit: "Fit", has_origin: bool) -> dict[str, np.ndarray]:
    """Where each problem lies: its place on each axis that the row order does not tell, and its label."""
    group, labels = fit._label_positions, fit._setup.labels
    last_is_named = has_origin or (labels is not None and fit._setup.method != "rolling")
    places = np.indices(fit.shape) if len(fit.shape) > 1 else ()
    keys = {
        f"axis_{axis}": place.ravel() for axis, place in enumerate(places[: -1 if last_is_named else None])
    }
    if group is not None and labels is not None and not has_origin:
        positions = _on_host(group).ravel()
        keys["group"] = _on_host(labels)[positions[positions >= 0]]
        if (positions < 0).any():  # the rows of a rolling fit that have no label
            known, keys["group"] = keys["group"], np.full(len(positions), None)
            keys["group"][positions >= 0] = list(known)
    return keys


def _for_arrow(key: np.ndarray) -> Any:
    """Polars and PyArrow take neither arrays of objects nor most of NumPy's units of time."""
    coarse = key.dtype.kind in "Mm" and np.datetime_data(key.dtype)[0] != "ns"
    return key.tolist() if key.dtype == object or coarse else key


def to_frame(fit: "Fit", library: str | None) -> Any:
    import narwhals as nw

    origin = fit._setup.origin
    checks.choice("library", library, (None, "pandas", "polars", "pyarrow"))
    own = origin.library if origin else library or "pandas"
    namespace = require(own, "test")
    leading = _array_keys(fit, origin is not None)
    results = {name: values.flatten() for name, values in named_results(fit).items()}
    by = origin.model.by if origin else ()
    if clashes := repeated([*leading, *by, *results]):
        raise ValueError(
            f"The key {clashes[0]!r} has the name of a result. Rename that column and fit again."
        )
    if own != "pandas":
        leading = {name: _for_arrow(key) for name, key in leading.items()}
    frame: Frame = nw.from_dict(leading | results, backend=namespace)
    if origin and origin.keys is not None:
        rolling = fit._setup.method == "rolling"
        positions = _on_host(fit._values.row if rolling else fit._values.group).reshape(math.prod(fit.shape))
        keys = as_frame(origin.keys)[positions]
        index = nw.maybe_get_index(keys)
        if by:
            frame = nw.concat([nw.maybe_reset_index(keys), frame], how="horizontal")
            frame = frame[:, [frame.columns.index(name) for name in (*leading, *by, *results)]]
        if rolling and index is not None:
            frame = as_frame(frame.to_native().set_axis(index))
    if library in (None, own):
        return frame.to_native()
    require(str(library), "test")
    return getattr(frame, "to_arrow" if library == "pyarrow" else f"to_{library}")()
