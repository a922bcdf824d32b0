"""Bringing rows to where a kernel can read them: onto its device, as float32 or float64."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from ..kernels.rows import Rows
from .arrays import unexpanded

_KERNEL_TYPES = (torch.float32, torch.float64)
_CHUNKS_AHEAD = 2
_QUIET_SECONDS = 2.0


def is_resident(rows: Rows, device: torch.device) -> bool:
    """Whether kernels on `device` can read the rows where they lie."""
    return (
        rows.device == device
        and rows.x.dtype in _KERNEL_TYPES
        and rows.y.dtype in _KERNEL_TYPES
        and (rows.weights is None or rows.weights.dtype in _KERNEL_TYPES)
    )


def row_numbers(rows: Rows) -> Tensor:
    """The rows of every item, one item after another."""
    starts, lengths = rows.ranges()[0], rows.lengths()
    firsts = torch.repeat_interleave(starts - lengths.cumsum(0) + lengths, lengths)
    positions = firsts + torch.arange(len(firsts), device=rows.device)
    return positions if rows.index is None else rows.index[positions]


def alone(rows: Rows) -> Rows:
    """The same items, over tensors that hold their rows and no others."""
    if rows.starts is None and rows.problems is None:
        return rows
    (starts, stops), lengths, batch = rows.ranges(), rows.lengths(), rows.y.shape[:-1]
    problems = torch.arange(rows.n_items, device=rows.device) if rows.problems is None else rows.problems
    one_problem = rows.n_items and (not batch or (problems == problems[0]).all())
    if one_problem and rows.index is None and torch.equal(starts[1:], stops[:-1]):
        problem = map(int, torch.unravel_index(problems[0], batch)) if batch else ()
        key: tuple[object, ...] = (*problem, slice(int(starts[0]), int(stops[-1])))
    else:
        owners = torch.unravel_index(problems.repeat_interleave(lengths), batch) if batch else ()
        key = (*owners, row_numbers(rows))
    x, y, weights, labels = (None if own is None else own[key] for own in (*rows[:3], rows.labels))  # type: ignore[index]
    ends = lengths.cumsum(0)
    return Rows(x, y, weights, rows.longest, rows.omit_nan, None, ends - lengths, ends, labels=labels)  # type: ignore[arg-type]


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device.type == "cpu" and device.type == "cuda":
        # torch keeps pinned buffers for reuse, and holds each back until its copy has ended.
        pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


def _readable(tensor: Tensor, device: torch.device) -> Tensor:
    sent = _sent(unexpanded(tensor.detach()), device)
    if sent.dtype not in _KERNEL_TYPES:
        sent = sent.to(torch.float32 if sent.is_floating_point() else torch.float64)
    return sent.expand(tensor.shape)


def stage(rows: Rows, device: torch.device) -> Rows:
    """`rows` itself if it is resident, or else a copy of just its items. Broadcast axes stay broadcast."""
    if is_resident(rows, device):
        return rows
    rows = alone(rows)
    return rows._replace(
        x=_readable(rows.x, device),
        y=_readable(rows.y, device),
        weights=None if rows.weights is None else _readable(rows.weights, device),
        labels=None if rows.labels is None else _readable(rows.labels, device),
        starts=None if rows.starts is None else _sent(rows.starts, device),
        stops=None if rows.stops is None else _sent(rows.stops, device),
    )


def _staged_ahead(chunks: Sequence[Rows], device: torch.device, wanted: Sequence[bool]) -> Iterator[Rows]:
    """Stage on a thread, and onto a GPU from elsewhere on a side stream, to overlap the caller's work."""
    home = chunks[0].device
    # Streams belong to threads: data on a GPU is ready only on the caller's own.
    source = torch.cuda.current_stream(home) if home.type == "cuda" else None
    side = torch.cuda.Stream(device) if device.type == "cuda" and home != device else None

    def prepare(number: int) -> tuple[Rows, torch.cuda.Event | None]:
        if not wanted[number]:
            return chunks[number], None
        with ExitStack() as streams:
            for own in (source, side):  # each GPU has a current stream of its own
                if own is not None:
                    streams.enter_context(torch.cuda.stream(own))
            return stage(chunks[number], device), None if side is None else side.record_event()

    with ThreadPoolExecutor(1, "gpureg-staging") as pool:
        ahead: deque[Callable[[], tuple[Rows, torch.cuda.Event | None]]] = deque()
        for number in range(len(chunks) + _CHUNKS_AHEAD):
            if number < len(chunks):
                try:
                    ahead.append(pool.submit(prepare, number).result)
                except RuntimeError:  # pools take no work once the main thread has returned
                    ahead.append(partial(prepare, number))
            if number >= _CHUNKS_AHEAD:
                rows, copied = ahead.popleft()()
                if copied is not None:
                    consumer = torch.cuda.current_stream(device)
                    consumer.wait_event(copied)
                    for field in rows:
                        if isinstance(field, Tensor):
                            field.record_stream(consumer)
                yield rows


def stream(chunks: Sequence[Rows], device: torch.device, wanted: Sequence[bool]) -> Iterable[Rows]:
    """Each chunk in turn, staged if `wanted`, under a progress bar once the job proves slow."""
    from tqdm.auto import tqdm

    return tqdm(
        chunks if is_resident(chunks[0], device) else _staged_ahead(chunks, device, wanted),
        desc="gpureg",
        total=len(chunks),
        unit="chunk",
        delay=_QUIET_SECONDS,
        leave=False,
        disable=False if "ipykernel" in sys.modules else None,  # None: only on a terminal
    )
