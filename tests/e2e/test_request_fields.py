"""The fields that shape a prompt or a reply, and leave sampling alone."""

import pytest
import tiny
from launcher import ApiError
from tokenizers import processors

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "ignore_eos": True}


def test_truncation(server):
    def kept(**fields):
        asked = {
            "max_tokens": 2040,
            "return_token_ids": True,
            "stop_token_ids": [5],
            "allowed_token_ids": [5],
        }
        return server.complete(list(range(100)), **asked, **fields)["prompt_token_ids"]

    assert kept(truncate_prompt_tokens=3) == [97, 98, 99]
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == [0, 1, 2]
    assert kept(truncate_prompt_tokens=-1) == list(range(92, 100))
    with pytest.raises(ApiError, match="maximum context length is 2048 tokens.* 2140 tokens"):
        kept()


def test_special_tokens(plait, tmp_path):
    tokenizer = tiny.train_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{tiny.SPECIAL[0]} $A", None, [(tiny.SPECIAL[0], 0)]
    )
    with plait.serve(tiny.write_folder(tmp_path, tokenizer), *tiny.FLAGS) as server:
        for fields, in_text, in_chat in (
            ({}, 1, 0),
            ({"add_special_tokens": False}, 0, 0),
            ({"add_special_tokens": True}, 1, 1),
        ):
            fields["return_token_ids"] = True
            assert server.complete("a", **fields)["prompt_token_ids"].count(0) == in_text
            assert server.post(CHAT, ASK | fields)["prompt_token_ids"].count(0) == in_chat
        asked = {"allowed_token_ids": [1], "max_tokens": 1}
        assert server.complete("a", **asked)["text"] == ""
        assert server.complete("a", **asked, skip_special_tokens=False)["text"] == tiny.SPECIAL[1]


def test_the_newer_limit_wins(server):
    assert server.post(CHAT, ASK | {"max_completion_tokens": 5})["usage"]["completion_tokens"] == 5


def test_a_callers_label_is_in_the_id(server):
    assert server.post(CHAT, ASK | {"request_id": "mine"})["id"] == "chatcmpl-mine"
    assert server.post(CHAT, ASK, {"X-Request-Id": "theirs"})["id"] == "chatcmpl-theirs"


def test_an_unknown_field_is_logged_once(server):
    for _ in range(2):
        server.post(CHAT, ASK | {"from_another_server": 1, "cache_salt": "tenant", "priority": 0})
    assert server.log().count("from_another_server") == 1 and "cache_salt" not in server.log()


@pytest.mark.parametrize(
    "fields",
    [
        {"cache_salt": ""},
        {"priority": 1},
        {"n": 2, "temperature": 0},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"prompt_logprobs": 1, "stream": True},
        {"stream_options": {"include_usage": True}},
        {"logprob_token_ids": [1]},
        {"logit_bias": {"1000000": 1}},
        {"allowed_token_ids": []},
        {"repetition_penalty": 0},
        {"thinking_token_budget": 5},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
            ]
        },
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_refusals(server, fields):
    with pytest.raises(ApiError) as raised:
        server.post(CHAT, ASK | fields)
    assert raised.value.status == 400 and raised.value.error["param"].startswith(next(iter(fields)))


def test_usage_in_every_event(plait, tiny_model, server):
    asked = {"stream_options": {"continuous_usage_stats": True}}
    assert all("usage" in event for event in server.stream(CHAT, ASK | asked))
    assert not any("usage" in event for event in server.stream(CHAT, ASK))
    flags = ("--enable-force-include-usage", "--enable-prompt-tokens-details")
    with plait.serve(tiny_model, *tiny.FLAGS, *flags) as forced:
        assert all(
            e["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
            for e in forced.stream(CHAT, ASK)
        )


def test_a_long_prompt_is_scored_in_slices_beside_a_stream(plait, tiny_model):
    """All its logits at once would take 30 GB."""
    sizes = (
        '{"vocab_size": 248000, "max_position_embeddings": 32768, "hidden_size": 8, "head_dim": 64}'
    )
    with plait.serve(tiny_model, *tiny.FLAGS, "--hf-overrides", sizes) as server:
        stream = server.stream(TEXT, {"prompt": "a", "max_tokens": 30, "ignore_eos": True})
        next(stream)
        choice = server.complete([5, 6, 7] * 10_000, max_tokens=1, prompt_logprobs=5)
        assert [*stream][-1]["choices"][0]["finish_reason"] == "length"
    assert len(choice["prompt_logprobs"]) == 30_000 and len(choice["prompt_logprobs"][-1]) >= 5
