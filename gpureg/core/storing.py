"""Records and the values in them as a file's nodes and arrays, and back.

A node is `[kind, [parts]]`, `[record class, {field: part}]` or `["array", number]`. A part is null, a
boolean, an integer, text, or `[n]` for the value of an earlier node n. The last node is the file's value.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .archive import FilePath, Loaded, NewerFile, read_archive, write_archive
from .stored_columns import KINDS, kind_called, kind_name
from .stored_kinds import type_name

_PLAIN = {type(None), bool, int, str}


def fields_of(value: Any) -> dict[str, Any] | None:
    """Those of one of gpureg's own named tuples or data classes. Other values have none."""
    if not type_name(type(value)).startswith("gpureg."):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # holding a value keeps its id from being used again

    def part(self, value: Any) -> Any:
        """A value that is met twice, like the labels of a fit and of its sweep, is stored once."""
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._seen:
            self.nodes.append(self._node(value))
            self._seen[id(value)] = len(self.nodes) - 1, value
        return [self._seen[id(value)][0]]

    def _node(self, value: Any) -> tuple[str, Any]:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self.arrays.append(np.asarray(value, order="C"))
            return "array", len(self.arrays) - 1
        if (fields := fields_of(value)) is not None:
            return type(value).__name__, {name: self.part(field) for name, field in fields.items()}
        if (name := kind_name(type(value))) is None:
            raise TypeError(
                f"A label or a name of type {type(value).__module__}.{type(value).__qualname__} cannot be "
                "saved. Convert it to text, numbers, times or plain tuples of those, and fit again."
            )
        parts = KINDS[name].parts(value)
        return name, parts if _are_plain(parts) else list(map(self.part, parts))


def _are_plain(parts: Sequence[Any]) -> bool:
    return set(map(type, parts)) <= _PLAIN


def store(path: FilePath, record: Any) -> None:
    """Nothing is written until every value has been taken apart."""
    writer = _Writer()
    writer.part(record)
    write_archive(path, writer.nodes, writer.arrays)


def _record(classes: Mapping[str, type], name: str, fields: dict[str, Any]) -> Any:
    if name not in classes:
        raise NewerFile(f"holds a record {name!r}, which this gpureg does not know")
    if unknown := fields.keys() - classes[name].__annotations__.keys():
        raise NewerFile(f"holds a field {name}.{min(unknown)}, which this gpureg does not know")
    return classes[name](**fields)


def restore(path: FilePath, records: Iterable[type], finish: Callable[[Any], Loaded]) -> Loaded:
    """`finish` of a file's value, which is built from the stored kinds and the `records` alone."""
    classes = {cls.__name__: cls for cls in records}
    values: list[Any] = []

    def value_of(part: Any) -> Any:
        return part if type(part) in _PLAIN else values[part[0]]

    def build(nodes: list[Any], array: Callable[[int], np.ndarray]) -> Loaded:
        for name, parts in nodes:
            if name == "array":
                value = array(parts)
            elif isinstance(parts, dict):
                value = _record(classes, name, {field: value_of(part) for field, part in parts.items()})
            else:
                value = kind_called(name).build(*(parts if _are_plain(parts) else map(value_of, parts)))
            values.append(value)
        return finish(values[-1])

    return read_archive(path, build)
