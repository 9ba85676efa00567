"""The ranks of a campaign. They stay alive, and start each trial from a snapshot of the fault-free run."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from pairing.builtin.inputs import JobInputs
from pairing.builtin.launcher import Launcher
from pairing.builtin.mesh import Mesh
from pairing.builtin.shadow import ShadowReplica, trainer_class
from pairing.compare.alignment import align
from pairing.config.comparison import updated
from pairing.errors import USAGE_EXIT_CODE, Failure
from pairing.experiments.plan import LOCKSTEP, SAM, SAM_RHO, UNGUARDED, Campaign, Trial
from pairing.experiments.tables import CAMPAIGN_FILE, ROWS_FILE, read_rows
from pairing.experiments.trial_runner import GroundTruth, TrialRunner
from pairing.probe.injector import Injector
from pairing.probe.keys import Phase
from pairing.probe.tap import Tap

_TIMED_STEPS = 40


def _run_rank(campaign: Campaign, folder: Path, inputs: JobInputs, with_spare: Mesh, device: torch.device) -> None:
    job, rank = campaign.job, with_spare.all_ranks.rank
    done = {(row["arm"], row["number"]) for row in read_rows(folder)}
    dist.barrier()  # All have read what is done before any more is written.

    def runner_for(guards: list[str], sam_rho: float = job.sam_rho) -> TrialRunner | None:
        """None for the spare, in an arm that has no use for it."""
        if rank >= job.num_ranks and ShadowReplica.name not in guards:
            return None
        mesh = with_spare if ShadowReplica.name in guards else with_spare.without_spare()
        steps = max(campaign.clean_steps, max(campaign.fault_steps) + campaign.horizon)
        of_arm = updated(job, steps=steps, sam_rho=sam_rho)
        return TrialRunner(trainer_class(job, mesh)(of_arm, inputs, mesh, device, Tap()), guards)

    def write(name: str, row: dict[str, Any]) -> None:
        if rank == 0:
            with (folder / ROWS_FILE).open("a") as file:
                file.write(json.dumps(row | {"arm": name}) + "\n")

    trials = campaign.trials(inputs.architecture.num_layers)
    for name in campaign.arms:
        guards = [] if name in (UNGUARDED, SAM) else [name]
        left = [trial for trial in trials if (name, trial.number) not in done]
        if left and (runner := runner_for(guards, sam_rho=SAM_RHO if name == SAM else job.sam_rho)):
            for row in _run_faults(runner, campaign, left, lockstep=name == UNGUARDED):
                write(name, row)
        if name != SAM and (name, "overhead") not in done and (runner := runner_for(guards)):
            write(name, {"number": "overhead", "ratio": _overhead(runner, runner_for([]))})

    if ("all", "clean") not in done and (runner := runner_for(list(campaign.guards))):
        alarms = runner.run(range(1, campaign.clean_steps + 1), Tap()).alarms
        write("all", {"number": "clean", "alarms": [alarm.model_dump() for alarm in alarms]})
    if (LOCKSTEP, "clean") not in done and (one := runner_for([])) and (other := runner_for([])):
        steps = (range(step, step + 1) for step in range(1, campaign.clean_steps + 1))
        runs = ([each.run(step, Tap(), lockstep=True).probes for each in (one, other)] for step in steps)
        differ = sum(any(pair.differs for pair in align(*probes)) for probes in runs)
        differ = int(one.trainer.world.gather_integers([differ], device).sum())
        write(LOCKSTEP, {"number": "clean", "differ": differ})


def _run_faults(
    runner: TrialRunner, campaign: Campaign, trials: list[Trial], lockstep: bool
) -> Iterator[dict[str, Any]]:
    """For each trial the detector's findings, and beside them the truth, which no detector sees."""
    reached = 1
    for step in sorted({trial.step for trial in trials}):
        runner.run(range(reached, step), Tap())
        go_back, steps, reached = runner.fork(), range(step, step + campaign.horizon), step
        clean = runner.run(steps, Tap(), lockstep=lockstep, truth=GroundTruth(step) if lockstep else None)
        masters = [master.clone() for master in runner.masters()]
        for trial in (trial for trial in trials if trial.step == step):
            go_back()
            # A passing fault is as likely in SAM's second pass as in its first.
            has_two_passes = runner.trainer.job.sam_rho and trial.phase != Phase.UPDATE
            spec = f"{trial.spec},occurrence={trial.number % 2}" if has_two_passes else trial.spec
            truth = clean.truth and GroundTruth(step, clean.truth)
            faulty = runner.run(steps, Injector([spec], campaign.seed), lockstep=lockstep, truth=truth)
            yield trial._asdict() | runner.distance_from(masters) | runner.findings(clean, faulty)
        go_back()


def _overhead(runner: TrialRunner, plain: TrialRunner | None) -> float:
    """The median ratio of step times, taken in turn. With no guard, it is that of lock-step's digests."""

    def seconds(which: TrialRunner | None, step: int) -> float:
        began = time.perf_counter()
        if which:
            which.run(range(step, step + 1), Tap(), lockstep=which is runner)
        return time.perf_counter() - began

    last = min(_TIMED_STEPS, runner.trainer.job.steps or _TIMED_STEPS)
    return median(seconds(runner, step) / seconds(plain, step) for step in range(1, last + 1))


def main(folder: Path) -> None:
    campaign = Campaign.model_validate_json((folder / CAMPAIGN_FILE).read_bytes())
    job = updated(campaign.job, guard=campaign.guards)  # A shadow replica takes ranks of its own.
    with tempfile.TemporaryDirectory(prefix="pairing-") as scratch:
        failed = Launcher(job, Path(scratch)).run(partial(_run_rank, campaign, folder), range(job.num_ranks))
    if failed:
        print(failed.detail, flush=True)
    os._exit(USAGE_EXIT_CODE if failed and failed.failure is Failure.USAGE else bool(failed))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
