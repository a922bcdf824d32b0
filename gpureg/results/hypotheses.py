"""t and F tests of linear hypotheses about every problem's parameters."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..algebra.covariance import LEAST_ROBUST_SHARE, transformed
from ..algebra.whitening import column_norms
from ..core.arrays import Array, as_tensor
from ..inputs import shapes
from ..inputs.frames import close_name
from ..kernels.math.student import gamma_ratio
from ..kernels.records import Estimated
from . import inference

# A restriction whose variance the others explain but for this share cannot be tested beside them.
_LEAST_CLASSICAL_SHARE = 2.0**-92


class TTest(NamedTuple):
    """Each field has the batch's shape."""

    estimate: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array


class FTest(NamedTuple):
    """Each field has the batch's shape, but `df_num` is one whole number."""

    fvalue: Array
    pvalue: Array
    df_num: int
    df_denom: Array
    log_pvalue: Array


def _numbers(value: Any, name: str, device: torch.device) -> Tensor:
    values = as_tensor(value, name).detach().to(device).double()
    if not values.isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity. Pass finite numbers.")
    return values


def contrast_of(given: Any, name: str, names: Sequence[str], device: torch.device) -> Tensor:
    """(..., p), from an array, a name, or a mapping or pandas object with some of the parameters' `names`."""
    given = {given: 1.0} if isinstance(given, str) else given
    keys = list(given.keys()) if hasattr(given, "keys") else None
    if keys is None or (not isinstance(given, Mapping) and keys == list(range(len(keys)))):
        values = _numbers(given, name, device)
        if values.shape[-1:] != (len(names),):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but must end with one entry for each of the "
                f"{len(names)} parameters, {list(names[:20])}. Or pass a dict of their names."
            )
        return values
    columns = [torch.zeros((), dtype=torch.float64, device=device)] * len(names)
    for key in keys:
        if names.count(str(key)) != 1:
            raise ValueError(f"{name} names {key!r}, which is not one parameter. {close_name(key, names)}")
        columns[names.index(str(key))] = _numbers(given[key], name, device)
    return torch.stack(torch.broadcast_tensors(*columns), -1)


def restrictions_of(given: Any, names: Sequence[str], device: torch.device) -> Tensor:
    """(q, p)."""
    is_listed = isinstance(given, list | tuple) and any(isinstance(row, str | Mapping) for row in given)
    rows = [contrast_of(row, "R", names, device) for row in (given if is_listed else [given])]
    matrix = torch.cat([torch.atleast_2d(row) for row in rows])
    if matrix.ndim != 2 or not matrix.any():
        raise ValueError(
            f"R must be one matrix for all the problems, (q, {len(names)}), with an entry that is not zero; "
            "or a list of names."
        )
    return matrix


def _value_of(value: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    values = _numbers(value, "value", device)
    if shapes.broadcast(values.shape, shape) != shape:
        raise ValueError(f"value has shape {tuple(values.shape)}. Pass a number, or an array of {shape}.")
    return values


def _estimates(params: Tensor, change: Tensor) -> Tensor:
    """(..., q): `change @ params`, which is NaN only where a parameter that it involves is."""
    is_missing, params = params.isnan()[..., None, :], params.nan_to_num(0.0)[..., None, :]
    involves = is_missing.double() @ (change != 0).double().mT
    return (params @ change.mT).masked_fill_(involves > 0, math.nan)[..., 0, :]


def _least_ratios(given: Estimated, change: Tensor, moved: Tensor) -> Tensor:
    """(..., q): the least robust variances of `change @ params` that are more than rounding.

    They are in units of the classical ones, whose root is `moved`.
    """
    assert given.ratio is not None
    errors = column_norms(given.root) * given.ratio.diagonal(0, -2, -1).abs().sqrt()
    terms = change * errors.nan_to_num(0.0)[..., None, :] / column_norms(moved)[..., None]
    return terms.square_().sum(-1) * LEAST_ROBUST_SHARE


def t_test(given: Estimated, contrast: Tensor, value: Any) -> list[Tensor]:
    """The fields of `TTest`, in float64."""
    batch = shapes.broadcast(contrast.shape[:-1], given.rank.shape)
    if batch is None:
        raise ValueError(
            f"c has shape {tuple(contrast.shape)}, which does not broadcast against params, "
            f"{tuple(given.params.shape)}. To test several rows jointly, use f_test."
        )
    change = contrast[..., None, :]
    estimate, (moved, ratio) = _estimates(given.params, change), transformed(given.root, given.ratio, change)
    if ratio is not None:
        ratio = ratio.masked_fill(ratio < _least_ratios(given, change, moved)[..., None], math.nan)
    excess = estimate - _value_of(value, batch, contrast.device)[..., None]
    rest: Any = (None if field is None else field.expand(batch) for field in given[3:])
    tested = Estimated(excess, column_norms(moved)[..., None], ratio, *rest)
    stderr, tvalue, log_pvalue = (
        inference.statistic(tested, name)[..., 0] for name in ("stderr", "tvalue", "log_pvalue")
    )
    return [estimate[..., 0], stderr, tvalue, log_pvalue.exp(), log_pvalue]


def _independent(matrix: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Without the restrictions that follow from others."""
    from scipy.linalg import qr

    rows = matrix.numpy(force=True)
    for axis in (0, 1):
        sizes = np.abs(rows).max(axis, keepdims=True)
        rows = rows / np.where(sizes > 0, sizes, 1.0)
    if (rank := np.linalg.matrix_rank(rows)) == len(rows):
        return matrix, values
    kept = qr(rows.T, mode="r", pivoting=True)[1][:rank].tolist()
    implied = values[..., kept] @ (matrix @ torch.linalg.pinv(matrix[kept])).T
    if (implied - values).abs().max() > 1e-9 * values.abs().max():
        raise ValueError("Some rows of R follow from others, and their values contradict each other.")
    return matrix[kept], values[..., kept]


def _wald(given: Estimated, matrix: Tensor, excess: Tensor) -> Tensor:
    """`excess` squared in the metric of its covariance, for residuals of size 1.

    Gram-Schmidt makes the restrictions uncorrelated one by one. With classical errors it works on their
    root, and so keeps the digits that forming their covariance would lose.
    """
    moved = given.root @ matrix.T
    norms = column_norms(moved)[..., None, :]
    if given.ratio is None:
        left = right = moved.div_(norms)
    else:
        left = column_norms(given.root)[..., None] * matrix.T / norms
        right = given.ratio.nan_to_num(0.0) @ left
    # (q, p, ...), so that each step is a few long passes
    left, right = (side.movedim((-1, -2), (0, 1)).contiguous() for side in (left, right))
    if given.ratio is None:
        least = (left * right).sum(1) * _LEAST_CLASSICAL_SHARE
    else:
        least = _least_ratios(given, matrix, moved).movedim(-1, 0)
        least = least.maximum((left * right).sum(1).abs_() * LEAST_ROBUST_SHARE)
    excess, total = (excess / norms[..., 0, :]).movedim(-1, 0).contiguous(), torch.zeros_like(least[0])
    for k in range(len(matrix)):
        products = (left[k] * right[k:]).sum(1)
        variance = products[0].where(products[0] > least[k], math.nan)
        shares = products[1:] / variance
        total += excess[k].square() / variance
        excess[k + 1 :] -= shares * excess[k]
        for side in (left, right) if left.data_ptr() != right.data_ptr() else (left,):
            side[k + 1 :] -= shares[:, None] * side[k]
    return total


def _log_tail(wald: Tensor, q: int, freedom: Tensor) -> Tensor:
    """log P(F > wald / q), which is the incomplete beta function I_x(a, q / 2) with a = freedom / 2.

    From I_x(a, 0) = 0 or Student's tail I_x(a, 1/2), each step in b adds the positive term
    x^a (1 - x)^b / (b B(a, b)) (Abramowitz and Stegun, 26.5.16).
    """
    a, odds = freedom / 2, wald / freedom
    term, log_y = -a * odds.log1p(), -odds.reciprocal().log1p()
    if q % 2:
        total = inference.log_student_tail(wald.sqrt(), freedom)
        term += log_y / 2 + inference.for_each_count(freedom, lambda own: np.log(own * gamma_ratio(own)))
    else:
        total = torch.full_like(term, -math.inf)
    for step in range(q // 2):
        b = step + q % 2 / 2
        total = torch.logaddexp(total, term)
        term += log_y + ((a + b) / (b + 1)).log()
    return total.clamp(max=0.0)


def f_test(
    given: Estimated, matrix: Tensor, value: Any, df_denom: Tensor | None
) -> tuple[Tensor, int, Tensor, Tensor]:
    """F, its two degrees of freedom, and the logarithm of its p-value."""
    values = _value_of(value, (*given.rank.shape, len(matrix)), matrix.device)
    matrix, values = _independent(matrix, values.expand(*values.shape[:-1], len(matrix)))
    excess, freedom = _estimates(given.params, matrix) - values, inference.residual_freedom(given)
    size = _wald(given, matrix, excess / given.residual_norm.maximum(given.rounding * 2.0**-100)[..., None])
    # As with t, a quotient of mere rounding means nothing.
    is_noise = (given.residual_norm <= given.rounding) & (
        size.sqrt() * given.residual_norm.maximum(given.rounding * 2.0**-100) <= given.rounding * len(matrix)
    )
    wald = size.masked_fill_(is_noise, math.nan) * freedom
    if given.ratio is not None:
        involved = given.ratio.diagonal(0, -2, -1)[..., matrix.any(0)]
        wald.masked_fill_(involved.isnan().any(-1), math.nan)
    freedom = freedom if df_denom is None else df_denom
    return wald / len(matrix), len(matrix), freedom, _log_tail(wald, len(matrix), freedom)
