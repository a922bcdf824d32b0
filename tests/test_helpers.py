"""`make_regressions`, `polynomial_features` and optional packages."""

import sys

import numpy as np
import pytest
import torch
from sklearn.preprocessing import PolynomialFeatures

import gpureg
from gpureg import synthetic
from gpureg.core.extras import require


def errors(X, y, params):
    return y.double() - params[:, :1].double() - (X.double() @ params[:, 1:, None].double())[..., 0]


def test_regressions_have_the_stated_distribution(compiled_target):
    X, y, params = gpureg.make_regressions(200, 500, 3, noise=0.5, device=compiled_target.device)
    assert (X.shape, y.shape, params.shape) == ((200, 500, 3), (200, 500), (200, 4))
    assert {(part.dtype, part.device) for part in (X, y, params)} == {(torch.float32, compiled_target.device)}
    assert abs(X.mean()) < 0.01 and abs(X.std() - 1) < 0.01
    assert abs(errors(X, y, params).std() - 0.5) < 0.005
    assert abs(params.std() - 1) < 0.1


@pytest.mark.parametrize("shape", [(7, 5, 3), (2, 101, 2), (0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_every_block_of_rows_gets_its_signal(shape, monkeypatch):
    monkeypatch.setattr(synthetic, "_VALUES_AT_ONCE", 32)
    X, y, params = gpureg.make_regressions(*shape, noise=0)
    assert X.shape == shape and (errors(X, y, params).abs() < 2e-6).all()


def test_given_parameters():
    assert gpureg.make_regressions(2, 5, coef=[4.5, 6], intercept=0)[2].tolist() == [[0, 4.5, 6]] * 2
    params = gpureg.make_regressions(2, 5, coef=np.array([[1], [2]]), intercept=torch.tensor([3, 4]))[2]
    assert params.tolist() == [[3, 1], [4, 2]]


def test_only_the_seed_decides_the_draw():
    first, state = gpureg.make_regressions(3, 5, 2, seed=1), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            again = gpureg.make_regressions(3, 5, 2, seed=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, first, again)) and torch.equal(state, torch.get_rng_state())
    assert not torch.equal(first[0], gpureg.make_regressions(3, 5, 2, seed=2)[0])


@pytest.mark.parametrize(
    "options", [{"coef": [1, 2, 3]}, {"intercept": [1, 2, 3]}, {"noise": -1}, {"seed": 0.5}], ids=str
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        gpureg.make_regressions(4, 5, 2, **options)


def test_powers_come_degree_by_degree(rng):
    X = rng.normal(size=(2, 5, 3))
    np.testing.assert_allclose(
        gpureg.polynomial_features(X, 3), np.concatenate([X, X**2, X**3], -1), rtol=1e-15
    )
    assert gpureg.polynomial_features(np.array([100_000], np.int32), 2).tolist() == [[1e5, 1e10]]
    assert gpureg.polynomial_features(np.zeros((4, 0)), 2, interactions=True).shape == (4, 0)


def test_interactions_follow_scikit_learn(rng):
    X = rng.normal(size=(6, 3))
    expected = PolynomialFeatures(4, include_bias=False).fit_transform(X)
    np.testing.assert_allclose(gpureg.polynomial_features(X, 4, interactions=True), expected, rtol=1e-14)


def test_tensors_stay_tensors_and_differentiable():
    x = torch.tensor([300.0, 0.0], dtype=torch.float16, requires_grad=True)
    features = gpureg.polynomial_features(x, 2)
    assert features.dtype == torch.float32 and features.tolist() == [[300, 90_000], [0, 0]]
    assert torch.autograd.grad(features.sum(), x)[0].tolist() == [601, 1]


def test_degrees_that_no_fit_takes_are_refused():
    with pytest.raises(ValueError, match="at most 2,048"):
        gpureg.polynomial_features(np.ones((2, 50)), 20, interactions=True)
    with pytest.raises(ValueError, match="degree"):
        gpureg.polynomial_features([1, 2], 0)


@pytest.mark.parametrize(
    ("module", "command"), [("matplotlib.pyplot", "matplotlib,"), ("dask.array", '"dask[array]"')]
)
def test_a_missing_package_gives_its_install_command(module, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError) as caught:
        require(module, "name")
    assert f"pip install {command}" in str(caught.value) and 'pip install ".[name]"' in str(caught.value)
