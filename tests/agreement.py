"""Comparing two fits that should be the same."""

import numpy as np


def assert_same_fit(found, expected, rtol=1e-9, errors=False):
    assert found.shape == expected.shape and found.params.dtype == expected.params.dtype
    assert repr(found) == repr(expected)
    np.testing.assert_array_equal(found.status, expected.status)
    np.testing.assert_array_equal(found.n_obs, expected.n_obs)
    assert (found.groups is None) == (expected.groups is None)
    assert found.groups is None or found.groups.tolist() == expected.groups.tolist()
    for field in ("params", "rss", "r2", *["stderr"] * errors):
        np.testing.assert_allclose(
            getattr(found, field), getattr(expected, field), rtol, 1e-13, err_msg=field
        )


def lstsq(X, y):
    """The float64 truth for the complete rows, with the intercept first."""
    table = np.column_stack([np.ones(len(y)), np.asarray(X, np.float64), np.asarray(y, np.float64)])
    table = table[~np.isnan(table).any(1)]
    return np.linalg.lstsq(table[:, :-1], table[:, -1])[0]
