"""`fit_sgd`: minibatch stochastic gradient descent, with every epoch inside the kernels."""

from functools import lru_cache
from typing import Any

import torch

from ..core import checks
from ..core.arrays import Array
from ..inputs.spec import Inputs, spec_of
from ..iterative.options import rates_of
from ..iterative.schedules import Schedule
from ..iterative.sgd import HISTORIES, Sgd
from ..results.fit import Fit
from .dispatch import run


def _checked(lr: Any, batch_size: Any, momentum: Any, standardize: Any, history: Any, *timing: Any) -> Sgd:
    """`timing` is the rest of what `Schedule.of` takes."""
    checks.choice("history", history, HISTORIES)
    return Sgd(
        rates := rates_of(lr),
        Schedule.of(rates, *timing),
        checks.whole_number("batch_size", batch_size, 1),
        checks.number("momentum", momentum, zero=True, below=1),
        checks.flag("standardize", standardize),
        history,
    )


_remembered = lru_cache(256, typed=True)(_checked)
_IMMUTABLE = {bool, int, float, str, type(None)}  # a tensor hashes too, but may change between calls


def fit_sgd(
    X: Array,
    y: Array,
    *,
    lr: str | float | Array = "auto",
    batch_size: int = 32,
    epochs: int | None = None,
    tol: float | None = None,
    schedule: str | Array | None = None,
    momentum: float = 0.0,
    shuffle: str | bool = "epoch",
    seed: int = 0,
    standardize: bool = True,
    init: Array | None = None,
    history: str | None = "epoch",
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
    """Fit each problem by minibatch SGD. Other options are as in `fit`.

    The loss is `(sum(w * r**2) + ridge * sum(coef**2)) / (2 * sum(w))`, and a step is
    `params -= lr * mean gradient of the minibatch`. With neither `epochs` nor `tol`, a problem trains
    until it is close: its loss is within 1% of the optimum and within one residual variance, which puts
    every parameter within one standard error of `fit`'s. Except with `epochs` alone, one that ends not
    close, or with `tol` unmet, is NOT_CONVERGED.

    Args:
        X: (..., n, d), or (n,) for one feature.
        y: (..., n).
        lr: "auto" for a safe, decaying rate for each problem, a number, or K numbers to try: each
            problem keeps its lowest loss, and `Fit.sweep` holds them all.
        batch_size: Rows in a minibatch. Omitted rows keep their places.
        epochs: How many to run; with `tol`, the most.
        tol: A problem stops once an epoch moves no parameter by more than this.
        schedule: Multiplies `lr`: "cosine", "invscaling", or one number for each epoch.
        momentum: As in `torch.optim.SGD`: at least 0 and below 1.
        shuffle: "epoch" (or True), "once", or "none" (or False).
        seed: The row order depends on this, the epoch and the problem's row count alone.
        standardize: Whether to train on centred, scaled X and y. `lr` and `tol` then apply to those.
        init: The starting point, laid out like `Fit.params`. NaN counts as zero.
        history: "epoch" for the mean loss met during each epoch, "full" for the loss on all rows after
            it, "step" for each minibatch's loss before its update, or None.

    Returns:
        A `Fit` whose `coef` is (..., d), with `n_iter`, `lr` and `history`.

    >>> import gpureg
    >>> result = gpureg.fit_sgd([1200, 1500, 1900, 2400], [170, 200, 240, 290])
    >>> result.params.round(3).tolist(), bool(result.ok)
    ([50.0, 0.1], True)
    """
    options = (lr, batch_size, momentum, standardize, history, schedule, epochs, shuffle, seed, tol)
    plain = not torch.compiler.is_compiling() and _IMMUTABLE.issuperset(map(type, options))
    sgd = (_remembered if plain else _checked)(*options)
    inputs = Inputs(X, y, weights, groups, offsets, {"ridge": ridge, "init": init})
    return run(sgd.fit, inputs, spec_of(axis, intercept, nan_policy, min_obs, device))
