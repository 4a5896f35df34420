#!/usr/bin/env python3
"""Time Strata's CPU backend and llama-bench in turn on the same files, and report medians and their ratios.

Both read a prompt from an empty context, and both decode from a nearly empty one. Strata does not draft.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple


class Figures(NamedTuple):
    prompt_tok_s: float
    decode_tok_s: float
    peak_mb: float


def run(command: list[str]) -> tuple[list[Any], float]:
    """The command's lines of JSON, and its peak memory in MB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        lines = [json.loads(line) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"{command[0]} failed")
    return lines, usage.ru_maxrss * 1024 / 1e6


def time_strata(args: argparse.Namespace, model: str) -> Figures:
    settings = ["backend=cpu", "spec=1", f"threads={args.threads}", f"simd={args.simd}"]
    command = [args.strata, "bench", "--model", model, "--json", "--repeats", "1"]
    command += [part for setting in settings for part in ("--set", setting)]
    (prompt,), peak = run([*command, "--prompt", str(args.prompt), "--answer", "1"])
    (decode,), _ = run([*command, "--prompt", "1", "--answer", str(args.answer)])
    return Figures(prompt["prompt_tok_s"], decode["decode_tok_s"], peak)


def time_peer(args: argparse.Namespace, model: str) -> Figures:
    sizes = ["-p", str(args.prompt), "-n", str(args.answer)]
    (prompt, decode), peak = run([args.peer, "-m", model, "-t", str(args.threads), "-r", "1", "-o", "jsonl", *sizes])
    return Figures(prompt["avg_ts"], decode["avg_ts"], peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strata", help="the strata command, from a release build")
    parser.add_argument("peer", help="llama-bench, as peer.sh builds it")
    parser.add_argument("models", nargs="+", help="GGUF files")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--simd", default="auto", help="Strata's setting; build the peer to match")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--answer", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    for model in args.models:
        rounds = [(time_strata(args, model), time_peer(args, model)) for _ in range(args.rounds)]
        print(f"{Path(model).name}, {Path(model).stat().st_size / 1e6:.0f} MB: Strata, llama.cpp, ratio (its range)")
        for index, name in enumerate(Figures._fields):
            ours, theirs = (median(pair[side][index] for pair in rounds) for side in (0, 1))
            ratios = [pair[0][index] / pair[1][index] for pair in rounds]
            print(f"  {name:13}{ours:8.1f}{theirs:8.1f}{ours / theirs:7.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
