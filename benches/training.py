"""Jobs for the iterative fits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import gpureg

from . import peers
from .contest import ON_GPU, Contender
from .dense import Dense

_NEAR_THE_OPTIMUM = 1e-2


@dataclass
class Sgd(Dense):
    """The textbook loop. Every contender takes the same steps; the peers are handed the row order."""

    batch_size: int  # divides n_rows
    epochs: int

    @property
    def label(self) -> str:
        return f"{super().label}, batch {self.batch_size:,}, {self.epochs} epochs"

    @property
    def lr(self) -> float:
        return min(0.03, self.batch_size / (2 * self.n_features + 2))

    @cached_property
    def minibatches(self) -> Tensor:
        """The rows of each step. With zero features and y the row number, a step's loss names its row."""
        rows = torch.arange(self.n_rows, dtype=self.dtype, device=self.device)
        options = {"batch_size": 1, "epochs": self.epochs, "standardize": False, "history": "step"}
        losses = gpureg.fit_sgd(0 * self.inputs[0][0], rows, lr=1, intercept=False, **options).history
        orders = (2 * losses).sqrt().round().view(self.epochs, -1)
        assert (orders.sort().values == rows).all()
        return orders.long().view(-1, self.batch_size)

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        params, rows = design.new_zeros(design.shape[1]).numpy(), self.minibatches.cpu()
        for features, targets in zip(design[rows].numpy(), y[rows].numpy(), strict=True):
            params -= self.lr * (features @ params - targets) @ features / self.batch_size
        return torch.from_numpy(params)

    def fit(self) -> gpureg.Fit:
        return gpureg.fit_sgd(
            *self.inputs, lr=self.lr, batch_size=self.batch_size, epochs=self.epochs, standardize=False
        )

    @cached_property
    def compiled(self) -> Callable[[], Any]:
        return peers.compiled_sgd(*self.inputs, self.minibatches, self.lr)

    @cached_property
    def jitted(self) -> Callable[[], Any]:
        return peers.jax_sgd(*self.inputs, self.minibatches, self.lr)

    def contenders(self) -> list[Contender]:
        return [
            self.ours(),
            self.peer("eager torch", lambda: peers.eager_sgd(*self.inputs, self.minibatches, self.lr)),
            *[self.peer("torch.compile", lambda: self.compiled(), slow=True)] * ON_GPU,
            self.peer("JAX", lambda: self.jitted(), needs="jax"),
            self.floor(self.epochs),
        ]


@dataclass
class Option(Dense):
    """`fit_sgd` with some options changed, against the calls that it should cost no more than."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{super().label}, {self.name}"

    def train(self, **options: Any) -> Tensor:
        textbook = {"lr": 0.1, "batch_size": 50, "epochs": 10, "standardize": False}
        return gpureg.fit_sgd(*self.inputs, **textbook | options).params

    def baseline(self) -> Tensor:
        """The textbook loop once for each rate; with scaling, also one exact fit for its extra pass."""
        if self.options.get("standardize"):
            self.fit()
        rates = self.options.get("lr")
        return [self.train(lr=lr) for lr in rates][-1] if isinstance(rates, list) else self.train()

    def contenders(self) -> list[Contender]:
        return [
            self.ours(lambda: self.train(**self.options), tolerance=_NEAR_THE_OPTIMUM),
            self.ours(self.baseline, "baseline", _NEAR_THE_OPTIMUM),
        ]


@dataclass
class Descent(Dense):
    @property
    def label(self) -> str:
        return f"{super().label}, 1,000 iterations"

    def descend(self) -> Tensor:
        result = gpureg.fit_gd(*self.inputs, lr=0.01, tol=1e-14, max_iter=1000)  # too slow to stop early
        assert result.n_iter[0] == 1000
        return result.params

    def contenders(self) -> list[Contender]:
        return [self.ours(self.descend, tolerance=1e-3), self.ours(name="one fit")]
