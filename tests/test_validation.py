"""`fit_cv`, against scikit-learn and against fitting each fold in turn."""

import itertools

import dask.array as da
import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from real_data import flights
from reference import noisy_problems
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.model_selection import KFold

import gpureg
from gpureg import Status, fit, fit_cv, fit_frame, fit_xarray
from gpureg.algebra import blocks, elimination, spectral
from gpureg.algebra import folds as by_moments
from gpureg.exact import validation

GRID = [0.01, 3.0, 0.3, 30.0, 1000.0]


def by_refitting(X, y, weights, folds, tuned, grid, **options):
    used = ~np.isnan(y + X.sum(1)) & (weights > 0) & (~pd.isna(folds) if np.ndim(folds) else True)
    X, y, weights = X[used], y[used], weights[used]
    if np.ndim(folds):
        held = [folds[used] == label for label in set(folds[used])]
    else:
        held = [
            np.isin(range(len(y)), test) for _, test in KFold(len(y) if folds == "loo" else folds).split(y)
        ]
    loss = 0
    for test in held:
        fits = fit(
            X, np.tile(y, (len(grid), 1)), weights=weights * ~test, min_obs=1, **{tuned: grid}, **options
        )
        loss += fits.residuals(X, y) ** 2 @ (weights * test) / weights.sum()
    return loss, fit(X, y, weights=weights, **{tuned: grid[loss.argmin()]}, **options)


def assert_like_refitting(result, X, y, weights, folds, tuned="ridge", grid=GRID, **options):
    loss, final = by_refitting(X, y, weights, folds, tuned, grid, **options)
    assert_allclose(result.cv_loss, loss, 1e-8)
    assert getattr(result, tuned) == grid[loss.argmin()] and result.n_obs == final.n_obs and result.ok
    assert_allclose([*result.params, result.rss], [*final.params, final.rss], 1e-8, 1e-12)


def exact_losses(X, y, weights, folds, grid, intercept=True, signs=None):
    """To 150 digits, with the shortest answer at a ridge of 0. `signs` are those of every lasso fit."""
    with mpmath.workdps(150):
        X, y, weights = (np.vectorize(mpmath.mpf)(own * 1.0) for own in (X, y, weights))
        loss = np.zeros(len(grid), object)
        for train, test in KFold(len(y) if folds == "loo" else folds).split(X):
            w = weights[train]
            x, target = (own - w @ own[train] / w.sum() * intercept for own in (X, y))
            is_wide = len(train) < X.shape[1]
            gram = x[train] @ x[train].T if is_wide else x[train].T * w @ x[train]
            for k, value in enumerate(grid):
                ridge = mpmath.mpf(value * (signs is None) or 1e-70) / (w if is_wide else np.ones(len(gram)))
                side = target[train] if is_wide else x[train].T * w @ target[train]
                side = side if signs is None else side - signs * value * w.sum()
                coef = np.array(mpmath.lu_solve((gram + np.diag(ridge)).tolist(), side.tolist()))
                loss[k] += (
                    weights[test] @ (target[test] - x[test] @ (x[train].T @ coef if is_wide else coef)) ** 2
                )
        return (loss / weights.sum()).astype(float)


@pytest.fixture(params=["moments", "spectral", "elimination", "condensed"])
def method(request, monkeypatch):
    """Each way on the same small problems; all but the first in several blocks."""
    if request.param != "moments":
        for name in ("_WIDEST_SHARED", "_WIDEST_SHORT", "_WIDEST_TALL"):
            monkeypatch.setattr(validation, name, 0)
        monkeypatch.setattr(blocks, "block_bytes", lambda _: 400)
    if request.param == "elimination":
        monkeypatch.setattr(spectral, "_LEAST_TRUSTED", np.inf)
    if request.param == "condensed":
        monkeypatch.setattr(blocks, "_LARGEST_BYTES", 600)


@pytest.mark.parametrize("kind", [4, "loo", "shared labels", "own labels"])
@pytest.mark.parametrize(
    ("shares_x", "intercept"), [(False, True), (True, True), (False, False), (True, False)]
)
def test_dense_ridge(compiled_target, rng, method, kind, shares_x, intercept):
    X, y = noisy_problems(rng, (2, 3, 23), 3)
    X, y = X + 5, y + rng.normal(0, 3, y.shape)
    X, weights = X[0, 0] if shares_x else X, rng.uniform(0.3, 3, 23) * (np.arange(23) != 7)
    y[0, 1, [0, 1, 12]] = np.nan
    labels = {
        "shared labels": rng.choice([1.5, 7, 9, np.nan], 23),
        "own labels": rng.integers(0, 40, y.shape) // 9,
    }
    folds = labels.get(kind, kind)
    result = compiled_target.run(fit_cv, X, y, ridge=GRID, folds=folds, weights=weights, intercept=intercept)
    assert result.lasso is None
    for k in np.ndindex(2, 3):
        own = folds[k] if kind == "own labels" else folds
        assert_like_refitting(result[k], X if shares_x else X[k], y[k], weights, own, intercept=intercept)


@pytest.mark.parametrize(
    ("tuned", "options"),
    [("ridge", {}), ("lasso", {"ridge": 0.5}), ("ridge", {"lasso": 0.1, "bounds": (0, None)})],
)
@pytest.mark.parametrize("labelled", [False, True])
def test_groups_on_each_back_end(target, rng, tuned, options, labelled):
    (X, y), groups, weights = noisy_problems(rng, (30,), 2), rng.integers(0, 2, 30), np.ones(30)
    y[4], X[:, 1] = np.nan, np.arange(30) < 2  # a column that is constant outside one fold
    folds, grid = (np.arange(30) // 10 if labelled else 3), [0.0, 0.1, 2.0]
    result = target.run(fit_cv, X, y, groups=groups, folds=folds, **{tuned: grid}, **options)
    for k in range(2):
        loss, _ = by_refitting(X, y, weights * (groups == k), folds, tuned, grid, **options)
        assert_allclose(result.cv_loss[k], loss, 1e-8)


def test_diabetes(compiled_target):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    ridges, lassos = np.logspace(-2, 4, 37), np.logspace(2, -2, 9)
    truth = RidgeCV(ridges, store_cv_results=True, gcv_mode="svd").fit(X, y)
    result = compiled_target.run(fit_cv, X, y, ridge=ridges, folds="loo")
    assert_allclose(
        [result.ridge, *result.coef, *result.cv_loss],
        [truth.alpha_, *truth.coef_, *truth.cv_results_.mean(0)],
    )
    assert_allclose(compiled_target.run(fit_cv, X, y, ridge=ridges, folds=len(y)).cv_loss, result.cv_loss)
    truth = LassoCV(alphas=lassos, cv=13, tol=1e-14, max_iter=10**6).fit(X, y)  # 13 equal folds
    result = compiled_target.run(fit_cv, X, y, lasso=lassos, folds=13)
    assert_allclose(
        [result.lasso, *result.coef, *result.cv_loss],
        [truth.alpha_, *truth.coef_, *truth.mse_path_.mean(1)],
        1e-6,
    )


@pytest.mark.parametrize("folds", [3, "loo"])
def test_flights(compiled_target, method, folds):
    df, x = flights()[:160], ["dep_delay", "hour"]
    result = compiled_target.run(
        fit_frame, df, y="arr_delay", x=x, by="dest", method="cv", ridge=GRID, folds=folds
    )
    for dest, own in df.groupby("dest"):
        assert_like_refitting(
            result.group(dest), own[x].to_numpy(), own.arr_delay.to_numpy(), np.ones(len(own)), folds
        )
    assert result.to_frame().ridge.tolist() == result.ridge.tolist() and "ridge" in result.summary()


@pytest.mark.parametrize("folds", [3, "loo"])
@pytest.mark.parametrize("shares_x", [False, True])
def test_more_features_than_the_limit(compiled_target, rng, folds, shares_x):
    X, y = noisy_problems(rng, (3, 9), 2500)
    X, grid = X[0] if shares_x else X, [10.0, 1e3, 1e5]
    result = compiled_target.run(fit_cv, X, y, ridge=grid, folds=folds)
    for k in range(3):
        assert_like_refitting(result[k], X if shares_x else X[k], y[k], np.ones(9), folds, grid=grid)


def test_rows_without_gaps_are_read_once(compiled_target, rng, monkeypatch):
    from gpureg.core.backends import kernels_for

    kernels, read = kernels_for(compiled_target.device), []
    moments = kernels.moments
    monkeypatch.setattr(
        kernels, "moments", lambda rows: read.append(int(rows.lengths().sum())) or moments(rows)
    )
    monkeypatch.setattr(kernels, "solve", None)
    X, y = noisy_problems(rng, (4, 30), 2)
    compiled_target.run(fit_cv, X, y, ridge=GRID)
    assert read == [120]


@pytest.mark.parametrize("options", [{"ridge": GRID}, {"lasso": GRID}, {"ridge": GRID, "folds": "loo"}])
def test_a_bad_problem_gets_a_status(compiled_target, rng, method, options):
    X, y = noisy_problems(rng, (4, 12), 2)
    y[0, 3], y[1], y[2, 1:] = np.inf, np.nan, np.nan
    result = compiled_target.run(fit_cv, X, y, **options)
    assert result.status.tolist() == [Status.NONFINITE, Status.TOO_FEW_ROWS, Status.TOO_FEW_ROWS, Status.OK]
    assert np.isnan(result.cv_loss[:3]).all() and np.isnan(result.params[:3]).all()
    assert_allclose(result.cv_loss[3], fit_cv(X[3], y[3], **options).cv_loss)
    assert fit_cv(X[:0], y[:0], **options).cv_loss.shape == (0, 5)
    assert fit_cv(X[:, :0], y[:, :0], **options).status.tolist() == [Status.TOO_FEW_ROWS] * 4
    assert fit_cv(X[3, :, :0], y[3], **options).intercept == pytest.approx(y[3].mean())
    one_fold = options | {"folds": np.zeros(12), "weights": np.linspace(0.1, 0.7, 12)}
    assert fit_cv(X[3], y[3], **one_fold).status == Status.TOO_FEW_ROWS


def test_a_fold_that_falls_short_shows_in_the_status(compiled_target, rng):
    X, y = noisy_problems(rng, (2, 24), 2)
    X[0, :12, 1] = X[0, :12, 0] + 3e-8 * y[0, :12] / y[0, :12].std()
    result = compiled_target.run(fit_cv, X, y, ridge=[0.0], bounds=(-1e30, None), folds=2)
    assert result.status.tolist() == [Status.NOT_CONVERGED, Status.OK]


def test_cubes_dask_saving_and_plots(rng, tmp_path):
    X, y = noisy_problems(rng, (4, 20), 1)
    seasons = np.arange(20) % 4
    expected = fit_cv(X[0], y + 3 * rng.normal(size=y.shape), lasso=GRID, folds=seasons)
    expected.save(tmp_path / "fit")
    assert (gpureg.load(tmp_path / "fit").cv_loss == expected.cv_loss).all()
    expected = fit_cv(X[0], y, lasso=GRID, folds=seasons)
    assert_allclose(
        fit_cv(X[0], da.from_array(y, (2, 10)), lasso=GRID, folds=seasons).cv_loss, expected.cv_loss
    )
    cube = xr.DataArray(y, {"t": X[0, :, 0], "season": ("t", seasons)}, ("site", "t")).chunk(site=2)
    result = fit_xarray(cube, dim="t", method="cv", lasso=GRID, folds="season")
    assert_allclose([result.lasso, result.coef_t], [expected.lasso, expected.coef[:, 0]])
    df = pd.DataFrame({"x": X[0, :, 0], "y": y[0], "season": seasons})
    assert_allclose(
        fit_frame(df, "y ~ x", method="cv", lasso=GRID, folds="season").cv_loss, expected.cv_loss[0]
    )
    curve, best = gpureg.plot.cv(expected[0]).lines
    assert_allclose(curve.get_xydata(), sorted(zip(GRID, expected.cv_loss[0], strict=True)))
    assert (
        best.get_xdata()[0] == expected.lasso[0] and gpureg.plot.cv(expected).lines[0].get_ydata().min() >= 1
    )


def test_gradients_are_those_of_the_fit_at_the_best_value(compiled_target, rng):
    X, y = (compiled_target.tensor(own) for own in noisy_problems(rng, (2, 12), 2))
    result = fit_cv(X.requires_grad_(), y, ridge=GRID)
    found, expected = (
        torch.autograd.grad(own.coef.sum(), X) for own in (result, fit(X, y, ridge=result.ridge))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Just one of ridge and lasso"),
        ({"ridge": GRID, "lasso": GRID}, "Just one of ridge and lasso"),
        ({"ridge": [1, -1]}, "at least 0"),
        ({"lasso": GRID, "folds": "loo"}, "folds='loo' is for ridge alone, and not for lasso"),
        ({"ridge": GRID, "folds": "loo", "bounds": (0, 1)}, "not for bounds"),
        ({"ridge": GRID, "folds": 1}, "at least 2"),
        ({"ridge": GRID, "folds": [1, 2]}, r"folds has shape \(2,\)"),
    ],
)
def test_bad_calls(rng, options, message):
    with pytest.raises(ValueError, match=message):
        fit_cv(*noisy_problems(rng, (3, 9), 2), **options)


@pytest.mark.parametrize(("tuned", "folds"), [("ridge", 4), ("ridge", "loo"), ("lasso", 4)])
@pytest.mark.parametrize("row", [0, 17])
def test_an_outlier_leaves_the_other_folds_their_digits(compiled_target, rng, tuned, folds, row):
    X, y = noisy_problems(rng, (3, 24), 3)
    X[1, row, 0], y[2, 1:] = 1e9, np.nan
    result = compiled_target.run(fit_cv, X, y, folds=folds, **{tuned: GRID})
    for k in range(2):
        loss, final = by_refitting(X[k], y[k], np.ones(24), folds, tuned, GRID)
        assert_allclose(result.cv_loss[k], loss, 1e-6, 1e-6 * loss.min())
        assert_allclose(result.params[k], final.params, 1e-6)
    assert result.status[2] == Status.TOO_FEW_ROWS


@pytest.mark.parametrize("tuned", ["ridge", "lasso"])
def test_a_fold_may_have_nearly_all_the_weight(rng, tuned):
    (X, y), weights = noisy_problems(rng, (24,), 3), np.repeat([1.0, 1e-15], 12)
    grid = [1e-15, 1e-13] if tuned == "ridge" else [0.01, 0.3]
    result = fit_cv(X, y, weights=weights, folds=2, **{tuned: grid})
    assert_like_refitting(result, X, y, weights, 2, tuned, grid)


def test_nanoseconds_do_not_hide_the_other_columns(rng):
    X, y = noisy_problems(rng, (24,), 3)
    X[:, 1] = 1.7e18 + 2e15 * np.arange(24)
    loss = by_refitting(X, y, np.ones(24), "loo", "ridge", GRID)[0]
    assert_allclose(fit_cv(X, y, ridge=GRID, folds="loo").cv_loss, loss, 1e-6)


def test_leaving_one_out_of_few_rows_ignores_a_large_mean(rng):
    X, y, grid = rng.integers(0, 9, (7, 20)) * 1.0, rng.normal(size=7), [0.0, 0.01, 10.0]
    expected = fit_cv(X, y, ridge=[1e-12, *grid[1:]], folds="loo").cv_loss
    assert_allclose(fit_cv(X + 1e9, y, ridge=grid, folds="loo").cv_loss, expected, 1e-8)


def test_one_design_that_overflows_spares_the_others(rng):
    X, y = noisy_problems(rng, (2, 12), 2)
    X[0, :2, 0] = 1.7e308, -1.7e308
    assert_like_refitting(fit_cv(X, y, ridge=GRID, folds="loo")[1], X[1], y[1], np.ones(12), "loo")


def hard_problem(rng, kind):
    """X, y, the weights, and whether there is an intercept."""
    n, d = {"offset": (30, 20), "decay": (9, 14), "sizes": (9, 14)}.get(kind, (24, 5))
    (X, y), weights, powers = noisy_problems(rng, (n,), d), np.ones(n), np.arange(1, 6)
    if kind == "offset":
        X = X + 1e11
    elif kind in ("decay", "heavy fold"):
        weights = 0.02 ** np.arange(n)
    elif kind == "sizes":
        X = X * np.logspace(-6, 12, d)
    elif kind == "years":
        X = rng.permutation(1990.0 + np.arange(n))[:, None] ** powers
    elif kind == "powers":
        X = rng.uniform(size=(n, 1)) ** np.arange(1, 13)
    elif kind == "one-hot and times":
        X[:, :3], X[:, 3] = np.eye(3)[np.arange(n) % 3], 1.7e18 + 2e15 * np.arange(n)
    elif kind == "nearly equal":
        X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    elif kind == "nearly exact":
        y, weights[0] = X.sum(1) + 1e-7 * rng.normal(size=n), 1e7
    elif kind == "large mean":
        y, weights = y + 1e13, 0.3 ** np.arange(n)
    return X, y, weights, kind != "offset"


@pytest.mark.parametrize(
    ("kind", "folds"),
    [
        ("offset", 3),
        ("heavy fold", 3),
        ("powers", 3),
        *itertools.product(
            ["decay", "sizes", "years", "one-hot and times", "nearly equal", "nearly exact", "large mean"],
            [3, "loo"],
        ),
    ],
)
def test_hard_problems_keep_their_digits(compiled_target, rng, kind, folds):
    (X, y, weights, intercept), grid = hard_problem(rng, kind), [1e-9, 0.0, 1.0]
    result = compiled_target.run(fit_cv, X, y, ridge=grid, folds=folds, weights=weights, intercept=intercept)
    assert_allclose(result.cv_loss, exact_losses(X, y, weights, folds, grid, intercept), 1e-6)


@pytest.mark.parametrize("folds", [3, "loo"])
def test_collinear_columns_take_the_shortest_answer(compiled_target, rng, method, folds):
    X, y = noisy_problems(rng, (24,), 4)
    X[1:, 1], X[:, 2:] = 2 * X[1:, 0], np.eye(2)[np.arange(24) % 2]  # the others leave row 0 undetermined
    result = compiled_target.run(fit_cv, X, y, ridge=[0.0, 1.0], folds=folds)
    assert_allclose(result.cv_loss, exact_losses(X, y, np.ones(24), folds, [0.0, 1.0]), 1e-8)


def test_plain_collinearity_needs_no_elimination(rng, monkeypatch):
    monkeypatch.setattr(elimination, "_eliminated", None)
    X, y = rng.integers(0, 3, (12, 300)), rng.normal(size=12)
    X[5] = X[2]
    assert_allclose(fit_cv(X, y, ridge=[0.0, 1.0]).cv_loss, exact_losses(X, y, np.ones(12), 5, [0.0, 1.0]))


@pytest.mark.parametrize("folds", [3, "loo"])
def test_a_design_too_wide_to_copy(compiled_target, rng, monkeypatch, folds):
    monkeypatch.setattr(blocks, "_LARGEST_BYTES", 600)
    monkeypatch.setattr(blocks, "block_bytes", lambda _: 400)
    X, y = noisy_problems(rng, (2, 9), 70)
    X[0, 4, 50], X[1, :, 30] = np.nan, X[1, :, 30] * 1e11
    result = compiled_target.run(fit_cv, X + 1e6, y, ridge=[0.1, 10.0], folds=folds)
    for k, used in enumerate(~np.isnan(X).any(2)):
        expected = exact_losses(X[k, used] + 1e6, y[k, used], np.ones(used.sum()), folds, [0.1, 10.0])
        assert_allclose(result.cv_loss[k], expected, 1e-6)


def test_digits_that_condensing_loses_show_in_the_status(rng, monkeypatch):
    monkeypatch.setattr(blocks, "_LARGEST_BYTES", 600)
    X, y = noisy_problems(rng, (90,), 3)
    assert fit_cv(X + 1e13, y, ridge=GRID, intercept=False).status == Status.ILL_CONDITIONED


@pytest.mark.parametrize("kind", ["offset", "light, wild first row"])
def test_the_lasso_keeps_its_digits(compiled_target, rng, kind):
    X, weights, grid = rng.normal(size=(24, 3)), np.ones(24), [1e-3, 0.05]
    y = X.sum(1) + rng.normal(0, 0.1, 24)
    if kind == "offset":
        X += 1e12
    else:
        X[0], weights[0] = 1e9, 1e-20
    result = compiled_target.run(fit_cv, X, y, lasso=grid, weights=weights, folds=4)
    assert_allclose(result.cv_loss, exact_losses(X, y, weights, 4, grid, signs=np.ones(3)), 1e-6)


def test_a_ridge_that_rounding_hides_from_bounds_shows_in_the_status(compiled_target, rng):
    X, y = noisy_problems(rng, (2, 9), 14)
    X[0] *= np.logspace(0, 12, 14)
    result = compiled_target.run(fit_cv, X, y, ridge=[0.01, 1.0], bounds=(-1e6, None), folds=3)
    assert result.status.tolist() == [Status.ILL_CONDITIONED, Status.OK] and np.isnan(result.cv_loss[0]).all()
    assert_allclose(result.cv_loss[1], exact_losses(X[1], y[1], np.ones(9), 3, [0.01, 1.0]), 1e-8)


@pytest.mark.parametrize(
    "options", [{"lasso": [1e-4, 0.01, 1.0]}, {"ridge": [0, 1e-3, 1], "bounds": (0, None)}]
)
def test_ordinary_collinear_data_is_validated_under_limits(rng, options):
    t = rng.uniform(size=(20, 40, 1))
    years, one_hot = 1990 + (30 * t).round(), np.eye(4)[rng.integers(0, 4, (20, 40))]
    for X in (
        t ** np.arange(1, 8),
        years ** np.arange(1, 3),
        np.concatenate([one_hot, 1.7e9 + 3e7 * t], 2),
        np.exp(-(((t - np.linspace(0, 1, 12)) / 0.2) ** 2)),
        rng.integers(0, 3, (20, 40, 90)),
    ):
        assert fit_cv(X, np.sin(4 * t[..., 0]) + rng.normal(0, 0.1, (20, 40)), **options).ok.all()


@pytest.mark.parametrize("options", [{"ridge": GRID}, {"lasso": GRID}, {"ridge": GRID, "folds": "loo"}])
def test_a_loss_that_overflows(compiled_target, rng, method, options):
    X, y = noisy_problems(rng, (2, 24), 2)
    result = compiled_target.run(fit_cv, X, y * [[1e170], [1]], **options)
    assert result.status.tolist() == [Status.ILL_CONDITIONED, Status.OK] and np.isnan(result.cv_loss[0]).all()


@pytest.mark.parametrize("tuned", ["ridge", "lasso"])
@pytest.mark.parametrize("folds", [7, np.arange(24) % 5])
@pytest.mark.parametrize("groups", [None, np.zeros(24)])
def test_more_folds_than_memory_holds(compiled_target, rng, monkeypatch, tuned, folds, groups):
    monkeypatch.setattr(by_moments, "_ITEM_BYTES", 0)
    X, y = noisy_problems(rng, (24,), 3)
    y[[0, 9]] = np.nan
    result = compiled_target.run(fit_cv, X, y, folds=folds, groups=groups, **{tuned: GRID})
    assert_like_refitting(result if groups is None else result[0], X, y, np.ones(24), folds, tuned)


def test_a_light_wild_row_does_not_make_each_fold_add_up_the_others(rng, monkeypatch):
    monkeypatch.setattr(by_moments, "_merged_others", None)
    (X, y), weights = noisy_problems(rng, (24,), 3), np.ones(24)
    X[0], weights[0] = 1e9, 1e-20
    assert fit_cv(X, y, lasso=GRID, weights=weights, folds=24).ok


def test_equal_losses_choose_the_first_value(compiled_target, rng):
    X, y = noisy_problems(rng, (200, 2), 2)
    assert (compiled_target.run(fit_cv, X, y, ridge=GRID, folds=2).ridge == GRID[0]).all()


def test_unscaled_wide_columns_take_the_moments_before_elimination(rng, monkeypatch):
    X, y = noisy_problems(rng, (60,), 6)
    X[:, :3], X[:, 3] = np.eye(3)[rng.integers(0, 3, 60)], rng.normal(4e7, 2e7, 60)
    monkeypatch.setattr(validation, "_WIDEST_TALL", 0)
    monkeypatch.setattr("gpureg.algebra.held_out.elimination", None)
    assert_like_refitting(fit_cv(X, y, ridge=GRID), X, y, np.ones(60), 5)


def test_odd_folds(rng):
    X, y = noisy_problems(rng, (12,), 2)
    with pytest.raises(TypeError, match="folds"):
        fit_cv(X, y, lasso=GRID, folds=None)
    assert fit_cv(X, y, ridge=GRID, folds=10**12).status == Status.TOO_FEW_ROWS
    assert fit_cv(X, y, ridge=GRID, lasso=np.float64(0), folds="loo").ok
