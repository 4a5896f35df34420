#!/usr/bin/env python3
"""Prints what the machine code of each hot kernel needs and does. It needs no GPU.

    cmake -S kernels -B build -DARCHS="sm_75;sm_86;sm_89;sm_120;gfx1030;gfx1100;gfx1201"
    cmake --build build --parallel
    scripts/kernel_report.py build/kernels [--llama-cpp SOURCE]

AMD's code is read with LLVM's tools, and NVIDIA's with `nvdisasm`. docs/amd.md explains the columns.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ARGS_H = Path(__file__).resolve().parent.parent / "kernels/common/args.h"
HOT = (
    r"(project|ffn_hidden|ffn_output)_(Q2_0|Q4_K|Q8_0|IQ2_XS)|combine|attend_.*|flash_.*|delta_(net|scan)|score_tiles"
    r"|gemm_(bytes(_q2_0|_by_sixteen|_with_minima)?|halves|expanded_(lean|small))"
)

# The first pattern that matches an instruction decides its kind. Each has AMD's names, and then NVIDIA's.
KINDS = {
    "Matrix": r"v_wmma|[HI]G?MMA",
    "Dot": r"v_(dual_)?dot|IDP",
    "Exchange": r"ds_(b?permute|swizzle)|v_permlane|v_readlane|\w+_dpp|SHFL|REDUX",
    "Shared": r"ds_|LDS|STS",
    "Global": r"global_|flat_|buffer_(load|store)|LDG|STG|(LD|ST)\b",
    "Spill": r"scratch_|LDL|STL",
    "Vector": r"v_|(?!U|BRA|BAR|BS|NOP|DEPBAR|WARPSYNC)[A-Z]",
    "Other": "",
}

PEER_FOLDER = "ggml/src/ggml-cuda"
# llama.cpp's kernels for the same work: decode and prefill with Q4_K, and attention for heads of 256.
PEER_KERNELS = """
#include "mmq.cuh"
#include "fattn-mma-f16.cuh"
#include "fattn-tile.cuh"
void* kernels[] = {
    (void*)mul_mat_vec_q<GGML_TYPE_Q4_K, 1, false>,
    (void*)mul_mat_q<GGML_TYPE_Q4_K, 64, false, GGML_PREC_Q8, false>,
#ifdef __GFX10__
    (void*)flash_attn_tile<256, 256, 4, 8, false>,
#else
    (void*)flash_attn_ext_f16<256, 256, 8, 8, false, false, false>,
#endif
};
"""


@dataclass
class Instruction:
    text: str
    # Where it may go next, by number.
    successors: list[int]

    def kind(self) -> str:
        return next(kind for kind, pattern in KINDS.items() if re.match(pattern, self.text))


@dataclass
class Kernel:
    name: str
    registers: int
    shared_bytes: int
    threads: int
    code: list[Instruction]


def output_of(*command: str | Path) -> str:
    try:
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        sys.exit(f"{command[0]} failed: {error}")


def number(pattern: str, text: str) -> int:
    """The number that a pattern captures, or 0."""
    found = re.search(pattern, text)
    return int(found[1], 0) if found else 0


def read_amd(module: Path) -> Iterator[Kernel]:
    listing = output_of("llvm-objdump-19", "--disassemble", module)
    bodies = dict(re.findall(r"^\w+ <(\w+)>:\n((?:\t.*\n)+)", listing, re.MULTILINE))
    for notes in output_of("llvm-readelf-19", "--notes", module).split("  - .args:")[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)", notes, re.MULTILINE))
        lines = re.findall(r"\t(.*?) *// (\w+):(.*)", bodies[fields["name"]])
        places = {int(address, 16) - int(lines[0][1], 16): place for place, (_, address, _) in enumerate(lines)}
        code = []
        for place, (text, _, comment) in enumerate(lines):
            jumps = [places[number(r"\+(0x\w+)>", comment)]] if "branch" in text else []
            code.append(Instruction(text, jumps + ([] if re.match("s_branch|s_endpgm", text) else [place + 1])))
        sizes = (int(fields[key]) for key in ("vgpr_count", "group_segment_fixed_size", "max_flat_workgroup_size"))
        registers, shared_bytes, threads = sizes
        yield Kernel(fields["name"], registers, shared_bytes, threads, code)


def read_nvidia(module: Path) -> Iterator[Kernel]:
    listing = output_of("nvdisasm", module)
    sections = dict(re.findall(r"^//-+ (\S+) +-+\n(.*?)(?=^//-|\Z)", listing, re.MULTILINE | re.DOTALL))
    for name in (section.removeprefix(".text.") for section in sections if section.startswith(".text.")):
        body = sections[f".text.{name}"]
        lines = re.findall(r"((?:^\S+:\n)*) +/\*\w+\*/ +(@\S+ )?(.*?) ?;", body, re.MULTILINE)
        places = {label: place for place, line in enumerate(lines) for label in re.findall(r"(\S+):", line[0])}
        code = []
        for place, (_, condition, text) in enumerate(lines):
            jumps = [places[label] for label in re.findall(r"\.L_x_\d+", text)] if text.startswith("BR") else []
            always_leaves = not condition and re.match(r"BRA `|BRX|EXIT|RET", text)
            code.append(Instruction(text, jumps + ([] if always_leaves else [place + 1])))
        registers = number(rf"REGCOUNT[^/]*(?:/\*\w+\*/[^/]*)*?index@\({name}\)\n.*\.word\s+(\w+)", listing)
        shared_bytes = sum(map(int, re.findall(r"\.zero\s+(\d+)", sections.get(f".nv.shared.{name}", ""))))
        threads = number(r"(?s)EIATTR_MAX_THREADS.*?\.word\s+(\w+)", sections[f".nv.info.{name}"])
        yield Kernel(name, registers, shared_bytes, threads, code)


def loops(code: list[Instruction]) -> list[set[int]]:
    """The natural loops, the smallest first."""
    predecessors, latches = defaultdict(list), defaultdict(list)
    path = {0: iter(code[0].successors)}
    seen = {0}
    while path:
        place = next(reversed(path))
        successor = next(path[place], None)
        if successor is None:
            del path[place]
            continue
        predecessors[successor].append(place)
        if successor in path:
            latches[successor].append(place)
        elif successor not in seen and successor < len(code):
            seen.add(successor)
            path[successor] = iter(code[successor].successors)

    def body(header: int, waiting: list[int]) -> set[int]:
        found = {header}
        while waiting:
            if (place := waiting.pop()) not in found:
                found.add(place)
                waiting += predecessors[place]
        return found

    # A body reaches the kernel's start only if its header can be bypassed, and then it is no loop.
    bodies = (body(header, ends) for header, ends in latches.items())
    return sorted((found for found in bodies if 0 not in found), key=len)


def main_loop(kinds: list[str], nest: list[set[int]]) -> set[int]:
    """The loop that itself multiplies most, or one around it that multiplies too."""
    counted: set[int] = set()
    chosen, most = set(range(len(kinds))), (0, 0, 0)
    for loop in nest:
        own = Counter(kinds[place] for place in loop - counted)
        work = (own["Matrix"], own["Dot"], own["Vector"])
        if work > most or (loop > chosen and own["Matrix"] + own["Dot"]):
            chosen, most = loop, max(most, work)
        counted |= loop
    return chosen


def loaded_bytes(text: str) -> int:
    """What one of AMD's global loads brings each lane. RDNA 2 has other names for the sizes than later families."""
    bits = number(r"^\w+_[biu](\d+) ", text)
    return bits // 8 or 4 * number(r"dwordx(\d)", text) or (4 if "dword" in text else 2 if "short" in text else 1)


def loads_in_flight(code: list[Instruction]) -> tuple[int, int]:
    """The most global loads, and bytes for each lane, that AMD's code has on their way, in the order of the listing."""
    waiting: list[int] = []
    most_loads = most_bytes = 0
    for instruction in code:
        if instruction.text.startswith("global_load"):
            waiting.insert(0, loaded_bytes(instruction.text))
        most_loads, most_bytes = max(most_loads, len(waiting)), max(most_bytes, sum(waiting))
        if allowed := re.search(r"vmcnt\((\d+)\)|s_wait_loadcnt (\w+)|s_wait_loadcnt_dscnt (\w+)", instruction.text):
            waiting = waiting[: int(allowed[3], 0) >> 8 if allowed[3] else int(allowed[1] or allowed[2], 0)]
    return most_loads, most_bytes


def dynamic_shared_bytes(name: str) -> int:
    """What the engine adds at a launch, where that does not depend on the model."""
    header = ARGS_H.read_text()
    rows, vectors, step, padding = (
        number(rf"int {key} = (\d+)", header) for key in ("GEMM_ROWS", "GEMM_VECTORS", "GEMM_STEP", "LINE_PADDING")
    )
    if name == "gemm_halves":
        return (rows + vectors) * 2 * step + 16 * padding
    tile_name = "BLEND" if name == "blend_streams" else name.removeprefix("gemm_").upper()
    if tile := re.search(rf"ExpandedTile {tile_name} = {{(.*)}}", header):
        rows, vectors, columns, stages, *_ = map(int, tile[1].split(","))
        return stages * (rows + vectors) * (2 * columns + padding)
    return 0


def occupancy(arch: str, kernel: Kernel) -> tuple[int, int]:
    """The blocks and warps that fit in an SM, or in a workgroup processor. Either has four SIMDs."""
    shared_bytes = kernel.shared_bytes
    if arch.startswith("gfx"):
        is_large = arch in ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")
        registers, granule = (1536, 24) if is_large else (1024, 16)
        most_warps, shared_kib = 64, 128
    else:
        registers, granule = 512, 8
        limits = {"sm_75": (32, 64), "sm_80": (64, 164), "sm_90": (64, 228), "sm_100": (64, 228)}
        most_warps, shared_kib = limits.get(arch, (48, 100))
        # The driver keeps a KiB for each block, which from sm_90 on a kernel's own size includes.
        shared_bytes += 1024 * (80 <= int(arch[3:]) < 90)
    warps = kernel.threads // 32
    by_registers = 4 * (registers // (-(-kernel.registers // granule) * granule))
    blocks = min(min(most_warps, by_registers) // warps, (shared_kib << 10) // max(shared_bytes, 1))
    return blocks, blocks * warps


def build_peer(source: Path, rocm: Path, arch: str, folder: Path) -> Path:
    kernels = source / PEER_FOLDER
    # The launchers at the end of this file would instantiate hundreds of kernels.
    vector_kernels = (kernels / "mmvq.cu").read_text().partition("static std::pair<dim3, dim3> calc_launch_params")[0]
    (folder / "peer.cu").write_text(vector_kernels.rpartition("template")[0] + PEER_KERNELS)
    flags = "-x hip --offload-device-only --no-gpu-bundle-output -std=c++17 -O3 -w -DNDEBUG -DGGML_USE_HIP".split()
    flags += [f"--offload-arch={arch}", f"--rocm-path={rocm}"]
    flags += [f"-I{path}" for path in (kernels, kernels.parent, source / "ggml/include", rocm / "include")]
    output_of("clang-19", *flags, folder / "peer.cu", "-o", folder / "peer.hsaco")
    return folder / "peer.hsaco"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def report(arch: str, kernel: Kernel, title: str) -> None:
    kinds = [instruction.kind() for instruction in kernel.code]
    nest = loops(kernel.code)
    main = main_loop(kinds, nest)
    loading = next((loop for loop in nest if loop >= main and any(kinds[place] == "Global" for place in loop)), main)
    code = [kernel.code[place] for place in sorted(loading)]
    in_flight = loads_in_flight(code) if arch.startswith("gfx") else ("", "")
    flat_loads = sum(bool(re.match(r"flat_load|LD\b", instruction.text)) for instruction in kernel.code)
    needs = (kernel.registers, kernel.shared_bytes, *occupancy(arch, kernel), *in_flight, flat_loads)
    mix = Counter(kinds[place] for place in main)
    print_row(title, *needs, *(mix[kind] for kind in KINDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel_dir", type=Path, help="built kernels, in a folder for each architecture")
    parser.add_argument("--kernels", type=re.compile, default=HOT, metavar="REGEX", help="by default the hot ones")
    parser.add_argument("--llama-cpp", type=Path, metavar="SOURCE", help="compiles its HIP kernels, and adds them")
    parser.add_argument("--rocm", type=Path, default="/opt/rocm", help="the headers and bitcode that those need")
    options = parser.parse_args()
    folders = sorted([*options.kernel_dir.glob("gfx*"), *options.kernel_dir.glob("sm_*")])
    if not folders:
        parser.error(f"{options.kernel_dir} has no folder such as gfx1201 or sm_89")
    if options.llama_cpp and not (options.llama_cpp / PEER_FOLDER).is_dir():
        parser.error(f"{options.llama_cpp} is not llama.cpp's source, as it has no {PEER_FOLDER}")

    needs = ["Registers", "Shared bytes", "Blocks", "Warps", "Loads in flight", "Bytes in flight", "Flat loads"]
    columns = ["Kernel", *needs, *KINDS]
    for folder in folders:
        arch = folder.name
        print(f"\n## {arch}\n")
        print_row(*columns)
        print_row(*["---"] * len(columns))
        for module in sorted([*folder.glob("*.hsaco"), *folder.glob("*.cubin")]):
            names = re.findall(r"\w+", output_of("llvm-readelf-19", "--string-dump=.strtab", module))
            if module.with_suffix(f".wmma{module.suffix}").exists() or not any(map(options.kernels.fullmatch, names)):
                continue
            for kernel in read_amd(module) if arch.startswith("gfx") else read_nvidia(module):
                if options.kernels.fullmatch(kernel.name):
                    kernel.shared_bytes += dynamic_shared_bytes(kernel.name)
                    report(arch, kernel, kernel.name)
        if options.llama_cpp and arch.startswith("gfx"):
            with tempfile.TemporaryDirectory() as scratch:
                for kernel in read_amd(build_peer(options.llama_cpp, options.rocm, arch, Path(scratch))):
                    report(arch, kernel, "llama.cpp " + re.sub(r"^_ZL?\d+([a-z_0-9]+).*", r"\1", kernel.name))


if __name__ == "__main__":
    main()
