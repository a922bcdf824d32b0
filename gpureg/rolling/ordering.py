"""The order of the rows within each series of a rolling fit."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..inputs import shapes
from ..inputs.groups import Grouping, group_of_each_row, group_rows
from ..inputs.labels import category_ranks
from ..kernels.rows import Rows


class Order(NamedTuple):
    ranks: Tensor  # different numbers that rise with it, and with the place among ties; (n,), or rows last
    grouping: Grouping  # of its distinct values

    def distinct_ranks(self) -> Tensor:
        """Like `ranks`, but the place of each value among the distinct ones."""
        return torch.repeat_interleave(self.grouping.offsets.diff(), output_size=self.ranks.numel())[
            self.ranks
        ]


def order_of(order: Array, rows: Rows, axis: int) -> Order:
    order = category_ranks(order)
    as_it_is = isinstance(order, Tensor) or len(getattr(order, "shape", ())) == 1
    given = order if as_it_is else np.asanyarray(order)  # a column keeps its time zone
    sizes, size = list(given.shape), math.prod(given.shape)
    if len(sizes) > 1 and -len(sizes) <= axis < len(sizes):
        sizes.append(sizes.pop(axis))
    if sizes[-1:] != [rows.y.shape[-1]] or shapes.broadcast(sizes, rows.y.shape) != rows.y.shape:
        raise ValueError(
            f"order has shape {tuple(given.shape)}. Pass one value for each row, ({rows.y.shape[-1]},), or "
            "for each value of y."
        )
    grouping = group_rows(given if len(sizes) == 1 else given.reshape(-1), size, rows.device)
    if (missing := size - int(grouping.offsets[-1])) > 0:
        raise ValueError(
            f"order is missing for {missing:,} rows, which then have no place. Drop or fill them."
        )
    ranks = torch.arange(size, device=rows.device)
    if grouping.index is not None:
        ranks = torch.empty_like(ranks).scatter_(0, grouping.index, ranks)
    return Order(ranks if len(sizes) == 1 else ranks.view(given.shape).movedim(axis, -1), grouping)


def dense_order(ranks: Tensor) -> Tensor | None:
    """The row at each position, in a shape that broadcasts to y's; None if that is the position itself."""
    return ranks.argsort(-1).contiguous() if (ranks.diff() < 0).any() else None


def grouped_order(ranks: Tensor, rows: Rows) -> Rows:
    """`rows`, with each group's rows sorted by `ranks`."""
    keys = torch.repeat_interleave(rows.lengths()).mul_(len(ranks))
    keys += ranks if rows.index is None else ranks[rows.index]
    if not (keys.diff() < 0).any():
        return rows
    positions = keys.argsort()
    return rows._replace(index=positions if rows.index is None else rows.index[positions])


def steps_along(order: Array, places: Tensor, series: Tensor) -> Tensor:
    """How the rank of a column changes from row to row of each series, with rows sorted by `places`."""
    grouping = group_rows(category_ranks(order), len(places), places.device)
    ranks = group_of_each_row(grouping.offsets[1:], grouping.index, len(places))
    ranks.masked_fill_(ranks == len(grouping.labels), -1)
    rows = places.argsort()
    return ranks[rows].diff()[(series[rows].diff() == 0) & (series[rows][1:] >= 0)]


def with_order(rows: Rows, index: Tensor) -> Rows:
    """Dense `rows`, read in the order of `index`: (n,) for all, or (items, n)."""
    if index.ndim == 1:
        return rows._replace(index=index)
    items = torch.arange(rows.n_items, device=rows.device)
    starts = items * rows.longest
    index = index.flatten().contiguous()  # a broadcast one with one row a series would stay a view
    return rows._replace(problems=items, starts=starts, stops=starts + rows.longest, index=index)
