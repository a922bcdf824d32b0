"""The fits that frames and cubes choose among by name."""

from collections.abc import Callable

from . import checks
from .exact import fit
from .gd import fit_gd
from .result import Fit
from .rolling import fit_rolling
from .sgd import fit_sgd

_METHODS: dict[str, Callable[..., Fit]] = {"exact": fit, "sgd": fit_sgd, "gd": fit_gd, "rolling": fit_rolling}


def fit_function(method: str) -> Callable[..., Fit]:
    checks.choice("method", method, tuple(_METHODS))
    return _METHODS[method]
