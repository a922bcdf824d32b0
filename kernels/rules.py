"""Status codes and the thresholds of the rank rule. docs/accuracy.md states the rule."""

from enum import IntEnum


class Status(IntEnum):
    """What became of one problem. `Fit.status` holds one code for each, in the batch's shape.

    >>> import gpureg
    >>> gpureg.Status(gpureg.fit([4, 4, 4], [2, 3, 7]).status).name
    'RANK_DEFICIENT'
    """

    OK = 0
    RANK_DEFICIENT = 1
    TOO_FEW_ROWS = 2
    NONFINITE = 3
    ILL_CONDITIONED = 4
    NOT_CONVERGED = 5
    DIVERGED = 6
    SEPARATED = 7


# The codes as plain numbers, for kernels.
OK, RANK_DEFICIENT, TOO_FEW_ROWS, NONFINITE, ILL_CONDITIONED, NOT_CONVERGED, DIVERGED, SEPARATED = map(
    int, Status
)
INEXACT = 8  # kernels add this to the status of a fit that lacks only the digits of its rss

MAX_FEATURES = 2048

# Shares of a column's centred sum of squares, or of a pivot's error scale N.
ARITHMETIC_NOISE = 2.0**-98  # what float64 arithmetic leaves of a column that others explain
PIVOT_RESOLUTION = 2.0**-36  # a smaller pivot cannot be told from this one without repair
PIVOT_USABLE = 2.0**-26  # a smaller pivot has lost half its digits, and eliminates nothing
PIVOT_ACCURATE_FLOAT64 = 2.0**-12
RSS_MEASURABLE = 2.0**-56  # a smaller sum of residuals may be mostly the coefficients' own error
RSS_USABLE = 2.0**-38  # a smaller rss has under four digits left
RSS_ACCURATE_FLOAT32 = 2.0**-30
RSS_ACCURATE_FLOAT64 = 2.0**-22
RSS_ACCURATE_FLOAT64_COV = 2.0**-18
CONSTANT_LEFT = 2.0**-44  # features that leave no more than this of the constant column span it
CONSTANT_DOUBTED = 2.0**-36  # the same for a sum of shares, which confirms it once columns are dropped

FLOAT32_EPS = 2.0**-23
FLOAT64_EPS = 2.0**-52
ARITHMETIC_EPS = ARITHMETIC_NOISE**0.5

WIDEST_NARROW = 8  # features whose moments fit the registers of one thread of a GPU
WIDEST_ROTATED, LONGEST_ROTATED = 8, 1024  # features and rows, up to which repair is by Givens rotations

FULL_LEVERAGE = 1 - 2.0**-36  # above this a row's residual is rounding, and HC2 and HC3 are 0 / 0

# Sums of squares outside this range may have overflowed or vanished on the way.
SMALLEST_SQUARES = 2.0**-700
LARGEST_SQUARES = 2.0**700
