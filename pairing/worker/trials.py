"""The ranks of a campaign. They stay alive, and start each trial from a snapshot of the fault-free run."""

import copy
import json
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from pairing.guards.replay import GuardedSteps
from pairing.job.campaign import LOCKSTEP, SAM, SAM_RHO, UNGUARDED, Campaign, Trial
from pairing.job.errors import USAGE_EXIT_CODE, UsageError
from pairing.job.keys import Probe
from pairing.job.options import Mode, updated
from pairing.probe.injector import Injector
from pairing.probe.tap import Chain, Tap
from pairing.results.campaign import PLAN_FILE, ROWS_FILE, read_rows
from pairing.results.events import Alarm
from pairing.worker.launcher import die_with_the_parent
from pairing.worker.policies import Policy
from pairing.workload.devices import choose_device_kind, open_device
from pairing.workload.materials import Materials, load_materials
from pairing.workload.mesh import Mesh, join_process_group
from pairing.workload.trainer import Trainer

_SHADOW = "shadow-replica"
_TIMED_STEPS = 40


@dataclass
class _Stretch:
    """Some steps of one arm."""

    losses: list[float] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    masters: list[torch.Tensor] = field(default_factory=list)


class _Arm:
    def __init__(
        self,
        campaign: Campaign,
        guards: list[str],
        materials: Materials,
        mesh: Mesh,
        device: torch.device,
        **changes: object,
    ) -> None:
        job = updated(
            campaign.job, steps=max(campaign.clean_steps, max(campaign.fault_steps) + campaign.horizon), **changes
        )
        self.trainer, self.guarded = (
            Trainer(job, materials, mesh, device, Tap()),
            GuardedSteps(guards) if guards else None,
        )

    def run(self, steps: range, hardware: Tap, lockstep: bool = False) -> _Stretch:
        trainer, stretch = self.trainer, _Stretch()
        for step in steps:
            if self.guarded:
                taken = self.guarded.take(trainer, step, hardware)
                loss = taken.loss
                stretch.alarms += taken.alarms
            else:
                policy = Policy(Mode.LOCKSTEP)
                tap = Chain(hardware, policy) if lockstep else hardware
                trainer.apply(step, gradients := trainer.compute(step, tap), tap)
                loss = gradients.loss.item()
                stretch.probes += policy.probes
            stretch.losses.append(trainer.mesh.world.sum(torch.tensor(loss, device=trainer.device)).item())
        stretch.masters = [master.clone() for master in trainer.optimizer.masters.values()]
        return stretch

    def fork(self) -> Callable[[], None]:
        """Returns a way back to this very moment, the guards' memory included."""
        state, guarded = self.trainer.snapshot(), copy.deepcopy(self.guarded)

        def go_back() -> None:
            self.trainer.restore(state)
            self.guarded = copy.deepcopy(guarded)

        return go_back


def _row(arm: _Arm, trial: Trial, clean: _Stretch, faulty: _Stretch) -> dict[str, Any]:
    """The detector's findings, and beside them the truth, which only this function sees."""
    world, device = arm.trainer.mesh.world, arm.trainer.device
    pairs = list(zip(clean.masters, faulty.masters, strict=True))
    mine = [
        sum((one.double() - other).square().sum().item() for one, other in pairs),
        any(not a.equal(b) for a, b in pairs),
    ]
    square, changed = world.sum(torch.tensor(mine, dtype=torch.float64, device=device)).tolist()
    first = next((seen for right, seen in zip(clean.probes, faulty.probes, strict=True) if right != seen), None)
    position = torch.tensor(
        [(first.key.step, first.ordinal) if first else (2**31 - 1, 0)], dtype=torch.int32, device=device
    )
    earliest = min(map(tuple, world.all_gather(position).tolist()))
    key = next((probe.key for probe in clean.probes if (probe.key.step, probe.ordinal) == earliest), None)
    return trial._asdict() | {
        "changed": bool(changed),
        "drift": math.sqrt(square),
        "clean_losses": clean.losses,
        "losses": faulty.losses,
        "alarms": [alarm.model_dump() for alarm in faulty.alarms],
        "first_probe": key and [key.step, key.phase, key.site],
    }


def _run_ranks(
    rank: int, campaign: Campaign, materials: Materials, kind: str, folder: Path, store: str, size: int
) -> None:
    job = campaign.job
    torch.set_num_threads(job.threads)
    device, backend = open_device(kind, rank, size)
    join_process_group(backend, dist.FileStore(store, size), rank, size)
    with_spare = Mesh.of_process_group(job.tp, job.dp)
    done = {(row["arm"], row["number"]) for row in read_rows(folder)}
    dist.barrier()  # All have read what is done before any more is written.

    def arm_for(guards: list[str], **changes: object) -> _Arm | None:
        if _SHADOW in guards:
            return _Arm(campaign, guards, materials, with_spare, device, **changes)
        return (
            None
            if with_spare.is_spare
            else _Arm(campaign, guards, materials, with_spare.without_spare(), device, **changes)
        )

    def write(name: str, row: dict[str, Any]) -> None:
        if rank == 0:
            with (folder / ROWS_FILE).open("a") as file:
                file.write(json.dumps(row | {"arm": name}) + "\n")

    trials = campaign.trials(materials.architecture.num_layers)
    for name in campaign.arms:
        guards = [] if name in (UNGUARDED, SAM) else [name]
        left = [trial for trial in trials if (name, trial.number) not in done]
        if left and (arm := arm_for(guards, sam_rho=SAM_RHO if name == SAM else job.sam_rho)):
            _run_faults(arm, campaign, left, name == UNGUARDED, lambda row: write(name, row))  # noqa: B023
        if name != SAM and (name, "overhead") not in done and (arm := arm_for(guards)):
            write(name, {"number": "overhead", "ratio": _overhead(arm, arm_for([]))})

    if ("all", "clean") not in done and (arm := arm_for(list(campaign.guards))):
        alarms = arm.run(range(1, campaign.clean_steps + 1), Tap()).alarms
        write("all", {"number": "clean", "alarms": [alarm.model_dump() for alarm in alarms]})
    if (LOCKSTEP, "clean") not in done and (one := arm_for([])) and (other := arm_for([])):
        steps = (range(step, step + 1) for step in range(1, campaign.clean_steps + 1))
        differ = sum(one.run(step, Tap(), True).probes != other.run(step, Tap(), True).probes for step in steps)
        write(
            LOCKSTEP,
            {"number": "clean", "differ": int(one.trainer.mesh.world.sum(torch.tensor(differ, device=device)))},
        )


def _run_faults(
    arm: _Arm, campaign: Campaign, trials: list[Trial], lockstep: bool, write: Callable[[dict[str, Any]], None]
) -> None:
    reached = 1
    for step in sorted({trial.step for trial in trials}):
        arm.run(range(reached, step), Tap())
        go_back, steps, reached = arm.fork(), range(step, step + campaign.horizon), step
        clean = arm.run(steps, Tap(), lockstep)
        for trial in (trial for trial in trials if trial.step == step):
            go_back()
            write(_row(arm, trial, clean, arm.run(steps, Injector([trial.spec], campaign.seed), lockstep)))
        go_back()


def _overhead(arm: _Arm, plain: _Arm | None) -> float:
    """The median ratio of step times, taken in turn. With no guard, it is that of lock-step's digests."""

    def seconds(which: _Arm | None, step: int) -> float:
        began = time.perf_counter()
        if which:
            which.run(range(step, step + 1), Tap(), lockstep=which is arm)
        return time.perf_counter() - began

    last = min(_TIMED_STEPS, arm.trainer.job.steps or _TIMED_STEPS)
    return median(seconds(arm, step) / seconds(plain, step) for step in range(1, last + 1))


def main(folder: Path) -> None:
    campaign = Campaign.model_validate_json((folder / PLAN_FILE).read_bytes())
    size = campaign.job.num_ranks + campaign.job.tp * (_SHADOW in campaign.guards)
    try:
        kind, materials = choose_device_kind(campaign.job, size), load_materials(campaign.job)
    except UsageError as error:
        print(error, flush=True)
        os._exit(USAGE_EXIT_CODE)
    with tempfile.TemporaryDirectory(prefix="pairing-") as scratch:
        arguments = campaign, materials, kind, folder, f"{scratch}/store", size
        ranks = start_processes(_run_ranks, arguments, size, join=False, start_method="fork")
        threading.Thread(target=die_with_the_parent, daemon=True).start()
        while not ranks.join():
            pass
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
