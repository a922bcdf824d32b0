"""The launches and waits of warm exact fits on a GPU."""

import pytest
import torch

import gpureg

pytest.importorskip("triton")
from work import work_of


def problems(*shape, dtype=torch.float32):
    """Untouched pages take no memory, so shapes can be the real ones."""
    return torch.empty(shape, dtype=dtype), torch.empty(shape[:-1], dtype=dtype)


def assert_within(work, launches, waits):
    assert 0 < len(work.launches) <= launches and len(work.waits) <= waits, work


@pytest.mark.parametrize(
    ("shape", "launches"),
    [
        ((1_000_000, 32, 2), 1),
        ((64, 256, 8), 1),
        ((30, 40, 100, 3), 1),
        ((20_000, 1024, 16), 2),
        ((4_000, 2048, 64), 2),
        ((1, 20_000_000, 8), 4),
        ((3, 1_000_000, 20), 4),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_dense_fit(shape, launches, dtype):
    X, y = problems(*shape, dtype=dtype)
    assert_within(work_of(lambda: gpureg.fit(X, y).coef, run_kernels=False), launches, 1)
    assert_within(work_of(lambda: gpureg.fit(X, y, repair=False).coef, run_kernels=False), launches, 0)


@pytest.mark.parametrize(
    ("options", "fields", "launches"),
    [
        ({"cov": "classical"}, ["stderr"], 2),
        ({"cov": "classical"}, ["stderr", "pvalue"], 3),
        ({"cov": "classical"}, ["log_pvalue"], 2),
        ({"cov": "HC3"}, ["stderr", "pvalue"], 5),
        ({"cov": "HAC", "lags": 5}, ["stderr", "pvalue"], 5),
    ],
)
@pytest.mark.parametrize("d", [5, 8])
def test_errors_and_tests(options, fields, launches, d):
    X, y = problems(200_000, 252, d)

    def call():
        result = gpureg.fit(X, y, **options)
        return [getattr(result, field) for field in fields]

    assert_within(work_of(call, run_kernels=False), launches, 1)


@pytest.mark.parametrize("cov", [None, "classical"])
@pytest.mark.parametrize(("d", "width"), [(1, 2000), (4, 1000), (8, 500)])
def test_a_shared_design(cov, d, width):
    X, cube = torch.empty(300, d), torch.empty(300, 1000, width)

    def call():
        result = gpureg.fit(X, cube, axis=0, cov=cov)
        return result.stderr if cov else result.coef

    assert_within(work_of(call, run_kernels=False), 8, 2)


def test_forward_and_backward():
    X, y = (part.requires_grad_() for part in problems(100_000, 256, 8))
    work = work_of(lambda: torch.autograd.grad(gpureg.fit(X, y).coef.sum(), (X, y)), run_kernels=False)
    assert_within(work, 6, 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it takes the interpreter")
def test_singular_and_repaired_problems(rng):
    X, y = torch.tensor(rng.normal(size=(20, 12, 2))), torch.tensor(rng.normal(size=(20, 12)))
    X[0, :, 1], X[1, :, 1], X[2, :, 1] = 3.0, 2 * X[1, :, 0], X[2, :, 0] + 1e-7 * X[2, :, 1]
    y[3], y[4] = X[3].sum(1), X[4].sum(1) + 1e-5 * y[4]
    results = []
    work = work_of(lambda: results.append(gpureg.fit(X, y)))
    assert_within(work, 12, 3)
    assert {"_refine", "_rotate_items"} <= set(work.launches)
    assert results[-1].status.tolist() == [1, 1] + [0] * 18


@pytest.mark.skipif(torch.cuda.is_available(), reason="it takes the interpreter")
@pytest.mark.parametrize(
    ("function", "options", "launches", "waits"),
    [
        (gpureg.fit, {"bounds": (0, None)}, 10, 3),
        (gpureg.fit, {"lasso": 0.1}, 10, 3),
        (gpureg.fit_cv, {"ridge": [0.1, 1, 10]}, 29, 9),
    ],
)
def test_penalties(rng, function, options, launches, waits):
    X, y = torch.tensor(rng.normal(size=(4, 12, 2))), torch.tensor(rng.normal(size=(4, 12)))
    assert_within(work_of(lambda: function(X, y, **options).coef), launches, waits)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it takes the interpreter")
@pytest.mark.parametrize(
    ("function", "options", "launches", "waits"),
    [(gpureg.fit_glm, {"family": "poisson"}, 7, 2), (gpureg.fit_robust, {"max_iter": 2}, 2, 1)],
)
def test_other_losses(rng, function, options, launches, waits):
    X, y = torch.tensor(rng.normal(size=(4, 12, 2))), torch.tensor(rng.poisson(3, (4, 12)) * 1.0)
    work = work_of(lambda: function(X, y, **options).coef)
    assert_within(work, launches, waits)
    assert work.launches.count("_narrow_reweighted") == 1
