"""Millions of independent linear regressions at once, on a GPU or a CPU."""

from . import plot
from .exact import fit
from .features import polynomial_features
from .kernels.rules import Status
from .result import Fit
from .synthetic import make_regressions

__all__ = [
    "Fit",
    "Status",
    "fit",
    "make_regressions",
    "plot",
    "polynomial_features",
]
