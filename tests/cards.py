"""The GPUs that gpureg supports, and every plan that one of them can get.

The plans are found by asking the planners, so a new one is run and compiled without being listed.
"""

import itertools
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch

from gpureg.kernels.cuda import launch, plan
from gpureg.kernels.rows import Rows

# The KiB of shared memory that one program may have, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
# From an embedded module, or a slice of a card, to the largest cards.
GPUS = [launch.Gpu(count, capability) for capability in SHARED_KIB for count in (4, 48, 188)]
FLOATS = {4: torch.float32, 8: torch.float64}


class Job(NamedTuple):
    gpu: launch.Gpu
    shape: plan.Shape
    load: tuple = ()  # of SGD

    @property
    def traits(self):
        shape = self.shape
        return {
            f"float{8 * shape.itemsize}",
            f"by{shape.vector}",
            "weighted" if shape.weighted else "unweighted",
            "ragged" if shape.ragged else "dense",
            f"d{shape.n_features}",
        }

    def __str__(self):
        return " ".join([f"sm_{self.gpu.capability}", *sorted(self.traits)])


@contextmanager
def planning_for(gpu):
    """Have every device pass for `gpu`."""
    launch.gpu_of.cache_clear()
    try:
        with mock.patch.object(launch, "Gpu", lambda *_: gpu):
            yield
    finally:
        launch.gpu_of.cache_clear()


def shapes(features, n_items=(1000,), n_rows=(1000,)):
    """Each size in both float types and at each alignment, with and without weights and ranges."""
    for d, count, n, itemsize, vector, *flags in itertools.product(
        features, n_items, n_rows, FLOATS, (1, 2, 4), *[(False, True)] * 2
    ):
        if d % vector == 0 and vector * itemsize <= 16:
            yield plan.Shape(count, d, n, n, itemsize, vector, *flags, False)


def by_plan(planner, jobs):
    """The jobs that get each distinct plan."""
    found = defaultdict(list)
    for job in jobs:
        found[planner(job)].append(job)
    return dict(found)


def covering(jobs):
    """A few of `jobs` that between them have every trait, but only the least and the greatest width."""
    widths = {job.shape.n_features for job in jobs}
    kinds = {frozenset(job.traits): job for job in {job.shape: job for job in reversed(jobs)}.values()}
    wanted = set().union(*kinds) - {f"d{d}" for d in widths - {min(widths), max(widths)}}
    while wanted:
        best = max(kinds, key=lambda traits: len(traits & wanted))
        wanted -= best
        yield kinds[best]


@cache
def wide_plans():
    """The jobs of each tiling of wide moments."""
    features = range(plan.WIDEST_NARROW + 1, plan.WIDEST_TILED + 1)
    jobs = (Job(gpu, shape) for shape in shapes(features, n_rows=(100, 1000)) for gpu in GPUS)
    return by_plan(lambda job: plan.wide(job.shape, job.gpu), jobs)


def rows_like(shape, n_items, n, device="cpu"):
    """Random rows of that kind. Each item has a gap in y's first row and in a later row's last feature."""
    generator, d = torch.Generator().manual_seed(0), shape.n_features

    def draw(*sizes):
        return torch.rand(sizes, generator=generator, dtype=FLOATS[shape.itemsize]).add(0.5).to(device)

    x, y = draw(n_items, n, d + shape.vector), draw(n_items, n)
    y[:, 0] = x[:, n // 2, d - 1 :] = torch.nan
    weights = draw(n_items, n) if shape.weighted else None
    if not shape.ragged:
        return Rows(x[..., :d], y, weights, n)
    stops, index = torch.arange(1, n_items + 1, device=device) * n, torch.arange(n_items * n, device=device)
    x, y, weights = (None if part is None else part.flatten(0, 1).flip(0) for part in (x, y, weights))
    starts = stops - n + torch.arange(n_items, device=device) % 2
    return Rows(x[:, :d], y, weights, n, starts=starts, stops=stops, index=index.flip(0))
