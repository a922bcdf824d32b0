"""Powers, seasons, and fitted and residual cubes."""

import dask
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose

from gpureg import fit_xarray


@pytest.fixture(scope="module")
def co2():
    """Weekly CO2 on Mauna Loa (Keeling and Whorf), with its gaps, and in reverse as a second site."""
    series = sm.datasets.co2.load_pandas().data.co2
    coords = {"time": series.index.values, "site": ["a", "b"], "week": ("time", np.arange(len(series)))}
    return xr.DataArray(np.stack([series, series[::-1]], 1), coords, ("time", "site"))


@pytest.mark.parametrize("chunks", [None, {"site": 1, "time": 900}])
def test_a_trend_with_seasons(compiled_target, co2, chunks):
    options = {"degree": 2, "harmonics": 2, "keep": ["fitted", "residuals"], "cov": "HAC", "lags": 8}
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it computed")):
        result = fit_xarray(
            co2.chunk(chunks) if chunks else co2,
            dim="time",
            time_unit="Y",
            device=compiled_target.device,
            **options,
        )
    assert (result.fitted.chunks is None) == (chunks is None)
    t = ((co2.time - co2.time[0]) / pd.Timedelta(days=365.25)).values
    X = sm.add_constant(
        np.stack([t, t**2, *(f(2 * np.pi * k * t) for k in (1, 2) for f in (np.sin, np.cos))], 1)
    )
    truth = sm.OLS(co2.values[:, 0], X, missing="drop").fit(cov_type="HAC", cov_kwds={"maxlags": 8})
    own, names = result.sel(site="a").compute(), ["time", "time2", "sin1", "cos1", "sin2", "cos2"]
    assert_allclose([own[f"coef_{name}"] for name in names], truth.params[1:], 1e-8)
    assert_allclose([own[f"stderr_{name}"] for name in names], truth.bse[1:], 1e-8)
    assert_allclose(
        [own.sigma**2, own.adj_r2, own.df_resid], [truth.scale, truth.rsquared_adj, truth.df_resid]
    )
    assert own.status_name == "OK" and result.residuals.dims == co2.dims
    assert_allclose(own.fitted, X @ truth.params)
    xr.testing.assert_allclose(result.fitted + result.residuals, co2)


def test_seasons_alone_follow_the_calendar():
    time = xr.date_range("2000-01-01", periods=60, freq="30D", calendar="360_day", use_cftime=True)
    cube = xr.DataArray(2 + 3 * np.cos(np.arange(60) * np.pi / 6), {"time": time})
    result = fit_xarray(cube, dim="time", degree=0, harmonics=1)
    assert_allclose([result.intercept, result.coef_sin1, result.coef_cos1], [2, 0, 3], atol=1e-12)
    assert "coef_time" not in result and result.attrs == {"time_origin": "2000-01-01 00:00:00"}


def test_powers_of_calendar_years_beside_a_feature(rng):
    years, x = np.arange(1990, 2020), rng.normal(size=30)
    cube = xr.DataArray(x + (years - 2000.0) ** 3, {"year": years})
    result = fit_xarray(cube, {"x": x}, dim="year", degree=3, keep="residuals")
    assert_allclose([result.coef_x, result.coef_year3, result.coef_year2], [1, 1, -6000], 1e-6)
    assert abs(result.residuals).max() < 1e-4


def test_the_cubes_of_a_rolling_fit(co2):
    result = fit_xarray(co2[40:80], "week", dim="time", method="rolling", window=9, keep="fitted")
    xr.testing.assert_allclose(result.fitted, result.intercept + result.coef_week * result.week)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"harmonics": 1}, "must hold dates or durations"),
        ({"degree": -1}, "at least 0"),
        ({"keep": "fit"}, "keep must be one of"),
        ({"keep": "fitted", "covariates": np.ones(5)}, "keep= needs every coefficient, and covariates="),
        ({"x": {"t2": np.arange(5)}, "degree": 2}, "adds a feature 't2'"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises(ValueError, match=message):
        fit_xarray(xr.DataArray(np.arange(5.0), {"t": np.arange(5)}), dim="t", **options)


def test_a_wave_that_vanishes_at_every_row_is_dropped(rng):
    time = xr.date_range("2000", periods=120, freq="MS", calendar="360_day")
    y = xr.DataArray(rng.normal(size=120), {"time": time})
    result = fit_xarray(y, dim="time", degree=0, harmonics=6, keep="fitted")
    assert np.isnan(result.coef_sin6) and abs(result.coef_cos6) < 1
    assert_allclose(result.fitted, np.tile(y.values.reshape(10, 12).mean(0), 10))


def test_a_lazy_cube_takes_clusters_that_are_objects(rng):
    y = xr.DataArray(rng.normal(size=(3, 40)), dims=["site", "t"])
    options = {"dim": "t", "cov": "cluster", "clusters": np.array(["a", "b", "c", None] * 10)}
    xr.testing.assert_allclose(fit_xarray(y.chunk(site=1), **options).compute(), fit_xarray(y, **options))
