"""Drives the built-in job's steps, as the coordinator decides."""

import time
from itertools import count

import torch

from pairing.guards.replay import GuardedSteps
from pairing.job.keys import Role
from pairing.job.options import Mode
from pairing.probe.tap import Chain, Tap
from pairing.protocol import pairing_pb2 as pb
from pairing.worker.policies import Policy
from pairing.worker.session import Session
from pairing.workload.checkpoint import Checkpoints
from pairing.workload.trainer import Gradients, Trainer


def drive(trainer: Trainer, session: Session, hardware: Tap, checkpoints: Checkpoints) -> int | None:
    """Trains, and returns the last step, or None if told to stop. `hardware` comes before other taps."""
    policy = session.policy
    unsettled_since: float | None = None
    for step in count(session.plan.resume_step + 1):
        gradients, figures = _compute(trainer, step, hardware, policy)
        if unsettled_since:
            had_wrong_weights = _settle_update(trainer, session, step - 1)
            session.end_update(step - 1, ended_at=unsettled_since)
            if had_wrong_weights:
                del gradients
                policy.forget_unsettled()
                gradients, figures = _compute(trainer, step, hardware, policy)

        overwrites = policy.settle(step)
        decision = session.end_compute(step, *figures)
        if decision.action == pb.Decision.REPLAY:
            decision = _replay(trainer, session, hardware, decision)
        if decision.action == pb.Decision.STOP:
            return None
        gradients = trainer.overwrite_gradients(gradients, overwrites)
        trainer.apply(step, gradients, Chain(hardware, policy))
        del gradients, overwrites

        saves = decision.HasField("checkpoint_keeping")
        unsettled_since = time.perf_counter() if _settles_late(trainer) and not (saves or decision.last) else None
        if not unsettled_since:
            _settle_update(trainer, session, step)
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


def _settles_late(trainer: Trainer) -> bool:
    """Whether an update's digests are read with the next step's, so that the host waits for the device once a step.

    The state that they describe lasts until the next decision, so it can still be fetched and overwritten.
    """
    return trainer.device.type != "cpu" and trainer.job.mode is not Mode.LOCKSTEP


def _compute(trainer: Trainer, step: int, hardware: Tap, policy: Policy) -> tuple[Gradients, tuple[float, float]]:
    gradients = trainer.compute(step, Chain(hardware, policy))
    loss, square = policy.wait(torch.stack([gradients.loss, gradients.square]))
    return gradients, (loss, square)


def _settle_update(trainer: Trainer, session: Session, step: int) -> bool:
    """Returns whether any rank of this side was overwritten after its weights had been gathered."""
    overwrites = session.policy.settle(step)
    trainer.overwrite_state(overwrites)
    may_overwrite = trainer.job.mode is Mode.PARAM_SYNC and session.plan.role is Role.SUSPECT
    if was_wrong := may_overwrite and trainer.mesh.hosts.any(bool(overwrites)):
        trainer.gather_weights()
    return was_wrong


def _replay(trainer: Trainer, session: Session, hardware: Tap, order: pb.Decision) -> pb.Decision:
    """Computes the step again with no overwrites, and throws the result away.

    Only probes up to the first mismatch count: past it, the first attempt held the reference's values.
    """
    session.send_health()
    first_attempt, again = session.policy.probes[: order.ordinal + 1], Policy(trainer.job.mode)
    _compute(trainer, order.step, hardware, again)
    again.settle(order.step)
    differing = [then.ordinal for then, now in zip(first_attempt, again.probes, strict=False) if then != now]
    unrepeated = {session.rank: differing[0]} if differing else {}
    return session.ask(pb.Message(replayed=pb.Replayed(unrepeated=unrepeated, times=1)))
