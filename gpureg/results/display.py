"""A fit as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..kernels.rules import Status

if TYPE_CHECKING:
    from .fit import Fit, Setup, Values


class Text(str):
    """A string that shows itself as it prints, at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def feature_names(setup: "Setup", n_params: int) -> list[str]:
    """The user's names for the features, or x0, x1 and so on."""
    return list(setup.names or (f"x{number}" for number in range(n_params - setup.intercept)))


def param_names(setup: "Setup", n_params: int) -> list[str]:
    return ["intercept"] * setup.intercept + feature_names(setup, n_params)


def headline(setup: "Setup", values: "Values") -> str:
    counts = torch.bincount(values.status.flatten(), minlength=len(Status)).tolist()
    parts = [
        f"{setup.method}, shape={tuple(values.status.shape)}",
        f"features={values.params.shape[-1] - setup.intercept}, backend={setup.backend!r}",
        *(f"{status.name}={count:,}" for status, count in zip(Status, counts, strict=True) if count),
    ]
    if values.n_rows is not None:
        parts.append(f"rows left out={int((values.n_rows - values.n_obs).sum()) + setup.n_unlabelled:,}")
    return f"Fit({', '.join(parts)})"


def _table(names: Sequence[str], columns: dict[str, Any]) -> str:
    width = max(map(len, names), default=0)
    lines = [" " * width + "".join(f"{title:>13}" for title in columns)]
    for row, name in enumerate(names):
        lines.append(
            f"{name:<{width}}" + "".join(f"{float(column[row]):>13.6g}" for column in columns.values())
        )
    return "\n".join(lines)


def summary(fit: "Fit", setup: "Setup", values: "Values") -> Text:
    params = values.params.numpy(force=True)
    names = param_names(setup, params.shape[-1])
    if fit.shape:
        every = np.column_stack(
            [params.reshape(values.r2.numel(), len(names)), values.r2.numpy(force=True).ravel()]
        )
        known = [column[~np.isnan(column)] for column in every.T]
        shares = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1}
        spread = np.array(
            [np.quantile(column if len(column) else np.nan, list(shares.values())) for column in known]
        )
        columns = {"problems": list(map(len, known)), **dict(zip(shares, spread.T, strict=True))}
        return Text(f"{fit!r}\n{_table([*names, 'r2'], columns)}")
    columns = {"estimate": params}
    if setup.cov is not None:
        interval, test = fit.conf_int(), "t" if setup.cov == "classical" else "z"
        columns |= {"stderr": fit.stderr, test: fit.tvalue, "p": fit.pvalue}
        columns |= {"2.5%": interval[:, 0], "97.5%": interval[:, 1]}
    facts = [f"{name} {float(getattr(fit, name)):.6g}" for name in ("r2", "adj_r2", "sigma")]
    facts += [f"n_obs {int(fit.n_obs)}", f"df_resid {int(fit.df_resid)}"] + [f"cov {setup.cov}"] * bool(
        setup.cov
    )
    return Text(f"{fit!r}\n{_table(names, columns)}\n{', '.join(facts)}")
