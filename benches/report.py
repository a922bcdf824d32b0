"""Figures as plain records, and as text or Markdown tables."""

import itertools
import json
import platform
import subprocess
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from . import ROOT
from .contest import DEVICE, FLOOR, ON_GPU, OURS, Contender

Row = dict[str, Any]

TITLES = {
    "dense": "Exact fits of a dense batch: problems x rows x features",
    "sgd": "SGD, the textbook loop, shuffled each epoch",
    "shared": "One design, many targets stored time first",
    "groups": "Groups of a long table, float64",
    "rolling": "Rolling windows",
    "options": "SGD options, against the textbook loop once for each rate (plus one exact fit with scaling)",
    "descent": "Full-batch descent, against one exact fit",
    "errors": "Standard errors",
    "inference": "Errors and p-values, against a fit without them",
    "covariates": "Shared covariates, against residualising by matrix products",
    "penalties": "Penalties, bounds and cross-validation, against a plain fit",
    "dual": "Ridge with fewer rows than features, against the same method in float32",
    "glm": "Logistic regression, against five batched Newton steps",
    "robust": "Robust regression, against a plain fit",
    "messy": "Singular and ill-conditioned problems, against a clean batch",
    "skewed": "One giant group, against groups of one size",
    "gradient": "Forward and backward",
    "predict": "Predictions of a dense batch",
    "frames": "From frame to frame, float64",
    "cube": "A trend for each pixel of an xarray cube",
    "streaming": "Host memory fitted on the GPU, against a copy from pinned memory",
    "startup": "The first call of a new process, beyond importing torch",
    "memory": "Peak memory beyond inputs and outputs",
}
_PACKAGES = (
    "torch",
    "triton",
    "numba",
    "numpy",
    "jax",
    "polars",
    "polars_ds",
    "polars-ols",
    "statsmodels",
    "xarray",
)


def _commit() -> list[str]:
    """The commit that is measured, where git can tell."""

    def git(*words: str) -> str:
        return subprocess.check_output(
            ["git", *words], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()

    try:
        edited = git("status", "--porcelain", "gpureg", "kernels")
        return [f"commit {git('rev-parse', '--short', 'HEAD')}" + " with edits" * bool(edited)]
    except (OSError, subprocess.CalledProcessError):
        return []


def machine() -> str:
    """The hardware, versions and commit, in one line."""
    parts = [torch.cuda.get_device_name()] if ON_GPU else []
    parts.append(
        f"{cpuinfo.get_cpu_info().get('brand_raw', platform.machine())}, {torch.get_num_threads()} threads"
    )
    versions = [f"Python {platform.python_version()}"]
    versions += [
        f"{name} {found.version}" for name in _PACKAGES for found in [*metadata.distributions(name=name)][:1]
    ]
    return "; ".join([*parts, ", ".join(versions), *_commit()])


def timed_row(table: str, case: str, seconds: Sequence[tuple[Contender, float]], target: float | None) -> Row:
    figures = {entry.name: 1000 * value * entry.scale for entry, value in seconds}
    peers = [figures[entry.name] for entry, _ in seconds if entry.counted and entry.name != OURS]
    ratio = min(peers) / figures[OURS] if peers and OURS in figures else None
    met = None if ratio is None or target is None else ratio >= target
    return {
        "table": table,
        "case": case,
        "unit": "ms",
        "figures": figures,
        "ratio": ratio,
        "target": target,
        "met": met,
    }


def limited_row(table: str, case: str, value: float, limit: float, unit: str) -> Row:
    return {
        "table": table,
        "case": case,
        "unit": unit,
        "figures": {OURS: value, "limit": limit},
        "met": value <= limit,
    }


def number(value: float | None, suffix: str = "") -> str:
    if value is None:
        return ""
    return (f"{value:,.0f}" if value >= 99.5 else f"{value:.{3 if value >= 1 else 2}g}") + suffix


def grid(lines: Sequence[Sequence[str]], markdown: bool) -> str:
    """A heading and rows, without the columns that are empty."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    if markdown:
        rows = ["| " + " | ".join(line) + " |" for line in zip(*columns, strict=True)]
        return "\n".join([rows[0], "|---|" + "--:|" * (len(columns) - 1), *rows[1:]])
    padded = [
        [(cell.rjust if place else cell.ljust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(columns)
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def in_order(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: list(TITLES).index(row["table"]))


def by_table(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    return ((table, list(own)) for table, own in itertools.groupby(rows, lambda row: row["table"]))


def _table(rows: Sequence[Row], markdown: bool) -> str:
    names = sorted(
        dict.fromkeys(name for row in rows for name in row["figures"]), key=lambda name: name == FLOOR
    )
    lines = [[f"Case ({rows[0]['unit']})", *names, "Ratio", "Target", "Met", "Over floor", "ms/MB", "Note"]]
    for row in rows:
        figures = [number(row["figures"].get(name)) for name in names]
        ratios = [number(row.get("ratio"), "x"), number(row.get("target"), "x")]
        met = {True: "yes", False: "NO", None: ""}[row["met"]]
        swept = [number(row.get("over_floor"), "x"), number(row.get("per_megabyte")), row.get("note", "")]
        lines.append([row["case"], *figures, *ratios, met, *swept])
    return grid(lines, markdown)


def tables(rows: Sequence[Row], markdown: bool = False) -> str:
    heading = "### {}\n\n" if markdown else "{}\n"
    return "\n\n".join(
        heading.format(TITLES.get(table, table)) + _table(own, markdown) for table, own in by_table(rows)
    )


def publish(rows: Sequence[Row], skipped: Sequence[str], quick: bool, folder: Path | None, name: str) -> str:
    """The report as text. With a `folder`, also write `name`.json and `name`.md there."""
    notes = [machine(), *(f"Skipped {reason}." for reason in skipped)]
    if quick:
        notes.append("A quick run: the sizes are too small for the figures to mean anything.")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        record = {"device": DEVICE.type, "quick": quick, "notes": notes, "rows": rows}
        (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        (folder / f"{name}.md").write_text("\n\n".join([*notes, tables(rows, markdown=True)]) + "\n")
    return "\n".join([tables(rows), "", *notes])
