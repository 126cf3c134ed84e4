"""The server against the results of DeepSeek's own code, with the tolerances that come with them.

Errors are over the logprobs that a reply reports: each position's ten highest, and its token's.
"""

import pytest
import torch
from deepseek import golden
from deepseek.serving import DEVICES, FP32, PLAIN, UNROUNDED, ask, on, overriding
from deepseek.shapes import choosing_nothing
from deepseek.yardstick import errors

pytestmark = golden.needed


def logprobs(name):
    return golden.expected()[name].log_softmax(-1)


def prefill_errors(plait, prompts, name, *flags):
    """For each prompt, by position, when the whole sequence is given."""
    if "dense" in name:
        flags += overriding(**choosing_nothing(golden.checkpoint().settings))
    sequences = [golden.expected()[f"{prompt}.input_ids"].tolist() for prompt in prompts]
    with plait.serve(golden.FOLDER, PLAIN, *flags) as server:
        answers = ask(server, sequences, 1)
    pairs = zip(prompts, answers, strict=True)
    return [errors(answer, logprobs(f"{prompt}.{name}")) for prompt, answer in pairs]


def rms(values):
    return values.square().mean().sqrt()


def assert_within(error, allowed):
    print(f"error {error:.2g} of {allowed}")
    assert error <= allowed


def test_fp32_prefill_and_greedy_decoding(plait):
    expected = golden.expected()
    sequences = [expected[f"{prompt}.input_ids"].tolist() for prompt in golden.PROMPTS]
    generated = len(expected["p0.greedy"])
    with plait.serve(golden.FOLDER, PLAIN, *FP32, *UNROUNDED) as server:
        answers = ask(server, [tokens[:-generated] for tokens in sequences], generated, 0)
    assert [answer.tokens for answer in answers] == sequences
    for prompt, answer in zip(golden.PROMPTS, answers, strict=True):
        found = errors(answer, logprobs(f"{prompt}.logits")[:-1])
        assert_within(torch.cat(found).max(), golden.FP32_ERROR)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_when_nothing_is_chosen(plait, device):
    [found] = prefill_errors(plait, ["p0"], "logits_dense", *on(plait, device), *UNROUNDED)
    assert_within(rms(torch.cat(found)), 0.04)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_at_the_median_position(plait, device):
    """A choice that flips moves one position a lot."""
    for found in prefill_errors(plait, golden.PROMPTS, "logits", *on(plait, device), *UNROUNDED):
        assert_within(torch.stack([*map(rms, found)]).median(), 0.06)


@pytest.mark.parametrize("device", DEVICES)
def test_rounding_when_nothing_is_chosen(plait, device):
    [found] = prefill_errors(plait, ["p0"], "logits_dense_rounded", *on(plait, device))
    assert_within(rms(torch.cat(found)), 0.4)


@pytest.mark.parametrize("device", DEVICES)
def test_rounding_and_choices_have_no_gross_error(plait, device):
    """Right implementations differ by 0.4 to 0.7, and unrelated logits by 2.8."""
    for found in prefill_errors(plait, golden.PROMPTS, "logits_rounded", *on(plait, device)):
        assert_within(rms(torch.cat(found)), 1)
