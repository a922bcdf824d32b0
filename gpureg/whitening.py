"""What a kept factor says about the design: its inverse root, and its null space."""

import torch
from torch import Tensor

from .kernels.records import Solution


def orthonormal_basis(solution: Solution) -> Tensor:
    """(items, d + 2, d + 2): orthonormal columns, zeros for those left out, then the residual itself."""
    _, basis, pivots = solution.factor
    scale = torch.where(pivots > 0, pivots.rsqrt(), 0.0)
    scale[:, -1] = 1 / basis[:, -1, -1]
    return basis * scale[:, :, None]


def inverse_root(solution: Solution, intercept: bool) -> Tensor:
    """R, (items, p, p), such that R'R inverts X'WX plus the penalty, laid out like `params`.

    A dropped column has a zero row and a zero column. For a failed item R means nothing.
    """
    centre, basis, pivots = solution.factor
    kept = slice(0 if intercept else 1, -1)
    root = basis[:, kept, kept] * torch.where(pivots[:, kept] > 0, pivots[:, kept].rsqrt(), 0.0)[:, :, None]
    if intercept:
        root[:, :, 0] -= (root[:, :, 1:] * centre[:, None, :-1]).sum(2)
    return root


def shortest_map(solution: Solution, intercept: bool) -> Tensor:
    """(items, p, p): maps any least-squares `params` to those with the shortest `coef`, as `map @ params`."""
    centre, basis, pivots = solution.factor
    dropped = pivots[:, 1:-1] == 0
    # Each dropped column's row of the basis is a null vector. They go first, so that QR spans them first.
    order = dropped.byte().argsort(dim=1, descending=True, stable=True)
    is_null = dropped.gather(1, order)[:, None, :]
    null = basis[:, 1:-1, 1:-1].take_along_dim(order[:, :, None], 1).mT
    span = torch.linalg.qr(null / null.abs().amax(1, keepdim=True) * is_null).Q * is_null
    removed = span @ span.mT
    change = -removed
    if intercept:  # it makes up for the change in the prediction at the mean
        change = torch.nn.functional.pad(torch.cat([centre[:, None, :-1] @ removed, change], 1), (1, 0))
    return change + torch.eye(change.shape[1], dtype=change.dtype, device=change.device)
