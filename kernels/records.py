"""What the kernels take and give, besides `Rows`. Every tensor has one leading entry for each item.

Columns are always in the order 1, x, y: `d + 2` of them with the constant and `d + 1` without.
Tensors are contiguous, and float64 unless a comment says otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import rules
from .flags import flag_of

CPU = torch.device("cpu")

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name) for name in ("bool", "int8", "int32", "int64", "float32", "float64")
}


def allocate(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """`torch.empty`, but host memory comes from NumPy: sooner when small, and in huge pages when large."""
    return allocator(shape, device, dtype)()


def allocator(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Callable[[], Tensor]:
    """`allocate`, with its choice made once."""
    if device == CPU and dtype in _NUMPY_TYPES and 0 not in shape:
        own = _NUMPY_TYPES[dtype]
        return lambda: torch.from_numpy(np.empty(shape, own))
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)


class Sums(NamedTuple):
    """Weighted moments of the used rows, about a shift that keeps their digits."""

    shift: Tensor  # (items, d + 1): from a kernel, typically the first used row
    gram: Tensor  # (items, d + 2, d + 2), symmetric: the sum of w a a', with a = (1, row - shift)
    squares: Tensor  # (items, d + 1): gram's diagonal, or more after a merge; the scale of its error
    n_obs: Tensor  # (items,) int64
    poisoned: Tensor  # (items,) bool

    @staticmethod
    def empty(n_items: int, n_features: int, device: torch.device) -> "Sums":
        return Sums(
            allocate((n_items, n_features + 1), device),
            allocate((n_items, n_features + 2, n_features + 2), device),
            allocate((n_items, n_features + 1), device),
            allocate((n_items,), device, torch.int64),
            allocate((n_items,), device, torch.bool),
        )


class Rule(NamedTuple):
    """How to turn `Sums` into a `Solution`."""

    intercept: bool
    eps: float | Tensor  # the rounding of X's columns: one for all, or (d + 1,), ending with y's
    precise: bool  # the answer is due in float64
    min_obs: int = 0  # 0 means the number of parameters, or 1 where ridge > 0
    ridge: Tensor | None = None  # (items,)
    cov: bool = False  # standard errors will need more of rss's digits
    keep_root: bool = False
    keep_factor: bool = False
    repairing: bool = True  # otherwise an rss that has lost its digits is NaN, and flags nothing
    has_constant: Tensor | None = None  # (items,) bool: as in `Solution`, which cannot tell under a ridge
    # (items, 2 d + 2): the lower bounds, the upper ones, the lasso, and the sum or NaN. Rows may repeat.
    limits: Tensor | None = None

    @property
    def pivot_accurate(self) -> float:
        return rules.PIVOT_ACCURATE_FLOAT64 if self.precise else rules.PIVOT_USABLE

    @property
    def rss_accurate(self) -> float:
        if not self.repairing:
            return rules.RSS_USABLE
        if not self.precise:
            return rules.RSS_ACCURATE_FLOAT32
        return rules.RSS_ACCURATE_FLOAT64_COV if self.cov else rules.RSS_ACCURATE_FLOAT64

    @property
    def split_eps(self) -> tuple[float, Tensor | None]:
        """`eps` as kernels take it: a number, and a tensor that overrides it."""
        return (0.0, self.eps) if isinstance(self.eps, Tensor) else (self.eps, None)

    def take(self, items: Tensor | slice) -> "Rule":
        if self.ridge is None and self.limits is None:
            return self
        ridge, known, limits = (
            own if own is None else own[items] for own in (self.ridge, self.has_constant, self.limits)
        )
        return self._replace(ridge=ridge, has_constant=known, limits=limits)


class RuleView(NamedTuple):
    """`Rule` as a kernel argument, with tensors or their addresses. Float32 holds its floats exactly."""

    intercept: bool
    eps: float  # unless there is `column_eps`
    pivot_accurate: float
    rss_accurate: float
    min_obs: int
    repairing: bool
    ridge: Any
    column_eps: Any
    has_constant: Any
    carried: Any  # in a pass of CholeskyQR: see `factor`
    flag: Any = None  # with the next two, the parts of a `Flag`, if repair will follow
    gate: Any = None
    ticket: int = 0

    @staticmethod
    def of(rule: Rule, device: torch.device, carried: Tensor | None = None) -> "RuleView":
        eps, column_eps = rule.split_eps
        numbers = bool(rule.intercept), eps, rule.pivot_accurate, rule.rss_accurate, rule.min_obs
        view = RuleView(*numbers, rule.repairing, rule.ridge, column_eps, rule.has_constant, carried)
        if not rule.repairing or carried is not None:
            return view
        flag = flag_of(device)
        return view._replace(flag=flag.word, gate=flag.gate, ticket=flag.ticket)

    def readdressed(self, ridge: Any, device: torch.device) -> tuple[Any, ...]:
        """A view that has addresses, with another ridge, and the calling thread's flag."""
        if not self.repairing:
            return self._replace(ridge=ridge)
        flag = flag_of(device)
        return (*self[:_RIDGE], ridge, *self[_RIDGE + 1 : _FLAG], *flag.addresses, flag.ticket)


_RIDGE, _FLAG = map(RuleView._fields.index, ("ridge", "flag"))


class Solution(NamedTuple):
    """Exact fits, with p = intercept + d. A failed item has rank 0, and NaN for its floats.

    The last three fields are the factor, there only with `Rule.keep_factor`, and meaningful also for
    ILL_CONDITIONED items. `basis` is lower triangular, and its rows combine (1, row - centre) into
    orthogonal columns whose weighted sums of squares, penalty included, are `pivots`. The last
    such column is the residual. A column that is left out (dropped, skipped, or the constant of a
    fit without intercept) has pivot 0 and no part in later rows. Kernels give a unit diagonal.
    """

    params: Tensor  # (items, p), NaN for dropped columns
    status: Tensor  # (items,) int8
    n_obs: Tensor  # (items,) int64
    rank: Tensor  # (items,) int32, counting the intercept
    residual_norm: Tensor  # (items,): the root of rss, without the penalty. It overflows later than rss.
    r2: Tensor  # (items,), NaN where y has nothing to explain
    rounded: Tensor | None = None  # `params` in float32, unless the rule is precise
    has_constant: Tensor | None = None  # (items,) bool, without intercept: whether X's columns span one
    # The weighted mean, or zeros without intercept. With neither root nor factor, only INEXACT items have it.
    centre: Tensor | None = None  # (items, d + 1)
    root: Tensor | None = None  # (items, p, p), lower triangular: root' @ root inverts X'WX plus the penalty
    rounding: Tensor | None = None  # (items,), with `root`: the residual norm that arithmetic could leave
    ratio: Tensor | None = None  # (items, p, p), from `sandwich`
    n_clusters: Tensor | None = None  # (items,) int64, from `sandwich`: those with a used row
    basis: Tensor | None = None  # (items, d + 2, d + 2)
    pivots: Tensor | None = None  # (items, d + 2)
    norms: Tensor | None = None  # (items, d + 1): the weighted length of each column, about zero

    @staticmethod
    def layout(
        d: int, intercept: bool, precise: bool, centre: bool, root: bool, factor: bool
    ) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The own axes and the type of each field that is there."""
        p, wide = d + int(intercept), torch.float64
        fields = (
            ("params", (p,), wide, True),
            ("status", (), torch.int8, True),
            ("n_obs", (), torch.int64, True),
            ("rank", (), torch.int32, True),
            ("residual_norm", (), wide, True),
            ("r2", (), wide, True),
            ("rounded", (p,), torch.float32, not precise),
            ("has_constant", (), torch.bool, not intercept),
            ("centre", (d + 1,), wide, centre),
            ("root", (p, p), wide, root),
            ("rounding", (), wide, root),
            ("basis", (d + 2, d + 2), wide, factor),
            ("pivots", (d + 2,), wide, factor),
            ("norms", (d + 1,), wide, factor),
        )
        return {name: (axes, dtype) for name, axes, dtype, wanted in fields if wanted}

    @staticmethod
    def empty(shape: tuple[int, ...], n_features: int, rule: Rule, device: torch.device) -> "Solution":
        """For a batch of `shape`."""
        centre = rule.repairing or rule.keep_root or rule.keep_factor
        fields = Solution.layout(
            n_features, rule.intercept, rule.precise, centre, rule.keep_root, rule.keep_factor
        )
        return Solution(
            **{name: allocate(shape + axes, device, dtype) for name, (axes, dtype) in fields.items()}
        )

    @staticmethod
    def of_limited(n_items: int, n_features: int, rule: Rule, device: torch.device) -> "Solution":
        """Like `empty`, for a fit under limits. That has no factor, and looks for no constant in X."""
        out = Solution.empty((n_items,), n_features, rule._replace(repairing=False, keep_root=False), device)
        if out.has_constant is not None:
            out.has_constant.zero_()
        return out

    @property
    def factor(self) -> tuple[Tensor, Tensor, Tensor]:
        """`centre`, `basis` and `pivots`, which must have been kept."""
        assert self.centre is not None and self.basis is not None and self.pivots is not None
        return self.centre, self.basis, self.pivots


class Sandwich(NamedTuple):
    """A kind of robust covariance (White, 1980; Newey and West, 1987; Liang and Zeger, 1986)."""

    power: int = 0  # of 1 - leverage, which divides each squared residual
    small_sample: bool = False  # whether to multiply by n / (n - rank)
    lags: int | None = None  # with Bartlett's weights, counted over the used rows
    clustered: bool = False  # by `Rows.labels`. Otherwise any labels give the order for the lags.


class Estimated(NamedTuple):
    """What errors are made from. The classical covariance is `root' @ root * rss / (count - rank)`."""

    params: Tensor
    root: Tensor  # (items, p, p), of any form
    ratio: Tensor | None  # (items, p, p): a robust covariance over the classical errors' outer product
    residual_norm: Tensor
    rounding: Tensor
    count: Tensor  # type: ignore[assignment]  # (items,) int64 or float64
    rank: Tensor
    n_clusters: Tensor | None = None  # int64; tests then have one degree of freedom fewer


class Tests(NamedTuple):
    """Where `t_tests` writes, each (items, p) and optional. The first two may be float32."""

    stderr: Tensor | None = None
    tvalue: Tensor | None = None
    pvalue: Tensor | None = None
    log_pvalue: Tensor | None = None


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
