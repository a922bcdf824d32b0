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


@triton.jit
def lane_max(value: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return -lane_min(-value, LANES)


@triton.jit
def stacked(values: tl.tuple) -> tl.tensor:
    """Up to 16 1-D tensors, a power of two of them, as the columns of a tile. Each stays in its thread."""
    parts = values
    for _ in tl.static_range(4):
        if len(parts) > 1:
            joined: tl.tuple = ()
            for k in tl.static_range(len(parts) // 2):
                joined += (tl.join(parts[k], parts[k + len(parts) // 2]),)
            parts = joined
    return tl.reshape(parts[0], (values[0].shape[0], len(values)))


@triton.jit
def store_run(places: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    """Store a tuple of up to 16 values from each thread's place on.

    Long ones go as one tile: that coalesces, and Triton's compile time grows with the number of stores.
    """
    if len(values) <= 4:
        for k in tl.static_range(len(values)):
            tl.store(places + k, values[k], mask=mask)
    else:
        WIDTH: tl.constexpr = 8 if len(values) <= 8 else 16
        run = tl.arange(0, WIDTH)[None, :]
        tile = stacked(values + values[: WIDTH - len(values)])
        tl.store(places[:, None] + run, tile, mask=mask[:, None] & (run < len(values)))
