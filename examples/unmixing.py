"""How much of each of seven materials is in every pixel of a simulated scene of 200 bands?"""

import numpy as np

import gpureg

rng = np.random.default_rng(0)
bands, peaks = np.linspace(0.4, 2.5, 200), np.linspace(0.5, 2.4, 7)
spectra = 0.1 + np.exp(-(((bands[:, None] - peaks) / 0.7) ** 2))  # (bands, materials), which overlap
shares = rng.dirichlet(np.full(7, 0.2), (200, 200))
scene = np.moveaxis(shares @ spectra.T, -1, 0) + rng.normal(0, 0.02, (200, 200, 200))  # bands first
scene[100:110, :50] = np.nan  # a cloud in some bands

free = gpureg.fit(spectra, scene, axis=0, intercept=False)
physical = gpureg.fit(spectra, scene, axis=0, intercept=False, bounds=(0, None), sum_to=1)
print(physical)
for name, fit in (("Unconstrained", free), ("Non-negative, summing to 1", physical)):
    print(f"{name}: mean error {np.abs(fit.coef - shares).mean():.4f}, least share {fit.coef.min():.3f}")
