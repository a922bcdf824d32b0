"""Items' fits under any loss of `losses`, from their least-squares fits."""

from ..rules import INEXACT, NOT_CONVERGED, OK
from .lanes import Item, element, entry, matrix, steps, with_element
from .newton import newton
from .primitives import Mask, Real, Several, sqrt, where
from .reweighting import set_root
from .robust import m_estimate

N_VECTORS = 4  # in `space`


def refit(
    item: Item,
    space: Real,
    p: int,
    params: Real,
    fitted: Several,
    loss: int,
    most_steps: int,
    has_root: Mask,
    is_rebased: Mask,
    settings: Real,
) -> Several:
    """The parameters; and the status, the root of the deviance or rss, r2, and `Steps`.

    Least squares `fitted` the `params`, with a status, a number of rows and a rank. A likelihood has no
    `settings`, and leaves its root in the basis if it `has_root`.
    """
    zero, status = item.zero, fitted[0]
    if settings is None:
        theta, factor, found, total, null, n_steps, scale = newton(
            item, space, params, p, loss, has_root, most_steps, is_rebased
        )
        error_scale = zero + 1.0
    else:
        tuning, tolerance = settings
        theta, found, total, null, n_steps, scale, error_scale = m_estimate(
            item, space, p, loss, fitted[1], fitted[2], tuning, tolerance, has_root, most_steps
        )
    blank = where((found == OK) | (found == NOT_CONVERGED) | (found >= INEXACT), zero, zero / zero)
    answer = matrix(space, p, p)
    for j in steps(p):
        value = entry(params, j) * 0.0 + blank  # NaN for a dropped column
        for k in steps(j, p):
            value += entry(item.basis, k * p + j) * element(theta, 0, k)
        answer = with_element(answer, 0, j, value)
    if settings is None:  # noqa: SIM102
        if has_root:
            set_root(item, factor)
    status = where((found == OK) | (found == OK + INEXACT), status + found, found)
    r2 = where(null > 0.0, 1.0 - total / null, zero / zero)
    return answer, (status, sqrt(total) + blank, r2 + blank, n_steps, scale + blank, error_scale)
