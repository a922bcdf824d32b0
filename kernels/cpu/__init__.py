"""The Numba back end."""

from .backward import fit_forms, pull_back
from .cross import cross
from .descent import descend
from .factor import factor
from .folds import fold_losses
from .inference import t_tests
from .launch import wait
from .limited import factor_limited, solve_limited
from .loss import loss_sums
from .merge import merge
from .moments import moments, piece_rows
from .order import row_order
from .project import project, projected_gram
from .refine import refine
from .residuals import residuals
from .reweighted import reweight
from .rolling import join, longest_run, roll, rotate_items, summarise
from .sandwich import SUMS_CLUSTERS_IN_ORDER, sandwich, takes_sandwich
from .scan import direct_rows, run_within, scan, takes_scan
from .sgd import sgd
from .solve import ABSENT, prepared, solve
from .stages import each_item
from .targets import finish_targets
from .variances import variances

NAME = "cpu"

__all__ = [
    "ABSENT",
    "NAME",
    "SUMS_CLUSTERS_IN_ORDER",
    "cross",
    "descend",
    "direct_rows",
    "each_item",
    "factor",
    "factor_limited",
    "finish_targets",
    "fit_forms",
    "fold_losses",
    "join",
    "longest_run",
    "loss_sums",
    "merge",
    "moments",
    "piece_rows",
    "prepared",
    "project",
    "projected_gram",
    "pull_back",
    "refine",
    "residuals",
    "reweight",
    "roll",
    "rotate_items",
    "row_order",
    "run_within",
    "sandwich",
    "scan",
    "sgd",
    "solve",
    "solve_limited",
    "summarise",
    "t_tests",
    "takes_sandwich",
    "takes_scan",
    "variances",
    "wait",
]
