"""The Triton back end."""

from .backward import pull_back
from .cross import cross
from .factor import factor
from .moments import moments, piece_rows
from .project import project, residuals
from .solve import solve

NAME = "triton"

__all__ = [
    "NAME",
    "cross",
    "factor",
    "moments",
    "piece_rows",
    "project",
    "pull_back",
    "residuals",
    "solve",
]
