"""What pairing costs a healthy node, and a faulty one."""

import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from scripts.benchmarks.runs import Ratio, result_of, side_by_side, small_job

_WINDOW_BYTES = 512 << 20
_EVERY_TENSOR = [word for n in range(3) for word in ("--inject", f"site=*,phase=*,occurrence={n}")]


def overhead(device: str) -> Iterator[Ratio]:
    job = small_job(device)
    alone = side_by_side(*job)
    paired = {mode: result_of("run", *job, "--mode", mode) for mode in ("lockstep", "param-sync", "drift")}
    alone += side_by_side(*job)
    seconds, peak = (fmean(result[name] for result in alone) for name in ("step_seconds", "peak"))
    for mode, result in paired.items():
        target = "≤ 1.25" if mode == "lockstep" and device != "cpu" else "≤ 1.05"
        yield f"healthy {mode} step ÷ two unpaired jobs side by side", target, result["step_seconds"] / seconds
    lockstep = paired["lockstep"]
    yield "bytes compared ÷ bytes sent", "≥ 1,000", 4 * lockstep["compared"]["elements"] / lockstep["wire_bytes"]
    if device == "cpu":
        yield "peak memory of a param-sync rank ÷ an unpaired one", "≤ 1.1", paired["param-sync"]["peak"] / peak
        yield "the same for lock-step", f"≤ {1.1 + _WINDOW_BYTES / peak:.1f}, with its window", lockstep["peak"] / peak


def with_faults(device: str) -> Iterator[Ratio]:
    job = (*small_job(device), "--max-replays", "0")
    healthy, one = result_of("run", *job), result_of("run", *job, "--inject", "site=layers.1.mlp")
    every = result_of("run", *(word if word != "10" else "3" for word in job), *_EVERY_TENSOR)
    yield "lock-step with one mismatch at every step ÷ healthy", "≤ 1.15", one["step_seconds"] / healthy["step_seconds"]
    every_bytes, our_bytes = (each["wire_bytes"] / each["compared"]["elements"] for each in (every, healthy))
    yield "lock-step that ships and measures every tensor ÷ healthy: bytes", "≥ 1,000", every_bytes / our_bytes
    yield "the same: step time", "report", every["step_seconds"] / healthy["step_seconds"]


def start_up(device: str) -> Iterator[Ratio]:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    importing = time.perf_counter() - began
    first_step = result_of("run", "--tp", "2", "--dp", "2", "--steps", "1", "--device", device)["first_step"]
    yield 'time to the first step of 8 ranks ÷ `python -c "import torch"`', "≤ 4", first_step / importing


def guards(device: str) -> Iterator[Ratio]:
    three = [word for name in ("qk-recompute", "residual-gain", "gradient-scaling") for word in ("--guard", name)]
    with ThreadPoolExecutor() as pool:
        plain, guarded = pool.map(
            lambda more: result_of("train", *small_job(device), *more)["step_seconds"], ([], three)
        )
    yield "a step with the three TrainSDC guards ÷ a plain one", "≤ 1.07", guarded / plain
