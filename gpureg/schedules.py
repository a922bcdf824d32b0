"""What each epoch of SGD is given: its rates, its row order, and how long training may go on."""

import hashlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks
from .backends import kernels_for
from .iterative import Rates, positive_numbers
from .kernels.rows import Rows
from .kernels.training import Epochs, Leg

_COSINE_EPOCHS = 1000  # where `epochs` does not say

# Without `epochs`, a problem gets as many as visit this many rows, within these bounds.
_AUTOMATIC_LIMITS = (1 << 24, 200, 50_000)
_FIXED_RATE_LIMITS = (1 << 20, 200, 10_000)  # a fixed rate's noise may never let it get close

_ORDER_PLACES = 1 << 26  # in the row orders of one leg


class Timetable(NamedTuple):
    rates: Rates
    schedule: str | list[float] | None
    epochs: int | None
    shuffle: str
    seed: int  # 32 bits

    @staticmethod
    def of(rates: Rates, schedule: Any, epochs: Any, shuffle: str, seed: Any) -> "Timetable":
        epochs = None if epochs is None else checks.whole_number("epochs", epochs, 1)
        checks.choice("shuffle", shuffle, ("epoch", "once", "none"))
        digest = hashlib.blake2s(str(checks.whole_number("seed", seed)).encode(), digest_size=4).digest()
        if schedule is None or isinstance(schedule, str):
            checks.choice("schedule", schedule, (None, "cosine", "invscaling"))
        else:
            schedule = positive_numbers("schedule", schedule, zero=True)
            epochs = epochs or len(schedule)
            if len(schedule) != epochs:
                raise ValueError(
                    f"schedule has {len(schedule)} multipliers, but epochs={epochs}. Pass one for each epoch."
                )
        return Timetable(rates, schedule, epochs, shuffle, int.from_bytes(digest, "little"))

    def _budget(self) -> tuple[int, int, int]:
        if self.epochs is not None or self.schedule == "cosine":
            return 0, self.epochs or _COSINE_EPOCHS, self.epochs or _COSINE_EPOCHS
        return _AUTOMATIC_LIMITS if self.rates.automatic else _FIXED_RATE_LIMITS

    @property
    def most_epochs(self) -> int:
        return self._budget()[2]

    def limits(self, lengths: Tensor) -> Tensor:
        """The most epochs for items of these lengths."""
        n_rows, least, most = self._budget()
        return (n_rows / lengths.clamp(min=1)).floor_().clamp_(least, most)

    def longest_leg(self, rows: Rows) -> int:
        """The most epochs whose row orders may be held at once."""
        n_places = rows.longest
        if rows.starts is not None:  # one order for each length
            n_places = min(rows.y.shape[-1], rows.longest * (rows.longest + 1) // 2)
        return max(1, _ORDER_PLACES // max(n_places, 64))

    def _multiplier(self, epoch: int) -> float:
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * epoch / self.most_epochs)) / 2
        if self.schedule == "invscaling":
            return (1 + epoch) ** -0.5
        return self.schedule[epoch] if isinstance(self.schedule, list) else 1.0

    def _boldness(self, epoch: int) -> float:
        """At 4, the automatic rate's noise would be all of the loss above the optimum.

        It starts low, so that easy problems end at once, and rises, for the slow directions of hard ones.
        One order for all epochs gives a bias, not noise, and only a falling rate is sure to remove that.
        """
        if self.shuffle == "epoch":
            return min(2.0, (1 + epoch) / 4)
        return 0.5 / (1 + epoch / 8) ** 0.5

    def epochs_of(self, leg: Leg, rows: Rows, batch_size: int) -> Epochs:
        numbers = range(leg.first, leg.last)
        multipliers = (
            [self._multiplier(epoch) for epoch in numbers] if self.schedule else [1.0] * len(numbers)
        )
        table = [[rate * multiplier for multiplier in multipliers] for rate in self.rates.values]
        if self.rates.automatic:
            table.append([self._boldness(epoch) for epoch in numbers])
        rates = torch.tensor(table, dtype=torch.float64, device=rows.device)
        epochs = (
            Epochs(rates[:1], rates[1], None, None)
            if self.rates.automatic
            else Epochs(rates, None, None, None)
        )
        if self.shuffle == "none" or (rows.starts is None and rows.longest <= batch_size):
            return epochs
        edges, starts, longest, n_places = None, None, rows.longest, rows.longest
        if rows.starts is not None and rows.n_items:
            lengths, which = rows.lengths()[leg.items].unique_consecutive(return_inverse=True)
            edges = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            starts, longest, n_places = edges[which], int(lengths[0]), int(edges[-1])
        shuffled = numbers if self.shuffle == "epoch" else range(1)
        order = kernels_for(rows.device).row_order(edges, longest, n_places, self.seed, shuffled, rows.device)
        return epochs._replace(order=order, order_starts=starts)
