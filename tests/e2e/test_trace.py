"""What a trace holds."""

import math
import stat

import pytest
import torch
import transformers
from launcher import ApiError, wait_until
from ranks import layout
from safetensors.torch import load_file
from speculating import speculate
from tracing import COMMON, REQUESTS, SMALL, TEXT, altered, ids, read, record, send, tool

PLAIN = "--no-speculation"
ONE = [REQUESTS[0]]


def mix64(x):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


def test_a_finished_request_is_on_disk_for_its_owner_alone(plait, hybrid, tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text("an older file\n")
    path.chmod(0o644)
    with plait.serve(
        hybrid, *SMALL, PLAIN, "--api-key", "hush", "--trace", path, key="hush"
    ) as server:
        [[choice]] = send(server, ONE)
        header, request, *_ = read(path)
        steps = [step["requests"][0] for step in read(path, "step")]
        assert "prompts" in server.log()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "hush" not in path.read_text()
    assert (header["format"], header["version"]) == ("plait-trace", 1)
    assert (request["request_id"], request["prompt"]) == ("first", ONE[0]["prompt"])
    assert [token for step in steps for token in step["drawn"]] == choice["token_ids"]
    assert [token for step in steps for token in step["tokens"]] == ONE[0]["prompt"] + choice[
        "token_ids"
    ][:-1]
    assert [step["position"] for step in steps] == [0, *range(140, 149)]
    assert [step["kind"] for step in steps] == ["prompt", *["decode"] * 9]
    assert len(set(steps[0]["pages"])) == 3
    assert [snapshot["length"] for snapshot in steps[0]["snapshots"]] == [128]


def test_steps_show_the_cache_drafts_and_the_samplers_changes(plait, hybrid, tmp_path):
    path = tmp_path / "trace.jsonl"
    flags = (*speculate("ngram", prompt_lookup_min=1), "--logprobs-mode", "raw_logits")
    replies = record(plait, hybrid, path, *flags)
    steps = read(path, "step")

    def members(request):
        return [
            member for step in steps for member in step["requests"] if member["request"] == request
        ]

    snapshot = members(1)[0]["snapshots"][-1]
    resumed = next(step for step in steps if step["requests"][0]["request"] == 2)
    assert resumed["requests"][0]["position"] == 128
    assert {copy[0] for copy in resumed["copies"]} == set(snapshot["state_blocks"])
    assert all(len(top) == 3 for member in members(2) for top in member.get("top_processed", []))

    tops = [top for member in members(4) for top in member["top_logits"]]
    for top, reported in zip(tops, replies[2][0]["logprobs"]["top_logprobs"], strict=True):
        assert [logit for _, logit in top[:2]] == pytest.approx(sorted(reported.values())[::-1][:2])

    biased = members(5)
    assert biased[0]["top_processed"][0][0][0] == 10 != biased[0]["top_logits"][0][0][0]
    assert any(member.get("drafts") == [10] * 3 and member["accepted"] == 3 for member in biased)


def test_dumps_are_the_models_values_and_digests_are_theirs(plait, hybrid, tmp_path):
    path = tmp_path / "trace.jsonl"
    record(plait, hybrid, path, PLAIN, "--trace-dump", "moe", "--trace-steps", 0, requests=ONE)
    folder = tmp_path / "trace.jsonl.tensors"
    assert [stat.S_IMODE(item.stat().st_mode) for item in (folder, *folder.iterdir())] == [
        0o700,
        0o600,
    ]
    [residual] = [
        op
        for op in read(path, "op")
        if (op["layer"], op["op"], op["tensor"]) == (0, "moe", "residual")
    ]
    file, name = residual["dump"]
    rows = load_file(folder / file)[name]

    model = transformers.AutoModelForCausalLM.from_pretrained(hybrid, dtype=torch.float32)
    routed = []
    model.model.layers[0].mlp.gate.register_forward_hook(lambda *call: routed.append(call[2][-1]))
    with torch.no_grad():
        expected = model(torch.tensor([ONE[0]["prompt"]]), output_hidden_states=True).hidden_states[
            1
        ][0]
    assert ((rows - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.01
    [chosen] = [op["experts"] for op in read(path, "op") if op["layer"] == 0 and "experts" in op]
    agree = [set(a) == set(b) for a, b in zip(chosen, routed[0].tolist(), strict=True)]
    assert sum(agree) > 0.9 * len(agree)

    assert residual["min"] == pytest.approx(rows.amin(1).tolist())
    assert residual["max"] == pytest.approx(rows.amax(1).tolist())
    assert residual["norm"] == pytest.approx(rows.double().norm(dim=1).tolist())
    bits = rows[7].view(torch.uint16).tolist()
    assert (
        int(residual["hash"][7], 16)
        == sum(mix64((i + 1) << 32 | b) for i, b in enumerate(bits)) % 2**64
    )


def test_filters(plait, hybrid, tmp_path):
    path = tmp_path / "trace.jsonl"
    filters = {"requests": "first,other", "layers": "1-,head", "ops": "attention,logits"}
    filters |= {"phases": "decode", "steps": "0-2,5", "ranks": 0}
    record(
        plait, hybrid, path, PLAIN, *(f"--trace-{key}={value}" for key, value in filters.items())
    )
    assert [request["request_id"] for request in read(path, "request")] == ["first"]
    assert [step["step"] for step in read(path, "step")] == [0, 1, 2, 5]
    found = [(op["step"], op["layer"], op["op"]) for op in read(path, "op")]
    assert found == [
        (step, *op) for step in (1, 2, 5) for op in ((1, "attention"), ("head", "logits"))
    ]
    assert "--trace-requests" in tool(plait, "replay", path).stderr


def test_the_size_cap_and_a_full_disk_cost_only_the_trace(plait, hybrid, tmp_path):
    path = tmp_path / "trace.jsonl"
    with plait.serve(hybrid, *SMALL, "--trace", path, "--trace-max-size", 0.3) as server:
        replies = send(server)
        assert "--trace-max-size" in server.log()
    assert 100_000 < path.stat().st_size <= 0.3 * 2**20
    assert read(path)[-1] == {"type": "end", "cause": "size"}
    assert all(len(choice["token_ids"]) == 10 for reply in replies for choice in reply)
    assert "No space left" in plait.refusal(hybrid, "--trace", "/dev/full")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--trace-ops moe", "without --trace"),
        ("--timeline-skip 3", "without --timeline"),
        ("--log-step-timing-interval 3", "without --log-step-timing"),
        ("--trace T --trace-ops mow", "some of embed,"),
        ("--trace T --trace-phases all", "prefill, decode, draft"),
        ("--trace T --trace-steps 5-2", "0-3,7,20-"),
        ("--trace T --trace-layers 2", "from 0 to 1"),
        ("--trace T --trace-ranks 1", "from 0 to 0"),
        ("--trace T --trace-ops moe --trace-dump embed", "leaves out"),
        ("--trace T --timeline T", "one file"),
        ("--trace T/missing", "No such file"),
        ("--profiler-config.profiler=cuda", "torch"),
        ("--profiler-config.profiler=torch", "torch_profiler_dir"),
    ],
)
def test_refusals(plait, hybrid, tmp_path, flags, words):
    assert words in plait.refusal(
        hybrid, *(word.replace("T", str(tmp_path / "t")) for word in flags.split())
    )


POISON = 299
CLEAN = [token % POISON for token in ids("clean", 70)]


def poison_a_token(table):
    table[POISON, 3] = math.nan


def failure(server, prompt, **fields):
    with pytest.raises(ApiError) as caught:
        server.complete(prompt, **COMMON | fields)
    assert caught.value.status == 500
    return caught.value.error["message"]


@pytest.mark.parametrize("checks", [False, True])
def test_a_nan_fails_its_request_alone(plait, hybrid, tmp_path, checks):
    folder = altered(hybrid, tmp_path / "model", "embed_tokens.weight", poison_a_token)
    clean = COMMON | {"prompt": CLEAN, "max_tokens": 100, "logit_bias": {POISON: -100}}
    with plait.serve(folder, *SMALL, *speculate("mtp"), *["--check-finite"] * checks) as server:
        before = server.post(TEXT, clean)["choices"][0]["token_ids"]
        beside = server.stream(TEXT, clean)
        tokens = next(beside)["choices"][0]["token_ids"]
        in_prompt = failure(server, [*CLEAN, POISON, 1])
        drawn = failure(server, CLEAN, logit_bias={POISON: 100})
        tokens += [token for event in beside for token in event["choices"][0]["token_ids"]]
        assert tokens == before
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0, "the pages to come back")
    for message in (in_prompt, drawn):
        assert ("position 70, layer embedding, op embed" if checks else "--check-finite") in message


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_nan_logit_never_lets_a_token_through(plait, hybrid, tmp_path, ranks):
    folder = altered(hybrid, tmp_path / "model", "lm_head.weight", poison_a_token)
    with plait.serve(folder, *SMALL, PLAIN, *layout(plait, f"TP{ranks}")) as server:
        for fields in ({"temperature": 0}, {"logprobs": 1}, {"presence_penalty": 1}):
            assert "not finite" in failure(server, CLEAN, **fields)


@pytest.mark.parametrize(
    ("name", "where"), [("TP2", ", on rank 1"), ("PP2", ", on rank 1"), ("TP1", ")")]
)
def test_check_finite_names_the_first_op_on_any_rank(plait, hybrid, tmp_path, name, where):
    folder = altered(
        hybrid, tmp_path / "model", "1.self_attn.o_proj.weight", lambda w: w[0, -1].fill_(math.inf)
    )
    with plait.serve(folder, *SMALL, "--check-finite", *layout(plait, name)) as server:
        message = failure(server, CLEAN)
    assert "position 0, layer 1, op linear" in message
    assert where in message
