"""What the rolling kernels take and give.

A *triangle* stands for a set of weighted rows: their mean, and the factor R' D R of their centred
moments, built by root-free Givens rotations (Gentleman, 1973). Rows and other triangles can be added
to it, with the accuracy of a QR factorisation. Nothing is ever taken out.

With K = d + 1 columns, x and then y, a triangle is `triangle_size(d)` float64 entries:

    N_OBS, FLAW, WEIGHT    the rows used, the worst flaw among them, and their total weight
    DECAYS, DECAY_SQUARES  the sums of the used rows' decay factors, and of their squares in SQUARES_UNIT
    MEAN + k               the mean of column k
    MEAN + K + k           what rounding took from that mean, so that timestamps keep their digits
    MEAN + 2 K onwards     R by rows, without its zeros, and with the pivots D in place of its ones

Each series is cut into *runs* of at most `Window.run_rows` rows, such that every window that ends in a run
holds its first row. Such a window has three parts, and is their sum:

    head                   core: whole runs            the run so far
    scanned backwards      merged beforehand           scanned forwards

`scan` adds up moments in that way, and solves them as `fit` does. `roll` does it with triangles, which takes
several times as long, for the windows whose moments lose digits.
"""

from typing import Any, NamedTuple

from torch import Tensor

from .rows import Rows
from .rules import SMALLEST_SQUARES

N_OBS, FLAW, WEIGHT, DECAYS, DECAY_SQUARES, MEAN = range(6)
SQUARES_UNIT = 2.0**600  # stands for 1, so that the squares vanish no sooner than the weights

TINY = 1.0  # a flaw: a value whose square may vanish
POISON = 2.0  # a worse one: see `Rows`

SMALLEST_PIVOT = SMALLEST_SQUARES * 2.0**-200  # anything less has faded away, and nothing divides by it
GROUP_SHIFT = 32  # a row's place is `group << GROUP_SHIFT`, plus its position in that group
LONGEST_SCANNED = 256  # rows in a run
COUNTLESS = 1 << 62  # stands for the rows of sums that are not finite, so that they call for repair
SMALLEST_DECAYS = 2.0**-900  # a smaller sum of squared decay factors has lost terms
ENDLESS = 1 << 60  # the length of an expanding window


def triangle_size(n_features: int) -> int:
    columns = n_features + 1
    return MEAN + 2 * columns + columns * (columns + 1) // 2


class Window(NamedTuple):
    """Which rows a fit covers, and how they are divided up. With a `Calendar`, the counts are the largest."""

    length: int
    rate: float  # a row's weight is multiplied by exp(-rate * age)
    warm_up: int  # this many rows at the start of a series have no fit
    run_rows: int
    core_runs: int
    head_rows: int  # of a run's first window

    @staticmethod
    def of_rows(length: int, rate: float, warm_up: int, run_rows: int) -> "Window":
        """`run_rows` is at most `length`."""
        core_runs = length // run_rows - 1
        head_rows = 0 if length == ENDLESS else length - 1 - core_runs * run_rows
        return Window(length, rate, warm_up, run_rows, core_runs, head_rows)


class Calendar(NamedTuple):
    """Windows or ages in time, as int64 tensors. Without one, they count rows, and runs have one length."""

    times: Any  # for each row of each series in order, which series with the same times may share
    reach: Any  # likewise: how many earlier rows its window holds
    firsts: Any  # (runs,), like the rest: the place of its first row in those two
    ends: Any  # the time of its last row
    earlier: Any  # the runs of its series that come before it
    core_runs: Any
    core_rows: Any


class Runs(NamedTuple):
    """The runs of each series in order, one series after another."""

    rows: Rows  # one item a run
    depth: Tensor | None  # (runs,) int64: the rows of its series that come before each. None if `rows.cut`.
    calendar: Calendar | None = None


class Extras(NamedTuple):
    """What a rolling fit keeps for each row besides its `Solution`. Both are contiguous and shaped like y."""

    left_out: Tensor  # bool: whether the row itself is unused
    n_effective: Tensor | None = None  # under decay: the rows of equal weight that would tell as much
    decay_sum: Tensor | None = None  # under decay: of the used rows' factors
