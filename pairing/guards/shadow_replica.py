"""A spare replica repeats each of the others' work in turn, and their gradients' digests are compared."""

import torch

from pairing.guards.guard import Guard, Trainee
from pairing.job.keys import Phase
from pairing.probe.digest import digests_on
from pairing.probe.tap import Tensors
from pairing.workload.trainer import Gradients, Trainer


class ShadowReplica(Guard):
    name = "shadow-replica"
    is_proof = True

    def begin(self, trainee: Trainee, step: int) -> None:
        assert isinstance(trainee, Trainer)
        column = trainee.mesh.column
        self._digests = digests_on(trainee.device)
        self._target = step % (column.size - 1)
        if trainee.mesh.is_spare:
            trainee.replica = self._target
        # The spare owns no part of the optimizer, so the others train exactly as they would without it.
        for weight in trainee.model.weights.values():
            column.send_to_last(weight.detach(), source=self._target)

    def together(self, tensors: Tensors) -> Tensors:
        if next(iter(tensors)).phase is Phase.GRADIENT:
            for tensor in tensors.values():
                self._digests.add(tensor)
            self._digests.launch()
        return tensors

    def after_compute(self, trainee: Trainee, step: int, gradients: Gradients) -> bool:
        mine = torch.tensor([[value >> 1 for value in self._digests.read()]], device=gradients.loss.device)
        everyones = trainee.mesh.column.all_gather(mine)
        return not everyones[self._target].equal(everyones[-1])
