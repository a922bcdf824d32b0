"""`Estimates`: the fields of a fit, with statistics worked out when they are first asked for."""

import math

import numpy as np
import torch
from torch import Tensor

from ..algebra.covariance import transformed
from ..core.arrays import Array, on_host
from ..core.backends import CPU
from ..core.records import mapped
from ..core.tracing import cached_property, is_traced, untraced
from ..inputs import origins
from ..inputs.problems import Output
from ..kernels.records import Estimated
from ..kernels.rules import Status
from . import hypotheses, inference
from .hypotheses import FTest, TTest
from .values import Setup, Values


class Estimates:
    """`tensors` and `setup` are gpureg's own records. The rest is in the user's types and public."""

    _params: Array = None  # `params`, once it has been read

    def __init__(self, tensors: Values, setup: Setup) -> None:
        if torch.compiler.is_compiling():  # in torch 2.11, no named tuple from `_replace` can leave a graph
            tensors, setup = mapped(lambda field: field, tensors), mapped(lambda field: field, setup)
        self.tensors, self.setup = tensors, setup

    def _out(self, values: Tensor) -> Array:
        return self.setup.output.convert(values)

    def _wide_out(self, values: Tensor) -> Array:
        return Output(torch.float64, self.setup.output.device).convert(values)

    def _optional(self, values: Tensor | None) -> Array | None:
        return None if values is None else self._out(values)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return tuple(self.tensors.status.shape)

    @property
    def backend(self) -> str:
        """What ran: "triton" or "cpu"."""
        return self.setup.backend

    @property
    def groups(self) -> Array | None:
        """(G,): the label of each problem of a grouped fit."""
        group, labels = self.tensors.group, self.setup.labels
        if labels is None or group is None or group.ndim == 0:
            return None
        group = group[(0,) * (group.ndim - 1)]
        if not isinstance(labels, Tensor):
            return labels[on_host(group)]
        if labels.is_cpu and not is_traced():  # NumPy is quicker, and leaves no threads spinning
            return torch.from_numpy(on_host(labels)[on_host(group)]).to(labels.dtype)
        place = labels.device if labels.is_signed() else CPU  # CUDA cannot index every unsigned type
        return labels.to(place)[group.to(place)].to(labels.device)

    @property
    def time_origin(self) -> np.datetime64 | None:
        """The date from which a frame's dates are counted; in UTC, if they have a time zone."""
        clock = self.setup.source and self.setup.source.design.clock
        return clock.origin if clock else None

    @property
    def wide_params(self) -> Tensor:
        """`params` in float64."""
        params, origin = self.tensors.params, self.tensors.origin
        if origin is not None:
            shift = origins.intercept_shift(params, origin)[..., None]
            params = torch.cat([params[..., :1] + shift, params[..., 1:]], -1)
        levels = self.tensors.levels
        return params if levels is None else params.masked_fill(levels.hidden, math.nan)

    @property
    def param_names(self) -> list[str]:
        """What tests and tables call each of `params`: "intercept", then the columns' names or x0, x1, ..."""
        setup, n_features = self.setup, self.tensors.params.shape[-1] - self.setup.intercept
        return ["intercept"] * setup.intercept + list(setup.names or (f"x{k}" for k in range(n_features)))

    @property
    def params(self) -> Array:
        """(..., p): the intercept, if one was fitted, then the coefficients."""
        values, params = self.tensors, self._params
        if params is None:
            own = self.wide_params if values.rounded is None else values.rounded
            params = self._out(own if torch.is_grad_enabled() or not own.requires_grad else own.detach())
        if params.requires_grad if values.params.requires_grad else True:  # not one read under no_grad
            self._params = params
        return params

    @property
    def coef(self) -> Array:
        """(..., d)."""
        return self.params[..., int(self.setup.intercept) :]

    @property
    def intercept(self) -> Array:
        """(...): zero if none was fitted, and NaN with `covariates`."""
        if self.setup.intercept:
            return self._out(self.wide_params[..., 0])
        return self._out(torch.full_like(self.tensors.r2, math.nan if self.setup.covariates else 0.0))

    @property
    def status(self) -> Array:
        """(...): a `Status` code."""
        return self._out(self.tensors.status)

    @property
    def ok(self) -> Array:
        """(...): whether the status is OK."""
        return self._out(self.tensors.status == Status.OK.value)

    @property
    def n_obs(self) -> Array:
        """(...): the rows used."""
        return self._out(self.tensors.n_obs)

    @property
    def n_clusters(self) -> Array | None:
        """(...): the clusters among the rows used; of two ways, the fewer. None without clusters."""
        return None if self.tensors.covariance is None else self._optional(self.tensors.covariance.n_clusters)

    @property
    def rank(self) -> Array | None:
        """(...): the rank of the design, counting the intercept; 0 if the fit failed. None if not taken."""
        return self._optional(self.tensors.rank)

    @property
    def rss(self) -> Array:
        """(...): the weighted sum of squared residuals."""
        return self._out(self.tensors.residual_norm.square())

    @property
    def r2(self) -> Array:
        """(...): the share of y's variation explained; about zero if the model has no constant."""
        return self._out(self.tensors.r2)

    @property
    def _count(self) -> Tensor:
        return self.tensors.n_obs if self.tensors.n_effective is None else self.tensors.n_effective

    @cached_property
    def _freedom(self) -> Tensor:
        values = self.tensors
        return (self._count - (values.params.shape[-1] if values.rank is None else values.rank)).clamp(min=0)

    @property
    def _divisor(self) -> Tensor:
        return self._freedom.double().masked_fill(self._freedom == 0, math.nan)

    @property
    def df_resid(self) -> Array:
        """(...): `n_obs` less the rank, or less the number of parameters if there is no `rank`."""
        return self._out(self._freedom)

    @property
    def adj_r2(self) -> Array:
        """(...): R² adjusted for the degrees of freedom."""
        values = self.tensors
        constant = int(self.setup.intercept) if values.has_constant is None else values.has_constant.long()
        return self._out(1 - (1 - values.r2) * (self._count - constant) / self._divisor)

    @property
    def sigma(self) -> Array:
        """(...): the residual standard error; a robust fit's scale; and 1 for a likelihood."""
        return self._out(self._wide_sigma)

    @property
    def _wide_sigma(self) -> Tensor:
        values, divisor = self.tensors, self._divisor
        if values.reweighted is not None:
            return values.reweighted.scale
        if values.decay_sum is not None:
            divisor = divisor * (values.decay_sum / self._count)
        return values.residual_norm / divisor.sqrt()

    @cached_property
    def history(self) -> Array | None:
        """(..., steps): an iterative fit's loss over time, NaN after a problem stops."""
        training, curves = self.tensors.training, self.setup.curves
        if training is None or self.setup.history == "auto":
            return None
        return self._optional(
            training.history if training.run is None or curves is None else curves.dense(training.run)
        )

    @property
    def n_iter(self) -> Array | None:
        """(...): the epochs or iterations that an iterative fit ran."""
        record = self.tensors.training or self.tensors.reweighted
        return None if record is None else self._out(record.n_iter)

    @property
    def deviance(self) -> Array | None:
        """(...): that of `fit_glm`, without any penalty."""
        return self.rss if self.setup.method == "glm" else None

    @property
    def lr(self) -> Array | None:
        """(...): the learning rate that gave an iterative fit's answer."""
        return None if self.tensors.training is None else self._out(self.tensors.training.lr)

    def _tuned(self, name: str) -> Array | None:
        tuning = self.tensors.tuning
        return self._wide_out(tuning.best) if tuning is not None and self.setup.tuned == name else None

    @property
    def ridge(self) -> Array | None:
        """(...), always float64: the ridge that `fit_cv` chose, if that was its grid."""
        return self._tuned("ridge")

    @property
    def lasso(self) -> Array | None:
        """Like `ridge`."""
        return self._tuned("lasso")

    @property
    def cv_loss(self) -> Array | None:
        """(..., K): the weighted mean squared error of `fit_cv` over all held-out rows, along its grid."""
        return None if self.tensors.tuning is None else self._out(self.tensors.tuning.loss)

    @cached_property
    def _estimated(self) -> Estimated:
        values = self.tensors
        if values.covariance is None:
            raise ValueError(
                "This fit has no standard errors. Ask for them with cov=, as in "
                "gpureg.fit(X, y, cov='classical'); iterative fits have none."
            )
        root, rounding, ratio, n_clusters = values.covariance
        if values.origin is not None:
            change = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device).expand_as(root).clone()
            change[..., 0, 1:] = -values.origin[..., :-1]
            root, ratio = transformed(root, ratio, change)
        assert values.rank is not None
        params, norm = self.wide_params.detach(), values.residual_norm
        if values.reweighted is not None:  # errors of size 1, and clusters enough for t to be normal
            one = torch.ones_like(values.n_obs)
            return Estimated(
                params, root, ratio, one.double(), norm * 0, values.rank + one, values.rank, one << 62
            )
        return Estimated(params, root, ratio, norm, rounding, self._count, values.rank, n_clusters)

    @property
    def cov_params(self) -> Array:
        """(..., p, p): the covariance of `params`. This and the other errors need `cov=`."""
        return self._out(inference.covariance(self._estimated))

    @cached_property
    def stderr(self) -> Array:
        """(..., p): the standard errors of `params`."""
        return self._out(inference.statistic(self._estimated, "stderr", self.setup.output.dtype))

    @cached_property
    def tvalue(self) -> Array:
        """(..., p): `params / stderr`."""
        return self._out(inference.statistic(self._estimated, "tvalue", self.setup.output.dtype))

    @cached_property
    def pvalue(self) -> Array:
        """(..., p), always float64: two-sided, from t, or from the normal for HC and HAC errors."""
        return self._wide_out(inference.statistic(self._estimated, "pvalue"))

    @cached_property
    def log_pvalue(self) -> Array:
        """(..., p), always float64: the natural logarithm of `pvalue`, right even where that underflows."""
        return self._wide_out(inference.statistic(self._estimated, "log_pvalue"))

    @property
    def coef_stderr(self) -> Array:
        """(..., d)."""
        return self.stderr[..., int(self.setup.intercept) :]

    @property
    def coef_pvalue(self) -> Array:
        """(..., d)."""
        return self.pvalue[..., int(self.setup.intercept) :]

    def conf_int(self, level: float = 0.95) -> Array:
        """(..., p, 2): the lower and upper ends of each parameter's confidence interval."""
        return self._out(inference.interval(self._estimated, level))

    @untraced
    def t_test(self, c: Array, value: Array = 0.0) -> TTest:
        """Test that `c @ params` is `value`, in every problem.

        `c` is laid out like `params`, or is a dict of their names. `value` broadcasts against the batch.

        >>> import gpureg
        >>> fit = gpureg.fit([0, 1, 2, 3], [1, 3, 4, 7], cov="classical")
        >>> round(float(fit.t_test({"x0": 1}, value=2).pvalue), 4)
        0.7418
        """
        given = self._estimated
        contrast = hypotheses.contrast_of(c, "c", self.param_names, given.params.device)
        *results, pvalue, log_pvalue = hypotheses.t_test(given, contrast, value)
        return TTest._make([*map(self._out, results), self._wide_out(pvalue), self._wide_out(log_pvalue)])

    @untraced
    def f_test(self, R: Array, value: Array = 0.0) -> FTest:
        """Test that `R @ params` is `value`, in every problem.

        `R` is (q, p), or a list of the parameters' names. `value` broadcasts against (..., q).

        >>> import gpureg
        >>> fit = gpureg.fit([0, 1, 2, 3], [1, 3, 4, 7], cov="classical")
        >>> round(float(fit.f_test(["intercept", "x0"]).fvalue), 2)
        106.14
        """
        given = self._estimated
        matrix = hypotheses.restrictions_of(R, self.param_names, given.params.device)
        freedom, n_clusters = None, self.tensors.covariance.n_clusters  # type: ignore[union-attr]
        if n_clusters is not None:
            freedom = inference.cluster_freedom(n_clusters)
        elif self.tensors.reweighted is not None:
            freedom = self._divisor
        fvalue, df_num, df_denom, log_pvalue = hypotheses.f_test(given, matrix, value, freedom)
        pvalue, df_denom = self._wide_out(log_pvalue.exp()), self._wide_out(df_denom.nan_to_num(0.0))
        return FTest(self._out(fvalue), pvalue, df_num, df_denom, self._wide_out(log_pvalue))
