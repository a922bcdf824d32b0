"""Logistic and Poisson fits, against statsmodels, scikit-learn and a linear programme."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose
from real_data import flights
from scipy.optimize import linprog
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import gpureg
from examples.flights import load_flights
from gpureg import Status, fit, fit_frame, fit_glm, fit_xarray
from gpureg.core.backends import kernels_for

FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}


def outcomes(rng, family, shape, d):
    X = rng.normal(size=(*shape, d))
    eta = 0.3 + X @ rng.normal(0, 0.6, d)
    return X, (rng.binomial(3, expit(eta)) / 3 if family == "binomial" else rng.poisson(np.exp(eta)) * 1.0)


def is_separated(X, y, family):
    """Whether some direction lowers the loss of one row for ever, and raises that of none."""
    design = sm.add_constant(X, has_constant="add")
    signs = np.where(y == 0, -1.0, (y == 1) * (family == "binomial"))
    moves = design * signs[:, None]
    found = linprog(
        -moves.sum(0), -moves, np.zeros(len(y)), design * (signs == 0)[:, None], np.zeros(len(y)), (-1, 1)
    )
    return found.fun < -1e-7


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("cov", "intercept"), [("classical", True), ("classical", False), ("HC0", True), ("cluster", True)]
)
def test_dense_with_weights_and_gaps(target, rng, family, cov, intercept):
    X, y = outcomes(rng, family, (2, 40), 2)
    weights, exposure, labels = rng.uniform(1, 4, y.shape), rng.uniform(0.5, 2, 40), np.arange(40) % 7
    y[0, 0], X[1, 5, 1], weights[1, 8], exposure[3] = np.nan, np.nan, 0, np.nan
    own = {"exposure": exposure} if family == "poisson" else {}
    options = {"intercept": intercept, "clusters": labels if cov == "cluster" else None}
    result = target.run(fit_glm, X, y, family=family, weights=weights, cov=cov, **own, **options)
    for k in range(2):
        used = ~np.isnan(y[k] + X[k].sum(1) + (exposure if own else 0)) & (weights[k] > 0)
        design, rest = sm.add_constant(X[k])[used, 1 - intercept :], {key: e[used] for key, e in own.items()}
        errors = (
            {}
            if cov == "classical"
            else {"cov_type": cov, "cov_kwds": {"groups": labels[used]} if cov == "cluster" else {}}
        )
        truth = sm.GLM(y[k, used], design, FAMILIES[family], var_weights=weights[k, used], **rest).fit(
            tol=1e-14, **errors
        )
        found = result[k]
        assert_allclose(
            [found.params, found.stderr, found.pvalue], [truth.params, truth.bse, truth.pvalues], 1e-6
        )
        assert_allclose([found.deviance, found.n_obs, found.sigma], [truth.deviance, truth.nobs, 1], 1e-9)
        assert_allclose(found.conf_int(), truth.conf_int(), 1e-6)
        own_test, true_test = found.f_test(["x0", "x1"]), truth.f_test(np.eye(2 + intercept)[-2:])
        assert_allclose([own_test.fvalue, own_test.pvalue], [true_test.fvalue, true_test.pvalue], 1e-6)
        assert_allclose(found.residuals(X[k], y[k], **own)[used], truth.resid_response, atol=1e-7)
        interval = found.predict_interval(X[k, used], kind="confidence", **rest)
        assert_allclose(np.transpose(interval[1:]), truth.get_prediction(design, **rest).conf_int(), 1e-6)
        if intercept:
            assert found.r2 == pytest.approx(1 - truth.deviance / truth.null_deviance, 1e-5)


def test_late_flights_on_every_route(compiled_target):
    df = load_flights(["origin", "dest", "arr_delay", "dep_delay", "hour"]).dropna()
    df["late"], x = df.arr_delay > 15, ["dep_delay", "hour"]
    result = compiled_target.run(
        fit_frame, df, y="late", x=x, by=["origin", "dest"], method="glm", family="binomial", cov="classical"
    )
    assert len(result) > 220 and (result.status == Status.SEPARATED).sum() > 5
    for own, (_, rows) in zip(result, df.groupby(["origin", "dest"]), strict=True):
        X, y = rows[x].to_numpy(float), rows.late.to_numpy(float)
        if len(y) < 3:
            assert own.status == Status.TOO_FEW_ROWS
        elif len(y) < 2000 and is_separated(X, y, "binomial"):
            assert own.status == Status.SEPARATED and np.isnan(own.params).all()
        else:
            kept = ~np.isnan(fit(X, y).params)
            truth = sm.GLM(y, sm.add_constant(X, has_constant="add")[:, kept], FAMILIES["binomial"]).fit(
                tol=1e-13
            )
            assert own.status == (Status.OK if kept.all() else Status.RANK_DEFICIENT)
            assert_allclose([own.params[kept], own.stderr[kept]], [truth.params, truth.bse], 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_separation_is_that_of_a_linear_programme(target, rng, family):
    count = 12 if target.name == "interpreter" else 600
    X = np.concatenate([rng.normal(size=(count, 10, 1)), rng.integers(0, 2, (count, 10, 1))], 2)
    X[:, :2, 1] = 0, 1
    y = rng.poisson(np.exp(X[..., 0] - 1)).clip(max=1 if family == "binomial" else 99) * 1.0
    result = target.run(fit_glm, X * [1e3, 1] + [1e6, 0], y, family=family)
    expected = np.array([is_separated(X[k], y[k], family) for k in range(count)])
    assert 0 < expected.sum() < count and result.status.tolist() == (expected * Status.SEPARATED).tolist()
    assert "SEPARATED: no finite optimum" in result.summary() and np.isnan(result.predict(X)[expected]).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_raw_and_collinear_features(target, rng, family):
    X, y = outcomes(rng, family, (40,), 1)
    t = np.round(X[:, 0] * 8)
    expected = fit_glm(np.c_[t, t**2], y, family=family, cov="classical")
    raw = np.c_[t + 2000, np.full(40, 3), (t + 2000) ** 2, 2 * t]
    result = target.run(fit_glm, raw, y, family=family, cov="classical")
    assert result.status == Status.RANK_DEFICIENT and np.isnan(result.params).tolist() == [0, 0, 1, 0, 1]
    assert_allclose([result.params[3], result.stderr[3]], [expected.params[2], expected.stderr[2]], 1e-7)
    assert_allclose(result.predict(raw), expected.predict(np.c_[t, t**2]), 1e-7)
    stamps = t.astype(np.int64) + 2**60
    assert_allclose(
        target.run(fit_glm, stamps, y, family=family).predict(stamps), fit_glm(t, y, family=family).predict(t)
    )


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_the_size_of_counts_and_weights_does_not_matter(compiled_target, rng, size):
    X, y = outcomes(rng, "poisson", (50, 30), 2)
    expected = fit_glm(X, y, family="poisson").coef
    for options in ({"y": y * size}, {"y": y, "weights": size}, {"y": y, "exposure": size}):
        assert_allclose(
            compiled_target.run(fit_glm, X, family="poisson", **options).coef, expected, atol=1e-7
        )


def test_steps_that_overshoot(target, rng):
    x = np.r_[np.linspace(0, 1, 19), 6]
    y = np.round(np.exp(2.5 * x + rng.normal(0, 0.1, 20)))
    result = target.run(fit_glm, x, y, family="poisson", intercept=False)
    assert result.ok and abs(x @ result.residuals(x, y)) < 1e-9 * x @ y
    short = target.run(fit_glm, x, y, family="poisson", intercept=False, max_iter=1)
    assert short.status == Status.NOT_CONVERGED and short.n_iter == 1 and short.deviance > result.deviance


def test_ridge_is_scikit_learns(target, rng):
    X = rng.normal(size=(12, 15))
    y, weights = (X[:, 0] > 0) * 1.0, rng.uniform(0.5, 2, 12)
    truth = LogisticRegression(C=1 / 0.3, tol=1e-12, solver="newton-cholesky").fit(X, y, weights)
    result = target.run(fit_glm, X, np.stack([y, y * 0]), family="binomial", weights=weights, ridge=0.3)
    assert_allclose(result.params[0], [*truth.intercept_, *truth.coef_[0]], atol=1e-7)
    assert result.status.tolist() == [Status.OK, Status.SEPARATED]
    truth = PoissonRegressor(alpha=2 / 12, tol=1e-12, solver="newton-cholesky").fit(X, y)
    assert_allclose(target.run(fit_glm, X, y, family="poisson", ridge=2.0).coef, truth.coef_, atol=1e-7)


@pytest.mark.parametrize("cov", [None, "HC0"])
def test_a_bad_problem_gets_a_status(target, rng, cov):
    X, y = outcomes(rng, "poisson", (6, 12), 1)
    exposure = np.ones(y.shape)
    y[0, 1], y[1, 1], y[2], exposure[3, 0], exposure[4, 0] = -1, np.inf, np.nan, 0, -1
    result = target.run(fit_glm, X, y, family="poisson", exposure=exposure, cov=cov)
    assert (
        result.status.tolist() == [3, 3, Status.TOO_FEW_ROWS, 3, 3, Status.OK]
        and Status(3) == Status.NONFINITE
    )
    assert np.isnan([*result.params[:5].flat, *result.deviance[:5], *result.sigma[:5]]).all()
    assert_allclose(result.params[5], fit_glm(X[5], y[5], family="poisson").params)
    assert target.run(fit_glm, X[5], y[5] + 2, family="binomial", cov=cov).status == Status.NONFINITE
    assert target.run(fit_glm, X[:0], y[:0], family="poisson", cov=cov).shape == (0,)


def test_long_and_wide_problems(compiled_target, rng):
    X, y = outcomes(rng, "binomial", (5000,), 37)
    result = compiled_target.run(
        fit_glm, X.astype(np.float32), y.astype(np.float32), family="binomial", cov="classical"
    )
    truth = sm.GLM(y, sm.add_constant(X), FAMILIES["binomial"]).fit()
    assert_allclose([result.params, result.stderr], [truth.params, truth.bse], atol=1e-5)
    assert result.params.dtype == np.float32


def test_one_long_problem_takes_several_warps(triton_target, rng):
    X, y = outcomes(rng, "binomial", (700,), 2)
    result = triton_target.run(fit_glm, X, y, family="binomial", cov="classical")
    truth = sm.GLM(y, sm.add_constant(X), FAMILIES["binomial"]).fit(tol=1e-14)
    assert_allclose([result.params, result.stderr], [truth.params, truth.bse], 1e-7)


def test_a_formula_with_exposure_saved_and_scored(compiled_target, tmp_path):
    df = flights().assign(late=lambda own: own.arr_delay > 15)
    df = (
        df.groupby(["dest", "origin", "month"], as_index=False)
        .late.agg(["sum", "size"])
        .rename(columns={"sum": "late"})
    )
    formula, options = (
        "late ~ origin + np.log(month)",
        {"cov": "cluster", "clusters": "month", "exposure": "size"},
    )
    compiled_target.run(fit_frame, df, formula, by="dest", method="glm", family="poisson", **options).save(
        tmp_path / "fit"
    )
    result, own = gpureg.load(tmp_path / "fit"), df[df.dest == "ATL"]
    truth = smf.glm(formula, own, family=FAMILIES["poisson"], exposure=own["size"]).fit(
        cov_type="cluster", cov_kwds={"groups": own.month}
    )
    assert_allclose(
        result.tidy().query("dest == 'ATL'")[["estimate", "pvalue"]].T, [truth.params, truth.pvalues], 1e-5
    )
    assert_allclose(result.predict(own), truth.fittedvalues, 1e-6)
    assert_allclose(result.predict(own, exposure=2.0), truth.fittedvalues / own["size"] * 2, 1e-6)
    assert (
        result.to_frame().deviance[0] == pytest.approx(truth.deviance) and result.to_frame().n_iter.max() < 8
    )


def test_cubes_and_dask(rng):
    X, y = outcomes(rng, "poisson", (4, 30), 1)
    exposure = rng.uniform(1, 2, y.shape)
    expected = fit_glm(X[0], y, family="poisson", exposure=exposure, cov="HC0")
    lazy = fit_glm(X[0], da.from_array(y, (2, 10)), family="poisson", exposure=exposure, cov="HC0")
    assert_allclose(lazy.stderr, expected.stderr)
    cube, hours = (xr.DataArray(own.T, {"t": X[0, :, 0]}, ("t", "site")) for own in (y, exposure))
    result = fit_xarray(
        cube.chunk(site=2), dim="t", method="glm", family="poisson", exposure=hours, keep="fitted"
    )
    assert_allclose(result.fitted, expected.predict(X[0], exposure=exposure.T, axis=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "gamma"}, "family must be one of"),
        ({"family": "binomial", "exposure": 1}, "exposure applies only to family='poisson'"),
        ({"family": "poisson", "exposure": [1, 2]}, r"exposure has shape \(2,\)"),
        ({"family": "poisson", "exposure": pd.Series([1, 2, 3], [2, 1, 0])}, "exposure"),
        ({"family": "poisson", "cov": "HC3"}, "cov must be one of"),
        ({"family": "poisson", "cov": "HC0", "ridge": 1}, "cov is not defined for a ridge fit"),
        ({"family": "poisson", "max_iter": 0}, "at least 1"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises(ValueError, match=message):
        fit_glm([0, 1, 2], pd.Series([1, 0, 1]), **options)


def test_what_a_likelihood_does_not_predict():
    result = fit_glm([0, 1, 2], [1, 0, 1], family="binomial", cov="classical")
    with pytest.raises(ValueError, match="kind='confidence'"):
        result.predict_interval([1])
    with pytest.raises(ValueError, match="exposure applies only"):
        result.predict([1], exposure=[2])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_a_row_far_out_on_its_own_side_changes_nothing(target, rng, family, ridge):
    n, sizes = (30, [1e10]) if target.name == "interpreter" else (200, [1e3, 1e7, 999999999, 1e12, 9.97e36])
    X = np.tile(rng.normal(size=(n, 2)), (len(sizes), 1, 1))
    y, X[:, 0, 0] = np.r_[0, rng.random(n - 1) < expit(-X[0, 1:, 0])], sizes
    options = {"family": family, "ridge": ridge, "cov": None if ridge else "classical"}
    result, expected = target.run(fit_glm, X, y, **options), fit_glm(X[0, 1:], y[1:], **options)
    assert result.ok.all() and (result.n_obs == n).all()
    assert_allclose(result.params / expected.params, 1, 1e-6)
    assert_allclose(result.deviance, expected.deviance)
    if not ridge:
        assert_allclose(result.stderr / expected.stderr, 1, 1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_far_out_on_the_wrong_side_pins_its_feature(compiled_target, rng, family):
    X = np.tile(rng.normal(size=(200, 2)), (3, 1, 1))
    y, X[:, 0, 0] = np.r_[0, rng.random(199) < expit(X[0, 1:, 0])], [1e9, 1e12, 1e30]
    result, expected = (
        compiled_target.run(fit_glm, X, y, family=family),
        fit_glm(X[0, 1:, 1], y[1:], family=family),
    )
    assert result.ok[:2].all() and result.status[2] in (Status.OK, Status.ILL_CONDITIONED)
    assert_allclose(result.params[result.ok][:, [0, 2]] / expected.params, 1, 1e-5)
    # Its pull on the feature balances that of all the others.
    pull = (y[1:] - expected.predict(X[0, 1:, 1])) @ X[0, 1:, 0]
    assert_allclose(result.predict(X)[:2, 0] * X[:2, 0, 0], pull, 1e-4)


def test_a_row_far_out_hides_no_separation(compiled_target, rng):
    X, y = outcomes(rng, "poisson", (4, 40), 2)
    X[:, 0, 0], X[..., 1], y[:, 0], y[:, -3:] = [1e9, -1e9, 1e12, 0], np.arange(40) >= 37, 0, 0
    groups = np.repeat(range(4), 40)
    result = compiled_target.run(
        fit_glm, X.reshape(-1, 2), y.ravel(), groups=groups, family="poisson", exposure=2
    )
    assert (result.status == Status.SEPARATED).all() and np.isnan(result.sigma).all()


def test_weights_of_very_different_sizes(compiled_target, rng):
    X, y = outcomes(rng, "binomial", (300, 40), 2)
    y, weights = y.round(), np.exp(rng.normal(0, 6, y.shape))
    result = compiled_target.run(fit_glm, X, y, family="binomial", weights=weights)
    pulls = (weights * result.residuals(X, y))[..., None] * X
    assert result.ok.all() and (abs(pulls.sum(1)) < 1e-6 * abs(pulls).sum(1)).all()


@pytest.mark.parametrize("exposure", [None, [1e9, 1e9, 1, 1, 1, 1, 1]])
def test_zeros_beside_huge_counts_are_no_separation(target, exposure):
    X, y = [[0, 0], [0, 0], [1, -1], [1, 1], [1, 0], [1, 0], [1, 0]], [1e9, 1e9, 0, 0, 1, 2, 1]
    result = target.run(fit_glm, X, y, family="poisson", exposure=exposure)
    assert result.ok
    assert_allclose(result.predict(X, exposure=exposure), [1e9] * 2 + [0.8] * 5, 1e-6)


@pytest.mark.parametrize("options", [{"family": "poisson"}, {"family": "binomial"}, {}])
def test_a_constant_y_has_no_r2(compiled_target, rng, options):
    X, y = rng.normal(size=(200, 30, 2)), rng.uniform(size=(200, 1)).repeat(30, 1)
    result = compiled_target.run(fit_glm if options else gpureg.fit_robust, X, y, **options)
    assert result.ok.all() and np.isnan(result.r2).all()


def test_a_rare_outcome_with_a_strong_indicator(target):
    result = target.run(fit_glm, [0, 1], [1e-7, 0.5], family="binomial", weights=[1e8, 20])
    assert result.ok and result.n_iter < 10
    assert_allclose(result.predict([0, 1]), [1e-7, 0.5])


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (fit_glm, {"family": "poisson", "exposure": 2.0, "ridge": 3.0}),
        (gpureg.fit_robust, {"cov": "classical"}),
    ],
)
def test_rows_too_many_to_copy_are_read_for_each_pass(target, rng, monkeypatch, function, options):
    X, y = outcomes(rng, "poisson", (1100,), 9)
    y[[5, 1030]], options = np.nan, options | {"max_iter": 1 if target.name == "interpreter" else 100}
    expected = function(X, y, **options)
    monkeypatch.setattr(kernels_for(target.device).reweighted, "_COPIED_BYTES", 0)
    result = target.run(function, X, y, **options)
    assert_allclose(
        [*result.params, result.rss, result.sigma], [*expected.params, expected.rss, expected.sigma], 1e-9
    )


@pytest.mark.parametrize("split", ["shuffled", "indexed"])
@pytest.mark.parametrize(
    "options",
    [
        {
            "y": "late",
            "method": "glm",
            "family": "poisson",
            "exposure": "hour",
            "cov": "cluster",
            "clusters": "month",
        },
        {"y": "arr_delay", "method": "robust", "cov": "classical"},
        {"y": "arr_delay", "method": "cv", "ridge": [1e2, 1e4, 1e6]},
    ],
)
def test_a_dask_frame(split, options):
    df, keys = (
        flights().assign(late=lambda own: own.arr_delay > 15),
        {"x": "dep_delay", "by": ["origin", "dest"]},
    )
    df = (
        df.set_index("dest").sort_index(kind="stable")
        if split == "indexed"
        else df.assign(origin=df.origin.where(df.hour > 6))
    )
    result, expected = (
        fit_frame(own, **keys, **options) for own in (dd.from_pandas(df, 5), df.reset_index())
    )
    pd.testing.assert_frame_equal(result.to_frame(), expected.to_frame(), check_dtype=False)
    assert_allclose(result.predict(df.reset_index()), expected.predict(df.reset_index()))
    assert str(result) == str(expected)
    with pytest.raises(TypeError, match="series indexed by the keys"):
        fit_frame(
            dd.from_pandas(df, 5), **keys, **options, **{"sum_to" if "ridge" in options else "ridge": [1, 2]}
        )
    with pytest.raises(ValueError, match="of all its rows"):
        fit_frame(dd.from_pandas(df, 5), x="dep_delay", **options)


@pytest.mark.parametrize("light", [1e-6, 1e-10, 1e-13])
def test_light_rows_hold_back_heavy_ones(compiled_target, light):
    x, y, weights = [-1, 1, -1, 1], [0, 1, 1, 0], [1, 1, light, light]
    result = compiled_target.run(fit_glm, x, y, family="binomial", weights=weights)
    assert result.ok
    assert_allclose(result.coef, -np.log(light), 1e-5)
