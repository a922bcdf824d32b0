"""`make_regressions`: random problems with a known answer."""

import torch
from torch import Tensor

from .core import checks
from .core.arrays import Array, as_tensor
from .inputs import shapes

_VALUES_AT_ONCE = 1 << 22


def _given(name: str, value: Array, shape: tuple[int, ...]) -> Tensor:
    tensor = as_tensor(value, name).detach()
    if shapes.broadcast(tensor.shape, shape) != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}. Pass shape {shape[1:]} for all the problems, or "
            f"{shape} for each its own."
        )
    return tensor


def make_regressions(
    n_problems: int,
    n_rows: int,
    n_features: int | None = None,
    *,
    coef: Array | None = None,
    intercept: float | Array | None = None,
    noise: float = 0.01,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw B problems `y = intercept + X @ coef + noise * e`, with X and e standard normal.

    Args:
        n_problems: B.
        n_rows: n.
        n_features: d; by default the length of `coef`, or 1.
        coef: (d,) or (B, d); standard normal by default.
        intercept: A number or (B,); standard normal by default.
        noise: The standard deviation of the errors.
        seed: The same seed gives the same numbers on the same kind of device.
        device: Where to draw them; the CPU by default.

    Returns:
        float32 tensors X (B, n, d), y (B, n) and params (B, 1 + d), laid out like `Fit.params`.

    >>> import gpureg
    >>> X, y, params = gpureg.make_regressions(100, 1000, coef=[2, -3], intercept=4)
    >>> tuple(X.shape), params[0].tolist(), gpureg.fit(X, y).params[0].round().tolist()
    ((100, 1000, 2), [4.0, 2.0, -3.0], [4.0, 2.0, -3.0])
    """
    n_problems = checks.whole_number("n_problems", n_problems, 0)
    n_rows = checks.whole_number("n_rows", n_rows, 0)
    if n_features is None:
        n_features = 1 if coef is None else torch.atleast_1d(as_tensor(coef, "coef")).shape[-1]
    n_features = checks.whole_number("n_features", n_features, 0)
    noise, seed = checks.number("noise", noise, zero=True), checks.whole_number("seed", seed)
    device = torch.device("cpu" if device is None else device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("device='cuda' cannot be used: torch sees no CUDA GPU. Leave device out.")
    generator = torch.Generator(device).manual_seed(seed % 2**64)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=device)

    params = normal(n_problems, 1 + n_features)
    if intercept is not None:
        params[:, 0].copy_(_given("intercept", intercept, (n_problems,)))
    if coef is not None:
        params[:, 1:].copy_(_given("coef", coef, (n_problems, n_features)))
    x, y = normal(n_problems, n_rows, n_features), normal(n_problems, n_rows).mul_(noise).add_(params[:, :1])

    # Products and sums in blocks, since a matrix product may round to TF32.
    row_step = max(1, _VALUES_AT_ONCE // max(1, n_features))
    problem_step = max(1, row_step // max(1, n_rows))
    for problem in range(0, n_problems, problem_step):
        for row in range(0, n_rows, row_step):
            problems, rows = slice(problem, problem + problem_step), slice(row, row + row_step)
            y[problems, rows] += (x[problems, rows] * params[problems, None, 1:]).sum(2)
    return x, y, params
