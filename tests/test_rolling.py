"""Rolling fits against a least-squares fit of each window. Tests with `target` also run interpreted."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.rolling import RollingOLS
from test_reference_data import NIST_DIGITS, correct_digits

import gpureg
from gpureg import Status
from gpureg.core import backends, chunks
from gpureg.rolling import runs, sliding


@pytest.fixture
def short_runs(monkeypatch):
    """Runs of a few rows, so that tiny series have heads, cores and several levels of merging."""

    def shorten(target, rows):
        monkeypatch.setattr(backends.kernels_for(target.device), "longest_run", lambda _: rows)
        if target.name == "cpu":  # which would leave such short windows to triangles
            monkeypatch.setattr(backends.kernels_for(target.device), "takes_scan", lambda *_: True)

    return shorten


def data(rng, *shape):
    X = rng.normal(size=shape)
    return X, 1 + X @ np.arange(1.0, shape[-1] + 1) + rng.normal(size=shape[:-1])


def window_weights(n, window=None, halflife=None):
    """(n, n): the weight of each row in the window that ends at each row."""
    age = np.arange(n)[:, None] - np.arange(n)
    return 0.5 ** (abs(age) / (halflife or np.inf)) * ((age >= 0) & (age < (window or n)))


def by_lstsq(X, y, window=None, halflife=None, weights=1.0, ridge=0.0, intercept=True):
    """`params`, `rss` and `n_obs` of each window of one series."""
    design = np.column_stack([np.ones(len(y)), X]) if intercept else X
    penalty = np.sqrt(ridge) * np.eye(design.shape[1])[int(intercept) :]
    answers = []
    for own in window_weights(len(y), window, halflife) * weights:
        used = (own > 0) & ~np.isnan(design.sum(1) + y)
        A, b = design[used] * np.sqrt(own[used, None]), y[used] * np.sqrt(own[used])
        params = np.linalg.lstsq(np.vstack([A, penalty]), np.r_[b, np.zeros(len(penalty))])[0]
        answers.append((params, np.sum((b - A @ params) ** 2), used.sum()))
    return map(np.array, zip(*answers, strict=True))


def assert_equals_fit(result, X, y, window=None, halflife=None, weights=1.0, rtol=1e-9, **options):
    """Every window of one series, as `fit` finds it."""
    windows = gpureg.fit(X, y, weights=window_weights(len(y), window, halflife) * weights, **options)
    full = slice(0 if "min_obs" in options or window is None else window - 1, None)
    assert (result.status[: full.start] == Status.TOO_FEW_ROWS).all()
    for name in ("status", "rank", "n_obs"):
        assert_array_equal(getattr(result, name)[full], getattr(windows, name)[full], name)
    for name in ("params", "rss", "r2", *(("stderr", "cov_params") if "cov" in options else ())):
        expected = getattr(windows, name)
        if halflife and name in ("stderr", "cov_params"):  # they count effective rows, not all rows
            decays = window_weights(len(y), window, halflife) * ~np.isnan(y)
            with np.errstate(all="ignore"):
                freedom = decays.sum(1) ** 2 / (decays**2).sum(1) - windows.rank
                ratio = windows.df_resid / np.where(freedom > 0, freedom, np.nan)
            expected = (expected.T * ratio ** (0.5 if name == "stderr" else 1)).T
        assert_allclose(getattr(result, name)[full], expected[full], rtol, rtol / 100, err_msg=name)


@pytest.mark.parametrize(
    ("n_features", "options"),
    [
        (2, {"window": 11}),  # three runs of core, and a head longer than a run
        (1, {"halflife": 4.0, "intercept": False}),
        (2, {"window": 7, "halflife": 3.0, "ridge": 0.3}),
        (6, {"ridge": 0.1}),  # too wide for registers
    ],
)
def test_windows_match_lstsq(target, short_runs, rng, n_features, options):
    short_runs(target, 3 if n_features < 6 else 2)
    X, y = data(rng, 2, 19, n_features)
    weights = rng.uniform(0.5, 2, y.shape)
    X[0, 5, 0], y[1, 12], weights[0, 9], weights[1, 0] = np.nan, np.nan, 0.0, np.nan
    result = target.run(gpureg.fit_rolling, X, y, weights=weights, **options)
    for series in range(2):
        params, rss, n_obs = by_lstsq(X[series], y[series], weights=weights[series], **options)
        ok = result.ok[series]
        assert ok[10:].all()
        assert_array_equal(result.n_obs[series], n_obs)
        assert_allclose(result.params[series, ok], params[ok], rtol=1e-11, atol=1e-12)
        assert_allclose(result.rss[series, ok], rss[ok], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("n_features", [0, 1, 3, 9])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "window",
    [{}, {"window": 1}, {"window": 16}, {"window": 59}, {"window": 500, "min_obs": 1}, {"halflife": 9.5}],
)
@pytest.mark.parametrize("run_rows", [4, 64])
def test_every_field_equals_fit(compiled_target, short_runs, rng, n_features, intercept, window, run_rows):
    short_runs(compiled_target, run_rows)
    X, y = data(rng, 150, n_features)
    y[rng.random(150) < 0.1] = np.nan
    options = {"intercept": intercept, "cov": "classical", **window}
    assert_equals_fit(compiled_target.run(gpureg.fit_rolling, X, y, **options), X, y, rtol=1e-8, **options)


@pytest.mark.parametrize(("n_features", "intercept"), [(2, True), (5, False)])
def test_statuses_and_errors_on_each_back_end(target, short_runs, rng, n_features, intercept):
    short_runs(target, 2)
    X, y = data(rng, 40, n_features)
    X[6:15, 0], X[17, 1], y[28:32] = 0.1 * intercept, np.inf, np.nan
    options = {"window": n_features + 2, "cov": "classical", "intercept": intercept}
    result = target.run(gpureg.fit_rolling, X, y, **options)
    assert set(result.status) == {Status.OK, Status.RANK_DEFICIENT, Status.NONFINITE, Status.TOO_FEW_ROWS}
    assert_equals_fit(result, X, y, **options)


def test_more_runs_than_one_program_holds(target, short_runs, rng, monkeypatch):
    short_runs(target, 2)
    if target.backend == "triton":
        monkeypatch.setattr("gpureg.kernels.cuda.rolling._SCRATCH_BYTES", 1)
    X, y = (part.astype(np.float32) for part in data(rng, 76, 1))
    X[60], y[30] = 1e12, np.nan
    options = {"window": 6, "min_obs": 4, "nan_policy": "propagate"}
    result = target.run(gpureg.fit_rolling, X, y, **options)
    assert_equals_fit(result, X, y, rtol=1e-6, **options)
    assert repr(result).endswith("rows left out=1)")


def test_an_outlier_leaves_the_window(target):
    result = target.run(gpureg.fit_rolling, [1e9, 1, 2, 3, 4], [0, 3, 5, 7, 9], window=3)
    assert_allclose(result.params[-2:], [[1, 2], [1, 2]], rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("window", [20, 700])
def test_an_outlier_leaves_no_trace(compiled_target, rng, dtype, window):
    X, y = (part.astype(dtype) for part in data(rng, 2000, 3))
    clean = compiled_target.run(gpureg.fit_rolling, X, y, window=window)
    X[900, 1] = y[900] = 1e12
    wild = compiled_target.run(gpureg.fit_rolling, X, y, window=window)
    assert wild.params.dtype == dtype and wild.ok[window - 1 :].all()
    assert_array_equal(wild.params[900 + window :], clean.params[900 + window :])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{"window": 100}, {"window": 30_000}, {"halflife": 50}, {}])
def test_a_million_rows_of_drift(compiled_target, rng, dtype, options):
    n = 1_000_000
    X = np.column_stack([1.7e9 + 128.0 * np.arange(n), (1 + rng.normal(size=n)).cumsum()]).astype(dtype)
    y = (1e-3 * X[:, 0] - 2 * X[:, 1] + rng.normal(size=n)).astype(dtype)
    result = compiled_target.run(gpureg.fit_rolling, X, y, **options)
    weights = 0.5 ** (np.arange(options.get("window", n))[::-1] / options.get("halflife", np.inf))
    last = np.column_stack([X, y])[-len(weights) :].astype(np.float64)
    centre, root = last[-1], np.sqrt(weights)[:, None]
    rows = np.column_stack([root, (last - centre) * root])
    upper = np.linalg.qr(rows, "r")
    offset, *coef = np.linalg.solve(upper[:3, :3], upper[:3, 3])
    rtol = 1e-11 if dtype == np.float64 else 1e-6
    assert result.ok[-1]
    assert_allclose(result.coef[-1], coef, rtol=rtol)
    assert_allclose(result[-1].predict(X[-1:]), [centre[-1] + offset], rtol=rtol)


@pytest.mark.parametrize("options", [{"window": 2000}, {"halflife": 300}, {}])
def test_perfect_and_ill_conditioned_windows_need_no_second_pass(compiled_target, rng, monkeypatch, options):
    monkeypatch.delattr(sliding, "solve")
    X = rng.integers(-(2**20), 2**20, (20_000, 2)).astype(float)
    X[:, 1] = X[:, 0] + rng.integers(-2, 3, len(X))  # a condition number near a million
    result = compiled_target.run(gpureg.fit_rolling, X, 3 + X @ [2, -5], **options)[2000:]
    assert result.ok.all() and (result.rss < 1e-12).all()
    assert_allclose(result.params, np.broadcast_to([3, 2, -5], result.params.shape), rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{"window": 6}, {"window": 252}, {"window": 9000}, {"halflife": 700}, {}])
def test_dependence_is_found_in_every_window(compiled_target, rng, dtype, options):
    X, y = (part.astype(dtype) for part in data(rng, 50_000, 4))
    X[:, 2] = dtype(0.3) * X[:, 0] + dtype(0.7) * X[:, 1]
    result = compiled_target.run(gpureg.fit_rolling, X, y, **options)[9000:]
    without = compiled_target.run(gpureg.fit_rolling, X[:, [0, 1, 3]], y, **options)[9000:]
    assert (result.status == Status.RANK_DEFICIENT).all() and np.isnan(result.coef[:, 2]).all()
    assert_allclose(result.params[:, [0, 1, 2, 4]], without.params, rtol=1e-6, atol=1e-9)


def test_a_wild_row_of_tiny_weight(compiled_target, rng):
    X, y = data(rng, 40, 2)
    weights = np.ones(40)
    X[[0, 20], 0], weights[[0, 20]] = 1e8, 1e-20
    result = compiled_target.run(gpureg.fit_rolling, X, y, weights=weights, window=20)
    assert_allclose(result.params[19:], next(by_lstsq(X, y, 20, weights=weights))[19:], rtol=1e-12)


def test_each_back_end_flags_squares_out_of_range(target):
    X = np.array([[1.0, 2, 4]]).T * [[[1e200]], [[1e-200]]]
    result = target.run(gpureg.fit_rolling, X, [3, 5, 9], window=3)
    assert_allclose(result.params[:, -1], [[1, 2e-200], [1, 2e200]])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("options", [{"window": 8, "cov": "classical"}, {"halflife": 5}])
def test_values_whose_squares_leave_float64(compiled_target, rng, scale, options):
    X, y = data(rng, 2, 30, 2)
    order = rng.permutation(30)
    plain = compiled_target.run(gpureg.fit_rolling, X, y, order=order, **options)
    X[1, :, 0] *= scale
    scaled = compiled_target.run(gpureg.fit_rolling, X, y, order=order, **options)
    assert_array_equal(scaled.status, plain.status)
    assert_allclose(scaled.params * [[[1, 1, 1]], [[1, scale, 1]]], plain.params, rtol=1e-9)


def test_long_windows_out_of_range_are_marked(compiled_target, rng):
    X, y = data(rng, 4200, 1)
    X[4090] = 1e300
    status = compiled_target.run(gpureg.fit_rolling, X, y).status
    assert (status[1:4096] == Status.OK).all() and (status[4096:] == Status.ILL_CONDITIONED).all()


def test_rows_fade_away_completely(compiled_target, rng):
    X, y = data(rng, 6000, 2)
    X[100:, 1], y[3000:5000] = 0.0, np.nan
    result = compiled_target.run(gpureg.fit_rolling, X, y, halflife=1)
    expected = [Status.OK, Status.RANK_DEFICIENT, Status.TOO_FEW_ROWS, Status.RANK_DEFICIENT]
    assert_array_equal(result.status[[120, 2900, 4900, 5999]], expected)
    assert_allclose(result.params[-1, :2], next(by_lstsq(X[-80:, :1], y[-80:], halflife=1))[-1], rtol=1e-10)


@pytest.mark.parametrize("options", [{"nan_policy": "propagate"}, {"min_obs": 7}, {"ridge": 2.0}])
def test_bad_rows_touch_only_their_windows(compiled_target, rng, options):
    X, y = data(rng, 90, 2)
    weights = np.ones(90)
    X[10, 1], y[30], weights[[50, 70]], y[70] = np.nan, -np.inf, [-1, 0], np.nan
    result = compiled_target.run(gpureg.fit_rolling, X, y, window=8, weights=weights, **options)
    assert_equals_fit(result, X, y, 8, weights=weights, **options)


def test_groups_in_any_order(target, short_runs, rng):
    short_runs(target, 2)
    X, y = data(rng, 24, 1)
    labels = rng.permutation(np.repeat([3.0, 1.0, np.nan, 2.0], [12, 9, 2, 1]))
    time, ridge = np.datetime64("2020-01-01") + rng.permutation(24), np.array([0.0, 1.0, 2.0])
    result = target.run(gpureg.fit_rolling, X, y, groups=labels, order=time, window=4, ridge=ridge)
    assert_array_equal(result.groups, [1, 2, 3])
    assert (result.status[np.isnan(labels)] == Status.TOO_FEW_ROWS).all()
    for label, penalty in zip(result.groups, ridge, strict=True):
        rows = np.flatnonzero(labels == label)
        rows = rows[time[rows].argsort()]
        assert_equals_fit(result[rows], X[rows], y[rows], 4, ridge=penalty)


def test_layouts_give_the_same_bits(compiled_target, short_runs, rng, monkeypatch):
    short_runs(compiled_target, 5)
    X, Y = rng.integers(-99, 99, (40, 2)), rng.integers(-99, 99, (3, 4, 40))
    ridge = rng.uniform(size=(3, 4))

    def params(X, y, **options):
        return compiled_target.run(gpureg.fit_rolling, X, y, window=17, **options).params

    alone = np.array([[params(X, Y[i, j], ridge=ridge[i, j]) for j in range(4)] for i in range(3)])
    order = rng.permuted(np.broadcast_to(np.arange(40), Y.shape), axis=-1)
    table, shuffled = (np.tile(X, (12, 1)), Y.ravel()), rng.permutation(480)
    for scratch_bytes in (chunks._SCRATCH_BYTES, 20_000):  # whole, then in chunks
        monkeypatch.setattr(chunks, "_SCRATCH_BYTES", scratch_bytes)
        assert_array_equal(params(X, Y, ridge=ridge), alone)
        assert_array_equal(params(X * 1.0, np.moveaxis(Y, -1, 0) * 1.0, axis=0, ridge=ridge), alone)
        assert_array_equal(
            params(X[::-1], Y[..., ::-1], order=-np.arange(40), ridge=ridge), alone[:, :, ::-1]
        )
        own_order = params(X[order], np.take_along_axis(Y, order, -1), order=order, ridge=ridge)
        assert_array_equal(own_order, np.take_along_axis(alone, order[..., None], 2))
        by_offsets = params(*table, offsets=np.arange(0, 481, 40), ridge=ridge.ravel())
        assert_array_equal(by_offsets, alone.reshape(480, 3))
        options = {"groups": shuffled // 40, "order": shuffled, "ridge": ridge.ravel()}
        assert_array_equal(params(table[0][shuffled], table[1][shuffled], **options), by_offsets[shuffled])


@pytest.mark.parametrize("layout", [{}, {"offsets": [0, 0, 93, 100]}])
def test_a_long_series_goes_in_segments(compiled_target, rng, monkeypatch, layout):
    X, y = data(rng, 100, 2)
    X[50, 0] = 1e200
    options = {"window": 6, "order": rng.permutation(100), "ridge": 0.5, **layout}
    whole = compiled_target.run(gpureg.fit_rolling, X, y, **options)
    monkeypatch.setattr(runs, "_RUNS_AT_ONCE", 3)
    assert_array_equal(compiled_target.run(gpureg.fit_rolling, X, y, **options).params, whole.params)


@pytest.mark.parametrize("shape", [(0, 2), (0, 5, 2), (3, 0, 2)])
def test_empty_input(target, shape):
    result = target.run(gpureg.fit_rolling, np.zeros(shape), np.zeros(shape[:-1]), window=3, cov="classical")
    assert result.stderr.shape == (*shape[:-1], 3)
    assert result.predict(np.zeros(shape), lag=1).shape == shape[:-1]


def test_tensors_give_tensors(compiled_target, rng):
    X, y = (compiled_target.tensor(part, torch.float32) for part in data(rng, 2, 30, 2))
    result = gpureg.fit_rolling(X.requires_grad_(), y, window=10, order=torch.arange(30, 0, -1))
    assert (result.coef.dtype, result.coef.device) == (torch.float32, X.device)
    assert_allclose(
        result.params[:, 0].cpu(), gpureg.fit(X.detach()[:, :10], y[:, :10]).params.cpu(), rtol=1e-6
    )


@pytest.mark.parametrize("expanding", [False, True])
def test_against_statsmodels(compiled_target, rng, expanding):
    X, y = data(rng, 400, 3)
    y[[70, 200, 201]] = np.nan
    design = np.column_stack([np.ones(400), X])
    theirs = RollingOLS(y, design, 60, min_nobs=10, expanding=expanding).fit(use_t=True)
    ours = compiled_target.run(
        gpureg.fit_rolling, X, y, window=60, min_obs=10 if expanding else None, cov="classical"
    )
    pairs = {"params": "params", "stderr": "bse", "pvalue": "pvalues", "rss": "ssr", "adj_r2": "rsquared_adj"}
    for name, other in pairs.items():
        assert_allclose(getattr(ours, name), getattr(theirs, other), rtol=1e-8, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist_as_one_window_of_many(compiled_target, short_runs, reference_data, name):
    short_runs(compiled_target, 7)
    nist = json.loads((reference_data / "nist" / f"{name}.json").read_text())
    X, y = np.array(nist["x"]), np.array(nist["y"])
    if nist["degree"]:
        X = X ** np.arange(1, nist["degree"] + 1)
    result = compiled_target.run(  # each window of the rows repeated holds every row once
        gpureg.fit_rolling, np.tile(X, (2, 1)), np.tile(y, 2), window=len(y), intercept=nist["intercept"]
    )[len(y) - 1 :]
    assert result.ok.all()
    certified = nist["certified"]["coef"]
    assert correct_digits(result.params[0], certified) >= NIST_DIGITS[name]  # the file's own row order
    assert correct_digits(result.params, certified) >= NIST_DIGITS[name] - 1  # the worst of all rotations


def test_new_york_weather(compiled_target, reference_data):
    weather = pd.read_csv(reference_data / "nyc_weather.csv.gz").sample(frac=1, random_state=0)
    X, y = weather[["dewp", "wind_speed", "precip"]].to_numpy(), weather["temp"].to_numpy()
    airports, hours = weather["origin"], pd.to_datetime(weather["time_hour"])
    result = compiled_target.run(gpureg.fit_rolling, X, y, groups=airports, order=hours, window=48)
    assert (result.status == Status.RANK_DEFICIENT).sum() > 1000  # dry spells
    for airport in result.groups:
        rows = np.flatnonzero(airports == airport)
        rows = rows[hours.iloc[rows].to_numpy().argsort()]
        windows = np.lib.stride_tricks.sliding_window_view(rows, 48)
        each = gpureg.fit(X[windows], y[windows])
        assert_array_equal(result.status[rows[47:]], each.status)
        assert_allclose(result.params[rows[47:]], each.params, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0}, ValueError, "at least 1"),
        ({"window": 2.5}, TypeError, "whole number"),
        ({"halflife": 0}, ValueError, "above 0"),
        ({"cov": "HC1"}, ValueError, "'classical'"),
        ({"cov": "classical", "ridge": 1.0}, ValueError, "ridge"),
        ({"order": [1, 2]}, ValueError, r"order has shape \(2,\)"),
        ({"order": [1, np.nan, 3]}, ValueError, "order is missing for 1 rows"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        gpureg.fit_rolling([0, 1, 2], [1, 3, 5], **options)


def test_too_many_features():
    with pytest.raises(ValueError, match="limit for rolling fits is 256"):
        gpureg.fit_rolling(np.zeros((3, 257)), np.zeros(3))


@pytest.mark.parametrize("options", [{"window": 1}, {"window": 3, "min_obs": 3}, {"min_obs": 2}], ids=str)
def test_an_infinity_in_the_only_row_is_no_gap(target, short_runs, options):
    short_runs(target, 4)
    result = target.run(gpureg.fit_rolling, np.array([1.0]), np.array([np.inf]), **options)
    assert result.status.tolist() == [Status.NONFINITE]
    assert result.n_obs.tolist() == [1]


def test_rows_after_an_infinity_are_counted_before_the_window_is_full(target, short_runs, rng, monkeypatch):
    short_runs(target, 4)
    monkeypatch.setattr(backends.kernels_for(target.device), "direct_rows", lambda _: 0)
    X, y = data(rng, 20, 1)
    y[[0, 5]] = np.inf
    assert target.run(gpureg.fit_rolling, X, y, window=18).n_obs.tolist() == [*range(1, 19), 18, 18]


def test_one_row_after_a_gap_has_no_r2_without_intercept(target, short_runs, rng):
    short_runs(target, 4)
    x, y, weights = rng.uniform(1, 2, (3, 200))
    y[np.arange(200) % 4 != 1] = np.nan
    result = target.run(gpureg.fit_rolling, x, y, weights=weights, window=4, intercept=False)
    assert_allclose(result.coef[3:, 0], (y / x)[1::4].repeat(4)[2:-1], 1e-14)
    assert np.isnan(result.r2).all()


@pytest.mark.parametrize(
    ("d", "window", "scanned"), [(1, 3, False), (1, None, False), (1, 16, True), (8, 10, True)]
)
def test_the_cpu_scans_only_where_that_is_quicker(rng, monkeypatch, d, window, scanned):
    kernels, calls, (X, y) = backends.kernels_for(torch.device("cpu")), [], data(rng, 40, d)
    scan = kernels.scan
    monkeypatch.setattr(kernels, "scan", lambda *arguments: calls.append(1) or scan(*arguments))
    result = gpureg.fit_rolling(X, y, window=window, halflife=5, device="cpu")
    assert bool(calls) == scanned
    assert_allclose(result.params[20:], next(by_lstsq(X, y, window, 5))[20:], 1e-9)
