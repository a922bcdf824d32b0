"""Intervals about the predictions for new rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..algebra.covariance import LEAST_ROBUST_SHARE
from ..algebra.whitening import column_norms
from ..core.arrays import Array
from ..kernels.rules import NONFINITE
from .prediction import Evaluate
from .values import Values


class Interval(NamedTuple):
    """Each field is laid out like the result of `predict`."""

    mean: Array
    low: Array
    high: Array


def _factors(values: Values) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Pairs of parameters, the products of whose predictions add up to a row's variance for residuals of
    size 1. None stands for the first again. With a second, the first is one parameter's error."""
    assert values.covariance is not None
    root, ratio = values.covariance.root, values.covariance.ratio
    if ratio is None:
        yield from ((row, None) for row in root.unbind(-2))
        return
    norms, errors = column_norms(root), ratio.diagonal(0, -2, -1).abs().sqrt().clamp(min=2.0**-200)
    for k, unit in enumerate(torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)):
        yield unit * norms * errors[..., k, None], ratio[..., k, :] / errors[..., k, None] * norms


def reach(evaluate: Evaluate, values: Values, scale: Tensor, noise: Tensor | None, n_features: int) -> Tensor:
    """The half-width of each row's interval.

    `scale` is the quantile times the size of the residuals in the covariance. For a new observation's
    interval, `noise` is the quantile times sigma.
    """
    assert values.covariance is not None
    if (ratio := values.covariance.ratio) is not None:
        is_unknown = ratio.diagonal(0, -2, -1).isnan() & ~values.params.isnan()
        scale = scale.masked_fill(is_unknown.any(-1), math.nan)
    # The kernels take NaN for a dropped column, unless the status says otherwise.
    values = values._replace(status=values.status.masked_fill(scale.isnan(), NONFINITE))
    if values.origin is not None:
        values = values._replace(origin=torch.nn.functional.pad(values.origin[..., :-1], (0, 1)))

    def predicted(params: Tensor) -> Tensor:
        return evaluate(values._replace(params=params), torch.float64)

    constant = scale * 0 if noise is None else noise + scale * 0
    variance = predicted(torch.nn.functional.pad(constant[..., None], (0, n_features))).square_()
    least = variance.new_zeros(()) if ratio is None else torch.zeros_like(variance)
    for left, right in _factors(values):
        first = predicted(left * scale[..., None])
        variance.addcmul_(first, first if right is None else predicted(right * scale[..., None]))
        if right is not None:
            least.addcmul_(first, first, value=LEAST_ROBUST_SHARE)
    return variance.masked_fill_(variance < least, math.nan).sqrt_()
