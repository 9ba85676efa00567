"""Runs Pairing's commands for their results."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Ratio = tuple[str, str, float]
"""What was divided by what, its target, and its value."""


def result_of(command: str, *arguments: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        line = [sys.executable, "-m", "pairing", command, "--json", "--out", out, *arguments]
        done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode not in (0, 10, 11):
        raise SystemExit(done.stdout + done.stderr)
    return json.loads(done.stdout)


def side_by_side_seconds(*job: str) -> float:
    """The mean step time of two unpaired jobs that share the machine, as the sides of a pair do."""
    with ThreadPoolExecutor() as pool:
        return sum(pool.map(lambda _: result_of("train", *job)["step_seconds"], range(2))) / 2
