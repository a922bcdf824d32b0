"""A warming trend and its p-value for every pixel of a synthetic cube with gaps."""

import numpy as np
import pandas as pd
import xarray as xr

import gpureg

rng = np.random.default_rng(0)
time = xr.DataArray(pd.date_range("2000-01-01", periods=240, freq="MS"), dims="time")
coords = {"time": time, "lat": np.arange(-89, 90, 2), "lon": np.arange(0, 360, 2)}
noise = xr.DataArray(rng.normal(size=(240, 90, 180)), coords, ("time", "lat", "lon"))
angle, years = 2 * np.pi * (time.dt.month - 1) / 12, time.dt.year - 2000 + (time.dt.month - 1) / 12
true_trend = 0.08 * (noise.lat / 90) ** 2
temperature = (noise + true_trend * years + 5 * np.sin(angle)).where(rng.random(noise.shape) > 0.2)

features = {"trend": "time", "sin": np.sin(angle), "cos": np.cos(angle)}
result = gpureg.fit_xarray(temperature, features, dim="time", time_unit="Y", cov="classical")
print(result)

by_latitude = {
    "true trend": true_trend,
    "fitted trend": result.coef_trend.mean("lon"),
    "share with p < 0.05": (result.pvalue_trend < 0.05).mean("lon"),
}
print(xr.Dataset(by_latitude).to_pandas()[45::11].round(3))
