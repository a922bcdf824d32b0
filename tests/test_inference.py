"""Statistics against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import noisy_problems

from gpureg import fit
from gpureg.algebra import projection
from gpureg.core.backends import kernels_for

COVS = [
    ("classical", None),
    ("HC0", None),
    ("HC1", None),
    ("HC2", None),
    ("HC3", None),
    ("HAC", 3),
    ("HAC", 0),
]


def by_statsmodels(X, y, weights, intercept, cov, lags):
    used = ~np.isnan(y) & (weights > 0)
    model = sm.WLS(y[used], sm.add_constant(X[used]) if intercept else X[used], weights[used])
    return model.fit(
        cov_type="nonrobust" if cov == "classical" else cov,
        cov_kwds={} if lags is None else {"maxlags": lags},
    )


def assert_same_statistics(result, truth, rtol=1e-9):
    pairs = {"params": "params", "stderr": "bse", "tvalue": "tvalues", "pvalue": "pvalues", "rss": "ssr"}
    pairs |= {"r2": "rsquared", "adj_r2": "rsquared_adj", "df_resid": "df_resid", "n_obs": "nobs"}
    for ours, theirs in pairs.items():
        assert_allclose(getattr(result, ours), getattr(truth, theirs), rtol=rtol, err_msg=ours)
    assert_allclose(result.sigma**2, truth.scale, rtol=rtol)
    assert_allclose(result.cov_params, truth.cov_params(), rtol=rtol)
    assert_allclose(result.conf_int(0.9), truth.conf_int(0.1), rtol=rtol)


@pytest.mark.parametrize(("cov", "lags"), COVS)
@pytest.mark.parametrize("intercept", [True, False])
def test_dense_with_weights_and_gaps(target, rng, cov, lags, intercept):
    X, y = noisy_problems(rng, (2, 25), 3)
    weights = rng.uniform(0.2, 3, y.shape)
    y[0, [0, 9]], weights[1, 4] = np.nan, 0
    result = target.run(fit, X, y, weights=weights, intercept=intercept, cov=cov, lags=lags)
    for problem in range(2):
        assert_same_statistics(
            result[problem], by_statsmodels(X[problem], y[problem], weights[problem], intercept, cov, lags)
        )


@pytest.mark.parametrize(("cov", "lags"), [("HC3", None), ("HAC", 5), ("HAC", 90)])
def test_groups_that_span_several_blocks(compiled_target, rng, monkeypatch, cov, lags):
    monkeypatch.setattr(projection, "_BLOCK_VALUES", 256)
    monkeypatch.setattr(kernels_for(compiled_target.device), "piece_rows", lambda rows: 64)
    labels = rng.permutation(np.repeat([0, 1, 2], [12, 30, 400]))
    X, y = noisy_problems(rng, labels.shape, 2)
    y[::7] = np.nan
    result = compiled_target.run(fit, X, y, groups=labels, cov=cov, lags=lags)
    for label in range(3):
        rows = labels == label
        assert_same_statistics(
            result.group(label), by_statsmodels(X[rows], y[rows], np.ones(rows.sum()), True, cov, lags)
        )


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_a_dropped_column_leaves_the_other_errors_right(target, rng, cov):
    X, y = noisy_problems(rng, (30,), 3)
    X[:, 1] = 2 * X[:, 0]
    result, truth = (
        target.run(fit, X, y, cov=cov),
        by_statsmodels(X[:, [0, 2]], y, np.ones(30), True, cov, None),
    )
    assert_allclose(result.stderr, np.insert(truth.bse, 2, np.nan), rtol=1e-10)
    assert_allclose(result.coef_pvalue, np.insert(truth.pvalues[1:], 1, np.nan), rtol=1e-9)
    assert_allclose(np.diag(result.cov_params), result.stderr**2, rtol=1e-12)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("cov", ["classical", "HC0"])
def test_min_norm_errors_follow_the_pseudoinverse(target, rng, cov):
    X, y = noisy_problems(rng, (30,), 3)
    X[:, 1] = 2 * X[:, 0]
    result = target.run(fit, X, y, cov=cov, singular="min_norm", intercept=False)
    assert_same_statistics(result, by_statsmodels(X, y, np.ones(30), False, cov, None))


def test_robust_errors_of_a_repaired_problem(target):
    data = sm.datasets.longley.load()
    X, y = data.exog.to_numpy(), data.endog.to_numpy()
    standard = by_statsmodels((X - X.mean(0)) / X.std(0), y, np.ones(16), True, "HC2", None)
    assert_allclose(target.run(fit, X, y, cov="HC2").coef_stderr, standard.bse[1:] / X.std(0), rtol=1e-10)
