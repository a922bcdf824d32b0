"""Fits with covariates that all the problems share, of which only X's coefficients are kept."""

import torch
from torch import Tensor

from ..algebra import partialling
from ..algebra.local import LocalData
from ..algebra.shared import Columns, orthonormal_columns
from ..algebra.solver import solve
from ..algebra.sums import sums_bytes
from ..core.arrays import Array
from ..core.chunks import map_items
from ..core.operators import records_gradients
from ..core.records import mapped, put
from ..inputs import origins
from ..inputs.numbers import Numbers, eps_of, read, with_remainder
from ..inputs.penalties import with_free_columns
from ..inputs.problems import Problems
from ..kernels.records import Rule, Solution
from ..kernels.rows import Rows
from ..kernels.rules import MAX_FEATURES, OK, RANK_DEFICIENT
from .gradients import solve_recorded
from .values import chunk_costs, rule_of, solve_data

_JOINED_BYTES = 1 << 24  # of rows with a copy of the covariates, on the CPU; a GPU takes eight times as many
_WIDEST_PARTIALLED = 8  # features; each takes a pass of its own
_UNPENALISED = 100  # the exponent of a column's size at which no ridge reaches it


def _read(covariates: Array, problems: Problems) -> Numbers:
    """(n, c) floats beside the rows."""
    rows, spec, numbers = problems.rows, problems.spec, with_remainder(read(covariates, "covariates"))
    n_rows, given = rows.y.shape[-1], tuple(numbers.values.shape)
    if len(given) not in (1, 2) or given[0] != n_rows:
        raise ValueError(
            f"covariates has shape {given}, but must be ({n_rows}, c): one table for all the problems. "
            "Put covariates that differ between problems in X."
        )
    numbers = numbers.viewed(lambda own: own.to(rows.device)[(..., *[None] * (2 - len(given)))])
    values = numbers.values.to(numbers.dtype)
    if values.shape[1] + rows.n_features > MAX_FEATURES:
        raise ValueError(
            f"X and covariates have more than {MAX_FEATURES:,} columns between them, which is the limit."
        )
    if numbers.remainder is not None and spec.intercept:
        origin = origins.nearest_zero(values, ~(values + numbers.remainder).isnan())
        values = origins.less_origin(values, numbers.remainder, origin)
    if spec.nan_policy == "raise" and values.isnan().any():
        raise ValueError(
            f"covariates{values.isnan().nonzero()[0].tolist()} is NaN, and nan_policy='raise'. Fill it in, "
            "or pass nan_policy='omit' to leave such rows out."
        )
    if n_rows and (problems.ridge is not None or problems.limits is not None or spec.singular == "min_norm"):
        # Huge columns have tiny coefficients, which then count for nothing in a penalty, a sum or a norm.
        size = torch.frexp(values.detach().nan_to_num(0.0, 0.0, 0.0).abs().amax(0)).exponent
        values = (values * torch.exp2((_UNPENALISED - size).clamp(max=1000).double())).to(values.dtype)
    return numbers._replace(values=values)


def _joined(covariates: Tensor, x: Tensor) -> Tensor:
    """(..., n, c + d)."""
    dtype = torch.promote_types(covariates.dtype, x.dtype if x.is_floating_point() else torch.float64)
    return torch.cat([covariates.to(dtype).expand(*x.shape[:-1], -1), x.to(dtype)], -1)


def _without_covariates(full: Solution, d: int, is_shortest: bool) -> Solution:
    """The part of a solution that is X's. A covariate that is dropped is no flaw in it."""
    own, status = slice(full.params.shape[1] - d, None), full.status
    params, root, ratio = full.params[:, own].contiguous(), full.root, full.ratio
    if root is not None:  # only a triangular root has X's in its corner
        root = torch.linalg.qr(root[:, :, own].nan_to_num(0.0), "r").R if is_shortest else root[:, own, own]
    if not is_shortest:
        status = torch.where((status == RANK_DEFICIENT) & ~params.isnan().any(1), OK, status)
    return full._replace(
        params=params,
        status=status,
        rounded=None,
        has_constant=torch.ones_like(status, dtype=torch.bool)
        if full.has_constant is None
        else full.has_constant,
        centre=None,
        root=None if root is None else root.contiguous(),
        ratio=None if ratio is None else ratio[:, own, own].contiguous(),
    )


class _Solver:
    """Solves chunks of a dense batch whose problems each have their own X, each in the quickest way."""

    def __init__(self, problems: Problems, covariates: Tensor, eps: Tensor) -> None:
        spec, rows, device = problems.spec, problems.rows, problems.device
        self._problems, self._covariates, self._eps = problems, covariates.to(device), eps.to(device)
        self._design: tuple[Columns, Solution] | None = None
        self._y: Tensor | None = None  # if it is shared, with its gaps filled
        self._with_y: Tensor | None = None  # the design of `partialling.with_gaps`
        is_plain = problems.ridge is None and spec.cov in (None, "classical") and spec.singular == "drop"
        is_plain &= (
            problems.limits is None and rows.n_features <= _WIDEST_PARTIALLED and rows.shares(rows.weights)
        )
        if not (is_plain and rows.y.numel() and (spec.repair or device.type == "cpu")):
            return
        first, gaps = (0,) * (rows.y.ndim - 1), self._covariates.new_zeros(rows.longest)
        if rows.shares(rows.y):
            y = rows.y[first].to(device).double()
            gaps, self._y = gaps.masked_fill(y.isnan(), torch.nan), y.where(~y.isnan(), y.nanmedian())
            if rows.n_features == 1 and spec.intercept:
                self._with_y = torch.cat([self._covariates.double(), y[:, None]], 1)
        weights = None if rows.weights is None else rows.weights[first].to(device).double()
        design = Rows(self._covariates, gaps, weights, rows.longest, rows.omit_nan)
        n_params = covariates.shape[1] + spec.intercept
        rule = Rule(
            spec.intercept, self._eps[: covariates.shape[1] + 1], True, keep_root=True, keep_factor=True
        )
        solved = solve(LocalData(design, device), rule)
        has_room = solved.n_obs >= max(spec.min_obs, n_params + rows.n_features + 1)
        # Without an intercept, X might complete a constant that the covariates lack.
        if solved.status <= RANK_DEFICIENT and has_room and (spec.intercept or solved.has_constant):
            self._design = orthonormal_columns(design, solved, rule), solved

    def _with_gaps(self, rows: Rows, key: tuple[Tensor, ...], rule: Rule) -> Solution:
        assert self._with_y is not None
        x = rows.x[key]
        y, weights = (own if own is None else own[(0,) * len(key)].expand(x.shape[:-1]) for own in rows[1:3])
        own = Rows(x, y, weights, rows.longest, rows.omit_nan)  # type: ignore[arg-type]
        return partialling.with_gaps(own, self._with_y, rule_of(rule, self._problems.spec))

    def _in_full(self, rows: Rows, key: tuple[Tensor, ...], rule: Rule) -> Solution:
        x, y, weights, labels = (None if part is None else part[key] for part in (*rows[:3], rows.labels))
        full = Rows(_joined(self._covariates, x), y, weights, rows.longest, rows.omit_nan, labels=labels)  # type: ignore[arg-type]
        return solve_data(LocalData(full, rows.device), rule, self._problems.spec)

    def __call__(self, rows: Rows, chunk: slice) -> Solution:
        spec, rule = self._problems.spec, self._problems.rule_for(chunk, rows.device)
        solution, items = None, torch.arange(rows.n_items, device=rows.device)
        if self._design is not None:
            filled = rows if self._y is None else rows._replace(y=self._y.expand(rows.y.shape))
            short = partialling.partialled(filled, *self._design, rule_of(rule, spec))
            solution = _without_covariates(short, rows.n_features, False)
            items = _unsettled(short.status, items)
        width, budget = len(self._eps) + 3, _JOINED_BYTES * (1 if rows.y.is_cpu else 8)
        ways = [(self._with_gaps, rows.longest)] * (self._with_y is not None)
        for way, n_values in [*ways, (self._in_full, width * rows.longest)]:
            if solution is not None and not len(items):
                break
            for some in items.split(max(1, budget // (8 * (n_values + 3 * width * width)))):
                key = torch.unravel_index(some, rows.y.shape[:-1]) if rows.y.ndim > 2 else (some,)
                own = way(rows, key, rule.take(some)._replace(eps=self._eps))
                own = _without_covariates(own, rows.n_features, spec.singular == "min_norm")
                solution = solution or mapped(
                    lambda field: field.new_empty(rows.n_items, *field.shape[1:]), own
                )
                put(solution, some, own)
            assert solution is not None
            items = _unsettled(solution.status[items], items)
        return solution  # type: ignore[return-value]


def _unsettled(status: Tensor, items: Tensor) -> Tensor:
    return items[(status != OK).nonzero()[:, 0]]


def solve_with_covariates(problems: Problems, covariates: Array) -> tuple[Problems, Solution]:
    """The problems with the type of their results, and the solution for X alone."""
    numbers, rows, spec = _read(covariates, problems), problems.rows, problems.spec
    values, d, is_shortest = numbers.values, rows.n_features, spec.singular == "min_norm"
    output = problems.output._replace(dtype=torch.promote_types(problems.output.dtype, numbers.dtype))
    limits = None if problems.limits is None else with_free_columns(problems.limits, values.shape[1])
    problems = problems._replace(output=output, origin=None, limits=limits)
    eps = torch.cat(
        [
            torch.tensor(
                numbers.eps or [eps_of(numbers.dtype)] * values.shape[1],
                dtype=torch.float64,
                device=rows.device,
            ),
            torch.ones(d + 1, dtype=torch.float64, device=rows.device) * problems.rule.eps,
        ]
    )
    is_recorded = records_gradients(values, *problems.sources, problems.ridge, limits)
    if not (is_recorded or rows.y.ndim == 1 or rows.shares(rows.x)) and rows.n_items:
        scratch = 32 * (d + 2) * (values.shape[1] + d + 8)
        return problems, map_items(
            rows, problems.device, _Solver(problems, values, eps), item_bytes=scratch, passes=len(eps)
        )

    x = problems.sources[0]
    x = _joined(
        values, x[(0,) * (x.ndim - 2)] if rows.shares(rows.x) and rows.n_items and not is_recorded else x
    )
    rows = rows._replace(x=x.expand(*rows.y.shape, -1))
    full = problems._replace(rows=rows, sources=(x, *problems.sources[1:]), column_eps=eps)
    if is_recorded:
        return problems, _without_covariates(solve_recorded(full), d, is_shortest)

    def job(chunk: Rows, items: slice) -> Solution:
        solution = solve_data(LocalData(chunk, full.device), full.rule_for(items, chunk.device), spec)
        return _without_covariates(solution, d, is_shortest)

    costs = chunk_costs(full)
    costs["item_bytes"] += sums_bytes(rows) if spec.cov else 32 * len(eps)
    return problems, map_items(rows, full.device, job, streams_rows=True, **costs)
