"""What the kernels of logistic, Poisson and robust fits take and give, besides `Rows` and a `Solution`."""

from typing import Any, NamedTuple

MAX_REWEIGHTED_FEATURES = 256


class Reweighting(NamedTuple):
    """Tensors, or their addresses. Those of `items` entries are filled in."""

    loss: int  # one of those in `math/losses.py`
    most_steps: int
    has_root: int  # whether to give the root of the classical covariance of a likelihood
    ridge: Any  # (items,), or None
    settings: Any  # (2,) float64: a robust loss's tuning constant, and the last step's size over the median's
    n_iter: Any  # (items,) int64
    scale: Any  # (items,): 1 for a likelihood
    error_scale: Any  # (items,): what the root must be multiplied by
