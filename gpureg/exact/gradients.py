"""The exact fit as a differentiable step.

With a = (1, x), H = sum(w a a') + penalty and g the gradient of `params`, let u = H^-1 g. Each
gradient of the rows is then that of `sum(w * (y - params @ a) * (u @ a))` with `params` and u held
fixed, and that of `ridge` is `-u @ coef`. All of it is taken about the weighted mean, from the root of H^-1.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algebra.limited import limited_forms
from ..algebra.local import LocalData
from ..algebra.pullback import row_gradients
from ..algebra.solver import solve
from ..algebra.sums import sums_bytes
from ..algebra.whitening import shortest_map
from ..core.backends import CPU, kernels_for
from ..core.operators import Operator, records_gradients
from ..core.records import moved, taken
from ..inputs import shapes
from ..inputs.problems import Output, Problems
from ..inputs.spec import Spec
from ..kernels.records import Forms, Solution
from ..kernels.rows import Rows
from ..kernels.rules import Status
from .values import rule_of, solve_problems

_ON_CPU, _IN_PLACE = -1, -2
_FIELDS = Solution._fields[: Solution._fields.index("basis")]
_KEPT_BYTES = 1 << 29  # of roots, or else a quarter of the input


class _Settings(NamedTuple):
    """What an operator needs besides tensors. It takes whole numbers alone."""

    spec: Spec
    precise: bool
    device: int  # a GPU's number, _ON_CPU or _IN_PLACE
    keep_root: bool

    @staticmethod
    def of(numbers: list[int]) -> "_Settings":
        *spec, precise, device, keep_root = numbers
        return _Settings(Spec.of_numbers(spec), bool(precise), device, bool(keep_root))

    def problems(self, data: Any, ridge: Tensor | None, rest: Any) -> Problems:
        limits, *ranges, column_eps, labels = rest
        rows = shapes.rows_of(*data, *ranges)._replace(omit_nan=self.spec.nan_policy == "omit", labels=labels)
        output = Output(torch.float64 if self.precise else torch.float32, rows.device)
        device = {_ON_CPU: CPU, _IN_PLACE: rows.device}.get(self.device) or torch.device("cuda", self.device)
        ridge = None if ridge is None else ridge.contiguous()
        return Problems(
            rows, (), None, self.spec, ridge, output, device, column_eps=column_eps, limits=limits
        )


def _outputs(
    spec: Spec, precise: bool, keep_root: bool, d: int
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The own axes and the type of each field of the solution that the step gives."""
    fields = Solution.layout(d, spec.intercept, precise, keep_root, keep_root or spec.cov is not None, False)
    if spec.cov == "cluster":
        fields["n_clusters"] = fields["n_obs"]
    return fields if spec.cov in (None, "classical") else fields | {"ratio": fields["root"]}


def _solve(
    x: Tensor, y: Tensor, weights: Tensor | None, ridge: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    settings = _Settings.of(rest[-1])
    solution = solve_problems(settings.problems((x, y, weights), ridge, rest[:-1]), settings.keep_root)
    fields = (getattr(solution, name) for name in _FIELDS)
    return tuple(solution.r2.new_empty(0) if field is None else field.contiguous() for field in fields)


def _solved_like(
    x: Tensor, y: Tensor, weights: Tensor | None, ridge: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    starts = rest[1]
    n_items = shapes.rows_of(x, y, weights).n_items if starts is None else starts.shape[0]
    spec, precise, _, keep_root = _Settings.of(rest[-1])
    outputs = _outputs(spec, precise, keep_root, x.shape[-1])
    fields = {name: x.new_empty((n_items, *axes), dtype=dtype) for name, (axes, dtype) in outputs.items()}
    return tuple(fields[name] if name in fields else fields["r2"].new_empty(0) for name in _FIELDS)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    if not matrices.is_cpu:  # cuBLAS is slow on millions of tiny matrices
        return (matrices * vectors[:, None, :]).sum(2)
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _inverse_times(solution: Solution, vectors: Tensor) -> Tensor:
    """`H^-1 @ vectors`, both (items, d + 1) and about the centre, with zeros for columns left out."""
    _, basis, pivots = solution.factor
    basis, pivots = basis[:, :-1, :-1], pivots[:, :-1]
    return _times(basis.mT, torch.where(pivots > 0, _times(basis, vectors) / pivots, 0.0))


def _shortest_factors(solution: Solution, gradient: Tensor, residual: Tensor) -> Tensor:
    """(items, 4, d + 2). The second pair is there because the null space turns as X moves."""
    onto_rows = torch.nn.functional.pad(shortest_map(solution, False), (1, 0, 1, 0))
    onto_rows[:, 0, 0].fill_(1.0)
    factors = residual.new_zeros(len(residual), 4, residual.shape[1])
    factors[:, 0] = residual
    factors[:, 0, :-1] = _times(onto_rows, residual[:, :-1])
    within = _times(onto_rows, gradient)
    factors[:, 1, :-1] = _times(onto_rows, _inverse_times(solution, within))
    coef = torch.nn.functional.pad(-factors[:, 0, 1:-1], (1, 0))
    factors[:, 2, :-1], factors[:, 3, :-1] = _inverse_times(solution, coef), gradient - within
    return factors


def _forms(solution: Solution, gradient: Tensor, spec: Spec) -> Forms:
    """The residual and `u @ a` of each item, from the `gradient` of its `params`."""
    assert solution.centre is not None
    factors = kernels_for(gradient.device).fit_forms(solution, gradient)
    if spec.singular == "min_norm" and factors.shape[2] > 2:
        factors = torch.nn.functional.pad(factors, (0, 0, 0, 2))
        deficient = solution.status == Status.RANK_DEFICIENT
        items = deficient.nonzero()[:, 0] if spec.repair else slice(None)
        chosen, centred = taken(solution, items), gradient[items].double().nan_to_num(0.0, 0.0, 0.0)
        if spec.intercept:
            centred[:, 1:].addcmul_(centred[:, :1], chosen.factor[0][:, :-1], value=-1)
        else:
            centred = torch.nn.functional.pad(centred, (1, 0))
        shortest = _shortest_factors(chosen, centred, factors[items, 0])
        factors[items] = torch.where(deficient[items, None, None], shortest, factors[items])
    return Forms(solution.centre, factors)


def _reverse(gradient: Tensor, *arguments: Any) -> list[Tensor | None]:
    x, y, weights, ridge, *ranges, params, status, centre, root, wanted, numbers = arguments
    settings = _Settings.of(numbers)
    problems, spec = settings.problems((x, y, weights), ridge, ranges), settings.spec
    has_constant = None if spec.intercept else status  # only its presence counts
    kept = Solution(params, status, None, None, None, None, None, has_constant, centre, root)  # type: ignore[arg-type]
    of_ridge = params.new_zeros(len(gradient)) if wanted[3] else None
    of_limits = params.new_zeros(problems.limits.shape) if wanted[4] else None  # type: ignore[union-attr]

    def forms_of(rows: Rows, items: slice) -> Forms:
        own, data = gradient[items].to(rows.device), LocalData(rows, problems.device)
        if settings.keep_root:
            forms = _forms(moved(taken(kept, items), rows.device), own, spec)
        elif (rule := problems.rule_for(items, rows.device)).limits is None:
            forms = _forms(solve(data, rule_of(rule._replace(keep_root=True), spec)), own, spec)
        else:
            forms, found = limited_forms(data.sums(), params[items].to(rows.device), own, rule)
            if of_limits is not None:
                of_limits[items] = found
        if of_ridge is not None:
            of_ridge[items] = (forms.factors[:, 0, 1:-1] * forms.factors[:, 1, 1:-1]).sum(1)
        return forms

    sources = [source if flag else None for source, flag in zip((x, y, weights), wanted, strict=False)]
    has_four = spec.singular == "min_norm" or problems.limits is not None
    n_forms, scratch = (4, 8) if has_four else (2, 0.25 if settings.keep_root else 2)
    found = row_gradients(
        problems.rows,
        problems.device,
        sources,
        forms_of,
        item_bytes=scratch * sums_bytes(problems.rows),
        n_forms=n_forms,
    )
    return [*found, of_ridge, of_limits]


_FIT = Operator(
    *("fit", _solve, _solved_like, _reverse),
    n_inputs=10,
    n_sources=5,
    n_outputs=len(_FIELDS),
    kept=[_FIELDS.index(name) for name in ("params", "status", "centre", "root")],
    twin=_FIELDS.index("rounded"),
)


def _keeps_root(problems: Problems) -> bool:
    """Whether to keep the roots for the backward pass. If they are too large, it finds them again."""
    if problems.spec.singular == "min_norm" or problems.limits is not None:
        return False
    if not records_gradients(*problems.sources, problems.ridge):
        return False
    x, y, _ = problems.sources
    size = math.prod(problems.shape) * 8 * (x.shape[-1] + 2) ** 2
    return size <= _KEPT_BYTES or 4 * size <= x.numel() * x.element_size() + y.numel() * y.element_size()


def solve_recorded(problems: Problems) -> Solution:
    """`solve_problems` as one step, for autograd and `torch.compile`."""
    rows, device, spec = problems.rows, problems.device, problems.spec
    precise, keep_root = problems.output.dtype == torch.float64, _keeps_root(problems)
    place = _IN_PLACE if device == rows.y.device else _ON_CPU if device.type == "cpu" else device.index
    inputs = [
        *problems.sources,
        problems.ridge,
        problems.limits,
        rows.starts,
        rows.stops,
        rows.index,
        problems.column_eps,
        rows.labels,
    ]
    waits = spec.repair or rows.starts is not None or place != _IN_PLACE
    outputs = _FIT(inputs, [*spec.numbers(), int(precise), place, 1 if keep_root else 0], waits=waits)
    if precise:  # users may change `params` in place, and the backward pass reads them
        outputs = (outputs[0].clone(), *outputs[1:])
    present = _outputs(spec, precise, keep_root, rows.x.shape[-1])
    return Solution(**{name: own for name, own in zip(_FIELDS, outputs, strict=True) if name in present})
