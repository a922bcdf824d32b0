"""One item's fit under any loss of `losses`, from its least-squares fit."""

from ..rules import NOT_CONVERGED, OK
from .lanes import Work, entry, set_entry
from .losses import HUBER
from .newton import newton
from .primitives import Real, sqrt, where
from .reweighting import n_equation_runs, set_params, set_root, whiten
from .robust import m_estimate

__all__ = ["n_equation_runs", "refit"]


def refit(
    work: Work,
    small: Work,
    n_rows: int,
    first_slope: int,
    params: Real,
    basis: Real,
    status: Real,
    n_obs: Real,
    rank: Real,
    ridge: Real,
    loss: int,
    most_steps: int,
    has_root: int,
    settings: Real,
) -> tuple[Real, Real, Real, int, Real, Real]:
    """`work` is as `whiten` takes it. `params` and `basis`, the root, are overwritten.

    Returns the status, the root of the deviance or rss, r2, the steps, the scale and the errors' scale.
    """
    zero, n = work.zero, n_rows + work.d - first_slope if ridge > 0.0 else n_rows
    whiten(work, n, n_rows, basis, first_slope, ridge, loss >= HUBER)
    scale, error_scale = zero + 1.0, zero + 1.0
    if loss >= HUBER:
        found, total, null, n_steps, scale, error_scale = m_estimate(
            work,
            n,
            small,
            basis,
            loss,
            first_slope,
            n_obs,
            rank,
            entry(settings, 0),
            entry(settings, 1),
            most_steps,
        )
    else:
        found, total, null, n_steps = newton(
            work, n, small, basis, loss, first_slope > 0, ridge > 0.0, has_root != 0, most_steps
        )
    set_params(small, basis, params)
    if (has_root != 0) & (loss < HUBER):
        set_root(small, basis)
    blank = where((found == OK) | (found == NOT_CONVERGED), zero, zero / zero)
    for k in range(work.d):
        set_entry(params, k, entry(params, k) + blank)
    r2 = where(null > 0.0, 1.0 - total / null, zero / zero)
    return (
        where(found == OK, status, found),
        sqrt(total) + blank,
        r2 + blank,
        n_steps,
        scale + blank,
        error_scale,
    )
