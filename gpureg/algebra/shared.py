"""One design for many targets: factor it once, then read each target once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..kernels import rules
from ..kernels.records import Rule, Solution
from ..kernels.rows import Rows
from .whitening import orthonormal_basis

_FEWEST_VALUES = 1 << 20  # below this, factoring each problem is quicker than setting up
_FEWEST_TARGETS = 32
_LARGEST_DESIGN = 1 << 24
_LARGEST_LOOP = 1 << 22  # multiplications


def factors_each(rows: Rows, rule: Rule) -> bool:
    """Whether to factor each target first. With few features, a GPU does so as fast as it reads them."""
    return not rows.y.is_cpu and (rows.n_features <= rules.WIDEST_NARROW or not rule.repairing)


def shared_design(rows: Rows, rule: Rule) -> Rows | None:
    """The one design of dense `rows`, against a zero target, if it has one and it pays to use it."""
    if rows.n_items < _FEWEST_TARGETS or rows.problems is not None or not rows.n_features + rule.intercept:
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


def _whitened(matrix: Tensor, n_carried: int) -> Tensor:
    """Make the rows orthonormal by a lower triangle. The last `n_carried` columns only go along."""
    # BLAS would leave its threads spinning, and slow the next kernel. NumPy's Cholesky would raise for NaN.
    if matrix.is_cpu and len(matrix) * matrix.numel() <= _LARGEST_LOOP and np.isfinite(matrix.numpy()).all():
        own = matrix.numpy()[:, :-n_carried]
        inverse = np.tril(np.linalg.inv(np.linalg.cholesky(np.einsum("it,jt->ij", own, own))))
        return torch.from_numpy(np.einsum("ij,jt->it", inverse, matrix.numpy()))
    lower = torch.linalg.cholesky_ex(matrix[:, :-n_carried] @ matrix[:, :-n_carried].T).L
    return torch.linalg.solve_triangular(lower, matrix, upper=False)


class Columns(NamedTuple):
    """A design's columns, made orthonormal. Those that are dropped are zero."""

    values: Tensor  # (p, n), times the roots. Without intercept, the constant follows them.
    roots: Tensor  # (n,): of the weights, and zero in a row that is not used
    root: Tensor  # (p, p), as in `Solution`


def orthonormal_columns(design: Rows, solved: Solution, rule: Rule) -> Columns:
    """`solved` is the design's own solution, with its root and factor."""
    centre, _, pivots = solved.factor
    assert solved.root is not None
    kept = slice(0 if rule.intercept else 1, -1)
    matrix = orthonormal_basis(solved)
    constant = matrix[0, 0, 0].clone()
    matrix[:, 0, 0] = 1.0  # so that the first column is the root of each weight
    columns = kernels_for(design.device).project(design, centre, matrix)[0]
    roots, root = columns[0].clone(), solved.root[0]
    columns[0] *= constant
    columns = columns[kept]

    # The columns are orthonormal only as far as the factor is accurate; rss needs them exactly so.
    more_rows = [torch.diag((pivots[0, kept] == 0).double())]
    if rule.ridge is not None:
        more_rows.append(root[:, int(rule.intercept) :] * rule.ridge[0].sqrt())
    joined = _whitened(torch.cat([columns, *more_rows, root], 1), len(root))
    columns, root = joined[:, : design.longest], joined[:, -len(root) :]
    if not rule.intercept:  # one more column gives each target's mean
        columns = torch.cat([columns, (roots * (roots @ roots).rsqrt())[None]])
    return Columns(columns, roots, root.contiguous())


def solve_targets(rows: Rows, rule: Rule, design: Rows, solved: Solution) -> Solution:
    """Solve every target from the factor of their design. One that needs its own fit is ILL_CONDITIONED."""
    kernels, (columns, roots, root) = kernels_for(rows.device), orthonormal_columns(design, solved, rule)
    solution = Solution.empty((rows.n_items,), rows.n_features, rule, rows.device)
    for name in ("centre", "root", "basis", "pivots", "norms") if rule.keep_root or rule.keep_factor else ():
        if (field := getattr(solution, name)) is not None:
            field.copy_(getattr(solved, name))
    sums = kernels.cross(rows, columns.T, roots, rule.intercept)
    kernels.finish_targets(sums, solved._replace(root=root), roots @ roots, rule, solution)
    return solution
