"""One `Fit` from the runs of every chunk: its history, and the best rate of a sweep."""

import math

import torch
from torch import Tensor

from ..core.records import mapped
from ..inputs.problems import Problems
from ..kernels.training import EpochRange
from ..results.curves import Curves, Piece
from ..results.fit import Fit, fit_of
from ..results.values import Values

_EAGER_HISTORY = 1 << 20  # entries; a longer history is laid out when it is first read


class Histories:
    """Collects the history of a fit from its ranges, chunk by chunk."""

    def __init__(self, problems: Problems, kind: str | None, width: int | None) -> None:
        """`kind` is the `history` option. Without a `width`, the history is as long as the longest run."""
        self._problems, self._kind, self._width, self._longest = problems, kind, width, 0
        self._pieces: list[Piece] = []

    def add(
        self, spans: list[EpochRange], n_iter: Tensor, items: slice, entries: Tensor | int
    ) -> Tensor | None:
        """The history of a chunk, if it is in one piece; else it is kept. Items have `entries` an epoch."""
        recorded = [(span, span.history) for span in spans if span.history is not None]
        if not recorded:
            return None
        (span, only), n_items = recorded[0], n_iter.shape[0]
        if len(recorded) == 1 and span.items is None:
            if self._width == only.shape[-1]:
                return only
            if self._width is None and n_items == self._problems.rows.n_items > 0:
                return only if self._kind == "auto" else only[..., : int(n_iter.max()) * entries]
        home, n_rates = self._problems.rows.device, math.prod(n_iter.shape[1:])
        entries = torch.as_tensor(entries, device=n_iter.device).expand(n_items)
        n_iter = n_iter.view(n_items, n_rates)
        if n_items:
            self._longest = max(self._longest, int((n_iter * entries[:, None]).max()))
        for span, losses in recorded:
            chosen = torch.arange(n_items, device=n_iter.device) if span.items is None else span.items
            losses = losses.view(len(chosen), n_rates, losses.shape[-1])
            losses.masked_fill_((n_iter[chosen] == 0)[..., None], math.nan)
            piece = Piece(chosen + items.start, span.first * entries[chosen], losses)
            self._pieces.append(Piece._make(field.to(home) for field in piece))
        return None

    def fit(self, values: Values, method: str) -> Fit:
        """The result of runs laid out as (items, K, ...) in a sweep, and else as (items, ...)."""
        problems, curves, record = self._problems, None, values.training
        assert record is not None
        if self._pieces:
            curves = Curves(self._pieces, len(values.status), self._width or self._longest)
            run = torch.arange(values.status.numel(), device=values.status.device).view(values.status.shape)
            record = record._replace(run=run)
            if self._kind != "auto" and run.numel() * curves.width <= _EAGER_HISTORY:
                record, curves = record._replace(history=curves.dense(run), run=None), None
            values = values._replace(training=record)
        if values.status.ndim == 1:
            return fit_of(problems, values, method).with_setup(history=self._kind, curves=curves)
        loss = record.loss_sums[..., 1].nan_to_num(math.inf)
        best = (torch.arange(len(loss), device=loss.device), loss.argmin(1))
        chosen = fit_of(problems, mapped(lambda field: field[best], values), method)
        chosen.with_setup(history=self._kind, curves=curves)
        shape = (loss.shape[1], *problems.shape)
        every = mapped(lambda field: field.transpose(0, 1).reshape(shape + field.shape[2:]), values)
        common = mapped(lambda field: field.expand(shape[0], *field.shape), chosen.tensors)
        every = every._replace(origin=common.origin, n_rows=common.n_rows, group=common.group)
        return chosen.with_sweep(Fit(every, chosen.setup._replace(is_sweep=True)))
