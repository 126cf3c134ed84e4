"""Structured output, from a model that knows nothing and so tries everything."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from launcher import ApiError
from scripted import SCHEMA, THOUGHT

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Tides?"}]
NESTED = {
    "type": "object",
    "$defs": {"trip": SCHEMA},
    "properties": {
        "trips": {"type": "array", "items": {"$ref": "#/$defs/trip"}, "minItems": 1, "maxItems": 2},
        "not": {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}$"}, {"type": "null"}]},
    },
    "required": ["trips", "not"],
}
TAG = {
    "begin": "<a>",
    "content": {"type": "regex", "pattern": "[xy]"},
    "end": "</a>",
    "type": "tag",
}


def follows(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def matches(pattern):
    return lambda text: re.fullmatch(pattern, text)


FORMATS = {
    "json": ({"structured_outputs": {"json": NESTED}}, follows(NESTED)),
    "json as text": ({"guided_json": json.dumps(SCHEMA)}, follows(SCHEMA)),
    "response_format": (
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
        follows(SCHEMA),
    ),
    "regex": ({"structured_outputs": {"regex": r"潮\d{3}-[a-f]"}}, matches(r"潮\d{3}-[a-f]")),
    "choice": ({"structured_outputs": {"choice": ["ebb.", "flow|🌊"]}}, matches(r"ebb\.|flow\|🌊")),
    "ebnf": ({"structured_outputs": {"grammar": 'root ::= "(" [ab] ")"'}}, matches(r"\([ab]\)")),
    "lark": ({"structured_outputs": {"grammar": 'start: "x" ("1" | "2")'}}, matches("x[12]")),
    "tag": ({"response_format": {"type": "structural_tag", "format": TAG}}, matches("<a>[xy]</a>")),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_answer_obeys(server, name):
    fields, holds = FORMATS[name]
    fields = {"n": 8, "seed": 1, "max_tokens": 1500, "temperature": 2} | fields
    chats = server.post(CHAT, {"messages": ASK} | fields)["choices"]
    texts = server.post("/v1/completions", {"prompt": "a"} | fields)["choices"]
    answers = [choice["message"]["content"] for choice in chats] + [
        choice["text"] for choice in texts
    ]
    assert {choice["finish_reason"] for choice in chats + texts} == {"stop"}
    assert all(map(holds, answers)) and len(set(answers)) > 1, answers


def test_any_json_object(says):
    server = says(["Sure: ", '{"a": [1', ", null]}"], "--reasoning-parser", "none")
    opening = {str(id): 10 for id in server.post("/tokenize", {"prompt": '{"a": [1'})["tokens"]}
    for fields in (
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"json_object": True}},
    ):
        reply = server.post(
            CHAT, {"messages": ASK, "logit_bias": opening, "temperature": 0} | fields
        )
        assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": [1, None]}


class Verdict(pydantic.BaseModel):
    ok: bool


@pytest.mark.parametrize("thought", [THOUGHT[:2] + ["</think>"], THOUGHT, THOUGHT[:2]])
def test_the_grammar_starts_when_reasoning_ends(says, thought):
    """The last model would stop in the midst of its reasoning, and so drop the constraint."""
    server = says(thought)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.chat.completions.parse(
            model=server.model,
            messages=ASK,
            response_format=Verdict,
            seed=1,
            extra_body={"thinking_token_budget": 9},
        )
    message = reply.choices[0].message
    assert message.reasoning.startswith("Look it up.") and isinstance(message.parsed, Verdict)


def test_a_model_may_open_its_own_reasoning_first(says):
    server = says(
        ["<think>", "Hm.", "</think>"], "--reasoning-parser", "qwen3", template="{{ 'a' }}"
    )
    reply = server.post(CHAT, {"messages": ASK, "structured_outputs": {"choice": ["yes"]}})
    assert (
        reply["choices"][0]["message"]["reasoning"],
        reply["choices"][0]["message"]["content"],
    ) == ("Hm.", "yes")


def test_a_constrained_request_has_the_same_bits_in_a_crowd(server):
    def ask(i):
        fields = [{"structured_outputs": {"json": NESTED}}, {"presence_penalty": 1}, {}][i % 3]
        return server.complete("a" * (i + 1), max_tokens=60, seed=i, logprobs=2, **fields)

    alone = [ask(i) for i in range(24)]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == alone


def schema(value):
    return {"structured_outputs": {"json": value}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "object", "properties": {"a": {"not": {"type": "null"}}}}), "`not`"),
        (schema({"type": "number", "multipleOf": 0.3}), "multipleOf"),
        (schema({"allOf": [{"type": "integer"}, {"enum": [1, "a"]}]}), "allOf"),
        (schema({"anyOf": [{"type": "string"}], "maxLength": 2}), "maxLength"),
        (schema({"type": "object", "required": ["a"]}), "required"),
        (schema({"type": "nonsense"}), "nonsense"),
        ({"structured_outputs": {"regex": "("}}, "cannot be used"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "missing"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "second format"),
        ({"structured_outputs": {}}, "one of"),
        (schema(SCHEMA) | {"min_tokens": 50}, "min_tokens"),
        (schema(SCHEMA) | {"ignore_eos": True}, "ignore_eos"),
        (schema(SCHEMA) | {"allowed_token_ids": [5]}, "allowed_token_ids"),
        (schema(SCHEMA) | {"bad_words": ["port"]}, "bad_words"),
        (
            schema(SCHEMA) | {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"},
            "no answer",
        ),
    ],
)
def test_what_cannot_be_obeyed_is_refused_every_time(server, fields, cause):
    for _ in range(2):
        with pytest.raises(ApiError, match=cause) as raised:
            server.post(CHAT, {"messages": ASK} | fields)
        assert raised.value.status == 400
