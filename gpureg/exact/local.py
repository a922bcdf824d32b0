"""The exact fit of data that this process holds."""

import torch

from ..core.operators import records_gradients
from ..inputs.problems import Problems, problems_of
from ..inputs.shapes import check_width
from ..inputs.spec import Inputs, Spec
from ..kernels.records import Solution
from ..kernels.rules import MAX_FEATURES
from ..results.fit import Fit, fit_of
from ..results.values import values_of
from . import plans
from .covariates import solve_with_covariates
from .dual import solve_dual, takes_dual
from .gradients import solve_recorded
from .values import solve_problems


def solve_any(problems: Problems) -> Solution:
    if takes_dual(problems):
        return solve_dual(problems)
    check_width(problems.sources[0].shape)
    inputs = *problems.sources, problems.ridge, problems.limits
    is_recorded = torch.compiler.is_compiling() or records_gradients(*inputs)
    return solve_recorded(problems) if is_recorded else solve_problems(problems)


def fit_exact(inputs: Inputs, spec: Spec) -> Fit:
    call = None if torch.compiler.is_compiling() else plans.call_of(inputs, spec)
    if call and (plan := plans.known_plan(call)):
        return plan.fit(call, inputs, spec)
    problems = problems_of(inputs, spec, differentiable=True, may_be_wide=inputs.covariates is None)
    if (
        call
        and problems.rows.n_features <= MAX_FEATURES
        and not takes_dual(problems)
        and (plan := plans.new_plan(call, problems))
    ):
        return plan.fit(call, inputs, spec)
    if inputs.covariates is not None:
        problems, solution = solve_with_covariates(problems, inputs.covariates)
        return fit_of(problems, values_of(solution, spec.cov), "exact").with_setup(
            intercept=False, covariates=True
        )
    return fit_of(problems, values_of(solve_any(problems), spec.cov), "exact")
