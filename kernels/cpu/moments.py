"""Float64 moments of each item, in one pass over its rows."""

from typing import Any

import numpy as np

from ..records import Sums
from ..rows import Rows
from .gram import Ahead, SumsView, add_gram, finish, gram_pitch, mirror_all, places_of, sums_values
from .launch import inline, kernel, parallel_for, scratch
from .narrow_moments import fill_narrow_sums, is_narrow, is_packed
from .reader import (
    BLOCK,
    PITCH,
    TILE_ROWS,
    Reader,
    Span,
    locate,
    read_first_used,
    read_weighted_tile,
    reader_of,
)
from .shared_moments import has_shared_design, shared_design_of, subtract_gaps
from .simd import Pointer, address_of, advance, keep_loops, pointer
from .transpose import with_targets_in_rows

_SUMS_IN_CACHE = 1 << 18  # float64 values


@inline
def _prepare(reader: Reader, pitch: int, tile: Pointer) -> int:
    """Clear the tile's padding, where stray denormals would be slow. Returns the pace for `Ahead`."""
    keep_loops()
    width, n_blocks = reader.n_features + 2, 0
    for place in range(width * PITCH, pitch * PITCH):
        tile[place] = 0.0
    for j in range(0, width, BLOCK):
        n_blocks += 1 + max(0, width - j - BLOCK + 1) // 2
    row_bytes = address_of(advance(pointer(0, reader.x_like), reader.x_row))
    streaming = reader.x_column == 1 and reader.x_row <= 2 * reader.n_features and not reader.row_index
    return -(-16 * row_bytes // n_blocks) if streaming else 0


@inline
def _sum_tiles(reader: Reader, span: Span, sums: SumsView, slot: int, tile: Pointer, pace: int) -> None:
    keep_loops()
    width, n_obs = reader.n_features + 2, 0
    shift, gram = places_of(sums, slot, reader.n_features)
    read_first_used(reader, span, shift)
    for position in range(span.start, max(span.stop, span.start + 1), TILE_ROWS):
        count = min(TILE_ROWS, span.stop - position)
        n_obs += read_weighted_tile(reader, span, position, count, shift, tile)
        following = address_of(advance(span.x, (position + count) * reader.x_row))
        ahead = Ahead(pointer(following, np.int8(0)), pace)
        add_gram(tile, count, width, gram, sums.pitch, position == span.start, ahead)
    finish(reader, span, sums, slot, n_obs, tile)


@kernel
def _fill_sums(
    reader: Reader, first: int, last: int, sums: SumsView, origin: int, space: int, skips: bool
) -> None:
    """If it `skips`, only the items whose `n_obs` is negative."""
    keep_loops()
    tile = pointer(space, 0.0)
    pace = _prepare(reader, sums.pitch, tile)
    for item in range(first, last):
        if not skips or pointer(sums.n_obs, 0)[item - origin] < 0:
            _sum_tiles(reader, locate(reader, item), sums, item - origin, tile, pace)


class Summer:
    """Takes the moments of runs of items, on any thread, by the quickest kernel that suits the rows."""

    def __init__(self, rows: Rows) -> None:
        self._reader, self._narrow = reader_of(rows), is_narrow(rows)
        is_shared = not self._narrow and has_shared_design(rows, self._reader)
        self._design = shared_design_of(rows, self._reader) if is_shared else None
        self.work_values = gram_pitch(rows.n_features) * PITCH
        if self._design is not None:
            self.work_values += self._design.work_values

    def fill(self, sums: SumsView, origin: int, first: int, last: int, work: int) -> None:
        """Sum items `first:last` in `work_values` of scratch. The first slot of `sums` is item `origin`."""
        for reader, start, stop in with_targets_in_rows(self._reader, first, last):
            if self._narrow and is_packed(reader):
                fill_narrow_sums(reader, start, stop, sums, origin, work)
            elif self._design is None or reader.y_row != 1:
                _fill_sums(reader, start, stop, sums, origin, work, False)
            elif subtract_gaps(reader, start, stop, sums, origin, work, self._design):
                _fill_sums(reader, start, stop, sums, origin, work, True)


def plain_summer(rows: Rows, reader: Reader) -> tuple[Any, tuple[Any, ...]]:
    """A kernel that needs no preparing, and its arguments after those of `fill_narrow_sums`."""
    return (fill_narrow_sums, ()) if is_narrow(rows) and is_packed(reader) else (_fill_sums, (False,))


def moments_cost(rows: Rows) -> float:
    width = rows.n_features + 2
    return 100 + rows.longest * width * (1 + width / 14)


def moments(rows: Rows) -> Sums:
    """The moments of each item, which has at most `piece_rows(rows)` rows."""
    n_items, width, pitch = rows.n_items, rows.n_features + 2, gram_pitch(rows.n_features)
    sums, summer = Sums.empty(n_items, rows.n_features, rows.device), Summer(rows)
    work_values = -(-summer.work_values // 8) * 8

    def task(first: int, last: int) -> None:
        work = scratch(work_values + (last - first) * pitch * pitch)
        view = SumsView.of(Sums._make(field[first:] for field in sums))
        padded = work.address + 8 * work_values
        summer.fill(view._replace(gram=padded, pitch=pitch), first, first, last, work.address)
        mirror_all(padded, pitch, last - first, width, view.gram)

    parallel_for(task, n_items, moments_cost(rows), items_in_cache(rows.n_features))
    return sums


def items_in_cache(n_features: int) -> int:
    return max(1, _SUMS_IN_CACHE // sums_values(n_features) // 8) * 8


def piece_rows(rows: Rows) -> int:
    """The longest item to give a kernel. Callers cut longer ones, so that every core has work."""
    return 1 << 15 if rows.n_features <= 32 else max(1 << 13, 64 * rows.n_features)
