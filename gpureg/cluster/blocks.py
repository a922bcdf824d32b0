"""Dask arrays as tasks: one for each block of whole problems, or shards where rows span blocks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import dask
import dask.array as da
import numpy as np
import torch
from dask.utils import format_bytes, parse_bytes

from ..core.arrays import as_tensor, is_lazy
from ..core.backends import CPU
from ..exact.local import fit_exact
from ..inputs import shapes
from ..inputs.axes import axes_of
from ..inputs.groups import check_length
from ..inputs.labelling import Labelling, for_each_problem, in_order_of_params, labelling_of
from ..inputs.labels import as_column, check_shape, keys_of
from ..inputs.offsets import from_offsets
from ..inputs.problems import check_table
from ..inputs.row_labels import ways_of
from ..inputs.spec import PER_PROBLEM_AXES, Inputs, Spec
from ..results.fit import Fit
from .ingest import as_dask, check_indexes, host_array, unpacked
from .joining import joined
from .shards import on_shard
from .spanning import check_options, fit_shards, refuse_across_blocks

Place = tuple[slice, ...]  # in (*batch, n)


def fit_blocks(solver: Callable[[Inputs, Spec], Fit], inputs: Inputs, spec: Spec) -> Fit:
    """Run a solver on inputs that include Dask collections."""
    groups, offsets = inputs.groups, inputs.offsets
    given = {
        "X": inputs.X,
        "y": inputs.y,
        "weights": inputs.weights,
        "order": inputs.order,
        "exposure": inputs.exposure,
    }
    arrays = {name: as_dask(value, name) for name, value in given.items() if value is not None}
    if is_lazy(groups):
        arrays["groups"] = as_dask(groups, "groups")
        check_shape(arrays["groups"].shape)
    check_indexes(given | {"groups": groups}, arrays)
    like_y = {name: value for name, value in given.items() if name != "X"}
    labelling = labelling_of(
        given["X"], arrays["X"].ndim, spec.axis, covariates=inputs.covariates, groups=groups, **like_y
    )
    keys = () if groups is None else keys_of(getattr(groups, "_meta", groups), np.empty(0))
    labelling = labelling._replace(keys=keys if any(key.zone for key in keys) else ())
    lazy_groups = arrays.pop("groups", None)
    (arrays, shape), spec = _aligned(arrays, spec.axis), spec._replace(axis=-1)
    options = {key: value.compute() if is_lazy(value) else value for key, value in inputs.per_problem.items()}
    grouped, batch = groups is not None or offsets is not None, shape[:-1]
    if grouped:
        check_table((*shape, arrays["X"].shape[-1]), groups, offsets)
    if lazy_groups is not None:
        arrays["groups"], groups = lazy_groups, None
        check_length(len(lazy_groups), shape[-1])
    elif groups is not None:
        groups = as_column(groups)
        check_length(len(groups), shape[-1])
    elif offsets is not None:
        offsets = from_offsets(dask.compute(offsets)[0], shape[-1], CPU).offsets.numpy()
    example = unpacked(
        {name: np.empty((0, *arrays[name].shape[len(shape) :]), arrays[name].dtype) for name in ("X", "y")}
    )
    arrays = _unified(arrays)
    check_options(solver, example, options, spec)
    beside = {
        name: own
        for name in ("clusters", "covariates", "folds")
        if (own := getattr(inputs, name)) is not None
    }
    if solver is fit_exact and arrays["y"].numblocks[-1] > 1:
        refuse_across_blocks(**beside, order=inputs.order)
    for name, ways in (
        ("clusters", ways_of(inputs.clusters)),
        ("folds", () if inputs.folds is None else (inputs.folds,)),
    ):
        if any(np.ndim(way) > 1 for way in ways) and not grouped:
            raise ValueError(
                f"With Dask arrays, {name} must be the same for every problem: one label for each row."
            )
    if solver is fit_exact and arrays["y"].numblocks[-1] > 1:
        shards = [
            _shard(place, parts, _labels(place, batch, groups, offsets)) for place, parts in _blocks(arrays)
        ]
        return fit_shards(shards, options, spec, None if grouped else batch, labelling._replace(rows=None))
    if arrays["y"].numblocks[-1] > 1:
        arrays = _with_whole_problems(arrays)
    task = dask.delayed(functools.partial(on_shard, solver, spec))
    if not grouped:
        varying, places, tasks = _varying(options, batch, labelling, spec.intercept), [], []
        for place, parts in _blocks(arrays):
            own = {name: values[place[:-1]] for name, values in varying.items()}
            places.append(place[:-1])
            tasks.append(task(_shard(place, parts, {"per_problem": options | own} | beside)))
        result = joined(dask.compute(*tasks), places, batch)
    else:
        ((place, parts),) = _blocks(arrays)
        known = {"groups": groups, "offsets": offsets, "per_problem": options} | beside
        result = task(_shard(place, parts, known)).compute()
    if result.tensors.windows is None:
        labelling = labelling._replace(rows=None)
    elif labelling.rows is not None:
        result.number_rows()
    return result.with_setup(labelling=labelling._replace(keys=labelling.keys or result.setup.labelling.keys))


def _aligned(arrays: dict[str, Any], axis: int) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The arrays with their rows last (X: next to last) and all the batch's axes, and (*batch, n)."""
    empty = {name: torch.empty(array.shape, device="meta") for name, array in arrays.items()}
    design, targets, _ = shapes.expanded(*shapes.match(empty["X"], empty["y"], empty.get("weights"), axis))
    shape, x = tuple(targets.shape), arrays["X"] if arrays["X"].ndim > 1 else arrays["X"][:, None]
    aligned = {"X": x[(None,) * (design.ndim - x.ndim)].rechunk({-1: -1})}
    for name in (name for name in arrays if name != "X"):
        array = arrays[name]
        column = axis == -1 and shapes.is_column(empty[name], x)
        if column and (name == "y" or array.ndim > len(shape)):
            array = array[..., 0]
        elif array.ndim > 1:
            array = da.moveaxis(array, axis, -1)
        if shapes.broadcast(array.shape, shape) != shape:
            raise ValueError(f"{name} of shape {arrays[name].shape} does not broadcast like y.")
        aligned[name] = array[(None,) * (len(shape) - array.ndim)]
    aligned["y"] = da.broadcast_to(aligned["y"], shape)
    return aligned, shape


def _unified(arrays: dict[str, Any]) -> dict[str, Any]:
    """The arrays cut at the same places along (*batch, n), except where they are broadcast."""
    indexed = itertools.chain(*((array, tuple(range(array.ndim))) for array in arrays.values()))
    return dict(zip(arrays, da.unify_chunks(*indexed, warn=False)[1], strict=True))


def _with_whole_problems(arrays: dict[str, Any]) -> dict[str, Any]:
    *batch, n_rows = arrays["y"].shape
    size, limit = 8 * n_rows * (arrays["X"].shape[-1] + 1), parse_bytes(dask.config.get("array.chunk-size"))
    if size > limit:
        raise ValueError(
            f"This fit needs all {n_rows:,} rows in one block, and their {format_bytes(size)} exceed "
            "Dask's array.chunk-size. Use gpureg.fit, which merges blocks, or rechunk the rows to -1."
        )
    cuts = da.core.normalize_chunks("auto", tuple(batch), limit // max(size, 1), "u1") if batch else ()
    return {
        name: array.rechunk({axis: cut for axis, cut in enumerate((*cuts, -1)) if array.shape[axis] > 1})
        for name, array in arrays.items()
    }


def _blocks(arrays: dict[str, Any]) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Each block's place, and its part of each array; the blocks of one problem in the order of its rows."""
    delayed = {name: array.to_delayed() for name, array in arrays.items()}
    chunks = arrays["y"].chunks
    for key, place in zip(np.ndindex(*map(len, chunks)), da.core.slices_from_chunks(chunks), strict=True):
        parts = {
            name: grid[tuple(k if size > 1 else 0 for k, size in zip((*key, 0), grid.shape, strict=False))]
            for name, grid in delayed.items()
        }
        yield place, parts


def _shard(place: Place, parts: dict[str, Any], known: dict[str, Any]) -> Any:
    """A delayed shard of a block's `parts`, and of inputs that are `known` here."""
    known = known | {"start": tuple(axis.start for axis in place)}
    return dask.delayed(dict)(dask.delayed(known, traverse=False), **parts)


def _labels(place: Place, batch: tuple[int, ...], groups: Any, offsets: Any) -> dict[str, Any]:
    """What gives a block's problems labels that every block agrees on."""
    *problems, rows = place
    if groups is not None:
        return {"groups": groups[rows]}
    if offsets is not None:  # every group that meets the block, empty ones too
        first = max(0, offsets.searchsorted(rows.start) - 1)
        edges = offsets[first : offsets.searchsorted(rows.stop, "right") + 1]
        labels = np.arange(first, first + len(edges) - 1)
        return {"offsets": edges.clip(rows.start, rows.stop) - rows.start, "labels": labels}
    return {"labels": np.ravel_multi_index(np.ogrid[tuple(problems)], batch).ravel()} if batch else {}


def _varying(
    options: dict[str, Any], batch: tuple[int, ...], labelling: Labelling, intercept: bool
) -> dict[str, np.ndarray]:
    """Put labelled `options` in order, and give those that vary by problem, broadcast to the batch."""
    varying = {}
    for name, n_axes in PER_PROBLEM_AXES.items():
        if axes := axes_of(options.get(name)):
            given = as_tensor(options[name], name)
            given = for_each_problem(given, axes[: len(axes) - n_axes], name, labelling, None)
            if n_axes:
                given = in_order_of_params(given, axes[-1], name, labelling, intercept and name == "init")
            options[name] = given.numpy()
        if np.ndim(options.get(name, 0)) > n_axes:
            values = host_array(options[name], name)
            shape = batch + values.shape[values.ndim - n_axes :]
            if shapes.broadcast(values.shape, shape) != shape:
                raise ValueError(f"{name} has shape {values.shape}, which does not broadcast to {shape}.")
            varying[name] = np.broadcast_to(values, shape)
    return varying
