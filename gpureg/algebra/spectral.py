"""Held-out losses of ridge fits for any number of penalties and targets, from a design's singular values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .blocks import Block, centred_closely
from .elimination import Path, rows_apart

# Of the largest singular value: what may be rounding, and the least that leaves a loss its digits.
_LEAST_SINGULAR, _LEAST_TRUSTED = 2.0**-46, 2.0**-22
_THINNING_ERROR = 2.0**-36
_EVEN_RANGE = 2.0**12  # of the sizes of rows or columns, within which none hides in another's rounding

# From y, (D, T, n), centred and times the roots of the weights: the sums of squared errors, (D, T, K).
Losses = Callable[[Tensor], Tensor]


def _is_even(sizes: Tensor) -> Tensor:
    return sizes.amax(1) <= sizes.where(sizes > 0, math.inf).amin(1) * _EVEN_RANGE


def _decomposed(x: Tensor, weights: Tensor, intercept: bool, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and V, of the rows times the roots of their weights. Mere rounding is zero in all three.

    U is NaN for a design that they leave too few digits at some ridge of the `grid`.
    """
    x = x * weights.sqrt()[..., None]
    widths, heights = (torch.maximum(x.amax(axis), -x.amin(axis)) for axis in (1, 2))
    # One design's overflow would raise for them all.
    U, s, V = torch.linalg.svd(x.nan_to_num_(), full_matrices=False)
    most = torch.minimum((weights > 0).sum(1, True) - int(intercept), (widths > 0).sum(1, True))
    may_count, top = torch.arange(s.shape[1], device=s.device) < most, s[:, :1]
    is_real = (s > top * _LEAST_SINGULAR) & may_count
    # What is as small as rounding is taken for collinearity, unless a scale or a ridge is as small too.
    is_plain = (_is_even(widths) & _is_even(heights))[:, None] & (
        grid.where(grid > 0, math.inf).min().sqrt() >= top * (_LEAST_SINGULAR * _EVEN_RANGE)
    )
    is_sound = (s.hypot(grid.min().sqrt()) >= top * _LEAST_TRUSTED) | ~may_count | (is_plain & ~is_real)
    is_sound = is_sound.all(1, True) & top.square().isfinite()
    if intercept:  # rounding mixes the constant into U, where it would swamp the entries of a heavy row
        constant = (weights / weights.sum(1, keepdim=True)).sqrt()[..., None]
        U.baddbmm_(constant, constant.mT @ U, alpha=-1)
    U *= is_real.double().where(is_sound, math.nan)[:, None]
    return U.mul_(weights[..., None] > 0), s * is_real, V.mT * is_real[:, None]


def _quadratic(parts: Tensor, linear: Tensor | None, squares: Tensor) -> Tensor:
    """(D, T, K): 2 z'a + z'Bz for the `parts` z, (D, T, r), any a of (D, T, K r), and B of (D, r, K r)."""
    terms = parts @ squares if linear is None else torch.baddbmm(linear, parts, squares, beta=2)
    return terms.unflatten(2, (-1, max(1, parts.shape[2]))).mul_(parts[:, :, None]).sum(3)


def _thinned(gains: Tensor) -> tuple[Tensor, Tensor] | None:
    """Two factors of (1, n, K), if they are far thinner and give each entry to its own digits. Leverages
    change so smoothly with the ridge that they mostly are."""
    if not gains.isfinite().all():
        return None
    _, s, V = torch.linalg.svd(gains, full_matrices=False)
    right = V[:, : int((s > s[:, :1] * _LEAST_SINGULAR).sum())]
    left = gains @ right.mT
    is_close = ((left @ right - gains).abs() <= gains * _THINNING_ERROR).all()
    return (left, right) if 0 < 3 * right.shape[1] <= 2 * gains.shape[2] and is_close else None


def leave_one_out(block: Block, scored: Tensor, intercept: bool, every: Tensor) -> tuple[Path, Tensor]:
    """A row's error is its residual over one less its leverage (Allen, 1974).

    Also the `scored` rows that this path skips, whose leverage at some ridge of `every` is too near 1.
    """
    weights = block.weights
    U, s, _ = _decomposed(centred_closely(block.x, weights, intercept)[0], weights, intercept, every)
    left = 1 - U.square().sum(2) - intercept * weights / weights.sum(1, keepdim=True)  # with no ridge
    rank, least = (s > s[:, :1] * _LEAST_TRUSTED).sum(1, True), every.min()
    is_exact = rank + intercept >= (weights > 0).sum(1, True)  # then nothing is left of any row
    divisors = left + (U.square() @ (least / (s.square() + least)).nan_to_num(0.0)[..., None])[..., 0]
    has_rest, is_apart = ~is_exact, rows_apart(divisors, scored & ~is_exact)

    def at(grid: Tensor) -> Losses:
        # In an exact fit this factor cancels, and a ridge of zero would leave 0 / 0.
        factors = grid[:, None].where((grid[:, None] > 0) | ~is_exact[..., None], 1.0)
        shrunk = (factors / (s[:, None].square() + grid[:, None])).nan_to_num(0.0, 0.0)  # (D, K, r)
        gains = (
            ((left * has_rest)[..., None] + U.square() @ shrunk.mT)
            .reciprocal()
            .where((scored & ~is_apart)[..., None], 0.0)
        )
        errors = U[:, :, None] * shrunk[:, None] * gains[..., None]  # (D, n, K, r): for each unit of a part
        squares = torch.einsum("dnki,dnkj->dikj", errors, errors).flatten(2)
        gains = gains.where(has_rest[..., None], 0.0).square()
        thin = _thinned(gains) if len(U) == 1 else None
        linear = ((gains if thin is None else thin[0])[..., None] * U[:, :, None]).flatten(2)  # (D, n, K r)
        mixing = None if thin is None else (thin[1][:, :, None] * shrunk.mT[:, None]).flatten(1, 2)

        def losses(y: Tensor) -> Tensor:
            parts = y @ U
            rest = torch.baddbmm(y, parts, U.mT, alpha=-1)
            products = (rest @ linear).unflatten(2, (-1, parts.shape[2]))
            if mixing is None:
                found = _quadratic(parts, products.mul_(shrunk[:, None]).flatten(2), squares)
            else:
                found = _quadratic(parts, None, squares)
                found.baddbmm_(products.mul_(parts[:, :, None]).flatten(2), mixing, alpha=2)
            return found.baddbmm_(rest.square_(), gains)

        return losses

    return at, is_apart


def held_out(block: Block, is_held: Tensor, intercept: bool, every: Tensor) -> Path:
    weights = block.weights * ~is_held
    x, total = centred_closely(block.x, weights, intercept)[0], weights.sum(1, keepdim=True)
    U, s, V = _decomposed(x, weights, intercept, every)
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
