"""Moments of items of any length."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..core.chunks import map_items
from ..core.records import mapped, put
from ..core.staging import is_resident
from ..kernels.math import sums as scalar_sums
from ..kernels.records import Sums
from ..kernels.rows import Rows

_PIECES_AT_ONCE = 1 << 12  # on the CPU, so that Ctrl-C is heard


def means_of(sums: Sums) -> Tensor:
    """(items, d + 1), weighted."""
    return sums.shift + sums.gram[:, 0, 1:] / sums.gram[:, 0, :1]


def rebased(sums: Sums, shift: Tensor) -> Sums:
    """The same moments about another shift, (items, d + 1)."""
    moved, totals = torch.nn.functional.pad(sums.shift - shift, (1, 0))[:, None], sums.gram[:, :1]
    gram = scalar_sums.rebased(sums.gram, totals[:, :, :1], totals.mT, moved.mT, totals, moved)
    return sums._replace(
        shift=shift, gram=gram, squares=torch.maximum(sums.squares, gram.diagonal(0, 1, 2)[:, 1:])
    )


def retaken(sums: Sums, gram_of: Callable[[Tensor, Tensor], Tensor]) -> Sums:
    """The same sums about their means, from another pass over the rows. `gram_of` is as `Data.gram`."""
    centre = means_of(sums)
    gram = gram_of(centre, torch.diag_embed(torch.ones_like(sums.gram[:, 0])))
    return sums._replace(shift=centre, gram=gram, squares=gram.diagonal(0, 1, 2)[:, 1:].contiguous())


def _offsets(owners: Tensor, n_owners: int) -> Tensor:
    return torch.searchsorted(owners, torch.arange(n_owners + 1, device=owners.device))


def by_owner(values: Tensor, owners: Tensor, n_owners: int, how: str = "sum") -> Tensor:
    """Reduce the values of each owner's pieces, in order. `owners` is sorted, and names every owner."""
    return torch.segment_reduce(values, how, offsets=_offsets(owners, n_owners), unsafe=True)


def merged(pieces: Sums, owners: Tensor, n_owners: int) -> Sums:
    """`by_owner` for moments."""
    return kernels_for(owners.device).merge(
        mapped(Tensor.contiguous, pieces), n_owners, _offsets(owners, n_owners)
    )


def sums_bytes(rows: Rows) -> int:
    """The size of one item's `Sums`, or of its factor."""
    return 8 * (rows.n_features + 4) ** 2


def _sums_of_pieces(rows: Rows, device: torch.device, length: int) -> Sums:
    kernels, count = kernels_for(device), -(-rows.longest // length)
    is_whole = is_resident(rows, device) and (
        device.type == "cuda" or rows.n_items * count <= _PIECES_AT_ONCE
    )
    if is_whole and rows.starts is None and rows.problems is None:
        return kernels.merge(kernels.moments(rows._replace(cut=count, longest=length)), rows.n_items)
    pieces, owners = rows.split(length)
    if is_whole:  # cutting the pieces into chunks would wait for a GPU
        sums = kernels.moments(pieces)
    else:
        sums = map_items(pieces, device, lambda part, _: kernels.moments(part), item_bytes=sums_bytes(rows))
    return merged(sums, owners, rows.n_items)


def is_all_in_pieces(rows: Rows, device: torch.device, length: int) -> bool:
    return not is_resident(rows, device) or (rows.longest > length and rows.starts is None)


def split_off_long(rows: Rows, length: int) -> tuple[Rows, Tensor]:
    """Ragged rows with the items longer than `length` emptied, and the numbers of those items."""
    starts, stops = rows.ranges()
    long = stops - starts > length
    return rows._replace(stops=torch.where(long, starts, stops), longest=length), long.nonzero()[:, 0]


def sums_of(rows: Rows, device: torch.device) -> Sums:
    """The moments of each item, on the device of `rows`, which are resident or a single item."""
    kernels = kernels_for(device)
    length = kernels.piece_rows(rows)
    if is_all_in_pieces(rows, device, length):
        return _sums_of_pieces(rows, device, length)
    if rows.longest <= length:
        return kernels.moments(rows)
    short, long = split_off_long(rows, length)
    sums = kernels.moments(short)
    put(sums, long, _sums_of_pieces(rows.take(long), device, length))
    return sums
