"""Logistic and robust fits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import gpureg

from . import peers
from .contest import CPU, Contender, as_float64, with_ones
from .penalties import Penalised

_NEWTON_STEPS = 5


def _newton(library: Any, solve: Callable[[Any, Any], Any], design: Any, y: Any) -> Any:
    """For torch or JAX, with no check of any kind."""
    params = design[:, 0, :, None] * 0
    for _ in range(_NEWTON_STEPS):
        mean = 1 / (1 + library.exp(-(design @ params)))
        params = params + solve(design.mT @ (design * (mean * (1 - mean))), design.mT @ (y[..., None] - mean))
    return params[..., 0]


@dataclass
class Logistic(Penalised):
    @property
    def label(self) -> str:
        return f"Logistic, {super().label}"

    def make(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        X = torch.randn(self.n_problems, self.n_rows, self.n_features, device=self.device)
        coef = torch.randn(self.n_problems, self.n_features, 1, device=self.device) * self.n_features**-0.5
        return X, torch.bernoulli((X @ coef)[..., 0].sigmoid())

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        import statsmodels.api as sm

        return torch.from_numpy(sm.Logit(y.numpy(), design.numpy()).fit(disp=False).params)

    def fit(self) -> gpureg.Fit:
        return gpureg.fit_glm(*self.inputs, family="binomial")

    @cached_property
    def design(self) -> Tensor:
        return with_ones(self.inputs[0])

    @cached_property
    def by_jax(self) -> Callable[[], Any]:
        jax = peers.load_jax()
        newton = functools.partial(_newton, jax.numpy, jax.numpy.linalg.solve)
        return peers.jitted(newton, self.design, self.inputs[1])

    def contenders(self) -> list[Contender]:
        def solve(matrix: Tensor, vector: Tensor) -> Tensor:
            return torch.linalg.solve_ex(matrix, vector)[0]

        return [
            self.ours(),
            self.peer("torch", lambda: _newton(torch, solve, self.design, self.inputs[1])),
            self.peer("JAX", lambda: self.by_jax(), needs="jax", slow=self.device == CPU),
            self.in_polars("polars_ds", lambda own, x: own.logistic_reg(*x, target="y", tol=1e-7), first=1),
            self.beside("statsmodels", lambda X, y: self.answer(with_ones(X), y), 50, "statsmodels"),
        ]


@dataclass
class Huber(Penalised):
    """Errors from Student's t with three degrees of freedom."""

    @property
    def label(self) -> str:
        return f"Huber, {super().label}"

    def make(self) -> tuple[Tensor, ...]:
        X, y = super().make()
        torch.manual_seed(0)
        return X, y + torch.distributions.StudentT(3.0).sample(y.shape).to(self.device)

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        import statsmodels.api as sm

        return as_float64(sm.RLM(y.numpy(), design.numpy()).fit().params)

    def fit(self) -> gpureg.Fit:
        return gpureg.fit_robust(*self.inputs)

    def contenders(self) -> list[Contender]:
        loop = self.beside("statsmodels", lambda X, y: self.answer(with_ones(X), y), 20, "statsmodels")
        return [self.ours(), self.plain(), loop]
