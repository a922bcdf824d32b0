"""Pictures of fits, with Matplotlib: `loss`, `cv`, `fit` and `coefficients`.

Each draws on `ax`, or on a new figure, and returns the axes.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from .core.arrays import Array, as_tensor
from .core.extras import require
from .inputs import shapes
from .inputs.labels import as_column, objects
from .inputs.lookup import match_groups
from .kernels.rules import Status
from .results import prediction
from .results.curves import Curves
from .results.fit import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["coefficients", "cv", "fit", "loss"]

_BAND = (5, 95)  # percentiles
_BAND_TITLE = "Median and middle 90% of {:,} problems"
_MOST_PROBLEMS = 6
_MOST_POINTS = 20_000
_MOST_LOSSES = 1 << 22  # in all the curves of one rate
_FEWEST_STEPS = 16  # however many curves there are
_HUGE = 1e100  # a larger loss could overflow a logarithmic axis


def _axes(ax: "Axes | None") -> "Axes":
    return require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1] if ax is None else ax


def _numbers(values: Array, name: str = "values") -> np.ndarray:
    return as_tensor(values, name).detach().cpu().double().numpy()


def _band(ax: "Axes", steps: np.ndarray, curves: np.ndarray, label: str | None) -> None:
    """One line for (1, steps); for more curves their median and a band. NaN takes no part."""
    marker = "o" if len(steps) == 1 else None
    if len(curves) == 1:
        ax.plot(steps, curves[0], label=label, marker=marker)
        return
    band, known = np.full((3, len(steps)), np.nan), ~np.isnan(curves).all(0)
    if known.any():
        band[:, known] = np.nanpercentile(curves[:, known], (50, *_BAND), axis=0)
    (line,) = ax.plot(steps, band[0], label=label, marker=marker)
    ax.fill_between(steps, band[1], band[2], color=line.get_color(), alpha=0.2, linewidth=0)


def _steps(length: int, n_curves: int) -> np.ndarray:
    """0 to `length`, or as many of them as memory allows, spread for a linear axis and a logarithmic one."""
    most = max(_FEWEST_STEPS, _MOST_LOSSES // n_curves)
    if length <= most:
        return np.arange(length + 1)
    steps = np.r_[np.linspace(0, length, most // 2), np.geomspace(1, length, most // 2)]
    return np.unique(steps.round().astype(np.int64))


class _Losses(NamedTuple):
    steps: np.ndarray  # from 0
    curves: np.ndarray  # (problems, steps)
    typical: int  # the steps of the median problem
    n_diverged: int
    ends_early: bool  # whether training went on unrecorded


def _loss_curves(fit: Fit) -> _Losses:
    """Problems that diverged are left out, unless there are no others.

    A problem that has stopped keeps its last loss, or the band would show only the slow ones.
    """
    values, curves = fit.tensors.training, fit.setup.curves
    assert values is not None
    if curves is None or values.run is None:
        assert values.history is not None
        curves = Curves.of(values.history, torch.arange(values.n_iter.numel(), device=values.n_iter.device))
    runs = curves.pieces[0].items if values.run is None else values.run.flatten()
    n_iter, diverged = values.n_iter.flatten(), fit.tensors.status.flatten() == Status.DIVERGED.value
    settled = ~diverged & (n_iter > 0)
    shown = settled if settled.any() else torch.ones_like(settled)
    runs, first = runs[shown], values.losses[..., 0].flatten()[shown]
    lengths = curves.lengths(runs, _HUGE)
    short = (lengths < n_iter[shown]) & settled[shown] & (fit.setup.history == "auto")
    steps = _steps(int(lengths[short].min() if short.any() else lengths.max()), len(runs))
    losses = curves.held(runs, first, torch.from_numpy(steps).to(runs.device), _HUGE)
    drawn = _numbers(losses.masked_fill_(losses >= _HUGE, math.nan))
    return _Losses(steps, drawn, int(lengths.median()), int(diverged.sum()), bool(short.any()))


def loss(fit: Fit, *, ax: "Axes | None" = None) -> "Axes":
    """The loss of an iterative fit from its start, with one curve for each rate of a sweep.

    Many problems give their median, in a band from the 5th to the 95th percentile. A rate that
    diverges is marked at the top edge, and the legend counts the problems that did.

    >>> import gpureg
    >>> X, y, _ = gpureg.make_regressions(20, 100, 2)
    >>> len(gpureg.plot.loss(gpureg.fit_sgd(X, y, lr=[0.01, 0.1], epochs=5)).lines)
    2
    """
    sweep = fit if fit.setup.is_sweep else fit.sweep
    runs = [fit] if sweep is None else list(sweep)
    kind, count = fit.setup.history, math.prod(runs[0].shape)
    if kind is None or not count:
        raise ValueError(
            "This fit has no history. Record one with fit_sgd(..., history='epoch') or "
            "fit_gd(..., history='full')."
        )
    ax, unit = _axes(ax), "iteration" if fit.setup.method == "gd" else "step" if kind == "step" else "epoch"
    lengths, settled_ranges, remark = [], [], ""
    for run in runs:
        steps, curves, typical, n_diverged, ends_early = _loss_curves(run)
        if ends_early:
            remark = " (history='full' would record the rest)"
        label = None if sweep is None else f"lr = {np.fmax.reduce(_numbers(run.lr), None):g}"
        if n_diverged:
            note = "diverged" if n_diverged == count else f"{n_diverged:,} diverged, left out"
            label = note if label is None else f"{label} ({note})"
        _band(ax, steps, curves, label)
        if n_diverged == count:  # its curve may lie wholly above the picture
            top = (steps[-1], 1)
            ax.update_datalim([top], updatey=False)
            colour, where = ax.lines[-1].get_color(), ("data", "axes fraction")
            ax.annotate("▲", top, xycoords=where, color=colour, ha="center", va="top")
        elif (positive := curves[curves > 0]).size:
            settled_ranges += [positive.min(), positive.max()]
            lengths += [max(1, typical), steps[-1]]
    if np.isfinite(ax.dataLim.minposy):
        ax.set_yscale("log")
    if settled_ranges and ax.dataLim.ymax > 100 * max(settled_ranges):
        ax.set_ylim(ax.dataLim.minposy / 2, 100 * max(settled_ranges))
    if lengths and max(lengths) > 100 * min(lengths):
        ax.set_xscale("symlog", linthresh=1, linscale=0.5)  # which has a place for the start
        ax.set_xlim(left=0)
    elif ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.set(xlabel=unit + remark, ylabel="loss")
    if count > 1:
        ax.set_title(_BAND_TITLE.format(count))
    if ax.get_legend_handles_labels()[1]:
        ax.legend()
    return ax


def cv(fit: Fit, *, ax: "Axes | None" = None) -> "Axes":
    """The held-out loss of `fit_cv` along its grid, with a line at the best value.

    Many problems give the median of each one's loss over its own least, in a band from the 5th to the 95th
    percentile, and the line is at the median of their best values.

    >>> import gpureg
    >>> X, y, _ = gpureg.make_regressions(20, 30, 5, noise=2.0)
    >>> gpureg.plot.cv(gpureg.fit_cv(X, y, ridge=[0.1, 1, 10, 100])).get_xlabel()
    'ridge'
    """
    tuning, count = fit.tensors.tuning, math.prod(fit.shape)
    if tuning is None or not count:
        raise ValueError("This fit has no held-out losses. Make one with fit_cv, or method='cv'.")
    ax, grid, best = _axes(ax), np.array(fit.setup.grid), _numbers(tuning.best).ravel()
    curves = _numbers(tuning.loss).reshape(count, -1)[:, grid.argsort()]
    with np.errstate(all="ignore"):
        _band(ax, np.sort(grid), curves / np.fmin.reduce(curves, 1)[:, None] if count > 1 else curves, None)
    if not np.isnan(best).all():
        ax.axvline(np.nanquantile(best, 0.5, method="lower"), color="grey", linestyle=":")
    if grid.any():
        ax.set_xscale("log") if grid.all() else ax.set_xscale("symlog", linthresh=grid[grid > 0].min())
    ax.set(xlabel=fit.setup.tuned, ylabel="held-out loss" + ", over its least" * (count > 1))
    if count > 1:
        ax.set_title(_BAND_TITLE.format(count))
    return ax


def _is_curve(x: np.ndarray) -> bool:
    """Whether the columns of (n, d) are the first one's powers, so that the fit is a curve over it."""
    with np.errstate(all="ignore"):
        powers = x[:, :1] ** np.arange(1, x.shape[1] + 1)
    return x.shape[1] > 0 and np.allclose(x, powers, rtol=1e-5, atol=0, equal_nan=True)


def _problems(
    fit: Fit, X: Array, y: Array, groups: Array | None, axis: int
) -> tuple[list[tuple[str, np.ndarray, np.ndarray, np.ndarray]], int]:
    """The name, X, y and fitted values of the first few problems, and the number of problems."""
    fitted = as_tensor(fit.predict(X) if groups is None else fit.predict(X, groups), "fitted")
    like = torch.empty(fit.coef.shape[-1] + 1, device=fitted.device)
    table = prediction.new_table(X, y, groups, axis, like, fit.setup.labelling, False)
    x, targets = table.x, table.y
    if shapes.broadcast(targets.shape, fitted.shape) != tuple(fitted.shape):
        raise ValueError(
            f"y has shape {tuple(targets.shape)}, but the fit predicts {tuple(fitted.shape)}. Select the "
            "same problems from the fit and from the data, as in fit[0], X[0], y[0]."
        )
    data = x.expand(*fitted.shape, -1), targets.expand(fitted.shape), fitted
    if groups is not None and fit.groups is not None and fitted.ndim == 1:
        own = match_groups(fit.groups, fit.setup.labelling.keys, groups).numpy()
        keys = {
            str(label): own == k for k, label in enumerate(objects(as_column(fit.groups[:_MOST_PROBLEMS])))
        }
        count = len(fit.groups)
    else:
        count = math.prod(fitted.shape[:-1])
        places = (np.unravel_index(number, fitted.shape[:-1]) for number in range(min(count, _MOST_PROBLEMS)))
        keys = {f"problem {', '.join(map(str, place))}": place for place in places}
    return [(name, *(_numbers(part[key]) for part in data)) for name, key in keys.items()], count  # type: ignore[misc]


def fit(
    fit: Fit, X: Array, y: Array, *, groups: Array | None = None, axis: int = -1, ax: "Axes | None" = None
) -> "Axes":
    """The data and the fitted line, for one feature or its `polynomial_features`; else y against the fit.

    X is (..., n, d) and y (..., n), with `groups` and `axis` as they were fitted. A batch shows its first
    six problems, and a problem at most 20,000 evenly spaced rows.

    >>> import gpureg
    >>> x, y = [0, 1, 2, 3], [1, 3, 4, 7]
    >>> gpureg.plot.fit(gpureg.fit(x, y), x, y).lines[0].get_ydata().round(2).tolist()
    [0.9, 2.8, 4.7, 6.6]
    """
    problems, count = _problems(fit, X, y, groups, axis)
    curve = fit.setup.method != "rolling" and all(_is_curve(x) for _, x, _, _ in problems)
    ax = _axes(ax)
    for name, *columns in problems:
        x, observed, fitted = (column[:: max(1, -(-len(column) // _MOST_POINTS))] for column in columns)
        points = ax.scatter(
            x[:, 0] if curve else fitted,
            observed,
            s=12,
            alpha=0.5,
            linewidths=0,
            label=name if count > 1 else "data",
        )
        if curve:
            known = np.flatnonzero(~np.isnan(fitted))
            order = known[x[known, 0].argsort()]
            colour = np.asarray(points.get_facecolor())[0, :3] if count > 1 else "black"
            ax.plot(x[order, 0], fitted[order], color=colour, label=None if count > 1 else "fit")
    if not curve and np.isfinite(ends := ax.dataLim.intervalx.copy()).all():
        ax.plot(ends, ends, color="black", linewidth=1, label="y = fitted")
    ax.set(xlabel=(fit.setup.names or ["x"])[0] if curve else "fitted", ylabel="y")
    if count > len(problems):
        ax.set_title(f"The first {len(problems)} of {count:,} problems")
    if problems:
        ax.legend()
    return ax


def coefficients(fit: Fit, *, ax: "Axes | None" = None) -> "Axes":
    """The coefficients, without the intercept.

    One problem gives a point for each, with its 95% interval if the fit has `cov`. A batch gives a box
    for each, with whiskers from the 5th to the 95th percentile. A rolling fit gives their paths.

    >>> import gpureg
    >>> X, y, _ = gpureg.make_regressions(100, 50, 2)
    >>> [label.get_text() for label in gpureg.plot.coefficients(gpureg.fit(X, y)).get_yticklabels()]
    ['x0', 'x1']
    """
    setup, count, ax = fit.setup, math.prod(fit.shape), _axes(ax)
    names = fit.param_names[int(setup.intercept) :]
    coef = _numbers(fit.coef).reshape(count, len(names))
    if setup.method == "rolling" and fit.shape and count and names:
        for name, paths in zip(names, coef.T.reshape(len(names), -1, fit.shape[-1]), strict=True):
            _band(ax, np.arange(fit.shape[-1]), paths, name)
        n_series = count // fit.shape[-1]
        ax.set(xlabel="row", ylabel="coefficient", title=_BAND_TITLE.format(n_series) if n_series > 1 else "")
        ax.legend()
        return ax

    places = np.arange(len(names))
    if count == 1:
        reach = None
        if setup.cov is not None:
            reach = np.diff(_numbers(fit.conf_int()).reshape(-1, 2))[int(setup.intercept) :, 0] / 2
            ax.set_title("Estimates and 95% intervals")
        ax.errorbar(coef[0], places, xerr=reach, fmt="o", capsize=3)
    elif names:
        known = [column[~np.isnan(column)] for column in coef.T]
        ax.boxplot(known, positions=places, orientation="horizontal", whis=_BAND, showfliers=False)
        ax.set_title(f"Quartiles and middle 90% of {count:,} problems")
    labels = [
        name if not gaps else f"{name} (no estimate)" if gaps == count else f"{name} ({gaps:,} missing)"
        for name, gaps in zip(names, np.isnan(coef).sum(0), strict=True)
    ]
    ax.axvline(0, color="0.7", linewidth=1, zorder=0)
    ax.set_yticks(places, labels)
    ax.set(xlabel="coefficient", ylim=(max(len(names), 1) - 0.5, -0.5))
    return ax
