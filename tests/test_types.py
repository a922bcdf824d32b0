"""Each column keeps its own type: its rounding, its large integers, its dates."""

import datetime as dt

import cftime
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from reference import least_squares

from gpureg import Moments, Status, fit, fit_frame, fit_gd, fit_rolling, fit_sgd, fit_xarray

pytestmark = pytest.mark.filterwarnings("ignore:Dask currently has limited support")

LIBRARIES = [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas]
NOW = 1_700_000_000_000_000_123  # nanoseconds


@pytest.mark.parametrize("other", ["float64", "large integers", "wide"])
def test_each_column_has_its_own_rounding(target, rng, other):
    a, b, y = np.float32(rng.normal(size=(3, 30)))
    extra = rng.normal(size=(30, 7 if other == "wide" else 1))
    extra = (1e9 + 1e6 * extra).astype(np.int64) if other == "large integers" else extra
    X = pd.DataFrame(extra).add_prefix("e").assign(a=a, b=b, c=a + b)
    x, table, lazy = list(X), X.assign(y=y), dd.from_pandas(X.assign(y=y), 2)
    fits = [target.run(fit_frame, convert(table), y="y", x=x) for convert in LIBRARIES]
    fits += [target.run(fit, convert(X), y) for convert in LIBRARIES]
    fits += [target.run(fit_frame, lazy, y="y", x=x), target.run(fit, lazy[x], lazy.y)]
    fits += [
        target.run(fit, X, da.from_array(y, 20)),
        target.run(fit, X, torch.tensor(y, requires_grad=True)),
    ]
    fits += [target.run(fit_rolling, X, y)[-1]] if other != "wide" else []
    expected = [*least_squares(X[x[:-1]], y)[0], np.nan]
    for result in fits:
        assert result.status == Status.RANK_DEFICIENT
        assert_allclose(result.params.tolist(), expected, rtol=1e-9)
    cube = table.to_xarray()
    assert fit_xarray(cube.y, cube[x], dim="index").status == Status.RANK_DEFICIENT
    assert not (Moments.of(X[:9], y[:9]) + Moments.of(X[9:][x[::-1]], y[9:])).fit().ok


def test_float64_columns_keep_their_digits_beside_float32(target, rng):
    u = rng.normal(size=30)
    X = pd.DataFrame({"a": np.float32(rng.normal(size=30)), "u": u, "v": u + 1e-9 * rng.normal(size=30)})
    assert target.run(fit, X, u).ok and target.run(fit_rolling, X, u)[-1].ok


@pytest.mark.parametrize("dtype", [pl.Int8, pl.Int16, pl.UInt16, pl.Boolean])
def test_integers_with_nulls_give_float64(dtype):
    table = pl.DataFrame({"x": pl.Series([1, None, 0, 1]).cast(dtype), "y": np.float32([3, 9, 1, 3])})
    for result in (
        fit_frame(table, y="y", x="x"),
        fit(table["x"], table["y"]),
        fit(table[["x"]], table["y"]),
    ):
        assert result.params.dtype == np.float64 and result.n_obs == 3
        assert_allclose(result.params, [1, 2])


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean"])
def test_nullable_dataarrays(dtype):
    cube = pd.DataFrame(
        {"x": pd.array([1, None, 0, 1, 0], dtype), "y": pd.array([3, 9, 1, 3, None], "Int64")}
    ).to_xarray()
    result = fit_xarray(cube.y, cube.x, dim="index", weights=cube.y)
    assert_allclose([result.intercept, result.coef_x, result.n_obs], [1, 2, 3])
    assert_allclose(fit(cube.x, cube.y).params, [1, 2])


@pytest.mark.parametrize("convert", LIBRARIES)
@pytest.mark.parametrize(
    "times",
    [
        [dt.date(2020, 1, day) for day in (1, 2, 4)],
        pd.date_range("2020", periods=3),
        pd.date_range("2020", periods=3, tz="Asia/Tokyo"),
        pd.to_timedelta([1, 2, 4], "D"),
        [dt.time(hour) for hour in (1, 2, 4)],
    ],
    ids=["dates", "times", "zoned", "durations", "clock"],
)
def test_times_are_never_taken_for_numbers(convert, times):
    df, y = pd.DataFrame({"x": [1.0, 0, 2], "t": times}), [1, 2, 3]
    for call in (
        lambda: fit(convert(df), y),
        lambda: fit(convert(df[["t"]]), y),
        lambda: fit(y, convert(df)["t"]),
        lambda: fit(y, convert(df), axis=0),
        lambda: fit(np.ones((3, 2)), y).predict(convert(df)),
    ):
        with pytest.raises(TypeError, match="real numbers"):
            call()
    with pytest.raises((ValueError, TypeError), match=r"needs a unit|real numbers"):
        fit_frame(convert(df), y="x", x="t")


def test_numpy_times_among_objects_are_refused():
    for time in (np.datetime64("2020-01-01"), np.timedelta64(1, "D")):
        with pytest.raises(TypeError, match="real numbers"):
            fit(np.array([[1.0, time]] * 3, object), [1, 2, 3])


@pytest.mark.parametrize(
    "duration", [np.timedelta64(12, "M"), np.timedelta64(3, "ns"), pd.Timedelta("2D")], ids=str
)
@pytest.mark.parametrize("option", ["window", "halflife", "min_obs", "ridge"])
def test_a_duration_is_never_a_count(duration, option):
    with pytest.raises(TypeError, match=option):
        fit_rolling(range(20), range(20), **{option: duration})


@pytest.mark.parametrize("lazy", [False, True])
def test_centuries_of_nanoseconds(lazy):
    time = pd.date_range("1850", "2200", freq="YS").as_unit("ns")
    y = xr.DataArray(0.01 * np.arange(len(time)), {"time": time})
    dates = xr.DataArray(time.values, dims="time")
    result = fit_xarray(y, {"t": dates.chunk(100) if lazy else dates}, dim="time", time_unit="Y")
    assert_allclose([result.coef_t, result.intercept], [0.01, 0], atol=2e-5)
    assert result.attrs["time_origin"].startswith("1850-01-01")


def test_dates_of_two_resolutions_share_an_origin(rng):
    days = rng.integers(0, 1000, (2, 9))
    old, new = np.datetime64("1000-01-01", "s"), np.datetime64("2020-01-01", "ns")
    features = {"old": old + days[0].astype("m8[D]"), "new": new + days[1].astype("m8[D]")}
    apart = (dt.date(2020, 1, 1) - dt.date(1000, 1, 1)).days
    y = xr.DataArray(2.0 * (days[0] - days[0].min()) + 3 * (days[1] + apart - days[0].min()), dims="row")
    result = fit_xarray(y, features, dim="row", time_unit="D")
    assert_allclose([result.intercept, result.coef_old, result.coef_new], [0, 2, 3], atol=1e-6)


@pytest.mark.parametrize("calendar", ["360_day", "noleap", "all_leap"])
def test_a_year_is_the_calendars_own(calendar):
    time = [cftime.datetime(year, 1, 1, calendar=calendar) for year in range(1850, 1870)]
    y = xr.DataArray(np.arange(20.0), {"time": time})
    assert_allclose(fit_xarray(y, dim="time", time_unit="Y").coef_time, 1, rtol=1e-12)
    age = np.array([date - time[0] for date in time], "m8[s]")
    assert_allclose(fit_xarray(y, {"age": age}, dim="time", time_unit="Y").coef_age, 1, rtol=1e-12)


@pytest.mark.parametrize("form", [pd.DatetimeIndex, lambda time: time.to_pydatetime()])
def test_zoned_times_count_real_hours(form):
    time = pd.date_range("2024-03-30 22:00", periods=8, freq="h", tz="Europe/Berlin")  # the clocks jump
    y = xr.DataArray(np.arange(8.0), {"time": form(time)}, "time", attrs={"units": "K"})
    for result in (
        fit_xarray(y, dim="time", time_unit="h"),
        fit_xarray(y, {"time": form(time)}, dim="time", time_unit="h"),
    ):
        assert_allclose([result.coef_time, result.r2], 1)
        assert not result.coef_time.attrs


@pytest.fixture
def ticks(rng):
    """Steps of 20 ns, a noisy line over them, and its fit."""
    steps = 20 * np.arange(24)
    y = 0.05 * steps + rng.normal(size=24)
    return steps, y, fit(steps, y, cov="HC1")


HELD = {
    "int64": np.array,
    "uint64": lambda t: np.array(t, np.uint64),
    "tensor": torch.tensor,
    "list": list,
    "masked": lambda t: np.ma.array(t, mask=False),
    "Dask": lambda t: da.from_array(np.array(t), 7),
    "pandas": lambda t: pd.Series(t, dtype="Int64"),
    "Polars": lambda t: pl.DataFrame({"t": t}),
}


@pytest.mark.parametrize("held", HELD.values(), ids=HELD)
def test_large_integers_keep_their_digits(target, ticks, held):
    steps, y, truth = ticks
    t = (NOW + steps).tolist()
    result = target.run(fit, held(t), y, cov="HC1")
    assert result.ok
    assert_allclose(
        result.params.tolist(), [truth.intercept - truth.coef[0] * NOW, truth.coef[0]], rtol=1e-12
    )
    assert_allclose(result.stderr.tolist(), truth.stderr[1] * np.array([NOW, 1]), rtol=1e-10)
    assert_allclose(result.residuals(np.array(t), y).tolist(), truth.residuals(steps, y), atol=1e-11)


@pytest.mark.parametrize("convert", [*LIBRARIES, lambda df: dd.from_pandas(df, 3)])
def test_large_integers_in_frames(ticks, rng, convert):
    steps, y, _ = ticks
    starts = np.repeat([NOW, 0, -NOW], 24)  # no one origin serves them all
    df = pd.DataFrame({"k": starts, "t": starts + np.tile(steps, 3), "u": np.tile(rng.normal(size=24), 3)})
    df = df.assign(y=np.tile(y, 3), t=df.t.astype("Int64").mask(df.index % 24 == 5)).sample(
        frac=1, random_state=0
    )
    X = np.c_[np.where(steps == 100, np.nan, steps), df.u.sort_index()[:24]]
    truth = fit(X, y, cov="classical")
    table = convert(df.reset_index(drop=True))
    result = fit_frame(table, y="y", x=["t", "u"], by="k", cov="classical")
    assert_allclose(result.coef, [truth.coef] * 3, rtol=1e-10)
    assert_allclose(result.coef_stderr, [truth.coef_stderr] * 3, rtol=1e-10)
    assert_allclose(result.predict(df), truth.predict(X)[df.index % 24], rtol=1e-10)
    if hasattr(table, "iloc"):
        assert_allclose(fit(table[["t", "u"]], table.y, groups=table.k).coef, result.coef, rtol=1e-10)


def test_large_integers_in_every_kind_of_fit(compiled_target, ticks):
    steps, y, truth = ticks
    t, run = NOW + steps, compiled_target.run
    stream = sum(Moments.of(t[rows], y[rows]) for rows in np.split(np.arange(24), [1, 1, 9]))
    warm = run(fit_gd, t, y, init=fit(t, y).params, lr=[0.5, 0.1])
    for result in (stream.fit(), run(fit_rolling, t, y, window=24)[-1], run(fit_gd, t, y), warm):
        assert_allclose(result.coef, truth.coef, rtol=1e-6)
        assert_allclose(result.predict(t), truth.predict(steps), atol=1e-6)
    assert_allclose(run(fit_sgd, t, y).predict(t), run(fit_sgd, steps, y).predict(steps), atol=1e-9)
    assert_allclose(
        run(fit_rolling, t, y).residuals(t, y, lag=1), fit_rolling(steps, y).residuals(steps, y, lag=1)
    )
    assert_allclose(stream.fit(intercept=False).coef, fit(t, y, intercept=False).coef)
    cube = xr.DataArray(y, {"t": t})
    assert_allclose(fit_xarray(cube, dim="t").coef_t, truth.coef[0])
    assert_allclose(fit_xarray(cube, {"t": "t", "none": np.zeros(24)}, dim="t").coef_t, truth.coef[0])


def test_a_large_target_and_a_sentinel_in_an_absent_row(target, ticks):
    steps, _, _ = ticks
    t, weights = NOW + steps, np.ones(24)
    t[0], weights[0] = 0, 0
    result = target.run(fit, t, 3 * steps + NOW, weights=weights)
    assert_allclose([result.coef[0], result.r2], [3, 1], rtol=1e-13)
    assert_allclose(result.residuals(t[1:], 3 * steps[1:] + NOW + 1), 1, rtol=1e-11)
    assert_array_equal(result.predict(t[5:6]), float(NOW + 300))


def test_large_integers_beside_gaps(ticks):
    steps, y, _ = ticks
    t, slope = [None, *(NOW + steps[1:]).tolist()], fit(steps[1:], y[1:]).coef[0]
    assert_allclose([fit(t, y).coef[0], fit([np.nan, *t[1:]], y).coef[0]], slope)
    assert_allclose(fit_xarray(xr.DataArray(y, dims="row"), {"t": pl.Series(t)}, dim="row").coef_t, slope)


def test_microseconds(target, rng):
    steps, y = np.array([0, 1, 3, 4, 7, 9, 10]), rng.normal(size=7)
    result, truth = target.run(fit, NOW // 1000 + steps, y, cov="HC3"), fit(steps, y, cov="HC3")
    assert_allclose(result.coef_stderr, truth.coef_stderr)
    assert_allclose(result.predict(NOW // 1000 + steps), truth.predict(steps))


def test_arrow_times_and_lazy_calendars():
    y = xr.DataArray([1.0, 3, 5], dims="row")
    arrow = pd.Series(pd.date_range("2020", periods=3)).astype("timestamp[s][pyarrow]")
    model = xr.DataArray([cftime.Datetime360Day(2020, 1, day) for day in (1, 2, 3)], dims="row").chunk()
    for time in (arrow, model):
        assert_allclose(fit_xarray(y, {"t": time}, dim="row", time_unit="D").coef_t, 2)


def test_only_some_blocks_have_large_integers(ticks):
    steps, y, truth = ticks
    X = np.array([[0], [NOW]])[..., None] + steps[:, None]
    assert_allclose(fit(da.from_array(X, (1, -1, -1)), y).predict(X), [truth.predict(steps)] * 2)


def test_large_integers_are_repaired_across_blocks(ticks):
    steps, y, _ = ticks
    X = np.c_[10**4 * steps, 10**4 * steps + np.arange(24) % 3]
    result, truth = fit(da.from_array(NOW + X, 7), y, cov="HAC", lags=2), fit(X, y, cov="HAC", lags=2)
    assert_allclose(result.coef, truth.coef, rtol=1e-6)
    assert_allclose(result.coef_stderr, truth.coef_stderr, rtol=1e-6)
