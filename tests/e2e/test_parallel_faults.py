"""Layouts that are refused, ranks that differ, and ranks that die or hang."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from deepseek.serving import TEXT, ids
from launcher import ApiError, wait_until
from ranks import UnderMpi, children, free_port, is_running, layout

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 30000, "ignore_eos": True}
MOST_SECONDS_TO_END = 30


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    settings = tiny.HYBRID | {"linear_num_key_heads": 2, "num_attention_heads": 4}
    return tiny.write_folder(tmp_path_factory.mktemp("hybrid"), tiny.train_tokenizer(), **settings)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 3", ["--tensor-parallel-size 3", "These sizes do: 1, 2."]),
        ("-tp 4", ["2 key heads of Gated DeltaNet", "These sizes do: 1, 2."]),
        ("-pp 3", ["--pipeline-parallel-size 3", "at most 2 stages", "These sizes do: 1, 2."]),
        ("-dcp 2", ["adds no ranks", "--tensor-parallel-size 1"]),
        ("-tp 2 -dcp 2 --hf-overrides.num_key_value_heads 2", ["same KV head", "sizes do: 1."]),
        ("-tp 2 -dcp 2 --cp-kv-cache-interleave-size 64", ["must divide a page"]),
        ("--cp-kv-cache-interleave-size 2", ["needs a --decode-context-parallel-size"]),
        ("-tp 2 --nnodes 2", ["only among GPUs", "mpirun"]),
        ("-dp 3 --nnodes 2", ["--nnodes 2 does not divide the 3 ranks"]),
        ("-dp 2 --nnodes 2 --node-rank 2", ["must be below --nnodes"]),
        ("--master-port 5", ["Add --nnodes"]),
        ("--headless", ["node 0 serves"]),
        ("-tp 2 --ranks-per-gpu 2", ["several ranks on GPUs"]),
        ("-tp 2 --kv-offloading-size 1", ["not implemented for several ranks"]),
        ("-tp 2 --max-model-len 32K --num-gpu-blocks-override 9", ["Lower --max-model-len"]),
    ],
)
def test_refusals(plait, hybrid, flags, words):
    refusal = plait.refusal(hybrid, *tiny.FLAGS, "--device", "cpu", *flags.split())
    assert all(word in refusal for word in words), refusal


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 3", ["4 groups of attention heads", "These sizes do: 1, 2, 4."]),
        ("-pp 3", ["at most 2 stages"]),
        ("-tp 4 -dcp 4 --cp-kv-cache-interleave-size 4", ["blocks of 8", "These sizes do: 1, 2."]),
    ],
)
def test_deepseek_refusals(plait, deepseek_model, flags, words):
    refusal = plait.refusal(deepseek_model("four-ways"), "--device", "cpu", *flags.split())
    assert all(word in refusal for word in words), refusal


def test_a_launcher_must_start_as_many_as_there_are_ranks(plait, hybrid):
    refusal = UnderMpi(plait.binary, "cpu", 3).refusal(hybrid, *tiny.FLAGS, "-tp", 2)
    assert "has 3 processes, and the parallel sizes make 2 ranks" in refusal


@contextlib.contextmanager
def second_node(plait, model, *flags):
    command = plait.command("serve", model, *flags, "--node-rank", 1, "--headless")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def two_nodes(plait, ranks, port):
    return *layout(plait, ranks), "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port


def knock(port):
    """As a load balancer's probe would."""

    def connects():
        with socket.socket() as stranger:
            if stranger.connect_ex(("127.0.0.1", port)) != 0:
                return False
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return True

    wait_until(connects, "node 0 to listen")


def test_two_nodes(plait, hybrid):
    """CPU nodes can only be replicas."""
    ranks, alone = ("TP2", "TP2") if plait.device == "cuda" else ("DP4", "DP1")
    request = {"prompt": [ids(n, n) for n in range(5, 13)], "seed": 1, "logprobs": 1}
    with plait.serve(hybrid, *tiny.FLAGS, *layout(plait, alone)) as server:
        expected = server.post(TEXT, request)["choices"]
    port = free_port()
    flags = (*tiny.FLAGS, *two_nodes(plait, ranks, port))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as later:

        def start_second():
            knock(port)
            return stack.enter_context(second_node(plait, hybrid, *flags))

        second = later.submit(start_second)
        with plait.serve(hybrid, *flags) as server:
            assert server.post(TEXT, request)["choices"] == expected
        assert second.result().wait(MOST_SECONDS_TO_END) == 0


def test_ranks_that_differ_are_refused(plait, deepseek_model, tmp_path):
    folder = deepseek_model("one-layer")
    other = shutil.copytree(folder, tmp_path / "other")
    [weights] = other.glob("*.safetensors")
    content = bytearray(weights.read_bytes())
    content[-20000:] = bytes(byte & 0xFE for byte in content[-20000:])
    weights.write_bytes(content)
    for model, more, words in [
        (folder, ("--kv-cache-dtype", "bfloat16"), 'differ in --kv-cache-dtype: "auto" and'),
        (other, (), "differ in their checkpoints"),
    ]:
        flags = two_nodes(plait, "DP2", free_port())
        with second_node(plait, model, *flags, *more) as second:
            assert words in plait.refusal(folder, *flags)
            assert second.wait(MOST_SECONDS_TO_END) == 1
            assert words in second.stderr.read()


@pytest.mark.parametrize(
    ("ranks", "fault", "cause"),
    [
        ("TP2-PP2", signal.SIGKILL, "rank 3 is lost: its connection has closed"),
        ("DP2", signal.SIGKILL, "rank 1 is lost"),
        ("TP2", signal.SIGSTOP, "rank 1 is lost: it has been silent"),
    ],
)
def test_a_lost_rank_ends_all(plait, hybrid, ranks, fault, cause):
    with plait.serve(hybrid, *tiny.FLAGS, *layout(plait, ranks), exit_status=1) as server:
        others = children(server.process.pid)
        events = server.stream(TEXT, ENDLESS)
        next(events)
        os.kill(others[-1], fault)
        assert cause in next(event for event in events if "error" in event)["error"]["message"]
        with pytest.raises(ApiError) as health:
            server.get("/health")
        assert health.value.status == 503
        everyone = [server.process.pid, *others]
        wait_until(lambda: not any(map(is_running, everyone)), "all to end", MOST_SECONDS_TO_END)


def test_no_rank_outlives_rank_0(plait, hybrid):
    with plait.serve(hybrid, *tiny.FLAGS, *layout(plait, "TP2-DP2"), exit_status=-9) as server:
        others = children(server.process.pid)
        assert len(others) == 3
        server.process.kill()
        wait_until(lambda: not any(map(is_running, others)), "all to end", MOST_SECONDS_TO_END)


def test_ranks_finish_their_requests_when_all_are_told_to_stop(plait, hybrid):
    with plait.serve(hybrid, *tiny.FLAGS, *layout(plait, "TP2")) as server:
        others = children(server.process.pid)
        events = server.stream(TEXT, ENDLESS | {"max_tokens": 500})
        next(events)
        for pid in (*others, server.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert [*events][-1]["choices"][0]["finish_reason"] == "length"
        server.process.wait(MOST_SECONDS_TO_END)
    assert not any(map(is_running, others))
