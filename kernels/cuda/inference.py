"""Standard errors and tests, with one parameter in each thread."""

import triton
import triton.language as tl

from ..math import student
from ..records import Estimated, Tests
from . import plan
from .launch import WARP, launch
from .rules import INFERENCE, RANK, STUDENT

_NORMAL = tl.constexpr(student.NORMAL)
_THREADS = 4 * WARP


@triton.jit(do_not_specialize=["n_values", "p"])
def _t_tests(given: Estimated, out: Tests, n_values: tl.tensor, p: tl.tensor, THREADS: tl.constexpr) -> None:
    number = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    live, place = number < n_values, tl.minimum(number, n_values - 1)
    item, zero = place // p, tl.full((THREADS,), 0.0, tl.float64)
    column, peak, squares = given.root + item * p * p + place % p, zero, zero
    for j in range(p):  # squares overflow and vanish sooner than norms, so the entries are scaled first
        peak = RANK.larger(tl.abs(tl.load(column + j * p)), peak)
    unit = tl.where(peak > 0.0, 1.0 / peak, 0.0)
    for j in range(p):
        entry = tl.load(column + j * p) * unit
        squares += entry * entry
    estimate, unit_error = tl.load(given.params + place), tl.sqrt(squares) * peak
    freedom = INFERENCE.residual_freedom(
        tl.load(given.count + item).to(tl.float64), tl.load(given.rank + item)
    )
    ratio, tail_freedom = zero + 1.0, freedom
    if given.ratio is not None:
        ratio, tail_freedom = tl.load(given.ratio + place * p + place % p), zero + _NORMAL
    if given.n_clusters is not None:
        tail_freedom = tl.load(given.n_clusters + item).to(tl.float64) - 1.0
    error = INFERENCE.standard_error(
        estimate, unit_error, ratio, tl.load(given.residual_norm + item), freedom
    )
    if out.stderr is not None:
        tl.store(out.stderr + place, error, mask=live)
    t = INFERENCE.t_value(estimate, error, unit_error, tl.load(given.rounding + item), freedom)
    if out.tvalue is not None:
        tl.store(out.tvalue + place, t, mask=live)
    if out.pvalue is not None or out.log_pvalue is not None:
        log_tail = STUDENT.log_tail(t, tail_freedom, STUDENT.gamma_ratio(tail_freedom))
        if out.pvalue is not None:
            tl.store(out.pvalue + place, tl.exp(log_tail), mask=live)
        if out.log_pvalue is not None:
            tl.store(out.log_pvalue + place, log_tail, mask=live)


def t_tests(given: Estimated, out: Tests) -> None:
    """Fill the fields that `out` has. Robust errors without clusters take the normal distribution."""
    n_values, p = given.params.numel(), given.params.shape[1]
    n_programs = plan.ceil_div(n_values, _THREADS)
    launch(_t_tests, n_programs, given.params.device, given, out, n_values, p, _THREADS, warps=4, roomy=True)
