"""Formulas, against formulaic's own matrices and statsmodels."""

import os
import subprocess
import sys

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from real_data import flights

import gpureg
from gpureg import Status, fit_frame


@pytest.fixture
def df(rng):
    columns = {"y": rng.uniform(1, 9, 240), "x": rng.uniform(1, 9, 240), "unit cost": rng.uniform(1, 2, 240)}
    columns |= {"a": rng.choice(list("uvw"), 240), "n": rng.integers(0, 4, 240), "shop": np.arange(240) % 2}
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    "formula",
    [
        "log(y) ~ log(x) + C(n)",
        "y ~ a * x",
        "y ~ 0 + a + C(n)",
        "y ~ a * C(n) + a:x",
        "y ~ a:C(n)",
        "y ~ C(a, contr.sum) + C(n, Treatment(2)) + C(n, contr.poly):x",
        "y ~ C(a, levels=['w', 'v', 'u']) + C(n % 2) + C(x > 5)",
        "I(y / x) ~ center(x) + scale(log(`unit cost`)) + {x ** 2} + I(a == 'u')",
        "y ~ poly(x, 3):a",
        "y ~ bs(x, df=5) + cr(`unit cost`, df=3, constraints='center') + np.sqrt(n) + np.clip(x, 2, 3)",
        "y ~ .",
        "y ~ 1",
    ],
)
def test_the_model_is_formulaics(compiled_target, df, formula, tmp_path):
    y, X = formulaic.model_matrix(formula, df, context={"np": np})
    truth, new = sm.OLS(y, X).fit(), df[:9].assign(x=df.x[:9].clip(3, 7))
    result = compiled_target.run(fit_frame, df, formula, cov="classical")
    assert result.param_names == [name.replace("Intercept", "intercept") for name in X]
    assert_allclose([result.params, result.stderr], [truth.params, truth.bse], 1e-7)
    assert_allclose(result.residuals(df), truth.resid, atol=1e-9)
    assert_allclose(
        result.predict(new), truth.predict(X.model_spec.get_model_matrix(new, context={"np": np}))
    )
    result.save(tmp_path / "fit")
    assert gpureg.load(tmp_path / "fit").predict_interval(new).equals(result.predict_interval(new))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_flights_by_airport(compiled_target, convert):
    df, formula = flights(), "np.log(air_time) ~ origin + C(month) + I(dep_delay > 15)"
    result = compiled_target.run(fit_frame, convert(df), formula, by="dest", cov="HC3")
    for dest, own in df.groupby("dest"):
        truth = smf.ols(formula, own.dropna(subset=["dep_delay"])).fit(cov_type="HC3")
        assert_allclose(
            [result.group(dest).params, result.group(dest).pvalue], [truth.params, truth.pvalues], 1e-6
        )


def test_a_saved_model_scores_in_another_process(df, tmp_path):
    result = fit_frame(df, "log(y) ~ scale(x) * a", by="shop", cov="cluster", clusters="n")
    result.save(tmp_path / "fit")
    df.to_parquet(tmp_path / "new")
    code = "import gpureg, pandas; new = pandas.read_parquet('new')[:5]; "
    code += "gpureg.load('fit').predict_interval(new).to_parquet('out')"
    root = {"PYTHONPATH": gpureg.__path__[0] + "/..", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | root, check=True)
    assert pd.read_parquet(tmp_path / "out").equals(result.predict_interval(df)[:5])


@pytest.mark.parametrize(
    ("formula", "lacking", "known"),
    [
        ("y ~ a * x + n", "a == 'u'", ["n"]),
        ("y ~ a * x", "a == 'v'", ["intercept", "a[T.w]", "x", "a[T.w]:x"]),
        ("y ~ 0 + a + x", "a == 'u'", ["a[v]", "a[w]", "x"]),
        ("y ~ 0 + a + C(n) + x", "n == 0", ["x"]),
        ("y ~ C(a, Sum) + x", "a == 'v'", ["x"]),
        ("y ~ a * C(n > 1)", "a == 'u' and n > 1", ["intercept", "a[T.v]", "a[T.w]"]),
    ],
)
def test_a_group_shows_only_what_its_cells_determine(df, formula, lacking, known):
    absent = df.eval(lacking) & (df.shop == 1)
    result = fit_frame(df[~absent], formula, by="shop")
    shown = result.tidy().query("shop == 1").dropna().set_index("term").estimate
    assert shown.index.tolist() == known and result.status.tolist() == [Status.OK, Status.RANK_DEFICIENT]
    y, X = formulaic.model_matrix(formula, df)
    rows = ~absent & (df.shop == 1)
    truth = pd.Series(
        np.linalg.lstsq(X[rows], y.y[rows])[0], result.param_names
    )  # any solution agrees on these
    assert_allclose(shown, truth[known])
    assert_allclose(result.predict(df)[df.shop == 1], (X @ truth.values).mask(absent)[df.shop == 1])


def test_gaps_and_bad_rows_leave_the_state_alone(df):
    formula, gappy = "y ~ center(log(x)) + I(n > 1) + a", df.astype({"n": float})
    gappy.loc[0, "y"] = gappy.loc[1, "n"] = gappy.loc[2, "a"] = np.nan
    gappy.loc[3, "x"] = -1
    result = fit_frame(gappy, formula, by="shop")
    assert_allclose(result.params, fit_frame(df[4:], formula, by="shop").params)
    assert result.predict(gappy)[:5].isna().tolist() == [False, True, True, True, False]
    assert result.predict(gappy[1:4]).isna().all() and result.predict(gappy[:0]).empty
    gappy.loc[4, "x"] = 0
    assert fit_frame(gappy, formula, by="shop").status.tolist() == [Status.NONFINITE, Status.OK]


def test_dates_and_several_targets(df):
    df["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(df.n, "D")
    result = fit_frame(df, "log(y) + x ~ day + I(day ** 2)", time_unit="D")
    assert_allclose(result.group("log(y)").params, fit_frame(df, "log(y) ~ n + I(n ** 2)").params)
    assert list(result.residuals(df)) == ["log(y)", "x"]
    assert_allclose(fit_frame(df, "y ~ C(day)").predict(df), fit_frame(df, "y ~ C(n)").predict(df))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ I(x - x.mean())", r"cannot hold 'x.mean\(\)'"),
        ("y ~ lag(x)", r"cannot hold 'lag\(x\)'"),
        ("y ~ np.log(x, y)", "cannot hold"),
        ("y ~ log(price)", "no column 'price'"),
        ("y ~ log(a)", r"'log\(a\)' failed"),
        ("y ~ poly(x, n)", "must be written out"),
        ("y ~ x | shop", "Pass groups as by="),
        ("x + a", "must have one ~"),
        ("y ~ (x", "cannot be read"),
        ("y:x ~ a", "must be numbers"),
        ("y ~ I(x & n)", "booleans or whole numbers"),
        ("y ~ I(~n)", "takes booleans"),
        ("y ~ C(a, levels=['u', 'u', 'v'])", "each level once"),
        ("y ~ C(a, levels=3)", "must be a list"),
        ("y ~ C(poly(x, 2))", "C takes one"),
        ("y ~ C(a, Nested)", "no contrast"),
    ],
)
def test_bad_formulas(df, formula, message):
    with pytest.raises(ValueError, match=message):
        fit_frame(df, formula)


def test_a_formula_stands_alone(df):
    with pytest.raises(TypeError, match="either a formula"):
        fit_frame(df, "y ~ x", x="n")
    with pytest.raises(ValueError, match="intercept= contradicts the formula"):
        fit_frame(df, "y ~ x", intercept=False)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (f"I(id - {2**60})", "n"),
        (f"I(id == {2**60 + 1})", "I(n == 1)"),
        ("C(id % 2) + I(id // 2 % 2)", "I(n % 2) + I(n > 1)"),
        ("I((id * id) / 2 ** 120 * x)", "x"),
        ("I(n & 2) + I(n | 2)", "I(2 * (n > 1)) + I(2 + n % 2)"),
        ("I(~odd & (x > 5))", "I((1 - n % 2) * (x > 5))"),
        ("C(np.where(x > 5, 'high', 'low'))", "I(x <= 5)"),
    ],
)
def test_integers_and_bits_are_exact(df, convert, written, meant):
    df = df.assign(id=(df.n + 2**60).astype("Int64").mask(df.index == 7), odd=df.n % 2 == 1)
    df.loc[7, "y"] = np.nan
    assert_allclose(fit_frame(convert(df), f"y ~ {written}").params, fit_frame(df, f"y ~ {meant}").params)


def test_a_row_beyond_a_spline_is_nan(df):
    df.loc[0, ["x", "y"]] = 20, np.nan
    result = fit_frame(df, "y ~ bs(x, df=4)")
    assert_allclose(result.predict(df), [np.nan, *result.predict(df[1:])])
    assert result.predict(df[:1]).isna().all() and result.predict(df[1:]).notna().all()
    assert fit_frame(df, "y ~ bs(x, df=4, extrapolation='clip')").predict(df).notna().all()


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_levels_that_are_times_are_named_in_their_zone(df, convert):
    df["day"] = pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + pd.to_timedelta(df.shop, "D")
    assert fit_frame(convert(df), "y ~ C(day)").param_names[1] == "C(day)[T.2020-01-02 00:00:00+09:00]"


def test_crossing_with_categories_keeps_float32(df):
    df = df.astype({"x": "float32", "y": "float32"}).assign(z=lambda own: own.x * 1.7 + 3)
    result = fit_frame(df, "y ~ a * C(shop) + a:x + a:z")
    assert result.params.dtype == np.float32 and np.isnan(result.params[-3:]).all()
    assert_allclose(result.params[:-3], fit_frame(df, "y ~ a * C(shop) + a:x").params, 1e-5)


def test_a_bare_column_never_skips_the_transforms(df):
    with pytest.raises(TypeError, match="Pass a frame"):
        fit_frame(df, "y ~ log(x)").predict(df.x)
    assert_allclose(fit_frame(df, "y ~ x").predict(df.x), fit_frame(df, "y ~ x").predict(df))


def test_categories_with_clusters_for_each_target(df):
    clusters = np.array([df.n, (df.index % 9).where(df.a != "u")])
    result = fit_frame(df, "y + x ~ a", cov="cluster", clusters=clusters)
    assert_allclose(result.stderr[0], fit_frame(df, "y ~ a", cov="cluster", clusters="n").stderr)
    assert np.isnan(result.params[1]).all() and result.n_clusters.tolist() == [4, 9]
    with pytest.raises(ValueError, match="For two ways, pass a tuple"):
        fit_frame(df, "y ~ a", cov="cluster", clusters=[df.n, df.shop])


def test_a_targets_state_comes_from_the_complete_rows(df):
    gappy = df.assign(x=df.x.mask(df.y > 7), w=(df.y > 2) * 1.0)
    result, clean = fit_frame(gappy, "scale(y) ~ x", weights="w"), df[(df.y <= 7) & (df.y > 2)]
    assert_allclose(result.params, fit_frame(clean, "scale(y) ~ x").params)
    assert abs(result.residuals(clean).mean()) < 1e-12


def test_a_long_table_never_has_two_terms_of_one_name(df):
    with pytest.raises(ValueError, match="Two parameters are called 'intercept'"):
        fit_frame(df.assign(intercept=df.x), "y ~ intercept").tidy()
