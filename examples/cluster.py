"""Fits of Dask arrays and frames, on two worker processes of this machine."""

import dask.array as da
import dask.dataframe as dd
from distributed import Client, LocalCluster

import gpureg


def main():
    rng = da.random.default_rng(0)

    # Blocks of whole problems: each is fitted by the worker that holds it.
    X = rng.normal(size=(20_000, 100, 2), chunks=(5_000, -1, -1))
    y = 2 * X[..., 0] - 3 * X[..., 1] + rng.normal(size=(20_000, 100), chunks=(5_000, -1))
    print(gpureg.fit(X, y).summary())

    # Every group has rows in every partition: their moments are merged, and no row moves.
    df = dd.from_dask_array(rng.uniform(size=(400_000, 3), chunks=(100_000, -1)), columns=["u", "x", "noise"])
    df = df.assign(key=(4 * df.u).astype(int))
    df = df.assign(y=df.key * df.x + df.noise)
    fit = gpureg.fit_frame(df, y="y", x="x", by="key", cov="HC1")
    print(fit.to_frame()[["key", "coef_x", "stderr_x", "n_obs"]])


if __name__ == "__main__":  # the workers import this file
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster):
        main()
