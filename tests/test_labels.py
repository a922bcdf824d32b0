"""Labelled input is never paired wrongly: indexes, column names, coordinates, time zones and key types."""

import datetime as dt
import pickle
import uuid

import dask.dataframe as dd
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import gpureg
from gpureg import Moments, fit, fit_frame, fit_gd, fit_rolling, fit_sgd, fit_xarray

LIBRARIES = pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
BOTH_REMEDIES = r"Align them.*to_numpy\(\)"


@pytest.fixture
def df(rng):
    df = pd.DataFrame(rng.normal(size=(24, 2)), columns=["a", "b"])
    df["y"] = 1 + 2 * df.a - 3 * df.b + rng.normal(size=24)
    return df.assign(w=rng.uniform(1, 2, 24), k=list("pq") * 12, t=rng.permutation(24))


@pytest.fixture
def cube(rng):
    coords = {"site": list("uvw"), "time": range(8), "feature": ["a", "b"]}
    X = xr.DataArray(rng.normal(size=(3, 8, 2)), coords)
    return X, X.sum("feature") + rng.normal(size=(3, 8))


MISALIGNED = {
    "y": lambda df, other: fit(df[["a", "b"]], other.y),
    "column y": lambda df, other: fit(df.a, other[["y"]]),
    "targets": lambda df, other: fit(df.a, other[["y", "b"]], axis=0),
    "weights": lambda df, other: fit(df.a.to_numpy(), df.y, weights=other.w),
    "groups": lambda df, other: fit(df.a, df.y, groups=other.k),
    "order": lambda df, other: fit_rolling(df.a, df.y, order=other.t),
    "sgd": lambda df, other: fit_sgd(df.a, other.y),
    "gd": lambda df, other: fit_gd(df.a, other.y),
    "loss": lambda df, other: gpureg.loss_and_grad(df.a, other.y, [0, 0]),
    "moments": lambda df, other: Moments.of(df.a, other.y),
    "residuals": lambda df, other: fit(df.a, df.y).residuals(df.a, other.y),
    "predict": lambda df, other: fit(df.a, df.y, groups=df.k).predict(df.a, other.k),
    "rolling residuals": lambda df, other: fit_rolling(df.a, df.y).residuals(df.a, other.y),
    "frame weights": lambda df, other: fit_frame(df, y="y", x="a", weights=other.w),
    "frame order": lambda df, other: fit_frame(df, y="y", x="a", method="rolling", order=other.t),
    "frame residuals": lambda df, other: fit_frame(df, y="y", x="a").residuals(df, other.y),
    "frame groups": lambda df, other: fit_frame(df, y="y", x="a", by="k").predict(df, other.k),
    "cube feature": lambda df, other: fit_xarray(df.y.to_xarray(), other.a, dim="index"),
    "cube weights": lambda df, other: fit_xarray(df.y.to_xarray(), dim="index", weights=other.w),
    "cube coordinate": lambda df, other: fit_xarray(df.y.to_xarray(), other.a.to_xarray(), dim="index"),
    "DataArrays": lambda df, other: fit(df.a.to_xarray(), other.y.to_xarray()),
    "lazy DataArrays": lambda df, other: fit(df.a.to_xarray().chunk(9), other.y.to_xarray()),
    "Dask and xarray": lambda df, other: fit(dd.from_pandas(df, 2).a, other.y.to_xarray()),
    "a list": lambda df, other: fit(df.a.to_numpy(), [df.y, other.y]),
    "plot": lambda df, other: gpureg.plot.fit(fit(df[["a"]], df.y), df, other.y, ax=Figure().subplots()),
    "narwhals": lambda df, other: fit(nw.from_native(df[["a"]]), other.y),
    "Dask": lambda df, other: fit(dd.from_pandas(df, 2)[["a", "t"]], dd.from_pandas(other, 3, sort=False).y),
    "Dask and pandas": lambda df, other: fit(dd.from_pandas(df, 2).a, df.y, groups=other.k),
}


@pytest.mark.parametrize("call", MISALIGNED.values(), ids=MISALIGNED)
def test_rows_in_another_order_are_refused(df, call):
    call(df, df.copy())
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        call(df, df.sort_values("y"))


def test_unlabelled_input_pairs_by_position(df):
    other = df.sort_values("y")
    assert_array_equal(fit(df.a, other.y.to_numpy()).params, fit(df.a.to_numpy(), other.y).params)
    weights = df[["w", "t"]]  # columns with names of their own
    assert fit(df.a, df[["y", "b"]], weights=weights, axis=0).ok.all()
    with pytest.raises(ValueError, match="column names"):
        fit(df.a, df[["w", "t"]], weights=df[["t", "w"]], axis=0)


def test_the_same_labels_in_other_types_agree(df):
    zoned = df.set_axis(pd.date_range("2024", periods=24, freq="h", tz="Europe/Berlin"))
    for x, y in [
        (dd.from_pandas(zoned, 2).a, zoned.y),
        (zoned.a.tz_convert("UTC"), zoned.y),
        (df.a.set_axis(df.index.astype("Int64")), df.y),
    ]:
        assert_allclose(fit(x, y).params, fit(df.a, df.y).params)


def test_the_problems_of_dataarrays_must_agree(cube):
    X, y = cube
    fitted = fit(X, y)
    assert_array_equal(fitted.predict(X[..., ::-1]), fitted.predict(X.values))
    assert_array_equal(fit(X, y.T, axis=0).params, fitted.params)
    for call in (
        lambda: fit(X, y[::-1]),
        lambda: fitted.predict(X[::-1]),
        lambda: fit_rolling(X, y)[:, -1].predict(X[::-1]),
        lambda: Moments.of(X, y) + Moments.of(X[::-1], y[::-1]),
        lambda: fit(X[:, :3].drop_vars(["site", "time"]), y[:, :3].T),
    ):
        with pytest.raises(ValueError, match=BOTH_REMEDIES):
            call()
    assert_array_equal(fitted[::-1].predict(X[::-1]), fitted.predict(X)[::-1])


@LIBRARIES
@pytest.mark.parametrize("function", [fit, fit_gd, fit_sgd, fit_rolling, lambda *Xy: Moments.of(*Xy).fit()])
def test_features_are_matched_by_name(df, convert, function):
    fitted = pickle.loads(pickle.dumps(function(convert(df[["a", "b"]]), df.y)))
    expected = fitted.predict(df[["a", "b"]].to_numpy())
    assert_array_equal(fitted.predict(convert(df[["b", "a"]])), expected)
    assert_allclose(fitted.residuals(convert(df[["k", "b", "a"]]), df.y), df.y - expected)
    with pytest.raises(ValueError, match="no column 'b'"):
        fitted.predict(convert(df[["a", "w"]]))


def test_names_outlast_selection_sweeps_and_dask(df):
    X, lazy = df[["a", "b"]], dd.from_pandas(df, 2)
    for fitted in (fit(X, [df.y])[0], fit_gd(X, df.y, lr=[0.1, 0.5]).sweep, fit(lazy[["a", "b"]], lazy.y)):
        assert_array_equal(fitted.predict(df[["b", "a"]]), fitted.predict(X.to_numpy()))
    with pytest.raises(ValueError, match="repeated"):
        fit(X, df.y).predict(df[["b", "a", "a"]])


@LIBRARIES
def test_chunks_are_matched_by_name(df, convert):
    first = Moments.of(convert(df[["a", "b", "t"]][:10]), df.y[:10].to_numpy())
    total = first + Moments.of(convert(df[["t", "a", "b"]][10:]), df.y[10:].to_numpy())
    assert_allclose(total.fit().params, fit(df[["a", "b", "t"]], df.y).params)
    with pytest.raises(ValueError, match="no column 't'"):
        first + Moments.of(df[["a", "b", "w"]], df.y)


def test_options_are_matched_by_label(df, cube):
    ridge, ordered = pd.Series({"q": 1e6, "unused": 5.0, "p": 0.0}), [0, 1e6]
    for call in (
        lambda ridge: fit_frame(df, y="y", x="a", by="k", ridge=ridge),
        lambda ridge: fit_frame(dd.from_pandas(df, 2), y="y", x="a", by="k", ridge=ridge),
        lambda ridge: fit_frame(df, y="y", x="a", by="k", ridge=ridge, method="rolling"),
        lambda ridge: fit_gd(df.a, df.y, groups=df.k, ridge=ridge),
        lambda ridge: Moments.of(df.a, df.y, groups=df.k).fit(ridge=ridge),
        lambda ridge: fit(df.a, df[["y", "b"]].set_axis(["p", "q"], axis=1), axis=0, ridge=ridge),
    ):
        assert_array_equal(call(ridge).params, call(ordered).params)
        for wrong in (ridge[:2], pd.Series(ordered), pd.concat([ridge, ridge])):
            with pytest.raises(ValueError, match="ridge is matched by label"):
                call(wrong)
    X, y = cube
    ridge = xr.DataArray([0.0, 5, 50], {"site": list("uvw")})
    expected = fit(X, y, ridge=ridge.values).coef
    assert_array_equal(fit(X, y, ridge=ridge[::-1]).coef, expected)
    assert_array_equal(fit(X.chunk(site=1), y, ridge=ridge[::-1]).coef, expected)
    assert_array_equal(
        fit_xarray(y, X.to_dataset("feature"), dim="time", ridge=ridge[::-1]).coef_a, expected[:, 0]
    )


def test_an_index_of_several_keys_is_matched_by_its_names(df):
    df["j"] = np.where(df.t < 12, "p", "q")
    ridge = df.groupby(["k", "j"]).w.sum()
    fits = [
        fit_frame(df, y="y", x="a", by=["k", "j"], ridge=own) for own in (ridge.swaplevel(), ridge.values)
    ]
    assert_array_equal(fits[0].params, fits[1].params)


def test_parameters_are_matched_by_name(df):
    X, named = df[["a", "b"]], pd.Series({"b": -3.0, "const": 1, "a": 2})
    by_name, by_place = (gpureg.loss_and_grad(X, df.y, own) for own in (named, [1, 2, -3]))
    assert by_name.loss == by_place.loss and by_name.grad.tolist() == by_place.grad[[2, 0, 1]].tolist()
    still = {"method": "gd", "init": named, "lr": 1e-12, "max_iter": 1}
    assert_allclose(fit_frame(df, y="y", x=["a", "b"], **still).coef, [2, -3])
    assert_allclose(fit_xarray(df.y.to_xarray(), df[["a", "b"]].to_xarray(), dim="index", **still).coef_a, 2)
    init = pd.DataFrame({"coef_b": [1.0, 2], "coef_a": [3, 4], "intercept": [5, 6]}, ["q", "p"])
    fits = [fit_gd(X, df.y, groups=df.k, init=own, max_iter=1) for own in (init, [[6, 4, 2], [5, 3, 1]])]
    assert_array_equal(fits[0].params, fits[1].params)


@pytest.fixture
def hours():
    """The group of local hour h has the slope h."""
    time = pd.date_range("2024-01-01 09:00", periods=5, freq="h", tz="Europe/Berlin").repeat(2)
    return pd.DataFrame({"time": time, "k": "p", "x": [0.0, 1] * 5, "y": time.hour * np.tile([0.0, 1], 5)})


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, dd.from_pandas])
@pytest.mark.parametrize("by", [["time"], ["k", "time"]], ids=str)
def test_a_time_without_a_zone_is_in_the_keys_zone(hours, convert, by):
    table = convert(hours, 2) if convert is dd.from_pandas else convert(hours)
    fitted = fit_frame(table, y="y", x="x", by=by)
    for time in (
        *("2024-01-01 11:00", dt.datetime(2024, 1, 1, 11), pd.Timestamp("2024-01-01 11:00")),
        *("2024-01-01T10:00Z", pd.Timestamp("2024-01-01 19:00", tz="Asia/Tokyo")),
    ):
        assert_allclose(fitted.group(("p", time)[-len(by) :]).coef, [11])
    assert_allclose([fitted.group(label).coef[0] for label in fitted.groups], range(9, 14))
    for times in (
        hours.time.dt.tz_localize(None),
        hours.time.dt.tz_convert("UTC"),
        hours.time.dt.tz_convert("EST"),
    ):
        for library in (pd.DataFrame, pl.from_pandas, pa.Table.from_pandas):
            assert_allclose(fitted.predict(library(hours.assign(time=times))), hours.y, atol=1e-12)


@pytest.mark.parametrize(
    "form", [pd.Series, list, pd.Categorical, lambda time: time.convert_dtypes(dtype_backend="pyarrow")]
)
def test_zones_of_other_columns_and_of_streams(hours, form):
    x, y, keys = hours.x.to_numpy(), hours.y.to_numpy(), form(hours.time)
    chunks = Moments.of(x[:3], y[:3], groups=keys[:3]) + Moments.of(x[3:], y[3:], groups=keys[3:])
    for fitted in (fit(x, y, groups=keys), chunks.fit(), fit_rolling(x, y, groups=keys)):
        assert_allclose(fitted.group("2024-01-01 11:00").coef.ravel()[-1], 11)
    assert_allclose(
        chunks.fit().predict(x, hours.time.to_numpy("M8[ns]")), y, atol=1e-12
    )  # NumPy's are in UTC
    assert_allclose(chunks.fit().predict(np.ones(5), chunks.fit().to_frame().group), range(9, 14))
    points = gpureg.plot.fit(chunks.fit(), x, y, groups=keys, ax=Figure().subplots()).collections
    assert [len(own.get_offsets()) for own in points] == [2] * 5
    with pytest.raises(ValueError, match="no zone"):
        chunks + Moments.of(x, y, groups=hours.time.dt.tz_localize(None))


def test_a_time_that_the_clocks_show_twice(hours):
    hours["time"] = pd.date_range("2024-10-27 00:00", periods=5, freq="h", tz="Europe/Berlin").repeat(2)
    fitted = fit_frame(hours, y="y", x="x", by="time")
    assert_allclose(fitted.group("2024-10-27T02:00+01:00").coef, [12])
    with pytest.raises(ValueError, match=r"twice.*offset"):
        fitted.group("2024-10-27 02:00")


@LIBRARIES
@pytest.mark.parametrize("method", ["exact", "rolling"])
def test_keys_of_another_type_are_refused(df, convert, method):
    df["id"] = df.t % 3
    for by in ("id", ["k", "id"]):
        fitted = fit_frame(convert(df), y="y", x="a", by=by, method=method)
        with pytest.raises(TypeError, match=r"numbers.*int.*text.*str"):
            fitted.predict(convert(df.astype({"id": str})))
        assert_array_equal(fitted.predict(convert(df.astype({"id": float}))), fitted.predict(convert(df)))
        assert np.isnan(np.asarray(fitted.predict(convert(df.assign(id=7))))).all()


def test_date_keys_of_two_resolutions():
    keys = np.array(["1500-01-01", "2020-01-01"], "M8[s]")
    total = Moments.of([0, 1], [0, 1], groups=keys) + Moments.of([2], [2], groups=keys[1:].astype("M8[ns]"))
    assert [total.fit().group(day).n_obs for day in ("1500-01-01", "2020-01-01")] == [1, 2]


def test_other_meetings_of_key_types(df):
    with pytest.raises(TypeError, match=r"text.*numbers"):
        fit(df.a, df.y, groups=df.k).predict(df.a, df.t)
    with pytest.raises(TypeError, match=r"numbers.*text"):
        Moments.of(df.a, df.y, groups=df.t) + Moments.of(df.a, df.y, groups=df.t.astype(str))
    with pytest.raises(KeyError, match=r"numbers.*text"):
        fit(df.a, df.y, groups=df.t).group("3")


def test_one_row_of_a_grouped_rolling_fit_scores_only_its_series(df):
    fitted = fit_frame(df, y="y", x="a", by="k", method="rolling")
    with pytest.raises(ValueError, match=r"other series.*fit\.group"):
        fitted[..., -1].predict(df)
    own = df[df.k == "q"]
    for latest in (fitted[-1], fitted.group("q")[-1]):
        assert_allclose(latest.predict(own), fit(own.a, own.y).predict(own.a))


def test_a_rolling_fit_of_series_refuses_moved_rows(df):
    with pytest.raises(ValueError, match="index of the input shows"):
        fit_rolling(df.a, df.y).predict(df.a[::-1])
    for call in (
        lambda: fit_rolling(df.a[:20], df.y[:20]).predict(df.a[4:]),
        lambda: fit_rolling(df.a, df.y).residuals(df.a.to_numpy(), df.y[::-1]),
        lambda: fit_rolling(df.a.to_xarray().chunk(), df.y).predict(df.a[::-1]),
    ):
        with pytest.raises(ValueError, match="index of the input shows"):
            call()
    with pytest.raises(ValueError, match="other series"):
        fit_rolling(df[["a"]], df.y, groups=df.k)[-1].predict(df)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_polars_and_arrow_get_nulls(df, convert):
    df.loc[0, "k"], df.loc[1, "a"] = "alone", np.nan
    fitted = fit_frame(convert(df), y="y", x="a", by="k", cov="classical")
    tables = [fitted.to_frame(), fit(df.a, df.y, groups=df.k, cov="HC0").to_frame("polars")]
    tables += [
        fit_frame(df, y="y", x="a", by="k", cov="HC0").to_frame(name) for name in ("polars", "pyarrow")
    ]
    for table in map(pl.DataFrame, tables):
        floats = table.drop("n_obs", "status", "df_resid", "status_name")[:, 1:]
    assert floats.null_count().row(0) == (1,) * floats.width
    for column in (fitted.predict(convert(df)), fitted.residuals(convert(df))):
        assert pl.Series(column).is_null().arg_true().to_list() == [0, 1]


@LIBRARIES
def test_narwhals_frames(df, convert):
    wrapped, expected = nw.from_native(convert(df)), fit(df.a, df.y, groups=df.k)
    fitted = fit_frame(wrapped, y="y", x="a", by="k")
    assert_array_equal(fitted.params, expected.params)
    assert_array_equal(fit(wrapped.select("a"), wrapped["y"], groups=wrapped["k"]).params, expected.params)
    assert_array_equal(fitted.predict(wrapped), expected.predict(df.a, df.k))


@pytest.mark.parametrize("kind", ["uuid", "runs"])
@pytest.mark.parametrize("in_pandas", [False, True])
def test_arrow_keys_that_arrow_cannot_hash(df, kind, in_pandas):
    labels = [uuid.UUID(int=7), uuid.UUID(int=9)] if kind == "uuid" else [7, 9]
    keys = [labels[row // 12] for row in range(24)]
    column = (
        pa.array([key.bytes for key in keys], pa.uuid())
        if kind == "uuid"
        else pc.run_end_encode(pa.array(keys))
    )
    table = pa.table({"id": column, "a": df.a, "y": df.y})
    table = table.to_pandas(types_mapper=pd.ArrowDtype) if in_pandas else table
    fitted = fit_frame(table, y="y", x="a", by="id")
    assert_allclose(fitted.group(labels[1]).params, fit(df.a[12:], df.y[12:]).params)
    assert len(fitted.to_frame()) == 2
    assert_array_equal(fitted.predict(table), fit(df.a, df.y, groups=table["id"]).predict(df.a, keys))


def test_cudf_columns_go_through_pandas(df):
    def refuse(*_):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed")

    def on_gpu(column):
        members = {"__module__": "cudf.core.series", "to_pandas": lambda _: column, "__array__": refuse}
        return type("Series", (), members)()

    assert_array_equal(
        fit(*map(on_gpu, (df.a, df.y)), groups=on_gpu(df.k)).params, fit(df.a, df.y, groups=df.k).params
    )


def test_natural_mistakes_name_the_remedy(df):
    with pytest.raises(TypeError, match="indexed by the keys"):
        fit_frame(df, y="y", x="a", by="k", ridge="w")
    for x in (pl.col("a") * 2, ["b", pl.col("a")]):
        with pytest.raises(TypeError, match="with_columns"):
            fit_frame(pl.from_pandas(df), y="y", x=x)
