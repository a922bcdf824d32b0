"""Standard errors, tests and intervals from a covariance in factored form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algebra.covariance import RULES
from ..algebra.whitening import column_norms
from ..core import checks
from ..core.backends import kernels_for
from ..core.operators import Operator
from ..core.tracing import untraced
from ..kernels.records import Estimated, Tests, allocate


def _statistic(*arguments: Any) -> tuple[Tensor]:
    *fields, (which, is_wide) = arguments
    params, batch = fields[0], fields[0].shape[:-1]
    out = allocate(tuple(params.shape), params.device, torch.float64 if is_wide else torch.float32)
    if out.numel():
        flat = (
            None if own is None else own.reshape(-1, *own.shape[len(batch) :]).contiguous() for own in fields
        )
        kernels_for(params.device).t_tests(Estimated._make(flat), Tests(**{Tests._fields[which]: out}))
    return (out,)


def _statistic_like(params: Tensor, *rest: Any) -> tuple[Tensor]:
    return (params.new_empty(params.shape, dtype=torch.float64 if rest[-1][1] else torch.float32),)


_STATISTIC = Operator("t_test", _statistic, _statistic_like, n_inputs=len(Estimated._fields))
_NUMBERS = {name: number for number, name in enumerate(Tests._fields)}


def statistic(given: Estimated, name: str, dtype: torch.dtype = torch.float64) -> Tensor:
    """One of the fields of `Tests`. Here and below, `given` may have any batch axes."""
    return _STATISTIC(list(given), [_NUMBERS[name], int(dtype == torch.float64)], waits=False)[0]


def error_size(given: Estimated) -> Tensor:
    """What the root is multiplied by."""
    return given.residual_norm / residual_freedom(given).sqrt()


def covariance(given: Estimated) -> Tensor:
    sigma = error_size(given)[..., None, None]
    root = given.root.masked_fill(given.params.isnan()[..., None, :], math.nan) * sigma
    if given.ratio is None:
        return root.mT @ root
    classical = column_norms(root)
    return classical[..., :, None] * given.ratio * classical[..., None, :]


def residual_freedom(given: Estimated) -> Tensor:
    """In float64, and NaN if there is none. So is `cluster_freedom`."""
    return RULES.residual_freedom(given.count.double(), given.rank)


def cluster_freedom(n_clusters: Tensor) -> Tensor:
    return RULES.residual_freedom(n_clusters.double(), 1)


def log_student_tail(t: Tensor, freedom: Tensor) -> Tensor:
    one, rank = t.new_ones(*t.shape, 1, 1), torch.zeros_like(t, dtype=torch.int32)
    given = Estimated(t[..., None], one, None, freedom.sqrt(), torch.zeros_like(t), freedom, rank)
    return statistic(given, "log_pvalue")[..., 0]


def for_each_count(freedom: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """A slow function of NumPy's, taken once for each distinct number of degrees of freedom."""
    counts, which = freedom.nan_to_num(1.0).unique(return_inverse=True)
    values = torch.from_numpy(function(counts.numpy(force=True))).to(which.device)[which]
    return values.masked_fill_(freedom.isnan(), math.nan)


def quantile(given: Estimated, level: float) -> Tensor | float:
    """How many standard errors an interval reaches to either side, from the distribution of the p-values."""
    from scipy.special import ndtri, stdtrit

    tail = (1 - checks.number("level", level, below=1)) / 2
    if given.ratio is not None and given.n_clusters is None:
        return float(-ndtri(tail))
    freedom = residual_freedom(given) if given.n_clusters is None else cluster_freedom(given.n_clusters)
    return for_each_count(freedom, lambda counts: -stdtrit(counts, tail))


@untraced
def interval(given: Estimated, level: float) -> Tensor:
    reach = (statistic(given, "stderr").movedim(-1, 0) * quantile(given, level)).movedim(0, -1)
    return torch.stack([given.params - reach, given.params + reach], -1)
