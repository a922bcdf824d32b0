"""Rows as padded float64 tensors, for the methods that are matrix products. Autograd can follow these."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.rows import Rows

_CPU_BYTES, _GPU_BYTES = 1 << 22, 1 << 27  # of x or y in a block
_LARGEST_BYTES = 1 << 26  # of a design that is copied whole


class Block(NamedTuple):
    """D designs of n rows, each with T targets. Rows that are not used are zero throughout."""

    x: Tensor  # (D, n, d)
    weights: Tensor  # (D, n)
    poisoned: Tensor  # (D,) bool
    labels: Tensor | None  # (D, n)
    targets: Callable[[], Iterator[tuple[Tensor, Tensor]]]  # gives some items, (D, T), and their y, (D, T, n)
    is_raw: bool = False  # then x is too wide to copy, and lies as it was given. Only `columns` reads it.

    def columns(self, share: float = 1.0) -> Iterator[Tensor]:
        """x, some columns at a time: a `share` of as many as there could be."""
        if not self.is_raw:
            yield self.x
            return
        for piece in _split_columns(self.x, share):
            yield piece.to(self.weights.device, torch.float64, copy=True).masked_fill_(
                self.weights[..., None] == 0, 0.0
            )


def block_bytes(device: torch.device) -> int:
    return _CPU_BYTES if device.type == "cpu" else _GPU_BYTES


def is_large(n_rows: Any, n_columns: int) -> Any:
    """Whether a design is too large to copy, for one number of rows or a tensor of them."""
    return 8 * n_rows * n_columns > _LARGEST_BYTES


def piece_length(width: int, share: float = 1.0) -> int:
    """How many rows or columns of a large design to take at once, or a `share` of that."""
    return int(max(_LARGEST_BYTES // (32 * width), 2 * width) * share)


def _split_columns(x: Tensor, share: float = 1.0) -> tuple[Tensor, ...]:
    return x.split(piece_length(x.shape[1], share), 2)


def _is_raw(x: Tensor) -> bool:
    return x.shape[1] < x.shape[2] and is_large(*x.shape[1:]) and not torch.is_grad_enabled()


def _cleaned(rows: Rows, present: Tensor | None, device: torch.device) -> tuple[Tensor, ...]:
    """The x, y, weights and poisoned of dense `rows`, of which those that are not `present` are padding."""
    is_raw, y = _is_raw(rows.x), rows.y.to(device).double()
    x = rows.x if is_raw else rows.x.to(device).double()
    pieces = _split_columns(x) if is_raw else (x.detach(),)
    weights = torch.ones_like(y) if rows.weights is None else rows.weights.to(device).double()
    weights = weights if present is None else weights.where(present.to(device), 0.0)
    is_clean = sum(
        (own.to(device).double().sum(-1) for own in pieces), y.detach() + weights.detach()
    ).isfinite() & (weights > 0)
    if is_clean.all():
        return x, y, weights, ~is_clean.all(1)
    has_nan = y.isnan() | weights.isnan()
    for own in pieces:
        has_nan |= own.isnan().any(-1).to(device)
    poisoned = ((weights != 0) & ~is_clean & ~(has_nan & rows.omit_nan)).any(1)
    x = x if is_raw else x.where(is_clean[..., None], 0.0)
    return x, y.where(is_clean, 0.0), weights.where(is_clean, 0.0), poisoned


def _key(rows: Rows, problems: Tensor) -> tuple[Tensor, ...]:
    return (
        torch.unravel_index(problems, rows.y.shape[:-1])
        if rows.y.ndim > 2
        else (problems,)[: rows.y.ndim - 1]
    )


def _of_items(rows: Rows, items: Tensor, device: torch.device) -> Block:
    key: tuple[Tensor | slice | int | None, ...] = _key(rows, items)
    present = None
    if rows.starts is not None and rows.stops is not None and len(items) == 1 and rows.index is None:
        key = (None, slice(int(rows.starts[items]), int(rows.stops[items])))
    elif rows.starts is not None and rows.stops is not None:
        starts, stops = rows.starts[items, None], rows.stops[items, None]
        positions = starts + torch.arange(int((stops - starts).max()), device=rows.device)
        present = positions < stops
        positions = positions * present
        key = (positions if rows.index is None else rows.index[positions],)
    elif len(items) == 1:  # a view, as the next is
        key = (*map(int, _key(rows, items)), None)
    elif rows.y.ndim == 2 and int(items[-1] - items[0]) == len(items) - 1:  # they are sorted
        key = (slice(int(items[0]), int(items[-1]) + 1),)
    x, y, weights, labels = (None if own is None else own[key] for own in (*rows[:3], rows.labels))
    x, y, weights, poisoned = _cleaned(Rows(x, y, weights, 0, rows.omit_nan), present, device)  # type: ignore[arg-type]
    labels = None if labels is None else labels[..., 0].to(device)
    return Block(x, weights, poisoned, labels, lambda: iter([(items[:, None], y[:, None])]), _is_raw(x))


def _shared(rows: Rows, device: torch.device, budget: float, every: Tensor) -> tuple[Block, Tensor]:
    """The block of those of `every` target that have no gap of their own, and the others."""
    first = (0,) * (rows.y.ndim - 1)
    x, weights, labels = (
        None if own is None else own[first][None] for own in (rows.x, rows.weights, rows.labels)
    )
    design = Rows(x, rows.y.new_zeros(1, rows.longest), weights, 0, rows.omit_nan)  # type: ignore[arg-type]
    x, _, weights, poisoned = _cleaned(design, None, device)
    # A target has a value for each row, and gets a coefficient for each column.
    step, used = (
        max(1, int(min(budget / max(8 * rows.longest, rows.n_features, 1), rows.n_items))),
        weights[0] > 0,
    )
    is_whole = bool(used.all())

    def y_of(items: Tensor) -> Tensor:
        is_run = rows.y.ndim == 2 and int(items[-1] - items[0]) == len(items) - 1
        y = rows.y[int(items[0]) : int(items[-1]) + 1] if is_run else rows.y[_key(rows, items)]
        return y.to(device) if is_whole else y.to(device).where(used, 0)

    is_complete = torch.cat([y_of(some).detach().sum(1).isfinite() for some in every.split(step)]).to(
        rows.device
    )

    def targets() -> Iterator[tuple[Tensor, Tensor]]:
        for some in every[is_complete].split(step) if is_complete.any() else ():
            yield some[None], y_of(some).double()[None]

    labels = None if labels is None else labels[..., 0].to(device)
    return Block(x, weights, poisoned, labels, targets, _is_raw(x)), every[~is_complete]


def piece_of(rows: Rows, items: Tensor, first: int, length: int, device: torch.device) -> Block:
    """Some rows of one item, or of targets of one design that have no gaps."""
    if rows.starts is not None and rows.stops is not None:
        starts = rows.starts + first
        return _of_items(
            rows._replace(starts=starts, stops=rows.stops.clamp(max=starts + length)), items, device
        )
    axis, length = rows.y.ndim - 1, min(length, rows.longest - first)
    x, y, weights, labels = (
        None if own is None else own.narrow(axis, first, length) for own in (*rows[:3], rows.labels)
    )
    rows = Rows(x, y, weights, length, rows.omit_nan, labels=labels)  # type: ignore[arg-type]
    return _of_items(rows, items, device) if len(items) == 1 else _shared(rows, device, math.inf, items)[0]


def alike_targets(rows: Rows, items: Tensor) -> list[Tensor]:
    """The `items` in sets that `piece_of` takes."""
    if not has_one_design(rows):
        return list(items[:, None])
    is_whole = torch.stack([rows.y[tuple(map(int, _key(rows, own)))].sum() for own in items]).isfinite()
    return [
        own for own in (*items[is_whole].split(max(32, rows.n_features)), *items[~is_whole, None]) if len(own)
    ]


def has_one_design(rows: Rows) -> bool:
    return rows.n_items > 1 and all(map(rows.shares, (rows.x, rows.weights, rows.labels)))


def blocks_of(
    rows: Rows,
    device: torch.device,
    extra_columns: int = 0,
    at_once: bool = False,
    only: Tensor | None = None,
) -> Iterator[Block]:
    """Every item of a whole dense batch or a table's groups, on `device`, with little padding.

    The work on a block takes `extra_columns` for each row. `at_once` makes as few blocks as there can be,
    since the backward pass of each costs as much as the whole input. Items outside the mask `only` are
    left out.
    """
    budget, items = (
        math.inf if at_once else block_bytes(device),
        torch.arange(rows.n_items, device=rows.device),
    )
    items = items if only is None else items[only]
    if has_one_design(rows) and len(items):
        block, items = _shared(rows, device, budget, items)
        yield block
    sizes = rows.lengths()[items].double().log2().ceil().clamp(min=0)
    for size in sizes.unique().tolist():
        alike = items[sizes == size]
        item_bytes = 8 * max(1, min(rows.longest, 2**size)) * (rows.n_features + 2 + extra_columns)
        of_items = functools.partial(_of_items, rows, device=device)
        yield from map(of_items, alike.split(max(1, int(min(budget / item_bytes, len(alike))))))


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (weights / weights.sum(1, keepdim=True).clamp(min=2.0**-1000))[:, None] @ values


def centred(values: Tensor, weights: Tensor, intercept: bool) -> tuple[Tensor, Tensor]:
    """(D, n, k) less their weighted means, (D, 1, k), which are zero without an intercept."""
    if not intercept:
        return values, values.new_zeros(len(values), 1, values.shape[2])
    mean = _mean(values, weights)
    return values - mean, mean


def centred_closely(values: Tensor, weights: Tensor, intercept: bool) -> tuple[Tensor, Tensor]:
    """As `centred`, from the heaviest row. So a constant column becomes zero, and a large mean leaves no
    rounding that could pass for variation."""
    if not (intercept and weights.shape[1]):
        return centred(values, weights, intercept)
    first = values.detach()[torch.arange(len(values), device=values.device), weights.argmax(1), None]
    values = values - first
    mean = _mean(values, weights)
    return values - mean if torch.is_grad_enabled() else values.sub_(mean), mean + first
