"""`fit_cv`: a penalty for each problem, chosen by cross-validation."""

from numbers import Integral

import numpy as np
import torch

from ..core import checks
from ..core.arrays import Array, as_tensor
from ..core.tracing import untraced
from ..exact.validation import Search
from ..inputs.penalties import penalty_options
from ..inputs.spec import Inputs, spec_of
from ..results.fit import Fit
from .dispatch import run


@untraced
def fit_cv(
    X: Array,
    y: Array,
    *,
    ridge: float | Array = 0.0,
    lasso: float | Array = 0.0,
    folds: int | str | Array = 5,
    bounds: tuple[Array, Array] | dict[str, tuple[Array, Array]] | None = None,
    sum_to: float | Array | None = None,
    groups: Array | None = None,
    offsets: Array | None = None,
    axis: int = -1,
    intercept: bool = True,
    weights: Array | None = None,
    nan_policy: str = "omit",
    min_obs: int | None = None,
    device: str | torch.device | None = None,
) -> Fit:
    """Fit each problem on all its rows, at the penalty that best predicts its held-out ones.

    Args:
        ridge: A number, or the grid of K values to choose from.
        lasso: Likewise. Just one of the two is a grid.
        folds: A count of consecutive blocks of each problem's usable rows; labels, (n,) or shaped like `y`;
            or "loo" for one row at a time, with ridge alone. A row with a missing label is left out.

    The other arguments are those of `fit`.

    Returns:
        A `Fit` whose `ridge` or `lasso`, (...), is the best value. Its `cv_loss`, (..., K), is the weighted
        mean squared error over all the held-out rows.

    >>> import gpureg
    >>> ys = [[0, 1, 2, 3, 4, 5], [1, -1, -1, 1, 1, -1]]
    >>> gpureg.fit_cv([0, 1, 2, 3, 4, 5], ys, ridge=[0.01, 1, 100], folds=3).ridge.tolist()
    [0.01, 100.0]
    """
    penalties = {"ridge": ridge, "lasso": lasso}
    grids = [name for name, value in penalties.items() if np.ndim(value)]
    if len(grids) != 1 or np.ndim(penalties[grids[0]]) != 1 or not len(penalties[grids[0]]):  # type: ignore[arg-type]
        raise ValueError(
            "Just one of ridge and lasso must be a 1-D grid, as in ridge=[1, 10], and the other a number."
        )
    (tuned,), n_folds, labels = grids, None, None
    values = as_tensor(penalties.pop(tuned), tuned).double().tolist()
    grid = tuple(checks.number(tuned, value, zero=True) for value in values)
    options = penalty_options(**penalties, bounds=bounds, sum_to=sum_to)
    if isinstance(folds, str):
        checks.choice("folds, as text,", folds, ("loo",))
        for name in ("lasso",) if tuned == "lasso" else set(options) - {"ridge"}:
            name = "bounds" if name in ("low", "high") else name
            raise ValueError(f"folds='loo' is for ridge alone, and not for {name}. Pass a count of folds.")
    elif folds is None or isinstance(folds, Integral | float):
        n_folds = checks.whole_number("folds", folds, 2)
    else:
        labels = folds
    inputs = Inputs(X, y, weights, groups, offsets, options, folds=labels)
    return run(
        Search(tuned, grid, n_folds).fit, inputs, spec_of(axis, intercept, nan_policy, min_obs, device)
    )
