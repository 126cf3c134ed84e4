"""How a drafter is chosen, and why one is refused."""

import functools
import json
import re
import shutil

import pytest
import scripted_mtp
import tiny
from parity.drafters_cases import BLOCK, PAIRS, TAPS
from safetensors.torch import load_file, save_file
from speculating import accepted, assert_names, drafted, rounds, speculate, speculates, write_pair

WORDS = [f"word{i} " for i in range(30)]
MTP, MODEL = "mtp-dense-tied-vision", "draft-model-dense"
EAGLE3, DFLASH, DFLASH2 = "eagle3-default-layers", "dflash-full", "dflash2-greedy"


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    """`copy_of(name)` gives that pair's target, and the keys that name its drafter."""

    @functools.cache
    def original(name):
        folder = tmp_path_factory.mktemp("original")
        write_pair(PAIRS[name], folder)
        return folder

    def copy(name):
        folder = shutil.copytree(original(name), tmp_path_factory.mktemp("copy") / "pair")
        return folder / "target", {"model": folder / "drafter"} if PAIRS[name].drafter else {}

    return copy


def drop_tensors(folder, prefix):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    save_file(kept, folder / "model.safetensors")


def generate(server):
    return server.complete([5, 6, 7] * 4, max_tokens=20, temperature=0, ignore_eos=True)["text"]


def test_a_head_drafts_unless_it_is_turned_off(plait, tmp_path):
    scripted_mtp.write(tmp_path, WORDS)
    with plait.serve(tmp_path) as server:
        assert generate(server) == "".join(WORDS[:20])
        assert speculates(server) and accepted(server) > 0
    with plait.serve(tmp_path, "--no-speculation") as server:
        assert generate(server) == "".join(WORDS[:20])
        assert not speculates(server)


def test_a_head_that_only_the_config_has_is_not_used(plait, copy_of):
    target, _ = copy_of(MTP)
    drop_tensors(target, "mtp.")
    with plait.serve(target) as server:
        assert not speculates(server)
    assert_names(plait.refusal(target, *speculate("mtp")), ["mtp.", "ngram"])


@pytest.mark.parametrize("method", ["mtp", "qwen3_next_mtp", "qwen3_5_mtp"])
def test_dotted_keys_and_the_most_drafts(plait, tmp_path, method):
    keys = {"method": method, "num_speculative_tokens": 15, "adaptive": "false"}
    flags = [f"--speculative-config.{key}={value}" for key, value in keys.items()]
    with plait.serve(scripted_mtp.write(tmp_path, WORDS), *flags) as server:
        assert generate(server) == "".join(WORDS[:20])
        assert accepted(server, 14) == 1


@pytest.mark.parametrize("method", ["ngram", "ngram_gpu"])
@pytest.mark.parametrize(("shortest", "found"), [(2, True), (4, False)])
def test_lookup_needs_a_match_of_its_minimum(says, method, shortest, found):
    """Only the script's third word follows a match in the prompt, which is two tokens long."""
    server = says(WORDS[:3], *speculate(method, prompt_lookup_min=shortest, prompt_lookup_max=4))
    assert server.complete("".join(WORDS[:3]) + "again:")["text"] == "".join(WORDS[:3])
    assert accepted(server) == found


@pytest.mark.parametrize("name", [MTP, MODEL, EAGLE3, DFLASH, DFLASH2])
def test_dummy_weights_need_only_configs(plait, copy_of, name):
    """A drafter's method is left to follow from its architecture."""
    target, keys = copy_of(name)
    for weights in target.parent.glob("*/*.safetensors"):
        weights.unlink()
    with plait.serve(target, *tiny.FLAGS, "--no-speculation") as server:
        expected = generate(server)
    config = {"num_speculative_tokens": 3, "adaptive": False} | (keys or {"method": "mtp"})
    flags = ("--speculative-config", json.dumps(config, default=str))
    with plait.serve(target, *tiny.FLAGS, *flags) as server:
        assert generate(server) == expected
        assert drafted(server) > 2 * rounds(server)


def test_dummy_weights_with_lookup(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS, *speculate("ngram")) as server:
        server.complete([5] * 12, max_tokens=20, allowed_token_ids=[5])
        assert accepted(server) > 0


def test_bench_times_steps_by_their_drafts_and_overlooks_empty_ones(plait, tiny_model):
    result = plait.run("bench", tiny_model, *tiny.FLAGS, *speculate("ngram"), "--workload=3:9:30")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"[1-9] drafts +\d+ steps of [\d.]+ ms", result.stdout)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (speculate("mtp"), ["mtp", "ngram"]),
        (speculate("medusa"), ["medusa", "eagle3"]),
        (speculate("dspark"), ["dspark", "DeepSeek-V4.1", "ngram"]),
        (speculate("eagle3"), ["eagle3", "model"]),
        (speculate("ngram", prompt_lookup_maximum=3), ["prompt_lookup_maximum"]),
        (speculate("ngram", prompt_lookup_min=4, prompt_lookup_max=2), ["prompt_lookup_min"]),
        (speculate("mtp", model="ngram"), ["contradicts", "mtp"]),
        (speculate("ngram", 0), ["num_speculative_tokens", "1 to 15"]),
        (speculate("ngram", 16), ["num_speculative_tokens", "1 to 15"]),
        (speculate("ngram", "many"), ["num_speculative_tokens", "many"]),
        ((*speculate("ngram"), "--no-speculation"), ["--speculative-config", "--no-speculation"]),
    ],
)
def test_a_refused_setting_names_its_cause(plait, tiny_model, flags, words):
    assert_names(plait.refusal(tiny_model, *tiny.FLAGS, *flags), words)


def dflash_with(**keys):
    return {"dflash_config": BLOCK | keys}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        (MODEL, {"vocab_size": 300}, ["vocabulary", "300", "331"]),
        (EAGLE3, {"vocab_size": 300}, ["vocabulary", "300", "331"]),
        (DFLASH, {"vocab_size": 300}, ["vocabulary", "300", "331"]),
        (EAGLE3, {"target_hidden_size": 256}, ["256", "128", "trained for"]),
        (DFLASH, {"hidden_size": 256}, ["256", "128", "trained for"]),
        (EAGLE3, {"eagle_config": {TAPS: [1, 3, 8]}}, ["layers are 0 to 7"]),
        (EAGLE3, {TAPS: [0, 2, 4]}, ["layers are 1 to 8"]),
        (EAGLE3, {"num_hidden_layers": 2}, ["num_hidden_layers"]),
        (DFLASH, dflash_with(target_layer_ids=[0, 2, 5, 40]), ["target_layer_ids", "0 to 7"]),
        (DFLASH, dflash_with(mask_token_id=331), ["mask_token_id", "331"]),
        (DFLASH, dflash_with(block_size=3), ["1 to 2", "block_size"]),
        (DFLASH, dflash_with(final_logit_softcapping=30), ["final_logit_softcapping"]),
        (DFLASH, dflash_with(output_multiplier=0.5), ["output_multiplier"]),
        (DFLASH, dflash_with(input_embedding_scale=2), ["input_embedding_scale"]),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(plait, copy_of, name, settings, words):
    """With dummy weights, so that no tensor's shape gives it away."""
    target, keys = copy_of(name)
    config = keys["model"] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    refusal = plait.refusal(target, *tiny.FLAGS, *speculate(PAIRS[name].method, **keys))
    assert_names(refusal, words)


def test_an_eagle3_for_a_narrower_model_is_refused(plait, copy_of):
    """Its config need not give the target's width."""
    target, _ = copy_of(MODEL)
    _, keys = copy_of("eagle3-input-ids-normed")
    config = keys["model"] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {TAPS: [1, 1, 2]}))
    assert_names(plait.refusal(target, *speculate("eagle3", **keys)), ["128", "256", "trained for"])


def test_a_drafter_of_another_method_is_refused(plait, copy_of):
    target, keys = copy_of(DFLASH)
    assert_names(plait.refusal(target, *speculate("eagle3", **keys)), ["eagle3", "dflash"])


@pytest.mark.parametrize(
    ("name", "tensor"),
    [(MTP, "mtp.fc.weight"), (EAGLE3, "d2t"), (DFLASH2, "layers.1.mlp_conv.base_kernel")],
)
def test_a_missing_tensor_is_named(plait, copy_of, name, tensor):
    target, keys = copy_of(name)
    drop_tensors(keys.get("model", target), tensor)
    assert tensor in plait.refusal(target, *speculate(PAIRS[name].method, **keys))


def test_an_offset_out_of_the_vocabulary_is_refused(plait, copy_of):
    target, keys = copy_of(EAGLE3)
    tensors = load_file(keys["model"] / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + 331}, keys["model"] / "model.safetensors")
    assert_names(plait.refusal(target, *speculate("eagle3", **keys)), ["d2t", "vocabulary"])
