"""How fast a digest reads memory, against the fastest read that torch has."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from pairing.probe.digest import Digests
from scripts.benchmarks.runs import Ratio, Settings


def _seconds(start: Callable[[], object], finish: Callable[[], object], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        start()
    finish()
    return time.perf_counter() - began


def throughput(settings: Settings) -> Iterator[Ratio]:
    torch.set_num_threads(1)
    wait = torch.cuda.synchronize if settings.device == "cuda" else lambda: None
    for mib in (4, 256):
        tensor = torch.randn(mib << 18, device=settings.device)
        digests = Digests()
        readers = (partial(digests.add, tensor), digests.wait), (tensor.sum, wait), (tensor.hash_tensor, wait)
        times = [[_seconds(*reader, 256 // mib) for reader in readers] for _ in range(5 * settings.rounds)]
        ours, summing, hashing = np.reshape(times, (settings.rounds, 5, 3)).min(1).T
        yield f"digest throughput ÷ `torch.sum`, {mib} MiB", "≥ 0.8", summing / ours
        if settings.device == "cpu":
            yield f"digest throughput ÷ `torch.hash_tensor`, {mib} MiB", "≥ 2", hashing / ours
