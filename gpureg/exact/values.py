"""From checked options and problems to the numbers of an exact fit."""

from typing import Any

from ..algebra.data import Data, hides_constant
from ..algebra.local import LocalData
from ..algebra.solver import solve
from ..algebra.sums import sums_bytes
from ..core.backends import kernels_for
from ..core.chunks import map_items
from ..core.tracing import untraced
from ..inputs.problems import Problems
from ..inputs.spec import Spec
from ..kernels.records import Rule, Sandwich, Solution
from ..kernels.rows import Rows

_SORTING_BYTES = 48  # for each row
_SANDWICHES = {
    "cluster": Sandwich(clustered=True),
    "HC0": Sandwich(),
    "HC1": Sandwich(0, True),
    "HC2": Sandwich(1),
    "HC3": Sandwich(2),
}


def sandwich_of(spec: Spec) -> Sandwich | None:
    return Sandwich(lags=spec.lags) if spec.cov == "HAC" else _SANDWICHES.get(str(spec.cov))


def rule_of(rule: Rule, spec: Spec) -> Rule:
    """The data's `rule`, with what `spec` adds."""
    cov, shortest = spec.cov is not None, spec.singular == "min_norm"
    return rule._replace(
        min_obs=rule.min_obs or int(shortest),
        cov=cov,
        keep_root=cov or rule.keep_root,
        keep_factor=shortest,
        repairing=spec.repair,
    )


def solve_data(data: Data, rule: Rule, spec: Spec) -> Solution:
    """The exact fit, wherever the rows lie. It has its centre only if `rule` itself keeps the root."""
    solution = solve(data, rule_of(rule, spec), sandwich_of(spec), spec.singular == "min_norm")
    return solution._replace(
        centre=solution.centre if rule.keep_root else None, basis=None, pivots=None, norms=None
    )


def chunk_costs(problems: Problems) -> dict[str, Any]:
    """What `map_items` needs to know of an exact fit."""
    spec, rows, kind = problems.spec, problems.rows, sandwich_of(problems.spec)
    keeps_sums = spec.singular == "min_norm" or hides_constant(problems.rule)
    keeps_sums |= kind is not None and not kernels_for(problems.device).takes_sandwich(
        rows._replace(labels=None), kind
    )
    sorts_rows = not (rows.labels is None or rows.shares(rows.labels))
    return {
        "item_bytes": 5 * sums_bytes(rows) * keeps_sums,
        "row_bytes": _SORTING_BYTES * sorts_rows,
        "passes": 4 if kind or problems.limits is not None else 1,
    }


@untraced
def solve_problems(problems: Problems, keep_root: bool = False) -> Solution:
    def job(chunk: Rows, items: slice) -> Solution:
        rule = problems.rule_for(items, chunk.device)._replace(keep_root=keep_root)
        return solve_data(LocalData(chunk, problems.device), rule, problems.spec)

    return map_items(problems.rows, problems.device, job, streams_rows=True, **chunk_costs(problems))
