"""Each layout against the references: transformers, DeepSeek's results, and the PyTorch judge.

The prefix cache and speculation are on. test_parallel_bits.py shows that they change no bit.
"""

import functools
import re

import pytest
import torch
from deepseek import golden, yardstick
from deepseek.serving import FP32, UNROUNDED, ask, ids, overriding
from deepseek.shapes import choosing_nothing
from deepseek.weights import Checkpoint
from parity import checkpoints, quantised, quantised_cases
from parity.cases import CASES
from parity.drafters_cases import changed
from parity.yardstick import assert_parity, compare
from ranks import UnderMpi, layout
from speculating import drafted, speculate

pytestmark = pytest.mark.usefixtures("one_thread")

# The longest prompt takes several steps, some of them beside other sequences' decoding.
PROMPTS = [ids(length, length) for length in (1, 65, 300)]
LIMITS = ("--max-num-seqs", 4, "--max-num-batched-tokens", 192, "--max-model-len", 512)
NGRAM = ("--skip-tokenizer-init", *speculate("ngram", 2, prompt_lookup_min=1))

FOUR_WAYS = {"num_key_value_heads": 1, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
MODELS = CASES | {
    "hybrid-4": changed(CASES["qwen3.5-moe-text"], **FOUR_WAYS),
    "hybrid-4-fp8": changed(CASES["qwen3-next-fp8"], **FOUR_WAYS),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("model")
        return folder, checkpoints.write(MODELS[name], folder)

    return write


def check_qwen(plait, written, name, *flags):
    folder, model = written(name)
    with plait.serve(folder, *LIMITS, *NGRAM, *flags) as server:
        answers = ask(server, PROMPTS, 24)
        assert drafted(server) > 0
    assert_parity(compare(model, answers, MODELS[name].fp8))


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *(("hybrid-4", ranks) for ranks in ("TP2", "TP4", "EP2", "PP2", "DP2", "TP2-PP2")),
        *(("hybrid-4", ranks) for ranks in ("TP2-DCP2", "TP4-DCP4", "TP4-DCP2-V16")),
        ("hybrid-4-fp8", "TP4"),  # Its experts, and the shared one, are too narrow to split.
        ("llama-f16-tied-bias-llama3", "TP3"),
        ("qwen2-f32-sharded-yarn", "TP4-DCP2"),
        ("qwen3-fp8-partial-blocks", "TP2"),
        ("qwen3-moe-one-dense-layer", "EP2-PP3"),
        ("qwen3-moe-fp8-stacked", "PP2"),
        ("qwen3-next", "TP2"),
        ("qwen3.5-tied-vision", "TP2"),
        ("qwen3.5-moe-stacked-vision", "TP2"),
    ],
)
def test_qwen(plait, written, name, ranks):
    check_qwen(plait, written, name, *layout(plait, ranks))


def test_mpirun(plait, written):
    launcher = UnderMpi(plait.binary, "cpu", 4)
    folder, _ = written("hybrid-4")
    flags = (*LIMITS, *NGRAM, *layout(launcher, "TP2-DCP2-PP2"))
    with launcher.serve(folder, *flags, exit_status=1) as server:  # That of an interrupted mpirun.
        answers = ask(server, PROMPTS, 24)
    with plait.serve(folder, *flags, "--device", "cpu") as server:
        assert ask(server, PROMPTS, 24) == answers
    assert_parity(compare(written("hybrid-4")[1], answers))


def test_a_job_under_mpirun_ends_in_order(plait, written):
    """mpirun's status is 0 only if every rank has finalised MPI."""
    flags = (*LIMITS, "--workload", "2:70:6", "-tp", 2)
    result = UnderMpi(plait.binary, "cpu", 2).run("bench", written("hybrid-4")[0], *flags)
    assert result.returncode == 0, result.stderr
    assert "Decode" in result.stdout


@pytest.mark.parametrize("name", quantised_cases.CASES)
def test_every_format_splits(plait, tmp_path, name):
    if not quantised_cases.runs_on(name, plait.device):
        pytest.skip(f"--device {plait.device} lacks the format")
    case = quantised_cases.CASES[name]
    model, roundings = quantised.write(case, tmp_path)
    with plait.serve(tmp_path, *LIMITS, *NGRAM, *case.flags, *layout(plait, "TP2")) as server:
        answers = ask(server, PROMPTS[1:], 24)
    assert_parity(compare(model, answers, roundings=roundings))


DEEPSEEK = ["TP2", "EP2", "PP2", "DP2", "TP2-PP2", "TP2-DCP2", "TP2-DCP2-V4", "PP4"]


@golden.needed
@pytest.mark.parametrize("ranks", DEEPSEEK)
def test_deepseek_fixture_in_fp32(plait, ranks):
    if plait.device == "cuda":
        pytest.skip("runs on the reference back end")
    expected = golden.expected()
    sequences = [expected[f"{prompt}.input_ids"].tolist() for prompt in golden.PROMPTS]
    generated = len(expected["p0.greedy"])
    flags = (*FP32, *UNROUNDED, *speculate("dspark", 2), *layout(plait, ranks))
    with plait.serve(golden.FOLDER, *LIMITS, *flags) as server:
        answers = ask(server, [tokens[:-generated] for tokens in sequences], generated, 0)
    assert [answer.tokens for answer in answers] == sequences
    for prompt, answer in zip(golden.PROMPTS, answers, strict=True):
        found = yardstick.errors(answer, expected[f"{prompt}.logits"].log_softmax(-1)[:-1])
        assert torch.cat(found).max() <= golden.FP32_ERROR


@pytest.mark.parametrize("ranks", ["TP4", "TP4-DCP4", "EP4-DCP2-PP2"])
def test_deepseek_on_four_ranks_in_fp32(plait, deepseek_model, ranks):
    if plait.device == "cuda":
        pytest.skip("runs on the reference back end")
    folder = deepseek_model("four-ways")
    flags = (*FP32, *UNROUNDED, *speculate("dspark", 2), *layout(plait, ranks))
    with plait.serve(folder, *LIMITS, *flags) as server:
        answers = ask(server, [PROMPTS[0], PROMPTS[2][:200]], 16)
    error = yardstick.largest_errors(Checkpoint(folder), answers, rounded=False).max()
    assert error <= golden.FP32_ERROR


@pytest.mark.parametrize("ranks", ["TP2", "EP2", "PP2", "TP2-DCP2", "TP4-DCP4"])
@pytest.mark.parametrize("choosing", [False, True], ids=["dense-unrounded", "sparse-rounded"])
def test_deepseek_in_bf16(plait, deepseek_model, ranks, choosing):
    judge = Checkpoint(deepseek_model("four-ways"))
    changes = {} if choosing else choosing_nothing(judge.settings)
    flags = (*overriding(**changes), *(() if choosing else UNROUNDED), *layout(plait, ranks))
    with plait.serve(judge.folder, *LIMITS, *speculate("dspark", 2), *flags) as server:
        answers = ask(server, [PROMPTS[0], PROMPTS[2][:200]], 24)
    quantiles = {"median": 0.5} | ({} if choosing else {"99th percentile": 0.99})
    assert_parity(yardstick.compare(judge.changed(**changes), answers, choosing, quantiles))


def test_the_profile_shows_each_ranks_exchanges(plait, written):
    flags = ("--workload", "2:70:6", "--profile", *layout(plait, "TP2-DCP2-PP2"))
    result = plait.run("bench", written("hybrid-4")[0], *LIMITS, *flags)
    assert result.returncode == 0, result.stderr
    table = result.stdout.partition("Decode by rank")[2]
    assert re.search(r"kernels +all-reduce +gather +combine +hand-over", table)
    rows = [[float(x) for x in row.split()] for row in re.findall(r"^ +\d[\d. ]+$", table, re.M)]
    assert [row[0] for row in rows] == [0, 1, 2, 3]
    assert all(seconds > 0 for seconds in rows[3][1:]), "the last stage has the attention layer"
