"""What a fit holds: `Values` for each problem, and a `Setup` for them all."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ..core.arrays import Array, quiet
from ..core.records import mapped
from ..inputs.design import Design
from ..inputs.labelling import Labelling
from ..inputs.problems import Output
from ..kernels.predictions import ANSWERED
from ..kernels.records import Solution
from .curves import Curves


class Covariance(NamedTuple):
    """The classical covariance of `params` is `root' @ root * rss / df_resid`."""

    root: Tensor  # (..., p, p)
    rounding: Tensor  # the residual norm that arithmetic alone could leave
    ratio: Tensor | None = None  # (..., p, p): a robust covariance over the classical errors' outer product
    n_clusters: Tensor | None = None  # int64: of two ways, the fewer


class Training(NamedTuple):
    n_iter: Tensor
    lr: Tensor
    loss_sums: Tensor  # (..., 3): the first and the last penalised rss, and sum(w)
    history: Tensor | None = None  # (..., steps), in any float type
    run: Tensor | None = None  # in place of `history`: each problem's number in `Setup.curves`

    @property
    def losses(self) -> Tensor:
        """(..., 2): at the start and at the end."""
        return self.loss_sums[..., :2] / (2 * self.loss_sums[..., 2:])


class Windows(NamedTuple):
    """Of a rolling fit, whose problems are the rows."""

    place: Tensor  # where each row lies in its series
    left_out: Tensor  # whether it is unused
    row: Tensor | None = None  # its number in labelled input


class Levels(NamedTuple):
    """Of a fit with categories. `params` predicts rightly, but some of it depends on another baseline."""

    seen: Tensor  # (..., cells) bool: whether the problem had rows in each cell of its `Design`
    hidden: Tensor  # (..., p) bool: the parameters that its cells do not determine


class Tuning(NamedTuple):
    """Of a cross-validated fit."""

    best: Tensor  # the value of `Setup.tuned`
    loss: Tensor  # (..., K): at each of `Setup.grid`


class Reweighted(NamedTuple):
    """Under another loss. The covariance is `root' @ root` itself, and a likelihood's rss its deviance."""

    n_iter: Tensor
    scale: Tensor


class Values(NamedTuple):
    """Leading axes are the batch's, and floats are float64."""

    params: Tensor  # (..., p)
    status: Tensor  # int8
    n_obs: Tensor  # int64
    residual_norm: Tensor  # the root of rss
    r2: Tensor
    rank: Tensor | None = None
    has_constant: Tensor | None = None  # bool, without intercept: whether the features span one
    covariance: Covariance | None = None
    rounded: Tensor | None = None  # `params` in float32, from a kernel. The user gets these themselves.
    training: Training | None = None
    windows: Windows | None = None
    n_effective: Tensor | None = None  # under a half-life, as in `Extras`
    decay_sum: Tensor | None = None
    origin: Tensor | None = None  # (..., d + 1): where `params` and the covariance take the intercept
    n_rows: Tensor | None = None  # of groups: the rows offered, used or not
    group: Tensor | None = None  # the position of each problem's label
    levels: Levels | None = None
    tuning: Tuning | None = None
    reweighted: Reweighted | None = None

    def failed(self, mask: Tensor, status: int) -> "Values":
        """With these problems taken back, unless they have failed already."""
        if not quiet(mask).any():
            return self
        mask = mask & ((ANSWERED >> self.status.int()) & 1).bool()
        return self._replace(
            params=self.params.masked_fill(mask[..., None], math.nan),
            status=self.status.masked_fill(mask, status),
            residual_norm=self.residual_norm.masked_fill(mask, math.nan),
            r2=self.r2.masked_fill(mask, math.nan),
            rank=None if self.rank is None else self.rank.masked_fill(mask, 0),
            rounded=None,
        )

    def reshaped(self, shape: tuple[int, ...]) -> "Values":
        """Values with one batch axis, as a batch of `shape`."""
        return mapped(lambda field: field.view(shape + field.shape[1:]), self)


def values_of(solution: Solution, cov: str | None) -> Values:
    parts: Any = solution.root, solution.rounding, solution.ratio, solution.n_clusters
    covariance = None if cov is None else Covariance(*parts)
    return Values(
        solution.params,
        solution.status,
        solution.n_obs,
        solution.residual_norm,
        solution.r2,
        solution.rank,
        solution.has_constant,
        covariance,
        solution.rounded,
    )


TARGET = "target"  # the name of the key that several targets add


class FittedFrame(NamedTuple):
    """What a fit remembers of its frame."""

    design: Design
    by: tuple[Hashable, ...]
    order: Hashable | None
    library: str
    keys: Any  # a native frame of the keys, a row for each group or rolling fit; or None
    has_target_key: bool = False  # then problem `g * K + k` is the k-th target of group g
    labels: Array | None = None  # with that key: those of the groups without it
    exposure: Hashable | None = None


class Setup(NamedTuple):
    method: str  # "exact", "cv", "glm", "robust", "sgd", "gd" or "rolling"
    intercept: bool
    cov: str | None
    backend: str
    output: Output
    labelling: Labelling
    labels: Array | None = None  # of the groups
    n_rows: int = 0  # offered by each problem of a dense batch
    n_unlabelled: int = 0  # rows in no group; zero for a selection of the problems
    names: tuple[str, ...] | None = None  # of the features, for display
    source: FittedFrame | None = None
    history: str | None = None  # an iterative fit's option; "auto" is kept for plots alone
    curves: Curves | None = None  # a history too large to lay out before it is asked for
    is_sweep: bool = False  # whether the first axis runs over learning rates
    covariates: bool = False  # whether some were partialled out, with any intercept
    tuned: str | None = None  # the penalty that cross-validation chose
    grid: tuple[float, ...] = ()
    loss: str | None = None  # a family, or a robust loss
