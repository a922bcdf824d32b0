"""The matrices of `math/lanes.py`: tuples, which stay in registers, or else a place and a stride."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

_IS_INTERPRETED = triton.knobs.runtime.interpret


def _while_compiling(function: Callable[..., Any]) -> Any:
    """A jitted function would be generated again for each index, with every element as an argument."""
    return function if _IS_INTERPRETED else tl.core.builtin(function)


def _place(i: int, j: int) -> int:
    return (i * (i + 1) // 2 + j).__index__()


@_while_compiling
def _registers(zero: tl.tensor, start: int, count: int, _semantic: Any = None) -> tuple[tl.tensor, ...]:
    return (zero,) * count.__index__()


@_while_compiling
def _register(matrix: tl.tuple, i: int, j: int, _semantic: Any = None) -> tl.tensor:
    return matrix[_place(i, j)]


@_while_compiling
def with_register(
    matrix: tl.tuple, i: int, j: int, value: tl.tensor, _semantic: Any = None
) -> tuple[Any, ...]:
    elements = list(matrix)
    elements[_place(i, j)] = value
    return tuple(elements)


@_while_compiling
def length_of(item: Any, values: tl.tuple, _semantic: Any = None) -> Any:
    return len(values) if _IS_INTERPRETED else tl.constexpr(len(values))


@triton.jit
def _memory(space: tl.tuple, start: tl.tensor, count: tl.tensor) -> tl.tuple:
    return space[0] + start * space[1], space[1]


@triton.jit
def _load(matrix: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return tl.load(matrix[0] + (i * (i + 1) // 2 + j) * matrix[1])


@triton.jit
def _store(matrix: tl.tuple, i: tl.tensor, j: tl.tensor, value: tl.tensor) -> tl.tuple:
    if len(value.shape) == 0:  # one thread stores a scalar for all
        tl.debug_barrier()
    tl.store(matrix[0] + (i * (i + 1) // 2 + j) * matrix[1], value)
    if len(value.shape) == 0:
        tl.debug_barrier()
    return matrix


# Their `space` is a zero of the elements' shape.
REGISTERS = {
    **{"matrix": _registers, "element": _register, "with_element": with_register},
    "steps": range if _IS_INTERPRETED else tl.static_range,
}
MEMORY = {
    **{"matrix": _memory, "element": _load, "with_element": _store},
    "steps": range if _IS_INTERPRETED else tl.range,
}
