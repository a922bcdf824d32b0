"""Users' arrays as tensors, without a copy wherever torch can describe their memory."""

import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # a NumPy array, a tensor, a list, or anything NumPy or DLPack can read

_SMALL_INTEGER = 1 << 16  # up to here, float32's rounding is far below the step between integers


def gives_tensors(value: Array) -> bool:
    """Whether results for this input are tensors: it is one, or a DLPack array such as CuPy's or JAX's."""
    if isinstance(value, Tensor):
        return True
    return (
        hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray) and not hasattr(value, "to_numpy")
    )


def is_lazy(value: Array) -> bool:
    """Whether `value` is a Dask collection, or holds one."""
    return hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None


def refuse_lazy(value: Array, name: str) -> None:
    if is_lazy(value):
        raise TypeError(
            f"{name} is backed by Dask, and this call would load all of it. "
            f"Pass {name}.compute() if it fits in memory, or make the call on each block."
        )


def as_tensor(value: Array, name: str) -> Tensor:
    """A real tensor of `value`, in its own type and on its own device. Masked and null entries are NaN."""
    if isinstance(value, Tensor):
        tensor = value
    elif gives_tensors(value):
        # torch aborts the process on a reversed DLPack array.
        reversed_axes = any(stride < 0 for stride in getattr(value, "strides", None) or ())
        tensor = torch.from_dlpack(value.copy() if reversed_axes else value)
    elif (
        type(value) in (np.ndarray, np.memmap) and value.dtype.kind == "V" and value.dtype.name == "bfloat16"
    ):
        return _share(value.view(np.int16)).view(torch.bfloat16)
    else:
        refuse_lazy(value, name)
        return _share(_as_numbers(value, name))
    if tensor.is_complex():
        raise TypeError(f"{name} is complex. Pass its real and imaginary parts as real numbers.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested. Pass a dense tensor, with groups= if it is ragged.")
    return tensor.resolve_neg()


def result_dtype(value: Array, tensor: Tensor) -> torch.dtype:
    """The type of results for one input, where `tensor` is `as_tensor(value)`."""
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.float32 if narrow and not isinstance(value, list | tuple) else torch.float64


def _are_small_integers(columns: Iterable[np.ndarray]) -> bool:
    return not any(
        ((column > _SMALL_INTEGER) | (column < -_SMALL_INTEGER)).any()
        or (column.dtype.kind == "f" and (np.trunc(column) != column)[column == column].any())
        for column in columns
    )


def stays_float32(columns: Iterable[np.ndarray]) -> bool:
    """Whether float32 columns have only small integers beside them.

    The rank rule takes the rounding of every column from X's type, so widening would hide theirs.
    """
    columns = list(columns)
    others = [column for column in columns if column.dtype != np.float32]
    return 0 < len(others) < len(columns) and _are_small_integers(others)


def narrowed_frame(value: Array, tensor: Tensor) -> Tensor:
    """`tensor`, which is `as_tensor(value)`, in float32 if `value` is a frame that `stays_float32`."""
    if tensor.dtype != torch.float64 or not hasattr(value, "columns"):
        return tensor
    types = value.dtypes if hasattr(value, "dtypes") else getattr(getattr(value, "schema", ()), "types", ())
    wide = [str(dtype).lower() not in ("float32", "float", "float[pyarrow]") for dtype in types]
    others = (column for column, is_wide in zip(tensor.numpy().T, wide, strict=False) if is_wide)
    return tensor.float() if not all(wide) and _are_small_integers(others) else tensor


def _as_numbers(value: Array, name: str) -> np.ndarray:
    try:
        # Only the masked constructor keeps the masks of a list of masked arrays.
        array = np.ma.asarray(value) if isinstance(value, list | tuple) else np.asanyarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array. For problems of different lengths, join their rows "
            "into one table and pass groups= or offsets=."
        ) from error
    if array.dtype == object and not any(isinstance(entry, str | bytes) for entry in array.flat):
        if pandas := sys.modules.get("pandas"):  # its own missing value has no float
            array = array.copy()
            array[pandas.isna(np.asarray(array))] = np.nan
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers, and converting it failed: {error}") from error
    if array.dtype.kind not in "biuf":
        remedy = {
            "M": "Subtract an origin and divide by a unit, as in (t - t[0]) / np.timedelta64(1, 'D').",
            "m": "Divide by a unit, as in t / np.timedelta64(1, 'D').",
            "c": "Pass its real and imaginary parts as real numbers.",
        }.get(array.dtype.kind, "Convert text to numbers, and categories to indicator columns.")
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}. {remedy}")
    if np.ma.is_masked(array):
        array = np.ma.filled(array if array.dtype.kind == "f" else array.astype(np.float64), np.nan)
    return np.asarray(array, np.float64 if array.itemsize > 8 else None)


def _share(array: np.ndarray) -> Tensor:
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.aligned):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:  # nothing writes to inputs, but torch would warn that it might
        interface = array.__array_interface__
        writable = interface | {"data": (interface["data"][0], False)}
        array = np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))
    return torch.from_numpy(array.view(array.dtype.str) if array.dtype.kind in "iu" else array)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`. On the CPU, torch's threads would spin afterwards and slow the next kernel."""
    narrows = values.dtype == torch.float64 and dtype == torch.float32
    if not narrows or not values.is_cpu or values.requires_grad or torch.compiler.is_compiling():
        return values.to(dtype)
    with np.errstate(all="ignore"):
        return torch.from_numpy(values.numpy().astype(np.float32))


def unexpanded(tensor: Tensor) -> Tensor:
    """`tensor` with each broadcast axis cut back to one entry."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
