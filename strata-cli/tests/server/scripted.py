"""Writes a model that says what it is told to.

Its one layer adds nothing, so each token alone decides the next. The chat template ends a prompt in a cue, which starts
one of the replies, and each piece of a reply is a token that leads to the next piece.
"""

import array
import itertools
import string
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

Value = int | float | str | list[int] | list[str]

HEAD_SIZE = 64
NORMAL, CONTROL = 1, 3
# Like Qwen's, it takes a system message only at the start, and keeps only the reasoning since the last question.
# The cue is the variable `say`, or else the number of the assistant's turns.
TEMPLATE = """
{%- set last = namespace(question=0) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
  {{- raise_exception('A system message must come first') if message.role == 'system' and not loop.first }}
  {{- '<|im_start|>' ~ message.role ~ '\\n' }}
  {%- if message.reasoning_content and (preserve_thinking or loop.index0 > last.question) %}
    {{- '<think>' ~ message.reasoning_content ~ '</think>' }}
  {%- endif %}
  {{- message.content }}
  {%- for call in message.tool_calls %}
    {{- '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<parameter=' ~ key ~ '>\\n' ~ (value if value is string else value | tojson) ~ '\\n</parameter>\\n' }}
    {%- endfor %}
    {{- '</function>\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {%- set turn = messages | selectattr('role', 'eq', 'assistant') | list | length %}
  {{- '<|im_start|>assistant\\n<|say:' ~ (say or (turn if tools else 'text')) ~ '|>' }}
{%- endif %}"""


def call(name: str, **arguments: str | list[str]) -> list[str]:
    """The pieces of a tool call. An argument is one piece or several."""
    pieces = [f"<tool_call>\n<function={name}>\n"]
    for key, value in arguments.items():
        pieces += [f"<parameter={key}>\n", *([value] if isinstance(value, str) else value), "\n</parameter>\n"]
    return [*pieces, "</function>\n</tool_call>"]


def spell(text: bytes) -> str:
    """A token's name in a byte-level vocabulary."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in text)


def encode(value: Value) -> tuple[int, bytes]:
    """A value's type in GGUF, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, bool):
        return 7, bytes([value])
    if isinstance(value, list):
        items = [encode(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    return (6, struct.pack("<f", value)) if isinstance(value, float) else (4, struct.pack("<I", value))


def write_model(path: Path, replies: Mapping[str, Sequence[str]], more_keys: Mapping[str, Value] | None = None) -> Path:
    # Pairs of letters are tokens too, which halves an agent's long prompt.
    pairs = list(itertools.product(spell(b" ") + string.ascii_lowercase, string.ascii_lowercase))
    tokens = [(spell(bytes([byte])), NORMAL) for byte in range(256)] + [(a + b, NORMAL) for a, b in pairs]
    end = len(tokens)
    tokens += [("<|im_end|>", CONTROL), ("<|im_start|>", CONTROL)]
    following: dict[int, int] = {}
    for cue, pieces in replies.items():
        chain = range(len(tokens), len(tokens) + 1 + len(pieces))
        tokens += [(f"<|say:{cue}|>", CONTROL)] + [(spell(piece.encode()), NORMAL) for piece in pieces]
        following |= dict(itertools.pairwise(chain))

    # Each token that has a successor gets an axis. All others share axis 0, which leads to the end.
    width = (len(following) // HEAD_SIZE + 1) * HEAD_SIZE
    axes = {token: axis for axis, token in enumerate(following, 1)}
    embedding = array.array("f", [0.0]) * (len(tokens) * width)
    output = embedding[:]
    for token in range(len(tokens)):
        embedding[token * width + axes.get(token, 0)] = 1.0
        output[following.get(token, end) * width + axes.get(token, 0)] = 4.0
    ones = array.array("f", [1.0]) * width
    zeros = array.array("f", [0.0]) * (width * HEAD_SIZE)
    tensors = {"token_embd": ([width, len(tokens)], embedding), "output": ([width, len(tokens)], output)}
    tensors |= {name: ([width], ones) for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]}
    for name in ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]:
        tensors[f"blk.0.{name}"] = ([width, HEAD_SIZE], zeros)
    tensors |= {f"blk.0.{name}": ([HEAD_SIZE, width], zeros) for name in ["attn_output", "ffn_down"]}

    keys: dict[str, Value] = {
        "general.architecture": "llama",
        "general.name": "scripted",
        "llama.block_count": 1,
        "llama.context_length": 131_072,
        "llama.embedding_length": width,
        "llama.feed_forward_length": HEAD_SIZE,
        "llama.attention.head_count": 1,
        "llama.attention.head_count_kv": 1,
        "llama.attention.key_length": HEAD_SIZE,
        "llama.attention.value_length": HEAD_SIZE,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [name for name, _ in tokens],
        "tokenizer.ggml.token_type": [kind for _, kind in tokens],
        "tokenizer.ggml.merges": [f"{a} {b}" for a, b in pairs],
        "tokenizer.ggml.eos_token_id": end,
        "tokenizer.chat_template": TEMPLATE,
        **(more_keys or {}),
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, value in keys.items():
        kind, data = encode(value)
        header += encode(key)[1] + struct.pack("<I", kind) + data
    body = b""
    for name, (shape, values) in tensors.items():
        header += encode(f"{name}.weight")[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(body))
        body += values.tobytes()
    path.write_bytes(header + bytes(-len(header) % 32) + body)
    return path
