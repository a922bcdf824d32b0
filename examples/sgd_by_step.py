"""Small minibatches, shuffled once: recover y = 2 a - 3 b + 4, with the cost of every minibatch."""

import matplotlib.pyplot as plt
import torch

import gpureg

SETTINGS = {"lr": 0.03, "batch_size": 10, "epochs": 3, "shuffle": "once", "standardize": False}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(n_problems):
    X, y, _ = gpureg.make_regressions(n_problems, 1000, coef=[2, -3], intercept=4, device=DEVICE)
    init = 0.01 * torch.randn(n_problems, 3, generator=torch.Generator().manual_seed(1))
    init[:, 0] = 0  # small random weights and no bias
    return gpureg.fit_sgd(X, y, init=init, history="step", **SETTINGS)


if __name__ == "__main__":
    one, many = train(1)[0], train(100_000)
    print(one.summary())
    print(many.summary())

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    gpureg.plot.loss(one, ax=left).set_title("one problem")
    gpureg.plot.loss(many[:2000], ax=right)
    figure.savefig("sgd_by_step.png")
