"""`plait trace diff`, `replay` and `experts`, and `plait check`."""

import collections
import functools
import json
import math
import random
import re

import pytest
from deepseek.serving import PLAIN, UNCACHED
from ranks import count, layout
from speculating import speculate
from tracing import COMMON, REQUESTS, altered, ids, read, record, tool

ALONE = (PLAIN, UNCACHED, "--enforce-eager")
CROWDED = ("--max-num-batched-tokens", 64)


@pytest.fixture(scope="module")
def models(hybrid, deepseek_model):
    return {
        "hybrid": (hybrid, speculate("mtp")),
        "deepseek": (deepseek_model("four-ways"), speculate("dspark")),
    }


@pytest.fixture(scope="module")
def traces(plait, models, tmp_path_factory):
    """`traces(model, ranks, crowded)` is a trace of REQUESTS."""

    @functools.cache
    def make(model="hybrid", ranks="TP1", crowded=False):
        path = tmp_path_factory.mktemp("trace") / "trace.jsonl"
        folder, drafts = models[model]
        flags = (*CROWDED, *drafts) if crowded else ALONE
        record(plait, folder, path, *flags, *layout(plait, ranks), together=crowded)
        return path

    return make


def assert_equal(result, requests=5):
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.match(rf"Equal: \d{{4,}} values of {requests} requests", result.stdout)


def difference(plait, *arguments):
    result = tool(plait, "diff", *arguments)
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stdout


def trouble(plait, *arguments):
    result = tool(plait, *arguments)
    assert result.returncode == 2, result.stdout + result.stderr
    return result.stderr


@pytest.mark.parametrize("model", ["hybrid", "deepseek"])
@pytest.mark.parametrize(
    ("ranks", "like"), [("TP1", "TP1"), ("PP2", "TP1"), ("DP2", "TP1"), ("TP2", "TP2")]
)
def test_batching_changes_nothing_and_steps_replay(plait, traces, model, ranks, like):
    crowded = traces(model, ranks, True)
    assert_equal(tool(plait, "diff", traces(model, like), crowded))
    sharing = (
        ("--ranks-per-gpu", count(ranks))
        if plait.device in ("cuda", "xpu") and count(ranks) > 1
        else ()
    )
    assert_equal(tool(plait, "replay", crowded, "--device", plait.device, *sharing))


def test_a_changed_weight_is_named(plait, hybrid, traces, tmp_path):
    """One expert's, so that only the tokens which reach it can tell."""
    chosen = next(op for op in read(traces(), "op") if op["layer"] == 1 and "experts" in op)[
        "experts"
    ]
    position, expert = max(
        (next(p for p, ids in enumerate(chosen) if e in ids), e) for e in range(8)
    )
    assert position > 0
    folder = altered(
        hybrid, tmp_path / "model", "1.mlp.experts.down_proj", lambda w: w[expert].mul_(1.5)
    )
    record(plait, folder, tmp_path / "b", *ALONE)
    said = difference(plait, traces(), tmp_path / "b")
    assert f'Request "first" first differs at position {position}, layer 1, op moe\n' in said
    assert len(set(re.findall(r"hash (\w{16})", said))) == 2
    replayed = tool(plait, "replay", traces(), folder, "--device", plait.device)
    assert (replayed.returncode, replayed.stdout.split("\n")[0]) == (1, said.split("\n")[0])


def test_one_wrong_rank_is_named(plait, hybrid, traces, tmp_path):
    folder = altered(
        hybrid, tmp_path / "model", "1.self_attn.o_proj.weight", lambda w: w[:, -64:].mul_(-4)
    )
    record(plait, folder, tmp_path / "b", *ALONE, *layout(plait, "TP2"))
    said = difference(plait, traces("hybrid", "TP2"), tmp_path / "b")
    assert "position 0, layer 1, op linear\n" in said
    assert "B  step 0, rank 1," in said
    assert "layer 1, op all_reduce" in difference(
        plait, traces(), tmp_path / "b", "--tolerance", 0.1
    )


def test_a_tolerance_compares_across_layouts_and_devices(plait, traces, tmp_path):
    split = traces("hybrid", "TP2")
    assert "--tolerance" in difference(plait, traces(), split)
    assert_equal(tool(plait, "diff", traces(), split, "--tolerance", 0.1))
    difference(plait, traces(), split, "--tolerance", 1e-5)

    crowded, again = traces(crowded=True), tmp_path / "again"
    elsewhere = ("replay", crowded, "--device", "reference", "--trace", again)
    assert tool(plait, *elsewhere).returncode == 1
    assert_equal(tool(plait, *elsewhere, "--tolerance", 0.1))

    def rows(path):
        return [
            [(m["position"], m["tokens"]) for m in step["requests"]] for step in read(path, "step")
        ]

    assert rows(again) == rows(crowded)


def test_near_ties_are_excused_and_a_fault_behind_them_is_not(plait, models, traces, tmp_path):
    ranks = "TP2-DCP2"
    result = tool(plait, "diff", traces("deepseek"), traces("deepseek", ranks), "--tolerance", 0.25)
    assert_equal(result)
    assert "follow a different choice" in result.stdout
    folder = altered(
        models["deepseek"][0], tmp_path / "model", "layers.2.ffn_norm.weight", lambda w: w.mul_(4)
    )
    record(plait, folder, tmp_path / "b", *ALONE, *layout(plait, ranks))
    assert "layer 3, op mix_streams" in difference(
        plait, traces("deepseek"), tmp_path / "b", "--tolerance", 0.25
    )


def test_a_tolerance_sees_values_that_are_only_reordered(plait, hybrid, traces, tmp_path):
    name = "0.linear_attn.in_proj_z.weight"
    record(
        plait,
        altered(hybrid, tmp_path / "model", name, lambda w: w.copy_(w.flip(0))),
        tmp_path / "b",
        *ALONE,
    )
    assert "layer 0, op norm_linear" in difference(
        plait, traces(), tmp_path / "b", "--tolerance", 0.1
    )


def test_a_replay_takes_the_recorded_tokens_whatever_it_draws(plait, hybrid, traces, tmp_path):
    folder = altered(hybrid, tmp_path / "model", "lm_head.weight", lambda w: w.neg_())
    crowded, again = traces(crowded=True), tmp_path / "again"
    result = tool(plait, "replay", crowded, folder, "--device", plait.device, "--trace", again)
    assert "layer head, op norm_linear" in result.stdout

    def hashes(path):
        return [
            op["hash"]
            for op in read(path, "op")
            if op["layer"] != "head" and op["phase"] != "draft"
        ]

    assert hashes(again) == hashes(crowded)


def test_requests_pair_by_label_and_else_by_prompt(plait, hybrid, traces, tmp_path):
    changed = REQUESTS[0] | {"prompt": [*REQUESTS[0]["prompt"][:100], 301, 302]}
    record(plait, hybrid, tmp_path / "b", requests=[REQUESTS[3] | {"request_id": "new"}, changed])
    said = difference(plait, traces(), tmp_path / "b")
    assert "position 100, layer embedding, op embed" in said
    assert "1 of 2 requests differ" in said
    record(plait, hybrid, tmp_path / "c", requests=[REQUESTS[2] | {"seed": 2}])
    assert "layer head, op sample" in difference(plait, traces(), tmp_path / "c")
    record(plait, hybrid, tmp_path / "d", requests=[COMMON | {"prompt": ids("other", 9)}])
    assert "nothing in common" in trouble(plait, "diff", traces(), tmp_path / "d")


def test_files_that_are_cut_damaged_or_of_another_kind(plait, traces, tmp_path):
    path = tmp_path / "b"
    header, *lines = traces().read_text().splitlines(keepends=True)
    path.write_text(header + "".join(lines)[:-30])
    result = tool(plait, "diff", traces(), path)
    assert_equal(result)
    assert "cut short" in result.stderr

    def with_header(**keys):
        path.write_text(json.dumps(json.loads(header) | keys) + "\n" + "".join(lines))
        return path

    assert "version 2" in trouble(plait, "diff", traces(), with_header(version=2))
    assert "differ in shape" in trouble(plait, "diff", traces(), with_header(shape={"layers": 3}))
    assert "differ in architecture" in trouble(plait, "diff", traces(), traces("deepseek"))
    assert "damaged" in trouble(plait, "replay", with_header(arguments=[f"--trace={tmp_path}/x"]))
    path.write_text(header + lines[0][:20] + "\n" + "".join(lines))
    assert "Line 2 of" in trouble(plait, "experts", path)
    path.write_text("")
    assert "--trace FILE" in trouble(plait, "diff", path, path)
    assert "No such file" in trouble(plait, "experts", tmp_path / "none")
    assert "overwrite" in trouble(plait, "replay", traces(), "--trace", traces())
    assert "layout" in trouble(plait, "replay", traces(), "-pp", 2, "--device", "cpu")


@pytest.mark.parametrize("seed", range(3))
def test_no_number_in_a_step_can_crash_a_replay(plait, traces, tmp_path, seed):
    chance = random.Random(seed)
    model = "deepseek" if seed == 0 else "hybrid"
    lines = traces(model, "TP1", True).read_text().splitlines(keepends=True)
    lines = [line for line in lines if '"type":"op"' not in line][:16]
    statuses = set()
    for _ in range(25):
        at = chance.randrange(len(lines))
        text = lines[at]
        number = chance.choice(list(re.finditer(r'(?<=[a-z]":)\d+|(?<=[a-z]":\[)\d+', text)))
        wrong = chance.choice([-1, 0, 1, 3, 64, 65, 383, 10**6, 2**31, 2**63])
        changed = f"{text[: number.start()]}{wrong}{text[number.end() :]}"
        (tmp_path / "b").write_text("".join([*lines[:at], changed, *lines[at + 1 :]]))
        result = tool(plait, "replay", tmp_path / "b", "--device", "cpu")
        assert result.returncode in (0, 1, 2), (changed, result.stderr)
        statuses.add(result.returncode)
    assert 2 in statuses


@pytest.mark.parametrize(("ranks", "crowded"), [("TP1", False), ("TP2", False), ("TP1", True)])
def test_expert_load(plait, traces, ranks, crowded):
    path = traces("hybrid", ranks, crowded)
    said = tool(plait, "experts", path).stdout
    tokens = sum(
        1 + m["accepted"] if "accepted" in m else m["rows"]
        for s in read(path, "step")
        for m in s["requests"]
    )
    assert re.findall(r"Layer (\d): (\d+) tokens", said) == [("0", str(tokens)), ("1", str(tokens))]
    counts = [int(number) for number in re.findall(r" 0:(.*)", said)[-1].split()]
    assert sum(counts) == 6 * tokens
    if not crowded:
        ops = [op for op in read(path, "op") if (op["layer"], op["rank"]) == (1, 0)]
        loads = collections.Counter(e for op in ops for row in op.get("experts", []) for e in row)
        assert counts == [loads[expert] for expert in range(8)]


def table_of(result):
    return dict(re.findall(r"^([a-z]+) {2,}(.*)", result.stdout, re.M))


@pytest.mark.parametrize(
    ("model", "ranks"), [("hybrid", "TP1"), ("deepseek", "TP1"), ("hybrid", "TP2-PP2")]
)
def test_check_passes(plait, models, model, ranks):
    result = plait.run("check", models[model][0], *layout(plait, ranks))
    assert result.returncode == 0, result.stdout + result.stderr
    table = table_of(result)
    assert all(
        table[run].startswith("same bits")
        for run in ("batched", "cached", "speculating", "together")
    )
    assert "128 tokens cached" in table["cached"]
    assert re.search(r"of [1-9]\d* drafts", table["speculating"])
    on_cpu = plait.device == "cpu"
    assert table["graphs"].startswith("skipped" if on_cpu else "same bits")
    assert table["cpu"].startswith("skipped" if on_cpu and ranks == "TP1" else "within")


def test_check_looks_up_drafts_for_a_real_model(plait, real_model):
    result = plait.run("check", real_model)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"[1-9]\d* of \d+ drafts accepted", table_of(result)["speculating"])


def test_check_names_the_first_op_at_fault(plait, hybrid, tmp_path):
    env = {"TMPDIR": str(tmp_path)}
    result = plait.run("check", hybrid, "--device", "reference", "--tolerance", 1e-6, env=env)
    assert result.returncode == 1
    assert re.fullmatch(r"FAILED: position \d+, layer \d, op \w+", table_of(result)["cpu"])
    [kept] = tmp_path.glob("plait-*")
    assert str(kept) in result.stdout
    assert_equal(
        tool(plait, "diff", kept / "plain.jsonl", kept / "cpu.jsonl", "--tolerance", 0.1), 3
    )

    folder = altered(
        hybrid, tmp_path / "model", "0.linear_attn.out_proj.weight", lambda w: w.fill_(math.nan)
    )
    result = plait.run("check", folder, env=env)
    assert result.returncode == 1
    assert "position 0, layer 0, op linear" in table_of(result)["plain"]
