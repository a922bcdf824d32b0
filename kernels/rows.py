"""`Rows`: where the rows of a batch of problems lie. Every layout reaches the kernels as this."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Strided tensors, and the items of work to do on them.

    Item i reads positions `starts[i]:stops[i]` of problem `problems[i]`, a flat index into the
    batch. Position t is row `index[t]`. Without `problems` item i is problem i, or the only
    problem of a table with no batch axes. Without ranges an item has all n rows, and without
    `index` position t is row t.

    A row is *used* unless its weight is zero or it holds a NaN. A used row with an infinity or a
    negative weight *poisons* its item, and so does a NaN row of nonzero weight unless `omit_nan`.
    Kernels read float32 and float64, in any mix.
    """

    x: Tensor  # (*batch, n, d), any strides, zero along broadcast axes
    y: Tensor  # (*batch, n)
    weights: Tensor | None  # (*batch, n)
    longest: int  # no item has more rows
    omit_nan: bool = True
    problems: Tensor | None = None  # (items,) int64, contiguous like the next three
    starts: Tensor | None = None  # (items,)
    stops: Tensor | None = None  # (items,)
    index: Tensor | None = None  # type: ignore[assignment]  # (positions,)
    cut: int = 0  # for moments and runs alone: each dense problem is so many items, of `longest` rows at most
    labels: Tensor | None = None  # (*batch, n, k), whole numbers in float64: clusters, or an order

    @property
    def n_features(self) -> int:
        return self.x.shape[-1]

    @property
    def n_items(self) -> int:
        listed = self.problems if self.starts is None else self.starts
        return math.prod(self.y.shape[:-1]) * max(1, self.cut) if listed is None else listed.shape[0]

    @property
    def device(self) -> torch.device:
        return self.y.device

    def levels(self) -> list[tuple[int, int, int, int]]:
        """Size, then x, y and weight strides, of the fewest axes that span the batch, innermost first."""
        x_strides, y_strides = self.x.stride(), self.y.stride()
        weight_strides = y_strides if self.weights is None else self.weights.stride()
        levels: list[tuple[int, int, int, int]] = []
        for axis in range(self.y.ndim - 2, -1, -1):
            size = self.y.shape[axis]
            strides = (x_strides[axis], y_strides[axis], weight_strides[axis])
            if size == 1:
                continue
            if levels and strides == tuple(levels[-1][0] * stride for stride in levels[-1][1:]):
                levels[-1] = (levels[-1][0] * size, *levels[-1][1:])
            else:
                levels.append((size, *strides))
        return levels or [(1, 0, 0, 0)]

    def shares(self, tensor: Tensor | None) -> bool:
        """Whether x, or the weights, are the same for all the items of a dense batch. None is."""
        batch = range(self.y.ndim - 1)
        is_broadcast = tensor is None or not any(tensor.stride(k) and tensor.shape[k] > 1 for k in batch)
        return is_broadcast and self.starts is None and not self.cut

    def ranges(self) -> tuple[Tensor, Tensor]:
        """The first and the past-the-end position of each item."""
        if self.starts is not None and self.stops is not None:
            return self.starts, self.stops
        starts = torch.zeros(self.n_items, dtype=torch.int64, device=self.device)
        return starts, starts + self.y.shape[-1]

    def lengths(self) -> Tensor:
        starts, stops = self.ranges()
        return stops - starts

    def take(self, items: Tensor | slice) -> "Rows":
        """Some of the items, in the order given. No data moves."""
        if self.cut:
            numbers = torch.arange(self.n_items, device=self.device)[items]
            starts = numbers % self.cut * self.longest
            stops = (starts + self.longest).clamp_(max=self.y.shape[-1])
            return self._replace(cut=0, problems=numbers // self.cut, starts=starts, stops=stops)
        if self.problems is not None:
            problems: Tensor | None = self.problems[items]
        elif self.starts is not None and self.y.ndim == 1:
            problems = None
        elif isinstance(items, slice):
            problems = torch.arange(*items.indices(self.n_items), device=self.device)
        else:
            problems = items.contiguous()
        if self.starts is None or self.stops is None:
            return self._replace(problems=problems)
        return self._replace(problems=problems, starts=self.starts[items], stops=self.stops[items])

    def split(self, length: int) -> tuple["Rows", Tensor]:
        """Each item cut into pieces of `length` rows, in order, and the item that owns each piece.

        An empty item keeps one empty piece. Dense rows are cut without waiting for the device.
        """
        starts, stops = self.ranges()
        if self.starts is None:
            count = max(1, -(-self.longest // length))
            numbers = torch.arange(self.n_items * count, device=self.device)
            owners, within = numbers // count, numbers % count
        else:
            counts = ((stops - starts + length - 1) // length).clamp_(min=1)
            owners = torch.repeat_interleave(counts)
            within = torch.arange(len(owners), device=self.device) - (counts.cumsum(0) - counts)[owners]
        firsts = starts[owners] + within * length
        lasts = torch.minimum(firsts + length, stops[owners])
        pieces = self.take(owners)._replace(starts=firsts, stops=lasts, longest=min(length, self.longest))
        return pieces, owners
