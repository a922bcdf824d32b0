"""What each epoch of SGD is given: its rates, its row order, and how long training may go on."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import checks
from ..core.backends import kernels_for
from ..kernels.rows import Rows
from ..kernels.training import EpochRange, EpochTables
from .options import Rates, positive_numbers
from .tables import remembered

_COSINE_EPOCHS = 1000  # where `epochs` does not say

# Without `epochs`, a problem gets as many as visit this many rows: a power of two, up to the second number.
_BUDGET = (1 << 26, 1 << 17)
_BUDGET_WITH_TOL = (1 << 24, 1 << 15)  # which may be out of reach
_BUDGET_AT_A_FIXED_RATE = (1 << 20, 1 << 13)  # whose noise may never let it get close

FIRST_CYCLE = 16  # epochs
HOTTEST = 1.75  # times the safe rate; 2 is the edge of stability

_ORDER_PLACES = 1 << 26  # in the row orders of one range of epochs
_REMEMBERED_PLACES = 1 << 18


class Schedule(NamedTuple):
    automatic: bool  # the rate
    decay: str | tuple[float, ...] | None  # the option `schedule`
    epochs: int | None
    shuffle: str
    seed: int  # 32 bits
    tol: float | None

    @staticmethod
    def of(rates: Rates, schedule: Any, epochs: Any, shuffle: Any, seed: Any, tol: Any) -> "Schedule":
        epochs = None if epochs is None else checks.whole_number("epochs", epochs, 1)
        tol = None if tol is None else checks.number("tol", tol, zero=True)
        if isinstance(shuffle, bool | np.bool_):
            shuffle = "epoch" if shuffle else "none"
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
        return Schedule(rates.automatic, schedule, epochs, shuffle, int.from_bytes(digest, "little"), tol)

    @property
    def must_converge(self) -> bool:
        return self.epochs is None or self.tol is not None

    @property
    def until_close(self) -> bool:
        return self.epochs is None and self.tol is None

    @property
    def free(self) -> bool:
        """Whether the rates and the epochs are all left to gpureg."""
        return self.until_close and self.automatic and self.decay is None

    @property
    def budget(self) -> tuple[float, int]:
        """The rows to visit, and the most epochs."""
        if self.epochs is not None or self.decay == "cosine":
            return math.inf, self.epochs or _COSINE_EPOCHS
        if not self.automatic:
            return _BUDGET_AT_A_FIXED_RATE
        return _BUDGET if self.tol is None else _BUDGET_WITH_TOL

    def longest_range(self, rows: Rows) -> int:
        """The most epochs whose row orders may be held at once."""
        n_places = rows.longest
        if rows.starts is not None:  # one order for each length
            n_places = min(rows.y.shape[-1], rows.longest * (rows.longest + 1) // 2)
        return max(1, _ORDER_PLACES // max(n_places, 64))

    def _multipliers(self, epochs: np.ndarray) -> np.ndarray:
        if self.decay == "cosine":
            return (1 + np.cos(np.pi * epochs / self.budget[1])) / 2
        if self.decay == "invscaling":
            return (1.0 + epochs) ** -0.5
        return np.ones(len(epochs)) if self.decay is None else np.asarray(self.decay)[epochs]

    def _automatic(self, epochs: np.ndarray) -> np.ndarray:
        """(2, epochs): the multipliers and the noise ratios of the automatic rate.

        At a ratio of 4 its noise would be all of the loss above the optimum. Easy problems come near at
        once under a low one. Their rate is then so low that most of an epoch's noise cancels, and the last
        standard errors go sooner under a rising one. Hard ones have slow directions, where it cancels too,
        so they go through cycles of doubling length that start hot and then cool. One order for all epochs
        gives a bias instead of noise, which only an ever lower rate is sure to remove.
        """
        multipliers, rising = self._multipliers(epochs), (1 + epochs) / 4
        if not self.free:
            calming = 1 if self.shuffle == "epoch" else np.sqrt(1 + epochs / 64)
            return np.stack([multipliers, np.minimum(2.0, rising) / calming])
        length = 2.0 ** np.frexp(np.maximum(epochs, 1))[1] / 2
        phase, cycling = epochs / length - 1, epochs >= FIRST_CYCLE
        hot, cool = 1024 if self.shuffle == "none" else 32, np.minimum(0.5, 16 / np.sqrt(length))
        multipliers[cycling & (phase < 0.5)] = HOTTEST
        return np.stack([multipliers, np.where(cycling, hot * (cool / hot) ** phase, rising**2)])

    def tables(self, span: EpochRange, rows: Rows, batch_size: int) -> EpochTables:
        first, last, device, shuffles = span.first, span.last, rows.device, self.shuffle != "none"
        n_rows = rows.longest if shuffles and rows.starts is None and rows.longest > batch_size else 0
        if (last - first) * (n_rows + 4) > _REMEMBERED_PLACES or isinstance(self.decay, tuple):
            tables = self._tables(first, last, n_rows, device)
        else:
            tables = remembered(Schedule._tables, (self, first, last, n_rows), device)
        if rows.starts is None or not shuffles or not rows.n_items:
            return tables
        lengths, which = rows.lengths()[span.items].unique_consecutive(return_inverse=True)
        edges = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        order = self._order(edges, int(lengths[0]), int(edges[-1]), first, last, device)
        return tables._replace(order=order, order_starts=edges[which])

    def _order(
        self, edges: Tensor | None, longest: int, n_places: int, first: int, last: int, device: torch.device
    ) -> Tensor:
        epochs = range(first, last) if self.shuffle == "epoch" else range(1)
        return kernels_for(device).row_order(edges, longest, n_places, self.seed, epochs, device)

    def _tables(self, first: int, last: int, n_rows: int, device: torch.device) -> EpochTables:
        """With the order of `n_rows`, unless that is 0."""
        epochs = np.arange(first, last)
        order = self._order(None, n_rows, n_rows, first, last, device) if n_rows else None
        if not self.automatic:
            return EpochTables(torch.from_numpy(self._multipliers(epochs)).to(device), None, order, None)
        multipliers, noise_ratios = torch.from_numpy(self._automatic(epochs)).to(device)
        return EpochTables(multipliers, noise_ratios, order, None)
