"""Both back ends, function by function, against NumPy in float64 or better."""

import math
import mmap
from typing import NamedTuple

import numpy as np
import pytest
import torch

from gpureg.core.backends import kernels_for
from gpureg.kernels.predictions import Predictors
from gpureg.kernels.records import Rule
from gpureg.kernels.rows import Rows
from gpureg.kernels.rules import Status

# Each width where a Triton kernel changes, in one layout, and each layout in a narrow and a wide kernel.
CASES = [
    (0, "dense"),
    (1, "time first"),
    (2, "groups"),
    (3, "strided"),
    (8, "dense"),  # the widest in registers, with vector loads
    (9, "groups"),
    (14, "time first"),
    (15, "strided"),
    (16, "dense"),  # a whole block
    (18, "groups"),
]
VERY_WIDE = [
    (35, "groups"),
    (52, "dense"),
    (70, "dense"),
    (94, "time first"),
    (127, "strided"),
]  # more blocks, then torch's products


class Item(NamedTuple):
    """The truth about one item."""

    values: np.ndarray  # (n, d + 1): x and y, gaps and all
    weights: np.ndarray
    places: np.ndarray  # of its rows, in an array shaped like y

    @property
    def used(self):
        return ~np.isnan(self.values).any(1) & ~np.isnan(self.weights) & (self.weights != 0)

    def rooted(self, centre):
        """sqrt(w) * (1, row - centre), and zeros for rows that are not used."""
        rows = np.column_stack([np.ones(len(self.values)), self.values - centre])
        return np.where(self.used[:, None], rows * np.sqrt(self.weights)[:, None], 0.0)


def make_rows(target, rng, d, layout, n):
    """Rows with gaps, also in an item's first rows. Strided rows and groups have weights and mixed types."""

    def draw(*shape, dtype=torch.float32, gaps=0.1):
        values = rng.standard_normal(shape) + 3
        values[rng.random(shape) < gaps] = np.nan
        return target.tensor(values, dtype)

    few = 0.1 / max(d, 1)
    if layout == "dense":
        x, y = draw(3, n, d, gaps=few), draw(3, n)
        y[1, :2], x[2, 0, -1:] = math.nan, math.nan
        return Rows(x, y, None, n)
    if layout == "time first":
        return Rows(draw(n, d, gaps=few).expand(3, n, d), draw(n, 3).T, None, n)
    if layout == "strided":
        x = draw(2, 1, 2 * d + 1, n + 1, gaps=few)[..., 1::2, 1:].mT.expand(2, 2, n, d)
        weights = draw(n, gaps=0.05).abs().expand(2, 2, n)
        return Rows(x, draw(2, 2, n, 2, dtype=torch.float64)[..., 1], weights, n)
    total = 2 * n + 3
    weights = draw(total, gaps=0.05).abs() * target.tensor(rng.random(total) > 0.1)
    starts, stops = target.tensor([n + 3, 2, 0]), target.tensor([total, n, 0])
    x, y = draw(total, d, dtype=torch.float64, gaps=few), draw(total, dtype=torch.float64)
    return Rows(x, y, weights, n, starts=starts, stops=stops, index=target.tensor(rng.permutation(total)))


def items_of(rows):
    n, d = rows.x.shape[-2:]
    n_problems = math.prod(rows.y.shape[:-1])
    values = torch.cat([rows.x.double(), rows.y[..., None].double()], -1).reshape(n_problems, n, d + 1).cpu()
    weights = torch.ones(rows.y.shape) if rows.weights is None else rows.weights
    weights = weights.double().reshape(n_problems, n).cpu()
    items = []
    for item, (start, stop) in enumerate(zip(*(ends.tolist() for ends in rows.ranges()), strict=True)):
        problem = item % n_problems if rows.problems is None else int(rows.problems[item])
        own = np.arange(start, stop) if rows.index is None else rows.index[start:stop].cpu().numpy()
        items.append(Item(values[problem].numpy()[own], weights[problem].numpy()[own], problem * n + own))
    return items


def on_host(record):
    return type(record)(*(None if field is None else field.cpu().numpy() for field in record))


def assert_close(actual, expected, tolerance=1e-12):
    scale = np.abs(np.nan_to_num(expected)).max(initial=0.0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


@pytest.fixture
def kernels(target):
    kernels = kernels_for(target.device)
    assert target.backend == kernels.NAME
    return kernels


def check_moments(kernels, rows):
    sums = on_host(kernels.moments(rows))
    for i, item in enumerate(items_of(rows)):
        shift = item.values[item.used][0] if item.used.any() else np.zeros(rows.n_features + 1)
        np.testing.assert_array_equal(sums.shift[i], shift)
        assert_close(sums.gram[i], item.rooted(shift).T @ item.rooted(shift))
        np.testing.assert_array_equal(sums.gram[i], sums.gram[i].T)
        np.testing.assert_array_equal(sums.squares[i], sums.gram[i].diagonal()[1:])
        assert (sums.n_obs[i], sums.poisoned[i]) == (item.used.sum(), False)


@pytest.mark.parametrize(("d", "layout"), CASES + VERY_WIDE)
def test_moments(target, kernels, rng, d, layout):
    rows = make_rows(target, rng, d, layout, 19)
    check_moments(kernels, rows if d < 70 else rows.take(target.tensor([1])))


@pytest.mark.parametrize("d", [1, 9, 95])
def test_moments_of_chosen_ranges_and_of_no_rows(target, kernels, rng, d):
    rows = make_rows(target, rng, d, "dense", 5)
    ranges = {"starts": target.tensor([1, 4]), "stops": target.tensor([4, 4])}
    check_moments(kernels, rows._replace(problems=target.tensor([2, 0]), longest=3, **ranges))
    check_moments(kernels, Rows(rows.x[:1, :0], rows.y[:1, :0], None, 0))
    assert kernels.moments(rows.take(slice(0))).gram.shape == (0, d + 2, d + 2)


@pytest.mark.parametrize("d", [1, 9])
def test_moments_after_a_long_gap_and_past_one_running_sum(target, kernels, rng, d):
    x, y = target.tensor(rng.standard_normal((1050, d))), target.tensor(rng.standard_normal(1050))
    y[:70] = math.nan
    check_moments(kernels, Rows(x, y, None, 1050))


@pytest.mark.parametrize("omit_nan", [True, False])
@pytest.mark.parametrize("d", [2, 9, 95])
def test_poison(target, kernels, rng, d, omit_nan):
    inf, nan = math.inf, math.nan
    # One row's first and last feature, y and weight, and whether they poison the item.
    cases = [
        ((1, inf, 1, 1), True),
        ((1, 1, -inf, 1), True),
        ((1, 1, 1, -1), True),
        ((1, 1, 1, inf), True),
        ((inf, nan, 1, 1), not omit_nan),
        ((1, 1, 1, nan), not omit_nan),
        ((inf, 1, nan, 0), False),
        ((1e200, 1, 1, 1), False),  # its square overflows, which repair can mend
    ][:: 1 if d < 70 else 4]
    values = target.tensor(rng.random((len(cases), 3, d + 2)))
    values[:, 1, [0, d - 1, d, d + 1]] = target.tensor([row for row, _ in cases], torch.float64)
    sums = kernels.moments(Rows(values[..., :d], values[..., d], values[..., d + 1], 3, omit_nan))
    assert sums.poisoned.tolist() == [poisons for _, poisons in cases]


def least_squares(item, intercept, ridge=0.0):
    """params, rss and r2."""
    rows = item.rooted(0.0)
    design, y = rows[:, 1 - intercept : -1], rows[:, -1]
    penalty = math.sqrt(ridge) * np.eye(design.shape[1])[int(intercept) :]
    params = np.linalg.lstsq(np.vstack([design, penalty]), np.pad(y, (0, len(penalty))))[0]
    rss = np.sum((y - design @ params) ** 2)
    tss = np.sum((y - intercept * rows[:, 0] * (rows[:, 0] @ y) / (rows[:, 0] @ rows[:, 0])) ** 2)
    return params, rss, 1 - rss / tss


def check_solution(rows, rule, solution):
    solution, n_params = on_host(solution), rows.n_features + rule.intercept
    for i, item in enumerate(items_of(rows)):
        assert solution.n_obs[i] == item.used.sum()
        if not item.used.any():
            assert (solution.status[i], solution.rank[i]) == (Status.TOO_FEW_ROWS, 0)
            assert np.isnan([*solution.params[i], solution.residual_norm[i], solution.r2[i]]).all()
            continue
        ridge = 0.0 if rule.ridge is None else float(rule.ridge[i])
        params, rss, r2 = least_squares(item, rule.intercept, ridge)
        assert (solution.status[i], solution.rank[i]) == (Status.OK, n_params)
        assert_close(solution.params[i], params, 1e-10)
        assert_close([solution.residual_norm[i] ** 2 / rss, solution.r2[i]], [1, r2], 1e-10)
        if rule.keep_factor:
            centre, basis, pivots = solution.centre[i], solution.basis[i], solution.pivots[i]
            columns = item.rooted(centre) @ basis.T
            columns[:, 0] *= rule.intercept
            penalty = ridge * basis[:, 1:-1] @ basis[:, 1:-1].T
            assert_close(columns.T @ columns + penalty, np.diag(pivots), 1e-10)
            np.testing.assert_array_equal(np.triu(basis), np.eye(len(basis)))


@pytest.mark.parametrize(("d", "layout"), CASES)
def test_solve(target, kernels, rng, d, layout):
    rows, rule = make_rows(target, rng, d, layout, 2 * d + 12), Rule(True, 2.0**-23, False)
    check_solution(rows, rule, kernels.solve(rows, rule))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("d", [0, 3, 10])
def test_factor_with_ridge_keeps_an_orthogonal_basis(target, kernels, rng, d, intercept):
    rows = make_rows(target, rng, d, "groups", 2 * d + 12)
    rule = Rule(intercept, 2.0**-52, False, ridge=target.tensor([0.7, 0.0, 2.0]), keep_factor=True)
    check_solution(rows, rule, kernels.factor(kernels.moments(rows), rule))


@pytest.mark.parametrize("d", [3, 10])
def test_rank_rule(target, kernels, rng, d):
    x, y = rng.standard_normal((7, 16, d)).astype(np.float32), rng.standard_normal((7, 16))
    x[1, :, 0] = 0.1
    x[2] += 100  # so that float32's rounding can be resolved without repair
    x[2, :, 2] = np.float32(0.3) * x[2, :, 0] + np.float32(0.7) * x[2, :, 1]
    x[3, :, 2] = x[3, :, 0] + 1e-5 * x[3, :, 2]
    y[4, 2:] = np.nan
    y[5, 1:] = np.nan
    y[6, 3] = np.inf
    rows = Rows(target.tensor(x), target.tensor(y), None, 16)
    solution = on_host(kernels.solve(rows, Rule(True, 2.0**-23, False, min_obs=2, keep_factor=True)))
    assert [Status(code).name for code in solution.status] == [
        *("OK", "RANK_DEFICIENT", "RANK_DEFICIENT", "ILL_CONDITIONED"),
        *("RANK_DEFICIENT", "TOO_FEW_ROWS", "NONFINITE"),
    ]
    assert solution.rank.tolist() == [d + 1, d, d, 0, 2, 0, 0]
    assert np.isnan(solution.params[[3, 5, 6]]).all() and solution.residual_norm[4] == 0
    for i, dropped in [(1, [0]), (2, [2]), (4, list(range(1, d)))]:
        item, places = items_of(rows)[i], np.add(dropped, 1)
        params = least_squares(item._replace(values=np.delete(item.values, dropped, 1)), True)[0]
        assert_close(np.delete(solution.params[i], places), params, 1e-10)
        assert np.isnan(solution.params[i, places]).all() and not solution.pivots[i, places].any()
        assert not np.tril(solution.basis[i], -1)[:, places].any()


@pytest.mark.parametrize("d", [2, 9])
def test_squares_out_of_range_are_flagged(target, kernels, rng, d):
    x, y = rng.standard_normal((3, 14, d)), rng.standard_normal((3, 14))
    x[1, :, -1] *= 1e160
    x[2, :, 0] *= 1e-170
    solution = kernels.solve(Rows(target.tensor(x), target.tensor(y), None, 14), Rule(True, 2.0**-52, False))
    assert solution.status.tolist() == [Status.OK, Status.ILL_CONDITIONED, Status.ILL_CONDITIONED]


@pytest.mark.parametrize("d", [2, 9])
def test_repair_pass_judges_pivots_by_the_rounding_carried(target, kernels, rng, d):
    x, y = rng.standard_normal((3, 30, d)), rng.standard_normal((3, 30))
    x[:, :, 1] += 100 * x[:, :, 0]
    rounding = np.tile(1e-9 * np.eye(d + 1), (3, 1, 1))
    rounding[1:, 0, 0] = 0.5  # column 1 inherits a hundred times this, more than it has of its own
    rounding[2, 1, 0] = 50  # unless it carries as much itself, which cancels
    sums = kernels.moments(Rows(target.tensor(x), target.tensor(y), None, 30))
    solution = kernels.factor(sums, Rule(True, 2.0**-52, False), target.tensor(rounding))
    assert solution.params.isnan().nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize(("d", "layout"), [*CASES[:6], (15, "strided"), (47, "dense")])
def test_project_and_residuals(target, kernels, rng, d, layout):
    rows = make_rows(target, rng, d, layout, 35)
    centre, params = rng.standard_normal((2, rows.n_items, d + 1))
    matrix = np.tril(rng.standard_normal((rows.n_items, d + 2, d + 2)))
    projected = kernels.project(rows, target.tensor(centre), target.tensor(matrix)).cpu().numpy()
    residuals = torch.full(rows.y.shape, 7.0, dtype=rows.y.dtype, device=target.device)
    kernels.residuals(rows, Predictors(target.tensor(params)), residuals)
    expected = np.full(rows.y.numel(), 7.0)
    for i, item in enumerate(items_of(rows)):
        padding = ((0, 0), (0, rows.longest - len(item.values)))
        assert_close(projected[i], np.pad(matrix[i] @ item.rooted(centre[i]).T, padding))
        expected[item.places] = item.values[:, -1] - params[i, 0] - item.values[:, :-1] @ params[i, 1:]
    assert_close(residuals.flatten().cpu(), expected, 16 * torch.finfo(residuals.dtype).eps)


@pytest.mark.parametrize(
    ("n_targets", "n", "n_columns", "time_first", "shifted"),
    [(35, 70, 3, True, True), (9, 20, 35, False, False), (3, 1030, 1, False, True), (2, 5, 0, True, False)],
)
def test_cross(target, kernels, rng, n_targets, n, n_columns, time_first, shifted):
    y = (rng.standard_normal((n_targets, n)) + 5).astype(np.float32)
    y[1, -1] = y[32:, 0] = np.nan
    design, roots = rng.standard_normal((n, n_columns)), rng.random(n)
    stored = target.tensor(y.T.copy()).T if time_first else target.tensor(y)
    rows = Rows(stored.new_zeros(n, 1).expand(n_targets, n, 1), stored, None, n)
    sums = kernels.cross(rows, target.tensor(design), target.tensor(roots), shifted).cpu().numpy()
    shift = y[:, :1].astype(np.float64) if shifted else np.zeros((n_targets, 1))
    z, complete = roots * (y - shift), ~np.isnan(y).any(1)
    assert_close(sums[:, 1], np.sum(z**2, 1))
    assert_close(np.delete(sums, 1, 1)[complete], np.hstack([shift, z @ design])[complete])


@pytest.mark.parametrize("far_axis", [0, 1, 2])
@pytest.mark.parametrize("d", [3, 9])
def test_offsets_past_int32(target, kernels, rng, d, far_axis):
    """Each stride fits int32, and its multiples do not. Pages that nobody touches take no memory."""
    shape, strides = (3, 12, d), [12 * d, d, 1]
    strides[far_axis] = 2**31 // (shape[far_axis] - 1) + 1001
    size = 2**31 + 2**16
    if target.name == "cuda":
        memory = torch.empty(size, device=target.device)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE | 0x4000), dtype=torch.float32)
    x = memory.as_strided(shape, strides).copy_(target.tensor(rng.standard_normal(shape)))
    check_moments(kernels, Rows(x, x[..., -1], None, 12))
