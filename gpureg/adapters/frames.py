"""`fit_frame`: regressions on the columns of a data frame."""

from collections.abc import Sequence
from typing import Any

from ..core.arrays import is_lazy
from ..core.columns import native
from ..core.extras import require
from ..core.tracing import untraced
from ..exact.local import fit_exact
from ..inputs import frames
from ..inputs.penalties import penalty_options
from ..inputs.spec import spec_of
from ..inputs.variables import NUMBERS, Variables
from ..results.fit import Fit
from ..results.tables import frame_of, taken_rows
from ..results.values import FittedFrame
from . import targets
from .columns import Arguments
from .methods import fit_function
from .models import Model, model_of

_LIKE_ROWS = ("weights", "order", "clusters", "covariates")


@untraced
def fit_frame(
    df: Any,
    formula: str | None = None,
    *,
    y: str | Sequence[str] | None = None,
    x: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    method: str = "exact",
    **options: Any,
) -> Fit:
    """Regress a column of a frame on others, once for each group.

    Args:
        df: A pandas, Polars, PyArrow or Dask frame of N rows. Nulls count as NaN.
        formula: In place of `y` and `x`, such as "log(sales) ~ log(price) + C(promo)". It needs formulaic.
        y: The name of the target, or a list of K, which adds a key "target".
        x: The names of the features. Text or categories give an indicator for each level but the first.
        by: The names of the keys. Rows that lack a key are left out.
        time_unit: For features that are times: "s", "m", "h", "D" or "Y". Dates count from the earliest.
        method: "exact", "cv", "glm", "robust", "sgd", "gd" or "rolling". A Dask frame takes only "exact".
        options: Those of the method's own function. `weights`, `exposure`, `order` and `folds` may be a
            column's name, and `clusters` and `covariates` one or a list.

    Returns:
        A `Fit` whose `coef` is (G, d) in the order of the sorted keys, (d,) without `by`, or (N, d) if
        rolling; or (G * K, d), with each group's targets together. Its `to_frame`, `predict` and
        `residuals` work in frames.

    >>> import gpureg, pandas as pd
    >>> df = pd.DataFrame({"shop": list("aabb"), "price": [1, 2, 1, 3], "sales": [9, 7, 4, 2]})
    >>> gpureg.fit_frame(df, y="sales", x="price", by="shop").to_frame().iloc[:, :6]
      shop  intercept  coef_price   r2  n_obs  status
    0    a       11.0        -2.0  1.0      2       0
    1    b        5.0        -1.0  1.0      2       0
    """
    df, function, is_rolling = native(df), fit_function(method, options), method == "rolling"
    library = "pandas" if is_lazy(df) else frames.frame_library(df)
    model = model_of(df, formula, y, x, by, time_unit, options)
    if is_lazy(df):
        return _fit_dask_frame(df, model, method, options)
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
    return _with_source(result, arguments, model, library, keys, index)


def _with_source(
    result: Fit, arguments: Arguments, model: Model, library: str, keys: Any, rows: Any = None
) -> Fit:
    order, exposure = (model.named.get(key, [None])[0] for key in ("order", "exposure"))
    source = FittedFrame(arguments.design, model.by, order, library, keys, exposure=exposure)
    if model.has_target_key:
        result, source = targets.with_target_key(result, source)
    names = tuple(arguments.learnt.names)
    labelling = result.setup.labelling._replace(features=names, rows=rows)
    return result.with_setup(names=tuple(map(str, names)), source=source, labelling=labelling)


def _refuse_with_dask(df: Any, model: Model, method: str, options: dict[str, Any]) -> None:
    """These need all the rows at once: to learn levels or states, or to order and cluster them."""
    if method != "exact":
        raise ValueError(f"A Dask frame takes only method='exact'. For {method!r}, pass df.compute().")
    if options.get("weights") is not None:
        raise TypeError("With a Dask frame, weights must be the name of a column.")
    terms, variables = model.terms, Variables(frames.named_columns(df._meta, model.wanted), 0)
    asked = {f"{key}=": key in model.named or options.get(key) is not None for key in ("order", "clusters")}
    asked["covariates="] = bool(terms.n_covariates) or options.get("covariates") is not None
    asked["list of targets"] = model.has_target_key
    asked["formula"] = terms.is_formula
    for name in () if terms.is_formula else (factor.name for factor in terms.factors):
        is_object = df._meta[name].dtype == object  # the partitions will tell
        asked[f"{variables.kind(name)} in x, as in column {name!r}"] = (
            variables.kind(name) != NUMBERS and not is_object
        )
    for what in filter(asked.get, asked):
        raise ValueError(
            f"A Dask frame takes no {what}. Pass df.compute(), or fit each partition on its own."
        )


def _fit_dask_frame(df: Any, model: Model, method: str, options: dict[str, Any]) -> Fit:
    from ..cluster.spanning import check_options, fit_shards

    dask, pd = require("dask", "dask"), require("pandas", "dask")
    wanted = model.wanted
    frames.check_columns(df, wanted)
    if any(name not in df.columns for name in wanted):
        df = df.reset_index()
    df = df[wanted]
    _refuse_with_dask(df, model, method, options)
    per_problem = penalty_options(
        **{key: options.pop(key) for key in ("ridge", "lasso", "bounds", "sum_to") if key in options}
    )
    spec = spec_of(**{key: value for key, value in options.items() if key not in _LIKE_ROWS})

    def shard_of(partition: Any) -> dict[str, Any]:
        arguments = Arguments(partition, model, {})
        if arguments.design.ways:
            raise TypeError("A Dask frame takes no categories in x. Pass df.compute().")
        return arguments.options | {"y": arguments.y(0)}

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
    return _with_source(result, Arguments(df._meta, model, {}), model, "pandas", keys if model.by else None)
