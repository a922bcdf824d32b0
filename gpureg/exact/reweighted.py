"""From checked options to the numbers of logistic, Poisson and robust fits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algebra.reweighting import ROW_BYTES, Reweighter
from ..algebra.sums import sums_bytes
from ..core.arrays import unexpanded
from ..core.chunks import map_items
from ..core.records import mapped
from ..core.staging import alone
from ..inputs.problems import Problems, problems_of
from ..inputs.row_labels import like_y
from ..inputs.spec import Inputs, Spec
from ..kernels.math import losses
from ..kernels.reweighted import MAX_REWEIGHTED_FEATURES, Loss
from ..kernels.rows import Rows
from ..results.fit import Fit, fit_of
from ..results.values import Covariance, Reweighted, Values, values_of
from .values import sandwich_of

LOSSES = {
    "binomial": losses.BINOMIAL,
    "poisson": losses.POISSON,
    "huber": losses.HUBER,
    "bisquare": losses.BISQUARE,
}
_TOLERANCES = {torch.float64: 2.0**-24, torch.float32: 2.0**-16}  # of a robust step, in standard errors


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


class OtherLoss(NamedTuple):
    loss: str
    max_iter: int
    tuning: float = 0.0

    def fit(self, inputs: Inputs, spec: Spec) -> Fit:
        is_robust = self.loss in ("huber", "bisquare")
        problems = problems_of(inputs, spec, shifts_y=is_robust)
        if (d := problems.rows.n_features) > MAX_REWEIGHTED_FEATURES:
            raise ValueError(
                f"X has {d:,} features, and the limit for {self.loss} fits is {MAX_REWEIGHTED_FEATURES}."
            )
        settings = (self.tuning, _TOLERANCES[problems.output.dtype]) if is_robust else None
        loss, kind = (
            Loss(LOSSES[self.loss], self.max_iter, spec.cov == "classical", settings),
            sandwich_of(spec),
        )
        solver = Reweighter(loss, inputs.exposure is not None)
        problems = _with_exposure(problems, inputs.exposure) if solver.has_offsets else problems

        def job(rows: Rows, items: slice) -> Values:
            rule = problems.rule_for(items, rows.device)
            if kind and rows.starts is not None and rows.n_items < problems.rows.n_items:
                rows = alone(rows)
            solution, steps = solver.fit(rows, rule)
            values = values_of(solution, spec.cov)._replace(reweighted=Reweighted(steps.n_iter, steps.scale))
            if values.has_constant is not None:
                values.has_constant.zero_()
            if kind:
                own = solver.sandwich(rows, rule, solution, kind)
                assert own.root is not None and own.rounding is not None
                sigma = own.residual_norm / (own.n_obs - own.rank).double().sqrt()
                covariance = Covariance(
                    own.root * sigma[:, None, None], own.rounding, own.ratio, own.n_clusters
                )
                return values._replace(covariance=covariance)
            if values.covariance is not None and is_robust:
                values.covariance.root.mul_(steps.error_scale[:, None, None])
            return values

        rows = mapped(Tensor.detach, problems.rows)
        costs = {"item_bytes": 2 * sums_bytes(rows), "row_bytes": ROW_BYTES * (kind is not None)}
        with torch.no_grad():
            values = map_items(rows, problems.device, job, passes=30 if is_robust else 10, **costs)  # type: ignore[arg-type]
        return fit_of(problems, values, "robust" if is_robust else "glm").with_setup(loss=self.loss)
