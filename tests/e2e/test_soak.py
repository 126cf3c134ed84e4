"""A few seconds of bench/soak.py."""

import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).resolve().parents[2] / "bench/soak.py"


def test_a_short_soak(plait):
    flags = [
        "--plait",
        plait.binary,
        "--device",
        plait.device,
        "--seconds",
        "2",
        "--clients",
        "200",
    ]
    result = subprocess.run(
        [sys.executable, SOAK, *flags], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for act in ("streams", "slow readers", "slow senders", "disconnects", "bad requests", "probes"):
        assert act in result.stdout
