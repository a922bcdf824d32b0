"""A fit as a long table, with a row for each parameter of each problem."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import checks
from ..core.arrays import on_host
from .estimates import Estimates
from .tables import Text, check_distinct, keyed_frame

_ADJUSTMENTS = (None, "bonferroni", "fdr_bh")


def adjusted(pvalues: Tensor, method: str) -> Tensor:
    """(problems, p): each column for its number of p-values that are not NaN."""
    counts = (~pvalues.isnan()).sum(0)
    if method == "bonferroni":
        return (pvalues * counts).clamp_(max=1.0)
    # Benjamini and Hochberg (1995): the least of p * count / rank among the p-values that are no smaller.
    out = torch.empty_like(pvalues)
    ranks = torch.arange(len(pvalues), 0, -1, device=pvalues.device)
    for column, own, count in zip(pvalues.T, out.T, counts, strict=True):
        falling = column.nan_to_num(math.inf).neg_()
        order = torch.from_numpy(falling.numpy().argsort()) if column.is_cpu else falling.argsort()
        own[order] = falling[order].mul_(-count).div_(ranks).cummin(0).values
    return out.masked_fill_(pvalues.isnan(), math.nan)


def tidy(fit: Estimates, level: float, adjust: str | None, library: str | None) -> Any:
    checks.choice("adjust", adjust, _ADJUSTMENTS)
    checks.number("level", level, below=1)
    results = {"estimate": fit.params}
    if fit.setup.cov or adjust:
        interval = fit.conf_int(level)
        results |= {name: getattr(fit, name) for name in ("stderr", "tvalue", "pvalue")}
        results |= {"conf_low": interval[..., 0], "conf_high": interval[..., 1]}
    names, count = fit.param_names, math.prod(fit.shape)
    check_distinct(names)
    if adjust:
        pvalues = torch.as_tensor(fit.pvalue, device=fit.tensors.status.device)
        results["pvalue_adjusted"] = adjusted(pvalues.reshape(count, len(names)), adjust)
    problems, terms = np.indices((count, len(names))).reshape(2, -1)
    columns = {name: on_host(values).flatten() for name, values in results.items()}
    return keyed_frame(fit, library, {"term": Text(names, terms), **columns}, problems=problems)
