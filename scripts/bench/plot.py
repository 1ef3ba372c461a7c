#!/usr/bin/env python3
"""Draw the JSON lines of load.py, versus.py or splits.py as bars: a group a workload, and a bar a name.

    plot.py OUT.svg RESULTS.jsonl... [--figures seconds,first_token_p99_s] [--label TEXT]
    plot.py OUT.svg RESULTS.jsonl... --engines

`--engines` is for versus.py. It draws a chart a name, and a bar an engine, as its speed over the fastest peer's.
Of several lines for one bar, the median is drawn. Needs matplotlib.
"""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FIGURES = "output_tokens_per_s,first_token_p50_s,first_token_p99_s,between_tokens_p50_s,between_tokens_p99_s"
ENGINES = {
    "vsgl_s": ("vsgl", "#1f6feb"),
    "earlier_s": ("an earlier vsgl", "#a5c8ff"),
    "ik_s": ("ik_llama.cpp", "#d9822b"),
    "llama_s": ("llama.cpp", "#8c959f"),
    "openvino_s": ("OpenVINO", "#8250df"),
}
COLORS = dict(ENGINES.values())


def draw(axes: Axes, rows: list[dict[str, Any]], figure: str) -> None:
    rows = [row for row in rows if figure in row]
    if not rows:
        raise SystemExit(f"no line has the figure {figure}")
    names, workloads = (list(dict.fromkeys(row[key] for row in rows)) for key in ("name", "workload"))
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        found = [[row[figure] for row in rows if (row["name"], row["workload"]) == (name, one)] for one in workloads]
        places = [place + (index + 0.5) * width - 0.4 for place, values in enumerate(found) if values]
        heights = [median(values) for values in found if values]
        axes.bar_label(axes.bar(places, heights, width, label=name, color=COLORS.get(name)), fmt="%.3g")
    if figure in ("ratio", "gain"):
        axes.axhline(1, color="grey", linewidth=1, linestyle="--")
    axes.margins(y=0.12)
    axes.set_xticks(range(len(workloads)), workloads)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def by_engine(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Make a row for each engine in lines of versus.py."""
    return [
        {"name": name, "workload": row["workload"], "ratio": round(row["ratio"] * row["vsgl_s"] / row[key], 2)}
        for key, (name, _) in ENGINES.items()
        for row in rows
        if key in row and "ratio" in row
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--figures", default=FIGURES)
    parser.add_argument("--label", help="for the axis, in place of the figure's name")
    parser.add_argument("--engines", action="store_true")
    args = parser.parse_args()
    results = [json.loads(line) for path in args.results for line in path.read_text().splitlines()]
    if args.engines:
        titles = dict.fromkeys(row["name"] for row in results)
        charts = [(title, by_engine([row for row in results if row["name"] == title]), "ratio") for title in titles]
    else:
        charts = [("", results, key) for key in args.figures.split(",")]
    rcParams["svg.fonttype"] = "none"
    page = Figure(figsize=(8, 2.6 * len(charts)), layout="constrained")
    for place, (title, lines, key) in enumerate(charts, start=1):
        label = args.label or ("speed over the fastest peer's" if args.engines else key)
        draw(page.add_subplot(len(charts), 1, place, title=title, ylabel=label), lines, key)
    page.savefig(args.out)
