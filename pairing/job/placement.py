"""Gives each side of a pair on one host its own devices. A fault that both sides share cannot show."""

import os
from dataclasses import dataclass, field

from pairing.job.inventory import usable_cores, visible_gpus
from pairing.job.keys import Role
from pairing.job.options import Job


@dataclass(frozen=True)
class Placement:
    environment: dict[str, str] = field(default_factory=dict)
    cores: list[int] = field(default_factory=list)
    """Empty for any."""


def placement_of(role: Role, job: Job) -> Placement:
    if job.device in ("auto", "cuda") and (gpus := visible_gpus()):
        # The suspect counts from the middle. A job that takes more than half still has no rank on its peer's GPU.
        first = len(gpus) // 2 if role is Role.SUSPECT else 0
        return Placement({"CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])})
    cores = usable_cores()
    half = len(cores) // 2
    # XLA's CPU device splits its sums by the number of cores, so fewer would give other bits.
    if job.device == "xla" or not hasattr(os, "sched_setaffinity") or not 0 < job.num_ranks * job.threads <= half:
        return Placement()
    return Placement(cores=cores[half : 2 * half] if role is Role.SUSPECT else cores[:half])
