#!/usr/bin/env python3
"""Draw the JSON lines of load.py, versus.py or splits.py as bars: a group a workload, and a bar a name.

    plot.py OUT.svg RESULTS.jsonl... [--figures seconds,first_token_p99_s] [--label TEXT]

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


def draw(axes: Axes, rows: list[dict[str, Any]], figure: str) -> None:
    names, workloads = (list(dict.fromkeys(row[key] for row in rows)) for key in ("name", "workload"))
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        found = [[row[figure] for row in rows if (row["name"], row["workload"]) == (name, one)] for one in workloads]
        places = [place + (index + 0.5) * width - 0.4 for place, values in enumerate(found) if values]
        axes.bar_label(axes.bar(places, [median(values) for values in found if values], width, label=name), fmt="%.3g")
    if figure == "ratio":
        axes.axhline(1, color="grey", linewidth=1, linestyle="--")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--figures", default=FIGURES)
    parser.add_argument("--label", help="for the axis, in place of the figure's name")
    args = parser.parse_args()
    results = [json.loads(line) for path in args.results for line in path.read_text().splitlines()]
    figures, rcParams["svg.fonttype"] = args.figures.split(","), "none"
    page = Figure(figsize=(7, 3 * len(figures)), layout="constrained")
    for place, key in enumerate(figures, start=1):
        draw(page.add_subplot(len(figures), 1, place, ylabel=args.label or key), results, key)
    page.savefig(args.out)
