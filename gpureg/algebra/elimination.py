"""Held-out losses of ridge fits whose singular values would lose their digits.

Gaussian elimination with complete pivoting leaves two well-conditioned factors, and all the bad scaling in
the pivots between them (Demmel and others, 1999). So only that step needs more than float64, and it takes
pairs of floats (Dekker, 1971).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .blocks import Block, centred_closely

# Of the largest term of an entry: what may be the rounding of the pairs, and that of the data.
_PAIR_NOISE, _DATA_NOISE = 2.0**-96, 2.0**-47
# Of a row's residual, for its error when it is left out: the least, and the least while few rows have less.
_LEAST_DIVISOR, _SAFE_DIVISOR, _FEW_ROWS = 2.0**-24, 2.0**-10, 16

Pair = tuple[Tensor, Tensor]  # a value, and what its rounding left
# From some ridges, (K,), and then from y, (D, T, n): the weighted sums of squared errors, (D, T, K).
Path = Callable[[Tensor], Callable[[Tensor], Tensor]]


def _halves(value: Tensor) -> Pair:
    spread = value * (2.0**27 + 1)
    high = spread - (spread - value)
    return high, value - high


def _less_product(value: Pair, left: Pair, right: Pair) -> Pair:
    (a, b), (c, d), product = _halves(-left[0]), _halves(right[0]), -left[0] * right[0]
    low = torch.addcmul(-product, a, c).addcmul_(a, d).addcmul_(b, c).addcmul_(b, d)
    low.addcmul_(-left[0], right[1]).addcmul_(-left[1], right[0]).add_(value[1])
    high = value[0] + product
    added = high - value[0]
    low.add_(product.sub_(added)).add_(added.sub_(high).add_(value[0]))
    total = high + low
    return total, low.add_(high.sub_(total))


def _eliminated(x: Tensor, roots: Tensor, intercept: bool, drops: bool) -> tuple[Tensor, Tensor, Tensor]:
    """L, (D, n, r), T, (D, r, d), and x - L T, which is zero in the rows whose `roots`, (D, n, 1), are not.

    T's entries are at most 1, and a design of lower rank has rows of zeros there. With `intercept` this is
    for x less its heaviest row. If it `drops`, a column is spent once the data's rounding could explain it.
    """
    high, low, sizes, is_held = x.clone(), torch.zeros_like(x), x.abs(), roots == 0
    if intercept:
        first, ones = x.take_along_dim(roots.argmax(1, True), 1), torch.ones_like(roots)
        high, low = _less_product((high, low), (ones, ones * 0), (first, first * 0))
        sizes = torch.maximum(sizes, first.abs())
    columns, rows = [x[:, :, :0]], [x[:, :0]]
    for _ in range(min(x.shape[1:])):
        lengths = high.abs()
        is_noise = lengths < sizes * _PAIR_NOISE
        if drops:
            is_noise |= ((lengths <= sizes * _DATA_NOISE) | is_held).all(1, True) & ~is_held
        high, low = high.masked_fill_(is_noise, 0.0), low.masked_fill_(is_noise, 0.0)
        largest, place = lengths.masked_fill_(is_noise, 0.0).mul_(roots).flatten(1).max(1)
        if not (is_live := largest[:, None, None] > 0).any():
            break
        i, j = place[:, None, None] // x.shape[2], place[:, None, None] % x.shape[2]
        row = [own.gather(1, i.expand(-1, 1, x.shape[2])) * is_live for own in (high, low, sizes)]
        column = [own.gather(2, j.expand(-1, x.shape[1], 1)) * is_live for own in (high, low, sizes)]
        pivot = row[0].gather(2, j).where(is_live, 1.0), row[1].gather(2, j)
        factors = column[0] / pivot[0]
        rest = _less_product((column[0], column[1]), (factors, factors * 0), pivot)[0] / pivot[0]
        high, low = _less_product((high, low), (factors, rest), (row[0], row[1]))
        columns.append(column[0])
        rows.append(row[0] / pivot[0])
        sizes = sizes.clamp_(min=factors.abs() * row[2]).clamp_(min=column[2] * rows[-1].abs())
    return torch.cat(columns, 2), torch.cat(rows, 1), high


def _factors(x: Tensor, weights: Tensor, intercept: bool, drops: bool) -> Callable[[Tensor], Pair]:
    """From some ridges: the rows of x, held-out ones too, in a basis in which each fit is a projection.

    That is the rows, (D, 1, n, r), and the inverse root of their penalised moments, (D, K, r, r).
    """
    L, T, rest = _eliminated(x, weights.sqrt()[..., None], intercept, drops)
    is_spent = ~T.any(2)
    penalty = torch.linalg.inv_ex(T @ T.mT + torch.diag_embed(is_spent)).inverse
    rows = L + rest @ T.mT @ penalty  # the coefficients are the shortest for their product with T
    if intercept:
        rows = torch.nn.functional.pad(rows, (1, 0), value=1.0)
        penalty, is_spent = (
            torch.nn.functional.pad(own, (1, 0) * (own.ndim - 1)) for own in (penalty, is_spent)
        )
    gram = rows.mT @ (rows * weights[..., None]) + torch.diag_embed(is_spent)
    identity = torch.eye(gram.shape[1], dtype=x.dtype, device=x.device)

    def at(grid: Tensor) -> Pair:
        lower, info = torch.linalg.cholesky_ex(gram[:, None] + penalty[:, None] * grid[:, None, None])
        lower = lower.masked_fill_((info != 0)[..., None, None] | lower.isinf(), torch.nan)
        return rows[:, None], torch.linalg.solve_triangular(lower, identity, upper=False).mT

    return at


def _path(
    block: Block, is_held: Tensor | None, scored: Tensor, intercept: bool, factors: Callable[[Tensor], Pair]
) -> Path:
    """The errors of the `scored` rows, in one fit without the rows that are held, or else each in its own."""
    weights = block.weights if is_held is None else block.weights * ~is_held

    def at(grid: Tensor) -> Callable[[Tensor], Tensor]:
        rows, root = factors(grid)
        gains = (block.weights * scored).sqrt()[:, None].expand(-1, len(grid), -1)
        if is_held is None:
            gains = (gains / _divisors(rows, root, weights)).where(scored[:, None], 0.0)

        def losses(y: Tensor) -> Tensor:
            y = centred_closely(y.mT, weights, intercept)[0][:, None]
            step = max(1, len(grid) * rows.shape[3] // y.shape[3])  # ridges, whose errors fit in memory
            coef = root @ (root.mT @ (rows.mT @ (y * weights[:, None, :, None])))
            errors = (
                (rows @ own).sub_(y).mul_(gain[..., None]).square_().sum(2)
                for own, gain in zip(coef.split(step, 1), gains.split(step, 1), strict=True)
            )
            return torch.cat(list(errors), 1).mT

        return losses

    return at


def _divisors(rows: Tensor, root: Tensor, weights: Tensor) -> Tensor:
    """(D, K, n): one less each row's leverage."""
    return 1 - (rows @ root).square_().sum(3) * weights[:, None]


def rows_apart(divisors: Tensor, scored: Tensor) -> Tensor:
    """(D, n): the `scored` rows whose leverage is so near 1 that each must be a fold of its own."""
    is_small = (divisors < _SAFE_DIVISOR) & scored
    return is_small & ((divisors < _LEAST_DIVISOR) | (is_small.sum(1, True) <= _FEW_ROWS))


def held_out(block: Block, is_held: Tensor, intercept: bool, every: Tensor) -> Path:
    """`every` ridge must be zero, or none."""
    factors = _factors(block.x, block.weights * ~is_held, intercept, not every.any())
    return _path(block, is_held, is_held, intercept, factors)


def leave_one_out(block: Block, scored: Tensor, intercept: bool, every: Tensor) -> tuple[Path, Tensor]:
    """Also the `scored` rows that this path skips, whose leverage is too near 1."""
    factors = _factors(block.x, block.weights, intercept, not every.any())
    is_apart = rows_apart(_divisors(*factors(every.min()[None]), block.weights)[:, 0], scored)
    return _path(block, None, scored & ~is_apart, intercept, factors), is_apart
