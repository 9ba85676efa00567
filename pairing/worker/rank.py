"""One rank of the built-in job, from its handshake to its final digest."""

import torch
import torch.distributed as dist

from pairing.attribution.state_check import StateCheck
from pairing.config.options import Mode
from pairing.experiments.scores import save_and_score
from pairing.hardware.environment import describe_machine
from pairing.probe.digest import digest_of_all
from pairing.probe.injector import Injector
from pairing.probe.keys import Role
from pairing.probe.tap import Chain
from pairing.worker.driver import drive, drive_guarded
from pairing.worker.plan import Plan
from pairing.worker.session import Session
from pairing.workload.checkpoint import Checkpoints
from pairing.workload.inputs import JobInputs
from pairing.workload.mesh import Mesh
from pairing.workload.trainer import Trainer


def run_rank(plan: Plan, inputs: JobInputs, device: torch.device) -> None:
    job, mesh = plan.job, Mesh.of_process_group(plan.job.tp, plan.job.dp)
    if job.mode is Mode.PARAM_SYNC and plan.role is Role.SUSPECT:
        mesh = mesh.with_cpu_group()
    session = Session(plan, dist.get_rank())
    mesh.world.check_a_known_sum(device)
    machine = describe_machine(device)
    if device.type == "xla":
        where = "every probe" if job.mode is Mode.LOCKSTEP else "each stage"
        machine.environment["graph cuts"] = f"at {where}, and around the update"
    session.handshake(job.num_ranks, machine, inputs.identity, inputs.architecture.num_layers)

    faults = job.faults_for(plan.role, paired=plan.paired)
    hardware = Chain(session.progress, Injector(faults, job.seed)) if faults else session.progress
    at_init = session.progress if plan.resume_step else Chain(hardware, session.policy)
    trainer = Trainer(job, inputs, mesh, device, at_init)
    checkpoints = Checkpoints(plan.checkpoints, f"{plan.role}-rank{session.rank}", trainer)
    if plan.resume_step:
        checkpoints.restore(plan.resume_step, plan.resume_digests[session.rank])
    if plan.paired:
        session.inspect = StateCheck(trainer, session.policy.state_digests)
    if not plan.resume_step:
        session.end_update(step=0)
    num_steps = (
        drive_guarded(trainer, session, hardware) if job.guard else drive(trainer, session, hardware, checkpoints)
    )
    if num_steps:
        save_and_score(trainer, session, num_steps)
    session.finish(digest_of_all([*trainer.model.weights.values(), *trainer.optimizer.masters.values()]))
