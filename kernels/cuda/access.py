"""Loads and stores of one element in each thread, for kernels with much unrolled arithmetic.

For each `tl.load` or `tl.store` of a tensor, Triton searches the kernel for related ones, in a time that
grows with the square of its size: minutes in all for such kernels. It does not if a loop carries the
pointer. So these have a loop of one turn, which LLVM then removes.
"""

import triton
import triton.language as tl


@triton.jit
def _one() -> tl.tensor:
    return (tl.program_id(0) >= 0).to(tl.int32)


@triton.jit
def load(place: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    """Zero outside `mask`."""
    value = tl.full(place.shape, 0, place.dtype.element_ty)
    for _ in range(_one()):
        value = tl.load(place) if mask is None else tl.load(place, mask=mask, other=0)
        place += 1
    return value


@triton.jit
def store(place: tl.tensor, value: tl.tensor, mask: tl.tensor = None) -> None:
    for _ in range(_one()):
        tl.store(place, value, mask=mask)
        place += 1
