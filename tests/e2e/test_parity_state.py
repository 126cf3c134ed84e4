"""An FP8 KV cache and 16-bit recurrent state, against transformers with the same rounding."""

import pytest
import torch
from parity import checkpoints
from parity.cases import CASES
from parity.state import round_cache, rounded_recurrent_state
from parity.yardstick import Answer, assert_parity, compare, request_fields
from safetensors.torch import load_file, save_file

DENSE = CASES["qwen3"]  # Two layers with two KV heads.
HYBRID = CASES["qwen3.5-text-yarn"]  # Layer 3 is attention.
FP8 = ("--kv-cache-dtype", "fp8")
FLAGS = ("--skip-tokenizer-init", "--max-num-seqs", 8, "--max-num-batched-tokens", 256)

# A floating-point format hardly minds its scale, so the small ones clip a good share of the values.
PER_HEAD = {0: ([0.002, 0.7], [0.05, 0.001]), 1: ([3.0, 0.003], [0.0015, 11.0])}
PER_LAYER = {0: (0.002, 0.05), 1: (3.0, 0.0015)}


def ask(plait, folder, *flags):
    """The answers, and the log."""
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(1000, (n,), generator=generator).tolist() for n in (1, 64, 65, 330)]
    request = {"prompt": prompts, "max_tokens": 32, "temperature": 1, "seed": 1}
    with plait.serve(folder, *FLAGS, *flags) as server:
        choices = server.post("/v1/completions", request | request_fields())["choices"]
        log = server.log()
    return [Answer.from_choice(*pair) for pair in zip(choices, prompts, strict=True)], log


def store_scales(folder, scales, names=("k_scale", "v_scale"), shape=(-1,), others=()):
    """Replaces those that the checkpoint has."""
    path = folder / "model.safetensors"
    tensors = {k: v.clone() for k, v in load_file(path).items() if not k.endswith("_scale")}
    for layer, pair in scales.items():
        for name, scale in [*zip(names, pair, strict=True), *((name, 0.5) for name in others)]:
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale).view(shape)
    save_file(tensors, path)


def test_an_fp8_cache_without_scales(plait, tmp_path):
    model = checkpoints.write(DENSE, tmp_path)
    answers, log = ask(plait, tmp_path, *FP8)
    assert "FP8 KV cache with scales of 1" in log
    # The rule tells this cache from a BF16 one, and the stored scales of the next test from none.
    assert not compare(model, answers)[0].holds
    round_cache(model, PER_HEAD)
    assert not compare(model, answers)[0].holds
    round_cache(model, {})
    assert_parity(compare(model, answers))


def test_a_scale_for_each_head(plait, tmp_path):
    model = checkpoints.write(DENSE, tmp_path)
    store_scales(tmp_path, PER_HEAD, shape=(-1, 1, 1))
    answers, log = ask(plait, tmp_path, "--kv-cache-dtype", "fp8_e4m3")
    assert "FP8 KV cache with stored scales\n" in log
    round_cache(model, PER_HEAD)
    assert_parity(compare(model, answers))


def test_the_scales_of_each_writer(plait, tmp_path):
    model = checkpoints.write(DENSE, tmp_path)
    store_scales(tmp_path, PER_LAYER, others=["q_scale"])
    expected, _ = ask(plait, tmp_path, *FP8)
    round_cache(model, PER_LAYER)
    assert_parity(compare(model, expected))

    store_scales(tmp_path, PER_LAYER, ("k_proj.k_scale", "v_proj.v_scale"), ())
    assert ask(plait, tmp_path, *FP8)[0] == expected
    quark = ("k_proj.output_scale", "v_proj.output_scale")
    store_scales(tmp_path, PER_LAYER, quark, (), ["q_proj.output_scale", "prob_output_scale"])
    assert ask(plait, tmp_path, *FP8)[0] == expected

    store_scales(tmp_path, {1: (0.002, 0.002)}, ("kv_scale", "kv_scale"))
    answers, log = ask(plait, tmp_path, *FP8)
    assert "stored scales in 1 of 2 layers, and 1 in the rest" in log
    store_scales(tmp_path, {0: (1.0, 1.0), 1: (0.002, 0.002)})
    assert ask(plait, tmp_path, *FP8)[0] == answers


def test_a_bf16_cache_passes_over_stored_scales(plait, tmp_path):
    checkpoints.write(DENSE, tmp_path)
    expected, log = ask(plait, tmp_path, "--kv-cache-dtype", "bfloat16")
    assert "KV cache" not in log
    store_scales(tmp_path, PER_LAYER, ("k_proj.output_scale", "v_scale"), others=["q_scale"])
    answers, log = ask(plait, tmp_path, "--kv-cache-dtype", "auto")
    assert "BF16 KV cache, so its stored FP8 scales are not used" in log
    assert answers == expected


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "BF16"), ("float16", "F16")])
def test_16_bit_recurrent_state(plait, tmp_path, dtype, name):
    model = checkpoints.write(HYBRID, tmp_path)
    flag = ("--mamba-ssm-cache-dtype", dtype)
    answers, log = ask(plait, tmp_path, *flag)
    assert f"; {name} recurrent state" in log
    assert answers != ask(plait, tmp_path, "--mamba-ssm-cache-dtype", "float32")[0]
    with rounded_recurrent_state(model, getattr(torch, dtype)):
        assert_parity(compare(model, answers))

        scales = {3: PER_HEAD[0]}
        store_scales(tmp_path, scales)
        answers, _ = ask(plait, tmp_path, *flag, *FP8)
        round_cache(model, scales)
        assert_parity(compare(model, answers))
    otherwise = ("--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--enforce-eager")
    assert ask(plait, tmp_path, *flag, *FP8, *otherwise)[0] == answers


def test_refusals(plait, tmp_path):
    checkpoints.write(DENSE, tmp_path)
    said = plait.refusal(tmp_path, "--kv-cache-dtype", "fp8_e5m2")
    kinds = "auto, bfloat16, fp8, fp8_e4m3, fp8_ds_mla"
    assert f'--kv-cache-dtype takes one of {kinds}, not "fp8_e5m2"' in said
    said = plait.refusal(tmp_path, "--mamba-ssm-cache-dtype", "fp8")
    assert "takes one of auto, float32, bfloat16, float16" in said
    store_scales(tmp_path, {1: (0.5, 0.0)})
    assert "layers.1.self_attn.v_scale holds 0" in plait.refusal(tmp_path, *FLAGS, *FP8)
    store_scales(tmp_path, {0: ([0.5] * 3, 0.5)})
    assert "layers.0.self_attn.k_scale has 3 scales" in plait.refusal(tmp_path, *FLAGS, *FP8)
