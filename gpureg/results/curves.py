"""Loss curves as training leaves them: in pieces, since each run stops when it is done.

One slow problem among a million would otherwise pad them all to its own length.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Piece(NamedTuple):
    items: Tensor  # (chosen,)
    columns: Tensor  # (chosen,): where in its curve each item's first entry belongs
    losses: Tensor  # (chosen, K, entries), NaN once a run has stopped


class Curves(NamedTuple):
    """Run `item * K + k` is an item at its k-th rate. A later piece of a curve overwrites an earlier one."""

    pieces: list[Piece]
    n_items: int
    width: int

    @staticmethod
    def of(history: Tensor, runs: Tensor) -> "Curves":
        """A dense history, (..., width), whose problems in order are `runs`."""
        piece = Piece(runs, torch.zeros_like(runs), history.reshape(len(runs), 1, history.shape[-1]))
        return Curves([piece], len(runs), history.shape[-1])

    def _stretches(self, runs: Tensor) -> Iterator[tuple[Tensor, int, Tensor]]:
        """Some places in `runs`, the column at which their losses start, and those; earliest first."""
        n_rates = self.pieces[0].losses.shape[1]
        items, rates = runs // n_rates, runs % n_rates
        for piece in self.pieces:
            slots = items.new_full((self.n_items,), -1)
            slots[piece.items] = torch.arange(len(piece.items), device=items.device)
            places = (slots[items] >= 0).nonzero()[:, 0]
            slots = slots[items[places]]
            columns = piece.columns[slots]
            for column in columns.unique().tolist():
                alike, count = columns == column, max(0, self.width - column)
                yield places[alike], column, piece.losses[slots[alike], rates[places[alike]], :count]

    def dense(self, runs: Tensor) -> Tensor:
        """(*runs.shape, width)."""
        curves = self.pieces[0].losses.new_full((runs.numel(), self.width), math.nan)
        for places, column, losses in self._stretches(runs.flatten()):
            curves[places, column : column + losses.shape[1]] = losses
        return curves.view(*runs.shape, self.width)

    def lengths(self, runs: Tensor, ceiling: float) -> Tensor:
        """(runs,): the entries up to each curve's last loss below `ceiling`."""
        lengths = torch.zeros_like(runs)
        for places, column, losses in self._stretches(runs):
            counts = _counts(losses, ceiling)[:, -1]
            lengths[places] = torch.where(counts > 0, column + counts, lengths[places])
        return lengths

    def held(self, runs: Tensor, first: Tensor, steps: Tensor, ceiling: float) -> Tensor:
        """(runs, steps): the latest loss below `ceiling` after each of `steps`, or else the `first`."""
        curves = first[:, None].repeat(1, len(steps))
        for places, column, losses in self._stretches(runs):
            counts = _counts(losses, ceiling)[:, (steps - column).clamp_(0, losses.shape[1])]
            curves[places] = torch.where(counts > 0, pad(losses, (1, 0)).gather(1, counts), curves[places])
        return curves


def _counts(losses: Tensor, ceiling: float) -> Tensor:
    """(runs, 1 + entries): of the first 0, 1, 2... losses, how many end with one below `ceiling`."""
    numbers = torch.arange(1, losses.shape[1] + 1, device=losses.device)
    return pad(numbers * (losses < ceiling), (1, 0)).cummax(1).values
