"""Host data of any library as NumPy arrays of real numbers. Integers with gaps come masked."""

import importlib
import math
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

_VALUES_IN_CACHE = 1 << 16
_FEWEST_COPIED = 1 << 10
_PLAIN_TYPES = {"float", "double", "float32", "float64"}
_PLAIN_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

_REMEDIES = {
    "M": "Subtract an origin and divide by a unit, as in (t - t[0]) / np.timedelta64(1, 'D').",
    "m": "Divide by a unit, as in t / np.timedelta64(1, 'D').",
    "c": "Pass its real and imaginary parts as real numbers.",
}


@cache
def host_kernels() -> ModuleType:
    """The kernels for columns and labels, which load Numba."""
    return importlib.import_module("..kernels.cpu.labels", __package__)


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def native(value: Any) -> Any:
    """A frame or column without Narwhals' wrapper, and cuDF's as pandas'. Anything else passes."""
    value = value.to_native() if library_of(value) == "narwhals" and hasattr(value, "to_native") else value
    return value.to_pandas() if library_of(value) == "cudf" else value


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")


def _refuse(name: str, dtype: Any, kind: str) -> TypeError:
    remedy = _REMEDIES.get(kind, "Convert text to numbers, and categories to indicator columns.")
    return TypeError(f"{name} must hold real numbers, not {dtype}. {remedy}")


def plain_values(column: Any) -> np.ndarray | None:
    """A series of floats, or of integers without nulls, the quick way. None for any other."""
    library, dtype = library_of(column), getattr(column, "dtype", None)
    if library == "pandas" and isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        return np.asarray(column.array)
    if library == "polars" and (kind := str(dtype).lower()) in _PLAIN_TYPES:
        if not column.null_count():
            return column.to_numpy()
        return column.fill_null(math.nan).to_numpy() if "float" in kind else None  # `to_numpy` fills slower
    if library == "pyarrow" and (kind := str(getattr(column, "type", ""))) in _PLAIN_TYPES:
        return None if "int" in kind and column.null_count else column.to_numpy(zero_copy_only=False)
    return None


def column_values(column: Any, name: str) -> np.ndarray:
    """A Narwhals series. Libraries choose a float type for integers with nulls that may not hold them."""
    import narwhals as nw

    dtype = column.dtype
    if dtype.is_temporal():
        raise _refuse(name, dtype, "m" if dtype == nw.Duration else "M")
    if dtype in (nw.Boolean, nw.Decimal):
        column = column.cast(nw.Float64)
    elif dtype in (nw.Int128, nw.UInt128):
        return _real(np.array(column.to_list(), object), name)
    elif dtype.is_integer() and column.null_count():
        return np.ma.array(column.fill_null(0).to_numpy(), mask=column.is_null().to_numpy())
    return _real(column.to_numpy() if dtype.is_numeric() else np.asarray(column.to_native()), name)


def columns_of(table: Any, name: str) -> list[np.ndarray] | None:
    """The columns of a frame, each in its own type. None for other input, or if NumPy can take it whole."""
    table = native(table)
    library = library_of(table)
    if not is_frame(table) or library not in ("pandas", "polars", "pyarrow") or not table.shape[1]:
        return None
    if library == "pandas":
        first, *others = set(table.dtypes)
        if not others and isinstance(first, np.dtype):
            return None
        named = table.items()
    elif library == "polars":
        first, *others = set(table.dtypes)
        if not others and first.is_float():
            return None
        named = zip(table.columns, table.get_columns(), strict=True)
    else:
        named = zip(table.column_names, table.columns, strict=True)
    return [as_array(column, f"Column {title!r} of {name}") for title, column in named]


def some_columns(table: Any, places: list[int]) -> Any:
    table = native(table)
    if library_of(table) == "pyarrow":
        return table.select(places)
    return table[:, places] if library_of(table) == "polars" else table.iloc[:, places]


def stacked(columns: Sequence[np.ndarray], n_rows: int, by_row: bool = False) -> np.ndarray:
    """(n_rows, d) floats. With `by_row` a row's values lie together, for reading out of order."""
    columns = list(map(filled, columns))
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

    host_kernels().map_slices(fill, n_rows, n_rows)
    return table


def as_array(value: Any, name: str) -> np.ndarray:
    """Booleans, integers, floats, or Python objects that are real numbers or NaN."""
    if type(value) is np.ndarray:
        return _real(value, name)
    value = native(value)
    if library_of(value) == "xarray" and library_of(getattr(value, "dtype", None)) == "pandas":
        value = value.data  # a nullable column
    if columns := columns_of(value, name):
        return stacked(columns, len(columns[0]))
    if (values := plain_values(value)) is not None:
        return values
    if (column := _as_series(value)) is not None:
        return column_values(column, name)
    if library_of(value) == "scipy":
        raise TypeError(f"{name} is sparse. Pass a dense array, as from {name}.toarray().")
    try:
        # Only the masked constructor keeps the masks of a list of masked arrays.
        array = np.ma.asarray(value) if isinstance(value, list | tuple) else np.asanyarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array. For problems of different lengths, join their rows "
            "into one table and pass groups= or offsets=."
        ) from error
    return _real(array, name)


def _as_series(value: Any) -> Any:
    """A column that may have nulls as a Narwhals series, or else None."""
    library = library_of(value)
    if library not in ("pandas", "polars", "pyarrow") or is_frame(value):
        return None
    import narwhals as nw

    module = sys.modules[library]
    if library == "pandas":
        if library_of(getattr(value, "dtype", None)) != "pandas":
            return None
        value = module.Series(value, copy=False)
    elif library == "pyarrow" and isinstance(value, module.Array):
        value = module.chunked_array([value])
    column = nw.from_native(value, series_only=True, pass_through=True)
    return column if isinstance(column, nw.Series) else None


def _real(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind in "biuf":
        return array
    if array.dtype != object:
        raise _refuse(name, array.dtype, array.dtype.kind)
    for kind in set(map(type, array.flat)):  # NumPy would turn each of these into a number
        if issubclass(kind, str | bytes | np.datetime64 | np.timedelta64 | np.complexfloating):
            raise _refuse(name, kind.__name__, np.dtype(kind).kind)
    if pandas := sys.modules.get("pandas"):  # its own missing value has no float
        array = array.copy()
        array[pandas.isna(np.asarray(array))] = np.nan
    try:
        array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers, and converting it failed: {error}") from error
    return array


def filled(array: np.ndarray) -> np.ndarray:
    """A result of `as_array` in a type that torch has, with NaN where it is masked."""
    if np.ma.is_masked(array):
        array = np.ma.filled(array if array.dtype.kind == "f" else array.astype(np.float64), np.nan)
    return np.asarray(array, np.float64 if array.itemsize > 8 or array.dtype == object else None)


def unmasked(array: np.ndarray) -> np.ndarray:
    """`filled`, but masked integers become Python's, which keep their digits beside NaN."""
    if np.ma.is_masked(array) and array.dtype.kind in "iu":
        return np.where(np.ma.getmask(array), np.nan, np.asarray(array).astype(object))
    return array if array.dtype == object else filled(array)
