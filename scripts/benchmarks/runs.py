"""Runs Pairing's commands for their results."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

Ratio = tuple[str, str, float]
"""What was divided by what, its target, and its value."""


def small_job(device: str) -> tuple[str, ...]:
    return "--model", "small", "--seq-len", "256", "--steps", "10", "--device", device


def result_of(command: str, *arguments: str) -> dict[str, Any]:
    """With two more fields: the most resident bytes of any process, and the seconds until the first step was done."""
    with tempfile.TemporaryDirectory() as out:
        line, began = [sys.executable, "-m", "pairing", command, "--json", "--out", out, *arguments], time.time()
        peak = 0
        with psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max([peak, *(child.memory_info().rss for child in process.children(recursive=True))])
                time.sleep(1)
            if process.returncode not in (0, 10, 11):
                raise SystemExit(process.stderr.read().decode())
        events = map(json.loads, Path(out, "events.jsonl").read_text().splitlines())
        first = next(event["time"] for event in events if event["event"] == "step" and event["step"] == 1)
        return json.loads(Path(out, "result.json").read_text()) | {"peak": peak, "first_step": first - began}


def side_by_side(*job: str) -> list[dict[str, Any]]:
    """Two unpaired jobs that share the machine, as the sides of a pair do."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda _: result_of("train", *job), range(2)))
