"""Moments and factorisation together, with the sums passing through the cache alone."""

from ..records import Rule, Solution
from ..rows import Rows
from .factor import Factoriser
from .gram import sums_at, sums_values
from .launch import scratch, spread
from .moments import Summer, moments_cost

_SUMS_IN_CACHE = 1 << 18  # float64 values


def solve(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor(moments(rows), rule)`."""
    n_items, n_features = rows.n_items, rows.n_features
    summer, factoriser = Summer(rows), Factoriser(n_items, n_features, rule)
    item_values = sums_values(n_features)
    work_values = -(-max(summer.work_values, factoriser.work_values) // 8) * 8

    def task(first: int, last: int) -> None:
        space = scratch(work_values + (last - first) * item_values)
        sums = sums_at(space.address + 8 * work_values, last - first, n_features)
        summer.fill(sums, first, first, last, space.address)
        factoriser.fill(sums, first, first, last, space.address)

    most = max(1, _SUMS_IN_CACHE // item_values // 8) * 8
    spread(task, n_items, moments_cost(rows) + factoriser.item_cost, most)
    return factoriser.solution
