"""Checks that the server's cost grows no faster than a request.

Each kind of request is sent at a large but usual size, and at ten times that, to a fresh server.
A row fails if the processor time or the peak memory grows more than twice as fast as the job.
Flags after `--` go to `plait serve`.
"""

import argparse
import contextlib
import http.client
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

import small_server

Body = dict[str, object]
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
SCALE = 10
RUNS = 3
MOST_GROWTH = 2 * SCALE
# Costs below these are noise, and count as these.
LEAST_SECONDS = 0.002
LEAST_MIB = 1.0
SENTENCE = "The tide turns twice a day, and the harbour master writes it down. "
# Only the tail of a prompt runs, so that the model's own time stays out.
SHORT = {"truncate_prompt_tokens": 8, "max_tokens": 1, "seed": 1}
LONG = {"ignore_eos": True, "seed": 1, "stream": True}
FLAGS = [
    "--device",
    "cpu",
    "--threads",
    "1",
    "--no-speculation",
    "--num-gpu-blocks-override",
    "600",
]


def turns(count: int, text: str = SENTENCE) -> list[Body]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i in range(count | 1)]


def chat(**fields: object) -> Body:
    return (
        {"messages": turns(1), "chat_template_kwargs": {"enable_thinking": False}} | SHORT | fields
    )


def keys(count: int, value: object = 1) -> Body:
    return {f"key_{i:07}": value for i in range(count)}


def record(count: int, required: bool = True) -> Body:
    properties = keys(count, {"type": "string"})
    return {"type": "object", "properties": properties, "required": [*properties] * required}


def tools(count: int) -> list[Body]:
    functions = (
        {"name": f"tool_{i}", "description": SENTENCE, "parameters": record(4)}
        for i in range(count)
    )
    return [{"type": "function", "function": function} for function in functions]


def called(arguments: str) -> list[Body]:
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*turns(1), {"role": "assistant", "tool_calls": [call]}, *turns(1)]


def formatted(**format: object) -> Body:
    return chat(structured_outputs=format)


def words(count: int) -> list[str]:
    return [f"word {i * 7919}" for i in range(count)]


@dataclass
class Case:
    name: str
    usual: int
    make: Callable[[int], Body]
    path: str = CHAT


CASES = [
    Case("messages", 1000, lambda n: chat(messages=turns(n))),
    Case(
        "system messages",
        1000,
        lambda n: chat(messages=[{"role": "system", "content": SENTENCE}] * n + turns(1)),
    ),
    Case(
        "parts of a message",
        1000,
        lambda n: chat(
            messages=[{"role": "user", "content": [{"type": "text", "text": SENTENCE}] * n}]
        ),
    ),
    Case("Messages turns", 1000, lambda n: {"messages": turns(n)}, "/v1/messages/count_tokens"),
    Case(
        "prose, bytes", 400_000, lambda n: chat(messages=turns(1, SENTENCE * (n // len(SENTENCE))))
    ),
    Case("one word, bytes", 100_000, lambda n: chat(messages=turns(1, "ta" * (n // 2)))),
    Case("spaces, bytes", 100_000, lambda n: chat(messages=turns(1, " " * n + "."))),
    Case("tools", 128, lambda n: chat(tools=tools(n))),
    Case("tools, one required", 32, lambda n: chat(tools=tools(n), tool_choice="required")),
    Case("keys of the body", 5000, lambda n: chat(**keys(n))),
    Case("keys beside a huge number", 5000, lambda n: chat(metadata=keys(n) | {"n": 10**30})),
    Case("objects beside a huge number", 5000, lambda n: chat(metadata=[{}] * n + [10**30])),
    Case("keys of a call", 5000, lambda n: chat(messages=called(json.dumps(keys(n))))),
    Case("template variables", 25, lambda n: chat(chat_template_kwargs=keys(n))),
    Case("keys of a variable", 5000, lambda n: chat(chat_template_kwargs={"a": keys(n)})),
    Case("stop strings", 25, lambda n: chat(stop=words(n), max_tokens=256, ignore_eos=True)),
    Case(
        "a stop string, bytes", 400, lambda n: chat(stop="a" * n, max_tokens=256, ignore_eos=True)
    ),
    Case("bad words", 100, lambda n: chat(bad_words=words(n))),
    Case("choices", 12, lambda n: {"prompt": "a", "n": n, "max_tokens": 32} | LONG, TEXT),
    Case("prompts", 400, lambda n: {"prompt": words(n), "max_tokens": 1} | LONG, TEXT),
    Case(
        "tokens with logprobs",
        100,
        lambda n: {"prompt": "a", "logprobs": 20, "max_tokens": n} | LONG,
        TEXT,
    ),
    Case("tokens to decode", 100_000, lambda n: {"tokens": [300] * n}, "/detokenize"),
    Case("required properties", 100, lambda n: formatted(json=record(n))),
    Case("optional properties", 20, lambda n: formatted(json=record(n, required=False))),
    Case("values of an enum", 500, lambda n: formatted(json={"enum": words(n)})),
    Case("choices of a format", 500, lambda n: formatted(choice=words(n))),
    Case("a regex, bytes", 500, lambda n: formatted(regex="[a-f]\\d" * (n // 7))),
]


def post(port: int, path: str, body: Body) -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body))
        reply = connection.getresponse()
        text = reply.read()
    if reply.status != 200:
        raise ValueError(f"{reply.status} {text[:300].decode(errors='replace')}")


def measure_once(binary: str, flags: list[str], case: Case, size: int) -> tuple[float, float]:
    """The seconds of processor time, and the MiB, that one request adds."""
    with small_server.serve(binary, FLAGS + flags) as server:
        post(server.port, CHAT, formatted(regex="a"))  # Pays for what is set up on first use.
        seconds, mib = server.cpu_seconds(), server.memory_mib("VmHWM")
        post(server.port, case.path, case.make(size))
        return server.cpu_seconds() - seconds, server.memory_mib("VmHWM") - mib


def measure(binary: str, flags: list[str], case: Case, size: int) -> tuple[float, float]:
    """The least of several runs, since a busy machine only ever adds."""
    seconds, mib = zip(*(measure_once(binary, flags, case, size) for _ in range(RUNS)), strict=True)
    return min(seconds), min(mib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plait", default="build/plait", help="the binary")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("flags", nargs="*", help="for plait serve")
    args = parser.parse_args()

    failed = []
    print(
        f"{'':30}{'usual':>8}{'ms':>8}{'at 10x':>8}{'ratio':>7}{'MiB':>7}{'at 10x':>8}{'ratio':>7}"
    )
    for case in (case for case in CASES if args.only in case.name):
        try:
            (seconds, mib), (more_seconds, more_mib) = (
                measure(args.plait, args.flags, case, case.usual * scale) for scale in (1, SCALE)
            )
        except (ValueError, OSError) as error:
            print(f"{case.name:30}{error}")
            failed.append(case.name)
            continue
        slower, larger = more_seconds / max(seconds, LEAST_SECONDS), more_mib / max(mib, LEAST_MIB)
        print(
            f"{case.name:30}{case.usual:8}{1e3 * seconds:8.1f}{1e3 * more_seconds:8.1f}"
            f"{slower:7.1f}{mib:7.1f}{more_mib:8.1f}{larger:7.1f}",
            flush=True,
        )
        if max(slower, larger) > MOST_GROWTH:
            failed.append(case.name)
    if failed:
        sys.exit(f"refused, or growing faster than the job: {', '.join(failed)}")


if __name__ == "__main__":
    main()
