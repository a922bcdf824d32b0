"""What a capable user would write without gpureg. None of it checks its input or reports failures."""

from collections.abc import Callable
from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .contest import with_ones

_BLOCK_ROWS = 50_000


def by_solve(gram: Tensor, moment: Tensor) -> Tensor:
    return torch.linalg.solve_ex(gram, moment[..., None])[0][..., 0]


def by_cholesky(gram: Tensor, moment: Tensor) -> Tensor:
    return torch.cholesky_solve(moment[..., None], torch.linalg.cholesky_ex(gram)[0])[..., 0]


SOLVERS = {"torch solve": by_solve, "torch Cholesky": by_cholesky}


def normal_equations(X: Any, y: Any) -> tuple[Any, Any]:
    """For torch or JAX. Long problems are summed in blocks: one float32 sum of 20 million rows is 4% off."""
    n_blocks, rest = divmod(X.shape[-2], _BLOCK_ROWS)
    if n_blocks > 1 and not rest:
        blocks = (*y.shape[:-1], n_blocks, _BLOCK_ROWS)
        gram, moment = normal_equations(X.reshape(*blocks, -1), y.reshape(blocks))
        return gram.sum(-3), moment.sum(-2)
    return X.mT @ X, (y[..., None, :] @ X)[..., 0, :]


def numpy_fit(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0]


def standard_errors(X: Tensor, y: Tensor, cov: str, lags: int) -> Tensor:
    """(..., d), by the formulas that statsmodels uses."""
    n, d = X.shape[-2:]
    gram, moment = normal_equations(X, y)
    bread = torch.linalg.inv_ex(gram)[0]
    residuals = y - (X @ (bread @ moment[..., None]))[..., 0]
    if cov == "classical":
        return (bread.diagonal(0, -2, -1) * residuals.square().sum(-1, keepdim=True) / (n - d)).sqrt()
    scores = X @ bread
    if cov in ("HC2", "HC3"):
        residuals = residuals / (1 - (scores * X).sum(-1)) ** (0.5 if cov == "HC2" else 1)
    scores *= residuals[..., None]
    variance = scores.square().sum(-2) * (n / (n - d) if cov == "HC1" else 1)
    for lag in range(1, lags + 1):
        variance += 2 * (1 - lag / (lags + 1)) * (scores[..., lag:, :] * scores[..., :-lag, :]).sum(-2)
    return variance.sqrt()


def masked_equations(X: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """For one design X (n, d) and y (n, B) with gaps: the mask times the rows' outer products."""
    design = with_ones(X)
    outer = (design[:, :, None] * design[:, None, :]).flatten(1)
    gram = outer.T @ (y == y).to(y.dtype)  # several times faster than the transposed product
    return gram.T.unflatten(1, (design.shape[1], -1)), (design.T @ y.nan_to_num()).T


def pairs(n_features: int) -> list[tuple[int, int]]:
    """The distinct products of the columns (1, x..., y) that the normal equations need."""
    return list(combinations_with_replacement(range(n_features + 2), 2))[:-1]


def solve_sums(sums: Tensor, n_features: int) -> Tensor:
    """Parameters (..., d + 1) from the sums (pairs, ...) of those products."""
    places = torch.zeros(n_features + 2, n_features + 2, dtype=torch.int64)
    for place, (left, right) in enumerate(pairs(n_features)):
        places[left, right] = places[right, left] = place
    system = sums[places[:-1].to(sums.device)].movedim((0, 1), (-2, -1))
    return by_solve(system[..., :-1], system[..., -1])


def fit_by_sums(X: Tensor, y: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Fit with an intercept, given `total`, which sums one value a row over each group or window."""
    columns = [torch.ones_like(y), *X.movedim(-1, 0).contiguous(), y]
    products = (
        columns[left] * columns[right] if left else columns[right] for left, right in pairs(X.shape[-1])
    )
    return solve_sums(torch.stack([total(product) for product in products]), X.shape[-1])


def index_add_fit(X: Tensor, y: Tensor, labels: Tensor, n_groups: int) -> Tensor:
    return fit_by_sums(X, y, lambda values: values.new_zeros(n_groups).index_add_(0, labels, values))


def segment_fit(X: Tensor, y: Tensor, labels: Tensor, is_sorted: bool) -> Tensor:
    if not is_sorted:
        labels, order = labels.sort()
        X, y = X[order], y[order]
    lengths = labels.unique_consecutive(return_counts=True)[1]
    return fit_by_sums(X, y, lambda values: torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True))


def cumsum_fit(X: Tensor, y: Tensor, window: int) -> Tensor:
    def over_windows(values: Tensor) -> Tensor:
        totals = values.cumsum(-1)
        return torch.cat([totals[:, :window], totals[:, window:] - totals[:, :-window]], 1)

    return fit_by_sums(X, y, over_windows)


def eager_sgd(X: Tensor, y: Tensor, minibatches: Tensor, lr: float) -> Tensor:
    """Autograd over all problems at once. `minibatches` is (steps, rows)."""
    coef = X.new_zeros(len(X), X.shape[2], 1, requires_grad=True)
    intercept = X.new_zeros(len(X), 1, requires_grad=True)
    for rows in minibatches:
        residuals = (X.index_select(1, rows) @ coef)[..., 0] + intercept - y.index_select(1, rows)
        gradients = torch.autograd.grad(residuals.square().sum() / (2 * len(rows)), (intercept, coef))
        with torch.no_grad():
            intercept.sub_(gradients[0], alpha=lr)
            coef.sub_(gradients[1], alpha=lr)
    return torch.cat([intercept, coef[..., 0]], 1).detach()


def loss_and_grad(X: Tensor, y: Tensor, params: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    prediction = predict(X, params)
    residuals = prediction - y
    grad = torch.cat([residuals.sum(1, keepdim=True), (residuals[:, None] @ X)[:, 0]], 1)
    return prediction, residuals.square().mean(1) / 2, grad / y.shape[1]


def predict(X: Tensor, params: Tensor) -> Tensor:
    return torch.baddbmm(params[:, None, :1], params[:, None, 1:], X.mT)[:, 0]


def _step(X: Tensor, y: Tensor, rows: Tensor, params: Tensor, lr: float) -> Tensor:
    features = X[:, rows]
    residuals = (features * params[:, None, 1:]).sum(2) + params[:, :1] - y[:, rows]
    gradient = torch.cat([residuals.mean(1, keepdim=True), (features * residuals[..., None]).mean(1)], 1)
    return params - lr * gradient


def compiled_sgd(X: Tensor, y: Tensor, minibatches: Tensor, lr: float) -> Callable[[], Tensor]:
    """Compiled steps in one CUDA graph. On a CPU, the large batches train no faster than eagerly."""
    torch.compiler.reset()  # or it gives up compiling after a few shapes
    step, steps = torch.compile(_step, dynamic=False, fullgraph=True), [rows.clone() for rows in minibatches]

    def train() -> Tensor:
        params = X.new_zeros(len(X), X.shape[2] + 1)
        for rows in steps:
            params = step(X, y, rows, params, lr)
        return params

    train()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trained = train()

    def replay(_keeps_inputs_alive: object = train) -> Tensor:
        graph.replay()
        return trained

    return replay


@cache
def load_jax() -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as in torch
    return jax


def jitted(function: Callable[..., Any], *tensors: Tensor) -> Callable[[], Any]:
    jax = load_jax()
    compiled, arrays = jax.jit(function), [jax.numpy.from_dlpack(tensor.contiguous()) for tensor in tensors]
    return lambda: compiled(*arrays).block_until_ready()


def jax_fit(X: Tensor, y: Tensor) -> Callable[[], Any]:
    jax = load_jax()

    def fit(X: Any, y: Any) -> Any:
        gram, moment = normal_equations(X, y)
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), moment)

    return jitted(jax.vmap(fit), X, y)


def jax_sgd(X: Tensor, y: Tensor, minibatches: Tensor, lr: float) -> Callable[[], Any]:
    jax = load_jax()

    def train(X: Any, y: Any, minibatches: Any) -> Any:
        def step(params: Any, rows: Any) -> tuple[Any, None]:
            features = X[rows]
            residuals = features @ params[1:] + params[0] - y[rows]
            return params - lr / len(rows) * jax.numpy.append(residuals.sum(), residuals @ features), None

        return jax.lax.scan(step, jax.numpy.zeros(X.shape[1] + 1, X.dtype), minibatches)[0]

    return jitted(jax.vmap(train, (0, 0, None)), X, y, minibatches.int())
