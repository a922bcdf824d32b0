"""One regression for each sensor of a stream, keeping only the moments of the rows seen so far."""

import pickle

import numpy as np

import gpureg

rng = np.random.default_rng(0)
gains = rng.normal(1, 0.1, 1000)


def readings():
    """Fifty chunks of 100,000 rows. New sensors keep joining."""
    for chunk in range(1, 51):
        sensor, reference = rng.integers(0, 20 * chunk, 100_000), rng.uniform(0, 10, 100_000)
        yield reference, gains[sensor] * reference + rng.normal(0, 0.1, 100_000), sensor


total = sum(gpureg.Moments.of(x, y, groups=sensor) for x, y, sensor in readings())
print(f"{total} pickles to {len(pickle.dumps(total)):,} bytes")

fit = total.fit(cov="classical")
print(fit.to_frame()[["group", "coef_x0", "stderr_x0", "n_obs"]])
print(f"Largest error in a gain: {np.abs(fit.coef[:, 0] - gains[fit.groups]).max():.4f}")
