"""Quantised checkpoints, through the server, against the same weights expanded in transformers."""

import re

import pytest
import torch
from parity import faults, quantised
from parity.quantised_cases import CASES, runs_on
from parity.yardstick import Answer, assert_parity, compare, request_fields

PROMPT_LENGTHS = (65, 700)
GENERATED = 32
FLAGS = ("--skip-tokenizer-init", "--max-num-seqs", 4, "--max-num-batched-tokens", 512)
WIDE_ACTIVATIONS = ("--activation-dtype", "bfloat16")


def ask(plait, folder, case, *flags):
    """The answers, and the log."""
    generator = torch.Generator().manual_seed(1)
    prompts = [
        torch.randint(case.case.settings["vocab_size"], (length,), generator=generator).tolist()
        for length in PROMPT_LENGTHS
    ]
    request = {"prompt": prompts, "max_tokens": GENERATED, "temperature": 1, "seed": 1}
    with plait.serve(folder, *FLAGS, *case.flags, *flags) as server:
        choices = server.post("/v1/completions", request | request_fields())["choices"]
        log = server.log()
    return [Answer.from_choice(*pair) for pair in zip(choices, prompts, strict=True)], log


def listed_formats(log):
    return set(re.findall(r"Format +(.*?): \S", log))


@pytest.mark.parametrize("name", CASES)
def test_logprobs_match_the_expanded_weights(plait, tmp_path, name):
    case = CASES[name]
    model, roundings = quantised.write(case, tmp_path)
    if not runs_on(name, plait.device):
        said = plait.refusal(tmp_path, *FLAGS, *case.flags)
        assert f"--device {plait.device} has no kernels" in said
        assert any(f"({format})" in said for format in case.formats)
        return
    answers, log = ask(plait, tmp_path, case)
    assert listed_formats(log) == case.formats | {"BF16"}
    assert ("Requantising" in log) == ("--requantize" in case.flags)
    assert ("Expanding" in log) == ("embedding" in name)
    assert_parity(compare(model, answers, roundings=roundings))

    if roundings:  # Their noise could hide a small fault in the weights.
        assert_parity(compare(model, ask(plait, tmp_path, case, *WIDE_ACTIVATIONS)[0]))

    answers, log = ask(plait, tmp_path, case, "--load-format", "dummy")
    assert listed_formats(log) == case.formats | {"BF16"}
    # Random weights that died or blew up would leave the tokens all alike, or some impossible.
    logprobs = torch.tensor([v for row in answers[0].logprobs for v in row.values()])
    assert logprobs.isfinite().all() and logprobs.std() > 0.1


# Each is what a loader would compute if it misread one module's tensor.
MISREADINGS = {
    "gptq-asymmetric-short-group": ("mlp.down_proj.qzeros", lambda words: words + 0x11111111),
    "ct-int8-asymmetric-static": ("self_attn.o_proj.weight_scale", lambda scales: scales.flip(0)),
    "ct-nvfp4": ("mlp.up_proj.weight_global_scale", lambda scale: 1.2 * scale),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_a_misread_tensor_breaks_the_rule(plait, tmp_path, name):
    if not runs_on(name, plait.device):
        pytest.skip(f"--device {plait.device} lacks the format")
    model, _ = quantised.write(CASES[name], tmp_path)
    tensor, change = MISREADINGS[name]
    faults.rewrite(name, f"model.layers.1.{tensor}", change).plant(tmp_path)
    answers, _ = ask(plait, tmp_path, CASES[name], *WIDE_ACTIVATIONS)
    median, tail, *_ = compare(model, answers)
    print(median, tail, sep="\n")
    assert not (median.holds and tail.holds)
