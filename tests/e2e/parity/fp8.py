"""Block FP8 as Qwen's releases have it. transformers writes and runs it only with Triton."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

BLOCK = 128
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
QUANTISED = re.compile(r"layers\.\d+\..*(_proj|in_proj_(qkv|z|qkvz))(\.weight)?$")
DECLARATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}


def round_activations(x):
    """Each group of 128 inputs on an E4M3 grid of its own, in FP32."""
    groups = F.pad(x.float(), (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / E4M3_MAX
    rounded = (groups / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).float() * scale
    return rounded.flatten(-2)[..., : x.shape[-1]]


def quantise(weight, scale_dtype):
    """Returns the elements and scales, and leaves in `weight` what they stand for."""
    rows, cols = weight.shape[-2:]
    blocks = F.pad(weight, (0, -cols % BLOCK, 0, -rows % BLOCK))
    blocks = blocks.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / E4M3_MAX
    # Random blocks all have the same range, which would hide a scale taken from the wrong block.
    scales = (scales * (1 + 2 * torch.rand_like(scales))).to(scale_dtype)
    elements = (blocks / scales).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)

    def unblock(tensor):
        return tensor.flatten(-2).flatten(-3, -2)[..., :rows, :cols]

    weight.copy_(unblock(elements.float() * scales.float()))
    return unblock(elements), scales[..., 0, :, 0]


def split_experts(name, tensor):
    """A stack of experts' elements or scales, under the names that each has when stored alone."""
    module, kind, suffix = re.fullmatch(r"(.*)\.(gate_up|down)_proj(.*)", name).groups()
    parts = kind.split("_")
    return {
        f"{module}.{e}.{part}_proj.weight{suffix}": piece
        for e, expert in enumerate(tensor)
        for part, piece in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def stored_forms(name, weight, case):
    if not QUANTISED.search(name):
        return {name: weight.bfloat16().cpu()}
    elements, scales = quantise(weight, getattr(torch, case.dtype))
    forms = {name: elements.contiguous().cpu(), f"{name}_scale_inv": scales.contiguous().cpu()}
    if weight.dim() == 2 or case.stacked_experts:
        return forms
    return {k: v for item in forms.items() for k, v in split_experts(*item).items()}


def save(model, case, folder: Path):
    """Writes the model, and rounds its weights to what was written."""
    config = model.config.to_diff_dict() | {"quantization_config": DECLARATION}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [case.architecture]}))
    shards = {}
    for name, weight in model.named_parameters():
        layer = re.search(r"layers\.\d+", name)
        shard = (layer[0] if layer else name) if case.sharded else "model"
        shards.setdefault(f"{shard}.safetensors", {}).update(stored_forms(name, weight.data, case))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda shard: save_file(shards[shard], folder / shard), shards))
    if case.sharded:
        weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
