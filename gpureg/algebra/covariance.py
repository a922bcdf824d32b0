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
from ..core.sorting import sorted_by
from ..core.staging import is_resident
from ..kernels.math import binder, inference
from ..kernels.records import Sandwich, Solution, allocate
from ..kernels.rows import Rows
from .projection import labels_of, projected
from .sums import by_owner
from .whitening import column_norms, orthonormal_basis

_PRIMITIVES = {
    "where": torch.where,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "or_nan": lambda known, value: value.where(known, torch.nan),
}
for_tensors = binder(lambda rule: rule, lambda constant: constant, _PRIMITIVES)  # the kernels' rules
RULES = for_tensors(inference)
# The robust variance of a sum of parameters is mere rounding below this share of its terms' variances.
LEAST_ROBUST_SHARE = 2.0**-40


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


def _cluster_sum(blocks: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The Gram matrix of the clusters' sums of scores, and their number. Labels rise, or are -1: unused."""
    meat: Any = 0
    count: Any = 0
    label = so_far = None  # of the cluster that is not yet finished
    for scores, labels in blocks:
        if label is None or so_far is None:
            label, so_far = torch.full_like(labels[:, :1], -1.0), torch.zeros_like(scores[:, :, :1])
        labels = torch.cat([label, labels], 1).cummax(1).values
        begins = labels.diff() > 0
        running = torch.nn.functional.pad(torch.cat([so_far, scores], 2).cumsum(2), (1, 0))
        firsts = begins * torch.arange(1, begins.shape[1] + 1, device=begins.device)
        firsts = torch.nn.functional.pad(firsts.cummax(1).values, (1, 0))  # where the latest cluster began
        sums = running[:, :, 1:] - running.take_along_dim(firsts[:, None], 2)
        finished = sums[:, :, :-1] * begins[:, None]
        meat, count, label, so_far = (
            meat + finished @ finished.mT,
            count + begins.sum(1),
            labels[:, -1:],
            sums[:, :, -1:],
        )
    assert so_far is not None
    return meat + so_far @ so_far.mT, count


def _scores(block: Tensor, influence: Tensor, power: int) -> Tensor:
    """(items, p, rows), from a block of orthonormal columns and their residual."""
    columns, residuals = block[:, block.shape[1] - 1 - influence.shape[1] : -1], block[:, -1:]
    if power:
        residuals = residuals / RULES.leverage_discount(columns.square().sum(1, keepdim=True)) ** (power / 2)
    return (influence @ columns).mul_(residuals)


def _by_blocks(rows: Rows, solution: Solution, kind: Sandwich) -> Tensor:
    """`kernels.sandwich` by matrix products, which suit wide rows on a GPU, and one long series."""
    assert solution.root is not None and solution.centre is not None
    basis, norm = orthonormal_basis(solution), solution.residual_norm
    divisor = solution.n_obs if kind.small_sample else solution.n_obs - solution.rank
    basis[:, -1] *= RULES.residual_unit(norm, divisor.double())[:, None]
    influence = (solution.root / column_norms(solution.root)[:, None, :]).nan_to_num_(0.0).mT
    ratio = influence.new_zeros(influence.shape)
    if solution.n_clusters is not None:
        solution.n_clusters.zero_()
    for items, blocks in projected(rows, solution.centre, basis):
        own = influence[items]
        if solution.n_clusters is not None:
            labelled = (
                (_scores(block, own, 0), labels_of(piece).masked_fill_(block[:, 0] == 0, -1.0))
                for piece, block in blocks
            )
            ratio[items], solution.n_clusters[items] = _cluster_sum(labelled)
            continue
        scored = ((_scores(block, own, kind.power), block[:, 0] != 0) for _, block in blocks)
        if not kind.lags:
            ratio[items] = sum(scores @ scores.mT for scores, _ in scored)
            continue
        # All of an item's scores sum to zero, so longer windows add nothing.
        longest = rows.longest if rows.starts is None else int(rows.take(items).lengths().max())
        ratio[items] = _bartlett_sum(scored, min(kind.lags, longest)) / (kind.lags + 1.0)
    if solution.n_clusters is not None:
        counts = solution.n_clusters, solution.n_obs, solution.rank
        ratio *= RULES.cluster_factor(*(count.double() for count in counts))[:, None, None]
    return ratio


def sandwich(rows: Rows, solution: Solution, kind: Sandwich) -> Tensor:
    """(items, p, p): each entry of the covariance, over the two parameters' classical errors."""
    kernels = kernels_for(rows.device)
    suits = is_resident(rows, rows.device) and kernels.takes_sandwich(rows, kind)
    if kind.clustered and rows.labels is not None and (kernels.SUMS_CLUSTERS_IN_ORDER or not suits):
        rows = sorted_by(rows, rows.labels[..., 0])
    if not suits:
        return _by_blocks(rows, solution, kind)
    length = kernels.piece_rows(rows)
    if kind.lags or kind.clustered or rows.longest <= length:
        return kernels.sandwich(rows, solution, kind)
    pieces, owners = rows.split(length)
    return by_owner(kernels.sandwich(pieces, taken(solution, owners), kind), owners, rows.n_items)


def with_clusters(rows: Rows, solution: Solution, kind: Sandwich) -> Solution:
    """Two ways give the sum of theirs, less their intersection's (Cameron, Gelbach and Miller, 2011)."""
    assert rows.labels is not None
    ways = []
    for labels in rows.labels.split(1, -1):
        own = solution._replace(n_clusters=allocate((rows.n_items,), rows.device, torch.int64))
        ways.append(own._replace(ratio=sandwich(rows._replace(labels=labels), own, kind)))
    if len(ways) == 1:
        return ways[0]
    first, second, both = ways
    n_clusters = torch.minimum(first.n_clusters, second.n_clusters)  # type: ignore[arg-type]
    return solution._replace(ratio=first.ratio + second.ratio - both.ratio, n_clusters=n_clusters)  # type: ignore[operator]


def transformed(root: Tensor, ratio: Tensor | None, change: Tensor) -> tuple[Tensor, Tensor | None]:
    """The `root` and `ratio` of the covariance of `change @ params`."""
    moved = root @ change.mT
    if ratio is None:
        return moved, None
    scaled = (change * column_norms(root)[..., None, :] / column_norms(moved)[..., None]).nan_to_num(0.0)
    return moved, scaled @ ratio @ scaled.mT
