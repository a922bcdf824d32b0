"""Millions of independent linear regressions at once, on a GPU or a CPU."""

from . import plot
from .cubes import fit_xarray
from .exact import fit
from .features import polynomial_features
from .frames import fit_frame
from .gd import fit_gd
from .kernels.rules import Status
from .loss import loss_and_grad
from .moments import Moments
from .result import Fit
from .rolling import fit_rolling
from .rolling_result import RollingFit
from .sgd import fit_sgd
from .synthetic import make_regressions

__all__ = [
    "Fit",
    "Moments",
    "RollingFit",
    "Status",
    "fit",
    "fit_frame",
    "fit_gd",
    "fit_rolling",
    "fit_sgd",
    "fit_xarray",
    "loss_and_grad",
    "make_regressions",
    "plot",
    "polynomial_features",
]
