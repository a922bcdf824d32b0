"""The options that `fit_sgd` and `fit_gd` share: rates and starting points."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.arrays import Array, as_tensor
from ..inputs import shapes
from ..inputs.origins import intercept_shift
from ..inputs.problems import Problems, problems_of
from ..inputs.spec import Inputs, Spec
from .loss import as_params


class Rates(NamedTuple):
    values: tuple[float, ...]  # one NaN for the automatic rate
    automatic: bool = False
    sweep: bool = False


def positive_numbers(name: str, values: Array, *, zero: bool = False) -> tuple[float, ...]:
    tensor = as_tensor(values, name)
    if tensor.ndim != 1 or not len(tensor):
        raise ValueError(
            f"{name} must be a flat sequence of numbers, not one of shape {tuple(tensor.shape)}."
        )
    return tuple(checks.number(name, value, zero=zero) for value in tensor.tolist())


def rates_of(lr: Any) -> Rates:
    if isinstance(lr, str) and lr == "auto":
        return Rates((math.nan,), automatic=True)
    if isinstance(lr, str) or lr is None:
        raise ValueError(f"lr must be 'auto', a number or a sequence of numbers to try, not {lr!r}.")
    if isinstance(lr, float | Real) or getattr(lr, "ndim", 1) == 0:
        return Rates((checks.number("lr", lr.item() if hasattr(lr, "item") else lr),))
    return Rates(positive_numbers("lr", lr), sweep=True)


def untracked(inputs: Inputs, spec: Spec, standardize: bool) -> tuple[Problems, Tensor | None]:
    """The problems, with no gradient to record, and their `init` as (items, d + 1), beside the rows."""
    if isinstance(ridge := inputs.per_problem.get("ridge"), Tensor):
        inputs = inputs._replace(per_problem={**inputs.per_problem, "ridge": ridge.detach()})
    problems, init = problems_of(inputs, spec, may_shift=standardize), inputs.per_problem.get("init")
    if init is None:
        return problems, None
    params = as_params(init, "init", problems)
    if shapes.broadcast(params.shape[:-1], problems.shape) != problems.shape:
        raise ValueError(
            f"init has shape {(*params.shape[:-1], problems.n_params)}. Pass one set of parameters, or one "
            f"for each problem: shape {(*problems.shape, problems.n_params)}."
        )
    if params.isinf().any():
        raise ValueError("init holds an infinity. Pass finite numbers, or NaN for zero.")
    start = params.nan_to_num(0.0).expand(*problems.shape, -1).reshape(-1, params.shape[-1])
    if problems.origin is None:
        return problems, start
    level = start[:, 0] - intercept_shift(start, problems.origin) * start.any(1)  # zeros stay zeros
    return problems, torch.cat([level[:, None], start[:, 1:]], 1)
