"""A spare replica repeats each of the others' work in turn, and their gradients' digests are compared."""

import torch

from pairing.guards.guard import Guard
from pairing.probe.digest import digests_on
from pairing.probe.keys import Phase
from pairing.probe.tap import Tensors
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients, Trainer


class ShadowReplica(Guard):
    name = "shadow-replica"
    is_proof = True

    def begin(self, trainer: Trainable, step: int) -> None:
        assert isinstance(trainer, Trainer)
        replicas = trainer.mesh.dp_with_spare
        self._digests = digests_on(trainer.device)
        self._target = step % (replicas.size - 1)
        if trainer.mesh.is_spare:
            trainer.replica = self._target
        # The spare owns no part of the optimizer, so the others train exactly as they would without it.
        for weight in trainer.model.weights.values():
            replicas.send_to_last(weight.detach(), source=self._target)

    def together(self, tensors: Tensors) -> Tensors:
        if next(iter(tensors)).phase is Phase.GRADIENT:
            for tensor in tensors.values():
                self._digests.add(tensor)
            self._digests.launch()
        return tensors

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        mine = torch.tensor([[value >> 1 for value in self._digests.read()]], device=gradients.loss.device)
        gathered = trainer.mesh.dp_with_spare.all_gather(mine)
        return not gathered[self._target].equal(gathered[-1])
