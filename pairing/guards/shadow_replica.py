"""A spare replica repeats each of the others' work in turn, and their gradients' digests are compared."""

import torch
from torch import Tensor

from pairing.guards.guard import Guard, Trainee
from pairing.job.keys import Phase, ProbeKey
from pairing.probe.digest import digest
from pairing.workload.trainer import Gradients, Trainer


class ShadowReplica(Guard):
    name = "shadow-replica"
    is_proof = True

    def begin(self, trainee: Trainee, step: int) -> None:
        assert isinstance(trainee, Trainer)
        column = trainee.mesh.column
        self._digests: list[int] = []
        self._target = step % (column.size - 1)
        if trainee.mesh.is_spare:
            trainee.replica = self._target
        # The spare owns no part of the optimizer, so the others train exactly as they would without it.
        for weight in trainee.model.weights.values():
            column.send_to_last(weight.detach(), source=self._target)

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        if key.phase is Phase.GRADIENT:
            self._digests.append(digest(tensor) >> 1)
        return tensor

    def after_compute(self, trainee: Trainee, step: int, gradients: Gradients) -> bool:
        everyones = trainee.mesh.column.all_gather(torch.tensor([self._digests], device=gradients.loss.device))
        return not everyones[self._target].equal(everyones[-1])
