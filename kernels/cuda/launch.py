"""Launching Triton kernels, and what the planner may know about the GPU.

How arguments reach a kernel:

- A bool is a run-time value, so policies cost no compilation. None is a compile-time constant.
- An int recompiles the kernel when it becomes 1, a multiple of 16 or too large for int32, and 1 arrives
  as a constant without tensor methods: widen with `tl.cast`. `do_not_specialize` stops the first two,
  but not inside a tuple, so counts are arguments of their own.
- A float is rounded to float32, unless its parameter is annotated `tl.float64`. Read that with
  `tl.full((), value, tl.float64)`, or the interpreter rounds it.

The compiler evaluates the annotations of parameters and locals, and knows `tl.tuple` but not `tuple`. A
kernel's parameter may not be called `params`, `options` or `backend`, which Triton's binder uses itself.
Under Triton 3.6 a named tuple inside a plain one loses its names, and the constants of any inner tuple are
lost unless each tuple around it ends in a constant.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

WARP = 32

_THREAD_REGISTERS, _PROGRAM_REGISTERS = 255, 65536
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True, "warmup": False}


class Gpu(NamedTuple):
    n_processors: int  # streaming multiprocessors
    capability: int  # 90 for sm_90


@cache
def gpu_of(device: torch.device) -> Gpu:
    """Host tensors, which only Triton's interpreter takes, are planned for as on an H100."""
    if device.type != "cuda":
        return Gpu(132, 90)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, 10 * properties.major + properties.minor)


def _on(device: torch.device) -> Any:
    # The interpreter computes in NumPy, which would warn of every NaN.
    return torch.cuda.device(device.index) if device.type == "cuda" else np.errstate(all="ignore")


def launch(
    kernel: Any,
    n_programs: int,
    device: torch.device,
    *args: Any,
    warps: int = 1,
    roomy: bool = False,
    **named: Any,
) -> Any:
    """Run `n_programs` programs of a kernel on the current stream of `device`, without waiting.

    The grid has one axis, since only that one may exceed 65,535. Loops are pipelined only where they
    ask for it with `tl.range(num_stages=...)`. The assembler may spill a few registers to fit more warps,
    unless the kernel is `roomy`.
    """
    if n_programs == 0:
        return None
    if roomy:
        named["maxnreg"] = min(_THREAD_REGISTERS, _PROGRAM_REGISTERS // (warps * WARP))
    with _on(device):
        return kernel.run(*args, grid=(n_programs,), num_warps=warps, **(_OPTIONS | named))


def launcher(
    kernel: Any, n_programs: int, device: torch.device, *args: Any, roomy: bool
) -> Callable[..., None] | None:
    """`launch` without Triton's search for the compiled code. The interpreter has none, and gives None.

    The result takes arguments that specialise the kernel as `args` do, with addresses in place of tensors.
    """
    compiled = launch(kernel, n_programs, device, *args, roomy=roomy, warmup=True)
    if compiled is None:
        return None
    with _on(device):
        run = compiled[n_programs, 1, 1]

    def relaunch(*arguments: Any) -> None:
        with _on(device):
            run(*arguments)

    return relaunch


def wait(device: torch.device) -> None:
    """Until the current stream of `device` has done its work."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
