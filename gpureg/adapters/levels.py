"""What each problem can know of a model with categories, when it lacks some of their levels."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..inputs.design import Design, cells_of, feature_values
from ..inputs.groups import Grouping
from ..kernels.rules import OK, RANK_DEFICIENT, TOO_FEW_ROWS
from ..results.values import Levels, Values

_ROUNDING = 1e-8


def seen_by_group(
    design: Design, cells: np.ndarray, used: np.ndarray, grouping: Grouping | None
) -> np.ndarray:
    """(G, cells), or (..., cells) without groups: whether any of the `used` rows, (..., N), lies in each."""
    if grouping is None:
        seen = np.empty((*used.shape[:-1], design.n_cells), bool)
        for cell in range(design.n_cells):
            seen[..., cell] = used[..., (cells == cell).any(0)].any(-1)
        return seen
    order: Any = slice(None) if grouping.index is None else grouping.index.numpy()
    seen = np.zeros((len(grouping.labels), design.n_cells + 1), bool)
    firsts = np.repeat(np.arange(len(seen)) * seen.shape[1], np.diff(grouping.offsets.numpy()))
    for way in cells:
        seen.reshape(-1)[np.where(used, way, design.n_cells)[order] + firsts] = True
    return seen[:, :-1]


def seen_by_window(
    design: Design, cells: np.ndarray, count: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """(N, cells). `count` gives how many of some rows each window uses."""
    seen = np.empty((cells.shape[1], design.n_cells), bool)
    for cell in range(design.n_cells):
        seen[:, cell] = count((cells == cell).any(0)) > 0
    return seen


def _needs(design: Design, intercept: bool) -> tuple[np.ndarray, np.ndarray]:
    """Which parameters cannot be told without each cell, (cells, p); and how many fewer are then fitted.

    Take the features that share a product of numbers. If a combination of them is one in a cell and zero
    in the way's others, then it vanishes in a problem that lacks the cell, and none of its parameters is
    determined. Rows that vary one way at a time, with every number 1, are enough to find these.
    """
    ways, factors = design.ways, design.factors
    grids = [dict(zip(way, np.indices(design.sizes(way)).reshape(len(way), -1), strict=True)) for way in ways]
    way_of_cell = np.repeat(np.arange(len(ways)), [math.prod(design.sizes(way)) for way in ways])
    ones = defaultdict(lambda: np.ones(len(way_of_cell)))  # type: ignore[var-annotated]
    values: Any = [
        ones
        if factor.levels is None
        else np.concatenate([grid.get(k, np.zeros_like(next(iter(grid.values())))) for grid in grids])
        for k, factor in enumerate(factors)
    ]
    table = np.stack([ones[0]] * intercept + list(feature_values(design, values)), 1).astype(np.float64)
    indicators = (cells_of(design, values)[way_of_cell] == np.arange(len(way_of_cell))[:, None]).T * 1.0
    sharing = defaultdict(list)
    for place, feature in enumerate([()] * intercept + list(design.features)):
        sharing[frozenset(part for part in feature if factors[part[0]].levels is None)].append(place)
    needs, n_lost = np.zeros(table.shape), np.zeros(len(table))
    for places in sharing.values():
        combinations = np.linalg.lstsq(table[:, places], indicators)[0]
        is_spanned = np.abs(table[:, places] @ combinations - indicators).max(0) < _ROUNDING
        needs[:, places] = (np.abs(combinations.T) > _ROUNDING) & is_spanned[:, None]
        spanned = [set(ways[number]) for number in set(way_of_cell[is_spanned])]
        is_widest = np.array([not any(set(way) < other for other in spanned) for way in ways])
        n_lost += is_spanned & is_widest[way_of_cell]
    return needs, n_lost


def with_levels(
    values: Values, design: Design, intercept: bool, seen: np.ndarray, n_params: int | None
) -> Values:
    """Hide what each problem cannot know. With `n_params`, it also needs a row for each that it does fit."""
    status, params = values.status, values.params
    seen = np.broadcast_to(seen, (*status.shape, design.n_cells)).copy()
    hidden, n_lost = np.zeros(params.shape, bool), np.zeros(status.shape)
    if not seen.all() and (intercept or design.features):
        needs, losses = _needs(design, intercept)
        lacks = ~seen.all(-1)
        unseen = (~seen[lacks]).astype(np.float32)
        hidden[lacks] = unseen @ needs[:, needs.shape[1] - params.shape[-1] :].astype(np.float32) > 0
        n_lost[lacks] = unseen @ losses

    def beside(array: Any) -> torch.Tensor:
        return torch.as_tensor(array, device=status.device)

    status = status.masked_fill(beside(hidden.any(-1)) & (status == OK), RANK_DEFICIENT)
    values = values._replace(status=status, rounded=None, levels=Levels(beside(seen), beside(hidden)))
    return (
        values if n_params is None else values.failed(values.n_obs < beside(n_params - n_lost), TOO_FEW_ROWS)
    )
