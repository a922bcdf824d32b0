"""t and F tests, prediction intervals and long tables, against statsmodels and mpmath."""

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from real_data import grunfeld
from reference import noisy_problems
from statsmodels.stats.multitest import multipletests

from gpureg import fit, fit_frame, fit_rolling
from gpureg.results.hypotheses import _log_tail

COVS = {
    "classical": ({}, {}),
    "HC3": ({}, {"cov_type": "HC3"}),
    "HAC": ({"lags": 2}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 2}}),
    "cluster": (
        {"clusters": "block"},
        {"cov_type": "cluster", "cov_kwds": {"groups": np.arange(20) // 3}, "use_t": True},
    ),
}
X_NAMES = ["value", "capital"]


def by_firm(target, cov):
    """Three firms' fit, their frame, and each one's fit by statsmodels."""
    df = grunfeld().query("firm in ['IBM', 'Chrysler', 'Goodyear']")
    df = df.assign(block=(df.year - 1935) // 3)
    result = target.run(fit_frame, df, y="invest", x=X_NAMES, by="firm", cov=cov, **COVS[cov][0])
    truths = [
        sm.OLS(own.invest, sm.add_constant(own[X_NAMES])).fit(**COVS[cov][1]) for _, own in df.groupby("firm")
    ]
    return result, df, truths


@pytest.mark.parametrize("cov", COVS)
def test_t_tests(target, cov):
    result, _, truths = by_firm(target, cov)
    test = result.t_test({"value": 1, "capital": -2}, value=0.1)
    for k, truth in enumerate(truths):
        expected = truth.t_test(([0, 1, -2], 0.1))
        found = [own[k] for own in test[:4]]
        assert_allclose(
            found,
            [own.item() for own in (expected.effect, expected.sd, expected.tvalue, expected.pvalue)],
            1e-8,
        )
    for same in ([0, 1, -2], pd.Series({"capital": -2, "value": 1}), np.tile([0, 1, -2], (3, 1))):
        assert_allclose(result.t_test(same, 0.1), test)
    assert_allclose(result.t_test(np.eye(3)[:, None]).pvalue, result.pvalue.T)


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize("q", [1, 2, 3])
def test_f_tests(target, cov, q):
    result, _, truths = by_firm(target, cov)
    R, value = np.array([[0, 1, -1], [1, 50, 0], [0, 0, 3]])[:q], np.array([0, 2, 0.5])[:q]
    test = result.f_test(R, value)
    for k, truth in enumerate(truths):
        expected = truth.f_test((R, value))
        assert_allclose([test.fvalue[k], test.pvalue[k]], [expected.fvalue, expected.pvalue], 1e-7)
        assert (test.df_num, test.df_denom[k]) == (expected.df_num, expected.df_denom)


def test_the_f_test_of_longleys_slopes(target):
    data = sm.datasets.longley.load_pandas()
    result = target.run(fit, data.exog, data.endog, cov="classical")
    assert_allclose(result.f_test(np.eye(7)[1:]).fvalue, 330.285339234588, 1e-10)  # certified by NIST


def test_restrictions_that_follow_from_others_are_dropped(compiled_target):
    result, _, _ = by_firm(compiled_target, "classical")
    test = result.f_test([[0, 1, 0], [0, 0, 1], [0, 1, 1]], [1, 2, 3])
    assert test.df_num == 2
    assert_allclose(test.fvalue, result.f_test(X_NAMES, [1, 2]).fvalue)
    with pytest.raises(ValueError, match="contradict"):
        result.f_test([[0, 1, 0], [0, 2, 0]], [1, 1])


@pytest.mark.parametrize("q", [1, 2, 5, 40, 301])
def test_the_tail_of_f(compiled_target, q):
    f, freedom = np.meshgrid([1e-3, 0.9, 3.0, 400.0], [1.0, 7.5, 300.0, 5000.0])
    found = _log_tail(compiled_target.tensor(f * q), q, compiled_target.tensor(freedom)).cpu().numpy()
    with mpmath.workdps(40):
        for one, v, own in zip(f.flat, freedom.flat, found.flat, strict=True):
            tail = mpmath.betainc(
                v / 2, q / 2, 0, mpmath.mpf(v) / (v + q * mpmath.mpf(one)), regularized=True
            )
            assert own == pytest.approx(float(mpmath.log(tail)), rel=1e-11, abs=1e-11)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_only_tests_that_involve_a_dropped_column_are_nan(target, rng, cov):
    X, y = noisy_problems(rng, (3, 15), 3)
    X[0, :, 1], y[1] = 2 * X[0, :, 0], np.nan
    result, clean = target.run(fit, X, y, cov=cov), fit(X[0][:, [0, 2]], y[0], cov=cov)
    assert np.isnan(result.t_test({"x0": 1, "x1": 1}).pvalue).tolist() == [True, True, False]
    assert np.isnan(result.f_test(["x1", "x2"]).pvalue).tolist() == [True, True, False]
    assert_allclose(result.t_test({"x0": 1, "x2": 1}).tvalue[0], clean.t_test([0, 1, 1]).tvalue)
    assert_allclose(result.f_test(["x0", "x2"]).pvalue[0], clean.f_test(["x0", "x1"]).pvalue)
    interval = np.array(result.predict_interval(X))
    assert_allclose(interval[:, 0], clean.predict_interval(X[0][:, [0, 2]]))
    assert np.isnan(interval[:, 1]).all()


def test_tests_that_mean_nothing_are_nan(target, rng):
    X, y = noisy_problems(rng, (12,), 3)
    assert np.isnan(
        target.run(fit, X, y, cov="cluster", clusters=np.arange(12) % 3).f_test(np.eye(4)[1:]).fvalue
    )
    exact = target.run(fit, X, X[:, 0] * 0.3 + 0.1, cov="classical")
    assert np.isnan(exact.f_test(["x1", "x2"]).pvalue) and exact.f_test(["x0", "x1"]).pvalue < 1e-50
    saturated = target.run(fit, X[:4], y[:4], cov="classical")
    assert np.isnan(
        [saturated.f_test(["x0"]).pvalue, *saturated.predict_interval(X, kind="confidence").low]
    ).all()


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize(("kind", "prefix"), [("prediction", "obs"), ("confidence", "mean")])
def test_intervals(target, cov, kind, prefix):
    result, df, truths = by_firm(target, cov)
    new = df.sample(12, random_state=0).assign(value=lambda own: own.value * 1.5)
    found = result.predict_interval(new, 0.9, kind)
    assert found.index.equals(new.index) and list(found) == ["mean", "low", "high"]
    for truth, (_, own) in zip(truths, new.groupby("firm"), strict=True):
        prediction = truth.get_prediction(sm.add_constant(own[X_NAMES], has_constant="add"))
        if cov == "cluster":  # statsmodels takes G - 1 for `conf_int`, but not here
            prediction.dist_args = (truth.df_resid_inference,)
        table = prediction.summary_frame(0.1)
        assert_allclose(
            found.loc[own.index], table[["mean", f"{prefix}_ci_lower", f"{prefix}_ci_upper"]], 1e-8
        )
    assert result.predict_interval(new.assign(firm="Acme")).isna().all(axis=None)


@pytest.mark.parametrize("intercept", [True, False])
def test_intervals_of_tensors(target, rng, intercept):
    X, y = noisy_problems(rng, (2, 15), 2)
    result = target.run(fit, target.tensor(X), target.tensor(y), cov="classical", intercept=intercept)
    found = result.predict_interval(target.tensor(X[0]), axis=0)
    assert found.low.device == target.device and result.t_test({"x0": 1}).pvalue.device == target.device
    fitted, new = (sm.add_constant(own) if intercept else own for own in (X[1], X[0]))
    expected = sm.OLS(y[1], fitted).fit().get_prediction(new).conf_int(obs=True)
    assert_allclose(torch.stack(found[1:], -1)[:, 1].cpu(), expected)


def test_intervals_about_large_integers(compiled_target, rng):
    x, y = np.arange(20), rng.normal(size=20)
    shifted = compiled_target.run(fit, x + 2**60, y, cov="HC0").predict_interval(x + 2**60 + 5)
    assert_allclose(shifted, fit(x, y, cov="HC0").predict_interval(x + 5), 1e-9)


def test_intervals_of_a_rolling_fit(compiled_target, rng):
    X, y = noisy_problems(rng, (30,), 2)
    result = compiled_target.run(fit_rolling, X, y, window=10, cov="classical")
    found, window = np.array(result.predict_interval(X, lag=1)), fit(X[10:20], y[10:20], cov="classical")
    assert np.isnan(found[:, :10]).all()
    assert_allclose(found[:, 20:21], window.predict_interval(X[20:21]))
    assert_allclose(result.f_test(["x0", "x1"]).pvalue[19], window.f_test(["x0", "x1"]).pvalue)


@pytest.mark.parametrize("adjust", ["fdr_bh", "bonferroni"])
def test_adjusted_pvalues(compiled_target, rng, adjust):
    X, y = rng.normal(size=(60, 12, 2)), rng.normal(size=(60, 12))
    y[:20] += X[:20, :, 0]
    y[3], X[5, :, 1], X[7], y[7] = np.nan, 0, X[8], y[8]
    table = compiled_target.run(fit, X, y, cov="classical").tidy(adjust=adjust)
    assert table.axis_0.tolist() == np.repeat(range(60), 3).tolist()
    assert table.pvalue_adjusted.isna().equals(table.pvalue.isna())
    for _, own in table.dropna().groupby("term"):
        assert_allclose(own.pvalue_adjusted, multipletests(own.pvalue, method=adjust)[1])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_tidy(convert):
    df = grunfeld()
    table = fit_frame(convert(df), y="invest", x=X_NAMES, by="firm", cov="classical").tidy(0.9)
    assert type(table) is type(convert(df))
    table = (table if isinstance(table, pd.DataFrame) else table.to_pandas()).set_index(["firm", "term"])
    assert list(table) == ["estimate", "stderr", "tvalue", "pvalue", "conf_low", "conf_high"]
    own = df[df.firm == "IBM"]
    truth = sm.OLS(own.invest, sm.add_constant(own[X_NAMES])).fit()
    assert table.loc["IBM"].index.tolist() == ["intercept", *X_NAMES]
    assert_allclose(
        table.loc["IBM"], np.c_[truth.params, truth.bse, truth.tvalues, truth.pvalues, truth.conf_int(0.1)]
    )


def test_tidy_names_every_problem(rng):
    X, y = noisy_problems(rng, (2, 3, 6), 1)
    assert list(fit(X, y).tidy()) == ["axis_0", "axis_1", "term", "estimate"]
    assert list(fit(X[0, 0], y[0, 0]).tidy()) == ["term", "estimate"]
    assert len(fit(X[:0], y[:0], cov="HC0").tidy(adjust="fdr_bh")) == 0
    df = grunfeld().set_index("year")
    table = fit_frame(df, y="invest", x="value", by="firm", method="rolling", window=5).tidy()
    assert list(table) == ["axis_0", "firm", "term", "estimate"] and table.index.equals(df.index.repeat(2))


def test_a_key_may_have_the_name_of_a_further_result():
    table = fit_frame(
        grunfeld().rename(columns={"firm": "sigma"}), y="invest", x="value", by="sigma"
    ).to_frame()
    assert table.sigma[0] == "American Steel" and table.df_resid[0] == 18


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.t_test([1, 0]), "one entry for each of the 3 parameters"),
        (lambda fit: fit.t_test({"valeu": 1}), "Did you mean 'value'"),
        (lambda fit: fit.t_test(np.ones((2, 3))), "use f_test"),
        (lambda fit: fit.t_test("value", [1, 2]), "value has shape"),
        (lambda fit: fit.f_test([[0, np.nan, 1]]), "finite"),
        (lambda fit: fit.f_test(np.zeros((1, 3))), "not zero"),
        (lambda fit: fit.tidy(adjust="holm"), "adjust must be one of"),
        (lambda fit: fit.predict_interval(grunfeld(), kind="mean"), "kind must be one of"),
        (lambda fit: fit.predict_interval(grunfeld(), 95), "level must be"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call(fit_frame(grunfeld(), y="invest", x=X_NAMES, by="firm", cov="classical"))
    with pytest.raises(ValueError, match=r"cov=|must be"):
        call(fit_frame(grunfeld(), y="invest", x=X_NAMES, by="firm"))


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize("offset", [1e4, 1e6, 1e7, 1e8, 1.7e9])
def test_a_variance_that_cancels_is_nan_and_never_wrong(rng, cov, offset):
    x, y = rng.normal(size=(2, 30, 120))

    def widths(shift):
        result = fit(x[..., None] + shift, y, cov=cov)
        mean, _, high = result.predict_interval([shift + 1], kind="confidence")
        row = [1, shift + 1]
        return np.array([(high - mean)[:, 0], result.t_test(row).stderr, result.f_test([row]).fvalue])

    far, near = widths(offset), widths(0.0)
    known = ~np.isnan(far)
    assert_allclose(far[known], near[known], 1e-3)
    assert known.all() or (cov == "HC1" and offset > 1e4)
