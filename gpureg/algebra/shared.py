"""One design for many targets: factor it once, then read each target once."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..core.records import put
from ..kernels import rules
from ..kernels.records import Rule, Solution
from ..kernels.rows import Rows
from .projection import projected
from .whitening import arithmetic_rounding, orthonormal_basis

_FEWEST_VALUES = 1 << 20  # below this, factoring each problem is quicker than setting up
_FEWEST_TARGETS = 32
_LARGEST_DESIGN = 1 << 24


def factors_each(rows: Rows, rule: Rule) -> bool:
    """Whether to factor each target first. With few features, a GPU does so as fast as it reads them."""
    return not rows.y.is_cpu and (rows.n_features <= rules.WIDEST_NARROW or not rule.repairing)


def shared_design(rows: Rows, rule: Rule) -> Rows | None:
    """The one design of dense `rows`, against a zero target, if it has one and it pays to use it."""
    if rows.n_items < _FEWEST_TARGETS or rows.problems is not None:
        return None
    design_size = rows.longest * (rows.n_features + 1)
    if design_size > _LARGEST_DESIGN or design_size * rows.n_items < _FEWEST_VALUES:
        return None
    if not (rows.shares(rows.x) and rows.shares(rows.weights)):
        return None
    if rule.ridge is not None and not bool((rule.ridge == rule.ridge[0]).all()):
        return None
    first = (0,) * (rows.y.ndim - 1)
    some = rows.y[first[1:]][:: max(1, rows.y.shape[-2] // 16)]  # a target with a gap would be read twice
    if np.isnan(some.numpy(force=True)).any(1).mean() > 0.5:
        return None
    weights = None if rows.weights is None else rows.weights[first]
    return Rows(rows.x[first], rows.y.new_zeros(rows.longest), weights, rows.longest, rows.omit_nan)


def solve_targets(rows: Rows, rule: Rule, design: Rows, solved: Solution) -> tuple[Solution, Tensor]:
    """Solve every target from `solved`, the design's own solution with its factor.

    Their factor is the design's. Also returns the mask of the targets that need a fit of their own.
    """
    centre, _, pivots = solved.factor
    assert solved.root is not None and solved.norms is not None
    kept, n_items = slice(0 if rule.intercept else 1, -1), rows.n_items
    matrix = orthonormal_basis(solved)
    constant = matrix[0, 0, 0].clone()
    matrix[:, 0, 0] = 1.0  # so that the first column is the root of each weight
    columns = torch.cat([block[0] for _, blocks in projected(design, centre, matrix) for block in blocks], 1)
    roots = columns[0, : rows.longest].clone()
    columns[0] *= constant
    columns, root = columns[kept, : rows.longest], solved.root[0]

    # The columns are orthonormal only as far as the factor is accurate; rss needs them exactly so.
    slopes = root[:, int(rule.intercept) :]
    overlap = columns @ columns.T + torch.diag((pivots[0, kept] == 0).double())
    if rule.ridge is not None:
        overlap += rule.ridge[0] * slopes @ slopes.T
    lower = torch.linalg.cholesky_ex(overlap).L
    columns, root = (torch.linalg.solve_triangular(lower, side, upper=False) for side in (columns, root))

    has_constant = rule.intercept or bool(solved.has_constant)
    if has_constant and not rule.intercept:  # one more column gives each target's mean
        columns = torch.cat([columns, (roots / torch.linalg.vector_norm(roots))[None]])
    sums = kernels_for(rows.device).cross(rows, columns.T.contiguous(), roots, rule.intercept)
    shift, squares, products = sums[:, 0], sums[:, 1], sums[:, 2 : 2 + len(root)]
    params = products @ root.masked_fill(solved.params.isnan(), math.nan)
    rss = squares - torch.linalg.vector_norm(products, dim=1).square_()
    tss = squares - sums[:, 2 if rule.intercept else -1] ** 2 if has_constant else squares
    if rule.intercept:
        params[:, 0] += shift
    if rule.ridge is not None:
        rss = rss - rule.ridge * params[:, int(rule.intercept) :].square().sum(1)
    rss = rss.clamp(min=0)
    in_range = (squares > rules.SMALLEST_SQUARES) & (squares < rules.LARGEST_SQUARES)
    accurate = in_range & (tss >= rules.PIVOT_USABLE * squares) & (rss >= rule.rss_accurate * squares)
    solution = Solution.empty((n_items,), rows.n_features, rule, rows.device)
    own: dict[str, Any] = dict.fromkeys(("params", "rounded", "residual_norm", "r2", "rounding"))
    put(solution._replace(**own), slice(None), solved)
    solution = solution._replace(
        params=params,
        rounded=None if rule.precise else params.float(),
        residual_norm=rss.sqrt(),
        r2=1 - rss / tss,
    )
    if rule.keep_root or rule.keep_factor:
        coef = params[:, int(rule.intercept) :].nan_to_num(0.0)
        y_norm = squares.sqrt() + shift.abs() * torch.linalg.vector_norm(roots)  # at most
        if rule.intercept and solution.centre is not None:
            solution.centre[:, -1] = params[:, 0] + coef @ centre[0, :-1]
        if rule.keep_root:
            rounding = arithmetic_rounding(coef, solved.norms[:, :-1]) + y_norm * rules.ARITHMETIC_EPS
            solution = solution._replace(rounding=rounding)
    return solution, ~accurate
