"""Launch shapes of the exact Triton kernels, and the paths that only large jobs take."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

pytest.importorskip("triton")

from cards import GPUS
from test_kernels import check_moments, check_solution, make_rows, on_host

from gpureg.core.backends import kernels_for
from gpureg.kernels.cuda import plan
from gpureg.kernels.cuda.launch import WARP, Gpu
from gpureg.kernels.records import Rule
from gpureg.kernels.rows import Rows
from gpureg.kernels.rules import MAX_FEATURES

H100 = Gpu(132, 90)


def dense(n_items, n, d):
    return plan.Shape(n_items, d, n, n, 4, math.gcd(d, 4), False, False, False)


@st.composite
def shapes(draw, features):
    longest = draw(st.integers(0, 10**8))
    sizes = (draw(st.integers(0, 10**7)), draw(features), longest, draw(st.integers(0, longest)))
    return plan.Shape(*sizes, draw(st.sampled_from([4, 8])), 1, *(draw(st.booleans()) for _ in range(3)))


@settings(derandomize=True, deadline=None)
@given(shapes(st.integers(0, plan.WIDEST_NARROW)), st.sampled_from(GPUS))
def test_narrow_lanes_cover_the_items_and_keep_sums_short(shape, gpu):
    longest = min(shape.longest, plan.piece_rows(shape, gpu))
    n_programs, lanes, _ = plan.narrow(shape._replace(longest=longest), gpu)
    assert WARP % lanes == 0 and 0 <= n_programs * WARP - shape.n_items * lanes < WARP
    assert longest <= lanes * plan.LONGEST_SUM


@pytest.mark.parametrize("gpu", [H100, Gpu(24, 89)])
def test_wide_tiles_cover_every_width(gpu):
    for d in range(plan.WIDEST_NARROW + 1, MAX_FEATURES + 1):
        if d <= plan.WIDEST_TILED:
            tiling = plan.wide(dense(1, 1, d), gpu)
            assert d <= 16 * tiling.blocks <= min(tiling.width, 48 * tiling.parts)
        factor = plan.wide_factor(d)
        assert factor.lanes * factor.depth > d and factor.threads <= 1024


@pytest.mark.parametrize(
    "shape", [(1_000_000, 32, 2), (100_000, 1000, 2), (20_000, 1024, 16), (2000, 2048, 64), (64, 256, 8)]
)
def test_usual_batches_are_not_cut(shape):
    assert plan.piece_rows(dense(*shape), H100) >= shape[1]


@pytest.mark.parametrize("shape", [(1, 20_000_000, 8), (4, 1_000_000, 32)])
def test_tall_problems_fill_the_gpu(shape):
    assert shape[0] * shape[1] / plan.piece_rows(dense(*shape), H100) > 8 * H100.n_processors


def test_lanes_run_along_problems_stored_time_first():
    assert plan.narrow(dense(2_000_000, 300, 1)._replace(time_first=True), H100).lanes == 1


@pytest.mark.parametrize("lanes", [1, 32])
def test_any_number_of_lanes_is_right(target, rng, monkeypatch, lanes):
    monkeypatch.setattr(plan, "narrow", lambda shape, _: plan.Narrow(shape.n_items, lanes, 2))
    kernels, rows = kernels_for(target.device), make_rows(target, rng, 2, "groups", 70)
    check_moments(kernels, rows)
    rule = Rule(False, 2.0**-52, True, ridge=target.tensor([0.5, 0.0, 1.0]))
    check_solution(rows, rule, kernels.solve(rows, rule))


@pytest.mark.parametrize("d", [2, 9])
def test_solve_in_several_rounds_of_scratch(target, rng, monkeypatch, d):
    monkeypatch.setattr(plan, "items_in_scratch", lambda _: 3)
    kernels, rows = kernels_for(target.device), make_rows(target, rng, d, "strided", 30)
    ridge = torch.arange(4.0, dtype=torch.float64, device=target.device)
    rule = Rule(True, 2.0**-23, False, ridge=ridge, keep_factor=True)
    check_solution(rows, rule, kernels.solve(rows, rule))
    check_solution(rows, rule, kernels.factor(kernels.moments(rows), rule))


def test_very_wide_moments_in_several_rounds_of_scratch(triton_target, rng, monkeypatch):
    rows = make_rows(triton_target, rng, 65, "dense", 70)
    monkeypatch.setattr(plan, "SCRATCH_BYTES", 2 * 8 * 70 * 67)
    check_moments(kernels_for(triton_target.device), rows)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [None, 0.5])
def test_torchs_factorisation_gives_the_kernels_answers(triton_target, rng, monkeypatch, intercept, ridge):
    """Clean, collinear, nearly collinear, perfect, constant in y, empty and poisoned."""
    x, y = rng.standard_normal((7, 30, 10)), rng.standard_normal((7, 30))
    x[1, :, 4], x[2, :, 5], y[3], y[4] = 0.0, x[2, :, 0] + 1e-7 * x[2, :, 5], x[3].sum(1), 3.0
    y[5], y[6, 3] = math.nan, math.inf
    rows = Rows(triton_target.tensor(x), triton_target.tensor(y), None, 30)
    ridges = ridge and triton_target.tensor([ridge] * 7)
    rule = Rule(intercept, 2.0**-52, True, ridge=ridges, keep_root=True, keep_factor=True)
    kernels = kernels_for(triton_target.device)
    expected = on_host(kernels.solve(rows, rule))
    monkeypatch.setattr(plan, "WIDEST_ELIMINATED", 9)
    monkeypatch.setattr(plan, "items_in_scratch", lambda _: 4)
    with mock.patch.object(torch.linalg, "cholesky_ex", wraps=torch.linalg.cholesky_ex) as cholesky:
        found = on_host(kernels.solve(rows, rule))
    assert cholesky.call_count == 2
    for name, field in expected._asdict().items():
        if field is not None:
            assert_allclose(getattr(found, name), field, rtol=1e-9, atol=1e-12, err_msg=name)
