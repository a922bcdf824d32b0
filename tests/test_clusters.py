"""Clustered errors, and HAC in a given order, against statsmodels."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
import xarray as xr
from numpy.testing import assert_allclose
from real_data import flights, grunfeld
from reference import noisy_problems

from gpureg import Status, fit, fit_frame, fit_xarray
from gpureg.algebra import projection
from gpureg.core.backends import kernels_for


def clustered(X, y, *ways, weights=1.0, intercept=True):
    weights = np.broadcast_to(weights, y.shape)
    used = ~np.isnan(y + X.sum(1)) & (weights > 0) & ~np.any([pd.isna(way) for way in ways], 0)
    codes = np.column_stack([pd.factorize(np.asarray(way)[used])[0] for way in ways]).squeeze()
    model = sm.WLS(y[used], sm.add_constant(X[used]) if intercept else X[used], weights[used])
    return model.fit(cov_type="cluster", cov_kwds={"groups": codes}, use_t=True)


def assert_same_errors(result, truth):
    assert_allclose(result.cov_params, truth.cov_params(), rtol=1e-8)
    assert_allclose(result.pvalue, truth.pvalues, rtol=1e-8)
    assert_allclose(result.conf_int(0.9), truth.conf_int(0.1), rtol=1e-8)
    assert result.n_obs == truth.nobs
    assert result.n_clusters == truth.df_resid_inference + 1


@pytest.mark.parametrize("ways", [["firm"], ["year"], ["firm", "year"]])
def test_grunfeld(target, ways):
    df = grunfeld().sample(frac=1, random_state=0)
    result = target.run(fit_frame, df, y="invest", x=["value", "capital"], cov="cluster", clusters=ways)
    X, y = df[["value", "capital"]].to_numpy(), df.invest.to_numpy()
    assert_same_errors(result, clustered(X, y, *(df[way] for way in ways)))
    assert f"n_clusters {result.n_clusters}" in result.summary()


@pytest.mark.parametrize("ways", [["tailnum"], ["tailnum", "day"]])
def test_flights_by_airport_with_missing_labels(compiled_target, ways):
    df, x = flights(), ["dep_delay", "hour"]
    df.loc[::7, "tailnum"] = None
    result = compiled_target.run(fit_frame, df, y="arr_delay", x=x, by="dest", cov="cluster", clusters=ways)
    for dest, own in df.groupby("dest"):
        truth = clustered(own[x].to_numpy(), own.arr_delay.to_numpy(), *(own[way] for way in ways))
        assert_same_errors(result.group(dest), truth)


@pytest.mark.parametrize(
    ("d", "intercept", "shares_x", "shares_labels"),
    [(2, True, False, False), (1, False, False, True), (3, True, True, True), (10, True, True, False)],
)
def test_dense_layouts_with_weights_and_gaps(target, rng, d, intercept, shares_x, shares_labels):
    X, y = noisy_problems(rng, (3, 40), d)
    X, weights = X[0] if shares_x else X, rng.uniform(0.2, 3, y.shape)
    labels = rng.integers(0, 13, 40 if shares_labels else y.shape) * 1000.5
    y[0, [0, 9]], weights[1, 4], labels[..., 3] = np.nan, 0, np.nan
    weights[2, np.broadcast_to(labels, y.shape)[2] == labels.flat[-1]] = 0  # a whole cluster is absent
    options = {"intercept": intercept, "cov": "cluster", "axis": 0}
    result = target.run(fit, X, y.T, weights=weights.T, clusters=labels.T, **options)
    for k in range(3):
        own, way = X if shares_x else X[k], np.broadcast_to(labels, y.shape)[k]
        assert_same_errors(result[k], clustered(own, y[k], way, weights=weights[k], intercept=intercept))


def test_clusters_that_span_blocks(compiled_target, rng, monkeypatch):
    X, y = noisy_problems(rng, (2, 6000), 2)
    labels = rng.integers(0, 700, y.shape)
    whole = compiled_target.run(fit, X, y, cov="cluster", clusters=compiled_target.tensor(labels))
    assert_same_errors(whole[1], clustered(X[1], y[1], labels[1]))
    monkeypatch.setattr(kernels_for(compiled_target.device), "takes_sandwich", lambda *_: False)
    monkeypatch.setattr(projection, "_BLOCK_VALUES", 1 << 13)
    by_blocks = compiled_target.run(fit, X, y, cov="cluster", clusters=labels)
    assert_allclose(by_blocks.cov_params, whole.cov_params, rtol=1e-10)
    assert (by_blocks.n_clusters == whole.n_clusters).all()


def test_one_cluster_or_a_bad_problem_harms_no_other(target, rng):
    X, y = noisy_problems(rng, (4, 12), 1)
    labels = np.tile(np.arange(12) % 4, (4, 1))
    labels[0], y[1, 2], y[2] = 7, np.inf, np.nan
    weights = np.ones(y.shape)
    weights[1, 3:6] = -1, np.nan, np.inf
    result = target.run(fit, X, y, weights=weights, cov="cluster", clusters=labels)
    assert result.status.tolist() == [Status.OK, Status.NONFINITE, Status.TOO_FEW_ROWS, Status.OK]
    assert np.isfinite(result.params[0]).all()
    for values in (result.stderr, result.pvalue, result.conf_int(), result.f_test(["x0"]).pvalue):
        assert np.isnan(values[:3]).all()
    assert_same_errors(result[3], clustered(X[3], y[3], labels[3]))


def test_a_second_call_with_other_labels(target, rng):
    X, y = noisy_problems(rng, (2, 20), 1)
    for labels in (np.arange(20) % 4, list("abcde") * 4):
        result = target.run(fit, X, y, cov="cluster", clusters=labels)
        assert_same_errors(result[0], clustered(X[0], y[0], labels))


def test_gradients_leave_out_rows_without_a_label(target, rng):
    X, y = (target.tensor(own) for own in noisy_problems(rng, (2, 12), 1))
    labels = np.where(np.arange(12) == 5, np.nan, np.arange(12) % 4)
    result = target.run(fit, X, y.requires_grad_(), cov="cluster", clusters=labels)
    result.coef.sum().backward()
    assert (y.grad != 0).sum(0).tolist() == [2] * 5 + [0] + [2] * 6
    torch.testing.assert_close(result.stderr, fit(X, y.detach(), cov="cluster", clusters=labels).stderr)


@pytest.mark.parametrize("layout", ["shared", "own", "groups"])
def test_hac_follows_the_order(target, rng, layout):
    X, y = noisy_problems(rng, (2, 30), 2)
    y[0, 4], days = np.nan, np.datetime64("2020-01-01") + np.arange(30)
    expected = fit(X, y, cov="HAC", lags=3).cov_params
    rows = np.stack([rng.permutation(30)] * 2 if layout == "shared" else [rng.permutation(30) for _ in y])
    X, y, order = np.take_along_axis(X, rows[..., None], 1), np.take_along_axis(y, rows, 1), days[rows]
    options = {"order": order[0] if layout == "shared" else order}
    if layout == "groups":
        X, y = X.swapaxes(0, 1).reshape(60, 2), y.T.ravel()
        options = {"order": order.T.ravel(), "groups": np.arange(60) % 2}
    assert_allclose(target.run(fit, X, y, cov="HAC", lags=3, **options).cov_params, expected, rtol=1e-9)


def test_hac_in_a_shuffled_frame(compiled_target):
    df = grunfeld()
    options = {"y": "invest", "x": "value", "by": "firm", "cov": "HAC", "lags": 2, "order": "year"}
    result = compiled_target.run(fit_frame, df.sample(frac=1, random_state=0), **options)
    own = df[df.firm == "IBM"]
    truth = sm.OLS(own.invest, sm.add_constant(own.value)).fit(cov_type="HAC", cov_kwds={"maxlags": 2})
    assert_allclose(result.group("IBM").stderr, truth.bse, rtol=1e-9)


@pytest.mark.parametrize("chunks", [None, {"site": 2}])
def test_cubes(rng, chunks):
    coords = {"time": np.arange(24.0), "month": ("time", list("abcdef") * 4)}
    cube = xr.DataArray(rng.normal(size=(24, 3)), coords, ("time", "site"))
    years = np.arange(24) // 6
    for clusters, ways in (("month", cube.month.values), (["month", years], (cube.month.values, years))):
        result = fit_xarray(
            cube.chunk(chunks) if chunks else cube, dim="time", cov="cluster", clusters=clusters
        )
        expected = fit(cube.time.values, cube.values.T, cov="cluster", clusters=ways)
        assert_allclose(result.stderr_time, expected.stderr[:, 1])


def test_dask_blocks_of_whole_problems(rng):
    X, y = noisy_problems(rng, (6, 20), 2)
    lazy, labels = (da.from_array(X, (2, -1, -1)), da.from_array(y, (2, -1))), np.arange(20) % 5
    result = fit(*lazy, cov="cluster", clusters=labels)
    assert_allclose(result.stderr, fit(X, y, cov="cluster", clusters=labels).stderr)
    with pytest.raises(ValueError, match="With Dask arrays, clusters must be the same for every problem"):
        fit(*lazy, cov="cluster", clusters=np.tile(labels, (6, 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "cluster"}, "needs clusters="),
        ({"clusters": np.arange(8)}, "clusters applies only to cov='cluster'"),
        ({"order": np.arange(8), "cov": "HC0"}, "order applies only to cov='HAC'"),
        ({"cov": "cluster", "clusters": np.arange(7)}, r"clusters has shape \(7,\)"),
        ({"cov": "cluster", "clusters": (np.arange(8),) * 3}, "3 ways"),
        ({"cov": "cluster", "clusters": pd.Series(range(8), range(8, 0, -1))}, "clusters"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises(ValueError, match=message):
        fit(np.arange(8.0), pd.Series(np.arange(8.0) ** 2), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [("clusters", {"cov": "cluster"}), ("order", {"cov": "HAC", "lags": 1}), ("covariates", {})],
)
def test_rows_across_dask_blocks_are_refused_by_name(name, options):
    x = np.arange(8.0)
    with pytest.raises(ValueError, match=name):
        fit(da.from_array(x, 4), da.from_array(x**2, 4), **{name: x % 3}, **options)
    with pytest.raises(ValueError, match=name):
        fit_frame(dd.from_pandas(grunfeld(), 2), y="invest", x="value", **{name: "year"}, **options)
