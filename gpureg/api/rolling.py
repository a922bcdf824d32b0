"""`fit_rolling`: one exact fit for each row, on the window that ends there."""

from datetime import timedelta
from typing import cast

import torch

from ..core.arrays import Array
from ..inputs.spec import Inputs, spec_of
from ..rolling.result import RollingFit
from ..rolling.solver import Sliding
from .dispatch import run


def fit_rolling(
    X: Array,
    y: Array,
    *,
    window: int | str | timedelta | None = None,
    halflife: float | str | timedelta | None = None,
    order: Array | None = None,
    cov: str | None = None,
    groups: Array | None = None,
    offsets: Array | None = None,
    axis: int = -1,
    intercept: bool = True,
    weights: Array | None = None,
    ridge: float | Array = 0.0,
    nan_policy: str = "omit",
    min_obs: int | None = None,
    device: str | torch.device | None = None,
) -> RollingFit:
    """Fit one regression for each row of each series, on that row and the ones before it.

    Each answer is that of `fit` on the window's rows, and its cost does not depend on their number.
    The options that are not listed here are those of `fit`, with a series in place of a problem.

    Args:
        X: (..., n, d), or (n,) for one feature, with d up to 256.
        y: (..., n). Its leading axes broadcast against those of X.
        window: How many rows a fit covers, counting those left out. None covers all rows so far.
            A duration, such as "365D", covers the rows so far whose `order` is in `(t - window, t]`.
        halflife: Weight a row by `0.5 ** (age / halflife)`. Ages count rows, or time if it is a duration.
        order: (n,), or shaped like `y`: numbers, dates or text to sort each series by. Ties, and all
            rows by default, keep the input's order.
        cov: "classical", for standard errors.
        min_obs: The fewest usable rows. If it is given, windows that are not yet full are fitted too.

    Returns:
        A `RollingFit` whose `coef` is (..., n, d), or (N, d) for groups, in the input's row order.

    >>> import gpureg
    >>> result = gpureg.fit_rolling([0, 1, 2, 3], [0, 1, 3, 6], window=2)
    >>> result.coef[:, 0].round(6).tolist()
    [nan, 1.0, 2.0, 3.0]
    """
    sliding = Sliding.of(window, halflife)
    if sliding.is_dated and order is None:
        raise TypeError("A window or halflife that is a duration needs each row's date. Pass them as order=.")
    spec = spec_of(axis, intercept, nan_policy, min_obs, device, cov)
    spec.check_classical("fit_rolling")
    inputs = Inputs(X, y, weights, groups, offsets, {"ridge": ridge}, order)
    return cast(RollingFit, run(sliding.fit, inputs, spec))
