"""The lasso, bounds, cross-validation and wide ridge fits. Loops time a few problems, and are scaled."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpureg

from . import peers
from .contest import Contender, as_float64, with_ones
from .dense import Dense

_LASSO = 0.2
_IN_POLARS = 500  # problems
_ALTERNATIONS = 100
_GRID = np.logspace(-1, 4, 20)


def _scikit_learn(name: str, design: Tensor, y: Tensor, **options: Any) -> Any:
    from sklearn import linear_model

    return getattr(linear_model, name)(**options).fit(design.numpy(), y.numpy())


def _by_polars_ols(add_intercept: bool = False, **options: Any) -> Callable[[Any, list[str]], Any]:
    def coef(plugin: Any, x: list[str]) -> Any:
        import polars as pl

        # It would penalise an intercept, so the columns are centred instead.
        y, *x = (pl.col(name) - pl.col(name).mean() if add_intercept else pl.col(name) for name in ("y", *x))
        return plugin.compute_least_squares(
            y, *x, mode="coefficients", ols_kwargs=plugin.OLSKwargs(**options)
        )

    return coef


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

        problems = [tuple(map(as_float64, self.problem(k))) for k in range(min(_IN_POLARS, self.n_problems))]
        X, y = (torch.cat(own).numpy() for own in zip(*problems, strict=True))
        columns = {f"x{k}": X[:, k].copy() for k in range(self.n_features)}
        return pl.DataFrame({"key": np.arange(y.size) // self.n_rows, "y": y, **columns})

    def in_polars(self, plugin: str, coef: Callable[[Any, list[str]], Any], first: int = 0) -> Contender:
        """`coef(plugin's module, features)` gives the slopes, then any intercept, which may go `first`."""
        module = plugin.replace("-", "_")

        def run() -> Any:
            expression = coef(importlib.import_module(module), self.table.columns[2:])
            return self.table.group_by("key", maintain_order=True).agg(expression.alias("coef"))["coef"]

        def read(result: Any) -> Any:
            rows = np.array(
                [list(own.values()) if isinstance(own, dict) else own for own in result[:2].to_list()]
            )
            return np.roll(rows.reshape(2, -1), first, 1)[:, : self.n_features + first]

        scale = self.n_problems / min(_IN_POLARS, self.n_problems)
        return self.peer(f"({plugin})", run, read=read, counted=False, scale=scale, slow=True, needs=module)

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
            self.in_polars(
                "polars_ds", lambda own, x: own.lin_reg(*x, target="y", add_bias=True, l1_reg=_LASSO)
            ),
            self.in_polars("polars-ols", _by_polars_ols(alpha=_LASSO, l1_ratio=1.0, add_intercept=True)),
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

    def by_torch(self) -> Tensor:
        """Alternating directions with one inverse, for as many rounds as the check needs."""
        X, y = self.inputs
        gram = X.T @ X
        step = torch.linalg.eigvalsh(gram)[[0, -1]].prod().sqrt()
        inverse = torch.linalg.inv(gram + step * torch.eye(len(gram), device=self.device))
        start = y @ (X @ inverse)
        state = torch.zeros_like(start)  # the coefficients where it is positive, else their multipliers
        for _ in range(_ALTERNATIONS):
            state = torch.addmm(start + state.clamp(max=0), state.abs(), inverse * step)
        return state.relu()

    def contenders(self) -> list[Contender]:
        options = {"tol": 1e-7, "max_iter": 10_000, "positive": True}
        return [
            self.ours(),
            self.plain(),
            self.peer("(torch)", self.by_torch, counted=False),
            self.beside("SciPy", self.answer, 1000, "scipy"),
            self.in_polars("polars_ds", lambda own, x: own.lin_reg(*x, target="y", **options)),
            self.in_polars("polars-ols", _by_polars_ols(alpha=1e-12, l1_ratio=0.0, **options)),
        ]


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

    def by_torch(self) -> Tensor:
        """From each fold's moments, and one eigendecomposition of the others'."""
        X, y = self.inputs
        rows = with_ones(torch.cat([X, y[..., None]], 2)).tensor_split(5, 1)
        own = torch.stack([fold.mT @ fold for fold in rows], 1).double()
        rest = own.sum(1, keepdim=True) - own
        mean = rest[..., :1, 1:] / rest[..., :1, :1]
        centred = rest[..., 1:, 1:] - rest[..., 1:, :1] * mean
        values, vectors = torch.linalg.eigh(centred[..., :-1, :-1])
        shrunk = values[..., None] + torch.tensor(_GRID, device=self.device)
        slopes = torch.nn.functional.pad(
            -vectors @ (vectors.mT @ centred[..., :-1, -1:] / shrunk), (0, 0, 0, 1), value=1
        )
        factors = torch.cat([-mean @ slopes, slopes], 2)
        return (own @ factors * factors).sum((1, 2)) / self.n_rows

    def contenders(self) -> list[Contender]:
        return [
            self.ours(lambda: self.fit().cv_loss),
            self.plain(),
            self.peer("(torch)", self.by_torch, counted=False, slow=True),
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
