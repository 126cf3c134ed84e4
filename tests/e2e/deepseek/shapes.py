"""The random checkpoints. Between them, they vary every size that kernels may not assume."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    settings: dict[str, Any]  # Those of text_config that do not follow from others.
    plain_dtype: str | None = None  # Of every unquantised tensor, in place of the published mix.
    shards: int = 1
    vision: bool = False


BASE = {
    "model_type": "deepseek_v41_text",
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "hc_mult": 4,
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "hidden_act": "silu",
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-20,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}


def yarn(original, factor, fast=32, slow=1):
    scaling = {"rope_type": "yarn", "original_max_position_embeddings": original, "factor": factor}
    return {"rope_scaling": scaling | {"beta_fast": fast, "beta_slow": slow}}


def attention(heads, groups, query_rank, output_rank, window):
    ranks = {"q_lora_rank": query_rank, "o_lora_rank": output_rank}
    return ranks | {"num_attention_heads": heads, "o_groups": groups, "sliding_window": window}


def layers(ratios, kv_sources, index_sources):
    sources = {"kv_source_layer_ids": kv_sources, "index_source_layer_ids": index_sources}
    return sources | {"num_hidden_layers": len(ratios), "compress_ratios": ratios}


def indexer(heads, top, candidate_layer=-1, blocks=2, block_size=8):
    return {
        "index_n_heads": heads,
        "index_topk": top,
        "candidate_source_layer_id": candidate_layer,
        "candidate_topk_blocks": blocks,
        "candidate_block_size": block_size,
    }


def experts(count, chosen, width):
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
    }


def engram(at, longest=4, heads=2, width=32, rows=100, pad=2):
    return {
        "engram_layer_ids": at,
        "engram_max_ngram_size": longest,
        "engram_n_heads": heads,
        "engram_head_dim": width,
        "engram_vocab_size": rows,
        "engram_pad_token_id": pad,
    }


def drafter(stages, block, targets, rank, count, chosen):
    return {
        "num_nextn_predict_layers": stages,
        "dspark_block_size": block,
        "dspark_target_layer_ids": targets,
        "dspark_noise_token_id": 7,
        "dspark_markov_rank": rank,
        "dspark_n_routed_experts": count,
        "dspark_num_experts_per_tok": chosen,
    }


SHAPES = {
    # Three index heads often tie at a score of zero, and the candidates, 9 to 12, may be fewer than
    # the top 10. Engram is in a layer that prefill cuts short, and the drafter reads on both sides.
    "window-5": Shape(
        BASE
        | {"vocab_size": 515, "hidden_size": 96, "swiglu_limit": 1.0, "routed_scaling_factor": 0.7}
        | {"rope_theta": 500, "compress_rope_theta": 20000}
        | yarn(128, 8, fast=8, slow=2)
        | attention(heads=6, groups=3, query_rank=96, output_rank=64, window=5)
        | layers([2, 2, 0, 1, 1, 1], kv_sources=[0, 3], index_sources=[0, 1, 3, 5])
        | indexer(heads=3, top=10, candidate_layer=3, blocks=3, block_size=4)
        | experts(count=5, chosen=1, width=96)
        | engram(at=[4], longest=3, heads=3, width=64, rows=53, pad=60)
        | drafter(stages=2, block=3, targets=[1, 5], rank=48, count=3, chosen=2),
        plain_dtype="float32",
    ),
    "24-heads": Shape(
        BASE
        | {"vocab_size": 333, "hidden_size": 160, "num_nextn_predict_layers": 0}
        | yarn(64, 16)
        | attention(heads=24, groups=8, query_rank=32, output_rank=32, window=40)
        | layers([1, 2, 2], kv_sources=[0, 1], index_sources=[0, 1])
        | indexer(heads=20, top=33)
        | experts(count=11, chosen=4, width=32)
        | engram(at=[]),
        shards=3,
        vision=True,
    ),
    # The window is longer than a page, and candidates are of records of two tokens. The epsilons
    # are large enough to show, and the Sinkhorn iterations too few to converge.
    "one-head": Shape(
        BASE
        | {"vocab_size": 577, "hidden_size": 64, "swiglu_limit": 1.5}
        | {"rms_norm_eps": 0.01, "hc_eps": 0.01, "hc_sinkhorn_iters": 2}
        | yarn(256, 4)
        | attention(heads=1, groups=1, query_rank=32, output_rank=96, window=70)
        | layers([0, 2, 2, 0], kv_sources=[1], index_sources=[1, 2])
        | indexer(heads=9, top=2, candidate_layer=1, blocks=2, block_size=3)
        | experts(count=6, chosen=3, width=160)
        | engram(at=[0, 2], longest=5, heads=1, width=96, rows=211)
        | drafter(stages=1, block=7, targets=[2], rank=64, count=2, chosen=1),
        plain_dtype="bfloat16",
    ),
    # It splits over four ranks, and into two stages whose second has Engram and a drafter's tap.
    "four-ways": Shape(
        BASE
        | {"vocab_size": 400, "hidden_size": 64}
        | yarn(128, 8)
        | attention(heads=4, groups=4, query_rank=32, output_rank=32, window=9)
        | layers([2, 2, 1, 1], kv_sources=[0, 2], index_sources=[0, 2, 3])
        | indexer(heads=12, top=7, candidate_layer=2, blocks=3, block_size=8)
        | experts(count=6, chosen=2, width=128)
        | engram(at=[1, 2])
        | drafter(stages=1, block=3, targets=[1, 3], rank=32, count=4, chosen=2)
    ),
    # With no layer above it, a rounding that flips in a query or an expert spoils one position.
    "one-layer": Shape(
        BASE
        | {"vocab_size": 350, "hidden_size": 64, "num_nextn_predict_layers": 0}
        | yarn(64, 16)
        | attention(heads=2, groups=2, query_rank=32, output_rank=32, window=6)
        | layers([2], kv_sources=[0], index_sources=[0])
        | indexer(heads=7, top=4)
        | experts(count=3, chosen=2, width=32)
        | engram(at=[0])
    ),
}

# The published widths, with a layer of each kind, and few experts, candidates and table rows.
FULL_WIDTH = Shape(
    BASE
    | {"vocab_size": 577, "hidden_size": 5120, "max_position_embeddings": 4096}
    | yarn(65536, 16)
    | attention(heads=64, groups=8, query_rank=1280, output_rank=1024, window=128)
    | layers([2, 1, 1], kv_sources=[0, 1], index_sources=[0, 1, 2])
    | indexer(heads=32, top=512, candidate_layer=1, blocks=96, block_size=8)
    | experts(count=8, chosen=6, width=2304)
    | engram(at=[1], heads=8, width=256, rows=1000)
    | drafter(stages=1, block=5, targets=[1, 2], rank=256, count=4, chosen=3)
)


def choosing_nothing(settings) -> dict[str, Any]:
    """Settings under which no error can flip a choice of the target's, for up to 512 tokens."""
    changes = {"index_topk": 512, "num_experts_per_tok": settings["n_routed_experts"]}
    if settings["candidate_source_layer_id"] >= 0:
        changes["candidate_topk_blocks"] = 2048
    return changes
