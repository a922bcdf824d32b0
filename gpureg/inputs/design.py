"""`Design`: how a frame's columns become y and X, at a fit and at every prediction after it."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.columns import filled
from . import expressions
from .labels import Coded, Key, encode, with_gaps
from .lookup import match_groups
from .numbers import Numbers, of_columns
from .times import Clock
from .variables import Variables


class Factor(NamedTuple):
    """One variable of a model: a column, or an expression of columns. With `levels` it is categorical."""

    name: Hashable
    column: Hashable | None = None
    expression: str | None = None
    levels: np.ndarray | None = None
    keys: tuple[Key, ...] = ()  # of the levels
    coding: np.ndarray | None = None  # (levels, k): the columns that stand for them

    @property
    def columns(self) -> Iterable[Hashable]:
        if self.expression is None:
            return [self.column]
        return expressions.columns_in(expressions.parsed(self.expression))


# The product of some factors' columns, each as the factor's number and the column's.
Feature = tuple[tuple[int, int], ...]


class Design(NamedTuple):
    targets: tuple[Factor, ...]
    factors: tuple[Factor, ...]
    features: tuple[Feature, ...]
    state: expressions.State
    clock: Clock | None

    @property
    def ways(self) -> list[tuple[int, ...]]:
        """Each categorical factor, then the sets of them that a feature crosses. A way's cells are the
        combinations of its levels, and all the cells are numbered in this order."""
        single = [(number,) for number, factor in enumerate(self.factors) if factor.levels is not None]
        crossed = (tuple(sorted(k for k, _ in feature if (k,) in single)) for feature in self.features)
        return list(dict.fromkeys([*single, *filter(None, crossed)])) if single else []

    def sizes(self, way: tuple[int, ...]) -> list[int]:
        return [len(self.factors[number].levels) for number in way]  # type: ignore[arg-type]

    @property
    def n_cells(self) -> int:
        return sum(math.prod(self.sizes(way)) for way in self.ways)


class Encoded(NamedTuple):
    """New rows."""

    X: Numbers
    cells: Tensor | None  # (ways, N): each row's, or -1 if a level is missing or unknown


def columns_of(factors: Iterable[Factor]) -> list[Hashable]:
    return list(dict.fromkeys(name for factor in factors for name in factor.columns))


def complete_rows(variables: Variables, factors: Iterable[Factor]) -> np.ndarray:
    complete = np.ones(variables.n_rows, bool)
    for name in columns_of(factors):
        complete &= ~variables.is_missing(name)
    return complete


def _evaluated(factor: Factor, variables: Variables, rows: np.ndarray, state: expressions.State) -> Any:
    read = functools.partial(variables.operand, rows=slice(None) if rows.all() else rows)
    return expressions.evaluate(expressions.parsed(str(factor.expression)), read, state)


def numbers_of(
    factor: Factor, variables: Variables, rows: np.ndarray | None, state: expressions.State
) -> dict[Hashable, np.ndarray]:
    """A factor's columns by their names. An expression is taken on `rows`, by default all that it can be."""
    if factor.expression is None:
        return {factor.name: variables.numbers(factor.column)}
    rows = complete_rows(variables, [factor]) if rows is None else rows

    def spread(values: Any) -> np.ndarray:
        if np.asarray(values).dtype.kind not in "bif":
            raise TypeError(f"The formula's {factor.name!r} is not numbers. Write C(...) for categories.")
        whole = np.full(len(rows), np.nan)
        whole[rows] = values
        return whole

    values = _evaluated(factor, variables, rows, state)
    if isinstance(values, dict):
        return {f"{factor.name}[{field}]": spread(own) for field, own in values.items()}
    return {factor.name: spread(values)}


def labels_of(
    factor: Factor, variables: Variables, rows: np.ndarray | None, state: expressions.State
) -> Coded:
    """Like `numbers_of`, for a categorical factor."""
    if factor.expression is None:
        return variables.coded(factor.column)
    rows = complete_rows(variables, [factor]) if rows is None else rows
    if isinstance(values := _evaluated(factor, variables, rows, state), dict):
        raise ValueError(f"The formula's {factor.name!r} has {len(values)} columns. C takes one.")
    coded = with_gaps(encode(np.broadcast_to(values, rows.sum())), rows)
    is_whole = coded.labels.dtype.kind == "f" and all(label.is_integer() for label in coded.labels.tolist())
    return coded._replace(labels=np.array(list(map(int, coded.labels.tolist())))) if is_whole else coded


def codes_of(factor: Factor, labels: Coded) -> np.ndarray:
    """Each row's place among the factor's levels, or -1."""
    return match_groups(factor.levels, factor.keys, labels, f"column {factor.name!r}").numpy()


def _product(parts: list[np.ndarray], codings: list[np.ndarray | None]) -> np.ndarray:
    """Indicators leave a float32 column its type, and with it the precision that tells collinear columns."""
    types = [
        part.dtype
        for part, coding in zip(parts, codings, strict=True)
        if coding is None or coding.dtype != np.int8 or coding.min() < -1 or coding.max() > 1
    ]
    dtype: Any = np.int8 if not types else np.float32 if types == [np.float32] else np.float64
    with np.errstate(all="ignore"):
        return np.asarray(math.prod(map(filled, parts), start=dtype(1)), dtype)


def feature_values(design: Design, values: Sequence[Any]) -> Iterator[np.ndarray]:
    """`values` has, for each factor, the list of its columns or else its codes. Code -1 gives any value."""
    for feature in design.features:
        parts = [
            values[k][column]
            if (coding := design.factors[k].coding) is None
            else coding[:, column][values[k]]
            for k, column in feature
        ]
        if len(parts) == 1:
            yield parts[0]
        else:
            yield _product(parts, [design.factors[k].coding for k, _ in feature])


def cells_of(design: Design, values: Sequence[Any]) -> np.ndarray:
    """As in `Encoded`."""
    cells, first = [], 0
    for way in design.ways:
        codes, sizes = [values[number] for number in way], design.sizes(way)
        own = np.ravel_multi_index(codes, sizes, mode="clip") + first if all(sizes) else codes[0]
        cells.append(np.where(np.logical_and.reduce([code >= 0 for code in codes]), own, -1))
        first += math.prod(sizes)
    return np.stack(cells)


def table_of(design: Design, values: Sequence[Any], n_rows: int, by_row: bool = False) -> Numbers:
    """X. Indicators do not widen float32 numbers."""
    columns = list(feature_values(design, values))
    if any(factor.coding is not None for factor in design.factors):
        numeric = (own for factor, own in zip(design.factors, values, strict=True) if factor.coding is None)
        if {column.dtype for column in itertools.chain(*numeric)} == {np.dtype(np.float32)}:
            columns = [own.astype(np.float32) if own.dtype == np.int8 else own for own in columns]
    return of_columns(columns, n_rows, by_row)


def column_of(values: np.ndarray) -> Numbers:
    """(N,) floats. A float column without nulls is not copied."""
    return of_columns([values], len(values)).viewed(lambda table: table[:, 0])


def encoded(design: Design, variables: Variables) -> Encoded:
    values = [
        list(numbers_of(factor, variables, None, design.state).values())
        if factor.levels is None
        else codes_of(factor, labels_of(factor, variables, None, design.state))
        for factor in design.factors
    ]
    cells = torch.from_numpy(cells_of(design, values)) if design.ways else None
    return Encoded(table_of(design, values, variables.n_rows), cells)


def target_of(factor: Factor, variables: Variables, state: expressions.State) -> np.ndarray:
    values = numbers_of(factor, variables, None, state)
    if len(values) != 1:
        raise ValueError(f"The formula's target {factor.name!r} has {len(values)} columns, not one.")
    return next(iter(values.values()))
