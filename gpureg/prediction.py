"""Predictions and residuals of fitted parameters, on dense or grouped rows."""

import math

import torch
from torch import Tensor

from . import shapes
from .arrays import Array, as_tensor
from .backends import kernels_for
from .groups import find_groups, group_rows
from .kernels.records import allocate
from .kernels.rows import Rows
from .kernels.rules import Status
from .parts import map_rows


def full_params(params: Tensor, status: Tensor, intercept: bool) -> Tensor:
    """(..., d + 1), starting with the intercept: zero for dropped columns, and NaN for failed problems."""
    params = torch.where(params.isnan() & (status == Status.RANK_DEFICIENT)[..., None], 0.0, params)
    if intercept:
        return params
    answered = (status <= Status.RANK_DEFICIENT) | (status == Status.NOT_CONVERGED)
    return torch.cat([torch.where(answered, 0.0, math.nan).to(params.dtype)[..., None], params], -1)


def new_table(X: Array, y: Array | None, params: Tensor, axis: int = -1) -> Rows:
    """New rows beside `params`, (..., d + 1). Without `y`, the targets are zeros."""
    x, n_features = as_tensor(X, "X").to(params.device), params.shape[-1] - 1
    design = shapes.as_design(x)
    if design.shape[-1] != n_features:
        one_row = " For a single row, pass X[None]." if x.shape == (n_features,) else ""
        raise ValueError(
            f"X has shape {tuple(x.shape)}, but the fit has {n_features} features: X must be "
            f"(..., m, {n_features}).{one_row}"
        )
    if y is None:
        dtype = x.dtype if x.is_floating_point() else torch.float64
        return Rows(design, x.new_zeros((), dtype=dtype).expand(design.shape[:-1]), None, design.shape[-2])
    design, targets, _ = shapes.align(x, as_tensor(y, "y").to(params.device), None, axis)
    return Rows(design, targets, None, design.shape[-2])


def _fill_residuals(rows: Rows, params: Tensor, out: Tensor) -> None:
    """`params` is (items, d + 1), and `out` is shaped like `rows.y`."""
    kernels = kernels_for(rows.device)

    def job(part: Rows, items: slice, outputs: list[Tensor]) -> None:
        own, length = params[items], kernels.piece_rows(part)
        if part.longest > length:
            part, owners = part.split(length)
            own = own[owners]
        kernels.residuals(part, own.contiguous(), outputs[0])

    map_rows(rows, rows.device, job, [out])


def dense_residuals(table: Rows, params: Tensor, dtype: torch.dtype) -> Tensor:
    """(..., m): `y - params @ (1, x)`, with the table broadcast against the problems."""
    batch = shapes.broadcast(table.y.shape[:-1], params.shape[:-1])
    if batch is None:
        raise ValueError(
            f"X of shape {tuple(table.x.shape)} does not broadcast against the fit's problems, of shape "
            f"{tuple(params.shape[:-1])}. Pass (m, d) for all problems, or one (m, d) for each."
        )
    rows = table._replace(x=table.x.expand(*batch, -1, -1), y=table.y.expand(*batch, -1))
    out = allocate(rows.y.shape, rows.device, dtype)
    _fill_residuals(rows, params.expand(*batch, -1).reshape(-1, params.shape[-1]), out)
    return out


def grouped_residuals(
    table: Rows, params: Tensor, labels: Array, groups: Array, dtype: torch.dtype
) -> Tensor:
    """(..., N): each row against its own group of `params`, (..., G, d + 1); NaN if it has none."""
    if table.y.ndim != 1:
        raise ValueError(f"A grouped fit takes one long table, X (N, d), not {tuple(table.x.shape)}.")
    grouping = group_rows(groups, table.longest, table.device)
    positions = find_groups(labels, grouping.labels).to(table.device)
    known = (positions >= 0).nonzero()[:, 0]
    starts, stops = grouping.offsets[:-1][known], grouping.offsets[1:][known]
    longest = int((stops - starts).max()) if len(known) else 0
    rows = table._replace(longest=longest, starts=starts, stops=stops, index=grouping.index)
    chosen = params[..., positions[known], :]
    n_fits = math.prod(chosen.shape[:-2])
    out = allocate((n_fits, table.longest), table.device, dtype).fill_(math.nan)
    for own, target in zip(chosen.reshape(n_fits, *chosen.shape[-2:]), out, strict=True):
        _fill_residuals(rows, own, target)
    return out.view(*chosen.shape[:-2], table.longest)
