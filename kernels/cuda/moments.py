"""Float64 moments of each item, in one pass over its rows."""

import triton.language as tl

from ..records import Sums
from ..rows import Rows
from . import plan
from .launch import WARP, gpu_of, launch
from .narrow_moments import narrow_moments
from .reader import reader_of
from .wide_moments import wide_moments
from .wider_moments import fill_by_products


def moments_between(rows: Rows, first: int, last: int) -> Sums:
    """The moments of items `first:last`."""
    device, reader, n_items, d = rows.device, reader_of(rows), last - first, rows.n_features
    sums, shape, gpu = Sums.empty(n_items, d, device), plan.shape_of(rows), gpu_of(device)
    if d <= plan.WIDEST_NARROW:
        _, lanes, unroll = plan.narrow(shape, gpu)
        n_programs = plan.ceil_div(n_items * lanes, WARP)
        launch(narrow_moments, n_programs, device, reader, sums, first, last, d, lanes, unroll)
        return sums
    if d <= plan.WIDEST_TILED:
        tiling = plan.wide(shape, gpu)
        arguments = reader, sums, first, plan.Tiling._make(map(tl.constexpr, tiling))
        launch(
            wide_moments,
            n_items * tiling.parts,
            device,
            *arguments,
            warps=tiling.warps,
            maxnreg=tiling.registers,
        )
    else:
        fill_by_products(rows, sums, first)
    return sums


def moments(rows: Rows) -> Sums:
    """The moments of each item, which has at most `piece_rows(rows)` rows."""
    return moments_between(rows, 0, rows.n_items)


def piece_rows(rows: Rows) -> int:
    """The longest item to give a kernel. Callers cut longer ones, so that the whole GPU has work."""
    return plan.piece_rows(plan.shape_of(rows), gpu_of(rows.device))
