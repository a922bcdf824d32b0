"""What the rules may call, besides `abs`. These are NumPy's; each back end puts its own in their place."""

from typing import Any

import numpy as np

Real = Any  # float64
Mask = Any
Several = Any  # a tuple, which Triton would not take as an annotation

where: Any = np.where
sqrt, log, exp = np.sqrt, np.log, np.exp


def fma(a: Real, b: Real, c: Real) -> Real:
    return a * b + c


def or_nan(known: Mask, value: Real) -> Real:
    return np.where(known, value, np.nan)
