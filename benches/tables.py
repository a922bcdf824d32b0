"""The cases and their targets. A target is the best peer's time over gpureg's."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from .contest import CPU, ON_GPU, Job
from .dense import Dense, ErrorCost, Errors, Gradient, Messy, Noisy, Predict, Streamed
from .inference import Clustered, Covariates
from .layouts import Cube, Flights, Frame, Groups, Rolling, Shared, Skewed
from .losses import Huber, Logistic
from .penalties import Folds, Lasso, LeaveOneOut, Unmixing, WideRidge
from .training import Descent, Option, Sgd

DOUBLE = {"dtype": torch.float64}
HOST = {"dtype": torch.float64, "device": CPU}

OPTIONS = {
    "standardize": {"standardize": True},
    "5 rates": {"lr": [0.02, 0.04, 0.06, 0.08, 0.1]},
    "auto rate": {"lr": "auto"},
    "cosine schedule": {"schedule": "cosine"},
    "momentum": {"lr": 0.03, "momentum": 0.9},
    "tol": {"tol": 1e-3},
    "shuffle once": {"shuffle": "once"},
    "no shuffle": {"shuffle": "none"},
    "full history": {"history": "full"},
    "step history": {"history": "step"},
    "no history": {"history": None},
    "all defaults": {"lr": "auto", "batch_size": 32, "epochs": None, "standardize": True},
}


class Case(NamedTuple):
    table: str
    job: Job
    target: float | None


def cases(quick: bool) -> Iterator[Case]:
    def size(on_gpu: int, cpu_divisor: int = 1, host: bool = False) -> int:
        if on_gpu <= 64:
            return on_gpu
        return max(20, on_gpu // (1 if ON_GPU and not host else cpu_divisor) // (100 if quick else 1))

    def case(table: str, job: Job, gpu_target: float | None, cpu_target: float | None = None) -> Case:
        return Case(table, job, gpu_target if ON_GPU else cpu_target or gpu_target)

    yield case("dense", Dense(size(1_000_000, 5), 32, 2), 17, 3)
    yield case("dense", Dense(size(100_000, 5), 1000, 2), 12, 4)
    yield case("dense", Dense(size(200_000, 5), 252, 5), 6.5, 3.5)
    yield case("dense", Dense(size(100_000, 5), 256, 8), 4, 3)
    yield case("dense", Dense(size(20_000, 5), 1024, 16), 3, 2)
    yield case("dense", Dense(size(8_000, 5), 1024, 32), 1.7, 1.5)
    yield case("dense", Dense(size(2_000, 5), 2048, 64), 1.5, 1)
    yield case("dense", Dense(size(1_000, 5), 2048, 128), 0.75, 0.8)
    yield case("dense", Dense(size(100, 5), 512 if quick else 4096, 256 if quick else 512), 0.8, 0.6)
    yield case("dense", Noisy(size(100_000, 5), 252, 5, 1.0, **DOUBLE), 4.5, 3)
    yield case("dense", Dense(size(100_000, 5), 252, 5, **DOUBLE), 3, 2.5)
    yield case("dense", Dense(1, size(20_000_000), 8), 3, 2)
    yield case("dense", Dense(64, 256, 8), 2, 1)
    yield case("dense", Dense(2, 16, 3), None)

    yield case("sgd", Sgd(size(100_000, 20), 1000, 2, 50, 10), 10, 15)
    yield case("sgd", Sgd(size(100_000, 20), 1000, 2, 10, 3), 10, 10)
    yield case("sgd", Sgd(size(20_000, 20), 1024, 16, 32, 10), 4, 8)
    yield case("sgd", Sgd(size(4_000, 20), 2048, 64, 64, 10), 3, 8)
    yield case("sgd", Sgd(1, 1000, 2, 50, 10), 3, 1)

    yield case("shared", Shared(size(2_000_000, 20), 300, 1, 0.2), 7, 5)
    yield case("shared", Shared(size(500_000, 20), 500, 8, 0.1), 4, 3)
    yield case("shared", Shared(size(20_000, 20), 288, 97, 0.1), 1, 2)
    yield case("shared", Shared(size(500_000, 20), 500, 8, 0), 1, 0.8)

    yield case("groups", Groups(size(500_000, 10), 3, **DOUBLE), 10, 6)
    yield case("groups", Groups(size(500_000, 10), 3, shuffled=True, **DOUBLE), 3, 3)
    yield case("rolling", Rolling(size(2_000, 10), 5000, 3, 252, **DOUBLE), 12, 10)
    yield case("rolling", Rolling(size(1_000, 10), 5000, 6, 252, **DOUBLE), None)

    for name, options in OPTIONS.items():
        target = 1 if name in ("standardize", "5 rates") else None
        yield case("options", Option(size(100_000, 20), 1000, 2, name, options), target)
    yield case("descent", Descent(size(100_000, 5), 1000, 2), 1 / 5)
    for cov in ("classical", "HC0", "HC1", "HC2", "HC3", "HAC"):
        yield case("errors", Errors(size(200_000, 20), 252, 5, cov), None)
    yield case("inference", ErrorCost(size(200_000, 5), 252, 5, "classical"), 1 / 1.5)
    yield case("inference", ErrorCost(size(100_000, 5), 252, 5, "classical", pvalue=True), 1 / 2, 1 / 2.5)
    yield case("inference", ErrorCost(size(100_000, 5), 252, 5, "HC3"), 1 / 4)
    yield case("inference", ErrorCost(size(100_000, 5), 252, 5, "HAC"), 1 / 6, 1 / 8)
    yield case("inference", Clustered(size(100_000, 5), 252, 5, "cluster"), 1 / 6)
    yield case("covariates", Covariates(size(300_000, 5), 600, 1, 24), 2, 4)
    yield case("penalties", Lasso(size(50_000, 5), 256, 16), 1 / 3)
    yield case("penalties", Unmixing(size(1_000_000, 5), 200, 7), 1 / 4)
    yield case("penalties", Folds(size(200_000, 5), 252, 5), 1 / 6)
    yield case("penalties", LeaveOneOut(size(100_000, 5), 500, 20), 1 / 30)
    yield case("dual", WideRidge(size(5_000, 5), 30, 1300), 1 / 2, 1 / 3)
    yield case("glm", Logistic(size(200_000, 10), 252, 5), 12, 6)
    yield case("glm", Logistic(size(500_000, 10), 60, 3), None)
    yield case("glm", Logistic(size(5_000, 10), 2000, 20), None)
    yield case("robust", Huber(size(100_000, 5), 252, 4), 1 / 40)
    yield case("messy", Messy(size(1_000_000, 5), 32, 2), 1 / 3)
    yield case("messy", Messy(size(200_000, 5), 252, 5), 1 / 3)
    yield case("messy", Messy(size(100_000, 5), 252, 5, **DOUBLE), 1 / 3)
    yield case("messy", Messy(size(200_000, 5), 252, 5, singular=False), 1 / 3)
    yield case("skewed", Skewed(size(1_000_000), 2), 1 / 2)
    yield case("gradient", Gradient(size(1_000_000, 5), 32, 2), 3, 1.5)
    yield case("gradient", Gradient(size(100_000, 5), 256, 8), 3, 1.5)

    yield case("predict", Predict(size(1_000_000, 5), 32, 2), 1)
    yield case("predict", Predict(size(20_000, 5), 1024, 16), 1)
    yield case("predict", Predict(2, 16, 3), None)

    n_groups = size(500_000, 10, host=True)
    yield case("frames", Frame(n_groups, 3, **HOST), 5)
    yield case("frames", Frame(n_groups, 3, shuffled=True, **HOST), 5)
    yield case("frames", Flights(4043, 2, **HOST), 1.5)
    yield case("frames", Frame(n_groups, 3, library="pandas", **HOST), 50)
    yield case("frames", Flights(4043, 2, library="pandas", **HOST), 50)
    yield case("frames", Frame(4, 2, **HOST), None)
    yield case("cube", Cube(size(20_000), 300, 1, 0.2, device=CPU), 20)
    yield case("cube", Cube(4, 20, 1, 0.2, device=CPU), None)
    if ON_GPU:
        yield case("streaming", Streamed(size(400_000), 256, 8, device=CPU), 0.8)
