"""Measures how many tokens a step of speculation yields, on code, editing and prose.

Requests go one at a time. The server needs real weights and a chat template. Example:

    acceptance.py --temperature 0 -- build/plait serve MODEL --speculative-config.method ngram
"""

import argparse
import http.client
import json
import re
import time
from collections import Counter

from serving import serve

FUNCTION = '''def highest_tides(readings, count):
    """Returns the days with the highest water, highest first."""
    by_day = {}
    for reading in readings:
        day = reading.time.date()
        if day not in by_day or reading.height > by_day[day]:
            by_day[day] = reading.height
    ranked = sorted(by_day, key=by_day.get, reverse=True)
    return ranked[:count]
'''
NOTICE = (
    "The ferry will not sail on Tuesday, becuase the harbour is being dredged. Passengers who have "
    "tickets for that day can use them on any other crossing this month, or ask for there money "
    "back at the office on the quay. The bus to the north pier will run as usual, and we are sorry "
    "for any trouble that this may cuase."
)
PROMPTS = {
    "code": [
        "Write a Python class for a queue of fixed capacity, with push, pop and peek.",
        "Write a C function that merges two sorted arrays of integers into a third.",
        "Write a Python function that reads a CSV file and returns the mean of each column.",
    ],
    "editing": [
        f"Rename `readings` to `samples`, and show the whole function.\n\n{FUNCTION}",
        f"Add type hints to this function, and change nothing else.\n\n{FUNCTION}",
        f"Correct the spelling in this notice, and show all of it.\n\n{NOTICE}",
    ],
    "prose": [
        "Tell a story about a lighthouse keeper who finds a locked box on the shore.",
        "Explain to a child why the sea is salty and rivers are not.",
        "Write a letter that invites an old friend to spend a week in the mountains.",
    ],
}
COUNTERS = {"rounds": "drafts", "drafted": "draft_tokens", "accepted": "accepted_tokens"}


class Client:
    def __init__(self, port: int, max_tokens: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.max_tokens = max_tokens

    def counters(self) -> Counter[str]:
        self.connection.request("GET", "/metrics")
        metrics = self.connection.getresponse().read().decode()
        found = dict(re.findall(r"^vllm:spec_decode_num_(\w+)_total{.*} (\S+)", metrics, re.M))
        return Counter({key: int(float(found.get(name, 0))) for key, name in COUNTERS.items()})

    def decode(self, prompt: str, temperature: float) -> tuple[int, float]:
        """The tokens after the first, which is the prefill's, and the seconds that they took."""
        request = {
            "messages": [{"role": "user", "content": prompt}],
            "temperature": temperature,
            "seed": 1,
            "max_tokens": self.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        self.connection.request("POST", "/v1/chat/completions", json.dumps(request))
        response = self.connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"the server refused a request: {response.read().decode()}")
        events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        arrivals = [(event["usage"]["completion_tokens"], time.perf_counter()) for event in events]
        first = next(seconds for tokens, seconds in arrivals if tokens > 0)
        return arrivals[-1][0] - 1, arrivals[-1][1] - first


def measure(client: Client, prompts: list[str], temperature: float) -> str:
    before = client.counters()
    answers = [client.decode(prompt, temperature) for prompt in prompts]
    tokens, seconds = map(sum, zip(*answers, strict=True))
    counts = client.counters() - before
    # A step gives one token besides its accepted drafts, also when it had none to verify.
    steps = tokens - counts["accepted"]
    return (
        f"{tokens / steps:.2f} tokens a step, {tokens / seconds:.1f} tokens/s, "
        f"{counts['accepted']} of {counts['drafted']} drafts accepted in {counts['rounds']} rounds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--temperature", type=float, action="append", help="default: 0 and 0.7")
    parser.add_argument("--max-tokens", type=int, default=200, help="of each answer")
    parser.add_argument("command", nargs="+", help="starts the server; --port is added")
    args = parser.parse_args()

    with serve(args.command) as port:
        client = Client(port, args.max_tokens)
        for temperature in args.temperature or (0, 0.7):
            for kind, prompts in PROMPTS.items():
                figures = measure(client, prompts, temperature)
                print(f"{kind} at temperature {temperature}: {figures}", flush=True)


if __name__ == "__main__":
    main()
