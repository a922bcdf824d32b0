"""From a frame to a frame, in pandas, Polars and PyArrow."""

import datetime as dt
import decimal
import pickle

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
import torch
from agreement import lstsq

import gpureg
from examples.flights import load_flights
from gpureg import Status

LIBRARIES = {"pandas": lambda df: df, "polars": pl.from_pandas, "pyarrow": pa.Table.from_pandas}


@pytest.fixture(params=LIBRARIES)
def convert(request):
    return LIBRARIES[request.param]


@pytest.fixture
def df(rng):
    table = pd.DataFrame(rng.normal(size=(120, 3)), columns=["a", "b", "y"], index=rng.permutation(120) // 2)
    table["w"], table["shop"] = rng.uniform(1, 2, 120), rng.choice(["z", "m", "k"], 120)
    table["day"] = rng.choice(pd.date_range("2024-03-01", periods=2, tz="Europe/Oslo"), 120)
    table.iloc[3, 0], table.iloc[5, 2], table.iloc[8, 4] = np.nan, np.nan, None
    return table


def as_pandas(table):
    return nw.from_native(table).to_pandas()


def test_results_match_statsmodels(df, convert):
    table = convert(df)
    fit = gpureg.fit_frame(table, y="y", x=["b", "a"], by="shop", weights="w", cov="classical")
    frame = pickle.loads(pickle.dumps(fit)).to_frame()
    assert type(frame) is type(table) and fit.backend == "cpu"
    errors = [f"{kind}_{name}" for kind in ("stderr", "tvalue", "pvalue") for name in ("intercept", "b", "a")]
    frame = as_pandas(frame)
    statistics = ["r2", "n_obs", "status", "sigma", "adj_r2", "df_resid", "status_name"]
    assert list(frame) == ["shop", "intercept", "coef_b", "coef_a", *errors, *statistics]
    for row, (shop, rows) in zip(frame.to_numpy(), df.dropna().groupby("shop"), strict=True):
        truth = smf.wls("y ~ b + a", rows.reset_index(), weights=rows.w.to_numpy()).fit()
        expected = np.r_[truth.params, truth.bse, truth.tvalues, truth.pvalues, truth.rsquared, truth.nobs, 0]
        assert row[0] == shop
        np.testing.assert_allclose(row[1:-4].astype(float), expected)


def test_several_keys_keep_their_types(df, convert):
    df["shop"] = df.shop.astype("category")
    table = convert(df)
    fit = gpureg.fit_frame(table, y="y", x="a", by=["shop", "day"])
    for name in ("shop", "day"):
        assert nw.from_native(fit.to_frame()).schema[name] == nw.from_native(table).schema[name]
    for row, (key, rows) in zip(
        as_pandas(fit.to_frame()).itertuples(), df.groupby(["shop", "day"], observed=True), strict=True
    ):
        assert (row.shop, row.day) == key
        np.testing.assert_allclose([row.intercept, row.coef_a], lstsq(rows.a, rows.y))
        assert fit.group(key).coef == row.coef_a
    assert as_pandas(fit[[5, 0]].to_frame()).shop.tolist() == ["z", "k"]
    assert as_pandas(fit[2].to_frame()).shop.tolist() == ["m"]


def test_predictions_keep_the_order_and_index(df, convert):
    fit = gpureg.fit_frame(convert(df[df.shop != "m"]), y="y", x=["a", "b"], by=["day", "shop"])
    expected = np.full(len(df), np.nan)
    for (_, shop), rows in df.reset_index().groupby(["day", "shop"]):
        params = lstsq(rows[["a", "b"]], rows.y)
        expected[rows.index] = np.nan if shop == "m" else params[0] + rows[["a", "b"]] @ params[1:]
    predicted = fit.predict(convert(df[["shop", "b", "a", "day"]]))
    assert type(predicted) is type(convert(df)["y"])
    assert not isinstance(predicted, pd.Series) or predicted.index.equals(df.index)
    np.testing.assert_allclose(predicted.to_numpy(), expected)
    np.testing.assert_allclose(fit.residuals(convert(df)).to_numpy(), df.y - expected)
    np.testing.assert_allclose(fit.residuals(convert(df), "w").to_numpy(), df.w - expected)


@pytest.mark.parametrize("by", [None, "shop", ["day", "shop"]], ids=str)
def test_rolling_results_keep_the_order_and_index(df, convert, by, rng):
    df["time"] = pd.to_datetime(rng.permutation(120), unit="D")
    table = convert(df)
    fit = gpureg.fit_frame(table, y="y", x="a", by=by, method="rolling", window=5, order="time")
    frame, rows = fit.to_frame(), df.reset_index(drop=True).sort_values("time")
    assert type(frame) is type(table)
    if isinstance(frame, pd.DataFrame):
        assert frame.index.equals(df.index) and fit[::-7].to_frame().index.equals(df.index[::-7])
    frame, predicted = as_pandas(frame), fit.predict(table, lag=1).to_numpy()
    assert by is None or frame.shop.fillna("").tolist() == df.shop.fillna("").tolist()
    for _, series in [(None, rows)] if by is None else rows.groupby(by):
        params = lstsq(series.a[-6:-1], series.y[-6:-1])
        np.testing.assert_allclose(frame[["intercept", "coef_a"]].iloc[series.index[-2]], params)
        assert predicted[series.index[-1]] == pytest.approx(params @ [1, series.a.iloc[-1]])
    np.testing.assert_allclose(fit.residuals(table, lag=1).to_numpy(), df.y - predicted)


@pytest.mark.parametrize("method", ["sgd", "gd"])
def test_iterative_methods(df, method):
    options = {"lr": [0.01, 0.1], "tol": 1e-3}
    fit = gpureg.fit_frame(df, y="y", x=["a", "b"], by="shop", method=method, **options)
    expected = getattr(gpureg, f"fit_{method}")(df[["a", "b"]], df.y, groups=df.shop, **options)
    np.testing.assert_allclose(fit.to_frame().coef_b, expected.coef[:, 1])
    swept = fit.sweep.to_frame()
    assert swept.axis_0.tolist() == [0, 0, 0, 1, 1, 1] and swept.shop.tolist() == list("kmzkmz")


def test_rolling_fits_of_arrays_name_each_rows_group(df):
    frame = gpureg.fit_rolling(df.a, df.y, groups=df.shop, window=5).to_frame()
    assert frame.group.fillna("").tolist() == df.shop.fillna("").tolist()


def test_without_keys_features_or_rows(df, convert):
    fit = gpureg.fit_frame(convert(df), y="y", x=["a", "b"])
    np.testing.assert_allclose(as_pandas(fit.to_frame()).iloc[0, :3], lstsq(df[["a", "b"]], df.y))
    assert fit.shape == () and "\nb " in fit.summary()
    means = gpureg.fit_frame(convert(df), y="y", x=[], by="shop")
    np.testing.assert_allclose(means.intercept, df.groupby("shop").y.mean())
    for by in ("shop", ["shop", "day"]):
        assert len(gpureg.fit_frame(convert(df[:0]), y="y", x=["a", "b"], by=by).to_frame()) == 0


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas", "nullable", "arrow-backed"])
def test_nullable_boolean_and_decimal_columns(library):
    columns = {
        "flag": [True, False, None, True, False, True, False, True, True],
        "count": [1, 5, 2, None, 4, 9, 3, 2**53 + 1, 7],
        "price": [decimal.Decimal(k * k) / 4 if k != 4 else None for k in range(9)],
        "y": [1.0, 4, 2, 8, 5, 7, 3, None, 6],
        "day": [dt.date(2024, 1, 1)] * 9,
    }
    table = {
        "pyarrow": lambda: pa.table(columns),
        "polars": lambda: pl.DataFrame(columns),
        "pandas": lambda: pd.DataFrame(columns),
        "nullable": lambda: pd.DataFrame(columns).convert_dtypes(),
        "arrow-backed": lambda: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    }[library]()
    names = ["flag", "count", "price"]
    fit = gpureg.fit_frame(table, y="y", x=names, by="day").group("2024-01-01")
    X = np.array([columns[name] for name in names], float).T
    np.testing.assert_allclose(fit.params, lstsq(X, np.array(columns["y"], float)))
    assert fit.n_obs == 5


def test_float32_columns_give_float32(df, convert):
    narrow = convert(df.astype(dict.fromkeys("aby", "float32")))
    assert gpureg.fit_frame(narrow, y="y", x=["a", "b"], by="shop").coef.dtype == np.float32
    assert gpureg.fit_frame(narrow, y="y", x=["a", "w"]).coef.dtype == np.float64


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"by": "shpo"}, ValueError, "no column 'shpo'. Did you mean 'shop'"),
        ({"weights": "mass"}, ValueError, "no column 'mass'"),
        ({"x": ["a", "b", "a"]}, ValueError, "'a' is named twice"),
        ({"x": ["y"]}, ValueError, "'y' is named twice"),
        ({"y": "shop"}, TypeError, "'shop' holds categories"),
        ({"y": "day"}, TypeError, "'day'"),
        ({"y": []}, ValueError, "names no column"),
        ({"x": np.ones(120)}, TypeError, "must name columns"),
        ({"groups": "shop"}, TypeError, "by="),
        ({"method": "qr"}, ValueError, "method must be"),
        ({"nan_policy": "raise"}, ValueError, "row 3"),
    ],
)
def test_bad_calls_name_the_cause(df, convert, change, error, message):
    with pytest.raises(error, match=message):
        gpureg.fit_frame(convert(df), **({"y": "y", "x": "a"} | change))


def test_bad_frames(df):
    with pytest.raises(ValueError, match="'a'"):
        gpureg.fit_frame(pd.concat([df, df.a], axis=1), y="y", x="a")
    with pytest.raises(TypeError, match="collect"):
        gpureg.fit_frame(pl.from_pandas(df).lazy(), y="y", x="a")
    with pytest.raises(ValueError, match="'status'"):
        gpureg.fit_frame(df.assign(status=1), y="y", x="a", by="status").to_frame()


def test_a_feature_called_intercept_hides_nothing(df):
    fit = gpureg.fit_frame(df.rename(columns={"a": "intercept"}), y="y", x="intercept", cov="HC0")
    with pytest.raises(ValueError, match="'intercept'"):
        fit.to_frame()


def test_index_levels_count_as_columns(df):
    indexed = df.set_index(["shop", "a"])
    fit, expected = (gpureg.fit_frame(table, y="y", x="a", by="shop") for table in (indexed, df))
    pd.testing.assert_frame_equal(fit.to_frame(), expected.to_frame())
    pd.testing.assert_series_equal(fit.predict(indexed), expected.predict(df).set_axis(indexed.index))


def test_pandas_columns_may_be_numbered(df):
    numbered = df.set_axis(range(6), axis=1)
    frame = gpureg.fit_frame(numbered, y=2, x=[1, 0], by=4, weights=df.w).to_frame()
    assert list(frame)[:4] == [4, "intercept", "coef_1", "coef_0"]
    np.testing.assert_array_equal(
        frame.coef_0, gpureg.fit_frame(df, y="y", x=["b", "a"], by="shop", weights="w").coef[:, 1]
    )


@pytest.mark.parametrize("library", [None, *LIBRARIES])
def test_fits_of_arrays_become_frames(library, rng):
    X, y = torch.from_numpy(rng.normal(size=(2, 3, 9, 1))), rng.normal(size=(2, 3, 9))
    fit = gpureg.fit(X, y, intercept=False, cov="HC1")
    frame = fit.to_frame(library)
    assert type(frame).__module__.startswith(library or "pandas")
    frame = as_pandas(frame)
    assert list(frame)[:5] == ["axis_0", "axis_1", "intercept", "coef_x0", "stderr_x0"]
    np.testing.assert_array_equal(frame.coef_x0, fit.coef[frame.axis_0.tolist(), frame.axis_1.tolist(), 0])
    grouped = gpureg.fit(X[0, 0], y[0, 0], groups=list("cab" * 3))
    assert as_pandas(grouped[1:].to_frame(library)).group.tolist() == ["b", "c"]
    hourly = gpureg.fit(X[0, 0], y[0, 0], groups=np.zeros(9, "M8[h]"))
    assert as_pandas(hourly.to_frame(library)).group[0] == dt.datetime(1970, 1, 1)


def test_the_flights_by_aircraft():
    flights = load_flights(["tailnum", "arr_delay", "dep_delay", "distance"])
    frame = gpureg.fit_frame(flights, y="arr_delay", x=["dep_delay", "distance"], by="tailnum").to_frame()
    assert len(frame) == 4043 and (frame.status == Status.TOO_FEW_ROWS).sum() == 6 + 267
    groups = flights.groupby("tailnum")
    for row in frame[frame.status == Status.OK][::100].itertuples():
        rows = groups.get_group(row.tailnum)
        np.testing.assert_allclose(row[2:5], lstsq(rows[["dep_delay", "distance"]], rows.arr_delay), 1e-7)


def test_arrow_string_views_as_keys():
    keys = pa.array(["b", "a", "b", "a"], pa.string_view())
    table = pa.table({"key": keys, "x": [0, 0, 1, 1], "y": [1, 5, 3, 4]})
    frame = gpureg.fit_frame(table, y="y", x="x", by="key").to_frame()
    assert frame.select(["key", "coef_x"]).to_pydict() == {"key": ["a", "b"], "coef_x": [-1, 2]}


def test_a_rolling_fit_keeps_its_own_keys(rng):
    values = np.c_[[0, 0, 0, 1, 1, 1], rng.normal(size=(6, 2))]
    frame = pd.DataFrame(values, columns=list("kxy"), copy=False)
    result = gpureg.fit_frame(frame, y="y", x="x", by="k", method="rolling", window=3)
    values[:, 0] = 9
    assert result.to_frame().k.tolist() == [0, 0, 0, 1, 1, 1]


def test_arrow_structs_in_pandas_as_labels():
    labels = pd.Series(pd.arrays.ArrowExtensionArray(pa.array([{"a": k, "b": "u"} for k in (2, 2, 1, 1)])))
    result = gpureg.fit([0, 1, 0, 1], [0, 2, 0, 1], groups=labels)
    assert result.groups.tolist() == [(1, "u"), (2, "u")]
    assert result.coef[:, 0].round(9).tolist() == [1, 2]
