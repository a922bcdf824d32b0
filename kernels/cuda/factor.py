"""The root-free Cholesky factorisation under the rank rule."""

import torch
from torch import Tensor

from ..records import Rule, RuleView, Solution, Sums, allocate
from . import plan
from .launch import WARP, launch
from .wide_factor import centre_moments, wide_factor


def _inverse_roots(sums: Sums, rule: RuleView, origin: int) -> tuple[Tensor, Tensor]:
    """The `roots` and `undone` of `wide_factor`, by torch's Cholesky factorisation."""
    (n_items, width), device = sums.shift.shape, sums.shift.device
    matrices = allocate((n_items, width, width), device)
    launch(
        centre_moments,
        n_items * width,
        device,
        sums,
        rule,
        matrices,
        origin,
        width,
        plan.power_above(width),
        warps=4,
    )
    matrices, failed = torch.linalg.cholesky_ex(matrices)
    identity = torch.eye(width, dtype=torch.float64, device=device)
    # Torch's results lie column by column, so this one's transpose lies row by row.
    return torch.linalg.solve_triangular(matrices.mT, identity, upper=True).mT.contiguous(), failed


def _fill(sums: Sums, rule: RuleView, out: Solution, origin: int) -> None:
    (n_items, width), device = sums.shift.shape, sums.shift.device
    shape, undone = plan.wide_factor(width - 1), None

    def run(*tensors: Tensor | None) -> None:
        arguments = (sums, rule, out, *tensors, origin, origin + n_items, width, *shape)
        n_programs = plan.ceil_div(n_items, shape.items)
        launch(wide_factor, n_programs, device, *arguments, warps=shape.threads // WARP, roomy=True)

    # Torch's routines may wait for the GPU, which only a fit that repairs is allowed.
    if width - 1 > plan.WIDEST_ELIMINATED and rule.flag is not None:
        roots, undone = _inverse_roots(sums, rule, origin)
        run(None, roots, undone)
        del roots
    run(allocate((n_items + shape.items - 1, width, width + 1), device), None, undone)


def fill_solution(sums: Sums, rule: RuleView, out: Solution, origin: int) -> None:
    """Solve `sums` into the items of `out` from `origin` on."""
    n_items, width = sums.shift.shape
    step = plan.items_in_scratch(width - 1)
    for first in range(0, n_items, step):
        own = sums if n_items <= step else Sums._make(field[first : first + step] for field in sums)
        _fill(own, rule, out, origin + first)


def factor(sums: Sums, rule: Rule, carried: Tensor | None = None) -> Solution:
    """Solve each item from its sums.

    A pass of CholeskyQR gives `carried`, (items, d + 1, d + 1) and lower triangular: how much of each
    original column's rounding each of its own columns carries. Its sums already hold the penalty, so
    `rule.ridge` then only says which items have one.
    """
    (n_items, width), device = sums.shift.shape, sums.shift.device
    out = Solution.empty((n_items,), width - 1, rule, device)
    fill_solution(sums, RuleView.of(rule, device, carried), out, 0)
    return out
