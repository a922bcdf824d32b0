"""Ridge fits of fewer rows than features."""

import mpmath
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from reference import noisy_problems
from sklearn.linear_model import Ridge

from gpureg import Moments, Status, fit, fit_sgd
from gpureg.algebra import blocks
from gpureg.exact import dual, local


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(blocks, "_LARGEST_BYTES", 600)
        monkeypatch.setattr(blocks, "block_bytes", lambda _: 400)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("layout", ["dense", "shared", "groups"])
def test_it_agrees_with_the_kernels(compiled_target, rng, monkeypatch, pieces, layout, intercept):
    X, y = noisy_problems(rng, (2, 4, 12), 40)
    weights, ridge = rng.uniform(0.2, 3, 12) * (np.arange(12) != 4), np.tile([0.5, 2.0], (2, 2))
    y[0, 0, 3], y[0, 1], y[0, 2, 0], X[0, 0, 7, 5] = np.nan, np.nan, np.inf, np.nan
    options = {"intercept": intercept, "weights": weights, "ridge": ridge}
    if layout == "groups":
        X, y = X.reshape(96, 40), y.ravel()
        options |= {
            "groups": np.r_[0, rng.integers(1, 8, 95)],
            "weights": np.tile(weights, 8),
            "ridge": ridge.ravel(),
        }
    X = X[0, 0] if layout == "shared" else X
    with monkeypatch.context() as patch:
        patch.setattr(local, "solve_problems", None)
        result = compiled_target.run(fit, X, y, **options)
    monkeypatch.setattr(dual, "_FEWEST_FEATURES", 99)
    expected = fit(X, y, **options)
    for name in ("params", "status", "rank", "rss", "r2"):
        assert_allclose(getattr(result, name), getattr(expected, name), 1e-8, 1e-11, err_msg=name)
    assert (result.n_obs == expected.n_obs)[result.status != Status.NONFINITE].all()


def test_past_the_limit_on_features(target, rng):
    X, y = noisy_problems(rng, (2, 6), 3000)
    result = target.run(fit, X.astype(np.float32), y.astype(np.float32), ridge=50.0)
    truth = Ridge(50.0).fit(X[1], y[1])
    assert_allclose(result.coef[1], truth.coef_, atol=1e-6)
    assert_allclose(result.predict(X[0, :2])[1], truth.predict(X[0, :2]), 1e-4)
    assert result.coef.dtype == np.float32 and fit(X[:0], y[:0], ridge=1.0).coef.shape == (0, 3000)


@pytest.mark.parametrize(
    "call",
    [
        fit,
        Moments.of,
        fit_sgd,
        lambda X, y: fit(X, y, ridge=[1, 0]),
        lambda X, y: fit(X, y, ridge=1, lasso=1),
        lambda X, y: fit(np.broadcast_to(0.0, (2049, 2049)), np.zeros(2049), ridge=1),
    ],
)
def test_every_other_fit_keeps_the_limit(call):
    with pytest.raises(ValueError, match="the limit is 2,048"):
        call(np.zeros((2, 3, 2049)), np.zeros((2, 3)))


def test_columns_of_very_different_sizes(compiled_target, rng, pieces):
    X, y = noisy_problems(rng, (2, 7), 40)
    X[0, :, 20] *= 1e11
    with mpmath.workdps(60):
        design = mpmath.matrix(X[0].tolist())
        truth = design.T * mpmath.lu_solve(design * design.T + mpmath.eye(7), mpmath.matrix(y[0].tolist()))
    result = compiled_target.run(fit, X, y, ridge=1.0, intercept=False)
    assert_allclose(result.coef[0], [float(own) for own in truth], 1e-9)
    assert_allclose(result.coef[1], Ridge(1.0, fit_intercept=False).fit(X[1], y[1]).coef_)


@pytest.mark.parametrize("layout", ["dense", "shared", "badly scaled"])
def test_gradients(compiled_target, rng, layout):
    X, y = noisy_problems(rng, (3, 5), 33)
    y[0, 2], y[1] = np.nan, np.nan
    scale = compiled_target.tensor(
        np.where(np.arange(33) == 4, 1e4 if layout == "badly scaled" else 1.0, 1.0)
    )
    values = X[0] if layout == "shared" else X, y, rng.uniform(0.5, 2, 5), [0.5, 0.5, 0.5]

    def params(X, y, weights, ridge):
        return fit(X * scale, y, weights=weights, ridge=ridge).params[::2]

    inputs = [compiled_target.tensor(own).requires_grad_() for own in values]
    assert torch.autograd.gradcheck(params, inputs, fast_mode=True)


def test_a_constant_y_has_no_r2(rng):
    result = fit(rng.normal(size=(20, 9, 40)), np.full(9, 0.1), ridge=1.0, weights=rng.uniform(size=(20, 9)))
    assert np.isnan(result.r2).all() and not result.coef.any() and (result.intercept == 0.1).all()


def test_a_large_column_does_not_hide_that_the_others_span_a_constant(rng, pieces):
    X, y = rng.normal(size=(9, 40)), 5 + rng.normal(size=9)
    X[:, 0] *= 1e9
    result = fit(X, y, ridge=30.0, intercept=False)
    assert_allclose(result.r2, 1 - result.rss / (9 * y.var()))
