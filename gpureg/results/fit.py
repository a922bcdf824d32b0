"""`Fit`: the results of a batch, and what can be done with them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.archive import FilePath
from ..core.arrays import Array
from ..core.backends import CPU, backend_name
from ..core.columns import is_frame, native
from ..core.pickling import PickledByValue
from ..core.records import mapped
from ..core.storing import store
from ..core.tracing import are_tensors, is_traced, untraced
from ..inputs.lookup import position_of
from ..inputs.problems import Problems
from . import display, frame_prediction, prediction, tables
from .estimates import Estimates
from .saved import saved_fit
from .values import Setup, Values


def setup_of(problems: Problems, method: str) -> Setup:
    return Setup(
        method,
        problems.spec.intercept,
        problems.spec.cov,
        backend_name(problems.device),
        problems.output,
        problems.labelling if method == "rolling" else problems.labelling._replace(rows=None),
        problems.labels,
        problems.rows.y.shape[-1],
        0 if method == "rolling" else problems.n_unlabelled,
    )


def _counted(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and the number of each group. On the CPU, torch's threads would spin and slow the next fit."""
    if is_traced() or not starts.is_cpu:
        return stops - starts, torch.arange(starts.shape[0], device=starts.device)
    return torch.from_numpy(stops.numpy() - starts.numpy()), torch.from_numpy(np.arange(len(starts)))


def fit_of(problems: Problems, values: Values, method: str) -> "Fit":
    """The fit of `values`, which have one entry for each item of `problems.rows`."""
    rows, shape = problems.rows, problems.shape
    if rows.starts is not None and rows.stops is not None:
        n_rows, group = _counted(rows.starts, rows.stops)
        values = values._replace(n_rows=n_rows, group=group)
    if problems.origin is not None:
        values = values._replace(origin=problems.origin)
    values = values if len(shape) == 1 else values.reshaped(shape)
    return Fit(values, setup_of(problems, method))


class Fit(Estimates, PickledByValue):
    """The results of a batch of regressions. Each field has the batch's shape, then any axes of its own.

    Fields are NumPy arrays for NumPy input and tensors for tensors. Indexing selects problems.

    >>> import gpureg
    >>> fit = gpureg.fit([0, 1, 2, 3], [[1, 3, 5, 7], [5, 4, 3, 2]])
    >>> fit.coef.shape, fit.ok.tolist(), fit[1].predict([10]).round(6).tolist()
    ((2, 1), [True, True], [-5.0])
    """

    _sweep: "Fit | None" = None

    @property
    def sweep(self) -> "Fit | None":
        """After a sweep over K rates, the fits of all of them, with a leading axis of K."""
        return self._sweep

    def with_sweep(self, sweep: "Fit | None") -> "Fit":
        """For gpureg's own use."""
        self._sweep = sweep
        return self

    def with_setup(self, **fields: Any) -> "Fit":
        """For gpureg's own use: this fit, with some fields of its setup and its sweep's changed."""
        for part in (self, self._sweep):
            if part is not None:
                part.setup = part.setup._replace(**fields)
        return self

    def number_rows(self) -> None:
        """For gpureg's own use: give the rows of a rolling fit their numbers in labelled input."""
        if (windows := self.tensors.windows) is not None:
            row = torch.arange(self.shape[-1], device=CPU).expand(self.shape)
            self.tensors = self.tensors._replace(windows=windows._replace(row=row))

    def predict(self, X: Array, groups: Array | None = None, *, axis: int = -1) -> Array:
        """(..., m) for X of (..., m, d), broadcast against the problems. `axis` is the result's row axis.

        A grouped fit takes X (N, d) and its `groups` (N,). An unknown group or a NaN row gives NaN.
        A fit made from a frame also takes a frame, and gives a column in its order and with its index.
        """
        return self._of_any_table(X, None, groups, axis)

    def residuals(
        self, X: Array, y: Array | None = None, groups: Array | None = None, *, axis: int = -1
    ) -> Array:
        """`y - predict(X)`, taken in float64 and laid out like `y`, whose row axis is `axis`.

        With a frame, `y` is by default the column that was fitted.
        """
        return self._of_any_table(X, self._target(X, y), groups, axis)

    def _target(self, X: Array, y: Array | None) -> Array:
        if y is not None:
            return y
        if self.setup.source is None or not is_frame(X):
            raise TypeError("Residuals of arrays need the targets. Call residuals(X, y).")
        return self.setup.source.columns.y

    def _of_any_table(self, X: Array, y: Array | None, groups: Array | None, axis: int) -> Array:
        if self.tensors.windows is not None and is_frame(X):
            frame_prediction.check_own_series(self, native(X))
        if self.setup.source and is_frame(X):
            return frame_prediction.frame_residuals(self, native(X), y, groups, self._residuals)
        return self._residuals(X, y, groups, axis)

    def _table(self, X: Array, y: Array | None, groups: Array | None, axis: int) -> prediction.Table:
        params, setup, exact = self.tensors.params, self.setup, self.tensors.origin is not None
        return prediction.new_table(X, y, groups, axis, params, setup.labelling, exact, setup.intercept)

    def _residuals(self, X: Array, y: Array | None, groups: Array | None, axis: int = -1) -> Array:
        if torch.compiler.is_compiling() and (groups is not None or not are_tensors(X, y)):
            return untraced(Fit._residuals)(self, X, y, groups, axis)
        values, setup, labels, output = self.tensors, self.setup, self.groups, self.setup.output.beside(X, y)
        table = self._table(X, y, groups, axis)
        if labels is None and groups is not None:
            raise ValueError("This fit has no groups. Leave out groups=.")
        if labels is None:
            result = prediction.dense_residuals(table, values, output.dtype)
        elif groups is None:
            raise ValueError(
                "This fit is grouped. Pass groups=, one label for each row, or use fit.group(label)."
            )
        else:
            result = prediction.grouped_residuals(table, values, setup, labels, groups)
        return output.convert(prediction.laid_out(result, table))

    def __getitem__(self, key: Any) -> "Fit":
        """Select problems, as NumPy would from an array of the batch's shape."""
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, str) for part in key):
            raise TypeError("A fit is indexed by position. To select by label, use fit.group(label).")
        if any(isinstance(part, slice) and (part.step or 1) < 0 for part in key):  # torch cannot
            key = np.unravel_index(np.arange(math.prod(self.shape)).reshape(self.shape)[key], self.shape)
        key = tuple(
            np.array(part) if hasattr(part, "to_numpy") or isinstance(part, np.ndarray) else part
            for part in key
        )
        self.tensors.status[key]  # an index too many would otherwise reach a field's own axes
        batch = key if any(part is ... for part in key) else (*key, ...)
        values = mapped(
            lambda field: field[(*batch, *[slice(None)] * (field.ndim - len(self.shape)))],
            self.tensors._replace(rounded=None),
        )
        labelling, lost = self.setup.labelling, max(0, len(self.shape) - values.status.ndim)
        labelling = labelling._replace(batch=(), design_axes=max(0, labelling.design_axes - lost))
        setup = self.setup._replace(n_unlabelled=0, labelling=labelling, is_sweep=False)
        sweep = None if self._sweep is None else self._sweep[(slice(None), *key)].with_setup(is_sweep=True)
        return type(self)(values, setup).with_sweep(sweep)

    def _pickled_state(self) -> dict[str, Any]:
        """The selected problems' numbers, with no autograd graph and nothing cached."""
        values = mapped(lambda field: field.detach().clone(), self.tensors._replace(rounded=None))
        return {"tensors": values, "setup": self.setup, "_sweep": self._sweep}

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This fit is a single problem, and has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Fit"]:
        return (self[number] for number in range(len(self)))

    @untraced
    def group(self, label: Any) -> "Fit":
        """The fit of one group."""
        labels = self.groups
        if labels is None:
            raise ValueError("This fit has no groups. Select a problem by position, as in fit[0].")
        return self[..., position_of(labels, self.setup.labelling.keys, label)]

    @untraced
    def to_frame(self, library: str | None = None) -> Any:
        """A frame with a row for each fit: its keys, parameters, errors, `r2`, `n_obs` and `status`.

        `library` is "pandas", "polars" or "pyarrow": by default that of the fitted frame, or pandas.

        >>> import gpureg
        >>> gpureg.fit([0, 1, 0, 1], [1, 3, 5, 4], groups=[7, 7, 9, 9]).to_frame()
           group  intercept  coef_x0   r2  n_obs  status
        0      7        1.0      2.0  1.0      2       0
        1      9        5.0     -1.0  1.0      2       0
        """
        return tables.to_frame(self, library)

    @untraced
    def summary(self) -> str:
        """A table of one problem's parameters and errors, or of how a batch's parameters are spread."""
        return display.summary(self)

    @untraced
    def save(self, path: FilePath) -> None:
        """Write this fit to one file, for `gpureg.load`. A save that fails leaves the old file whole.

        >>> import gpureg, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gpureg.fit([0, 1, 2], [1, 3, 5]).save(f"{folder}/line.gpureg")
        ...     gpureg.load(f"{folder}/line.gpureg").params.round(6).tolist()
        [1.0, 2.0]
        """
        store(path, saved_fit(self, self._sweep))

    def __repr__(self) -> str:
        return display.headline(self)
