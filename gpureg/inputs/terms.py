"""`Terms`, a model as the user wrote it, and the `Design` that it takes on a frame's rows."""

import datetime
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.rules import MAX_FEATURES
from . import design
from .design import Design, Factor, Feature
from .expressions import State, learns
from .labels import Coded, as_column, objects
from .variables import CATEGORIES, Variables

# A factor's number, and whether a categorical one takes one column fewer than it has levels.
Scoped = tuple[tuple[int, bool], ...]
# From a factor's name and levels, and whether it is reduced: its coding, and the names of the columns.
Contrast = Callable[[Hashable, list[Any], bool], tuple[np.ndarray, list[str]]]


def indicators(name: Hashable, levels: list[Any], _: bool) -> tuple[np.ndarray, list[str]]:
    """One for each level but the first."""
    return np.eye(len(levels))[:, 1:], [f"{name}[{level}]" for level in levels[1:]]


class Given(NamedTuple):
    factor: Factor
    is_categorical: bool = False  # whatever it holds
    levels: Sequence[Any] | None = None
    contrast: Contrast = indicators


class Terms(NamedTuple):
    targets: tuple[Factor, ...]
    given: tuple[Given, ...]
    scoped: Callable[[list[bool]], list[Scoped]]  # the terms, from whether each factor is categorical
    is_formula: bool = False
    n_covariates: int = 0  # the last of `given`, whose features come first

    @property
    def factors(self) -> list[Factor]:
        return [given.factor for given in self.given]

    def with_covariates(self, names: Sequence[Hashable]) -> "Terms":
        return self._replace(given=(*self.given, *map(_given, names)), n_covariates=len(names))


def _given(name: Hashable) -> Given:
    return Given(Factor(name, name))


def of_names(targets: Sequence[Hashable], features: Sequence[Hashable]) -> Terms:
    return Terms(
        tuple(Factor(name, name) for name in targets),
        tuple(map(_given, features)),
        lambda kinds: [((number, True),) for number in range(len(kinds))],
    )


class Learnt(NamedTuple):
    design: Design  # its features begin with the covariates'
    names: list[Hashable]  # of the other features
    values: list[Any]  # as `feature_values` takes them
    complete: np.ndarray | None  # the rows that have every factor; None if the kernels can tell by NaN


def _levels(given: Given, labels: Coded, variables: Variables, rows: np.ndarray) -> np.ndarray:
    """A level that no row uses is left out, so that a filtered frame has the baseline of a clean one."""
    if given.levels is not None:
        return as_column(list(given.levels))
    column = given.factor.column
    order = np.arange(len(labels.labels)) if column is None else variables.level_order(column)
    counts = np.bincount(
        np.maximum(labels.codes[rows] - labels.base + 1, 0), minlength=len(labels.labels) + 1
    )
    return labels.labels[order[counts[1:][order] > 0]]


def _check_width(width: int, what: str) -> None:
    if width > MAX_FEATURES:
        raise ValueError(
            f"{what} would make {width:,} features, and the limit is {MAX_FEATURES:,}. Group by a column "
            "of many levels with by=, or convert it to numbers if it holds those as text."
        )


def _as_written(factor: Factor) -> list[Any]:
    """The levels as the column shows them: times, which are kept in UTC, in their own zone."""
    assert factor.levels is not None
    levels, zone = objects(factor.levels).tolist(), factor.keys[0].zone if factor.keys else None
    return [
        level.replace(tzinfo=datetime.UTC).astimezone(zone)
        if zone and isinstance(level, datetime.datetime) and level.tzinfo is None
        else level
        for level in levels
    ]


def _coded(given: Given, factor: Factor, kinds: set[bool]) -> tuple[Factor, dict[bool, dict[int, str]]]:
    """With its coding; and the numbers and names of its columns, when it is reduced and when it is not."""
    levels, blocks, columns, first = _as_written(factor), [], {}, 0
    _check_width(len(levels) - 1, f"The levels of {factor.name!r}")
    for reduced in sorted(kinds):
        block, names = given.contrast(factor.name, levels, reduced) if levels else (np.empty((0, 0)), [])
        blocks.append(block)
        columns[reduced] = dict(enumerate(names, first))
        first += len(names)
    coding = np.hstack([np.empty((len(levels), 0)), *blocks])
    is_small = np.array_equal(coding, coding.astype(np.int8))
    return factor._replace(coding=coding.astype(np.int8) if is_small else coding), columns


def learn(terms: Terms, variables: Variables, state: State, offered: Callable[[], np.ndarray]) -> Learnt:
    """Levels and states come from the complete rows among those `offered`, as they would from clean data."""
    factors, given = terms.factors, terms.given
    kinds = [
        own.is_categorical
        or (own.factor.expression is None and variables.kind(own.factor.column) == CATEGORIES)
        for own in given
    ]
    complete = rows = None
    learning = [own for own in terms.targets if own.expression is not None and learns(own.expression)]
    if any(kinds) or learning or any(factor.expression is not None for factor in factors):
        complete = design.complete_rows(variables, factors)
        rows = complete & offered()
        for target in learning:
            design.numbers_of(target, variables, rows & design.complete_rows(variables, [target]), state)
    values: list[Any] = [None] * len(factors)
    columns: list[dict[bool, dict[int, Any]]] = [{} for _ in factors]
    for k in (k for k, is_categorical in enumerate(kinds) if not is_categorical):
        named = design.numbers_of(factors[k], variables, rows, state)
        values[k], columns[k] = list(named.values()), {False: dict(enumerate(named))}
        if complete is not None and factors[k].expression is not None:
            complete &= ~np.isnan(values[k][0])

    n_own = len(factors) - terms.n_covariates
    scoped = [*(((k, True),) for k in range(n_own, len(factors))), *terms.scoped(kinds[:n_own])]
    for k in (k for k, is_categorical in enumerate(kinds) if is_categorical):
        assert rows is not None and complete is not None
        labels = design.labels_of(factors[k], variables, rows, state)
        factor = factors[k]._replace(
            levels=_levels(given[k], labels, variables, rows & complete), keys=labels.keys
        )
        used = {reduced for term in scoped for number, reduced in term if number == k}
        (factors[k], columns[k]), values[k] = _coded(given[k], factor, used), design.codes_of(factor, labels)
        complete &= values[k] >= 0

    features: list[Feature] = []
    names: list[Hashable] = []
    for place, term in enumerate(scoped):
        parts = [[(k, *column) for column in columns[k][reduced and kinds[k]].items()] for k, reduced in term]
        _check_width(len(features) + int(np.prod(list(map(len, parts)), dtype=object)), "The model")
        for product in itertools.product(*parts[::-1]):  # the first factor changes fastest
            features.append(tuple((k, column) for k, column, _ in product[::-1]))
            if place >= terms.n_covariates:
                names.append(":".join(name for *_, name in product[::-1]) if len(term) > 1 else product[0][2])
    return Learnt(
        Design(terms.targets, tuple(factors), tuple(features), state, variables.clock),
        names,
        values,
        complete,
    )
