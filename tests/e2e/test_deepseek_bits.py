"""Nothing but the request itself changes a bit of DeepSeek-V4.1's reply."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from deepseek.serving import FAST_DEVICES, PLAIN, TEXT, UNCACHED, UNROUNDED, ids, on
from speculating import accepted, drafted, rounds, speculate

# So hot that a random drafter, which has the target's noise, is often right.
HOT = {"temperature": 2, "logprobs": 3, "return_token_ids": True, "ignore_eos": True}

# From the last source of records on, the last token reaches back 13 rows in window-5, 79 in
# 24-heads and 208 in one-head. Prefill may skip those layers for all earlier rows.
STEM = ids("stem", 450)
PROMPTS = [
    STEM,
    STEM + ids("next turn", 71),
    STEM[:200] + ids("fork", 1),
    STEM[:200] + ids("second fork", 90),
    STEM[:192] + ids("just past a snapshot", 1),
    *(ids(length, length) for length in (1, 2, 63, 64, 65)),
]
# An answer's last steps have fewer drafts, and more of them do on a GPU, which runs a step ahead.
REQUESTS = [HOT | {"prompt": p, "seed": i, "max_tokens": 30 + i} for i, p in enumerate(PROMPTS)]
MODELS = {
    "window-5": ("window-5",),
    "window-5-unrounded": ("window-5", *UNROUNDED),
    "one-head": ("one-head",),
    "24-heads": ("24-heads",),
}


def reply(server, request):
    [choice] = server.post(TEXT, request)["choices"]
    return choice["token_ids"], choice["logprobs"]


def in_turn(server, requests=REQUESTS):
    return [reply(server, request) for request in requests]


def together(server, requests=REQUESTS):
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(functools.partial(reply, server), requests))


class Served:
    """One checkpoint on one device."""

    def __init__(self, plait, folder, *flags):
        self.serve = functools.partial(plait.serve, folder, *flags)

    @functools.cached_property
    def expected(self):
        """Each request alone and in one chunk. Prompt logprobs need every layer on every row."""
        with self.serve(PLAIN, UNCACHED, "--enforce-eager", "--max-num-seqs", 1) as server:
            return in_turn(server, [request | {"prompt_logprobs": 0} for request in REQUESTS])


@pytest.fixture(scope="module", params=FAST_DEVICES)
def served(request, plait, deepseek_model):
    @functools.cache
    def make(name):
        shape, *flags = MODELS[name]
        return Served(plait, deepseek_model(shape), *on(plait, request.param), *flags)

    return make


@pytest.mark.parametrize("name", MODELS)
def test_the_short_cut_of_prefill(served, name):
    with served(name).serve(PLAIN, UNCACHED) as server:
        assert in_turn(server) == served(name).expected


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("window-5", 64), ("window-5-unrounded", 77), ("one-head", 129), ("24-heads", 200)],
)
def test_a_batch_in_chunks(served, name, tokens):
    limits = ("--max-num-seqs", 8, "--max-num-batched-tokens", tokens)
    with served(name).serve(PLAIN, UNCACHED, *limits) as server:
        assert together(server) == served(name).expected


@pytest.mark.parametrize("name", MODELS)
def test_hits(served, name):
    """A window is kept only in snapshots, so the first fork finds nothing and leaves one."""
    with served(name).serve(PLAIN) as server:
        hits = []
        for request, expected in [*zip(REQUESTS, served(name).expected, strict=True)][:5] * 2:
            before = server.metric("vllm:prefix_cache_hits_total")
            assert reply(server, request) == expected
            hits.append(server.metric("vllm:prefix_cache_hits_total") - before)
    assert hits == [0, 448, 0, 192, 192, 448, 512, 192, 256, 192]


@pytest.mark.parametrize(
    ("name", "speculation"),
    [
        ("window-5", (PLAIN,)),
        ("window-5", speculate("dspark", 3)),
        ("one-head", speculate("dspark", 7)),
    ],
    ids=["plain", "dspark", "dspark-long-window"],
)
def test_preemption(served, name, speculation):
    requests = [HOT | {"prompt": ids(i, 61 + i), "seed": i, "max_tokens": 140} for i in range(4)]
    with served(name).serve(*speculation, UNCACHED) as server:
        expected = together(server, requests)
        assert server.metric("vllm:num_preemptions_total") == 0
        state_blocks = server.state_blocks()
    # Each sequence grows to four pages.
    cramped = ("--max-model-len", 256, "--num-gpu-blocks-override", 4 * (state_blocks + 3))
    with served(name).serve(*speculation, *cramped) as server:
        assert together(server, requests) == expected
        assert server.metric("vllm:num_preemptions_total") > 0


@pytest.mark.parametrize(
    ("name", "drafts"), [("window-5", 3), ("window-5-unrounded", 1), ("one-head", 7)]
)
def test_dspark(served, name, drafts):
    flags = (*speculate("dspark", drafts), "--max-num-seqs", 8, "--max-num-batched-tokens", 128)
    with served(name).serve(*flags) as server:
        assert together(server) == served(name).expected
        assert drafted(server) > 0.75 * drafts * rounds(server)
        assert accepted(server, min(drafts - 1, 2)) > 0 and accepted(server, 0) < rounds(server)


@pytest.mark.parametrize("name", ["window-5", "24-heads"])
def test_ngram(served, name):
    """Three tokens repeat often, and a rejected draft must leave no trace in a window of five."""
    few = [request | {"allowed_token_ids": [10, 11, 12]} for request in REQUESTS[5:]]
    with served(name).serve(PLAIN) as server:
        expected = together(server, few)
    with served(name).serve(*speculate("ngram", 7, prompt_lookup_min=1)) as server:
        assert together(server, few) == expected
        assert 0 < accepted(server) < drafted(server)


def test_the_cache_type_decides_on_rounding(served):
    default = served("window-5")
    assert default.expected[-1] != served("window-5-unrounded").expected[-1]
    for name in ("fp8", "fp8_ds_mla"):
        with default.serve(PLAIN, "--kv-cache-dtype", name) as server:
            assert reply(server, REQUESTS[-1]) == default.expected[-1]
