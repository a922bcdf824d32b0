"""Clustered errors, and covariates that all the problems share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import gpureg

from .contest import Contender, with_ones
from .dense import Dense, ErrorCost


@dataclass
class Clustered(ErrorCost):
    """All the problems have the same 21 clusters, whose rows are not together."""

    @cached_property
    def clusters(self) -> Tensor:
        return torch.arange(self.n_rows, device=self.device) % 21

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        (n, p), influence = design.shape, torch.linalg.pinv(design)
        scores = influence.T * (y - design @ (influence @ y))[:, None]
        sums = scores.new_zeros(21, p).index_add_(0, self.clusters.cpu(), scores)
        return (sums.square().sum(0) * 21 / 20 * (n - 1) / (n - p)).sqrt().log()

    def fit(self) -> gpureg.Fit:
        return gpureg.fit(*self.inputs, cov="cluster", clusters=self.clusters)


@dataclass
class Covariates(Dense):
    """An association scan: one y and one table of covariates, and an x for each problem."""

    n_covariates: int

    @property
    def label(self) -> str:
        return f"{super().label}, {self.n_covariates} covariates"

    def make(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        shapes = (self.n_problems, self.n_rows, 1), (self.n_rows,), (self.n_rows, self.n_covariates)
        return tuple(torch.randn(shape, dtype=self.dtype, device=self.device) for shape in shapes)

    def problem(self, number: int) -> tuple[Tensor, Tensor]:
        X, y, covariates = self.inputs
        return torch.cat([covariates, X[number]], 1), y

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        return super().answer(design, y)[-1:]

    def fit(self) -> gpureg.Fit:
        return gpureg.fit(*self.inputs[:2], covariates=self.inputs[2])

    def residualised(self, in_full: bool) -> Tensor:
        X, y, covariates = self.inputs
        x, basis = X[..., 0], torch.linalg.qr(with_ones(covariates)).Q
        y, parts = y - basis @ (y @ basis), x @ basis
        if in_full:
            x = torch.addmm(x, parts, basis.T, alpha=-1)
        squares = torch.linalg.vector_norm(x, dim=1).square()
        return (x @ y / (squares if in_full else squares - parts.square().sum(1)))[:, None]

    def peers(self) -> Iterator[Contender]:
        yield self.peer("residuals", lambda: self.residualised(True))
        yield self.peer("products alone", lambda: self.residualised(False))
