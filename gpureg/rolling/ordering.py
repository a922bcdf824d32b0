"""Whether a column follows the order in which a rolling fit took its rows."""

from torch import Tensor

from ..core.arrays import Array
from ..inputs.groups import group_of_each_row, group_rows
from ..inputs.labels import category_ranks


def steps_along(order: Array, places: Tensor, series: Tensor) -> Tensor:
    """How the rank of a column changes from row to row of each series, with rows sorted by `places`."""
    grouping = group_rows(category_ranks(order), len(places), places.device)
    ranks = group_of_each_row(grouping.offsets[1:], grouping.index, len(places))
    ranks.masked_fill_(ranks == len(grouping.labels), -1)
    rows = places.argsort()
    return ranks[rows].diff()[(series[rows].diff() == 0) & (series[rows][1:] >= 0)]
