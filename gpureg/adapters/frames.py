"""`fit_frame`: regressions on the columns of a data frame."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import is_lazy
from ..core.backends import CPU
from ..core.columns import native
from ..core.extras import require
from ..core.tracing import untraced
from ..exact.local import fit_exact
from ..inputs import frames
from ..inputs.groups import group_rows
from ..inputs.spec import spec_of
from ..results.fit import Fit
from ..results.tables import frame_of, taken_rows
from ..results.values import Columns, FittedFrame
from .methods import fit_function


@untraced
def fit_frame(
    df: Any,
    *,
    y: str,
    x: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    method: str = "exact",
    **options: Any,
) -> Fit:
    """Regress one column of a frame on others, once for each group.

    Args:
        df: A pandas, Polars, PyArrow or Dask frame of N rows. Nulls count as NaN.
        y: The name of the target.
        x: The names of the d features.
        by: The names of the keys. Rows that lack a key are left out.
        method: "exact", "sgd", "gd" or "rolling". A Dask frame takes only "exact".
        options: Those of the method's own function. `weights` and `order` may be column names.

    Returns:
        A `Fit` whose `coef` is (G, d) in the order of the sorted keys, (d,) without `by`, or (N, d) if
        rolling. Its `to_frame`, `predict` and `residuals` work in frames.

    >>> import gpureg, pandas as pd
    >>> df = pd.DataFrame({"shop": list("aabb"), "price": [1, 2, 1, 3], "sales": [9, 7, 4, 2]})
    >>> gpureg.fit_frame(df, y="sales", x="price", by="shop").to_frame()
      shop  intercept  coef_price   r2  n_obs  status
    0    a       11.0        -2.0  1.0      2       0
    1    b        5.0        -1.0  1.0      2       0
    """
    df, function, model = native(df), fit_function(method), _model(y, x, by)
    for name in {"groups", "offsets", "axis"} & set(options):
        raise TypeError(f"fit_frame takes no {name}=. Name the key columns with by=.")
    named = {key: options.pop(key) for key in ("weights", "order") if isinstance(options.get(key), str)}
    model = model._replace(**named)
    if is_lazy(df):
        return _fit_dask_frame(df, model, method, options)
    library, columns = frames.frame_library(df), frames.named_columns(df, _wanted(model))
    frames.check_rows(df, weights=options.get("weights"), order=options.get("order"))
    arrays = _arrays(columns, model)
    result, keys, index = function(**arrays, **options), None, None
    if method == "rolling":
        index = df.index if library == "pandas" else None
        if model.by or index is not None:
            keys = frame_of(library, {name: columns[name] for name in model.by}, index)
            keys = keys.copy() if library == "pandas" else keys  # its memory may be written to
        result.number_rows()
    elif model.by:
        rows = arrays["groups"].first_rows()
        keys = frame_of(library, {name: taken_rows(library, columns[name], rows) for name in model.by})
    return _with_source(result, FittedFrame(model, library, keys), index)


def _names(role: str, names: Any) -> tuple[Hashable, ...]:
    for name in names if isinstance(names, list | tuple) else [names]:
        if type(name).__name__ in ("Expr", "Expression") or "selectors" in type(name).__module__:
            raise TypeError(
                f"{role} must name columns, not hold an expression. Add the column first, as in "
                "df.with_columns(name=expression), and pass its name."
            )
    is_single = isinstance(names, str) or type(names).__name__ in ("Series", "ChunkedArray")
    listed = tuple(names) if isinstance(names, Iterable) and not is_single else (names,)
    if not all(isinstance(name, str | int | np.integer) for name in listed):
        raise TypeError(
            f"{role} must name columns, not hold a {type(names).__name__}. Pass the column's name."
        )
    return listed


def _model(y: Any, x: Any, by: Any) -> Columns:
    targets, features, keys = _names("y", y), _names("x", x), () if by is None else _names("by", by)
    if len(targets) != 1:
        raise ValueError(f"y must name one column, not {len(targets)}. Fit each target in its own call.")
    if twice := frames.repeated(targets + features) + frames.repeated(keys):
        raise ValueError(f"Column {twice[0]!r} is named twice. Name it once in y and x, and once in by.")
    return Columns(targets[0], features, keys)


def _wanted(model: Columns) -> list[Hashable]:
    names = [model.y, *model.x, *model.by, model.weights, model.order]
    return [name for name in dict.fromkeys(names) if name is not None]


def _arrays(columns: frames.NamedColumns, model: Columns) -> dict[str, Any]:
    """The arguments of a fit function."""
    n_rows = len(columns[model.y])
    grouping = group_rows(frames.labels_of(columns, model.by), n_rows, CPU) if model.by else None
    X = frames.design(columns, model.x, n_rows, by_row=grouping is not None and grouping.index is not None)
    arrays = {"X": X, "y": frames.numbers(columns, model.y), "groups": grouping}
    if model.weights is not None:
        arrays["weights"] = frames.numbers(columns, model.weights)
    if model.order is not None:
        arrays["order"] = columns[model.order]
    return arrays


def _with_source(result: Fit, source: FittedFrame, rows: Any = None) -> Fit:
    labelling = result.setup.labelling._replace(features=source.columns.x, rows=rows)
    return result.with_setup(names=tuple(map(str, source.columns.x)), source=source, labelling=labelling)


def _fit_dask_frame(df: Any, model: Columns, method: str, options: dict[str, Any]) -> Fit:
    from ..cluster.spanning import check_options, fit_shards

    dask, pd = require("dask", "dask"), require("pandas", "dask")
    if method != "exact":
        raise ValueError(f"A Dask frame takes only method='exact'. For {method!r}, pass df.compute().")
    if options.pop("weights", None) is not None:
        raise TypeError("With a Dask frame, weights must be the name of a column.")
    wanted = _wanted(model)
    frames.check_columns(df, wanted)
    if any(name not in df.columns for name in wanted):
        df = df.reset_index()
    df = df[wanted]
    per_problem = {"ridge": options.pop("ridge", 0.0)}
    spec = spec_of(**options)

    def shard_of(partition: Any) -> dict[str, Any]:
        return _arrays(frames.named_columns(partition, wanted), model)

    check_options(fit_exact, shard_of(df._meta), per_problem, spec)
    shards = [dask.delayed(shard_of)(partition) for partition in df.to_delayed()]
    result = fit_shards(shards, per_problem, spec, None if model.by else ())
    labels = [] if result.groups is None else result.groups
    keys = pd.DataFrame(list(labels) if len(model.by) > 1 else labels, columns=list(model.by))
    for name in model.by:
        dtype = df.dtypes[name]
        if isinstance(dtype, pd.DatetimeTZDtype):
            keys[name] = pd.to_datetime(keys[name], utc=True)
        unknown = isinstance(dtype, pd.CategoricalDtype) and not df[name].cat.known
        keys[name] = keys[name].astype("category" if unknown else dtype)
    return _with_source(result, FittedFrame(model, "pandas", keys if model.by else None))
