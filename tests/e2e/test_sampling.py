"""Each sampling field, against its definition applied to the server's own raw logits."""

import collections
import json
import math

import pytest
import tiny
from launcher import ApiError
from parity import checkpoints
from parity.cases import CASES
from tokenizers import Tokenizer

TEXT = "/v1/completions"
PROMPT = [10, 11, 12, 12]
ALLOWED = list(range(8, 20))
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def run(server, **fields):
    """The tokens, and for each a dictionary of what was reported about the allowed ones."""
    fields = {
        "max_tokens": 40,
        "seed": 1,
        "logprobs": 0,
        "logprob_token_ids": ALLOWED,
        **IDS,
        **fields,
    }
    choice = server.complete(PROMPT, **fields)
    rows = choice["logprobs"]["top_logprobs"]
    return choice["token_ids"], [{int(k.split(":")[1]): v for k, v in row.items()} for row in rows]


def steered(logits, output, fields):
    counts = collections.Counter(output)
    result = {}
    for token in ALLOWED:
        logit = logits[token] + fields.get("logit_bias", {}).get(str(token), 0)
        if token in PROMPT or token in counts:
            penalty = fields.get("repetition_penalty", 1)
            logit = logit / penalty if logit > 0 else logit * penalty
        logit -= fields.get("frequency_penalty", 0) * counts[token]
        result[token] = logit - fields.get("presence_penalty", 0) * (token in counts)
    return result


STEERING = [
    {"repetition_penalty": 3},
    {"frequency_penalty": 0.5},
    {"presence_penalty": 2},
    {"logit_bias": {"9": 7, "10": -3}},
    {
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.7,
        "presence_penalty": -1,
        "logit_bias": {"12": 2},
    },
]


@pytest.mark.parametrize("fields", STEERING, ids=json.dumps)
def test_penalties_and_biases_in_vllms_order(plait, tiny_model, fields):
    asked = {"allowed_token_ids": ALLOWED, "temperature": 0}
    with plait.serve(tiny_model, *tiny.FLAGS, "--logprobs-mode", "raw_logits") as server:
        tokens, raw = run(server, **asked, **fields)
        assert tokens != run(server, **asked)[0]
    with plait.serve(tiny_model, *tiny.FLAGS, "--logprobs-mode", "processed_logits") as server:
        again, processed = run(server, **asked, **fields)
    assert again == tokens
    for i, token in enumerate(tokens):
        expected = steered(raw[i], tokens[:i], fields)
        assert processed[i] == pytest.approx(expected, abs=1e-4)
        assert token == max(expected, key=expected.get)


def kept_probabilities(logprobs, temperature=1, top_k=None, top_p=1, min_p=0):
    order = sorted(ALLOWED, key=logprobs.get, reverse=True)
    masses = {t: math.exp((logprobs[t] - logprobs[order[0]]) / temperature) for t in order}
    order = [token for token in order if masses[token] >= min_p][:top_k]
    total = sum(masses[token] for token in order)
    order = [t for i, t in enumerate(order) if sum(masses[u] for u in order[:i]) < top_p * total]
    return {token: masses[token] / sum(masses[t] for t in order) for token in order}


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 2, "top_k": 6}, {"temperature": 1.5, "top_p": 0.9}, {"min_p": 0.05}],
)
def test_draws_follow_the_distribution_that_is_reported(plait, tiny_model, server, fields):
    expected = kept_probabilities(run(server, max_tokens=1)[1][0], **fields)
    assert len(expected) > 1
    asked = {"allowed_token_ids": ALLOWED, "max_tokens": 1, **fields}
    with plait.serve(tiny_model, *tiny.FLAGS, "--logprobs-mode", "processed_logprobs") as processed:
        reported = run(processed, **asked)[1][0]
    assert {t: math.exp(p) for t, p in reported.items() if p > -9999} == pytest.approx(
        expected, rel=1e-3
    )

    counts = collections.Counter()
    for seed in range(32):
        choices = server.post(TEXT, {"prompt": PROMPT, "n": 128, "seed": seed} | IDS | asked)[
            "choices"
        ]
        counts.update(choice["token_ids"][0] for choice in choices)
    assert set(counts) <= set(expected)
    draws = counts.total()
    chi_square = sum((counts[t] - draws * p) ** 2 / (draws * p) for t, p in expected.items())
    assert chi_square < 37.4  # One in 10,000 at 11 degrees of freedom, and these have no more.


def test_logprobs_are_raw_by_default(server):
    assert (
        run(server, max_tokens=1)[1][0].items()
        >= {
            t: p
            for t, p in run(server, max_tokens=1, logit_bias={"9": 100}, top_k=1)[1][0].items()
            if t in ALLOWED
        }.items()
    )


def test_a_bias_is_clamped(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS, "--logprobs-mode", "processed_logits") as server:
        plain, biased = (
            run(server, max_tokens=1, logit_bias=bias)[1][0] for bias in ({}, {"9": 1e9})
        )
    assert biased[9] - plain[9] == pytest.approx(100)


def test_bad_words(server, tokenizer):
    a, b = (tokenizer.token_to_id(letter) for letter in "qz")
    assert tokenizer.encode("qz").ids == [a, b]
    asked = {
        "allowed_token_ids": [a, b],
        "temperature": 2,
        "max_tokens": 200,
        "seed": 1,
        "frequency_penalty": 1,
    }
    assert "qz" in server.complete("a", **asked)["text"]
    text = server.complete("a", **asked, bad_words=["qz"])["text"]
    assert "qz" not in text and len(text) == 200
    assert server.complete("a", **asked, bad_words=["z"])["text"] == "q" * 200


def test_min_tokens_holds_back_every_kind_of_stop(server, tokenizer):
    eos, letter = tokenizer.token_to_id("<|im_end|>"), tokenizer.token_to_id("q")
    for favoured, stop in (
        (eos, {}),
        (letter, {"stop_token_ids": [letter]}),
        (letter, {"stop": "q"}),
    ):
        asked = {"logit_bias": {str(favoured): 100}, "return_token_ids": True, **stop}
        assert len(server.complete("a", **asked)["token_ids"]) == 1
        choice = server.complete("a", **asked, min_tokens=5)
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (6, "stop")
    with pytest.raises(ApiError, match="min_tokens"):
        server.complete("a", min_tokens=5, max_tokens=4)


def test_stops_may_stay_in_the_text(server, tokenizer):
    letter = tokenizer.token_to_id("q")
    for stop, reason in (({"stop_token_ids": [letter]}, letter), ({"stop": "q"}, "q")):
        asked = {"allowed_token_ids": [letter], "ignore_eos": True, **stop}
        choice = server.complete("a", **asked)
        assert (choice["text"], choice["stop_reason"]) == ("", reason)
        assert server.complete("a", **asked, include_stop_str_in_output=True)["text"] == "q"


def test_characters_in_single_bytes(says):
    """Every event is valid text, each token shows its own bytes, and a cut character is U+FFFD."""
    server = says(["unsaid"], "--reasoning-parser", "none")
    asked = {"messages": [{"role": "user", "content": "?"}], "logprobs": True, "top_logprobs": 2}
    asked |= {"structured_outputs": {"choice": ["𝄞﷽"]}, "seed": 1}
    choices = [event["choices"][0] for event in server.stream("/v1/chat/completions", asked)]
    scores = [
        entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]
    ]
    assert "".join(choice["delta"]["content"] for choice in choices) == "𝄞﷽"
    assert bytes(byte for entry in scores[:-1] for byte in entry["bytes"]) == "𝄞﷽".encode()
    assert len(scores) > 4
    cut = server.post("/v1/chat/completions", asked | {"max_tokens": len(scores) - 2})
    assert cut["choices"][0]["message"]["content"] == "𝄞\ufffd"


@pytest.mark.parametrize("name", ["qwen3", "qwen3-next-fp8"])
def test_choices_share_their_prompts_work_and_keep_their_bits(plait, tmp_path, name):
    checkpoints.write(CASES[name], tmp_path)
    asked = {
        "prompt": list(range(3, 303)),
        "max_tokens": 8,
        "seed": 1,
        "repetition_penalty": 2,
        "logprobs": 1,
    } | IDS
    with plait.serve(tmp_path, "--skip-tokenizer-init") as server:
        before = server.metric("vllm:iteration_tokens_total_sum")
        shared = server.post(TEXT, asked | {"n": 8})["choices"]
        assert server.metric("vllm:iteration_tokens_total_sum") - before == 256 + 8 * (44 + 7)
        apart = server.post(TEXT, asked | {"n": 8, "prompt_logprobs": 0})["choices"]
    assert [choice["logprobs"] for choice in shared] == [choice["logprobs"] for choice in apart]


def test_defaults_come_from_the_folder_then_the_flag_then_the_request(plait, tmp_path):
    folder = tiny.write_folder(tmp_path, tiny.train_tokenizer())
    settings = {"temperature": 0.5, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"max_new_tokens": 30}))

    def answer(flags, **fields):
        with plait.serve(folder, *tiny.FLAGS, *flags) as server:
            return server.complete(PROMPT, **{"seed": 1, "max_tokens": None, **IDS, **fields})[
                "token_ids"
            ]

    neutral = ["--generation-config", "vllm"]
    expected = answer(neutral, **settings, max_tokens=30)
    assert answer([]) == expected != answer(neutral, max_tokens=30)
    override = ["--override-generation-config.repetition_penalty", "0.2"]
    assert answer(override) == answer([], repetition_penalty=0.2) != expected
    assert answer(override, repetition_penalty=2) == expected
