"""Labels that are laid out like y: the `order` of the rows, and their `clusters` or `folds`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array, gives_tensors, refuse_lazy
from ..core.backends import CPU
from ..kernels.rows import Rows
from . import shapes
from .groups import Grouping, group_of_each_row, group_rows
from .labels import as_column, category_ranks, encode
from .numbers import read


class Order(NamedTuple):
    ranks: Tensor  # different numbers that rise with it, and with the place among ties; rows last
    grouping: Grouping  # of its distinct values

    def distinct_ranks(self) -> Tensor:
        """Like `ranks`, but the place of each value among the distinct ones."""
        counts = self.grouping.offsets.diff()
        return torch.repeat_interleave(counts, output_size=self.ranks.numel())[self.ranks]


def _shaped(labels: Array, name: str) -> tuple[Array, tuple[int, ...]]:
    """As one column, and the shape that they had."""
    refuse_lazy(labels, name)
    is_flat_list = isinstance(labels, list | tuple) and not (labels and np.ndim(labels[0]))
    if is_flat_list:
        labels = as_column(labels)
    elif not gives_tensors(labels) and len(getattr(labels, "shape", (0,) * hasattr(labels, "type"))) != 1:
        labels = np.asanyarray(labels)  # but a column keeps its time zone
    shape = tuple(getattr(labels, "shape", None) or np.shape(labels))
    return labels if len(shape) == 1 else labels.reshape(-1), shape


def _flattened(labels: Array, name: str, rows: Rows, axis: int) -> tuple[Array, tuple[int, ...]]:
    """`_shaped`, with a shape that must suit y."""
    column, shape = _shaped(labels, name)
    sizes = list(shape)
    if len(sizes) > 1 and -len(sizes) <= axis < len(sizes):
        sizes.append(sizes.pop(axis))
    if sizes[-1:] != [rows.y.shape[-1]] or shapes.broadcast(sizes, rows.y.shape) != rows.y.shape:
        raise ValueError(
            f"{name} has shape {shape}. Pass one value for each row, ({rows.y.shape[-1]},), or "
            "for each value of y." + " For two ways, pass a tuple of two." * (name == "clusters")
        )
    return column, shape


def _rows_last(values: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    return values if len(shape) == 1 else values.view(shape).movedim(axis, -1)


def like_y(values: Array, name: str, rows: Rows, axis: int) -> Tensor:
    """Numbers beside the `rows`, as a view that broadcasts to their y."""
    return shapes.like_targets(read(values, name).values.detach().to(rows.device), name, rows.y.shape, axis)


def order_of(order: Array, rows: Rows, axis: int) -> Order:
    column, shape = _flattened(category_ranks(order), "order", rows, axis)
    grouping = group_rows(column, size := math.prod(shape), rows.device)
    if (missing := size - int(grouping.offsets[-1])) > 0:
        raise ValueError(
            f"order is missing for {missing:,} rows, which then have no place. Drop or fill them."
        )
    ranks = torch.arange(size, device=rows.device)
    if grouping.index is not None:
        ranks = torch.empty_like(ranks).scatter_(0, grouping.index, ranks)
    return Order(_rows_last(ranks, shape, axis), grouping)


def ways_of(clusters: Any) -> tuple[Array, ...]:
    """A tuple of arrays is one for each way."""
    is_several = isinstance(clusters, tuple) and all(
        hasattr(way, "__len__") and not np.isscalar(way) for way in clusters
    )
    ways = () if clusters is None else clusters if is_several else (clusters,)
    if clusters is not None and not 1 <= len(ways) <= 2:
        raise ValueError(f"clusters has {len(ways)} ways. Pass one array of labels, or a tuple of two.")
    return ways


def _codes(column: Array, device: torch.device) -> tuple[Tensor, int]:
    """Float64 whole numbers below a count, or NaN for a missing label; and that count."""
    if isinstance(column, Tensor) and not column.is_cpu:
        grouping = group_rows(column, len(column), device)
        count, codes = (
            len(grouping.labels),
            group_of_each_row(grouping.offsets[1:], grouping.index, len(column)),
        )
        return codes.double().masked_fill_(codes == count, math.nan), count
    coded = encode(as_column(column))
    numbers = (coded.codes - coded.base).astype(np.float64)
    numbers[numbers < 0] = math.nan
    return torch.from_numpy(numbers).to(device), len(coded.labels)


def has_cluster(way: Array) -> np.ndarray:
    """In the shape of one way's labels: whether each is present."""
    column, shape = _shaped(way, "clusters")
    return ~np.isnan(_codes(column, CPU)[0].numpy()).reshape(shape)


def clusters_of(given: Sequence[Array], name: str, rows: Rows, axis: int) -> tuple[Tensor, Tensor | None]:
    """`Rows.labels` before broadcasting, and the mask of the rows that lack one, if any does.

    Two ways give three labels: the last is for their intersection.
    """
    ways, counts = [], []
    for way in given:
        column, shape = _flattened(way, name, rows, axis)
        codes, count = _codes(column, rows.device)
        ways.append(_rows_last(codes, shape, axis))
        counts.append(count)
    if len(ways) == 2:
        both = ways[0] * counts[1] + ways[1]
        ways = [
            *(way.expand_as(both) for way in ways),
            _codes(both.flatten(), rows.device)[0].view(both.shape),
        ]
    last = ways[-1]
    if not (np.isnan(last.numpy()).any() if last.is_cpu else last.isnan().any()):
        return torch.stack(ways).movedim(0, -1) if len(ways) > 1 else last[..., None], None
    return torch.stack(ways).nan_to_num_(0.0).movedim(0, -1), last.isnan()
