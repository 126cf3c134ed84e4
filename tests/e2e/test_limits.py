"""Each limit of docs/limits.md refuses clearly, and a client's text stays text."""

import contextlib
import http.client
import json
import os
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from launcher import REPLY_TIMEOUT_S, ApiError, wait_until
from prometheus_client.parser import text_string_to_metric_families

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
ASK = {"prompt": "a", "max_tokens": 1}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
LONG = ("--hf-overrides.max_position_embeddings", "256K")
# XGrammar would take many minutes over it.
SLOW = ASK | {"structured_outputs": {"regex": "a?" * 50_000}}


def keys(count):
    return {str(i): 1 for i in range(count)}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), REPLY_TIMEOUT_S)
    connection.sendall(sent)
    return connection


def reply_on(connection):
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read() or "{}").get("error"), reply.headers


def exchange(server, sent):
    with connect(server, sent) as connection:
        return reply_on(connection)


def posting(length, path="/tokenize"):
    return f"POST {path} HTTP/1.1\r\nOrigin: a\r\nContent-Length: {length}\r\n\r\n".encode()


def has_input(connection):
    return bool(select.select([connection], [], [], 0)[0])


def helpers(server):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[1] == str(server.process.pid):
                found.append(int(stat.parent.name))
    return found


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize(
    ("limit", "make"),
    [
        (255, lambda n: {"metadata": nested(n)}),
        (128, lambda n: {"n": n}),
        (4096, lambda n: {"prompt": [[1]] * n}),
        (256, lambda n: {"stop": [*keys(n)]}),
        (4096, lambda n: {"stop": "a" * n}),
        (4096, lambda n: {"bad_words": ["a" * n]}),
        (1024, lambda n: {"stop_token_ids": [1] * n}),
        (20, lambda n: {"logprobs": n}),
        (256, lambda n: {"request_id": "a" * n}),
        (256, lambda n: HELLO | {"chat_template_kwargs": keys(n)}),
    ],
)
def test_a_field_may_reach_its_limit_and_not_pass_it(server, limit, make):
    path = CHAT if "messages" in make(1) else TEXT
    assert server.post(path, ASK | make(limit))["choices"]
    with pytest.raises(ApiError, match=rf"^400.* ({limit}|256 levels)\b"):
        server.post(path, ASK | make(limit + 1))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [[1]] * 33, "n": 128}, "4224 answers"),
        ({"logit_bias": keys(2049)}, "2049 entries"),
        ({"bad_words": [*keys(2049)]}, "2049 entries"),
        ({"allowed_token_ids": [1] * 1000}, "Give each once"),
        ({"prompt": [[1]] * 32, "n": 128, "bad_words": ["\1" * 4096] * 5}, "over all choices"),
        ({"prompt": [[1] * 2000] * 2, "n": 128, "prompt_logprobs": 20}, "limit is 8388608"),
        ({"structured_outputs": {"choice": ["a" * 2**20]}}, "limit is 1048576"),
    ],
)
def test_limits_on_totals(server, fields, cause):
    with pytest.raises(ApiError, match=f"^400.*{cause}"):
        server.post(TEXT, ASK | fields)


def test_limits_on_pairs_to_score(plait, tmp_path):
    qwen = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64}
    tiny.write_folder(tmp_path, tiny.train_tokenizer(), **qwen)
    reranker = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    flags = ("--runner", "pooling", "--hf-overrides", json.dumps(reranker))
    with plait.serve(tmp_path, *tiny.FLAGS, *flags) as server:
        assert (
            len(server.post("/rerank", {"query": "a", "documents": ["b"] * 4096})["results"])
            == 4096
        )
        for query, count, cause in ("a", 4097, "4097 texts"), ("a" * 2**16, 4096, "268435456"):
            with pytest.raises(ApiError, match=f"^400.*{cause}"):
                server.post("/rerank", {"query": query, "documents": ["b"] * count})


def test_grammars_that_would_end_the_server_end_only_their_helper(server):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(20_000)}
    deep = {"json": {"$defs": links | {"d20000": {"type": "null"}}, "$ref": "#/$defs/d0"}}
    rules = "".join(f'r{i} ::= r{i + 1} | "x"\n' for i in range(30_000))
    greedy = {"grammar": f'root ::= r0\n{rules}r30000 ::= "a"'}
    # On a slow machine, time runs out first.
    for format, cause in (deep, "crashed"), (greedy, "2.00 GiB of memory"):
        with pytest.raises(ApiError, match=f"^400.*({cause}|grammar-timeout)"):
            server.post(TEXT, ASK | {"structured_outputs": format})
    assert server.complete("a", structured_outputs={"choice": ["tide"]})["text"] == "tide"
    for helper in helpers(server):  # As the kernel might, when memory is short.
        os.kill(helper, signal.SIGKILL)
        wait_until(lambda helper=helper: has_ended(helper), "its end")
    assert server.complete("a", structured_outputs={"choice": ["ebb"]})["text"] == "ebb"


def test_a_slow_grammar_is_given_up(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS, "--grammar-timeout", 0.3) as server:
        with pytest.raises(ApiError, match=r"^400.*over 0.3 s.*--grammar-timeout"):
            server.post(TEXT, SLOW)
        assert helpers(server) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_slow_grammar_holds_up_neither_others_nor_the_end(plait, tiny_model, ending):
    status = 0 if ending == signal.SIGINT else -ending
    with (
        ThreadPoolExecutor() as pool,
        plait.serve(
            tiny_model, *tiny.FLAGS, "--grammar-timeout", 9000, exit_status=status
        ) as server,
    ):
        slow = pool.submit(server.post, TEXT, SLOW)
        [helper] = wait_until(lambda: helpers(server), "the compiler")
        assert server.complete("a", structured_outputs={"choice": ["tide"]})["text"] == "tide"
        assert not slow.done()
        server.process.send_signal(ending)
        server.process.wait()
        wait_until(lambda: has_ended(helper), "the compiler's end", 60)


def test_sizes_of_body_and_headers(plait, tiny_model):
    body = b'{"prompt": "a"}'.ljust(1024)
    chunked = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    with plait.serve(tiny_model, *tiny.FLAGS, "--max-body-size", "1K") as server:
        assert exchange(server, posting(1024) + body)[0] == 200
        assert exchange(server, chunked + b"400\r\n" + body + b"\r\n0\r\n\r\n")[0] == 200
        assert exchange(server, chunked + b"400\r\n" + body + b"\r\n1\r\n \r\n")[0] == 413
        for endless in (b"1;" + b"x" * 200_000, b"0\r\n" + b"A: a\r\n" * 50_000):
            assert exchange(server, chunked + endless)[0] in (400, 413, 431)
        status, error, headers = exchange(server, posting(1025, "/v1/messages"))
        assert (status, error["type"]) == (413, "request_too_large")
        assert "--max-body-size" in error["message"] and headers["Access-Control-Allow-Origin"]
        assert exchange(server, b"GET /health HTTP/1.1\r\nA: %b\r\n\r\n" % (b"a" * 65000))[0] == 200
        status, error, _ = exchange(server, b"GET / HTTP/1.1\r\nA: %b\r\n\r\n" % (b"a" * 66000))
        assert status == 431 and "64.0 KiB" in error["message"]


def test_unfinished_bodies_share_one_budget(plait, tiny_model):
    size = 4 * 2**20
    with plait.serve(tiny_model, *tiny.FLAGS, "--max-body-size", size) as server:
        with contextlib.ExitStack() as stack:
            almost = posting(size) + b" " * (size - 1)
            senders = [stack.enter_context(connect(server, almost)) for _ in range(17)]
            refused = wait_until(lambda: [*filter(has_input, senders)], "a refusal")
            status, error, headers = reply_on(refused[0])
            assert (status, headers["Retry-After"]) == (503, "1") and "64.0 MiB" in error["message"]
            assert server.complete("a", max_tokens=1)
        whole = posting(size) + b'{"prompt": "a"}'.ljust(size)
        wait_until(lambda: exchange(server, whole)[0] == 200, "room")
        assert {exchange(server, whole)[0] for _ in range(17)} == {200}


def test_connections_past_the_limit_are_told_so(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS, "--max-connections", 2) as server:

        def admitted():
            connection = connect(server, HEALTH)
            return connection if reply_on(connection)[0] == 200 else connection.close()

        with wait_until(admitted, "room"), wait_until(admitted, "room"):
            status, error, headers = exchange(server, HEALTH)
            assert (status, headers["Retry-After"]) == (503, "1")
            assert "--max-connections" in error["message"]
        wait_until(admitted, "room").close()


def test_a_burst_of_connections_waits_for_a_busy_server(plait, tiny_model):
    burst = 500
    if int(Path("/proc/sys/net/core/somaxconn").read_text()) < burst:
        pytest.skip(f"needs net.core.somaxconn to be {burst} or more")
    with plait.serve(tiny_model, *tiny.FLAGS) as server, contextlib.ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)
        try:
            # Past the backlog, the kernel would answer none of these until the server went on.
            address = ("127.0.0.1", server.port)
            clients = [
                stack.enter_context(socket.create_connection(address, 60)) for _ in range(burst)
            ]
            for client in clients:
                client.sendall(HEALTH)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert [reply_on(client)[0] for client in clients] == [200] * burst


def test_few_descriptors_lower_the_limit_on_connections(plait, tmp_path):
    command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *plait.command("serve", tmp_path)]
    result = subprocess.run([*command, "--port", "0"], capture_output=True, text=True, check=False)
    assert "so --max-connections is 768" in result.stderr


def test_slow_senders_and_silent_clients_are_dropped(plait, tiny_model):
    with plait.serve(
        tiny_model, *tiny.FLAGS, "--receive-timeout", 1, "--idle-timeout", 1
    ) as server:
        starts = (b"GET /health HTTP/1.1\r\nA: ", posting(10**6))
        silent, idle = connect(server), connect(server, HEALTH)
        senders = [connect(server, start) for start in starts]

        def drip():
            return sum(sender.send(b"a") for sender in senders if not has_input(sender)) == 0

        wait_until(drip, "the refusals", 60)
        for sender in senders:
            status, error, _ = reply_on(sender)
            assert status == 408 and "--receive-timeout" in error["message"]
        assert reply_on(idle)[0] == 200
        for connection in (silent, idle, *senders):
            assert connection.recv(1) == b""
            connection.close()


def test_a_client_that_reads_nothing_is_dropped_and_one_that_waits_is_not(plait, tiny_model):
    flood = ASK | {"max_tokens": 200_000, "ignore_eos": True, "logprobs": 20, "stream": True}
    body = json.dumps(flood).encode()
    flags = (*LONG, "--max-num-seqs", 1, "--idle-timeout", 1)
    with plait.serve(tiny_model, *tiny.FLAGS, *flags) as server, socket.socket() as unread:
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        unread.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        unread.connect(("127.0.0.1", server.port))
        unread.sendall(posting(len(body), TEXT) + body)
        wait_until(lambda: has_input(unread), "its answer to start")
        assert server.complete("a", max_tokens=1)  # It waits its turn for longer than the timeout.
        assert server.metric("vllm:request_success_total", "abort") == 1


def test_requests_sent_ahead_are_answered_up_to_a_limit(server):
    def answered(count):
        last = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
        body = json.dumps(ASK | {"max_tokens": 2000, "ignore_eos": True}).encode()
        sent = posting(len(body), TEXT) + body + HEALTH * count + last
        with connect(server, sent) as connection, connection.makefile("rb") as replies:
            return replies.read().count(b"HTTP/1.1 200 ")

    assert answered(100) == 102
    assert answered(100_000) < 100_000


def test_a_clients_text_stays_text(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS) as server:
        server.post(TEXT, ASK | {"x\n12:00:00 error \x1b[2J\x7f\x9b\u2028\u202e潮": 1})
        assert exchange(server, b"GET /\xff\x9b2J HTTP/1.1\r\n\r\n")[0] == 404
        assert (
            r'"x\n12:00:00 error \u001b[2J\x7f\xc2\x9b\xe2\x80\xa8\xe2\x80\xae潮"' in server.log()
        )
        assert r"GET /\xff\x9b2J got 404" in server.log()
        folded = b"X-Request-Id: a\r\n Forged: 1\r\nOrigin: a\r\n"
        folded += b"Access-Control-Request-Headers: b\r\n\tForged: 2\r\n"
        headers = exchange(server, b"OPTIONS / HTTP/1.1\r\n%b\r\n" % folded)[2]
        assert headers["X-Request-Id"] == "a Forged: 1" and "Forged" not in headers
        assert headers["Access-Control-Allow-Headers"] == "b Forged: 2"
        headers = exchange(server, b"GET /<script> HTTP/1.1\r\n\r\n")[2]
        assert headers["X-Content-Type-Options"] == "nosniff"
    assert "a\\nb\\x1b" in plait.refusal(tiny_model, "--port", "a\nb\x1b")


def test_a_models_name_stays_one_label(plait, tiny_model):
    name = 'a"} 1\nforged{b="\\'
    # The ending is for the launcher, which looks for the address after "Serving".
    with plait.serve(tiny_model, *tiny.FLAGS, "--served-model-name", name + "Serving x") as server:
        with server.open("GET", "/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        labels = {sample.labels["model_name"] for family in families for sample in family.samples}
        assert labels == {name + "Serving x"}


@pytest.mark.parametrize(
    ("flags", "warned"),
    [("--host 0.0.0.0", True), ("--host 0.0.0.0 --api-key k", False), ("--host 127.0.0.2", False)],
)
def test_an_open_server_without_a_key_warns(plait, tmp_path, flags, warned):
    """The folder has no model, so it never comes to listen."""
    log = plait.refusal(tmp_path, *flags.split(), env={"VLLM_API_KEY": ""})
    assert "config.json" in log and ("Anyone who can reach" in log) == warned
