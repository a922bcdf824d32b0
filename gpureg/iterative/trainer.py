"""One part of a fit by SGD: learn what the options need to know of the rows, train, and judge."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..algebra.sums import sums_bytes
from ..core.backends import kernels_for
from ..core.parts import moved
from ..inputs.problems import Problems
from ..kernels import training
from ..kernels.records import Rule
from ..kernels.rows import Rows
from ..kernels.training import Leg, Runs, Setting
from ..results.fit import Values
from .landscape import Census, Landscape, Scaling, curvature_of
from .loss import loss_sums, spreads
from .runs import Course, Logbook, Outcome, allowance, judged, new_runs, penalised, unfit
from .schedules import FIRST_CYCLE, HOTTEST, Timetable

_REVIEW = 512  # the epoch at which runs that cannot get close within their limit give up
_CHEAP_MOMENTS = 8  # features up to which moments cost no more than two passes for the loss
_CHEAP_SCALING = 32  # and no more than one for the scales and one for the loss
_AIM = 0.4  # of the allowance, so that a problem stays close when its parameters are rounded
_CALM_EPOCHS = 32  # at the safe rate before the limit, to undo the last of Polyak's overshoots


def _survey(rows: Rows, params: Tensor) -> tuple[Tensor, Census]:
    """The rss of `params`, (items, K, d + 1), by a pass over the rows for each of K."""
    n_items, n_rates, width = params.shape
    if n_rates > 1:
        rows = rows.take(torch.arange(n_items * n_rates, device=rows.device) // n_rates)
    sums = loss_sums(rows, params.reshape(n_items * n_rates, width)).view(n_items, n_rates, training.N_TOTALS)
    n_obs, poisoned, weight, rss, mean, tss = (sums[:, :1] if n_rates > 1 else sums).unbind(2)
    return sums[..., training.RSS] if n_rates > 1 else rss, Census(
        n_obs.long(), poisoned.bool(), weight, mean, tss
    )


def _scales(rows: Rows, rule: Rule) -> tuple[Scaling, Census]:
    counts, mean, squares = spreads(rows).split([training.N_COUNTS, *[rows.n_features + 1] * 2], 1)
    n_obs, poisoned, weight = counts.split(1, 1)
    census = Census(n_obs.long(), poisoned.bool(), weight, mean[:, -1:], squares[:, -1:])
    return Scaling.of(mean[:, None], (squares / weight)[:, None], weight, rule), census


def _give_up(runs: Runs, setting: Setting, forms: Tensor, lengths: Tensor, epoch: int) -> None:
    """End the automatic runs that even a descent without noise would not bring close in their time."""
    assert setting.terms is not None
    stepping = (runs.state[:, 0] == training.RUNNING) & (setting.terms[:, training.LEAP_UNTIL] == 0)
    items = stepping.nonzero()[:, 0]
    terms, forms = setting.terms[items], forms[items]
    point = torch.nn.functional.pad(runs.params[items], (0, 1), value=-1.0)
    slope = point @ forms
    spectra = torch.linalg.eigh(forms[:, :-1, :-1].nan_to_num(0.0, 0.0, 0.0).cpu())  # safe at any batch size
    curvatures, directions = (part.to(forms.device) for part in spectra)
    n_steps = (terms[:, training.LIMIT] - epoch) * lengths[items] / terms[:, training.DIVISOR]
    time = n_steps[:, None] * runs.rate[items] * (HOTTEST / (1 - setting.momentum))
    curvatures.clamp_(min=1e-100)
    gains = (slope[..., :-1] @ directions)[:, 0].square() / curvatures * -torch.expm1(-2 * curvatures * time)
    best = ((slope * point).sum((1, 2)) - gains.sum(1)) / 2 - terms[:, training.OPTIMUM]
    runs.state[items[best * _AIM > terms[:, training.GOAL] - terms[:, training.OPTIMUM]]] = training.ENDED


class Trainer(NamedTuple):
    problems: Problems
    setting: Setting  # without the tensors of a part
    timetable: Timetable
    standardize: bool
    starts: Tensor | None  # (items, 1, d + 1)
    logbook: Logbook

    @property
    def _needs_census(self) -> bool:
        """Whether the total weight or the first loss is needed."""
        return not (
            self.problems.rows.weights is None and self.problems.ridge is None and self.starts is None
        )

    @property
    def _takes_moments(self) -> bool:
        rows = self.problems.rows
        if self.timetable.must_converge or self.timetable.rates.automatic:
            return True
        if self.standardize:  # only moments are retaken when a light first row has cost them their digits
            return rows.n_features <= _CHEAP_SCALING or rows.weights is not None
        several_passes = self._needs_census or len(self.timetable.rates.values) > 1
        return several_passes and rows.n_features <= _CHEAP_MOMENTS

    @property
    def item_bytes(self) -> float:
        rows = self.problems.rows
        runs = 48 * (rows.n_features + 4) * len(self.timetable.rates.values)
        return runs + (6 * sums_bytes(rows) if self._takes_moments else 0)

    @property
    def passes(self) -> float:
        epochs = (self.timetable.epochs or FIRST_CYCLE) * len(self.timetable.rates.values)
        return self._takes_moments + (2 + epochs) / (2 + self.problems.rows.n_features / 16)

    def train(self, rows: Rows, items: slice) -> Values:
        rule, setting, rates = self.problems.rule, self.setting, self.timetable.rates
        rule = rule if rule.ridge is None else moved(rule.take(items), rows.device)
        start = None if self.starts is None else self.starts[items].to(rows.device).contiguous()
        landscape = census = scaling = forms = first = None
        if self._takes_moments:
            landscape = Landscape.of(
                rows, rule, rows.device, solved=self.timetable.must_converge or rates.automatic
            )
            census, first = landscape.census, None if start is None else landscape.rss(start)
            scaling = landscape.scaling() if self.standardize else None
            forms = landscape.forms(scaling) if rates.automatic else None
        elif self.standardize:
            scaling, census = _scales(rows, rule)
            first = None if start is None else _survey(rows, start)[0]
        elif self._needs_census:
            zeros = rows.y.new_zeros((rows.n_items, 1, rows.n_features + 1), dtype=torch.float64)
            first, census = _survey(rows, zeros if start is None else start)
        if start is not None and first is not None:
            first = penalised(first, start, rule.ridge)
            start = start if scaling is None else scaling.to_training(start)

        numbers = torch.tensor(
            [math.nan] if rates.automatic else rates.values, dtype=torch.float64, device=rows.device
        )
        runs = new_runs(start, numbers, rows.n_items, rows.n_features + 1, setting.momentum > 0)
        if census is not None:
            runs.state.masked_fill_(unfit(census, rule), training.ENDED)
            setting = setting._replace(
                scaling=None if scaling is None else torch.cat(scaling, 1),
                terms=self._terms(rows, rule, census, landscape, scaling, forms),
            )
        legs, entries = self._follow(rows, setting, runs, forms)

        params = runs.params if scaling is None else scaling.to_user(runs.params)
        if landscape is None:
            rss, census = _survey(rows, params)
        else:
            rss, census = landscape.rss(params), landscape.census
        optimum = landscape.optimum if landscape is not None and self.timetable.must_converge else None
        values = judged(Outcome(params, rss, first, optimum, setting.tol is not None), runs, census, rule)
        return self.logbook.kept(values, legs, items, entries)

    def _follow(
        self, rows: Rows, setting: Setting, runs: Runs, forms: Tensor | None
    ) -> tuple[list[Leg], Tensor | int]:
        """Train. Returns the legs, and each item's entries of history for an epoch."""
        timetable, batch_size = self.timetable, setting.batch_size
        most = int(setting.history != training.NO_HISTORY)
        entries: Tensor | int = most
        if setting.history == training.STEP_HISTORY:
            most, entries = (
                max(1, -(-rows.longest // batch_size)),
                (rows.lengths() + batch_size - 1) // batch_size,
            )
        first_leg = FIRST_CYCLE if self.timetable.must_converge else timetable.most_epochs
        longest_leg = timetable.longest_leg(self.problems.rows if rows.starts is None else rows)
        course = Course(timetable.most_epochs, first_leg, longest_leg, most, setting.dtype)

        def train(leg: Leg) -> None:
            kernels_for(rows.device).sgd(rows, setting, runs, leg, timetable.epochs_of(leg, rows, batch_size))
            if timetable.free and forms is not None and leg.first < _REVIEW <= leg.last:
                _give_up(runs, setting, forms, rows.lengths(), leg.last)

        # Items of one length share their row order, and the longest must not be left until last.
        items = None if rows.starts is None else rows.lengths().neg_().argsort(stable=True)
        return course.follow(runs, items, train), entries

    def _terms(
        self,
        rows: Rows,
        rule: Rule,
        census: Census,
        landscape: Landscape | None,
        scaling: Scaling | None,
        forms: Tensor | None,
    ) -> Tensor:
        setting, timetable, lengths = self.setting, self.timetable, rows.lengths().double()[:, None]
        unit = 1.0 if scaling is None else scaling.scale[..., -1] ** -2
        terms: dict[int, Tensor | float] = {
            training.WEIGHT_SCALE: census.n_obs / census.weight,
            training.PENALTY: 0.0 if rule.ridge is None else rule.ridge[:, None] / census.weight,
            training.LOSS_UNIT: unit,
            training.LIMIT: timetable.limits(lengths),
            training.GOAL: -math.inf,
        }
        if landscape is not None and landscape.optimum is not None:
            optimum, share = landscape.optimum.nan_to_num(0.0), 0.5 / (census.weight * unit)
            terms[training.OPTIMUM] = optimum * share
            if timetable.until_close:
                terms[training.GOAL] = (optimum + _AIM * allowance(census, optimum)) * share
            if forms is not None:
                # Dividing every minibatch by one number gives a short one no more say than its rows have.
                divisor = census.n_obs.clamp(max=setting.batch_size)
                whole = lengths <= setting.batch_size
                scatter = (lengths - setting.batch_size) / (lengths - 1) / divisor
                if timetable.shuffle == "none":  # neighbouring rows may be all alike
                    scatter = torch.ones_like(scatter)
                terms[training.CURVATURE] = curvature_of(forms)
                terms[training.SCATTER] = scatter.masked_fill_(whole, 0.0) / (1 - setting.momentum)
                terms[training.DIVISOR] = divisor
                if timetable.free and not setting.momentum:
                    terms[training.LEAP_UNTIL] = whole * (terms[training.LIMIT] - _CALM_EPOCHS)
        table = lengths.new_zeros(rows.n_items, training.N_TERMS)
        for column, values in terms.items():
            table[:, column : column + 1] = values
        return table
