"""Fits of a Dask frame: from its partitions' moments, or with each group whole in one partition."""

import functools
from typing import Any

import numpy as np
import torch

from ..core.backends import CPU
from ..core.extras import require
from ..exact.local import fit_exact
from ..inputs import frames
from ..inputs.axes import axes_of
from ..inputs.groups import group_rows
from ..inputs.penalties import penalty_options
from ..inputs.spec import spec_of
from ..inputs.variables import NUMBERS, Variables
from ..results.fit import Fit
from .columns import Arguments
from .local_frames import fit_local_frame, with_source
from .models import Model

_LIKE_ROWS = ("weights", "order", "clusters", "covariates")
_BY_WHOLE_GROUPS = ("cv", "glm", "robust")
_PLACE = "gpureg.place"  # a column that keeps the rows' order through a shuffle


def _refuse_with_dask(df: Any, model: Model, method: str, options: dict[str, Any]) -> None:
    """These need all the rows at once: to learn levels or states, or to order and cluster them."""
    if method != "exact" and not (method in _BY_WHOLE_GROUPS and model.by):
        raise ValueError(
            f"A Dask frame takes method='exact', and with by= also {', '.join(map(repr, _BY_WHOLE_GROUPS))}. "
            f"For {method!r}{'' if model.by else ' of all its rows'}, pass df.compute()."
        )
    for key in ("weights", "exposure", "folds", "clusters")[: 1 if method == "exact" else None]:
        if np.ndim(options.get(key, 0)):
            raise TypeError(f"With a Dask frame, {key} must be the name of a column.")
    for key in () if method == "exact" else ("sum_to",) if method == "cv" else ("ridge",):
        if np.ndim(options.get(key, 0)) and not axes_of(options[key]):
            raise TypeError(f"With a Dask frame, {key} must be a number, or a series indexed by the keys.")
    terms, variables = model.terms, Variables(frames.named_columns(df._meta, model.wanted), 0)
    asked = {f"{key}=": key in model.named or options.get(key) is not None for key in ("order", "clusters")}
    asked["clusters="] &= method == "exact"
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


def _refuse_categories(has_any: object) -> None:
    if has_any:
        raise TypeError("A Dask frame takes no categories in x. Pass df.compute().")


def _numbered(partition: Any, partition_info: dict[str, Any] | None = None) -> Any:
    first = 0 if partition_info is None else partition_info["number"] << 36
    return partition.assign(**{_PLACE: np.arange(first, first + len(partition))})


def _fit_partition(model: Model, method: str, options: dict[str, Any], partition: Any) -> Fit:
    in_order = partition.sort_values(_PLACE) if _PLACE in partition.columns else partition
    result = fit_local_frame(in_order, model, method, options)
    _refuse_categories(result.tensors.levels)
    return result


def _by_whole_groups(df: Any, model: Model, method: str, options: dict[str, Any], is_split: bool) -> Fit:
    """Unless the frame `is_split` by group already, it is shuffled."""
    from ..cluster.joining import joined

    dask, task = require("dask", "dask"), functools.partial(_fit_partition, model, method, options)
    fit_local_frame(df._meta, model, method, options)  # so that a bad option fails at once
    if not is_split:
        df = df.map_partitions(_numbered, meta=_numbered(df._meta)).shuffle(list(model.by), ignore_index=True)
    fits = dask.compute(*map(dask.delayed(task), df.to_delayed()))
    n_unlabelled, fits = (
        sum(fit.setup.n_unlabelled for fit in fits),
        [fit for fit in fits if len(fit)] or fits[:1],
    )
    keys = require("dask.dataframe.dispatch", "dask").concat([fit.setup.source.keys for fit in fits])
    grouping = group_rows(frames.labels_of(frames.named_columns(keys, model.by), model.by), len(keys), CPU)
    order = grouping.first_rows()
    places = torch.from_numpy(np.argsort(order)).split([len(fit) for fit in fits])
    result = joined(fits, [(place,) for place in places], (len(keys),))
    result.tensors = result.tensors._replace(group=torch.arange(len(keys), device=CPU))
    source = fits[0].setup.source._replace(keys=keys.iloc[order].reset_index(drop=True))
    labelling = result.setup.labelling._replace(keys=grouping.keys)
    return result.with_setup(
        labels=grouping.labels, n_unlabelled=n_unlabelled, source=source, labelling=labelling
    )


def _by_moments(df: Any, model: Model, options: dict[str, Any]) -> Fit:
    from ..cluster.spanning import check_options, fit_shards

    dask, pd = require("dask", "dask"), require("pandas", "dask")
    per_problem = penalty_options(
        **{key: options.pop(key) for key in ("ridge", "lasso", "bounds", "sum_to") if key in options}
    )
    spec = spec_of(**{key: value for key, value in options.items() if key not in _LIKE_ROWS})

    def shard_of(partition: Any) -> dict[str, Any]:
        arguments = Arguments(partition, model, {})
        _refuse_categories(arguments.design.ways)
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
    return with_source(result, Arguments(df._meta, model, {}), model, "pandas", keys if model.by else None)


def fit_dask_frame(df: Any, model: Model, method: str, options: dict[str, Any]) -> Fit:
    wanted = model.wanted
    frames.check_columns(df, wanted)
    is_split = df.npartitions == 1 or (
        df.known_divisions and df.index.name in set(model.by) - set(df.columns)
    )
    if any(name not in df.columns for name in wanted):
        df = df.reset_index()
    df = df[wanted]
    _refuse_with_dask(df, model, method, options)
    if method == "exact":
        return _by_moments(df, model, options)
    return _by_whole_groups(df, model, method, options, is_split)
