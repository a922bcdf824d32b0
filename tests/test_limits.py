"""The lasso, bounds and a fixed sum: against scikit-learn and SciPy, and by their optimality conditions."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from real_data import flights
from reference import noisy_problems
from scipy.optimize import lsq_linear, nnls
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet

from gpureg import Moments, Status, fit, fit_frame, fit_xarray
from gpureg.core.backends import kernels_for
from gpureg.kernels.math import pivoting


def spectra(n_bands, n_members, width):
    """Overlapping bell curves, which are as nearly collinear as `width` makes them."""
    return np.exp(-(((np.linspace(0, 1, n_bands)[:, None] - np.linspace(0, 1, n_members)) / width) ** 2))


def violation(
    X, y, params, weights=1.0, ridge=0.0, lasso=0.0, bounds=(None, None), sum_to=None, intercept=True
):
    """The most that any allowed move lowers the objective, over the largest that its slope could be."""
    w = np.broadcast_to(weights, y.shape) * ~np.isnan(y)
    X, y, w = X[w > 0].astype(float), y[w > 0].astype(float), w[w > 0]
    coef, low, high = (
        params[int(intercept) :],
        *(np.inf * s if b is None else b for s, b in zip((-1, 1), bounds, strict=True)),
    )
    assert (coef >= low).all() and (coef <= high).all()
    if intercept:
        assert params[0] == pytest.approx(
            np.average(y - X @ coef, weights=w), abs=1e-9 * abs(X * coef).max() + 1e-9
        )
        X, y = X - np.average(X, 0, w), y - np.average(y, weights=w)
    residuals, penalty = y - X @ coef, lasso * w.sum()
    slope = ridge * coef - X.T @ (w * residuals)
    scale = (
        np.sqrt(w @ X**2 + ridge) * (np.sqrt(w @ y**2) + np.sqrt(w @ residuals**2 + ridge * coef @ coef))
        + 1e-300
    )
    up = np.where(coef < high, -slope - np.where(coef < 0, -penalty, penalty), -np.inf)
    down = np.where(coef > low, slope + np.where(coef > 0, penalty, -penalty), -np.inf)
    if sum_to is None:
        return (np.maximum(up, down) / scale).max()
    assert coef.sum() == pytest.approx(sum_to, abs=1e-11 * (1 + abs(coef).sum()))
    return ((up[:, None] + down) / (scale[:, None] + scale)).max()  # one rises as another falls


def random_case(rng, widest):
    d, n = rng.integers(1, widest + 1), rng.integers(2, 4 * widest)
    X = [rng.normal(size=(n, d)), spectra(n, d, rng.uniform(0.1, 0.6)), rng.integers(0, 2, (n, d)) * 1.0][
        rng.integers(3)
    ]
    X = X * 10.0 ** (rng.uniform(-2, 2, d) * rng.integers(2))
    if d > 2 and rng.random() < 0.3:
        X[:, 1], X[:, 2] = X[:, 0], rng.integers(2)
    y = X @ (rng.normal(size=d) * rng.integers(0, 2, d)) + rng.normal(size=n) * 10.0 ** rng.uniform(-4, 0)
    options = {
        "intercept": bool(rng.integers(2)),
        "weights": rng.uniform(0.1, 3, n),
        "ridge": rng.choice([0, 0, 0.1]),
    }
    options["lasso"] = rng.choice([0, 1]) * y.std() * 10.0 ** rng.uniform(-4, 0)
    low = [None, 0.0, rng.uniform(-1, 0.2, d)][rng.integers(3)]
    options["bounds"] = (low if options["lasso"] or low is not None else -5.0, rng.choice([None, 1.5]))
    if rng.random() < 0.4:
        options["sum_to"] = 0.25 * d
    return X, y, options


def test_random_problems_are_optimal(target, rng):
    count, widest = (12, 6) if target.name == "interpreter" else (1500, 20)
    for number in range(count):
        X, y, options = random_case(rng, widest)
        result = target.run(fit, X, y, min_obs=1, **options)
        assert result.ok and violation(X, y, result.params, **options) < 1e-8, number
        assert result.rss == pytest.approx(
            options["weights"] @ result.residuals(X, y) ** 2, rel=1e-6, abs=1e-20
        )


@pytest.mark.parametrize(("lasso", "ridge"), [(0.5, 0.0), (20.0, 0.0), (1.0, 300.0), (1e6, 0.0)])
def test_diabetes(target, lasso, ridge):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    weights = np.linspace(0.5, 2, len(y))
    alpha = lasso + ridge / weights.sum()
    truth = ElasticNet(alpha, l1_ratio=lasso / alpha, tol=1e-15, max_iter=10**6).fit(X, y, weights)
    result = target.run(fit, X, y, lasso=lasso, ridge=ridge, weights=weights)
    assert_allclose(result.params, [truth.intercept_, *truth.coef_], 1e-7)
    assert result.rank == 1 + np.count_nonzero(truth.coef_)
    assert result.r2 == pytest.approx(truth.score(X, y, weights), abs=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unmixing_nearly_collinear_spectra(compiled_target, rng, dtype):
    X = spectra(120, 9, 0.4).astype(dtype)
    y = (rng.dirichlet(np.full(9, 0.3), 300) @ X.T + rng.normal(0, 0.003, (300, 120))).astype(dtype)
    y[5, :9] = np.nan
    result = compiled_target.run(fit, X, y.T, axis=0, bounds=(0, None), intercept=False)
    assert result.ok.all() and result.coef.dtype == dtype and np.linalg.cond(X) > 1e4
    for k in range(0, 300, 5):
        coef, norm = nnls(X[y[k] == y[k]].astype(float), y[k][y[k] == y[k]].astype(float))
        assert_allclose(result.coef[k], coef, atol=1e-6)
        assert (result.coef[k] == 0).tolist() == (coef == 0).tolist() and result.rss[k] == pytest.approx(
            norm**2, 1e-5
        )
    summed = (
        compiled_target.run(fit, X, y, bounds=(0, None), sum_to=1, intercept=False).wide_params.cpu().numpy()
    )
    assert (
        max(violation(X, y[k], summed[k], bounds=(0, None), sum_to=1, intercept=False) for k in range(300))
        < 1e-12
    )


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": (0, None)},
        {"bounds": (0, 0.6), "sum_to": 1},
        {"bounds": (0, 1), "sum_to": 1},
        {"lasso": 1e-3, "bounds": (0.01, 2)},
    ],
)
def test_pivoting_finishes_correlated_problems_as_the_active_set_does(target, rng, monkeypatch, options):
    X, count = spectra(40, 6, 0.4), 20 if target.name == "interpreter" else 1001
    y = rng.dirichlet(np.full(6, 0.1), count) @ X.T + rng.normal(0, 0.01, (count, 40))
    with monkeypatch.context() as patch:
        patch.setattr(f"{kernels_for(target.device).__name__}.limited._by_active_set", None)
        result = target.run(fit, X, y, **options)
    monkeypatch.setattr(pivoting, "WIDEST", 0)
    expected = target.run(fit, X, y[-3:], **options)
    assert (
        result.ok.all() and max(violation(X, y[k], result.params[k], **options) for k in range(count)) < 1e-12
    )
    assert_allclose([*result.params[-3:].T, result.rank[-3:]], [*expected.params.T, expected.rank], 1e-8)


def test_what_pivoting_leaves_is_solved_and_harms_no_other(target, rng):
    X, y = noisy_problems(rng, (35, 12), 3)
    X[[1, 33], :, 2] = X[[1, 33], :, 0]
    for repair in (True, False):
        result = target.run(fit, X, y, bounds=(-9, 9), repair=repair)
        assert result.ok.all() and violation(X[33], y[33], result.params[33], bounds=(-9, 9)) < 1e-12
        assert (result.params[2] == target.run(fit, X[2], y[2], bounds=(-9, 9)).params).all()


def test_moments_are_taken_a_run_at_a_time(triton_target, rng, monkeypatch):
    (X, y), lasso = noisy_problems(rng, (5, 12), 2), np.linspace(0.1, 2, 5)
    expected = fit(X, y, lasso=lasso, ridge=lasso).params
    monkeypatch.setattr("gpureg.kernels.cuda.plan.items_in_scratch", lambda _: 2)
    assert_allclose(triton_target.run(fit, X, y, lasso=lasso, ridge=lasso).params, expected)


def test_absent_parts_of_an_exact_mixture_are_zero(target, rng):
    X, shares = rng.uniform(size=(30, 5)), rng.uniform(size=(20, 5)) * rng.integers(0, 2, (20, 5))
    result = target.run(fit, X, shares @ X.T, bounds=(0, None), intercept=False)
    assert ((result.coef == 0) == (shares == 0)).all()


def test_more_features_than_lanes_or_rows(target, rng):
    X, y = noisy_problems(rng, (2, 8), 40 if target.name == "interpreter" else 300)
    result = target.run(fit, X, y, lasso=[0.05, 0.5])
    assert (
        max(violation(X[k], y[k], result.params[k], lasso=own) for k, own in enumerate([0.05, 0.5])) < 1e-12
    )
    assert result.ok.all() and (result.rank <= 8).all()


def test_limits_for_each_problem(target, rng):
    X, y = noisy_problems(rng, (3, 20), 3)
    low, high = rng.uniform(-1, 0, (3, 3)), [0.5, None, np.inf]
    result = target.run(fit, X, y, bounds=(low, high), intercept=False)
    for k in range(3):
        assert_allclose(result.coef[k], lsq_linear(X[k], y[k], (low[k], [0.5, np.inf, np.inf]), "bvls").x)
    assert_allclose(target.run(fit, X, y, sum_to=[1, 2, 3]).coef.sum(1), [1, 2, 3])
    assert (target.run(fit, X, y, bounds=(0.1, 0.1), sum_to=0.3).coef == 0.1).all()
    assert_allclose(target.run(fit, X, y, bounds=(-1e9, None)).params, fit(X, y).params)


def test_a_bad_problem_gets_a_status(target, rng):
    X, y = noisy_problems(rng, (5, 12), 2)
    y[0, 3], y[1], y[2, 2:], X[3] = np.inf, np.nan, np.nan, X[3] * 1e200
    result = target.run(fit, X, y, bounds=(0, None))
    wanted = [Status.NONFINITE, Status.TOO_FEW_ROWS, Status.TOO_FEW_ROWS, Status.ILL_CONDITIONED, Status.OK]
    assert result.status.tolist() == wanted and np.isnan(result.params[:4]).all()
    assert_allclose(result.params[4], fit(X[4], y[4], bounds=(0, None)).params)
    assert target.run(fit, X, y, lasso=0.1).ok[2] and target.run(fit, X[:0], y[:0], lasso=0.1).shape == (0,)


def test_an_optimum_that_rounding_hides_is_not_ok(compiled_target, rng):
    X, y = noisy_problems(rng, (12,), 2)
    X[:, 1] = X[:, 0] + 1e-7 * y
    result = compiled_target.run(fit, X, y, bounds=(-1e30, None))
    assert result.status == Status.NOT_CONVERGED and "small ridge" in result.summary()


def test_a_wild_light_first_row_and_large_integers(target, rng):
    X, y = noisy_problems(rng, (20,), 2)
    expected, weights = fit(X[1:], y[1:], lasso=0.2).params, np.r_[1e-40, np.ones(19)]
    X[0] = 1e9
    assert_allclose(target.run(fit, X, y, weights=weights, lasso=0.2).params, expected, 1e-9)
    x = np.arange(20)
    assert_allclose(
        target.run(fit, x + 2**60, y + x, lasso=0.2).predict(x + 2**60), fit(x, y + x, lasso=0.2).predict(x)
    )


def test_every_way_to_hold_the_rows(compiled_target):
    df, x = flights(), ["dep_delay", "hour", "month"]
    lasso = pd.Series({"MIA": 0.1, "ATL": 2.0, "DEN": 0.5, "BOS": 0.0})
    options = {"lasso": lasso, "bounds": {"dep_delay": (None, 1.0), "month": (0, None)}}
    result = compiled_target.run(fit_frame, df, y="arr_delay", x=x, by="dest", **options)
    bounds = ([-np.inf, -np.inf, 0], [1, np.inf, np.inf])
    for dest, own in df.groupby("dest"):
        arrays = own[x].to_numpy(), own.arr_delay.to_numpy(), result.group(dest).params
        assert violation(*arrays, lasso=lasso[dest], bounds=bounds) < 1e-12
    moments = sum(Moments.of(part[x], part.arr_delay, groups=part.dest) for part in (df[:999], df[999:]))
    assert_allclose(moments.fit(**options).params, result.params)
    assert_allclose(
        fit_frame(dd.from_pandas(df, 3), y="arr_delay", x=x, by="dest", **options).params, result.params
    )


@pytest.mark.parametrize("chunks", [(2, -1), (4, 10)])
def test_dask_arrays_and_cubes(rng, chunks):
    X, y = noisy_problems(rng, (6, 20), 2)
    options = {"lasso": np.linspace(0, 1, 6), "bounds": (-rng.uniform(size=(6, 2)), None), "sum_to": 1}
    lazy = fit(da.from_array(X, (*chunks, -1)), da.from_array(y, chunks), **options)
    assert_allclose(lazy.params, fit(X, y, **options).params)
    cube = xr.DataArray(y, dims=("site", "t")).chunk(dict(zip(("site", "t"), chunks, strict=True)))
    lasso, x = xr.DataArray(options["lasso"], dims="site"), {"a": X[0, :, 0], "b": X[0, :, 1]}
    result = fit_xarray(cube, x, dim="t", lasso=lasso, bounds={"b": (0, None)})
    assert_allclose(result.coef_b, fit(X[0], y, lasso=options["lasso"], bounds=([None, 0], None)).coef[:, 1])


def test_limits_spare_the_covariates(target, rng):
    (X, y), C = noisy_problems(rng, (2, 20), 3), rng.normal(size=(20, 2))
    basis, options = np.linalg.qr(np.c_[np.ones(20), C])[0], {"lasso": 0.1, "bounds": (0, None), "sum_to": 2}
    rest = np.eye(20) - basis @ basis.T
    expected = fit(rest @ X, y @ rest, intercept=False, **options).coef
    assert_allclose(target.run(fit, X, y, covariates=C, **options).coef, expected, 1e-9)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("layout", ["dense", "shared", "groups"])
@pytest.mark.parametrize("has_sum", [False, True])
def test_gradients(compiled_target, rng, intercept, layout, has_sum):
    X, y = noisy_problems(rng, (2, 9), 5)
    y[0, 2], groups, weights = np.nan, None, rng.uniform(0.5, 2, y.shape)
    if layout == "groups":
        X, y, weights, groups = X.reshape(18, 5), y.ravel(), weights.ravel(), np.arange(18) % 2
    values = [
        X[0] if layout == "shared" else X,
        y,
        weights,
        [0.3, 0.5],
        [0.2, 0.1],
        np.full(5, -0.4),
        0.7,
        0.65,
    ]

    def params(X, y, weights, ridge, lasso, low, high, total):
        limits = {"ridge": ridge, "lasso": lasso, "bounds": (low, high), "sum_to": total if has_sum else None}
        return fit(X, y, weights=weights, groups=groups, intercept=intercept, **limits).params

    assert torch.autograd.gradcheck(params, [compiled_target.tensor(own).requires_grad_() for own in values])


def test_a_failed_problem_has_no_gradient(target, rng):
    X, y = (target.tensor(own) for own in noisy_problems(rng, (2, 9), 2))
    y[0, 0], lasso = torch.inf, target.tensor(0.1).requires_grad_()
    target.run(fit, X.requires_grad_(), y, lasso=lasso).params.nansum().backward()
    assert not X.grad[0].any() and X.grad[1].all() and X.grad.isfinite().all() and lasso.grad.isfinite()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "no number between 1.0 and 0.0"),
        ({"bounds": (np.nan, None)}, "no number between nan"),
        ({"bounds": (0, 0.3), "sum_to": 1}, "add up to between 0.0 and 0.6"),
        ({"bounds": (0, 1, 2)}, "must be a pair"),
        ({"bounds": ([0, 0, 0], None)}, "one for each coefficient"),
        ({"bounds": {"x2": (0, 1)}}, "not a feature"),
        ({"lasso": -1}, "lasso must be at least 0"),
        ({"lasso": [1, 2]}, "one for each problem"),
        ({"lasso": 1, "cov": "HC0"}, "cov is not defined for a fit with lasso"),
        ({"sum_to": 1, "singular": "min_norm"}, "min_norm' is not defined for a fit with sum_to"),
    ],
)
def test_bad_calls(rng, options, message):
    with pytest.raises(ValueError, match=message):
        fit(*noisy_problems(rng, (3, 9), 2), **options)


def test_the_sum_holds_with_columns_of_very_different_sizes(compiled_target, rng):
    X = np.linspace(0, 100, 30)[:, None] ** np.arange(1, 13)
    result = compiled_target.run(fit, X, rng.normal(size=(200, 12)) @ X.T, bounds=(0, None), sum_to=1)
    assert result.ok.mean() > 0.8
    assert_allclose(result.coef[result.ok].sum(1), 1, 1e-11)


def test_a_constant_y_that_is_fitted_exactly_is_ok(compiled_target, rng):
    X = np.eye(3)[rng.integers(0, 3, (100, 40))]
    result = compiled_target.run(fit, X, np.zeros(40), lasso=10 ** rng.uniform(-6, 0, 100), sum_to=1)
    assert result.ok.all()
    assert_allclose(result.coef, 1 / 3)


def test_bounds_may_add_up_to_a_sum_of_zero_but_for_rounding(rng):
    low = [0.1, 0.2, -0.3]
    assert fit(*noisy_problems(rng, (9,), 3), bounds=(low, None), sum_to=0).coef.tolist() == low
