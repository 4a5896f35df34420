#!/usr/bin/env python3
"""Measure what lossy settings cost: the KL divergence of a model's predictions from those without them.

The routing switches act only on a GPU that lacks some experts, so give a small `expert_cache` with --set. Needs numpy.
"""

import json
from pathlib import Path

import numpy as np
from command import Strata, argument_parser

SWITCHES = ["route_resident=0.5", "route_tail_skip=6"]


def log_probabilities(strata: Strata, ids: list[int], settings: str) -> np.ndarray:
    logits = np.frombuffer(strata.logits(ids, settings), np.float32).reshape(len(ids), -1).astype(np.float64)
    result: np.ndarray = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return result


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--switch", action="append", help="a setting to measure in place of the routing switches")
    args = parser.parse_args()

    strata = Strata(args.strata, args.model, ["prefill=4", *args.set])
    ids = json.loads(strata.output("tokenize", "", given=args.text.read_text()))
    exact = log_probabilities(strata, ids, "")
    for switch in args.switch or SWITCHES:
        lossy = log_probabilities(strata, ids, switch)
        divergence = float(np.mean(np.sum(np.exp(exact) * (exact - lossy), axis=1)))
        agreement = float(np.mean(exact.argmax(axis=1) == lossy.argmax(axis=1)))
        print(json.dumps({"switch": switch, "tokens": len(ids), "kl": divergence, "same_top": agreement}), flush=True)


if __name__ == "__main__":
    main()
