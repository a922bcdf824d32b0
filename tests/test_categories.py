"""Frames with categories, dates and several targets."""

import datetime as dt

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from real_data import flights, grunfeld

import gpureg
from gpureg import Status, fit_frame

LIBRARIES = pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])


@pytest.fixture
def shops(rng):
    """Shop "all" has every size, "no_m" lacks a later one, and "no_l" lacks the first, "l"."""
    sizes = {"all": "lms", "no_l": "ms", "no_m": "ls"}
    rows = [(shop, size) for shop, own in sizes.items() for size in own * (12 // len(own))]
    df = pd.DataFrame(rows, columns=["shop", "size"]).assign(price=rng.uniform(1, 3, 36))
    df["sales"] = df["size"].map({"l": 9, "m": 5, "s": 2}) - df.price + rng.normal(0, 0.3, 36)
    return df.sample(frac=1, random_state=0).reset_index(drop=True)


def by_statsmodels(df, shop, **options):
    return smf.ols("sales ~ size + price", df[df.shop == shop]).fit(**options)


@LIBRARIES
def test_flights_by_airport(compiled_target, convert):
    df = flights().assign(origin=lambda own: own.origin.mask(own.index % 50 == 0))
    model = {"y": "arr_delay", "x": ["origin", "dep_delay"], "by": "dest"}
    result = compiled_target.run(fit_frame, convert(df), **model, cov="HC1")
    assert result.param_names == ["intercept", "origin[JFK]", "origin[LGA]", "dep_delay"] and result.ok.all()
    predicted = np.asarray(result.predict(convert(df)), float)
    for dest, own in df.groupby("dest"):
        truth = smf.ols("arr_delay ~ origin + dep_delay", own).fit(cov_type="HC1")
        assert_allclose([result.group(dest).params, result.group(dest).stderr], [truth.params, truth.bse])
        assert_allclose(predicted[own.index], truth.predict(own).reindex(own.index))


def test_the_baseline_never_shifts(target, shops):
    result = target.run(fit_frame, shops, y="sales", x=["size", "price"], by="shop", cov="classical")
    assert result.status.tolist() == [Status.OK, Status.RANK_DEFICIENT, Status.RANK_DEFICIENT]
    unknown = [[False] * 4, [True, True, True, False], [False, True, False, False]]
    for values in (result.params, result.stderr, result.pvalue, result.conf_int()[..., 0]):
        assert np.isnan(values).tolist() == unknown
    assert np.isnan(result.intercept[1]) and np.isnan(result.t_test({"size[s]": 1}).pvalue[1])
    assert_allclose(result.stderr[1, -1], by_statsmodels(shops, "no_l").bse.price)
    assert_allclose(result.params[2, [0, 2, 3]], by_statsmodels(shops, "no_m").params)

    new = pd.DataFrame({"size": ["l", "m", "s", "xl", None], "price": 2.0})
    for shop, seen in (("all", [0, 1, 2]), ("no_l", [1, 2]), ("no_m", [0, 2])):
        truth = by_statsmodels(shops, shop).get_prediction(new.iloc[seen]).summary_frame()
        expected = truth.set_axis(seen).reindex(new.index)
        assert_allclose(result.predict(new.assign(shop=shop)), expected["mean"])
        assert_allclose(result.group(shop).predict_interval(new).high, expected.obs_ci_upper)


@pytest.mark.parametrize(
    "options",
    [{"ridge": 0.1}, {"singular": "min_norm"}, {"method": "gd"}, {"method": "sgd", "lr": [0.01, 0.1]}],
)
def test_no_method_shows_a_level_that_a_group_lacks(compiled_target, shops, options):
    result = compiled_target.run(fit_frame, shops, y="sales", x=["size", "price"], by="shop", **options)
    assert np.isnan(result.params).sum(1).tolist() == [0, 3, 1] and not result.ok[1:].any()
    assert result.predict(shops.assign(size="m")).isna().equals(shops.shop == "no_m")


@pytest.mark.parametrize("gap", ["sales", "price", "weight"])
def test_a_level_counts_only_in_rows_that_are_used(shops, gap):
    shops["weight"] = 1.0
    absent = (shops.shop == "all") & (shops["size"] == "l")
    model = {"y": "sales", "x": ["size", "price"], "by": "shop", "weights": "weight"}
    gappy = shops.assign(**{gap: shops[gap].mask(absent, 0.0 if gap == "weight" else np.nan)})
    pd.testing.assert_frame_equal(
        fit_frame(gappy, **model).to_frame(), fit_frame(shops[~absent], **model).to_frame()
    )


def test_a_group_needs_rows_only_for_the_levels_that_it_has(rng):
    df = pd.DataFrame({"shop": list("aaaaaaaabbbcc"), "day": list("0123456603312"), "x": rng.normal(size=13)})
    result = fit_frame(df.assign(y=2 * df.x), y="y", x=["x", "day"], by="shop")
    assert result.status.tolist() == [Status.OK, Status.RANK_DEFICIENT, Status.TOO_FEW_ROWS]
    assert_allclose(result.coef[:, 0], [2, 2, np.nan])


def test_levels_keep_their_own_order_and_unused_ones_go(shops):
    order = ["xs", "s", "m", "l"]
    own = shops.assign(size=pd.Categorical(shops["size"], order))
    frames = [own, pa.table(own), pa.table(own).to_pandas(types_mapper=pd.ArrowDtype)]
    for df in (*frames, pl.from_pandas(shops).cast({"size": pl.Enum(order)})):
        assert fit_frame(df, y="sales", x="size").param_names == ["intercept", "size[m]", "size[l]"]
    for df in (pl.from_pandas(own), shops.astype({"size": object})):
        assert fit_frame(df, y="sales", x="size").param_names == ["intercept", "size[m]", "size[s]"]
    result = fit_frame(own, y="sales", x="size")
    assert_allclose(result.predict(pl.from_pandas(shops)), result.predict(own))


def test_a_column_of_one_level_has_no_indicator(shops):
    result = fit_frame(shops.assign(size=["l"] * 35 + [None]), y="sales", x=["size", "price"])
    assert result.param_names == ["intercept", "price"] and result.n_obs == 35
    assert result.predict(shops).notna().equals(shops["size"] == "l")


def test_indicators_do_not_widen_float32(shops):
    narrow = shops.astype({"price": "float32", "sales": "float32"})
    assert fit_frame(narrow, y="sales", x=["size", "price"]).params.dtype == np.float32


def test_empty_frames_and_gaps(shops):
    model = {"y": "sales", "x": ["size", "price"]}
    assert fit_frame(shops[:0], **model, by="shop").shape == (0,)
    nothing = fit_frame(shops.assign(sales=np.nan), **model)
    assert nothing.status == Status.TOO_FEW_ROWS and nothing.predict(shops).isna().all()
    assert len(fit_frame(shops, **model).predict(shops[:0])) == 0
    shops.loc[3, "size"] = None
    assert fit_frame(shops, **model, nan_policy="propagate").status == Status.NONFINITE
    with pytest.raises(ValueError, match="'size' is missing in row 3"):
        fit_frame(shops, **model, nan_policy="raise")


def test_each_window_has_its_own_levels(compiled_target, rng):
    df = pd.DataFrame({"kind": list("abcabcabbbccbbca"), "x": rng.normal(size=16), "y": rng.normal(size=16)})
    model = {"y": "y", "x": ["kind", "x"]}
    result = compiled_target.run(fit_frame, df, **model, method="rolling", window=6, cov="classical")
    assert_allclose(result.params[6], fit_frame(df[1:7], **model).params)
    assert np.isnan(result.params[13]).tolist() == [True, True, True, False]
    expected = [fit_frame(df[k - 6 : k], **model).predict(df[k : k + 1]).item() for k in range(6, 16)]
    assert_allclose(result.predict(df, lag=1)[6:], expected)
    assert np.isnan(expected[-1]) and result.last().predict(df).notna().all()


def test_an_option_of_another_method_names_both(shops):
    with pytest.raises(
        TypeError, match=r"method='sgd' has no option 'covariates'\. That needs method='exact'"
    ):
        fit_frame(shops, y="sales", x="price", covariates="size", method="sgd")


def test_what_categories_refuse(shops):
    with pytest.raises(TypeError, match="Pass a frame"):
        fit_frame(shops, y="sales", x="size").predict(np.zeros((1, 2)))
    with pytest.raises(ValueError, match="levels of 'id' would make 2,999 features"):
        fit_frame(pd.DataFrame({"id": np.arange(3000).astype(str), "y": 1.0}), y="y", x="id")
    with pytest.raises(TypeError, match="'size' holds categories, not numbers"):
        fit_frame(shops, y="size", x="price")
    with pytest.raises(TypeError, match="'price' holds categories, not numbers"):
        fit_frame(shops, y="sales", x="price").predict(shops.astype({"price": str}))


@LIBRARIES
@pytest.mark.parametrize("kind", ["naive", "zoned", "date", "duration"])
def test_dates(convert, kind, rng):
    days = np.sort(rng.choice(900, 20, replace=False))
    times = pd.Series(pd.Timestamp("2019-03-01") + pd.to_timedelta(days, "D"))
    forms = {
        "naive": times,
        "zoned": times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        "date": times.dt.date,
        "duration": times - times[0],
    }
    df = pd.DataFrame({"t": forms[kind].mask(times.index == 5), "y": 3 + 2 * (days - days[0]) / 365.25})
    result = fit_frame(convert(df), y="y", x="t", time_unit="Y")
    assert_allclose(result.params, [3, 2])
    assert result.n_obs == 19 and result.time_origin == (
        None if kind == "duration" else times[0].to_datetime64()
    )
    assert_allclose(np.asarray(result.predict(convert(df[10:]))), df.y[10:])


def test_dates_need_their_unit_and_their_kind():
    df = pd.DataFrame({"t": pd.period_range("2020-01", periods=3, freq="M"), "y": [0.0, 31, 60]})
    with pytest.raises(ValueError, match="needs a unit"):
        fit_frame(df, y="y", x="t")
    with pytest.raises(ValueError, match="no feature holds any"):
        fit_frame(df.assign(t=1), y="y", x="t", time_unit="D")
    result = fit_frame(df, y="y", x="t", time_unit="D")
    assert result.predict(pl.DataFrame({"t": [dt.date(2019, 12, 30)]})).item() == pytest.approx(-2)
    for wrong in (5.0, pd.Timestamp("2020-01-01", tz="UTC")):
        with pytest.raises(TypeError, match="not dates without a time zone"):
            result.predict(df.assign(t=wrong))


@LIBRARIES
@pytest.mark.parametrize("by", [None, "firm", ["firm", "late"]])
def test_several_targets(compiled_target, convert, by):
    df = grunfeld().assign(
        late=lambda own: own.year > 1944, value=lambda own: own.value.mask(own.index % 9 == 0)
    )
    df, names, model = convert(df), ["value", "invest"], {"x": "capital", "by": by, "cov": "HC1"}
    result = compiled_target.run(fit_frame, df, y=names, **model)
    table, predicted, residuals = result.to_frame("pandas"), result.predict(df), result.residuals(df)
    assert type(predicted) is type(df) and table.target[:2].tolist() == names
    for name in names:
        alone = fit_frame(df, y=name, **model)
        own = table[table.target == name].drop(columns="target").reset_index(drop=True)
        pd.testing.assert_frame_equal(own, alone.to_frame("pandas"))
        pd.testing.assert_frame_equal(
            result.target(name).tidy(library="pandas"), alone.tidy(library="pandas")
        )
        assert_allclose(predicted[name], alone.predict(df))
        assert_allclose(np.asarray(residuals[name], float), np.asarray(alone.residuals(df), float))
        assert_allclose(result.predict_interval(df)[f"low_{name}"], alone.predict_interval(df)["low"])


def test_selections_of_several_targets(tmp_path):
    df, model = grunfeld(), {"x": "capital", "by": "firm"}
    result = fit_frame(df, y=["value", "invest"], **model)
    alone = fit_frame(df, y="invest", **model)
    assert_allclose(result.group(("IBM", "invest")).residuals(df), alone.group("IBM").residuals(df))
    result[5:8].save(tmp_path / "fit")
    for some in (result[5:8], gpureg.load(tmp_path / "fit")):
        assert some.to_frame().target.tolist() == ["invest", "value", "invest"]
        assert_allclose(some.predict(df).invest, alone[2:4].predict(df))
    assert fit_frame(df, y=["value"], x="capital").to_frame().target.tolist() == ["value"]
    with pytest.raises(KeyError, match="Did you mean 'value'"):
        result.target("valu")
    with pytest.raises(ValueError, match="'rolling' takes one target"):
        fit_frame(df, y=["value", "invest"], **model, method="rolling", window=5)


@pytest.mark.parametrize("by", [None, "firm"])
def test_several_targets_by_descent(by):
    model = {"x": "capital", "by": by, "method": "gd", "lr": [0.5, 1.0], "history": "full"}
    result, alone = (fit_frame(grunfeld(), y=y, **model) for y in (["value", "invest"], "invest"))
    assert_allclose(result.target("invest").sweep.params, alone.sweep.params)
    assert_allclose(result.target("invest").history[..., :2], alone.history[..., :2])
    assert {"lr", "n_iter"} <= set(result.to_frame())


def test_dask_frames_predict_but_refuse_to_learn(shops):
    lazy = dd.from_pandas(shops.assign(t=pd.Timestamp(0), cost=shops.price**2), 2)
    result = fit_frame(lazy.compute(), y=["sales", "cost"], x=["size", "price"], by="shop", cov="classical")
    for method in (result.predict, result.residuals, result.predict_interval):
        pd.testing.assert_frame_equal(method(lazy).compute(), method(lazy.compute()))
    for model, message in (
        ({"y": "sales", "x": "size"}, "categories in x, as in column 'size'"),
        ({"y": "sales", "x": "t", "time_unit": "D"}, "dates .* column 't'"),
        ({"y": ["sales", "cost"], "x": "price"}, "list of targets"),
        ({"formula": "sales ~ price"}, "formula"),
    ):
        with pytest.raises(ValueError, match=f"A Dask frame takes no {message}"):
            fit_frame(lazy, **model)


@pytest.mark.parametrize("kind", [np.str_, str.encode])
def test_any_text_among_objects_is_categories(shops, kind):
    other = shops.assign(size=pd.Series([None, *map(kind, shops["size"][1:])], dtype=object))
    assert_allclose(
        fit_frame(other, y="sales", x="size").params, fit_frame(shops[1:], y="sales", x="size").params
    )
