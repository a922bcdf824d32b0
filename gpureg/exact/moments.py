"""`Moments`: what an exact fit needs of its rows, in a form that adds up over streams and shards."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..algebra.covariance import check_cov
from ..algebra.sums import merged, sums_bytes, sums_of
from ..core import checks
from ..core.arrays import Array
from ..core.backends import backend_name, kernels_for
from ..core.parts import map_items, moved, taken
from ..core.pickling import PickledByValue
from ..inputs.groups import unite
from ..inputs.problems import Output, Problems, penalties_of, problems_of
from ..kernels.records import Rule, Sums
from ..kernels.rows import Rows
from ..results.fit import Fit, Setup, Values
from .values import values_of


@dataclass(frozen=True, eq=False, repr=False)
class Moments(PickledByValue):
    """The float64 moments of a batch's rows: about `(d + 2)**2` numbers a problem, however many rows.

    Make them with `Moments.of`. `a + b` and `sum()` give the moments of all the rows together, over
    the union of the labels if they are grouped. They pickle.

    >>> import gpureg
    >>> chunks = [([0, 1], [1, 3]), ([2, 3], [5, 7])]
    >>> sum(gpureg.Moments.of(X, y) for X, y in chunks).fit().params.round(6).tolist()
    [1.0, 2.0]
    """

    shape: tuple[int, ...]  # of the batch
    groups: Array | None  # (G,) sorted labels
    backend: str
    _sums: Sums
    _n_rows: Tensor  # (problems,) rows offered, used or not
    _eps: float  # of X's type
    _output: Output
    _n_unlabelled: int

    @classmethod
    def of(
        cls,
        X: Array,
        y: Array,
        *,
        groups: Array | None = None,
        offsets: Array | None = None,
        axis: int = -1,
        weights: Array | None = None,
        nan_policy: str = "omit",
        device: str | torch.device | None = None,
    ) -> "Moments":
        """The moments of X (..., n, d) and y (..., n). Every argument means what it does in `fit`.

        >>> import gpureg
        >>> gpureg.Moments.of([0, 1, 2], [1, 3, 5], groups=["b", "a", "b"])
        Moments(shape=(2,), features=1, rows=3)
        """
        layout: dict[str, Any] = {"groups": groups, "offsets": offsets, "axis": axis}
        return moments_of(problems_of(X, y, weights=weights, nan_policy=nan_policy, device=device, **layout))

    @property
    def n_features(self) -> int:
        return self._sums.shift.shape[1] - 1

    def __add__(self, other: Any) -> "Moments":
        if isinstance(other, int) and other == 0:  # where sum() starts
            return self
        return add_up([self, other]) if isinstance(other, Moments) else NotImplemented

    __radd__ = __add__

    def fit(
        self,
        *,
        intercept: bool = True,
        ridge: float | Array = 0.0,
        cov: str | None = None,
        min_obs: int | None = None,
    ) -> Fit:
        """Solve each problem, as `gpureg.fit` would with `repair=False`. `cov` may be "classical".

        Returns a `Fit` whose `coef` is (..., d), or (G, d) in the order of the sorted labels.

        >>> import gpureg
        >>> gpureg.Moments.of([1, 2], [2, 4]).fit(intercept=False).coef.round(6).tolist()
        [2.0]
        """
        if isinstance(cov, str) and cov.startswith("H"):
            raise ValueError(f"cov={cov!r} needs the rows. Pass cov='classical', or use gpureg.fit.")
        rule = self._rule(intercept, ridge, cov, min_obs)._replace(repairing=False)
        check_cov(cov, None, rule.ridge, (None, "classical"))
        solution = kernels_for(self._n_rows.device).factor(self._sums, rule)
        return self._result(values_of(solution, rule, cov), rule.intercept, cov)

    def _rule(self, intercept: bool, ridge: float | Array, cov: str | None, min_obs: int | None) -> Rule:
        return Rule(
            checks.flag("intercept", intercept),
            self._eps,
            precise=self._output.dtype == torch.float64,
            min_obs=0 if min_obs is None else max(1, checks.whole_number("min_obs", min_obs, 0)),
            ridge=penalties_of(ridge, self.shape, self._n_rows.device, may_wait=True),
            cov=cov is not None,
            keep_factor=cov is not None,
        )

    def _result(self, values: Values, intercept: bool, cov: str | None) -> Fit:
        group = None if self.groups is None else torch.arange(self.shape[0], device=self._n_rows.device)
        values = values._replace(n_rows=self._n_rows, group=group).reshaped(self.shape)
        setup = Setup("exact", intercept, cov, self.backend, self._output, self.groups, self._n_unlabelled)
        return Fit(values, setup)

    def __repr__(self) -> str:
        return (
            f"Moments(shape={self.shape}, features={self.n_features}, rows={int(self._sums.n_obs.sum()):,})"
        )


def moments_of(problems: Problems) -> Moments:
    def job(rows: Rows, _: slice) -> Sums:
        return sums_of(rows, problems.device)

    rows, backend = problems.rows, backend_name(problems.device)
    sums = map_items(rows, problems.device, job, item_bytes=sums_bytes(rows), streams_rows=True)
    return Moments(
        problems.shape,
        problems.labels,
        backend,
        sums,
        rows.lengths(),
        problems.rule.eps,
        problems.output,
        problems.n_unlabelled,
    )


def _check_alike(first: Moments, other: Moments) -> None:
    if (first.groups is None) != (other.groups is None):
        raise ValueError("Grouped and ungrouped moments cannot be added. Pass groups= for all or for none.")
    if first.n_features != other.n_features:
        raise ValueError(
            f"Moments of {first.n_features} and of {other.n_features} features cannot be added. "
            "Every chunk needs the same columns."
        )
    if first.groups is None and first.shape != other.shape:
        raise ValueError(
            f"Moments of shapes {first.shape} and {other.shape} cannot be added. Every chunk must hold "
            "rows of the same problems, or name its problems with groups=."
        )


def add_up(parts: Sequence[Moments], choose_eps: Callable[..., float] = max) -> Moments:
    """The moments of all the parts' rows, on the first one's device."""
    first, device = parts[0], parts[0]._n_rows.device
    for part in parts[1:]:
        _check_alike(first, part)
    if first.groups is None:
        labels, shape = None, first.shape
        owners = torch.arange(math.prod(shape), device=device).repeat(len(parts))
    else:
        labels, owners = unite([part.groups for part in parts], device)
        shape = (len(labels),)
    pieces = Sums._make(map(torch.cat, zip(*(moved(part._sums, device) for part in parts), strict=True)))
    n_rows = owners.new_zeros(math.prod(shape))
    n_rows.index_add_(0, owners, torch.cat([part._n_rows.to(device) for part in parts]))
    owners, order = owners.sort(stable=True)
    sums = merged(taken(pieces, order), owners, len(n_rows), even=len(owners) == len(parts) * len(n_rows))
    # An empty chunk is often of a default type, which says nothing about the data.
    typed = [part for part in parts if part._n_rows.any()] or parts
    widest = max((part._output.dtype for part in typed), key=lambda dtype: dtype.itemsize)
    return replace(
        first,
        shape=shape,
        groups=labels,
        _sums=sums,
        _n_rows=n_rows,
        _eps=choose_eps(part._eps for part in typed),
        _n_unlabelled=sum(part._n_unlabelled for part in parts),
        _output=typed[0]._output._replace(dtype=widest),
    )
