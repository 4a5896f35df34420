#!/usr/bin/env python3
"""Compare the GPU's logits with the CPU backend's on the stand-in model, at its full size.

Counting is a weak check, as the embedding alone decides it. Leaving out the routed experts would move the logits by
an estimated 0.09 (RMS), and so would a mixer kernel that loses an eighth of its input. Each way through the GPU must
come within a fifth of that. After long prompts, a model of four layers keeps the CPU's time bearable. Needs numpy.
"""

import json
import sys

import numpy as np
from command import Strata, argument_parser

LIMIT = 0.09 / 5
FIRST_TOKEN = 5000
WAYS = {"token by token": "prefill=1", "windows": "prefill=4", "prompt chunks": "short_read=0"}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--prompts", default="0", help="lengths of prompts that are read first")
    parser.add_argument("--tokens", type=int, default=128, help="tokens whose logits are compared")
    args = parser.parse_args()

    passed = True
    for prompt in map(int, args.prompts.split(",")):
        ids = list(range(FIRST_TOKEN, FIRST_TOKEN + prompt + args.tokens))
        cpu = Strata(args.strata, args.model, [f"max_context={len(ids)}"])
        gpu = Strata(args.strata, args.model, cpu.settings + args.set)
        expected = np.frombuffer(cpu.logits(ids, "backend=cpu", prompt), np.float32)
        for way, settings in WAYS.items():
            if prompt and way == "token by token":
                continue  # It gives the bits of windows, in four times as long.
            found = np.frombuffer(gpu.logits(ids, settings, prompt), np.float32)
            error = float(np.sqrt(np.mean(np.square(found - expected))))
            print(json.dumps({"prompt": prompt, "way": way, "rms": round(error, 5), "limit": LIMIT}), flush=True)
            passed &= error < LIMIT
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
