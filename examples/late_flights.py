"""On every route out of New York: how do the odds of a late arrival grow through the day?"""

import numpy as np
from flights import load_flights

import gpureg

flights = load_flights(["origin", "dest", "hour", "dep_delay", "arr_delay"]).dropna()
flights["late"], route = flights.arr_delay > 15, ["origin", "dest"]

odds = gpureg.fit_frame(
    flights, y="late", x="hour", by=route, method="glm", family="binomial", cov="classical"
)
print(odds.summary())  # small routes whose hours tell the late flights apart are SEPARATED, not OK
table = odds.tidy(adjust="fdr_bh").query("term == 'hour' and pvalue_adjusted < 0.01")
print(table.assign(odds_ratio=np.exp(table.estimate)).nlargest(5, "odds_ratio")[[*route, "odds_ratio"]])

# Diversions and holding patterns pull a least-squares line, but not this one.
typical = gpureg.fit_frame(flights, "arr_delay ~ dep_delay", by=route, method="robust")
print(typical.group(("JFK", "LAX")).summary())
