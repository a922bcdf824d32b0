"""A second look at the rows in another basis, block by block, for repair and robust errors."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .backends import kernels_for
from .kernels.rows import Rows
from .staging import stage

_BLOCK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 23}  # on the CPU, a block stays in the cache


def _by_length(rows: Rows) -> Iterator[tuple[Tensor, int]]:
    """Sets of items, each with a length that pads none of them by more than half."""
    if rows.starts is None:
        yield torch.arange(rows.n_items, device=rows.device), rows.longest
        return
    classes = (2 * rows.lengths().clamp(min=4).double().log2()).ceil()
    for size in classes.unique().tolist():
        yield (classes == size).nonzero()[:, 0], int(2 ** (size / 2) + 1e-3)


def projected(rows: Rows, centre: Tensor, matrix: Tensor) -> Iterator[tuple[Tensor, Iterator[Tensor]]]:
    """Sets of items, each with the blocks of `kernels.project`, (items, d + 2, length), in row order."""
    kernels, width = kernels_for(rows.device), rows.n_features + 2
    most_rows = max(_BLOCK_VALUES[rows.device.type] // width, 8 * width)

    def blocks(items: Tensor, length: int) -> Iterator[Tensor]:
        chosen = rows.take(items)._replace(longest=min(length, most_rows))
        basis = centre[items].contiguous(), matrix[items].contiguous()
        if length <= most_rows:
            yield kernels.project(stage(chosen, rows.device), *basis)
            return
        starts, stops = chosen.ranges()
        for first in range(0, length, most_rows):
            piece = chosen._replace(
                starts=torch.minimum(starts + first, stops),
                stops=torch.minimum(starts + first + most_rows, stops),
            )
            yield kernels.project(stage(piece, rows.device), *basis)

    for members, length in _by_length(rows):
        if length:
            for items in members.split(max(1, most_rows // max(length, width))):
                yield items, blocks(items, length)
