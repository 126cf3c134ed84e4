"""Random checkpoints of every family, through the server, against transformers."""

import shutil

import pytest
import torch
from parity import checkpoints
from parity.cases import CASES, FULL_WIDTH
from parity.faults import FAULTS
from parity.yardstick import Answer, assert_parity, compare, request_fields

PROMPT_LENGTHS = (1, 63, 64, 65, 700)
GENERATED = 32
# The longest prompt takes several steps, some of them beside other sequences' decoding.
FLAGS = ("--skip-tokenizer-init", "--max-num-seqs", 8, "--max-num-batched-tokens", 512)


def ask(plait, folder, case):
    generator = torch.Generator().manual_seed(1)
    prompts = [
        torch.randint(case.settings["vocab_size"], (length,), generator=generator).tolist()
        for length in PROMPT_LENGTHS
    ]
    request = {"prompt": prompts, "max_tokens": GENERATED, "temperature": 1, "seed": 1}
    with plait.serve(folder, *FLAGS) as server:
        choices = server.post("/v1/completions", request | request_fields())["choices"]
    assert [len(choice["token_ids"]) for choice in choices] == [GENERATED] * len(prompts)
    return [Answer.from_choice(*pair) for pair in zip(choices, prompts, strict=True)]


@pytest.mark.parametrize("name", CASES)
def test_logprobs_match_transformers(plait, tmp_path, name):
    case = CASES[name]
    model = checkpoints.write(case, tmp_path)
    assert_parity(compare(model, ask(plait, tmp_path, case), case.fp8))


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_breaks_the_rule(plait, tmp_path, name):
    case = CASES[FAULTS[name].case]
    model = checkpoints.write(case, tmp_path)
    FAULTS[name].plant(tmp_path)
    median, tail, *_ = compare(model, ask(plait, tmp_path, case), case.fp8)
    print(median, tail, sep="\n")
    assert not (median.holds and tail.holds)


def test_eight_full_width_layers(plait, tmp_path):
    if plait.device != "cuda" or not torch.cuda.is_available():
        pytest.skip("needs --device cuda, and PyTorch with CUDA on a GPU of 80 GB")
    try:
        model = checkpoints.write(FULL_WIDTH, tmp_path, "cuda")
        torch.cuda.empty_cache()
        answers = ask(plait, tmp_path, FULL_WIDTH)
    finally:
        shutil.rmtree(tmp_path)  # pytest would keep its 9 GB.
    assert_parity(compare(model, answers, fp8_products=True))
