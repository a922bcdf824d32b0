"""Logistic, Poisson and robust fits: least squares, then one kernel that takes all the steps from there."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algebra.local import LocalData
from ..algebra.sums import sums_bytes
from ..core.arrays import quiet, unexpanded
from ..core.backends import kernels_for
from ..core.chunks import map_items
from ..core.records import mapped
from ..core.staging import alone
from ..inputs.problems import Problems, problems_of
from ..inputs.row_labels import like_y
from ..inputs.spec import Inputs, Spec
from ..kernels.math import binder, losses
from ..kernels.predictions import Predictors
from ..kernels.records import Rule, allocate
from ..kernels.reweighted import MAX_REWEIGHTED_FEATURES, Reweighting
from ..kernels.rows import Rows
from ..results.fit import Fit, fit_of
from ..results.values import Covariance, Reweighted, Values, values_of
from .values import solve_data

LOSSES = {
    "binomial": losses.BINOMIAL,
    "poisson": losses.POISSON,
    "huber": losses.HUBER,
    "bisquare": losses.BISQUARE,
}
_RULES = binder(
    lambda rule: rule, lambda constant: constant, {"where": torch.where, "exp": torch.exp, "log": torch.log}
)(losses)
_TOLERANCES = {torch.float64: 2.0**-24, torch.float32: 2.0**-16}  # of a robust step, in standard errors
_WORKING_BYTES = 120  # for each row, with robust errors


def _with_exposure(problems: Problems, exposure: Any) -> Problems:
    """Its logarithm goes with the rows, as their last label. A row whose exposure is NaN has a gap."""
    rows, values = problems.rows, like_y(exposure, "exposure", problems.rows, problems.spec.axis).double()
    if (gaps := values.isnan()).any():
        if problems.spec.nan_policy == "raise":
            raise ValueError(
                "exposure holds a NaN, and nan_policy='raise'. Fill it in, or pass nan_policy='omit'."
            )
        weights = 1.0 if rows.weights is None else unexpanded(rows.weights)
        rows = rows._replace(
            weights=torch.where(gaps & (weights != 0), math.nan, weights).expand(rows.y.shape)
        )
    parts = [*(() if rows.labels is None else unexpanded(rows.labels).unbind(-1)), values.log()]
    labels = torch.stack(torch.broadcast_tensors(*parts)).movedim(0, -1)
    return problems._replace(rows=rows._replace(labels=labels.expand(*rows.y.shape, -1)))


class Reweighter(NamedTuple):
    loss: str
    max_iter: int
    tuning: float = 0.0

    def _sandwich(
        self, rows: Rows, offsets: Tensor | None, values: Values, rule: Rule, spec: Spec
    ) -> Covariance:
        """That of the least-squares problem which a last Newton step solves."""
        linear = allocate(rows.y.shape, rows.device).zero_()
        kernels_for(rows.device).residuals(rows, Predictors(values.params, values.status), linear, True)
        _, slope, variance = _RULES.likelihood(
            LOSSES[self.loss], rows.y.double(), linear if offsets is None else linear + offsets
        )
        variance.clamp_(min=2.0**-300)
        weights = variance if rows.weights is None else variance * rows.weights
        data = LocalData(
            rows._replace(y=slope / variance + linear, weights=weights, omit_nan=True), rows.device
        )
        own = solve_data(data, rule._replace(precise=True), spec)
        assert own.root is not None and own.rounding is not None
        sigma = own.residual_norm / (own.n_obs - own.rank).double().sqrt()
        return Covariance(own.root * sigma[:, None, None], own.rounding, own.ratio, own.n_clusters)

    def fit(self, inputs: Inputs, spec: Spec) -> Fit:
        is_robust = self.loss in ("huber", "bisquare")
        problems = problems_of(inputs, spec, shifts_y=is_robust)
        if (d := problems.rows.n_features) > MAX_REWEIGHTED_FEATURES:
            raise ValueError(
                f"X has {d:,} features, and the limit for {self.loss} fits is {MAX_REWEIGHTED_FEATURES}."
            )
        has_exposure, has_sandwich = inputs.exposure is not None, spec.cov not in (None, "classical")
        problems = _with_exposure(problems, inputs.exposure) if has_exposure else problems

        def job(rows: Rows, items: slice) -> Values:
            rule, offsets, count = problems.rule_for(items, rows.device), None, rows.n_items
            if has_sandwich and rows.starts is not None and count < problems.rows.n_items:
                rows = alone(rows)
            if has_exposure and rows.labels is not None:
                clusters, offsets = rows.labels[..., :-1], rows.labels[..., -1]
                rows = rows._replace(labels=clusters if spec.cov == "cluster" else None)
            solution = solve_data(
                LocalData(rows, rows.device), rule._replace(keep_root=True), spec._replace(cov=None)
            )
            settings = solution.r2.new_tensor([self.tuning, _TOLERANCES[problems.output.dtype]])
            outputs = (
                allocate((count,), rows.device, torch.int64),
                *(allocate((count,), rows.device) for _ in range(2)),
            )
            for output, blank in zip(outputs, (0, math.nan, 0.0), strict=True):
                quiet(output)[:] = blank
            task = Reweighting(
                LOSSES[self.loss], self.max_iter, int(spec.cov == "classical"), rule.ridge, settings, *outputs
            )
            kernels_for(rows.device).reweight(rows, offsets, task, solution)
            values = values_of(solution._replace(rounded=None), spec.cov)._replace(
                reweighted=Reweighted(task.n_iter, task.scale)
            )
            if values.has_constant is not None:
                values.has_constant.zero_()
            if has_sandwich:
                return values._replace(covariance=self._sandwich(rows, offsets, values, rule, spec))
            if values.covariance is not None and is_robust:
                quiet(values.covariance.root)[:] *= quiet(task.error_scale)[:, None, None]
            return values

        rows = mapped(Tensor.detach, problems.rows)
        costs = {"item_bytes": 3 * sums_bytes(rows), "row_bytes": _WORKING_BYTES * has_sandwich}
        with torch.no_grad():
            values = map_items(rows, problems.device, job, passes=30 if is_robust else 10, **costs)  # type: ignore[arg-type]
        return fit_of(problems, values, "robust" if is_robust else "glm").with_setup(loss=self.loss)
