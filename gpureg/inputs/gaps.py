"""Gaps in the rows: which rows are used, and for `nan_policy="raise"` the place of the first NaN."""

import torch
from torch import Tensor

from ..core.arrays import unexpanded
from ..kernels.rows import Rows

_SCANNED_AT_ONCE = 1 << 26


def used_rows(rows: Rows) -> Tensor:
    """Shaped like y: whether a row has a positive weight and no NaN."""
    used = ~(rows.x.isnan().any(-1) | rows.y.isnan())
    return used if rows.weights is None else used & (rows.weights.double() > 0)


def refuse_nan(rows: Rows, given: dict[str, Tensor], axis: int) -> None:
    """Raise for the first NaN in a row that is present, naming its place in the user's own array."""
    # A sum is NaN if any term is, and takes no memory.
    if not any(unexpanded(tensor.detach()).sum().isnan() for tensor in given.values()):
        return
    n_rows = rows.y.shape[-1]
    present = torch.ones(n_rows, dtype=torch.bool, device=rows.device)
    if rows.index is not None:
        present = torch.zeros_like(present).index_fill_(0, rows.index, True)
    present = present.expand(rows.y.shape)
    step = max(1, _SCANNED_AT_ONCE * len(rows.y) // max(rows.x.numel(), rows.y.numel(), 1))
    for first in range(0, len(rows.y), step):
        part = slice(first, first + step)
        gaps = {"X": rows.x[part].isnan().any(-1), "y": rows.y[part].isnan()}
        counted = present[part]
        if rows.weights is not None:
            gaps["weights"], counted = rows.weights[part].isnan(), counted & (rows.weights[part] != 0)
        found = torch.stack(list(gaps.values()), -1) & counted[..., None]
        if found.any():
            *place, which = map(int, torch.unravel_index(found.flatten().byte().argmax(), found.shape))
            place[0] += first
            name = list(gaps)[which]
            raise ValueError(
                f"{name}{_own_place(name, given[name], place, rows, axis)} is NaN (row {place[-1]}), and "
                "nan_policy='raise'. Fill it in, or pass nan_policy='omit' to leave such rows out."
            )


def _own_place(name: str, given: Tensor, place: list[int], rows: Rows, axis: int) -> list[int]:
    """A place in the broadcast batch as an index into the array that the user passed."""
    if name == "X":
        column = int(rows.x[tuple(place)].isnan().byte().argmax())
        place = place if given.ndim == 1 else [*place, column]
    elif given.ndim > rows.y.ndim or (axis == -1 and given.ndim > 1 and given.shape[-1] < rows.y.shape[-1]):
        place = [*place, 0]  # a column vector
    place = place[len(place) - given.ndim :]
    if name != "X" and given.ndim > 1:
        place.insert(axis % given.ndim, place.pop())
    return [min(index, size - 1) for index, size in zip(place, given.shape, strict=True)]
