"""Moments and factorisation together, with the sums passing through the cache alone."""

from ..records import Rule, Solution
from ..rows import Rows
from .factor import Factoriser
from .launch import spread
from .moments import SumsView, fill_sums, gram_pitch, moments_cost, padded_sums
from .reader import reader_of

_SUMS_IN_CACHE = 1 << 17  # float64 values


def solve(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor(moments(rows), rule)`."""
    reader, factoriser = reader_of(rows), Factoriser(rows.n_items, rows.n_features, rule)

    def task(first: int, last: int) -> None:
        sums = padded_sums(last - first, rows.n_features)
        view = SumsView.of(sums)
        fill_sums(reader, first, last, view, first)
        factoriser.fill(view, first, first, last)

    most = max(1, _SUMS_IN_CACHE // gram_pitch(rows.n_features) ** 2 // 8) * 8
    spread(task, rows.n_items, moments_cost(rows) + factoriser.item_cost, most)
    return factoriser.solution
