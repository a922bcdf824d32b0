"""Count a call's launches and waits on a GPU, without one.

Host tensors pass for a GPU's, and the Triton back end serves them. A launch is a kernel, a copy between host
and device, or a torch operation other than a view or an allocation. A wait is a read by the host.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from gpureg.core import backends, chunks
from gpureg.kernels import cuda, records
from gpureg.kernels.flags import flag_of

FREE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "_unsafe_view",
    "detach",
    "alias",
    "promote_types",
}
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "lift_fresh"}
WAITING |= {"_unique2", "unique_consecutive", "unique_dim"}
READS = {torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.cpu}
ANSWERS = {torch.Tensor.is_cpu.__get__: False, torch.Tensor.is_cuda.__get__: True}


class Work:
    def __init__(self):
        self.launches, self.waits = [], []

    def __repr__(self):
        return f"{len(self.launches)} launches {self.launches}, {len(self.waits)} waits {self.waits}"


class _Operations(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name, options = function.overloadpacket.__name__, options or {}
        waits = name in WAITING or (name == "repeat_interleave" and options.get("output_size") is None)
        waits |= (
            name.startswith("index")
            and isinstance(arguments[1], list)
            and any(index is not None and index.dtype == torch.bool for index in arguments[1])
        )
        if waits or not (function.is_view or name in FREE):
            self.work.launches.append(name)
        if waits:
            self.work.waits.append(name)
        return function(*arguments, **options)


class _AsOnAGpu(TorchFunctionMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in ANSWERS:
            return ANSWERS[function]
        if function in READS:
            self.work.launches.append(function.__name__)
            self.work.waits.append(function.__name__)
        return function(*arguments, **(options or {}))


def work_of(call, *, run_kernels=True):
    """The work of a warm `call()`. Unless the interpreter is to `run_kernels`, no output is filled in."""
    work, interpret, wait = Work(), InterpretedFunction.run, cuda.wait

    def run(kernel, *arguments, **named):
        if named["warmup"]:
            return
        work.launches.append(kernel.fn.__name__)
        if run_kernels:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                interpret(kernel, *arguments, **named)

    flag_of(records.CPU).take()  # one left by an earlier test would start a repair of unfilled outputs
    with contextlib.ExitStack() as stack:
        for patch in (
            *(mock.patch.object(kind, "run", run) for kind in (JITFunction, InterpretedFunction)),
            mock.patch.object(cuda, "wait", lambda device: work.waits.append("wait") or wait(device)),
            mock.patch.dict(backends._PACKAGES, cpu=backends._PACKAGES["cuda"]),
            mock.patch.dict(records._NUMPY_TYPES, clear=True),
            mock.patch.object(chunks, "_CPU_VALUES_PER_THREAD", float("inf")),
            _AsOnAGpu(work),
            _Operations(work),
        ):
            stack.enter_context(patch)
        call()
        work.__init__()
        call()
    return work
