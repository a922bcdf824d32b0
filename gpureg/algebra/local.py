"""`LocalData`: rows that this process holds."""

import torch
from torch import Tensor

from ..core.backends import kernels_for
from ..core.records import put, taken
from ..core.sorting import sorted_by
from ..core.staging import is_resident
from ..kernels.records import Rule, Sandwich, Solution, Sums
from ..kernels.rows import Rows
from ..kernels.rules import RANK_DEFICIENT, WIDEST_ROTATED
from .covariance import sandwich, with_clusters
from .data import Data, factor, hides_constant
from .projection import projected, projected_gram
from .shared import factors_each, shared_design, solve_targets
from .solver import any_flagged, flagged_items, solve
from .sums import is_all_in_pieces, split_off_long, sums_of


class LocalData(Data):
    """`rows` are resident on `device`, or else one item too large for it."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self.rows, self.device = rows, device

    def take(self, items: Tensor) -> "LocalData":
        return LocalData(self.rows.take(items), self.device)

    def sums(self) -> Sums:
        return sums_of(self.rows, self.device)

    def _one_by_one(self, rule: Rule) -> Solution:
        rows, kernels = self.rows, kernels_for(self.rows.device)
        length, solver = (
            kernels.piece_rows(rows),
            kernels.solve if rule.limits is None else kernels.solve_limited,
        )
        if hides_constant(rule) or is_all_in_pieces(rows, self.device, length):
            return factor(self.sums(), rule)
        if rows.longest <= length:
            return solver(rows, rule)
        short, long = split_off_long(rows, length)
        solution = solver(short, rule)
        put(solution, long, factor(self.take(long).sums(), rule.take(long)))
        return solution

    def _from_one_factor(self, rule: Rule) -> Solution | None:
        """`solve_targets`, if the rows have one design that suits it."""
        design = shared_design(self.rows, rule)
        if design is None:
            return None
        # A ridge fit that needs repair depends on each target's rounding, which one factor cannot allow for.
        own_rule = rule.take(slice(1))._replace(keep_root=True, keep_factor=True, repairing=True)
        data = LocalData(design, self.device)
        solved = solve(data, own_rule) if rule.ridge is None else data.first_pass(own_rule)
        return None if solved.status > RANK_DEFICIENT else solve_targets(self.rows, rule, design, solved)

    def first_pass(self, rule: Rule) -> Solution:
        found = (
            None if rule.limits is not None or factors_each(self.rows, rule) else self._from_one_factor(rule)
        )
        if found is None or len(items := flagged_items(found.status)) == self.rows.n_items:
            return self._one_by_one(rule)
        if len(items):
            put(found, items, self.take(items)._one_by_one(rule.take(items)))
        return found

    def mend(self, items: Tensor, rule: Rule, solution: Solution) -> bool:
        rows, kernels = self.rows, kernels_for(self.device)
        if not is_resident(rows, self.device):
            return False
        # If most targets need repair, it is mostly their design that does.
        if (
            factors_each(rows, rule)
            and 2 * len(items) > rows.n_items
            and (found := self._from_one_factor(rule))
        ):
            done = items[found.status[items] <= RANK_DEFICIENT]
            put(solution, done, taken(found, done))
        kernels.refine(rows, items, solution)
        if rows.n_features > WIDEST_ROTATED or rule.keep_factor:
            return False
        kernels.rotate_items(
            rows, items, rule, solution if rule.keep_root else solution._replace(centre=None)
        )
        return not any_flagged(self.device)

    def gram(self, centre: Tensor, basis: Tensor) -> Tensor:
        return projected_gram(self.rows, centre, basis)

    def peak(self) -> Tensor:
        rows = self.rows
        centre = torch.zeros(rows.n_items, rows.n_features + 1, dtype=torch.float64, device=rows.device)
        peak = centre.new_zeros(rows.n_items, rows.n_features + 2)
        for items, blocks in projected(rows, centre, torch.diag_embed(peak + 1)):
            for _, block in blocks:
                peak[items] = torch.maximum(peak[items], block.abs().amax(2))
        return peak

    def sandwich(self, solution: Solution, kind: Sandwich) -> Solution:
        if kind.clustered:
            return with_clusters(self.rows, solution, kind)
        rows = self.rows if self.rows.labels is None else sorted_by(self.rows, self.rows.labels[..., 0])
        return solution._replace(ratio=sandwich(rows, solution, kind))
