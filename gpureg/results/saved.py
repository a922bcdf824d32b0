"""`SavedFit`: a fit as it is stored. A selection leaves behind the other problems' labels and curves."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import on_host, unexpanded
from ..core.backends import CPU
from ..core.records import mapped
from .curves import Curves, Piece
from .estimates import Estimates
from .tables import taken_rows
from .values import Setup, Values


class SavedFit(NamedTuple):
    kind: str  # "Fit" or "RollingFit"
    values: Values
    setup: Setup
    sweep: Values | None = None  # whose setup is the fit's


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


def _own_groups(saved: SavedFit) -> SavedFit:
    values, labels = saved.values, saved.setup.labels
    if labels is None or values.group is None or values.windows is not None:
        return saved
    if (used := _used(values.group, len(labels))) is None:
        return saved

    def renumbered(own: Values) -> Values:
        return own if own.group is None else own._replace(group=_among(used, own.group))

    labels = (labels.to(CPU) if isinstance(labels, Tensor) else labels)[used]
    setup = _with_keys(saved.setup, used)._replace(labels=labels)
    return SavedFit(saved.kind, renumbered(values), setup, saved.sweep and renumbered(saved.sweep))


def _own_rows(saved: SavedFit) -> SavedFit:
    """A rolling fit keeps all its series' labels, since they are its `groups`."""
    windows, setup = saved.values.windows, saved.setup
    index, keys = setup.labelling.rows, setup.source and setup.source.keys
    table = index if keys is None else keys
    if windows is None or windows.row is None or not hasattr(table, "shape"):
        return saved
    if (used := _used(windows.row, len(table))) is None:
        return saved
    labelling = setup.labelling._replace(rows=None if index is None else index[used])
    return saved._replace(
        values=saved.values._replace(windows=windows._replace(row=_among(used, windows.row))),
        setup=_with_keys(setup, used)._replace(labelling=labelling),
    )


def _own_curves(saved: SavedFit) -> SavedFit:
    training, curves = saved.values.training, saved.setup.curves
    if curves is None or training is None or training.run is None:
        return saved
    n_rates = curves.pieces[0].losses.shape[1]
    if (used := _used(training.run // n_rates, curves.n_items)) is None:
        return saved

    def cut(piece: Piece) -> Piece:
        kept = np.isin(on_host(piece.items), used).nonzero()[0]
        piece = mapped(lambda field: field[kept], piece)
        return piece._replace(items=_among(used, piece.items))

    def renumbered(own: Values) -> Values:
        assert own.training is not None and own.training.run is not None
        run = own.training.run.to(CPU)
        run = _among(used, run // n_rates) * n_rates + run % n_rates
        return own._replace(training=own.training._replace(run=run))

    setup = saved.setup._replace(curves=Curves(list(map(cut, curves.pieces)), len(used), curves.width))
    return SavedFit(saved.kind, renumbered(saved.values), setup, saved.sweep and renumbered(saved.sweep))


def saved_fit(fit: Estimates, sweep: Estimates | None) -> SavedFit:
    rates = None if sweep is None else sweep.tensors._replace(rounded=None)
    whole = SavedFit(type(fit).__name__, fit.tensors._replace(rounded=None), fit.setup, rates)
    return _own_curves(_own_rows(_own_groups(whole)))
