"""Timelines, and the log of step times. Nothing here depends on how long anything takes."""

import collections
import json
import re

import pytest
from launcher import ApiError
from ranks import count, layout
from speculating import speculate
from tracing import COMMON, REQUESTS, SMALL, send

PLAIN = "--no-speculation"
WITH_TEXT = [*REQUESTS, COMMON | {"prompt": "The tide", "request_id": 'a "quoted" one'}]


def tracks_of(events):
    """The complete events by rank and track. Perfetto drops any that overlap without nesting."""
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    threads = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            threads[event["pid"], event["tid"]].append(event)
    tracks = collections.defaultdict(list)
    for (process, thread), own in threads.items():
        ends = []
        for event in sorted(own, key=lambda event: (event["ts"], -event["dur"])):
            start, end = round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)
            ends = [outer for outer in ends if outer > start]
            assert not ends or end <= ends[-1], event
            ends.append(end)
        tracks[names[process, 0], names[process, thread]] += own
    return tracks


def names_of(events):
    return {event["name"] for event in events}


def steps_of(path):
    steps = tracks_of(json.loads(path.read_text()))["rank 0", "device: steps"]
    return [event["args"]["step"] for event in steps]


@pytest.mark.parametrize("ranks", ["TP1", "TP2-PP2", "DP2"])
def test_a_timeline_has_host_phases_ops_ranks_and_lives(plait, hybrid, tmp_path, ranks):
    path = tmp_path / "timeline.json"
    with plait.serve(
        hybrid, *SMALL, *speculate("mtp"), *layout(plait, ranks), "--timeline", path
    ) as server:
        send(server, WITH_TEXT, together=True)
        assert json.loads(path.read_text() + "]"), "a killed server's file must load too"
        server.process.terminate()
        server.process.wait()
        said = server.log()
    events = json.loads(path.read_text())
    tracks = tracks_of(events)
    host = names_of(tracks["rank 0", "host"])
    assert host >= {"tokenise", "schedule", "launch", "output copy", "detokenise", "steer"}
    for rank in range(count(ranks)):
        steps, ops = (tracks[f"rank {rank}", f"device: {name}"] for name in ("steps", "ops"))
        assert names_of(steps) == {"prefill", "decode"}
        assert tracks[f"rank {rank}", "device: idle"]
        assert "launch" in names_of(tracks[f"rank {rank}", "host"])
        assert ("all_reduce" in names_of(ops)) == ("hand_over" in names_of(ops)) == ("PP" in ranks)
        for op in ops:
            assert any(
                s["ts"] <= op["ts"] <= s["ts"] + s["dur"]
                for s in steps
                if s["args"]["step"] == op["args"]["step"]
            )
        assert re.search(
            rf"Rank {rank}, decode: \d+ steps of [\d.]+ ms, [\d.]+% of that in ops\n", said
        )
    phases = {op["cat"] for op in tracks["rank 0", "device: ops"]}
    assert phases >= {"gated_delta", "moe", "projections", "drafter", "head", "sampling"}
    assert all(re.search(rf"device +{phase} +[\d.]+ ms +[\d.]+%\n", said) for phase in phases)

    lives = collections.defaultdict(list)
    for event in events:
        if event.get("cat") == "request":
            lives[event["id"]].append(event)
    assert len(lives) == 6
    assert {life[0]["args"]["request_id"] for life in lives.values()} == {
        "",
        "first",
        'a "quoted" one',
    }
    for life in lives.values():
        assert [e["name"] for e in life if e["ph"] == "b"] == [
            "request",
            "queued",
            "prefill",
            "decode",
        ]
        assert [e["ts"] for e in life] == sorted(e["ts"] for e in life)


def status_of(server, route):
    with pytest.raises(ApiError) as caught:
        server.post(route, {})
    return caught.value.status


def test_profiles_on_request(plait, hybrid, server, tmp_path):
    assert status_of(server, "/start_profile") == 404
    config = {"profiler": "torch", "torch_profiler_dir": str(tmp_path / "profiles")}
    config |= {"delay_iterations": 2, "max_iterations": 5, "torch_profiler_with_stack": True}
    with plait.serve(hybrid, *SMALL, PLAIN, "--profiler-config", json.dumps(config)) as profiled:
        assert "no effect in Plait: torch_profiler_with_stack" in profiled.log()
        assert status_of(profiled, "/stop_profile") == 400
        for first in (10, 30):
            expected = send(profiled, REQUESTS[:1])
            with profiled.open("POST", "/start_profile"):
                pass
            assert status_of(profiled, "/start_profile") == 400
            assert send(profiled, REQUESTS[:1]) == expected
            path = tmp_path / profiled.post("/stop_profile", {})["timeline"]
            assert steps_of(path) == list(range(first + 2, first + 7))
    assert len(list((tmp_path / "profiles").iterdir())) == 2


def test_bench_writes_a_timeline(plait, hybrid, tmp_path):
    path = tmp_path / "timeline.json"
    flags = (
        "--workload",
        "2:70:8",
        "--timeline",
        path,
        "--timeline-skip",
        1,
        "--timeline-steps",
        4,
    )
    result = plait.run("bench", hybrid, PLAIN, *flags, "--profile")
    assert result.returncode == 0, result.stderr
    assert steps_of(path) == [1, 2, 3, 4]
    assert "Rank 0, decode: 4 steps" in result.stderr


def test_step_times_in_the_log(plait, hybrid):
    with plait.serve(
        hybrid, *SMALL, PLAIN, "--log-step-timing", "--log-step-timing-interval", 4
    ) as server:
        send(server, REQUESTS[:1])
        lines = re.findall(
            r"Step (\d+), (\w+) of (\d+) rows.*moe [\d.]+.*on the host.*launch", server.log()
        )
    assert lines == [("0", "prefill", "140"), ("4", "decode", "1"), ("8", "decode", "1")]
