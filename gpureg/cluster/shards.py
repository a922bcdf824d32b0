"""What a Dask worker does with a shard: some rows of problems whose other rows lie elsewhere.

A shard is a dict of the arrays that `fit` takes. It may also hold `labels`, which name its problems
when `groups` does not, and `start`, its place in the whole.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..algebra.covariance import sandwich
from ..algebra.local import LocalData
from ..algebra.sums import sums_bytes
from ..core.arrays import Array
from ..core.chunks import map_items
from ..core.records import moved, taken
from ..core.staging import alone
from ..exact.moments import Moments, moments_of
from ..inputs.gaps import used_rows
from ..inputs.lookup import find_groups
from ..inputs.origins import for_each_row
from ..inputs.problems import Problems, problems_of
from ..inputs.spec import Inputs, Spec
from ..kernels.records import Sandwich, Solution
from ..kernels.rows import Rows
from .ingest import unpacked

Shard = dict[str, Any]


class Partial(NamedTuple):
    """A result for some of the problems that a visit asked about."""

    positions: Tensor  # (items,), among those problems
    values: Tensor  # (items, ...)


class Trimmed(NamedTuple):
    lost: Partial
    ends: Shard


def on_shard(function: Callable[[Inputs, Spec], Any], spec: Spec, shard: Shard) -> Any:
    """`function` of a shard's inputs. An error tells where the shard lies."""
    arrays = {name: array for name, array in shard.items() if name not in ("labels", "start")}
    try:
        return function(Inputs(**unpacked(arrays)), spec)
    except ValueError as error:
        if not any(shard.get("start", ())):
            raise
        raise ValueError(f"In the Dask block that starts at {shard['start']}: {error}") from error


class Visitor(NamedTuple):
    """Tasks on shards. The device is resolved where a task runs."""

    spec: Spec
    origin: tuple[Array, Tensor] | None = None  # all the labels, and the origin that all shards count from

    def _open(self, shard: Shard) -> Problems:
        problems = on_shard(problems_of, self.spec, shard)
        labels = shard.get("labels", np.zeros(1, np.int64) if problems.labels is None else problems.labels)
        problems, rows = problems._replace(labels=labels, shape=(len(labels),)), problems.rows
        if self.origin is None or problems.origin is None:
            return problems
        apart = for_each_row(rows, problems.origin - self.origin[1][find_groups(self.origin[0], labels)])
        return problems._replace(rows=rows._replace(x=rows.x + apart[..., :-1], y=rows.y + apart[..., -1]))

    def _select(self, shard: Shard, labels: Array) -> tuple[Problems, Tensor]:
        """The shard's problems that are among `labels`, and their positions there."""
        problems = self._open(shard)
        positions = find_groups(labels, problems.labels)
        items = (positions >= 0).nonzero()[:, 0]
        chosen = problems._replace(rows=problems.rows.take(items), labels=problems.labels[items.numpy()])  # type: ignore[index]
        return chosen, positions[items]

    def moments(self, shard: Shard) -> Moments:
        return moments_of(self._open(shard))

    def extract(self, shard: Shard, labels: Array) -> Shard:
        """A shard of just the rows of `labels`."""
        problems, _ = self._select(shard, labels)
        table = alone(problems.rows)
        return _arrays(table, slice(None)) | {"offsets": _offsets(table), "labels": problems.labels}

    def peak(self, shard: Shard, labels: Array) -> Partial:
        problems, positions = self._select(shard, labels)
        return _run(problems, positions, lambda rows, _: LocalData(rows, problems.device).peak())

    def gram(self, shard: Shard, labels: Array, centre: Tensor, basis: Tensor) -> Partial:
        problems, positions = self._select(shard, labels)

        def job(rows: Rows, own: Tensor) -> Tensor:
            data = LocalData(rows, problems.device)
            return data.gram(centre[own].to(rows.device), basis[own].to(rows.device))

        return _run(problems, positions, job)

    def meat(self, shard: Shard, labels: Array, solution: Solution, kind: Sandwich) -> Partial:
        """The shard's share of the solution's `ratio`."""
        return _meat(*self._select(shard, labels), solution, kind)

    def trim(self, shard: Shard, labels: Array, solution: Solution, lags: int) -> Trimmed:
        """Cut each problem to its first and last `lags` used rows, and find the HAC meat that this loses.

        The rows cut are too far from any other shard's to be correlated with them.
        """
        problems, positions = self._select(shard, labels)
        table = alone(problems.rows)
        used = used_rows(table)
        owners, edges = torch.repeat_interleave(table.lengths()), torch.from_numpy(_offsets(table))
        running = torch.nn.functional.pad(used.cumsum(0), (1, 0))
        before, after = running[:-1] - running[edges[owners]], running[edges[owners + 1]] - running[1:]
        kept = used & (torch.minimum(before, after) < lags)
        ends = _arrays(table, kept) | {"groups": problems.labels[owners[kept].numpy()]}  # type: ignore[index]
        cut = (running[edges].diff() > 2 * lags).nonzero()[:, 0]
        long = problems._replace(rows=problems.rows.take(cut))
        whole = _meat(long, positions[cut], solution, Sandwich(lags=lags))
        retained, _ = self._select(ends, problems.labels[cut.numpy()])  # type: ignore[index]
        if lags:
            whole.values.sub_(_meat(retained, positions[cut], solution, Sandwich(lags=lags)).values)
        return Trimmed(whole, ends)


def _run(problems: Problems, positions: Tensor, job: Callable[[Rows, Tensor], Tensor]) -> Partial:
    """`job(rows, their positions)` on each chunk of the problems."""

    def of_chunk(rows: Rows, items: slice) -> Partial:
        return Partial(positions[items], job(rows, positions[items]))

    scratch = 5 * sums_bytes(problems.rows)
    return map_items(problems.rows, problems.device, of_chunk, item_bytes=scratch, streams_rows=True)


def _meat(problems: Problems, positions: Tensor, solution: Solution, kind: Sandwich) -> Partial:
    def job(rows: Rows, own: Tensor) -> Tensor:
        return sandwich(rows, moved(taken(solution, own), rows.device), kind)

    return _run(problems, positions, job)


def _offsets(table: Rows) -> np.ndarray:
    return np.append(0, table.ranges()[1].numpy())


def _arrays(table: Rows, rows: Tensor | slice) -> Shard:
    named = zip(("X", "y", "weights"), table[:3], strict=True)
    return {name: part[rows].numpy().copy() for name, part in named if part is not None}


def combine(partials: Sequence[Partial], how: str = "sum") -> Partial:
    """Add up partials, or with "amax" take their largest values."""
    positions, places = torch.cat([partial.positions for partial in partials]).unique(return_inverse=True)
    values = torch.cat([partial.values for partial in partials])
    places = places.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    total = values.new_zeros(len(positions), *values.shape[1:])
    return Partial(positions, total.scatter_reduce_(0, places, values, how))
