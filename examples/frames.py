"""From a table of flights to a table of fits: how much of a late start does each airline make up?"""

from flights import load_flights

import gpureg

flights = load_flights(["carrier", "origin", "tailnum", "arr_delay", "dep_delay", "distance"])
model = {"y": "arr_delay", "x": ["dep_delay", "distance"]}

routes = gpureg.fit_frame(flights, **model, by=["carrier", "origin"], cov="HC1")
columns = ["carrier", "origin", "coef_dep_delay", "stderr_dep_delay", "n_obs"]
print(routes.to_frame().query("n_obs > 5000").sort_values("coef_dep_delay")[columns].to_string(index=False))
print(routes.group(("UA", "EWR")).summary())

# Many aircraft flew too few times, or on one route only. Each gets a status, and stops no other.
aircraft = gpureg.fit_frame(flights, **model, by="tailnum")
print(aircraft)
print("The least expected arrivals:")
print(flights.assign(residual=aircraft.residuals(flights)).nlargest(3, "residual"))
