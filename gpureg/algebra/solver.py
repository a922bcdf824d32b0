"""The exact fit of any `Data`: a first pass, repair, robust errors, and the shortest coefficients."""

import torch

from ..core.backends import kernels_for
from ..core.records import put, taken
from ..kernels.flags import flag_of
from ..kernels.records import Rule, Sandwich, Solution
from ..kernels.rules import ILL_CONDITIONED, RANK_DEFICIENT
from .covariance import transformed
from .data import Data, hides_constant
from .limited import repair_limited
from .repair import cholesky_qr
from .whitening import shortest_map

_REPAIR_BYTES = 1 << 24  # of sums at once; a pass holds about twenty such arrays


def any_flagged(device: torch.device) -> bool:
    """Whether a kernel of this thread has found an item to repair since the last look. It waits for them."""
    kernels_for(device).wait(device)
    return flag_of(device).take()


def flagged_items(status: torch.Tensor) -> torch.Tensor:
    if status.is_cpu:  # torch's threads would spin afterwards, and slow the next kernel
        return torch.from_numpy((status.numpy() >= ILL_CONDITIONED).nonzero()[0])
    return (status >= ILL_CONDITIONED).nonzero()[:, 0]


def repair(solution: Solution, data: Data, rule: Rule) -> None:
    """Finish the items that the first pass could not, in place."""
    flagged = flagged_items(solution.status)
    if not len(flagged) or data.mend(flagged, rule, solution):
        return
    flagged = flagged_items(solution.status)
    rule = rule._replace(has_constant=solution.has_constant if hides_constant(rule) else None)
    at_once = max(2, _REPAIR_BYTES // (8 * (solution.params.shape[1] + 3) ** 2))
    for items in flagged.split(at_once) if len(flagged) else ():
        put(solution, items, cholesky_qr(data.for_repair(items), rule.take(items)))


def _shorten(solution: Solution, rule: Rule) -> None:
    """Give each rank-deficient item its shortest coefficients. Only a rule that repairs may wait."""
    deficient = solution.status == RANK_DEFICIENT
    items = deficient.nonzero()[:, 0] if rule.repairing else slice(None)
    chosen, deficient = taken(solution, items), deficient[items, None]
    if not chosen.params[:, int(rule.intercept) :].numel():
        return
    change = shortest_map(chosen, rule.intercept)
    params = torch.where(
        deficient, (change @ chosen.params[:, :, None].nan_to_num(0.0))[:, :, 0], chosen.params
    )
    short = chosen._replace(params=params, rounded=params)
    if chosen.root is not None:
        root, ratio = transformed(chosen.root, chosen.ratio, change)
        short = short._replace(root=torch.where(deficient[:, :, None], root, chosen.root))
        if ratio is not None and chosen.ratio is not None:
            short = short._replace(ratio=torch.where(deficient[:, :, None], ratio, chosen.ratio))
    put(solution, items, short)


def solve(data: Data, rule: Rule, kind: Sandwich | None = None, shortest: bool = False) -> Solution:
    """A `kind` of robust covariance needs the rule to keep the root, and `shortest` the factor."""
    solution = data.first_pass(rule)
    if rule.repairing and rule.limits is not None:
        repair_limited(solution, data, rule)
    elif rule.repairing and any_flagged(solution.status.device):
        repair(solution, data, rule)
    if kind is not None:
        solution = data.sandwich(solution, kind)
    if shortest:
        _shorten(solution, rule)
    return solution
