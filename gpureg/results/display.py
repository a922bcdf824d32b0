"""A fit as text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.rules import Status
from .estimates import Estimates
from .values import Values

_ADVICE = {
    Status.RANK_DEFICIENT: "a column is constant, or earlier ones explain it. Leave it out, or pass ridge=.",
    Status.TOO_FEW_ROWS: "too few usable rows. Look for NaN and zero weights, or lower min_obs=.",
    Status.NONFINITE: "an infinity, a negative weight, a y out of range, or a NaN that nan_policy= keeps.",
    Status.ILL_CONDITIONED: "too many digits were lost. Centre and scale X, or use fit with repair=True.",
    Status.NOT_CONVERGED: "training stopped short. Use fit, or the default lr=, tol= and standardize={more}.",
    Status.SEPARATED: "no finite optimum: some rows are predicted perfectly. Pass ridge=, or more rows.",
    Status.DIVERGED: "the loss blew up. Lower lr=, or use lr='auto' and standardize=True.",
}
_NOT_OPTIMAL = "columns are so nearly collinear that rounding hides the optimum. Pass a small ridge=."
_MORE_STEPS = "the steps ran out. Raise max_iter=."


class Printed(str):
    """A string that shows itself as it prints, at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def _statuses(values: Values) -> dict[Status, int]:
    """The number of problems with each status that any has."""
    counts = torch.bincount(values.status.flatten(), minlength=len(Status)).tolist()
    return {status: count for status, count in zip(Status, counts, strict=True) if count}


def _rows_left_out(fit: Estimates) -> int:
    values = fit.tensors
    if values.windows is not None:
        return int(values.windows.left_out.sum())
    offered = fit.setup.n_rows if values.n_rows is None else values.n_rows
    return int((offered - values.n_obs).sum()) + fit.setup.n_unlabelled


def headline(fit: Estimates) -> str:
    parts = [
        f"{fit.setup.method}, shape={fit.shape}, features={fit.coef.shape[-1]}, backend={fit.backend!r}",
        *(f"{status.name}={count:,}" for status, count in _statuses(fit.tensors).items()),
        f"rows left out={_rows_left_out(fit):,}",
    ]
    return f"Fit({', '.join(parts)})"


def _table(names: Sequence[str], columns: dict[str, Any]) -> str:
    width = max(map(len, names), default=0)
    lines = [" " * width + "".join(f"{title:>13}" for title in columns)]
    for name, *row in zip(names, *columns.values(), strict=True):
        lines.append(f"{name:<{width}}" + "".join(f"{float(value):>13.6g}" for value in row))
    return "\n".join(lines)


def _training(fit: Estimates) -> dict[str, Tensor]:
    if (own := fit.tensors.reweighted) is not None:
        return {"n_iter": own.n_iter} | (
            {} if fit.deviance is None else {"deviance": fit.tensors.residual_norm**2}
        )
    if (tuning := fit.tensors.tuning) is not None:
        return {str(fit.setup.tuned): tuning.best}
    if (training := fit.tensors.training) is None:
        return {}
    return {"lr": training.lr, "n_iter": training.n_iter, "loss": training.losses[..., 1]}


def _quartiles(names: list[str], fit: Estimates) -> list[str]:
    results = {"r2": fit.tensors.r2, **_training(fit)}
    every = [*fit.wide_params.reshape(math.prod(fit.shape), len(names)).T, *results.values()]
    known = [column[~column.isnan()].numpy(force=True) for column in every]
    shares = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1}
    quartiles = np.array(
        [np.quantile(column if len(column) else np.nan, list(shares.values())) for column in known]
    )
    columns = {"problems": list(map(len, known)), **dict(zip(shares, quartiles.T, strict=True))}
    return [_table([*names, *results], columns)]


def _estimates(names: list[str], fit: Estimates) -> list[str]:
    """One problem's parameters and statistics."""
    setup, columns = fit.setup, {"estimate": fit.wide_params.numpy(force=True)}
    if setup.cov is not None:
        interval, test = (
            fit.conf_int(),
            "t" if setup.cov in ("classical", "cluster") and not setup.loss else "z",
        )
        columns |= {"stderr": fit.stderr, test: fit.tvalue, "p": fit.pvalue}
        columns |= {"2.5%": interval[:, 0], "97.5%": interval[:, 1]}
    facts = [f"{name} {float(getattr(fit, name)):.6g}" for name in ("r2", "adj_r2", "sigma")]
    facts += [f"{name} {int(getattr(fit, name))}" for name in ("n_obs", "df_resid")]
    facts += [f"cov {setup.cov}"] if setup.cov else []
    facts += [] if fit.n_clusters is None else [f"n_clusters {int(fit.n_clusters)}"]
    training = [f"{name} {float(value):.6g}" for name, value in _training(fit).items()]
    return [_table(names, columns), *(", ".join(line) for line in (facts, training) if line)]


def summary(fit: Estimates) -> Printed:
    names = fit.param_names
    lines = _quartiles(names, fit) if fit.shape else _estimates(names, fit)
    more = ", or raise max_iter=" if fit.setup.method == "gd" else " with no epochs="
    remedies = (
        _ADVICE
        if fit.tensors.training
        else _ADVICE | {Status.NOT_CONVERGED: _MORE_STEPS if fit.setup.loss else _NOT_OPTIMAL}
    )
    advice = [
        f"{status.name}: {remedies[status].format(more=more)}" for status in _statuses(fit.tensors) if status
    ]
    return Printed("\n".join([headline(fit), *lines, *advice]))
