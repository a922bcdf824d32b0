"""A call's inputs as Dask arrays, which hold neither labels nor a type for each column."""

from typing import Any

import dask
import dask.array as da
import numpy as np

from ..core.arrays import Array, as_tensor, gives_tensors, is_lazy, on_host
from ..core.columns import as_array, columns_of, is_frame, library_of, native, unmasked
from ..inputs.axes import are_equal, axes_of, refusal
from ..inputs.labels import category_ranks


def as_dask(value: Array, name: str) -> Any:
    value = native(value)
    as_records = name == "X" and is_frame(value) and bool(columns_of(getattr(value, "_meta", value), name))
    if not is_lazy(value):
        array = np.asarray(category_ranks(value)) if name == "order" else host_array(value, name)
        return da.from_array(_records(value) if as_records else array, chunks=-1, name=False)
    if name == "order" and getattr(getattr(value, "dtype", None), "ordered", False):
        codes = value.cat.as_known().cat.codes
        value = codes.astype(np.float64).where(codes >= 0)
    if as_records:
        meta = _records(value._meta)
        parts = [dask.delayed(_records)(part) for part in value.to_delayed()]
        array = da.concatenate(
            [da.from_delayed(part, (np.nan, 1), meta=meta) for part in parts], allow_unknown_chunksizes=True
        )
    elif hasattr(value, "to_dask_array"):
        array = value.to_dask_array()
    else:
        array = da.asarray(getattr(value, "data", value))
    if not isinstance(array._meta, np.ndarray):
        raise TypeError(
            f"The blocks of {name} are of type {type(array._meta).__name__}. Convert them to NumPy with "
            "map_blocks, and pass device='cuda' to fit them on the workers' GPUs."
        )
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def host_array(value: Array, name: str) -> np.ndarray:
    if not gives_tensors(value) and type(value) is not np.ndarray:
        return unmasked(as_array(value, name))
    return on_host(as_tensor(value, name))


def _records(table: Any) -> np.ndarray:
    """(n, 1): the rows of a frame. Every partition of a pandas frame gives the same types."""
    columns = [unmasked(column) for column in columns_of(table, "X") or ()]
    for place, dtype in enumerate(table.dtypes if library_of(table) == "pandas" else ()):
        if not isinstance(dtype, np.dtype) and dtype.kind != "f":
            columns[place] = columns[place].astype(object)
    return np.asarray(np.rec.fromarrays(columns))[:, None]


def unpacked(arrays: dict[str, Any]) -> dict[str, Any]:
    """A block's arrays, with X as a frame again if it travelled as records."""
    X = arrays["X"]
    if not isinstance(X, np.ndarray) or not X.dtype.names:
        return arrays
    import pandas as pd

    return arrays | {"X": pd.DataFrame(X.reshape(-1))}


def check_indexes(given: dict[str, Array], arrays: dict[str, Any]) -> None:
    """The rule of `axes.py` for the indexes of Dask's frames and series, compared block by block."""
    lazy = {name: value for name, value in given.items() if hasattr(value, "divisions")}
    if not lazy:
        return
    indexes = {}
    for name, value in given.items():
        if name in lazy:
            parts = zip(value.index.to_delayed(), arrays[name].chunks[0], strict=True)
            blocks = [
                da.from_delayed(dask.delayed(_plain)(part), (length,), object) for part, length in parts
            ]
            indexes[name] = da.concatenate(blocks)
        elif (axes := axes_of(value)) and hasattr(axes[0].labels, "nlevels"):
            indexes[name] = da.from_array(_plain(axes[0].labels), chunks=-1, name=False)
    (first, own), *others = indexes.items()
    verdicts = {
        name: da.blockwise(_same, "i", own, "i", index, "i", adjust_chunks={"i": 1}, dtype=bool).all()
        for name, index in others
        if index.shape == own.shape
    }
    for name, same in dask.compute(verdicts)[0].items():
        if not same:
            raise refusal(first, name, "indexes")


def _plain(index: Any) -> np.ndarray:
    return (index.tz_convert(None) if getattr(index, "tz", None) else index).to_numpy()


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    import pandas as pd

    return np.array([are_equal(pd.Index(a), pd.Index(b))])
