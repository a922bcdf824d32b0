"""What a kept factor says about the design: its inverse root, and its null space."""

import torch
from torch import Tensor

from ..kernels.records import Solution

_SMALL_AXIS = 16


def items_innermost(values: Tensor) -> Tensor:
    """A copy of (items, ...), laid out so that torch loops along the items if the other axes are short."""
    if values.shape[-1] > _SMALL_AXIS:
        return values.clone()
    return values.movedim(0, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 0)


def small_sum(values: Tensor, axis: int) -> Tensor:
    """`values.sum(axis)`, which on the CPU is slow for a short axis, and forgets the layout."""
    if not (values.is_cpu and 1 < values.shape[axis] <= _SMALL_AXIS):
        return values.sum(axis)
    first, second, *others = values.unbind(axis)
    total = first + second
    for other in others:
        total += other
    return total


def orthonormal_basis(solution: Solution) -> Tensor:
    """(items, d + 2, d + 2): orthonormal columns, zeros for those left out, then the factor's residual."""
    _, basis, pivots = solution.factor
    scale = torch.where(pivots > 0, pivots.rsqrt(), 0.0)
    scale[:, -1] = 1.0
    return basis * scale[:, :, None]


def inverse_root(solution: Solution, intercept: bool) -> Tensor:
    """R, (items, p, p), such that R'R inverts X'WX plus the penalty, laid out like `params`.

    A dropped column has a zero row and a zero column. For a failed item R means nothing.
    """
    centre, basis, pivots = solution.factor
    kept = slice(0 if intercept else 1, -1)
    root, pivots = items_innermost(basis[:, kept, kept]), items_innermost(pivots[:, kept])
    root *= pivots.rsqrt().masked_fill_(pivots == 0, 0.0)[:, :, None]
    if intercept:
        root[:, :, 0] -= small_sum(root[:, :, 1:] * items_innermost(centre)[:, None, :-1], 2)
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
