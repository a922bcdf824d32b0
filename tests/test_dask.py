"""Dask collections give the answers of one process, however they are cut."""

import json
import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from agreement import assert_same_fit, lstsq
from distributed import Client, LocalCluster
from scipy.sparse import csr_array

import gpureg
from gpureg import Status
from gpureg.cluster import spanning
from gpureg.iterative import histories

OPTIONS = [
    {},
    {"intercept": False, "cov": "classical"},
    {"cov": "HC1"},
    {"cov": "HC3"},
    {"cov": "HAC", "lags": 0},
    {"cov": "HAC", "lags": 2},
    {"cov": "HAC", "lags": 70},
    {"ridge": [0, 1, 2, 3, 0, 0, 0]},
    {"singular": "min_norm"},
    {"repair": False, "min_obs": 58},
    {"nan_policy": "propagate"},
]


@pytest.fixture(autouse=True)
def never_loaded_whole(monkeypatch):
    monkeypatch.setattr(da.Array, "__array__", lambda *_, **__: pytest.fail("A Dask array was loaded."))


@pytest.fixture
def batch(rng):
    """Healthy, nearly collinear, collinear, constant, empty, infinite and huge problems, with gaps."""
    X, weights = rng.normal(size=(7, 60, 2)), rng.uniform(1, 2, (7, 60))
    X[1, :, 1], X[2, :, 1], X[3, :, 0] = X[1, :, 0] + 1e-4 * X[1, :, 1], 3 * X[2, :, 0], 0.1
    y = X.sum(2) + rng.normal(size=(7, 60))
    y[4], y[5, 40], y[0, :9], weights[:, 20] = np.nan, np.inf, np.nan, 0
    X[6] *= 1e170
    return X, y, weights


def refuse(*_, **__):
    raise AssertionError("Something was computed.")


def check(arrays, lazy, **options):
    expected = gpureg.fit(**arrays, **options)
    assert_same_fit(gpureg.fit(**(arrays | lazy), **options), expected, errors="cov" in options)
    return expected


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "chunks", [(3, -1, 1), (4, (0, 1, 6, 6, 6, 6, 6, 6, 6, 17), 2)], ids=["whole", "span"]
)
def test_dense_batches(batch, chunks, options):
    X, y, weights = batch
    lazy = {"X": da.from_array(X, chunks), "y": da.from_array(y, chunks[:2])}
    check({"X": X, "y": y, "weights": weights}, lazy, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_shuffled_groups(batch, options, rng):
    order = rng.permutation(420)
    arrays = dict(
        zip(("X", "y", "weights"), (a.reshape(420, *a.shape[2:])[order] for a in batch), strict=True)
    )
    arrays["groups"] = np.repeat(list("abcdefg"), 60)[order]
    check(arrays, {name: da.from_array(array, 45) for name, array in arrays.items()}, **options)


@pytest.mark.parametrize("chunks", [-1, 60, 97])
def test_offsets_and_labels_in_memory(batch, chunks):
    arrays = {"X": batch[0].reshape(420, 2), "y": batch[1].ravel()}
    lazy = {"X": da.from_array(arrays["X"], (chunks, 1))}
    check(arrays, lazy, offsets=[0, 0, 60, 60, 120, 180, 420, 420], cov="HC0")
    check(arrays, lazy, groups=[None, *(np.arange(1, 420) // 60).tolist()])


@pytest.mark.parametrize("rows", [-1, 7])
def test_the_shape_rule(rows, rng):
    x, cube = rng.normal(size=20).astype("f4"), rng.normal(size=(20, 3, 4)).astype("f4")
    fit = gpureg.fit(x, da.from_array(cube, (rows, 2, 3)), axis=0, weights=x**2)
    assert_same_fit(fit, gpureg.fit(x, cube, axis=0, weights=x**2), 1e-5)
    X, y = rng.normal(size=(3, 1, 20, 2)), rng.normal(size=(3, 4, 20))
    check({"X": X, "y": y}, {"X": da.from_array(X, (2, 1, rows, 2)), "y": da.from_array(y, (1, 3, -1))})
    check({"X": X, "y": y[0, 0]}, {"X": da.from_array(X, (2, 1, rows, 2))}, ridge=np.ones((3, 1)))
    check({"X": X[0, 0], "y": y[0, :1].T}, {"y": da.from_array(y[0, :1].T, rows)}, weights=2.0)
    lazy = da.from_array(y[0, 0], rows)
    filtered = gpureg.fit(lazy[lazy > -1], xr.DataArray(lazy**2).data[lazy > -1])
    np.testing.assert_allclose(filtered.params, lstsq(y[0, 0][y[0, 0] > -1], y[0, 0][y[0, 0] > -1] ** 2))


@pytest.mark.parametrize(("name", "digits"), [("Filip", 7), ("Longley", 11), ("Wampler1", 9)])
@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_nist_digits_survive_partitions(name, digits, kept_bytes, reference_data, monkeypatch):
    monkeypatch.setattr(spanning, "_KEPT_BYTES", kept_bytes)
    case = json.loads((reference_data / "nist" / f"{name}.json").read_text())
    X, y = np.array(case["x"], float).reshape(len(case["y"]), -1), np.array(case["y"], float)
    X = X ** np.arange(1, case["degree"] + 1) if case.get("degree") else X
    fit = gpureg.fit(da.from_array(X, (5, -1)), da.from_array(y, 5))
    assert fit.status == Status.OK
    np.testing.assert_allclose(fit.params, np.array(case["certified"]["coef"], float), 10.0**-digits)


@pytest.mark.parametrize("eager_history", [0, 1 << 20])
@pytest.mark.parametrize("function", [gpureg.fit_sgd, gpureg.fit_gd])
def test_iterative_fits(function, eager_history, batch, rng, monkeypatch):
    monkeypatch.setattr(histories, "_EAGER_HISTORY", eager_history)
    X, y = batch[0][:5], batch[1][:5]
    options = {"lr": [0.01, 0.3], "tol": 1e-2, "history": "full", "init": rng.normal(size=(5, 3))}
    fit, expected = function(da.from_array(X, (2, 25, 1)), y, **options), function(X, y, **options)
    with dask.config.set({"array.chunk-size": "3kB"}):
        in_blocks = function(da.from_array(X, (2, 25, 1)), y, **options)
    for found in (fit, in_blocks):
        for ours, theirs in ((found, expected), (found.sweep, expected.sweep)):
            assert_same_fit(ours, theirs)
            np.testing.assert_allclose(ours.history, theirs.history)
    with dask.config.set({"array.chunk-size": "1kB"}), pytest.raises(ValueError, match="rechunk"):
        function(da.from_array(X, (2, 25, 1)), y)


def test_rolling_fits(batch, rng):
    X, y, order = batch[0][:4], batch[1][:4], rng.permutation(60)
    fit = gpureg.fit_rolling(X, da.from_array(y, (3, -1)), window=9, order=order)
    expected = gpureg.fit_rolling(X, y, window=9, order=order)
    assert_same_fit(fit, expected)
    np.testing.assert_allclose(fit.predict(X, lag=1), expected.predict(X, lag=1))
    groups = order % 2
    fit = gpureg.fit_rolling(X[0], y[0], window=9, groups=da.from_array(groups, 20))
    assert_same_fit(fit, gpureg.fit_rolling(X[0], y[0], window=9, groups=groups))


@pytest.fixture
def df(batch):
    X, y, weights = batch
    table = pd.DataFrame(X.reshape(420, 2), columns=["a", "b"]).assign(y=y.ravel(), w=weights.ravel())
    table["key"] = np.repeat(["a", "b", "c", "d", None, "f", "g"], 60)
    table["day"] = pd.to_datetime(np.arange(420) % 2, unit="D", utc=True).tz_convert("Asia/Tokyo")
    return table.astype({"key": "category"}).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.parametrize("by", [None, "key", "day", ["key", "day"]], ids=str)
def test_frames(df, by):
    df = df[df.key.isin(["a", "b", "c"])] if by in (None, "day") else df
    lazy, model = dd.from_pandas(df, npartitions=5), {"y": "y", "x": ["a", "b"], "by": by, "weights": "w"}
    fit, expected = (gpureg.fit_frame(table, **model, cov="HAC", lags=1) for table in (lazy, df))
    pd.testing.assert_frame_equal(fit.to_frame(), expected.to_frame(), rtol=1e-8)
    pd.testing.assert_series_equal(fit.residuals(lazy).compute(), expected.residuals(df), rtol=1e-8)


def test_bad_calls_fail_before_any_work(df):
    X, y, lazy = da.ones((10, 2), chunks=5), da.ones(10, chunks=5), dd.from_pandas(df, npartitions=2)
    with dask.config.set(scheduler=refuse):
        for call, error, message in [
            (lambda: gpureg.fit(X, y[1:]), ValueError, "do not match"),
            (lambda: gpureg.fit(X, y, cov="HAC"), ValueError, "lags"),
            (lambda: gpureg.fit(X, y, groups=y[1:]), ValueError, "one label for each row"),
            (lambda: gpureg.fit(X[None], y, groups=y), ValueError, "one long table"),
            (lambda: gpureg.fit([0, 1], [0, 1]).predict(y), TypeError, "would load all of it"),
            (
                lambda: gpureg.fit(X.map_blocks(csr_array, meta=csr_array((0, 0))), y),
                TypeError,
                "blocks of X",
            ),
            (lambda: gpureg.Moments.of(X, y), TypeError, "would load all of it"),
            (lambda: gpureg.fit_frame(lazy, y="y", x="c"), ValueError, "no column 'c'"),
            (lambda: gpureg.fit_frame(lazy, y="y", x="key"), ValueError, "'key'"),
        ]:
            with pytest.raises(error, match=message):
                call()


@pytest.mark.parametrize("rows", [-1, 4])
def test_a_nan_is_placed_in_its_block(rows):
    y = np.ones((4, 8))
    y[3, 1] = np.nan
    with pytest.raises(ValueError, match=r"starts at \(2, 0\): y\[1, 1\] is NaN"):
        gpureg.fit(range(8), da.from_array(y, (2, rows)), nan_policy="raise")


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_worker_processes(client, batch, df):
    X, y, _ = batch
    with client.as_current(), dask.config.set(scheduler=client):
        for chunks in ((2, -1, -1), (4, 25, -1)):
            check({"X": X, "y": y}, {"X": da.from_array(X, chunks)}, cov="HAC", lags=3)
        model = {"y": "y", "x": ["a", "b"], "by": "key", "cov": "HC2"}
        fit = gpureg.fit_frame(dd.from_pandas(df, npartitions=4), **model)
        assert_same_fit(fit, gpureg.fit_frame(df, **model), errors=True)
        cube = xr.DataArray(y, dims=("site", "time"))
        xr.testing.assert_allclose(
            gpureg.fit_xarray(cube.chunk(site=3), dim="time").compute(), gpureg.fit_xarray(cube, dim="time")
        )


def test_the_device_is_the_workers_own(client, batch):
    """The workers get a stand-in GPU, and this process has none to find."""

    def pretend():
        import torch

        from gpureg.core import backends

        real = backends.requested_device
        backends.requested_device = lambda device: real("cpu") if device == "cuda:99" else real(device)
        return torch.cuda.device_count()

    assert max(client.run(pretend).values()) < 99
    X, y, _ = batch
    with dask.config.set(scheduler=client):
        for chunks in ((2, -1, -1), (4, 25, -1)):
            fit = gpureg.fit(da.from_array(X, chunks), y, cov="HAC", lags=1, device="cuda:99")
            assert_same_fit(fit, gpureg.fit(X, y, cov="HAC", lags=1), errors=True)
        with pytest.raises(RuntimeError, match="cannot be used"):
            gpureg.fit(da.from_array(X, chunks), y, device="cuda:98")


def test_a_worker_lost_mid_job(client, batch, tmp_path):
    X, y, _ = batch
    marker = tmp_path / "lost"

    def exit_once(block, block_id=None):
        if block_id == (0, 3) and not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)
        return block

    lazy = da.from_array(y, (-1, 10)).map_blocks(exit_once, meta=y[:0, :0])
    with dask.config.set(scheduler=client):
        check({"X": X, "y": y}, {"y": lazy}, cov="HC1")
    assert int(marker.read_text()) != os.getpid()
