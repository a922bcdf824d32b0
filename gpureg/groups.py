"""Group labels as row ranges."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import Array


class Grouping(NamedTuple):
    labels: Array  # (G,) sorted: a tensor if the user's were, else a NumPy array
    offsets: Tensor  # (G + 1,) int64 positions
    index: Tensor | None  # type: ignore[assignment]  # the row at each position; None if that is itself


def group_rows(groups: Array, n_rows: int, device: torch.device) -> Grouping:
    """Order the rows by label, keeping their order within a group. Rows with no label are left out."""
    labels, codes = np.unique(np.asarray(groups), return_inverse=True)
    offsets = np.concatenate([[0], np.bincount(codes).cumsum()])
    index = np.argsort(codes, kind="stable")
    return Grouping(labels, torch.from_numpy(offsets).to(device), torch.from_numpy(index).to(device))


def find_groups(known: Array, wanted: Array) -> Tensor:
    """The position in `known` (in any order) of each of `wanted`, or -1, as an int64 tensor on the CPU."""
    positions = {label: position for position, label in enumerate(known.tolist())}
    return torch.tensor(
        [positions.get(label, -1) for label in np.asarray(wanted).tolist()], dtype=torch.int64
    )
