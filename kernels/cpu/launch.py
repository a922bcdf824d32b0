"""Compiling Numba kernels, and spreading their items over threads."""

import contextlib
import gc
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from .disk_cache import DiskCache
from .helpers import HelperCompiler

# Kernels allocate nothing and take addresses, so they need no reference counts.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# Costs are rough processor cycles. Waking a thread takes about as long as this.
_SMALLEST_TASK = 400_000
_TASKS_PER_THREAD = 8
_KEPT_VALUES = 1 << 19


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Numba makes so many objects that the collector would walk through all of torch's again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Kernel:
    """An entry point: it releases the GIL, and is cached on disk where that is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
        with contextlib.suppress(RuntimeError):  # Numba found no folder for the cache
            self.dispatcher._cache = DiskCache(function)
        self._entries: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def entry(self, *arguments: Any) -> Callable[..., Any]:
        """The compiled code for arguments of these types. Numba takes far longer to type named tuples.

        Arguments are scalars and flat tuples, and an array in a tuple always has the same type.
        """
        key = tuple([tuple(map(type, one)) if isinstance(one, tuple) else type(one) for one in arguments])
        entry = self._entries.get(key)
        if entry is None:
            types = tuple(map(numba.typeof, arguments))
            with _without_collector():
                compiled = self.dispatcher.compile(types)
            entry = self._entries[key] = self.dispatcher if np.ndarray in key else compiled
        return entry

    def __call__(self, *arguments: Any) -> Any:
        return self.entry(*arguments)(*arguments)


kernel = Kernel


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, pipeline_class=HelperCompiler, **_OPTIONS)(
        function
    )


def address(tensor: Tensor | None) -> int:
    """Where a tensor's data starts, or 0 for none. The caller keeps the tensor alive."""
    return 0 if tensor is None else tensor.data_ptr()


def addresses(record: Any) -> Any:
    """A record with addresses in place of its tensors and None."""
    return record._make(
        [address(field) if field is None or isinstance(field, Tensor) else field for field in record]
    )


class Scratch(NamedTuple):
    """Float64 working memory that starts at a cache line. It is valid while this object lives."""

    memory: np.ndarray
    address: int


_kept = threading.local()


def scratch(n_values: int) -> Scratch:
    """Working memory of any content. A small one is the calling thread's, and its next call gets it again."""
    space = getattr(_kept, "space", None)
    if space is None or n_values > _KEPT_VALUES:
        memory = np.zeros(max(n_values, _KEPT_VALUES) + 8)
        space = Scratch(memory, -(-memory.ctypes.data // 64) * 64)
        if n_values <= _KEPT_VALUES:
            _kept.space = space
    return space


@cache
def _pool(n_threads: int) -> futures.Executor:
    return futures.ThreadPoolExecutor(n_threads, "gpureg")


def _after_fork() -> None:
    """A child has the pools but not their threads. Ours can start again; torch's would hang."""
    _pool.cache_clear()
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_small(n_items: int, item_cost: float) -> bool:
    """Whether a job is done sooner on the calling thread alone."""
    return 0 < n_items * item_cost < 2 * _SMALLEST_TASK


def parallel_for(
    task: Callable[[int, int], None], n_items: int, item_cost: float, most: int = 1 << 62
) -> None:
    """Call `task(first, last)` on runs of at most `most` items that cover them all, on all cores."""
    if n_items <= most and is_small(n_items, item_cost):
        task(0, n_items)
        return
    n_threads = torch.get_num_threads()
    n_tasks = max(1, min(int(n_items * item_cost / _SMALLEST_TASK), n_threads * _TASKS_PER_THREAD))
    step = max(1, min(-(-n_items // n_tasks), most))
    firsts = itertools.count(0, step)

    def drain() -> None:
        while (first := next(firsts)) < n_items:
            task(first, min(first + step, n_items))

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # pools take no work once the main thread has returned
            for _ in range(min(n_threads, n_tasks, n_items) - 1):
                helpers.append(_pool(n_threads - 1).submit(drain))
        drain()
    finally:
        # Helpers write through bare addresses, so they must end before the tensors can be freed.
        firsts = itertools.count(n_items)
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def wait(device: torch.device) -> None:
    """Kernels have ended when they return."""
