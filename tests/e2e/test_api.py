"""The routes, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from tokenizers import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
IDS = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def complete(client, prompt="The tide", extra=None, **fields):
    fields = {"max_tokens": 24, "seed": 1, "extra_body": IDS | (extra or {}), **fields}
    return client.completions.create(model="tiny", prompt=prompt, **fields)


def chat(client, **fields):
    fields = {"max_tokens": 200, "seed": 1, "extra_body": IDS, **fields}
    return client.chat.completions.create(model="alias", messages=HELLO, **fields)


def test_models_and_health(client, server):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [
        ("tiny", 2048),
        ("alias", 2048),
    ]
    assert server.get("/health") is None
    assert f"curl {server.url}/v1/chat/completions" in server.log()
    assert "weights" in server.log() and "cache" in server.log()


def test_a_chat_answer(client, server, tokenizer):
    reply = chat(client, logprobs=True, top_logprobs=3)
    [choice] = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == tokenizer.decode(choice.token_ids)
    assert reply.prompt_token_ids == server.post("/tokenize", {"messages": HELLO})["tokens"]
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    assert reply.usage.completion_tokens == len(choice.logprobs.content) == 200
    for entry in choice.logprobs.content:
        best = [top.logprob for top in entry.top_logprobs]
        assert len(best) == 3 and best == sorted(best, reverse=True) and entry.logprob <= best[0]


def test_a_stream_adds_up_to_the_whole_answer(client):
    """Random tokens split many characters, and the client decodes each event by itself."""
    whole = chat(client, logprobs=True)
    *chunks, last = chat(client, logprobs=True, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    scores = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert scores == whole.choices[0].logprobs.content
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_every_form_of_prompt(client, tokenizer):
    texts = ["The tide", "潮の"]
    ids = [tokenizer.encode(text).ids for text in texts]
    expected = [complete(client, text).choices[0].token_ids for text in texts]
    assert expected[0] != expected[1]
    assert complete(client, ids[0]).choices[0].token_ids == expected[0]
    for prompts in (texts, ids):
        reply = complete(client, prompts)
        assert [(c.index, c.token_ids) for c in reply.choices] == list(enumerate(expected))
        assert reply.usage.total_tokens == sum(map(len, ids)) + 48
    streamed = [[], []]
    for chunk in complete(client, texts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert streamed == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_spans_tokens(client, stream):
    text = complete(client).choices[0].text
    stop = text[10:25]
    reply = complete(client, stop=["never said", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", stop)


def test_the_end_of_sequence_stops_unless_ignored(client, tokenizer):
    eos = tokenizer.token_to_id("<|im_end|>")
    fields = {"max_tokens": 2000, "temperature": 2, "n": 4}
    endless = complete(client, **fields).choices
    ended = complete(client, extra={"ignore_eos": False}, **fields).choices
    assert len({tuple(choice.token_ids) for choice in endless}) == 4
    assert "stop" in {choice.finish_reason for choice in ended}
    for long, short in zip(endless, ended, strict=True):
        end = long.token_ids.index(eos) + 1 if eos in long.token_ids else None
        assert short.token_ids == long.token_ids[:end]


def test_sampling_settings(client):
    def ids(**fields):
        return complete(client, extra=fields).choices[0].token_ids

    greedy = ids(temperature=0)
    assert ids(top_k=1) == ids(top_p=1e-6) == ids(min_p=1) == ids(temperature=0, seed=2) == greedy
    assert ids(seed=5) == ids(seed=5) != ids(seed=6)
    assert ids(seed=None) != ids(seed=None)


def test_echo_scores_the_prompt(client):
    scored = complete(client, "The tide waits", extra={"prompt_logprobs": 0}).choices[0]
    echoed = complete(client, "The tide waits", echo=True, logprobs=0, max_tokens=0).choices[0]
    rows = zip(scored.prompt_token_ids[1:], scored.prompt_logprobs[1:], strict=True)
    assert echoed.text == "The tide waits"
    assert echoed.logprobs.token_logprobs == [None, *(row[str(id)]["logprob"] for id, row in rows)]


def test_concurrent_clients_get_the_bits_that_each_gets_alone(client):
    def ask(i):
        return complete(client, list(range(3, 4 + 9 * i)), seed=i, logprobs=2).choices

    alone = [ask(i) for i in range(40)]
    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(ask, range(40))) == alone


def test_a_real_model_streams_a_sensible_answer(plait, real_model):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with (
        plait.serve(real_model) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        chunks = client.chat.completions.create(
            model=server.model, messages=question, temperature=0, stream=True
        )
        choices = [chunk.choices[0] for chunk in chunks]
    assert "Paris" in "".join(choice.delta.content for choice in choices)
    assert choices[-1].finish_reason == "stop"
