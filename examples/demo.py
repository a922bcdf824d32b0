"""A tour of gpureg: real data with gaps and singular groups, then a large batch beside eager torch."""

import time

import numpy as np
import torch
from flights import load_flights

import gpureg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LR, BATCH_SIZE, EPOCHS = 0.03, 50, 10


def timed(call):
    """The result and the milliseconds of a warm call. The first call compiles the kernels."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return result, min(times)


def flights_by_aircraft():
    flights = load_flights(["arr_delay", "dep_delay", "distance", "tailnum"])
    model = {"y": "arr_delay", "x": ["dep_delay", "distance"], "by": "tailnum", "cov": "classical"}
    fit, milliseconds = timed(lambda: gpureg.fit_frame(flights, **model, device=DEVICE))

    print("arr_delay ~ dep_delay + distance, for each aircraft that left New York in 2013")
    print(f"  {len(fit):,} regressions on {len(flights):,} flights in {milliseconds:.1f} ms")
    print(f"  {len(flights) - fit.n_obs.sum():>6,} flights are left out for a missing delay or tail number")
    for status, meaning in {
        gpureg.Status.OK: "aircraft have a full answer",
        gpureg.Status.RANK_DEFICIENT: "are singular, as when all flights had one distance",
        gpureg.Status.TOO_FEW_ROWS: "have fewer than three usable flights",
    }.items():
        print(f"  {(fit.status == status).sum():>6,} {meaning}")
    late, far = np.median(fit.coef[fit.ok], axis=0)
    print(f"  The median aircraft arrives {late:.2f} minutes later for each minute that it leaves late,")
    print(f"  and makes up {-1000 * far:.1f} minutes in 1,000 miles.")
    busiest = fit.groups[fit.n_obs.argmax()]
    print(f"\nThe busiest, {busiest}:\n{fit.group(busiest).summary()}")


def eager_sgd(X, y):
    coef = X.new_zeros(len(X), X.shape[2], 1, requires_grad=True)
    intercept = X.new_zeros(len(X), 1, requires_grad=True)
    optimiser = torch.optim.SGD([coef, intercept], lr=LR)
    for _ in range(EPOCHS):
        for rows in torch.randperm(X.shape[1], device=DEVICE).split(BATCH_SIZE):
            residuals = (X.index_select(1, rows) @ coef)[..., 0] + intercept - y.index_select(1, rows)
            optimiser.zero_grad()
            (residuals.square().mean(1).sum() / 2).backward()
            optimiser.step()
    return torch.cat([intercept, coef[..., 0]], 1).detach()


def eager_cholesky(design, y):
    factor = torch.linalg.cholesky_ex(design.mT @ design).L
    return torch.cholesky_solve((y[:, None] @ design).mT, factor)[..., 0]


def large_batch():
    n_problems = 100_000 if DEVICE == "cuda" else 5_000
    X, y, truth = gpureg.make_regressions(n_problems, 1000, coef=[4.5, 6.0], intercept=1.7, device=DEVICE)
    design = torch.cat([torch.ones_like(X[..., :1]), X], 2)
    print(f"\n{n_problems:,} regressions of 1,000 rows each: y = 1.7 + 4.5 x1 + 6 x2 + noise")
    print(f"  {'':24}{'time':>12}   {'the first answer':26}worst error")
    textbook = {"lr": LR, "batch_size": BATCH_SIZE, "epochs": EPOCHS, "standardize": False}
    for name, call in {
        "SGD, gpureg": lambda: gpureg.fit_sgd(X, y, **textbook).params,
        "SGD, eager torch": lambda: eager_sgd(X, y),
        "Cholesky, gpureg": lambda: gpureg.fit(X, y).params,
        "Cholesky, eager torch": lambda: eager_cholesky(design, y),
    }.items():
        params, milliseconds = timed(call)
        answer = ", ".join(f"{value:.4f}" for value in params[0].tolist())
        print(f"  {name:24}{milliseconds:9,.1f} ms   {answer:26}{(params - truth).abs().max():.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"Running on {where}. The first run also compiles the kernels.\n")
    flights_by_aircraft()
    large_batch()
