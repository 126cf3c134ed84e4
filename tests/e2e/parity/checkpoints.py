"""Random models in which every weight matters, and their folders."""

import copy
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from transformers.initialization import no_init_weights

from parity import fp8
from parity.cases import Case

VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}


def make_config(case: Case):
    config_class = getattr(transformers, case.architecture).config_class
    settings = copy.deepcopy(case.settings)
    if not case.architecture.endswith("ForConditionalGeneration"):
        return config_class(**settings)
    tied = settings["tie_word_embeddings"]
    return config_class(text_config=settings, vision_config=VISION, tie_word_embeddings=tied)


def draw(name, weight, hidden, norm_centre):
    """transformers' own initial values leave norms at one, biases at zero and attention flat."""
    embedding = 2 / hidden**0.5  # A head of this size gives logits a deviation of 2.
    residual = embedding if any(m in name for m in ("o_proj", "out_proj", "down_proj")) else 1
    if name.endswith("A_log"):
        weight.uniform_(-3, 1)
    elif name.endswith("dt_bias"):
        weight.uniform_(-4, 0)
    elif name.endswith("bias"):
        weight.normal_(0, 0.3 * residual)
    elif name.endswith("model.norm.weight"):
        weight.normal_(norm_centre - 1, 1)  # Both signs, or a tied head would repeat its input.
    elif name.endswith("linear_attn.norm.weight"):
        weight.normal_(1, 0.25)
    elif "norm" in name:
        weight.normal_(norm_centre + (1 if "q_norm" in name else 0), 0.25)
    elif "embed_tokens" in name or "lm_head" in name or name.endswith("mlp.gate.weight"):
        weight.normal_(0, embedding)
    else:
        weight.normal_(0, residual / weight.shape[-1] ** 0.5)


def make_model(case: Case, device: str):
    """In FP32, with weights that the case's files can hold exactly."""
    config = make_config(case)
    config._experts_implementation = "eager"  # Each product is then an F.linear.
    with torch.device(device), no_init_weights():
        model = getattr(transformers, case.architecture)(config).eval().requires_grad_(False)
    model.tie_weights()
    torch.manual_seed(0)
    norm_centre = 0 if "linear_key_head_dim" in case.settings else 1
    dtype = torch.bfloat16 if case.fp8 else getattr(torch, case.dtype)
    for name, weight in model.named_parameters():
        draw(name, weight, case.settings["hidden_size"], norm_centre)
        weight.copy_(weight.to(dtype))
    return model


def stored_dtypes(folder: Path) -> dict[str, str]:
    dtypes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            dtypes |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return dtypes


def check_layout(case: Case, folder: Path):
    """A new transformers may save otherwise, and the case would no longer test what it says."""
    dtypes = stored_dtypes(folder)
    expected = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}[case.dtype]
    projections = {dtype for name, dtype in dtypes.items() if name.endswith("o_proj.weight")}
    assert projections == {"F8_E4M3" if case.fp8 else expected}
    assert any(name.endswith("experts.gate_up_proj") for name in dtypes) == case.stacked_experts
    assert (len(list(folder.glob("*.safetensors"))) > 1) == case.sharded
    assert any(".visual." in name for name in dtypes) == ("Conditional" in case.architecture)


def write(case: Case, folder: Path, device: str = "cpu"):
    """Returns the FP32 model that the folder stands for."""
    model = make_model(case, device)
    if case.fp8:
        fp8.save(model, case, folder)
    else:
        copy.deepcopy(model).to(getattr(torch, case.dtype)).save_pretrained(
            folder,
            max_shard_size="1MB" if case.sharded else "1GB",
            save_original_format=not case.stacked_experts,
        )
    check_layout(case, folder)
    return model
