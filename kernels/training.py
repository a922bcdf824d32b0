"""What the iterative kernels take and give.

They work in *training units*: the user's own, or those of the centred and scaled data. Parameters are
always the intercept, zero if there is none, then the coefficients. A *run* is one item at one of K rates.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

LONGEST = 2_000_000_000  # rows in one item of SGD, whose row order is int32

# What a history holds.
NO_HISTORY, EPOCH_HISTORY, FULL_HISTORY, STEP_HISTORY = range(4)

# The state of a run: it goes on, it has moved by no more than `tol`, or it stopped for another reason.
RUNNING, SETTLED, ENDED = range(3)

# The columns of `terms`, which has a row for each item. `math/rate.py` explains those of the automatic rate.
WEIGHT_SCALE = 0  # brings the mean weight of the used rows to 1
PENALTY = 1  # the ridge over the total weight, in the user's units
LOSS_UNIT = 2  # turns a loss into the user's units
LIMIT = 3  # the most epochs
OPTIMUM = 4  # the lowest loss
GOAL = 5  # a loss at which to stop
CURVATURE = 6  # at least the largest eigenvalue of the loss's Hessian
BATCH_VARIANCE = 7  # the variance of a minibatch's gradient over that of one row's
DIVISOR = 8  # of a minibatch's summed gradient, under the automatic rate
POLYAK_UNTIL = 9  # the epoch at which Polyak's step size ends, or 0
BEST_STATUS = 10  # what the columns allow at best
FIRST_LOSS = 11  # this and the next are penalised sums of squares, in the user's units
ALLOWANCE = 12  # how far above the optimum is close
LEVEL = 13  # the size of the terms that the optimum's intercept balances
OFF_CENTRE = 14  # 1 if the moments were taken too far from the mean
N_TERMS = 15

# The entries of `StageJob.numbers`. The K rates follow them.
EPS, FEWEST_ROWS, TOL, MOST_EPOCHS, ROW_BUDGET, BATCH_SIZE, MOMENTUM = range(7)
N_NUMBERS = 7

# The entries of `StageJob.flags`: some item's moments or optimum need more digits, and some run goes on.
DOUBTFUL, UNFINISHED = range(2)

# The stages that `each_item` runs. They are the functions of these names in `math/`.
PREPARE, UNSCALE, FINISH, MEAN_LOSS = range(4)


class SgdOptions(NamedTuple):
    """What stays the same through a fit by SGD."""

    dtype: torch.dtype  # of the arithmetic
    intercept: bool
    batch_size: int
    momentum: float
    history: int
    rates: Tensor  # (K,) float64; unused under the automatic rate
    tol: float | None
    watches: bool  # whether to take the loss before each epoch, for GOAL or the automatic rate
    scaling: Tensor | None = None  # (items, 2, d + 1), a centre and a scale: units are (row - centre) * scale
    terms: Tensor | None = None  # (items, N_TERMS); the plain textbook loop needs none
    n_problems: int = 0  # in the whole call, so that a chunk of it can keep the same order of summation


class Progress(NamedTuple):
    """The state of training, which kernels update in place. Tensors are contiguous, so K = 1 needs no axis.

    The stage PREPARE fills them. SGD without `terms` needs no such stage: it starts from zeros at epoch 0.
    """

    params: Tensor  # (items, K, d + 1) float64
    n_iter: Tensor  # (items, K) int64
    state: Tensor  # (items, K) int8
    rate: Tensor  # (items, K) float64; under SGD's automatic rate, the last safe one
    velocity: Tensor | None = None  # like `params`, with momentum


class EpochRange(NamedTuple):
    """One launch: epochs or iterations `first:last` of the RUNNING runs of some items."""

    items: Tensor | None  # (chosen,) int64, or None for all. Ragged items come longest first.
    first: int
    last: int
    history: Tensor | None  # (chosen, K, entries), filled from the left for as long as a run goes on


class EpochTables(NamedTuple):
    """What changes from one epoch of a range to the next."""

    multipliers: Tensor  # (epochs,) float64, of the rate
    noise_ratios: Tensor | None  # (epochs,) float64, under the automatic rate alone
    order: Tensor | None  # (epochs or 1, places) int32 from `row_order`; None keeps the input's order
    order_starts: Tensor | None  # (chosen,) int64: where each ragged item's order starts


# The columns of `loss_sums`. The sums of w * r * (1, x) follow them.
N_OBS, POISONED, WEIGHT, RSS, MEAN, TSS = range(6)
N_TOTALS = 6
N_COUNTS = 3  # `variances` starts with so many of them


class StageJob(NamedTuple):
    """The tensors that a stage of `each_item` reads and writes: contiguous, and float64 unless marked.

    One that is None reads as zeros, and what is written to it is dropped.
    """

    numbers: Any = None
    flags: Any = None  # int32, in host memory
    items: Any = None  # int64: those to visit, or None for all
    starts: Any = None  # int64, as in `Rows`
    stops: Any = None
    ridge: Any = None  # (items,)
    eps: Any = None  # (d + 1,), in place of the number EPS
    init: Any = None  # (items, d + 1), in the user's units
    # From `Sums`, and from the `Solution` of those.
    shift: Any = None
    gram: Any = None
    squares: Any = None
    n_obs: Any = None
    poisoned: Any = None
    best: Any = None
    best_status: Any = None
    best_rank: Any = None
    best_norm: Any = None
    has_constant: Any = None
    # In their place, from `variances` for each item, or from `loss_sums` for each item or run.
    totals: Any = None
    first_totals: Any = None  # from `loss_sums` at the start
    # What PREPARE finds.
    scaling: Any = None  # as in `SgdOptions`, like the next
    terms: Any = None
    forms: Any = None  # (items, d + 2, d + 2): the loss is `v' forms v / 2`, with v = (params, -1)
    powers: Any = None  # (items, d + 1, d + 1) of scratch, or else `power_norm`
    power_norm: Any = None  # (items,): see `curvature_of`
    scaled_best: Any = None  # (items, d + 1): `best` in training units
    tols: Any = None  # (items, K)
    # From `Progress`.
    params: Any = None
    n_iter: Any = None
    state: Any = None
    rate: Any = None
    velocity: Any = None
    # The results of each run, in the user's units. MEAN_LOSS gives its gradient in the first two.
    answer: Any = None  # (items, K, lead + d)
    answer32: Any = None  # the same in float32
    status: Any = None  # int8
    n_used: Any = None  # int64
    rank: Any = None  # int32
    residual_norm: Any = None
    r2: Any = None
    loss_sums: Any = None  # (items, K, 3), as in `Training`
    losses: Any = None  # the history of a range that starts at 0, or MEAN_LOSS's loss
    losses32: Any = None  # the same in float32


class Sizes(NamedTuple):
    n_slots: Any  # the items to visit
    n_features: Any
    lead: Any  # 1 if `StageJob.answer` starts with an intercept, else 0
    n_rates: Any = 1
    n_totals: Any = 0  # columns of `StageJob.totals`
    n_rows: Any = 0  # of dense items
    n_entries: Any = 0  # in each run's history
    epoch_entries: Any = 0  # of those, for each epoch or iteration


class Policy(NamedTuple):
    """What the stages are to do."""

    intercept: bool = False
    standardize: bool = False
    has_moments: bool = False
    has_forms: bool = False
    has_init: bool = False
    weighted: bool = False
    automatic: bool = False  # the rate
    full_batch: bool = False  # `fit_gd`
    shuffled: bool = False
    polyak: bool = False  # whether an item that is one minibatch may take Polyak's step size
    until_close: bool = False  # SGD stops at GOAL, and descent chooses its own `tol`
    must_converge: bool = False
    must_settle: bool = False
    doubts: bool = False  # whether PREPARE may raise DOUBTFUL
