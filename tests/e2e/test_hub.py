"""Downloads by name, from a mock hub on loopback."""

import contextlib
import json
import os
import queue
import shutil
import ssl
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import mock_hub
import pytest
import tiny
from huggingface_hub.utils import WeakFileLock
from launcher import wait_until
from mock_hub import MODEL, OLD_NAME, WEIGHTS
from parity import checkpoints
from parity.cases import CASES

FLAGS = ("--skip-tokenizer-init",)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    checkpoints.write(CASES["qwen3"], folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {"pytorch_model.bin": b"?"}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    hub = mock_hub.Hub(files)
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with mock_hub.listen(hub) as hub.url, mock_hub.listen(hub) as hub.storage_url:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        yield hub


def context_length(plait, *flags, env=None):
    with plait.serve(MODEL, *FLAGS, *flags, env=env) as server:
        return server.get("/v1/models")["data"][0]["max_model_len"]


def cached(home, revision=None):
    """What Hugging Face's own client finds there."""
    folder = huggingface_hub.snapshot_download(
        MODEL, revision=revision, cache_dir=home / "hub", local_files_only=True
    )
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def their_download():
    """In a process of its own, since the client reads its environment once."""
    code = f"import huggingface_hub; huggingface_hub.snapshot_download({MODEL!r})"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_only_what_is_needed_is_fetched_and_only_once(plait, hub, files, tmp_path):
    assert context_length(plait) == 1024
    assert cached(tmp_path) == {k: v for k, v in files.items() if k != "pytorch_model.bin"}
    hub.requests.clear()
    assert context_length(plait) == 1024
    assert hub.requests and not any("/resolve/" in path for path, _ in hub.requests)


def test_deepseeks_preamble_comes_with_the_model(plait, hub, files, tmp_path):
    tokenizer = tiny.train_tokenizer().to_str().encode()
    python = {"encoding/encoding.py": b'TOOLS_TEMPLATE = "Use {tool_schemas}"', "run.py": b"?"}
    hub.push("main", files | {"tokenizer.json": tokenizer} | python)
    request = {"messages": [{"role": "user"}], "tools": [{"function": {"name": "f"}}]}
    for env in ({}, {"HF_HUB_OFFLINE": "1"}):
        with plait.serve(MODEL, "--tokenizer-mode", "deepseek_v41", env=env) as server:
            prompt = server.post("/detokenize", server.post("/tokenize", request))["prompt"]
            assert 'Use {"name": "f"}' in prompt
    assert [path.name for path in tmp_path.rglob("*.py")] == ["encoding.py"]


def test_a_revision_shares_unchanged_files(plait, hub, files, tmp_path):
    config = files["config.json"].replace(b'embeddings": 1024', b'embeddings": 512')
    hub.push("refs/pr/1", files | {"config.json": config})
    assert context_length(plait) == 1024
    assert context_length(plait, "--revision", "refs/pr/1") == 512
    assert cached(tmp_path, "refs/pr/1")["config.json"] == config
    assert len(hub.weight_downloads()) == 1
    assert "--revision" in plait.refusal(MODEL, *FLAGS, "--revision", "absent")


def test_a_mirror_that_names_a_commit_which_it_lacks(plait, hub, files, tmp_path):
    hub.unlisted = {hub.refs["main"]}
    assert "cannot list it; try again later" in plait.refusal(MODEL, *FLAGS)
    hub.described["main"] = "f" * 40
    hub.unlisted = {"f" * 40}
    with plait.serve(MODEL, *FLAGS) as server:
        assert f"Using {hub.refs['main']}, from which it serves" in server.log()
    assert cached(tmp_path, hub.refs["main"])[WEIGHTS] == files[WEIGHTS]


def test_a_cut_transfer_resumes(plait, hub, files, tmp_path):
    hub.faults = [lambda rest: rest[:1000], lambda rest: 503]
    context_length(plait)
    assert [h["Range"] for h in hub.weight_downloads()] == [None, "bytes=1000-", "bytes=1000-"]
    assert cached(tmp_path)[WEIGHTS] == files[WEIGHTS]


def test_pieces_are_put_together(plait, hub, files, tmp_path):
    hub.piece_bytes = len(files[WEIGHTS]) // 7 + 1
    context_length(plait)
    assert len(hub.weight_downloads()) == 7
    assert cached(tmp_path)[WEIGHTS] == files[WEIGHTS]


def test_a_huge_file_is_asked_for_in_pieces(plait, hub, tmp_path):
    hub.claimed_sizes[WEIGHTS] = 5 << 30
    if shutil.disk_usage(tmp_path).free < 6 << 30:
        pytest.skip("the disk has no room for the size that is claimed")
    hub.faults = [lambda rest: rest[:1000], lambda rest: 403]
    plait.refusal(MODEL, *FLAGS)
    spans = [f"bytes={first}-{first + (4 << 30) - 1}" for first in (0, 1000)]
    assert [headers["Range"] for headers in hub.weight_downloads()] == spans


def test_a_failed_run_leaves_no_half_file_and_the_next_resumes(plait, hub, files, tmp_path):
    hub.faults = [lambda rest: rest[:1000], lambda rest: 403]
    assert "403" in plait.refusal(MODEL, *FLAGS)
    assert not list(tmp_path.rglob(WEIGHTS))
    context_length(plait)
    assert hub.weight_downloads()[-1]["Range"] == "bytes=1000-"
    assert cached(tmp_path)[WEIGHTS] == files[WEIGHTS]


def test_wrong_bytes_are_never_kept(plait, hub, tmp_path):
    hub.faults = [lambda rest: rest[:-1] + bytes([rest[-1] ^ 1])] * 2
    message = plait.refusal(MODEL, *FLAGS)
    assert WEIGHTS in message and "checksum" in message
    assert all(path.stat().st_size < 10_000 for path in tmp_path.rglob("*") if path.is_file())


def test_offline_asks_nobody(plait, hub):
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "HF_HUB_OFFLINE" in plait.refusal(MODEL, *FLAGS, env=offline)
    assert not hub.requests
    context_length(plait)
    hub.requests.clear()
    assert context_length(plait, env=offline) == 1024
    assert not hub.requests


def test_the_token_goes_to_the_hub_and_not_to_its_storage(plait, hub):
    hub.token = "mock-token"
    assert "HF_TOKEN" in plait.refusal(MODEL, *FLAGS)
    context_length(plait, env={"HF_TOKEN": hub.token})
    assert [headers["Authorization"] for headers in hub.weight_downloads()] == [None]


def test_a_proxy_carries_every_request(plait, hub):
    with mock_hub.listen(hub) as proxy:
        context_length(plait, env={"HTTP_PROXY": proxy})
        assert hub.weight_downloads() and all(p.startswith("http://") for p, _ in hub.requests)
        hub.requests.clear()
        context_length(plait, env={"HTTP_PROXY": proxy, "NO_PROXY": "127.0.0.1"})
        assert hub.requests and all(path.startswith("/") for path, _ in hub.requests)


def test_a_private_authority_must_be_named(plait, hub, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subprocess.run(
        [Path(sys.prefix) / "bin/openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
        + ["-subj", "/CN=mock", "-addext", "subjectAltName=IP:127.0.0.1"]
        + ["-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with mock_hub.listen(hub, tls) as hub.url:
        env = {"HF_ENDPOINT": hub.url}
        assert "SSL_CERT_FILE" in plait.refusal(MODEL, *FLAGS, env=env)
        assert context_length(plait, env=env | {"SSL_CERT_FILE": str(certificate)}) == 1024


def test_what_their_client_fetched_is_not_fetched_again(plait, hub):
    result = their_download()
    assert result.returncode == 0, result.stderr
    hub.requests.clear()
    assert context_length(plait) == context_length(plait, env={"HF_HUB_OFFLINE": "1"}) == 1024
    assert not any("/resolve/" in path for path, _ in hub.requests)


def test_their_client_finds_the_cache_in_order(plait, hub, tmp_path):
    home = {"HF_HOME": "$PLACE/a b/${PLACE_NAME}/", "PLACE": str(tmp_path), "PLACE_NAME": "é"}
    context_length(plait, env=home)
    report = huggingface_hub.scan_cache_dir(tmp_path / "a b/é/hub")
    assert not report.warnings and [repo.repo_id for repo in report.repos] == [MODEL]
    assert (tmp_path / "a b/é/hub/CACHEDIR.TAG").read_text().startswith("Signature: 8a477f59")


def test_their_lock_is_respected(plait, hub, files, tmp_path):
    digest = mock_hub.describe(WEIGHTS, files[WEIGHTS])["lfs"]["oid"]
    lock = tmp_path / f"hub/.locks/models--mock--model/{digest}.lock"
    blobs = tmp_path / "hub/models--mock--model/blobs"
    lock.parent.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        with WeakFileLock(lock):
            _, log = stack.enter_context(plait._spawn(MODEL, FLAGS, None))
            wait_until(lambda: "Waiting for another program" in log.read_text(), "the wait", 60)
            (blobs / digest).write_bytes(files[WEIGHTS])
        wait_until(lambda: "Serving " in log.read_text(), "the server")
    assert not hub.weight_downloads()
    assert {path.stat().st_mode & 0o777 for path in lock.parent.iterdir()} == {0o664}


def test_a_renamed_private_model_is_followed(plait, hub):
    hub.token = "mock-token"
    with plait.serve(OLD_NAME, *FLAGS, env={"HF_TOKEN": hub.token}) as server:
        assert server.model == OLD_NAME


def test_a_gated_model_says_where_to_accept_its_terms(plait, hub, tmp_path):
    hub.token, hub.gated = "mock-token", True
    assert "GatedRepoError" in their_download().stderr
    for flags in (FLAGS, FLAGS + tiny.FLAGS):  # With weights, and without.
        anonymous = plait.refusal(MODEL, *flags)
        assert f"gated: accept its terms at {hub.url}/{MODEL}, then set HF_TOKEN" in anonymous
        assert "the account of HF_TOKEN" in plait.refusal(MODEL, *flags, env={"HF_TOKEN": "other"})
    (tmp_path / "token").write_text(f"\ufeff{hub.token}\r\n")
    assert context_length(plait) == 1024


@pytest.mark.parametrize("route", ["/revision/", "/tree/", "/resolve/"])
def test_a_rate_limit_is_waited_out(plait, hub, route):
    limited = []  # The first such request, and its repetitions.

    def limit(path):
        if route not in path or (limited and path != limited[0][0]):
            return 0
        limited.append((path, time.monotonic()))
        return 2 if len(limited) == 1 else 0

    hub.rate_limit = limit
    with plait.serve(MODEL, *FLAGS) as server:
        assert "asks for a wait of 2 s" in server.log()
    assert limited[1][1] - limited[0][1] >= 2  # However slow the machine, never sooner.


def test_an_endless_rate_limit_is_named_and_a_cached_copy_does_not_wait(plait, hub):
    hub.rate_limit = lambda path: 86400
    message = plait.refusal(MODEL, *FLAGS)
    assert "429" in message and "86400 s" in message and "HF_TOKEN raises" in message
    assert len(hub.requests) == 1
    hub.rate_limit = lambda path: 0
    context_length(plait)
    hub.rate_limit = lambda path: 300
    with plait.serve(MODEL, *FLAGS) as server:
        assert "Using the cached" in server.log() and "Trying again" not in server.log()


@pytest.mark.parametrize(
    "name", ["../../../../x.safetensors", "{home}/x.safetensors", "..\0.safetensors"]
)
def test_no_name_leads_out_of_the_snapshot(plait, hub, files, tmp_path, name):
    name = name.format(home=tmp_path)
    index = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": name}}).encode()}
    rest = {"config.json": files["config.json"]}
    hub.push("main", rest | index | {name: files[WEIGHTS]})
    assert "outside the model's folder" in plait.refusal(MODEL, *FLAGS)
    hub.push("main", rest | index)
    assert "not a file of the model" in plait.refusal(MODEL, *FLAGS)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_single_file_beats_a_stale_index(plait, hub, files):
    index = b'{"weight_map": {"a": "model-00001-of-00002.safetensors"}}'
    hub.push("main", files | {"model.safetensors.index.json": index})
    assert context_length(plait) == context_length(plait, env={"HF_HUB_OFFLINE": "1"}) == 1024


def test_a_tokenizer_may_have_a_repository_to_itself(plait, hub, tiny_model):
    hub.push("main", {"tokenizer.json": (tiny_model / "tokenizer.json").read_bytes()})
    for env in ({}, {"HF_HUB_OFFLINE": "1"}):
        with plait.serve(tiny_model, *tiny.FLAGS, "--tokenizer", MODEL, env=env) as server:
            assert server.post("/tokenize", {"prompt": "<|im_end|>"})["tokens"] == [2]


def test_a_gguf_repository_is_named_as_one(plait, hub, files):
    for others in ({}, {"config.json": files["config.json"]}):
        hub.push("main", others | {"Q4_K_M/model.gguf": b"GGUF"})
        assert "weights in GGUF. Plait reads only safetensors" in plait.refusal(MODEL, *FLAGS)
    assert "GGUF file" in plait.refusal("mock/model-GGUF:Q4_K_M")
    assert not any("/resolve/" in path for path, _ in hub.requests)


def test_a_model_too_large_for_the_disk_is_not_begun(plait, hub):
    hub.claimed_sizes[WEIGHTS] = 1 << 49
    message = plait.refusal(MODEL, *FLAGS)
    assert "needs 512 TiB" in message and "Make room" in message
    assert not hub.weight_downloads()


def test_a_disk_that_fills_meanwhile_is_named(plait, hub, tmp_path):
    script = 'mount -t tmpfs -o size=32m none "$HF_HOME" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode != 0:
        pytest.skip("this user cannot mount a tmpfs in a namespace of its own")
    started = queue.Queue()

    def fill(_):
        with contextlib.suppress(OSError):
            Path(f"/proc/{started.get()}/root{tmp_path}/filler").write_bytes(bytes(32 << 20))

    hub.faults = [fill]
    command = on_small_disk + plait.command("bench", MODEL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        started.put(process.pid)
        assert "The disk is full. Make room" in process.stderr.read()
    assert process.returncode == 1
