"""`Data`: all that an exact fit asks of its rows, which may lie here, on other machines, or be summed up."""

from torch import Tensor

from ..core.backends import kernels_for
from ..kernels.records import Rule, Sandwich, Solution, Sums


def hides_constant(rule: Rule) -> bool:
    """Whether only a second factorisation, without the penalty, can tell if the features span a constant."""
    return rule.ridge is not None and not rule.intercept and rule.limits is None


def factor(sums: Sums, rule: Rule) -> Solution:
    """Solve each item from its sums. If the rule is `repairing`, flagged items still need `repair`."""
    kernels = kernels_for(sums.gram.device)
    if rule.limits is not None:
        return kernels.factor_limited(sums, rule)
    if hides_constant(rule):
        plain = kernels.factor(
            sums, rule._replace(ridge=None, keep_root=False, keep_factor=False, repairing=False)
        )
        rule = rule._replace(has_constant=plain.has_constant)
    return kernels.factor(sums, rule)


class Data:
    """Results have an entry for each item. Sums alone serve a fit without repair or robust errors."""

    def __init__(self, sums: Sums) -> None:
        self._sums = sums

    def sums(self) -> Sums:
        return self._sums

    def first_pass(self, rule: Rule) -> Solution:
        return factor(self.sums(), rule)

    def mend(self, items: Tensor, rule: Rule, solution: Solution) -> bool:
        """Repair what a kernel can of `items`, in place. Returns whether that was all of them."""
        return False

    def take(self, items: Tensor) -> "Data":
        raise NotImplementedError

    def for_repair(self, items: Tensor) -> "Data":
        """`take`, for several passes."""
        return self.take(items)

    def gram(self, centre: Tensor, basis: Tensor) -> Tensor:
        """(items, d + 2, d + 2): the moments of `basis @ (1, row - centre)`."""
        raise NotImplementedError

    def peak(self) -> Tensor:
        """(items, d + 2): the largest size in each column, times the root of its row's weight."""
        raise NotImplementedError

    def sandwich(self, solution: Solution, kind: Sandwich) -> Solution:
        """A solution that has its root, with its `ratio`."""
        raise NotImplementedError
