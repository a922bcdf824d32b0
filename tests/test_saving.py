"""A loaded fit reports and predicts as the saved one did."""

import collections
import datetime as dt
import enum
import subprocess
import sys
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import cftime
import dask.array as da
import dask.dataframe as dd
import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from conftest import ROOT

import gpureg
from gpureg.core.storing import restore, store
from gpureg.inputs.axes import Axis
from gpureg.iterative import histories

FIELDS = "params status n_obs rank rss r2 adj_r2 sigma df_resid groups history n_iter lr".split()  # noqa: SIM905
ERRORS = ["stderr", "pvalue", "cov_params"]
PARIS = ZoneInfo("Europe/Paris")
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 12, 2)), RNG.normal(size=(3, 12))
CODES = np.arange(12) % 3
TICKS = 2**60 + RNG.integers(1000, size=(3, 12, 2))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit"


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, pd.DataFrame):
        pd.testing.assert_frame_equal(a, b, check_exact=True)
    elif isinstance(a, pd.Index):
        pd.testing.assert_index_equal(a, b, exact=True)
        assert repr(a) == repr(b)
    elif isinstance(a, pl.DataFrame | pa.Table):
        assert a.schema == b.schema and repr([list(c) for c in a]) == repr([list(c) for c in b])
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a.cpu(), b, rtol=0, atol=0, equal_nan=True)
    elif isinstance(a, np.ndarray) and a.dtype == object:
        assert repr(a.tolist()) == repr(b.tolist())
    else:
        np.testing.assert_array_equal(a, b, strict=True)


def reloaded(fit, path, *rows):
    """Check all that `fit` reports, and its predictions for `rows`."""
    fit.save(path)
    loaded = gpureg.load(path)
    assert type(loaded) is type(fit) and (loaded.sweep is None) == (fit.sweep is None)
    for a, b in [(fit, loaded), *[(fit.sweep, loaded.sweep)] * (fit.sweep is not None)]:
        for name in FIELDS + ERRORS * bool(a.setup.cov):
            assert_same(getattr(a, name), getattr(b, name))
        assert a.summary() == b.summary()
        assert_same(a.to_frame(), b.to_frame())
    if rows:
        assert_same(fit.predict(*rows), loaded.predict(*rows))
    return loaded


DENSE = {
    "plain": lambda: gpureg.fit(X, Y),
    "robust": lambda: gpureg.fit(X, Y, cov="HC1", intercept=False),
    "min_norm": lambda: gpureg.fit(X[..., [0, 0]], Y, singular="min_norm"),
    "float32": lambda: gpureg.fit(X.astype("f4"), Y.astype("f4"), cov="classical"),
    "shared": lambda: gpureg.fit(X[0], Y, cov="classical"),
    "origin": lambda: gpureg.fit(TICKS, Y, cov="classical"),
    "tensors": lambda: gpureg.fit(torch.tensor(X, requires_grad=True), torch.tensor(Y)),
    "dask": lambda: gpureg.fit(da.from_array(X, (2, 12, 2)), da.from_array(Y, (2, 12)), cov="classical"),
    "dask rows": lambda: gpureg.fit(da.from_array(X, (3, 6, 2)), da.from_array(Y, (3, 6)), cov="HC0"),
    "moments": lambda: gpureg.Moments.of(TICKS, Y).fit(cov="classical"),
    "sgd": lambda: gpureg.fit_sgd(X.astype("f4"), Y.astype("f4"), epochs=3, history="step"),
    "sweep": lambda: gpureg.fit_sgd(X, Y, lr=[0.01, 0.1], epochs=3, history="epoch", intercept=False),
    "dask sweep": lambda: gpureg.fit_gd(
        da.from_array(X, (2, 12, 2)), da.from_array(Y, (2, 12)), lr=[0.1, 0.5], history="full"
    ),
    "gd": lambda: gpureg.fit_gd(TICKS, Y, history="full"),
    "rolling": lambda: gpureg.fit_rolling(TICKS, Y, window=6, cov="classical"),
    "decay": lambda: gpureg.fit_rolling(X, Y, halflife=4, cov="classical", intercept=False),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense_fits_and_their_selections(name, path):
    fit = DENSE[name]()
    reloaded(fit, path, X)
    for key in (1, slice(None, None, -2), slice(0)):
        reloaded(fit[key], path, X[key])
    if isinstance(fit, gpureg.RollingFit):
        reloaded(fit.last(), path, X)
        reloaded(fit[..., -1], path, X)


def test_fits_of_each_back_end_load_on_the_cpu(target, path):
    x, y = target.tensor(X), target.tensor(Y)
    for fit in (
        gpureg.fit(x, y, cov="HC1"),
        gpureg.fit_sgd(x, y, epochs=2),
        gpureg.fit_rolling(x, y, window=6),
    ):
        fit.save(path)
        assert_same(fit.params, gpureg.load(path).params)
        assert repr(gpureg.load(path)) == repr(fit)
    gpureg.Moments.of(x, y).save(path)
    torch.testing.assert_close(gpureg.load(path).fit().params, gpureg.fit(x, y).params.cpu())


def test_curves_and_their_plots(path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setattr(histories, "_EAGER_HISTORY", 0)
    x, y, _ = gpureg.make_regressions(60, 30, 2)
    x[::2, :, 1] = x[::2, :, 0] + 0.05 * x[::2, :, 1]
    fit = gpureg.fit_gd(x, y, lr=[0.1, 0.5], max_iter=3000, history="full")
    assert fit.setup.curves is not None
    sizes = []
    for part in (fit, fit[[7, 2]], fit.sweep[1, 4]):
        drawn = [gpureg.plot.loss(own).lines for own in (part, reloaded(part, path))]
        for a, b in zip(*drawn, strict=True):
            assert_same(a.get_xydata(), b.get_xydata())
        sizes.append(path.stat().st_size)
    matplotlib.pyplot.close("all")
    assert sizes[1] < sizes[0] / 10


DAYS = pd.date_range("2024-10-26", periods=3, tz=PARIS, name="day")
LABELS = {
    "text": ["a", "é\0", "\ud800"],
    "numpy text": np.array(["a", "bb", ""]),
    "bytes": [b"a", b"\xff\0", b""],
    "huge": [2**70, -1, 0],
    "uint64": np.array([2**64 - 1, 1, 0], "u8"),
    "floats": [0.1, -np.inf, 3.0],
    "mixed": [True, "1", 2.5],
    "days": np.array(["2020-01-01", "2020-01-02", "1500-01-01"], "M8[D]"),
    "dates": [dt.date(2020, 1, day) for day in (1, 2, 3)],
    "clocks": [dt.time(1), dt.time(2, 3, 4, 5), dt.time(3, fold=1)],
    "durations": [dt.timedelta(-1, 2, 3), dt.timedelta(0), pd.Timedelta(1, "ns")],
    "zoned": [dt.datetime(2024, 10, day, 2, 30, tzinfo=PARIS, fold=1) for day in (26, 27, 28)],
    "offsets": [dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=h))) for h in (0, 1, -5.5)],
    "timestamps": list(DAYS + pd.Timedelta(1, "ns")),
    "decimals": [Decimal("1.10"), Decimal("-1E+30"), Decimal(0)],
    "uuids": [uuid.UUID(int=number) for number in (1, 2, 2**127)],
    "cftime": [cftime.Datetime360Day(2000, 2, day) for day in (28, 29, 30)],
    "calendars": [cftime.datetime(year, 1, 1, calendar="julian") for year in (1, 2, 3)],
    "tuples": [("a", 1, dt.date(2020, 1, 1)), ("a", 2, dt.date(2020, 1, 1)), ("b", 1, dt.date(2021, 1, 1))],
    "numpy tuples": list(zip(np.array(["a", "b", "c"]), np.arange(3, dtype="i2"), strict=True)),
}
INDEXES = {
    "range": pd.RangeIndex(2, 11, 3, name=("a", 1)),
    "objects": pd.Index(["a", "b", "c"], dtype=object),
    "str": pd.Index(["a", "b", "c"]),
    "string": pd.Index(["a", None, "c"], dtype="string[python]"),
    "Int": pd.Index([2**62 + 1, None, 3], dtype="Int64"),
    "Float": pd.Index([0.5, None, 3], dtype="Float32"),
    "boolean": pd.Index([True, None, False], dtype="boolean"),
    "arrow": pd.Index([1, None, 3], dtype="int16[pyarrow]"),
    "zoned": DAYS,
    "naive": pd.date_range("2020", periods=3, freq="MS", unit="s"),
    "spans": pd.timedelta_range("1h", periods=3, freq="h"),
    "periods": pd.period_range("2020", periods=3, freq="Q-MAR"),
    "months": pd.period_range("2020", periods=3, freq="2M"),
    "intervals": pd.interval_range(DAYS[0], periods=3, closed="left"),
    "cut": pd.CategoricalIndex(pd.cut([0.1, 1.5, 7], [0, 1, 2, 5, 9])),
    "categories": pd.CategoricalIndex(["b", None, "a"], ["z", "b", "a"], ordered=True),
    "levels": pd.MultiIndex.from_arrays([["a", "a", "b"], DAYS], names=["shop", None]),
}


@pytest.mark.parametrize("labels", [*LABELS.values(), *INDEXES.values()], ids=[*LABELS, *INDEXES])
def test_labels(labels, path):
    groups = [labels[code] for code in CODES] if isinstance(labels, list) else labels[CODES]
    fit = gpureg.fit(X[0], Y[0], groups=groups, cov="classical")
    if labels is LABELS["text"]:  # which no frame can hold
        fit.save(path)
        return assert_same(fit.groups, gpureg.load(path).groups)
    loaded = reloaded(fit, path, X[0], groups)
    assert_same(loaded.group(labels[0]).params, fit.group(labels[0]).params)
    reloaded(fit[1:], path, X[0], groups)


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint32, torch.bfloat16])
def test_labels_in_a_tensor(dtype, path):
    groups = torch.tensor(CODES).to(dtype)
    reloaded(gpureg.fit(torch.tensor(X[0]), torch.tensor(Y[0]), groups=groups)[1:], path, X[0], groups)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_pandas_keys_and_indexes(index, path):
    df = pd.DataFrame({"x": X[0, :, 0], "y": Y[0], "key": index[CODES].to_flat_index()}, index[CODES])
    reloaded(gpureg.fit_frame(df, y="y", x="x", by="key"), path, df)
    reloaded(gpureg.fit_frame(df[:3].set_axis(index), y="y", x="x", method="rolling", window=2), path)
    fit = gpureg.fit(X[0], pd.DataFrame(Y, index))
    assert_same(reloaded(fit, path).setup.labelling.batch[0].labels, index)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.from_pandas, pa.table, lambda df: dd.from_pandas(df, 2)]
)
def test_frames(convert, path):
    keys = {
        "shop": pd.Categorical(["b", "a", "c"])[CODES],
        "day": DAYS[CODES],
        "name": np.array(list("uvw"))[CODES],
    }
    df = convert(pd.DataFrame({"x": X[0, :, 0], "y": Y[0], **keys}))
    fit = gpureg.fit_frame(df, y="y", x="x", by=list(keys), cov="classical")
    for part in (fit, fit[::-2], fit[1]):
        reloaded(part, path, df)
    if not isinstance(df, dd.DataFrame):
        fit = gpureg.fit_frame(df, y="y", x="x", by="name", method="rolling", window=3)
        assert_same(reloaded(fit, path, df).last().to_frame(), fit.last().to_frame())
        assert_same(reloaded(fit[4:], path, df[4:]).last().to_frame(), fit[4:].last().to_frame())
        for part in (fit.last(), fit.last()[1:], fit.group("v"), fit[5]):
            reloaded(part, path)


def test_objects_in_polars(path):
    keys = pl.Series([LABELS["uuids"][code] for code in CODES], dtype=pl.Object)
    df = pl.DataFrame({"x": X[0, :, 0], "y": Y[0], "key": keys})
    reloaded(gpureg.fit_frame(df, y="y", x="x", by="key"), path, df)


def test_loaded_coordinates_still_guard_the_input(path):
    times = xr.date_range("2000", periods=3, calendar="noleap", use_cftime=True)
    x, y = xr.DataArray(X, {"t": times}, ("t", "n", "d")), xr.DataArray(Y, {"t": times}, ("t", "n"))
    with pytest.raises(ValueError, match="'t' coordinates"):
        reloaded(gpureg.fit(x, y), path, x).predict(x[::-1])


@pytest.mark.parametrize("x, groups", [(X, None), (TICKS[0], np.array(list("abc"))[CODES])])
def test_moments_go_on_adding(x, groups, path):
    moments = gpureg.Moments.of(x, Y if groups is None else Y[0], groups=groups)
    for own in (moments, moments + moments):
        own.save(str(path))
        fits = [(part + moments).fit(cov="classical") for part in (own, gpureg.load(path))]
        assert_same(*(fit.to_frame() for fit in fits))
        assert_same(own.fit().params, gpureg.load(path).fit().params)


def test_a_selection_and_a_broadcast_tensor_stay_small(path):
    df = pd.DataFrame({"x": RNG.normal(size=30_000), "y": 1.0, "key": np.arange(30_000) // 3})
    for options in ({"by": "key"}, {"method": "rolling", "window": 3}):
        gpureg.fit_frame(df.set_axis(df.x), y="y", x="x", **options)[5:7].save(path)
        assert path.stat().st_size < 8000
    store(path, Axis(labels=torch.ones(2, 1).expand(2, 10**6)))
    assert path.stat().st_size < 1000 and restore(path, [Axis], Axis._asdict)["labels"].stride() == (1, 0)


def test_plain_containers(path):
    state = {
        "a": {"mean": np.float32("nan"), "levels": ["u", 1, None, float("nan"), (), [-0.0]]},
        "b": [np.eye(2), np.array(3), np.array([["a", 1], [(), (1, 2)]], object), np.bool_(True), {}],
        "c": np.array([np.timedelta64(1, "D"), np.timedelta64(1, "ns"), pd.NA, pd.NaT], object),
    }
    store(path, Axis(labels=state))
    assert repr(restore(path, [Axis], lambda axis: axis.labels)) == repr(state)


class Colour(enum.IntEnum):
    RED = 1


class Name(str):
    pass


@pytest.mark.parametrize("label", [Colour.RED, Name("a"), collections.namedtuple("Pair", "a b")(1, 2)])
def test_other_labels_are_refused_before_the_file_is_touched(label, path):
    path.write_text("old")
    with pytest.raises(TypeError, match=type(label).__name__):
        gpureg.fit(X[0], Y[0], groups=[("a", label)] * 12).save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_another_process_needs_no_frame_library(path):
    fit = gpureg.fit(X[0], Y[0], groups=[("a", int(code)) for code in CODES])
    fit.save(path)
    program = (
        "import sys; sys.modules.update(pandas=None, polars=None, pyarrow=None); import gpureg;"
        "print(gpureg.load(sys.argv[1]).predict([[1, 2]], [('a', 1)]).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, path], text=True, cwd=ROOT)
    assert printed.strip() == str(fit.predict([[1, 2]], [("a", 1)]).tolist())
