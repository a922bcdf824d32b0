"""Minibatch stochastic gradient descent (Robbins and Monro, 1951) on data that this process holds."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..algebra.sums import sums_bytes
from ..core.backends import kernels_for
from ..inputs.problems import Problems
from ..inputs.spec import Inputs, Spec
from ..kernels import training
from ..kernels.math.closeness import AIM
from ..kernels.rows import Rows
from ..kernels.training import EpochRange, Policy, SgdOptions
from ..results.fit import Fit
from .histories import Histories
from .options import Rates, untracked
from .runs import ChunkRuns, Course, Ranges
from .schedules import FIRST_CYCLE, HOTTEST, Schedule

HISTORIES = (None, "epoch", "full", "step")  # in the order of their codes in `training`

_REVIEW = 512  # the epoch at which runs that cannot get close within their limit give up
_CHEAP_MOMENTS = 32  # features up to which moments cost no more than passes for the scales and the loss
_FIRST_RANGE_OF_STEPS = 4  # epochs; a range's history is allocated before it is known who needs it


class Sgd(NamedTuple):
    """The options of `fit_sgd`."""

    rates: Rates
    schedule: Schedule
    batch_size: int
    momentum: float
    standardize: bool
    history: str | None

    def fit(self, inputs: Inputs, spec: Spec) -> Fit:
        problems, init = untracked(inputs, spec, self.standardize)
        schedule, rates, longest = self.schedule, self.rates, problems.rows.longest
        if longest > training.LONGEST:
            raise ValueError(
                f"A problem has {longest:,} rows, and SGD's limit is {training.LONGEST:,}. Use fit or fit_gd."
            )
        policy, (row_budget, most_epochs) = self._policy(problems, init is not None), schedule.budget
        batch_size = min(self.batch_size, max(1, longest))
        limits = (schedule.tol or 0.0, most_epochs, row_budget, batch_size, self.momentum)
        course = Course(problems, init, rates, policy, *limits)
        entries = max(1, -(-longest // batch_size)) if self.history == "step" else 1
        histories = Histories(course, self.history, schedule.epochs and schedule.epochs * entries)
        d, n_rates = problems.rows.n_features, len(rates.values)
        scratch = 96 * (d + 4) * n_rates + (4 * sums_bytes(problems.rows) if policy.has_moments else 0)
        passes = policy.has_moments + (2 + (schedule.epochs or FIRST_CYCLE) * n_rates) / (2 + d / 16)
        return histories.fit("sgd", partial(self._train, course), item_bytes=scratch, passes=passes)

    def _policy(self, problems: Problems, has_init: bool) -> Policy:
        schedule, weighted = self.schedule, problems.rows.weights is not None
        # Only moments are retaken when a light first row has cost them their digits.
        scales_by_moments = self.standardize and (problems.rows.n_features <= _CHEAP_MOMENTS or weighted)
        return Policy(
            intercept=problems.intercept,
            standardize=self.standardize,
            has_moments=schedule.must_converge or schedule.automatic or scales_by_moments,
            has_forms=schedule.automatic,
            has_init=has_init,
            weighted=weighted,
            automatic=schedule.automatic,
            shuffled=schedule.shuffle != "none",
            polyak=schedule.free and not self.momentum,
            until_close=schedule.until_close,
            must_converge=schedule.must_converge,
            must_settle=schedule.tol is not None,
        )

    def _ranges(self, problems: Problems, rows: Rows, batch_size: int) -> Ranges:
        schedule, limit, first_length = self.schedule, self.schedule.budget[1], FIRST_CYCLE
        entries: Tensor | int = int(self.history is not None)
        if self.history == "step":
            lengths = max(1, rows.longest) if rows.starts is None else rows.lengths()
            entries, first_length = (lengths + (batch_size - 1)) // batch_size, _FIRST_RANGE_OF_STEPS
        longest = schedule.longest_range(problems.rows if rows.starts is None else rows)
        if not schedule.must_converge:
            return Ranges(limit, limit, longest, entries, limit, problems.output.dtype)
        # The last steps to within a standard error, and the loss that they gain, are too small for float32.
        return Ranges(limit, first_length, longest, entries, limit, torch.float64)

    def _train(self, course: Course, runs: ChunkRuns) -> None:
        schedule, rows, policy, batch_size = self.schedule, runs.rows, course.policy, course.batch_size
        ranges = self._ranges(course.problems, rows, batch_size)
        if policy.has_moments:
            runs.prepare_from_moments(rows.device)
        else:
            runs.prepare_from_passes()
        options = SgdOptions(
            dtype=ranges.dtype,
            intercept=policy.intercept,
            batch_size=batch_size,
            momentum=self.momentum,
            history=HISTORIES.index(self.history),
            rates=runs.job.numbers[training.N_NUMBERS :],
            tol=schedule.tol,
            watches=policy.automatic or policy.until_close,
            scaling=runs.job.scaling,
            terms=runs.job.terms,
            n_problems=course.problems.rows.n_items,
        )

        def train(span: EpochRange) -> None:
            kernels_for(rows.device).sgd(
                rows, options, runs.progress, span, schedule.tables(span, rows, batch_size)
            )
            if schedule.free and span.last == _REVIEW:
                _give_up(runs, span, self.momentum)

        # Items of one length share their row order, and the longest must not be left until last.
        order = None if rows.starts is None else rows.lengths().neg_().argsort(stable=True)
        runs.follow(ranges, order, train)


def _give_up(runs: ChunkRuns, span: EpochRange, momentum: float) -> None:
    """End the automatic runs that even a descent without noise would not bring close in their time."""
    job, lengths = runs.job, runs.rows.lengths()
    items = torch.arange(len(lengths), device=lengths.device) if span.items is None else span.items
    items = items[(job.state[items] == training.RUNNING) & (job.terms[items, training.POLYAK_UNTIL] == 0)]
    terms, gap = job.terms[items], (job.params[items] - job.scaled_best[items])[:, None]
    hessians = job.forms[items, :-1, :-1].nan_to_num(0.0, 0.0, 0.0).cpu()  # where eigh takes any batch size
    curvatures, directions = (own.to(lengths.device) for own in torch.linalg.eigh(hessians))
    n_steps = (terms[:, training.LIMIT] - span.last) * lengths[items] / terms[:, training.DIVISOR]
    time = (n_steps * job.rate[items] * (HOTTEST / (1 - momentum)))[:, None]
    curvatures.clamp_(min=0)
    left = ((gap @ directions)[:, 0].square() * curvatures * torch.exp(-2 * curvatures * time)).sum(1) / 2
    job.state[items[left * AIM > terms[:, training.GOAL] - terms[:, training.OPTIMUM]]] = training.ENDED
