"""What routers, dashboards and proxies rely on."""

import base64
import json
import signal

import pytest
import tiny
from launcher import ApiError, wait_until
from prometheus_client.parser import text_string_to_metric_families

TEXT = "/v1/completions"
ASK = {"prompt": "a", "max_tokens": 5, "ignore_eos": True}
ENDLESS = ASK | {"max_tokens": 200_000, "stream": True}
LONG = ("--hf-overrides", '{"max_position_embeddings": 262144}')


def status(server, method, path, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        with server.open(method, path, {"prompt": "a"} if method == "POST" else None, headers):
            return 200
    except ApiError as error:
        return error.status


def test_metrics_have_vllms_names(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS, "--served-model-name", 'a "name"') as server:
        server.post(TEXT, ASK | {"prompt": [1, 2, 3], "n": 2})
        with server.open("GET", "/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        assert server.get("/load") == {"server_load": 0} and server.get("/version")["version"]
    samples = [sample for family in families for sample in family.samples]
    assert all(
        sample.labels.items() >= {"model_name": 'a "name"', "engine": "0"}.items()
        for sample in samples
    )
    values = {
        s.name.removeprefix("vllm:") + s.labels.get("finished_reason", ""): s.value for s in samples
    }
    expected = {
        "prompt_tokens_total": 6,
        "generation_tokens_total": 10,
        "request_success_totallength": 2,
    }
    expected |= {"num_requests_running": 0, "num_requests_waiting": 0, "kv_cache_usage_perc": 0}
    expected |= {
        "num_preemptions_total": 0,
        "cache_config_info": 1,
        "inter_token_latency_seconds_count": 8,
    }
    expected |= {
        "request_prompt_tokens_sum": 6,
        "request_generation_tokens_sum": 10,
        "iteration_tokens_total_sum": 14,
    }
    assert values.items() >= expected.items()
    seconds = {
        name: values[f"request_{name}_time_seconds_sum"]
        for name in ("queue", "prefill", "decode", "inference")
    }
    assert min(seconds.values()) > 0 and seconds["inference"] == pytest.approx(
        seconds["prefill"] + seconds["decode"]
    )
    assert values["time_to_first_token_seconds_sum"] == pytest.approx(
        seconds["queue"] + seconds["prefill"]
    )
    assert values["e2e_request_latency_seconds_sum"] == pytest.approx(
        seconds["queue"] + seconds["inference"]
    )
    assert values["request_time_per_output_token_seconds_sum"] == pytest.approx(
        seconds["decode"] / 4
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_tokens", [1, 200_000], ids=["decode", "prefill"])
def test_work_stops_when_its_client_leaves(plait, tiny_model, stream, prompt_tokens):
    request = {
        "prompt": [5] * prompt_tokens,
        "max_tokens": 60_000,
        "ignore_eos": True,
        "stream": stream,
    }
    with plait.serve(tiny_model, *tiny.FLAGS, *LONG, "--max-num-seqs", 1) as server:

        def gauges():
            names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
            return [server.metric(f"vllm:{name}") for name in names]

        running, queued = server.connect(), server.connect()
        for connection, expected in ((running, [1, 0]), (queued, [1, 1])):
            connection.request("POST", TEXT, json.dumps(request))
            wait_until(lambda expected=expected: gauges()[:2] == expected, "it to arrive")
        assert server.get("/load") == {"server_load": 2}
        queued.close()
        wait_until(lambda: gauges()[1] == 0, "the queue to empty")
        running.close()
        wait_until(lambda: gauges() == [0, 0, 0], "all to be freed")
        assert server.metric("vllm:request_success_total", "abort") == 2
        assert server.metric("vllm:generation_tokens_total") < 60_000


def test_a_waiting_stream_gets_comments(plait, tiny_model):
    flags = (*LONG, "--max-num-seqs", 1, "--sse-keep-alive-interval", 0.01)
    with (
        plait.serve(tiny_model, *tiny.FLAGS, *flags) as server,
        server.open("POST", TEXT, ENDLESS),
        server.open("POST", TEXT, ENDLESS) as waiting,
    ):
        assert [waiting.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2


def test_a_full_queue_gives_429_until_it_has_room(plait, tiny_model):
    flags = (*LONG, "--max-num-seqs", 1, "--max-num-queued-reqs", 2)
    with plait.serve(tiny_model, *tiny.FLAGS, *flags) as server:
        with server.open("POST", TEXT, ENDLESS), server.open("POST", TEXT, ENDLESS):
            chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}
            for path, kind in ("/v1/chat/completions", "Rate"), ("/v1/messages", "rate_limit"):
                connection = server.connect()
                connection.request("POST", path, json.dumps(chat))
                reply = connection.getresponse()
                assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
                assert json.load(reply)["error"]["type"].startswith(kind)
                connection.close()
            assert status(server, "GET", "/health") == 200
        wait_until(lambda: status(server, "POST", TEXT) == 200, "room in the queue")
        with pytest.raises(ApiError, match=r"400.*max-num-queued-reqs"):
            server.post(TEXT, ASK | {"n": 3})


def test_an_urgent_request_preempts_and_changes_no_bit(plait, tiny_model):
    flags = (*LONG, "--max-num-seqs", 1, "--scheduling-policy", "priority")
    patient = ENDLESS | {"seed": 1, "logprobs": 0, "priority": 5}

    def read(events, count):
        logprobs = []
        while len(logprobs) < count:
            logprobs += next(events)["choices"][0]["logprobs"]["token_logprobs"]
        return logprobs

    with plait.serve(tiny_model, *tiny.FLAGS, *flags) as server:
        events = server.stream(TEXT, patient)
        got = read(events, 1)
        assert server.complete("b", max_tokens=5, priority=-1)["finish_reason"]
        assert server.metric("vllm:num_preemptions_total") == 1
        got += read(events, server.metric("vllm:generation_tokens_total") + 50)
        events.close()
        assert read(server.stream(TEXT, patient), len(got))[: len(got)] == got


def test_a_client_that_reads_nothing_holds_up_no_one(plait, tiny_model):
    # Its answer is far more than the sockets' buffers hold.
    flood = ASK | {"max_tokens": 1500, "n": 8, "logprobs": 20, "stream": True}
    with (
        plait.serve(tiny_model, *tiny.FLAGS, "--max-num-seqs", 8) as server,
        server.open("POST", TEXT, flood) as unread,
    ):
        wait_until(lambda: server.metric("vllm:generation_tokens_total") == 12_000, "its end")
        assert server.post(TEXT, ASK)["usage"]["completion_tokens"] == 5
        assert unread.read().endswith(b"data: [DONE]\n\n")


def test_a_step_that_never_ends_fails_health_and_its_clients(plait, tiny_model):
    one_step = ("--device", "reference", "--max-num-batched-tokens", 100_000, "--max-num-seqs", 1)
    flags = (*LONG, *one_step, "--step-timeout", 0.2)
    with plait.serve(tiny_model, *tiny.FLAGS, *flags, exit_status=1) as server:
        assert status(server, "GET", "/health") == 200
        with pytest.raises(ApiError, match=r"500.*step-timeout"):
            server.complete([5] * 100_000)
        assert status(server, "GET", "/health") == status(server, "POST", TEXT) == 503


def test_probes_and_streams_go_on_during_a_long_prefill(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS, *LONG) as server:
        long = server.connect()
        long.request("POST", TEXT, json.dumps(ASK | {"prompt": [5] * 260_000}))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1, "the prefill")
        assert server.post(TEXT, ASK)["usage"]["completion_tokens"] == 5
        assert status(server, "GET", "/health") == 200
        assert server.metric("vllm:prompt_tokens_total") == 1
        long.close()


def test_sigterm_fails_health_refuses_work_and_lets_the_rest_finish(plait, tiny_model):
    flags = (*LONG, "--max-num-seqs", 1, "--shutdown-timeout", 900)
    with plait.serve(tiny_model, *tiny.FLAGS, *flags) as server:
        queued = server.connect()
        with server.open("POST", TEXT, ENDLESS):
            wait_until(lambda: server.metric("vllm:num_requests_running") == 1, "the first to run")
            queued.request("POST", TEXT, json.dumps(ASK))
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1, "it to queue")
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: status(server, "GET", "/health") == 503, "health to fail")
            assert status(server, "POST", TEXT) == 503
        assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 5
        assert server.process.wait() == 0


def test_keys_guard_all_but_probes_and_metrics(plait, tiny_model):
    basic = "Basic " + base64.b64encode(b"anyone:two").decode()
    with plait.serve(tiny_model, *tiny.FLAGS, "--api-key", "one", "two", key="one") as server:
        server.headers = {}
        for path in ("/health", "/ping", "/metrics", "/load"):
            assert status(server, "GET", path) == 200
        for method, path in (
            ("GET", "/"),
            ("GET", "/version"),
            ("POST", "/tokenize"),
            ("POST", "/v1/messages"),
        ):
            assert (
                status(server, method, path)
                == status(server, method, path, Authorization="Bearer on")
                == 401
            )
        for headers in (
            {"Authorization": "bearer two"},
            {"x_api_key": "one"},
            {"Authorization": "Bearer wrong", "x_api_key": "one"},
            {"Authorization": basic, "Sec_Fetch_Site": "same-origin"},
        ):
            assert status(server, "POST", "/tokenize", **headers) == 200
        assert (
            status(server, "POST", "/tokenize", Authorization=basic, Sec_Fetch_Site="cross-site")
            == 401
        )
    with plait.serve(tiny_model, *tiny.FLAGS, env={"VLLM_API_KEY": "three"}, key="three") as server:
        assert status(server, "GET", "/v1/models", Authorization="Bearer one") == 401


def test_cors_and_a_root_path(plait, tiny_model, server):
    def preflight(to, origin):
        with to.open(
            "OPTIONS", TEXT, None, {"Origin": origin, "Access-Control-Request-Headers": "x-api-key"}
        ) as reply:
            return reply.headers["Access-Control-Allow-Origin"], reply.headers[
                "Access-Control-Allow-Headers"
            ]

    assert preflight(server, "http://app.test") == ("*", "x-api-key")
    flags = ("--allowed-origins", '["http://app.test"]', "--root-path", "/llm/")
    with plait.serve(tiny_model, *tiny.FLAGS, *flags) as guarded:
        assert preflight(guarded, "http://app.test")[0] == "http://app.test"
        assert preflight(guarded, "http://other.test") == (None, None)
        with guarded.open("POST", "/llm" + TEXT, ASK, {"Origin": "http://app.test"}) as reply:
            assert reply.headers["Access-Control-Allow-Origin"] == "http://app.test"
