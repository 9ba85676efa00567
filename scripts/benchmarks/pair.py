"""What pairing costs a healthy node."""

from collections.abc import Iterator

from scripts.benchmarks.runs import Ratio, result_of, side_by_side_seconds

JOB = ("--model", "small", "--seq-len", "256", "--steps", "10", "--device", "cpu")


def overhead() -> Iterator[Ratio]:
    before = side_by_side_seconds(*JOB)
    results = {mode: result_of("run", *JOB, "--mode", mode) for mode in ("lockstep", "param-sync", "drift")}
    unpaired = (before + side_by_side_seconds(*JOB)) / 2
    for mode, result in results.items():
        yield f"healthy {mode} step ÷ two unpaired jobs side by side", "≤ 1.05", result["step_seconds"] / unpaired
    lockstep = results["lockstep"]
    yield "bytes compared ÷ bytes sent", "≥ 1,000", 4 * lockstep["compared"]["elements"] / lockstep["wire_bytes"]
