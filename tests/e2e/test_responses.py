"""OpenAI's Responses API, through the official client."""

import json

import jsonschema
import openai
import pytest
from scripted import ARGUMENTS, CALL, SCHEMA, THOUGHT, shown_to_template

TIDES = {"type": "function", "name": "tides", "parameters": SCHEMA}


def ask(server, input="Tides?", **fields):
    """The plain reply, after checking it against a stream's events."""
    fields = {"model": server.model, "input": input, "extra_body": {"seed": 1}, **fields}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        plain = client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)

    def essence(items):
        dumped = [
            item.model_dump(include={"type", "name", "namespace", "arguments", "input"})
            for item in items
        ]
        return dumped, [part.text for item in items for part in getattr(item, "content", [])]

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{plain.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert essence(done) == essence(events[-1].response.output) == essence(plain.output)
    for item in done:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        whole = (
            item.content[0].text
            if hasattr(item, "content")
            else getattr(item, "arguments", None) or item.input
        )
        assert "".join(deltas) == whole
    return plain


def test_a_plain_chat(says):
    server = says([*THOUGHT, "At", " noon."])
    reply = ask(server, store=False, include=["reasoning.encrypted_content"], prompt_cache_key="k")
    openai.types.responses.Response.model_validate(reply.to_dict())
    assert (reply.output[0].content[0].text, reply.output_text) == ("Look it up.", "At noon.")
    assert (reply.status, reply.usage.output_tokens_details.reasoning_tokens) == ("completed", 3)
    cut = ask(server, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == (
        "incomplete",
        "max_output_tokens",
        "At",
    )


def test_a_tool_round_trip(says):
    server = says([*THOUGHT, "One moment.", *CALL])
    reply = ask(server, tools=[TIDES])
    call = reply.output[2]
    assert (call.type, call.name, json.loads(call.arguments)) == (
        "function_call",
        "tides",
        ARGUMENTS,
    )

    history = [
        {"role": "developer", "content": "B"},
        {"role": "user", "content": [{"type": "input_text", "text": "?"}]},
    ]
    history += [item.to_dict() for item in reply.output]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": "Noon."}]
    assert ask(server, history, tools=[TIDES]).status == "completed"
    request = {"instructions": "A", "input": history, "reasoning": {"effort": "high"}}
    seen = shown_to_template(server, "/v1/responses", request)
    turns = [(turn["role"], turn["content"]) for turn in seen["messages"]]
    assert turns == [
        ("system", "A\n\nB"),
        ("user", "?"),
        ("assistant", "One moment."),
        ("tool", "Noon."),
    ]
    assert (seen["messages"][2]["reasoning_content"], seen["effort"]) == ("Look it up.", "xhigh")
    assert seen["messages"][2]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS


def test_namespaced_and_custom_tools_come_back_in_their_own_form(says):
    patch = "<tool_call>\n<function=patch>\n<parameter=input>\n+ a\n</parameter>\n</function>"
    server = says([*THOUGHT, "<function=sea__tides>\n</function>", patch])
    tools = [
        {"type": "namespace", "name": "sea", "description": "The sea", "tools": [TIDES]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    _, named, custom = ask(server, tools=tools).output
    assert (named.type, named.namespace, named.name) == ("function_call", "sea", "tides")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+ a")
    seen = shown_to_template(
        server, "/v1/responses", {"input": [named.to_dict(), custom.to_dict()], "tools": tools}
    )
    assert [tool["function"]["name"] for tool in seen["tools"]] == ["sea__tides", "patch"]
    assert [call["function"] for call in seen["messages"][0]["tool_calls"]] == [
        {"name": "sea__tides", "arguments": {}},
        {"name": "patch", "arguments": {"input": "+ a"}},
    ]


def test_a_structured_reply_and_a_demanded_call(says):
    server = says([*THOUGHT, "No."])
    reply = ask(server, text={"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA}})
    jsonschema.validate(json.loads(reply.output_text), SCHEMA)
    reply = ask(server, tools=[TIDES], tool_choice={"type": "function", "name": "tides"})
    jsonschema.validate(json.loads(reply.output[1].arguments), SCHEMA)


def test_nothing_is_stored(says):
    with pytest.raises(openai.BadRequestError, match="whole history"):
        ask(says(["Noon."]), previous_response_id="resp_1")
