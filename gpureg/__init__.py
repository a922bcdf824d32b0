"""Millions of independent linear regressions at once, on a GPU or a CPU."""

from . import plot
from .adapters.cubes import fit_xarray
from .adapters.frames import fit_frame
from .api.exact import fit
from .api.gd import fit_gd
from .api.loading import load
from .api.reweighted import fit_glm, fit_robust
from .api.rolling import fit_rolling
from .api.sgd import fit_sgd
from .api.validation import fit_cv
from .exact.moments import Moments
from .features import polynomial_features
from .iterative.loss import loss_and_grad
from .kernels.rules import Status
from .results.fit import Fit
from .rolling.result import RollingFit
from .synthetic import make_regressions

__all__ = [
    "Fit",
    "Moments",
    "RollingFit",
    "Status",
    "fit",
    "fit_cv",
    "fit_frame",
    "fit_gd",
    "fit_glm",
    "fit_robust",
    "fit_rolling",
    "fit_sgd",
    "fit_xarray",
    "load",
    "loss_and_grad",
    "make_regressions",
    "plot",
    "polynomial_features",
]
