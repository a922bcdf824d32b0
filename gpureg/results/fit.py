"""`Fit`: the results of a batch, and what can be done with them."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.archive import FilePath
from ..core.arrays import on_host
from ..core.backends import CPU, backend_name
from ..core.pickling import PickledByValue
from ..core.records import mapped
from ..core.storing import store
from ..core.tracing import is_traced, untraced
from ..inputs.frames import close_name
from ..inputs.lookup import position_of
from ..inputs.problems import Problems
from . import display, tables, tidying
from .predicting import Predicting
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


class Fit(Predicting, PickledByValue):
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
    def target(self, name: Hashable) -> "Fit":
        """Of several targets, the fits of one, as if it had been fitted alone."""
        source = self.setup.source
        if source is None or not source.has_target_key:
            raise ValueError("This fit has no key for its target. Pass fit_frame a list as y.")
        for part in self._of_each_target(name):
            return part
        names = [target.name for target in source.design.targets]
        raise KeyError(f"No problem of this fit has the target {name!r}. {close_name(name, names)}")

    def _of_each_target(self, *names: Hashable) -> list["Fit"]:
        """`target` for each that this selection holds, or for those `names`."""
        source, group = self.setup.source, self.tensors.group
        if source is None or not source.has_target_key:
            return [self]
        assert group is not None
        targets, group = source.design.targets, group[(0,) * (group.ndim - 1)]
        numbers, parts = on_host(group) % len(targets), []
        keys = self.setup.labelling.keys[:-1]
        for number in np.unique(numbers).tolist():
            if names and targets[number].name not in names:
                continue
            places = np.flatnonzero(numbers == number)
            part = self[..., places if source.by else places[0]] if group.ndim else self[...]
            own = source._replace(
                design=source.design._replace(targets=(targets[number],)),
                keys=source.keys[:: len(targets)] if source.by else None,
                has_target_key=False,
                labels=None,
            )
            for fit in filter(None, (part, part.sweep)):
                groups: Any = fit.tensors.group
                fit.tensors = fit.tensors._replace(group=groups // len(targets) if source.by else None)
            labelling = part.setup.labelling._replace(keys=keys)
            parts.append(part.with_setup(source=own, labels=source.labels, labelling=labelling))
        return parts

    @untraced
    def to_frame(self, library: str | None = None) -> Any:
        """A frame with a row for each fit: its keys, parameters, errors, statistics and status.

        `library` is "pandas", "polars" or "pyarrow": by default that of the fitted frame, or pandas.

        >>> import gpureg
        >>> gpureg.fit([0, 1, 0, 1], [1, 3, 5, 4], groups=[7, 7, 9, 9]).to_frame().iloc[:, :6]
           group  intercept  coef_x0   r2  n_obs  status
        0      7        1.0      2.0  1.0      2       0
        1      9        5.0     -1.0  1.0      2       0
        """
        return tables.to_frame(self, library)

    @untraced
    def tidy(self, level: float = 0.95, adjust: str | None = None, library: str | None = None) -> Any:
        """A long frame: the keys, `term` and `estimate`, and with `cov` also errors, tests and intervals.

        `adjust` is "fdr_bh" or "bonferroni". It adds `pvalue_adjusted`, for each term over the problems that
        have a p-value. `library` is as in `to_frame`.

        >>> import gpureg
        >>> gpureg.fit([0, 1, 0, 1], [1, 3, 5, 4], groups=[7, 7, 9, 9]).tidy()
           group       term  estimate
        0      7  intercept       1.0
        1      7         x0       2.0
        2      9  intercept       5.0
        3      9         x0      -1.0
        """
        return tidying.tidy(self, level, adjust, library)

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
