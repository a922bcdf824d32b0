"""`load`: a saved fit or moments, with the records that a file may hold and the layout of their tensors."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.archive import FilePath
from ..core.storing import fields_of, restore
from ..core.tracing import untraced
from ..exact.moments import Moments
from ..inputs.axes import Axis
from ..inputs.design import Design, Factor, columns_of
from ..inputs.labelling import Labelling
from ..inputs.labels import Key
from ..inputs.problems import Output
from ..inputs.times import Clock
from ..kernels.records import Sums
from ..results.curves import Curves, Piece
from ..results.fit import Fit
from ..results.saved import SavedFit
from ..results.values import (
    Covariance,
    FittedFrame,
    Levels,
    Reweighted,
    Setup,
    Training,
    Tuning,
    Values,
    Windows,
)
from ..rolling.result import RollingFit

RECORDS = (
    *(SavedFit, Values, Covariance, Training, Windows, Levels, Tuning, Reweighted),
    *(Moments, Sums),
    *(Setup, Output, Labelling, Axis, Key, FittedFrame, Curves, Piece),
    *(Design, Factor, Clock),
)

# Each tensor of `Values` and `Sums` and of the records in them: its type, then its axes after the batch's.
# There are p parameters and d features. An axis of another name has any size, the same wherever it occurs.
LAYOUTS = {
    "params": "float64 p",
    "status": "int8",
    "n_obs": "int64",
    "residual_norm": "float64",
    "r2": "float64",
    "rank": "int32",
    "has_constant": "bool",
    "rounded": "float32 p",
    "n_effective": "float64",
    "decay_sum": "float64",
    "origin": "float64 d+1",
    "n_rows": "int64",
    "group": "int64",
    "covariance.root": "float64 p p",
    "covariance.rounding": "float64",
    "covariance.ratio": "float64 p p",
    "covariance.n_clusters": "int64",
    "levels.seen": "bool cells",
    "levels.hidden": "bool p",
    "tuning.best": "float64",
    "tuning.loss": "float64 grid",
    "reweighted.n_iter": "int64",
    "reweighted.scale": "float64",
    "training.n_iter": "int64",
    "training.lr": "float64",
    "training.loss_sums": "float64 3",
    "training.history": "float steps",
    "training.run": "int64",
    "windows.place": "int64",
    "windows.left_out": "bool",
    "windows.row": "int64",
    "shift": "float64 d+1",
    "gram": "float64 d+2 d+2",
    "squares": "float64 d+1",
    "poisoned": "bool",
}
_FITS = {"Fit": Fit, "RollingFit": RollingFit}


def _check_tensor(name: str, tensor: Any, layout: str, batch: tuple[int, ...], sizes: dict[str, int]) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is not a tensor")
    dtype, *axes = layout.split()
    for axis, size in zip(axes, tensor.shape[len(batch) :], strict=False):
        sizes.setdefault(axis, int(axis) if axis.isdigit() else size)
    shape, own = (*batch, *map(sizes.get, axes)), str(tensor.dtype).removeprefix("torch.")
    if tensor.shape != shape or not (tensor.is_floating_point() if dtype == "float" else own == dtype):
        raise ValueError(f"{name} is {own} {tuple(tensor.shape)}, not {dtype} {shape}")


def _check_record(record: Any, batch: tuple[int, ...], sizes: dict[str, int], prefix: str = "") -> None:
    """Kernels read tensors through their addresses, and would run off the end of a short one."""
    for field, value in record._asdict().items():
        name = prefix + field
        if value is None and field in record._field_defaults:
            continue
        if name not in LAYOUTS and fields_of(value):
            _check_record(value, batch, sizes, f"{name}.")
        else:
            _check_tensor(name, value, LAYOUTS[name], batch, sizes)


def _sizes(setup: Setup, n_features: int) -> dict[str, int]:
    """Those of the axes in `LAYOUTS`, if the rest of what kernels take from `setup` is sound."""
    if type(setup) is not Setup or type(setup.intercept) is not bool or n_features < 0:
        raise ValueError("its setup does not match its parameters")
    if setup.output.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"its results are of type {setup.output.dtype}")
    if setup.labels is not None and setup.labels.ndim != 1:
        raise ValueError("its labels are not one column")
    return {"p": n_features + setup.intercept, "d": n_features, "d+1": n_features + 1, "d+2": n_features + 2}


def _fit(saved: SavedFit) -> Fit:
    values, setup = saved.values, saved.setup
    _check_record(values, values.status.shape, _sizes(setup, values.params.shape[-1] - setup.intercept))
    if setup.source is not None:  # an expression that is not understood fails here, and not at `predict`
        columns_of([*setup.source.design.targets, *setup.source.design.factors])
    return _FITS[saved.kind](values, setup).with_sweep(None if saved.sweep is None else _fit(saved.sweep))


def _moments(moments: Moments) -> Moments:
    batch, sizes = (math.prod(moments.shape),), _sizes(moments._setup, moments.n_features)
    if moments.groups is not None and moments.shape != (len(moments.groups),):
        raise ValueError("its labels do not match its groups")
    _check_record(moments._sums, batch, sizes)
    _check_tensor("n_rows", moments._n_rows, LAYOUTS["n_rows"], batch, sizes)
    _check_tensor("eps", moments._eps, "float64 d+1", (), sizes)
    if moments._origin is not None:
        _check_tensor("origin", moments._origin, LAYOUTS["origin"], batch, sizes)
    # Kernels take these without strides, and a file may hold any tensor as a broadcast one.
    sums = Sums._make(field.contiguous() for field in moments._sums)
    return replace(moments, _sums=sums, _eps=moments._eps.contiguous())


@untraced
def load(path: FilePath) -> Any:
    """The `Fit`, `RollingFit` or `Moments` whose `save` wrote the file at `path`.

    Its tensors are on the CPU. Loading runs no code from the file. One that is damaged, is not gpureg's, or
    comes from a newer gpureg raises a ValueError.

    >>> import gpureg, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     gpureg.fit([0, 1, 0, 1], [1, 3, 5, 4], groups=list("aabb")).save(f"{folder}/shops.gpureg")
    ...     fit = gpureg.load(f"{folder}/shops.gpureg")
    >>> fit.predict([2, 2], ["a", "b"]).round(6).tolist()
    [5.0, 3.0]
    """
    return restore(path, RECORDS, lambda saved: _moments(saved) if type(saved) is Moments else _fit(saved))
