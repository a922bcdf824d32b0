"""`Problems`: a call's data and common options, validated once. Every layout becomes this."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import backends
from ..core.arrays import Array, as_tensor, cast, gives_tensors
from ..core.records import moved
from ..core.tracing import check_execution
from ..kernels.records import Rule
from ..kernels.rows import Rows
from ..kernels.rules import FLOAT64_EPS, MAX_FEATURES
from . import origins, shapes
from .gaps import refuse_nan
from .groups import group_rows
from .labelling import Labelling, labelling_of
from .numbers import Numbers, eps_of, read, with_remainder
from .offsets import from_offsets
from .penalties import Batch, limits_of, ridge_of
from .row_labels import clusters_of, order_of, ways_of
from .spec import Inputs, Spec


class Output(NamedTuple):
    """The form in which results go back to the user."""

    dtype: torch.dtype
    device: torch.device | None  # None for NumPy

    def convert(self, values: Tensor) -> Array:
        """Floats take `dtype`. In NumPy, a result with no axes is a scalar."""
        if values.is_floating_point():
            values = cast(values, self.dtype)
        if self.device is None:
            return values.numpy(force=True)[()]
        lacks_type = self.device.type == "mps" and values.dtype == torch.float64
        return values if lacks_type else values.to(self.device)

    def beside(self, *inputs: Array) -> "Output":
        """The form of results for new `inputs`: tensors on their device, if any of them gives tensors."""
        for value in inputs:
            if gives_tensors(value):
                return Output(self.dtype, as_tensor(value, "X").device)
        return self


class Problems(NamedTuple):
    rows: Rows  # one item a problem, in the input's own types and place: see `parts`
    shape: tuple[int, ...]  # of the batch
    labels: Array | None  # of the groups, sorted
    spec: Spec
    ridge: Tensor | None  # (problems,) float64, beside the rows
    output: Output
    device: torch.device  # where the kernels run
    sources: tuple[Any, ...] = ()  # the x, y and weights of `rows` before they were broadcast
    column_eps: Tensor | None = None  # (d + 1,), beside the rows, if X's columns had several types
    origin: Tensor | None = None  # (problems, d + 1): what `rows` count from; see `origins.py`
    labelling: Labelling = Labelling()
    limits: Tensor | None = None  # as in `Rule`, beside the rows

    @property
    def intercept(self) -> bool:
        return self.spec.intercept

    @property
    def n_params(self) -> int:
        return self.rows.n_features + self.intercept

    @property
    def n_unlabelled(self) -> int:
        """The rows of a table that are in no group."""
        return 0 if self.rows.index is None else len(self.rows.y) - len(self.rows.index)

    @property
    def rule(self) -> Rule:
        eps = eps_of(self.rows.x.dtype) if self.column_eps is None else self.column_eps
        return Rule(
            self.intercept,
            eps,
            self.output.dtype == torch.float64,
            self.spec.min_obs,
            self.ridge,
            limits=self.limits,
        )

    def rule_for(self, items: slice, device: torch.device) -> Rule:
        rule = self.rule
        return (
            rule
            if self.ridge is None and self.column_eps is None and self.limits is None
            else moved(rule.take(items), device)
        )


def problems_of(
    inputs: Inputs,
    spec: Spec,
    *,
    may_shift: bool = True,
    differentiable: bool = False,
    may_be_wide: bool = False,
    shifts_y: bool = True,
) -> Problems:
    """Without `may_shift`, the rows get no origin. Without repair, no dense values on a GPU are read.

    If they `may_be_wide`, the limit on the features is on the rows instead where those are fewer.
    """
    check_execution(differentiable)
    X, y, weights, groups, offsets, per_problem, order, clusters, covariates, folds, exposure = inputs
    axis = spec.axis
    given = {"X": X, "y": y} if weights is None else {"X": X, "y": y, "weights": weights}
    numbers = {name: read(value, name) for name, value in given.items()}
    homes = {name: own.values.device for name, own in numbers.items() if own.is_tensor}
    if len(set(homes.values())) > 1:
        places = ", ".join(f"{name} on {home}" for name, home in homes.items())
        raise ValueError(f"The inputs are on different devices: {places}. Move them to one with .to().")
    home = next(iter(homes.values()), None)
    for value in per_problem.values() if home is None else ():
        home = value.device if isinstance(value, Tensor) and value.requires_grad else home
    kept, work = backends.place(home or backends.CPU, spec.device)
    dtype = torch.promote_types(numbers["X"].dtype, numbers["y"].dtype)
    tensors = {name: own.values.to(kept) for name, own in numbers.items()}

    sources = shapes.match(tensors["X"], tensors["y"], tensors.get("weights"), axis)
    like_y = {
        "y": y,
        "weights": weights,
        "groups": groups,
        "order": order,
        "folds": folds,
        "exposure": exposure,
    }
    if clusters is not None:
        like_y |= dict(zip(("clusters", "clusters[1]"), ways_of(clusters), strict=False))
    labelling = labelling_of(X, tensors["X"].ndim, axis, covariates=covariates, **like_y)
    x, targets, row_weights = shapes.expanded(*sources)
    rows = Rows(x, targets, row_weights, x.shape[-2], omit_nan=spec.nan_policy == "omit")
    if spec.cov == "HAC" and order is not None:
        rows = rows._replace(
            labels=order_of(order, rows, axis).ranks.double().expand(targets.shape)[..., None]
        )
    elif spec.cov == "cluster" or folds is not None:
        name, ways = ("clusters", ways_of(clusters)) if folds is None else ("folds", (folds,))
        codes, missing = clusters_of(ways, name, rows, axis)
        rows = rows._replace(labels=codes.expand(*targets.shape, -1))
        if missing is not None:  # a row without a label is absent
            sources = (*sources[:2], torch.where(missing, 0.0, 1.0 if sources[2] is None else sources[2]))
            rows = rows._replace(weights=sources[2].expand(targets.shape))
    shape, labels = tuple(targets.shape[:-1]), None
    if groups is not None or offsets is not None:
        check_table(x.shape, groups, offsets)
        group, given_groups = (from_offsets, offsets) if groups is None else (group_rows, groups)
        grouping = group(given_groups, rows.longest, kept)
        rows = grouping.applied_to(rows)
        shape, labels = (grouping.offsets.shape[0] - 1,), grouping.labels
        labelling = labelling._replace(keys=grouping.keys)
    if rows.n_features > MAX_FEATURES and (not may_be_wide or rows.longest > MAX_FEATURES):
        shapes.check_width(sources[0].shape)
    batch = Batch(shape, kept, labelling, labels)
    ridge, limits = ridge_of(per_problem, spec, batch), limits_of(per_problem, spec, batch, rows.n_features)
    if spec.nan_policy == "raise":
        refuse_nan(rows, tensors, axis)
    eps = numbers["X"].eps
    column_eps = None if eps is None else torch.tensor((*eps, FLOAT64_EPS), dtype=torch.float64, device=kept)
    output = Output(dtype, home)
    problems = Problems(
        rows, shape, labels, spec, ridge, output, work, sources, column_eps, None, labelling, limits
    )
    if dtype == torch.float64 and spec.intercept and may_shift:
        return _about_origin(problems, numbers["X"], numbers["y"] if shifts_y else None)
    return problems


def _about_origin(problems: Problems, X: Numbers, y: Numbers | None) -> Problems:
    """The problems with their large integers, if they have any, counted from an origin."""
    may_wait = problems.spec.repair and not torch.compiler.is_compiling()
    X, y, rows = (
        with_remainder(X, may_wait),
        None if y is None else with_remainder(y, may_wait),
        problems.rows,
    )
    y_remainder = None if y is None else y.remainder
    if (X.remainder is None and y_remainder is None) or not rows.y.numel():
        return problems
    x, targets, weights = problems.sources
    x_rest, y_rest = shapes.as_design(X.values if X.remainder is None else X.remainder), targets
    if y_remainder is not None:
        y_rest = shapes.match(x_rest, y_remainder, None, problems.spec.axis)[1]
    origin = rows.y.new_zeros((math.prod(problems.shape), x.shape[-1] + 1), dtype=torch.float64)
    if X.remainder is not None:
        x, origin[:, :-1] = origins.counted_from_origin(rows, x.double(), x_rest.to(x.device))
    if y_remainder is not None:
        column, origin[:, -1:] = origins.counted_from_origin(
            rows, targets.double()[..., None], y_rest.to(x.device)[..., None]
        )
        targets = column[..., 0]
    wide_x, wide_y, _ = shapes.expanded(x, targets, weights)
    return problems._replace(
        rows=rows._replace(x=wide_x, y=wide_y), sources=(x, targets, weights), origin=origin
    )


def check_table(shape: tuple[int, ...], groups: Array | None, offsets: Array | None) -> None:
    """`shape` is that of X, broadcast against y."""
    if groups is not None and offsets is not None:
        raise ValueError("groups and offsets both describe the groups. Pass one of them.")
    if len(shape) != 2:
        raise ValueError(
            f"Groups need one long table, X (N, d) and y (N,), but the inputs broadcast to "
            f"{tuple(shape)} and {tuple(shape[:-1])}. Fit each target in its own call."
        )
