"""`Labelling`: what a fit remembers of its input's labels, to hold later input to the rule of `axes.py`."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from .axes import Axes, Axis, are_equal, axes_of, feature_order, rows_last, shared_axes, split_features
from .labels import Key, as_column, encode, keys_of
from .lookup import match_groups


class Labelling(NamedTuple):
    features: tuple[Hashable, ...] | None = None  # the names of X's columns
    batch: Axes = ()  # of the last axes of the batch
    rows: Any = None  # the labels of the rows, which only rolling fits keep
    keys: tuple[Key, ...] = ()  # of the groups
    design_axes: int = 0  # how many leading axes X had


def labelling_of(
    X: Array, x_ndim: int, axis: int, batch: Axes = (), covariates: Array | None = None, **like_y: Array
) -> Labelling:
    """Check that the labels of X, of the inputs `like_y` and of a fit's `batch` agree."""
    if not (axes_of(X) or axes_of(covariates) or any(axes_of(value) for value in like_y.values())):
        return Labelling(design_axes=max(0, x_ndim - 2))
    axes, features = split_features(axes_of(X))
    inputs = {"The fit": (*batch, Axis())} if batch else {}
    inputs |= {"X": axes} | {name: rows_last(axes_of(value), x_ndim, axis) for name, value in like_y.items()}
    inputs["covariates"] = axes_of(covariates)[:1]
    *leading, rows = shared_axes(inputs) or (Axis(),)
    return Labelling(features, tuple(leading), rows.labels, (), max(0, x_ndim - 2))


def for_each_problem(
    values: Tensor, axes: Axes, name: str, labelling: Labelling, groups: Array | None
) -> Tensor:
    """An option's `values` in the order of the problems. `axes` are the labels of its leading axes."""
    if not axes:
        return values
    batch = labelling.batch if groups is None else (Axis(len(groups), groups),)
    dims = [axis.dim for axis in batch]
    if all(axis.dim is not None and axis.dim in dims for axis in axes):
        own = {axis.dim: place for place, axis in enumerate(axes)}
        order = [own[dim] for dim in dims if dim in own]
        values = values.permute(*order, *range(len(axes), values.ndim))
        values = values[tuple(slice(None) if dim in own else None for dim in dims)]
        axes = tuple(axes[own[dim]] if dim in own else Axis() for dim in dims)
    for place, given, problems in zip(range(len(axes) - 1, -1, -1), axes[::-1], batch[::-1], strict=False):
        if given.labels is None or problems.labels is None:
            continue
        if groups is not None:
            places = _places(groups, labelling.keys, given.labels, name)
        elif are_equal(given.labels, problems.labels):
            continue
        else:
            codes, labels, base, _ = encode(as_column(problems.labels))
            distinct, codes = np.unique(codes - base, return_inverse=True)
            known = labels[distinct]
            places = _places(known, keys_of(problems.labels, known), given.labels, name)[codes]
        values = values.index_select(place, places.to(values.device))
    return values


def _places(known: Array, keys: tuple[Key, ...], given: Any, name: str) -> Tensor:
    """Where each of the `known` labels lies among those `given`."""
    remedy = "Give it one entry for each label, or pass .to_numpy() to pair by position."
    try:
        found = match_groups(known, keys, given, f"the index of {name}")
    except TypeError as error:
        raise ValueError(f"{name} is matched by label. {error} {remedy}") from error
    counts = torch.bincount(found + 1, minlength=len(known) + 1)[1:]
    if (counts != 1).any():
        first = int((counts != 1).nonzero()[0])
        (label,) = known[first : first + 1].tolist()
        raise ValueError(
            f"{name} is matched by label, and has {int(counts[first])} entries for {label!r}. {remedy}"
        )
    return found.argsort()[len(found) - len(known) :]


def in_order_of_params(
    values: Tensor, axis: Axis, name: str, labelling: Labelling, intercept: bool
) -> Tensor:
    """Parameters whose last `axis` may name the features. The intercept has any other name."""
    features = labelling.features
    if features is None or axis.labels is None or len(axis.labels) != len(features) + intercept:
        return values
    given = [label if label in features else str(label).removeprefix("coef_") for label in axis.labels]
    if list(axis.labels) == list(range(len(given))):  # pandas' default, which names nothing
        return values
    order = feature_order(features, given, name) or list(range(len(features)))
    return values[..., [*(set(range(len(given))) - set(order)), *order]]
