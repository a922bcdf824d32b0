"""Regressions on shared covariates and an X for each problem, with no copy of the covariates.

Neither way repairs. A problem whose status is not OK here needs the full regression.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import quiet, unexpanded
from ..core.backends import kernels_for
from ..kernels.records import Rule, Solution, Sums
from ..kernels.rows import Rows
from .shared import Columns
from .sums import rebased, sums_of


def partialled(rows: Rows, basis: Columns, design: Solution, rule: Rule) -> Solution:
    """X's solution, from the moments of X and y less those of their projections on the covariates.

    This is the theorem of Frisch and Waugh (1933) and Lovell (1963). It takes no gap that `basis` lacks.
    """
    kernels, d, batch, (columns, roots, _) = (
        kernels_for(rows.device),
        rows.n_features,
        rows.y.shape[:-1],
        basis,
    )
    # On the CPU, torch's threads would spin afterwards and slow the next kernel.
    xp: Any = np if rows.y.is_cpu else torch
    n_kept = design.params.shape[1]

    def products(values: Tensor, table: Tensor) -> Any:
        """`cross` for one column, once for each distinct copy of it."""
        own = unexpanded(values[..., :1]).shape[:-1]
        values = values[tuple(slice(size) for size in own)]
        sums = kernels.cross(
            Rows(values[..., None], values, None, rows.longest), table.T, roots, rule.intercept
        )
        return xp.broadcast_to(quiet(sums).reshape(*own, -1), (*batch, sums.shape[1])).reshape(
            rows.n_items, -1
        )

    of_y, is_single = products(rows.y, columns), d == 1 and rows.shares(rows.y)
    if is_single:  # x's product with y comes in the same pass
        y = rows.y[(0,) * len(batch)].double()
        columns = torch.cat([columns, (roots * (y - y[0] * rule.intercept))[None]])
    parts = [*(products(rows.x[..., k], columns) for k in range(d)), of_y]
    sums = Sums.empty(rows.n_items, d, rows.device)
    shift, gram, squares, n_obs, poisoned = map(quiet, sums)
    for k, part in enumerate(parts):
        shift[:, k], squares[:, k] = part[:, 0], part[:, 1]
    if is_single:
        gram[:, 1, 1], gram[:, 2, 2] = squares[:, 0], squares[:, 1]
        gram[:, 1, 2] = gram[:, 2, 1] = parts[0][:, -1]
    else:
        weights = None if bool((roots == 1).all()) else roots.square().expand(rows.y.shape)
        own = rebased(sums_of(rows._replace(weights=weights), rows.device), sums.shift)
        gram[:], squares[:] = quiet(own.gram), xp.maximum(quiet(own.squares), squares)
    gram[:, 0], gram[:, :, 0], n_obs[:], poisoned[:] = 0.0, 0.0, quiet(design.n_obs), False
    gram[:, 0, 0] = quiet(roots @ roots)
    for i, part in enumerate(parts):
        for j, other in enumerate(parts[: i + 1]):
            gram[:, i + 1, j + 1] -= xp.einsum("bk,bk->b", part[:, 2 : 2 + n_kept], other[:, 2 : 2 + n_kept])
            gram[:, j + 1, i + 1] = gram[:, i + 1, j + 1]

    solution = kernels.factor(sums, rule._replace(intercept=True, min_obs=0, repairing=True))
    level = of_y[:, 2 if rule.intercept else -1]  # its product with the constant
    with np.errstate(all="ignore"):
        quiet(solution.r2)[:] = 1 - quiet(solution.residual_norm) ** 2 / (of_y[:, 1] - level**2)
    quiet(solution.rank)[:] += quiet(design.rank) - 1
    return solution


def with_gaps(rows: Rows, covariates_and_y: Tensor, rule: Rule) -> Solution:
    """The full solution for one feature with gaps of its own, and a y that is shared too.

    With x as the target, the rest is a shared design, whose moments the kernels take in one pass.
    """
    design = covariates_and_y.expand(*rows.y.shape, -1)
    sums = sums_of(rows._replace(x=design, y=rows.x[..., 0]), rows.device)
    for field in (sums.shift, sums.squares, sums.gram, sums.gram.mT):
        own = quiet(field)
        own[..., [-2, -1]] = own[..., [-1, -2]]
    return kernels_for(rows.device).factor(sums, rule._replace(repairing=True))
