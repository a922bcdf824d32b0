"""The rolling fit of data that this process holds."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.chunks import map_rows
from ..core.records import mapped, moved
from ..core.sorting import dense_order, sorted_by, with_order
from ..inputs.origins import for_each_row
from ..inputs.problems import Problems, problems_of
from ..inputs.row_labels import Order, order_of
from ..inputs.spec import Inputs, Spec
from ..kernels.records import Rule, Solution, allocate
from ..kernels.rows import Rows
from ..kernels.rules import Status
from ..kernels.windows import ENDLESS, Extras, Window
from ..results.fit import setup_of
from ..results.values import Windows, values_of
from .durations import Duration, duration_of, ticks_of
from .result import RollingFit, places_of
from .runs import Timeline, row_bytes, window_of
from .sliding import fill_fits

MAX_ROLLING_FEATURES = 256
_FASTEST_DECAY = 1e4  # leaves nothing after one row or tick, and keeps the rate finite


class Sliding(NamedTuple):
    """The options of `fit_rolling`."""

    window: int | Duration | None
    halflife: float | Duration | None

    @staticmethod
    def of(window: Any, halflife: Any) -> "Sliding":
        if window is not None:
            window = duration_of("window", window) or min(ENDLESS, checks.whole_number("window", window, 1))
        if halflife is not None:
            halflife = duration_of("halflife", halflife) or checks.number("halflife", halflife)
        return Sliding(window, halflife)

    @property
    def is_dated(self) -> bool:
        return isinstance(self.window, Duration) or isinstance(self.halflife, Duration)

    def fit(self, inputs: Inputs, spec: Spec) -> RollingFit:
        problems, index, timeline, tick = problems_of(inputs, spec), None, None, 1
        rows, (window, halflife) = problems.rows, self
        if rows.n_features > MAX_ROLLING_FEATURES:
            raise ValueError(
                f"X has {rows.n_features:,} features, and the limit for rolling fits is "
                f"{MAX_ROLLING_FEATURES}. If its last axis holds the rows of one feature, pass X[..., None]."
            )
        if inputs.order is not None:
            order = order_of(inputs.order, rows, spec.axis)
            if rows.starts is None:
                index = dense_order(order.ranks)
            else:
                problems = problems._replace(rows=(rows := sorted_by(rows, order.ranks)))
            if self.is_dated:
                timeline, tick = self._timeline(order, rows.index if index is None else index)
                if index is None and order.ranks.ndim > 1:  # series with times of their own are listed
                    index = torch.arange(rows.longest, device=rows.device)[None]
        length = window if isinstance(window, int) else ENDLESS
        warm_up = window - 1 if isinstance(window, int) and not spec.min_obs else 0
        if isinstance(halflife, Duration):
            halflife = float(halflife.nanoseconds / tick)
        rate = min(math.log(2) / halflife, _FASTEST_DECAY) if halflife else 0.0
        with torch.no_grad():
            cov = spec.cov is not None
            rule = problems.rule._replace(cov=cov, keep_root=cov, precise=True)
            sizes = window_of(length, rate, warm_up, rows, problems.device)
            return _fit_of(problems, index, *_fit_series(problems, index, timeline, rule, sizes))

    def _timeline(self, order: Order, index: Tensor | None) -> tuple[Timeline, int]:
        """That of all the series, and the nanoseconds in a tick. `index` is the row at each position."""
        (ticks, tick), ranks = ticks_of(order.grouping.labels), order.distinct_ranks()
        window = None
        if isinstance(self.window, Duration):
            window = min(math.ceil(self.window.nanoseconds / tick), 2**63 - 1)
        ranks = ranks if index is None else ranks.gather(-1, index)
        times = torch.from_numpy(ticks).to(ranks.device)
        return Timeline(ranks, times, window, isinstance(self.halflife, Duration)), tick


def _fit_of(problems: Problems, index: Tensor | None, solution: Solution, extras: Extras) -> RollingFit:
    rows, spec = problems.rows, problems.spec
    row = None
    if problems.labelling.rows is not None:
        row = torch.arange(rows.y.shape[-1], device=rows.device).expand(rows.y.shape)
    values = values_of(solution, spec.cov)._replace(
        windows=Windows(places_of(rows, index), extras.left_out, row),
        n_effective=extras.n_effective,
        decay_sum=extras.decay_sum,
        origin=None if problems.origin is None else for_each_row(rows, problems.origin),
    )
    return RollingFit(values, setup_of(problems, "rolling"))


def _empty(rows: Rows, rule: Rule, decays: bool) -> tuple[Solution, Extras]:
    shape = tuple(rows.y.shape)
    solution = Solution.empty(shape, rows.n_features, rule._replace(repairing=False), rows.device)._replace(
        centre=None
    )
    extras = Extras(
        allocate(shape, rows.device, torch.bool), *(allocate(shape, rows.device) for _ in range(2 * decays))
    )
    if rows.starts is not None and int(rows.lengths().sum()) < len(rows.y):  # some are in no series
        mapped(lambda field: field.fill_(math.nan if field.is_floating_point() else 0), solution)
        mapped(lambda field: field.fill_(field is extras.left_out), extras)
    if rows.starts is not None or rows.n_items == 1:  # these may be searched for flags when half written
        solution.status.fill_(Status.TOO_FEW_ROWS.value)
    return solution, extras


def _timeline_of(timeline: Timeline, rows: Rows, items: slice) -> Timeline:
    """That of some series. Those of a dense batch that has its own times are (items, n) by now."""
    ranks = timeline.ranks
    if rows.starts is not None and rows.stops is not None and rows.n_items:
        ranks = ranks[rows.starts[items.start] : rows.stops[items.stop - 1]]
    return timeline._replace(ranks=ranks[items].flatten() if ranks.ndim > 1 else ranks)


def _fit_series(
    problems: Problems, index: Tensor | None, timeline: Timeline | None, rule: Rule, window: Window
) -> tuple[Solution, Extras]:
    """`index` is the order of dense rows, from `dense_order`."""
    rows, (solution, extras) = problems.rows, _empty(problems.rows, rule, window.rate > 0)
    if index is not None and index.ndim > 1:
        index = index.expand(rows.y.shape).reshape(rows.n_items, rows.longest)
        if timeline is not None:
            timeline = timeline._replace(ranks=timeline.ranks.expand(rows.y.shape).reshape(index.shape))

    def job(part: Rows, items: slice, outputs: list[Tensor]) -> None:
        if index is not None:
            part = with_order(part, (index if index.ndim == 1 else index[items]).to(part.device))
        own = iter(outputs)
        records = mapped(lambda _: next(own), solution), mapped(lambda _: next(own), extras)
        times = None if timeline is None else moved(_timeline_of(timeline, rows, items), part.device)
        fill_fits(part, window, times, moved(rule.take(items), part.device), *records)

    each_row = row_bytes(rows, window, timeline is not None)
    map_rows(
        rows,
        problems.device,
        job,
        [field for field in (*solution, *extras) if field is not None],
        item_bytes=each_row * window.run_rows,
        row_bytes=each_row,
        passes=30 + rows.n_features,
    )
    return solution, extras
