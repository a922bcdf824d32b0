"""`loss_and_grad` against autograd."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from textbook import problems

import gpureg
from gpureg.core import backends


def assert_matches_autograd(target, X, y, params, weights=None, intercept=True, rtol=1e-11):
    X, y, params = map(target.tensor, (X, y, params))
    weights = None if weights is None else target.tensor(weights)
    result = gpureg.loss_and_grad(X, y, params, weights=weights, intercept=intercept)
    assert {(value.dtype, value.device) for value in result} == {(X.dtype, X.device)}
    own = params.double().expand(result.grad.shape).clone().requires_grad_()
    level, coef = (own[..., :1], own[..., 1:]) if intercept else (0, own)
    prediction = level + (X.double().nan_to_num() * coef[..., None, :]).sum(-1)
    gaps = X.isnan().any(-1)
    w = torch.where(gaps | y.isnan(), 0, 1.0 if weights is None else weights).double()
    loss = (w * (prediction - y.nan_to_num()) ** 2).sum(-1) / (2 * w.sum(-1))
    loss.sum().backward()
    for value, expected in zip(result, (prediction.masked_fill(gaps, np.nan), loss, own.grad), strict=True):
        assert value.shape == expected.shape
        assert_allclose(value.cpu(), expected.detach().cpu(), rtol=rtol, atol=rtol)


@pytest.mark.parametrize(("n", "d"), [(1, 1), (9, 0), (270, 2), (13, 8), (35, 9), (5, 1024)])
def test_shapes(target, rng, n, d):
    assert_matches_autograd(target, *problems(rng, (2,), n, d), rng.standard_normal((2, d + 1)))


@pytest.mark.parametrize("d", [2, 20])
def test_float32_weights_and_gaps_without_intercept(target, rng, d):
    X, y = problems(rng, (3,), 11, d, np.float32)
    weights = rng.uniform(0, 3, 11).astype(np.float32)
    X[0, 0, 1], y[1, 4], weights[5] = np.nan, np.nan, 0
    assert_matches_autograd(target, X, y, rng.standard_normal(d), weights, False, 1e-6)


def test_a_slice_of_the_loss_surface(target, rng):
    assert_matches_autograd(target, *problems(rng, (), 6, 1), rng.standard_normal((3, 4, 2)))


def test_long_problems_are_cut_into_pieces(target, monkeypatch, rng):
    monkeypatch.setattr(backends.kernels_for(target.device), "piece_rows", lambda rows: 8)
    X, y = problems(rng, (2,), 27, 2)
    y[0, :9] = np.nan
    assert_matches_autograd(target, X, y, rng.standard_normal(3))
    y = np.stack([y[0] + 1e9, np.full(27, 0.1)])
    fit = target.run(gpureg.fit_sgd, X, y, lr=0.01, epochs=1, standardize=False)
    assert_allclose(1 - fit.r2[0], fit.rss[0] / (18 * np.nanvar(y[0])), rtol=1e-6)
    assert np.isnan(fit.r2[1])


@pytest.mark.parametrize("d", [1, 9])
def test_bad_problems_get_nan(target, rng, d):
    X, y = problems(rng, (4,), 5, d)
    weights = np.ones((4, 5))
    X[0, 1, 0], y[1], weights[2, 3] = np.inf, np.nan, -1
    _, loss, grad = gpureg.loss_and_grad(
        *map(target.tensor, (X, y, np.zeros(d + 1))), weights=target.tensor(weights)
    )
    assert loss.isnan().tolist() == grad.isnan().all(1).tolist() == [True, True, True, False]


def test_numpy_in_numpy_out_and_zero_gradient_at_the_fit(rng):
    X, y = problems(rng, (3,), 20, 2)
    exact = gpureg.fit(X, y)
    result = gpureg.loss_and_grad(X, y, exact.params)
    assert isinstance(result.grad, np.ndarray)
    assert_allclose(result.grad, 0, atol=1e-14)
    assert_allclose(result.loss, exact.rss / 40)
    assert gpureg.loss_and_grad(X[:0], y[:0], np.zeros(3)).grad.shape == (0, 3)


@pytest.mark.parametrize(
    ("shape", "message"), [((2,), "the intercept, then"), ((4, 3), "does not broadcast")]
)
def test_bad_calls(shape, message):
    with pytest.raises(ValueError, match=message):
        gpureg.loss_and_grad(np.zeros((3, 5, 2)), np.zeros((3, 5)), np.zeros(shape))
