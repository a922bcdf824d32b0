"""`polynomial_features`: powers and products of the columns of X."""

import itertools
import math
from collections import Counter

import torch

from .core import checks
from .core.arrays import Array, as_tensor, gives_tensors, result_dtype
from .inputs import shapes
from .kernels.rules import MAX_FEATURES


def polynomial_features(X: Array, degree: int, *, interactions: bool = False) -> Array:
    """All first powers of the columns of X, then all squares, and so on. There is no constant column.

    Args:
        X: (..., n, d), or (n,) for one feature. High powers need float64.
        degree: The highest power.
        interactions: Whether to include the products of different columns too, in the order of
            scikit-learn's `PolynomialFeatures`.

    Returns:
        (..., n, d * degree), or with `interactions` one column for each monomial. Types are as in `fit`.

    >>> import gpureg
    >>> gpureg.polynomial_features([[2, 3]], 2).tolist()
    [[2.0, 3.0, 4.0, 9.0]]
    >>> gpureg.polynomial_features([[2, 3]], 2, interactions=True).tolist()
    [[2.0, 3.0, 4.0, 6.0, 9.0]]
    """
    degree, interactions = checks.whole_number("degree", degree, 1), checks.flag("interactions", interactions)
    x = as_tensor(X, "X")
    x = shapes.as_design(x).to(result_dtype(X, x))
    n_features = x.shape[-1]
    width = math.comb(n_features + degree, n_features) - 1 if interactions else n_features * degree
    if width > MAX_FEATURES:
        raise ValueError(
            f"Degree {degree} of {n_features} features gives {width:,} columns, and a fit takes at most "
            f"{MAX_FEATURES:,}. Lower the degree. If X holds one feature for each problem, pass X[..., None]."
        )
    if not n_features:
        columns = [x]
    elif interactions:
        powers = [(x**power).split(1, -1) for power in range(1, degree + 1)]
        columns = [
            math.prod(powers[count - 1][column] for column, count in Counter(monomial).items())  # type: ignore[misc]
            for total in range(1, degree + 1)
            for monomial in itertools.combinations_with_replacement(range(n_features), total)
        ]
    else:
        columns = [x**power for power in range(1, degree + 1)]
    features = torch.cat(columns, -1)
    return features if gives_tensors(X) else features.numpy()
