"""What the tests of traces and timelines share."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from deepseek import serving
from launcher import START_TIMEOUT_S
from parity import faults
from parity.drafters_cases import PAIRS, Pair, changed

TEXT = "/v1/completions"
SMALL = ("--max-model-len", 384, "--max-num-seqs", 4)
HEADS = {"num_attention_heads": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
# A layer of Gated DeltaNet and one of attention, both with experts, and an MTP head.
HYBRID = Pair("mtp", changed(PAIRS["mtp-moe-stacked"].target, **HEADS, head_dim=128))


def ids(key, count):
    return serving.ids(key, count, tokens=300)


COMMON = {"return_token_ids": True, "ignore_eos": True, "max_tokens": 10, "seed": 1}
AS_IDS = {"return_tokens_as_token_ids": True}
REQUESTS = [
    COMMON | {"prompt": ids("a", 140), "temperature": 0, "request_id": "first"},
    COMMON | {"prompt": ids("a", 140) + ids("b", 9), "top_k": 3, "n": 2},
    COMMON | {"prompt": ids("c", 59), "logprobs": 2, "prompt_logprobs": 1} | AS_IDS,
    COMMON | {"prompt": ids("d", 5), "repetition_penalty": 1.5, "logit_bias": {"10": 100}},
]


def send(server, requests=REQUESTS, together=False):
    with ThreadPoolExecutor(len(requests) if together else 1) as pool:
        return list(pool.map(lambda request: server.post(TEXT, request)["choices"], requests))


def record(plait, folder, path, *flags, requests=REQUESTS, together=False):
    """Serves the requests with a trace, and returns their choices."""
    with plait.serve(folder, *SMALL, "--trace", path, *flags) as server:
        return send(server, requests, together)


def read(path, kind=None):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [record for record in records if kind in (None, record["type"])]


def tool(plait, *arguments):
    """Runs `plait trace` with these."""
    command = [str(word) for word in (plait.binary, "trace", *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=START_TIMEOUT_S)


def altered(folder, copy, ending, change):
    """A copy of a checkpoint, in which `change` has edited the target's tensor with that ending."""
    shutil.copytree(folder, copy)
    names = [name for path in copy.glob("*.safetensors") for name in faults.load_file(path)]
    [name] = [name for name in names if name.endswith(ending) and not name.startswith("mtp.")]

    def edit(tensor):
        change(tensor)
        return tensor

    faults.rewrite(None, name, edit).plant(copy)
    return copy
