"""What the rules that work on one item at a time may call, besides `primitives`.

The item's scalars are the same in every lane, and branches and loops depend on them alone. A *row* is one
float64 for each lane: a vector of the CPU, or a tensor across a GPU's threads.
"""

from typing import Any, NamedTuple

row: Any = None  # (source, place, lanes): consecutive entries
row_part: Any = None  # (source, place, lanes, count): the first `count` of those, then zeros
set_row: Any = None  # (target, place, lanes, value)
entry: Any = None  # (source, place): a scalar
set_entry: Any = None  # (target, place, value): which all the lanes can read at once
lane_sum: Any = None  # (row)
lane_max: Any = None  # (row): of numbers
choose: Any = None  # (condition, scalar, scalar)
root: Any = None  # (scalar): its square root
whole: Any = None  # (scalar): as an integer
sync: Any = None  # (): lets each lane read the rows that the others have set


class Work(NamedTuple):
    """One item's working memory, in runs of `pitch` entries."""

    space: Any
    lanes: Any  # the number of each, from 0
    step: Any  # how many there are
    d: Any
    pitch: Any  # a multiple of `step`
    zero: Any  # a float64 scalar
