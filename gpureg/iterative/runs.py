"""The runs of one chunk of a batch: prepared by one kernel, trained in ranges, and finished by another."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algebra.data import factor
from ..algebra.local import LocalData
from ..algebra.repair import starting_point
from ..algebra.solver import repair, solve
from ..algebra.sums import sums_of
from ..core.backends import kernels_for
from ..core.records import taken
from ..inputs.problems import Problems
from ..kernels import training
from ..kernels.flags import flag_of
from ..kernels.math.curvature import EXACT_ROW_SUMS, SQUARED_IN_STAGE
from ..kernels.records import Rule, allocate, allocator
from ..kernels.rows import Rows
from ..kernels.training import EpochRange, Policy, Progress, Sizes, StageJob
from ..results.values import Training, Values
from .loss import loss_sums, typed, variances
from .options import Rates
from .tables import float64_table, remembered

_WIDEST_SPAN = 128  # features up to which moments cost no more than a few dozen epochs


class Course(NamedTuple):
    """What the chunks of a call share. From `tol` on, the fields are entries of `StageJob.numbers`."""

    problems: Problems
    init: Tensor | None
    rates: Rates
    policy: Policy
    tol: float
    most_epochs: int
    row_budget: float = math.inf
    batch_size: int = 1
    momentum: float = 0.0


class Ranges(NamedTuple):
    """How training is cut into launches. Between them, the items that are done drop out."""

    limit: int  # epochs or iterations
    first_length: int  # ranges end at this and at each doubling of it, whatever else cuts them
    longest: int
    entries: Tensor | int  # of history for each epoch: (items,) if they differ, and 0 for none
    recorded: int  # the epochs that have a history
    dtype: torch.dtype  # of the history

    def end_of(self, first: int) -> int:
        doubled = self.first_length << (first // self.first_length).bit_length()
        return min(self.limit, first + self.longest, doubled)

    def alike(self, items: Tensor | None) -> Iterator[tuple[Tensor | None, int]]:
        """Stretches of `items`, longest first, with a number of entries that at most doubles any one's."""
        if isinstance(self.entries, int) or items is None or not len(items):
            yield items, self.entries if isinstance(self.entries, int) else 1
            return
        counts = torch.frexp(self.entries[items].double()).exponent.unique_consecutive(return_counts=True)[1]
        for alike in items.split(counts.tolist()):
            yield alike, max(1, int(self.entries[alike[0]]))


class ChunkRuns:
    """Tensors are (items, K, ...) in a sweep, and else (items, ...)."""

    def __init__(self, course: Course, rows: Rows, items: slice) -> None:
        (problems, init, rates, policy, *numbers), device = course, rows.device
        self.rows, self.rule, self.policy = rows, problems.rule_for(items, device), policy
        self._kernels, self._device = kernels_for(device), device
        n_items, d, lead = rows.n_items, rows.n_features, int(policy.intercept)
        self.shape = shape = (n_items, len(rates.values)) if rates.sweep else (n_items,)
        self.sizes = Sizes(n_items, d, lead, len(rates.values), 0, rows.longest if rows.starts is None else 0)
        floats = allocator(shape, device, torch.float64)
        params = allocator((*shape, d + 1), device, torch.float64)
        counts, codes = allocator(shape, device, torch.int64), allocator(shape, device, torch.int8)
        velocity = params() if course.momentum else None
        self.progress = Progress(params(), counts(), codes(), floats(), velocity)
        eps, column_eps = self.rule.split_eps
        table = (eps, max(1, self.rule.min_obs), *numbers, *rates.values)
        rounds = problems.output.dtype == torch.float32 and not rates.sweep
        self.job = StageJob(
            numbers=remembered(float64_table, (table,), device),
            starts=rows.starts,
            stops=rows.stops,
            ridge=self.rule.ridge,
            eps=column_eps,
            init=None if init is None else init[items].to(device).contiguous(),
            **self.progress._asdict(),
            answer=allocate((*shape, d + lead), device),
            answer32=allocate((*shape, d + lead), device, torch.float32) if rounds else None,
            status=codes(),
            n_used=counts(),
            rank=allocate(shape, device, torch.int32) if policy.has_moments else None,
            residual_norm=floats(),
            r2=floats(),
            loss_sums=allocate((*shape, 3), device),
        )

    def _stage(self, stage: int, job: StageJob, sizes: Sizes) -> None:
        self._kernels.each_item(stage, job, sizes, self.policy, self._device)

    def _add_tables(self, **given: Any) -> None:
        n_items, width, policy = self.sizes.n_slots, self.sizes.n_features + 1, self.policy
        squares = policy.automatic and EXACT_ROW_SUMS < width - 1 <= SQUARED_IN_STAGE
        shapes = {
            "terms": (training.N_TERMS,),
            "scaling": (policy.standardize or policy.has_moments) and (2, width),
            "forms": policy.has_forms and (width + 1, width + 1),
            "powers": squares and (width, width),
            "scaled_best": policy.has_forms and not policy.full_batch and (width,),
            "tols": policy.full_batch and (self.sizes.n_rates,),
        }
        tables = {name: allocate((n_items, *own), self._device) for name, own in shapes.items() if own}
        self.job = self.job._replace(**tables, **given)

    def prepare_from_passes(self) -> None:
        """Learn what the options need of the rows, without moments. The textbook loop needs nothing."""
        rows, policy, init, params = self.rows, self.policy, self.job.init, self.job.params
        if policy.standardize:
            totals = variances(rows)
        elif policy.weighted or policy.has_init or self.rule.ridge is not None:
            totals = loss_sums(
                rows, params.new_zeros(rows.n_items, rows.n_features + 1) if init is None else init
            )
        else:
            return
        self._add_tables()
        start = torch.empty_like(params)  # with an `init`, each first run's is that, as trained
        sizes = self.sizes._replace(lead=1, n_totals=totals.shape[1])
        self._stage(training.PREPARE, self.job._replace(totals=totals, answer=start), sizes)
        if policy.standardize and policy.has_init:
            totals = loss_sums(rows, start[:, 0].contiguous() if start.ndim == 3 else start)
        self.job = self.job._replace(first_totals=totals if policy.has_init else None)

    def prepare_from_moments(self, device: torch.device, *, may_wait: bool = True) -> None:
        """`device` is as `sums_of` takes it. Without `may_wait`, `follow` learns if that was not enough."""
        self._sums, self._work_device = sums_of(self.rows, device), device
        self._best = best = factor(self._sums, self.rule)
        self._add_tables(
            flags=flag_of(self._device).stage_words,
            **self._sums._asdict(),
            best=best.params,
            best_status=best.status,
            best_rank=best.rank,
            best_norm=best.residual_norm,
            has_constant=best.has_constant,
        )
        self._prepare(doubts=True)
        if may_wait and self._raised()[training.DOUBTFUL]:
            self._refine()

    def _prepare(self, *, doubts: bool) -> None:
        job, self.policy = self.job, self.policy._replace(doubts=doubts)
        self._stage(training.PREPARE, job, self.sizes)
        if self.policy.automatic and self.sizes.n_features > SQUARED_IN_STAGE:
            hessian = job.forms[:, :-1, :-1] / job.terms[:, training.CURVATURE, None, None]
            norm = torch.linalg.matrix_power(hessian, 4).abs_().sum(2).amax(1)
            self._stage(training.PREPARE, job._replace(power_norm=norm), self.sizes)

    def _refine(self) -> None:
        """Repair the exact fits, retake the moments that lie too far from the mean, and start again."""
        sums, device = self._sums, self._work_device
        repair(self._best, LocalData(self.rows, device), self.rule)
        if self.policy.weighted and len(items := self.job.terms[:, training.OFF_CENTRE].nonzero()[:, 0]):
            passes = LocalData(self.rows.take(items), device)
            centre, scale, better = starting_point(passes, taken(sums, items), True)
            sums.shift[items], sums.gram[items] = centre, better.gram / scale[:, None] / scale[:, :, None]
        self._prepare(doubts=False)

    def _raised(self) -> list[int]:
        """Wait for the flags, and lower them."""
        self._kernels.wait(self._device)
        return flag_of(self._device).take_stages()

    def follow(self, ranges: Ranges, items: Tensor | None, train: Callable[[EpochRange], None]) -> None:
        """Train and finish `items`, in that order. `spans` are then the launches that did so."""
        self.spans: list[EpochRange] = []
        self.entries = ranges.entries
        first, every, stops_early = 0, items, self.policy.must_converge
        while True:
            last = ranges.end_of(first)
            finishes = stops_early or last == ranges.limit
            whole = finishes and items is None and not first  # then finishing pads the history itself
            for chosen, entries in ranges.alike(items):
                history, n_entries = None, (min(last, ranges.recorded) - first) * entries
                if n_entries > 0:
                    n_chosen = self.shape[0] if chosen is None else len(chosen)
                    history = allocate((n_chosen, *self.shape[1:], n_entries), self._device, ranges.dtype)
                    history = history if whole else history.fill_(math.nan)
                self.spans.append(EpochRange(chosen, first, last, history))
                train(self.spans[-1])
            if finishes:
                self._finish(items, history if whole else None, entries)
            doubtful, unfinished = self._raised() if stops_early else (False, True)
            if doubtful and self.policy.doubts:
                self._refine()
                return self.follow(ranges, every, train)
            if last == ranges.limit or not unfinished:
                return None
            if stops_early:
                running = (self.progress.state == training.RUNNING).view(-1, self.sizes.n_rates).any(1)
                items = running.nonzero()[:, 0] if items is None else items[running[items]]
                if not len(items):  # the flag was stale
                    return None
            first = last

    def _totals(self) -> Tensor:
        """`loss_sums` for each run, in the user's units, by a pass over the rows for each rate."""
        rows, params = self.rows, self.job.params
        if self.job.scaling is not None:
            params = torch.empty_like(params)
            self._stage(training.UNSCALE, self.job._replace(answer=params), self.sizes._replace(lead=1))
        if params.ndim == 2:
            return loss_sums(rows, params)
        owners = torch.arange(math.prod(self.shape), device=self._device) // self.sizes.n_rates
        return loss_sums(rows.take(owners), params.flatten(0, 1))

    def _finish(self, items: Tensor | None, history: Tensor | None, entries: int) -> None:
        found: dict[str, Any] = {} if history is None else typed("losses", history)
        if not self.policy.has_moments:
            found["has_constant"] = None if self.policy.intercept else _has_constant(self.rows, self.rule)
            found["totals"] = self._totals()
        if not self.policy.must_converge:  # nobody would wait for the flags
            found["flags"] = None
        sizes = self.sizes._replace(
            n_slots=self.shape[0] if items is None else len(items),
            n_totals=training.N_TOTALS,
            n_entries=0 if history is None else history.shape[-1],
            epoch_entries=entries,
        )
        self._finished = self.job._replace(items=items, **found)
        self._stage(training.FINISH, self._finished, sizes)

    def values(self, history: Tensor | None) -> Values:
        job, has_constant = self._finished, self._finished.has_constant
        if has_constant is not None and len(self.shape) > 1:
            has_constant = has_constant[:, None].expand(self.shape)
        record = Training(job.n_iter, job.rate, job.loss_sums, history)
        fields = (job.answer, job.status, job.n_used, job.residual_norm, job.r2, job.rank, has_constant)
        return Values(*fields, rounded=job.answer32, training=record)


def _has_constant(rows: Rows, rule: Rule) -> Tensor | None:
    """Whether the features span a constant. If moments would outweigh training, whether one is constant."""
    if rows.n_features <= _WIDEST_SPAN:
        return solve(LocalData(rows, rows.device), Rule(False, rule.eps, False, repairing=False)).has_constant
    mean, squares = variances(rows)[:, training.N_COUNTS :].chunk(2, 1)
    return ((squares == 0) & (mean != 0))[:, :-1].any(1)
