"""One rank of the built-in job in a sweep. It takes the probes that a pair would, and keeps only their checksum."""

import math
import sys
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path

import torch

from pairing.attribution.self_check import STEPS_OF_EVERY_TYPE, SelfCheck
from pairing.builtin.inputs import JobInputs
from pairing.builtin.mesh import Mesh
from pairing.builtin.rounds import RoundTrainer
from pairing.compare.alignment import checksum_of
from pairing.config.job import as_job
from pairing.pair.worker.link import Plan
from pairing.pair.worker.rank import describe_rank, launch_ranks, planted_faults, planted_kernels
from pairing.probe.keys import Probe, Role
from pairing.probe.loop import train
from pairing.probe.prober import Prober
from pairing.probe.tap import Chain, Tap
from pairing.record import Event
from pairing.store.handshake import Joined


def run_rounds(path: Path, plan: Plan, inputs: JobInputs, mesh: Mesh, device: torch.device) -> None:
    """It connects to nobody, and writes to a file that its worker reads. The device is waited for once a round."""
    job, probes = as_job(plan.job), list[Probe]()
    with planted_kernels(plan, mesh) as kernels, path.open("ab", buffering=0) as file:

        def send(event: Event) -> None:
            file.write(f"{event.model_dump_json(exclude_none=True)}\n".encode())

        trainer, prober = RoundTrainer(job, inputs, mesh, device, Tap()), Prober(probes.extend, immediate=())
        machine, identity = describe_rank(job, inputs, device)
        identity.pop("--round", None)  # A trace's rounds are the first ones, whether they are listed or counted.
        place = {"role": Role.SUSPECT, "rank": mesh.all_ranks.rank, "num_ranks": job.num_ranks}
        joined = Joined.model_validate(asdict(machine) | place | {"identity": identity, "workload": plan.workload})
        send(joined)
        mesh.world.check_a_known_sum(device)  # So every rank's first line comes before any round.
        tap = Chain(*planted_faults(plan, kernels, send), prober)
        check = SelfCheck.on(device.type, mesh.all_ranks.rank) if plan.is_part_of_a_host else None
        for number in range(1, job.planned_rounds + 1) if job.planned_rounds else count(1):
            steps = range((number - 1) * job.steps_per_round + 1, number * job.steps_per_round + 1)
            losses = []
            for _, loss in train(trainer, steps, tap):
                losses.append(loss)
                file.write(b"\n")  # It shows progress.
            is_finite = all(map(math.isfinite, prober.wait(*losses)))
            for step in steps:
                prober.resolve(step)
            if check and (steps[-1] >= STEPS_OF_EVERY_TYPE or number == job.planned_rounds):
                for found in check.finish():
                    send(found)
                check = None
            file.write(f"{number} {checksum_of(probes)} {is_finite:d}\n".encode())
            probes.clear()


if __name__ == "__main__":
    launch_ranks(scratch := Path(sys.argv[1]), partial(run_rounds, scratch / "rounds"))
