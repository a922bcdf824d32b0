"""`SavedFit`: a fit as it is stored. A selection leaves behind the other problems' labels and curves."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import on_host, unexpanded
from ..core.backends import CPU
from ..core.records import taken
from .curves import Curves, Piece
from .estimates import Estimates
from .tables import taken_rows
from .values import Setup, Values


class SavedFit(NamedTuple):
    kind: str  # "Fit" or "RollingFit"
    values: Values
    setup: Setup
    sweep: "SavedFit | None" = None


def _used(positions: Tensor, size: int) -> np.ndarray | None:
    """The distinct `positions`, in order, if they are some but not all of so many."""
    (used,) = np.bincount(on_host(unexpanded(positions)).ravel()).nonzero()
    return used if 0 < len(used) < size else None


def _among(used: np.ndarray, positions: Tensor) -> Tensor:
    return torch.as_tensor(np.searchsorted(used, on_host(unexpanded(positions)))).expand(positions.shape)


def _with_keys(setup: Setup, rows: np.ndarray) -> Setup:
    if (source := setup.source) is None or source.keys is None:
        return setup
    return setup._replace(source=source._replace(keys=taken_rows(source.library, source.keys, rows)))


def _own_groups(values: Values, setup: Setup) -> tuple[Values, Setup]:
    group, labels = values.group, setup.labels
    if labels is None or group is None or (used := _used(group, len(labels))) is None:
        return values, setup
    if (source := setup.source) and source.has_target_key:  # a group keeps the places of all its targets
        n_targets = len(source.design.targets)
        groups = np.unique(used // n_targets)
        used = (groups[:, None] * n_targets + np.arange(n_targets)).ravel()
        setup = setup._replace(source=source._replace(labels=source.labels[groups] if source.by else None))  # type: ignore[index]
    labels = (labels.to(CPU) if isinstance(labels, Tensor) else labels)[used]
    return values._replace(group=_among(used, group)), _with_keys(setup, used)._replace(labels=labels)


def _own_rows(values: Values, setup: Setup) -> tuple[Values, Setup]:
    """A rolling fit keeps all its series' labels, since they are its `groups`."""
    windows, index, keys = values.windows, setup.labelling.rows, setup.source and setup.source.keys
    table = index if keys is None else keys
    if windows is None or windows.row is None or not hasattr(table, "shape"):
        return values, setup
    if (used := _used(windows.row, len(table))) is None:
        return values, setup
    labelling = setup.labelling._replace(rows=None if index is None else index[used])
    windows = windows._replace(row=_among(used, windows.row))
    return values._replace(windows=windows), _with_keys(setup, used)._replace(labelling=labelling)


def _own_curves(values: Values, setup: Setup) -> tuple[Values, Setup]:
    training, curves = values.training, setup.curves
    if curves is None or training is None or training.run is None:
        return values, setup
    run, n_rates = training.run.to(CPU), curves.pieces[0].losses.shape[1]
    if (used := _used(run // n_rates, curves.n_items)) is None:
        return values, setup

    def cut(piece: Piece) -> Piece:
        piece = taken(piece, torch.from_numpy(np.isin(on_host(piece.items), used)))
        return piece._replace(items=_among(used, piece.items))

    training = training._replace(run=_among(used, run // n_rates) * n_rates + run % n_rates)
    curves = Curves(list(map(cut, curves.pieces)), len(used), curves.width)
    return values._replace(training=training), setup._replace(curves=curves)


def saved_fit(fit: Estimates, sweep: Estimates | None = None) -> SavedFit:
    values, setup = fit.tensors, fit.setup
    for trimmed in (_own_groups if values.windows is None else _own_rows, _own_curves):
        values, setup = trimmed(values, setup)
    return SavedFit(type(fit).__name__, values, setup, None if sweep is None else saved_fit(sweep))
