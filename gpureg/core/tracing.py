"""What lets `torch.compile` follow the Python around the kernels.

Older releases of torch cannot trace a named tuple's properties, so traced code avoids those of `Rows`. A
traced comparison of a tensor with a `Status` is wrong without its `.value`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler with gpureg."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def are_tensors(*values: Any) -> bool:
    return all(value is None or isinstance(value, Tensor) for value in values)


def between_graphs(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Inside `torch.compile`: call `function` as it is, between two graphs."""
    reason = "One graph holds gpureg.fit and predict only for tensors, without groups= or nan_policy='raise'."
    return torch.compiler.disable(function, reason=reason)(*arguments, **options)


def cached_property(compute: Callable[[Any], Any]) -> Any:
    """As in functools, but without Python 3.11's lock, which cannot be traced."""
    name = f"_cached_{compute.__name__}"

    def read(self: Any) -> Any:
        if not hasattr(self, name):
            setattr(self, name, compute(self))
        return getattr(self, name)

    return property(read, doc=compute.__doc__)
