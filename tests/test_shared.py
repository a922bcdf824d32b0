"""Many targets with one design, in the Triton kernel that takes them together, against a fit of each."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytest.importorskip("triton")

from cards import GPUS, planning_for

from gpureg import Status, fit
from gpureg.algebra import local, shared
from gpureg.kernels.cuda import plan
from gpureg.kernels.cuda import shared as kernel


@pytest.fixture
def together(monkeypatch):
    """Send even a few targets to that kernel, and count its calls."""
    monkeypatch.setattr(plan, "pays_to_share", lambda shape: shape.n_items > 1)
    monkeypatch.setattr(local, "factors_each", lambda *_: True)
    monkeypatch.setattr(kernel, "_tables_of", mock.Mock(wraps=kernel._tables_of))
    return kernel._tables_of


def assert_equals_separate_fits(target, X, y, rtol=1e-9, **options):
    result = target.run(fit, X, y.T.copy(), axis=0, **options)
    with mock.patch.object(plan, "pays_to_share", lambda _: False):
        own = target.run(fit, np.tile(X, (len(y), 1, 1)), y, **options)
    for field in ("status", "n_obs", "rank", "params", "rss", "r2", *["stderr"] * ("cov" in options)):
        assert_allclose(getattr(result, field), getattr(own, field), rtol, 1e-12, err_msg=field)
    return result


def each_plan():
    return {plan.shared(d, gpu): (gpu, d) for gpu in GPUS for d in (3, 5, 8)}.values()


@pytest.mark.parametrize(("gpu", "d"), [*each_plan(), (GPUS[0], 17)], ids=str)
def test_every_plan(triton_target, together, rng, gpu, d):
    n, dtype = 2 * d + 13, [np.float32, np.float64][d % 2]
    X, y = rng.normal(size=(n, d)).astype(dtype), 50 + rng.normal(size=(plan.shared(d, gpu).targets + 1, n))
    y[rng.random(y.shape) < 0.1] = np.nan
    with planning_for(gpu):
        assert assert_equals_separate_fits(triton_target, X, y.astype(dtype), 1e-6, cov="classical").ok.all()
    assert together.call_count == 1


@pytest.mark.parametrize("first_gap", [0, 20, 256, 299, None])
def test_the_first_gap_may_come_anywhere(triton_target, together, rng, first_gap):
    X, y = rng.normal(size=(300, 3)), 1e6 + rng.normal(size=(3, 300))
    if first_gap is not None:
        y[1, first_gap::7] = np.nan
    assert assert_equals_separate_fits(triton_target, X, y).ok.all() and together.called


@pytest.mark.parametrize(
    "options",
    [{}, {"intercept": False}, {"ridge": 2.0}, {"singular": "min_norm"}, {"weights": np.arange(40.0) % 5}],
)
def test_bad_targets_get_their_own_statuses(triton_target, together, rng, options):
    X, y = rng.normal(size=(40, 3)), rng.normal(size=(8, 40))
    X[:, 1], X[[0, 4], 2] = np.arange(40) < 3, np.nan
    y[0, :3], y[1], y[2], y[3, :33], y[4, 7] = np.nan, np.nan, 7.0, np.nan, np.inf
    y[5, 4], y[6], y[7, 2:] = np.inf, 1e200 * y[6], np.nan
    y[7, 1] = -np.inf
    status = assert_equals_separate_fits(triton_target, X, y, **options).status
    assert status[[1, 4, 5, 7]].tolist() == [
        Status.TOO_FEW_ROWS,
        Status.NONFINITE,
        Status.OK,
        Status.NONFINITE,
    ]
    assert together.called


@pytest.mark.parametrize("flaw", ["infinity", "negative weight"])
def test_a_bad_row_of_the_design_harms_only_the_targets_that_use_it(triton_target, together, rng, flaw):
    X, y, weights = rng.normal(size=(20, 3)), rng.normal(size=(2, 20)), np.ones(20)
    y[0, 5] = np.nan
    X[5, 1], weights[5] = (np.inf, 1) if flaw == "infinity" else (1, -1)
    result = assert_equals_separate_fits(triton_target, X, y, weights=weights)
    assert result.status.tolist() == [Status.OK, Status.NONFINITE] and together.called


def test_targets_in_several_rounds_of_scratch(triton_target, together, rng, monkeypatch):
    monkeypatch.setattr(plan, "SCRATCH_BYTES", 8 * 15 * 32)
    X, y = rng.normal(size=(12, 3)), rng.normal(size=(40, 12))
    assert assert_equals_separate_fits(triton_target, X, y, ridge=np.arange(40.0)).ok.all()


def test_an_ill_conditioned_design_is_repaired_once(triton_target, together, rng, monkeypatch):
    monkeypatch.setattr(shared, "_FEWEST_VALUES", 0)
    monkeypatch.setattr(local, "solve_targets", mock.Mock(wraps=shared.solve_targets))
    X, y = np.linspace(2000, 2020, 25)[:, None] ** [1, 2, 3], rng.normal(size=(33, 25))
    y[3, 5] = np.nan
    assert assert_equals_separate_fits(triton_target, X, y, 1e-6, cov="classical").ok.all()
    assert local.solve_targets.call_count == 1
