"""Rewrite the generated parts of docs/benchmarks.md, and its chart, from a folder of figures."""

import argparse
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from . import ROOT, report

PAGE, CHART = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "benchmarks.png"
_CHARTED = {
    "dense": "Exact",
    "sgd": "SGD",
    "shared": "One design",
    "groups": "Groups",
    "rolling": "Rolling",
    "gradient": "Forward and backward",
    "frames": "Frames",
    "cube": "xarray",
}
_FASTER, _SLOWER = "#2a78b5", "#d1603d"


def measure(folder: Path) -> None:
    for module in (["pytest", "benches", "-q"], ["benches.sweep"]):
        subprocess.run([sys.executable, "-m", *module, f"--figures={folder}"], cwd=ROOT, check=True)


def chart(rows: list[report.Row], hardware: str) -> Figure:
    rows = [row for row in rows if row["table"] in _CHARTED and row["ratio"]]
    figure = Figure(figsize=(9.5, 1.5 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        ratio, target = row["ratio"], row["target"]
        axes.barh(place, ratio - 1, left=1, height=0.65, color=_FASTER if ratio >= 1 else _SLOWER)
        axes.plot([target] * 2, [place - 0.42, place + 0.42], color="black", linewidth=1.8)
        text = report.number(ratio, "x") + ("" if row["met"] else ", missed")
        axes.annotate(
            text, (max(1, ratio, target), place), (5, 0), textcoords="offset points", va="center", size=9
        )
        if place and row["table"] != rows[place - 1]["table"]:
            axes.axhline(place - 0.5, color="0.85", linewidth=0.8)
    ends = [1, *(row[key] for row in rows for key in ("ratio", "target"))]
    axes.set_xscale("log")
    axes.set(xlim=(min(ends) / 1.3, max(ends) * 2.5), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("The best peer's time over gpureg's (right of 1x: gpureg is faster)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [f"{_CHARTED[row['table']]}: {row['case']}" for row in rows], size=9)
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    target_mark = Line2D([], [], color="black", marker="|", markersize=12, markeredgewidth=1.8, linestyle="")
    figure.legend([target_mark], ["target"], loc="outside lower right", frameon=False)
    figure.suptitle(f"gpureg against the fastest peer on {hardware}")
    return figure


def sweep_summary(rows: list[report.Row]) -> str:
    lines = [["Series", "Shapes", "Median ratio", "Lowest ratio", "At", "Median over floor"]]
    for title, own in report.by_table(rows):
        if raced := [row for row in own if row["ratio"]]:
            worst = min(raced, key=lambda row: row["ratio"])
            ratio, over_floor = (
                statistics.median(row[key] for row in raced) for key in ("ratio", "over_floor")
            )
            ratios = [report.number(ratio, "x"), report.number(worst["ratio"], "x")]
            lines.append([title, str(len(raced)), *ratios, worst["case"], report.number(over_floor, "x")])
    flagged = [f"- {row['table']}, {row['case']}: {row['note']}." for row in rows if "note" in row]
    return report.grid(lines, markdown=True) + "\n\n" + "\n".join(flagged or ["No shape is flagged."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, default=ROOT / "build" / "figures", metavar="FOLDER")
    parser.add_argument("--measure", action="store_true", help="first run the benchmarks and the sweep")
    options = parser.parse_args()
    folder = options.figures.resolve()
    if options.measure:
        measure(folder)
    try:
        tables, sweep = (json.loads((folder / f"{name}.json").read_text()) for name in ("tables", "sweep"))
    except FileNotFoundError as error:
        parser.error(f"{error.filename} does not exist. Add --measure to make it.")
    sections = {
        "chart": "\n\n".join(
            [f"![The ratio to the best peer for each case]({CHART.name})", *tables["notes"]]
        ),
        "tables": report.tables(tables["rows"], markdown=True),
        "sweep": sweep_summary(sweep["rows"]),
    }
    marked = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    PAGE.write_text(
        re.sub(
            marked, lambda found: f"{found[1]}{sections[found[2]]}\n{found[3]}", PAGE.read_text(), flags=re.S
        )
    )
    chart(tables["rows"], tables["notes"][0].split(";")[0]).savefig(CHART, dpi=110)
    print(f"Wrote {PAGE} and {CHART}.")


if __name__ == "__main__":
    main()
