"""DSpark's logits inside an engine, round by round, against the judge.

A wrong drafter changes no output, so nothing that a client sees can stand in for this.
"""

import functools
import json
import shutil

import pytest
import torch
from deepseek import drafter
from deepseek.serving import ids
from deepseek.shapes import choosing_nothing
from deepseek.weights import Checkpoint, Precision, Scope
from parity.drafters_probe import Run, probe
from parity.yardstick import Figure, assert_parity

pytestmark = pytest.mark.usefixtures("one_thread")

# The second prompt is shorter than any window, and the third finds the first's snapshot.
PROMPTS = [ids("long", 260), ids("short", 2), ids("long", 260)[:256] + ids("tail", 3)]


@pytest.fixture(scope="module")
def drafted(plait, deepseek_model, tmp_path_factory):
    """`drafted(shape, drafts, rounded)` gives a checkpoint that chooses nothing, a job and runs."""

    @functools.cache
    def run(shape, drafts, rounded):
        folder = shutil.copytree(deepseek_model(shape), tmp_path_factory.mktemp("dense") / "model")
        config = json.loads((folder / "config.json").read_text())
        settings = config["text_config"]
        settings |= choosing_nothing(settings)
        settings["dspark_num_experts_per_tok"] = settings["dspark_n_routed_experts"]
        (folder / "config.json").write_text(json.dumps(config))
        job = {
            "folder": folder,
            "speculative_config": {"method": "dspark", "num_speculative_tokens": drafts},
            "prompts": PROMPTS,
            "max_tokens": 40,
            "temperature": 6,
            "seed": 1,
            "max_num_batched_tokens": 72,
        } | ({} if rounded else {"kv_cache_dtype": "bfloat16"})
        return Checkpoint(folder), job, probe(plait, job)

    return run


def judged(checkpoint: Checkpoint, run: Run, precision: Precision):
    top = Scope(checkpoint, precision)
    hidden = drafter.forward(top, run.tokens, run.anchors)[:, : run.drafts.shape[1]]
    logits = hidden @ top["head"].T
    return (logits + drafter.markov_term(top, run.tokens[run.anchors], run.drafts))[run.drafted]


def compare(checkpoint: Checkpoint, runs: list[Run], rounded: bool):
    figures = []
    for run in runs:
        exact, theirs = (
            judged(checkpoint, run, Precision(rounded=rounded, bf16=bf16)) for bf16 in (False, True)
        )
        errors = [(logits - exact).abs() for logits in (run.logits[run.drafted], theirs)]
        for name, share in (("median", 0.5), ("99th percentile", 0.99)):
            quantiles = (float(error.quantile(share)) for error in errors)
            figures.append(Figure(f"{name}, prompt of {run.prompt_length}", *quantiles))
    return figures


@pytest.mark.parametrize(
    ("shape", "drafts", "rounded"),
    [("window-5", 3, False), ("window-5", 3, True), ("one-head", 4, False)],
)
def test_drafts_match_the_judge(drafted, shape, drafts, rounded):
    """With fewer drafts than the block has rows, all its rows must still run."""
    checkpoint, _, runs = drafted(shape, drafts, rounded)
    assert_parity(compare(checkpoint, runs, rounded))
    assert [run.cached_tokens for run in runs] == [0, 0, 256]
    counts = {count for run in runs for count in run.accepted[:-1].tolist()}
    assert counts > {0, drafts}, "rounds must accept none, some and all"


@pytest.mark.parametrize(
    "fault", [{"dspark_noise_token_id": 8}, {"dspark_target_layer_ids": [1, 4]}], ids=str
)
def test_a_planted_fault_breaks_the_rule(drafted, fault):
    checkpoint, _, runs = drafted("window-5", 3, False)
    assert not all(
        figure.holds for figure in compare(checkpoint.changed(**fault), runs[1:2], False)
    )


def test_neither_chunks_nor_hits_change_a_bit_of_a_draft(plait, drafted):
    _, job, expected = drafted("window-5", 3, True)
    runs = probe(plait, job | {"prompts": PROMPTS[::-1], "max_num_batched_tokens": 512})[::-1]
    assert [run.cached_tokens for run in runs] == [256, 0, 0]
    for run, other in zip(runs, expected, strict=True):
        assert torch.equal(run.logits, other.logits)
