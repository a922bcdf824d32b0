"""`fit`: exact least squares for every problem of a batch."""

import torch

from ..core.arrays import Array
from ..core.tracing import are_tensors
from ..exact.local import fit_exact
from ..inputs.penalties import penalty_options
from ..inputs.spec import Inputs, check_clusters, spec_of
from ..results.fit import Fit
from .dispatch import run


def fit(
    X: Array,
    y: Array,
    *,
    cov: str | None = None,
    lags: int | None = None,
    order: Array | None = None,
    clusters: Array | tuple[Array, Array] | None = None,
    covariates: Array | None = None,
    singular: str = "drop",
    repair: bool = True,
    groups: Array | None = None,
    offsets: Array | None = None,
    axis: int = -1,
    intercept: bool = True,
    weights: Array | None = None,
    ridge: float | Array = 0.0,
    lasso: float | Array = 0,  # under torch.compile, comparing a float would trace the graph twice
    bounds: tuple[Array, Array] | dict[str, tuple[Array, Array]] | None = None,
    sum_to: float | Array | None = None,
    nan_policy: str = "omit",
    min_obs: int | None = None,
    device: str | torch.device | None = None,
) -> Fit:
    """Fit one linear regression for each leading index, or for each group, exactly.

    Args:
        X: (..., n, d), or (n,) for one feature.
        y: (..., n). Its leading axes broadcast against those of X.
        cov: "classical", "HC0" to "HC3", "HAC" or "cluster", for standard errors as in statsmodels.
        lags: The longest lag of "HAC".
        order: For "HAC": numbers, dates or text that the lags follow. (n,), or shaped like `y`.
        clusters: For "cluster": labels, (n,) or shaped like `y`; or a tuple of two such, for two-way
            errors. A row with a missing label is left out.
        covariates: (n, c), shared by all the problems. They are partialled out with the intercept, and
            `params` holds X's coefficients alone.
        singular: "drop" gives NaN for a column that earlier ones explain; "min_norm" gives the
            shortest coefficients.
        repair: Whether to solve ill-conditioned problems again. Without it they are
            ILL_CONDITIONED, and a dense call never waits for the GPU.
        groups: (N,) labels in any order, for a table of X (N, d) and y (N,).
        offsets: (G + 1,) instead of labels: group g is rows `offsets[g]:offsets[g + 1]`.
        axis: The row axis of `y` and `weights`.
        intercept: Whether to fit one. It is never penalised.
        weights: Broadcast like `y`. A row of weight zero is absent.
        ridge: The penalty on `sum(coef**2)`: a number, or one for each problem.
        lasso: The penalty on `sum(abs(coef))`, times `2 * sum(weights)`, as scikit-learn's `alpha`. Likewise.
        bounds: (low, high) for the coefficients, each None or broadcast like `coef`; or a dict of such pairs
            by the features' names.
        sum_to: What the coefficients add up to: a number, or one for each problem.
        nan_policy: "omit" leaves out rows with a NaN, "propagate" marks their problem NONFINITE, and
            "raise" names the first.
        min_obs: The fewest usable rows; by default the number of parameters, or 1 with a penalty or
            "min_norm".
        device: "cuda" or "cpu" moves the work there in chunks. Results return to where X is.

    Returns:
        A `Fit` whose `coef` is (..., d), or (G, d) in the order of the sorted labels. Its `params`,
        `predict` and `residuals` are differentiable in X, y, `weights`, the penalties and the limits.

    >>> import gpureg
    >>> result = gpureg.fit([0, 1, 2], [[1, 3, 5], [5, 4, 3]])
    >>> result.params.round(6).tolist()
    [[1.0, 2.0], [5.0, -1.0]]
    """
    spec = spec_of(axis, intercept, nan_policy, min_obs, device, cov, lags, singular, repair)
    options = penalty_options(ridge, lasso, bounds, sum_to)
    inputs = Inputs(X, y, weights, groups, offsets, options, order, clusters, covariates)
    check_clusters(cov, clusters)
    if order is not None and cov != "HAC":
        raise ValueError(f"order applies only to cov='HAC', not cov={cov!r}. Leave it out.")
    has_labels = groups is not None or order is not None or clusters is not None
    in_one_graph = (
        not has_labels
        and len(options) == 1
        and covariates is None
        and nan_policy != "raise"
        and are_tensors(X, y, weights, offsets)
    )
    return (
        fit_exact(inputs, spec)
        if in_one_graph and torch.compiler.is_compiling()
        else run(fit_exact, inputs, spec)
    )
