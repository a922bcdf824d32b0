"""`Predicting`: what a fit says of new rows, whether they come as arrays or as a frame."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..core import checks
from ..core.arrays import Array
from ..core.columns import is_frame, native
from ..core.tracing import are_tensors, untraced
from . import frame_prediction, inference, intervals, prediction
from .estimates import Estimates


class Predicting(Estimates):
    def _of_each_target(self) -> Sequence["Predicting"]:
        raise NotImplementedError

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
            of_arrays = functools.partial(Predicting._of_arrays, axis=-1, lag=lag, spread=spread)
            parts = self._of_each_target()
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
            return untraced(Predicting._of_arrays)(self, X, y, groups, exposure, axis, lag, spread)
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
