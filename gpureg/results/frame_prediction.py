"""Predictions and residuals for the rows of a data frame."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import Array, is_lazy, on_host
from ..core.tracing import untraced
from ..inputs import frames
from ..inputs.lookup import match_groups
from ..kernels.windows import GROUP_SHIFT
from .estimates import Estimates
from .tables import series_of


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


@untraced
def frame_residuals(
    fit: Estimates, table: Any, y: Any, groups: Array, of_arrays: Callable[..., Array]
) -> Any:
    """Predictions for a frame, or its residuals from `y`, a name or an array: a column of its library."""
    source = fit.setup.source
    assert source is not None
    by = source.columns.by if groups is None and fit.groups is not None else ()
    named = [y] if y is not None and np.isscalar(y) else []
    wanted, title = [*source.columns.x, *by, *named], "prediction" if y is None else "residual"
    if is_lazy(table):
        frames.check_columns(table, wanted)
        if fit.setup.method == "rolling" or groups is not None or (y is not None and not named):
            raise TypeError("This call needs the whole frame at once. Pass frame.compute().")

        def of_partition(part: Any) -> Any:
            return frame_residuals(fit, part, y, None, of_arrays)

        token = uuid.uuid4().hex  # Dask would hash the fit's pickle, whose bytes vary
        of_partition.__dask_tokenize__ = lambda: token  # type: ignore[attr-defined]
        return table.map_partitions(of_partition, meta=(title, np.asarray(fit.r2).dtype))
    columns = frames.named_columns(table, wanted)
    frames.check_rows(table, y=y, groups=groups)
    values = of_arrays(
        frames.design(columns, source.columns.x, len(table)),
        frames.numbers(columns, y) if named else y,
        frames.labels_of(columns, by) if by else groups,
    )
    if values.ndim != 1:
        return values
    return series_of(frames.frame_library(table), title, on_host(values), getattr(table, "index", None))
