"""Plans: all that one dense call works out before its kernel, kept for later calls on arrays of that layout.

A plan holds sizes, types and compiled code, and no data. It is never changed, so threads can share it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..algebra.data import hides_constant
from ..algebra.local import LocalData
from ..algebra.shared import factors_each, shared_design
from ..algebra.solver import any_flagged, repair
from ..core.backends import kernels_for
from ..core.operators import records_gradients
from ..core.records import mapped
from ..core.staging import is_resident
from ..core.tracing import check_execution
from ..inputs.problems import Problems, problems_of
from ..inputs.spec import Inputs, Spec
from ..kernels.records import Solution, allocator
from ..results.fit import Fit, setup_of
from ..results.values import Setup, values_of
from .values import rule_of, sandwich_of

MOST_PLANS = 256


class Call(NamedTuple):
    key: tuple[Any, ...]  # all that a plan depends on
    addresses: tuple[int, ...]  # of X, y and any weights


def _holds_its_values(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_neg()
    return is_plain and tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() > 0


def call_of(inputs: Inputs, spec: Spec) -> Call | None:
    """None unless the inputs are plain arrays, of which autograd need know nothing."""
    X, y, weights, groups, offsets, per_problem, _, _, covariates, *_ = inputs
    ridge = per_problem["ridge"] if len(per_problem) == 1 else None
    if groups is not None or offsets is not None or covariates is not None or type(ridge) not in (float, int):
        return None
    key: tuple[Any, ...] = (spec, ridge)
    addresses: tuple[int, ...] = ()
    check_execution(differentiable=True)
    arrays = (X, y) if weights is None else (X, y, weights)
    if records_gradients(*[array for array in arrays if type(array) is Tensor]):
        return None
    for array in arrays:
        if type(array) is np.ndarray:
            address = array.ctypes.data
            key += (array.dtype, array.shape, array.strides, address % 16)
        elif type(array) is Tensor and _holds_its_values(array):
            address = array.data_ptr()
            key += (array.dtype, array.shape, array.stride(), address % 16, array.device)
        else:
            return None
        addresses += (address,)
    return Call(key, addresses)


class Plan(NamedTuple):
    kernels: ModuleType
    device: torch.device
    solve: Callable[..., None]  # from `kernels.prepared`
    fields: tuple[Callable[[], Tensor] | None, ...]  # each allocates one of the solution's
    n_items: int
    setup: Setup

    def fit(self, call: Call, inputs: Inputs, spec: Spec) -> Fit:
        absent, ridge, penalties = self.kernels.ABSENT, inputs.per_problem["ridge"], None
        if ridge:
            penalties = torch.full((self.n_items,), float(ridge), dtype=torch.float64, device=self.device)
        solution = Solution._make([field and field() for field in self.fields])
        self.solve(
            (*call.addresses, absent)[:3],
            absent if penalties is None else penalties.data_ptr(),
            tuple([absent if field is None else field.data_ptr() for field in solution]),
        )
        fit = Fit(values_of(solution, spec.cov), self.setup)  # while a GPU works
        if spec.repair and any_flagged(self.device):
            problems = problems_of(inputs, spec, differentiable=True)
            flat = mapped(
                lambda field: field.view(self.n_items, *field.shape[len(problems.shape) :]), solution
            )
            repair(flat, LocalData(problems.rows, self.device), rule_of(problems.rule, spec))
        return fit


_plans: dict[tuple[Any, ...], Plan | None] = {}  # None under (key, back end): that one has no plan


def known_plan(call: Call) -> Plan | None:
    plan = _plans.get(call.key)
    return plan if plan is not None and plan.kernels is kernels_for(plan.device) else None


def new_plan(call: Call, problems: Problems) -> Plan | None:
    """Make a plan and keep it, or keep that there is none, so that later calls do not try again."""
    refusal = (call.key, kernels_for(problems.device))
    if refusal in _plans:
        return None
    plan = _plan_of(call, problems)
    if len(_plans) >= MOST_PLANS:
        _plans.clear()
    _plans[call.key if plan else refusal] = plan
    return plan


def _plan_of(call: Call, problems: Problems) -> Plan | None:
    """None unless one kernel does all the work, and reads the user's own memory."""
    rows, spec, device = problems.rows, problems.spec, problems.device
    rule, kernels = rule_of(problems.rule, spec), kernels_for(device)
    if sandwich_of(spec) or rule.keep_factor or spec.nan_policy == "raise" or hides_constant(rule):
        return None
    sources = tuple(source.data_ptr() for source in (rows.x, rows.y, rows.weights) if source is not None)
    if (
        sources != call.addresses
        or not rows.x.numel()
        or not is_resident(rows, device)
        or (not factors_each(rows, rule) and shared_design(rows, rule))
    ):
        return None
    like = Solution.empty((1,), rows.n_features, rule, device)
    solve = kernels.prepared(rows, rule, like)
    if solve is None:
        return None
    fields = tuple(
        None if field is None else allocator((*problems.shape, *field.shape[1:]), device, field.dtype)
        for field in like
    )
    return Plan(kernels, device, solve, fields, rows.n_items, setup_of(problems, "exact"))
