"""Data as users hold it: reordered, of mixed types, categorical, or with gaps in its dates and labels."""

import datetime as dt

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import gpureg
from gpureg import Status

pytestmark = pytest.mark.filterwarnings("ignore:Dask currently has limited support")

LIBRARIES = [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas]
ROLLING = {"y": "y", "x": "x", "method": "rolling", "window": 2}
FORECASTS = [np.nan, np.nan, 2, 7, 14, 23]


@pytest.fixture
def df():
    return pd.DataFrame({"t": range(6), "x": np.arange(6.0), "y": np.arange(6.0) ** 2, "k": "a"})


@pytest.mark.parametrize("convert", LIBRARIES)
@pytest.mark.parametrize("by", [None, "k"])
def test_a_rolling_fit_refuses_a_reordered_frame(df, convert, by):
    fit = gpureg.fit_frame(convert(df), by=by, order="t", **ROLLING)
    assert_allclose(np.asarray(fit.predict(convert(df), lag=1)), FORECASTS)
    assert_allclose(np.asarray(fit[::-1].predict(convert(df[::-1]), lag=1)), FORECASTS[::-1])
    for call in (fit.predict, fit.residuals):
        with pytest.raises(ValueError, match="column 't' shows"):
            call(convert(df[::-1].reset_index(drop=True)), lag=1)


def test_an_index_shows_reordered_rows(df):
    fit = gpureg.fit_frame(df, **ROLLING)
    with pytest.raises(ValueError, match="index shows"):
        fit.predict(df[::-1])
    assert_allclose(fit.predict(df.set_axis(list("abcdef")), lag=1), FORECASTS)
    backwards = gpureg.fit_frame(df[::-1], order="t", **ROLLING)
    assert_allclose(backwards.predict(df[::-1].reset_index(drop=True), lag=1), FORECASTS[::-1])


def test_ordered_categories_keep_their_order(df):
    months = ["jan", "feb", "mar", "apr", "may", "jun"]
    df["t"] = pd.Categorical(months, months, ordered=True)
    df, slopes = df[::-1], [9, 7, 5, 3, 1, np.nan]
    arrow = pa.Table.from_pandas(df)
    enum = pl.from_pandas(df).with_columns(pl.col("t").cast(pl.String).cast(pl.Enum(months)))
    for table in (df, arrow, enum, arrow.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_allclose(gpureg.fit_frame(table, order="t", **ROLLING).coef[:, 0], slopes)
    lazy = dd.from_pandas(df.reset_index(), 1)
    assert_allclose(gpureg.fit_rolling(lazy.x, lazy.y, order=lazy.t, window=2).coef[:, 0], slopes)
    y = xr.DataArray(df.y.to_numpy(), dims="row")
    cube = gpureg.fit_xarray(y, [df.x], dim="row", method="rolling", window=2, order=df.t)
    assert_allclose(cube.coef_x, slopes)
    with pytest.raises(ValueError, match="order is missing"):
        gpureg.fit_rolling(df.x, df.y, order=df.t.shift())


@pytest.mark.parametrize("kind", [bool, np.int64, np.float64])
def test_float32_columns_keep_their_rounding_beside_small_integers(rng, kind):
    a, y = rng.normal(size=(2, 50)).astype(np.float32)
    df = pd.DataFrame({"a": a, "b": 1 - a * np.float32(0.3), "flag": (rng.random(50) < 0.5).astype(kind)})
    x, table = list(df), df.assign(y=y)
    expected = np.insert(np.linalg.lstsq(np.c_[np.ones(50), a, df.flag], np.float64(y))[0], 2, np.nan)
    fits = [gpureg.fit_frame(convert(table), y="y", x=x) for convert in LIBRARIES]
    fits += [gpureg.fit_frame(dd.from_pandas(table, 2), y="y", x=x), gpureg.fit(df, y)]
    fits += [gpureg.fit(pl.from_pandas(df), y)] if kind is not bool else []
    for fit in fits:
        assert fit.status == Status.RANK_DEFICIENT
        assert_allclose(fit.params, expected, rtol=1e-10)
    cube = table.to_xarray()
    result = gpureg.fit_xarray(cube.y, cube[x], dim="index")
    assert result.status == Status.RANK_DEFICIENT
    assert result.coef_a.dtype == (np.float32 if kind is bool else np.float64)


def test_timestamps_keep_their_digits_beside_float32(rng):
    df = pd.DataFrame({"a": np.float32(rng.normal(size=20)), "t": 1_700_000_000 + np.arange(20)})
    table = df.assign(y=2.0 * np.arange(20))
    for fit in (gpureg.fit(df, table.y), gpureg.fit_frame(table, y="y", x=["a", "t"])):
        assert_allclose(fit.coef, [0, 2], atol=1e-9)


def test_a_perfect_fit_needs_no_repair(target):
    fit = target.run(gpureg.fit, np.array([1.0, 2, 3]), np.array([2.0, 4, 6]), repair=False)
    assert_allclose(fit.params, [0, 2], atol=1e-12)


def test_a_perfect_fit_of_partitions_needs_no_repair(df):
    assert gpureg.fit_frame(dd.from_pandas(df, 2), y="t", x="x", repair=False).ok


def test_a_numpy_fit_predicts_tensors(df):
    x = torch.ones(6, requires_grad=True)
    gpureg.fit(df.x, 3 * df.x).predict(x).sum().backward()
    assert_allclose(x.grad, 3, rtol=1e-6)
    assert gpureg.fit(df.x, df.y, groups=df.k).residuals(df.x, x, df.k).requires_grad
    assert isinstance(gpureg.fit_rolling(df.x, df.y).predict(x), torch.Tensor)


def test_rows_without_a_label_are_counted(df):
    df.loc[[1, 4], "k"] = None
    for table in (df, dd.from_pandas(df, 2)):
        for fit in (
            gpureg.fit_frame(table, y="y", x="x", by="k"),
            gpureg.fit(table.x, table.y, groups=table.k),
        ):
            assert repr(fit).endswith("left out=2)") and repr(fit.group("a")).endswith("left out=0)")
    for method in ("rolling", "gd"):
        assert repr(gpureg.fit_frame(df, y="y", x="x", by="k", method=method)).endswith("left out=2)")


def test_nullable_and_indexed_dask_frames(df):
    df["y"] = (2 * df.x).astype("Float64").mask(df.t == 2)
    lazy = dd.from_pandas(df.set_index("k"), 2)
    assert_allclose(gpureg.fit(lazy.x, lazy.y).coef, [2])
    assert_allclose(gpureg.fit_frame(lazy, y="y", x="x", by="k").predict(lazy).compute(), 2 * df.x)


@pytest.mark.parametrize("form", ["dates", "objects", "periods"])
def test_missing_dates_are_left_out(form):
    time = pd.to_datetime([None, "2020-01-01", "2020-01-02", "2020-01-04"])
    objects = np.array([None, *(dt.date(2020, 1, day) for day in (1, 2, 4))])
    time = {"dates": time, "objects": objects, "periods": time.to_period("D")}[form]
    y = xr.DataArray([9.0, 1, 3, 7], {"time": time})
    result = gpureg.fit_xarray(y, dim="time", time_unit="D")
    assert_allclose([result.intercept, result.coef_time, result.n_obs], [1, 2, 3])
    rolling = gpureg.fit_xarray(y[1:], dim="time", time_unit="D", method="rolling", order="time")
    assert_allclose(rolling.coef_time, [np.nan, 2, 2])


def test_lazy_dates_and_no_dates():
    y = xr.DataArray([9.0, 1, 3], {"time": pd.to_datetime([None, "2020-01-01", "2020-01-02"])})
    dates = xr.DataArray(y.time.values, dims="time").chunk(2)
    assert_allclose(gpureg.fit_xarray(y, dates, dim="time", time_unit="D").coef_x0, 2)
    for rows in (slice(0), slice(1)):
        assert gpureg.fit_xarray(y[rows], dim="time", time_unit="D").status == Status.TOO_FEW_ROWS


def test_labels_in_other_spellings(df):
    df["month"] = pd.Period("2020-01", "M")
    for by, label in [("month", "2020-01"), (["k"], ("a",)), (["k", "month"], ["a", "2020-01"])]:
        assert gpureg.fit_frame(df, y="y", x="x", by=by).group(label).n_obs == 6


def test_natural_mistakes_name_the_remedy(df):
    with pytest.raises(TypeError, match="by must name columns"):
        gpureg.fit_frame(df, y="y", x="x", by=df.k)
    with pytest.raises(TypeError, match=r"fit\.group"):
        gpureg.fit(df.x, df.y, groups=df.k)["a"]
    with pytest.raises(ValueError, match="axis=0"):
        gpureg.fit(np.ones((40, 2)), np.ones((40, 2)))


def test_numpy_bfloat16(df):
    x, y = (df[name].to_numpy().astype(pytest.importorskip("ml_dtypes").bfloat16) for name in "xy")
    assert_array_equal(gpureg.fit(x, y).params, gpureg.fit(np.float32(x), np.float32(y)).params)
