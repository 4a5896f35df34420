#!/usr/bin/env python3
"""Draw the README's chart from race.py's results: Strata without what sm_90 adds, and the peer at its best."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Each pair of bars: its title, the pack, the machine, and the sampling.
ROWS = [
    ("12 GiB, IQ2_XS, greedy", "iq2_xs", "pc12", "greedy"),
    ("12 GiB, IQ2_XS, sampled", "iq2_xs", "pc12", "sampled"),
    ("24 GiB, UD-IQ4_XS, greedy", "ud_iq4_xs", "pc24", "greedy"),
    ("24 GiB, UD-IQ4_XS, sampled", "ud_iq4_xs", "pc24", "sampled"),
    ("All experts fit, Q2_0, greedy", "q2_0", "all", "greedy"),
]
# A gaming PC has these settings by itself.
WITHOUT_SM_90 = "/early_start=0+warpgroup_mma=0"
BAR = 0.38


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="lines of JSON")
    parser.add_argument("out", type=Path, help="an SVG file")
    args = parser.parse_args()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]

    def best(label: str, pack: str, sampling: str) -> float:
        rows = (row for row in results if (row["pack"], row["sampling"]) == (pack, sampling))
        speeds = [float(row["decode_tok_s"]) for row in rows if row["label"].startswith(label)]
        if not speeds:
            raise SystemExit(f"there is no {sampling} result for {label} with {pack}")
        return max(speeds)

    ours, peers = [], []
    for _, pack, machine, sampling in ROWS:
        ours.append(best(f"strata/{machine}{'' if machine.startswith('pc') else WITHOUT_SM_90}", pack, sampling))
        peers.append(best(f"peer/{machine}", pack, sampling))

    # Text stays text, and the same results give the same bytes.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "strata"})
    chart = Figure(figsize=(8, 3.2), layout="constrained")
    axes = chart.subplots()
    axes.set_title("Decoding after a 4K prompt, stand-in model, tokens/s", loc="left")
    places = range(len(ROWS))
    bars = axes.barh([place - BAR / 2 for place in places], ours, BAR, color="#c2571a", label="Strata")
    axes.bar_label(bars, [f"{own:,.0f} ({own / peer:.1f}x)" for own, peer in zip(ours, peers, strict=True)], padding=3)
    bars = axes.barh([place + BAR / 2 for place in places], peers, BAR, color="#9aa5b1", label="llama.cpp")
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_yticks(places, [row[0] for row in ROWS])
    axes.set(xlim=(0, 1.2 * max(ours)), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    chart.savefig(args.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
