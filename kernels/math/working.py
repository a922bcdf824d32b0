"""Reading and writing the runs of a `Work`."""

from .lanes import Work, entry, row, set_row
from .primitives import Real


def get(work: Work, run: int, first: int) -> Real:
    return row(work.space, run * work.pitch + first, work.lanes)


def put(work: Work, run: int, first: int, value: Real) -> None:
    set_row(work.space, run * work.pitch + first, work.lanes, value)


def get_one(work: Work, run: int, k: int) -> Real:
    return entry(work.space, run * work.pitch + k)
