"""Huber and bisquare fits, against statsmodels."""

import dask.array as da
import numpy as np
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from real_data import flights
from reference import noisy_problems

import gpureg
from gpureg import Status, fit, fit_frame, fit_robust, fit_xarray

NORMS = {"huber": sm.robust.norms.HuberT, "bisquare": sm.robust.norms.TukeyBiweight}
NORMAL_MEDIAN = 0.6744897501960817


def assert_like_statsmodels(result, X, y, norm, weights=1.0, intercept=True):
    roots = np.sqrt(np.broadcast_to(weights, y.shape))
    used, design = ~np.isnan(y + X.sum(1)) & (roots > 0), sm.add_constant(X)[:, 1 - intercept :]
    truth = sm.RLM((y * roots)[used], (design * roots[:, None])[used], norm).fit(
        tol=1e-13, maxiter=999, conv="coefs"
    )
    assert result.ok and result.n_obs == used.sum()
    assert_allclose((result.params - truth.params) / truth.bse, 0, atol=1e-6)
    assert_allclose(
        [result.sigma, *result.stderr, result.rss], [truth.scale, *truth.bse, truth.resid @ truth.resid], 1e-6
    )
    assert_allclose(result.pvalue, truth.pvalues, atol=1e-6)


@pytest.mark.parametrize("loss", NORMS)
def test_stack_loss(target, loss):
    data = sm.datasets.stackloss.load_pandas()
    result = target.run(fit_robust, data.exog, data.endog, loss=loss, cov="classical")
    assert_like_statsmodels(result, data.exog.to_numpy(), data.endog.to_numpy(), NORMS[loss]())
    assert result.r2 == pytest.approx(1 - result.rss / (data.endog.var() * 20))


@pytest.mark.parametrize(("loss", "intercept"), [("huber", False), ("bisquare", True)])
def test_ragged_groups_with_weights_and_gaps(target, rng, loss, intercept):
    X, y = noisy_problems(rng, (70,), 2)
    y, weights, groups = (
        y + rng.standard_t(2, 70),
        rng.uniform(0.5, 2, 70),
        rng.permutation(np.arange(70) % 5 // 3),
    )
    y[3], X[9, 0], weights[11] = np.nan, np.nan, 0
    options = {"loss": loss, "tuning": 3.0, "intercept": intercept, "cov": "classical"}
    result = target.run(fit_robust, X, y, groups=groups, weights=weights, **options)
    for k in range(2):
        assert_like_statsmodels(result[k], X, y, NORMS[loss](3.0), weights * (groups == k), intercept)


@pytest.mark.parametrize("loss", NORMS)
def test_flights_by_airport(compiled_target, loss, tmp_path):
    df, options = flights(), {"by": "dest", "method": "robust", "loss": loss, "cov": "classical"}
    compiled_target.run(fit_frame, df, "arr_delay ~ dep_delay + hour", **options).save(tmp_path / "fit")
    for dest, own in df.groupby("dest"):
        result = gpureg.load(tmp_path / "fit").group(dest)
        assert_like_statsmodels(
            result, own[["dep_delay", "hour"]].to_numpy(), own.arr_delay.to_numpy(), NORMS[loss]()
        )


def test_the_scale_is_the_median_whatever_the_ties(compiled_target, rng):
    sizes = np.r_[rng.integers(1, 40, 600), 3000]
    y = np.concatenate(
        [(rng.integers(-3, 4, n) * 1.0, rng.standard_cauchy(n) ** 9)[k % 2] for k, n in enumerate(sizes)]
    )
    groups, X = np.repeat(range(len(sizes)), sizes), np.empty((len(y), 0))
    result = compiled_target.run(fit_robust, X, y, groups=groups, intercept=False)
    assert_allclose(
        result.sigma * NORMAL_MEDIAN, [np.median(abs(y[groups == k])) for k in range(len(sizes))], 1e-14
    )


@pytest.mark.parametrize("loss", NORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_most_rows_fit_exactly(compiled_target, rng, loss, dtype):
    X = rng.normal(size=(300, 40, 2))
    y = 5 + X @ [1, -2] + rng.normal(0, 9, (300, 40)) * (np.arange(40) < 6)
    y[0], y[1] = 7, 0
    result = compiled_target.run(fit_robust, X.astype(dtype), y.astype(dtype), loss=loss)
    assert result.ok.all() and result.sigma.max() <= (1e-6 if dtype == np.float32 else 0)
    assert_allclose(result.params, [[7, 0, 0], [0, 0, 0]] + [[5, 1, -2]] * 298, atol=1e-6)


def test_statuses(target, rng):
    X, y = noisy_problems(rng, (4, 15), 2)
    y[0, 0], y[1], X[2, :, 1], y[:, 7] = np.inf, np.nan, 3.0, 50
    result = target.run(fit_robust, X, y)
    assert result.status.tolist() == [Status.NONFINITE, Status.TOO_FEW_ROWS, Status.RANK_DEFICIENT, Status.OK]
    assert_allclose(result.params[2], [*fit_robust(X[2, :, :1], y[2]).params, np.nan], 1e-6)
    short = target.run(fit_robust, X[3], y[3], max_iter=2)
    assert short.status == Status.NOT_CONVERGED and short.n_iter == 2 and "max_iter" in short.summary()


def test_a_ridge_joins_each_step(target, rng):
    X, y = noisy_problems(rng, (20,), 2)
    result = target.run(fit_robust, X, y + 9 * (np.arange(20) == 4), ridge=5.0)
    y = y + 9 * (np.arange(20) == 4)
    weights = np.minimum(1, 1.345 * result.sigma / abs(result.residuals(X, y)))
    assert_allclose(result.params, fit(X, y, weights=weights, ridge=5.0).params, 1e-6)


def test_clouds_in_a_cube_and_dask(rng):
    t = np.arange(60.0)
    y = 0.01 * t + rng.normal(0, 0.02, (4, 60)) - 0.5 * (rng.random((4, 60)) < 0.1)
    cube = xr.DataArray(y, {"t": t}, ("pixel", "t")).chunk(pixel=2)
    result = fit_xarray(cube, dim="t", method="robust", loss="bisquare")
    assert_allclose(result.coef_t, 0.01, atol=5e-4)
    assert_allclose(fit_robust(t, da.from_array(y, (2, -1)), loss="bisquare").coef[:, 0], result.coef_t)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "l1"}, "loss must be one of"),
        ({"tuning": 0}, "above 0"),
        ({"cov": "HC0"}, "cov must be one of"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises(ValueError, match=message):
        fit_robust([0, 1, 2], [1, 0, 1], **options)
    with pytest.raises(ValueError, match="limit for huber fits is 256"):
        fit_robust(np.zeros((3, 257)), np.zeros(3))


def test_most_y_are_zero(compiled_target, rng):
    X = rng.normal(size=(200, 50, 2))
    y = rng.integers(-2, 4, (200, 50)) * (np.arange(50) < 7)
    result = compiled_target.run(fit_robust, X, y)
    assert result.ok.all() and not result.sigma.any()
    assert_allclose(result.params, 0, atol=1e-13)


@pytest.mark.parametrize("loss", NORMS)
def test_values_whose_squares_leave_the_range(compiled_target, rng, loss):
    X, y = noisy_problems(rng, (50,), 2)
    rows = [np.r_[sentinel, y[1:]] for sentinel in (1e6, 1e30, 1e300)]
    result = compiled_target.run(fit_robust, X, np.array([*rows, rows[0] * 1e-200]), loss=loss, max_iter=500)
    assert result.ok.all()
    assert_allclose(result.params / [[1], [1], [1], [1e-200]], result.params[[0] * 4], 1e-6)
    largest = compiled_target.run(fit_robust, X, np.r_[[1.7e308] * 9, y[9:]], loss=loss)
    assert largest.status == Status.NONFINITE


def test_a_large_level_does_not_end_the_steps_early(compiled_target, rng):
    X = rng.normal(size=(100, 50, 2))
    y = X @ [1, 2] + rng.standard_t(3, (100, 50)) + 2.0**40
    result = compiled_target.run(fit_robust, X, y)
    assert result.ok.all()
    assert_allclose(result.coef, fit_robust(X, y - 2.0**40).coef, atol=4 * np.spacing(2.0**40))
