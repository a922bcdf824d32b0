"""Public data that ships with the test packages."""

import functools

import statsmodels.api as sm

from examples.flights import load_flights


@functools.cache
def _grunfeld():
    return sm.datasets.grunfeld.load_pandas().data


def grunfeld():
    """Grunfeld's (1958) investment of 11 firms over 20 years: invest, value, capital, firm, year."""
    return _grunfeld().copy()


@functools.cache
def _flights():
    flights = load_flights()
    return flights[flights.dest.isin(["ATL", "BOS", "DEN", "MIA"])].iloc[::12].reset_index(drop=True)


def flights():
    """About 3,800 flights from New York in 2013, to four airports, with their gaps."""
    return _flights().copy()
