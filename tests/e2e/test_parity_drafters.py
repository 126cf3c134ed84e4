"""Every drafter's logits and draws, round by round, against PyTorch.

A wrong drafter changes no output, so nothing that a client sees can stand in for this.
"""

import copy
import functools
import random

import pytest
import torch
from parity import drafters_checkpoints
from parity.drafters_cases import PAIRS
from parity.drafters_faults import FAULTS
from parity.drafters_probe import probe
from parity.drafters_yardstick import Judge
from parity.yardstick import assert_parity

SHARED_TOKENS = 128
CHUNK = 72
SEED = 1


def prompts(vocabulary):
    """Several chunks; two tokens; and one that parts from the first at a page's end."""
    long = random.Random(SEED).choices(range(1, vocabulary), k=170)
    tail = [(token + 1) % vocabulary for token in long[SHARED_TOKENS:][:3]]
    return [long, long[-2:], long[:SHARED_TOKENS] + tail]


@pytest.fixture(scope="module")
def drafted(plait, tmp_path_factory):
    """`drafted(name)` gives that pair's drafter in PyTorch, the probe's request and its Judge."""

    @functools.cache
    def run(name):
        pair, folder = PAIRS[name], tmp_path_factory.mktemp("pair")
        target, drafter, config = drafters_checkpoints.write(pair, folder)
        request = {
            "folder": folder / "target",
            "speculative_config": config,
            "prompts": prompts(pair.target.settings["vocab_size"]),
            "max_tokens": pair.generated,
            "temperature": pair.temperature,
            "seed": SEED,
            "max_num_batched_tokens": CHUNK,
        }
        judge = Judge(target, probe(plait, request), pair.temperature, pair.target.fp8)
        return drafter, request, judge

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More only wait for each other at these sizes.
    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", PAIRS)
def test_drafts_match_pytorch(drafted, name):
    pair = PAIRS[name]
    drafter, _, judge = drafted(name)
    assert_parity(judge.compare(drafter))

    assert [run.cached_tokens for run in judge.runs] == [0, 0, SHARED_TOKENS]
    counts = set()
    for run in judge.runs:
        assert len(run.tokens) == run.prompt_length + pair.generated
        assert run.anchors[0] == run.prompt_length
        # With two steps in flight, one of the last may have no room for drafts.
        early = run.anchors[:-1] < len(run.tokens) - 2 * (pair.drafts + 1)
        skipped = run.anchors.diff() - (run.accepted[:-1] + 1)
        assert early.any() and not skipped[early].any() and skipped.min() == 0
        counts |= set(run.accepted[:-1].tolist())  # Those that a later round had to build on.
    if pair.temperature > 0:
        assert counts > {0, pair.drafts}, "rounds must accept none, some and all"


@pytest.mark.parametrize(
    "name",
    [
        "mtp-moe-fp8",
        "eagle3-default-layers",
        "dflash-sliding-then-full",
        "dflash2",
        "draft-model-hybrid",
    ],
)
def test_neither_chunks_nor_hits_change_a_bit_of_a_draft(plait, drafted, name):
    """One wrong row at a seam, among a hundred right ones, can stay within the yardstick."""
    _, request, judge = drafted(name)
    reordered = {"prompts": request["prompts"][::-1], "max_num_batched_tokens": 256}
    runs = probe(plait, request | reordered)[::-1]
    assert [run.cached_tokens for run in runs] == [SHARED_TOKENS, 0, 0]
    for run, expected in zip(runs, judge.runs, strict=True):
        assert torch.equal(run.logits, expected.logits)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_breaks_the_rule(drafted, name):
    drafter, _, judge = drafted(FAULTS[name].pair)
    mistaken = copy.deepcopy(drafter)
    FAULTS[name].plant(mistaken)
    figures = judge.compare(mistaken)
    print(*figures, sep="\n")
    assert not all(figure.holds for figure in figures)
