"""Ridge fits of fewer rows than features, from the n x n system: coef = X' (X X' + ridge I)^-1 y."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..algebra.blocks import Block, blocks_of, centred_closely
from ..algebra.condensing import largest_first, narrowed
from ..core.operators import records_gradients
from ..core.records import mapped, moved, put, taken
from ..core.tracing import untraced
from ..inputs.problems import Problems
from ..kernels.records import Solution
from ..kernels.rules import CONSTANT_LEFT, ILL_CONDITIONED, MAX_FEATURES, NONFINITE, OK, TOO_FEW_ROWS

_FEWEST_FEATURES = 33  # below this, the kernels are quicker
_LEAST_PIVOTS = {torch.float64: 2.0**-16, torch.float32: 2.0**-26}  # of the trace, for each type of result

Columns = Callable[[], Iterator[Tensor]]  # gives x, (D, n, d), some columns at a time


def takes_dual(problems: Problems) -> bool:
    """It waits for the device, and is not one step of a graph. So those who ask for either get it last."""
    rows, ridge = problems.rows, problems.ridge
    if ridge is None or rows.n_features < _FEWEST_FEATURES:
        return False
    if rows.n_features <= MAX_FEATURES and (torch.compiler.is_compiling() or not problems.spec.repair):
        return False
    return rows.longest < rows.n_features and problems.limits is None and bool((ridge > 0).all())


def _from_basis(Q: Tensor, order: Tensor, coef: Tensor) -> Tensor:
    """(D, T, d): `coef` for the columns of the Q of `largest_first`, as coefficients of x's own."""
    return (coef @ Q.mT).take_along_dim(order.argsort(2), 2)


def _by_qr(x: Tensor, y: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """As `_solved`, where X X' has lost digits."""
    n, (columns, order), roots = x.shape[1], largest_first(x), ridge.sqrt()[:, None]
    Q, R = torch.linalg.qr(torch.cat([columns, torch.diag_embed(roots.expand(-1, n))], 1))
    parts = torch.linalg.solve_triangular(R.mT, y, upper=False).mT
    return _from_basis(Q[:, :-n], order, parts), parts @ Q[:, -n:].mT * roots[..., None]


def _by_qr_of_pieces(pieces: Columns, y: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    narrow = list(map(narrowed, pieces()))
    coef, residuals = _by_qr(torch.cat(narrow, 2), y, ridge)
    parts = zip(map(largest_first, pieces()), coef.split([own.shape[2] for own in narrow], 2), strict=True)
    return torch.cat(
        [_from_basis(torch.linalg.qr(x).Q, order, own) for (x, order), own in parts], 2
    ), residuals


def _gram(pieces: Iterator[Tensor]) -> Tensor:
    return functools.reduce(torch.add, (x @ x.mT for x in pieces))


def _side_by_side(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)


def _solved(
    columns: Columns, is_raw: bool, gram: Tensor, y: Tensor, ridge: Tensor, least: float
) -> tuple[Tensor, Tensor]:
    """The coefficients, (D, T, d), and the residuals, (D, T, n), for y of (D, n, T) and ridge of (D,)."""
    system = gram + torch.diag_embed(ridge[:, None].expand(-1, gram.shape[1]))
    lower, info = torch.linalg.cholesky_ex(system.detach())
    floor = system.detach().diagonal(0, 1, 2).sum(1, keepdim=True) * least
    is_sound = (lower.diagonal(0, 1, 2).square() > floor).all(1) & (info == 0)
    poor = (~is_sound).nonzero()[:, 0]
    if is_raw and len(poor):  # the block has one design
        return _by_qr_of_pieces(columns, y, ridge)
    if system.requires_grad or len(poor):
        identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
        lower = torch.linalg.cholesky_ex(system.where(is_sound[:, None, None], identity)).L
    dual = torch.cholesky_solve(y, lower).mT
    coef, residuals = _side_by_side([dual @ x for x in columns()]), dual * ridge[:, None, None]
    if not len(poor):
        return coef, residuals
    own = _by_qr(next(columns())[poor], y[poor], ridge[poor])
    return coef.index_copy(0, poor, own[0]), residuals.index_copy(0, poor, own[1])


def _spans_constant(gram: Tensor, constant: Tensor) -> Tensor:
    jitter = gram.diagonal(0, 1, 2).sum(1, keepdim=True) * 2.0**-48 + 2.0**-1000
    lower = torch.linalg.cholesky_ex(gram + torch.diag_embed(jitter.expand(gram.shape[:2]))).L
    left = torch.cholesky_solve(constant[..., None], lower)[..., 0] * jitter
    return left.square().sum(1) <= CONSTANT_LEFT


def _has_constant(columns: Columns, gram: Tensor, constant: Tensor) -> Tensor:
    """Large columns can hide the others in `gram`, so a design without one is scaled and tried again."""
    found = _spans_constant(gram, constant)
    if gram.shape[1] and len(others := (~found).nonzero()[:, 0]):
        scaled = (
            torch.nn.functional.normalize(x.detach()[others], math.inf, 1, 2.0**-1000) for x in columns()
        )
        found[others] = _spans_constant(_gram(scaled), constant[others])
    return found


def _of_block(block: Block, problems: Problems) -> Iterator[tuple[Tensor, Solution]]:
    assert problems.ridge is not None
    intercept, weights, least = problems.intercept, block.weights, _LEAST_PIVOTS[problems.output.dtype]
    n_obs, total = (weights > 0).sum(1), weights.sum(1, keepdim=True)
    roots = weights.where(weights > 0, 1.0).sqrt() * (weights > 0)
    is_unweighted, means = problems.rows.weights is None and bool((roots == 1).all()), {}

    def prepared() -> Iterator[Tensor]:
        for number, piece in enumerate(block.columns()):
            x, means[number] = centred_closely(piece, weights, intercept)
            yield x if is_unweighted else x * roots[..., None]

    columns: Columns = prepared if block.is_raw else list(prepared()).__iter__
    gram, constant = _gram(columns()), (roots / total.clamp(min=2.0**-1000).sqrt()).detach()
    x_mean = _side_by_side(list(means.values()))
    has_constant = (
        torch.ones_like(block.poisoned) if intercept else _has_constant(columns, gram.detach(), constant)
    )
    # Centring leaves the constant, and a gap its row, no pivot but the ridge. Nor has y a part in those.
    size = gram.detach().diagonal(0, 1, 2).sum(1)[:, None, None] / max(1, gram.shape[1])
    gram = gram + size * (constant[:, :, None] * constant[:, None] * intercept + torch.diag_embed(roots == 0))
    status = torch.where(block.poisoned, NONFINITE, (n_obs < max(1, problems.spec.min_obs)) * TOO_FEW_ROWS)
    for every, targets in block.targets():
        ridges = problems.ridge[every].to(gram.device)
        # Targets of one design share its factor if they share a ridge, and no gradient tells theirs apart.
        kinds = torch.arange(every.shape[1], device=gram.device) if ridges.requires_grad else ridges[0]
        for kind in kinds.unique() if every.shape[1] > 1 else [None]:
            own = slice(None) if kind is None else (kinds == kind).nonzero()[:, 0]
            items, (y, y_mean) = (
                every.to(gram.device)[:, own],
                centred_closely(targets[:, own].mT, weights, intercept),
            )
            coef, residuals = _solved(
                columns, block.is_raw, gram, y * roots[..., None], ridges[:, own][:, 0], least
            )
            params = torch.cat([y_mean.mT - coef @ x_mean.mT, coef], 2) if intercept else coef
            y, rss = y.detach() * roots.detach()[..., None], residuals.detach().square().sum(2)
            level = constant[:, :, None] * (constant[:, None] @ y) * has_constant[:, None, None]
            tss = (y - level).square().sum(1)
            codes = status[:, None].where((status[:, None] != OK) | params.isfinite().all(2), ILL_CONDITIONED)
            is_ok = codes == OK
            solution = Solution(
                params if bool(is_ok.all()) else params.where(is_ok[..., None], math.nan),
                codes.to(torch.int8),
                n_obs[:, None].expand_as(codes),
                is_ok.int() * params.shape[2],
                rss.sqrt().where(is_ok, math.nan),
                (1 - rss / tss).where(is_ok & (tss > 0), math.nan),
                has_constant=None if intercept else has_constant[:, None].expand_as(codes),
            )
            yield items.flatten(), mapped(lambda field: field.flatten(0, 1), solution)


def gathered(parts: Iterable[tuple[Tensor, Solution]], n_items: int) -> Solution:
    """From the solutions of some items at a time."""
    solution = None
    for items, own in parts:
        solution = solution or mapped(
            lambda field: field.new_empty(n_items, *field.shape[1:]), own._replace(rounded=None)
        )
        put(solution, items, own)
    assert solution is not None
    return solution


@untraced
def solve_dual(problems: Problems) -> Solution:
    rows, is_recorded = problems.rows, records_gradients(*problems.sources, problems.ridge)
    if not rows.n_items:
        return Solution.empty((0,), rows.n_features, problems.rule._replace(repairing=False), rows.device)
    with torch.set_grad_enabled(is_recorded):
        blocks = blocks_of(rows, problems.device, rows.longest, is_recorded)
        found = (
            (items.to(rows.device), moved(own, rows.device))
            for block in blocks
            for items, own in _of_block(block, problems)
        )
        if not is_recorded:
            return gathered(found, rows.n_items)
        places, parts = zip(*found, strict=True)  # the backward pass of each `put` would cost a whole result
        solution, items = mapped(lambda *fields: torch.cat(fields), *parts), torch.cat(places)
        return solution if bool((items.diff() > 0).all()) else taken(solution, items.argsort())
