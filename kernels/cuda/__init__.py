"""The Triton back end."""

from .backward import pull_back
from .cross import cross
from .descent import descend
from .factor import factor
from .loss import loss_sums
from .moments import moments, piece_rows
from .order import row_order
from .project import project, projected_gram, residuals
from .rolling import join, longest_run, roll, summarise
from .sgd import sgd
from .solve import solve
from .spreads import spreads

NAME = "triton"

__all__ = [
    "NAME",
    "cross",
    "descend",
    "factor",
    "join",
    "longest_run",
    "loss_sums",
    "moments",
    "piece_rows",
    "project",
    "projected_gram",
    "pull_back",
    "residuals",
    "roll",
    "row_order",
    "sgd",
    "solve",
    "spreads",
    "summarise",
]
