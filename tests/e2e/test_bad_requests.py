"""Requests that are wrong disturb no other."""

import socket

import pytest
from launcher import ApiError

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GOOD = {"prompt": "The tide", "max_tokens": 1500, "seed": 1, "ignore_eos": True}

# The route, the body, and the field to blame.
BAD = [
    (TEXT, b"{", None),
    (TEXT, b"[]", None),
    (TEXT, b'{"prompt": "\xff"}', None),
    (TEXT, b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", None),
    (TEXT, {}, "prompt"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": [1, 10**6]}, "prompt"),
    (TEXT, {"prompt": [[1], [-1]]}, "prompt"),
    (TEXT, {"prompt": [1] * 2048, "max_tokens": 1}, "input_tokens"),
    (TEXT, GOOD | {"max_tokens": 2048}, "max_tokens"),
    (TEXT, GOOD | {"max_tokens": 2**40}, "max_tokens"),
    (TEXT, GOOD | {"temperature": -1}, "temperature"),
    (TEXT, GOOD | {"top_p": 0}, "top_p"),
    (TEXT, GOOD | {"top_k": "many"}, "top_k"),
    (TEXT, GOOD | {"logprobs": 21}, "logprobs"),
    (TEXT, GOOD | {"stop": [""]}, "stop"),
    (TEXT, GOOD | {"use_beam_search": True}, "use_beam_search"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "?"}]}, "messages[0].role"),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, "tool_choice"),
    ("/detokenize", {"tokens": [0.5]}, "tokens"),
]


def refusal(server, method, path, body=None):
    with pytest.raises(ApiError) as raised, server.open(method, path, body):
        pass
    return raised.value


def test_bad_requests_get_a_400_beside_a_running_stream(server):
    expected = server.post(TEXT, GOOD)["choices"][0]["text"]
    stream = server.stream(TEXT, GOOD)
    events = [next(stream)]
    for path, body, field in BAD:
        refused = refusal(server, "POST", path, body)
        assert (refused.status, refused.error["param"]) == (400, field), refused
        assert refused.error["message"] and refused.error["type"] == "BadRequestError"
    assert "".join(event["choices"][0]["text"] for event in [*events, *stream]) == expected


def test_unknown_models_routes_and_methods(server):
    assert refusal(server, "POST", TEXT, GOOD | {"model": "other"}).status == 404
    assert TEXT in refusal(server, "GET", "/v1/nothing").error["message"]
    assert refusal(server, "GET", TEXT).status == 405


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
    ],
)
def test_bad_http(server, sent, status):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(sent)
        assert connection.recv(1024).startswith(b"HTTP/1.1 %d " % status)
