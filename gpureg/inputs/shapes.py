"""The shape rule: X is (..., n, d), y and weights are (..., n), and the leading axes broadcast."""

from collections.abc import Sequence

from torch import Tensor

from ..kernels.rows import Rows
from ..kernels.rules import MAX_FEATURES


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """NumPy's broadcast of `shapes`, or None if they clash. Unlike NumPy's, it traces and is quick."""
    sizes = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if size != 1 and sizes[axis] != 1 and size != sizes[axis]:
                return None
            if size != 1:
                sizes[axis] = size
    return tuple(sizes)


def as_design(x: Tensor) -> Tensor:
    """X as (..., n, d)."""
    if x.ndim == 0:
        raise ValueError("X is a single number. Pass rows and features, (..., n, d), or one feature, (n,).")
    return x if x.ndim > 1 else x[:, None]


def check_width(shape: Sequence[int]) -> None:
    """`shape` is that of X, as (..., n, d)."""
    if shape[-1] > MAX_FEATURES:
        raise ValueError(
            f"X has shape {tuple(shape)}, so {shape[-1]:,} features, and the limit is {MAX_FEATURES:,}, "
            "except for fit and fit_cv with ridge alone and no more rows than that. If X's last axis holds "
            "the rows of a single feature, pass X[..., None]."
        )


def is_column(values: Tensor, x: Tensor) -> bool:
    return values.ndim == x.ndim and values.shape[-1] == 1 and values.shape[-2] == x.shape[-2] != 1


def _rows_last(name: str, values: Tensor, axis: int) -> Tensor:
    if not -values.ndim <= axis < values.ndim:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, which has no axis={axis} for its rows.")
    return values if axis == -1 else values.movedim(axis, -1)


def _remedy(x: Tensor, y: Tensor, axis: int) -> str:
    n_rows = x.shape[-2]
    if x.shape == y.shape:
        targets = " If each column of y is a target, pass axis=0." if x.ndim == 2 else ""
        return f"If X holds one feature for each problem, pass X[..., None].{targets}"
    if y.shape[axis] != n_rows and n_rows in y.shape:
        if x.ndim > 2 and y.ndim == x.ndim and y.shape[-2] == n_rows:
            return f"For several targets for each design, pass X[..., None, :, :] and axis={y.ndim - 2}."
        return f"If the rows of y run along that axis, pass axis={tuple(y.shape).index(n_rows)}."
    if y.shape[axis] != n_rows:
        swapped = " If X has its rows last, pass X.mT." if y.shape[axis] == x.shape[-1] else ""
        return f"X has {n_rows} rows and y has {y.shape[axis]}; they must agree.{swapped}"
    if y.ndim > x.ndim - 1:
        return "y has more leading axes than X. For several targets for each design, pass X[..., None, :, :]."
    return "Their leading axes must be equal, or 1."


def match(x: Tensor, y: Tensor, weights: Tensor | None, axis: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views that broadcast to (*batch, n, d), (*batch, n) and (*batch, n)."""
    design = as_design(x)
    n_rows, designs = design.shape[-2], design.shape[:-2]
    column = axis == -1 and is_column(y, design)
    targets = y[..., 0] if column else _rows_last("y", y, axis)
    batch = broadcast(designs, targets.shape[:-1])
    if batch is None or targets.shape[-1] != n_rows or 0 < len(designs) < len(batch):
        raise ValueError(
            f"X of shape {tuple(x.shape)} and y of shape {tuple(y.shape)} do not match: X must be "
            f"(..., n, d) and y (..., n). {_remedy(design, y, axis)}"
        )
    if weights is not None:
        given = tuple(weights.shape)
        if weights.ndim > targets.ndim and axis == -1 and is_column(weights, design):
            weights = weights[..., 0]
        elif weights.ndim > 1:
            weights = _rows_last("weights", weights, axis)
        full = broadcast((*batch, n_rows), weights.shape)
        if full is None or full[-1] != n_rows or 0 < len(designs) < len(full) - 1:
            raise ValueError(
                f"weights of shape {given} do not broadcast like y of shape {tuple(y.shape)}. "
                f"Pass one weight for each row, ({n_rows},), or for each value of y."
            )
    return design, targets, weights


def like_targets(values: Tensor, name: str, shape: Sequence[int], axis: int) -> Tensor:
    """A view with the rows last, which broadcasts to `shape`."""
    given = tuple(values.shape)
    if given == (*shape, 1):
        values = values[..., 0]
    elif values.ndim > 1:
        values = _rows_last(name, values, axis)
    if broadcast(values.shape, shape) != tuple(shape):
        raise ValueError(
            f"{name} has shape {given}. Pass a number, one for each row, ({shape[-1]},), or one for each "
            "value of y."
        )
    return values


def expanded(x: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The views of `match`, broadcast."""
    if x.shape[:-1] == y.shape and (weights is None or weights.shape == y.shape):
        return x, y, weights
    full = broadcast(x.shape[:-1], y.shape, () if weights is None else weights.shape)
    assert full is not None
    return x.expand(*full, -1), y.expand(full), None if weights is None else weights.expand(full)


def rows_of(
    x: Tensor,
    y: Tensor,
    weights: Tensor | None,
    starts: Tensor | None = None,
    stops: Tensor | None = None,
    index: Tensor | None = None,
) -> Rows:
    """The views of `match` as a dense batch, or as groups of a table. Groups wait for the device."""
    longest = x.shape[-2]
    if starts is not None and stops is not None:
        longest = int((stops - starts).max()) if len(starts) else 0
    return Rows(*expanded(x, y, weights), longest, True, None, starts, stops, index)
