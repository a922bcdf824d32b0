"""`loss_and_grad`: predictions, the squared loss and its gradient from one pass over the rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..algebra.sums import by_owner
from ..core.arrays import Array, as_tensor, gives_tensors
from ..core.backends import kernels_for
from ..core.chunks import map_rows
from ..core.tracing import untraced
from ..inputs import shapes
from ..inputs.axes import axes_of, shared_axes
from ..inputs.labelling import for_each_problem, in_order_of_params
from ..inputs.problems import Problems, problems_of
from ..inputs.spec import Inputs, spec_of
from ..kernels import training
from ..kernels.records import allocate
from ..kernels.rows import Rows
from ..kernels.training import Policy, Sizes, StageJob


class LossAndGrad(NamedTuple):
    prediction: Array  # (..., n)
    loss: Array  # (...)
    grad: Array  # (..., p), laid out like the parameters


@untraced
def loss_and_grad(
    X: Array, y: Array, params: Array, *, intercept: bool = True, weights: Array | None = None
) -> LossAndGrad:
    """Evaluate linear models, for an optimiser of your own. The loss is `sum(w * r**2) / (2 * sum(w))`.

    Rows with a NaN are left out. A problem with no rows left, an infinity or a negative weight gets NaN.

    Args:
        X: (..., n, d), or (n,) for one feature.
        y: (..., n).
        params: (..., p): the intercept, if there is one, then the coefficients. Its leading axes
            broadcast against the problems, so a grid of parameters gives a slice of the loss surface.
        intercept: Whether `params` starts with one.
        weights: Broadcast like `y`.

    Returns:
        `prediction` (..., n), `loss` (...) and `grad` (..., p).

    >>> import gpureg
    >>> prediction, loss, grad = gpureg.loss_and_grad([0, 1], [1, 3], [1, 1])
    >>> prediction.tolist(), float(loss), grad.tolist()
    ([1.0, 2.0], 0.25, [-0.5, -0.5])
    """
    problems = problems_of(Inputs(X, y, weights), spec_of(intercept=intercept), may_shift=False)
    rows, output = problems.rows, problems.output
    given = as_params(params, "params", problems)
    batch = shapes.broadcast(problems.shape, given.shape[:-1])
    if batch is None:
        raise ValueError(
            f"params of shape {(*given.shape[:-1], problems.n_params)} does not broadcast against the "
            f"problems, of shape {problems.shape}. Pass one set of parameters, or one for each problem."
        )
    if output.device is None and gives_tensors(params):
        output = output._replace(device=as_tensor(params, "params").device)
    if batch != problems.shape:
        row_weights = None if rows.weights is None else rows.weights.expand(*batch, -1)
        rows = rows._replace(
            x=rows.x.expand(*batch, -1, -1), y=rows.y.expand(*batch, -1), weights=row_weights
        )
    given = given.expand(*batch, -1).reshape(-1, given.shape[-1])
    prediction, results = allocate(rows.y.shape, rows.device, output.dtype), []

    def job(chunk: Rows, items: slice, outputs: list[Tensor]) -> None:
        sums = loss_sums(chunk, given[items].to(chunk.device).contiguous(), outputs[0])
        results.append(_means(sums, problems))

    map_rows(rows, problems.device, job, [prediction])
    loss, grad = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    if axes := axes_of(params):  # the gradient is laid out as they came
        shared_axes({"params": axes[:-1], "the data": problems.labelling.batch})
        places = torch.arange(problems.n_params, device=grad.device)
        grad = grad[
            :, in_order_of_params(places, axes[-1], "params", problems.labelling, intercept).argsort()
        ]
    return LossAndGrad(*map(output.convert, (prediction, loss.view(batch), grad.view(*batch, grad.shape[1]))))


def _means(sums: Tensor, problems: Problems) -> tuple[Tensor, Tensor]:
    """The loss and the gradient, in the type of the results."""
    (n_items, n_totals), device, dtype = sums.shape, sums.device, problems.output.dtype
    loss, grad = allocate((n_items,), device, dtype), allocate((n_items, problems.n_params), device, dtype)
    job = StageJob(totals=sums, **typed("losses", loss), **typed("answer", grad))
    sizes = Sizes(n_items, problems.rows.n_features, int(problems.intercept), n_totals=n_totals)
    kernels_for(device).each_item(training.MEAN_LOSS, job, sizes, Policy(), device)
    return loss, grad


def typed(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """`tensor` under the one of two fields of a `StageJob` that has its type."""
    return {name if tensor.dtype == torch.float64 else f"{name}32": tensor}


def as_params(values: Array, name: str, problems: Problems) -> Tensor:
    """The user's parameters as (..., d + 1) float64 beside the rows, with a zero for no intercept."""
    params = as_tensor(values, name).detach().to(problems.rows.device).double()
    if axes := axes_of(values):
        params = for_each_problem(params, axes[:-1], name, problems.labelling, problems.labels)
        params = in_order_of_params(params, axes[-1], name, problems.labelling, problems.intercept)
    if params.ndim == 0:
        params = params.expand(problems.n_params)
    if params.shape[-1:] != (problems.n_params,):
        layout = "the intercept, then " if problems.intercept else ""
        raise ValueError(
            f"{name} has shape {tuple(params.shape)}, but must be (..., {problems.n_params}): "
            f"{layout}one coefficient for each of the {problems.rows.n_features} features."
        )
    return params if problems.intercept else torch.nn.functional.pad(params, (1, 0))


def loss_sums(rows: Rows, params: Tensor, predictions: Tensor | None = None) -> Tensor:
    """The kernels' `loss_sums`, for resident items of any length."""
    kernels = kernels_for(rows.device)
    length = kernels.piece_rows(rows)
    if rows.longest <= length or not rows.n_items:
        return kernels.loss_sums(rows, params, predictions)
    pieces, owners = rows.split(length)
    sums = kernels.loss_sums(pieces, params[owners], predictions)
    return _merged(sums, owners, rows.n_items, training.MEAN, 1)


def variances(rows: Rows) -> Tensor:
    """The kernels' `variances`, for resident items of any length."""
    kernels = kernels_for(rows.device)
    length = kernels.piece_rows(rows)
    if rows.longest <= length or not rows.n_items:
        return kernels.variances(rows)
    pieces, owners = rows.split(length)
    return _merged(kernels.variances(pieces), owners, rows.n_items, training.N_COUNTS, rows.n_features + 1)


def _merged(sums: Tensor, owners: Tensor, n_items: int, first: int, count: int) -> Tensor:
    """Add up each item's pieces. From column `first` on are `count` means, then the squares about them."""
    means, squares = slice(first, first + count), slice(first + count, first + 2 * count)
    # Means are merged as distances from one of them, so that a constant keeps a variance of exactly zero.
    weight = sums[:, training.WEIGHT, None]
    pivot = by_owner(sums[:, means].masked_fill(weight == 0, -math.inf), owners, n_items, "max").nan_to_num(
        neginf=0.0
    )
    apart = sums[:, means] - pivot[owners]
    sums[:, means] = weight * apart
    sums[:, squares] += weight * apart * apart
    merged = by_owner(sums, owners, n_items)
    offset = (merged[:, means] / merged[:, training.WEIGHT, None]).nan_to_num(0.0)
    merged[:, squares] -= offset * merged[:, means]
    merged[:, means] = pivot + offset
    return merged
