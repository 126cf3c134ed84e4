"""Within a layout, nothing but a request changes its bits. Stages and replicas change none."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from deepseek import serving
from deepseek.serving import PLAIN, TEXT, UNCACHED
from parity.drafters_cases import PAIRS, Pair, changed
from ranks import layout
from speculating import accepted, drafted, speculate, write_pair

ids = functools.partial(serving.ids, tokens=300)
HOT = {"temperature": 2, "return_token_ids": True, "ignore_eos": True, "max_tokens": 30}
# Each takes its own way through the sampler, and the first two exchange only the best logits.
FIELDS = [
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9, "n": 2},
    {"logprobs": 2, "prompt_logprobs": 1},
    {"logprobs": 2, "top_p": 0.95},
    {"logprobs": 0, "repetition_penalty": 1.5, "logit_bias": {"10": 3}},
    {"structured_outputs": {"regex": "([a-z]{2,9} ){20}"}, "ignore_eos": False},
    {"prompt": [ids(-i, 40 + i) for i in range(4)], "max_tokens": 160, "top_k": 64},
]
REQUESTS = [
    HOT | {"prompt": ids("shared", 270) + ids(i, 7 * i + 1), "seed": i} | fields
    for i, fields in enumerate(FIELDS)
]
SMALL = ("--max-model-len", 384, "--max-num-seqs", 8)

FOUR_WAYS = {"num_attention_heads": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
MTP = changed(PAIRS["mtp-moe-stacked"].target, **FOUR_WAYS, head_dim=128, hidden_size=512)
MODELS = PAIRS | {"mtp": Pair("mtp", MTP)}


@pytest.fixture(scope="module")
def model(tmp_path_factory, deepseek_model):
    """`model(name)` gives a folder, and the flags for its drafter."""

    @functools.cache
    def write(name):
        if name == "dspark":
            return deepseek_model("four-ways"), speculate("dspark", 3)
        folder, keys = write_pair(MODELS[name], tmp_path_factory.mktemp("pair"))
        return folder, speculate(MODELS[name].method, 3, **keys)

    return write


def choices(server, request):
    return server.post(TEXT, request)["choices"]


@pytest.fixture(scope="module")
def alone(plait, model):
    """Each request by itself, in one chunk, eagerly, with nothing cached or drafted."""

    @functools.cache
    def answer(name, ranks):
        flags = (PLAIN, UNCACHED, "--enforce-eager", *layout(plait, ranks))
        with plait.serve(model(name)[0], *SMALL, *flags) as server:
            # Asking for logprobs makes ranks exchange all their logits.
            return [choices(server, {"logprobs": 0} | request) for request in REQUESTS]

    return answer


def as_asked(replies):
    pairs = zip(replies, REQUESTS, strict=False)
    return [[c if "logprobs" in r else c | {"logprobs": None} for c in own] for own, r in pairs]


@pytest.mark.parametrize(
    ("name", "ranks", "equal"),
    [
        ("mtp", "TP2", "TP2"),
        ("mtp", "TP4", "TP4"),
        ("mtp", "EP4-DCP4", "EP4-DCP4"),
        ("mtp", "PP2", "TP1"),
        ("mtp", "DP2", "TP1"),
        ("mtp", "TP2-PP2-DP2", "TP2"),
        ("dspark", "PP2", "TP1"),
        ("dspark", "TP2-DCP2", "TP2-DCP2"),
        ("dspark", "TP4-DCP4-PP2", "TP4-DCP4"),
        ("eagle3-input-ids-normed", "PP4", "TP1"),
        ("eagle3-default-layers", "TP2", "TP2"),
        ("dflash-sliding-then-full", "TP2-PP3", "TP2"),
        ("draft-model-hybrid", "TP2-PP2", "TP2"),
    ],
)
def test_a_crowd_under_pressure(plait, model, alone, name, ranks, equal):
    folder, drafter = model(name)
    expected = as_asked(alone(name, equal))
    flags = (*SMALL, *drafter, "--max-num-batched-tokens", 96, *layout(plait, ranks))
    with plait.serve(folder, *flags) as server:
        state_blocks = server.state_blocks()
    # The four long answers grow to four pages each.
    cramped = ("--num-gpu-blocks-override", 4 * (state_blocks + 3))
    with plait.serve(folder, *flags, *cramped) as server:
        assert [choices(server, request) for request in REQUESTS[:2]] == expected[:2]
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        with ThreadPoolExecutor(len(REQUESTS)) as clients:
            assert list(clients.map(functools.partial(choices, server), REQUESTS)) == expected
        assert choices(server, REQUESTS[-1]) == expected[-1]  # By themselves, they surely collide.
        assert 0 < accepted(server) < drafted(server)
        assert "DP" in ranks or server.metric("vllm:num_preemptions_total") > 0


def test_a_request_goes_to_the_replica_that_holds_its_prefix(plait, tiny_model):
    flags = (*tiny.FLAGS, "--enable-prompt-tokens-details", *layout(plait, "DP3"))
    with plait.serve(tiny_model, *flags) as server:

        def cached(key, length):
            reply = server.post(TEXT, {"prompt": ids(key, length), "max_tokens": 1})
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached(key, 200) for key in range(5)] == [0] * 5
        assert [cached(key, 300) for key in (4, 4, 1, 3, 0, 2)] == [192, 256, 192, 192, 192, 192]


@pytest.mark.parametrize("ranks", ["PP2", "DP2"])
def test_embeddings(plait, model, ranks):
    def embed(*flags):
        pooling = ("--runner", "pooling", "--pooler-config.pooling_type", "MEAN")
        with plait.serve(model("mtp")[0], *pooling, *SMALL, PLAIN, *flags) as server:
            return server.post("/v1/embeddings", {"input": [ids(n, n) for n in (5, 90, 200)]})

    assert embed(*layout(plait, ranks))["data"] == embed()["data"]
