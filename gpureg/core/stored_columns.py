"""The table of all stored kinds, and arrays of objects as columns of their parts.

A million labels, such as pairs of a name and a date, become a few flat lists instead of a million nodes.
"""

import itertools
import operator
from typing import Any

import numpy as np

from .archive import NewerFile
from .stored_frames import FRAME_KINDS
from .stored_kinds import BASIC_KINDS, Kind, type_name

Column = tuple[Any, ...]  # its form, then what that form needs


def kind_name(cls: type) -> str | None:
    """Subclasses have no kind: they would not come back as themselves."""
    if issubclass(cls, np.number | np.bool_ | np.datetime64):
        return "numpy.scalar"
    name = type_name(cls)
    return _KIND_OF_TYPE.get(name) or _KIND_OF_TYPE.get(name.partition(".")[0])


def kind_called(name: str) -> Kind:
    if name not in KINDS:
        raise NewerFile(f"holds a {name!r}, which this gpureg does not know")
    return KINDS[name]


def _mixed(values: list[Any], families: list[Any]) -> Column:
    numbers = {family: number for number, family in enumerate(dict.fromkeys(families))}
    codes = np.fromiter(map(numbers.__getitem__, families), np.min_scalar_type(len(numbers)), len(values))
    members = (itertools.compress(values, (codes == number).tolist()) for number in numbers.values())
    return "mixed", codes, *(_column(list(own)) for own in members)


def _column(values: list[Any]) -> Column:
    if len(values) > 1 and all(map(operator.is_, values, itertools.repeat(values[0]))):
        return "same", values[0], len(values)
    if len(set(map(type, values))) > 1:
        return _mixed(values, list(map(type, values)))
    if not values or (name := kind_name(type(values[0]))) is None:
        return "each", values
    if name == "numpy.scalar":
        dtypes = [value.dtype for value in values]  # times of one type differ in their units
        return ("each", np.array(values)) if len(set(dtypes)) == 1 else _mixed(values, dtypes)
    rows = list(map(KINDS[name].parts, values))
    if len(widths := set(map(len, rows))) > 1:
        return _mixed(values, list(map(len, rows)))
    parts = [_column(list(map(operator.itemgetter(place), rows))) for place in range(widths.pop())]
    return ("parts", name, *parts) if parts else ("same", values[0], len(values))


def _values(column: Column) -> list[Any]:
    match column:
        case "each", values:
            return list(values)
        case "same", value, count:
            return [value] * count
        case "parts", name, *parts:
            return list(map(kind_called(name).build, *map(_values, parts)))
        case "mixed", codes, *members:
            sources = [iter(_values(own)) for own in members]
            return [next(sources[code]) for code in codes.tolist()]
    raise ValueError("a column has no known form")


def _objects(shape: tuple[int, ...], column: Column) -> np.ndarray:
    return np.fromiter(_values(column), object).reshape(shape)


KINDS = {
    **BASIC_KINDS,
    **FRAME_KINDS,
    "numpy.scalar": Kind("", lambda number: (np.asarray(number),), lambda array: array[()]),
    "objects": Kind("numpy.ndarray", lambda array: (array.shape, _column(array.ravel().tolist())), _objects),
}
_KIND_OF_TYPE = {own: name for name, kind in KINDS.items() for own in kind.types.split()}
