"""Speculation changes no reply: on random models, on scripted ones and on a real one."""

import concurrent.futures
import json
import random

import openai
import pytest
import scripted
import scripted_mtp
from parity.cases import Case
from parity.drafters_cases import NARROW, PAIRS, Pair, alternating
from safetensors.torch import load_file, save_file
from scripted import ARGUMENTS, CALL, SCHEMA
from speculating import accepted, drafted, rounds, speculate, write_pair

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ASK = [{"role": "user", "content": "Tides?"}]
PLAIN = "--no-speculation"
UNCACHED = "--no-enable-prefix-caching"
DETAILS = "--enable-prompt-tokens-details"
# So hot that a random drafter, which has the target's noise, is right about a third of the time.
HOT = {"temperature": 2, "seed": 1, "logprobs": 2, "return_token_ids": True, "max_tokens": 24}
ENDLESS = HOT | {"ignore_eos": True}
WORDS = [f"word{i} " for i in range(30)]


def ids(key, count):
    return random.Random(key).choices(range(3, 300), k=count)


def choices(server, request):
    return server.post(TEXT, request)["choices"]


def together(function, requests):
    with concurrent.futures.ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(function, requests))


# Every way in which a token depends on those before it, which drafts must not get round.
FIELDS = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "n": 2},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -0.4},
    {"allowed_token_ids": [10, 11, 12], "frequency_penalty": 0.5},
    {"logit_bias": {"10": 12, "11": 12}, "stop_token_ids": [10], "min_tokens": 21},
    {"logit_bias": {"67": 10, "68": 10}, "bad_words": ["ab", "bba"]},
    {"stop": ["e", "a"], "min_tokens": 5},
    {"structured_outputs": {"regex": "([^ ]{2,9} ){20}"}},
    {"structured_outputs": {"json": SCHEMA}},
    # Outgrows the cache by itself, whatever share of that is recurrent state.
    {"prompt": [ids(-i, 40 + i) for i in range(4)], "max_tokens": 280, "ignore_eos": True},
]
CRAMPED = ("--max-model-len", 384, "--num-gpu-blocks-override", 14, "--max-num-batched-tokens", 96)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("mtp", "mtp-moe-stacked"),
        ("ngram", "mtp-dense-tied-vision"),
        ("draft_model", "draft-model-hybrid"),
        ("eagle3", "eagle3-input-ids-normed"),
        ("dflash", "dflash-sliding-then-full"),
        ("dflash", "dflash2-greedy"),
    ],
)
def test_a_crowd_under_pressure_has_the_bits_of_each_request_alone(plait, tmp_path, method, name):
    target, keys = write_pair(PAIRS[name], tmp_path)
    if method == "ngram":
        keys = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    requests = [
        HOT | {"prompt": ids("shared", 70) + ids(i, 7 * i), "seed": i, "max_tokens": 40} | fields
        for i, fields in enumerate(FIELDS)
    ]
    with plait.serve(target, PLAIN, UNCACHED) as alone:
        expected = [choices(alone, request) for request in requests]
    with plait.serve(target, *CRAMPED, *speculate(method, 4, **keys)) as server:
        # In turn first, since what the crowd finds cached depends on the order of arrival.
        assert [choices(server, request) for request in requests[:3]] == expected[:3]
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        assert together(lambda request: choices(server, request), requests) == expected
        assert 0 < accepted(server) < drafted(server)
        assert server.metric("vllm:num_preemptions_total") > 0


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Has an MTP head, and is narrow enough for long prompts."""
    settings = alternating(2, **NARROW, head_dim=64, max_position_embeddings=8192)
    settings |= {"intermediate_size": 128, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    pair = Pair("mtp", Case("Qwen3_5ForCausalLM", settings))
    return write_pair(pair, tmp_path_factory.mktemp("hybrid"))[0]


def with_hit(server, prompt, **fields):
    reply = server.post(TEXT, ENDLESS | {"prompt": prompt} | fields)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_hits_are_as_long_as_without_speculation(plait, hybrid):
    prompt = ids("long", 5000)

    def replies(server):
        first = with_hit(server, prompt)
        return first, together(lambda seed: with_hit(server, prompt, seed=seed), range(8))

    with plait.serve(hybrid, DETAILS, PLAIN) as server:
        expected = replies(server)
    assert [hit for _, hit in expected[1]] == [4992] * 8
    with plait.serve(hybrid, DETAILS, *speculate("mtp")) as server:
        assert replies(server) == expected
        assert accepted(server) > 0


def test_questions_over_one_prefix_are_answered_alike_in_all_four_settings(plait, hybrid):
    prompts = [ids("prefix", 3000) + ids(i, 5 + 4 * i) for i in range(20)]
    answers = []
    for speculation in ([PLAIN], speculate("mtp")):
        for caching, passes in (([UNCACHED], 1), ([], 2)):
            with plait.serve(hybrid, DETAILS, *speculation, *caching) as server:
                for _ in range(passes):
                    texts, hits = zip(*(with_hit(server, p) for p in prompts), strict=True)
                    answers.append(texts)
                assert min(hits) == (0 if caching else 2944)
                assert PLAIN in speculation or accepted(server) > 0
    assert answers == answers[:1] * 6


def test_a_prefill_as_long_as_a_verification_keeps_its_state(plait, hybrid):
    """Three drafts and their anchor are four rows, as are these prompts, last chunks and tails."""
    prompts = [ids(0, 4), [ids(i, 4) for i in (1, 2, 3)], ids(4, 68), ids(4, 64) + ids(5, 4)]
    flags = (DETAILS, "--max-num-batched-tokens", 64, "--max-num-seqs", 4)
    with plait.serve(hybrid, *flags, PLAIN) as server:
        expected = [with_hit(server, prompt) for prompt in prompts]
    assert [hit for _, hit in expected] == [0, 0, 0, 64]
    with plait.serve(hybrid, *flags, *speculate("mtp")) as server:
        assert [with_hit(server, prompt) for prompt in prompts] == expected
        assert accepted(server) > 0


@pytest.fixture(params=["mtp", "draft_model"])
def foretold(request, plait, tmp_path):
    """`foretold(pieces, **fields)` asks a scripted model whose seven drafts follow the script.

    It gives the choice, which must equal that without speculation, and how many drafts were
    accepted at each position. The first round starts at the second piece.
    """

    def ask(server, fields):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            reply = client.chat.completions.create(
                model=server.model, messages=ASK, seed=1, logprobs=True, extra_body=fields
            )
        [choice] = reply.choices
        for call in choice.message.tool_calls or []:
            call.id = ""
        return choice, reply.usage

    def run(pieces, **fields):
        folder = scripted_mtp.write(tmp_path, pieces)
        keys = {} if request.param == "mtp" else {"model": folder}
        with plait.serve(folder, PLAIN) as server:
            expected = ask(server, fields)
        with plait.serve(folder, *speculate(request.param, 7, **keys)) as server:
            assert ask(server, fields) == expected
            return expected[0], [accepted(server, position) for position in range(7)]

    return run


VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


def test_a_grammar_starts_between_two_accepted_drafts(foretold):
    pieces = ["Look", " it up.", "</think>", "{", '"ok"', ": true", "}"]
    choice, counts = foretold(pieces, structured_outputs={"json": VERDICT})
    assert (choice.message.reasoning, choice.message.content) == ("Look it up.", '{"ok": true}')
    assert counts[:6] == [1] * 6


@pytest.mark.parametrize("answer", [["Sure: ", "{"], ["{", "{{"]], ids=["prose", "doubled brace"])
def test_a_grammar_rejects_a_draft_in_the_step_that_starts_it(foretold, answer):
    pieces = ["Look", " it", " up", " now.", "</think>", *answer]
    choice, counts = foretold(pieces, structured_outputs={"json": VERDICT}, temperature=0)
    assert choice.message.reasoning == "Look it up now."
    assert json.loads(choice.message.content) in ({"ok": True}, {"ok": False})
    assert counts[3] >= 1


def test_a_budget_ends_reasoning_in_the_midst_of_a_round(foretold):
    choice, counts = foretold(
        [*WORDS, "</think>", "Noon."], thinking_token_budget=12, max_tokens=14
    )
    assert choice.message.reasoning == "".join(WORDS[:12]).strip()
    assert choice.message.content == "Noon."
    assert counts[2] == 2  # The second round's third draft is the twelfth word.


def test_a_budget_leaves_a_call_that_began_in_the_same_round(foretold):
    tools = [{"type": "function", "function": {"name": "tides", "parameters": SCHEMA}}]
    pieces = [*WORDS[:10], *CALL]
    choice, counts = foretold(pieces, thinking_token_budget=12, tools=tools, max_tokens=17)
    assert choice.message.reasoning == "".join(WORDS[:10]).strip()
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [
        ARGUMENTS
    ]
    assert counts == [2] * 7


def test_the_earliest_stop_string_of_a_round_wins(foretold):
    pieces = ["Hm.", "</think>", "go", " one", " two", " three"]
    choice, counts = foretold(pieces, stop=["two", "one"])
    assert (choice.message.content, choice.stop_reason) == ("go ", "one")
    assert counts[:4] == [1] * 4


def test_a_round_is_cut_at_every_limit_streamed_or_not(plait, tmp_path):
    scripted_mtp.write(tmp_path, WORDS[:12])
    with plait.serve(tmp_path, *speculate("mtp", 7)) as server:
        script = server.complete("a", max_tokens=12, return_token_ids=True)["token_ids"]
        assert accepted(server, 6) == 1
        for count in range(1, 13):
            for limit, reason in (
                ({"max_tokens": count}, "length"),
                ({"stop_token_ids": [script[count - 1]]}, "stop"),
                ({"stop": [WORDS[count - 1]]}, "stop"),
            ):
                request = {"prompt": "a", "max_tokens": 20, "return_token_ids": True} | limit
                [choice] = choices(server, request)
                assert (choice["token_ids"], choice["finish_reason"]) == (script[:count], reason)
                events = [event["choices"][0] for event in server.stream(TEXT, request)]
                assert "".join(event["text"] for event in events) == choice["text"]


def test_drafts_stop_at_the_end_of_the_context(plait, tmp_path):
    scripted_mtp.write(tmp_path, WORDS)
    with plait.serve(tmp_path, "--max-model-len", 64, *speculate("mtp", 7)) as server:
        for room in range(1, 12):
            choice = server.complete([5] * (64 - room), max_tokens=room)
            assert choice["text"] == "".join(WORDS[:room])
        assert accepted(server, 6) > 0


def test_the_counters_of_a_drafter_with_one_mistake(plait, tmp_path):
    target, drafter = (scripted.write(tmp_path / name, WORDS) for name in ("target", "drafter"))
    weights = load_file(drafter / "model.safetensors")
    weights["lm_head.weight"][:, 2] *= -1  # Anything but the third word.
    save_file(weights, drafter / "model.safetensors")
    with plait.serve(target, *speculate("draft_model", model=drafter)) as server:
        assert server.complete("a", max_tokens=11)["text"] == "".join(WORDS[:11])
        assert (rounds(server), drafted(server), accepted(server)) == (3, 9, 7)
        assert [accepted(server, position) for position in range(3)] == [3, 2, 2]
        assert server.metric("vllm:generation_tokens_total") == 11


def test_drafts_after_the_end_do_not_count_as_accepted(plait, tmp_path):
    """A round's last token is the target's own, so rounds and accepted drafts sum to tokens."""
    with plait.serve(scripted_mtp.write(tmp_path, WORDS[:3]), *speculate("mtp", 7)) as server:
        assert server.complete("a", max_tokens=50)["finish_reason"] == "stop"
        assert server.metric("vllm:generation_tokens_total") == 4
        assert (rounds(server), accepted(server)) == (1, 2)


def test_a_real_model_copies_from_its_prompt(plait, real_model):
    code = "def mean_height(tides):\n    total = sum(tide.height for tide in tides)\n"
    code += "    return total / len(tides)\n"
    messages = [{"role": "user", "content": f"Add a docstring to this function:\n\n{code}"}]

    def replies(server):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            fields = {"model": server.model, "max_tokens": 40, "seed": 1, "logprobs": True}
            create = client.chat.completions.create
            return [create(messages=messages, temperature=t, **fields).choices for t in (0, 0.7)]

    with plait.serve(real_model) as server:
        expected = replies(server)
    with plait.serve(real_model, *speculate("ngram")) as server:
        assert replies(server) == expected
        assert accepted(server, 2) > 0
