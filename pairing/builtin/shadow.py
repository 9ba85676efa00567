"""The guard that takes ranks of its own, and so is the built-in job's alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pairing.builtin.mesh import Mesh
from pairing.builtin.rounds import RoundTrainer
from pairing.builtin.trainer import Trainer
from pairing.config.job import Job
from pairing.guards.anomalies import GradientScaling
from pairing.guards.guard import Guard, Guardable
from pairing.guards.stepper import GUARDS, GuardedStepper
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import Phase
from pairing.probe.loop import Gradients, Totals
from pairing.probe.tap import Tap, Tensors


class ShadowReplica(Guard):
    """A spare replica repeats each of the others' work in turn, and their gradients' digests are compared."""

    name = "shadow-replica"
    is_proof = True

    def begin(self, trainer: Guardable, step: int) -> None:
        assert isinstance(trainer, Trainer)
        replicas = trainer.mesh.dp_with_spare
        self._taken: list[Digest] = []
        self._target = step % (replicas.size - 1)
        # The spare owns no part of the optimizer, so the others train exactly as they would without it.
        for weight in trainer.model.weights.values():
            replicas.send_to_last(weight.detach(), source=self._target)

    def together(self, tensors: Tensors) -> Tensors:
        if next(iter(tensors)).phase is Phase.GRADIENT:
            self._taken += map((digests := Digests()).add, tensors.values())
            digests.launch()
        return tensors

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        mine = torch.tensor([[int(each) >> 1 for each in self._taken]], device=gradients.loss.device)
        assert isinstance(trainer, Trainer)
        gathered = trainer.mesh.dp_with_spare.all_gather(mine)
        return not gathered[self._target].equal(gathered[-1])


class SpareTrainer(Trainer):
    """It only computes. It has no share of the loss or of the gradient, and nothing to commit or to restore."""

    def compute(self, step: int, tap: Tap) -> Gradients:
        self.replica = step % self.job.dp
        gradients = super().compute(step, tap)
        return Gradients({}, torch.zeros_like(gradients.loss), gradients.square)

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None: ...

    def snapshot(self) -> dict[str, Tensor]:
        return {}

    def restore(self, snapshot: dict[str, Tensor]) -> None: ...


def trainer_class(job: Job, mesh: Mesh) -> type[Trainer]:
    if mesh.all_ranks.rank >= job.tp * job.dp:
        return SpareTrainer
    return RoundTrainer if job.has_rounds else Trainer


def guarded_stepper(names: Sequence[str], trainer: Trainer) -> GuardedStepper:
    """The spare's history would be of other batches each step, so it runs no guard that keeps one."""
    guards = [(GUARDS | {ShadowReplica.name: ShadowReplica})[name]() for name in dict.fromkeys(names)]
    on_the_spare = [each for each in guards if isinstance(each, ShadowReplica | GradientScaling)]
    return GuardedStepper(guards, on_the_spare if isinstance(trainer, SpareTrainer) else guards)
