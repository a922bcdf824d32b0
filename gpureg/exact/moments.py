"""`Moments`: what an exact fit needs of its rows, in a form that adds up over streams and shards."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..algebra.data import Data
from ..algebra.sums import merged, sums_bytes, sums_of
from ..core.archive import FilePath
from ..core.arrays import Array
from ..core.chunks import map_items
from ..core.pickling import PickledByValue
from ..core.records import moved, taken
from ..core.storing import store
from ..core.tracing import untraced
from ..inputs.axes import Axis, feature_order, shared_axes
from ..inputs.groups import group_of_each_row, group_rows, joined_labels
from ..inputs.labelling import Labelling
from ..inputs.labels import Key
from ..inputs.lookup import kinds_clash
from ..inputs.origins import nearest_zero
from ..inputs.penalties import Batch, limits_of, penalty_options, ridge_of
from ..inputs.problems import Problems, problems_of
from ..inputs.spec import Inputs, Spec, spec_of
from ..kernels.records import Rule, Sums
from ..results.fit import Fit, setup_of
from ..results.values import Setup, values_of
from .values import solve_data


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
    _sums: Sums
    _n_rows: Tensor  # (problems,) rows offered, used or not
    _eps: Tensor  # (d + 1,), as in `Rule`
    _origin: Tensor | None  # (problems, d + 1): what the rows were counted from
    _setup: Setup  # of their fit, but for the options of `fit`

    @classmethod
    @untraced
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
        spec = spec_of(axis, nan_policy=nan_policy, device=device)
        return moments_of(problems_of(Inputs(X, y, weights, groups, offsets), spec))

    @property
    def groups(self) -> Array | None:
        """(G,): the sorted labels."""
        return self._setup.labels

    @property
    def backend(self) -> str:
        return self._setup.backend

    @property
    def n_features(self) -> int:
        return self._sums.shift.shape[1] - 1

    def __add__(self, other: Any) -> "Moments":
        if isinstance(other, int) and other == 0:  # where sum() starts
            return self
        return add_up([self, other]) if isinstance(other, Moments) else NotImplemented

    __radd__ = __add__

    @untraced
    def fit(
        self,
        *,
        intercept: bool = True,
        ridge: float | Array = 0.0,
        lasso: float | Array = 0.0,
        bounds: Any = None,
        sum_to: float | Array | None = None,
        cov: str | None = None,
        min_obs: int | None = None,
    ) -> Fit:
        """Solve each problem, as `gpureg.fit` would with `repair=False`. `cov` may be "classical".

        Returns a `Fit` whose `coef` is (..., d), or (G, d) in the order of the sorted labels.

        >>> import gpureg
        >>> gpureg.Moments.of([1, 2], [2, 4]).fit(intercept=False).coef.round(6).tolist()
        [2.0]
        """
        spec = spec_of(intercept=intercept, min_obs=min_obs, cov=cov, repair=False)
        spec.check_classical("Moments.fit")
        return self._solved(spec, penalty_options(ridge, lasso, bounds, sum_to), Data)

    def _solved(self, spec: Spec, options: Mapping[str, Any], data_of: Callable[[Sums], Data]) -> Fit:
        """The fit of the rows that `data_of` reads, given their sums."""
        sums, origin, device = self._sums, self._origin, self._n_rows.device
        if origin is not None and not spec.intercept:  # only an intercept can take up an origin
            sums, origin = sums._replace(shift=sums.shift + origin), None
        setup = self._setup._replace(intercept=spec.intercept, cov=spec.cov)
        batch, is_precise = (
            Batch(self.shape, device, setup.labelling, self.groups),
            setup.output.dtype == torch.float64,
        )
        ridge, limits = (
            ridge_of(options, spec._replace(repair=True), batch),
            limits_of(options, spec, batch, self.n_features),
        )
        rule = Rule(spec.intercept, self._eps, is_precise, spec.min_obs, ridge, limits=limits)
        values = values_of(solve_data(data_of(sums), rule, spec), spec.cov)
        group = None if self.groups is None else torch.arange(self.shape[0], device=device)
        values = values._replace(n_rows=self._n_rows, group=group, origin=origin)
        return Fit(values.reshaped(self.shape), setup)

    @untraced
    def save(self, path: FilePath) -> None:
        """Write these moments to one file, for `gpureg.load`. A save that fails leaves the old file whole.

        >>> import gpureg, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gpureg.Moments.of([0, 1], [1, 3]).save(f"{folder}/so-far.gpureg")
        ...     gpureg.load(f"{folder}/so-far.gpureg") + gpureg.Moments.of([2], [5])
        Moments(shape=(), features=1, rows=3)
        """
        store(path, self)

    def __repr__(self) -> str:
        return (
            f"Moments(shape={self.shape}, features={self.n_features}, rows={int(self._sums.n_obs.sum()):,})"
        )


def moments_of(problems: Problems) -> Moments:
    rows, device = problems.rows, problems.device
    sums = map_items(
        rows, device, lambda part, _: sums_of(part, device), item_bytes=sums_bytes(rows), streams_rows=True
    )
    eps = sums.shift.new_ones(rows.n_features + 1) * problems.rule.eps
    return Moments(problems.shape, sums, rows.lengths(), eps, problems.origin, setup_of(problems, "exact"))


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


def _in_order_of(part: Moments, labelling: Labelling) -> Moments:
    """`part` with its features in the order of their names in `labelling`."""
    order = feature_order(labelling.features, part._setup.labelling.features, "A chunk")
    if order is None:
        return part
    sums, columns = part._sums, [*order, len(order)]
    padded = [0, *(column + 1 for column in columns)]
    sums = sums._replace(
        shift=sums.shift[:, columns],
        gram=sums.gram[:, padded][:, :, padded],
        squares=sums.squares[:, columns],
    )
    origin = None if part._origin is None else part._origin[:, columns]
    return replace(part, _sums=sums, _eps=part._eps[columns], _origin=origin)


def _joint_key(first: Key, other: Key, names: list[Any]) -> Key:
    if first.name != other.name and first.name is not None and other.name in names:
        raise ValueError(
            f"Chunks have the key {first.name!r} and {other.name!r} in one place. Give them one order."
        )
    if (first.is_local and other.zone is None) or (other.is_local and first.zone is None):
        raise ValueError(
            f"Some chunks' times are in {first.zone or other.zone}, and others have no zone. Give all a zone."
        )
    return other if other.is_local and not first.is_local else first


def _joint_labelling(parts: Sequence[Moments]) -> Labelling:
    """What the chunks say of their features, problems and keys, which must agree."""
    labellings = [part._setup.labelling for part in parts]
    *batch, _ = shared_axes({f"Chunk {k}": (*own.batch, Axis()) for k, own in enumerate(labellings)})
    features = next((own.features for own in labellings if own.features is not None), None)
    first, *others = [part for part in parts if part.groups is not None and len(part.groups)] or parts[:1]
    keys = first._setup.labelling.keys
    for other in others:
        if clash := kinds_clash(first.groups, other.groups):
            raise TypeError(
                f"One chunk's labels are {clash[0]}, and another's {clash[1]}. Give them one type."
            )
        keys = tuple(
            _joint_key(*pair, [key.name for key in keys])
            for pair in zip(keys, other._setup.labelling.keys, strict=False)
        )
    return labellings[0]._replace(features=features, batch=tuple(batch), keys=keys)


def _about_one_origin(parts: Sequence[Moments], pieces: Sums, owners: Tensor, n_owners: int) -> Tensor | None:
    """Move the shifts of the parts' `pieces` to one origin for each owner, and return those."""
    if all(part._origin is None for part in parts):
        return None
    origins = (torch.zeros_like(part._sums.shift) if part._origin is None else part._origin for part in parts)
    own, has_rows = torch.cat([origin.to(owners.device) for origin in origins]), (pieces.n_obs > 0)[:, None]
    origin = nearest_zero(own, has_rows, owners, n_owners)
    pieces.shift.add_(torch.where(has_rows, own - origin[owners], 0.0))
    return origin


@untraced
def add_up(parts: Sequence[Moments]) -> Moments:
    """The moments of all the parts' rows, on the first one's device."""
    first, device = parts[0], parts[0]._n_rows.device
    for part in parts[1:]:
        _check_alike(first, part)
    labelling = _joint_labelling(parts)
    parts = [_in_order_of(part, labelling) for part in parts]
    if first.groups is None:
        labels, shape = None, first.shape
        owners = torch.arange(math.prod(shape), device=device).repeat(len(parts))
    else:
        every = joined_labels([part.groups for part in parts])
        union = group_rows(every, len(every), device)
        labels, shape = union.labels, (len(union.labels),)
        owners = group_of_each_row(union.offsets[1:], union.index, len(every))
    pieces = Sums._make(map(torch.cat, zip(*(moved(part._sums, device) for part in parts), strict=True)))
    n_rows = owners.new_zeros(math.prod(shape))
    n_rows.index_add_(0, owners, torch.cat([part._n_rows.to(device) for part in parts]))
    origin = _about_one_origin(parts, pieces, owners, len(n_rows))
    owners, order = owners.sort(stable=True)
    sums = merged(taken(pieces, order), owners, len(n_rows))
    # An empty chunk is often of a default type, which says nothing about the data.
    typed = [part for part in parts if part._n_rows.any()] or parts
    eps = torch.stack([part._eps.to(device) for part in typed]).amax(0)
    widest = max((part._setup.output.dtype for part in typed), key=lambda dtype: dtype.itemsize)
    setup = first._setup._replace(
        output=typed[0]._setup.output._replace(dtype=widest),
        labelling=labelling,
        labels=labels,
        n_unlabelled=sum(part._setup.n_unlabelled for part in parts),
    )
    return Moments(shape, sums, n_rows, eps, origin, setup)
