"""What a fit under `Rule.limits` needs after its first pass: repair, and the forms of its gradients."""

import math

import torch
from torch import Tensor

from ..core.arrays import quiet
from ..core.records import put
from ..kernels.records import Forms, Rule, Solution, Sums
from ..kernels.rules import ILL_CONDITIONED, OK
from .data import Data, factor
from .sums import means_of, rebased, retaken

_REPAIR_BYTES = 1 << 24  # of sums at once


def _batches(mask: Tensor, width: int) -> tuple[Tensor, ...]:
    items = mask.nonzero()[:, 0]
    return items.split(max(2, _REPAIR_BYTES // (8 * width * width))) if len(items) else ()


def residual_factors(params: Tensor, centre: Tensor, intercept: bool) -> Tensor:
    """(items, d + 2): combines (1, row - centre) into the residual."""
    slopes = torch.nn.functional.pad(-params[:, int(intercept) :], (0, 1), value=1.0)
    level = (slopes * centre).sum(1, keepdim=True)
    return torch.cat([level - params[:, :1] if intercept else level, slopes], 1)


def repair_limited(solution: Solution, data: Data, rule: Rule) -> None:
    """Take moments that a wild first row spoilt again, about the mean, and any lost rss from the rows."""
    status, norm, width = solution.status, solution.residual_norm, solution.params.shape[1] + 2
    if (quiet(norm) >= 0).all():
        return
    for items in _batches(status == ILL_CONDITIONED, width):
        rows = data.for_repair(items)
        put(solution, items, factor(retaken(rows.sums(), rows.gram), rule.take(items)))
    for items in _batches((status == OK) & norm.isnan(), width):
        params = solution.params[items]
        centre = params.new_zeros(len(items), params.shape[1] + 1 - rule.intercept)
        basis = params.new_zeros(len(items), centre.shape[1] + 1, centre.shape[1] + 1)
        basis[:, -1] = residual_factors(params, centre, rule.intercept)
        norm[items] = data.take(items).gram(centre, basis)[:, -1, -1].sqrt()


def limited_forms(sums: Sums, params: Tensor, gradient: Tensor, rule: Rule) -> tuple[Forms, Tensor]:
    """The `Forms` for the `gradient` of `params`, and the gradient of the limits.

    Coefficients at a bound or at the lasso's zero stay there, and the others solve a smaller least-squares
    problem. The second pair of forms is there because the lasso grows with the total weight.
    """
    assert rule.limits is not None
    d, weight, is_failed = sums.shift.shape[1] - 1, sums.gram[:, 0, :1], params.isnan().any(1)
    low, high, lasso, total = rule.limits.split([d, d, 1, 1], 1)
    centre = means_of(sums) * rule.intercept
    coef, gradient, gram = (
        params[:, params.shape[1] - d :],
        gradient.double(),
        rebased(sums, centre).gram[:, 1:-1, 1:-1],
    )
    if rule.ridge is not None:
        gram.diagonal(0, 1, 2).add_(rule.ridge[:, None])
    of_level = gradient[:, :1] if rule.intercept else torch.zeros_like(weight)
    of_coef, has_sum = gradient[:, params.shape[1] - d :] - of_level * centre[:, :-1], ~total.isnan()
    squares = gram.diagonal(0, 1, 2)
    is_free = (coef > low) & (coef < high) & ((coef != 0) | (lasso == 0)) & ((squares > 0) | has_sum)

    # As in the kernel, a constant added to every entry changes no step that keeps the sum.
    lift = torch.nn.functional.pad(squares.where(squares > 0, math.inf), (0, 1), value=math.inf).amin(1, True)
    lift = lift.nan_to_num(posinf=1.0) * has_sum
    unit = torch.where(is_free, (squares + lift).rsqrt(), 0.0)
    scaled = ((gram + lift[:, :, None]) * unit[:, :, None] * unit[:, None]).nan_to_num_(0.0)
    scaled.diagonal(0, 1, 2).fill_(1 + 2.0**-48)
    sides = torch.stack([of_coef * unit, unit], 2).nan_to_num_(0.0)
    direction, of_one = (
        torch.cholesky_solve(sides, torch.linalg.cholesky_ex(scaled).L) * unit[:, :, None]
    ).unbind(2)
    multiplier = (direction.sum(1, True) / of_one.sum(1, True)).where(has_sum & is_free.any(1, True), 0.0)
    direction = direction - multiplier * of_one

    factors, of_lasso = params.new_zeros(len(params), 4, d + 2), -(direction * coef.sign()).sum(1, True)
    factors[:, 0, 1:-1], factors[:, 0, -1], factors[:, 1, 1:-1] = -coef, 1.0, direction
    factors[:, 1, :1], factors[:, 2, :1], factors[:, 3, 0] = of_level / weight, lasso * of_lasso, 1.0
    factors.masked_fill_(is_failed[:, None, None], 0.0)[:, 0, 0].masked_fill_(is_failed, math.nan)
    of_held = of_coef - (gram * direction[:, None]).sum(2) - multiplier
    ends = of_held * (coef == low), of_held * ((coef == high) & (coef != low))
    of_limits = torch.cat([*ends, of_lasso * weight, multiplier], 1).masked_fill_(is_failed[:, None], 0.0)
    return Forms(centre.masked_fill_(is_failed[:, None], 0.0), factors), of_limits
