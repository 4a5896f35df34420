#!/usr/bin/env python3
"""Check on real weights that a GPU gives one answer to a request, whatever it holds and whatever else it does.

Each run is a server with other settings. It answers prompts of several lengths, greedily and with a seed, and in some
runs beside a second request. The tokens and their log-probabilities must be the same in all runs, and the GPU's
perplexity must be within 0.5% of the CPU's. The settings suit Granite 3.1 1B. Needs only Python.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
import subprocess
import sys
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from command import Strata, argument_parser

PERPLEXITY_LIMIT = 0.005
SAMPLING: dict[str, dict[str, float]] = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.8, "seed": 7}}
RUNS = [
    "",
    "expert_cache=64",
    "expert_cache=64 parallel=2",
    "expert_cache=0 pcie_frac=0 prefill_cpu_share=1 threads=3",
    "expert_cache=300 pcie_frac=1 prefill_cpu_share=0 threads=1 parallel=2",
    "expert_cache=600 pcie_frac=0.4 prefill_cpu_share=0.5 threads=6",
    "vram_reserve_mib={tight} parallel=2",
    "vram_reserve_mib={roomier} threads=2",
]


@contextmanager
def serving(strata: Strata, settings: str) -> Iterator[str]:
    with subprocess.Popen([*strata.command("serve", settings), "--port=0"], stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            address = server.stdout.readline() or sys.exit("the server did not start; see its log")
            yield json.loads(address)["url"] + "/v1/completions"
        finally:
            server.terminate()


def largest_reserve(strata: Strata) -> int:
    """The `vram_reserve_mib` that leaves two conversations just enough room."""
    with_reserve = "parallel=2 vram_reserve_mib=1048576"
    refusal = subprocess.run(strata.command("plan", with_reserve), stderr=subprocess.PIPE, text=True).stderr
    sizes = re.search(r"need (\d+) MiB .* but (\d+) MiB are free", refusal)
    if not sizes:
        sys.exit(f"cannot tell how much VRAM the model needs: {refusal}")
    return int(sizes[2]) - int(sizes[1])


SALTS = itertools.count()


def post(url: str, **body: object) -> urllib.request.Request:
    """A request with a salt of its own, so that it resumes no other's prefix."""
    body |= {"cache_salt": str(next(SALTS)), "ignore_eos": True}
    return urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})


@contextmanager
def another_request(url: str, prompt: list[int]) -> Iterator[None]:
    with urllib.request.urlopen(post(url, prompt=prompt, max_tokens=4000, stream=True), timeout=600) as stream:
        stream.readline()
        yield


def answer(url: str, prompt: list[int], sampling: dict[str, float], tokens: int) -> str:
    """A hash of the answer's text and log-probabilities."""
    with urllib.request.urlopen(post(url, prompt=prompt, max_tokens=tokens, logprobs=1, **sampling), timeout=600) as r:
        choice = json.load(r)["choices"][0]
    assert len(choice["logprobs"]["token_logprobs"]) == tokens
    return hashlib.sha256(json.dumps([choice["text"], choice["logprobs"]]).encode()).hexdigest()[:8]


def perplexities(strata: Strata, ids: list[int]) -> dict[str, float]:
    ways = {"cpu": "backend=cpu", "chunks": "", "windows": "prefill=8", "small cache": "expert_cache=64 prefill=512"}
    scores = {way: strata.output("score", settings, "--ids=-", given=str(ids)) for way, settings in ways.items()}
    return {way: json.loads(score)["perplexity"] for way, score in scores.items()}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("text", type=Path, nargs="+", help="prose that the prompts are cut from")
    parser.add_argument("--prompts", default="20,600,5000", help="prompt lengths")
    parser.add_argument("--answer", type=int, default=96)
    parser.add_argument("--scored", type=int, default=4096, help="tokens whose perplexity is compared")
    args = parser.parse_args()

    lengths = [int(length) for length in args.prompts.split(",")]
    strata = Strata(args.strata, args.model, ["backend=cuda", f"max_context={max(lengths) + 4096}", *args.set])
    ids = json.loads(strata.output("tokenize", "", given="\n".join(path.read_text() for path in args.text)))
    if len(ids) < max(*lengths, args.scored):
        sys.exit(f"the text has only {len(ids)} tokens")

    answers: dict[tuple[int, str], list[str]] = defaultdict(list)
    reserve = largest_reserve(strata)
    for settings in (run.format(tight=reserve - 16, roomier=reserve - 300) for run in RUNS):
        with serving(strata, settings) as url:
            for length, (way, sampling) in itertools.product(lengths, SAMPLING.items()):
                with another_request(url, ids[-30:]) if "parallel" in settings else nullcontext():
                    answers[length, way].append(answer(url, ids[:length], sampling, args.answer))
    for (length, way), hashes in answers.items():
        print(json.dumps({"prompt": length, "sampling": way, "texts": len(set(hashes)), "hashes": hashes}), flush=True)

    found = perplexities(strata, ids[: args.scored])
    worst = max(abs(perplexity / found["cpu"] - 1) for perplexity in found.values())
    print(json.dumps({"perplexity": found, "worst": round(worst, 5), "limit": PERPLEXITY_LIMIT}))
    sys.exit(0 if worst < PERPLEXITY_LIMIT and all(len(set(hashes)) == 1 for hashes in answers.values()) else 1)


if __name__ == "__main__":
    main()
