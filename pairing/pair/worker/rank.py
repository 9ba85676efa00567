"""One rank of the built-in job, from its handshake to its final digest. As a program, it launches a worker's ranks."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import cache, partial
from itertools import count
from pathlib import Path

import torch

from pairing.attribution.tester import OperatorTester
from pairing.builtin.capture import capture
from pairing.builtin.checkpoint import Checkpoints
from pairing.builtin.inputs import JobInputs
from pairing.builtin.launcher import Launcher, RankFailure
from pairing.builtin.mesh import Mesh
from pairing.builtin.operator_round import matmul_types
from pairing.builtin.preflight import check_save_models
from pairing.builtin.round_plan import OPERATORS
from pairing.builtin.scores import save_and_score
from pairing.builtin.shadow import guarded_stepper, trainer_class
from pairing.builtin.state_check import StateCheck
from pairing.builtin.trainer import Trainer
from pairing.compare.streams import Ending, StepEnd, StreamWriter
from pairing.config.comparison import Mode
from pairing.config.job import Job, as_job
from pairing.errors import Failure, UsageError
from pairing.hardware.environment import Machine, describe_machine
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import announce
from pairing.pair.worker.driver import Driver
from pairing.pair.worker.link import EXIT_FILE, PLAN_FILE, Plan
from pairing.pair.worker.policies import policy_for
from pairing.pair.worker.session import Session
from pairing.probe.digest import algorithm, digest, digest_of_all, notes_on_digests
from pairing.probe.faults import parse_fault
from pairing.probe.injector import FaultyKernels, Injector
from pairing.probe.keys import Phase, Probe, ProbeKey, Role
from pairing.probe.loop import train
from pairing.probe.prober import NoProber
from pairing.probe.tap import Chain
from pairing.probe.tensors import is_lazy
from pairing.probe.transfers import Kept, split_in_blocks
from pairing.record import Event
from pairing.store.events import Struck


def run_rank(plan: Plan, inputs: JobInputs, mesh: Mesh, device: torch.device) -> None:
    with planted_kernels(plan, mesh) as kernels:
        _train(plan, inputs, mesh, device, kernels)


@contextmanager
def planted_kernels(plan: Plan, mesh: Mesh) -> Iterator[FaultyKernels]:
    kernels = FaultyKernels(plan.job.faults_for(plan.role, paired=plan.paired), plan.job.seed, mesh.all_ranks.rank)
    # Under a dispatch mode torch takes other routes through some operators, so both sides have one or neither.
    with kernels if any(parse_fault(spec).op for spec in plan.job.inject) else nullcontext():
        yield kernels
    for spec in kernels.idle:
        raise UsageError(f"--inject {spec}: the job called no such operator, or none whose result can take that fault")


def planted_faults(plan: Plan, kernels: FaultyKernels, send: Callable[[Event], object]) -> list[Injector]:
    """The first strike of each is sent, and so is that of each faulty kernel."""
    faults = plan.job.faults_for(plan.role, paired=plan.paired)
    injector = Injector(faults, plan.job.seed)
    if plan.job.inject:
        send(Struck())
        injector.on_strike = kernels.on_strike = cache(lambda spec: send(Struck.of(plan.job, [spec])))
    return [injector] if faults else []


def describe_rank(job: Job, inputs: JobInputs, device: torch.device) -> tuple[Machine, dict[str, str]]:
    """With what another rank must share to be comparable."""
    machine = describe_machine(device)
    machine.notes.extend(notes_on_digests(device))
    identity = inputs.identity | {"digest algorithm": algorithm(machine.device.kind), "ranks": str(job.num_ranks)}
    return machine, identity | ({OPERATORS: ", ".join(matmul_types(device))} if job.has_rounds else {})


def _train(plan: Plan, inputs: JobInputs, mesh: Mesh, device: torch.device, kernels: FaultyKernels) -> None:
    job, rank = as_job(plan.job), mesh.all_ranks.rank
    machine, identity = describe_rank(job, inputs, device)
    if job.mode is Mode.PARAM_SYNC and plan.role is Role.SUSPECT:
        mesh = mesh.with_cpu_group()
    if device.type == "xla":
        where = "every probe" if job.mode is Mode.LOCKSTEP else "each stage"
        machine.environment["graph cuts"] = f"at {where}, and around the update"
    header = asdict(machine) | {"identity": identity, "workload": plan.workload}
    stream = StreamWriter(plan.record, rank, header) if plan.record else None
    session = Session(plan, rank, policy_for(job, applied_pass=1 if job.sam_rho else 0), stream)
    if not (plan.paired or stream or device.type == "xla"):  # Only on XLA do bits depend on what is read.
        session.prober = NoProber()
    mesh.world.check_a_known_sum(device)
    session.handshake(job.num_ranks, machine, identity, inputs.architecture.num_layers)

    faults = planted_faults(plan, kernels, lambda event: session.send(announce(event)))
    hardware = Chain(session.progress, *faults) if faults else session.progress
    at_init = session.progress if plan.resume_step else Chain(hardware, session.prober)
    trainer = trainer_class(job, mesh)(job, inputs, mesh, device, at_init)
    guards = guarded_stepper(job.guard, trainer) if job.guard else None
    checkpoints = Checkpoints(job.checkpoint_dir or plan.checkpoints, f"{plan.role}-rank{rank}", trainer, guards)
    if plan.resume_step:
        checkpoints.restore(plan.resume_step, plan.resume_digests[rank])
    if session.side:
        check = StateCheck(trainer, session.side.state_digests)
        session.inspect = lambda _: pb.Inspected(corrupted=[each.model_dump_json() for each in check()])
        session.tester = OperatorTester(device, partial(capture, trainer, hardware), kernels.python_command())
    if stream:
        stream.end_step(StepEnd(0, complete=True))
    if not plan.resume_step:
        session.end_update(step=0)

    for step, _ in train(trainer, count(plan.resume_step + 1), hardware, Driver(session, trainer, checkpoints, guards)):
        if session.decision.last:
            _hand_over_final_models(trainer, session, step)
            break
    final_digest = digest_of_all([*trainer.model.weights.values(), *trainer.optimizer.masters.values()])
    if stream:
        stream.close(Ending(final_digest))
    session.finish(final_digest)


def _hand_over_final_models(trainer: Trainer, session: Session, num_steps: int) -> None:
    """Both are scored and saved on the reference, out of reach of the suspect's faults."""
    if not (trainer.job.save_models or trainer.inputs.test_questions):
        return
    ours, publisher, subscriber = trainer.optimizer.masters, session.exchange.publisher, session.exchange.subscriber
    if session.plan.role is Role.SUSPECT:
        for ordinal, (name, shard) in enumerate(ours.items()):
            key = ProbeKey(num_steps, 0, Phase.UPDATE, name, 0, session.rank)
            publisher.publish(Probe(key, ordinal, shard.numel(), 0, digest(shard)), Kept(shard, copy=is_lazy(shard)))
        publisher.end_stage()
        return
    theirs = {}
    while session.plan.paired and (probe := subscriber.next(num_steps)):
        like = ours[probe.key.site]
        theirs[probe.key.site] = like
        if probe.digest != digest(like):
            blocks = split_in_blocks(copy := like.to("cpu", copy=True))
            for number, block, _ in subscriber.fetch(probe, blocks):
                blocks[number].copy_(block)
            theirs[probe.key.site] = copy.to(like.device)
        subscriber.release(probe.ordinal)
    if (scores := save_and_score(trainer, theirs, num_steps, session.progress)) and session.rank == 0:
        session.send(announce(scores))


def launch_ranks(scratch: Path, run: Callable[..., None]) -> None:
    """The worker leaves the plan in a scratch folder, and reads the outcome from there."""
    plan = Plan.model_validate_json((scratch / PLAN_FILE).read_bytes())
    job = as_job(plan.job)
    failed: RankFailure | None
    try:
        if plan.role is Role.REFERENCE:
            check_save_models(job)
        local_ranks = plan.rendezvous.local_ranks(plan.node, job.num_ranks)
    except UsageError as error:
        failed = RankFailure(failure=Failure.USAGE, detail=str(error))
    else:
        launcher = Launcher(job, scratch, plan.rendezvous, plan.role, plan.timeouts.silent)
        failed = launcher.run(partial(run, plan), local_ranks)
    (scratch / EXIT_FILE).write_bytes(pb.Exit(**vars(failed) if failed else {}).SerializeToString())
    os._exit(0)  # The worker ends the ranks that are left; multiprocessing would wait for them.


if __name__ == "__main__":
    launch_ranks(Path(sys.argv[1]), run_rank)
