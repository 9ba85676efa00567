"""Against the first release, which is taken from git: the host's time for a probe, and the speed of a fetch."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pairing.config.job import Job
from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING, in_turns
from tests.support.programs import ROOT

RELEASE = "2c720a0"


@contextmanager
def _released() -> Iterator[tuple[str, ...]]:
    """Its `pairing` command."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "pairing"], cwd=ROOT)
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
        yield "env", f"PYTHONPATH={folder}", *PAIRING


def host_time(settings: Settings) -> Iterator[Ratio]:
    """Both versions take the same probes of this script."""
    loop = sys.executable, str(Path(__file__).with_name("tiny_loop.py")), "{out}"
    with _released() as released:
        lines = {"then": (*released, "record", "--trace", "trace", "--", *loop), "plain": loop}
        lines["now"] = (*PAIRING, "record", "--trace", "trace", "--", *loop)
        with in_turns({name: settings.contender(line) for name, line in lines.items()}, settings.rounds) as seconds:
            ratios = (seconds["now"] - seconds["plain"]) / (seconds["then"] - seconds["plain"])
            yield f"host time for each probe of a script, on tiny tensors ÷ that of {RELEASE}", "≤ 0.5", ratios


def fetch(settings: Settings) -> Iterator[Ratio]:
    def measure(command: tuple[str, ...]) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            flags = "--mode", "param-sync", "--max-replays", "0", "--reruns", "1", "--timeout", "10m"
            script = sys.executable, Path(__file__).with_name("wrong_gradients.py"), "figures"
            subprocess.run([*command, "run", *flags, "--", *script], cwd=folder, capture_output=True)
            return json.loads(Path(folder, "figures").read_text())

    with _released() as released:
        then, now = np.transpose([[measure(released), measure(PAIRING)] for _ in range(settings.rounds)], (1, 2, 0))
    yield f"fetching and comparing 1 GiB, all of it wrong, in speed ÷ that of {RELEASE}", "≥ 3", then[1] / now[1]
    yield "the same with one wrong element in each of its 8 tensors", "≥ 3", then[0] / now[0]
    yield "growth of the suspect's peak memory in them ÷ the window", "≤ 1", now[2] / (Job().window_mib << 20)
