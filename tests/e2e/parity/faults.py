"""Mistakes that an implementation could make, each in one layer.

Each is planted by rewriting a checkpoint so that a correct server computes what the mistaken one
would have. The judge still has the true weights.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

DENSE = "qwen3.5-tied-vision"
MOE = "qwen3.5-moe-stacked-vision"
FP8 = "qwen3.5-moe-fp8-sharded"
LAYERS = "model.language_model.layers."


@dataclass(frozen=True)
class Fault:
    case: str
    plant: Callable[[Path], None]


def rewrite(case, name, change):
    def plant(folder):
        [path] = [path for path in folder.glob("*.safetensors") if name in load_file(path)]
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        tensors[name] = change(tensors[name]).contiguous()
        save_file(tensors, path)

    return Fault(case, plant)


def forget_yarn_magnitude(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["attention_factor"] = 1.0
    (folder / "config.json").write_text(json.dumps(config))


def as_flat_halves(q_proj):
    return q_proj.unflatten(0, (2, 4, -1)).transpose(0, 1).flatten(0, 2)


def swap_first_two(stack):
    return stack[[1, 0, *range(2, len(stack))]]


FAULTS = {
    "attention: q and its gate as flat halves": rewrite(
        DENSE, LAYERS + "3.self_attn.q_proj.weight", as_flat_halves
    ),
    "attention: k norm without its weight": rewrite(
        DENSE, LAYERS + "3.self_attn.k_norm.weight", torch.zeros_like
    ),
    "rope: YaRN without its magnitude": Fault("qwen2-f32-sharded-yarn", forget_yarn_magnitude),
    "delta: convolution taps reversed": rewrite(
        DENSE, LAYERS + "1.linear_attn.conv1d.weight", lambda taps: taps.flip(-1)
    ),
    "delta: decay without dt_bias": rewrite(
        DENSE, LAYERS + "1.linear_attn.dt_bias", torch.zeros_like
    ),
    "mlp: last 8 inner values dropped": rewrite(
        DENSE,
        LAYERS + "2.mlp.down_proj.weight",
        lambda down: torch.nn.functional.pad(down[:, :-8], (0, 8)),
    ),
    "experts: two of them exchanged": rewrite(
        MOE, LAYERS + "0.mlp.experts.down_proj", swap_first_two
    ),
    "experts: shared gate fixed at one half": rewrite(
        MOE, LAYERS + "0.mlp.shared_expert_gate.weight", torch.zeros_like
    ),
    "norm: weight left out": rewrite(
        MOE, LAYERS + "2.post_attention_layernorm.weight", torch.zeros_like
    ),
    "fp8: scales transposed": rewrite(
        FP8, LAYERS + "0.linear_attn.out_proj.weight_scale_inv", lambda s: s.T.reshape(s.shape)
    ),
    "embedding: last 8 columns dropped": rewrite(
        MOE,
        "model.language_model.embed_tokens.weight",
        lambda table: torch.nn.functional.pad(table[:, :-8], (0, 8)),
    ),
    "head: 2% too large": rewrite(
        DENSE, "model.language_model.norm.weight", lambda w: 1.02 * w + 0.02
    ),
}
