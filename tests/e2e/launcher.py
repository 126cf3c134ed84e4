"""Runs the real `plait` binary and talks to it."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

# Bounds on a hang. No test depends on how long anything takes.
START_TIMEOUT_S = 900
REPLY_TIMEOUT_S = 900


class ApiError(Exception):
    """A reply whose status is not 200."""

    def __init__(self, status, body):
        super().__init__(f"{status}: {body!r}")
        self.status = status
        self.error = json.loads(body)["error"]


def wait_until(condition, what, timeout_s=REPLY_TIMEOUT_S):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Server:
    """A running `plait serve` on a free loopback port."""

    def __init__(self, process, log_path, key):
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.process = process
        self._log_path = log_path
        self.port = int(self.wait_for_log(r"Serving .* on http://127\.0\.0\.1:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.model = self.get("/v1/models")["data"][0]["id"]

    def log(self):
        """Standard output and standard error so far."""
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def search():
            running = self.process.poll() is None
            match = re.search(pattern, self.log())
            assert match or running, f"plait exited with {self.process.returncode}:\n{self.log()}"
            return match

        return wait_until(search, f"{pattern!r} in the log", START_TIMEOUT_S)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=REPLY_TIMEOUT_S)

    @contextlib.contextmanager
    def open(self, method, path, body=None, headers=None):
        """The response, unread. Leaving the block disconnects. Bytes are sent as they are."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self.headers, **(headers or {})}
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise ApiError(response.status, response.read())
                yield response

    def get(self, path):
        with self.open("GET", path) as response:
            return json.loads(response.read() or "null")

    def metric(self, name, label=""):
        with self.open("GET", "/metrics") as response:
            return float(
                re.search(rf"^{name}{{.*{label}.*}} (\S+)", response.read().decode(), re.M)[1]
            )

    def state_blocks(self):
        """What each running sequence holds beside its pages."""
        tokens = re.search(r"less (\d+) for each running", self.log())
        return int(tokens[1]) // 64 if tokens else 0

    def post(self, path, body, headers=None):
        with self.open("POST", path, body, headers) as response:
            return json.load(response)

    def stream(self, path, body):
        """Each event before `[DONE]`, which must come. Closing the iterator disconnects."""
        with self.open("POST", path, {**body, "stream": True}) as response:
            for line in response:
                if line == b"data: [DONE]\n":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line[6:].decode())
        raise AssertionError("the stream ended without [DONE]")

    def complete(self, prompt, **fields):
        """The first choice of a text completion."""
        return self.post("/v1/completions", {"prompt": prompt, **fields})["choices"][0]


class Launcher:
    def __init__(self, binary, device):
        self.binary = Path(binary).resolve()
        self.device = device

    def command(self, subcommand, model, *flags):
        device = [] if "--device" in flags else ["--device", self.device]
        if self.device in ("cuda", "xpu") and "--gpu-memory-utilization" not in flags:
            device += ["--gpu-memory-utilization", 0.15]  # Several servers share the card.
        return [str(word) for word in (self.binary, subcommand, model, *device, *flags)]

    def run(self, subcommand, model, *flags, stdin="", env=None):
        """Runs a subcommand to its end, and returns the CompletedProcess."""
        return subprocess.run(
            self.command(subcommand, model, *flags),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=START_TIMEOUT_S,
            env={**os.environ, **(env or {})},
            check=False,
        )

    @contextlib.contextmanager
    def _spawn(self, model, flags, env):
        port = [] if "--port" in flags else ["--port", 0]
        with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
            process = subprocess.Popen(
                self.command("serve", model, *port, *flags),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
            )
            try:
                yield process, Path(log.name)
            finally:
                process.kill()
                process.wait()

    @contextlib.contextmanager
    def serve(self, model, *flags, env=None, key=None, exit_status=0):
        """A Server for the block. It must then shut down, with that status."""
        with self._spawn(model, flags, env) as (process, log_path):
            server = Server(process, log_path, key)
            yield server
            process.send_signal(signal.SIGINT)
            assert process.wait(REPLY_TIMEOUT_S) == exit_status, server.log()

    def refusal(self, model, *flags, env=None):
        """What `plait serve` says when it declines to start, as it must."""
        with self._spawn(model, flags, env) as (process, log_path):

            def log():
                return log_path.read_text(errors="replace")

            def settled():
                return process.poll() is not None or "Serving " in log()

            wait_until(settled, "plait to exit", START_TIMEOUT_S)
            assert process.poll() == 1, f"exit status {process.poll()}:\n{log()}"
            return log()
