"""What lets `torch.compile` follow the Python around the kernels.

Older releases of torch cannot trace a named tuple's properties, so traced code avoids those of `Rows`. A
traced comparison of a tensor with a `Status` is wrong without its `.value`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_REASON = (
    "One graph holds gpureg.fit and predict only for tensors, without groups=, order=, clusters=, "
    "covariates=, lasso=, bounds=, sum_to= or nan_policy='raise'."
)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler with gpureg."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def check_execution(differentiable: bool = False) -> None:
    """Refuse the modes of torch in which new tensors have no memory, or kernels would go unrecorded."""
    if torch.compiler.is_compiling():
        return
    if torch._C._get_tracing_state() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        raise RuntimeError(
            "gpureg cannot run under FakeTensorMode or torch.jit.trace. Use torch.compile or torch.export."
        )
    if not differentiable and torch._C._are_functorch_transforms_active():
        raise NotImplementedError("Of gpureg's functions, only fit and its predictions run under torch.func.")


def is_traced() -> bool:
    """Whether tensors may be stand-ins of `torch.compile` or torch.func, whose memory cannot be read."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def are_tensors(*values: Any) -> bool:
    return all(value is None or isinstance(value, Tensor) for value in values)


def untraced(function: Function) -> Function:
    """Under `torch.compile`, run `function` as it is, between two graphs.

    Kernels take bare addresses, and a graph would free the tensors behind them. Dynamo may skip a frame
    and still trace those that it calls, so this holds whenever Dynamo is loaded, not only while it traces.
    """
    disabled = None

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        nonlocal disabled
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function, reason=_REASON)(*arguments, **options)
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **options)
        disabled = disabled or torch.compiler.disable(function, reason=_REASON)
        return disabled(*arguments, **options)

    return cast(Function, call)


def cached_property(compute: Callable[[Any], Any]) -> Any:
    """As in functools, but without Python 3.11's lock, which cannot be traced."""
    name = f"_cached_{compute.__name__}"

    def read(self: Any) -> Any:
        if not hasattr(self, name):
            setattr(self, name, compute(self))
        return getattr(self, name)

    return property(read, doc=compute.__doc__)
