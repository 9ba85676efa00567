"""Runs a block or an operator many times on each of a host's devices, and counts the results by their digests."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pairing.attribution.requests import Repeat, Results
from pairing.hardware.gpus import gpu_id, gpu_module, gpus_like
from pairing.hardware.inventory import cpu, physical_cores, usable_cores
from pairing.operators import repro
from pairing.operators.blocks import MAX_KEPT_BYTES
from pairing.probe.digest import Combined, Digests

_LONGEST_BATCH = 250


class Repeatable(Protocol):
    """A block, or one operator."""

    @property
    def device_kind(self) -> str: ...

    @property
    def flags(self) -> dict[str, Any]: ...

    def on(self, device: torch.device) -> Callable[[], Iterable[list[Tensor]]]: ...


class TrialDevice(NamedTuple):
    """A GPU, one core, or the CPU with all of the job's threads."""

    device: torch.device
    id: str
    is_own: bool
    core: int | None = None
    threads: int = 1


def places_for(work: Repeatable, own: torch.device, request: Repeat) -> list[TrialDevice]:
    if work.device_kind != "cpu":
        others = [TrialDevice(each, gpu_id(each), False) for each in gpus_like(own)]
        others = [each for each in others if request.on_other_devices and each.id not in request.held]
        return [TrialDevice(own, gpu_id(own), True), *others]
    device, name, usable = torch.device("cpu"), cpu().id, usable_cores()
    cores = physical_cores([*usable, *(range(os.cpu_count() or 1) if request.on_other_devices else ())])
    places = [TrialDevice(device, name, core in usable, core) for core in cores]
    if not hasattr(os, "sched_setaffinity"):
        places = [TrialDevice(device, name, True)]
    threads = int(work.flags.get("threads", 1))
    return [*places, TrialDevice(device, name, True, threads=threads)] if threads > 1 else places


def repeat(
    work: Repeatable, places: list[TrialDevice], request: Repeat, samples: dict[int, list[Tensor]] | None = None
) -> Iterator[Results]:
    """`samples` gets the outputs of the first two distinct results, if the work is one operator."""

    def share_of(place: TrialDevice) -> tuple[int, bool]:
        return place.threads, place.is_own and request.core in (None, place.core)

    sharing = Counter(map(share_of, places))
    for place in places:
        share = 1 / sharing[share_of(place)]
        deadline = time.monotonic() + request.seconds * share / len(sharing)
        # Another device may be outside this process's cpuset, be held by another, or have no memory to spare.
        unavailable = () if place.is_own else (OSError, RuntimeError)
        with suppress(*unavailable), repro.conditions(work.flags, place.core, place.threads):
            torch.set_deterministic_debug_mode("error" if request.is_deterministic else "default")
            kept = samples if place.is_own and place.threads == 1 else None
            counts = _count_results(
                work.on(place.device), place.device, math.ceil(request.runs * share), deadline, kept
            )
            yield Results(**place._asdict() | {"device": place.id, "counts": list(counts.items())})


def _load_for(device: torch.device) -> Tensor:
    """A larger GPU takes a larger matrix to keep busy: 2048 rows at 80 GB."""
    size = 1 << gpu_module().get_device_properties(device).total_memory.bit_length() // 2 - 7
    return torch.randn(size, size, device=device, dtype=torch.half)


def _count_results(
    run: Callable[[], Iterable[list[Tensor]]],
    device: torch.device,
    runs: int,
    deadline: float,
    samples: dict[int, list[Tensor]] | None,
) -> Counter[tuple[int, ...]]:
    """A GPU is waited for once a batch, and a matmul between the tries keeps it under load."""
    counts: Counter[tuple[int, ...]] = Counter()
    digests, batch = Digests(), 1
    load = _load_for(device) if device.type != "cpu" else None
    while counts.total() < runs and (not counts or time.monotonic() < deadline):
        tries = []
        for _ in range(min(batch, runs - counts.total())):
            taken, outputs = [], []
            for outputs in run():
                taken.append(Combined(digests.add(output.to(device)) for output in outputs))
                digests.launch()
            tries.append((taken, outputs if samples is not None else []))
            if load is not None:
                repro.call_kernel(torch.mm, {"input": load, "mat2": load})
        for taken, outputs in tries:
            counts[result := tuple(map(int, taken))] += 1
            if samples is not None and len(samples) < 2 and result[0] not in samples:
                samples[result[0]] = [each.cpu() for each in outputs]
        if load is not None:
            batch = max(min(2 * batch, _LONGEST_BATCH, MAX_KEPT_BYTES // 4 // (1 + sum(x.nbytes for x in outputs))), 1)
    return counts
