"""Every writer's layouts, and the flags that change formats."""

import re
from functools import partial

import torch

from parity import fp8, layouts
from parity.cases import BASE, DENSE, SHARED, Case, hybrid
from parity.layouts import eight_bits
from parity.quantised import Modules, Quantised, Static

LLAMA = Case("LlamaForCausalLM", BASE | DENSE)
# Biases, and widths that leave the last group or block of a row short.
ODD = Case("Qwen2ForCausalLM", BASE | {"intermediate_size": 320, "num_key_value_heads": 1})
TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 128}
MOE = Case("Qwen3_5MoeForCausalLM", hybrid(2, 64, 64) | SHARED | TWO_LAYERS)
STACKED = Case(MOE.architecture, MOE.settings, stacked_experts=True)
# Its projections are cut into runs of rows, as short as three.
NEXT = Case("Qwen3NextForCausalLM", hybrid(3, 64, 128) | SHARED | TWO_LAYERS)

ALL = r"_proj$|in_proj_"
WIDE = r"_proj$|in_proj_(qkv|z|qkvz)$"  # Not Gated DeltaNet's a and b.
EXPERTS = r"\.experts\."
MIXERS = r"attn\.(\w+_proj|in_proj_(qkv|z))$"

FP8_TOKENS = partial(layouts.round_rows, integers=False)
INT8_TOKENS = partial(layouts.round_rows, integers=True)

FP8_DYNAMIC = "FP8 per channel, FP8 activations per token"
FP8_STATIC = "FP8 per channel, FP8 activations with a static scale"
FP8_BLOCKS = "FP8 128x128, FP8 activations in groups of 128"
INT8_DYNAMIC = "INT8 per channel, INT8 activations per token"
INT8_STATIC = "INT8 per channel, INT8 activations with a static scale"


def wide(name):
    return f"{name}, BF16 activations"


def ct_group(weights, inputs=None, targets=("Linear",)):
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def ct_side(kind, bits, strategy, **more):
    return {"type": kind, "num_bits": bits, "strategy": strategy} | more


def compressed_tensors(*groups):
    named = {f"group_{i}": group for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": ["lm_head"]}


def quark_side(dtype, qscheme, **more):
    return {"dtype": dtype, "qscheme": qscheme, "symmetric": True, "is_dynamic": False} | more


def quark(weight, inputs):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "exclude": ["lm_head"],
        "export": {"weight_format": "real_quantized"},
    }


def quark_dynamic(dtype):
    per_token = quark_side(dtype, "per_channel", ch_axis=1, is_dynamic=True)
    return quark(quark_side(dtype, "per_channel", ch_axis=0), per_token)


CT_FP8_DYNAMIC = ct_group(
    ct_side("float", 8, "channel"), ct_side("float", 8, "token", dynamic=True)
)
CT_INT8_DYNAMIC = ct_group(ct_side("int", 8, "channel"), ct_side("int", 8, "token", dynamic=True))
CT_NVFP4 = ct_side("float", 4, "tensor_group", group_size=16)
QUARK_MXFP4 = quark_side("fp4", "per_group", group_size=32, scale_format="e8m0")
GPTQ = {"quant_method": "gptq", "bits": 4}

CASES = {
    "fp8-tensor-static": Quantised(
        ODD,
        {"quant_method": "fp8", "activation_scheme": "static"},
        [
            Modules("attn.*_proj$", eight_bits(False, ()), Static(False)),
            Modules(
                ALL,
                eight_bits(False, (), "weight_scale_inv"),
                Static(False, name="activation_scale"),
            ),
        ],
        {FP8_STATIC},
    ),
    "ct-fp8-channel-and-block": Quantised(
        MOE,
        compressed_tensors(
            CT_FP8_DYNAMIC,
            ct_group(
                ct_side("float", 8, "block", block_structure=[128, 128]),
                ct_side("float", 8, "group", dynamic=True, group_size=128),
                ["re:.*shared_expert\\."],
            ),
        ),
        [
            Modules(r"shared_expert\.", layouts.fp8_blocks("weight_scale"), fp8.round_activations),
            Modules(ALL, eight_bits(False, (-1, 1), dtype=torch.bfloat16), FP8_TOKENS),
        ],
        {FP8_DYNAMIC, FP8_BLOCKS},
        ("--quantization", "fp8"),
    ),
    "quark-fp8-channel-stacked": Quantised(
        STACKED,
        quark_dynamic("fp8_e4m3"),
        [Modules(ALL, eight_bits(False, (-1,)), FP8_TOKENS)],
        {FP8_DYNAMIC},
        ("--quantization", "quark"),
    ),
    "modelopt-fp8-old": Quantised(
        LLAMA,
        None,
        [Modules(ALL, eight_bits(False, ()), Static(False))],
        {FP8_STATIC},
        files={
            "hf_quant_config.json": {
                "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}
            }
        },
    ),
    "quark-int8": Quantised(
        MOE,
        quark_dynamic("int8"),
        [Modules(ALL, eight_bits(True, (-1,), dtype=torch.bfloat16, zeros=True), INT8_TOKENS)],
        {INT8_DYNAMIC},
    ),
    "quark-int8-tensor-static": Quantised(
        ODD,
        quark(quark_side("int8", "per_tensor"), quark_side("int8", "per_tensor")),
        [Modules(ALL, eight_bits(True, (), zeros=True), Static(True))],
        {INT8_STATIC},
    ),
    "ct-int8-interleaved-head": Quantised(
        NEXT,
        compressed_tensors(CT_INT8_DYNAMIC) | {"ignore": []},
        [Modules(ALL + "|lm_head", eight_bits(True, (-1, 1)), INT8_TOKENS)],
        {INT8_DYNAMIC},
    ),
    "ct-int8-asymmetric-static": Quantised(
        MOE,
        compressed_tensors(
            ct_group(ct_side("int", 8, "channel"), ct_side("int", 8, "tensor", symmetric=False))
        ),
        [Modules(ALL, eight_bits(True, (-1, 1)), Static(True, asymmetric=True))],
        {INT8_STATIC},
    ),
    "ct-int8-packed-embedding-and-router": Quantised(
        MOE,
        compressed_tensors(ct_group(ct_side("int", 8, "channel"))),
        [
            Modules(ALL, layouts.packed_int8),
            Modules("embed_tokens|gate$", layouts.packed_int8, at_load=torch.Tensor.bfloat16),
        ],
        {wide("INT8 per channel")},
    ),
    "gptq-experts-only": Quantised(
        MOE,
        GPTQ | {"group_size": 128, "sym": True, "dynamic": {"-:.*attn": {}, "-:.*shared": {}}},
        [Modules(EXPERTS, layouts.gptq(128, True, 1))],
        {wide("INT4 in groups of 128"), wide("INT4 per channel")},
        ("--quantization", "gptq_marlin"),
    ),
    "gptq-asymmetric-short-group": Quantised(
        ODD,
        GPTQ | {"group_size": 128, "sym": False},
        [Modules(ALL, layouts.gptq(128, False, 1))],
        {wide("INT4 in groups of 128 with zero points")},
    ),
    "gptq-v2-overrides": Quantised(
        LLAMA,
        GPTQ
        | {"group_size": 32, "sym": False, "checkpoint_format": "gptq_v2", "lm_head": True}
        | {"dynamic": {"+:.*k_proj": {"group_size": -1}, ".*(v|up)_proj": {"sym": True}}},
        [
            Modules("k_proj", layouts.gptq(-1, False, 0)),
            Modules("(v|up)_proj", layouts.gptq(32, True, 0)),
            Modules(ALL + "|lm_head", layouts.gptq(32, False, 0)),
        ],
        {wide(f"INT4 {size} with zero points") for size in ("in groups of 32", "per channel")},
    ),
    "awq-interleaved": Quantised(
        NEXT,
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
        [Modules(EXPERTS, layouts.awq(64, torch.float32)), Modules(ALL, layouts.awq(64))],
        {wide("INT4 in groups of 64 with zero points")},
        ("--quantization", "awq_marlin"),
    ),
    "auto-round": Quantised(
        LLAMA,
        {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
        | {"packing_format": "auto_round:auto_gptq", "extra_config": {".*o_proj": {"bits": 16}}},
        [Modules("[^o]_proj$", layouts.gptq(32, True, 1))],
        {wide("INT4 in groups of 32")},
    ),
    "ct-int4-experts-beside-int8": Quantised(
        MOE,
        compressed_tensors(
            CT_INT8_DYNAMIC,
            ct_group(ct_side("int", 4, "group", group_size=32), targets=[r"re:.*\.experts\."]),
        ),
        [
            Modules(EXPERTS, layouts.packed_int4(32, True)),
            Modules(ALL, eight_bits(True, (-1, 1)), INT8_TOKENS),
        ],
        {wide("INT4 in groups of 32"), INT8_DYNAMIC},
    ),
    "ct-int4-asymmetric": Quantised(
        ODD,
        compressed_tensors(ct_group(ct_side("int", 4, "group", group_size=128, symmetric=False))),
        [Modules(ALL, layouts.packed_int4(128, False))],
        {wide("INT4 in groups of 128 with zero points")},
    ),
    "modelopt-mixed-head": Quantised(
        MOE,
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.layers.1.self_attn": {"quant_algo": "FP8"},
                "model.layers.0.linear_attn.in_proj_qkv": {"quant_algo": "FP8"},
                "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
            },
        },
        [
            Modules(MIXERS, eight_bits(False, ()), Static(False)),
            Modules(WIDE + "|lm_head", layouts.nvfp4(modelopt=True)),
        ],
        {FP8_STATIC, wide("NVFP4")},
        ("--quantization", "modelopt_fp4"),
    ),
    "ct-nvfp4": Quantised(
        ODD,
        compressed_tensors(ct_group(CT_NVFP4, CT_NVFP4 | {"dynamic": "local"})),
        [Modules(ALL, layouts.nvfp4(modelopt=False))],
        {wide("NVFP4")},
    ),
    "quark-mxfp4": Quantised(
        MOE,
        quark(QUARK_MXFP4, QUARK_MXFP4 | {"is_dynamic": True}),
        [Modules(ALL, layouts.mxfp4("weight"))],
        {wide("MXFP4")},
    ),
    "ct-mxfp4": Quantised(
        ODD,
        compressed_tensors(ct_group(ct_side("float", 4, "group", group_size=32))),
        [Modules(ALL, layouts.mxfp4("weight_packed"))],
        {wide("MXFP4")},
    ),
    "fp8-at-load-stacked": Quantised(
        STACKED,
        None,
        [Modules(WIDE, layouts.plain, FP8_TOKENS, at_load=FP8_TOKENS)],
        {FP8_DYNAMIC},
        ("--quantization", "fp8"),
    ),
    "int8-at-load-wide-activations": Quantised(
        ODD,
        None,
        [Modules(WIDE, layouts.plain, at_load=INT8_TOKENS)],
        {wide("INT8 per channel")},
        ("--quantization", "int8", "--activation-dtype", "bfloat16"),
    ),
    "requantised-blocks": Quantised(
        NEXT,
        fp8.DECLARATION,
        [Modules(WIDE, layouts.fp8_blocks("weight_scale_inv"), INT8_TOKENS, at_load=INT8_TOKENS)],
        {INT8_DYNAMIC},
        ("--quantization", "int8", "--requantize"),
    ),
    "blocks-wide-activations": Quantised(
        ODD,
        fp8.DECLARATION,
        [Modules(WIDE, layouts.fp8_blocks("weight_scale_inv"))],
        {wide("FP8 128x128")},
        ("--activation-dtype", "bfloat16"),
    ),
    "quark-e5m2-channel": Quantised(
        MOE,
        quark_dynamic("fp8_e5m2"),
        [Modules(ALL, layouts.in_e5m2(eight_bits(False, (-1,))))],
        {wide("FP8 per channel in E5M2")},
    ),
    "e5m2-tensor": Quantised(
        ODD,
        {"quant_method": "fp8", "fmt": "e5m2"},
        [Modules(ALL, layouts.in_e5m2(eight_bits(False, ())), FP8_TOKENS)],
        {"FP8 per channel in E5M2, FP8 activations per token"},
    ),
    "e5m2-blocks": Quantised(
        MOE,
        fp8.DECLARATION | {"fmt": "e5m2"},
        [
            Modules(
                WIDE, layouts.in_e5m2(layouts.fp8_blocks("weight_scale_inv")), fp8.round_activations
            )
        ],
        {"FP8 128x128 in E5M2, FP8 activations in groups of 128"},
    ),
    "e5m2-requantised": Quantised(
        ODD,
        {"quant_method": "fp8", "fmt": "e5m2"},
        [Modules(WIDE, layouts.in_e5m2(eight_bits(False, ())), INT8_TOKENS, at_load=INT8_TOKENS)],
        {INT8_DYNAMIC},
        ("--quantization", "int8", "--requantize"),
    ),
}


def runs_on(name: str, device: str) -> bool:
    """Only xpu multiplies E5M2, and it has no four-bit formats."""
    lacking = {"xpu": "INT4|FP4", "reference": "^$"}.get(device, "E5M2")
    return not any(re.search(lacking, format) for format in CASES[name].formats)
