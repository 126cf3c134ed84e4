"""The random checkpoints: every family, and every way of storing one."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    architecture: str
    settings: dict[str, Any]
    dtype: str = "bfloat16"  # Of the file; beside FP8 weights, of their scales.
    fp8: bool = False
    stacked_experts: bool = False
    sharded: bool = False


BASE = {
    "vocab_size": 1003,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
DENSE = {"intermediate_size": 384}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 256}
TIED = {"tie_word_embeddings": True}

# Trained on 128 positions, so that most pairs are scaled and the long prompt is past the end.
SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
PARTIAL = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}


def hybrid(ratio: int, key_dim: int, value_dim: int) -> dict[str, Any]:
    return BASE | {
        "num_hidden_layers": 4,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2 * ratio,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
    }


CASES = {
    "llama-f16-tied-bias-llama3": Case(
        "LlamaForCausalLM",
        BASE
        | TIED
        | {"hidden_size": 192, "intermediate_size": 320, "attention_bias": True}
        | {"num_attention_heads": 3, "num_key_value_heads": 1, "rope_parameters": LLAMA3},
        dtype="float16",
    ),
    "qwen2-f32-sharded-yarn": Case(
        "Qwen2ForCausalLM", BASE | DENSE | {"rope_parameters": YARN}, dtype="float32", sharded=True
    ),
    "qwen3": Case("Qwen3ForCausalLM", BASE | DENSE | {"head_dim": 128}),
    "qwen3-fp8-partial-blocks": Case(
        "Qwen3ForCausalLM",
        BASE | {"head_dim": 64, "num_key_value_heads": 1, "intermediate_size": 320},
        dtype="float32",
        fp8=True,
    ),
    "qwen3-moe-one-dense-layer": Case(
        "Qwen3MoeForCausalLM",
        BASE | DENSE | EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "qwen3-moe-fp8-stacked": Case(
        "Qwen3MoeForCausalLM",
        BASE | EXPERTS | {"norm_topk_prob": True},
        fp8=True,
        stacked_experts=True,
    ),
    "qwen3-next": Case("Qwen3NextForCausalLM", hybrid(3, 64, 128) | SHARED),
    "qwen3-next-fp8": Case("Qwen3NextForCausalLM", hybrid(2, 128, 128) | SHARED, fp8=True),
    "qwen3.5-tied-vision": Case(
        "Qwen3_5ForConditionalGeneration", hybrid(3, 128, 64) | DENSE | TIED
    ),
    "qwen3.5-text-yarn": Case(
        "Qwen3_5ForCausalLM", hybrid(1, 128, 128) | DENSE | {"rope_parameters": YARN | PARTIAL}
    ),
    "qwen3.5-moe-stacked-vision": Case(
        "Qwen3_5MoeForConditionalGeneration", hybrid(3, 64, 64) | SHARED, stacked_experts=True
    ),
    "qwen3.5-moe-text": Case("Qwen3_5MoeForCausalLM", hybrid(2, 64, 64) | SHARED),
    "qwen3.5-moe-fp8-sharded": Case(
        "Qwen3_5MoeForConditionalGeneration", hybrid(3, 128, 128) | SHARED, fp8=True, sharded=True
    ),
}

# Qwen3.6-35B-A3B-FP8, but for its 40 layers.
FULL_WIDTH = Case(
    "Qwen3_5MoeForConditionalGeneration",
    hybrid(2, 128, 128)
    | {"num_hidden_layers": 8, "hidden_size": 2048, "vocab_size": 248320}
    | {"num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"rope_parameters": PARTIAL | {"rope_type": "default", "rope_theta": 1e7}},
    fp8=True,
    sharded=True,
)
