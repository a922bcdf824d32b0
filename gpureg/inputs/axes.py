"""The rule for labelled input: pandas indexes, column names and xarray coordinates.

Where two inputs meet along an axis, their labels must be the same, or the call is refused. Features, and
options that have a value for each problem, are matched by label instead. Input without labels is paired
by position.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core.columns import is_frame, library_of, native
from .numbers import Numbers


class Axis(NamedTuple):
    size: int | None = None
    labels: Any = None  # a pandas index, or a list
    dim: Hashable | None = None  # xarray's name for it
    of_columns: bool = False  # whether the labels are a frame's column names


Axes = tuple[Axis, ...]
Names = Sequence[Hashable]


def axes_of(value: Any) -> Axes:
    """One for each axis of a frame, a series or a DataArray, and none for other input."""
    if value is None or isinstance(value, Tensor | np.ndarray):
        return ()
    if isinstance(value, Numbers):
        return () if value.names is None else (Axis(), Axis(len(value.names), value.names, None, True))
    if isinstance(value, list | tuple):
        if not value or not axes_of(value[0]):
            return ()
        return Axis(len(value)), *shared_axes(
            {f"Entry {k} of a list": axes_of(entry) for k, entry in enumerate(value)}
        )
    value = native(value)
    library = library_of(value)
    if library == "xarray" and hasattr(value, "indexes"):
        return tuple(Axis(size, value.indexes.get(dim), dim) for dim, size in value.sizes.items())
    rows = (Axis(len(value), value.index),) if library == "pandas" and hasattr(value, "iloc") else ()
    if not is_frame(value):
        return rows
    names = value.column_names if library == "pyarrow" else value.columns
    return *(rows or [Axis()]), Axis(len(names), names, None, True)


def rows_last(axes: Axes, x_ndim: int, axis: int) -> Axes:
    """The axes of y, or of an input laid out like it, as (*batch, n)."""
    if len(axes) < 2 or not -len(axes) <= axis < len(axes):
        return axes
    if axis == -1 and len(axes) == max(2, x_ndim) and axes[-1].size == 1 != axes[-2].size:
        return axes[:-1]  # a column vector
    others = list(axes)
    rows = others.pop(axis)
    return (*others, rows)


def split_features(axes: Axes) -> tuple[Axes, tuple[Hashable, ...] | None]:
    """The axes of X as (*batch, n), and the names of its features."""
    if len(axes) < 2:
        return axes, None
    return axes[:-1], None if axes[-1].labels is None else tuple(axes[-1].labels)


def are_equal(a: Any, b: Any) -> bool:
    if not (hasattr(a, "equals") and hasattr(b, "equals")):
        return list(a) == list(b)
    return a.equals(b) or (a.dtype != b.dtype and a.astype(object).equals(b.astype(object)))


def _clash(a: Axis, b: Axis) -> bool:
    """Lengths that differ are for the shape rule to judge. Columns such as y1, y2 and w1, w2 may pair."""
    if a.labels is None or b.labels is None or a.size != b.size or are_equal(a.labels, b.labels):
        return False
    return not ((a.of_columns or b.of_columns) and set(a.labels).isdisjoint(b.labels))


def refusal(first: str, second: str, what: str) -> ValueError:
    return ValueError(
        f"{first} and {second} have different {what}, so pairing them by position would mix them up. Align "
        "them first, as with reindex or transpose; or pass .to_numpy() if they do pair by position."
    )


def shared_axes(inputs: Mapping[str, Axes]) -> Axes:
    """The labels of (*batch, n), which all the inputs must agree on. Their axes meet from the right."""
    n_axes = max(map(len, inputs.values()), default=0)
    shared, owners = [Axis()] * n_axes, [""] * n_axes
    places: dict[Hashable, tuple[int, str]] = {}
    for name, axes in inputs.items():
        for place, axis in enumerate(axes, n_axes - len(axes)):
            if axis.dim is not None and not str(axis.dim).startswith("dim_"):  # xarray's default names
                earlier, owner = places.setdefault(axis.dim, (place, name))
                if earlier != place:
                    raise refusal(owner, name, f"places for the dimension {axis.dim!r}")
            known = shared[place]
            if _clash(known, axis):
                dim = known.dim or axis.dim
                what = "column names" if axis.of_columns else f"{dim!r} coordinates" if dim else "indexes"
                raise refusal(owners[place], name, what)
            if known.labels is None or (axis.labels is not None and known.size == 1):
                shared[place], owners[place] = axis._replace(dim=axis.dim or known.dim), name
    return tuple(shared)


def feature_order(fitted: Names | None, given: Names | None, name: str) -> list[int] | None:
    """Where each of the `fitted` features lies among those `given`; None if they are the same, or unnamed."""
    if fitted is None or given is None or tuple(fitted) == tuple(given):
        return None
    places = {feature: place for place, feature in enumerate(given)}
    for feature in fitted:
        if feature not in places:
            raise ValueError(
                f"{name} has no column {feature!r}: it has {list(given)[:50]}, and the features are "
                f"{list(fitted)[:50]}. Rename the columns, or pass .to_numpy() to pair them by position."
            )
    wanted = set(fitted)
    if not len(fitted) == len(wanted) == sum(feature in wanted for feature in given):
        raise ValueError(f"{name} cannot be matched by name, since a name is repeated. Pass .to_numpy().")
    return [places[feature] for feature in fitted]
