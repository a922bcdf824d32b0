"""The Triton back end."""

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
    "residuals",
    "solve",
]
