"""`Fit`: the results of a batch, and what can be done with them."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import checks
from ..core.archive import FilePath
from ..core.arrays import Array, on_host
from ..core.backends import CPU, backend_name
from ..core.columns import is_frame, native
from ..core.pickling import PickledByValue
from ..core.records import mapped
from ..core.storing import store
from ..core.tracing import are_tensors, is_traced, untraced
from ..inputs.frames import close_name
from ..inputs.lookup import position_of
from ..inputs.problems import Problems
from . import display, frame_prediction, inference, intervals, prediction, tables, tidying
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

    def predict(
        self, X: Array, groups: Array | None = None, *, axis: int = -1, exposure: Array | None = None
    ) -> Array:
        """(..., m) for X of (..., m, d), broadcast against the problems. `axis` is the result's row axis.

        A grouped fit takes X (N, d) and its `groups` (N,). An unknown group or a NaN row gives NaN.
        A fit made from a frame also takes a frame, and gives a column in its order and with its index.
        A likelihood gives the mean. Poisson's takes `exposure`: by default the column that was fitted, or 1.
        """
        return self._of_any_table(X, None, groups, axis, exposure=exposure)

    def residuals(
        self,
        X: Array,
        y: Array | None = None,
        groups: Array | None = None,
        *,
        axis: int = -1,
        exposure: Array | None = None,
    ) -> Array:
        """`y - predict(X)`, taken in float64 and laid out like `y`, whose row axis is `axis`.

        With a frame, `y` is by default the column that was fitted.
        """
        return self._of_any_table(X, self._target(X, y), groups, axis, exposure=exposure)

    @untraced
    def predict_interval(
        self,
        X: Array,
        level: float = 0.95,
        kind: str = "prediction",
        *,
        groups: Array | None = None,
        axis: int = -1,
        exposure: Array | None = None,
    ) -> Any:
        """`mean`, which is `predict`'s result, with `low` and `high`; a frame for a frame. It needs `cov=`.

        `kind` is "prediction" for a new observation of weight 1, or "confidence" for the mean.

        >>> import gpureg
        >>> fit = gpureg.fit([0, 1, 2, 3], [1, 3, 4, 7], cov="classical")
        >>> [round(float(end), 2) for end in fit.predict_interval(4)]
        [8.5, 4.48, 12.52]
        """
        return self._of_any_table(X, None, groups, axis, spread=self._spread(level, kind), exposure=exposure)

    def _spread(self, level: float, kind: str) -> tuple[float, str]:
        checks.choice("kind", kind, ("prediction", "confidence"))
        if kind == "prediction" and self.setup.method == "glm":
            raise ValueError(
                f"A {self.setup.loss} fit has no kind='prediction'. Pass kind='confidence', for its mean."
            )
        _ = self._estimated  # a fit without errors is refused at once, even for a lazy frame
        return checks.number("level", level, below=1), kind

    def _target(self, X: Array, y: Array | None) -> Array:
        if y is not None:
            return y
        if self.setup.source is None or not is_frame(X):
            raise TypeError("Residuals of arrays need the targets. Call residuals(X, y).")
        return frame_prediction.OWN_TARGET

    def _check_frame(self, table: Any) -> None:
        frame_prediction.check_own_series(self, table)

    def _of_any_table(
        self,
        X: Array,
        y: Array | None,
        groups: Array | None,
        axis: int,
        lag: int = 0,
        spread: Any = None,
        exposure: Array | None = None,
    ) -> Any:
        source = self.setup.source
        if self.setup.covariates:
            raise ValueError(
                "A fit with covariates= keeps no coefficients for them, so it has no predict, residuals or "
                "predict_interval. Put the covariates in X."
            )
        if exposure is not None and self.setup.loss != "poisson":
            raise ValueError("exposure applies only to a fit of family='poisson'. Leave it out.")
        if self.tensors.windows is not None and is_frame(X):
            self._check_frame(native(X))
        if source and is_frame(X):
            of_arrays = functools.partial(Fit._of_arrays, axis=-1, lag=lag, spread=spread)
            parts = self._of_each_target() if source.has_target_key else [self]
            return frame_prediction.of_frame(
                self, parts, native(X), y, groups, of_arrays, spread is not None, exposure
            )
        if self.tensors.levels is not None:
            raise TypeError("This fit has categories, whose levels an array does not tell. Pass a frame.")
        if source and any(factor.expression for factor in source.design.factors):
            raise TypeError(
                "This fit's formula transforms columns, which an array does not name. Pass a frame."
            )
        return self._of_arrays(X, y, groups, exposure, axis, lag, spread)

    def _evaluator(self, table: prediction.Table, groups: Array | None, lag: int) -> prediction.Evaluate:
        labels = self.groups
        if labels is None and groups is not None:
            raise ValueError("This fit has no groups. Leave out groups=.")
        if labels is None:
            return functools.partial(prediction.dense_residuals, table)
        if groups is None:
            raise ValueError(
                "This fit is grouped. Pass groups=, one label for each row, or use fit.group(label)."
            )
        return prediction.by_group(table, self.setup, labels, groups)

    def _of_arrays(
        self,
        X: Array,
        y: Array | None,
        groups: Array | None,
        exposure: Array | None,
        axis: int,
        lag: int,
        spread: Any,
    ) -> Any:
        if torch.compiler.is_compiling() and (groups is not None or not are_tensors(X, y)):
            return untraced(Fit._of_arrays)(self, X, y, groups, exposure, axis, lag, spread)
        values, setup, output = self.tensors, self.setup, self.setup.output.beside(X, y)
        exact = values.origin is not None
        table = prediction.new_table(
            X, y, groups, axis, values.params, setup.labelling, exact, setup.intercept
        )
        if spread is None and setup.method != "glm":
            return output.convert(
                prediction.laid_out(self._evaluator(table, groups, lag)(values, output.dtype), table)
            )
        evaluate = self._evaluator(table._replace(y=None), groups, lag)
        results = [evaluate(values, torch.float64)]
        if spread is not None:
            quantile = inference.quantile(self._estimated, spread[0])
            noise = self._wide_sigma * quantile if spread[1] == "prediction" else None
            with torch.no_grad():
                scale = inference.error_size(self._estimated) * quantile
                reach = intervals.reach(evaluate, values, scale, noise, table.x.shape[-1])
            results += [results[0] - reach, results[0] + reach]
        if setup.method == "glm":
            results = [
                prediction.through_link(own, table, str(setup.loss), exposure, axis) for own in results
            ]
        results = [output.convert(prediction.laid_out(own, table)) for own in results]
        return results[0] if spread is None else intervals.Interval._make(results)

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
        assert source is not None and group is not None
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
