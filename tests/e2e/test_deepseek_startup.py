"""Which drafter DeepSeek-V4.1 gets, and which configs, checkpoints and flags are refused."""

import json
import shutil

import pytest
import tiny
from deepseek.serving import PLAIN, ids
from safetensors.torch import load_file, save_file
from speculating import assert_names, drafted, speculate, speculates


@pytest.fixture
def folder(deepseek_model, tmp_path_factory):
    """A copy to spoil. Its ratios are 2, 2, 0, 1, 1, 1, and then the drafter's."""
    return shutil.copytree(deepseek_model("window-5"), tmp_path_factory.mktemp("copy") / "model")


def change_config(folder, changes):
    """None removes a key."""
    config = json.loads((folder / "config.json").read_text())
    settings = config["text_config"] | changes
    config["text_config"] = {key: value for key, value in settings.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def without(prefix):
    return lambda tensors: {k: v for k, v in tensors.items() if not k.startswith(prefix)}


def generate(server):
    fields = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    return server.complete(ids(0, 9), **fields)


def test_dspark_drafts_unless_it_is_turned_off_or_missing(plait, folder):
    with plait.serve(folder, PLAIN) as server:
        expected = generate(server)
        assert not speculates(server)
    with plait.serve(folder) as server:
        assert generate(server) == expected
        assert drafted(server) > 0
    change_tensors(folder, without("mtp."))
    with plait.serve(folder) as server:
        assert generate(server) == expected
        assert not speculates(server)
    assert_names(plait.refusal(folder, *speculate("dspark")), ["mtp."])


def test_dummy_weights_need_no_tensors(plait, folder):
    (folder / "model.safetensors").unlink()
    with plait.serve(folder, *tiny.FLAGS, PLAIN) as server:
        expected = generate(server)
    with plait.serve(folder, *tiny.FLAGS, *speculate("dspark")) as server:
        assert generate(server) == expected
        assert drafted(server) > 0


KV, INDEX, CANDIDATES = "kv_source_layer_ids", "index_source_layer_ids", "candidate_source_layer_id"
BROKEN = {
    "no KV source below a layer": ({KV: [1, 3]}, KV),
    "a KV source of another ratio": ({KV: [0]}, KV),
    "sources of another ratio": ({"compress_ratios": [2, 2, 0, 1, 2, 1, 0, 0]}, "compress_ratios"),
    "a KV source that is no index source": ({KV: [0, 1, 3], INDEX: [0, 3, 5]}, INDEX),
    "an index source without records": ({INDEX: [0, 1, 2, 3, 5]}, INDEX),
    "a source past the last layer": ({INDEX: [0, 1, 3, 5, 9]}, INDEX),
    "other records above the candidates": ({KV: [0, 3, 5]}, CANDIDATES),
    "candidates from no index source": ({CANDIDATES: 4}, CANDIDATES),
    "too few ratios": ({"compress_ratios": [2, 2, 0, 1, 1]}, "compress_ratios"),
    "a ratio of four": ({"compress_ratios": [4, 4, 0, 1, 1, 1, 0, 0]}, "compress_ratios"),
    "a table past the last layer": ({"engram_layer_ids": [6]}, "engram_layer_ids"),
    "a target past the last layer": ({"dspark_target_layer_ids": [1, 6]}, "dspark_target_layer"),
} | {
    f"{key} of {value}": ({key: value}, key)
    for key, value in [
        ("engram_compressed_vocab_size", 300),
        ("engram_num_embeddings", [600]),
        ("engram_pad_token_id", 515),
        ("dspark_noise_token_id", 515),
        ("head_dim", 256),
        ("qk_rope_head_dim", 32),
        ("index_head_dim", 64),
        ("hc_mult", 2),
        ("o_groups", 4),
        ("num_experts_per_tok", 6),
        ("sliding_window", 0),
        ("index_topk", None),
        ("scoring_func", "softmax"),
    ]
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_config_is_refused_by_its_key(plait, folder, name):
    changes, key = BROKEN[name]
    change_config(folder, changes)
    assert_names(plait.refusal(folder, *speculate("dspark")), [key])


@pytest.mark.parametrize(
    "name",
    [
        "layers.0.attn.compressor.wgate.weight",
        "layers.2.ffn.experts.4.w2.scale",
        "layers.4.engram.embed.scale",
        "mtp.1.markov_head.head.weight",
    ],
)
def test_a_missing_or_short_tensor_is_named(plait, folder, name):
    change_tensors(folder, lambda tensors: tensors | {name: tensors[name][:-1]})
    assert name in plait.refusal(folder, *speculate("dspark"))
    change_tensors(folder, without(name))
    assert name in plait.refusal(folder, *speculate("dspark"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (speculate("dspark", 4), ["num_speculative_tokens", "dspark_block_size"]),
        (speculate("mtp"), ["mtp", "dspark"]),
        (("--quantization", "int8", "--requantize"), ["--requantize"]),
        (("--device", "cpu", "--dtype", "float32"), ["--dtype", "reference"]),
    ],
)
def test_a_refused_flag_names_its_cause(plait, deepseek_model, flags, words):
    assert_names(plait.refusal(deepseek_model("window-5"), *flags), words)


def test_a_draft_model_is_refused(plait, deepseek_model):
    model = deepseek_model("window-5")
    refusal = plait.refusal(model, *speculate("draft_model", model=model))
    assert_names(refusal, ["draft_model", "dspark"])
