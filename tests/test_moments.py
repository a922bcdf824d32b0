"""Moments of pieces add up to the fit of the whole."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from agreement import assert_same_fit, lstsq

import gpureg
from gpureg import Moments, Status


def pieces(n_rows, cuts):
    return np.split(np.arange(n_rows), cuts)


def test_pieces_match_statsmodels(target, rng):
    X, y, weights = rng.normal(size=(20, 2)), rng.normal(size=20), rng.uniform(1, 2, 20)
    parts = [target.run(Moments.of, X[rows], y[rows], weights=weights[rows]) for rows in pieces(20, [1, 9])]
    fit, truth = sum(parts).fit(cov="classical"), sm.WLS(y, sm.add_constant(X), weights).fit()
    assert fit.backend == target.backend and fit.shape == ()
    np.testing.assert_allclose([fit.params, fit.stderr, fit.pvalue], [truth.params, truth.bse, truth.pvalues])


@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"ridge": [0, 1, 2]}, {"min_obs": 40}])
def test_a_batch_with_gaps_and_empty_pieces(options, rng):
    X, y = rng.normal(size=(2, 3, 40, 2)), rng.normal(size=(2, 3, 40))
    y[0, 0, :15], y[0, 1], X[1, 0, 30, 0], X[1, 1, :, 1] = np.nan, np.nan, np.inf, 0.0
    total = sum(Moments.of(X[..., rows, :], y[..., rows]) for rows in pieces(40, [0, 10, 10, 25]))
    assert_same_fit(pickle.loads(pickle.dumps(total)).fit(**options), gpureg.fit(X, y, **options))


def test_adding_changes_neither_side(rng):
    a, b = (Moments.of(rng.normal(size=9), rng.normal(size=9)) for _ in range(2))
    before = a.fit().params, b.fit().params
    np.testing.assert_allclose((a + b).fit().params, (b + a).fit().params)
    np.testing.assert_array_equal(before, (a.fit().params, b.fit().params))


@pytest.mark.parametrize("spell", [int, str, lambda k: np.datetime64(int(k), "D"), lambda k: (k % 2, str(k))])
def test_groups_merge_over_the_union_of_labels(spell, rng):
    X, y = rng.normal(size=(300, 2)), rng.normal(size=300)
    labels = [spell(k) for k in rng.integers(0, 5, 300) + np.arange(300) // 40 * 2]
    labels[7] = None
    cuts = [slice(0, 0), slice(200, 300), slice(0, 90), slice(90, 200)]
    total = sum(Moments.of(X[rows], y[rows], groups=labels[rows]) for rows in cuts)
    assert_same_fit(total.fit(cov="classical"), gpureg.fit(X, y, groups=labels, cov="classical"), 1e-8, True)


def test_labels_of_different_types_stay_apart():
    a = Moments.of([0, 1], [0, 1], groups=np.full(2, 2**63 + 1, "u8"))
    b = Moments.of([0, 1], [0, 2], groups=np.full(2, 2**63 - 1, "i8"))
    assert (a + b).groups.tolist() == [2**63 - 1, 2**63 + 1]


def test_timestamps_keep_their_digits(rng):
    steps = np.arange(1000.0)
    y = 3 + steps / 2 + rng.normal(size=1000)
    fit = sum(Moments.of(1.8e9 + steps[rows], y[rows]) for rows in pieces(1000, 50)).fit()
    assert fit.ok and fit.coef[0] == pytest.approx(lstsq(steps, y)[1], rel=1e-12)


def test_only_a_problem_that_needs_repair_is_ill_conditioned():
    x = np.arange(1.0, 9)
    X = np.stack([np.c_[x, x + 1e-7 * x**2], np.c_[x, x**2]])
    fit = Moments.of(X, 1 + X.sum(2)).fit()
    assert fit.status.tolist() == [Status.ILL_CONDITIONED, Status.OK] and np.isnan(fit.params[0]).all()
    np.testing.assert_allclose(fit.params[1], 1)


def test_types_follow_the_input(rng):
    x = torch.from_numpy(rng.normal(size=8)).float()
    narrow = Moments.of(x, x.square(), groups=torch.arange(8) % 2)
    fit = (narrow + narrow).fit()
    assert fit.coef.dtype == torch.float32 and torch.equal(fit.groups, torch.arange(2))
    assert (narrow + Moments.of(x.double(), x, groups=[3] * 8)).fit().coef.dtype == torch.float64
    assert (Moments.of([], []) + Moments.of(x, x)).fit().coef.dtype == torch.float32


def test_bad_calls():
    one = Moments.of([0, 1], [0, 1])
    for other, message in [
        (Moments.of([[0, 1]], [1]), "features"),
        (Moments.of([0, 1], [[0, 1]] * 3), "shapes"),
        (Moments.of([0, 1], [0, 1], groups=[1, 1]), "ungrouped"),
    ]:
        with pytest.raises(ValueError, match=message):
            one + other
    with pytest.raises(TypeError):
        one + 1
    with pytest.raises(ValueError, match="needs the rows"):
        one.fit(cov="HC1")
    with pytest.raises(ValueError, match="ridge"):
        one.fit(cov="classical", ridge=1)
