"""The Triton back end."""

from .backward import pull_back
from .cross import cross
from .factor import factor
from .moments import moments, piece_rows
from .project import project, projected_gram, residuals
from .rolling import join, longest_run, roll, summarise
from .solve import solve

NAME = "triton"

__all__ = [
    "NAME",
    "cross",
    "factor",
    "join",
    "longest_run",
    "moments",
    "piece_rows",
    "project",
    "projected_gram",
    "pull_back",
    "residuals",
    "roll",
    "solve",
    "summarise",
]
