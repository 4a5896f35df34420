#!/usr/bin/env python3
"""Draw the README's chart from race.py's results: Strata with its default settings, and the peer at its best."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Each panel's title and figure, and the free VRAM and prompt length of its bars.
PANELS = [
    ("Decoding after a 4K prompt", "decode_tok_s", [("12", 4096), ("24", 4096), ("all", 4096)]),
    ("Reading a 4K prompt", "prompt_tok_s", [("12", 4096), ("24", 4096), ("all", 4096)]),
]
BAR = 0.38
# Keys that mark a result as not comparable with the others.
DEPARTURES = {"context", "streams", "ple_rows_per_head"}

Result = dict[str, Any]


def best(results: list[Result], engines: list[str], figure: str, vram: str, prompt: int) -> float:
    labels = [f"{engine}/{vram}" for engine in engines]
    speeds = [float(row[figure]) for row in results if row["label"] in labels and row["prompt"] == prompt]
    if not speeds:
        raise SystemExit(f"there is no result for {labels[0]} with a prompt of {prompt}")
    return max(speeds)


def draw(axes: Axes, results: list[Result], figure: str, cases: list[tuple[str, int]]) -> None:
    ours = [best(results, ["strata"], figure, *case) for case in cases]
    peers = [best(results, ["peer", "peer-prompt"], figure, *case) for case in cases]
    places = range(len(cases))
    bars = axes.barh([place - BAR / 2 for place in places], ours, BAR, color="#c2571a", label="Strata")
    axes.bar_label(bars, [f"{own:,.0f} ({own / peer:.1f}x)" for own, peer in zip(ours, peers, strict=True)], padding=3)
    bars = axes.barh([place + BAR / 2 for place in places], peers, BAR, color="#9aa5b1", label="llama.cpp")
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_yticks(places, ["All experts fit" if vram == "all" else f"{vram} GiB free" for vram, _ in cases])
    axes.set(xlim=(0, 1.35 * max(ours)), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="lines of JSON, each with the stand-in's pack added")
    parser.add_argument("out", type=Path, help="an SVG file")
    args = parser.parse_args()
    rows = map(json.loads, args.results.read_text().splitlines())
    results = [row for row in rows if row["pack"] == "q2_0" and DEPARTURES.isdisjoint(row)]

    # Text stays text, and the same results give the same bytes.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "strata"})
    chart = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, (title, figure, cases) in zip(chart.subplots(1, len(PANELS)), PANELS, strict=True):
        axes.set_title(f"{title}, tokens/s", loc="left")
        draw(axes, results, figure, cases)
    chart.legend(*chart.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    chart.savefig(args.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
