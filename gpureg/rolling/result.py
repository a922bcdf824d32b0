"""`RollingFit`: a `Fit` whose last axis runs over the rows of the data."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import checks
from ..core.arrays import Array, is_lazy, unexpanded
from ..core.records import mapped, put
from ..core.tracing import untraced
from ..inputs import frames, shapes
from ..inputs.axes import are_equal, axes_of
from ..inputs.lookup import match_groups, position_of
from ..kernels.predictions import Predictors
from ..kernels.rows import Rows
from ..kernels.rules import Status
from ..kernels.windows import GROUP_SHIFT
from ..results import prediction
from ..results.fit import Fit
from ..results.tables import taken_rows
from ..results.values import FittedFrame, Values, Windows
from . import ordering

_FOR_NEW_ROWS = "For new rows, use fit.last(), the latest fit of each series, or one row, as in fit[..., -1]."


def places_of(rows: Rows, index: Tensor | None) -> Tensor:
    """The place of each row, shaped like y; -1 for a row in no group. `index` orders dense rows."""
    if rows.starts is None:
        places = torch.arange(rows.longest, device=rows.device) if index is None else index.argsort(-1)
        return places.expand(rows.y.shape)
    origins = (torch.arange(rows.n_items, device=rows.device) << GROUP_SHIFT) - rows.starts
    places = origins.repeat_interleave(rows.lengths())
    places += torch.arange(len(places), device=rows.device)
    return places if rows.index is None else places.new_full(rows.y.shape, -1).scatter_(0, rows.index, places)


def _earlier(places: Tensor, lag: int) -> tuple[Tensor, Tensor]:
    """For each row, the row that lies `lag` places before it, and whether there is one."""
    places = unexpanded(places).contiguous()
    ranked, rows = places.sort(-1)
    wanted = ranked - min(lag, 1 << GROUP_SHIFT)
    nearest = torch.searchsorted(ranked, wanted)
    found = (ranked.gather(-1, nearest) == wanted) & (wanted >> GROUP_SHIFT == ranked >> GROUP_SHIFT)
    sources = torch.empty_like(rows).scatter_(-1, rows, rows.gather(-1, nearest))
    return sources, torch.empty_like(found).scatter_(-1, rows, found)


def _takes_all_series(key: Any) -> bool:
    leading = key[:-1] if isinstance(key, tuple) else ()
    return all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in leading)


def _without_rows(like: Values, shape: tuple[int, ...]) -> Values:
    """The values of so many problems that have no rows."""

    def blank(field: Tensor) -> Tensor:
        return field.new_full(
            shape + field.shape[like.status.ndim :], math.nan if field.is_floating_point() else 0
        )

    values = mapped(blank, like)
    values.status.fill_(Status.TOO_FEW_ROWS.value)
    return values


def _moved_rows(sign: str) -> ValueError:
    return ValueError(
        f"{sign} shows that its rows are not in the order that was fitted, and a rolling fit pairs each row "
        "with its own fit. Pass the rows in that order, or fit these."
    )


def _keeps_rows(key: Any, ndim: int) -> bool:
    """Whether the last axis still runs over the rows of one table, after indexing `ndim` axes by `key`."""
    parts = list(key) if isinstance(key, tuple) else [key]
    arrays = {
        number: part if isinstance(part, Tensor) else np.asarray(part)
        for number, part in enumerate(parts)
        if not (part is None or part is ... or isinstance(part, slice))
    }
    masks = [array for array in arrays.values() if array.dtype in (torch.bool, np.bool_)]
    used = sum(part is not None and part is not ... for part in parts) + sum(mask.ndim - 1 for mask in masks)
    dots = [number for number, part in enumerate(parts) if part is ...]
    if used < ndim and dots in ([], [len(parts) - 1]):
        return True
    last = len(parts) - 1 - (parts[-1] is ...)
    if last not in arrays:
        return parts[last] is not None
    others = [array for number, array in arrays.items() if number != last]
    return arrays[last].ndim == 1 and (
        not others or (len(arrays) == ndim and not any(a.ndim for a in others))
    )


class RollingFit(Fit):
    """The result of `fit_rolling`: a `Fit` of shape (..., n), or (N,) for groups, in the input's row order.

    Selecting series or ranges of rows gives a `RollingFit`. Selecting one row, or `last()`,
    gives a plain `Fit`, which predicts any new rows.

    >>> import gpureg
    >>> fit = gpureg.fit_rolling([0, 1, 2, 3], [0, 1, 3, 6], window=2)
    >>> fit.predict([0, 1, 2, 3], lag=1).round(6).tolist(), fit.last().predict([4]).round(6).tolist()
    ([nan, nan, 2.0, 5.0], [9.0])
    """

    @property
    def _windows(self) -> Windows:
        assert self.tensors.windows is not None
        return self.tensors.windows

    @property
    def groups(self) -> Array | None:
        """(G,): the sorted labels of a grouped fit's series."""
        return self.setup.labels

    @untraced
    def predict(self, X: Array, groups: Array | None = None, *, axis: int = -1, lag: int = 0) -> Array:  # type: ignore[override]
        """(..., n) for X of (..., n, d): row i under the fit `lag` rows earlier in its series.

        `lag=1` is out of sample. A row with no such fit gives NaN. The fit knows each row's group, so
        `groups` is only checked against that.
        """
        return self._of_any_table(X, None, groups, axis, lag)

    @untraced
    def residuals(  # type: ignore[override]
        self, X: Array, y: Array | None = None, groups: Array | None = None, *, axis: int = -1, lag: int = 0
    ) -> Array:
        """`y - predict(X, lag=lag)`, taken in float64 and laid out like `y`, whose row axis is `axis`."""
        return self._of_any_table(X, self._target(X, y), groups, axis, lag)

    @untraced
    def predict_interval(  # type: ignore[override]
        self,
        X: Array,
        level: float = 0.95,
        kind: str = "prediction",
        *,
        groups: Array | None = None,
        axis: int = -1,
        lag: int = 0,
    ) -> Any:
        """As for any `Fit`, about `predict(X, lag=lag)`."""
        return self._of_any_table(X, None, groups, axis, lag, self._spread(level, kind))

    def _check_frame(self, table: Any) -> None:
        source = self.setup.source
        if (
            source
            and not is_lazy(table)
            and (len(table),) == self.shape
            and (sign := self._reordering(source, table))
        ):
            raise _moved_rows(f"The frame's {sign}")

    def _reordering(self, source: FittedFrame, table: Any) -> str | None:
        """What shows, if anything does, that a frame's rows have moved since the fit."""
        order, places = source.order, self._windows.place
        if order is not None and order in frames.column_names(table):
            column = frames.named_columns(table, [order])[order]
            steps = ordering.steps_along(column, places, places >> GROUP_SHIFT)
            if (steps < 0).any():
                return f"column {order!r}"
            if steps.all():  # no ties, so the column settles it
                return None
        return "index" if self._has_moved(axes_of(table)[0].labels) else None

    def _has_moved(self, given: Any) -> bool:
        """Whether an index holds labels of the rows that were fitted, in other places."""
        labels, row = self.setup.labelling.rows, self._windows.row
        if not (hasattr(labels, "nlevels") and hasattr(given, "nlevels")) or row is None or not row.numel():
            return False
        fitted = labels[row[(0,) * (row.ndim - 1)].numpy(force=True)]
        alike = len(given) == len(fitted) and given.nlevels == fitted.nlevels
        return alike and not are_equal(given, fitted) and bool(given.isin(fitted).any())

    def _evaluator(self, table: prediction.Table, groups: Array | None, lag: int) -> prediction.Evaluate:
        lag, values = checks.whole_number("lag", lag, 0), self.tensors
        if self._has_moved(table.labels):
            raise _moved_rows("The index of the input")
        shape = shapes.broadcast(table.x.shape[:-1], () if table.y is None else table.y.shape, self.shape)
        if shape is None or table.x.shape[-2] != self.shape[-1]:
            raise ValueError(
                f"X of shape {tuple(table.x.shape)} does not match the rolling fit's rows, {self.shape}. "
                + _FOR_NEW_ROWS
            )
        owners = torch.arange(values.status.numel(), device=values.status.device).view(self.shape)
        owners.masked_fill_(values.status > Status.RANK_DEFICIENT, -1)
        if lag:
            sources, found = _earlier(self._windows.place, lag)
            owners = owners.gather(-1, sources.expand(self.shape)).masked_fill_(~found, -1)
        if groups is not None:
            owners.masked_fill_(~self._labelled(groups), -1)
        owners = owners.expand(shape).contiguous()

        @torch.no_grad()
        def evaluate(own: Values, dtype: torch.dtype) -> Tensor:
            return prediction.evaluated(
                table, Predictors(own.params, own.status, owners), own.origin, dtype, own.levels
            )

        return evaluate

    def _labelled(self, groups: Array) -> Tensor:
        """Which rows have a known label. A known label that is not the row's own is an error."""
        if self.setup.labels is None:
            raise ValueError("This fit has no groups. Leave out groups=.")
        own = self._windows.place >> GROUP_SHIFT
        given = match_groups(self.setup.labels, self.setup.labelling.keys, groups).to(own.device)
        if given.shape != own.shape[-1:] or ((given != own) & (given >= 0)).any():
            raise ValueError(
                "groups differs from the labels that were fitted, and a rolling fit pairs each row with its "
                f"own fit. Pass the same rows in the same order. {_FOR_NEW_ROWS}"
            )
        return given >= 0

    def __getitem__(self, key: Any) -> Fit:
        """Select series or rows, as NumPy would from an array of the fit's shape."""
        selected = super().__getitem__(key)
        if selected.shape and _keeps_rows(key, len(self.shape)):
            return selected
        labelling = self.setup.labelling._replace(batch=(), rows=None)
        if selected.shape != self.shape[:-1]:
            labelling = labelling._replace(design_axes=selected.setup.labelling.design_axes)
        elif _takes_all_series(key):  # one row of each
            labelling = labelling._replace(batch=self.setup.labelling.batch)
        return Fit(selected.tensors, self.setup._replace(labelling=labelling))

    @untraced
    def group(self, label: Any) -> Fit:
        """The fits of one series, in the input's row order."""
        labels = self.setup.labels
        if labels is None:
            raise ValueError("This fit has no groups. Select a series by position, as in fit[0].")
        position = position_of(labels, self.setup.labelling.keys, label)
        members = self._windows.place[(0,) * (len(self.shape) - 1)] >> GROUP_SHIFT == position
        return RollingFit(self[..., members].tensors, self.setup._replace(labels=None))

    @untraced
    def last(self) -> Fit:
        """Each series' latest fit by `order`, as a plain `Fit` of shape (...), or (G,) with its `groups`.

        >>> import gpureg
        >>> fit = gpureg.fit_rolling([0, 1, 2, 0, 1], [0, 1, 3, 5, 4], groups=list("aaabb"), window=2)
        >>> fit.last().predict([3, 3], ["a", "b"]).round(6).tolist()
        [5.0, 2.0]
        """
        setup, places, source = self.setup, self._windows.place, self.setup.source
        values, keys = self.tensors._replace(windows=None), None
        if setup.labels is None:
            every = np.indices(self.shape[:-1], sparse=True)
            latest = (
                self[(*every, unexpanded(places).argmax(-1))].tensors._replace(windows=None)
                if places.numel()
                else _without_rows(values, self.shape[:-1])
            )
        else:
            if len(self.shape) > 1:
                raise ValueError("This selection has repeated the table's rows. Call last() before indexing.")
            ranked, order = places.sort()
            groups = ranked >> GROUP_SHIFT
            is_last = (groups.diff(append=groups.new_full((1,), -2)) != 0) & (groups >= 0)
            rows, groups = order[is_last], groups[is_last]
            latest = mapped(lambda field: field[rows], values)._replace(group=groups)
            if source is None:  # series without rows keep their places
                whole = _without_rows(latest, (len(setup.labels),))
                put(whole, groups, latest)
                latest = whole._replace(group=torch.arange(len(setup.labels), device=places.device))
            elif self._windows.row is not None:
                # The keys of a plain fit have a row for each label.
                examples = places.new_zeros(len(setup.labels)).index_copy_(0, groups, self._windows.row[rows])
                keys = taken_rows(source.library, source.keys, examples.numpy(force=True))
        setup = setup._replace(
            method="exact",
            labelling=setup.labelling._replace(rows=None),
            source=source and source._replace(keys=keys),
        )
        return Fit(latest._replace(n_rows=latest.n_obs), setup)
