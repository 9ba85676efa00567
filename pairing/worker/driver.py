"""Drives the built-in job's steps, as the coordinator decides."""

import time
from itertools import count

import torch

from pairing.guards.steps import GuardedSteps
from pairing.probe.keys import checksum_of
from pairing.probe.tap import Chain, Tap
from pairing.protocol import pairing_pb2 as pb
from pairing.worker.policies import Policy
from pairing.worker.session import Session
from pairing.workload.checkpoint import Checkpoints
from pairing.workload.trainer import Gradients, Trainer


def drive(trainer: Trainer, session: Session, hardware: Tap, checkpoints: Checkpoints) -> int | None:
    """Trains, and returns the last step, or None if told to stop. `hardware` comes before other taps."""
    policy, watched = session.policy, Chain(hardware, session.policy)
    unresolved_since: float | None = None
    for step in count(session.plan.resume_step + 1):
        gradients, figures = _compute(trainer, step, hardware, policy)
        if unresolved_since:  # The last update's digests have only now been read.
            had_wrong_weights = _resolve_update(trainer, policy, step - 1)
            session.end_update(step - 1, ended_at=unresolved_since)
            if had_wrong_weights:
                del gradients
                watched.discard(step)
                gradients, figures = _compute(trainer, step, hardware, policy)

        gradients = trainer.resolve(step, gradients, watched)
        decision = session.end_compute(step, *figures)
        if decision.action == pb.Decision.REPLAY:
            decision = _replay(trainer, session, hardware, decision)
        if decision.action == pb.Decision.STOP:
            return None
        trainer.apply(step, gradients, watched)
        del gradients

        saves = decision.HasField("checkpoint_keeping")
        is_late = trainer.job.resolves_late(trainer.device.type) and not (saves or decision.last)
        unresolved_since = time.perf_counter() if is_late else None
        if not is_late:
            _resolve_update(trainer, policy, step)
            session.end_update(step, checkpoints.save(step, decision.checkpoint_keeping) if saves else None)
        if decision.last:
            break
    return step


def drive_guarded(trainer: Trainer, session: Session, hardware: Tap) -> int | None:
    """The same under guards. With no other side to wait for, the ranks decide on replays among themselves."""
    guarded = GuardedSteps(trainer.job.guard)
    for step in count(1):
        taken = guarded.take(trainer, step, hardware)
        for alarm in taken.alarms if session.rank == 0 else ():
            session.send(pb.Message(alarm=alarm.model_dump(exclude={"event"})))
        decision = session.end_compute(step, taken.loss, 0, skipped=taken.skipped)
        if decision.action == pb.Decision.STOP:
            return None
        session.end_update(step)
        if decision.last:
            break
    return step


def _compute(trainer: Trainer, step: int, hardware: Tap, policy: Policy) -> tuple[Gradients, tuple[float, float]]:
    gradients = trainer.compute(step, Chain(hardware, policy))
    loss, square = policy.wait(torch.stack([gradients.loss, gradients.square]))
    return gradients, (loss, square)


def _resolve_update(trainer: Trainer, policy: Policy, step: int) -> bool:
    """Returns whether any rank of this side was overwritten after its weights had been gathered."""
    trainer.overwrite_state(overwrites := policy.resolve(step))
    if was_wrong := trainer.mesh.cpu_group.any(bool(overwrites)):
        trainer.gather_weights()
    return was_wrong


def _replay(trainer: Trainer, session: Session, hardware: Tap, order: pb.Decision) -> pb.Decision:
    """Computes the step again with no overwrites, and throws the result away.

    Only probes up to the first mismatch count: past it, the first attempt held the reference's values.
    """
    session.send_health()
    first_attempt, again = session.policy.probes[: order.ordinal + 1], Policy(trainer.job.mode)
    _compute(trainer, order.step, hardware, again)
    again.resolve(order.step)
    differing = [then.ordinal for then, now in zip(first_attempt, again.probes, strict=False) if then != now]
    unrepeated = {session.rank: differing[0]} if differing else {}
    checksums = [checksum_of(first_attempt), checksum_of(again.probes[: order.ordinal + 1])]
    return session.ask(pb.Message(replayed=pb.Replayed(unrepeated=unrepeated, times=1, checksums=checksums)))
