"""The launches that the tests compile ahead of time: one line for each, and every wide tiling.

A variant calls a back-end function on host tensors. No kernel runs, so values do not matter and outputs
are never filled in; shapes, strides and types choose the kernel. Between them the variants pair each
kernel with each layout and type, at the widths where its shape changes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from cards import SHARED_KIB, covering, rows_like, wide_plans

from gpureg.kernels import cuda, training
from gpureg.kernels.cuda import labels
from gpureg.kernels.math import losses
from gpureg.kernels.predictions import Predictors
from gpureg.kernels.records import Estimated, Forms, RowGradients, Rule, Sandwich, Solution, Sums, Tests
from gpureg.kernels.reweighted import Loss
from gpureg.kernels.rows import Rows
from gpureg.kernels.windows import Calendar, Extras, Runs, Window

F32, F64 = torch.float32, torch.float64
CAPPED = 64  # bytes that wide moments may spill: their registers are capped, to fit more warps


class Variant(NamedTuple):
    call: Callable[[], object]
    may_spill: bool = False  # only beyond 32 features, or beyond 8 where a thread has an item to itself
    everywhere: bool = False  # for every GPU under both Tritons, instead of one GPU under each
    capabilities: tuple[int, ...] = tuple(SHARED_KIB)  # of the GPUs that get its plan
    spilled_bytes: int = 0  # allowed at the widest shapes that a thread holds in registers


def empty(*shape, dtype=F64):
    """Untouched pages take no memory, so shapes can be the real ones."""
    return torch.empty(shape, dtype=dtype)


def dense(batch, n, d, dtype=F32, weighted=False):
    y = empty(batch, n, dtype=dtype)
    return Rows(empty(batch, n, d, dtype=dtype), y, y if weighted else None, n)


def time_first(batch, n, d, dtype=F32):
    return Rows(empty(n, d, dtype=dtype).expand(batch, n, d), empty(n, batch, dtype=dtype).T, None, n)


def strided(batch, n, d):
    """Column-major X shared by three targets, chosen problems, weights and mixed types."""
    x, weights = empty(batch, 1, d, n, dtype=F32).mT.expand(batch, 3, n, d), empty(n).expand(batch, 3, n)
    return Rows(x, empty(batch, 3, n), weights, n, problems=empty(batch, dtype=torch.int64))


def groups(count, typical, d, dtype=F64, weighted=False, shuffled=True):
    y, ends = empty(count * typical, dtype=dtype), empty(count, dtype=torch.int64)
    index = empty(len(y), dtype=torch.int64) if shuffled else None
    return Rows(
        empty(len(y), d, dtype=dtype), y, y if weighted else None, 8 * typical, True, None, ends, ends, index
    )


def _rule(rows, full, root=False, intercept=True):
    ridge = empty(rows.n_items) if full else None
    return Rule(intercept, 2.0**-23, rows.y.dtype == F64, 3 * full, ridge, keep_root=root, keep_factor=full)


def _solution(rows, rule):
    return Solution.empty((rows.n_items,), rows.n_features, rule, rows.device)


def solve(rows, full=False, **options):
    cuda.solve(rows, _rule(rows, full, **options))


def mend(rows, **options):
    rule, items = _rule(rows, False, **options), empty(10, dtype=torch.int64)
    cuda.refine(rows, items, _solution(rows, rule))
    if rows.n_features <= 8:
        cuda.rotate_items(rows, items, rule, _solution(rows, rule))


def sandwich(rows, kind, **options):
    solution = _solution(rows, _rule(rows, False, root=True, **options))
    if kind.clustered:
        rows, solution = (
            rows._replace(labels=empty(*rows.y.shape, 1)),
            solution._replace(n_clusters=solution.n_obs),
        )
    cuda.sandwich(rows, solution, kind)


def after_a_fit(rows, robust):
    fit = _solution(rows, _rule(rows, False, root=True))
    given = Estimated(fit.params, fit.root, fit.root if robust else None, fit.r2, fit.r2, fit.n_obs, fit.rank)
    given = given._replace(n_clusters=fit.n_obs if robust else None)
    cuda.t_tests(given, Tests(stderr=fit.rounded, log_pvalue=fit.params))
    cuda.fit_forms(fit, fit.rounded)


def limited(d, **options):
    rows, counts = dense(10_000, 32, d), empty(10_001, dtype=torch.int64)
    sums, limits = Sums.empty(10_000, d, rows.device), empty(1, 2 * d + 2).expand(10_000, -1)
    rule = _rule(rows, d > 8, **options)._replace(limits=limits, keep_factor=False, repairing=False)
    cuda.factor_limited(sums, rule)
    cuda.fold_losses(sums, sums, counts, empty(20), True, 5)


def reweight(rows, kind=losses.BINOMIAL, full=False, **options):
    rule, settings = _rule(rows, full, root=True, **options), (1.3, 1e-5) if kind >= losses.HUBER else None
    offsets = empty(*rows.y.shape) if kind == losses.POISSON else None
    cuda.reweight(rows, offsets, Loss(kind, 100, True, settings), rule.ridge, _solution(rows, rule), False)


def merge(n_owners, count, d, ragged=False):
    offsets = empty(n_owners + 1, dtype=torch.int64) if ragged else None
    cuda.merge(Sums.empty(n_owners * count, d, torch.device("cpu")), n_owners, offsets)


def repair(rows):
    width = rows.n_features + 1
    cuda.factor(cuda.moments(rows), _rule(rows, True), empty(rows.n_items, width, width))


def project(rows):
    width = rows.n_features + 2
    cuda.project(rows, empty(rows.n_items, width - 1), empty(rows.n_items, width, width))
    predict(rows)


def cross(rows):
    cuda.cross(rows, empty(rows.longest, rows.n_features + 1), empty(rows.longest), True)
    rule = _rule(rows, rows.n_features > 8, root=True, intercept=rows.n_features <= 8)
    design = _solution(rows, rule._replace(keep_factor=True))
    cuda.finish_targets(
        empty(rows.n_items, rows.n_features + 3), design, empty(1), rule, _solution(rows, rule)
    )


def _runs(rows, window, halflife, dated, ridge, cov):
    """Each item stands for one run, unless the rows are dense."""
    counts, run_rows = empty(rows.n_items, dtype=torch.int64), min(32, cuda.run_within(window))
    runs = Runs(rows, counts, Calendar(*[counts] * 7) if dated else None)
    if rows.starts is None and rows.problems is None:
        runs = Runs(rows._replace(cut=-(-rows.longest // run_rows), longest=run_rows), None)
    rule = _rule(rows, ridge, root=cov)._replace(keep_factor=False, precise=True)
    extras = Extras(empty(1, dtype=torch.bool), *[empty(1)] * (2 * halflife))
    out = _solution(rows, rule)._replace(centre=None)
    return runs, Window.of_rows(window, 0.1 * halflife, 0, run_rows), rule, out, extras


def roll(rows, window, ridge=False, cov=False, dated=False):
    runs, window, *rest = _runs(rows, window, dated, dated, ridge, cov)
    cores = None
    if window.core_runs:
        triangles = cuda.summarise(runs, window)
        cores = cuda.join(runs, window, triangles, triangles, 1)
    cuda.roll(runs, window, cores, empty(10, dtype=torch.int64) if rows.n_features <= 8 else None, *rest)


def scan(rows, window, halflife=False, ridge=False, cov=False, dated=False):
    runs, window, *rest = _runs(rows, window, halflife, dated, ridge, cov)
    cuda.scan(runs, window, empty(100) if window.length > 1000 else None, *rest)


def backward(rows, wanted, n_forms=2):
    width, like_y = rows.n_features + 2, empty(*rows.y.shape, dtype=rows.y.dtype)
    out = RowGradients(
        *(empty(*rows.x.shape, dtype=rows.x.dtype), like_y, like_y),
        *(empty(*rows.y.shape, n_forms), empty(rows.n_items, width - 1)),
    )
    out = out._replace(**{name: None for name in out._fields if name not in wanted.split()})
    cuda.pull_back(rows, Forms(empty(rows.n_items, width - 1), empty(rows.n_items, n_forms, width)), out)


def sgd(rows, batch_size, history=training.EPOCH_HISTORY, full=False, automatic=False, dtype=None):
    """The textbook loop, the defaults, or every option at once."""
    n, width, automatic = rows.n_items, rows.n_features + 1, automatic or full
    dtype = dtype or rows.y.dtype  # float64 for a fit that must get close
    params, counts, order = empty(n, 1, width), empty(n, dtype=torch.int64), empty(10, 64, dtype=torch.int32)
    tensors = (empty(n, 2, width), empty(n, training.N_TERMS)) if automatic else (None, None)
    ragged = counts if rows.starts is not None else None
    cuda.sgd(
        rows,
        training.SgdOptions(
            dtype, True, batch_size, 0.5 * full, history, empty(1), full / 8 or None, automatic, *tensors
        ),
        training.Progress(params, counts, empty(n, dtype=torch.int8), empty(n), params if full else None),
        training.EpochRange(
            counts if automatic else ragged, 0, 10, empty(n, 1, 10, dtype=dtype) if history else None
        ),
        training.EpochTables(empty(10), empty(10) if automatic else None, order, ragged),
    )


def loss(rows, gradient=False):
    predictions = empty(*rows.y.shape, dtype=rows.y.dtype) if gradient else None
    cuda.loss_sums(rows, empty(rows.n_items, rows.n_features + 1), predictions)


def descend(d, history=False):
    counts = empty(100, dtype=torch.int64)
    runs = training.Progress(empty(100, 1, d + 1), counts, empty(100, dtype=torch.int8), empty(100))
    span = (
        training.EpochRange(counts, 32, 64, empty(100, 1, 32))
        if history
        else training.EpochRange(None, 0, 1024, None)
    )
    cuda.descend(empty(100, d + 2, d + 2), empty(100, training.N_TERMS), empty(100, 1), runs, span)


def stages(d, moments=True, dtype=F32):
    """Every stage of an iterative fit: with every tensor, or with those of a fit without moments."""
    types = {"flags best_rank rank": torch.int32, "best_status state status": torch.int8}
    types |= {"items starts stops n_obs n_iter n_used": torch.int64, "poisoned has_constant": torch.bool}
    types = {name: own for names, own in types.items() for name in names.split()} | {
        "answer32": F32,
        "losses32": F32,
    }
    absent = "losses" if dtype == F32 else "losses32 answer32"
    absent += " totals first_totals power_norm" if moments else " shift gram squares best forms powers items"
    names = set(training.StageJob._fields) - set(absent.split())
    job = training.StageJob(**{name: empty(1, dtype=types.get(name, F64)) for name in names})
    policy = training.Policy(has_moments=moments, has_forms=moments)
    for stage in (
        training.PREPARE,
        training.FINISH,
        *(() if moments else (training.UNSCALE, training.MEAN_LOSS)),
    ):
        cuda.each_item(stage, job, training.Sizes(100, d, 1), policy, torch.device("cpu"))


def predict(rows, owned=False):
    owners = empty(rows.n_items, dtype=torch.int64) if owned else None
    fits = Predictors(empty(rows.n_items, rows.n_features + 1), empty(rows.n_items, dtype=torch.int8), owners)
    cuda.residuals(rows, fits, empty(*rows.y.shape, dtype=rows.y.dtype))


def find_runs(dtype, key_type=None):
    """With a `key_type`, of labels that were sorted first."""
    own, keys, index = (empty(5000, dtype=kind) for kind in (dtype, key_type or dtype, torch.int64))
    found = labels.survey(keys)._replace(n_runs=10, first=0)
    labels.runs(keys, found, own, key_type and index)


VARIANTS = {
    "solve d0": Variant(lambda: solve(dense(100_000, 8, 0))),
    "solve d1 time first": Variant(lambda: solve(time_first(100_000, 300, 1))),
    "solve d2": Variant(lambda: solve(dense(100_000, 32, 2)), everywhere=True),
    "solve d3 groups": Variant(lambda: solve(groups(50_000, 80, 3))),
    "solve d5 float64": Variant(lambda: solve(dense(10_000, 252, 5, F64))),
    "solve d8": Variant(lambda: solve(dense(10_000, 256, 8))),
    "solve d9 strided": Variant(lambda: solve(strided(100, 50, 9), full=True)),
    "solve d32": Variant(lambda: solve(dense(100, 1024, 32)), spilled_bytes=CAPPED),
    "solve d256 groups": Variant(lambda: solve(groups(2, 512, 256, weighted=True)), may_spill=True),
    "moments d6 weighted groups": Variant(lambda: cuda.moments(groups(100, 80, 6, weighted=True))),
    "moments d13": Variant(lambda: cuda.moments(dense(100, 1024, 13)), spilled_bytes=CAPPED),
    "moments d16": Variant(lambda: cuda.moments(dense(100, 1024, 16)), spilled_bytes=CAPPED),
    "moments d27 weighted groups": Variant(lambda: cuda.moments(groups(100, 80, 27, weighted=True))),
    "moments d31 strided": Variant(lambda: cuda.moments(strided(100, 50, 31))),
    "moments d64": Variant(lambda: cuda.moments(dense(10, 2048, 64)), may_spill=True),
    "moments d80 time first": Variant(lambda: cuda.moments(time_first(100, 288, 80)), may_spill=True),
    "moments d97 time first": Variant(lambda: cuda.moments(time_first(100, 288, 97)), may_spill=True),
    "solve d7 strided": Variant(lambda: solve(strided(100, 50, 7))),
    "repair d2": Variant(lambda: repair(groups(100, 80, 2, F32, shuffled=False))),
    "project d8": Variant(lambda: project(dense(100, 256, 8))),
    "project d3 groups": Variant(lambda: project(groups(100, 80, 3, weighted=True))),
    "project d20 strided": Variant(lambda: project(strided(100, 50, 20))),
    "project d64 groups": Variant(lambda: project(groups(10, 80, 64, F32)), may_spill=True),
    "backward d0": Variant(lambda: backward(dense(100, 8, 0), "y")),
    "backward d2": Variant(lambda: backward(dense(1000, 32, 2), "x y")),
    "backward d8": Variant(lambda: backward(dense(100, 256, 8, weighted=True), "x y weights")),
    "backward d3 groups": Variant(lambda: backward(groups(100, 80, 3, weighted=True), "x totals")),
    "backward d20 strided": Variant(lambda: backward(strided(100, 50, 20), "y weights scores", 4)),
    "backward d2048": Variant(lambda: backward(dense(2, 100, 2048), "x y totals"), may_spill=True),
    "cross d8 time first": Variant(lambda: cross(time_first(10_000, 500, 8))),
    "cross d20": Variant(lambda: cross(dense(100, 500, 20, F64))),
    "roll d3": Variant(lambda: roll(dense(100, 5000, 3, F64), 252)),
    "roll d4 weighted groups": Variant(
        lambda: roll(groups(100, 31, 4, F32, weighted=True), 31, cov=True), spilled_bytes=160
    ),
    "roll d12 strided": Variant(lambda: roll(strided(100, 31, 12), 252, ridge=True, cov=True)),
    "order": Variant(
        lambda: cuda.row_order(empty(3, dtype=torch.int64), 9, 12, 5, range(4), torch.device("cpu"))
    ),
    "sgd d2": Variant(lambda: sgd(dense(10_000, 1000, 2), 50)),
    "sgd d2 every option": Variant(lambda: sgd(dense(10_000, 100, 2), 64, full=True)),
    "sgd d5 time first": Variant(lambda: sgd(time_first(10_000, 100, 5), 32, training.STEP_HISTORY)),
    "sgd d4 weighted float64": Variant(lambda: sgd(dense(10_000, 20, 4, F64, True), 32, automatic=True)),
    "sgd d4 defaults": Variant(lambda: sgd(dense(10_000, 100, 4), 32, automatic=True)),
    "sgd d2 small batches": Variant(lambda: sgd(dense(10_000, 1000, 2), 10)),
    "sgd d3 groups": Variant(lambda: sgd(groups(100, 80, 3, weighted=True), 32, training.STEP_HISTORY, True)),
    "sgd d16": Variant(lambda: sgd(dense(100, 1024, 16), 32), everywhere=True),
    "sgd d31 strided": Variant(lambda: sgd(strided(100, 500, 31), 200, training.FULL_HISTORY, True)),
    "sgd d32 every option": Variant(lambda: sgd(dense(100, 500, 32), 128, training.NO_HISTORY, True)),
    "sgd d64": Variant(lambda: sgd(dense(100, 2048, 64), 64)),
    "sgd d1024": Variant(lambda: sgd(dense(2, 100, 1024), 32, full=True), may_spill=True),
    "loss d2": Variant(lambda: loss(dense(10_000, 1000, 2))),
    "loss d8 gradient": Variant(lambda: loss(dense(100, 256, 8, F64, True), gradient=True)),
    "loss d16 groups": Variant(lambda: loss(groups(100, 80, 16, weighted=True))),
    "loss d32 gradient": Variant(lambda: loss(dense(100, 256, 32), gradient=True)),
    "variances d50 groups": Variant(lambda: cuda.variances(groups(100, 80, 50))),
    "descend d7": Variant(lambda: descend(7, history=True)),
    "descend d32": Variant(lambda: descend(32)),
    "sgd d2 until close": Variant(lambda: sgd(dense(10_000, 1000, 2), 32, automatic=True, dtype=F64)),
    "solve d5 with root": Variant(lambda: solve(dense(10_000, 252, 5), root=True)),
    "solve d8 with root": Variant(
        lambda: solve(dense(10_000, 252, 8, F64), root=True, intercept=False), spilled_bytes=192
    ),
    "solve d20 with root": Variant(lambda: solve(dense(100, 252, 20), root=True), spilled_bytes=CAPPED),
    "moments d8 cut": Variant(lambda: cuda.moments(dense(1, 1 << 20, 8)._replace(cut=256, longest=4096))),
    "merge": Variant(lambda: (merge(1, 4000, 8), merge(1000, 2, 3), merge(10, 20, 40, ragged=True))),
    "mend d2": Variant(lambda: mend(dense(1000, 32, 2))),
    "mend d5 weighted groups": Variant(lambda: mend(groups(100, 80, 5, weighted=True), root=True)),
    "mend d100": Variant(lambda: mend(dense(100, 500, 100), intercept=False)),
    "sandwich d5": Variant(lambda: sandwich(dense(10_000, 252, 5), Sandwich(2))),
    "sandwich d5 lags": Variant(lambda: sandwich(dense(10_000, 252, 5, F64), Sandwich(lags=5))),
    "sandwich d8": Variant(lambda: sandwich(dense(10_000, 252, 8), Sandwich(0, True)), spilled_bytes=320),
    "sandwich d7 lags groups": Variant(
        lambda: sandwich(groups(100, 80, 7, weighted=True), Sandwich(lags=5), intercept=False)
    ),
    "sandwich d5 clusters": Variant(lambda: sandwich(dense(10_000, 252, 5), Sandwich(clustered=True))),
    "sandwich d2 clusters groups": Variant(
        lambda: sandwich(groups(100, 80, 2, weighted=True), Sandwich(clustered=True))
    ),
    "after a fit d2": Variant(lambda: after_a_fit(dense(1000, 32, 2), False)),
    "after a fit d300": Variant(lambda: after_a_fit(dense(10, 32, 300), True)),
    "predict d3 by row": Variant(lambda: predict(dense(10_000, 1, 3, F64), owned=True)),
    "predict d20 one row each": Variant(lambda: predict(dense(10_000, 1, 20))),
    "runs int64": Variant(lambda: find_runs(torch.int64)),
    "runs int64 shuffled": Variant(lambda: find_runs(torch.int64, torch.int32)),
    "runs float64 shuffled": Variant(lambda: find_runs(F64, F64)),
    "sgd d32 every option float64": Variant(lambda: sgd(dense(100, 500, 32), 128, full=True, dtype=F64)),
    "stages d2": Variant(lambda: stages(2)),
    "stages d300 float64": Variant(lambda: stages(300, dtype=F64)),
    "stages d40 without moments": Variant(lambda: stages(40, moments=False)),
    "scan d3": Variant(lambda: scan(dense(100, 5000, 3, F64), 252), spilled_bytes=48),
    "scan d1 short": Variant(lambda: scan(time_first(100, 5000, 1), 5, ridge=True)),
    "scan d5 with errors": Variant(lambda: scan(dense(100, 5000, 5), 60, cov=True)),
    "scan d2 dated": Variant(lambda: scan(groups(100, 80, 2, weighted=True), 5000, True, dated=True)),
    "scan d8": Variant(lambda: scan(dense(100, 5000, 8), 252)),
    "roll d2 dated": Variant(lambda: roll(groups(100, 31, 2), 252, dated=True)),
    "limited d3": Variant(lambda: limited(3)),
    "limited d7": Variant(lambda: limited(7, intercept=False), spilled_bytes=768),
    "limited d12": Variant(lambda: limited(12), may_spill=True),
    "limited d300": Variant(lambda: limited(300)),
    "logistic d5": Variant(lambda: reweight(dense(10_000, 252, 5)), spilled_bytes=256),
    "Poisson d2 groups": Variant(
        lambda: reweight(groups(10_000, 80, 2, weighted=True), losses.POISSON, True)
    ),
    "Huber d4": Variant(lambda: reweight(dense(10_000, 252, 4), losses.HUBER)),
    "bisquare d8 long": Variant(
        lambda: reweight(dense(2, 9000, 8, F64, True), losses.BISQUARE, intercept=False), spilled_bytes=640
    ),
    "Poisson d20 groups": Variant(
        lambda: reweight(groups(10, 9000, 20, weighted=True), losses.POISSON, True, intercept=False)
    ),
    "Huber d9": Variant(lambda: reweight(dense(10_000, 252, 9), losses.HUBER)),
    "shared d8": Variant(lambda: solve(time_first(10_001, 500, 8)), spilled_bytes=32),
    "shared d3 float64": Variant(lambda: solve(time_first(10_000, 500, 3, F64), root=True)),
    "shared d20": Variant(lambda: solve(time_first(1000, 300, 20)), spilled_bytes=CAPPED),
}


def _wide_variants(jobs):
    """Launches of one tiling, which between them have each type and layout that leads to it."""
    for job in covering(jobs):
        capabilities = tuple(
            dict.fromkeys(other.gpu.capability for other in jobs if other.shape == job.shape)
        )
        rows, may_spill = rows_like(job.shape, 3, job.shape.typical), job.shape.n_features > 32
        yield (
            f"wide {job}",
            Variant(lambda rows=rows: cuda.moments(rows), may_spill, False, capabilities, CAPPED),
        )


# For each tiling of wide moments that any GPU gets.
WIDE_VARIANTS = [dict(_wide_variants(jobs)) for jobs in wide_plans().values()]
ALL_VARIANTS = VARIANTS | {name: variant for own in WIDE_VARIANTS for name, variant in own.items()}
