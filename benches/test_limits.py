"""The first call's time, and memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpureg

from . import ROOT
from .contest import DEVICE, ON_GPU
from .dense import Dense, Errors, Messy
from .layouts import Groups, Rolling, Shared
from .losses import Huber, Logistic
from .penalties import _GRID, Folds, Lasso, LeaveOneOut, WideRidge
from .processes import FIRST_CALLS, MAP_OVER_CAP, status_bytes
from .report import limited_row
from .training import Sgd

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory: it is measured through Linux's /proc")


def in_new_process(*arguments, **variables):
    """The number that `benches.processes` prints."""
    command = [sys.executable, "-m", "benches.processes", *map(str, arguments)]
    return float(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))


@pytest.mark.parametrize("call", FIRST_CALLS)
def test_startup(call, tmp_path, quick, rows):
    if quick and call != "fit":
        pytest.skip("the other first calls: this is a quick run")
    caches = {"NUMBA_CACHE_DIR": str(tmp_path / "numba"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    for state, limit in (("compiling", 10), ("cached", 2)):
        seconds = in_new_process("first", call, DEVICE, **caches)
        rows.append(limited_row("startup", f"{call}, {state}", seconds, limit, "s"))


ANSWERS = (Errors, "stderr"), (Folds, "cv_loss"), (Lasso | WideRidge, "coef")


def _bytes_in_use():
    return torch.cuda.memory_allocated() if ON_GPU else status_bytes("VmRSS")


def _scratch_bytes(job):
    """The peak growth during a fit, less what deleting its result gives back."""
    before = _bytes_in_use()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    fit = job.fit()
    answer = getattr(fit, next((name for kind, name in ANSWERS if isinstance(job, kind)), "params"))
    peak = torch.cuda.max_memory_allocated() if ON_GPU else status_bytes("VmHWM")
    job.contenders()[0].check(answer)
    with_result = _bytes_in_use()
    del fit, answer
    return max(0, peak - before - (with_result - _bytes_in_use()))


class EachRowAFold(LeaveOneOut):
    def fit(self):
        return gpureg.fit_cv(*self.inputs, ridge=_GRID, folds=self.n_rows)


class LongGrid(LeaveOneOut):
    def fit(self):
        return gpureg.fit_cv(*self.inputs, ridge=_GRID.repeat(100), folds="loo")

    def read(self, result):
        return super().read(result[:, ::100])


# Each has up to 1 GB of input for a size of 1,000.
LARGE_JOBS = {
    "fit": lambda size: Dense(10_000 * size, 8, 2),
    "wide fit": lambda size: Dense(16 * size, 256, 64),
    "fit with errors": lambda size: Errors(160 * size, 252, 5, "HC3"),
    "fit with repair": lambda size: Messy(160 * size, 252, 5),
    "shared design": lambda size: Shared(500 * size, 500, 8, 0.1),
    "groups": lambda size: Groups(400 * size, 3, shuffled=True, dtype=torch.float64),
    "fit_sgd": lambda size: Sgd(80 * size, 1000, 2, 50, 1),
    "fit_rolling": lambda size: Rolling(3 * size, 5000, 3, 252, dtype=torch.float64),
    "lasso": lambda size: Lasso(600 * size, 40, 8),
    "ridge of one wide problem": lambda size: WideRidge(1, 100, 2000 * size),
    "fit_cv": lambda size: Folds(600 * size, 40, 8),
    "fit_cv of one tall design": lambda size: LeaveOneOut(2, 4000 * size, 8),
    "fit_cv with each row a fold": lambda size: EachRowAFold(1, 2000 * size, 8),
    "fit_cv with each ridge 100 times": lambda size: LongGrid(50 * size, 20, 8),
    "fit_glm": lambda size: Logistic(1000 * size, 60, 3),
    "fit_glm of one tall problem": lambda size: Logistic(1, 20_000 * size, 8),
    "fit_robust": lambda size: Huber(160 * size, 252, 4),
}


@on_linux
@pytest.mark.parametrize("name", LARGE_JOBS, ids=range(len(LARGE_JOBS)))
def test_memory(name, quick, rows):
    if quick and name != "fit":
        pytest.skip("the other memory cases: this is a quick run")
    LARGE_JOBS[name](2).fit()  # so that the compiler's memory does not count
    job = LARGE_JOBS[name](5 if quick else 1000)
    limit = max(1024, sum(part.nbytes for part in job.inputs) / MIB / 4)
    rows.append(limited_row("memory", f"{name}: {job.label}", _scratch_bytes(job) / MIB, limit, "MiB"))


@on_linux
def test_memory_map_under_a_cap(tmp_path, quick, rows):
    cap, path = 32 if quick else 512, tmp_path / "table.bin"
    try:
        used = in_new_process("capped", path, cap)
    finally:
        path.unlink(missing_ok=True)
    rows.append(
        limited_row("memory", f"a memory map of {MAP_OVER_CAP * cap:,} MiB, under a cap", used, cap, "MiB")
    )
