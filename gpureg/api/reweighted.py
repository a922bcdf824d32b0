"""`fit_glm` and `fit_robust`: losses other than the squared one."""

import torch

from ..core import checks
from ..core.arrays import Array
from ..core.tracing import untraced
from ..exact.reweighted import OtherLoss
from ..inputs.spec import Inputs, check_clusters, spec_of
from ..results.fit import Fit
from .dispatch import run

_TUNINGS = {"huber": 1.345, "bisquare": 4.685}  # for 95% efficiency under normal errors
_MOST_STEPS = 1 << 30


@untraced
def fit_glm(
    X: Array,
    y: Array,
    *,
    family: str,
    exposure: Array | None = None,
    cov: str | None = None,
    clusters: Array | tuple[Array, Array] | None = None,
    max_iter: int = 100,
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
    """Fit one logistic or Poisson regression for each problem, by Newton's method.

    Args:
        family: "binomial", with the logit link, for y from 0 to 1 and `weights` as trials; or "poisson", with
            the log link, for y of at least 0. Another y makes its problem NONFINITE.
        exposure: For "poisson": what the mean is multiplied by. It broadcasts like `y`.
        cov: "classical", "HC0" or "cluster", as in statsmodels' GLM. Tests use the normal distribution.
        max_iter: The most Newton steps.
        ridge: The penalty on `sum(coef**2)` beside the deviance: scikit-learn's `1 / C`.

    The other arguments are those of `fit`.

    Returns:
        A `Fit` with a `deviance`, whose `predict` gives the mean. With no finite optimum it is SEPARATED.

    >>> import gpureg
    >>> fit = gpureg.fit_glm([0, 1, 2, 3], [[0, 1, 0, 1], [0, 0, 1, 1]], family="binomial")
    >>> fit.predict([1.5]).round(6).tolist(), gpureg.Status(fit.status[1]).name
    ([[0.5], [nan]], 'SEPARATED')
    """
    checks.choice("family", family, ("binomial", "poisson"))
    checks.choice("cov", cov, (None, "classical", "HC0", "cluster"))
    check_clusters(cov, clusters)
    if exposure is not None and family != "poisson":
        raise ValueError(
            f"exposure applies only to family='poisson', not {family!r}. Pass trials as weights=."
        )
    inputs = Inputs(X, y, weights, groups, offsets, {"ridge": ridge}, clusters=clusters, exposure=exposure)
    solver = OtherLoss(family, min(checks.whole_number("max_iter", max_iter, 1), _MOST_STEPS))
    return run(solver.fit, inputs, spec_of(axis, intercept, nan_policy, min_obs, device, cov))


@untraced
def fit_robust(
    X: Array,
    y: Array,
    *,
    loss: str = "huber",
    tuning: float | None = None,
    cov: str | None = None,
    max_iter: int = 100,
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
    """Fit one regression for each problem that outliers in y cannot spoil, as statsmodels' RLM does.

    Args:
        loss: "huber", which bounds the pull of a large residual, or "bisquare", which takes it away.
        tuning: The residual, in units of the scale, at which that happens; by default 1.345 or 4.685.
        cov: "classical". Tests use the normal distribution.
        max_iter: The most steps after least squares.
        weights: Inverse variances: a residual counts as itself times the root of its weight.

    The other arguments are those of `fit`.

    Returns:
        A `Fit` whose `sigma` is the scale: the median size of the residuals, over 0.6745.

    >>> import gpureg
    >>> gpureg.fit_robust(range(9), [1, 3, 5, 7, 99, 11, 13, 15, 17]).params.round(6).tolist()
    [1.0, 2.0]
    """
    checks.choice("loss", loss, tuple(_TUNINGS))
    checks.choice("cov", cov, (None, "classical"))
    tuning = _TUNINGS[loss] if tuning is None else checks.number("tuning", tuning)
    solver = OtherLoss(loss, min(checks.whole_number("max_iter", max_iter, 1), _MOST_STEPS), tuning)
    inputs = Inputs(X, y, weights, groups, offsets, {"ridge": ridge})
    return run(solver.fit, inputs, spec_of(axis, intercept, nan_policy, min_obs, device, cov))
