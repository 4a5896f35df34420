#!/usr/bin/env python3
"""Write a stand-in for a model of another family, at its real shapes and in the formats of its usual download.

Like the one of make_standin.py, it counts, its routing is skewed and drifts, and its draft head, if it has one, is
right three times in four. llama.cpp loads it too.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import make_standin as base
import numpy as np
from make_standin import F32, GUESS, IDENTITY, MXFP4, Q4_K, Q6_K, Q8_0, Format, Tensor, filled, given, normal, random

LENGTH = IDENTITY.stop - IDENTITY.start
BRANCH_GAIN = 0.5  # so that the embedding dominates the residual to the last layer


@dataclass(frozen=True)
class Model:
    architecture: str
    layer: Callable[[Model, int], Iterator[Tensor]]
    layers: int
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    head_format: Format
    keys: dict[str, object]
    experts: int = 0
    has_draft: bool = False

    def finer(self, layer: int) -> Format:
        """What Q4_K_M makes of a layer's values and of its down matrix."""
        edge = self.layers // 8
        return Q4_K if edge <= layer < 7 * self.layers // 8 and (layer - edge) % 3 != 2 else Q6_K


def signs(bits: np.ndarray, size: float, fmt: Format) -> np.ndarray:
    """Rows of blocks with the value `size` for a 1, and its negative for a 0."""
    if fmt is Q8_0:
        return base.encode(size * (2 * bits - 1), Q8_0).view(np.uint8).reshape(len(bits), -1)
    # In Q6_K these are the codes 16 and -16, which differ in their top bit.
    planes = bits.astype(np.uint8).reshape(-1, 2, 4, 32)
    blocks = np.zeros((len(planes), Q6_K.size), np.uint8)
    blocks[:, 128:192] = (0x55 + np.sum([planes[:, :, n] << (2 * n + 1) for n in range(4)], axis=0)).reshape(-1, 64)
    blocks[:, 192:208] = 1
    blocks[:, 208:] = np.array([size / 16], np.float16).view(np.uint8)
    return blocks.reshape(len(bits), -1)


def tables(model: Model, seed: int) -> Iterator[Tensor]:
    """The embeddings and the output matrix. Only the columns that something reads are computed for each token."""
    bits = np.random.default_rng(seed).integers(0, 2, (model.vocabulary, LENGTH), np.int8)
    spans = np.array_split(np.arange(model.vocabulary), model.vocabulary // base.ROWS_PER_PIECE)
    background = math.log(model.vocabulary) + base.TOP_LOGIT**2 / LENGTH / 2

    def noise(rng: np.random.Generator, fmt: Format, rms: float) -> np.ndarray:
        matrix = random("", (model.width, len(spans[0])), fmt, rms * math.sqrt(model.width))
        return np.concatenate(list(matrix.pieces(rng))).reshape(len(spans[0]), -1)

    def place(columns: slice, fmt: Format) -> slice:
        return slice(columns.start // fmt.values * fmt.size, columns.stop // fmt.values * fmt.size)

    def embedding(rng: np.random.Generator) -> Iterator[np.ndarray]:
        def put(columns: slice, values: np.ndarray) -> None:
            blocks = base.encode(base.EMBEDDING_RMS * values, Q8_0).view(np.uint8)
            rows[: len(values), place(columns, Q8_0)] = blocks.reshape(len(values), -1)

        rows = noise(rng, Q8_0, base.EMBEDDING_RMS)
        put(base.FIXED, np.ones((len(rows), base.FIXED.stop)))
        drifting = [(base.SLOW, 1 - 1 / 2000), (base.FAST, 0.6)] if model.experts else []
        latest = [normal(rng, columns.stop - columns.start) for columns, _ in drifting]
        for ids in spans:
            for index, (columns, keep) in enumerate(drifting):
                values = np.empty((len(ids), len(latest[index])), np.float32)
                latest[index] = base.drift(rng, values, latest[index], keep)
                put(columns, values)
            put(IDENTITY, 2 * bits[ids] - 1)
            if model.has_draft:
                chance = rng.beta(3, 1, len(ids)).clip(0.02, 0.995)
                guessed = np.where(rng.random(len(ids)) < chance, ids, rng.integers(1000, len(bits) - 1, len(ids)))
                share = ((background + np.log(chance / (1 - chance))) / base.TOP_LOGIT)[:, None]
                put(GUESS, share * (2 * bits[guessed] - 1) + np.sqrt(1 - share**2) * normal(rng, len(ids), LENGTH))
            yield rows[: len(ids)]

    def head(rng: np.random.Generator) -> Iterator[np.ndarray]:
        fmt, size = model.head_format, base.TOP_LOGIT / LENGTH
        rows = noise(rng, fmt, 0.1 * size)
        for ids in spans:
            rows[: len(ids), place(IDENTITY, fmt)] = signs(bits[ids - 1], size, fmt)
            yield rows[: len(ids)]

    shape = (model.width, model.vocabulary)
    yield Tensor("token_embd.weight", shape, Q8_0, embedding)
    yield Tensor("output.weight", shape, model.head_format, head)
    yield filled("output_norm.weight", model.width, 1.0)


def attention(model: Model, b: str, fmt: Format, values: Format, *, gated: bool = False) -> Iterator[Tensor]:
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    yield random(f"{b}.attn_q.weight", (model.width, queries * (1 + gated)), fmt)
    yield random(f"{b}.attn_k.weight", (model.width, keys), fmt)
    yield random(f"{b}.attn_v.weight", (model.width, keys), values)
    yield random(f"{b}.attn_output.weight", (queries, model.width), fmt, BRANCH_GAIN)


def feed_forward(model: Model, b: str, fmt: Format, down: Format) -> Iterator[Tensor]:
    suffix, stack = ("_exps", [model.experts]) if model.experts else ("", [])
    if model.experts:
        router = partial(base.router, experts=model.experts, width=model.width)
        yield given(f"{b}.ffn_gate_inp.weight", (model.width, model.experts), F32, router)
    for part in ("gate", "up"):
        yield random(f"{b}.ffn_{part}{suffix}.weight", (model.width, model.hidden, *stack), fmt)
    yield random(f"{b}.ffn_down{suffix}.weight", (model.hidden, model.width, *stack), down, BRANCH_GAIN)


def norms(b: str, length: int, *names: str) -> Iterator[Tensor]:
    return (filled(f"{b}.{name}.weight", length, 1.0) for name in names)


def qwen35(model: Model, layer: int) -> Iterator[Tensor]:
    b = f"blk.{layer}"
    yield from norms(b, model.width, "attn_norm", "post_attention_norm")
    if base.attention_layers(model.layers)[layer]:
        yield from attention(model, b, Q4_K, model.finer(layer), gated=True)
        yield from norms(b, model.head_width, "attn_q_norm", "attn_k_norm")
    else:
        yield from base.delta_net(b, Q4_K, model.width)
    yield from feed_forward(model, b, Q4_K, model.finer(layer))
    if layer == model.layers:
        shape = (2 * model.width, model.width)
        yield given(f"{b}.nextn.eh_proj.weight", shape, Q8_0, partial(base.draft_input, width=model.width))
        yield from norms(f"{b}.nextn", model.width, "enorm", "hnorm", "shared_head_norm")


def qwen3moe(model: Model, layer: int) -> Iterator[Tensor]:
    b = f"blk.{layer}"
    yield from norms(b, model.width, "attn_norm", "ffn_norm")
    yield from attention(model, b, Q4_K, model.finer(layer))
    yield from norms(b, model.head_width, "attn_q_norm", "attn_k_norm")
    yield from feed_forward(model, b, Q4_K, model.finer(layer))


def gpt_oss(model: Model, layer: int) -> Iterator[Tensor]:
    b = f"blk.{layer}"
    yield from norms(b, model.width, "attn_norm", "post_attention_norm")
    yield filled(f"{b}.attn_sinks.weight", model.heads, 1.0)
    for matrix in (*attention(model, b, Q8_0, Q8_0), *feed_forward(model, b, MXFP4, MXFP4)):
        yield matrix
        yield random(matrix.name.replace(".weight", ".bias"), matrix.shape[1:], F32)


QWEN35_KEYS: dict[str, object] = {
    "feed_forward_length": 17_408,
    "nextn_predict_layers": 1,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "rope.freq_base": 1e7,
    "ssm.conv_kernel": 4,
    "ssm.state_size": base.GDN_DIM,
    "ssm.group_count": base.KEY_HEADS,
    "ssm.time_step_rank": base.VALUE_HEADS,
    "ssm.inner_size": base.VALUE_HEADS * base.GDN_DIM,
}
QWEN3MOE_KEYS: dict[str, object] = {"feed_forward_length": 6144, "expert_used_count": 8, "rope.freq_base": 1e7}
GPT_OSS_KEYS: dict[str, object] = {
    "feed_forward_length": 2880,
    "expert_used_count": 4,
    "attention.sliding_window": 128,
    "rope.freq_base": 150_000.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
GPT_OSS = Model("gpt-oss", gpt_oss, 24, 201_088, 2880, 64, 8, 64, 2880, Q8_0, GPT_OSS_KEYS, experts=32)
MODELS = {
    "qwen3.5-27b": Model("qwen35", qwen35, 64, 248_320, 5120, 24, 4, 256, 17_408, Q6_K, QWEN35_KEYS, has_draft=True),
    "qwen3-30b-a3b": Model("qwen3moe", qwen3moe, 48, 151_936, 2048, 32, 4, 128, 768, Q6_K, QWEN3MOE_KEYS, experts=128),
    "gpt-oss-20b": GPT_OSS,
    "gpt-oss-120b": replace(GPT_OSS, layers=36, experts=128),
}


def metadata(name: str, model: Model) -> dict[str, object]:
    keys = {
        "block_count": model.layers + model.has_draft,
        "context_length": 131_072,
        "embedding_length": model.width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_width,
        "attention.value_length": model.head_width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        **({"expert_count": model.experts, "expert_feed_forward_length": model.hidden} if model.experts else {}),
        **model.keys,
    }
    return {
        "general.architecture": model.architecture,
        "general.name": f"Stand-in {name}, {model.layers} layers",
        **{f"{model.architecture}.{key}": value for key, value in keys.items()},
        **base.tokenizer(model.vocabulary),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", choices=list(MODELS), required=True)
    parser.add_argument("--layers", type=int, choices=range(4, 65, 4), help="in place of the real number")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model = replace(MODELS[args.model], layers=args.layers or MODELS[args.model].layers)
    layers = [tensor for layer in range(model.layers + model.has_draft) for tensor in model.layer(model, layer)]
    size = base.write(args, [*tables(model, args.seed), *layers], metadata(args.model, model))
    print(f"{args.out}: {size / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
