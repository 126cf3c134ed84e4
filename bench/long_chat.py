"""Times the turns of one long chat, as a client sees them, and the share that precedes the engine.

The text is Python's own library. The server needs a tokenizer and a chat template. Example:

    long_chat.py --tokens 100000 -- build/plait serve MODEL --enable-prompt-tokens-details
"""

import argparse
import http.client
import json
import re
import statistics
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serving import serve

TURNS = 7
HISTORY_BYTES = 2000  # Of a message.
ADDED_BYTES = 400  # Of a turn's two, which make about 200 tokens.


def texts(size: int) -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        text = path.read_text(errors="replace")
        yield from (text[at : at + size] for at in range(0, len(text) - size, size))


class Client:
    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(self, path: str, body: dict[str, Any]) -> tuple[Any, float]:
        data = json.dumps(body).encode()
        start = time.perf_counter()
        self.connection.request("POST", path, data)
        reply = json.load(self.connection.getresponse())
        if "error" in reply:
            raise SystemExit(f"the server refused a request: {reply}")
        return reply, time.perf_counter() - start

    def engine_seconds(self) -> float:
        self.connection.request("GET", "/metrics")
        metrics = self.connection.getresponse().read().decode()
        return float(re.findall(r"time_to_first_token_seconds_sum.* (\S+)", metrics)[0])


def measure(client: Client, tokens: int) -> None:
    messages: list[dict[str, str]] = []
    history, added = texts(HISTORY_BYTES), texts(ADDED_BYTES)

    def add_turn(source: Iterator[str]) -> None:
        roles = ("assistant", "user") if messages else ("system", "user")
        messages.extend({"role": role, "content": next(source)} for role in roles)

    add_turn(history)
    while client.post("/tokenize", {"messages": messages})[0]["count"] < tokens:
        add_turn(history)
    request = {"messages": messages, "max_tokens": 1}
    client.post("/v1/chat/completions", request)
    totals, outside = [], []
    for _ in range(TURNS):
        add_turn(added)
        before = client.engine_seconds()
        reply, seconds = client.post("/v1/chat/completions", request)
        totals.append(1000 * seconds)
        outside.append(1000 * (seconds - (client.engine_seconds() - before)))
    print(f"{len(messages)} messages; the last turn's usage is {reply['usage']}")
    print(f"first token: {statistics.median(totals):.1f} ms, the median of {TURNS} turns")
    print(f"of that, HTTP, JSON, templating and tokenising: {statistics.median(outside):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("command", nargs="+", help="starts the server; --port is added")
    args = parser.parse_args()
    with serve(args.command) as port:
        measure(Client(port), args.tokens)


if __name__ == "__main__":
    main()
