"""What the rules with loops and branches may call, besides `primitives`.

A *row* is one float64 for each lane: a vector of the CPU, or a tensor across a GPU's threads. `where` and
`sqrt` take scalars too. A rule that has one item in all the lanes keeps its rows in a `Work`, and branches on
the item's scalars. One that has another system in each lane keeps them in *matrices*, and branches on
`any_lane`.
"""

from typing import Any, NamedTuple

row: Any = None  # (source, place, lanes): consecutive entries
row_part: Any = None  # (source, place, lanes, count): the first `count` of those, then zeros
set_row: Any = None  # (target, place, lanes, value)
entry: Any = None  # (source, place): from the source of each lane's item
set_entry: Any = None  # (target, place, value): which all the item's lanes can read at once
lane_sum: Any = None  # (row): over an item's lanes
lane_max: Any = None  # (row): likewise, of numbers
any_lane: Any = None  # (mask): whether it holds anywhere, for any item
whole: Any = None  # (scalar): as an integer
sync: Any = None  # (): lets each lane read what the others have set

# A matrix is a packed lower triangle, and a vector is its row 0, of any length. It lies in memory, or in a
# GPU's registers. For the latter an index must come from `steps`, and never be assigned to a name.
Matrix = Any
matrix: Any = None  # (space, start, count): so many elements of working memory, not yet set
element: Any = None  # (matrix, i, j)
with_element: Any = None  # (matrix, i, j, value): the matrix to use from then on
steps: Any = None  # `range`, unrolled for registers


class Work(NamedTuple):
    """One item's working memory, in runs of `pitch` entries."""

    space: Any
    lanes: Any  # the number of each, from 0
    step: Any  # how many there are
    d: Any
    pitch: Any  # a multiple of `step`
    zero: Any  # a float64 scalar


class Item(NamedTuple):
    """What `reweighted` steps on: one item, or in a GPU's registers a few."""

    length: Any  # its rows, with those of a ridge; of a few items, the most
    tile_rows: Any  # that a pass takes at a time
    zero: Any  # float64, for each item
    blank: Any  # a row of zeros
    is_live: Any  # whether least squares solved it
    first_slope: Any  # 1 with an intercept
    ridge: Any
    basis: Any  # a source for `entry`: the root of the least-squares fit
    # The rest is for `reweighting` and its like alone.
    n_rows: Any
    source: Any  # the back end's own
    work: Any  # for the rows, or None
    small: Any  # for the equations
    scales: Any  # as in `prepared_row`
