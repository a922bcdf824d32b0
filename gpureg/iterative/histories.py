"""One `Fit` from the runs of every chunk: its history, and the best rate of a sweep."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.chunks import map_items
from ..core.records import mapped
from ..kernels.rows import Rows
from ..results.curves import Curves, Piece
from ..results.fit import Fit, fit_of
from ..results.values import Values
from .runs import ChunkRuns, Course

_EAGER_HISTORY = 1 << 20  # entries; a longer history is laid out when it is first read


class Histories:
    """Trains a call chunk by chunk, and collects its history from their ranges."""

    def __init__(self, course: Course, kind: str | None, width: int | None) -> None:
        """`kind` is the `history` option. Without a `width`, the history is as long as the longest run."""
        self._course, self._kind, self._width, self._longest = course, kind, width, 0
        self._pieces: list[Piece] = []

    def _add(self, runs: ChunkRuns, items: slice) -> Tensor | None:
        """The history of a chunk, if it is in one piece; else it is kept."""
        n_iter, entries, rows = runs.job.n_iter, runs.entries, self._course.problems.rows
        recorded = [(span, span.history) for span in runs.spans if span.history is not None]
        if not recorded:
            return None
        (span, only), n_items = recorded[0], n_iter.shape[0]
        if len(recorded) == 1 and span.items is None:
            if self._width == only.shape[-1]:
                return only
            if self._width is None and n_items == rows.n_items > 0:
                return only if self._kind == "auto" else only[..., : int(n_iter.max()) * entries]
        n_rates = runs.sizes.n_rates
        entries = torch.as_tensor(entries, device=n_iter.device).expand(n_items)
        n_iter = n_iter.view(n_items, n_rates)
        if n_items:
            self._longest = max(self._longest, int((n_iter * entries[:, None]).max()))
        for span, losses in recorded:
            chosen = torch.arange(n_items, device=n_iter.device) if span.items is None else span.items
            losses = losses.view(len(chosen), n_rates, losses.shape[-1])
            losses.masked_fill_((n_iter[chosen] == 0)[..., None], math.nan)
            piece = Piece(chosen + items.start, span.first * entries[chosen], losses)
            self._pieces.append(Piece._make(field.to(rows.device) for field in piece))
        return None

    def fit(self, method: str, train: Callable[[ChunkRuns], None], **costs: Any) -> Fit:
        """`train` prepares and follows the runs of a chunk, at the `costs` that `map_items` takes."""

        def job(rows: Rows, items: slice) -> Values:
            train(runs := ChunkRuns(self._course, rows, items))
            return runs.values(self._add(runs, items))

        problems = self._course.problems
        values = map_items(problems.rows, problems.device, job, **costs)
        curves, record = None, values.training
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
