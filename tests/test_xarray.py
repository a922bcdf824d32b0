"""Labelled cubes in, labelled results out."""

import datetime as dt
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from agreement import lstsq

import gpureg


@pytest.fixture
def cube(rng):
    values = np.where(rng.random((24, 3, 4)) < 0.2, np.nan, rng.normal(size=(24, 3, 4)))
    values[:, 0, 0] = np.nan
    time = pd.date_range("2001-01-01", periods=24, freq="MS")
    coords = {"time": time, "lat": ("lat", [10, 20, 30], {"units": "degrees"}), "lon": list("wxyz")}
    return xr.DataArray(values, coords, ("time", "lat", "lon"), attrs={"units": "K"})


def refuse(*_, **__):
    raise AssertionError("Something was computed.")


@pytest.mark.parametrize(("unit", "days"), [("s", 1 / 86400), ("D", 1), ("Y", 365.25)])
def test_trends_match_scipy(cube, unit, days):
    result = gpureg.fit_xarray(cube, dim="time", time_unit=unit, cov="classical")
    assert result.attrs["time_unit"] == unit
    assert np.datetime64(result.attrs["time_origin"]) == np.datetime64("2001-01-01")
    assert result.coef_time.dims == ("lat", "lon") and not result.coef_time.attrs
    assert result.lat.attrs == {"units": "degrees"}
    assert result.status[0, 0] == gpureg.Status.TOO_FEW_ROWS
    series, pixel = cube.sel(lat=20, lon="y").dropna("time"), result.sel(lat=20, lon="y")
    truth = scipy.stats.linregress((series.time - cube.time[0]) / np.timedelta64(1, "D") / days, series)
    found = [pixel[name] for name in ("intercept", "coef_time", "stderr_time", "pvalue_time", "n_obs")]
    np.testing.assert_allclose(found, [truth.intercept, truth.slope, truth.stderr, truth.pvalue, len(series)])


def test_dates_may_be_objects(cube):
    dates = xr.DataArray(np.array([day.date() for day in cube.indexes["time"]]), dims="time")
    result = gpureg.fit_xarray(cube, {"time": dates}, dim="time", time_unit="D")
    assert result.attrs["time_origin"] == str(dt.date(2001, 1, 1))
    xr.testing.assert_allclose(result, gpureg.fit_xarray(cube, dim="time", time_unit="D"))


def test_features_broadcast_by_name(cube, rng):
    index = xr.DataArray(rng.normal(size=24), dims="time", name="index")
    rain = xr.DataArray(rng.normal(size=(4, 24)), dims=("lon", "time"), name="rain")
    result = gpureg.fit_xarray(cube, [index, rain], dim="time")
    assert list(result)[:7] == ["intercept", "coef_index", "coef_rain", "r2", "n_obs", "status", "sigma"]
    found = result.drop_vars("status_name").to_dataarray()[:3, 2, 1]
    np.testing.assert_allclose(found, lstsq(np.c_[index, rain[1]], cube[:, 2, 1]))
    xr.testing.assert_identical(gpureg.fit_xarray(cube, xr.merge([index, rain]), dim="time"), result)
    reverse = gpureg.fit_xarray(index, cube, dim="time")
    np.testing.assert_allclose(reverse.coef_x0[1, 1], lstsq(cube[:, 1, 1], index)[1])
    single = gpureg.fit_xarray(index, rain[0].values, dim="time")
    np.testing.assert_allclose(single.coef_x0, lstsq(rain[0], index)[1])


@pytest.mark.parametrize("chunks", [None, {"lat": 2}, {"time": 5, "lon": 3}])
def test_weights_ridge_and_laziness(cube, chunks, rng):
    weights = xr.DataArray(rng.uniform(1, 2, (24, 3)), dims=("time", "lat"))
    ridge = xr.DataArray([0.0, 1, 20, 300], dims="lon")
    y = cube.drop_vars("time")
    with dask.config.set(scheduler=refuse):
        given = y if chunks is None else y.chunk(chunks)
        result = gpureg.fit_xarray(given, dim="time", weights=weights, ridge=ridge)
    assert (result.r2.chunks is None) == (chunks is None)
    expected = gpureg.fit(range(24), y.values, axis=0, weights=weights.values[..., None], ridge=ridge.values)
    np.testing.assert_allclose(result.coef_time, expected.coef[..., 0])
    assert all(result[name].dtype == result[name].values.dtype for name in result)


def test_other_methods(cube):
    cube = cube.drop_vars("time").chunk(lat=2)
    rolling = gpureg.fit_xarray(cube, dim="time", method="rolling", window=8)
    assert rolling.coef_time.dims == cube.dims
    np.testing.assert_allclose(rolling.coef_time[-1], gpureg.fit_xarray(cube[-8:], dim="time").coef_time)
    backwards = gpureg.fit_xarray(cube, dim="time", method="rolling", window=8, order=-np.arange(24))
    np.testing.assert_allclose(backwards.coef_time[0], rolling.coef_time[7])
    masked = gpureg.fit_xarray(cube, dim="time", weights=cube.lat > 10)
    assert (masked.n_obs > 0).all("lon").values.tolist() == [False, True, True]
    descent = gpureg.fit_xarray(cube, dim="time", method="gd")
    np.testing.assert_allclose(descent.coef_time, gpureg.fit_xarray(cube, dim="time").coef_time, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"time_unit": None}, ValueError, "time_unit='s', 'D' or 'Y'"),
        ({"time_unit": "months"}, ValueError, "time_unit must be"),
        ({"dim": "lat"}, ValueError, "no feature holds any"),
        ({"dim": "tim"}, ValueError, "no dimension 'tim'"),
        ({"x": "lat"}, ValueError, "without 'time'"),
        ({"x": "height"}, ValueError, "no coordinate 'height'"),
        ({"x": ["time", "time"]}, ValueError, "Two features"),
        ({"x": {"t": "time", "text": ["a"] * 24}}, TypeError, "'text' must hold real numbers"),
        ({"cov": "HC9"}, ValueError, "cov must be"),
        ({"ridge": [1, 2]}, TypeError, "ridge"),
        ({"axis": 0}, TypeError, "no axis="),
    ],
)
def test_bad_calls_fail_before_any_work(cube, change, error, message):
    with dask.config.set(scheduler=refuse), pytest.raises(error, match=message):
        gpureg.fit_xarray(cube.chunk(), **({"dim": "time", "time_unit": "D"} | change))


def test_a_missing_extra_gives_the_command(cube, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match="pip install xarray"):
        gpureg.fit_xarray(cube, dim="time")
