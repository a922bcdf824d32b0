"""Shared covariates, against the full regression."""

import dask.array as da
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
import xarray as xr
from numpy.testing import assert_allclose
from real_data import grunfeld
from reference import noisy_problems

from gpureg import Status, fit, fit_frame, fit_xarray
from gpureg.exact import covariates


def full(X, y, C, **options):
    shape = np.broadcast_shapes(X.shape[:-1], y.shape)
    return fit(
        np.concatenate([np.broadcast_to(own, (*shape, own.shape[-1])) for own in (C, X)], -1), y, **options
    )


def assert_part_of(result, whole, rtol=1e-8):
    d = result.params.shape[-1]
    for name in ("params", *(("stderr", "pvalue") if whole.setup.cov else ())):
        assert_allclose(getattr(result, name), getattr(whole, name)[..., -d:], rtol, err_msg=name)
    for name in ("n_obs", "df_resid", "rank", "r2", "adj_r2", "sigma"):
        assert_allclose(getattr(result, name), getattr(whole, name), rtol, err_msg=name)


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("shared", ["X", "y", None])
@pytest.mark.parametrize("weighted", [False, True])
def test_layouts_with_gaps(target, rng, d, shared, weighted):
    (X, y), C = noisy_problems(rng, (4, 24), d), rng.normal(50, 1, (24, 3))
    X += C[:, :1]
    X[1, 3, 0] = y[2, 5] = C[7, 1] = np.nan
    X, y = X[0] if shared == "X" else X, y[0] if shared == "y" else y
    options = {
        "cov": "classical",
        "weights": rng.uniform(0.5, 2, 24) * (np.arange(24) != 9) if weighted else None,
    }
    result = target.run(fit, X, y, covariates=C, **options)
    assert result.ok.all()
    assert_part_of(result, full(X, y, C, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"cov": "HC3"},
        {"cov": "cluster", "clusters": np.arange(30) % 6},
        {"cov": "HAC", "lags": 2, "order": -np.arange(30)},
        {"cov": "classical", "intercept": False},
        {"cov": "classical", "weights": np.arange(1.0, 91).reshape(3, 30)},
    ],
)
def test_errors_are_the_full_regressions(compiled_target, rng, options):
    (X, y), C = noisy_problems(rng, (3, 30), 2), rng.normal(size=(30, 3))
    assert_part_of(compiled_target.run(fit, X, y, covariates=C, **options), full(X, y, C, **options))


@pytest.mark.parametrize("gaps", ["", "y", "X", "X y"])
def test_a_scan_takes_no_copy_of_the_covariates(compiled_target, rng, monkeypatch, gaps):
    X, C = rng.integers(0, 3, (50, 200, 1)).astype(np.int8), rng.normal(size=(200, 5))
    y = rng.normal(size=200) + C[:, 0]
    if "X" in gaps:
        X = np.where(rng.random(X.shape) < 0.02, np.nan, X)
    if "y" in gaps:
        y[::9] = np.nan
    monkeypatch.setattr(covariates, "_joined", None)
    result = compiled_target.run(fit, X, y, covariates=C, cov="classical")
    truth = sm.OLS(y, sm.add_constant(np.column_stack([C, X[7]])), missing="drop").fit()
    assert_allclose(
        [result.coef[7, 0], result.pvalue[7, 0]], [truth.params[-1], truth.pvalues[-1]], rtol=1e-9
    )


def test_features_that_the_covariates_nearly_or_wholly_explain(target, rng):
    (X, y), C = noisy_problems(rng, (5, 20), 1), rng.normal(size=(20, 2))
    X[0, :, 0], X[1], X[2, :, 0], y[3, 0] = C @ [2, 1], 1.0, C[:, 0] + 1e-7 * X[2, :, 0], np.inf
    result = target.run(fit, X, y, covariates=C, cov="classical")
    assert result.status.tolist() == [Status.RANK_DEFICIENT] * 2 + [Status.OK, Status.NONFINITE, Status.OK]
    assert_part_of(result, full(X, y, C, cov="classical"), rtol=1e-6)


def test_a_redundant_covariate_costs_no_freedom_and_is_no_flaw(target, rng):
    (X, y), C = noisy_problems(rng, (2, 20), 1), rng.normal(size=(20, 2))
    y[1, 0] = np.nan
    result = target.run(fit, X, y, covariates=np.column_stack([C, np.ones(20), C.sum(1)]), cov="classical")
    assert result.ok.all()
    assert_part_of(result, full(X, y, C, cov="classical"))


def test_ridge_spares_the_covariates(target, rng):
    (X, y), C = noisy_problems(rng, (2, 20), 2), rng.normal(size=(20, 2))
    basis = np.linalg.qr(sm.add_constant(C))[0]
    rest = np.eye(20) - basis @ basis.T
    expected = fit(rest @ X, y @ rest, ridge=3.0, intercept=False).coef
    assert_allclose(target.run(fit, X, y, covariates=C, ridge=3.0).coef, expected, rtol=1e-9)


def test_gradients(compiled_target, rng):
    inputs = [
        compiled_target.tensor(own).requires_grad_()
        for own in (*noisy_problems(rng, (2, 9), 1), rng.normal(size=(9, 2)))
    ]
    assert torch.autograd.gradcheck(lambda X, y, C: fit(X, y, covariates=C).params, inputs)


def test_a_frame_with_a_categorical_covariate(compiled_target):
    df = grunfeld().assign(period=lambda own: own.year >= 1945)
    df = df[~(df.period & (df.firm == "American Steel"))]  # the first level
    result = compiled_target.run(
        fit_frame, df, y="invest", x="value", covariates=["capital", "firm"], by="period", cov="HC1"
    )
    table = result.to_frame()
    assert "intercept" not in table and table.status_name.tolist() == ["OK", "OK"]
    for k, (_, own) in enumerate(df.groupby("period")):
        truth = smf.ols("invest ~ value + capital + firm", own).fit(cov_type="HC1")
        assert_allclose(
            table.loc[k, ["coef_value", "stderr_value"]].tolist(), [truth.params.value, truth.bse.value]
        )


@pytest.mark.parametrize("chunks", [None, {"voxel": 2}])
def test_cubes(rng, chunks):
    y, C = rng.normal(size=(20, 3)), rng.normal(size=(20, 2))
    cube = xr.DataArray(
        y, {"time": np.arange(20.0), "a": ("time", C[:, 0]), "b": ("time", C[:, 1])}, ("time", "voxel")
    )
    expected = fit(np.arange(20.0), y.T, covariates=C, cov="classical")
    for given in (C, ["a", "b"], xr.DataArray(C.T, dims=("k", "time"))):
        result = fit_xarray(
            cube.chunk(chunks) if chunks else cube, dim="time", covariates=given, cov="classical"
        )
        assert_allclose(result.tvalue_time, expected.tvalue[:, 0])
    with pytest.raises(ValueError, match="shared by all the problems"):
        fit_xarray(cube, dim="time", covariates=cube)


def test_dask_blocks_of_whole_problems(rng):
    (X, y), C = noisy_problems(rng, (6, 20), 1), rng.normal(size=(20, 2))
    result = fit(da.from_array(X, (2, -1, -1)), y[0], covariates=C, cov="classical")
    assert_part_of(result, full(X, y[0], C, cov="classical"))
    assert np.isnan(result.intercept).all()


def test_bad_calls(rng):
    (X, y), C = noisy_problems(rng, (2, 9), 1), rng.normal(size=(9, 2))
    with pytest.raises(ValueError, match=r"covariates=.*no predict"):
        fit(X, y, covariates=C).predict(X)
    with pytest.raises(ValueError, match=r"must be \(9, c\)"):
        fit(X, y, covariates=C.T)
