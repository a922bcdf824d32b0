"""Scalar rules, written once as plain functions that each back end compiles for itself.

They work element by element, on Numba's vectors, on Triton's tensors and on NumPy's arrays. So they branch
with `where` alone, call only `primitives` and each other, and put a tensor before a constant in arithmetic.
A float that is assigned to a name, or that meets no tensor, is float32 to Triton.
"""

import builtins
import sys
from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType, ModuleType
from typing import Any


def binder(
    compiled: Callable[[Any], Any], constant: Callable[[Any], Any], primitives: Mapping[str, Any]
) -> Callable[[ModuleType], Any]:
    """A function that gives the copy of a module of rules for one back end."""

    @cache
    def bound(module: ModuleType) -> Any:
        copy = ModuleType(module.__name__)
        scope = vars(copy)
        scope.update(primitives, __builtins__=builtins)
        for name, value in vars(module).items():
            if name in primitives or name.startswith("__"):
                continue
            if isinstance(value, FunctionType) and value.__module__ == module.__name__:
                scope[name] = compiled(FunctionType(value.__code__, scope))
            elif isinstance(value, FunctionType):
                scope[name] = getattr(bound(sys.modules[value.__module__]), name)
            elif isinstance(value, int | float):
                scope[name] = constant(value)
        return copy

    return bound
