"""What must not change an exact fit."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import noisy_problems

from gpureg import fit

seeded = settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def batches(draw):
    """A generator, and X, y and weights of a few problems with rows to spare."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_features = draw(st.sampled_from([1, 2, 3, 5, 8, 13]))
    X, y = noisy_problems(rng, (draw(st.integers(2, 20)), n_features + draw(st.integers(8, 300))), n_features)
    return rng, X, y, rng.uniform(0.1, 10, y.shape)


def assert_same(result, expected):
    for field in ("params", "rss", "r2", "n_obs", "status", "stderr"):
        assert_allclose(
            getattr(result, field), getattr(expected, field), rtol=1e-9, atol=1e-11, err_msg=field
        )


@seeded
@given(batches())
def test_row_order(compiled_target, batch):
    rng, X, y, weights = batch
    order = rng.permutation(y.shape[1])
    shuffled = compiled_target.run(fit, X[:, order], y[:, order], weights=weights[:, order], cov="HC3")
    assert_same(shuffled, compiled_target.run(fit, X, y, weights=weights, cov="HC3"))


@seeded
@given(batches())
def test_layout(compiled_target, batch):
    rng, X, y, weights = batch
    X[:], order = X[0], rng.permutation(y.size)
    dense = compiled_target.run(fit, X, y, weights=weights, cov="classical")
    assert_same(compiled_target.run(fit, X[0], y.T.copy(), weights=weights.T, axis=0, cov="classical"), dense)
    table, column = X.reshape(y.size, -1)[order], weights.ravel()[order]
    grouped = compiled_target.run(
        fit, table, y.ravel()[order], weights=column, groups=order // y.shape[1], cov="classical"
    )
    assert_same(grouped, dense)


@seeded
@given(batches(), st.integers(-250, 250), st.integers(-(10**6), 10**6))
def test_rescaling_and_shifting_a_column(compiled_target, batch, exponent, shift):
    _, X, y, _ = batch
    X[..., 0] = (X[..., 0] + shift) - shift  # so that shifting rounds nothing
    plain, unit = compiled_target.run(fit, X, y), 10.0**exponent
    X[..., 0] = (X[..., 0] + shift) * unit
    moved = compiled_target.run(fit, X, y)
    assert moved.ok.all()
    assert_allclose(moved.coef[:, 0] * unit, plain.coef[:, 0], atol=1e-8)
    assert_allclose(moved.coef[:, 1:], plain.coef[:, 1:], atol=1e-8)
    assert_allclose(moved.rss, plain.rss, rtol=1e-8)


@seeded
@given(batches(), st.sampled_from(["X", "y", "weights"]))
def test_a_nan_row_is_a_deleted_row(compiled_target, batch, where):
    rng, X, y, weights = batch
    gaps = rng.choice(y.shape[1], 3, replace=False)
    kept = [np.delete(array, gaps, 1) for array in (X, y, weights)]
    {"X": X[..., -1], "y": y, "weights": weights}[where][:, gaps] = np.nan
    expected = compiled_target.run(fit, *kept[:2], weights=kept[2], cov="HAC", lags=2)
    assert_same(compiled_target.run(fit, X, y, weights=weights, cov="HAC", lags=2), expected)


@seeded
@given(batches(), st.sampled_from([np.nan, np.inf, 0.0, 1e300]))
def test_neighbours_change_no_bit(compiled_target, batch, value):
    _, X, y, weights = batch
    first, again = (compiled_target.run(fit, X, y, weights=weights) for _ in range(2))
    assert_array_equal(first.params, again.params)
    X[::2, :, 0] = value
    assert_array_equal(compiled_target.run(fit, X, y, weights=weights).params[1::2], first.params[1::2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("intercept", [True, False])
def test_random_ranks(compiled_target, rng, dtype, intercept):
    X, y = noisy_problems(rng, (1000, 40), 6, dtype)
    X = (X + rng.normal(size=(1000, 1, 6)).astype(dtype) * 10) * (
        10 ** rng.uniform(-3, 3, (1000, 1, 6))
    ).astype(dtype)
    dependent = rng.uniform(size=(1000, 6)) < [0, 0.3, 0.3, 0.3, 0.3, 0.3]
    for problem, column in zip(*dependent.nonzero(), strict=True):
        parents = rng.choice(column, 2)
        X[problem, :, column] = (X[problem][:, parents] * rng.uniform(0.2, 2, 2).astype(dtype)).sum(1)
    assert_array_equal(np.isnan(compiled_target.run(fit, X, y, intercept=intercept).coef), dependent)
