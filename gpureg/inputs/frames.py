"""Reading the columns of a pandas, Polars or PyArrow table by name."""

import difflib
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ..core.arrays import is_lazy
from .axes import axes_of, shared_axes
from .labels import combined, decoded

_TABLE_TYPES = {"pandas": "DataFrame", "polars": "DataFrame", "pyarrow": "Table"}

NamedColumns = Mapping[Any, Any]  # each in its library's own type


def frame_library(table: Any) -> str:
    for library, name in _TABLE_TYPES.items():
        if isinstance(table, getattr(sys.modules.get(library), name, ())):
            return library
    remedy = "Call .collect() on it." if hasattr(type(table), "collect") else "For arrays, use gpureg.fit."
    raise TypeError(f"Expected a pandas, Polars or PyArrow table, not {type(table).__name__}. {remedy}")


def repeated(names: Iterable[Hashable]) -> list[Hashable]:
    return [name for name, count in Counter(names).items() if count > 1]


def column_names(table: Any) -> list[Hashable]:
    """With the named levels of a pandas or Dask index."""
    if hasattr(type(table), "column_names"):
        return list(table.column_names)
    names, index = list(table.columns), getattr(table._meta if is_lazy(table) else table, "index", None)
    return names + [name for name in getattr(index, "names", ()) if name is not None and name not in names]


def close_name(name: Hashable, names: Sequence[Hashable]) -> str:
    """The remedy for a `name` that is not among `names`."""
    close = difflib.get_close_matches(str(name), list(map(str, names)), 1)
    return f"Did you mean {close[0]!r}?" if close else f"It has {list(names[:50])}."


def check_columns(table: Any, wanted: Sequence[Hashable]) -> None:
    names = column_names(table)
    for name in wanted:
        if name not in names:
            raise ValueError(f"The frame has no column {name!r}. {close_name(name, names)}")
        if names.count(name) > 1:
            raise ValueError(
                f"The frame has {names.count(name)} columns called {name!r}. Give each a unique name."
            )


def check_rows(table: Any, **columns: Any) -> None:
    """Hold series that come beside a frame to its index."""
    if given := {name: axes[:1] for name, column in columns.items() if (axes := axes_of(column))}:
        shared_axes({"The frame": axes_of(table)[:1]} | given)


def named_columns(table: Any, wanted: Sequence[Hashable]) -> NamedColumns:
    """The `wanted` columns, which must exist. The levels of a pandas index count as columns."""
    library = frame_library(table)
    check_columns(table, wanted)

    def column(name: Hashable) -> Any:
        is_level = library == "pandas" and name not in table.columns
        return table.index.get_level_values(name).to_series(table.index) if is_level else table[name]

    return {name: decoded(column(name)) for name in wanted}


def labels_of(columns: NamedColumns, by: Sequence[Hashable]) -> Any:
    """One or more key columns as a `groups` argument."""
    return combined({name: columns[name] for name in by}) if len(by) > 1 else columns[by[0]]
