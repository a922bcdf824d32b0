"""Certified and real data: NIST's regressions, Gapminder and the flights."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import least_squares

from examples.flights import load_flights
from gpureg import Status, fit

NIST_DIGITS = {
    "Norris": 11.5,
    "Pontius": 11.5,
    "NoInt1": 14,
    "NoInt2": 14,
    "Filip": 7,
    "Longley": 11,
    "Wampler1": 9,
    "Wampler2": 12,
    "Wampler3": 9,
    "Wampler4": 7.5,
    "Wampler5": 5.5,
}


def correct_digits(values, certified):
    """The fewest correct digits of any value: relative, or absolute where zero is certified."""
    certified = np.array(certified)
    errors = np.abs(values - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(errors.max(), 1e-15))


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist(target, reference_data, name):
    data = json.loads((reference_data / "nist" / f"{name}.json").read_text())
    X, certified = np.array(data["x"]), data["certified"]
    if data["degree"]:
        X = X ** np.arange(1, data["degree"] + 1)
    plain = target.run(fit, X, data["y"], intercept=data["intercept"])
    tested = target.run(fit, X, data["y"], intercept=data["intercept"], cov="classical")
    digits, error_digits = (
        correct_digits(plain.params, certified["coef"]),
        correct_digits(tested.stderr, certified["stderr"]),
    )
    print(f"{name}: {digits:.1f} digits, {error_digits:.1f} in the standard errors")
    assert plain.ok and tested.ok
    assert min(digits, correct_digits(tested.params, certified["coef"])) >= NIST_DIGITS[name]
    assert error_digits >= NIST_DIGITS[name] - 1
    assert_allclose(tested.r2, certified["r2"], rtol=1e-8)


def test_gapminder(compiled_target, reference_data):
    table = pd.read_csv(reference_data / "gapminder_unfiltered.csv")
    result = compiled_target.run(fit, table["year"], table["lifeExp"], groups=table["country"])
    assert len(result) == 187
    for country, rows in table.groupby("country"):
        if len(rows) == 1:
            assert result.group(country).status == Status.TOO_FEW_ROWS
        else:
            assert_allclose(
                result.group(country).params, least_squares(rows["year"], rows["lifeExp"])[0], rtol=1e-10
            )


def test_every_aircraft_agrees_with_qr(compiled_target):
    table, features = load_flights(), ["dep_delay", "distance"]
    result = compiled_target.run(fit, table[features], table["arr_delay"], groups=table["tailnum"])
    values = table[[*features, "arr_delay"]].to_numpy(float)
    members = table.groupby("tailnum").indices
    assert list(result.groups) == sorted(members) and len(members) == 4043
    for label, status, params in zip(result.groups, result.status, result.params, strict=True):
        rows = values[members[label]]
        rows = rows[~np.isnan(rows).any(1)]
        if len(rows) < 3:
            assert status == Status.TOO_FEW_ROWS
            continue
        kept = []
        for column in range(2):
            if np.linalg.matrix_rank(rows[:, [*kept, column]] - rows[0, [*kept, column]]) > len(kept):
                kept.append(column)
        truth = np.full(3, np.nan)
        truth[[0, *(column + 1 for column in kept)]] = least_squares(rows[:, kept], rows[:, 2])[0]
        assert status == (Status.OK if len(kept) == 2 else Status.RANK_DEFICIENT)
        assert_allclose(params, truth, rtol=1e-9, atol=1e-11)
