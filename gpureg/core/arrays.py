"""Users' arrays as tensors, without a copy wherever torch can describe their memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .columns import as_array, filled
from .tracing import is_traced

Array = Any  # a NumPy array, a tensor, a list, or anything NumPy or DLPack can read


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
        return _share(filled(as_array(value, name)))
    if tensor.is_complex():
        raise TypeError(f"{name} is complex. Pass its real and imaginary parts as real numbers.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested. Pass a dense tensor, with groups= if it is ragged.")
    check_memory(tensor, name)
    return tensor.resolve_neg()


def check_memory(tensor: Tensor, name: str) -> None:
    """Kernels read a tensor through its address, so it must own the values that it stands for."""
    if is_traced():
        return  # kernels then get only what torch has unwrapped
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_quantized:
        kind = "quantized tensor" if tensor.is_quantized else type(tensor).__name__
        raise TypeError(
            f"{name} is a {kind}, whose values gpureg cannot read. Pass a plain tensor, such as "
            ".to_tensor(nan) of a MaskedTensor, .full_tensor() of a DTensor, or .dequantize()."
        )
    if (
        tensor.numel()
        and not tensor.is_meta
        and not (tensor.data_ptr() and tensor.untyped_storage().nbytes())
    ):
        raise ValueError(f"{name} has no memory behind it. Pass a tensor that holds its values.")


def result_dtype(value: Array, tensor: Tensor) -> torch.dtype:
    """The type of results for one input, where `tensor` is `as_tensor(value)`."""
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.float32 if narrow and not isinstance(value, list | tuple) else torch.float64


def _share(array: np.ndarray) -> Tensor:
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.aligned):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:  # nothing writes to inputs, but torch would warn that it might
        interface = array.__array_interface__
        writable = interface | {"data": (interface["data"][0], False)}
        array = np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))
    return torch.from_numpy(array.view(array.dtype.str) if array.dtype.kind in "iu" else array)


def on_host(values: Array) -> np.ndarray:
    """A tensor or an array as NumPy's. bfloat16, which NumPy lacks, becomes float32."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`. On the CPU, torch's threads would spin afterwards and slow the next kernel."""
    narrows = values.dtype == torch.float64 and dtype == torch.float32
    if not narrows or not values.is_cpu or values.requires_grad or torch.compiler.is_compiling():
        return values.to(dtype)
    with np.errstate(all="ignore"):
        return torch.from_numpy(values.numpy().astype(np.float32))


def quiet(tensor: Tensor) -> Any:
    """The same memory for steps between kernels: on the CPU as NumPy's, which leaves no threads spinning."""
    return tensor.detach().numpy() if tensor.is_cpu else tensor.detach()


def unexpanded(tensor: Tensor) -> Tensor:
    """`tensor` with each broadcast axis cut back to one entry."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
