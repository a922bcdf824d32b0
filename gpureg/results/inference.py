"""Standard errors, tests and intervals from a covariance in factored form."""

import math

import torch
from torch import Tensor

from ..algebra.whitening import small_sum
from ..core.tracing import cached_property


class Errors:
    """The covariance of `params` is `root' @ meat @ root`. Without `freedom`, tests use the normal."""

    def __init__(self, params: Tensor, root: Tensor, meat: Tensor | None, freedom: Tensor | None) -> None:
        self._params, self._root, self._meat, self._freedom = params, root, meat, freedom

    def _times_meat(self, root: Tensor) -> Tensor:
        return root if self._meat is None else self._meat @ root

    def covariance(self) -> Tensor:
        root = self._root.masked_fill(self._params.isnan()[..., None, :], math.nan)
        return root.mT @ self._times_meat(root)

    @cached_property
    def stderr(self) -> Tensor:
        # A variance can overflow or vanish where its root does not, so each column is scaled first.
        size = small_sum(self._root.abs(), -2).clamp_(min=torch.finfo(torch.float64).tiny)
        root = self._root / size[..., None, :]
        errors = small_sum(root * self._times_meat(root), -2).clamp_(min=0).sqrt_().mul_(size)
        return errors.contiguous().masked_fill_(self._params.isnan(), math.nan)

    def tvalue(self) -> Tensor:
        return self._params / self.stderr

    def pvalue(self) -> Tensor:
        size = self.tvalue().abs()
        if self._freedom is None:
            return torch.special.erfc(size / math.sqrt(2))
        from scipy.special import stdtr

        tail = stdtr(self._freedom[..., None].numpy(force=True), -size.numpy(force=True))
        return 2 * torch.from_numpy(tail).to(size.device)

    def interval(self, level: float) -> Tensor:
        from scipy.special import ndtri, stdtrit

        if self._freedom is None:
            reach = self.stderr * float(-ndtri((1 - level) / 2))
        else:  # the quantile is slow, and few counts are distinct
            counts, which = self._freedom.nan_to_num(0.0).unique(return_inverse=True)
            quantiles = torch.from_numpy(-stdtrit(counts.numpy(force=True), (1 - level) / 2))
            reach = self.stderr * quantiles.to(which.device)[which][..., None]
        return torch.stack([self._params - reach, self._params + reach], -1)
