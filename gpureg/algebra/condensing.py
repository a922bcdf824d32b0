"""A design too large to copy, as a small one that has the same ridge fits, by QR of one piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import Block, centred_closely


def largest_first(x: Tensor) -> tuple[Tensor, Tensor]:
    """The columns of (D, n, d) as rows, in the order in which QR leaves each its digits; and that order."""
    order = x.detach().abs().amax(1).argsort(1, descending=True)[:, None]
    return x.take_along_dim(order, 2).mT, order


def narrowed(x: Tensor) -> Tensor:
    """(D, n, n) at most: the same rows, in an orthonormal basis."""
    return torch.linalg.qr(largest_first(x)[0], mode="r").R.mT


class Table(NamedTuple):
    """Used rows of one design."""

    values: Tensor  # (n, d + T): x, and then the targets
    weights: Tensor  # (n,)
    labels: Tensor  # (n,)

    def block(self, items: Tensor) -> Block:
        x, y = self.values[None].tensor_split([-len(items)], 2)
        poisoned = torch.zeros(1, dtype=torch.bool, device=x.device)
        return Block(x, self.weights[None], poisoned, self.labels[None], lambda: iter([(items[None], y.mT)]))


def joined(tables: Iterable[Table]) -> Table:
    return Table(*map(torch.cat, zip(*tables, strict=True)))


def _equivalent(table: Table) -> Table:
    """Two rows for each column, with the weight, the mean and the moments of these, which have one label."""
    values, mean = centred_closely(table.values[None], table.weights[None], True)
    total, width = table.weights.sum(), values.shape[2]
    spread = torch.linalg.qr(values[0].mul_((table.weights / total * width).sqrt()[:, None]), mode="r").R
    weights = (total / (2 * width)).expand(2 * width)
    return Table(mean[0] + torch.cat([spread, -spread]), weights, table.labels[:1].repeat(2 * width))


def shortened(tables: Iterable[Table]) -> Table:
    """One table, in which no label has more than two rows for each column."""
    parts: list[Table] = []
    for table in tables:
        table = joined([*parts, table])
        labels, numbers, counts = table.labels.unique(return_inverse=True, return_counts=True)
        is_long = counts > 2 * table.values.shape[1]
        masks = (table.labels == label for label in labels[is_long])
        parts = [Table(*(own[~is_long[numbers]] for own in table))]
        parts += [_equivalent(Table(*(own[mask] for own in table))) for mask in masks]
    return joined(parts)


def each_with_the_rest(
    read: Callable[[int], Table], pieces: range, rest: tuple[Table, ...] = ()
) -> Iterator[tuple[Table, int]]:
    """Each piece, with all the others shortened after it; and how many rows are its own."""
    if len(pieces) == 1:
        own = read(pieces[0])
        yield joined([own, *rest]), len(own.weights)
        return
    halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
    for own_half, other in (halves, halves[::-1]):
        yield from each_with_the_rest(read, own_half, (shortened([*rest, shortened(map(read, other))]),))
