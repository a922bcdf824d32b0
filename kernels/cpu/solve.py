"""Moments and factorisation together, with the sums passing through the cache alone."""

from collections.abc import Callable

from ..records import CPU, Rule, RuleView, Solution
from ..rows import Rows
from .factor import factor_cost, factor_values, fill_solution, lanes_for
from .gram import gram_pitch, sums_at, sums_values
from .launch import addresses, is_small, parallel_for, scratch
from .moments import Summer, moments_cost, piece_rows, plain_summer
from .reader import PITCH, layout_of, reader_of

ABSENT = 0

_SUMS_IN_CACHE = 1 << 18  # float64 values


def _work_values(summer_values: int, n_features: int) -> int:
    return -(-max(summer_values, factor_values(n_features)) // 8) * 8


def solve(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor(moments(rows), rule)`."""
    n_items, d, summer = rows.n_items, rows.n_features, Summer(rows)
    solution, work_values = Solution.empty((n_items,), d, rule, CPU), _work_values(summer.work_values, d)
    operands = d, addresses(RuleView.of(rule, CPU)), addresses(solution)

    def task(first: int, last: int) -> None:
        space = scratch(work_values + (last - first) * sums_values(d))
        sums = sums_at(space.address + 8 * work_values, last - first, d)
        summer.fill(sums, first, first, last, space.address)
        fill_solution(sums, first, first, last, *operands, space.address, lanes_for(d))

    parallel_for(
        task, n_items, moments_cost(rows) + factor_cost(d), max(1, _SUMS_IN_CACHE // sums_values(d) // 8) * 8
    )
    return solution


def prepared(rows: Rows, rule: Rule, out: Solution) -> Callable[..., None] | None:
    """`solve` for other tensors that are laid out like these, if the job is small enough for that to matter.

    The result takes the addresses of x, y, the weights and the ridge, then those of a solution's fields,
    with `ABSENT` for None. It keeps none of the tensors.
    """
    n_items, d, reader = rows.n_items, rows.n_features, reader_of(rows)
    if rows.longest > piece_rows(rows) or not is_small(n_items, moments_cost(rows) + factor_cost(d)):
        return None
    work_values, lanes = _work_values(gram_pitch(d) * PITCH, d), lanes_for(d)
    n_values, layout = work_values + n_items * sums_values(d), layout_of(reader)
    view, (summer, extra) = addresses(RuleView.of(rule, CPU)), plain_summer(rows, reader)
    shift, gram, squares, n_obs, poisoned, pitch = like = sums_at(8 * work_values, n_items, d)
    add_up = summer.entry(reader, 0, 0, like, 0, 0, *extra)
    factorise = fill_solution.entry(like, 0, 0, 0, d, view, addresses(out), 0, lanes)

    def run(sources: tuple[int, ...], ridge: int, fields: tuple[int, ...]) -> None:
        space = scratch(n_values)
        work = space.address
        sums = work + shift, work + gram, work + squares, work + n_obs, work + poisoned, pitch
        add_up(sources + layout, 0, n_items, sums, 0, work, *extra)
        factorise(sums, 0, 0, n_items, d, view.readdressed(ridge, CPU), fields, work, lanes)

    return run
