"""The fits of several targets as one, with a key for the target."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.records import mapped
from ..inputs import frames
from ..inputs.labels import encode_keys, objects
from ..results.fit import Fit
from ..results.tables import frame_of, repeated_names, taken_rows
from ..results.values import TARGET, FittedFrame, Values


def _with_dense_history(fit: Fit) -> Values:
    """Curves that are kept for plots alone are dropped."""
    values, history = fit.tensors, fit.history
    if values.training is None:
        return values
    history = None if history is None else torch.as_tensor(history, device=values.status.device)
    return values._replace(training=values.training._replace(history=history, run=None))


def stacked(fits: Sequence[Fit]) -> Fit:
    """K fits of the same G groups as one of G * K, in which the target changes fastest."""
    axis = len(fits[0].shape)

    def joined(*fields: Tensor) -> Tensor:
        if len({field.shape for field in fields}) > 1:  # histories of different lengths
            width = max(field.shape[-1] for field in fields)
            fields = tuple(
                torch.nn.functional.pad(own, (0, width - own.shape[-1]), value=math.nan) for own in fields
            )
        return torch.stack(fields, axis).flatten(axis - 1, axis)

    parts = [_with_dense_history(fit)._replace(rounded=None) for fit in fits]
    if any(part.origin is not None for part in parts):
        none = torch.zeros_like(next(part.origin for part in parts if part.origin is not None))
        parts = [part if part.origin is not None else part._replace(origin=none) for part in parts]
    dtype = max((fit.setup.output.dtype for fit in fits), key=lambda own: own.itemsize)
    setup = fits[0].setup._replace(curves=None, output=fits[0].setup.output._replace(dtype=dtype))
    sweeps: Any = [fit.sweep for fit in fits]
    return Fit(mapped(joined, *parts), setup).with_sweep(sweeps[0] and stacked(sweeps))


def with_target_key(fit: Fit, source: FittedFrame) -> tuple[Fit, FittedFrame]:
    """`fit` is `stacked`, or else has a problem for each target; the keys of `source` are its groups'."""
    names, library = [target.name for target in source.design.targets], source.library
    groups, targets = np.divmod(np.arange(fit.shape[-1]), len(names))
    keys = {name: taken_rows(library, source.keys[name], groups) for name in source.by}
    keys[TARGET] = repeated_names(library, TARGET, names, targets)
    if source.by:
        coded = frames.labels_of(keys, list(keys))
        labels = coded.labels[coded.codes]
    else:
        coded, labels = encode_keys(keys[TARGET]), objects(names)
    source = source._replace(keys=frame_of(library, keys), has_target_key=True, labels=fit.setup.labels)
    for part in (fit, fit.sweep):
        if part is not None:
            group = torch.arange(fit.shape[-1], device=part.tensors.status.device)
            part.tensors = part.tensors._replace(group=group.expand(part.shape))
    return fit.with_setup(labels=labels, labelling=fit.setup.labelling._replace(keys=coded.keys)), source
