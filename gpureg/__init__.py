"""Millions of independent linear regressions at once, on a GPU or a CPU."""

from .exact import fit
from .kernels.rules import Status
from .result import Fit

__all__ = [
    "Fit",
    "Status",
    "fit",
]
