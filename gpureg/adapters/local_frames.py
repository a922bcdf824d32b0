"""Fits of a frame that this process holds."""

from typing import Any

from ..inputs import frames
from ..results.fit import Fit
from ..results.tables import frame_of, taken_rows
from ..results.values import FittedFrame
from . import targets
from .columns import Arguments
from .methods import fit_function
from .models import Model


def fit_local_frame(df: Any, model: Model, method: str, options: dict[str, Any]) -> Fit:
    function, is_rolling, library = fit_function(method), method == "rolling", frames.frame_library(df)
    if is_rolling and model.has_target_key:
        raise ValueError("method='rolling' takes one target, not a list as y. Fit each in its own call.")
    arguments, keys, index = Arguments(df, model, options), None, None
    columns, numbers = arguments.columns, range(len(model.terms.targets))
    if model.has_target_key and model.by:
        result = targets.stacked([arguments.fitted(function, number, False) for number in numbers])
    else:
        result = arguments.fitted(function, None if model.has_target_key else 0, is_rolling)
    if is_rolling:
        index = df.index if library == "pandas" else None
        if model.by or index is not None:
            keys = frame_of(library, {name: columns[name] for name in model.by}, index)
            keys = keys.copy() if library == "pandas" else keys  # its memory may be written to
        result.number_rows()
    elif arguments.grouping is not None:
        rows = arguments.grouping.first_rows()
        keys = frame_of(library, {name: taken_rows(library, columns[name], rows) for name in model.by})
    return with_source(result, arguments, model, library, keys, index)


def with_source(
    result: Fit, arguments: Arguments, model: Model, library: str, keys: Any, rows: Any = None
) -> Fit:
    order, exposure = (model.named.get(key, [None])[0] for key in ("order", "exposure"))
    source = FittedFrame(arguments.design, model.by, order, library, keys, exposure=exposure)
    if model.has_target_key:
        result, source = targets.with_target_key(result, source)
    names = tuple(arguments.learnt.names)
    labelling = result.setup.labelling._replace(features=names, rows=rows)
    return result.with_setup(names=tuple(map(str, names)), source=source, labelling=labelling)
