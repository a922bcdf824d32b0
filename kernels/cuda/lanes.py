"""Threads that share an item. In a 1-D tensor with one element a thread, each item has LANES neighbours."""

import triton
import triton.language as tl


@triton.jit
def lane_items(group: tl.tensor, LANES: tl.constexpr, THREADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The int64 item of each thread in the `group`-th run of items, and its lane within that item."""
    thread = tl.arange(0, THREADS)
    return group.to(tl.int64) * (THREADS // LANES) + thread // LANES, thread % LANES


@triton.jit
def lane_sum(value: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Each item's sum, in all its lanes."""
    if LANES > 1:
        items = tl.reshape(value, (value.shape[0] // LANES, LANES))
        value = tl.reshape(tl.broadcast_to(tl.sum(items, 1)[:, None], items.shape), value.shape)
    return value


@triton.jit
def lane_min(value: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Each item's least value, in all its lanes."""
    if LANES > 1:
        items = tl.reshape(value, (value.shape[0] // LANES, LANES))
        value = tl.reshape(tl.broadcast_to(tl.min(items, 1)[:, None], items.shape), value.shape)
    return value
