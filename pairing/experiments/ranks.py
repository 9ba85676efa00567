"""The ranks of a campaign. They stay alive, and start each trial from a snapshot of the fault-free run."""

import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from pairing.config.options import updated
from pairing.errors import USAGE_EXIT_CODE, UsageError
from pairing.experiments.findings import CAMPAIGN_FILE, ROWS_FILE, read_rows
from pairing.experiments.plan import LOCKSTEP, SAM, SAM_RHO, UNGUARDED, Campaign, Trial
from pairing.experiments.trial_runner import GroundTruth, TrialRunner
from pairing.probe.injector import Injector
from pairing.probe.keys import Phase
from pairing.probe.tap import Tap
from pairing.worker.launcher import exit_with_the_parent
from pairing.workload.devices import choose_device_kind, open_device
from pairing.workload.inputs import JobInputs, load_inputs
from pairing.workload.mesh import Mesh, join_process_group
from pairing.workload.trainer import Trainer

_SHADOW = "shadow-replica"
_TIMED_STEPS = 40


def _run_ranks(
    rank: int, campaign: Campaign, inputs: JobInputs, kind: str, folder: Path, store: str, size: int
) -> None:
    job = campaign.job
    torch.set_num_threads(job.threads)
    device, backend = open_device(kind, rank, size)
    join_process_group(backend, dist.FileStore(store, size), rank, size)
    with_spare = Mesh.of_process_group(job.tp, job.dp)
    done = {(row["arm"], row["number"]) for row in read_rows(folder)}
    dist.barrier()  # All have read what is done before any more is written.

    def arm_for(guards: list[str], sam_rho: float = job.sam_rho) -> TrialRunner | None:
        """None for the spare, in an arm that has no use for it."""
        if with_spare.is_spare and _SHADOW not in guards:
            return None
        mesh = with_spare if _SHADOW in guards else with_spare.without_spare()
        steps = max(campaign.clean_steps, max(campaign.fault_steps) + campaign.horizon)
        return TrialRunner(Trainer(updated(job, steps=steps, sam_rho=sam_rho), inputs, mesh, device, Tap()), guards)

    def write(name: str, row: dict[str, Any]) -> None:
        if rank == 0:
            with (folder / ROWS_FILE).open("a") as file:
                file.write(json.dumps(row | {"arm": name}) + "\n")

    trials = campaign.trials(inputs.architecture.num_layers)
    for name in campaign.arms:
        guards = [] if name in (UNGUARDED, SAM) else [name]
        left = [trial for trial in trials if (name, trial.number) not in done]
        if left and (arm := arm_for(guards, sam_rho=SAM_RHO if name == SAM else job.sam_rho)):
            for row in _run_faults(arm, campaign, left, lockstep=name == UNGUARDED):
                write(name, row)
        if name != SAM and (name, "overhead") not in done and (arm := arm_for(guards)):
            write(name, {"number": "overhead", "ratio": _overhead(arm, arm_for([]))})

    if ("all", "clean") not in done and (arm := arm_for(list(campaign.guards))):
        alarms = arm.run(range(1, campaign.clean_steps + 1), Tap()).alarms
        write("all", {"number": "clean", "alarms": [alarm.model_dump() for alarm in alarms]})
    if (LOCKSTEP, "clean") not in done and (one := arm_for([])) and (other := arm_for([])):
        steps = (range(step, step + 1) for step in range(1, campaign.clean_steps + 1))
        differ = sum(
            one.run(step, Tap(), lockstep=True).probes != other.run(step, Tap(), lockstep=True).probes for step in steps
        )
        write(
            LOCKSTEP,
            {"number": "clean", "differ": int(one.trainer.mesh.world.sum(torch.tensor(differ, device=device)))},
        )


def _run_faults(arm: TrialRunner, campaign: Campaign, trials: list[Trial], lockstep: bool) -> Iterator[dict[str, Any]]:
    """For each trial the detector's findings, and beside them the truth, which no detector sees."""
    reached = 1
    for step in sorted({trial.step for trial in trials}):
        arm.run(range(reached, step), Tap())
        go_back, steps, reached = arm.fork(), range(step, step + campaign.horizon), step
        clean = arm.run(steps, Tap(), lockstep=lockstep, truth=GroundTruth(step) if lockstep else None)
        masters = [master.clone() for master in arm.masters()]
        for trial in (trial for trial in trials if trial.step == step):
            go_back()
            # A passing fault is as likely in SAM's second pass as in its first.
            has_two_passes = arm.trainer.job.sam_rho and trial.phase != Phase.UPDATE
            spec = f"{trial.spec},occurrence={trial.number % 2}" if has_two_passes else trial.spec
            truth = clean.truth and GroundTruth(step, clean.truth)
            faulty = arm.run(steps, Injector([spec], campaign.seed), lockstep=lockstep, truth=truth)
            yield trial._asdict() | arm.distance_from(masters) | arm.findings(clean, faulty)
        go_back()


def _overhead(arm: TrialRunner, plain: TrialRunner | None) -> float:
    """The median ratio of step times, taken in turn. With no guard, it is that of lock-step's digests."""

    def seconds(which: TrialRunner | None, step: int) -> float:
        began = time.perf_counter()
        if which:
            which.run(range(step, step + 1), Tap(), lockstep=which is arm)
        return time.perf_counter() - began

    last = min(_TIMED_STEPS, arm.trainer.job.steps or _TIMED_STEPS)
    return median(seconds(arm, step) / seconds(plain, step) for step in range(1, last + 1))


def main(folder: Path) -> None:
    campaign = Campaign.model_validate_json((folder / CAMPAIGN_FILE).read_bytes())
    size = campaign.job.num_ranks + campaign.job.tp * (_SHADOW in campaign.guards)
    try:
        kind, inputs = choose_device_kind(campaign.job, size), load_inputs(campaign.job)
    except UsageError as error:
        print(error, flush=True)
        os._exit(USAGE_EXIT_CODE)
    with tempfile.TemporaryDirectory(prefix="pairing-") as scratch:
        arguments = campaign, inputs, kind, folder, f"{scratch}/store", size
        ranks = start_processes(_run_ranks, arguments, size, join=False, start_method="fork")
        threading.Thread(target=exit_with_the_parent, daemon=True).start()
        while not ranks.join():
            pass
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
