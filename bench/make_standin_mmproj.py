#!/usr/bin/env python3
"""Write a vision encoder for the model of make_standin.py: the real one's shapes, with random weights.

Its embeddings are about as large as the stand-in's own, so an image's tokens go to experts all over. Needs only numpy.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import make_standin as base
import numpy as np
from make_standin import BF16, F32, Format, Tensor, filled, normal

WIDTH, HIDDEN, HEADS, BLOCKS = 1152, 4304, 16, 27
PATCH, TABLE_SIDE = 16, 48
F16 = Format(1, 1, 2)


def matrix(name: str, shape: tuple[int, ...], fmt: Format, gain: float = 1.0) -> Tensor:
    rms = gain / math.sqrt(math.prod(shape[:-1]))

    def pieces(rng: np.random.Generator) -> Iterator[np.ndarray]:
        values = rms * normal(rng, math.prod(shape))
        yield values.astype(np.float16) if fmt is F16 else base.encode(values, fmt)

    return Tensor(name, shape, fmt, pieces)


def tensors(blocks: int, fmt: Format) -> Iterator[Tensor]:
    def linear(name: str, columns: int, rows: int, gain: float = 1.0) -> list[Tensor]:
        return [matrix(f"{name}.weight", (columns, rows), fmt, gain), filled(f"{name}.bias", rows, 0.01)]

    def norm(name: str) -> list[Tensor]:
        return [filled(f"{name}.weight", WIDTH, 1.0), filled(f"{name}.bias", WIDTH, 0.01)]

    for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"]:
        yield matrix(name, (PATCH, PATCH, 3, WIDTH), F32)
    yield filled("v.patch_embd.bias", WIDTH, 0.01)
    yield matrix("v.position_embd.weight", (WIDTH, TABLE_SIDE**2), F32, math.sqrt(WIDTH))
    for block in (f"v.blk.{index}" for index in range(blocks)):
        yield from norm(f"{block}.ln1") + linear(f"{block}.attn_qkv", WIDTH, 3 * WIDTH)
        yield from linear(f"{block}.attn_out", WIDTH, WIDTH, 0.3) + norm(f"{block}.ln2")
        yield from linear(f"{block}.ffn_up", WIDTH, HIDDEN) + linear(f"{block}.ffn_down", HIDDEN, WIDTH, 0.3)
    yield from norm("v.post_ln") + linear("mm.0", 4 * WIDTH, 4 * WIDTH)
    yield from linear("mm.2", 4 * WIDTH, base.WIDTH, 1.5 * base.EMBEDDING_RMS)


def metadata(blocks: int) -> dict[str, object]:
    vision = {
        "projection_dim": base.WIDTH,
        "image_size": TABLE_SIDE * PATCH,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": blocks,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "qwen3vl_merger",
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=["f16", "bf16"], default="f16")
    parser.add_argument("--blocks", type=int, default=BLOCKS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    table = list(tensors(args.blocks, F16 if args.type == "f16" else BF16))
    print(f"{args.out}: {base.write(args, table, metadata(args.blocks)) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
