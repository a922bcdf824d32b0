"""Every plan that a supported GPU can get gives the right answer, whichever GPU or interpreter runs it."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose

pytest.importorskip("triton")

from cards import GPUS, Job, by_plan, covering, planning_for, rows_like, shapes, wide_plans
from reference import least_squares, noisy_problems
from test_kernels import assert_close, check_moments, check_solution, items_of

import gpureg
from gpureg.kernels import cuda, training
from gpureg.kernels.cuda import plan, training_plan
from gpureg.kernels.cuda.launch import WARP, Gpu
from gpureg.kernels.predictions import Predictors
from gpureg.kernels.records import Rule
from gpureg.kernels.rows import Rows

SIZES = {"n_items": (1, 1000, 10**7), "n_rows": (1, 8, 16, 32, 64, 256, 1000, 10**4, 10**5, 10**6, 10**8)}


def test_no_planner_is_left_out():
    """A new use of the GPU's properties needs a test. Those of SGD are in test_cards_sgd.py.

    `resident_warps` lets fewer programs take turns, which test_rolling.py and test_repair.py cover, and
    `is_roomy` matters only to the assembler.
    """
    planners = {
        name
        for module in (plan, training_plan)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if "gpu" in inspect.signature(function).parameters and not name.startswith("_")
    }
    assert planners == {
        "narrow",
        "narrow_steps",
        "programs_with_scratch",
        "wide",
        "cross",
        "shared",
        "piece_rows",
        "row_splits",
        "sgd",
        "is_roomy",
        "resident_warps",
    }
    readers = {
        path.stem
        for path in Path(cuda.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in Gpu._fields
    }
    assert readers == {"plan", "training_plan"}


@pytest.mark.parametrize(("capability", "d"), [(86, 35), (89, 35), (100, 47), (120, 71)])
def test_a_wide_unaligned_fit_without_float64_tensor_cores(triton_target, rng, capability, d):
    """The ridge keeps a wrong matrix from being flagged and then repaired."""
    X, y = noisy_problems(rng, (d + 9,), d)
    with planning_for(Gpu(48, capability)):
        result = triton_target.run(gpureg.fit, X, y, ridge=1.0)
    assert result.ok
    assert_allclose(result.params, least_squares(X, y, ridge=1.0)[0], rtol=1e-9)


@pytest.mark.parametrize(
    ("tiling", "job"),
    [
        pytest.param(tiling, job, id=str(job))
        for tiling, jobs in wide_plans().items()
        for job in covering(jobs)
    ],
)
def test_wide_moments(triton_target, monkeypatch, tiling, job):
    rows = rows_like(job.shape, 1, 16 * tiling.tiles + 3, triton_target.device)
    assert plan.wide(plan.shape_of(rows)._replace(typical=job.shape.typical), job.gpu) == tiling
    monkeypatch.setattr(plan, "wide", lambda *_: tiling)
    check_moments(cuda, rows)


def narrow_plans():
    jobs = (Job(gpu, shape) for shape in shapes(range(plan.WIDEST_NARROW + 1), **SIZES) for gpu in GPUS)
    return by_plan(lambda job: plan.narrow(job.shape, job.gpu)[1:], jobs)


@pytest.mark.parametrize(
    ("tiling", "job"),
    [
        pytest.param(tiling, job, id=f"{tiling} {job}")
        for tiling, jobs in narrow_plans().items()
        for job in covering(jobs)
    ],
)
def test_narrow_moments_fits_and_losses(triton_target, rng, monkeypatch, tiling, job):
    """Jobs that get some of these plans are too large to interpret, so the plan is imposed on a small one."""
    (lanes, unroll), d = tiling, job.shape.n_features
    rows = rows_like(job.shape, min(3, WARP // lanes), max(lanes * unroll + 3, d + 5), triton_target.device)
    monkeypatch.setattr(plan, "narrow", lambda *_: plan.Narrow(1, lanes, unroll))
    check_moments(cuda, rows)
    rule = Rule(True, torch.finfo(rows.x.dtype).eps, False)
    check_solution(rows, rule, cuda.solve(rows, rule))
    params = rng.standard_normal((rows.n_items, d + 1))
    sums = cuda.loss_sums(rows, triton_target.tensor(params)).cpu()
    for i, item in enumerate(items_of(rows)):
        assert_close(sums[i, training.RSS], np.sum((item.rooted(0.0) @ np.r_[params[i], -1]) ** 2))


def step_plans():
    jobs = (Job(gpu, shape) for shape in shapes((1, 3), **SIZES) for gpu in GPUS)
    return {
        tiling: own[-1]
        for tiling, own in by_plan(lambda job: plan.narrow_steps(job.shape, job.gpu)[1:], jobs).items()
    }


@pytest.mark.parametrize(("tiling", "job"), step_plans().items(), ids=str)
def test_narrow_steps(triton_target, rng, monkeypatch, tiling, job):
    """Groups of different lengths, which need different numbers of steps."""
    (lanes, turns), sizes = tiling, [0, 9, 14] if tiling[0] < WARP else [0]
    groups = np.repeat(range(len(sizes)), [size or max(lanes * turns + 3, 12) for size in sizes])
    X = rng.normal(size=(len(groups), job.shape.n_features))
    y, options = (
        rng.poisson(np.exp(X[:, 0] * groups + 1)),
        {"groups": groups, "family": "poisson", "cov": "classical"},
    )
    monkeypatch.setattr(
        plan,
        "narrow_steps",
        lambda *_: plan.Narrow(plan.ceil_div(len(sizes) * lanes, max(lanes, WARP)), *tiling),
    )
    result = triton_target.run(gpureg.fit_glm, X, y, **options)
    for k in range(len(sizes)):
        truth = sm.GLM(y[groups == k], sm.add_constant(X[groups == k]), sm.families.Poisson()).fit(tol=1e-14)
        assert_allclose([result.params[k], result.stderr[k]], [truth.params, truth.bse], 1e-6)


@pytest.mark.parametrize(
    ("function", "count", "d", "options"),
    [
        (gpureg.fit, 9, 2, {"bounds": (-9, 9)}),
        (gpureg.fit_cv, 9, 2, {"ridge": [0.1, 1, 3, 10], "folds": 2}),
        (gpureg.fit_cv, 2, 17, {"ridge": [1.0], "folds": 2}),
        (gpureg.fit_robust, 2, 9, {"max_iter": 1}),
    ],
)
def test_one_program_takes_every_item_in_turn(triton_target, rng, monkeypatch, function, count, d, options):
    X, y = noisy_problems(rng, (count, 12), d)
    X[::2, :, 1] = X[::2, :, 0]  # which pivoting leaves to the active set
    monkeypatch.setattr(plan, "resident_warps", lambda _: 1)
    result = triton_target.run(function, X, y, **options)
    monkeypatch.undo()
    expected = function(X, y, **options)
    assert expected.backend == "cpu" and (result.status == expected.status).all()
    assert_allclose(result.predict(X), expected.predict(X), 1e-8)
    if function is gpureg.fit_cv:
        assert_allclose(result.cv_loss, expected.cv_loss, 1e-8)


def cross_plans():
    """The widest design of each plan, up to two tiles of columns."""
    return {plan.cross(n_columns, gpu): (gpu, n_columns) for gpu in GPUS for n_columns in range(50)}


@pytest.mark.parametrize("n_splits", [1, 2, 3])
@pytest.mark.parametrize(("gpu", "n_columns"), cross_plans().values(), ids=str)
def test_cross(triton_target, rng, monkeypatch, gpu, n_columns, n_splits):
    monkeypatch.setattr(plan, "row_splits", lambda *_: n_splits)
    n_targets, n = plan.cross(n_columns, gpu)[0] + 3, 37
    y, design, roots = rng.random((n_targets, n)), rng.standard_normal((n, n_columns)), rng.random(n)
    y = y.astype([np.float32, np.float64][n_splits % 2])
    stored = triton_target.tensor(y)
    with planning_for(gpu):
        rows = Rows(stored[..., None], stored, None, n)
        sums = cuda.cross(rows, triton_target.tensor(design), triton_target.tensor(roots), True)
    shift = y[:, :1].astype(np.float64)
    z = roots * (y - shift)
    assert_close(sums.cpu(), np.column_stack([shift, np.sum(z**2, 1), z @ design]))


@pytest.mark.parametrize("n_splits", [1, 2, 3])
@pytest.mark.parametrize(("d", "n"), [(2, 300), (9, 70), (49, 35)])
def test_residuals_of_three_tiles_among_any_number_of_programs(
    triton_target, rng, monkeypatch, d, n, n_splits
):
    def splits(n_programs, longest, tile_rows, gpu):
        assert plan.ceil_div(longest, tile_rows) == 3
        return n_splits

    monkeypatch.setattr(plan, "row_splits", splits)
    rows = rows_like(plan.Shape(2, d, n, n, 8, 1, False, True, False), 2, n, triton_target.device)
    params, residuals = rng.standard_normal((2, d + 1)), torch.zeros_like(rows.y)
    cuda.residuals(rows, Predictors(triton_target.tensor(params)), residuals)
    for (level, *coef), item in zip(params, items_of(rows), strict=True):
        assert_close(residuals.cpu()[item.places], item.values[:, -1] - level - item.values[:, :-1] @ coef)


def piece_lengths(d):
    return sorted({plan.piece_rows(shape, gpu) for shape in shapes([d], **SIZES) for gpu in GPUS})


@pytest.mark.parametrize(("d", "length"), [(d, length) for d in (1, 9) for length in piece_lengths(d)])
def test_a_tall_problem_in_pieces(triton_target, rng, monkeypatch, d, length):
    monkeypatch.setattr(plan, "piece_rows", lambda *_: length)
    X, y = noisy_problems(rng, (length + 5,), d)
    assert_allclose(triton_target.run(gpureg.fit, X, y).params, least_squares(X, y)[0], rtol=1e-10)
