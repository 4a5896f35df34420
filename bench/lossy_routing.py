#!/usr/bin/env python3
"""Measure what the lossy routing switches cost: the KL divergence of a model's predictions from those without them.

They act only on a GPU that lacks some experts, so give a small `expert_cache` with --set. Needs numpy.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

SWITCHES = ["route_resident=0.5", "route_tail_skip=6"]


def log_probabilities(command: list[str], out: Path, rows: int) -> np.ndarray:
    subprocess.run([*command, "--logits", str(out)], check=True, stdout=subprocess.DEVNULL)
    logits = np.fromfile(out, np.float32).reshape(rows, -1).astype(np.float64)
    result: np.ndarray = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strata", help="the strata command")
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--set", action="append", default=[], help="a setting for every run")
    args = parser.parse_args()

    ids = subprocess.check_output([args.strata, "tokenize", "--model", args.model], input=args.text.read_bytes())
    rows = len(json.loads(ids))
    with tempfile.TemporaryDirectory() as name:
        ids_file, out = Path(name, "ids.json"), Path(name, "logits.f32")
        ids_file.write_bytes(ids)
        settings = [part for setting in ["prefill=4", *args.set] for part in ("--set", setting)]
        command = [args.strata, "score", "--model", args.model, "--ids", str(ids_file), *settings]
        exact = log_probabilities(command, out, rows)
        for switch in SWITCHES:
            lossy = log_probabilities([*command, "--set", switch], out, rows)
            divergence = float(np.mean(np.sum(np.exp(exact) * (exact - lossy), axis=1)))
            agreement = float(np.mean(exact.argmax(axis=1) == lossy.argmax(axis=1)))
            print(json.dumps({"switch": switch, "tokens": rows, "kl": divergence, "same_top": agreement}), flush=True)


if __name__ == "__main__":
    main()
