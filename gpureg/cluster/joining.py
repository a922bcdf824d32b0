"""One `Fit` from the fits of the blocks of a batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.backends import CPU
from ..core.records import mapped
from ..results.curves import Curves, Piece
from ..results.fit import Fit


def joined(fits: Sequence[Any], places: Sequence[tuple[Any, ...]], shape: tuple[int, ...]) -> Fit:
    """Fit k fills `places[k]` of a batch of `shape`. All are on the CPU."""

    def join(*fields: Tensor | None) -> Tensor:
        present = [(field, place) for field, place in zip(fields, places, strict=True) if field is not None]
        whole = present[0][0].new_zeros(shape + present[0][0].shape[len(shape) :])
        for field, place in present:
            whole[place] = field
        return whole

    first, parts, training = fits[0], [fit.tensors for fit in fits], fits[0].tensors.training
    if training is not None:  # histories differ in length
        parts = [part._replace(training=part.training._replace(history=None, run=None)) for part in parts]
    like = next((part for part in parts if part.origin is not None), parts[0])  # only some may need one
    values, setup = mapped(lambda _, *fields: join(*fields), like, *parts), first.setup
    if training is not None and (training.history is not None or setup.curves is not None):
        runs = torch.arange(math.prod(shape), device=CPU).view(shape)
        blocks = [_curves(fit, runs[place].flatten()) for fit, place in zip(fits, places, strict=True)]
        pieces, width = [piece for own in blocks for piece in own.pieces], max(own.width for own in blocks)
        values = values._replace(training=values.training._replace(run=runs))
        setup = setup._replace(curves=Curves(pieces, runs.numel(), width))
    if first.sweep is None:
        return type(first)(values, setup)
    swept = [(slice(None), *place) for place in places]
    return Fit(values, setup).with_sweep(
        joined([fit.sweep for fit in fits], swept, (len(first.sweep), *shape))
    )


def _curves(fit: Any, runs: Tensor) -> Curves:
    """A block's loss curves, each as an item of its own, numbered by `runs`."""
    curves, training, pieces = fit.setup.curves, fit.tensors.training, []
    if curves is None:
        return Curves.of(training.history, runs)
    numbers = runs.new_full((curves.n_items, curves.pieces[0].losses.shape[1]), -1)
    numbers.view(-1)[training.run.flatten()] = runs
    for items, columns, losses in curves.pieces:
        kept = numbers[items] >= 0
        starts = columns[:, None].expand_as(kept)[kept]
        pieces.append(Piece(numbers[items][kept], starts, losses[kept][:, None]))
    return curves._replace(pieces=pieces)
