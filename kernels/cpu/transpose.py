"""Targets stored time first, turned so that each item's rows are consecutive.

Read where they lie, every value would cost a cache line, and at a stride that is a power of two
those lines would evict each other before the neighbouring items could use them.
"""

from collections.abc import Iterator

import numpy as np

from .launch import kernel
from .reader import BLOCK, Reader, locate
from .simd import address_of, advance, keep_loops, load_transposed, pointer, prefetch, splat, store

_SIDE = 16  # items: a cache line of float32
_VALUES_AT_ONCE = 1 << 18


@kernel
def _transpose(reader: Reader, first: int, last: int, out: int) -> None:
    keep_loops()
    like, n_rows, stride = splat(reader.y_like, BLOCK), reader.n_rows, reader.y_row
    item = first
    while item < last:
        y, target = locate(reader, item).y, advance(pointer(out, reader.y_like), (item - first) * n_rows)
        side = 1
        while side < min(_SIDE, last - item) and address_of(locate(reader, item + side).y) == address_of(
            advance(y, side)
        ):
            side += 1
        side = side - side % BLOCK if side >= BLOCK else 1
        whole = n_rows - n_rows % BLOCK if side > 1 else 0
        for row in range(0, whole, BLOCK):
            for ahead in range(row + 4 * BLOCK, row + 5 * BLOCK):
                prefetch(
                    y,
                    (ahead if ahead < n_rows else ahead - n_rows) * stride
                    + _SIDE * (1 + (ahead >= n_rows))
                    - 1,
                )
            for k in range(0, side, BLOCK):
                a, b, c, d = load_transposed(y, row * stride + k, stride, like)
                store(target, k * n_rows + row, a)
                store(target, (k + 1) * n_rows + row, b)
                store(target, (k + 2) * n_rows + row, c)
                store(target, (k + 3) * n_rows + row, d)
        for k in range(side):
            for row in range(whole, n_rows):
                target[k * n_rows + row] = y[row * stride + k]
        item += side


def with_targets_in_rows(reader: Reader, first: int, last: int) -> Iterator[tuple[Reader, int, int]]:
    """Readers for runs of the items `first:last`. Each is good until the next is asked for."""
    step = _VALUES_AT_ONCE // max(1, reader.n_rows) // _SIDE * _SIDE
    if reader.y_row < _SIDE or reader.starts or not step or reader.levels[0, 2] != 1:
        yield reader, first, last
        return
    copy = np.empty(min(step, last - first) * reader.n_rows, reader.y_like.dtype)
    place = copy.ctypes.data
    for start in range(first, last, step):
        stop = min(start + step, last)
        _transpose(reader, start, stop, place)
        yield (
            reader._replace(y=place - start * reader.n_rows * copy.itemsize, y_row=1, y_by_item=True),
            start,
            stop,
        )
