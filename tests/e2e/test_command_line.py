"""The subcommands and their flags."""

import json
import re
import shutil
import signal

import pytest
import tiny
from launcher import ApiError
from parity import checkpoints
from parity.cases import CASES


def test_a_config_alone_serves_token_ids(plait, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    assert "--skip-tokenizer-init" in plait.refusal(tmp_path, *tiny.FLAGS)
    with plait.serve(tmp_path, *tiny.FLAGS, "--skip-tokenizer-init") as server:
        assert len(server.complete([1, 2, 3], max_tokens=5)["token_ids"]) == 5
        with pytest.raises(ApiError, match="skip-tokenizer-init"):
            server.complete("text")


def test_a_vllm_command_line(plait, tiny_model):
    flags = (
        "--host localhost --max-model-len 1K --max_num_seqs=3 --max-num-batched-tokens 128 -tp 1 "
        "--gpu-memory-utilization 0.5 --no-enable-prefix-caching --no-speculation --enforce-eager "
        "--trust-remote-code"
    )
    with plait.serve(tiny_model, *tiny.FLAGS, *flags.split()) as server:
        assert "1024 tokens of context, 3 sequences, 128 tokens a step" in server.log()
        assert "--trust-remote-code tunes vLLM" in server.log()


def test_a_config_file_and_dotted_keys(plait, tiny_model, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text(
        "model: beaten/by-the-command-line\nload_format: dummy\nmax-num-seqs: 5\n"
        "served-model-name: [one, '2']\nenable-prefix-caching: false\ntrust-remote-code: true\n"
        "hf-overrides:\n  max_position_embeddings: 512\n  vocab_size: 950\n"
    )
    flags = (
        "--config",
        config,
        "--max-num-seqs",
        3,
        "--hf-overrides.max_position_embeddings",
        "1k",
    )
    with plait.serve(tiny_model, *flags, "-cc.cudagraph_capture_sizes+", "1,2") as server:
        assert "1000 tokens of context, 3 sequences" in server.log()
        assert [model["id"] for model in server.get("/v1/models")["data"]] == ["one", "2"]
        assert server.complete([949])


def test_help_is_short(plait):
    assert len(plait.run("serve", "--help").stdout.splitlines()) <= 80


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--no-such-flag", "There is no flag --no-such-flag. See"),
        ("--max-modl-len 5", "Did you mean --max-model-len?"),
        ("--tensor-paralel-size=1", "Did you mean --tensor-parallel-size?"),
        ("--tool-call-parser mistral", "qwen3_xml"),
        ("-q awq", "not quantised"),
        ("--reasoning-config.reasoning_end_str END", "</think>"),
        ("--config absent.yaml", "absent.yaml"),
        ("--tensor-parallel-size 3", "These sizes do: 1, 2."),
        ("--enable-lora", "not implemented"),
        ("--device cpu --kv-offloading-size 1", "is there already"),
        ("--max-num-seqs many", "--max-num-seqs takes"),
        ("--max-model-len 4096", "2048 positions"),
        ("--gpu-memory-utilization 0.000001", "--gpu-memory-utilization"),
        ('--hf-overrides {"architectures":["Unheard"],"model_type":"unheard"}', "Unheard"),
    ],
)
def test_a_refusal_names_its_cause(plait, tiny_model, flags, cause):
    assert cause in plait.refusal(tiny_model, *tiny.FLAGS, *flags.split())


def test_a_cut_file_is_named(plait, tmp_path):
    checkpoints.write(CASES["qwen3"], tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert str(weights) in plait.refusal(tmp_path, "--skip-tokenizer-init")


def test_a_port_in_use(plait, tiny_model, server):
    assert "--port" in plait.refusal(tiny_model, *tiny.FLAGS, "--port", server.port)


def test_sigterm_lets_a_stream_finish(plait, tiny_model):
    request = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
    with plait.serve(tiny_model, *tiny.FLAGS) as server:
        stream = server.stream("/v1/completions", request)
        first = next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [first, *stream][-1]["choices"][0]["finish_reason"] == "length"
        server.process.wait()


def test_chat_keeps_its_history(plait, tiny_model, server):
    flags = ("--temperature", 0, "--max-tokens", 8)
    result = plait.run("chat", tiny_model, *tiny.FLAGS, *flags, stdin="One\nTwo\n")
    messages = []
    for question in ("One", "Two"):
        messages.append({"role": "user", "content": question})
        request = {"messages": messages, "temperature": 0, "max_tokens": 8}
        messages.append(server.post("/v1/chat/completions", request)["choices"][0]["message"])
    answers = "".join(message["content"] + "\n" for message in messages[1::2])
    assert (result.returncode, result.stdout) == (0, re.sub("\r\n?", "\n", answers))


def test_bench_reports_rates_limits_routing_and_ops(plait, tmp_path):
    case = CASES["qwen3.5-moe-text"]
    config = checkpoints.make_config(case).to_diff_dict() | {"architectures": [case.architecture]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = plait.run("bench", tmp_path, *tiny.FLAGS, "--workload", "4:70:12", "--profile")
    assert result.returncode == 0, result.stderr
    for pattern in (
        r"prefill +[\d.]+ tokens/s",
        r"decode +[\d.]+ tokens/s.*memory limit [\d.]+",
        r"activations +finite and not zero",
        r"experts +[5-8]\.\d of 8",
        r"Decode by op(.*\n)+.*gated_delta",
    ):
        assert re.search(pattern, result.stdout), result.stdout
