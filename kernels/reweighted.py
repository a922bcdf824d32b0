"""What the kernels of logistic, Poisson and robust fits take and give, besides `Rows` and a `Solution`."""

from typing import Any, NamedTuple

import torch

from .records import allocate

MAX_REWEIGHTED_FEATURES = 256


class Loss(NamedTuple):
    kind: int  # one of those in `math/losses.py`
    most_steps: int
    has_root: bool  # whether the classical covariance is wanted. A likelihood's then takes the root's place.
    settings: tuple[float, float] | None  # if robust: the tuning constant, and the last step over the median


class Steps(NamedTuple):
    """Tensors with an entry for each item, or their addresses."""

    n_iter: Any  # int64
    scale: Any  # of a likelihood, the mean of the rarer outcome instead. NaN for a failed item.
    error_scale: Any  # what the root must be multiplied by

    @staticmethod
    def empty(n_items: int, device: torch.device) -> "Steps":
        return Steps(
            *(allocate((n_items,), device, own) for own in (torch.int64, torch.float64, torch.float64))
        )
