"""From checked problems to the numbers of an exact fit."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..algebra.covariance import covariance_root, robust_meat
from ..algebra.solver import solve
from ..algebra.sums import sums_bytes
from ..algebra.whitening import shortest_map
from ..core.parts import map_items, moved, taken
from ..inputs.problems import Problems
from ..kernels.records import Rule, Solution
from ..kernels.rows import Rows
from ..kernels.rules import Status
from ..results.fit import Values


class Method(NamedTuple):
    """The options that only `fit` has."""

    cov: str | None
    lags: int | None
    shortest: bool
    repair: bool


class Solved(NamedTuple):
    """The leading fields of `Values`, then the factor of `Solution` if the backward pass wants it."""

    params: Tensor
    status: Tensor
    n_obs: Tensor
    rss: Tensor
    r2: Tensor
    rank: Tensor
    cov_root: Tensor | None
    cov_meat: Tensor | None
    centre: Tensor | None = None
    basis: Tensor | None = None
    pivots: Tensor | None = None

    def values(self) -> Values:
        return Values(*self[:8])


def solve_part(problems: Problems, method: Method, rows: Rows, items: slice, keep_factor: bool) -> Solution:
    """The solution of some `items` of `problems`, whose `rows` are resident or too large to be."""
    rule = problems.rule if method.repair else problems.rule._replace(repairing=False)
    if method.cov is not None or method.shortest or keep_factor:
        min_obs = rule.min_obs or int(method.shortest)
        rule = rule._replace(cov=method.cov is not None, keep_factor=True, min_obs=min_obs)
    if rule.ridge is not None:
        rule = moved(rule.take(items), rows.device)
    return solve(rows, rule, problems.device, repairing=method.repair)


def solve_problems(problems: Problems, method: Method, keep_factor: bool = False) -> Solved:
    cov, lags, shortest, repair = method

    def job(rows: Rows, items: slice) -> Solved:
        solution = solve_part(problems, method, rows, items, keep_factor)
        values = values_of(solution, problems.rule, cov)
        if cov not in (None, "classical"):
            values = values._replace(cov_meat=robust_meat(solution, rows, problems.intercept, str(cov), lags))
        if shortest:
            shorten(values, solution, problems.intercept, repair)
        return Solved._make(values[:8] + (solution.factor if keep_factor else (None,) * 3))

    scratch = 5 * sums_bytes(problems.rows) if cov is not None or shortest else 0
    passes = 1 if cov in (None, "classical") else 10
    return map_items(
        problems.rows, problems.device, job, item_bytes=scratch, passes=passes, streams_rows=True
    )


def values_of(solution: Solution, rule: Rule, cov: str | None) -> Values:
    """What a `Fit` keeps of a solution. A robust `cov` still needs its meat."""
    root = None
    if cov is not None:
        root = covariance_root(solution, rule.intercept, cov)
    params, status, n_obs, rank, rss, r2 = solution[:6]
    return Values(params, status, n_obs, rss, r2, rank=rank, cov_root=root)


def shorten(values: Values, solution: Solution, intercept: bool, may_wait: bool) -> None:
    """Give each rank-deficient item of `values` its shortest coefficients."""
    deficient = solution.status == Status.RANK_DEFICIENT
    items = deficient.nonzero()[:, 0] if may_wait else slice(None)
    chosen, deficient = taken(solution, items), deficient[items, None]
    if not chosen.params[:, int(intercept) :].numel():
        return
    change = shortest_map(chosen, intercept)
    params = (change @ chosen.params[:, :, None].nan_to_num(0.0))[:, :, 0]
    values.params[items] = torch.where(deficient, params, chosen.params)
    if values.cov_root is not None:
        root = values.cov_root[items]
        values.cov_root[items] = torch.where(deficient[:, :, None], root @ change.mT, root)
