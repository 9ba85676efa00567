"""A step of the built-in job, as the coordinator decides: compute, compare, perhaps replay, then update."""

import time

import torch

from pairing.builtin.checkpoint import Checkpoints
from pairing.builtin.trainer import Trainer
from pairing.compare.replay import Attempt, Replay
from pairing.compare.streams import StepEnd
from pairing.config.comparison import Mode
from pairing.guards.stepper import GuardedStepper
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import announce, ordinals_on, to_message
from pairing.pair.worker.policies import policy_for
from pairing.pair.worker.session import Session
from pairing.probe.keys import Probe
from pairing.probe.loop import Gradients, Stepper
from pairing.probe.prober import Prober
from pairing.probe.tap import Chain, Tap


class Driver(Stepper[Trainer]):
    """The tap that it is given stands for the hardware, so it comes before the prober."""

    def __init__(
        self, session: Session, trainer: Trainer, checkpoints: Checkpoints, guards: GuardedStepper | None
    ) -> None:
        self._session, self._checkpoints, job = session, checkpoints, trainer.job
        # With no other side to wait for, guarded ranks decide on replays among themselves.
        self._inner = guards or Stepper[Trainer]()
        # An update's digests may be read with the next step's, so that the device is waited for once a step.
        # The state that they describe lasts until the next decision, so it can still be fetched and overwritten.
        job_allows_it = job.mode is not Mode.LOCKSTEP and not (job.sam_rho or job.guard)
        self._may_defer_update = job_allows_it and trainer.device.type != "cpu"
        self._deferred_at: float | None = None
        self._loss: float | None = None

    def compute(self, trainer: Trainer, step: int, tap: Tap) -> Gradients | None:
        session = self._session
        gradients, (loss, square) = self._attempt(trainer, step, tap, session.prober)
        # A deferred update's digests have only now been read. If it was wrong, this attempt had wrong weights.
        if self._deferred_at and self._end_update(trainer, step - 1):
            del gradients
            Chain(tap, session.prober).discard(step)
            gradients, (loss, square) = self._attempt(trainer, step, tap, session.prober)
        gradients = trainer.resolve(step, gradients, session.prober)
        if isinstance(self._inner, GuardedStepper) and session.rank == 0:
            for alarm in self._inner.alarms:
                session.send(announce(alarm))
        self._loss = loss if trainer.has_loss(step) else None
        report = pb.Report(step=step, loss=self._loss, gradient_square=square, may_defer_update=self._may_defer_update)
        decision = session.end_compute(report)
        if decision.action == pb.Decision.REPLAY:
            decision = self._replay(trainer, tap, decision)
        return None if decision.action == pb.Decision.STOP else gradients

    def apply(self, trainer: Trainer, step: int, gradients: Gradients, tap: Tap) -> None:
        self._inner.apply(trainer, step, gradients, Chain(tap, self._session.prober))
        self._deferred_at = time.perf_counter() if self._session.decision.defer_update else None
        if not self._deferred_at:
            self._end_update(trainer, step)

    def _attempt(self, trainer: Trainer, step: int, tap: Tap, prober: Prober) -> tuple[Gradients, list[float]]:
        gradients = self._inner.compute(trainer, step, Chain(tap, prober))
        assert gradients
        return gradients, prober.wait(gradients.loss, gradients.square)

    def _end_update(self, trainer: Trainer, step: int) -> bool:
        """Returns whether any rank of this side was overwritten after its weights had been gathered."""
        session, decision = self._session, self._session.decision
        trainer.overwrite_state(overwrites := session.prober.resolve(step))
        if was_wrong := bool(trainer.mesh.cpu_group.gather_integers([bool(overwrites)], torch.device("cpu")).any()):
            trainer.gather_weights()
        if session.stream:
            session.stream.end_step(StepEnd(step, True, self._loss))
        saves = decision.HasField("checkpoint_keeping")
        saved = self._checkpoints.save(step, decision.checkpoint_keeping) if saves else None
        session.end_update(step, saved, self._deferred_at)
        return was_wrong

    def _replay(self, trainer: Trainer, tap: Tap, order: pb.Decision) -> pb.Decision:
        """Computes the step again with no overwrites, and throws the result away."""
        session = self._session
        session.send_health()

        def compute_again() -> Attempt:
            probes: list[Probe] = []
            prober = Prober(probes.extend, policy_for(trainer.job).immediate)
            self._attempt(trainer, order.step, tap, prober)
            prober.resolve(order.step)
            return {session.rank: probes}

        replay = Replay({session.rank: session.probes}, order.step, ordinals_on(session.plan.role, order))
        return session.ask(pb.Message(replayed=to_message(replay.run(compute_again, times=1))))
