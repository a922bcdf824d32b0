"""Predictions and residuals of fitted parameters, on dense or grouped rows."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..algebra.pullback import row_gradients
from ..core import checks
from ..core.arrays import Array, unexpanded
from ..core.backends import kernels_for
from ..core.chunks import map_rows
from ..core.columns import is_frame, some_columns
from ..core.operators import Operator, records_gradients
from ..core.records import mapped
from ..core.staging import is_resident
from ..core.tracing import check_execution
from ..inputs import shapes
from ..inputs.axes import axes_of, feature_order, split_features
from ..inputs.design import Encoded
from ..inputs.groups import group_rows
from ..inputs.labelling import Labelling, labelling_of
from ..inputs.lookup import owners_of
from ..inputs.numbers import Numbers, read, with_remainder
from ..inputs.origins import less_origin, of_owners
from ..kernels.predictions import ANSWERED, Predictors
from ..kernels.records import Forms, allocate
from ..kernels.rows import Rows
from .values import Levels, Setup, Values

SCALAR, COLUMN = "scalar", "column"  # rows that came as one number, or with a y of (..., m, 1)


class Table(NamedTuple):
    """New rows, not yet broadcast against each other or the problems."""

    x: Tensor  # (..., m, d)
    y: Any  # a tensor of (..., m), or None for a prediction
    layout: int | str  # the result's row axis, SCALAR or COLUMN
    labels: Any  # of the rows
    x_remainder: Tensor | None = None  # as in `Numbers`
    y_remainder: Tensor | None = None
    cells: Tensor | None = None  # (ways, m), as in `Encoded`


# The predictions or residuals of one table's rows under some values, as a type of float.
Evaluate = Callable[[Values, torch.dtype], Tensor]


def new_table(
    X: Array,
    y: Array | None,
    groups: Array | None,
    axis: int,
    params: Tensor,
    labelling: Labelling,
    exact: bool,
    intercept: bool = True,
) -> Table:
    """New rows beside `params`, (..., intercept + d). If `exact`, large integers keep their remainders."""
    check_execution(differentiable=True)
    X, cells = X if isinstance(X, Encoded) else (X, None)
    cells = None if cells is None else cells.to(params.device)
    axis, n_features = checks.whole_number("axis", axis), params.shape[-1] - int(intercept)
    names = labelling.features
    order = None if names is None else feature_order(names, split_features(axes_of(X))[1], "X")
    if order is not None and is_frame(X):  # its other columns need not be numbers
        X, order = some_columns(X, order), None
    features = _read(X, "X", params.device, exact)
    if order is not None:
        features = features.viewed(lambda values: values[..., order])
    layout: int | str = axis
    if features.values.ndim == 0 and n_features == 1:
        features, layout = features.viewed(torch.atleast_1d), SCALAR
    x = features.values
    design = shapes.as_design(x)
    if design.shape[-1] != n_features:
        one_row = " For a single row, pass X[None]." if x.shape == (n_features,) else ""
        raise ValueError(
            f"X has shape {tuple(x.shape)}, but the fit has {n_features} features: X must be "
            f"(..., m, {n_features}).{one_row}"
        )
    if design.ndim - 2 < labelling.design_axes and math.prod(design.shape[:-2]) != 1:
        raise ValueError(
            f"X has shape {tuple(x.shape)}, but the X that was fitted had {labelling.design_axes} leading "
            "axes, so it is unclear which problems these rows belong to. Pass all of those axes, as in "
            "X[:, None], or none."
        )
    labels = labelling_of(X, x.ndim, axis, labelling.batch, y=y, groups=groups).rows
    remainder = None if features.remainder is None else shapes.as_design(features.remainder)
    if y is None:
        return Table(design, None, layout, labels, remainder, None, cells)
    targets = _read(y, "y", params.device, exact)
    if layout == SCALAR and targets.values.ndim == 0:
        targets = targets.viewed(torch.atleast_1d)
    elif axis == -1 and groups is not None and targets.values.shape == (*design.shape[:-1], 1):
        targets, layout = targets.viewed(lambda values: values[..., 0]), COLUMN  # even (1, 1) is no batch
    elif axis == -1 and shapes.is_column(targets.values, design):
        layout = COLUMN
    else:
        layout = axis - targets.values.ndim * (axis >= 0)
    targets = targets.viewed(lambda values: shapes.match(x, values, None, axis)[1])
    return Table(design, targets.values, layout, labels, remainder, targets.remainder, cells)


def _read(value: Array, name: str, device: torch.device, exact: bool) -> Numbers:
    numbers = with_remainder(read(value, name), may_wait=False) if exact else read(value, name)
    return numbers if numbers.values.device == device else numbers.viewed(lambda values: values.to(device))


def laid_out(values: Tensor, table: Table) -> Tensor:
    """(..., m) as the caller holds rows."""
    if isinstance(table.layout, str):
        return values[..., 0] if table.layout == SCALAR else values[..., None]
    if not -values.ndim <= table.layout < values.ndim:
        raise ValueError(
            f"The result has shape {tuple(values.shape)}, which has no axis={table.layout} for its rows."
        )
    return values if table.layout == -1 else values.movedim(-1, table.layout)


def through_link(linear: Tensor, table: Table, family: str, exposure: Array | None, axis: int) -> Tensor:
    """The mean at a linear predictor, or y less that."""
    mean = linear.sigmoid() if family == "binomial" else linear.exp()
    if exposure is not None:
        shape = shapes.broadcast(mean.shape, () if table.y is None else table.y.shape) or mean.shape
        mean = mean * shapes.like_targets(
            read(exposure, "exposure").values.to(mean.device), "exposure", shape, axis
        )
    return mean if table.y is None else table.y - mean


def _rows(x: Tensor, y: Tensor, batch: tuple[int, ...]) -> Rows:
    n_rows = x.shape[-2]
    return Rows(
        x if x.shape[:-2] == batch else x.expand(*batch, -1, -1), y.expand(*batch, n_rows), None, n_rows
    )


def _residuals_like(
    x: Tensor, y: Tensor | None, params: Tensor, status: Tensor, owners: Tensor | None, settings: list[int]
) -> tuple[Tensor]:
    shape = (*status.shape, x.shape[-2]) if owners is None else owners.shape
    return (x.new_empty(shape, dtype=torch.float64 if settings[0] else torch.float32),)


def _residuals(
    x: Tensor, y: Tensor | None, params: Tensor, status: Tensor, owners: Tensor | None, settings: list[int]
) -> tuple[Tensor]:
    """`params` is (*batch, p). With `owners`, shaped like the result, each row is an item of its own."""
    targets = x.new_empty(()) if y is None else y  # which a prediction does not read
    if owners is None:
        rows = _rows(x, targets, status.shape)
    else:
        rows = _rows(x[..., None, :], targets[..., None], owners.shape)
    device, kernel = x.device, kernels_for(x.device).residuals
    out = allocate(rows.y.shape, device, torch.float64 if settings[0] else torch.float32)
    fits = Predictors(params.double().contiguous(), status.contiguous(), owners)

    def job(part: Rows, items: slice, outputs: list[Tensor]) -> None:
        if owners is None:
            own = Predictors(fits.params.view(rows.n_items, -1)[items], status.contiguous().view(-1)[items])
        else:
            own = fits._replace(owners=owners.view(-1)[items])
        kernel(part, own, outputs[0], y is None)

    if is_resident(rows, device):
        kernel(rows, fits, out, y is None)
    elif out.numel():
        map_rows(rows, device, job, [out])
    return (out if owners is None else out.view(owners.shape),)


def _reverse(
    gradient: Tensor,
    x: Tensor,
    y: Tensor | None,
    params: Tensor,
    status: Tensor,
    owners: Tensor | None,
    wanted: list[int],
    _: list[int],
) -> list[Tensor | None]:
    """The gradients of `sum(gradient * result * 1)`, where the incoming gradient serves as the weights."""
    sign, width, n_fits = 1.0 if y is None else -1.0, x.shape[-1] + 1, status.numel()
    # The constant and the slopes of each fit, as the kernels read them; then of the owner -1.
    full = params.new_full((n_fits + 1, width), math.nan)
    full[:-1, width - params.shape[-1] :] = params.reshape(n_fits, params.shape[-1])
    dropped = full[:-1].isnan() & ((ANSWERED >> status.reshape(-1, 1).int()) & 1).bool()
    full[:-1].masked_fill_(dropped, 0.0)
    rows = _rows(x, x.new_zeros(()) if y is None else y, status.shape if owners is None else ())
    fits: Any = slice(n_fits)
    if owners is not None:
        grouping = group_rows(owners, len(owners), x.device)
        rows, fits = grouping.applied_to(rows), grouping.labels
    chosen = full[fits]

    def forms_of(_: Rows, items: slice) -> Forms:
        own = chosen[items]
        factors = own.new_zeros(len(own), 2, width + 1)
        factors[:, 0, :-1] = own.nan_to_num(0.0, 0.0, 0.0).mul_(sign)
        factors[:, 0, 0].masked_fill_(~own.sum(1).isfinite(), math.nan)
        factors[:, 0, -1].fill_(1.0)
        factors[:, 1, 0].fill_(1.0)
        return Forms(own.new_zeros(own.shape), factors)

    totals = torch.zeros_like(chosen) if wanted[2] else None
    sources = [x if wanted[0] else None, y if wanted[1] else None, None]
    rows = rows._replace(weights=gradient)
    of_x, of_y, _of_weights = row_gradients(
        rows, x.device, sources, forms_of, item_bytes=64 * width, totals=totals
    )
    if totals is None:
        return [of_x, of_y, None]
    full.zero_()[fits] = totals.mul_(sign)
    of_params = full[:-1].masked_fill_(dropped, 0.0)[:, width - params.shape[-1] :]
    return [of_x, of_y, of_params.contiguous().view(params.shape)]


_RESIDUALS = Operator("residuals", _residuals, _residuals_like, _reverse, n_inputs=5, n_sources=3)


def _is_seen(seen: Tensor, owners: Tensor | None, cells: Tensor) -> Tensor:
    """Whether each row's problem has seen all its cells. The owner and the cell -1 read the padding."""
    if owners is None:
        return torch.nn.functional.pad(seen, (0, 1))[..., cells].all(-2)
    seen = torch.nn.functional.pad(seen.flatten(0, -2), (0, 1, 0, 1))
    return seen[owners[..., None, :], cells].all(-2)


def evaluated(
    table: Table, fits: Predictors, origin: Tensor | None, dtype: torch.dtype, levels: Levels | None
) -> Tensor:
    """Residuals, or predictions if the table has no y. `origin` broadcasts to (..., m, d + 1)."""
    x, y = table.x, table.y
    if origin is not None:
        x = less_origin(x, table.x_remainder, origin[..., :-1])
        y = None if y is None else less_origin(y, table.y_remainder, origin[..., -1])
    inputs = [x, y, fits.params, fits.status, fits.owners]
    if not torch.compiler.is_compiling() and records_gradients(x, y, fits.params):
        # Autograd cannot save what was made in inference mode.
        inputs[2:4] = [own if own is None or not own.is_inference() else own.clone() for own in inputs[2:4]]
    (values,) = _RESIDUALS(inputs, [int(dtype == torch.float64)], waits=fits.owners is not None)
    if levels is not None and table.cells is not None:
        values = values.masked_fill(~_is_seen(levels.seen, fits.owners, table.cells), math.nan)
    return values if origin is None or table.y is not None else values + origin[..., -1]


def dense_residuals(table: Table, values: Values, dtype: torch.dtype) -> Tensor:
    """(..., m): the residuals or predictions of a table that is broadcast against the problems."""
    params, status, origin = values.params, values.status, values.origin
    batch = shapes.broadcast(table.x.shape[:-2], () if table.y is None else table.y.shape[:-1], status.shape)
    if batch is None:
        raise ValueError(
            f"X of shape {tuple(table.x.shape)} does not broadcast against the fit's problems, of shape "
            f"{tuple(status.shape)}. Pass (m, d) for all problems, or one (m, d) for each, and y alike."
        )
    if batch != status.shape:
        params, status = params.expand(*batch, -1), status.expand(batch)
    origin = None if origin is None else unexpanded(origin)[..., None, :]
    return evaluated(table, Predictors(params, status), origin, dtype, values.levels)


def by_group(table: Table, setup: Setup, labels: Array, groups: Array) -> Evaluate:
    """(..., N): each row against its own group of the problems, (..., G); NaN if it has none."""
    if table.x.ndim != 2 or (table.y is not None and table.y.ndim != 1):
        raise ValueError(
            f"A grouped fit takes one long table, X (N, d) and y (N,), not {tuple(table.x.shape)} and "
            f"{tuple(table.x.shape[-2:-1] if table.y is None else table.y.shape)}."
        )
    groups = [groups] if table.layout == SCALAR else groups
    owners = owners_of(labels, setup.labelling.keys, groups, len(table.x), table.x.device)

    def evaluate(values: Values, dtype: torch.dtype) -> Tensor:
        if values.status.ndim > 1:
            out = allocate((*values.status.shape[:-1], len(owners)), owners.device, dtype)
            for place in np.ndindex(*out.shape[:-1]):
                out[place] = evaluate(mapped(operator.itemgetter(place), values), dtype)
            return out
        origin = None if values.origin is None else of_owners(values.origin, owners)
        return evaluated(
            table, Predictors(values.params, values.status, owners), origin, dtype, values.levels
        )

    return evaluate
