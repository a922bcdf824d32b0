"""Float64 truth for the tests, by QR and one problem at a time."""

import numpy as np


def least_squares(X, y, weights=None, intercept=True, ridge=0.0):
    """`params` and `rss` of a full-rank problem, leaving out NaN rows."""
    X, y = np.asarray(X, np.float64).reshape(len(y), -1), np.asarray(y, np.float64)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, np.float64)
    used = ~np.isnan(X).any(1) & ~np.isnan(y) & (weights > 0)
    X, y, weights = X[used], y[used], weights[used]
    x_mean = np.average(X, 0, weights) if intercept and X.size else np.zeros(X.shape[1])
    y_mean = np.average(y, 0, weights) if intercept else 0.0
    design, target = (X - x_mean) * np.sqrt(weights)[:, None], (y - y_mean) * np.sqrt(weights)
    q, r = np.linalg.qr(np.vstack([design, np.sqrt(ridge) * np.eye(X.shape[1])]))
    coef = np.linalg.solve(r, q[: len(y)].T @ target)
    params = np.r_[y_mean - x_mean @ coef, coef] if intercept else coef
    return params, np.sum((target - design @ coef) ** 2)


def noisy_problems(rng, shape, n_features, dtype=np.float64):
    """X of (*shape, n_features) and y of `shape`, with rows on the last axis of `shape`."""
    X = rng.normal(size=(*shape, n_features))
    coef = rng.normal(size=(*shape[:-1], 1, n_features))
    return X.astype(dtype), (1.5 + (X * coef).sum(-1) + rng.normal(size=shape)).astype(dtype)
