"""Writes a block FP8 checkpoint of random weights beside a Qwen3.5 or 3.6 MoE config.json.

It is for timing start-up where the real one cannot be had: a file for each layer, and a tensor for
each expert's projection.
"""

import argparse
import json
import math
import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Config = dict[str, Any]
Tensor = tuple[str, tuple[int, ...], str]  # Name, shape, and the pool that its bytes come from.

PREFIX = "model.language_model."
BLOCK = 128
POOL_ELEMENTS = 16_000_057  # Prime, so that rows do not repeat one another.


def make_pools() -> dict[str, memoryview]:
    random = np.random.default_rng(0)

    def bf16(values: Any) -> memoryview:
        return memoryview((values.astype(np.float32).view(np.uint32) >> 16).astype("<u2").tobytes())

    # Without the exponent's top bit, E4M3 values lie between -2 and 2.
    return {
        "fp8": memoryview((random.integers(0, 256, POOL_ELEMENTS, np.uint8) & 0xBF).tobytes()),
        "plain": bf16(random.normal(0, 0.02, POOL_ELEMENTS)),
        "scale": bf16(random.uniform(0.02, 0.04, 100_003)),
    }


def quantised(name: str, rows: int, cols: int) -> Iterator[Tensor]:
    yield f"{name}.weight", (rows, cols), "fp8"
    yield f"{name}.weight_scale_inv", (rows // BLOCK, cols // BLOCK), "scale"


def attention(c: Config) -> Iterator[Tensor]:
    hidden, dim = c["hidden_size"], c["head_dim"]
    yield from quantised("self_attn.q_proj", 2 * c["num_attention_heads"] * dim, hidden)
    yield from quantised("self_attn.o_proj", hidden, c["num_attention_heads"] * dim)
    for name in "kv":
        yield from quantised(f"self_attn.{name}_proj", c["num_key_value_heads"] * dim, hidden)
    for name in "qk":
        yield f"self_attn.{name}_norm.weight", (dim,), "plain"


def gated_delta(c: Config) -> Iterator[Tensor]:
    hidden, heads, dim = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + heads * dim
    yield from quantised("linear_attn.in_proj_qkv", channels, hidden)
    yield from quantised("linear_attn.in_proj_z", heads * dim, hidden)
    yield from quantised("linear_attn.out_proj", hidden, heads * dim)
    for name, shape in {
        "in_proj_a.weight": (heads, hidden),
        "in_proj_b.weight": (heads, hidden),
        "conv1d.weight": (channels, 1, c["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (dim,),
    }.items():
        yield f"linear_attn.{name}", shape, "plain"


def layer(c: Config, kind: str) -> Iterator[Tensor]:
    hidden = c["hidden_size"]
    yield from attention(c) if kind == "full_attention" else gated_delta(c)
    yield "input_layernorm.weight", (hidden,), "plain"
    yield "post_attention_layernorm.weight", (hidden,), "plain"
    yield "mlp.gate.weight", (c["num_experts"], hidden), "plain"
    yield "mlp.shared_expert_gate.weight", (1, hidden), "plain"
    widths = {f"experts.{i}": c["moe_intermediate_size"] for i in range(c["num_experts"])}
    for name, width in (widths | {"shared_expert": c["shared_expert_intermediate_size"]}).items():
        yield from quantised(f"mlp.{name}.gate_proj", width, hidden)
        yield from quantised(f"mlp.{name}.up_proj", width, hidden)
        yield from quantised(f"mlp.{name}.down_proj", hidden, width)


def write_file(path: Path, tensors: list[Tensor], pools: dict[str, memoryview]) -> None:
    header = {}
    spans = []
    end = 0
    for name, shape, pool in tensors:
        dtype, size = ("F8_E4M3", 1) if pool == "fp8" else ("BF16", 2)
        start, end = end, end + math.prod(shape) * size
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        spans.append((pools[pool], start, end))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for source, at, end in spans:
            while at < end:
                at += file.write(source[at % len(source) :][: end - at])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds config.json, and gets the weights")
    folder = parser.parse_args().folder
    c = json.loads((folder / "config.json").read_text())["text_config"]
    table = (c["vocab_size"], c["hidden_size"])
    files: dict[str, list[Tensor]] = {
        "head.safetensors": [("lm_head.weight", table, "plain")],
        "embedding.safetensors": [
            (f"{PREFIX}embed_tokens.weight", table, "plain"),
            (f"{PREFIX}norm.weight", table[1:], "plain"),
        ],
    }
    for i, kind in enumerate(c["layer_types"]):
        files[f"layer-{i}.safetensors"] = [
            (f"{PREFIX}layers.{i}.{name}", shape, pool) for name, shape, pool in layer(c, kind)
        ]
    pools = make_pools()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: write_file(folder / name, files[name], pools), files))
    weight_map = {tensor[0]: name for name, tensors in files.items() for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    os.sync()  # Or the disk would still be busy with them while start-up is timed.


if __name__ == "__main__":
    main()
