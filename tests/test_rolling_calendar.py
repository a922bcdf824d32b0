"""Windows and half-lives in calendar time, against a weighted fit of each window, and `last`."""

import datetime as dt
import zoneinfo

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from test_rolling import data, short_runs  # noqa: F401

import gpureg
from gpureg import Status, fit_rolling
from gpureg.core import backends, chunks

START = np.datetime64("2020-01-01")


def days_with_holes(rng, n):
    """With ties, weekends and long holes."""
    return rng.choice([0, 1, 1, 1, 1, 3, 40], n, p=[0.1, 0.2, 0.2, 0.2, 0.15, 0.12, 0.03]).cumsum()


def assert_windows(result, X, y, days, window=None, halflife=None, rtol=1e-8, **options):
    """One series in order. Options that end in D count days, and others rows."""
    rows = np.arange(len(y))[:, None] - np.arange(len(y))

    def in_units_of(option):
        return (
            (days[:, None] - days) / float(option[:-1])
            if isinstance(option, str)
            else rows / (option or np.inf)
        )

    weights = 0.5 ** abs(in_units_of(halflife)) * ((rows >= 0) & (in_units_of(window) < 1))
    each = gpureg.fit(X, y, weights=weights, **options)
    full = slice(window - 1 if isinstance(window, int) else 0, None)
    assert (result.status[: full.start] == Status.TOO_FEW_ROWS).all()
    for name in ("status", "n_obs", "params", "rss"):
        assert_allclose(getattr(result, name)[full], getattr(each, name)[full], rtol, 1e-9, err_msg=name)


DATED = [
    {"window": "9D"},
    {"halflife": "5D"},
    {"window": "60D", "halflife": "7.5D"},
    {"window": 11, "halflife": "6D"},
    {"window": "14D", "halflife": 4.0},
]


@pytest.mark.parametrize("path", ["moments", "moments and cores", "triangles"])
@pytest.mark.parametrize("options", DATED, ids=str)
def test_each_way_to_a_window(target, short_runs, rng, monkeypatch, options, path):  # noqa: F811
    short_runs(target, 4)
    kernels = backends.kernels_for(target.device)
    monkeypatch.setattr(kernels, "takes_scan", lambda *_: path != "triangles")
    monkeypatch.setattr(kernels, "direct_rows", lambda _: 1000 * (path == "moments"))
    (X, y), days = data(rng, 45, 1), days_with_holes(rng, 45)
    y[[3, 20, 21]] = np.nan
    assert_windows(target.run(fit_rolling, X, y, order=START + days, **options), X, y, days, **options)


@pytest.mark.parametrize(
    "options", [*DATED, {"window": "1D"}, {"window": "900D"}, {"window": "99999D"}], ids=str
)
@pytest.mark.parametrize("run_rows", [2, 16, 256])
def test_shuffled_groups_with_bad_rows(compiled_target, short_runs, rng, monkeypatch, options, run_rows):  # noqa: F811
    short_runs(compiled_target, run_rows)
    monkeypatch.setattr(chunks, "_SCRATCH_BYTES", 1 << 16)
    lengths, (X, y) = [400, 1, 199], data(rng, 600, 2)
    labels, days = np.repeat([0, 1, 2], lengths), np.concatenate([days_with_holes(rng, n) for n in lengths])
    y[rng.random(600) < 0.1], X[100:130, 1], X[590], X[300, 0] = np.nan, 2.0, np.inf, 1e7
    # Ties keep the input's order, so only the days are shuffled.
    shuffled = np.argsort(rng.permutation(days.max() + 1)[days], kind="stable")
    given = {"groups": labels[shuffled], "order": START + days[shuffled], **options}
    result = compiled_target.run(fit_rolling, X[shuffled], y[shuffled], **given)[shuffled.argsort()]
    for rows in (labels == label for label in range(3)):
        assert_windows(result[rows], X[rows], y[rows], days[rows], rtol=1e-6, **options)


@pytest.mark.parametrize("own_times", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
def test_a_dense_batch(compiled_target, rng, monkeypatch, own_times, backwards):
    monkeypatch.setattr(chunks, "_SCRATCH_BYTES", 1 << 14)
    (X, y), step = data(rng, 2, 3, 80, 2), -1 if backwards else 1
    days = rng.integers(1, 5, (3, 80) if own_times else 80).cumsum(-1)
    ridge, order = rng.uniform(size=(2, 3)), (START + days)[..., ::step]
    result = compiled_target.run(
        fit_rolling, X[:, :, ::step], y[..., ::step], order=order, window="30D", ridge=ridge
    )
    for i, j in np.ndindex(2, 3):
        own = days[j] if own_times else days
        assert_windows(result[i, j, ::step], X[i, j], y[i, j], own, "30D", ridge=ridge[i, j])


def test_huge_values_in_dated_windows(compiled_target, rng):
    (X, y), days = data(rng, 50, 1), days_with_holes(rng, 50)
    options = {"window": "20D", "halflife": "6D", "order": START + days}
    scaled, plain = (compiled_target.run(fit_rolling, X * scale, y, **options) for scale in (1e200, 1))
    assert_allclose(scaled.params * [1, 1e200], plain.params, rtol=1e-9)


def test_against_pandas(compiled_target, rng):
    times = pd.Timestamp("2021-03-01", tz="Europe/Oslo") + pd.to_timedelta(
        rng.integers(0, 9, 900).cumsum(), "h"
    )
    frame = pd.DataFrame({"t": times, "x": rng.normal(size=900), "y": rng.normal(size=900)})
    options = {"y": "y", "method": "rolling", "order": "t"}
    result = compiled_target.run(gpureg.fit_frame, frame, x="x", window="7d", **options)
    windows = frame.set_index("t").rolling("7D")
    assert_array_equal(result.n_obs, windows.x.count())
    assert_allclose(result.coef[:, 0], (windows.cov().xs("x", level=1).eval("y / x")).to_numpy(), rtol=1e-7)
    means = compiled_target.run(gpureg.fit_frame, frame, x=[], halflife=pd.Timedelta("36h"), **options)
    assert_allclose(means.intercept, frame.y.ewm(halflife="36h", times=frame.t).mean(), rtol=1e-10)


@pytest.mark.parametrize(
    "window",
    [
        "3D",
        "3d",
        "72h",
        "2d24h",
        "3.0 D",
        "4320min",
        dt.timedelta(3),
        np.timedelta64(3, "D"),
        pd.Timedelta("3D"),
        "2d1ns",
    ],
    ids=str,
)
def test_spellings_of_a_duration(window):
    result = fit_rolling(range(5), range(5), order=START + np.array([0, 1, 2, 3, 6]), window=window)
    assert result.n_obs.tolist() == [1, 2, 3, 3, 1]


DAYS = [dt.datetime(2021, 3, 26) + dt.timedelta(days) for days in (0, 1, 2, 3, 6)]
OSLO = [day.replace(tzinfo=dt.UTC).astimezone(zoneinfo.ZoneInfo("Europe/Oslo")) for day in DAYS]


@pytest.mark.parametrize(
    "order",
    [
        *(DAYS, OSLO, [day.date() for day in DAYS], [day - DAYS[0] for day in DAYS]),
        *(np.array(DAYS, f"M8[{unit}]") for unit in ("D", "h", "m", "s", "ns")),
        *(pd.Series(OSLO), pd.DatetimeIndex(DAYS), pd.PeriodIndex(DAYS, freq="D")),
        *(pl.Series(OSLO), pl.Series(DAYS).dt.date(), pa.array(DAYS)),
    ],
)
def test_kinds_of_dates(order):
    assert fit_rolling(range(5), range(5), order=order, window="3D").n_obs.tolist() == [1, 2, 3, 3, 1]
    assert fit_rolling(range(5), range(5), order=order, window="73h").n_obs.tolist() == [1, 2, 3, 4, 2]


def test_months_and_centuries():
    months = np.arange("2021-01", "2021-05", dtype="M8[M]")
    assert fit_rolling(range(4), range(4), order=months, window="30D").n_obs.tolist() == [1, 1, 2, 1]
    centuries = np.array(["1700", "2199", "2200"], "M8[ns]")
    assert fit_rolling(range(3), range(3), order=centuries, window="400D").n_obs.tolist() == [1, 1, 2]


@pytest.mark.parametrize("lazy", [False, True])
def test_cubes_take_their_dates_from_the_dimension_and_dask_from_order(rng, lazy):
    (X, y), order = data(rng, 4, 40, 1), START + rng.integers(1, 5, 40).cumsum()
    expected = fit_rolling(X, y, order=order, window="20D").params
    x, cube = (xr.DataArray(part, {"time": order}, ("site", "time")) for part in (X[..., 0], y))
    found = gpureg.fit_xarray(
        cube.chunk(site=2) if lazy else cube, {"x": x}, dim="time", method="rolling", window="20D"
    )
    assert_allclose(found.coef_x, expected[..., 1], rtol=1e-12)
    blocks = da.from_array(y, (2, 40))
    assert_allclose(fit_rolling(X, blocks, order=order, window="20D").params, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": "3D", "order": None}, TypeError, "Pass them as order="),
        ({"halflife": "3D", "order": [1, 2, 3]}, TypeError, "needs dates"),
        ({"window": "3D", "order": torch.arange(3)}, TypeError, "needs dates"),
        ({"window": "3D", "order": ["2020-01-01"] * 3}, TypeError, "needs dates"),
        *(
            ({"window": bad}, ValueError, "positive duration")
            for bad in ("1M", "1mo", "1y", "0D", "-3D", "30", "")
        ),
        ({"halflife": dt.timedelta(-1)}, ValueError, "positive duration"),
        ({"halflife": np.timedelta64(1, "Y")}, TypeError, "number of days"),
    ],
)
def test_bad_durations(options, error, message):
    with pytest.raises(error, match=message):
        fit_rolling([0, 1, 2], [1, 3, 5], **{"order": START + np.arange(3)} | options)


def test_last_of_a_dense_batch_follows_the_order(compiled_target, rng):
    (X, y), order = data(rng, 2, 3, 30, 2), rng.permuted(np.tile(np.arange(30), (3, 1)), axis=1)
    result = compiled_target.run(fit_rolling, X, y, order=order, halflife=8, cov="classical")
    last, expected = result.last(), result[:, np.arange(3), order.argmax(1)]
    assert type(last) is gpureg.Fit and last.shape == (2, 3) and last.groups is None
    for name in ("params", "stderr", "df_resid", "sigma"):
        assert_array_equal(getattr(last, name), getattr(expected, name))
    assert last.predict(np.ones((5, 2))).shape == (2, 3, 5) and result[0, 1].last().shape == ()
    assert result[..., :0].last().status.tolist() == [[Status.TOO_FEW_ROWS] * 3] * 2


def test_last_keeps_a_place_for_an_empty_series(compiled_target, rng):
    X, y = data(rng, 20, 1)
    result = compiled_target.run(fit_rolling, X, y, offsets=[0, 12, 12, 20], window=5)
    assert result.last().status.tolist() == [Status.OK, Status.TOO_FEW_ROWS, Status.OK]
    assert_array_equal(result.last().params[[0, 2]], result.params[[11, 19]])
    assert result.last().to_frame()["group"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_last_of_a_frame_scores_new_rows_by_key(rng, library):
    (X, y), day, key = data(rng, 60, 1), START + rng.permutation(60), rng.choice(["b", "a", "c"], 60)
    frame = library({"x": X[:, 0], "y": y, "day": day, "key": [None, *key[1:]]})
    result = gpureg.fit_frame(frame, y="y", x="x", by="key", method="rolling", order="day", window="40D")
    key[0] = ""
    latest = [np.flatnonzero(key == own)[day[key == own].argmax()] for own in "abc"]
    last = result.last()
    assert last.groups.tolist() == list(last.to_frame("pandas")["key"]) == list("abc")
    assert_array_equal(last.params, result.params[latest])
    assert_array_equal(last.group("b").params, result.group("b").last().params)
    scored = last.predict(library({"x": [2.0, 0.0], "key": ["c", "a"]}))
    assert_allclose(np.asarray(scored), [last.params[2] @ [1, 2], last.params[0, 0]])
    assert list(result[key != "b"].last().to_frame("pandas")["key"]) == ["a", "c"]


def test_series_of_one_row_with_times_of_their_own(target, rng):
    y, days = rng.normal(size=(40, 1)), rng.permutation(40)[:, None]
    result = target.run(fit_rolling, np.zeros((1, 0)), y, order=START + days, window="9D")
    assert_array_equal(result.intercept, y)


@pytest.mark.parametrize("window", [dt.timedelta.max, dt.timedelta(microseconds=2**64 + 1)], ids=str)
def test_a_timedelta_too_long_for_numpy_covers_every_row(rng, window):
    result = fit_rolling(*data(rng, 5, 1), order=START + np.arange(5), window=window)
    assert result.n_obs.tolist() == [1, 2, 3, 4, 5]
