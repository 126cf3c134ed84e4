"""Soaks `plait serve` on loopback: a tiny random hybrid in a small cache, with every feature on.

Clients stream without a pause. Some read slowly, send slowly, leave, or send bad requests. It fails
if a good request fails, an answer differs from the last time, memory grows, or anything is not
given back. Flags after `--` go to the server.
"""

import argparse
import asyncio
import collections
import contextlib
import hashlib
import random
import re
import resource
import socket
import statistics
import sys
import time
from collections.abc import AsyncIterator

import small_server
import soak_requests as requests

FLAGS = (
    *("--max-model-len", "1024", "--max-num-seqs", "64", "--num-gpu-blocks-override", "160"),
    *("--scheduling-policy", "priority", "--sse-keep-alive-interval", "5"),
    *("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}'),
)
DEVICE_FLAGS = {
    "cpu": ("--threads", "1"),
    "cuda": ("--kv-offloading-size", "0.01", "--gpu-memory-utilization", "0.15"),
}
JOBS = 3000  # So few that each comes again, in other company.
HANG_S = 900
# Memory is judged by the last quarter against the second, once a run is this long.
LEAST_S_FOR_MEMORY = 120
MOST_MEMORY_GROWTH = 1.05
# The soak would prove little if one of these stayed at 0.
EXERCISED = (
    "num_preemptions_total",
    "prefix_cache_hits_total",
    "spec_decode_num_accepted_tokens_total",
    "request_success_totalabort",
)

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def read_reply(reader: asyncio.StreamReader, pause_s: float = 0) -> tuple[int, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    status = int(head.split()[1])
    if length := re.search(rb"Content-Length: (\d+)", head):
        return status, await reader.readexactly(int(length[1]))
    chunks = []
    while size := int(await reader.readline(), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
        if pause_s:
            await asyncio.sleep(pause_s * size / 100_000)
    await reader.readline()
    return status, b"".join(chunks)


class Soak:
    def __init__(self, server: small_server.Server, seconds: float) -> None:
        self.server = server
        self.seconds = seconds
        self.end = time.monotonic() + seconds
        self.counts: collections.Counter[str] = collections.Counter()
        self.faults: list[str] = []
        self.digests: dict[object, bytes] = {}
        self.memory_mib: list[float] = []

    def running(self) -> bool:
        return time.monotonic() < self.end and not self.faults

    @contextlib.asynccontextmanager
    async def connect(self, narrow: bool = False) -> AsyncIterator[Link]:
        """A narrow connection holds so little that the server has to wait for its reader."""
        plug = socket.socket()
        plug.setblocking(False)
        if narrow:
            plug.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            plug.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        await asyncio.get_running_loop().sock_connect(plug, ("127.0.0.1", self.server.port))
        reader, writer = await asyncio.open_connection(sock=plug, limit=2048 if narrow else 2**16)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        async with self.connect() as (reader, writer):
            writer.write(request)
            return await read_reply(reader)

    async def metrics(self) -> dict[str, float]:
        _, text = await self.ask(b"GET /metrics HTTP/1.1\r\n\r\n")
        pattern = r'^vllm:(\w+)\{(?:.*finished_reason="(\w+)")?.*\} (\S+)'
        return {a + b: float(value) for a, b, value in re.findall(pattern, text.decode(), re.M)}

    def judge(self, name: object, job: requests.Job, status: int, body: bytes) -> None:
        if status != 200:
            raise ValueError(f"request {name} got {status}: {body!r}")
        digest = hashlib.sha256(repr(requests.essence(job, body)).encode()).digest()
        self.counts["repeated answers"] += name in self.digests
        if self.digests.setdefault(name, digest) != digest:
            raise ValueError(f"the answer to request {name} has changed")

    async def stream(self, rng: random.Random) -> None:
        """A few on one connection."""
        async with self.connect() as (reader, writer):
            for number in rng.sample(range(JOBS), 3):
                job = requests.good_job(number)
                writer.write(requests.encode(job.path, job.body))
                self.judge(number, job, *await read_reply(reader))
                self.counts["streams"] += 1
                if not self.running():
                    return

    async def read_slowly(self, rng: random.Random) -> None:
        async with self.connect(narrow=True) as (reader, writer):
            writer.write(requests.encode(requests.FLOOD.path, requests.FLOOD.body))
            pause_s = rng.uniform(0.1, 1) * min(10, self.seconds / 10)
            self.judge("flood", requests.FLOOD, *await read_reply(reader, pause_s))
        self.counts["slow readers"] += 1

    async def send_slowly(self, rng: random.Random) -> None:
        job = requests.good_job(number := rng.randrange(JOBS))
        data = requests.encode(job.path, job.body)
        async with self.connect() as (reader, writer):
            for start in range(0, len(data), 150):
                writer.write(data[start : start + 150])
                await asyncio.sleep(0.05)
            self.judge(number, job, *await read_reply(reader))
        self.counts["slow senders"] += 1

    async def leave(self, rng: random.Random) -> None:
        """While sending, while queued, or in mid-answer."""
        job = requests.good_job(rng.randrange(JOBS))
        data = requests.encode(job.path, job.body)
        moment = rng.randrange(4)
        async with self.connect() as (reader, writer):
            writer.write(data[: rng.randrange(len(data))] if moment == 0 else data)
            if moment > 0:
                await reader.readuntil(b"\r\n\r\n" if moment == 1 else b"data: ")
        self.counts["disconnects"] += 1

    async def misbehave(self, rng: random.Random) -> None:
        request, expected = rng.choice(requests.BAD)
        status, body = await self.ask(request)
        if status != expected or b'"message"' not in body:
            raise ValueError(f"{request[:80]!r} got {status}: {body!r}")
        self.counts["bad requests"] += 1

    async def client(self, number: int) -> None:
        rng = random.Random(number)
        acts = [self.read_slowly, self.send_slowly, *[self.leave, self.misbehave] * 4]
        acts += [self.stream] * 10
        act = acts[number % len(acts)]  # So that even the shortest run has each.
        while True:
            try:
                await asyncio.wait_for(act(rng), HANG_S)
            except (ValueError, OSError, EOFError, asyncio.TimeoutError) as error:
                self.faults.append(f"{act.__name__}: {error!r}")
            if not self.running():
                return
            act = rng.choice(acts)

    async def repeat(self, name: str, job: requests.Job) -> None:
        request = requests.encode(job.path, job.body)
        try:
            self.judge(name, job, *await asyncio.wait_for(self.ask(request), HANG_S))
        except (ValueError, OSError, EOFError, asyncio.TimeoutError) as error:
            self.faults.append(f"{name}: {error!r}")
        self.counts[name] += 1

    async def probe(self) -> None:
        await self.repeat("probes", requests.PROBE)

    async def watch(self) -> None:
        reported = time.monotonic()
        await asyncio.gather(self.repeat("surges", requests.SURGE), self.probe())
        while self.running():
            await self.probe()
            self.memory_mib.append(self.server.memory_mib())
            if time.monotonic() > reported + 60:
                reported = time.monotonic()
                await asyncio.gather(self.repeat("surges", requests.SURGE), self.probe())
                now = await self.metrics()
                print(
                    f"{self.end - reported:5.0f} s left: {self.counts['streams']} streams done, "
                    f"{now['num_requests_running']:.0f} running, {now['num_requests_waiting']:.0f} "
                    f"waiting, {self.memory_mib[-1]:.1f} MiB",
                    flush=True,
                )
            await asyncio.sleep(min(1, self.seconds / 20))

    async def check_all_is_back(self, descriptors: int) -> None:
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        gauges_after_reset = ("prefix_cache_usage_perc", "cpu_cache_usage_perc")
        deadline = time.monotonic() + 60
        while True:
            await self.ask(requests.encode("/reset_prefix_cache", b""))
            now = await self.metrics()
            held = {name: now.get(name, 0) for name in gauges + gauges_after_reset}
            await asyncio.sleep(0.1)
            # Each helper that compiles grammars keeps a socket.
            extra = self.server.descriptors() - descriptors - len(self.server.helpers())
            held["descriptors"] = max(extra, 0)
            if not any(held.values()):
                return
            if time.monotonic() > deadline:
                return self.faults.append(f"not given back: {held}")

    def check_memory(self) -> None:
        quarter = len(self.memory_mib) // 4
        if self.seconds < LEAST_S_FOR_MEMORY or quarter == 0:
            return print(f"memory: not judged, since that takes {LEAST_S_FOR_MEMORY} s")
        early = statistics.median(self.memory_mib[quarter : 2 * quarter])
        late = statistics.median(self.memory_mib[-quarter:])
        print(f"memory: {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")
        if late > MOST_MEMORY_GROWTH * early:
            self.faults.append("memory has grown")

    async def run(self, clients: int) -> None:
        descriptors = self.server.descriptors()
        await self.probe()  # Alone, and with an empty cache.
        self.end = time.monotonic() + self.seconds
        await asyncio.gather(self.watch(), *map(self.client, range(clients)))
        self.server.processes()  # Ends the run, with the log, if it has died.
        await self.probe()
        await self.check_all_is_back(descriptors)
        self.check_memory()
        totals = await self.metrics()
        print(", ".join(f"{count} {name}" for name, count in sorted(self.counts.items())))
        for name in ("generation_tokens_total", *EXERCISED):
            print(f"{name}: {totals[name]:.0f}")
        self.faults += [f"{name} stayed at 0" for name in EXERCISED if totals[name] == 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plait", default="build/plait", help="the binary")
    parser.add_argument("--device", default="cpu", choices=DEVICE_FLAGS)
    parser.add_argument("--seconds", type=float, default=1200, help="for which requests start")
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("flags", nargs="*", help="for plait serve")
    args = parser.parse_args()

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    flags = [*FLAGS, "--device", args.device, *DEVICE_FLAGS[args.device], *args.flags]
    with small_server.serve(args.plait, flags) as server:
        soak = Soak(server, args.seconds)
        asyncio.run(soak.run(args.clients))
        print(f"processor time: {server.cpu_seconds():.0f} s, and {time.process_time():.0f} s here")
        if soak.faults:
            sys.exit("\n".join([f"{len(soak.faults)} faults:", *soak.faults[:10]]))
    print("passed")


if __name__ == "__main__":
    main()
