"""Adding up the moments of pieces of rows."""

import numpy as np
from torch import Tensor

from ..records import CPU, Sums
from .launch import address, addresses, inline, kernel, parallel_for
from .rules import SUMS
from .simd import Pointer, Vector, advance, keep_loops, lane, load_part, pointer, shifted_up, splat, where

_LANES = 8


@inline
def _places(pieces: Sums, piece: int, width: int) -> tuple[Pointer, Pointer]:
    """A piece's shift, numbered like the gram's columns, and its gram."""
    shift = advance(pointer(pieces.shift, 0.0), piece * (width - 1) - 1)
    return shift, advance(pointer(pieces.gram, 0.0), piece * width * width)


@inline
def _after_zero(shift: Pointer, width: int) -> Vector:
    """The constant has no shift, and no memory for one."""
    return shifted_up(load_part(shift, 1, splat(0.0, _LANES), width - 1))


@kernel
def _merge(first: int, last: int, pieces: Sums, offsets: int, count: int, width: int, out: Sums) -> None:
    """One task for each row of each owner's gram."""
    keep_loops()
    n_obs, zero = pointer(pieces.n_obs, 0), splat(0.0, _LANES)
    for task in range(first, last):
        owner, i = task // width, task % width
        start = pointer(offsets, 0)[owner] if offsets else owner * count
        stop = pointer(offsets, 0)[owner + 1] if offsets else start + count
        leader = start
        while leader < stop - 1 and not n_obs[leader]:
            leader += 1
        shift, row = _places(pieces, leader, width)[0], advance(pointer(out.gram, 0.0), task * width)
        for left in range(0, width, _LANES):
            total, rest = zero, width - left
            base = load_part(shift, left, zero, rest) if left else _after_zero(shift, rest)
            for piece in range(start, stop):
                own, gram = _places(pieces, piece, width)
                moved = own[i] - shift[i] if i and n_obs[piece] else 0.0
                apart = (load_part(own, left, zero, rest) if left else _after_zero(own, rest)) - base
                entries, totals = (
                    load_part(gram, i * width + left, zero, rest),
                    load_part(gram, left, zero, rest),
                )
                total += SUMS.rebased(
                    entries,
                    zero + gram[0],
                    zero + gram[i],
                    zero + moved,
                    totals,
                    where(n_obs[piece] != 0, apart, zero),
                )
            for k in range(min(_LANES, rest)):
                row[left + k] = lane(total, k)
        squares, total_rows, poisoned = 0.0, 0, 0
        for piece in range(start, stop):
            own, gram = _places(pieces, piece, width)
            if i:
                moved = own[i] - shift[i] if n_obs[piece] else 0.0
                entry = SUMS.rebased(gram[i * (width + 1)], gram[0], gram[i], moved, gram[i], moved)
                squares += max(entry, pointer(pieces.squares, 0.0)[piece * (width - 1) + i - 1])
            total_rows, poisoned = (
                total_rows + n_obs[piece],
                poisoned | pointer(pieces.poisoned, np.int8(0))[piece],
            )
        if i:
            pointer(out.shift, 0.0)[owner * (width - 1) + i - 1] = shift[i]
            pointer(out.squares, 0.0)[owner * (width - 1) + i - 1] = squares
        else:
            pointer(out.n_obs, 0)[owner], pointer(out.poisoned, np.int8(0))[owner] = total_rows, poisoned


def merge(pieces: Sums, n_owners: int, offsets: Tensor | None = None) -> Sums:
    """Add up each owner's pieces in order, about the shift of its first piece that has rows.

    Owner k has the pieces `offsets[k]:offsets[k + 1]`, at least one; by default all have equally many.
    """
    (n_pieces, width), count = pieces.gram.shape[:2], len(pieces.n_obs) // max(1, n_owners)
    out = Sums.empty(n_owners, width - 2, CPU)
    operands = addresses(pieces), address(offsets), count, width, addresses(out)
    parallel_for(
        lambda first, last: _merge(first, last, *operands),
        n_owners * width,
        8 * width * n_pieces / max(1, n_owners),
    )
    return out
