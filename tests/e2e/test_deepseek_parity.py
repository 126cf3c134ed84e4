"""Random checkpoints of DeepSeek-V4.1 in several shapes, through the server, against the judge."""

import shutil

import pytest
import torch
from deepseek import checkpoints, golden
from deepseek.serving import FAST_DEVICES, FP32, PLAIN, UNROUNDED, ask, ids, on, overriding
from deepseek.shapes import FULL_WIDTH, SHAPES, choosing_nothing
from deepseek.weights import Checkpoint
from deepseek.yardstick import compare, largest_errors
from parity.yardstick import assert_parity

pytestmark = pytest.mark.usefixtures("one_thread")

# The longest prompt takes several steps, some of them beside other sequences' decoding.
FLAGS = (PLAIN, "--max-num-seqs", 4, "--max-num-batched-tokens", 64)
PROMPTS = [ids(length, length) for length in (1, 30, 141)]
GENERATED = 24
# Where choices flip, the tail is made of a few such positions, and says nothing.
MEDIAN = {"median": 0.5}
MEDIAN_AND_TAIL = MEDIAN | {"99th percentile": 0.99}


def answers_of(plait, folder, *flags, prompts=PROMPTS):
    with plait.serve(folder, *FLAGS, *flags) as server:
        return ask(server, prompts, GENERATED)


@pytest.mark.parametrize("shape", SHAPES)
def test_fp32_without_rounding(plait, deepseek_model, shape):
    folder = deepseek_model(shape)
    answers = answers_of(plait, folder, *FP32, *UNROUNDED)
    error = largest_errors(Checkpoint(folder), answers, rounded=False).max()
    print(f"largest error {error:.1e}")
    assert error <= golden.FP32_ERROR


def test_fp32_with_rounding(plait, deepseek_model):
    """Leaving out any one step spoils most positions, and a rounding that flips only a few."""
    folder = deepseek_model("one-layer")
    answers = answers_of(plait, folder, *FP32)
    share = (largest_errors(Checkpoint(folder), answers, rounded=True) <= 1e-4).float().mean()
    print(f"{share:.0%} of positions agree")
    assert share >= 0.8


@pytest.mark.parametrize("device", FAST_DEVICES)
@pytest.mark.parametrize("rounded", [False, True], ids=["unrounded", "rounded"])
@pytest.mark.parametrize("choosing", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("shape", SHAPES)
def test_bf16(plait, deepseek_model, shape, choosing, rounded, device):
    folder = deepseek_model(shape)
    changes = {} if choosing else choosing_nothing(SHAPES[shape].settings)
    flags = (*on(plait, device), *overriding(**changes), *(() if rounded else UNROUNDED))
    answers = answers_of(plait, folder, *flags)
    judge = Checkpoint(folder).changed(**changes)
    assert_parity(compare(judge, answers, rounded, MEDIAN if choosing else MEDIAN_AND_TAIL))


@pytest.mark.parametrize(
    "fault",
    [
        {"sliding_window": 69},
        {"index_topk": 3},
        {"candidate_topk_blocks": 3},
        {"compress_rope_theta": 10000},
        {"hc_sinkhorn_iters": 1},
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_a_planted_fault_breaks_the_rule(plait, deepseek_model, fault):
    folder = deepseek_model("one-head")
    answers = answers_of(plait, folder, *UNROUNDED, *overriding(**fault), prompts=PROMPTS[-1:])
    figures = compare(Checkpoint(folder), answers, False, MEDIAN)
    print(*figures, sep="\n")
    assert not all(figure.holds for figure in figures)


@pytest.fixture(scope="module")
def full_width(plait, tmp_path_factory):
    if plait.device != "cuda" or not torch.cuda.is_available():
        pytest.skip("needs --device cuda, and PyTorch with CUDA")
    folder = checkpoints.write(FULL_WIDTH, tmp_path_factory.mktemp("full_width"))
    yield Checkpoint(folder, "cuda")
    shutil.rmtree(folder)  # pytest would keep its gigabyte.
    torch.cuda.empty_cache()


@pytest.mark.parametrize("device", ["cuda", "portable"])
@pytest.mark.parametrize("rounded", [False, True], ids=["unrounded", "rounded"])
def test_full_width_layers(plait, full_width, rounded, device):
    """The longest prompt has more records than are selected, at either ratio."""
    flags = (*on(plait, device), *(() if rounded else UNROUNDED))
    limits = ("--max-num-seqs", 8, "--max-num-batched-tokens", 1024)
    with plait.serve(full_width.folder, *flags, *limits) as server:
        answers = ask(server, [ids(length, length) for length in (1, 127, 1500)], 48)
    assert_parity(compare(full_width, answers, rounded, MEDIAN))
