"""A second look at the rows in another basis, block by block, for repair and robust errors."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..core.staging import is_resident, stage
from ..kernels.rows import Rows

_BLOCK_VALUES = 1 << 23
_CACHED_SHARE = 16  # blocks that torch works through on the CPU are smaller, to stay in the cache


def _by_length(rows: Rows) -> Iterator[tuple[Tensor, int]]:
    """Sets of items, each with a length that pads none of them by more than half."""
    if rows.starts is None:
        yield torch.arange(rows.n_items, device=rows.device), rows.longest
        return
    classes = (2 * rows.lengths().clamp(min=4).double().log2()).ceil()
    for size in classes.unique().tolist():
        yield (classes == size).nonzero()[:, 0], int(2 ** (size / 2) + 1e-3)


def _pieces(rows: Rows, length: int, most_rows: int) -> Iterator[Rows]:
    """Readable rows for each run of `most_rows` of the items' `length`."""
    rows = rows._replace(longest=min(length, most_rows))
    if length <= most_rows:
        yield stage(rows, rows.device)
        return
    starts, stops = rows.ranges()
    for first in range(0, length, most_rows):
        edges = torch.minimum(starts + first, stops), torch.minimum(starts + first + most_rows, stops)
        yield stage(rows._replace(starts=edges[0], stops=edges[1]), rows.device)


def _batches(rows: Rows, n_values: int) -> Iterator[tuple[Tensor, Iterator[Rows]]]:
    """Sets of items, each with its pieces in row order. A projected piece has about `n_values`."""
    width = rows.n_features + 2
    most_rows = max(n_values // width, 8 * width)
    for members, length in _by_length(rows):
        if length:
            for items in members.split(max(1, most_rows // max(length, width))):
                yield items, _pieces(rows.take(items), length, most_rows)


def projected(
    rows: Rows, centre: Tensor, matrix: Tensor
) -> Iterator[tuple[Tensor, Iterator[tuple[Rows, Tensor]]]]:
    """Sets of items, with their pieces in row order and each's `kernels.project`, (items, d + 2, length)."""
    project = kernels_for(rows.device).project
    for items, pieces in _batches(rows, _BLOCK_VALUES // (_CACHED_SHARE if rows.y.is_cpu else 1)):
        basis = centre[items].contiguous(), matrix[items].contiguous()
        yield items, ((piece, project(piece, *basis)) for piece in pieces)


def labels_of(piece: Rows) -> Tensor:
    """(items, length): the first of each row's labels, laid out as `kernels.project` lays out the rows."""
    assert piece.labels is not None
    labels = piece._replace(x=piece.labels[..., :0], y=piece.labels[..., 0], weights=None)
    identity = torch.eye(2, dtype=torch.float64, device=piece.device).repeat(piece.n_items, 1, 1)
    return kernels_for(piece.device).project(labels, identity.new_zeros(piece.n_items, 1), identity)[:, 1]


def projected_gram(rows: Rows, centre: Tensor, matrix: Tensor) -> Tensor:
    """`kernels.projected_gram`, for items of any length and type."""
    kernels = kernels_for(rows.device)
    if rows.y.is_cpu and is_resident(rows, rows.device) and rows.longest <= kernels.piece_rows(rows):
        return kernels.projected_gram(rows, centre.contiguous(), matrix.contiguous())  # it needs no block
    gram = torch.zeros_like(matrix)
    for items, pieces in _batches(rows, _BLOCK_VALUES):
        basis = centre[items].contiguous(), matrix[items].contiguous()
        gram[items] = sum(kernels.projected_gram(piece, *basis) for piece in pieces)
    return gram
