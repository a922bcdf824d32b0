"""With every setting given, `fit_sgd` is the textbook loop, in every layout and with every option."""

import collections
import math
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from textbook import problems, row_order, textbook

import gpureg
from gpureg import Status
from gpureg.core import backends, chunks
from gpureg.iterative import histories, schedules
from gpureg.iterative.options import rates_of
from gpureg.kernels.rows import Rows

PLAIN = {"lr": 0.05, "batch_size": 4, "epochs": 2}


pytestmark = pytest.mark.usefixtures("packs_of_sixteen")


def assert_matches(fit, X, y, history="epoch", rtol=1e-11, **options):
    expected = textbook(X, y, **options)
    curve = expected.history[history]
    assert fit.status == Status.OK
    assert fit.n_iter == expected.n_iter
    assert_allclose(fit.params, expected.params, rtol=rtol, atol=rtol)
    assert_allclose(fit.rss, expected.rss, rtol=10 * rtol)
    assert_allclose(fit.history[: len(curve)], curve, rtol=10 * rtol)
    assert np.isnan(fit.history[len(curve) :]).all()


def sgd(target, X, y, **options):
    return target.run(gpureg.fit_sgd, X, y, standardize=False, **options)


@pytest.mark.parametrize(
    ("n_problems", "n", "d", "batch_size"),
    [
        (17, 10, 2, 4),  # more problems than lanes, and a short last minibatch
        (2, 5, 0, 2),  # the intercept alone
        (1, 5, 1, 1),
        (2, 7, 5, 100),  # a minibatch longer than the data
        (2, 9, 13, 5),  # the narrowest that is packed along
        (1, 12, 40, 9),
        (1, 270, 3, 260),  # a minibatch of several chunks or tiles
        (1, 6, 1024, 3),
    ],
)
def test_matches_autograd(target, rng, n_problems, n, d, batch_size):
    X, y = problems(rng, (n_problems,), n, d)
    options = {"lr": 0.1 / (1 + d), "batch_size": batch_size, "epochs": 2, "seed": 7}
    fit = sgd(target, X, y, **options)
    for b in {0, n_problems - 1}:
        assert_matches(fit[b], X[b], y[b], **options)
    tss = ((y - y.mean(1, keepdims=True)) ** 2).sum(1)
    assert_allclose(fit.r2, 1 - fit.rss / tss, rtol=1e-9)


@pytest.mark.parametrize("d", [2, 16])
def test_float32(target, rng, d):
    X, y = problems(rng, (16,), 12, d, np.float32) if d == 2 else problems(rng, (2,), 12, d, np.float32)
    fit = sgd(target, X, y, **PLAIN)
    assert fit.params.dtype == fit.history.dtype == np.float32
    assert_matches(fit[1], X[1], y[1], rtol=2e-6, **PLAIN)


@pytest.mark.parametrize(("n_problems", "d"), [(16, 2), (2, 14)])
@pytest.mark.parametrize(
    ("history", "shuffle", "intercept"),
    [("epoch", "once", True), ("full", "none", False), ("step", "epoch", True)],
)
def test_every_option_at_once(target, rng, n_problems, d, history, shuffle, intercept):
    X, y = problems(rng, (n_problems,), 11, d)
    weights, ridge = 1e3 * rng.uniform(0.2, 3, y.shape), 1e3 * rng.uniform(0, 2, n_problems)
    X[1, 4, 1], y[1, 5], weights[1, 6], weights[1, 7] = np.nan, np.nan, np.nan, 0.0  # one whole minibatch
    X[1, 7, 0] = np.inf  # in an absent row
    init = rng.standard_normal((n_problems, d + intercept))
    options = PLAIN | {
        "lr": 0.02,
        "momentum": 0.5,
        "schedule": [1, 0.5],
        "shuffle": shuffle,
        "intercept": intercept,
    }
    fit = sgd(target, X, y, weights=weights, ridge=ridge, init=init, history=history, **options)
    assert fit.n_obs[:2].tolist() == [11, 7]
    for b in (0, 1):
        assert_matches(
            fit[b], X[b], y[b], history, weights=weights[b], ridge=ridge[b], init=init[b], **options
        )


@pytest.mark.parametrize("history", ["epoch", "step"])
def test_groups_in_any_order(target, rng, history):
    labels = rng.permutation(np.repeat(list("abcde"), [5, 9, 5, 1, 3]))
    X, y = problems(rng, (), len(labels), 2)
    weights = rng.uniform(0.5, 2, len(y))
    fit = sgd(target, X, y, groups=labels, weights=weights, history=history, **PLAIN)
    assert fit.history.shape == (5, 2 if history == "epoch" else 6)
    for label in "abcde":
        own = labels == label
        assert_matches(fit.group(label), X[own], y[own], history, weights=weights[own], **PLAIN)


@pytest.mark.parametrize("d", [16, 35])
def test_wide_rows_with_a_gap_in_one_tile(rng, d):
    X, y = problems(rng, (), 600, d)
    X[300, d - 1], options = np.nan, {"lr": 0.01, "batch_size": 99, "epochs": 1}
    fit = gpureg.fit_sgd(X, y + 100, standardize=False, **options)
    assert_matches(fit, X, y + 100, **options)
    assert fit.n_obs == 599
    assert_allclose(1 - fit.r2, fit.rss / (599 * np.delete(y, 300).var()), rtol=1e-10)


def test_many_problems_of_middling_width(compiled_target, rng):
    X, y = problems(rng, (19,), 10, 24)
    options = PLAIN | {"lr": 0.01}
    assert_matches(sgd(compiled_target, X, y, **options)[18], X[18], y[18], **options)


def test_offsets_with_an_empty_group(target, rng):
    X, y = problems(rng, (), 11, 1)
    fit = sgd(target, X, y, offsets=[0, 6, 6, 11], **PLAIN)
    assert fit.status.tolist() == [Status.OK, Status.TOO_FEW_ROWS, Status.OK]
    assert_matches(fit[2], X[6:], y[6:], **PLAIN)


def test_shared_design_rows_first_and_strided(target, rng):
    X, y = rng.standard_normal((9, 4))[:, ::2], rng.standard_normal((9, 4, 5))
    y[3, 2, 1] = np.nan
    fit = sgd(target, X, y, axis=0, **PLAIN)
    assert fit.coef.shape == (4, 5, 2)
    assert_matches(fit[2, 1], X, y[:, 2, 1], **PLAIN)
    assert_matches(fit[3, 4], X, y[:, 3, 4], **PLAIN)


@pytest.mark.parametrize(("d", "piece_rows"), [(2, 100), (33, 100), (33, 6)])  # by moments, or by variances
def test_standardize_is_the_loop_on_scaled_data(target, monkeypatch, rng, d, piece_rows):
    monkeypatch.setattr(backends.kernels_for(target.device), "piece_rows", lambda rows: piece_rows)
    X, y = problems(rng, (), 10, d)
    X, y = X * np.logspace(3, -3, d) + np.logspace(6, 0, d), 50 * y + 1e4
    fit = target.run(gpureg.fit_sgd, X, y, **PLAIN)
    scaled = textbook((X - X.mean(0)) / X.std(0), (y - y.mean()) / y.std(), **PLAIN)
    coef = scaled.params[1:] * y.std() / X.std(0)
    assert_allclose(fit.params, [y.mean() + scaled.params[0] * y.std() - coef @ X.mean(0), *coef], rtol=1e-9)
    assert_allclose(fit.history, np.array(scaled.history["epoch"]) * y.var(), rtol=1e-9)
    assert_allclose(fit.rss, scaled.rss * y.var(), rtol=1e-9)
    resumed = target.run(gpureg.fit_sgd, X, y, init=fit.params, **PLAIN | {"lr": 1e-30})
    assert_allclose(resumed.params, fit.params, rtol=1e-9)


def test_wide_scaling_with_gaps_constants_and_bad_problems(target, rng):
    X, y = problems(rng, (3,), 52, 33)
    X[0, :17, 5], X[0, :, 7], X[1, 3, 3], y[2] = np.nan, 0.1, np.inf, np.nan
    options = {"lr": 0.01, "batch_size": 52, "epochs": 2, "ridge": [0, 1, 1], "init": 0.5}
    fit = target.run(gpureg.fit_sgd, X, y, **options)
    assert fit.status.tolist() == [Status.RANK_DEFICIENT, Status.NONFINITE, Status.TOO_FEW_ROWS]
    assert np.flatnonzero(np.isnan(fit.coef[0])).tolist() == [7]
    by_moments = gpureg.fit_sgd(X, y, weights=np.ones(52), **options)
    assert_allclose(fit.params, by_moments.params, rtol=1e-9)
    assert_allclose(fit.history, by_moments.history, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "multipliers"), [("cosine", [1, 0.75, 0.25]), ("invscaling", [1, 2**-0.5, 3**-0.5])]
)
def test_named_schedules(rng, name, multipliers):
    X, y = problems(rng, (), 10, 2)
    options = PLAIN | {"epochs": 3}
    fit = gpureg.fit_sgd(X, y, standardize=False, schedule=name, **options)
    assert_matches(fit, X, y, schedule=multipliers, **options)


@pytest.mark.parametrize("n_problems", [1, 16])
def test_tol_stops_each_problem_by_itself(target, rng, n_problems):
    X, y = problems(rng, (n_problems,), 8, 1, noise=0)
    X = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)
    noise = X[..., 0] ** 2 - 1 - X[..., 0] * (X[..., 0] ** 3).mean(1, keepdims=True)  # which no line explains
    y = (1 + X[..., 0] + noise) * np.logspace(0, -2, n_problems)[:, None]
    options = {"lr": 0.4, "batch_size": 8, "epochs": 45, "tol": 1e-6, "momentum": 0.3}
    fit = sgd(target, X, y, history="full", **options)
    assert fit.history.shape == (n_problems, 45)
    assert 16 < fit.n_iter[0] < 45  # so its momentum went from one launch to the next
    for b in {0, n_problems - 1}:
        expected = textbook(X[b], y[b], **options)
        assert (fit.n_iter[b], fit.status[b]) == (expected.n_iter, Status.OK)
        assert_allclose(fit.params[b], expected.params, rtol=1e-12)
        assert_array_equal(np.isnan(fit.history[b]), np.arange(45) >= expected.n_iter)


@pytest.mark.parametrize(("n_problems", "d"), [(16, 1), (5, 13)])
@pytest.mark.parametrize("standardize", [False, True])
def test_bad_problems_get_a_status_and_change_no_other(target, rng, n_problems, d, standardize):
    X, y = problems(rng, (n_problems,), d + 7, d)
    options = PLAIN | {"lr": 0.02, "standardize": standardize, "min_obs": 3}
    clean = target.run(gpureg.fit_sgd, X, y, **options)
    X[0, 2, 0], y[1], y[2, 2:], X[3] = np.inf, np.nan, np.nan, X[3] * 1e4
    fit = target.run(gpureg.fit_sgd, X, y, **options)
    scaled_up = Status.OK if standardize else Status.DIVERGED
    assert fit.status[:5].tolist() == [
        Status.NONFINITE,
        Status.TOO_FEW_ROWS,
        Status.TOO_FEW_ROWS,
        scaled_up,
        0,
    ]
    assert np.isnan(fit.params[~fit.ok]).all() and np.isnan(fit.rss[~fit.ok]).all()
    assert np.isnan(fit.history[:3]).all() and not fit.n_iter[:3].any()
    assert_array_equal(fit.params[4:], clean.params[4:])
    assert_array_equal(fit.history[4:], clean.history[4:])


def test_nan_policies_and_negative_weights(target, rng):
    X, y = problems(rng, (3,), 6, 1)
    y[0, 1] = np.nan
    assert sgd(target, X, y, nan_policy="propagate", **PLAIN).status.tolist() == [Status.NONFINITE, 0, 0]
    weights = np.ones((3, 6))
    weights[1, 2] = -1
    assert sgd(target, X, y, weights=weights, **PLAIN).status.tolist() == [0, Status.NONFINITE, 0]
    with pytest.raises(ValueError, match=r"y\[0, 1\] is NaN"):
        sgd(target, X, y, nan_policy="raise", **PLAIN)


def test_a_far_start_that_improves_has_not_diverged(rng):
    X, y = problems(rng, (), 10, 2)
    assert gpureg.fit_sgd(X, y, init=1e6, standardize=False, **PLAIN).status == Status.OK
    from_nan = gpureg.fit_sgd(X, y, init=[np.nan, 2, np.nan], standardize=False, **PLAIN)
    assert_matches(from_nan, X, y, init=[0, 2, 0], **PLAIN)


@pytest.mark.parametrize(("n_problems", "d"), [(16, 2), (2, 13)])
def test_a_sweep_is_the_separate_calls(target, rng, n_problems, d):
    X, y = problems(rng, (n_problems,), 8, d)
    rates = [0.001, 0.05, 50]
    fit = sgd(target, X, y, **PLAIN | {"lr": rates})
    assert fit.sweep.shape == (3, n_problems) and fit.sweep.history.shape == (3, n_problems, 2)
    assert (fit.sweep.status[2] == Status.DIVERGED).all()
    for k in (0, 1):
        assert_matches(fit.sweep[k, 1], X[1], y[1], **PLAIN | {"lr": rates[k]})
    best = np.nanargmin(fit.sweep.rss, 0)
    assert_array_equal(fit.lr, np.array(rates)[best])
    assert_array_equal(fit.history, fit.sweep.history[best, np.arange(n_problems)])
    assert_array_equal(fit[1].sweep.params, fit.sweep.params[:, 1])


def test_a_grouped_sweep_to_a_tolerance(rng):
    X, y = problems(rng, (), 60, 2, noise=0)
    fit = gpureg.fit_sgd(X, y, groups=np.arange(60) % 2, lr=[1e-4, 0.3, 10], epochs=300, tol=1e-14)
    assert fit.sweep.status.T.tolist() == [[Status.NOT_CONVERGED, Status.OK, Status.DIVERGED]] * 2
    assert fit.sweep.group(1).n_iter[0] == 300 and fit.lr.tolist() == [0.3, 0.3]
    assert_allclose(fit.predict(X, groups=np.arange(60) % 2), y, atol=1e-4)


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 2)])
@pytest.mark.parametrize("options", [{}, PLAIN | {"standardize": False}, {"lr": [0.1, 1], "history": "step"}])
def test_empty_inputs(target, shape, options):
    fit = target.run(gpureg.fit_sgd, np.zeros(shape), np.zeros(shape[:2]), **options)
    assert fit.status.tolist() == [Status.TOO_FEW_ROWS] * shape[0]
    assert fit.params.shape == (shape[0], 3) and len(fit.history) == shape[0]


@pytest.mark.parametrize("n", [140_000, 530_000])  # on the CPU, packed along, and read in place
def test_a_problem_too_large_for_the_cache(rng, n):
    X, y = problems(rng, (), n, 2)
    X[::7, 0] = np.nan
    options = {"lr": 0.5, "batch_size": n // 3 + 5, "epochs": 1, "weights": rng.uniform(0, 2, n)}
    fit = gpureg.fit_sgd(X, y, standardize=False, history="full", **options)
    assert_matches(fit, X, y, "full", **options)


@pytest.mark.parametrize(("grouped", "d"), [(False, 3), (True, 3), (False, 8), (False, 14)])
def test_chunks_ranges_and_a_lazy_history_change_nothing(monkeypatch, rng, grouped, d):
    X, y = problems(rng, (40,), 50, d)
    X[..., 1] += X[..., 0] * np.linspace(0, 6, 40)[:, None]
    layout = {"groups": rng.integers(0, 40, 2000)} if grouped else {}
    X, y = (X.reshape(-1, 3), y.ravel()) if grouped else (X, y)
    options = layout | {"momentum": 0.3, "history": "step", "init": rng.standard_normal((40, d + 1))}
    whole = gpureg.fit_sgd(X, y, **options)
    monkeypatch.setattr(chunks, "_SCRATCH_BYTES", 30_000)
    monkeypatch.setattr(schedules, "_ORDER_PLACES", 5000)
    monkeypatch.setattr(histories, "_EAGER_HISTORY", 0)
    cut = pickle.loads(pickle.dumps(gpureg.fit_sgd(X, y, **options)))
    assert cut.tensors.training.history is None and len(set(cut.n_iter)) > 3
    for field in ("params", "lr", "rss", "n_iter"):
        assert_array_equal(getattr(cut, field), getattr(whole, field))
    assert_array_equal(cut[7].history, whole.history[7])
    assert_array_equal(cut.history, whole.history)


def test_ranges_do_not_move_the_epoch_at_which_a_problem_gives_up(monkeypatch, rng):
    x = rng.uniform(0, 1, (300, 1))
    monkeypatch.setattr(schedules, "_ORDER_PLACES", 300 * 100)
    fit = gpureg.fit_sgd(gpureg.polynomial_features(x, 9), np.sin(12 * x[:, 0]))
    assert (fit.status, fit.n_iter) == (Status.NOT_CONVERGED, 512)


@pytest.mark.parametrize("options", [{}, {"lr": [0.01, 0.1], "epochs": 3}])
def test_a_history_of_steps_takes_memory_for_the_steps_taken(compiled_target, rng, options):
    offsets = np.cumsum([0, *[50] * 500, 100_000, *[50] * 500])
    X, y = problems(rng, (), offsets[-1], 2)
    fit = compiled_target.run(gpureg.fit_sgd, X, y, offsets=offsets, history="step", **options)
    n_steps = ((fit.sweep or fit).n_iter * -(-np.diff(offsets) // 32)).sum()
    assert fit.tensors.training.history is None
    assert n_steps <= sum(piece.losses.numel() for piece in fit.setup.curves.pieces) < 4 * n_steps
    for group in (3, 500):
        own = slice(*offsets[group : group + 2])
        alone = compiled_target.run(gpureg.fit_sgd, X[own], y[own], history="step", **options).history
        assert_allclose(fit[group].history[: len(alone)], alone, rtol=1e-9)
        assert np.isnan(fit[group].history[len(alone) :]).all()


@pytest.mark.parametrize(("flag", "name"), [(True, "epoch"), (False, "none"), (np.False_, "none")])
def test_shuffle_takes_a_flag(rng, flag, name):
    X, y = problems(rng, (), 10, 2)
    assert_matches(
        gpureg.fit_sgd(X, y, standardize=False, shuffle=flag, **PLAIN), X, y, shuffle=name, **PLAIN
    )


def test_tensors_integers_and_torch_defaults(rng):
    X, y = rng.integers(-3, 4, (2, 9, 2)), rng.integers(-3, 4, (2, 9))
    with torch.device("meta"):
        fit = gpureg.fit_sgd(torch.from_numpy(X), torch.from_numpy(y), groups=None, tol=1e-3)
    assert fit.params.dtype == torch.float64
    assert_array_equal(fit.params, gpureg.fit_sgd(X * 1.0, y * 1.0, tol=1e-3).params)


@pytest.mark.parametrize("function", [gpureg.fit_sgd, gpureg.fit_gd])
def test_no_gradients_are_recorded(rng, function):
    X, y, ridge, init = (
        torch.tensor(a, requires_grad=True) for a in (*problems(rng, (), 9, 1), 1.0, [1.0, 0.0])
    )
    fit = function(X, y, ridge=ridge, init=init, weights=y**2)
    assert fit.ok and not fit.params.requires_grad and not fit.rss.requires_grad


@pytest.mark.parametrize("lengths", [[1], [2], [257], [70, 5, 3, 0]])
def test_both_back_ends_have_the_same_row_order(target, lengths):
    seed = schedules.Schedule.of(rates_of(1.0), None, 1, "epoch", 3, None).seed
    edges = target.tensor(np.cumsum([0, *lengths])) if len(lengths) > 1 else None
    kernels = backends.kernels_for(target.device)
    order = kernels.row_order(edges, lengths[0], sum(lengths), seed, range(5, 7), target.device)
    assert order.tolist() == [[row for n in lengths for row in row_order(n, 3, epoch)] for epoch in (5, 6)]


def orders(n, count):
    return backends.kernels_for(backends.CPU).row_order(None, n, n, 12345, range(count), backends.CPU).numpy()


@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_every_order_of_a_few_rows_is_as_likely(n):
    counts = collections.Counter(map(bytes, orders(n, 500 * math.factorial(n))))
    assert len(counts) == math.factorial(n)
    assert 400 < min(counts.values()) <= max(counts.values()) < 600  # 4.5 standard deviations


@pytest.mark.parametrize("n", [17, 65, 300, 1000])
def test_rows_and_their_neighbours_are_well_mixed(n):
    order = orders(n, 20_000)
    assert_array_equal(np.sort(order), np.broadcast_to(np.arange(n), order.shape))
    gaps = [(order[:, 0] - order[:, other]) % n - 1 for other in (1, 2, 16)]
    for values, size in [(order[:, 0], n), (order[:, -1], n), *((gap, n - 1) for gap in gaps)]:
        expected = len(values) / size
        chi_squared = ((np.bincount(values, minlength=size) - expected) ** 2 / expected).sum()
        assert chi_squared < size + 5 * math.sqrt(2 * size)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": 0}, ValueError, "lr must be above 0"),
        ({"lr": "fast"}, ValueError, "lr must be 'auto'"),
        ({"lr": []}, ValueError, "flat sequence"),
        ({"lr": [[0.1]]}, ValueError, "flat sequence"),
        ({"lr": [0.1, np.nan]}, ValueError, "lr must be above 0"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"epochs": 2.5}, TypeError, "epochs must be a whole number"),
        ({"tol": -1}, ValueError, "tol must be at least 0"),
        ({"momentum": 1}, ValueError, "below 1"),
        ({"shuffle": 1}, ValueError, "shuffle must be one of"),
        ({"seed": None}, TypeError, "seed must be a whole number"),
        ({"schedule": "linear"}, ValueError, "schedule must be one of"),
        ({"schedule": [1, 1], "epochs": 3}, ValueError, "one for each epoch"),
        ({"history": "all"}, ValueError, "history must be one of"),
        ({"standardize": "yes"}, TypeError, "True or False"),
        ({"init": [0, 0]}, ValueError, r"must be \(\.\.\., 3\): the intercept"),
        ({"init": np.zeros((5, 3))}, ValueError, "one for each problem"),
        ({"init": [0, 0, np.inf]}, ValueError, "infinity"),
    ],
)
def test_bad_calls(options, error, message):
    with pytest.raises(error, match=message):
        gpureg.fit_sgd(np.zeros((2, 4, 2)), np.zeros((2, 4)), **options)


@pytest.mark.parametrize(
    ("n_items", "n", "d", "batch_size", "expected"),
    [  # items, rows and warps in a program, and programs, on 132 processors
        (100_000, 1000, 2, 50, (16, 64, 1, 132 * 8)),
        (100_000, 1000, 2, 10, (16, 16, 1, 132 * 16)),
        (20_000, 1024, 16, 32, (1, 32, 2, 20_000)),
        (4000, 2048, 64, 64, (1, 64, 4, 4000)),
        (100_000, 10**6, 2, 50, (1, 64, 2, 100_000)),  # too long to pack
    ],
)
def test_launch_shapes(monkeypatch, n_items, n, d, batch_size, expected):
    pytest.importorskip("triton")
    monkeypatch.undo()  # the small packs of the other tests
    from gpureg.kernels.cuda import launch, plan, training_plan

    x = torch.empty(n_items, n, d, dtype=torch.float32, device="meta")
    shape = plan.shape_of(Rows(x, x.new_empty(n_items, n), None, n))
    tiling = training_plan.sgd(
        shape, training_plan.Load(batch_size, 4, False, min(d, 4), 0), launch.Gpu(132, 90)
    )
    assert (tiling.items, tiling.rows, tiling.warps, tiling.n_programs) == expected
    assert 4 * tiling.n_programs * tiling.scratch <= 1 << 29


def test_remembered_options_keep_their_types_and_values_apart(rng):
    X, y = problems(rng, (), 20, 2)
    rate = torch.tensor(0.125)
    assert gpureg.fit_sgd(X, y, lr=rate, epochs=1).lr == 0.125
    assert gpureg.fit_sgd(X, y, lr=rate.mul_(0.5), epochs=1).lr == 0.0625
    gpureg.fit_sgd(X, y, epochs=1)
    with pytest.raises(TypeError, match="epochs must be a whole number"):
        gpureg.fit_sgd(X, y, epochs=True)
