"""The arguments of a fit function, from a `Model` and a frame's columns."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import on_host
from ..core.backends import CPU
from ..core.columns import filled
from ..inputs import design, frames
from ..inputs.groups import group_rows
from ..inputs.numbers import Numbers, of_columns, read
from ..inputs.row_labels import has_cluster, ways_of
from ..inputs.terms import learn
from ..inputs.variables import Variables
from ..results.fit import Fit
from . import levels
from .models import Model


def _on_host(value: Any, name: str) -> np.ndarray:
    return on_host(read(value, name).values)


class Arguments:
    """`options` holds all of them but y."""

    def __init__(self, table: Any, model: Model, options: dict[str, Any]) -> None:
        terms, n_rows = model.terms, len(table)
        self.columns = columns = frames.named_columns(table, model.wanted)
        frames.check_rows(
            table,
            **{key: options.get(key) for key in ("weights", "order", "covariates", "folds", "exposure")},
        )
        for way in ways_of(options.get("clusters")):
            frames.check_rows(table, clusters=way)
        self._variables = variables = Variables(columns, n_rows)
        self.grouping = group_rows(frames.labels_of(columns, model.by), n_rows, CPU) if model.by else None
        self.options = options = options | {"groups": self.grouping}
        for key, names in model.named.items():
            options[key] = tuple(columns[name] for name in names) if key == "clusters" else columns[names[0]]
            if key in ("weights", "exposure"):
                options[key] = design.column_of(variables.numbers(names[0]))

        counted = (own.factor for own in terms.given if own.factor.expression or not own.is_categorical)
        variables.set_clock(model.time_unit, design.columns_of(counted))
        state: Any = {}
        self._targets = [design.target_of(target, variables, state) for target in terms.targets]
        self.learnt = learn(terms, variables, {}, self._offered_by_any)
        if state:  # learnt from every row, which served only to find the complete ones
            self._targets = [
                design.target_of(own, variables, self.learnt.design.state) for own in terms.targets
            ]
        if self.learnt.complete is not None and options.get("nan_policy") == "raise":
            self._refuse_gaps(model)

        whole, n_own = self.learnt.design, len(self.learnt.names)
        n_covariates = len(whole.features) - n_own
        by_row = self.grouping is not None and self.grouping.index is not None
        self.design = whole._replace(features=whole.features[n_covariates:])
        X = design.table_of(self.design, self.learnt.values, n_rows, by_row)
        options["X"] = X._replace(names=tuple(self.learnt.names))
        if terms.n_covariates:
            covariates = whole._replace(features=whole.features[:n_covariates])
            options["covariates"] = design.table_of(covariates, self.learnt.values, n_rows, by_row)

    @functools.cached_property
    def _offered(self) -> np.ndarray:
        """(..., N): the rows that nothing but their y and X keeps out of a fit."""
        options, grouping = self.options, self.grouping
        offered = np.ones(self._variables.n_rows, bool)
        if grouping is not None and grouping.index is not None:
            offered = np.bincount(grouping.index.numpy(), minlength=len(offered)) > 0
        masks = [] if options.get("weights") is None else [abs(_on_host(options["weights"], "weights")) > 0]
        masks += (
            [] if options.get("exposure") is None else [~np.isnan(_on_host(options["exposure"], "exposure"))]
        )
        masks += map(has_cluster, ways_of(options.get("clusters")))
        masks += [has_cluster(options["folds"])] if np.ndim(options.get("folds", 0)) else []
        if options.get("covariates") is not None:
            values = _on_host(options["covariates"], "covariates")
            masks.append(~np.isnan(values).any(tuple(range(1, values.ndim))))
        # The fit itself will name an option of the wrong length.
        suitable = (mask for mask in masks if mask.shape[-1:] in ((), (1,), offered.shape))
        return functools.reduce(np.logical_and, suitable, offered)

    def _offered_by_any(self) -> np.ndarray:
        has_target = np.logical_or.reduce([~np.isnan(filled(target)) for target in self._targets])
        return self._offered.any(tuple(range(self._offered.ndim - 1))) & has_target

    def _refuse_gaps(self, model: Model) -> None:
        for name in design.columns_of([*model.terms.targets, *model.terms.factors]):
            if (gaps := self._variables.is_missing(name) & self._offered).any():
                raise ValueError(
                    f"Column {name!r} is missing in row {gaps.nonzero()[-1][0]}, and nan_policy='raise'. "
                    "Fill it in, or pass nan_policy='omit' to leave such rows out."
                )

    def y(self, number: int | None) -> Numbers:
        """One target, or else all, (K, N). It is NaN in a row that lacks a level, where X need not be."""
        complete = self.learnt.complete
        targets = self._targets if number is None else [self._targets[number]]
        if complete is not None and not complete.all():
            targets = [np.ma.array(target, mask=~complete) for target in targets]
        if number is not None:
            return design.column_of(targets[0])
        return of_columns(targets, self._variables.n_rows).viewed(lambda values: values.T)._replace(eps=None)

    def fitted(self, function: Callable[..., Fit], number: int | None, is_rolling: bool) -> Fit:
        """The fit of `self.y(number)`."""
        whole, options, y = self.learnt.design, self.options, self.y(number)
        if not whole.ways:
            return function(y=y, **options)
        n_params, intercept = None, options.get("intercept", True)
        is_penalised = any(_on_host(options.get(name, 0.0), name).any() for name in ("ridge", "lasso"))
        is_penalised |= options.get("singular") == "min_norm"
        if not (is_rolling or is_penalised or options.get("min_obs") is not None):
            covariates = options.get("covariates")
            n_covariates = 0 if covariates is None else read(covariates, "covariates").values[:1].numel()
            n_params, options = (
                intercept + len(self.learnt.names) + n_covariates - (options.get("sum_to") is not None),
                options | {"min_obs": 1},
            )
        fit = function(y=y, **options)
        cells, used = design.cells_of(whole, self.learnt.values), self._offered & ~np.isnan(y.values.numpy())
        if is_rolling:
            zeros = np.zeros(len(used))
            plain = options | {"X": zeros, "y": zeros, "intercept": False, "cov": None, "ridge": 0.0}
            seen = levels.seen_by_window(
                whole, cells, lambda rows: function(**plain | {"weights": rows & used}).n_obs
            )
        else:
            seen = levels.seen_by_group(whole, cells, used, self.grouping)
        for part in (fit, fit.sweep):
            if part is not None:
                part.tensors = levels.with_levels(part.tensors, whole, intercept, seen, n_params)
        return fit
