"""What pairing costs a healthy node, a faulty one and a distant one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pairing.config.comparison import EXACT_MODES, Mode
from pairing.config.job import Job
from pairing.process import rank_environment
from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING, Contender, in_turns
from tests.support.commands import free_address
from tests.support.proxy import Proxy

_EVERY_TENSOR = [word for n in range(3) for word in ("--inject", f"site=*,phase=*,occurrence={n}")]


def _bytes_a_step(contender: Contender) -> float:
    first, *_, last = contender.steps(contender.folders[0])
    return (last["wire_bytes"] - first["wire_bytes"]) / (last["step"] - first["step"])


def _bare_loop() -> tuple[str, ...]:
    as_for_a_rank = (f"{name}={value}" for name, value in rank_environment(Job().threads).items() - os.environ.items())
    return "env", *as_for_a_rank, sys.executable, str(Path(__file__).with_name("bare_loop.py")), "{out}"


def healthy(settings: Settings) -> Iterator[Ratio]:
    """As a user would see it: each side stays on the core that it was given."""
    alone = Contender(*[_bare_loop() if settings.device == "xla" else settings.small("train")] * 2, swaps_cores=False)
    jobs = {mode: Contender(settings.small("run", "--mode", mode), swaps_cores=False) for mode in EXACT_MODES}
    with in_turns(jobs := {"alone": alone} | jobs, settings.rounds, launches_twice=settings.is_on_the_cpu) as seconds:
        alone = jobs["alone"]
        for mode in EXACT_MODES:
            target = "≤ 1.25" if mode is Mode.LOCKSTEP and settings.device != "cpu" else "≤ 1.04"
            yield f"healthy {mode} step ÷ two unpaired jobs side by side", target, seconds[mode] / seconds["alone"]
        slower = np.max(alone.seconds_by_command, axis=0)  # No pair can go faster than its slower side.
        for mode in EXACT_MODES:
            yield f"the same {mode} step ÷ the slower of those two jobs", "report", seconds[mode] / slower
    if settings.is_on_the_cpu:
        peaks = {mode: [jobs[mode].peak_bytes / alone.peak_bytes] for mode in EXACT_MODES}
        window = (Job().window_mib << 20) / alone.peak_bytes
        yield "peak memory of a param-sync rank ÷ an unpaired one", "≤ 1.1", peaks[Mode.PARAM_SYNC]
        yield "the same for lock-step", f"≤ {1.1 + window:.1f}, with its window", peaks[Mode.LOCKSTEP]


def script(settings: Settings) -> Iterator[Ratio]:
    def loop(out: str) -> tuple[str, ...]:
        return sys.executable, str(Path(__file__).with_name("llama_loop.py")), "plain", settings.device, out

    line = *PAIRING, "run", "--out", "{out}", "--mode", "param-sync", "--duration", "1h", "--", *loop("{run_dir}/own")
    contenders = {
        "alone": Contender(*[loop("{out}")] * 2, swaps_cores=False),
        "pair": Contender(line, swaps_cores=False),
    }
    with in_turns(contenders, settings.rounds) as seconds:
        name = "a param-sync step of that script in a pair, with its operators followed ÷ two plain ones side by side"
        yield name, "report", seconds["pair"] / seconds["alone"]


def idle_attribution(settings: Settings) -> Iterator[Ratio]:
    pairs = {
        "on": settings.contender(settings.small("run")),
        "off": settings.contender(settings.small("run", "--max-replays", "0")),
    }
    with in_turns(pairs, settings.rounds) as seconds:
        yield "healthy lock-step ÷ the same with attribution turned off", "about 1", seconds["on"] / seconds["off"]


def equal_cores(settings: Settings) -> Iterator[Ratio]:
    alone, pair = settings.contender(*[settings.small("train")] * 2), settings.contender(settings.small("run"))
    with in_turns({"alone": alone, "pair": pair}, settings.rounds) as seconds:
        yield "the lockstep row again, with the sides swapping cores", "report", seconds["pair"] / seconds["alone"]


def with_faults(settings: Settings) -> Iterator[Ratio]:
    faults = {"none": (), "one": ("--inject", "site=layers.1.mlp"), "all": _EVERY_TENSOR}
    pairs = {
        name: settings.contender(settings.small("run", "--max-replays", "0", *each)) for name, each in faults.items()
    }
    with in_turns(pairs, settings.rounds) as seconds:
        yield "lock-step with one mismatch at every step ÷ healthy", "≤ 1.15", seconds["one"] / seconds["none"]
        more_bytes = _bytes_a_step(pairs["all"]) / _bytes_a_step(pairs["none"])
        yield "lock-step that ships every tensor, since each is wrong, ÷ healthy: bytes", "≥ 1,000", [more_bytes]
        yield "the same: step time", "report", seconds["all"] / seconds["none"]


def wrong_forward(settings: Settings) -> Iterator[Ratio]:
    """It spreads to every gradient, so all of them are fetched."""
    job = "run", "--mode", "param-sync", "--max-replays", "0"
    faults = {"none": (), "one": ("--inject", "site=layers.1.mlp,bit=22")}
    pairs = {name: settings.contender(settings.small(*job, *each)) for name, each in faults.items()}
    with in_turns(pairs, settings.rounds, launches_twice=settings.is_on_the_cpu) as seconds:
        yield (
            "a param-sync step with one wrong forward value ÷ a healthy one",
            "≤ 1.2",
            seconds["one"] / seconds["none"],
        )


def long_link(settings: Settings) -> Iterator[Ratio]:
    def pair(one_way_seconds: float) -> Contender:
        address = free_address()
        routes = {"reference": address, "suspect": Proxy(address, one_way_seconds).address}
        workers = [(*PAIRING, "worker", "--role", role, "--coordinator", route) for role, route in routes.items()]
        return settings.contender(settings.small("coordinator", "--listen", address), *workers)

    with in_turns({"near": pair(0), "far": pair(0.01)}, settings.rounds) as seconds:
        yield (
            "lock-step with 20 ms more round trip to the suspect ÷ loopback",
            "≤ 1.05",
            seconds["far"] / seconds["near"],
        )


def start_up(settings: Settings) -> Iterator[Ratio]:
    def ratio() -> float:
        began = time.time()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        imported = time.time()
        with tempfile.TemporaryDirectory() as out:
            job = "--tp", "2", "--dp", "2", "--steps", "1", "--device", settings.device
            subprocess.run([*PAIRING, "run", *job, "--out", out], check=True, capture_output=True)
            events = map(json.loads, Path(out, "events.jsonl").read_text().splitlines())
            stepped = next(event["time"] for event in events if event["event"] == "step" and event["step"] == 1)
        return (stepped - imported) / (imported - began)

    ratios = [ratio() for _ in range(settings.rounds)]
    yield 'time to the first step of 8 ranks ÷ `python -c "import torch"`', "≤ 4", ratios


def fetch(_settings: Settings) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--mode", "param-sync", "--max-replays", "0", "--reruns", "1", "--timeout", "10m"
        script = sys.executable, Path(__file__).with_name("wrong_gradients.py"), "growth"
        subprocess.run([*PAIRING, "run", *flags, "--", *script], cwd=folder, capture_output=True)
        share = int(Path(folder, "growth").read_text()) / (Job().window_mib << 20)
    yield "growth of the suspect's peak memory while 1 GiB is overwritten ÷ `--window-mib`", "≤ 1", [share]
