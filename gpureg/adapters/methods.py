"""The fits that frames and cubes choose among by name."""

import inspect
from collections.abc import Callable, Iterable

from ..api.exact import fit
from ..api.gd import fit_gd
from ..api.reweighted import fit_glm, fit_robust
from ..api.rolling import fit_rolling
from ..api.sgd import fit_sgd
from ..api.validation import fit_cv
from ..core import checks
from ..inputs.frames import close_name
from ..results.fit import Fit

_METHODS: dict[str, Callable[..., Fit]] = {
    "exact": fit,
    "sgd": fit_sgd,
    "gd": fit_gd,
    "rolling": fit_rolling,
    "cv": fit_cv,
    "glm": fit_glm,
    "robust": fit_robust,
}
_OPTIONS = {method: list(inspect.signature(function).parameters)[2:] for method, function in _METHODS.items()}


def fit_function(method: str, options: Iterable[str] = ()) -> Callable[..., Fit]:
    checks.choice("method", method, tuple(_METHODS))
    for name in (name for name in options if name not in _OPTIONS[method]):
        others = " or ".join(repr(other) for other in _METHODS if name in _OPTIONS[other])
        remedy = f"That needs method={others}." if others else close_name(name, _OPTIONS[method])
        raise TypeError(f"method={method!r} has no option {name!r}. {remedy}")
    return _METHODS[method]
