"""Held-out losses of ridge fits for any number of penalties and targets, from a design's singular values."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..kernels.rows import Rows
from .blocks import Block, block_bytes, blocks_of, centred, centred_closely

_LEAST_SINGULAR = 2.0**-46  # of the largest; and the least that is left of 1 by a row's leverage
_LEAST_DIVISOR = 2.0**-32  # of a row's residual, for its error when it is left out
_WIDEST_RANGE, _SCALED_RANGE = 2.0**38, 2.0**26  # of a column's size over the least, or over a ridge's root

# From y, (D, T, n), centred and times the roots of the weights: the sums of squared errors, (D, T, K).
Losses = Callable[[Tensor], Tensor]


def _scales(x: Tensor, n_used: Tensor, grid: Tensor) -> Tensor:
    """(D, d): under 1 for columns so large that their rounding would hide the others.

    They stay too large for any ridge of the `grid` to shrink. Only if they could fit every row would their
    sizes still matter, and those are left alone.
    """
    sizes = torch.maximum(x.amax(1), -x.amin(1))
    least = sizes.where(sizes > 0, math.inf).amin(1, True)
    scales = (least.clamp(min=grid.max().sqrt()) * _SCALED_RANGE / sizes).clamp(max=1.0)
    is_wide = sizes.amax(1, True) > least.clamp(min=grid.min().sqrt()) * _WIDEST_RANGE
    return scales.where(is_wide & ((scales < 1).sum(1, True) < n_used - 1), 1.0)


def _decomposed(x: Tensor, weights: Tensor, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and V, of the rows times the roots of their weights. Mere rounding is zero in all three.

    U and s are of the columns times their `_scales`, and V is for the columns as they were.
    """
    x = (x * weights.sqrt()[..., None]).nan_to_num_()  # one design's overflow would raise for them all
    scales = _scales(x, (weights > 0).sum(1, True), grid)
    U, s, V = torch.linalg.svd(x.mul_(scales[:, None]), full_matrices=False)
    is_real = s > s[:, :1] * _LEAST_SINGULAR
    return U * is_real[:, None], s * is_real, V.mT * is_real[:, None] * scales[..., None]


def _quadratic(parts: Tensor, linear: Tensor, squares: Tensor) -> Tensor:
    """(D, T, K): 2 z'a + z'Bz for the `parts` z, (D, T, r), a of (D, T, K r) and B of (D, r, K r)."""
    terms = torch.baddbmm(linear, parts, squares, beta=2).unflatten(2, (-1, max(1, parts.shape[2])))
    return terms.mul_(parts[:, :, None]).sum(3)


def _leave_one_out(block: Block, intercept: bool, every: Tensor) -> Iterator[Callable[[Tensor], Losses]]:
    """A row's error is its residual over one less its leverage (Allen, 1974).

    A row whose leverage at some ridge of `every` is too near 1 for that is a fold of its own.
    """
    weights = block.weights
    U, s, _ = _decomposed(centred_closely(block.x, weights, intercept)[0], weights, every)
    left = 1 - U.square().sum(2) - intercept * weights / weights.sum(1, keepdim=True)  # with no ridge
    used, least = weights > 0, every.min()
    is_exact = (s > 0).sum(1, True) + intercept >= used.sum(1, True)  # then nothing is left of any row
    divisors = left + (U.square() @ (least / (s.square() + least)).nan_to_num(0.0)[..., None])[..., 0]
    has_rest, is_apart = (left > _LEAST_SINGULAR) & ~is_exact, (divisors < _LEAST_DIVISOR) & used & ~is_exact

    def at(grid: Tensor) -> Losses:
        # In an exact fit this factor cancels, and a ridge of zero would leave 0 / 0.
        factors = grid[:, None].where((grid[:, None] > 0) | ~is_exact[..., None], 1.0)
        shrunk = (factors / (s[:, None].square() + grid[:, None])).nan_to_num(0.0, 0.0)  # (D, K, r)
        gains = (
            ((left * has_rest)[..., None] + U.square() @ shrunk.mT)
            .reciprocal()
            .where((used & ~is_apart)[..., None], 0.0)
        )
        errors = U[:, :, None] * shrunk[:, None] * gains[..., None]  # (D, n, K, r): for each unit of a part
        squares = torch.einsum("dnki,dnkj->dikj", errors, errors).flatten(2)
        gains = gains.where(has_rest[..., None], 0.0)
        linear, gains = (errors * gains[..., None]).flatten(2), gains.square()

        def losses(y: Tensor) -> Tensor:
            parts = y @ U
            rest = torch.baddbmm(y, parts, U.mT, alpha=-1)
            return _quadratic(parts, rest @ linear, squares).baddbmm_(rest.square_(), gains)

        return losses

    yield at
    numbers = is_apart.cumsum(1) * is_apart
    for number in range(int(numbers.max())):
        yield _held_out(block, numbers == number + 1, intercept, every)


def _held_out(block: Block, is_held: Tensor, intercept: bool, every: Tensor) -> Callable[[Tensor], Losses]:
    weights = block.weights * ~is_held
    x, total = centred_closely(block.x, weights, intercept)[0], weights.sum(1, keepdim=True)
    U, s, V = _decomposed(x, weights, every)
    roots, unit = (
        (block.weights * is_held).sqrt()[..., None],
        (total.rsqrt() if intercept else total / total - 1)[..., None],
    )
    # The constant is one more part, which no ridge shrinks.
    training = torch.cat([weights.sqrt()[..., None] * unit, U], 2)
    testing = torch.cat([roots * unit, (x * roots) @ V], 2)
    both, gram = torch.cat([training, testing], 2), testing.mT @ testing

    def at(grid: Tensor) -> Losses:
        kept = (s[:, None] / (s[:, None].square() + grid[:, None])).nan_to_num(0.0)
        kept = torch.nn.functional.pad(kept, (1, 0), value=1.0)  # (D, K, 1 + r)
        squares = (gram[:, :, None] * kept.mT[..., None] * kept[:, None]).flatten(2)

        def losses(y: Tensor) -> Tensor:
            parts, products = (y @ both).chunk(2, 2)
            linear = (products[:, :, None] * -kept[:, None]).flatten(2)
            return _quadratic(parts, linear, squares) + y.square() @ is_held[..., None].double()

        return losses

    return at


def fold_starts(n_used: Tensor, n_folds: int) -> Tensor:
    """(..., folds): the used rows before each, where the first folds take the remainder."""
    folds, n_used = torch.arange(n_folds, device=n_used.device), n_used[..., None]
    return folds * (n_used // n_folds) + torch.minimum(folds, n_used % n_folds)


def _paths(
    block: Block, n_folds: int | None, intercept: bool, grid: Tensor
) -> Iterator[Callable[[Tensor], Losses]]:
    used = block.weights > 0
    if block.labels is not None:  # each design numbers its own labels
        ranked, order = block.labels.where(used, -1.0).sort(1)
        numbers = (ranked.diff(prepend=torch.full_like(ranked[:, :1], -1.0)) != 0).cumsum(1)
        folds = torch.empty_like(numbers).scatter_(1, order, numbers)
    elif n_folds is not None:
        folds = torch.searchsorted(fold_starts(used.sum(1), n_folds), used.cumsum(1)) * used
    else:
        yield from _leave_one_out(block, intercept, grid)
        return
    for fold in range(int(folds.max())):
        yield _held_out(block, folds == fold + 1, intercept, grid)


def spectral_losses(
    rows: Rows,
    device: torch.device,
    grid: Tensor,
    n_folds: int | None,
    intercept: bool,
    only: Tensor | None = None,
) -> Tensor:
    """(items, K), beside the rows. The folds are `rows.labels`, or so many blocks, or else single rows.

    With the mask `only`, the other items' losses mean nothing.
    """
    out = torch.zeros(rows.n_items, len(grid), dtype=torch.float64, device=rows.device)
    grid, rank = grid.to(device), min(rows.longest, rows.n_features) + 1
    for block in blocks_of(rows, device, rank * min(len(grid), 8), only=only):
        (count, n, d), weights = block.x.shape, block.weights
        block = block if d else block._replace(x=block.x.new_zeros(count, n, 1))
        step, roots = (
            max(1, 4 * block_bytes(device) // (8 * count * max(1, n) * rank)),
            weights.sqrt()[:, None],
        )
        is_unweighted, total = bool((roots == 1).all()), weights.sum(1)[:, None, None]
        for path in _paths(block, n_folds, intercept, grid) if n else ():
            for first in range(0, len(grid), step):
                losses = path(grid[first : first + step])
                for items, y in block.targets():
                    y = centred(y.mT, weights, intercept)[0].mT
                    found = losses(y if is_unweighted else y * roots).clamp_(min=0.0) / total
                    out[:, first : first + step].index_add_(
                        0, items.flatten(), found.flatten(0, 1).to(rows.device)
                    )
    return out
