"""How fast a digest reads memory, against the fastest read that torch has."""

import time
from collections.abc import Callable, Iterator

import torch

from pairing.probe.digest import digests_on
from scripts.benchmarks.runs import Ratio


def _seconds(start: Callable[[], object], finish: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(repeats):
            start()
        finish()
        times.append(time.perf_counter() - began)
    return min(times)


def throughput(device: str) -> Iterator[Ratio]:
    if device == "xla":
        return
    torch.set_num_threads(1)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for mib in (4, 256):
        tensor, digests, repeats = torch.randn(mib << 18, device=device), digests_on(torch.device(device)), 512 // mib
        ours = _seconds(lambda: digests.add(tensor), digests.read, repeats)  # noqa: B023
        yield f"digest throughput ÷ `torch.sum`, {mib} MiB", "≥ 0.8", _seconds(tensor.sum, wait, repeats) / ours
        if device == "cpu":
            yield (
                f"digest throughput ÷ `torch.hash_tensor`, {mib} MiB",
                "≥ 2",
                _seconds(tensor.hash_tensor, wait, repeats) / ours,
            )
