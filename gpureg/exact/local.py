"""The exact fit of data that this process holds."""

import torch

from ..core.operators import records_gradients
from ..inputs.problems import problems_of
from ..inputs.spec import Inputs, Spec
from ..results.fit import Fit, fit_of
from ..results.values import values_of
from . import plans
from .covariates import solve_with_covariates
from .gradients import solve_recorded
from .values import solve_problems


def fit_exact(inputs: Inputs, spec: Spec) -> Fit:
    call = None if torch.compiler.is_compiling() else plans.call_of(inputs, spec)
    if call and (plan := plans.known_plan(call)):
        return plan.fit(call, inputs, spec)
    problems = problems_of(inputs, spec, differentiable=True)
    if call and (plan := plans.new_plan(call, problems)):
        return plan.fit(call, inputs, spec)
    if inputs.covariates is not None:
        problems, solution = solve_with_covariates(problems, inputs.covariates)
        return fit_of(problems, values_of(solution, spec.cov), "exact").with_setup(
            intercept=False, covariates=True
        )
    recorded = torch.compiler.is_compiling() or records_gradients(*problems.sources, problems.ridge)
    solution = solve_recorded(problems) if recorded else solve_problems(problems)
    return fit_of(problems, values_of(solution, spec.cov), "exact")
