"""Choosing --device xpu, and what it refuses. scripts/test_xpu.sh runs the other files on it."""

import shutil
from pathlib import Path

import pytest
import tiny
from deepseek.serving import PLAIN, TEXT, ids
from launcher import Launcher
from parity import checkpoints
from parity.cases import CASES
from ranks import layout
from speculating import accepted, drafted, speculate

MODULE = "libplait_xpu.so"
# So that the tests say the same on a machine that has a GPU.
ONLY_THE_CPU = {"ONEAPI_DEVICE_SELECTOR": "opencl:cpu", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def xpu(plait):
    if not plait.binary.with_name(MODULE).exists():
        pytest.skip("needs a build with --xpu")
    return Launcher(plait.binary, "xpu")


def test_a_module_that_is_missing_or_broken(plait, tiny_model, tmp_path):
    moved = Launcher(Path(shutil.copy(plait.binary, tmp_path)), "xpu")
    said = moved.refusal(tiny_model, *tiny.FLAGS)
    assert f"there is no {tmp_path / MODULE}; build it with ./run --xpu build" in said
    (tmp_path / MODULE).write_text("no library")
    said = moved.refusal(tiny_model, *tiny.FLAGS)
    assert "cannot be loaded" in said and "./run --xpu build installs the SYCL runtime" in said


def test_no_device(xpu, tiny_model):
    said = xpu.refusal(tiny_model, *tiny.FLAGS, env={"ONEAPI_DEVICE_SELECTOR": "!*:*"})
    assert "SYCL finds no device; install Intel's compute runtime" in said


def test_the_cpu_device_is_taken_only_on_request(xpu, tiny_model):
    with xpu.serve(tiny_model, *tiny.FLAGS, "--device", "auto", env=ONLY_THE_CPU) as server:
        assert "(cpu)" in server.log() and "For an Intel GPU: " in server.log()
    with xpu.serve(tiny_model, *tiny.FLAGS, env=ONLY_THE_CPU) as server:
        assert "(xpu)" in server.log() and "Using SYCL's CPU device" in server.log()
        assert "graphs for" in server.log()


def test_refusals(xpu, tiny_model, deepseek_model):
    said = xpu.refusal(deepseek_model("four-ways"), "--skip-tokenizer-init")
    assert "DeepseekV41ForCausalLM does not run on --device xpu" in said
    said = xpu.refusal(tiny_model, *tiny.FLAGS, "-tp", 2, "-dcp", 2)
    assert "--decode-context-parallel-size does not run on --device xpu" in said
    said = xpu.refusal(tiny_model, *tiny.FLAGS, "-pp", 2, "--nnodes", 2)
    assert "--nnodes splits a model only among GPUs of NVIDIA's" in said


def test_two_stages_with_ngram_drafts_have_the_bits_of_one_without(xpu, tmp_path):
    checkpoints.write(CASES["qwen3.5-moe-text"], tmp_path)
    # Few tokens are allowed, so that the history repeats and some drafts are right.
    request = {"prompt": [ids(length, length) for length in (5, 64, 150)], "max_tokens": 60}
    request |= {"seed": 1, "logprobs": 2, "return_token_ids": True, "ignore_eos": True}
    request |= {"logit_bias": {"10": 50, "11": 50}}
    flags = ("--skip-tokenizer-init", "--max-num-seqs", 4, "--max-model-len", 256)
    with xpu.serve(tmp_path, *flags, PLAIN, "--enforce-eager") as server:
        expected = server.post(TEXT, request)["choices"]
    with xpu.serve(tmp_path, *flags, *speculate("ngram", 3), *layout(xpu, "PP2")) as server:
        assert server.post(TEXT, request)["choices"] == expected
        assert 0 < accepted(server) < drafted(server)


def test_a_real_model_chats(xpu, real_model):
    flags = ("--temperature", 0, "--max-tokens", 12, "--max-num-seqs", 1)
    result = xpu.run("chat", real_model, *flags, stdin="What is the capital of France?\n")
    assert result.returncode == 0, result.stderr
    assert "(xpu)" in result.stderr and "Paris" in result.stdout
