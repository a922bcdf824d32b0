"""Reading each item's rows in another order. No data moves."""

import torch
from torch import Tensor

from ..kernels.rows import Rows
from .arrays import unexpanded
from .staging import row_numbers


def with_order(rows: Rows, index: Tensor) -> Rows:
    """Dense `rows`, read in the order of `index`: (n,) for all, or (items, n)."""
    if index.ndim == 1:
        return rows._replace(index=index)
    items = torch.arange(rows.n_items, device=rows.device)
    starts = items * rows.longest
    index = index.flatten().contiguous()  # a broadcast one with one row a series would stay a view
    return rows._replace(problems=items, starts=starts, stops=starts + rows.longest, index=index)


def dense_order(ranks: Tensor) -> Tensor | None:
    """The row at each position, in the shape of `ranks`; None if that is the position itself."""
    return ranks.argsort(dim=-1, stable=True).contiguous() if (ranks.diff() < 0).any() else None


def sorted_by(rows: Rows, ranks: Tensor) -> Rows:
    """A whole dense batch or groups of a table, sorted by whole numbers that are shaped like y. Ties stay."""
    if not rows.y.numel():
        return rows
    if rows.starts is None:
        index = dense_order(ranks[(0,) * (ranks.ndim - 1)] if rows.shares(ranks) else unexpanded(ranks))
        if index is not None and index.ndim > 1:
            index = index.expand(rows.y.shape).reshape(rows.n_items, -1)
        return rows if index is None else with_order(rows, index)
    places, lengths = row_numbers(rows), rows.lengths()
    positions = dense_order(
        torch.repeat_interleave(lengths).mul_(ranks.max().long() + 1).add_(ranks[places].long())
    )
    ends = lengths.cumsum(0)
    return (
        rows
        if positions is None
        else rows._replace(starts=ends - lengths, stops=ends, index=places[positions])
    )
