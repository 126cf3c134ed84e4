"""Reasoning and tool calls in Chat Completions, through the official client."""

import json

import jsonschema
import openai
import pytest
import scripted
from scripted import ARGUMENTS, CALL, SCHEMA, THOUGHT, shown_to_template

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Tides?"}]
TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": SCHEMA}}]
SECOND_CALL = ["\n<tool_call>\n<function=tides>", "\n</function>\n</tool_call>"]


def ask(server, messages=ASK, extra=None, **fields):
    """The plain reply, after checking that the client's accumulator makes the same of a stream."""
    fields = {"model": server.model, "messages": messages, "seed": 1, "extra_body": extra, **fields}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        plain = client.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)

    def essence(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        return (
            message.content or "",
            getattr(message, "reasoning", None),
            calls,
            choice.finish_reason,
        )

    assert essence(state.current_completion_snapshot.choices[0]) == essence(plain.choices[0])
    return plain


def calls_of(reply):
    return [json.loads(call.function.arguments) for call in reply.choices[0].message.tool_calls]


def test_a_tool_round_trip(says):
    server = says([*THOUGHT, "One moment.", *CALL, *SECOND_CALL])
    assert "qwen3 for reasoning, qwen3_xml for tool calls" in server.log()
    reply = ask(server, tools=TOOLS)
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content) == ("Look it up.",) * 2
    assert (message.content, reply.choices[0].finish_reason) == ("One moment.", "tool_calls")
    assert calls_of(reply) == [ARGUMENTS, {}]
    assert len({call.id for call in message.tool_calls}) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noon."}
    history = [*ASK, message.model_dump(), result]
    assert ask(server, history, tools=TOOLS).usage.prompt_tokens > reply.usage.prompt_tokens
    _, said, answered = shown_to_template(server, CHAT, {"messages": history})["messages"]
    assert (said["reasoning_content"], answered) == ("Look it up.", result)
    assert said["tool_calls"][0]["function"] == {"name": "tides", "arguments": ARGUMENTS}


@pytest.mark.parametrize(
    ("parser", "call"),
    [
        ("hermes", ['<tool_call>\n{"name": "tides", "argu', 'ments": {"days": 2}}\n</tool_call>']),
        ("llama3_json", ['{"name": "tides", ', '"parameters": {"days": 2}}']),
    ],
)
def test_the_other_formats(says, parser, call):
    server = says(call, "--tool-call-parser", parser, "--reasoning-parser", "none")
    assert calls_of(ask(server, tools=TOOLS)) == [{"days": 2}]


def test_deepseek_reasons_without_being_opened(says):
    template = "{{ messages[0].content }}"
    for parser, reasoning in (("deepseek_r1", "Look it up."), ("qwen3", None)):
        server = says([*THOUGHT, "Noon."], "--reasoning-parser", parser, template=template)
        assert ask(server).choices[0].message.reasoning == reasoning


def test_limits_on_calls(says):
    server = says([*THOUGHT, *CALL, *SECOND_CALL])
    assert calls_of(ask(server, tools=TOOLS, parallel_tool_calls=False)) == [ARGUMENTS]
    for unparsed in (ask(server, tools=TOOLS, tool_choice="none"), ask(server, tools=[])):
        assert unparsed.choices[0].message.content == "".join(CALL + SECOND_CALL)
    [cut] = ask(server, tools=TOOLS, max_tokens=len(THOUGHT) + 3).choices
    assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == (
        "length",
        '{"port": "Br',
    )


@pytest.mark.parametrize("excludes", [False, True])
def test_whether_unusable_tools_are_shown(says, excludes):
    server = says(["Noon."], *["--exclude-tools-when-tool-choice-none"] * excludes)
    shown = shown_to_template(
        server, CHAT, {"messages": ASK, "tools": TOOLS, "tool_choice": "none"}
    )
    assert shown["tools"] == (None if excludes else TOOLS)


@pytest.mark.parametrize("parser", ["qwen3_xml", "hermes", "llama3_json", "none"])
def test_a_demanded_call_is_made_by_a_model_that_would_not(says, parser):
    server = says([*THOUGHT, "No."], "--tool-call-parser", parser)
    tools = [*TOOLS, {"type": "function", "function": {"name": "now"}}]
    named = {"type": "function", "function": {"name": "tides"}}
    for seed in range(5):
        reply = ask(server, tools=tools, tool_choice=named, seed=seed)
        assert (reply.choices[0].message.reasoning, reply.choices[0].finish_reason) == (
            "Look it up.",
            "stop",
        )
        [arguments] = calls_of(reply)
        jsonschema.validate(arguments, SCHEMA)
        reply = ask(server, tools=tools, tool_choice="required", seed=seed)
        assert reply.choices[0].finish_reason == "tool_calls" and calls_of(reply)


def test_a_strict_tool_gets_valid_arguments(says):
    server = says(
        [*THOUGHT, "Well.", *CALL[:2], "tides>\n<parameter=port>\nNowhere", CALL[5], CALL[6]]
    )
    assert calls_of(ask(server, tools=TOOLS)) == [{"port": "Nowhere"}]
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    reply = ask(server, tools=strict, parallel_tool_calls=False)
    assert reply.choices[0].message.content == "Well."
    jsonschema.validate(calls_of(reply)[0], SCHEMA)


def test_stop_strings_apply_only_after_reasoning(says):
    server = says(["Step one.", "</think>", "Yes. Step two"])
    message = ask(server, stop=["Step"]).choices[0].message
    assert (message.reasoning, message.content) == ("Step one.", "Yes. ")
    assert server.complete("a", stop=["Step"])["text"] == ""


def test_reasoning_can_be_hidden_or_turned_off(says):
    server = says(["Look", " it up.", "</think>", "Noon."])
    hidden = ask(server, extra={"include_reasoning": False}).choices[0].message
    assert (hidden.reasoning, hidden.content) == (None, "Noon.")
    for fields in (
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert ask(server, extra=fields).choices[0].message.content.startswith("Look")


def test_a_budget_ends_reasoning(says):
    words = [f"word{i} " for i in range(30)]
    server = says([*words, "</think>", "Noon."])
    for budget, kept in ((12, 12), (0, 0), (-1, 30)):
        reply = ask(server, extra={"thinking_token_budget": budget})
        message = reply.choices[0].message
        assert (message.reasoning or "", message.content) == (
            "".join(words[:kept]).strip(),
            "Noon.",
        )
        assert reply.usage.completion_tokens_details.reasoning_tokens == kept


@pytest.mark.parametrize("budget", [2, 3, 4])
def test_a_budget_leaves_a_begun_call_alone(says, budget):
    reply = ask(says(["Need it.", *CALL]), tools=TOOLS, extra={"thinking_token_budget": budget})
    assert (reply.choices[0].message.reasoning, calls_of(reply)) == ("Need it.", [ARGUMENTS])


def test_broken_calls_in_history_still_render(says):
    server = says(["Noon."])
    for sent, shown in (('{"path": "a.c', {"arguments": '{"path": "a.c'}), ("", {}), ("[]", {})):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": sent}}
        request = {"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}, *ASK]}
        assert server.post(CHAT, request)["choices"]
        [seen] = shown_to_template(server, CHAT, request)["messages"][1]["tool_calls"]
        assert seen["function"]["arguments"] == shown


def test_late_instructions_join_the_turn_before(says):
    server = says(["Noon."])
    history = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *ASK]
    history += [{"role": "assistant", "content": "?"}, {"role": "tool", "content": "12"}]
    history += [{"role": "system", "content": "900 tokens left"}]
    shown = shown_to_template(server, CHAT, {"messages": history})["messages"]
    assert [m["content"] for m in shown] == ["A\n\nB", "Tides?", "?", "12\n\n900 tokens left"]
    first, second = (
        server.post("/tokenize", {"messages": messages, "add_generation_prompt": False})["tokens"]
        for messages in (history, history + history[3:])
    )
    assert second[: len(first)] == first


def test_an_effort_becomes_the_nearest_that_the_template_has(says):
    server = says(["Noon."])
    for asked, given in (("minimal", "low"), ("low", "low"), ("high", "xhigh"), ("max", "xhigh")):
        shown = shown_to_template(server, CHAT, {"messages": ASK, "reasoning_effort": asked})
        assert (shown["effort"], shown["thinking"]) == (given, True)


def test_a_request_brings_a_template_only_if_trusted(says):
    request = {"messages": ASK, "chat_template": "{{ messages[0].content }}"}
    with pytest.raises(scripted.ApiError, match="--trust-request-chat-template"):
        says(["Noon."]).post("/tokenize", request)
    server = says(["Noon."], "--trust-request-chat-template")
    assert server.post("/tokenize", request) == server.post("/tokenize", {"prompt": "Tides?"})
