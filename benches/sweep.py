"""Shapes that nobody tuned for, against the best peer and the floor: `python -m benches.sweep`."""

import argparse
import statistics
import timeit
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from tqdm import tqdm

from . import report
from .contest import CPU, FLOOR, ON_GPU, OURS, Job
from .dense import Dense, Errors, LossAndGrad, Predict, Stored
from .layouts import Frame, Groups, Rolling, Shared
from .training import Sgd

WIDTHS = [*range(1, 21), 31, 32, 33, 50, 63, 64, 65, 100, 128, 256, 1024]
SOME_WIDTHS = [1, 2, 3, 5, 8, 9, 16, 17, 33]
GROWTH = "Ten times the size"
_CLIFF = 2.0
_GROWTH_NOISE = 1.3  # the smaller job may also sit in the cache
_SMALLEST_BYTES = 1e6 * (50 if ON_GPU else 1)  # below this, a call's overhead is its whole time


def series(values: int) -> Iterator[tuple[str, list[Job]]]:
    """Runs of neighbouring jobs, each of about `values` numbers where its shape allows."""

    def shape(n_rows: int, n_features: int, share: float = 1) -> tuple[int, int, int]:
        n_rows = max(n_rows, 4 * n_features)
        return max(2, int(share * values) // (n_rows * (n_features + 1))), n_rows, n_features

    def groups(n_features: int) -> tuple[int, int]:
        return shape(65, n_features, 0.5)[0], n_features

    double = {"dtype": torch.float64}
    yield "fit by features, float32", [Dense(*shape(250, d)) for d in WIDTHS]
    yield "fit by features, float64", [Dense(*shape(250, d, 0.5), **double) for d in WIDTHS]
    lengths = [3, 5, 10, 31, 100, 1000, 10**4, 10**5, 10**6, 10**7]
    yield "fit by rows", [Dense(max(1, values // (2 * n) // (4 if n < 10 else 1)), n, 1) for n in lengths]
    yield "fit by problems", [Dense(10**power, 5, 1) for power in range(8)]
    yield "fit_sgd by features", [Sgd(*shape(256, d), 4 if d > 64 else 32, 2) for d in WIDTHS]
    yield "fit_sgd by features, float64", [Sgd(*shape(256, d, 0.5), 32, 2, **double) for d in (2, 8, 16)]
    sizes = [1, 2, 5, 10, 25, 50, 125, 250, 1000]
    yield "fit_sgd by minibatch", [Sgd(*shape(1000, 2, 0.5), size, 2) for size in sizes]
    layouts = ["features first", "problems last", "every second row"] + ["NumPy"] * (not ON_GPU)
    for d in (3, 16):
        yield (
            f"fit by layout, {d} features",
            [Dense(*shape(250, d)), *(Stored(*shape(250, d), way) for way in layouts)],
        )
    for gaps in (0, 0.1):
        yield f"One design, {gaps:.0%} NaN", [Shared(values // 600, 300, d, gaps) for d in SOME_WIDTHS]
    for shuffled in (False, True):
        jobs: list[Job] = [Groups(*groups(d), shuffled, **double) for d in SOME_WIDTHS[:6]]
        yield f"Groups, {'shuffled' if shuffled else 'sorted'}", jobs
    yield "Frames", [Frame(*groups(d), device=CPU, **double) for d in SOME_WIDTHS[:4]]
    yield "Rolling by features", [Rolling(*shape(2000, d, 0.1), 100, **double) for d in SOME_WIDTHS[:6]]
    yield (
        "Rolling by window",
        [Rolling(*shape(20_000, 3, 0.1), window, **double) for window in (10, 100, 10_000)],
    )
    for cov in ("classical", "HC3"):
        yield f"cov={cov!r}", [Errors(*shape(250, d), cov) for d in SOME_WIDTHS]
    yield "predict", [Predict(*shape(250, d)) for d in SOME_WIDTHS]
    yield "loss_and_grad", [LossAndGrad(*shape(250, d)) for d in SOME_WIDTHS]
    for name, make in {
        "problems": lambda times: Dense(*shape(250, 5, times)),
        "rows": lambda times: Dense(1, times * values // 6, 5),
        "SGD": lambda times: Sgd(*shape(250, 5, times), 50, 2),
        "one design": lambda times: Shared(times * values // 300, 300, 3, 0.1),
        "groups": lambda times: Groups(times * groups(3)[0], 3, True, **double),
        "rolling": lambda times: Rolling(1, times * values // 20, 3, 100, **double),
    }.items():
        yield f"{GROWTH}: {name}", [make(1), make(10)]


def measure(title: str, job: Job, skipped: set[str]) -> report.Row:
    seconds = []
    for contender in job.contenders():
        if contender.slow or (title.startswith(GROWTH) and contender.name not in (OURS, FLOOR)):
            continue
        if reason := contender.obstacle():
            skipped.add(f"{contender.name}: {reason}")
            continue
        rounds = contender.warm_up(0.05 if contender.name == OURS else 0.015)
        seconds.append((contender, statistics.median(timeit.repeat(contender.call, number=1, repeat=rounds))))
    row = report.timed_row(title, job.label, seconds, None)
    if OURS in (figures := row["figures"]):
        row["bytes"] = sum(part.nbytes for part in job.inputs)
        row["over_floor"] = figures[OURS] / figures[FLOOR]
        row["per_megabyte"] = figures[OURS] / row["bytes"] * 1e6
    return row


def flag(title: str, rows: list[report.Row]) -> None:
    """Note where the time per byte jumps between neighbours, or grows with the job."""
    for before, row in pairwise(row for row in rows if row.get("bytes", 0) >= _SMALLEST_BYTES):
        change = row["per_megabyte"] / before["per_megabyte"]
        if change > _GROWTH_NOISE if title.startswith(GROWTH) else not 1 / _CLIFF <= change <= _CLIFF:
            row["note"] = f"{change:.2g}x the time per byte of {before['case']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="WORDS", help="only the series whose title contains WORDS")
    parser.add_argument("--quick", action="store_true", help="the first two shapes of each series, tiny")
    parser.add_argument("--figures", type=Path, metavar="FOLDER", help="write sweep.json and sweep.md there")
    options = parser.parse_args()
    values = 50_000 if options.quick else 200_000_000 if ON_GPU else 8_000_000
    chosen = [(title, jobs) for title, jobs in series(values) if options.k.lower() in title.lower()]
    if not chosen:
        parser.error(f"no series has {options.k!r} in its title")
    rows, skipped = [], set[str]()
    for title, jobs in tqdm(chosen, unit="series", leave=False, disable=None):
        # Popping a job frees its data.
        own = [measure(title, jobs.pop(0), skipped) for _ in range(2 if options.quick else len(jobs))]
        flag(title, own)
        rows += own
    print(report.publish(rows, sorted(skipped), options.quick, options.figures, "sweep"))
    print(f"{sum('note' in row for row in rows)} of {len(rows)} shapes are flagged.")


if __name__ == "__main__":
    main()
