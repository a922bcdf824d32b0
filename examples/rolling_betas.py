"""Track the drifting factor betas of 500 simulated assets, and compare windows out of sample."""

import matplotlib.pyplot as plt
import numpy as np

import gpureg

N_ASSETS, N_DAYS, N_FACTORS = 500, 2000, 3

rng = np.random.default_rng(0)
factors = rng.normal(0, 0.01, (N_DAYS, N_FACTORS))
betas = np.array([1.0, 0.3, 0.0]) + rng.normal(0, 0.015, (N_ASSETS, N_DAYS, N_FACTORS)).cumsum(1)
returns = (betas * factors).sum(-1) + rng.normal(0, 0.01, (N_ASSETS, N_DAYS))
returns[rng.random(returns.shape) < 0.02] = np.nan  # days without a price

# Every asset shares one design, so the factors are passed once.
fits = {
    "252 days": gpureg.fit_rolling(factors, returns, window=252, cov="classical"),
    "half-life of 60 days": gpureg.fit_rolling(factors, returns, halflife=60),
    "all days so far": gpureg.fit_rolling(factors, returns),
}
print(fits["252 days"])
for name, fit in fits.items():
    unexplained = fit.residuals(factors, returns, lag=1)[:, 252:]  # under the betas of the day before
    print(f"{name:>20}: out-of-sample error {np.sqrt(np.nanmean(unexplained**2)):.3%} a day")

figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
days = np.arange(252, N_DAYS)
axes.plot(days, betas[0, days, 0], "k", linewidth=0.8, label="true")
for name, fit in fits.items():
    axes.plot(days, fit.coef[0, days, 0], label=name)
low, high = fits["252 days"][0, days].conf_int(0.95)[:, 1].T  # parameter 0 is the intercept
axes.fill_between(days, low, high, alpha=0.15, label="252 days, 95% interval")
axes.set(title="One asset's beta on the first factor", xlabel="day", ylabel="beta")
axes.legend()
figure.savefig("rolling_betas.png")
print("Saved rolling_betas.png")
