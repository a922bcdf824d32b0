"""The shape rule and the common options, against one QR fit for each problem."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference import least_squares, noisy_problems

from gpureg import Status, fit
from gpureg.algebra import local, shared
from gpureg.algebra.local import LocalData
from gpureg.core.backends import kernels_for


def assert_each_problem(result, X, y, weights=1.0, ridge=0.0, intercept=True, every=1, rtol=1e-10):
    X = np.broadcast_to(X, result.shape + X.shape[-2:])
    y, weights = (np.broadcast_to(values, X.shape[:-1]) for values in (y, weights))
    assert result.ok.all()
    for at in list(np.ndindex(result.shape))[::every]:
        params, rss = least_squares(
            X[at], y[at], weights[at], intercept, np.broadcast_to(ridge, result.shape)[at]
        )
        assert_allclose(result.params[at], params, rtol=rtol, atol=rtol)
        assert_allclose(result.rss[at], rss, rtol=rtol)


# None, each side of a vector, of the narrow kernels, of a 16-column block and of the lanes.
@pytest.mark.parametrize("n_features", [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 14, 15, 17, 33, 65, 300, 1024])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_feature_counts(compiled_target, rng, n_features, dtype):
    X, y = noisy_problems(rng, (11 if n_features < 100 else 1, 2 * n_features + 259), n_features, dtype)
    result = compiled_target.run(fit, X, y)
    assert result.params.dtype == dtype
    assert_each_problem(result, X, y, rtol=1e-10 if dtype == np.float64 else 2e-7)


@pytest.mark.parametrize(
    ("x_batch", "y_batch", "batch"),
    [
        ((), (), ()),
        ((), (3,), (3,)),
        ((3,), (), (3,)),
        ((2, 1), (2, 3), (2, 3)),
        ((2, 1, 2), (1, 3, 2), (2, 3, 2)),
    ],
)
def test_broadcasting(target, rng, x_batch, y_batch, batch):
    X, y = rng.normal(size=(*x_batch, 9, 2)), rng.normal(size=(*y_batch, 9))
    result = target.run(fit, X, y)
    assert result.shape == batch
    assert_each_problem(result, X, y)
    expected = result.intercept[..., None] + (X * result.coef[..., None, :]).sum(-1)
    assert_allclose(result.predict(X), expected, atol=1e-13)
    assert_allclose(result.residuals(X, y), y - expected, atol=1e-13)


def test_column_vectors(target, rng):
    X, y = noisy_problems(rng, (3, 9), 2)
    weights = rng.uniform(size=y.shape)
    assert_each_problem(target.run(fit, X, y[..., None], weights=weights[..., None]), X, y, weights)
    assert target.run(fit, X[0, :, 0], y[0, :, None]).shape == ()


@pytest.mark.parametrize("weights_shape", [(11,), (11, 1, 1), (11, 3, 7)])
def test_a_sliced_cube_with_gaps(target, rng, weights_shape):
    X, cube = rng.normal(size=(11, 2)), rng.normal(size=(11, 3, 9))[..., 1:-1]
    cube[rng.uniform(size=cube.shape) < 0.1] = np.nan
    weights = rng.uniform(0.5, 2, weights_shape)
    result = target.run(fit, X, cube, axis=0, weights=weights)
    assert_each_problem(result, X, np.moveaxis(cube, 0, -1), np.moveaxis(weights, 0, -1))


@pytest.mark.parametrize("n_features", [2, 11])
@pytest.mark.parametrize("intercept", [True, False])
def test_options_together(target, rng, n_features, intercept):
    X, y = noisy_problems(rng, (4, 31), n_features)
    weights, ridge = rng.uniform(0.1, 3, y.shape), np.array([0, 0.1, 5, 1e4])
    X[0, 0, 1] = y[1, 30] = weights[2, 7] = np.nan
    weights[3, :2], y[3, 0] = 0, np.inf
    options = {"weights": weights, "ridge": ridge, "intercept": intercept}
    dense = target.run(fit, X, y, **options)
    assert_each_problem(dense, X, y, **options)
    assert dense.n_obs.tolist() == [30, 30, 30, 29]
    order = rng.permutation(y.size)
    table = [X.reshape(y.size, -1)[order], y.ravel()[order]]
    options["weights"] = weights.ravel()[order]
    assert_allclose(target.run(fit, *table, groups=order // 31, **options).params, dense.params, rtol=1e-10)


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_with_repair(target, rng, intercept):
    X, y = noisy_problems(rng, (2, 25), 3)
    X[..., 2] = X[..., 0] + 1e-5 * X[..., 2]
    X[1, :, 1] = X[1, :, 0]
    options = {"ridge": 1e-7, "intercept": intercept}
    assert (target.run(fit, X, y, repair=False, **options).status == Status.ILL_CONDITIONED).all()
    assert_each_problem(target.run(fit, X, y, **options), X, y, **options, rtol=1e-8)


def test_fewer_rows_than_parameters(target, rng):
    X, y = noisy_problems(rng, (3,), 5)
    assert target.run(fit, X, y).status == Status.TOO_FEW_ROWS
    assert_each_problem(target.run(fit, X, y, ridge=0.5), X, y, ridge=0.5)
    leading = target.run(fit, X, y, min_obs=3)
    assert (leading.status, leading.rank) == (Status.RANK_DEFICIENT, 3)
    assert_allclose(leading.params, [*least_squares(X[:, :2], y)[0], *[np.nan] * 3], rtol=1e-10)
    shortest = target.run(fit, X, y, singular="min_norm")
    assert_allclose(shortest.coef, np.linalg.pinv(X - X.mean(0), 1e-10) @ (y - y.mean()), rtol=1e-10)
    assert_allclose(shortest.predict(X), y, rtol=1e-10)
    assert target.run(fit, X, y, ridge=0.5, min_obs=4).status == Status.TOO_FEW_ROWS


@pytest.mark.parametrize("n_features", [1, 10])
def test_bad_values_mark_their_own_problem(target, rng, n_features):
    X, y = noisy_problems(rng, (8, 21), n_features)
    weights = np.ones_like(y)
    clean = target.run(fit, X, y, weights=weights)
    X[1, 0, 0], y[2, 20], weights[3, 4], weights[4, 5], y[5, 6] = np.inf, -np.inf, -1, np.inf, np.nan
    X[6, 3, 0], weights[6, 3] = np.nan, 0
    bad, ok = Status.NONFINITE, Status.OK
    for policy, with_nan in (("omit", ok), ("propagate", bad)):
        result = target.run(fit, X, y, weights=weights, nan_policy=policy)
        assert result.status.tolist() == [ok, bad, bad, bad, bad, with_nan, ok, ok]
        assert_array_equal(np.isnan(result.params).all(1), ~result.ok)
        assert_array_equal(result.params[[0, 7]], clean.params[[0, 7]])


@pytest.mark.parametrize("time_first", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"ridge": 2.0, "weights": np.arange(21.0)},
        {"cov": "HC1"},
        {"cov": "classical", "singular": "min_norm"},
        {"singular": "min_norm"},
    ],
)
def test_a_shared_design_is_factored_once(target, rng, monkeypatch, time_first, options):
    X, y = rng.normal(size=(21, 4)), 3 + rng.normal(size=(35, 21))
    X[:, 2], X[4, 0] = X[:, 0] - X[:, 1], np.nan
    y[1, 7], y[2, 0], y[3], y[4] = np.nan, np.inf, 2.0, 1 + X[:, 1]
    own = target.run(fit, np.tile(X, (35, 1, 1)), y, **options)
    sizes, first_pass = [], LocalData._one_by_one
    monkeypatch.setattr(
        LocalData, "_one_by_one", lambda data, rule: sizes.append(data.rows.n_items) or first_pass(data, rule)
    )
    monkeypatch.setattr(shared, "_FEWEST_VALUES", 0)
    monkeypatch.setattr(local, "factors_each", lambda *_: False)
    result = target.run(fit, X, y.T.copy() if time_first else y, axis=0 if time_first else -1, **options)
    assert sum(sizes) <= 5
    for field in ("params", "status", "n_obs", "rank", "rss", "r2", *["stderr"] * ("cov" in options)):
        assert_allclose(getattr(result, field), getattr(own, field), rtol=1e-10, atol=1e-12, err_msg=field)


def test_a_shared_design_without_repair(compiled_target, rng):
    X, y = rng.normal(size=(600, 5)), rng.normal(size=(512, 600))
    y[3, 5] = np.nan
    assert_each_problem(compiled_target.run(fit, X, y, repair=False), X, y, every=3)


@pytest.mark.parametrize("gaps", [0, 0.001, 0.2])
def test_a_large_cube(compiled_target, rng, gaps):
    X, cube = rng.normal(size=(130, 3)).astype(np.float32), rng.normal(size=(130, 67, 131)).astype(np.float32)
    cube[rng.uniform(size=cube.shape) < gaps] = np.nan
    result = compiled_target.run(fit, X, cube[:, :, 2:], axis=0)
    assert_each_problem(result, X, np.moveaxis(cube[:, :, 2:], 0, -1), every=29, rtol=2e-7)


def test_long_items_are_cut_into_pieces(target, rng, monkeypatch):
    monkeypatch.setattr(kernels_for(target.device), "piece_rows", lambda rows: 16)
    X, y = noisy_problems(rng, (2, 70), 2)
    y[0, :40] = np.nan
    dense = target.run(fit, X, y)
    assert_each_problem(dense, X, y)
    assert_allclose((dense.residuals(X, y)[1] ** 2).sum(), dense.rss[1], rtol=1e-12)
    grouped = target.run(fit, X.reshape(-1, 2), y.ravel(), offsets=[0, 70, 70, 76, 140])
    assert grouped.n_obs.tolist() == [30, 0, 6, 64]
    assert_allclose(grouped.params[0], dense.params[0], rtol=1e-12)
    assert_allclose(grouped.params[3], least_squares(X[1, 6:], y[1, 6:])[0], rtol=1e-12)


def test_grouped_predictions(target, rng):
    X, y = noisy_problems(rng, (30,), 2)
    labels = np.array(["b", "a", "c"] * 10)
    result = target.run(fit, X, y, groups=labels)
    assert result.groups.tolist() == ["a", "b", "c"]
    new, asked = X[:4].copy(), np.array(["c", "unknown", "a", "b"])
    new[3, 0] = np.nan
    expected = [result.params[2] @ [1, *new[0]], np.nan, result.params[0] @ [1, *new[2]], np.nan]
    assert_allclose(result.predict(new, asked), expected, rtol=1e-13)
    assert_allclose(result[::-1].residuals(new, y[:4], asked), y[:4] - expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("x_type", "y_type", "due"),
    [
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.bool, torch.float32, torch.float64),
        (torch.uint8, torch.int64, torch.float64),
    ],
)
def test_types(target, rng, x_type, y_type, due):
    X, y = (
        target.tensor(rng.integers(0, 2, (2, 20, 2)), x_type),
        target.tensor(rng.integers(0, 50, (2, 20)), y_type),
    )
    result = target.run(fit, X, y)
    assert result.params.dtype == result.predict(X).dtype == due and result.params.device == X.device
    assert_allclose(
        result.params[1].cpu(), least_squares(X[1].double().cpu(), y[1].double().cpu())[0], rtol=2e-7
    )


def test_masks_and_nulls_mean_missing(compiled_target):
    import pandas as pd
    import polars as pl

    masked = np.ma.array([4, 3, -999, 1], mask=[0, 0, 1, 0])
    x = pd.DataFrame(
        {"x": pd.array([0, 1, 2, 3], "Int64"), "on": pd.array([True, True, None, True], "boolean")}
    )
    for y in (
        masked,
        [masked],
        [4, 3, None, 1],
        pd.Series([4, 3, None, 1], dtype="Int64"),
        pl.Series([4, 3, None, 1]),
    ):
        assert_allclose(compiled_target.run(fit, range(4), y).params.ravel(), [4, -1], rtol=1e-14)
    assert_allclose(compiled_target.run(fit, x, masked.data).params, [4, -1, np.nan], rtol=1e-14)


def test_other_dlpack_arrays_give_tensors(compiled_target):
    class Foreign:
        def __init__(self, array):
            self.array, self.strides = array, array.strides
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        def copy(self):
            return Foreign(self.array.copy())

    result = compiled_target.run(fit, Foreign(np.arange(3.0)[::-1]), Foreign(np.array([5.0, 3, 1])))
    torch.testing.assert_close(result.params, torch.tensor([1.0, 2], dtype=torch.float64))


@pytest.mark.parametrize("n_features", [3, 9])
def test_gaps_that_change_a_shared_design(compiled_target, rng, n_features):
    X, y = rng.normal(size=(603, n_features)), rng.normal(size=(603, 130))
    X[:, 1], X[5, 0] = np.arange(603) >= 600, 1e9
    y[rng.uniform(size=y.shape) < np.linspace(0, 0.8, 130)] = np.nan
    y[600:, 1], y[5, 2], y[:, 3], y[602, 4] = np.nan, np.nan, np.nan, np.inf
    for design in (X, np.c_[X[:, 1:], rng.normal(size=603)]):
        result = compiled_target.run(fit, design, y, axis=0)
        own = compiled_target.run(fit, np.tile(design, (130, 1, 1)), y.T.copy())
        assert result.status[[1, 3, 4]].tolist() == [
            Status.RANK_DEFICIENT,
            Status.TOO_FEW_ROWS,
            Status.NONFINITE,
        ]
        for field in ("status", "n_obs", "params", "rss"):
            assert_allclose(getattr(result, field), getattr(own, field), rtol=1e-9, atol=1e-12, err_msg=field)


@pytest.mark.parametrize("n_features", [1, 2])
@pytest.mark.parametrize("n_rows", [3, 256, 601])
def test_strides_change_no_bit_on_the_cpu(rng, n_features, n_rows):
    X, y = noisy_problems(rng, (5, n_rows), n_features)
    y[1, 0] = X[2, -1, -1] = np.nan
    packed = fit(X, y)
    assert packed.backend == "cpu"
    for design in (np.repeat(X, 3, -1)[..., ::3], X.mT.copy().mT):
        assert_array_equal(fit(design, y).params, packed.params)


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_residuals_have_the_shape_of_y(target, rng, axis):
    x, rows_last = rng.normal(size=5), rng.normal(size=(5, 5, 5))
    y = np.moveaxis(rows_last, -1, axis)
    result = target.run(fit, x, y, axis=axis)
    assert_allclose(result.predict(x, axis=axis), np.moveaxis(result.predict(x), -1, axis))
    assert_allclose(result.residuals(x, y, axis=axis), y - result.predict(x, axis=axis), atol=1e-14)
    assert result[0, 0].residuals(x, x[:, None]).shape == (5, 1)
    with pytest.raises(ValueError, match="no axis=3"):
        result.predict(x, axis=3)


def test_predict_refuses_too_few_batch_axes(target, rng):
    X, y = rng.normal(size=(5, 1, 9, 2)), rng.normal(size=(5, 5, 9))
    result = target.run(fit, X, y)
    with pytest.raises(ValueError, match=r"2 leading axes.*X\[:, None\]"):
        result.predict(X[:, 0])
    assert_allclose(result[:, 2].predict(X[:, 0]), result.predict(X)[:, 2])
    assert_allclose(result.predict(X[3, 0])[3], result.predict(X)[3])


def test_predict_takes_one_number(target):
    result = target.run(fit, [1000, 2000], [[150, 250], [0, 10]])
    assert_allclose(result.predict(1650), [215, 6.5])
    assert result[0].predict(1650).shape == () and result[0].residuals(1650, 216) == pytest.approx(1)
    assert fit([0, 1, 0, 1], [0, 1, 0, 2], groups=list("aabb")).predict(3, "b") == pytest.approx(6)
