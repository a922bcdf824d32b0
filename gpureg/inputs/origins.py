"""Large integers, such as times in nanoseconds: each problem counts them from its own origin.

An origin is (..., d + 1), for x and then y. It is zero in any column that needs none.
"""

import math

import torch
from torch import Tensor

from ..kernels.rows import Rows
from .gaps import used_rows
from .groups import group_of_each_row
from .numbers import LARGE_INTEGER


def nearest_zero(values: Tensor, counted: Tensor, owners: Tensor | None = None, n_owners: int = 0) -> Tensor:
    """The point nearest zero in the range of the `counted` values, which moves none of them further from it.

    `values` is (..., n, k). The result is (..., 1, k), or (n_owners, k) if each of n has an owner.
    """
    low, high = torch.where(counted, values, math.inf), torch.where(counted, values, -math.inf)
    if owners is None:
        low, high = low.amin(-2, keepdim=True), high.amax(-2, keepdim=True)
    else:
        places, empty = owners[:, None].expand_as(values), values.new_zeros(n_owners, values.shape[1])
        low = empty.scatter_reduce(0, places, low, "amin", include_self=False)
        high = empty.scatter_reduce(0, places, high, "amax", include_self=False)
    nearest = low.clamp(min=0) + high.clamp(max=0)
    return torch.where(nearest.isfinite() & (nearest.abs() > LARGE_INTEGER), nearest, 0.0)


def counted_from_origin(rows: Rows, values: Tensor, remainder: Tensor) -> tuple[Tensor, Tensor]:
    """`values`, (..., n, k) before broadcasting, less their origin; and that origin, (items, k)."""
    counted = (used_rows(rows).sum_to_size(values.shape[:-1]) > 0)[..., None] & ~remainder.isnan()
    if rows.stops is None:
        own = nearest_zero(values, counted)
        origin = own[..., 0, :].expand(*rows.y.shape[:-1], -1).reshape(-1, values.shape[-1])
    else:
        owners = group_of_each_row(rows.stops, rows.index, rows.y.shape[0])
        origin = nearest_zero(values, counted, owners, rows.stops.shape[0] + 1)
        own, origin = origin[owners], origin[:-1]
    return less_origin(values, remainder, own), origin


def less_origin(values: Tensor, remainder: Tensor | None, origin: Tensor) -> Tensor:
    shifted = values.double() - origin
    return shifted if remainder is None else shifted + remainder.nan_to_num(0.0)


def for_each_row(rows: Rows, origin: Tensor) -> Tensor:
    """An origin for each item as one for each row: (*rows.y.shape, d + 1)."""
    if rows.stops is None:
        return origin.view(*rows.y.shape[:-1], 1, origin.shape[1]).expand(*rows.y.shape, -1)
    return of_owners(origin, group_of_each_row(rows.stops, rows.index, len(rows.y)))


def of_owners(origin: Tensor, owners: Tensor) -> Tensor:
    """Each owner's row of `origin`, and zeros for one that is just outside it."""
    return torch.nn.functional.pad(origin, (0, 0, 0, 1))[owners]


def intercept_shift(params: Tensor, origin: Tensor) -> Tensor:
    """What turns the intercept of (..., d + 1) `params` about `origin` into that about zero."""
    return origin[..., -1] - (params[..., 1:].nan_to_num(0.0) * origin[..., :-1]).sum(-1)
