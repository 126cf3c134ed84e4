"""What the tests of several ranks share: layouts, and ways to start and find their processes."""

import dataclasses
import os
import re
import socket
from pathlib import Path

import pytest
from launcher import Launcher

FLAGS = {"TP": "-tp", "EP": "-tp", "PP": "-pp", "DP": "-dp", "DCP": "-dcp"}
FLAGS["V"] = "--cp-kv-cache-interleave-size"


def sizes(name: str) -> dict[str, int]:
    return {kind: int(size) for kind, size in re.findall(r"([A-Z]+)(\d+)", name)}


def count(name: str) -> int:
    given = sizes(name)
    return given.get("TP", given.get("EP", 1)) * given.get("PP", 1) * given.get("DP", 1)


def layout(plait, name: str) -> list:
    """The flags for a name such as TP4-DCP2-V2. On a GPU, all ranks share one."""
    if plait.device == "xpu" and "DCP" in name:
        pytest.skip("--device xpu has no context parallelism")
    flags = [word for kind, size in sizes(name).items() for word in (FLAGS[kind], size)]
    if "EP" in name:
        flags.append("--enable-expert-parallel")
    if plait.device in ("cuda", "xpu") and count(name) > 1:
        flags += ["--ranks-per-gpu", count(name)]
    return flags


@dataclasses.dataclass
class UnderMpi(Launcher):
    """Starts the command so many times, through the mpirun that the module was built for."""

    binary: Path
    device: str
    processes: int

    def command(self, subcommand, model, *flags):
        settings = self.binary.with_name("CMakeCache.txt")
        prefix = settings.exists() and re.search(r"PLAIT_MPI_PREFIX:\w+=(.+)", settings.read_text())
        if not prefix:
            pytest.skip("needs a build with --mpi")
        options = ["--oversubscribe", "--bind-to", "none", "-n", str(self.processes)]
        options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        return [f"{prefix[1]}/bin/mpirun", *options, *super().command(subcommand, model, *flags)]


def children(pid: int) -> list[int]:
    """In the order of their ranks."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        fields = _fields(stat)
        if fields and int(fields[1]) == pid:
            found.append(int(stat.parent.name))
    return sorted(found)


def is_running(pid: int) -> bool:
    fields = _fields(Path(f"/proc/{pid}/stat"))
    return bool(fields) and fields[0] != "Z"


def _fields(stat: Path) -> list[str]:
    try:
        return stat.read_text().rpartition(")")[2].split()
    except OSError:
        return []


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
