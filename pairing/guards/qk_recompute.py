"""Computes the query and key path twice. The softmax after it can hide an error there from every other guard."""

import torch
from torch import Tensor

from pairing.guards.guard import Guard, Trainee
from pairing.job.keys import ProbeKey
from pairing.probe.digest import digest
from pairing.probe.tap import Compute
from pairing.workload.trainer import Gradients


class QkRecompute(Guard):
    name = "qk-recompute"
    is_proof = True

    def begin(self, trainee: Trainee, step: int) -> None:
        self._differs = False

    def around_path(self, key: ProbeKey, compute: Compute) -> Compute:
        def twice() -> Tensor:
            first = compute()
            with torch.no_grad():
                self._differs |= digest(first.detach()) != digest(compute())
            return first

        return twice

    def after_compute(self, trainee: Trainee, step: int, gradients: Gradients) -> bool:
        return self._differs
