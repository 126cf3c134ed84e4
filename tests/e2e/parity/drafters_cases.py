"""The random pairs of a target and a drafter: every method, variant and way of storing one."""

from dataclasses import dataclass, replace
from typing import Any

from parity.cases import BASE, DENSE, PARTIAL, SHARED, TIED, Case, hybrid

VOCABULARY = {"vocab_size": 331}
WINDOW = 70  # Shorter than the context, and no multiple of a page.


@dataclass(frozen=True)
class Pair:
    method: str
    target: Case
    drafter: Case | None = None  # MTP's shape and format are the target's.
    drafts: int = 3
    generated: int = 40  # After each prompt. Long rounds need more to show every outcome.
    # Logits deviate by 2. Well above that, the noise that both models share decides most draws.
    temperature: float = 4
    stacked_mtp_experts: bool = False
    own_embedding: bool = False
    layer_name: str = "midlayer"  # EAGLE-3's, in its file.


def changed(case: Case, **settings) -> Case:
    return replace(case, settings=case.settings | settings)


def alternating(depth: int, **settings) -> dict[str, Any]:
    kinds = ["linear_attention", "full_attention"] * (depth // 2)
    shape = {"num_hidden_layers": depth, "layer_types": kinds, "num_attention_heads": 2}
    return hybrid(2, 64, 64) | VOCABULARY | shape | {"num_key_value_heads": 1} | settings


# Eight layers are the fewest among which EAGLE-3's three default ones differ.
NARROW = VOCABULARY | {"hidden_size": 128, "intermediate_size": 256}
QWEN3 = Case("Qwen3ForCausalLM", BASE | NARROW | {"num_hidden_layers": 8, "head_dim": 64})
HYBRID = Case("Qwen3_5ForCausalLM", alternating(8, **NARROW, head_dim=128))

ROPE = {"rope_parameters": PARTIAL | {"rope_type": "default", "rope_theta": 1e4}}
WITH_MTP = alternating(2, **ROPE, mtp_num_hidden_layers=1)
# Rounding may exchange a token's last expert for the next. A run has too few rows for such jumps
# to even out between the two sides, so the last of many is made to weigh little.
MOE = SHARED | {"num_experts_per_tok": 6, "shared_expert_intermediate_size": 128}

LAYER = NARROW | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
EAGLE3 = Case(
    "LlamaForCausalLMEagle3",
    LAYER
    | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": 288}
    | {"rope_theta": 500, "rope_scaling": None},
)
TAPS = "eagle_aux_hidden_state_layer_ids"

BLOCK = {"mask_token_id": 17, "target_layer_ids": [0, 2, 5, 7]}
DFLASH = Case(
    "DFlashDraftModel",
    LAYER
    | {"model_type": "qwen3", "num_hidden_layers": 2, "num_target_layers": 8}
    | {"layer_types": ["full_attention"] * 2, "sliding_window": None, "use_sliding_window": False}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}
    | {"block_size": 8, "dflash_config": BLOCK},
)
SLIDING = changed(
    DFLASH, layer_types=["sliding_attention"] * 2, sliding_window=WINDOW, use_sliding_window=True
)
SELECTOR = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
DFLASH2 = Case(
    "DFlash2DraftModel",
    {key: value for key, value in SLIDING.settings.items() if key != "block_size"}
    | {"head_dim": 128, "is_causal": False, "dflash_config": BLOCK | SELECTOR | {"block_size": 8}},
)
# A random DFlash2 is right only if its 16 candidates are most of the vocabulary.
FEW_TOKENS = {"vocab_size": 20}

PAIRS = {
    "mtp-dense-tied-vision": Pair(
        "mtp", Case("Qwen3_5ForConditionalGeneration", WITH_MTP | DENSE | TIED)
    ),
    "mtp-moe-stacked": Pair(
        "mtp",
        Case("Qwen3_5MoeForCausalLM", WITH_MTP | MOE, stacked_experts=True),
        stacked_mtp_experts=True,
    ),
    "mtp-moe-one-by-one": Pair(
        "qwen3_5_mtp",
        Case("Qwen3_5MoeForConditionalGeneration", WITH_MTP | MOE, stacked_experts=True),
    ),
    "mtp-moe-fp8": Pair(
        "mtp", Case("Qwen3_5MoeForConditionalGeneration", WITH_MTP | MOE, fp8=True)
    ),
    "mtp-qwen3-next": Pair("qwen3_next_mtp", Case("Qwen3NextForCausalLM", alternating(2) | MOE)),
    "eagle3-default-layers": Pair("eagle3", QWEN3, EAGLE3, temperature=6),
    "eagle3-output-ids-own-embedding": Pair(
        "eagle3",
        HYBRID,
        changed(EAGLE3, eagle_config={TAPS: [0, 4, 7]}, head_dim=256, norm_before_residual=True),
        temperature=6,
        own_embedding=True,
        layer_name="layers.0",
    ),
    "eagle3-input-ids-normed": Pair(
        "eagle3",
        HYBRID,
        changed(EAGLE3, **{TAPS: [1, 3, 7]}, fc_norm=True, norm_output=True),
        temperature=6,
    ),
    "eagle3-wider-than-its-target": Pair(
        "eagle3",
        QWEN3,
        changed(EAGLE3, hidden_size=256, target_hidden_size=128, fc_norm=True),
        temperature=6,
        own_embedding=True,
    ),
    "dflash-full": Pair("dflash", QWEN3, DFLASH, drafts=7, generated=64, temperature=8),
    "dflash-full-causal": Pair("dflash", QWEN3, changed(DFLASH, is_causal=True)),
    "dflash-sliding-then-full": Pair(
        "dflash",
        HYBRID,
        changed(SLIDING, layer_types=["sliding_attention", "full_attention"]),
        drafts=7,
        generated=64,
        temperature=8,
    ),
    "dflash-sliding-bidirectional": Pair("dflash", QWEN3, changed(SLIDING, is_causal=False)),
    "dflash2": Pair(
        "dflash",
        changed(HYBRID, **FEW_TOKENS),
        changed(DFLASH2, **FEW_TOKENS),
        drafts=4,
        generated=64,
        temperature=8,
    ),
    "dflash2-greedy": Pair("dflash", QWEN3, DFLASH2, drafts=7, generated=24, temperature=0),
    "draft-model-dense": Pair(
        "draft_model",
        changed(QWEN3, hidden_size=256, num_hidden_layers=2),
        changed(QWEN3, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, **TIED),
    ),
    "draft-model-hybrid": Pair(
        "draft_model",
        Case("Qwen3_5ForCausalLM", alternating(2) | DENSE),
        Case("Qwen3_5ForCausalLM", alternating(2, **NARROW, head_dim=64, linear_num_value_heads=2)),
    ),
}
