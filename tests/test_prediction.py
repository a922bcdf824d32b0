"""Predictions by each path of the kernels, against NumPy."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import gpureg


@pytest.mark.parametrize(
    ("n", "d", "intercept"), [(1, 3, True), (7, 2, False), (9, 10, True), (1, 10, False)]
)
def test_dropped_columns_count_as_zero_and_failed_problems_as_nan(target, rng, n, d, intercept):
    X, y = rng.normal(size=(3, 30, d)), rng.normal(size=(3, 30))
    X[1, :, -1], y[2] = X[1, :, 0], np.nan
    fit = target.run(gpureg.fit, X, y, intercept=intercept)
    assert fit.status.tolist() == [0, 1, 2]
    new, targets = rng.normal(size=(3, n, d)), rng.normal(size=(3, n))
    expected = np.einsum("bnd,bd->bn", new, np.nan_to_num(fit.coef)) + fit.intercept[:, None]
    expected[2] = np.nan
    for own in (new, np.asfortranarray(new), new.swapaxes(1, 2).copy().swapaxes(1, 2)):
        assert_allclose(fit.predict(own), expected, rtol=1e-12)
        assert_allclose(fit.residuals(own, targets), targets - expected, rtol=1e-12)


def test_a_long_problem_is_predicted_in_pieces(rng):
    X, y = rng.normal(size=(2, 70_003, 5)), rng.normal(size=(2, 70_003))
    fit = gpureg.fit(X, y)
    assert fit.backend == "cpu"
    assert_allclose(fit.predict(X), (X @ fit.coef[..., None])[..., 0] + fit.intercept[:, None], atol=1e-15)


def test_a_fit_of_no_groups_predicts_nan():
    fit = gpureg.fit([1, 2], [3, 4], groups=[None, None])
    assert np.isnan(fit.predict(np.array([1, 2]), [5, 6])).all()


@pytest.mark.parametrize("n_rows", [0, 1, 2])
def test_grouped_residuals_take_a_column_of_any_length(rng, n_rows):
    X, y, groups = rng.normal(size=(12, 2)), rng.normal(size=(12, 1)), np.arange(12) % 2
    fit = gpureg.fit(X, y, groups=groups)
    found = fit.residuals(X[:n_rows], y[:n_rows], groups[:n_rows])
    assert found.shape == (n_rows, 1)
    assert_allclose(found[:, 0], y[:n_rows, 0] - fit.predict(X, groups)[:n_rows], rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16, torch.bfloat16])
def test_the_groups_of_a_selection_keep_their_type_and_are_a_copy(rng, dtype):
    X, y = torch.from_numpy(rng.normal(size=(2, 12)))
    fit = gpureg.fit(X, y, groups=(torch.arange(12) % 3).to(dtype))
    fit.groups.zero_()
    assert fit.groups.dtype == dtype and fit.groups.tolist() == [0, 1, 2]
    assert fit[[2, 0]].groups.tolist() == [2, 0]


def test_tensors_of_labels_and_offsets_under_torch_func(rng):
    X, y = torch.tensor(rng.normal(size=(12, 1))), torch.tensor(rng.normal(size=12), requires_grad=True)
    labels, offsets = torch.arange(12) // 6, torch.tensor([0, 6, 12])
    (expected,) = torch.autograd.grad(gpureg.fit(X, y, groups=labels).params.sum(), y)
    for name, given in (("groups", labels), ("offsets", offsets)):
        found = torch.func.grad(lambda y, own, name=name: gpureg.fit(X, y, **{name: own}).params.sum())(
            y, given
        )
        assert_allclose(found.detach(), expected)


def test_a_repeated_column_is_named():
    frame = pd.DataFrame(np.ones((3, 3)), columns=["x", "y", "x"])
    with pytest.raises(ValueError, match="2 columns called 'x'"):
        gpureg.fit_frame(frame, y="y", x="x")
