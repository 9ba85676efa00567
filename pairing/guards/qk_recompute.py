"""Computes the query and key path twice. The softmax after it can hide an error there from every other guard."""

import torch
from torch import Tensor

from pairing.guards.guard import Guard
from pairing.probe.digest import Digests, digests_on
from pairing.probe.keys import ProbeKey
from pairing.probe.tap import Compute
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients


class QkRecompute(Guard):
    name = "qk-recompute"
    is_proof = True

    def begin(self, trainer: Trainable, step: int) -> None:
        self._digests: Digests | None = None

    def around_path(self, key: ProbeKey, compute: Compute) -> Compute:
        def twice() -> Tensor:
            first = compute()
            self._digests = self._digests or digests_on(first.device)
            with torch.no_grad():
                self._digests.add(first.detach())
                self._digests.add(compute())
            return first

        return twice

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        values = self._digests.read() if self._digests else []
        return values[::2] != values[1::2]
