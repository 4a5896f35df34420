#!/usr/bin/env python3
"""Say where the time of a decode window or of a prompt goes, from a trace of its kernels on an NVIDIA GPU.

    c++ -shared -fPIC bench/trace.cpp -I$CUPTI/include -I$CUDA/include $CUPTI/lib/libcupti.so.13 -o trace.so
    TRACE=trace.txt CUDA_INJECTION64_PATH=$PWD/trace.so strata bench --prompt 4096 --repeats 1
    bench/trace.py trace.txt --rows 4
    bench/trace.py trace.txt --prompt

Kernels overlap, so each one's time counts from the end of those before it.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path


@dataclass(frozen=True, order=True)
class Kernel:
    end: int
    start: int
    name: str
    grid: tuple[int, ...]
    threads: int


def read_launches(trace: Path) -> list[list[Kernel]]:
    """The kernels of each launch, in the order of their ends. Only a graph has several."""
    launches: dict[str, list[Kernel]] = defaultdict(list)
    for line in trace.read_text().splitlines():
        start, end, launch, name, *grid, threads = line.split()
        launches[launch].append(Kernel(int(end), int(start), name, tuple(map(int, grid)), int(threads)))
    return sorted(sorted(kernels) for kernels in launches.values())


def rows_of(graph: list[Kernel]) -> int:
    """The grid of the kernel that copies in the embeddings has a line for each row."""
    return max((kernel.grid[1] for kernel in graph if kernel.name == "repeat"), default=0)


def report(title: str, graphs: list[list[Kernel]]) -> None:
    times: dict[tuple[str, tuple[int, ...], int], list[float]] = defaultdict(list)
    spans = []
    for graph in graphs:
        first = before = min(kernel.start for kernel in graph)
        for kernel in graph:
            times[kernel.name, kernel.grid, kernel.threads].append((kernel.end - before) / 1e3)
            before = kernel.end
        spans.append((before - first) / 1e3)
    print(f"{title}: {len(graphs)} of {len(graphs[0])} kernels, median {statistics.median(spans):.0f} us")
    for (name, grid, threads), each in times.items():
        count, mean = len(each) / len(graphs), statistics.fmean(each)
        shape = "x".join(map(str, grid))
        print(f"  {name:22}{shape:>11} of {threads:<5}{count:5.0f} x{mean:7.1f} us ={count * mean:7.0f} us")


def last_prompt(launches: list[list[Kernel]]) -> list[Kernel]:
    """The kernels of the last chunks that no window comes between."""
    runs = [[launch[0] for launch in run] for is_graph, run in groupby(launches, lambda x: len(x) > 1) if not is_graph]
    chunks = [run for run in runs if any(kernel.name.startswith("gemm") for kernel in run)]
    return [kernel for kernel in chunks[-1] if kernel.name != "copy"]


def report_prompt(kernels: list[Kernel]) -> None:
    times: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    before = kernels[0].start
    for kernel in kernels:
        if kernel.start > before:
            times[f"idle before {kernel.name}", ()].append(kernel.start - before)
        times[kernel.name, kernel.grid].append(kernel.end - max(before, kernel.start))
        before = kernel.end
    print(f"Prompt: {len(kernels)} kernels, {(before - kernels[0].start) / 1e6:.1f} ms")
    for (name, grid), each in sorted(times.items(), key=lambda item: -sum(item[1])):
        shape, mean = "x".join(map(str, grid)), statistics.fmean(each)
        print(f"  {name:40}{shape:>12}{len(each):5} x{mean / 1e3:8.1f} us ={sum(each) / 1e6:6.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--rows", type=int, default=4, help="of the target's windows to look at")
    parser.add_argument("--prompt", action="store_true", help="look at the last prompt instead")
    args = parser.parse_args()

    launches = read_launches(args.trace)
    if args.prompt:
        report_prompt(last_prompt(launches))
        return
    graphs = [launch for launch in launches if len(launch) > 1]
    drafts = [graph for graph in graphs if any(kernel.name == "gather" for kernel in graph)]
    windows = [graph for graph in graphs if all(kernel.name != "gather" for kernel in graph)]
    for title, chosen, rows in (("Windows", windows, args.rows), ("Draft steps", drafts, 1)):
        if chosen := [graph for graph in chosen if rows_of(graph) == rows]:
            report(title, chosen)
    gaps = [min(kernel.start for kernel in b) - a[-1].end for a, b in zip(graphs, graphs[1:], strict=False)]
    print(f"Between graphs: median {statistics.median(gaps) / 1e3:.0f} us")


if __name__ == "__main__":
    main()
