"""Loss curves as training leaves them: in pieces, since each run stops when it is done.

One slow problem among a million would otherwise pad them all to its own length.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    items: Tensor  # (chosen,)
    columns: Tensor  # (chosen,): where in its curve each item's first entry belongs
    losses: Tensor  # (chosen, K, entries), NaN once a run has stopped


class Curves(NamedTuple):
    """Run `item * K + k` is an item at its k-th rate. A later piece of a curve overwrites an earlier one."""

    pieces: list[Piece]
    n_items: int
    width: int

    def dense(self, runs: Tensor) -> Tensor:
        """(*runs.shape, width)."""
        sample = self.pieces[0].losses
        items, rates = runs.flatten() // sample.shape[1], runs.flatten() % sample.shape[1]
        curves = sample.new_full((len(items), self.width), math.nan)
        for piece in self.pieces:
            slots = items.new_full((self.n_items,), -1)
            slots[piece.items] = torch.arange(len(piece.items), device=items.device)
            rows = (slots[items] >= 0).nonzero()[:, 0]
            slots = slots[items[rows]]
            columns = piece.columns[slots]
            for column in columns.unique().tolist():
                alike, count = columns == column, min(piece.losses.shape[2], max(0, self.width - column))
                chosen = rows[alike]
                curves[chosen, column : column + count] = piece.losses[slots[alike], rates[chosen], :count]
        return curves.view(*runs.shape, self.width)
