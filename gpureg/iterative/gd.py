"""`fit_gd`: full-batch gradient descent, which reads the rows once and iterates on their moments."""

import torch

from ..algebra.sums import sums_bytes
from ..core import checks
from ..core.arrays import Array
from ..core.backends import kernels_for
from ..core.parts import map_items, moved
from ..inputs.problems import problems_of
from ..kernels import training
from ..kernels.rows import Rows
from ..lazy import any_lazy, fit_lazy
from ..results.fit import Fit, Values
from .landscape import Landscape, curvature_of
from .runs import Course, Logbook, Outcome, judged, new_runs, penalised, rates_of, start_of, unfit

_FIRST_LEG = 1024  # iterations
_FIRST_LEG_WITH_HISTORY = 32
_LEG_WORK = 1 << 32  # multiplications for one run: a few seconds


def fit_gd(
    X: Array,
    y: Array,
    *,
    lr: str | float | Array = "auto",
    tol: float = 1e-8,
    max_iter: int = 10_000,
    standardize: bool = True,
    init: Array | None = None,
    history: str | None = None,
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
    """Fit each problem by full-batch gradient descent, in float64. Other options are as in `fit`.

    A problem is OK only if it meets `tol` with a loss close to the optimum: within 1% of it, or within
    a millionth of the variance of y.

    Args:
        X: (..., n, d), or (n,) for one feature.
        y: (..., n).
        lr: "auto" for a safe rate for each problem, a number, or K numbers to try: each problem keeps
            its lowest loss, and `Fit.sweep` holds them all.
        tol: A problem stops once an iteration moves no parameter by more than this.
        max_iter: The most iterations.
        standardize: Whether to descend on centred, scaled X and y. `lr` and `tol` then apply to those.
        init: The starting point, laid out like `Fit.params`. NaN counts as zero.
        history: "full" records the loss after each iteration.

    Returns:
        A `Fit` whose `coef` is (..., d), with `n_iter`, `lr` and `history`.

    >>> import gpureg
    >>> result = gpureg.fit_gd([1200, 1500, 1900, 2400], [170, 200, 240, 290])
    >>> result.params.round(6).tolist(), bool(result.ok)
    ([50.0, 0.1], True)
    """
    if any_lazy(X, y, weights, groups):
        return fit_lazy(fit_gd, locals())
    rates, tol = rates_of(lr), checks.number("tol", tol, zero=True)
    max_iter = checks.whole_number("max_iter", max_iter, 1)
    standardize = checks.flag("standardize", standardize)
    checks.choice("history", history, (None, "full"))
    problems = problems_of(
        X,
        y,
        groups=groups,
        offsets=offsets,
        axis=axis,
        intercept=intercept,
        weights=weights,
        ridge=ridge.detach() if isinstance(ridge, torch.Tensor) else ridge,
        nan_policy=nan_policy,
        min_obs=min_obs,
        device=device,
    )
    starts, logbook, width = start_of(init, problems), Logbook(problems, None), problems.rows.n_features + 1
    first_leg = _FIRST_LEG_WITH_HISTORY if history else _FIRST_LEG
    course = Course(max_iter, first_leg, _LEG_WORK // (width + 8) ** 2, bool(history), problems.output.dtype)

    def job(rows: Rows, items: slice) -> Values:
        rule = moved(problems.rule.take(items), rows.device)
        landscape = Landscape.of(rows, rule, problems.device, solved=True)
        scaling = landscape.scaling() if standardize else None
        forms, start, first = landscape.forms(scaling), None, None
        if starts is not None:
            start = starts[items].to(rows.device)
            first = penalised(landscape.rss(start), start, rule.ridge)
            start = start if scaling is None else scaling.to_training(start)
        own_rates = 1 / curvature_of(forms) if rates.automatic else forms.new_tensor(rates.values)
        runs = new_runs(start, own_rates, rows.n_items, width)
        runs.state.masked_fill_(unfit(landscape.census, rule), training.ENDED)
        unit = forms.new_ones(rows.n_items) if scaling is None else scaling.scale[:, 0, -1] ** -2
        legs = course.follow(
            runs, None, lambda leg: kernels_for(rows.device).descend(forms, unit, tol, runs, leg)
        )
        params = runs.params if scaling is None else scaling.to_user(runs.params)
        outcome = Outcome(params, landscape.rss(params), first, landscape.optimum, True)
        return logbook.kept(judged(outcome, runs, landscape.census, rule), legs, items, 1)

    scratch = 6 * sums_bytes(problems.rows) + 48 * width * len(rates.values)
    values = map_items(problems.rows, problems.device, job, item_bytes=scratch, passes=4, streams_rows=True)
    return logbook.fit(values, rates, "gd")
