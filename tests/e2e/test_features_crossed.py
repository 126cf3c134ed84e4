"""Every pair of features together, against the same model with none of them, bit for bit."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from pairwise import covering
from parity import checkpoints, fp8, quantised_cases
from parity.cases import BASE, EXPERTS, SHARED, Case
from parity.drafters_cases import BLOCK, DFLASH, EAGLE3, NARROW, TAPS, alternating, changed
from ranks import layout
from speculating import accepted, drafted, speculate

VOCABULARY = NARROW["vocab_size"]
PLAIN = BASE | NARROW | {"num_hidden_layers": 4, "head_dim": 64, "num_key_value_heads": 1}
HEADS = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID = alternating(4, **NARROW, **HEADS, mtp_num_hidden_layers=1)
FAMILIES = {
    "llama": Case("LlamaForCausalLM", PLAIN),
    "qwen2": Case("Qwen2ForCausalLM", PLAIN),
    "qwen3": Case("Qwen3ForCausalLM", PLAIN),
    "qwen3_moe": Case("Qwen3MoeForCausalLM", PLAIN | EXPERTS),
    "qwen3_next": Case("Qwen3NextForCausalLM", HYBRID | SHARED),
    "qwen3.5": Case("Qwen3_5ForCausalLM", HYBRID),
    "qwen3.5_moe": Case("Qwen3_5MoeForCausalLM", HYBRID | SHARED),
    "deepseek": None,
}
# By the name that start-up gives each.
FORMATS = {
    "BF16": None,
    "FP8 128x128": fp8.DECLARATION,
    "FP8 per channel": quantised_cases.compressed_tensors(quantised_cases.CT_FP8_DYNAMIC),
    "INT8": quantised_cases.compressed_tensors(quantised_cases.CT_INT8_DYNAMIC),
    "INT4": quantised_cases.GPTQ | {"group_size": 64, "sym": False},
    "NVFP4": quantised_cases.CASES["ct-nvfp4"].declaration,
    "MXFP4": quantised_cases.CASES["ct-mxfp4"].declaration,
    "DeepSeek's": None,
}
DRAFTERS = {
    "none": None,
    "ngram": None,
    "mtp": None,
    "dspark": None,
    "eagle3": changed(EAGLE3, **{TAPS: [1, 2, 3]}, draft_vocab_size=VOCABULARY),
    "dflash": changed(
        DFLASH, num_target_layers=4, dflash_config=BLOCK | {"target_layer_ids": [0, 1, 3]}
    ),
    "draft_model": changed(FAMILIES["qwen3"], num_hidden_layers=1, model_type="qwen3"),
}
WORDS = {"type": "array", "items": {"type": "string"}, "minItems": 40}
GRAMMARS = {"free": None, "regex": {"regex": "([ -~]{2,9} ){60}"}, "json": {"json": WORDS}}
FACTORS = {
    "family": FAMILIES,
    "format": FORMATS,
    "drafter": DRAFTERS,
    "grammar": GRAMMARS,
    "chunk": (72, 200, 1024),
    "prefixes": ("cached", "uncached"),
    "kv": ("bfloat16", "fp8"),
    "ranks": ("TP1", "TP2", "EP2", "TP2-DCP2", "PP2", "DP2"),
}
DEEPSEEK = {
    "family": {"deepseek"},
    "format": {"DeepSeek's"},
    "drafter": {"dspark", "ngram", "none"},
}
DEEPSEEK_ONLY = {"deepseek", "DeepSeek's", "dspark"}


def fit(a, b):
    both = dict([a, b])
    if DEEPSEEK_ONLY & set(both.values()):
        return all(value in DEEPSEEK.get(name, {value}) for name, value in both.items())
    if both.get("drafter") == "mtp" and "family" in both:
        return "mtp_num_hidden_layers" in FAMILIES[both["family"]].settings
    return True


def write_target(row, folder):
    case = FAMILIES[row["family"]]
    config = checkpoints.make_config(case).to_diff_dict() | {"architectures": [case.architecture]}
    tiny.write_folder(folder, tiny.train_tokenizer(size=VOCABULARY))
    config["quantization_config"] = FORMATS[row["format"]]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def drafter_flags(method, folder):
    if method == "none":
        return ("--no-speculation",)
    if (case := DRAFTERS[method]) is None:
        return speculate(method, **({"prompt_lookup_min": 1} if method == "ngram" else {}))
    folder.mkdir()
    config = case.settings | {"architectures": [case.architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    return speculate(method, model=folder)


def requests(grammar):
    """They share 270 tokens, whose period gives lookup something to find."""
    generator = random.Random(1)
    tokens = [generator.randrange(3, 300) for _ in range(400)]
    shared = (tokens[:200] * 2)[:270]
    common = {"max_tokens": 70, "logprobs": 2, "return_token_ids": True}
    common |= {"structured_outputs": grammar} if grammar else {"ignore_eos": True}
    return [
        common | {"prompt": shared + tokens[-tail:], "seed": tail, "temperature": temperature}
        for tail, temperature in ((1, 2), (50, 0), (90, 2), (130, 1))
    ]


@pytest.mark.parametrize(
    "row", covering(FACTORS, fit), ids=lambda row: "-".join(map(str, row.values()))
)
def test_no_feature_changes_a_bit(plait, deepseek_model, tmp_path, row):
    deepseek = row["family"] == "deepseek"
    folder = deepseek_model("four-ways") if deepseek else write_target(row, tmp_path / "target")
    flags = (
        *(() if deepseek else tiny.FLAGS),
        "--kv-cache-dtype",
        row["kv"],
        "--max-model-len",
        512,
        "--threads",
        1,
    )
    bodies = requests(GRAMMARS[row["grammar"]])

    def answer(server, body):
        return server.post("/v1/completions", body)["choices"][0]

    bare = ("--no-speculation", "--no-enable-prefix-caching", "--enforce-eager")
    bare += (*layout(plait, "TP1" if row["ranks"] in ("PP2", "DP2") else row["ranks"]),)
    with plait.serve(folder, *flags, *bare, "--max-num-seqs", 1) as server:
        assert deepseek or f"Format  {row['format']}" in server.log()
        expected = [answer(server, body) for body in bodies]
    logprobs = [value for choice in expected for value in choice["logprobs"]["token_logprobs"]]
    assert len(set(logprobs)) > 200, "Answers so alike would hide a difference."

    cached = row["prefixes"] == "cached"
    features = (
        *("--max-num-seqs", 4, "--max-num-batched-tokens", row["chunk"]),
        "--enable-prefix-caching" if cached else "--no-enable-prefix-caching",
        *layout(plait, row["ranks"]),
        *drafter_flags(row["drafter"], tmp_path / "drafter"),
    )
    with plait.serve(folder, *flags, *features) as server, ThreadPoolExecutor(4) as clients:
        assert answer(server, bodies[0]) == expected[0]
        assert list(clients.map(lambda body: answer(server, body), bodies)) == expected
        assert (server.metric("vllm:prefix_cache_hits_total") > 0) == cached
        assert row["drafter"] == "none" or 0 < accepted(server) < drafted(server)
