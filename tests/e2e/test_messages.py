"""Anthropic's Messages API, through the official client."""

import json

import anthropic
import jsonschema
import pytest
from scripted import ARGUMENTS, CALL, SCHEMA, THOUGHT, shown_to_template

ASK = [{"role": "user", "content": "Tides?"}]
TOOLS = [{"name": "tides", "description": "Times", "input_schema": SCHEMA}]


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)


def ask(server, messages=ASK, **fields):
    """The plain reply, after checking that the client's accumulator makes the same of a stream."""
    fields = {
        "model": server.model,
        "messages": messages,
        "max_tokens": 8000,
        "extra_body": {"seed": 1},
        **fields,
    }
    with client_of(server) as client:
        plain = client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()

    def essence(message):
        kept = {"type", "text", "thinking", "name"} | (
            set() if plain.stop_reason == "max_tokens" else {"input"}
        )
        blocks = [block.model_dump(include=kept) for block in message.content]
        usage = message.usage  # The second request finds the first in the prefix cache.
        tokens = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return blocks, message.stop_reason, message.stop_sequence, tokens

    assert essence(streamed) == essence(plain)
    return plain


def shown(server, **request):
    return shown_to_template(
        server, "/v1/messages/count_tokens?beta=true", {"messages": ASK} | request
    )


def test_a_plain_chat_and_each_way_to_end(says):
    server = says([*THOUGHT, "At", " noon."])
    reply = ask(server)
    thinking, text = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == (
        "Look it up.",
        "At noon.",
        "end_turn",
    )
    assert thinking.signature and reply.id.startswith("msg_") and reply.usage.output_tokens == 7
    with client_of(server) as client:
        assert (
            client.messages.count_tokens(model=server.model, messages=ASK).input_tokens
            == reply.usage.input_tokens
        )
    stopped = ask(server, stop_sequences=["oo"])
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "At n",
        "stop_sequence",
        "oo",
    )
    assert ask(server, max_tokens=2).stop_reason == "max_tokens"


def test_a_tool_round_trip(says):
    server = says([*THOUGHT, "One moment.", *CALL])
    reply = ask(server, tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}])
    call = reply.content[2]
    assert (call.name, call.input, reply.stop_reason) == ("tides", ARGUMENTS, "tool_use")
    assert ask(server, tools=TOOLS, max_tokens=8).stop_reason == "max_tokens"

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Noon."}],
    }
    said = {"role": "assistant", "content": [block.model_dump() for block in reply.content]}
    history = [
        *ASK,
        said,
        {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
    ]
    later = ask(server, history, tools=TOOLS).usage
    assert later.input_tokens + later.cache_read_input_tokens > reply.usage.input_tokens
    seen = shown(server, messages=history, tools=TOOLS)
    assert seen["tools"][0]["function"] == {
        "name": "tides",
        "description": "Times",
        "parameters": SCHEMA,
    }
    turns = [(turn["role"], turn["content"]) for turn in seen["messages"]]
    assert turns[1:] == [("assistant", "One moment."), ("tool", "Noon."), ("user", "Go on.")]
    assert seen["messages"][1]["reasoning_content"] == "Look it up."
    assert seen["messages"][1]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS


def test_demanded_calls_and_a_structured_reply(says):
    server = says([*THOUGHT, "No."])
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "tides"},
    ):
        reply = ask(server, tools=TOOLS, tool_choice=choice)
        assert [block.type for block in reply.content] == ["thinking", "tool_use"]
        jsonschema.validate(reply.content[1].input, SCHEMA)
    reply = ask(server, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    jsonschema.validate(json.loads(reply.content[1].text), SCHEMA)


def test_thinking_and_effort(says):
    server = says(["One", " two", "</think>", "Noon."])
    reply = ask(
        server, thinking={"type": "enabled", "budget_tokens": 1}, output_config={"effort": "high"}
    )
    assert (reply.content[0].thinking, reply.content[1].text) == ("One", "Noon.")
    assert shown(server, output_config={"effort": "high"})["effort"] == "xhigh"
    assert [block.type for block in ask(server, thinking={"type": "disabled"}).content] == ["text"]


def test_what_claude_code_adds_leaves_the_prompts_start_alone(says):
    server = says(["Noon."])
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=0a1b2;"}
    system = [header, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    seen = shown(server, system=system, messages=[*ASK, {"role": "system", "content": "900 left"}])
    assert [turn["content"] for turn in seen["messages"]] == ["Be brief.", "Tides?\n\n900 left"]


def test_a_last_assistant_turn_is_continued(says):
    server = says(["noon."])
    assert ask(server, [*ASK, {"role": "assistant", "content": "At "}]).content[0].text == "noon."


def test_errors_have_anthropics_shape(says):
    server = says(["Noon."])
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for content, cause in (
        ("潮" * 3000, r"prompt is too long: \d+ tokens > 2047 maximum"),
        ([image], "only text"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=cause) as raised:
            ask(server, [{"role": "user", "content": content}])
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
