"""The ridge, the lasso, bounds and a fixed sum, checked and laid out for each problem."""

import functools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import checks
from ..core.arrays import Array, as_tensor, unexpanded
from ..kernels.records import CPU
from . import shapes
from .axes import axes_of
from .frames import close_name
from .labelling import Labelling, for_each_problem, in_order_of_params
from .spec import Spec


def penalty_options(
    ridge: Any = 0.0, lasso: Any = 0.0, bounds: Any = None, sum_to: Any = None
) -> dict[str, Any]:
    """As `Inputs.per_problem`, which has the ridge and whichever others are given."""
    options = {"ridge": ridge}
    if not (isinstance(lasso, Real) and not isinstance(lasso, bool) and lasso == 0):
        options["lasso"] = lasso
    if sum_to is not None:
        options["sum_to"] = sum_to
    if isinstance(bounds, Mapping):
        options["bounds"] = {name: _pair(pair, f"bounds[{name!r}]") for name, pair in bounds.items()}
    elif bounds is not None:
        ends = zip(("low", "high"), _pair(bounds, "bounds"), strict=True)
        options |= {name: end for name, end in ends if end is not None}
    return options


def _pair(pair: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"{name} must be a pair (low, high), as in (0, None) for no negative coefficient.")
    return pair[0], pair[1]


class Batch(NamedTuple):
    """The problems that an option may differ between."""

    shape: tuple[int, ...]
    device: torch.device
    labelling: Labelling
    groups: Array | None

    def values(self, given: Any, name: str, n_features: int | None = None) -> Tensor:
        """In float64, not yet broadcast. With `n_features`, it is laid out like `coef`."""
        if isinstance(given, str):
            raise TypeError(
                f"{name} must be a number, or one for each problem, not the name {given!r}. For one that is "
                "in a column, pass a series indexed by the keys, as in df.groupby(by)[name].first()."
            )
        values, axes, shape = as_tensor(given, name).to(self.device).double(), axes_of(given), self.shape
        if n_features is not None:
            values = in_order_of_params(values, axes[-1], name, self.labelling, False) if axes else values
            axes, shape = axes[:-1], (*shape, n_features)
        values = for_each_problem(values, axes, name, self.labelling, self.groups)
        if shapes.broadcast(values.shape, shape) != shape:
            each = "problem" if n_features is None else "coefficient"
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}. Pass a number, or one for each {each}: "
                f"shape {shape}."
            )
        return values


def _penalty(given: Any, name: str, batch: Batch, may_wait: bool) -> Tensor | None:
    """None if it is zero."""
    if isinstance(given, float | int | Real):
        penalty = checks.number(name, given, zero=True)
        return torch.full((), penalty, dtype=torch.float64, device=batch.device) if penalty else None
    values = batch.values(given, name)
    valid = (values >= 0) & (values < math.inf)
    if torch.compiler.is_compiling() or not (may_wait or getattr(given, "is_cpu", True)):
        return torch.where(valid, values, math.nan)  # which no kernel lets pass as OK
    if not valid.all():
        raise ValueError(f"{name} must be at least 0 and finite, not {values[~valid][0].item()}.")
    return values if values.requires_grad or values.any() else None


def ridge_of(options: Mapping[str, Any], spec: Spec, batch: Batch) -> Tensor | None:
    """That of each problem, or None if there is none."""
    values = _penalty(options.get("ridge", 0.0), "ridge", batch, spec.repair)
    if values is not None and spec.cov is not None:
        raise ValueError("cov is not defined for a ridge fit, which is biased. Leave out cov or ridge.")
    return None if values is None else values.expand(batch.shape).reshape(-1).contiguous()


def _bounds(options: Mapping[str, Any], batch: Batch, d: int) -> list[Tensor]:
    """The lower and the upper ones, each (..., d)."""
    names, ends = list(batch.labelling.features or (f"x{k}" for k in range(d))), []
    for name in options.get("bounds", ()):
        if name not in names:
            raise ValueError(f"bounds names {name!r}, which is not a feature. {close_name(name, names)}")
    for side, (name, absent) in enumerate((("low", -math.inf), ("high", math.inf))):
        title = f"The {'upper' if side else 'lower'} end of bounds"
        if options.get("bounds"):
            given = (options["bounds"].get(feature, (None, None))[side] for feature in names)
            columns = (batch.values(absent if own is None else own, title) for own in given)
            ends.append(torch.stack(torch.broadcast_tensors(*columns), -1))
        else:
            end = options.get(name, absent)
            if isinstance(end, list | tuple):
                end = [absent if own is None else own for own in end]
            values = batch.values(end, title, d)
            ends.append(values.expand(*values.shape[:-1], d))
    return ends


def _check_feasible(low: Tensor, high: Tensor, total: Tensor | None) -> None:
    low, high = torch.broadcast_tensors(low.detach(), high.detach())
    wrong = ~((low <= high) & (low < math.inf) & (high > -math.inf))
    if wrong.any():
        raise ValueError(
            f"bounds leave no number between {low[wrong][0].item()} and {high[wrong][0].item()}. Pass "
            "(low, high) with low <= high, and None for no bound."
        )
    if total is not None:
        least, most, total = torch.broadcast_tensors(low.sum(-1), high.sum(-1), total.detach())
        below, above = (end.abs().sum(-1) * (2.0**-52 * low.shape[-1]) for end in (low, high))  # rounding
        wrong = ~((least - below <= total) & (total <= most + above) & total.isfinite())
        if wrong.any():
            raise ValueError(
                f"sum_to is {total[wrong][0].item()}, but within their bounds the coefficients add up to "
                f"between {least[wrong][0].item()} and {most[wrong][0].item()}. Change sum_to or bounds."
            )


def _table(options: Mapping[str, Any], batch: Batch, d: int) -> Tensor | None:
    """(problems or 1, 2 d + 2)."""
    lasso = _penalty(options["lasso"], "lasso", batch, True) if "lasso" in options else None
    if lasso is None and set(options) <= {"lasso"}:
        return None
    total = batch.values(options["sum_to"], "sum_to") if "sum_to" in options else None
    low, high = _bounds(options, batch, d)
    _check_feasible(low, high, total)
    parts = [low, high, low.new_zeros(1) if lasso is None else lasso[..., None]]
    parts.append(low.new_full((1,), math.nan) if total is None else total[..., None])
    shape = batch.shape if any(math.prod(part.shape[:-1]) != 1 for part in parts) else None
    table = torch.cat(
        [part.reshape(1, -1) if shape is None else part.expand(*shape, -1) for part in parts], -1
    )
    return table.reshape(-1, 2 * d + 2)


@functools.lru_cache(64)
def _table_of_numbers(options: tuple[tuple[str, float], ...], d: int) -> np.ndarray | None:
    table = _table(dict(options), Batch((), CPU, Labelling(), None), d)
    return None if table is None else table.numpy()


def limits_of(options: Mapping[str, Any], spec: Spec, batch: Batch, d: int) -> Tensor | None:
    """`Rule.limits`, or None if there are none. Plain numbers are checked once, and on the host."""
    names = {"low": "bounds", "high": "bounds", "bounds": "bounds", "sum_to": "sum_to", "lasso": "lasso"}
    options = {key: options[key] for key in names if key in options}
    if not options:
        return None
    if all(type(value) in (int, float) for value in options.values()):
        known = _table_of_numbers(tuple(options.items()), d)
        table = None if known is None else torch.tensor(known, device=batch.device)
    else:
        table = _table(options, batch, d)
    if table is None:
        return None
    for option, is_set in (("cov", spec.cov is not None), ("singular='min_norm'", spec.singular != "drop")):
        if is_set:
            name = names[next(iter(options))]
            raise ValueError(f"{option} is not defined for a fit with {name}. Leave out one of the two.")
    return table.expand(math.prod(batch.shape), -1)


def with_free_columns(limits: Tensor, count: int) -> Tensor:
    """The limits of problems that have `count` more features, first and without bounds."""
    own, d = unexpanded(limits), limits.shape[1] // 2 - 1
    free = own.new_full((len(own), count), math.inf)
    return torch.cat([-free, own[:, :d], free, own[:, d:]], 1).expand(len(limits), -1)
