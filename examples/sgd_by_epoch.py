"""The classic first experiment in SGD: recover y = 4.5 a + 6 b + 1.7, with the loss after each epoch."""

import torch

import gpureg

SETTINGS = {"lr": 0.03, "batch_size": 50, "epochs": 10, "standardize": False, "history": "full"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(n_problems):
    X, y, _ = gpureg.make_regressions(n_problems, 1000, coef=[4.5, 6], intercept=1.7, device=DEVICE)
    init = torch.randn(n_problems, 3, generator=torch.Generator().manual_seed(1))
    init[:, 0] = 0  # random weights and no bias
    return gpureg.fit_sgd(X, y, init=init, **SETTINGS)


if __name__ == "__main__":
    one = train(1)[0]
    for epoch, loss in enumerate(one.history.tolist(), 1):
        print(f"epoch {epoch:2}  loss {loss:.6f}")
    print(one.summary())

    many = train(100_000)
    print(many.summary())
    gpureg.plot.loss(many).figure.savefig("sgd_by_epoch.png")
