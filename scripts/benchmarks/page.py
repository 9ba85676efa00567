"""The page on a synthetic store of 100,000 steps × 80 layers × 8 ranks."""

import json
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from pairing.compare.tallies import Tally
from pairing.config.job import Job
from pairing.probe.keys import Phase, Role
from pairing.report.liveness import Liveness
from pairing.report.page_data import view_of
from pairing.store.events import Started, Step
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from scripts.benchmarks.runs import Ratio, Settings


def _measure(num_steps: int) -> tuple[float, float, int]:
    """Seconds to open the store and to answer, and the reply's bytes, with every cell of the heat map lit."""
    compared = tuple(Tally(rank, phase, "mlp", None, 80, 10**9) for rank, phase in product(range(8), Phase))
    burst = tuple(Tally(rank, Phase.FORWARD, "mlp", layer, 1, 9, 0.1) for rank, layer in product(range(8), range(80)))
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder.create(Path(path))
        folder.append(Started(job=Job(tp=8)))
        for step in range(num_steps):
            wrong = () if step % (num_steps // 250) else burst
            folder.append(Step(step=step, compared=compared, mismatched=wrong, losses=dict.fromkeys(Role, 2.0)))
        started = time.perf_counter()
        state = RunState.of(folder.events())
    opened = time.perf_counter()
    reply = json.dumps(view_of(state, Liveness(True), Path()))
    return opened - started, time.perf_counter() - opened, len(reply)


def scale(_settings: Settings) -> Iterator[Ratio]:
    (open_short, reply_short, _), (open_long, reply_long, size) = _measure(10_000), _measure(100_000)
    yield "the page's reply at 100,000 steps × 80 layers × 8 ranks ÷ 1 MB", "< 1", [size / 1e6]
    yield "its time ÷ that at 10,000 steps", "about 1", [reply_long / reply_short]
    yield "opening that store ÷ one of 10,000 steps", "≤ 10", [open_long / open_short]
