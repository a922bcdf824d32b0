"""Statistics keep their digits or are NaN, also where outliers, perfect fits or decay would take them."""

import dask.array as da
import numpy as np
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference import least_squares, noisy_problems

from gpureg import Moments, Status, fit, fit_gd, fit_rolling, fit_sgd
from gpureg.algebra import local, shared


def ols(X, y, constant=True, **options):
    X = np.float64(X)
    return sm.OLS(np.float64(y), sm.add_constant(X) if constant else X).fit(method="qr", **options)


@pytest.fixture
def always_shared(monkeypatch):
    monkeypatch.setattr(shared, "_FEWEST_VALUES", 0)
    monkeypatch.setattr(local, "factors_each", lambda *_: False)
    monkeypatch.setattr(shared, "_FEWEST_TARGETS", 2)


@pytest.mark.parametrize("place", [0, 100])
@pytest.mark.parametrize("y_type", [np.float32, np.float64])
def test_a_float32_outlier_leaves_rss_its_digits(target, rng, place, y_type):
    x = 0.01 * rng.normal(size=250)
    y = x + 0.001 * rng.normal(size=250)
    x[place] = y[place] = 999999
    x, y = np.float32(x), y.astype(y_type)
    truth, result = ols(x, y), target.run(fit, x, y, cov="classical")
    assert_allclose([result.rss, target.run(fit, x, y).rss], truth.ssr, rtol=1e-6)
    assert_allclose(result.stderr, truth.bse, rtol=1e-6)
    assert_allclose(result.pvalue, truth.pvalues, rtol=1e-5)


@pytest.mark.parametrize("noise", [0, 1e-6, 1e-4])
@pytest.mark.parametrize("layout", ["dense", "shared", "groups", "dask"])
def test_near_perfect_float32_lines(compiled_target, rng, always_shared, noise, layout):
    x = np.float32(rng.normal(size=200))
    y = np.float32(1 + 3 * x + noise * rng.normal(size=(3, 200)))
    X, options = x, {}
    if layout == "dense":
        X = np.tile(x[:, None], (3, 1, 1))
    elif layout == "groups":
        X, options = np.tile(x, 3), {"offsets": [0, 200, 400, 600]}
    given = y.ravel() if layout == "groups" else da.from_array(y, (3, 70)) if layout == "dask" else y
    result = compiled_target.run(fit, X, given, **options)
    assert_allclose(result.rss, [least_squares(x, row)[1] for row in y], rtol=1e-6)


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "HAC"])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_wild_residual_spares_the_errors_that_it_has_no_say_in(target, rng, cov, lazy):
    x, y = np.repeat([0.0, 1], 30), rng.normal(size=60)
    y[47] = 2147483647
    options = {"cov": cov, "lags": 2 if cov == "HAC" else None}
    result = target.run(fit, x, da.from_array(y, 25) if lazy else y, **options)
    alone = ols(np.ones(30), y[:30], False, cov_type=cov, cov_kwds={"maxlags": 2} if cov == "HAC" else {})
    small_sample = np.sqrt(60 / 58 * 29 / 30) if cov == "HC1" else 1
    assert_allclose(result.stderr[0], alone.bse[0] * small_sample, rtol=1e-6)
    assert_allclose(np.diag(result.cov_params), result.stderr**2, rtol=1e-12)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_pvalues_are_float64(target, rng, cov):
    x = np.float32(rng.normal(size=1000))
    y = np.float32(x / 2 + rng.normal(size=1000))
    result, truth = target.run(fit, x, y, cov=cov), ols(x, y, cov_type=cov.replace("classical", "nonrobust"))
    assert result.stderr.dtype == np.float32 and 0 < truth.pvalues[1] < 1e-46
    assert_allclose(result.pvalue, truth.pvalues, rtol=1e-8)
    assert result.to_frame().pvalue_x0.item() == result.coef_pvalue[0] == result.pvalue[1]


@pytest.mark.parametrize("window", [None, 70])
def test_errors_under_a_halflife(target, rng, window):
    X, y = noisy_problems(rng, (100,), 2)
    weights = rng.uniform(0.5, 2, 100)
    y[[3, 80, 81]], weights[90] = np.nan, 0
    result = target.run(fit_rolling, X, y, halflife=9, window=window, weights=weights, cov="classical")
    for last in (75, 81, 99):
        rows = np.arange(last + 1)[-(window or 100) :]
        rows = rows[~np.isnan(y[rows]) & (weights[rows] > 0)]
        u, design = 0.5 ** ((last - rows) / 9), sm.add_constant(X[rows])
        truth, m, found = (
            sm.WLS(y[rows], design, u * weights[rows]).fit(),
            u.sum() ** 2 / (u @ u),
            result[last],
        )
        variance = truth.ssr / u.sum() * m / (m - 3)
        assert_allclose([found.df_resid, found.sigma**2, found.n_obs], [m - 3, variance, len(rows)])
        assert_allclose(found.cov_params, variance * u.sum() / m * truth.normalized_cov_params)
        assert_allclose(found.adj_r2, 1 - (1 - truth.rsquared) * (m - 1) / (m - 3))


def test_intervals_under_a_halflife_cover(compiled_target, rng):
    x = rng.normal(size=(400, 2000, 1))
    y = x[..., 0] + 0.02 * rng.normal(size=(400, 2000))
    latest = compiled_target.run(fit_rolling, x, y, halflife=60, cov="classical")[:, -1]
    low, high = latest.conf_int()[:, 1].T
    assert_allclose(latest.sigma.mean(), 0.02, rtol=0.02)
    assert 0.93 < np.mean((low < 1) & (high > 1)) < 0.98


def test_a_long_gap_keeps_the_effective_rows(compiled_target, rng):
    x, y = rng.normal(size=(2, 1300))
    y[100:] = np.nan
    result = compiled_target.run(fit_rolling, x, y, halflife=2, cov="classical")
    assert_allclose(result.df_resid[-1], result.df_resid[99])
    assert_allclose(result.stderr[-1], result.stderr[99])


def with_constant(rng, kind, n=40):
    x = rng.normal(size=(n, 9 if kind == "wide" else 1))
    shares = rng.dirichlet([1, 1, 1], n)
    return {
        "ones": np.c_[np.ones(n), x],
        "wide": np.c_[x, np.full(n, 0.3)],
        "dummies": np.c_[x, np.eye(3)[np.arange(n) % 3]],
        "shares": shares,
        "timestamps": np.c_[1.7e9 + 3600 * np.arange(n), np.ones(n)],
        "none": np.c_[x, np.eye(3)[np.arange(n) % 3][:, 1:]],
        "nearly": 1000 + x,
    }[kind]


@pytest.mark.parametrize("kind", ["ones", "wide", "dummies", "shares", "timestamps", "none", "nearly"])
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_r2_is_centred_if_the_features_span_a_constant(target, rng, always_shared, kind, ridge):
    X, y = with_constant(rng, kind), 100 + rng.normal(size=40)
    if ridge and kind == "timestamps":
        X = X[:, ::-1]
    centred, options = kind not in ("none", "nearly"), {"intercept": False, "ridge": ridge}
    r2 = 1 - least_squares(X, y, **options)[1] / np.sum((y - centred * y.mean()) ** 2)
    fits = [
        target.run(fit, X, y, **options),
        target.run(fit, X, [y, -y], **options)[0],
        target.run(fit, X, da.from_array(y, 15), **options),
    ]
    if kind != "wide" or target.name != "interpreter":
        fits.append(target.run(fit_rolling, X, y, **options)[-1])
    if kind != "timestamps":
        fits.append(Moments.of(X, y, device=target.device).fit(**options) if kind != "nearly" else fits[0])
    for result in fits:
        assert_allclose(result.r2, r2, rtol=1e-6)
        assert_allclose(result.adj_r2, 1 - (1 - r2) * (40 - centred) / (40 - X.shape[1]), rtol=1e-6)


@pytest.mark.parametrize("repair", [True, False])
def test_r2_of_a_column_of_ones_is_statsmodels(target, repair):
    X, y = np.c_[np.ones(6), range(6)], [101.0, 99, 102, 98, 100, 101]
    result, truth = target.run(fit, X, y, intercept=False, repair=repair), ols(X, y, False)
    assert_allclose([result.r2, result.adj_r2], [truth.rsquared, truth.rsquared_adj], rtol=1e-7)


@pytest.mark.parametrize("n_features", [1, 130])
@pytest.mark.parametrize(
    "options", [None, {}, {"lr": 1e-3, "epochs": 3}, {"lr": 1e-3, "epochs": 3, "standardize": False}]
)
def test_r2_of_iterative_fits_with_a_column_of_ones(compiled_target, rng, n_features, options):
    X, y = np.ones((2, 400, n_features + 1)), 5 + rng.normal(size=400)
    X[..., 1:], X[1, :, 0] = rng.normal(size=(400, n_features)), rng.normal(size=400)
    result = compiled_target.run(
        fit_gd if options is None else fit_sgd, X, y, intercept=False, **options or {}
    )
    assert_allclose(result.r2, 1 - result.rss / [400 * y.var(), y @ y])


def test_an_r2_whose_digits_are_gone_is_nan(target, rng):
    X, y = np.c_[np.ones(30), rng.normal(size=30)], 1e8 + rng.normal(size=30)
    assert np.isnan(target.run(fit, X, y, intercept=False, repair=False).r2)
    assert_allclose(target.run(fit, X, y, intercept=False).r2, fit(X[:, 1], y).r2, rtol=1e-4)


def test_asking_for_errors_never_costs_the_coefficients(target):
    x = np.arange(100.0)
    y = 3 + 2 * x + np.array([[0.3], [1e-9], [0]]) * (-1) ** x
    for result in (
        Moments.of(x, y, device=target.device).fit(cov="classical"),
        target.run(fit, x, y, cov="classical", repair=False),
    ):
        assert result.ok.all()
        assert_allclose(result.params, [least_squares(x, row)[0] for row in y], rtol=1e-11)
        assert_allclose(result.stderr[0], ols(x, y[0]).bse, rtol=1e-8)
        assert_allclose(result.r2[1:], 1)
        for lost in (result.rss, result.sigma, result.stderr, result.pvalue):
            assert np.isnan(lost[1:]).all()


@pytest.mark.parametrize("cov", ["classical", "HC1", "rolling", "shared"])
@pytest.mark.parametrize("level", [0, 1e6])
def test_rounding_is_never_significant(compiled_target, rng, cov, level):
    X = level + rng.normal(size=(1 if cov == "shared" else 300, 50, 2))
    y = 1 + rng.uniform(1, 3, (3000 if cov == "shared" else 300, 1)) * X[..., 0]
    if cov == "rolling":
        result = compiled_target.run(fit_rolling, X, y, window=30, cov="classical")[:, 29:]
    else:
        result = compiled_target.run(fit, X, y, cov=cov.replace("shared", "classical"))
    assert result.ok.all() and np.isnan(result.coef_pvalue[..., 1]).all()
    assert np.isnan(result.tvalue[..., 2]).all() and (result.coef_pvalue[..., 0] < 1e-100).all()


def test_rounding_is_judged_for_each_parameter(target, rng):
    x = np.arange(40) % 2.0
    y = x * (1 + rng.normal(size=40))
    assert np.isnan(target.run(fit, x[::-1], y[::-1], cov="HC0").pvalue).tolist() == [True, False]
    assert np.isnan(target.run(fit, x, np.full(40, 0.1), cov="classical").pvalue).tolist() == [False, True]
    rolling = target.run(fit_rolling, np.c_[y, x], 1 + 3 * y, cov="classical")
    assert np.isnan(rolling.pvalue[-1]).tolist() == [False, False, True]


@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_sigma_outlasts_rss(target, rng, unit):
    X, y = noisy_problems(rng, (12,), 1)
    for function in (fit, fit_rolling):
        assert_allclose(target.run(function, X, y * unit).sigma / unit, function(X, y).sigma)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gives_the_fit_of_its_float32(compiled_target, rng, dtype):

    hidden = rng.normal(size=(1, 1500, 24)) @ rng.normal(size=(24, 128)) + 0.2 * rng.normal(size=(1500, 128))
    X = compiled_target.tensor(np.maximum(hidden + 5, 0)).to(getattr(torch, dtype))
    y = compiled_target.tensor(rng.normal(size=(1, 1500)), torch.float32)
    for function in (
        fit,
        lambda X, y: Moments.of(X, y).fit(),
        lambda X, y: fit_rolling(X[..., :9], y)[:, -1],
    ):
        result = function(X, y)
        assert result.ok.all()
        assert_array_equal(result.params.cpu(), function(X.float(), y).params.cpu())


@pytest.mark.parametrize("n_others", [0, 1])
@pytest.mark.parametrize("layout", ["dense", "shared", "rolling"])
def test_a_ridge_shares_equally_between_equal_columns(target, rng, always_shared, n_others, layout):
    t, other = 1.7e9 + 86400 * np.arange(40.0), rng.normal(size=(40, n_others))
    y = (t - t[0]) / 86400e3 + other.sum(1) + rng.normal(size=40)
    X, ridges = np.c_[t, other, t], [1.0] * 2 if layout == "shared" else 10.0 ** np.arange(-3, 12)
    result = target.run(fit_rolling if layout == "rolling" else fit, X, [y] * len(ridges), ridge=ridges)
    result = result[:, -1] if layout == "rolling" else result
    merged = [least_squares(np.c_[np.sqrt(2) * (t - t[0]), other], y, ridge=ridge)[0][1] for ridge in ridges]
    assert result.ok.all()
    assert_allclose(result.coef[:, [0, -1]].T, [merged / np.sqrt(2)] * 2, rtol=1e-5)


def test_min_norm_beside_timestamps(target, rng):
    t, other = 1.7e9 + 86400 * np.arange(120.0), rng.normal(size=120)
    y = (t - t[0]) / 86400e3 + other + rng.normal(size=120)
    result, truth = (
        target.run(fit, np.c_[other, t, t], y, singular="min_norm"),
        least_squares(np.c_[other, t], y)[0],
    )
    assert result.status == Status.RANK_DEFICIENT
    assert_allclose(result.coef, [truth[1], truth[2] / 2, truth[2] / 2], rtol=1e-9)


def test_values_that_vanish_under_their_weights_get_a_status(target, rng):
    X, y = noisy_problems(rng, (12,), 1)
    assert target.run(fit, X, y * 1e-200, weights=1e-300).status == Status.ILL_CONDITIONED
