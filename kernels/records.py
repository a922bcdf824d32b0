"""What the kernels take and give, besides `Rows`. Every tensor has one leading entry for each item.

Columns are always in the order 1, x, y: `d + 2` of them with the constant and `d + 1` without.
Tensors are contiguous, and float64 unless a comment says otherwise.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import rules

CPU = torch.device("cpu")

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name) for name in ("bool", "int8", "int32", "int64", "float32", "float64")
}


def allocate(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """`torch.empty`, but host memory comes from NumPy: sooner when small, and in huge pages when large."""
    if device == CPU and dtype in _NUMPY_TYPES and 0 not in shape:
        return torch.from_numpy(np.empty(shape, _NUMPY_TYPES[dtype]))
    return torch.empty(shape, dtype=dtype, device=device)


class Sums(NamedTuple):
    """Weighted moments of the used rows, about a shift that keeps their digits."""

    shift: Tensor  # (items, d + 1): from a kernel, typically the first used row
    gram: Tensor  # (items, d + 2, d + 2), symmetric: the sum of w a a', with a = (1, row - shift)
    squares: Tensor  # (items, d + 1): gram's diagonal, or more after a merge; the scale of its error
    n_obs: Tensor  # (items,) int64
    poisoned: Tensor  # (items,) bool


class Rule(NamedTuple):
    """How to turn `Sums` into a `Solution`."""

    intercept: bool
    eps: float  # of X's type
    precise: bool  # the answer is due in float64
    min_obs: int = 0  # 0 means the number of parameters, or 1 where ridge > 0
    ridge: Tensor | None = None  # (items,)
    cov: bool = False  # standard errors will need more of rss's digits
    keep_factor: bool = False
    repairing: bool = True  # otherwise rss's digits alone are no reason to withhold the coefficients

    @property
    def pivot_accurate(self) -> float:
        return rules.PIVOT_ACCURATE_FLOAT64 if self.precise else rules.PIVOT_USABLE

    @property
    def rss_accurate(self) -> float:
        if not self.precise or not (self.repairing or self.cov):
            return 0.0
        return rules.RSS_ACCURATE_FLOAT64_COV if self.cov else rules.RSS_ACCURATE_FLOAT64

    def take(self, items: Tensor | slice) -> "Rule":
        return self if self.ridge is None else self._replace(ridge=self.ridge[items])


class Solution(NamedTuple):
    """Exact fits. A failed item has NaN `params`, `rss` and `r2`, and rank 0.

    The last three fields are the factor, there only with `Rule.keep_factor`, and meaningful also for
    ILL_CONDITIONED items. `basis` is lower triangular, and its rows combine (1, row - centre) into
    orthogonal columns whose weighted sums of squares, penalty included, are `pivots`. The last
    such column is the residual. A column that is left out (dropped, skipped, or the constant of a
    fit without intercept) has pivot 0 and no part in later rows. Kernels give a unit diagonal.
    """

    params: Tensor  # (items, intercept + d), NaN for dropped columns
    status: Tensor  # (items,) int8
    n_obs: Tensor  # (items,) int64
    rank: Tensor  # (items,) int32, counting the intercept
    rss: Tensor  # (items,), without the penalty
    r2: Tensor  # (items,), NaN where y has nothing to explain
    centre: Tensor | None = None  # (items, d + 1): the weighted mean, or zeros without intercept
    basis: Tensor | None = None  # (items, d + 2, d + 2)
    pivots: Tensor | None = None  # (items, d + 2)

    @staticmethod
    def empty(n_items: int, n_features: int, rule: Rule, device: torch.device) -> "Solution":
        width = n_features + 2
        factor_shapes = [(width - 1,), (width, width), (width,)] if rule.keep_factor else []
        return Solution(
            allocate((n_items, n_features + rule.intercept), device),
            allocate((n_items,), device, torch.int8),
            allocate((n_items,), device, torch.int64),
            allocate((n_items,), device, torch.int32),
            allocate((n_items,), device),
            allocate((n_items,), device),
            *(allocate((n_items, *shape), device) for shape in factor_shapes),
        )

    @property
    def factor(self) -> tuple[Tensor, Tensor, Tensor]:
        """`centre`, `basis` and `pivots`, which must have been kept."""
        assert self.centre is not None and self.basis is not None and self.pivots is not None
        return self.centre, self.basis, self.pivots


class Forms(NamedTuple):
    """What the backward kernel differentiates: the sum over rows of `w * (v0 * v1 + v2 * v3)`.

    The values v are `factors @ (1, row - centre)`. A row counts unless its weight is zero or NaN, or v0
    is not finite; so NaN for v0's constant leaves out a whole item. Negative weights count.
    """

    centre: Tensor  # (items, d + 1)
    factors: Tensor  # (items, K, d + 2), with K 2 or 4


class RowGradients(NamedTuple):
    """Where the backward kernel writes, each optional. A row that does not count gets zeros."""

    x: Tensor | None  # shaped and typed like `rows.x`, as the next two are like theirs
    y: Tensor | None
    weights: Tensor | None
    scores: Tensor | None  # (*batch, K, n): w * v
    totals: Tensor | None  # (items, d + 1): the sum of w * (1, x - centre)
