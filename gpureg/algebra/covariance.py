"""Robust covariances, with statsmodels' definitions, in units of the classical errors.

Each row's score is taken in the parameters' own basis before it is squared. A variance is then a sum of
squares, and a wild residual in a row that has no say in a parameter cannot cancel its digits.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..core.records import taken
from ..core.staging import is_resident
from ..kernels.math import binder, inference
from ..kernels.records import Sandwich, Solution
from ..kernels.rows import Rows
from .projection import projected
from .sums import by_owner
from .whitening import column_norms, orthonormal_basis

_PRIMITIVES = {
    "where": torch.where,
    "sqrt": torch.sqrt,
    "or_nan": lambda known, value: value.where(known, torch.nan),
}
# The kernels' rules, for tensors.
_RULES = binder(lambda rule: rule, lambda constant: constant, _PRIMITIVES)(inference)


def _bartlett_sum(blocks: Iterator[tuple[Tensor, Tensor]], lags: int) -> Tensor:
    """Times `lags + 1`: the Gram matrix of all sums of `lags + 1` consecutive scores of used rows."""
    meat: Any = 0
    tail = None  # the last `lags` scores so far
    for scores, used in blocks:
        if tail is None:
            tail = scores.new_zeros(*scores.shape[:2], lags)
        scores = torch.cat([tail, scores], 2)
        if not (used.is_cpu and used.all()):
            # Close the gaps, so that a row left out is a row deleted: unused places move to the front.
            order = torch.nn.functional.pad(used, (lags, 0), value=True).byte().argsort(dim=1, stable=True)
            scores = scores.gather(2, order[:, None, :].expand_as(scores))
        running = torch.nn.functional.pad(scores.cumsum(2), (1, 0))
        is_new = torch.arange(used.shape[1], 0, -1, device=used.device) <= used.sum(1, keepdim=True)
        windows = (running[:, :, lags + 1 :] - running[:, :, : -lags - 1]).mul_(is_new[:, None, :])
        meat = meat + windows @ windows.mT
        tail = scores[:, :, used.shape[1] :]
    assert tail is not None
    closing = tail.flip(2).cumsum(2)
    return meat + closing @ closing.mT


def _scores(block: Tensor, influence: Tensor, power: int) -> Tensor:
    """(items, p, rows), from a block of orthonormal columns and their residual."""
    columns, residuals = block[:, block.shape[1] - 1 - influence.shape[1] : -1], block[:, -1:]
    if power:
        residuals = residuals / _RULES.leverage_discount(columns.square().sum(1, keepdim=True)) ** (power / 2)
    return (influence @ columns).mul_(residuals)


def _by_blocks(rows: Rows, solution: Solution, kind: Sandwich) -> Tensor:
    """`kernels.sandwich` by matrix products, which suit wide rows on a GPU, and one long series."""
    assert solution.root is not None and solution.centre is not None
    basis, norm = orthonormal_basis(solution), solution.residual_norm
    divisor = solution.n_obs if kind.small_sample else solution.n_obs - solution.rank
    basis[:, -1] *= _RULES.residual_unit(norm, divisor.double())[:, None]
    influence = (solution.root / column_norms(solution.root)[:, None, :]).nan_to_num_(0.0).mT
    ratio = influence.new_zeros(influence.shape)
    for items, blocks in projected(rows, solution.centre, basis):
        own = influence[items]
        scored = ((_scores(block, own, kind.power), block[:, 0] != 0) for block in blocks)
        if not kind.lags:
            ratio[items] = sum(scores @ scores.mT for scores, _ in scored)
            continue
        # All of an item's scores sum to zero, so longer windows add nothing.
        longest = rows.longest if rows.starts is None else int(rows.take(items).lengths().max())
        ratio[items] = _bartlett_sum(scored, min(kind.lags, longest)) / (kind.lags + 1.0)
    return ratio


def sandwich(rows: Rows, solution: Solution, kind: Sandwich) -> Tensor:
    """(items, p, p): each entry of the covariance, over the two parameters' classical errors."""
    kernels = kernels_for(rows.device)
    if not (is_resident(rows, rows.device) and kernels.takes_sandwich(rows, kind)):
        return _by_blocks(rows, solution, kind)
    length = kernels.piece_rows(rows)
    if kind.lags or rows.longest <= length:
        return kernels.sandwich(rows, solution, kind)
    pieces, owners = rows.split(length)
    return by_owner(kernels.sandwich(pieces, taken(solution, owners), kind), owners, rows.n_items)


def transformed(root: Tensor, ratio: Tensor | None, change: Tensor) -> tuple[Tensor, Tensor | None]:
    """The `root` and `ratio` of the covariance of `change @ params`."""
    moved = root @ change.mT
    if ratio is None:
        return moved, None
    scaled = (change * column_norms(root)[..., None, :] / column_norms(moved)[..., None]).nan_to_num(0.0)
    return moved, scaled @ ratio @ scaled.mT
