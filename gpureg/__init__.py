"""Millions of independent linear regressions at once, on a GPU or a CPU."""

from . import plot
from .exact import fit
from .features import polynomial_features
from .gd import fit_gd
from .kernels.rules import Status
from .loss import loss_and_grad
from .result import Fit
from .sgd import fit_sgd
from .synthetic import make_regressions

__all__ = [
    "Fit",
    "Status",
    "fit",
    "fit_gd",
    "fit_sgd",
    "loss_and_grad",
    "make_regressions",
    "plot",
    "polynomial_features",
]
