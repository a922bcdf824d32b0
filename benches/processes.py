"""Measurements that need a process of their own. Each checks its answer and prints one number."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import torch

FIRST_CALLS = {
    "fit": {},
    "fit, groups": {},
    "fit, lasso": {"lasso": 1e-4},
    "fit_cv": {"ridge": [1e-3, 1.0]},
    "fit_glm": {"family": "poisson"},
    "fit_robust": {},
    "fit_sgd": {},
    "fit_rolling": {"window": 50},
}
MAP_OVER_CAP = 6
_PARAMS = np.array([4.0, 2.0, -3.0])


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _problems(n_problems: int) -> np.ndarray:
    """(n_problems, 256, 3): two features, then y."""
    table = np.random.default_rng(0).standard_normal((n_problems, 256, 3), np.float32)
    table[..., 2] = table[..., :2] @ _PARAMS[1:] + _PARAMS[0]
    return table


def first_call(call: str, device: str) -> float:
    """Seconds from `import gpureg` to the first answer."""
    table = torch.from_numpy(_problems(100)).to(device)
    X, y, options = table[..., :2].contiguous(), table[..., 2].contiguous(), FIRST_CALLS[call]
    if call == "fit, groups":
        X, y, options = X.flatten(0, 1), y.flatten(), {"groups": torch.arange(y.numel(), device=device) % 100}
    elif call == "fit_glm":
        y = y.exp()
    start = time.perf_counter()
    import gpureg

    params = getattr(gpureg, call.split(",")[0])(X, y, **options).params.cpu()
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(params.reshape(-1, 3)[-1], _PARAMS, atol=0.01)
    return seconds


def capped_fit(path: str, cap: str) -> float:
    """Fit a memory map on the CPU while the process may grow by only `cap` MiB. Returns its growth."""
    import resource

    import gpureg

    block = _problems(2**25 // (256 * 3 * 4) + 1)  # 32 MiB
    with open(path, "wb") as file:
        for _ in range(MAP_OVER_CAP * int(cap) // 32):
            block.tofile(file)
    table = np.memmap(path, np.float32, "r").reshape(-1, 256, 3)

    def fit(rows: np.ndarray) -> np.ndarray:
        return gpureg.fit(rows[..., :2], rows[..., 2]).params

    with ThreadPoolExecutor(1) as pool:  # this thread watches the memory
        pool.submit(fit, block).result()  # loads the kernels and starts their threads
        before = peak = status_bytes("VmData")
        resource.setrlimit(resource.RLIMIT_DATA, (before + int(cap) * 2**20,) * 2)
        fitting = pool.submit(fit, table)
        while wait([fitting], timeout=0.002).not_done:
            peak = max(peak, status_bytes("VmData"))
    assert np.abs(fitting.result() - _PARAMS).max() < 1e-5
    return (peak - before) / 2**20


if __name__ == "__main__":
    print({"first": first_call, "capped": capped_fit}[sys.argv[1]](*sys.argv[2:]))
