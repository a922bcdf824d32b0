"""A call as two records: `Spec`, its options, and `Inputs`, its data."""

from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from ..core import backends, checks
from ..core.arrays import Array

CHOICES: dict[str, tuple[str | None, ...]] = {
    "nan_policy": ("omit", "propagate", "raise"),
    "cov": (None, "classical", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster"),
    "singular": ("drop", "min_norm"),
}

# The options that may have a value for each problem, and how many axes one such value has.
PER_PROBLEM_AXES = {"ridge": 0, "lasso": 0, "sum_to": 0, "low": 1, "high": 1, "init": 1}


class Inputs(NamedTuple):
    """As the user gave them."""

    X: Array
    y: Array
    weights: Array | None = None
    groups: Array | None = None
    offsets: Array | None = None
    per_problem: Mapping[str, Any] = MappingProxyType({})
    order: Array | None = None
    clusters: Any = None
    covariates: Array | None = None
    folds: Array | None = None
    exposure: Array | None = None


class Spec(NamedTuple):
    """Checked options, as plain values that hash and that JSON can hold. `fit` says what they mean."""

    axis: int = -1
    intercept: bool = True
    nan_policy: str = "omit"
    min_obs: int = 0  # 0 for the default
    device: str | None = None
    cov: str | None = None
    lags: int | None = None
    singular: str = "drop"
    repair: bool = True

    def numbers(self) -> list[int]:
        """As whole numbers, for a torch operator, whose inputs already have their axes and their device."""
        choices = [CHOICES[name].index(getattr(self, name)) for name in CHOICES]
        return [int(self.intercept), int(self.repair), self.min_obs, self.lags or 0, *choices]

    @staticmethod
    def of_numbers(numbers: list[int]) -> "Spec":
        intercept, repair, min_obs, lags, *choices = numbers
        named: dict[str, Any] = {name: CHOICES[name][k] for name, k in zip(CHOICES, choices, strict=True)}
        named["lags"] = lags if named["cov"] == "HAC" else None
        return Spec(intercept=bool(intercept), repair=bool(repair), min_obs=min_obs, **named)

    def check_classical(self, name: str) -> None:
        if self.cov not in (None, "classical"):
            raise ValueError(
                f"{name} has no cov={self.cov!r}, which needs the rows. Pass cov='classical', or use fit."
            )


def check_clusters(cov: str | None, clusters: Any) -> None:
    if cov == "cluster" and clusters is None:
        raise ValueError("cov='cluster' needs clusters=, a label for each row.")
    if clusters is not None and cov != "cluster":
        raise ValueError(
            f"clusters applies only to cov='cluster', not cov={cov!r}. Pass that, or leave it out."
        )


def _checked(
    axis: Any = -1,
    intercept: Any = True,
    nan_policy: Any = "omit",
    min_obs: Any = None,
    device: Any = None,
    cov: Any = None,
    lags: Any = None,
    singular: Any = "drop",
    repair: Any = True,
) -> Spec:
    for name, value in (("nan_policy", nan_policy), ("cov", cov), ("singular", singular)):
        checks.choice(name, value, CHOICES[name])
    if cov == "HAC" and lags is None:
        raise ValueError("cov='HAC' needs lags=, the longest lag at which errors may be correlated.")
    if lags is not None:
        lags = min(checks.whole_number("lags", lags, 0), 1 << 62)
        if cov != "HAC":
            raise ValueError(f"lags applies only to cov='HAC', not cov={cov!r}. Leave it out.")
    return Spec(
        checks.whole_number("axis", axis),
        checks.flag("intercept", intercept),
        nan_policy,
        0 if min_obs is None else min(max(1, checks.whole_number("min_obs", min_obs, 0)), 1 << 62),
        None if device is None else backends.device_name(device),
        cov,
        lags,
        singular,
        checks.flag("repair", repair),
    )


_remembered = lru_cache(256, typed=True)(_checked)


def spec_of(*options: Any, **named: Any) -> Spec:
    """The `Spec` of a user's options, which come in the order of its fields or by name."""
    if not torch.compiler.is_compiling():
        try:
            return _remembered(*options, **named)
        except TypeError:  # a value that does not hash is wrong, and gets its own error below
            pass
    return _checked(*options, **named)
