"""A price elasticity for each of 2,000 simulated stores, saved today and scored tomorrow."""

import numpy as np
import pandas as pd

import gpureg

rng = np.random.default_rng(0)
sales = pd.DataFrame({"store": np.arange(2000).repeat(104), "price": rng.uniform(2, 6, 208_000)})
sales["promo"] = rng.choice(["none", "shelf", "tv"], len(sales), p=[0.8, 0.18, 0.02])
lift = sales.promo.map({"none": 0, "shelf": 0.2, "tv": 0.5})
sales["units"] = 900 * sales.price ** -rng.normal(1.5, 0.3, 2000)[sales.store] * rng.lognormal(lift, 0.2)

formula = "log(units) ~ log(price) + C(promo)"
gpureg.fit_frame(sales, formula, by="store", cov="HC1").save("elasticities.gpureg")

model = gpureg.load("elasticities.gpureg")  # in another process, with or without a GPU
print(model.summary())  # a store that never ran a TV promotion has no coefficient for it
print("Stores whose elasticity is not -1:", (model.t_test({"log(price)": 1}, value=-1).pvalue < 0.05).sum())
plan = pd.DataFrame({"store": [7, 7, 8], "price": [3.0, 2.5, 3.0], "promo": ["none", "shelf", "tv"]})
print(plan.join(np.exp(model.predict_interval(plan, level=0.9)).round()))
