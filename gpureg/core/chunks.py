"""Running a job in chunks, so that memory stays bounded and Ctrl-C is heard.

A job is a function of resident `Rows`. It may be handed the whole batch where it lies, or one run
of items after another, each copied to the working device and type.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.records import allocate
from ..kernels.rows import Rows
from .arrays import quiet, unexpanded
from .records import Record, mapped, moved
from .staging import is_resident, row_numbers, stage, stream

_SCRATCH_BYTES = 1 << 28
_STAGED_BYTES = 1 << 27  # up to four staged chunks are alive at once
_CPU_VALUES_PER_THREAD = 1 << 30  # read in about a second


def _staged_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _STAGED_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(_STAGED_BYTES, max(1 << 20, (torch.cuda.mem_get_info(device)[0] + cached) // 16))


def _staged_row_bytes(rows: Rows) -> float:
    """What a staged copy takes for each row of each item, at most."""
    if rows.starts is not None or rows.problems is not None:  # gathered, with its indices
        return 8.0 * (rows.n_features + 6 + 3 * (rows.labels is not None))
    tensors = (unexpanded(tensor) for tensor in (*rows[:3], rows.labels) if tensor is not None)
    size = sum(
        tensor.numel() * (max(4, tensor.itemsize) if tensor.is_floating_point() else 8) for tensor in tensors
    )
    return size / max(1, rows.y.numel())


def _rectangles(rows: Rows, most: int, first: int = 0) -> Iterator[tuple[slice, Rows]]:
    """Dense rows as views of at most `most` problems, in order."""

    def view(key: int | slice) -> Rows:
        weights, labels = (None if own is None else own[key] for own in (rows.weights, rows.labels))
        return rows._replace(x=rows.x[key], y=rows.y[key], weights=weights, labels=labels)

    inner = math.prod(rows.y.shape[1:-1])
    if inner > most:
        for outer in range(len(rows.y)):
            yield from _rectangles(view(outer), most, first + outer * inner)
        return
    n_chunks = -(-len(rows.y) // (most // inner))
    step = -(-len(rows.y) // n_chunks)
    for outer in range(0, len(rows.y), step):
        chunk = view(slice(outer, outer + step))
        yield slice(first + outer * inner, first + outer * inner + chunk.n_items), chunk


def _cut(
    rows: Rows, device: torch.device, item_bytes: float, row_bytes: float, passes: float
) -> list[tuple[slice, Rows]]:
    """Runs of items that each keep within the limits, or hold a single item."""
    # The shares of one chunk that an item and a row take.
    item_share, row_share = item_bytes / _SCRATCH_BYTES, row_bytes / _SCRATCH_BYTES
    if not is_resident(rows, device):
        row_share += _staged_row_bytes(rows) / _staged_bytes(device)
    if device.type == "cpu":
        values = (rows.n_features + 2) * (1 + rows.n_features / 32) * passes
        row_share = max(row_share, values / (_CPU_VALUES_PER_THREAD * torch.get_num_threads()))
    n_items, largest = rows.n_items, item_share + row_share * rows.longest
    if n_items <= 1 or n_items * largest <= 1:
        return [(slice(0, n_items), rows)]
    if rows.starts is None and rows.problems is None:
        return list(_rectangles(rows, max(1, int(1 / largest))))
    ends = (rows.lengths().cpu().double() * row_share + item_share).cumsum(0)
    chunks, first = [], 0
    while first < n_items:
        taken = float(ends[first - 1]) if first else 0.0
        last = max(first + 1, int(torch.searchsorted(ends, taken + 1, right=True)))
        chunk = rows.take(slice(first, last))
        chunks.append((slice(first, last), chunk._replace(longest=int(chunk.lengths().max()))))
        first = last
    return chunks


def _staged(
    chunks: Sequence[tuple[slice, Rows]], device: torch.device, streams_rows: bool
) -> Iterator[tuple[tuple[slice, Rows], Rows]]:
    def too_large(rows: Rows) -> bool:
        if not streams_rows or rows.n_items != 1 or is_resident(rows, device):
            return False
        return rows.longest * _staged_row_bytes(rows) > _staged_bytes(device)

    sources = [rows for _, rows in chunks]
    wanted = [not too_large(rows) for rows in sources]
    if len(chunks) == 1:
        return iter([(chunks[0], stage(sources[0], device) if wanted[0] else sources[0])])
    return zip(chunks, stream(sources, device, wanted), strict=True)


def _copy(items: slice, target: Tensor, source: Tensor) -> None:
    quiet(target)[items] = quiet(source.to(target.device))


def map_items(
    rows: Rows,
    device: torch.device,
    job: Callable[[Rows, slice], Record],
    *,
    item_bytes: float = 0,
    row_bytes: float = 0,
    passes: float = 1,
    streams_rows: bool = False,
) -> Record:
    """Join the records of `job(resident rows, their items)`, on the device that holds `rows`.

    The job takes `item_bytes` and `row_bytes` of scratch, and costs `passes` exact fits. If it
    `streams_rows`, an item too large to stage is handed over where it lies.
    """
    chunks = _cut(rows, device, item_bytes, row_bytes, passes)
    joined: Any = None
    for (items, _), staged in _staged(chunks, device, streams_rows):
        record: Any = job(staged, items)
        if len(chunks) == 1:
            return record if device == rows.device else moved(record, rows.device)
        if joined is None:
            joined = mapped(
                lambda field: allocate((rows.n_items, *field.shape[1:]), rows.device, field.dtype), record
            )
        mapped(functools.partial(_copy, items), joined, record)
    return joined


def map_rows(
    rows: Rows,
    device: torch.device,
    job: Callable[[Rows, slice, list[Tensor]], None],
    outputs: Sequence[Tensor],
    *,
    item_bytes: float = 0,
    row_bytes: float = 0,
    passes: float = 1,
) -> None:
    """Have `job(resident rows, their items, outputs)` write a result for each row of each item.

    `outputs` are contiguous, beside `rows`, and shaped like `rows.y` plus any trailing axes; the job's
    are the same for its own rows. `rows` is a whole dense batch or any groups of one table.
    """
    if device != rows.device or (rows.starts is not None and not is_resident(rows, device)):
        row_bytes += sum(output.nbytes for output in outputs) / max(1, rows.y.numel())
    trailing = [output.shape[rows.y.ndim :] for output in outputs]
    for (items, source), staged in _staged(_cut(rows, device, item_bytes, row_bytes, passes), device, False):
        if rows.starts is None:
            flat = (output.view(rows.n_items, *output.shape[rows.y.ndim - 1 :]) for output in outputs)
            targets = [
                output[items].view(source.y.shape + tail) for output, tail in zip(flat, trailing, strict=True)
            ]
        else:
            targets = list(outputs)
        if staged is source or (rows.starts is None and device == rows.device):
            job(staged, items, targets)
        elif staged.y.numel():
            results = [
                allocate((*staged.y.shape, *tail), device, output.dtype)
                for output, tail in zip(outputs, trailing, strict=True)
            ]
            job(staged, items, results)
            where = ... if rows.starts is None else row_numbers(source)
            for target, result in zip(targets, results, strict=True):
                target[where] = result.to(rows.device)
