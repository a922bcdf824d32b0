"""`fit`: exact least squares for every problem of a batch."""

import torch

from . import checks
from .arrays import Array
from .covariance import check_cov, classical_root, robust_meat
from .kernels.records import Rule, Solution
from .kernels.rows import Rows
from .kernels.rules import Status
from .parts import map_items, moved, taken
from .problems import Problems, problems_of
from .result import Fit, Values
from .solver import solve
from .sums import sums_bytes
from .whitening import inverse_root, shortest_map


def fit(
    X: Array,
    y: Array,
    *,
    cov: str | None = None,
    lags: int | None = None,
    singular: str = "drop",
    repair: bool = True,
    groups: Array | None = None,
    offsets: Array | None = None,
    axis: int = -1,
    intercept: bool = True,
    weights: Array | None = None,
    ridge: float | Array = 0.0,
    nan_policy: str = "omit",
    min_obs: int | None = None,
    device: str | torch.device | None = None,
) -> Fit:
    """Fit one linear regression for each leading index, or for each group, exactly.

    Args:
        X: (..., n, d), or (n,) for one feature.
        y: (..., n). Its leading axes broadcast against those of X.
        cov: "classical", "HC0" to "HC3" or "HAC", for standard errors as in statsmodels.
        lags: The longest lag of "HAC".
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
        nan_policy: "omit" leaves out rows with a NaN, "propagate" marks their problem NONFINITE, and
            "raise" names the first.
        min_obs: The fewest usable rows; by default the number of parameters, or 1 with `ridge` or
            "min_norm".
        device: "cuda" or "cpu" moves the work there in chunks. Results return to where X is.

    Returns:
        A `Fit` whose `coef` is (..., d), or (G, d) in the order of the sorted labels.

    >>> import gpureg
    >>> result = gpureg.fit([0, 1, 2], [[1, 3, 5], [5, 4, 3]])
    >>> result.params.round(6).tolist()
    [[1.0, 2.0], [5.0, -1.0]]
    """
    checks.choice("singular", singular, ("drop", "min_norm"))
    repair = checks.flag("repair", repair)
    problems = problems_of(
        X,
        y,
        groups=groups,
        offsets=offsets,
        axis=axis,
        intercept=intercept,
        weights=weights,
        ridge=ridge,
        nan_policy=nan_policy,
        min_obs=min_obs,
        device=device,
        may_wait=repair or not (isinstance(ridge, torch.Tensor) and ridge.is_cuda),
    )
    check_cov(cov, lags, problems.ridge)
    return Fit.of(problems, _fit_problems(problems, cov, lags, singular == "min_norm", repair), "exact", cov)


def _fit_problems(
    problems: Problems, cov: str | None, lags: int | None, shortest: bool, repair: bool
) -> Values:
    rule = problems.rule._replace(cov=cov is not None, keep_factor=cov is not None or shortest)
    if shortest and not rule.min_obs:
        rule = rule._replace(min_obs=1)

    def job(rows: Rows, items: slice) -> Values:
        own_rule = rule if rule.ridge is None else moved(rule.take(items), rows.device)
        solution = solve(rows, own_rule, problems.device, repairing=repair)
        values = values_of(solution, rule, cov)
        if cov not in (None, "classical"):
            values = values._replace(cov_meat=robust_meat(solution, rows, rule.intercept, str(cov), lags))
        return _shortened(values, solution, rule, repair) if shortest else values

    scratch = 5 * sums_bytes(problems.rows) if rule.keep_factor else 0
    passes = 1 if cov in (None, "classical") else 10
    return map_items(
        problems.rows, problems.device, job, item_bytes=scratch, passes=passes, streams_rows=True
    )


def values_of(solution: Solution, rule: Rule, cov: str | None) -> Values:
    """What a `Fit` keeps of a solution. A robust `cov` still needs its meat."""
    root = None
    if cov is not None:
        root = (classical_root if cov == "classical" else inverse_root)(solution, rule.intercept)
    params, status, n_obs, rank, rss, r2 = solution[:6]
    return Values(params, status, n_obs, rss, r2, rank=rank, cov_root=root)


def _shortened(values: Values, solution: Solution, rule: Rule, may_wait: bool) -> Values:
    """`values` with the shortest coefficients for each rank-deficient item."""
    deficient = solution.status == Status.RANK_DEFICIENT
    items = deficient.nonzero()[:, 0] if may_wait else slice(None)
    chosen, deficient = taken(solution, items), deficient[items, None]
    if not chosen.params[:, int(rule.intercept) :].numel():
        return values
    change = shortest_map(chosen, rule.intercept)
    params = (change @ chosen.params[:, :, None].nan_to_num(0.0))[:, :, 0]
    values.params[items] = torch.where(deficient, params, chosen.params)
    if values.cov_root is not None:
        root = values.cov_root[items]
        values.cov_root[items] = torch.where(deficient[:, :, None], root @ change.mT, root)
    return values
