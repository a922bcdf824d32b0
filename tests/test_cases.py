"""Kinds of input that other libraries get wrong, each with its right answer."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference import least_squares, noisy_problems

import gpureg
from gpureg import Status, fit

NAN = np.nan
BOTH_TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def test_an_infinity_in_the_first_row_is_no_gap(target):
    result = target.run(fit, [1, 2, 3], [[np.inf] * 3, [-np.inf, 1, 2]])
    assert_array_equal(result.status, Status.NONFINITE)
    assert_array_equal(result.n_obs, 3)


def test_collinear_columns(target):
    x = np.array([1.0, 2, 4, 7])
    X, y = np.c_[x, 3 * x], 5 + 10 * x
    result = target.run(fit, X, y)
    assert_allclose(result.params, [5, 10, NAN], rtol=1e-13)
    assert (result.rank, result.status) == (2, Status.RANK_DEFICIENT)
    assert_allclose(result.predict(X), y, rtol=1e-13)
    assert_allclose(target.run(fit, X, y, singular="min_norm").params, [5, 1, 3], rtol=1e-13)


@BOTH_TYPES
def test_collinear_up_to_rounding(target, rng, dtype):
    X, y = noisy_problems(rng, (8, 30), 3, dtype)
    X[..., 2] = dtype(0.3) * X[..., 0] + dtype(0.7) * X[..., 1]
    result = target.run(fit, X, y)
    assert_array_equal(result.rank, 3)
    assert_allclose(result.params[5], [*least_squares(X[5, :, :2], y[5])[0], NAN], rtol=1e-6)


def test_one_bad_problem_in_a_batch(target):
    X = np.array([[0.0, 1, 2], [4, 4, 4], [1, 2, 3]])[..., None]
    result = target.run(fit, X, [[1, 3, 5], [2, 3, 7], [5, 4, 3]])
    assert_allclose(result.params, [[1, 2], [4, NAN], [6, -1]], rtol=1e-14)
    assert result.ok.tolist() == [True, False, True]


def test_a_constant_whose_mean_rounds(target):
    assert_allclose(target.run(fit, [0.1] * 7, [1, 2, 4, 3, 7, 5, 6.5]).params, [57 / 14, NAN], rtol=1e-14)


def test_nothing_left(target):
    for result in (
        target.run(fit, [1, 2, 3], [NAN] * 3),
        target.run(fit, np.zeros((0, 1)), np.zeros(0), cov="HC1"),
        target.run(fit, [1, 2, 3], [1, 2, 4], offsets=[0, 0, 3])[0],
    ):
        assert (result.status, result.n_obs) == (Status.TOO_FEW_ROWS, 0)
        assert np.isnan(result.params).all() and np.isnan(result.predict([1.0])).all()


@pytest.mark.parametrize("options", [{}, {"cov": "HAC", "lags": 1}, {"singular": "min_norm", "ridge": 1.0}])
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_no_problems(target, options, dtype):
    X, y = np.zeros((0, 5, 2), dtype), np.zeros((0, 5), dtype)
    result = target.run(fit, X, y, **options)
    assert (result.params.shape, result.status.shape, result.predict(X).shape) == ((0, 3), (0,), (0, 5))


def test_no_degrees_of_freedom(target):
    result = target.run(fit, [1, 2], [2, 5], cov="classical")
    assert_allclose(result.params, [-1, 3], rtol=1e-14)
    assert result.ok and np.isnan(result.stderr).all()


def test_nan_in_one_problem(target):
    X, y = np.array([[0, 1, NAN, 3], [0, 1, 2, 3]])[..., None], np.array([[4.0, 3, 9, 1]] * 2)
    result = target.run(fit, X, y)
    assert_allclose(result.params[0], [4, -1], rtol=1e-14)
    assert result.n_obs.tolist() == [3, 4]
    assert_array_equal(result.params[1], target.run(fit, X[1], y[1]).params)


@BOTH_TYPES
def test_timestamps(target, dtype):
    k = np.arange(10)
    result = target.run(fit, (1.8e9 + 128 * k).astype(dtype), (3 + k / 2).astype(dtype))
    assert_allclose(result.params, [-7031247, 1 / 256], rtol=4 * np.finfo(dtype).eps)


def test_predicting_far_from_zero(target):
    k = np.arange(48)
    x, y = np.float32(1.7e9 + 3600 * k), np.float32(15 + np.sin(k) + k / 7)
    intercept, slope = least_squares(x, y)[0]
    assert_allclose(target.run(fit, x, y).predict(x), intercept + slope * np.float64(x), atol=1e-5, rtol=0)


def test_collinear_with_large_means(target, rng):
    start, duration = 1.7e9 + rng.uniform(0, 1e6, 60), rng.uniform(1, 3600, 60)
    y = duration / 100 + rng.normal(size=60)
    result = target.run(fit, np.c_[start, duration, start + duration], y)
    assert_allclose(result.params, [*least_squares(np.c_[start, duration], y)[0], NAN], rtol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "wild", "weight"),
    [(np.float32, 1e6, 1), (np.float32, 1e8, 1e-20), (np.float64, 1e8, 1e-20), (np.float64, 1e30, 1e-80)],
)
def test_a_wild_first_row(target, rng, dtype, wild, weight):
    X, y = noisy_problems(rng, (200,), 2, dtype)
    X[0, 0], weights = wild, np.r_[weight, np.ones(199)]
    result = target.run(fit, X, y, weights=weights)
    assert result.ok
    assert_allclose(result.params, least_squares(X, y, weights)[0], rtol=50 * np.finfo(dtype).eps)


def test_a_wild_row_that_starts_a_later_piece(compiled_target, rng):
    X, y = noisy_problems(rng, (1 << 17,), 2)
    weights = np.ones(len(y))
    X[1 << 16, 0], weights[1 << 16] = 1e8, 1e-20
    result = compiled_target.run(fit, X, y, weights=weights)
    assert_allclose(result.params, least_squares(X, y, weights)[0], rtol=1e-12)


def test_mixed_scales(target):
    u, v = np.array([1.0, -1, 1, -1]), np.array([1.0, 1, -1, -1])
    result = target.run(fit, np.c_[2**20 * u, 2**-10 * v], 1 + 2 * u + 3 * v)
    assert_allclose(result.params, [1, 2**-19, 3072], rtol=1e-14)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "weight"),
    [(1e200, 1, 1), (1e-200, 1, 1), (1e-170, 1e-170, 1), (1, 1e200, 1), (1, 1, 1e-300), (1e10, 1, 1e300)],
)
def test_squares_that_overflow_or_vanish(target, rng, intercept, x_unit, y_unit, weight):
    X, y = noisy_problems(rng, (20,), 2)
    plain = target.run(fit, X, y, intercept=intercept, cov="classical")
    result = target.run(
        fit, X * [x_unit, 1], y * y_unit, weights=weight, intercept=intercept, cov="classical"
    )
    units = y_unit / np.array([1, x_unit, 1][1 - intercept :])
    assert result.ok
    assert_allclose(result.params / units, plain.params, rtol=1e-12)
    assert_allclose(result.stderr / units, plain.stderr, rtol=1e-12)
    assert_allclose(result.r2, plain.r2, rtol=1e-12)
    robust = target.run(fit, X * [x_unit, 1], y * y_unit, weights=weight, intercept=intercept, cov="HC3")
    assert_allclose(
        robust.stderr / units, target.run(fit, X, y, intercept=intercept, cov="HC3").stderr, rtol=1e-12
    )


def test_long_float32_sums(compiled_target):
    i = np.arange(2**20)
    X = np.c_[5000 + i % 7, 3000 + i % 11].astype(np.float32)
    assert_allclose(compiled_target.run(fit, X, 4 + 2 * X[:, 0] - X[:, 1]).params, [4, 2, -1], rtol=1e-6)


def test_tf32_is_never_used(target, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    k = np.arange(16, dtype=np.float32)
    assert_allclose(target.run(fit, 1 + k / 2**15, k).params, [-32768, 32768], rtol=1e-7)


@pytest.mark.parametrize("n_problems", [65_535, 65_536, 600_001])
@pytest.mark.parametrize("shared", [True, False])
def test_grid_limits(compiled_target, n_problems, shared):
    b, x = np.arange(n_problems), np.arange(3, dtype=np.float32)
    truth = np.c_[b % 1009, 1 + b % 13].astype(np.float32)
    X = x if shared else np.tile(x[:, None], (n_problems, 1, 1))
    result = compiled_target.run(fit, X, truth[:, :1] + truth[:, 1:] * x)
    assert result.ok.all()
    assert_allclose(result.params, truth, atol=1e-9)


def test_offsets_beyond_32_bits(compiled_target, rng):
    X, y = noisy_problems(rng, (3, 256), 8, np.float32)
    apart = 2**30 + 64
    memory = torch.empty(
        2 * apart + X[0].size, dtype=torch.float32, device=compiled_target.device
    )  # barely touched
    spread = memory.as_strided(X.shape, (apart, 8, 1)).copy_(torch.from_numpy(X))
    result = compiled_target.run(fit, spread, compiled_target.tensor(y))
    assert_allclose(result.params[2].cpu(), least_squares(X[2], y[2])[0], rtol=1e-6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with 10 GiB free")
def test_past_2_31_elements():
    X = torch.randn(2**20 + 3, 256, 8, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    y = X[..., 0] * 2 + X[..., 7].square()
    result = gpureg.fit(X, y)
    assert result.backend == "triton" and result.ok.all()
    for problem in (-1, -2, -3, -4):
        truth = least_squares(X[problem].cpu(), y[problem].cpu())[0]
        assert_allclose(result.params[problem].cpu(), truth, rtol=1e-6)


def test_integers(target):
    result = target.run(fit, np.int32([50000, 60000, 70000, 90000]), np.int32([7, 8, 9, 11]))
    assert result.params.dtype == np.float64
    assert_allclose(result.params, [2, 1e-4], rtol=1e-13)


def _memory_mapped(array, folder):
    np.save(folder / f"{array.ndim}.npy", array)
    return np.load(folder / f"{array.ndim}.npy", mmap_mode="r")


def _packed_field(array, _):
    record = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    record["value"] = array
    return record["value"]


AWKWARD = {
    "every second column": lambda array, _: np.repeat(array, 2, -1)[..., ::2],
    "Fortran order": lambda array, _: np.asfortranarray(array),
    "reversed": lambda array, _: array[:, ::-1].copy()[:, ::-1],
    "read-only": lambda array, _: np.broadcast_to(array, array.shape),
    "memory-mapped": _memory_mapped,
    "big-endian": lambda array, _: array.astype(">f8"),
    "packed field": _packed_field,
    "objects": lambda array, _: array.astype(object),
    "nested lists": lambda array, _: array.tolist(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arrays(target, rng, tmp_path, kind):
    X, y = noisy_problems(rng, (3, 14), 5)
    awkward = [AWKWARD[kind](array.copy(), tmp_path) for array in (X, y)]
    assert_allclose(target.run(fit, *awkward).params, target.run(fit, X, y).params, rtol=1e-13)
    assert_array_equal(awkward[0], X)
    assert_array_equal(awkward[1], y)


def test_zero_weights(target):
    result = target.run(fit, range(6), [1, 2, 2, 4, 100, -50], weights=[1, 1, 1, 1, 0, 0], cov="classical")
    assert_allclose([*result.params, result.rss], [0.9, 0.9, 0.7], rtol=1e-13)
    assert_allclose(result.stderr, [0.4949747, 0.2645751], atol=1e-7)
    assert (result.n_obs, result.df_resid) == (4, 2)


def test_as_many_targets_as_rows(target):
    result = target.run(fit, [0, 1, 2], [[1, 2, 3], [0, 2, 4], [5, 4, 3]])
    assert_allclose(result.params, [[1, 1], [0, 2], [5, -1]], atol=1e-14)


def test_r2_without_an_intercept(target):
    result = target.run(fit, [1, 2, 3], [5, 4, 6], intercept=False)
    assert_allclose([*result.params, result.r2, result.intercept], [31 / 14, 961 / 1078, 0], rtol=1e-14)
