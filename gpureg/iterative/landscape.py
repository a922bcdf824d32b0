"""What one pass of moments tells an iterative fit: the scales, the curvature, the optimum and any loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..algebra.repair import LocalPasses, starting_point
from ..algebra.solver import repair_flagged
from ..algebra.sums import sums_of
from ..core.backends import kernels_for
from ..kernels.records import Rule, Sums
from ..kernels.rows import Rows

_TRUSTED_SPREAD = 2.0**-20  # of the squares about the first row, which a wild and light one inflates
_SQUARINGS = 2  # the bound on the curvature is then at most 2.6 times too high, and mostly within a tenth


class Census(NamedTuple):
    """The used rows of each item. All are (items, 1), to broadcast against runs."""

    n_obs: Tensor
    poisoned: Tensor
    weight: Tensor
    mean: Tensor  # of y
    tss: Tensor  # y's weighted sum of squares about that mean


class Scaling(NamedTuple):
    """Training units are `(row - centre) * scale`. A feature that does not vary has scale 0."""

    centre: Tensor  # (items, 1, d + 1)
    scale: Tensor

    @staticmethod
    def of(mean: Tensor, variance: Tensor, weight: Tensor, rule: Rule) -> "Scaling":
        """Unit variance, or unit mean square without an intercept. A ridge adds to a feature's."""
        centre = mean if rule.intercept else torch.zeros_like(mean)
        size = variance.clone() if rule.intercept else torch.addcmul(variance, mean, mean)
        rounding = (rule.eps * centre).square_()
        rounding[..., -1] = 0.0
        if rule.ridge is not None:
            size[..., :-1] += (rule.ridge[:, None] / weight)[:, None]
            rounding.masked_fill_(rule.ridge[:, None, None] > 0, 0.0)
        scale = torch.where(size > rounding, size.rsqrt(), 0.0)
        scale[..., -1].masked_fill_(scale[..., -1] == 0, 1.0)
        return Scaling(centre, scale)

    def to_training(self, params: Tensor) -> Tensor:
        """`params` is (items, K, d + 1). All zeros stay zeros: the cold start is at the mean of y."""
        coef, y_scale = params[..., 1:], self.scale[..., -1:]
        level = params[..., :1] + (coef * self.centre[..., :-1]).sum(2, keepdim=True) - self.centre[..., -1:]
        scaled = torch.cat(
            [level, torch.where(self.scale[..., :-1] > 0, coef / self.scale[..., :-1], 0.0)], 2
        )
        return torch.where(params.any(2, keepdim=True), scaled * y_scale, 0.0)

    def to_user(self, params: Tensor) -> Tensor:
        params = params / self.scale[..., -1:]
        coef = params[..., 1:].mul_(self.scale[..., :-1])
        params[..., 0] += self.centre[..., -1] - (coef * self.centre[..., :-1]).sum(2)
        return params


class Landscape(NamedTuple):
    census: Census
    mean: Tensor  # (items, 1, d + 1), of x and y
    covariance: Tensor  # (items, d + 1, d + 1), over the total weight
    penalty: Tensor | None  # (items, 1): the ridge over the total weight
    optimum: Tensor | None  # (items, 1): the least rss plus ridge penalty
    rule: Rule

    @staticmethod
    def of(rows: Rows, rule: Rule, device: torch.device, *, solved: bool) -> "Landscape":
        """`rows` are as `sums_of` takes them. The optimum is there if `solved`."""
        sums, optimum = sums_of(rows, device), None
        if solved:
            rule = rule._replace(precise=False, min_obs=1)
            solution = kernels_for(rows.device).factor(sums, rule)
            repair_flagged(solution, rows, rule, device)
            optimum = solution.rss[:, None]
            if rule.ridge is not None:
                coef = solution.params[:, int(rule.intercept) :]
                optimum = optimum + rule.ridge[:, None] * coef.square().nansum(1, keepdim=True)
        if rows.weights is not None:
            _recentre(sums, rows, device)
        weight = sums.gram[:, 0, :1]
        offset = sums.gram[:, :1, 1:] / weight[:, None]
        covariance = (sums.gram[:, 1:, 1:] / weight[:, None]).addcmul_(offset.mT, offset, value=-1)
        covariance.diagonal(0, 1, 2).clamp_(min=0)
        mean = offset.add_(sums.shift[:, None])
        tss = covariance[:, -1, -1:] * weight
        census = Census(sums.n_obs[:, None], sums.poisoned[:, None], weight, mean[:, :, -1], tss)
        penalty = None if rule.ridge is None else rule.ridge[:, None] / weight
        return Landscape(census, mean, covariance, penalty, optimum, rule)

    def rss(self, params: Tensor) -> Tensor:
        """(items, K), for `params` of (items, K, d + 1) in the user's units."""
        factors = torch.nn.functional.pad(params[..., 1:], (0, 1), value=-1.0)
        bias = params[..., 0] + (factors * self.mean).sum(2)
        spread = (factors @ self.covariance).mul_(factors).sum(2)
        # Rounding may leave a little less than zero; an overflow must not pass for that.
        return spread.abs_().addcmul_(bias, bias).mul_(self.census.weight)

    def scaling(self) -> Scaling:
        return Scaling.of(
            self.mean, self.covariance.diagonal(0, 1, 2)[:, None], self.census.weight, self.rule
        )

    def forms(self, scaling: Scaling | None) -> Tensor:
        """(items, d + 2, d + 2): in training units the loss is `v' forms v / 2`, with v = (params, -1)."""
        mean, covariance = self.mean, self.covariance
        if self.penalty is not None:
            covariance = covariance.clone()
            covariance.diagonal(0, 1, 2)[:, :-1] += self.penalty
        if scaling is not None:
            mean = (mean - scaling.centre).mul_(scaling.scale)
            covariance = (covariance * scaling.scale).mul_(scaling.scale.mT)
        mean = torch.nn.functional.pad(mean, (1, 0), value=float(self.rule.intercept))
        forms = mean.mT * mean
        forms[:, 1:, 1:] += covariance
        return forms


def curvature_of(forms: Tensor) -> Tensor:
    """(items, 1): at least the largest eigenvalue of the Hessian, from the row sums of a power of it."""
    hessian = forms[:, :-1, :-1]
    bound = hessian.abs().sum(2).amax(1, keepdim=True)
    bound.masked_fill_(bound == 0, 1.0)
    if hessian.shape[1] <= 3:  # already exact for two standardized features
        return bound
    power = hessian / bound[:, None]
    for _ in range(_SQUARINGS):
        power = power @ power
    share = power.abs_().sum(2).amax(1, keepdim=True).pow_(0.5**_SQUARINGS)
    return share.masked_fill_(share == 0, 1.0).mul_(bound)


def _recentre(sums: Sums, rows: Rows, device: torch.device) -> None:
    """Take the moments again, about the mean, where the first row was too far from it."""
    totals = sums.gram[:, 0, 1:]
    spread = sums.gram.diagonal(0, 1, 2)[:, 1:] - totals * totals / sums.gram[:, 0, :1]
    items = ((spread < _TRUSTED_SPREAD * sums.squares).any(1) & ~sums.poisoned).nonzero()[:, 0]
    if len(items):
        centre, scale, better = starting_point(LocalPasses(rows.take(items), device), True)
        sums.shift[items], sums.gram[items] = centre, better.gram / scale[:, None] / scale[:, :, None]
