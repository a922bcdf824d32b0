"""Predictions, residuals and intervals for the rows of a data frame."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array, is_lazy, on_host
from ..core.tracing import untraced
from ..inputs import design, frames
from ..inputs.labels import encode_keys
from ..inputs.lookup import match_groups
from ..inputs.variables import Variables
from ..kernels.windows import GROUP_SHIFT
from .estimates import Estimates
from .intervals import Interval
from .tables import frame_of, series_of

OWN_TARGET: Any = object()  # as y: the one that was fitted


def check_own_series(fit: Estimates, table: Any) -> None:
    """One row of a grouped rolling fit is one series' model, though a frame may hold all the series."""
    labels, keys, windows = fit.setup.labels, fit.setup.labelling.keys, fit.tensors.windows
    by = [key.name for key in keys]
    if labels is None or windows is None or is_lazy(table):
        return
    if not by or not set(by) <= set(frames.column_names(table)):
        return
    given = match_groups(labels, keys, frames.labels_of(frames.named_columns(table, by), by))
    if (given[given >= 0, None] != (windows.place.cpu() >> GROUP_SHIFT).unique()).any():
        raise ValueError(
            "This is the fit of one row of one series, but the frame holds other series. Use fit.last(), "
            "which holds the latest fit of each, or select one series with fit.group(label)."
        )


def _by_partition(table: Any, of_frame: Callable[[Any], Any], meta: Any) -> Any:
    def of_partition(part: Any) -> Any:
        return of_frame(part)

    token = uuid.uuid4().hex  # Dask would hash the fit's pickle, whose bytes vary
    of_partition.__dask_tokenize__ = lambda: token  # type: ignore[attr-defined]
    return table.map_partitions(of_partition, meta=meta)


@untraced
def of_frame(
    fit: Estimates,
    parts: Sequence[Estimates],
    table: Any,
    y: Any,
    groups: Array,
    of_arrays: Callable[..., Any],
    is_interval: bool,
    exposure: Any,
) -> Any:
    """`of_arrays(part, X, y, groups, exposure)` as a column like the frame's, or as a frame of several.

    `parts` has a fit for each target of `fit`. `y` is None, `OWN_TARGET`, a name or an array.
    """
    source = fit.setup.source
    assert source is not None
    model, is_split = source.design, source.has_target_key and fit.groups is not None
    if is_split and y is not None and y is not OWN_TARGET:
        raise ValueError("This fit has several targets. Leave out y, or select one with fit.target(name).")
    targets = [part.setup.source.design.targets[0] for part in parts]  # type: ignore[union-attr]
    by = source.by if groups is None and fit.groups is not None else ()
    if y is not None and np.isscalar(y):
        targets, y = [design.Factor(y, y)], OWN_TARGET
    wanted = [*design.columns_of([*model.factors, *targets * (y is OWN_TARGET)]), *by]
    exposure = source.exposure if exposure is None else exposure
    wanted += [exposure] if isinstance(exposure, str) else []
    titles: list[Hashable] = (
        list(Interval._fields) if is_interval else ["prediction" if y is None else "residual"]
    )
    if is_split:
        titles = [f"{title}_{own.name}" if is_interval else own.name for own in targets for title in titles]
    is_frame = is_split or is_interval
    if is_lazy(table):
        frames.check_columns(table, wanted)
        if (
            fit.setup.method == "rolling"
            or groups is not None
            or np.ndim(exposure)
            or not (y is None or y is OWN_TARGET)
        ):
            raise TypeError("This call needs the whole frame at once. Pass frame.compute().")
        own_y = y if y is None or targets[0] in model.targets else targets[0].name
        meta = [(title, np.asarray(fit.r2).dtype) for title in titles]
        return _by_partition(
            table,
            lambda part: of_frame(fit, parts, part, own_y, None, of_arrays, is_interval, exposure),
            meta if is_frame else meta[0],
        )
    columns = frames.named_columns(table, wanted)
    frames.check_rows(table, y=y, groups=groups, exposure=exposure)
    variables = Variables(columns, len(table), model.clock)
    X = design.encoded(model, variables)
    results: list[Array] = []
    if isinstance(exposure, str):
        exposure = design.column_of(variables.numbers(exposure))
    if by:
        groups = (
            frames.labels_of(columns, by) if len(by) > 1 or len(parts) == 1 else encode_keys(columns[by[0]])
        )
    for part, target in zip(parts, targets, strict=True):
        own_y = design.column_of(design.target_of(target, variables, model.state)) if y is OWN_TARGET else y
        values = of_arrays(part, X, own_y, groups, exposure)
        results += values if is_interval else [values]
    if any(values.ndim != 1 for values in results):
        return np.stack(results, -1) if is_split else values
    library, index = frames.frame_library(table), getattr(table, "index", None)
    if is_frame:
        return frame_of(library, dict(zip(titles, map(on_host, results), strict=True)), index)
    return series_of(library, titles[0], on_host(values), index)
