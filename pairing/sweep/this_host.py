"""The nodes of a sweep of one host: its GPUs, or else its cores."""

import os
from collections.abc import Sequence

from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.hardware.inventory import physical_cores, usable_cores, visible_gpus
from pairing.pair.local import LocalWorker
from pairing.text import count


def local_nodes(job: Comparison, command: Sequence[str], *, has_trace: bool) -> list[LocalWorker]:
    """Each gets as many devices as the job has ranks."""
    gpus = visible_gpus() if job.device != "cpu" else []
    can_pin = hasattr(os, "sched_setaffinity")
    devices = gpus or [str(core) for core in physical_cores(usable_cores()) if can_pin]
    num_ranks, threads = (job.num_ranks, job.threads) if isinstance(job, Job) else (1, 1)
    kind, size = ("GPU", num_ranks) if gpus else ("core", num_ranks * threads)
    if not gpus and len(devices) < 2 * size and can_pin:  # Too few, so a core's hardware threads vote apart.
        devices = list(map(str, usable_cores()))
    parts = [devices[first : first + size] for first in range(0, len(devices) - size + 1, size)]
    if len(parts) < 2 and not has_trace:
        raise UsageError(
            f"a vote needs two nodes of {count(size, kind)} each, and this host has {len(devices)}; "
            "sweep several hosts with --nodes, or test this one against a --trace"
        )
    workers = []
    for number, part in enumerate(parts or [devices]):
        name = f"{kind}{'s' if len(part) > 1 else ''} {','.join(part)}"
        variables, cores = ({"CUDA_VISIBLE_DEVICES": ",".join(part)}, []) if gpus else ({}, list(map(int, part)))
        workers.append(LocalWorker(name, ["--part", name, "--", *command], variables, cores, node=number))
    return workers
