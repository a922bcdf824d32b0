"""Exact fits of problems whose rows span Dask partitions.

One visit to the shards merges their moments. Repair and robust errors visit them again, so no
process ever holds all the rows of a problem.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dask
import numpy as np
from torch import Tensor

from ..algebra.data import Data
from ..core.arrays import Array, as_tensor
from ..core.records import taken
from ..exact.moments import add_up
from ..inputs.groups import joined_labels
from ..inputs.labelling import Labelling
from ..inputs.numbers import read
from ..inputs.spec import Inputs, Spec
from ..kernels.records import Sandwich, Solution, Sums
from ..results.fit import Fit
from .shards import Partial, Shard, Trimmed, Visitor, combine

_FAN_IN = 8
_KEPT_BYTES = 1 << 29  # of flagged rows, held by the workers between passes instead of being read again


def check_options(
    solver: Callable[[Inputs, Spec], Fit], example: Shard, options: dict[str, Any], spec: Spec
) -> None:
    """Raise what `solver` would for these options, before any task runs. `example` has no rows."""
    ridge = options.get("ridge", 0)
    ridge = as_tensor(ridge, "ridge").sum().item() if np.ndim(ridge) else ridge
    X, y = (read(example[name], name).values[None][:0] for name in ("X", "y"))
    solver(
        Inputs(X, y, per_problem={"ridge": ridge}),
        spec._replace(device=None, cov="HC0" if spec.cov == "cluster" else spec.cov),
    )


def refuse_across_blocks(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name} is not supported where a problem's rows span Dask blocks or partitions. Rechunk the "
                "rows to -1, or call .compute() on the input."
            )


def _reduced(
    task: Callable[[Shard], Any], shards: Sequence[Any], merge: Callable[[Sequence[Any]], Any]
) -> Any:
    """Merge the results of a task on each shard, in a tree that keeps their order."""
    # As nodes of their own, the functions' arrays travel to each worker once.
    task_node, merge_node = (dask.delayed([function], traverse=False) for function in (task, merge))
    level = [dask.delayed(_apply)(task_node, shard) for shard in shards]
    while len(level) > 1:
        level = [
            dask.delayed(_apply)(merge_node, level[first : first + _FAN_IN])
            for first in range(0, len(level), _FAN_IN)
        ]
    return level[0].compute()


def _apply(function: Sequence[Callable[[Any], Any]], argument: Any) -> Any:
    return function[0](argument)


def _complete(partial: Partial, count: int) -> Tensor:
    return partial.values.new_zeros(count, *partial.values.shape[1:]).index_copy_(0, *partial)


class _Shards(Data):
    """The problems `labels` of some shards, which have `n_rows` each and `sums` in all."""

    def __init__(
        self, shards: Sequence[Any], visitor: Visitor, labels: Array, n_rows: Tensor, sums: Sums
    ) -> None:
        super().__init__(sums)
        self.shards, self.visitor, self.labels, self._n_rows = shards, visitor, labels, n_rows

    def take(self, items: Tensor) -> "_Shards":
        return _Shards(
            self.shards,
            self.visitor,
            self.labels[items.numpy()],
            self._n_rows[items],
            taken(self._sums, items),
        )

    def for_repair(self, items: Tensor) -> "_Shards":
        chosen = self.take(items)
        if 8 * self._sums.gram.shape[1] * chosen._n_rows.sum() <= _KEPT_BYTES:
            labels = dask.delayed(chosen.labels, traverse=False)
            chosen.shards = dask.persist(
                *(dask.delayed(self.visitor.extract)(shard, labels) for shard in self.shards)
            )
        return chosen

    def _visit(self, method: Callable[..., Partial], *arguments: Any, how: str = "sum") -> Tensor:
        labels, merge = self.labels, functools.partial(combine, how=how)
        return _complete(
            _reduced(lambda shard: method(shard, labels, *arguments), self.shards, merge), len(labels)
        )

    def gram(self, centre: Tensor, basis: Tensor) -> Tensor:
        return self._visit(self.visitor.gram, centre, basis)

    def peak(self) -> Tensor:
        return self._visit(self.visitor.peak, how="amax")

    def sandwich(self, solution: Solution, kind: Sandwich) -> Solution:
        sent = solution._replace(basis=None, pivots=None, norms=None)
        if kind.lags is None:
            return solution._replace(ratio=self._visit(self.visitor.meat, sent, kind))
        return solution._replace(ratio=_autocorrelated_meat(self, sent, kind.lags))


def _autocorrelated_meat(data: _Shards, solution: Solution, lags: int) -> Tensor:
    """Shards are trimmed to their ends, and joined ends are trimmed again, up to the root of the tree."""
    visitor, labels = data.visitor, data.labels

    def trim(shard: Shard) -> Trimmed:
        return visitor.trim(shard, labels, solution, lags)

    def merge(parts: Sequence[Trimmed]) -> Trimmed:
        columns = {name: [part.ends[name] for part in parts] for name in parts[0].ends}
        joined = {"groups": joined_labels(columns.pop("groups"))}
        lost, ends = trim(joined | {name: np.concatenate(column) for name, column in columns.items()})
        return Trimmed(combine([lost, *(part.lost for part in parts)]), ends)

    lost, ends = _reduced(trim, data.shards, merge)
    rest = visitor._replace(spec=visitor.spec._replace(device=None)).meat(
        ends, labels, solution, Sandwich(lags=lags)
    )
    return _complete(combine([lost, rest]), len(labels))


def fit_shards(
    shards: Sequence[Any],
    options: dict[str, Any],
    spec: Spec,
    shape: tuple[int, ...] | None,
    labelling: Labelling | None = None,
) -> Fit:
    """The exact fit of delayed shards, whose problems are a batch of `shape`, or else groups."""
    moments = _reduced(Visitor(spec).moments, shards, add_up)
    visitor = Visitor(spec, None if moments._origin is None else (moments.groups, moments._origin))
    data_of = functools.partial(_Shards, shards, visitor, moments.groups, moments._n_rows)
    setup = moments._setup
    if labelling is not None:
        setup = setup._replace(labelling=labelling._replace(keys=labelling.keys or setup.labelling.keys))
    if shape is not None:
        moments, setup = replace(moments, shape=shape), setup._replace(labels=None)
    return replace(moments, _setup=setup)._solved(spec, options, data_of)
