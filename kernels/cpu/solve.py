"""Moments and factorisation together, with the sums passing through the cache alone."""

from collections.abc import Callable

from ..records import CPU, Rule, RuleView, Solution
from ..rows import Rows
from .factor import factor_cost, factor_values, fill_solution, lanes_for
from .gram import SumsView, gram_pitch, sums_at, sums_values
from .launch import addresses, is_small, parallel_for, scratch
from .moments import Summer, items_in_cache, moments_cost, piece_rows, plain_summer
from .reader import PITCH, layout_of, reader_of

ABSENT = 0


def _work_values(*needs: int) -> int:
    return -(-max(needs) // 8) * 8


def through_cache(
    rows: Rows, finish: Callable[[SumsView, int, int, int], None], n_values: int, cost: float
) -> None:
    """Call `finish(sums, first, last, scratch)` on runs of items. It takes `n_values`, and `cost` each."""
    d, summer = rows.n_features, Summer(rows)
    work_values = _work_values(summer.work_values, n_values)

    def task(first: int, last: int) -> None:
        space = scratch(work_values + (last - first) * sums_values(d))
        sums = sums_at(space.address + 8 * work_values, last - first, d)
        summer.fill(sums, first, first, last, space.address)
        finish(sums, first, last, space.address)

    parallel_for(task, rows.n_items, moments_cost(rows) + cost, items_in_cache(d))


def solve(rows: Rows, rule: Rule) -> Solution:
    """The same as `factor(moments(rows), rule)`."""
    d = rows.n_features
    solution = Solution.empty((rows.n_items,), d, rule, CPU)
    operands = d, addresses(RuleView.of(rule, CPU)), addresses(solution)

    def finish(sums: SumsView, first: int, last: int, space: int) -> None:
        fill_solution(sums, first, first, last, *operands, space, lanes_for(d))

    through_cache(rows, finish, factor_values(d), factor_cost(d))
    return solution


def prepared(rows: Rows, rule: Rule, out: Solution) -> Callable[..., None] | None:
    """`solve` for other tensors that are laid out like these, if the job is small enough for that to matter.

    The result takes the addresses of x, y, the weights and the ridge, then those of a solution's fields,
    with `ABSENT` for None. It keeps none of the tensors.
    """
    n_items, d, reader = rows.n_items, rows.n_features, reader_of(rows)
    if rows.longest > piece_rows(rows) or not is_small(n_items, moments_cost(rows) + factor_cost(d)):
        return None
    work_values, lanes = _work_values(gram_pitch(d) * PITCH, factor_values(d)), lanes_for(d)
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
