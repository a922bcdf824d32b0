"""The lasso, bounds, cross-validation and wide ridge fits. Loops time a few problems, and are scaled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpureg

from . import peers
from .contest import Contender, as_float64
from .dense import Dense

_LASSO = 0.2
_GRID = np.logspace(-1, 4, 20)


def _scikit_learn(name: str, design: Tensor, y: Tensor, **options: Any) -> Any:
    from sklearn import linear_model

    return getattr(linear_model, name)(**options).fit(design.numpy(), y.numpy())


@dataclass
class Penalised(Dense):
    """Libraries that fit one problem at a time are shown, and have no part in the ratio."""

    def beside(self, name: str, solve: Callable[[Tensor, Tensor], Any], count: int, needs: str) -> Contender:
        problems = [tuple(map(as_float64, self.problem(k))) for k in range(min(count, self.n_problems))]
        return self.peer(
            f"({name})",
            lambda: [solve(*problem) for problem in problems],
            read=lambda answers: torch.stack(answers[:2]),
            counted=False,
            scale=self.n_problems / len(problems),
            slow=True,
            needs=needs,
        )

    @cached_property
    def table(self) -> Any:
        import polars as pl

        X, y = (as_float64(own[:500]).numpy() for own in self.inputs)
        columns = {f"x{k}": X[..., k].ravel() for k in range(self.n_features)}
        return pl.DataFrame({"key": np.arange(y.size) // self.n_rows, "y": y.ravel(), **columns})

    def in_polars(self, function: str, read: Callable[[Any], Any], **options: Any) -> Contender:
        def run() -> Any:
            import polars_ds

            coef = getattr(polars_ds, function)(*self.table.columns[2:], target="y", add_bias=True, **options)
            return self.table.group_by("key", maintain_order=True).agg(coef.alias("coef"))["coef"]

        scale = self.n_problems / min(500, self.n_problems)
        return self.peer(
            "(polars_ds)", run, read=read, counted=False, scale=scale, slow=True, needs="polars_ds"
        )

    def plain(self) -> Contender:
        return Contender("plain fit", lambda: gpureg.fit(*self.inputs).params, None)


@dataclass
class Lasso(Penalised):
    @property
    def label(self) -> str:
        return f"Lasso, {super().label}"

    def answer(self, design: Tensor, y: Tensor, tol: float = 1e-12) -> Tensor:
        return torch.from_numpy(
            _scikit_learn("Lasso", design[:, -self.n_features :], y, alpha=_LASSO, tol=tol).coef_
        )

    def fit(self) -> gpureg.Fit:
        return gpureg.fit(*self.inputs, lasso=_LASSO)

    def by_torch(self) -> Tensor:
        """Ten rounds of coordinate descent, which these nearly orthogonal columns need."""
        X, y = self.inputs
        gram, moment = peers.normal_equations(X - X.mean(1, keepdim=True), y)
        coef, rest = torch.zeros_like(moment), moment.clone()
        for j in list(range(self.n_features)) * 10:
            own = torch.nn.functional.softshrink(
                rest[:, j] + gram[:, j, j] * coef[:, j], _LASSO * self.n_rows
            )
            own /= gram[:, j, j]
            rest -= gram[:, j] * (own - coef[:, j])[:, None]
            coef[:, j] = own
        return coef

    def contenders(self) -> list[Contender]:
        return [
            self.ours(lambda: self.fit().coef),
            self.plain(),
            self.peer("(torch)", self.by_torch, counted=False),
            self.beside("scikit-learn", lambda X, y: self.answer(X, y, 1e-6), 100, "sklearn"),
            self.in_polars("lin_reg", lambda coef: np.array(coef[:2].to_list())[:, :-1], l1_reg=_LASSO),
        ]


@dataclass
class OneDesign(Penalised):
    def problem(self, number: int) -> tuple[Tensor, Tensor]:
        return self.inputs[0], self.inputs[1][number]


@dataclass
class Unmixing(OneDesign):
    """Overlapping spectra, of which about half are absent from each pixel."""

    @property
    def label(self) -> str:
        return f"Non-negative, one design, {super().label}"

    def make(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        bands, peaks = (
            torch.linspace(0, 1, count, device=self.device) for count in (self.n_rows, self.n_features)
        )
        X = torch.exp(-(((bands[:, None] - peaks) / 0.2) ** 2))
        y = torch.randn(self.n_problems, self.n_features, device=self.device).relu_() @ X.T
        return X, y.add_(torch.randn_like(y), alpha=0.05)

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        from scipy.optimize import nnls

        return torch.from_numpy(nnls(design[:, -self.n_features :].numpy(), y.numpy())[0])

    def fit(self) -> gpureg.Fit:
        return gpureg.fit(*self.inputs, bounds=(0, None), intercept=False)

    def contenders(self) -> list[Contender]:
        return [self.ours(), self.plain(), self.beside("SciPy", self.answer, 1000, "scipy")]


@dataclass
class Folds(Penalised):
    @property
    def label(self) -> str:
        return f"20 ridges by 5 folds, {super().label}"

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        X, loss = design[:, -self.n_features :], torch.zeros(len(_GRID), dtype=torch.float64)
        for test in torch.arange(len(y)).tensor_split(5):
            train = ~torch.isin(torch.arange(len(y)), test)
            model = _scikit_learn("Ridge", X[train], y[train, None].expand(-1, len(_GRID)), alpha=_GRID)
            loss += (y[test, None] - torch.from_numpy(model.predict(X[test].numpy()))).square().sum(0)
        return (loss / len(y)).log()  # so that the error is relative

    def read(self, result: Any) -> Tensor:
        return as_float64(result[self.sample]).log()

    def fit(self) -> gpureg.Fit:
        return gpureg.fit_cv(*self.inputs, ridge=_GRID)

    def contenders(self) -> list[Contender]:
        return [
            self.ours(lambda: self.fit().cv_loss),
            self.plain(),
            self.beside("scikit-learn", self.answer, 10, "sklearn"),
        ]


@dataclass
class LeaveOneOut(Folds, OneDesign):
    @property
    def label(self) -> str:
        return f"20 ridges by leave-one-out, one design, {Dense.label.fget(self)}"

    def make(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        X = torch.randn(self.n_rows, self.n_features, device=self.device)
        y = torch.randn(self.n_problems, self.n_features, device=self.device) @ X.T
        return X, y.add_(torch.randn_like(y), alpha=5.0)

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        options = {"alphas": _GRID, "store_cv_results": True, "alpha_per_target": True}
        return (
            torch.from_numpy(
                _scikit_learn("RidgeCV", design[:, -self.n_features :], y, **options).cv_results_
            )
            .mean(0)
            .log()
        )

    def fit(self) -> gpureg.Fit:
        return gpureg.fit_cv(*self.inputs, ridge=_GRID, folds="loo")

    def contenders(self) -> list[Contender]:
        X, y = as_float64(self.inputs[0]), as_float64(self.inputs[1][:2000]).T
        options = {"counted": False, "scale": self.n_problems / y.shape[1], "slow": True, "needs": "sklearn"}
        at_once = self.peer(
            "(scikit-learn)", lambda: self.answer(X, y), read=lambda loss: loss[:2], **options
        )
        return [*super().contenders()[:2], at_once]


@dataclass
class WideRidge(Dense):
    @property
    def label(self) -> str:
        return f"Ridge, {super().label}"

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        return torch.from_numpy(_scikit_learn("Ridge", design[:, -self.n_features :], y, alpha=10.0).coef_)

    def fit(self) -> gpureg.Fit:
        return gpureg.fit(*self.inputs, ridge=10.0)

    def dual(self) -> Tensor:
        X, y = self.inputs
        gram = X @ X.mT
        gram = gram - gram.mean(1, keepdim=True)
        gram -= gram.mean(2, keepdim=True)
        gram.diagonal(0, 1, 2).add_(10.0)
        dual = torch.linalg.solve_ex(gram, y - y.mean(1, keepdim=True))[0]
        return (dual[:, None] @ X)[:, 0]

    def contenders(self) -> list[Contender]:
        return [self.ours(lambda: self.fit().coef), self.peer("torch dual", self.dual)]
