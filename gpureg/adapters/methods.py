"""The fits that frames and cubes choose among by name."""

from collections.abc import Callable

from ..core import checks
from ..exact.api import fit
from ..iterative.gd import fit_gd
from ..iterative.sgd import fit_sgd
from ..results.fit import Fit
from ..rolling.api import fit_rolling

_METHODS: dict[str, Callable[..., Fit]] = {"exact": fit, "sgd": fit_sgd, "gd": fit_gd, "rolling": fit_rolling}


def fit_function(method: str) -> Callable[..., Fit]:
    checks.choice("method", method, tuple(_METHODS))
    return _METHODS[method]
