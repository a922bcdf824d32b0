"""Fama and MacBeth's (1973) two steps on a simulated panel: what do size and value earn, within sectors?"""

import numpy as np
import pandas as pd

import gpureg

rng = np.random.default_rng(0)
months, stocks = pd.date_range("2000-01-31", periods=240, freq="ME"), np.arange(500)
panel = pd.MultiIndex.from_product([months, stocks], names=["month", "stock"]).to_frame(index=False)
panel["sector"] = np.array(["energy", "health", "tech"])[panel.stock % 3]
panel["size"], panel["value"] = rng.normal(size=(2, len(panel)))
premia = rng.normal([-0.2, 0.4], 1.0, (len(months), 2)).repeat(len(stocks), 0)
panel["ret"] = (premia * panel[["size", "value"]]).sum(axis=1) + rng.normal(0, 8, len(panel))
panel = panel.sample(frac=0.9, random_state=0)  # stocks come and go

# A cross-section for each month, then the mean of each slope over time, with Newey and West's errors.
monthly = gpureg.fit_frame(panel, y="ret", x=["size", "value", "sector"], by="month").tidy()
means = gpureg.fit_frame(
    monthly.rename(columns={"term": "factor"}),
    y="estimate",
    x=[],
    by="factor",
    cov="HAC",
    lags=6,
    order="month",
)
print(means.tidy().drop(columns="term").round(3).to_string(index=False))

pooled = gpureg.fit_frame(panel, y="ret", x=["size", "value"], cov="cluster", clusters=["month", "stock"])
print(pooled.summary())
