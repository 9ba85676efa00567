"""The history of many run folders, against parsing their events."""

import json
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from pairing.store.events import parse_event
from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING

NUM_FOLDERS = 10_000


def many_folders(settings: Settings) -> Iterator[Ratio]:
    """Copies of a real pair of 20 steps, each with its own time, on 500 hosts."""
    with tempfile.TemporaryDirectory() as name:
        real, copies = Path(name, "real"), Path(name, "copies")
        subprocess.run([*PAIRING, "run", "--seq-len", "16", "--out", real], check=True, capture_output=True)
        events = list(map(json.loads, (real / "events.jsonl").read_text().splitlines()))
        for number in range(NUM_FOLDERS):
            changes = {"started": {"time": number}, "joined": {"host": f"node-{number % 500}"}}
            (folder := copies / str(number)).mkdir(parents=True)
            lines = (json.dumps(each | changes.get(each["event"], {})) + "\n" for each in events)
            (folder / "events.jsonl").write_text("".join(lines))

        def ratio() -> float:
            began = time.perf_counter()
            for path in copies.glob("*/events.jsonl"):
                deque(map(parse_event, path.read_bytes().splitlines()), maxlen=0)
            parsed = time.perf_counter()
            subprocess.run([*PAIRING, "history", copies], check=True, capture_output=True)
            return (time.perf_counter() - parsed) / (parsed - began)

        yield (
            "`history` of 10,000 run folders, on all cores ÷ parsing their events, on one",
            "≤ 2",
            [ratio() for _ in range(settings.rounds)],
        )
