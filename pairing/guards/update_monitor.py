"""Watches the size of Adam's update, R, and the gradient norm, G, for a jump in both at once."""

import math

import torch

from pairing.guards.guard import Guard
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients

_WARM_UP_STEPS = 10
_SENSITIVITY = 0.05


class UpdateMonitor(Guard):
    name = "update-monitor"
    looks_back = True

    def __init__(self) -> None:
        self._before: tuple[float, float] | None = None
        self._warm_up: list[float] = []

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        self._norm = trainer.mesh.world.sum(gradients.square).sqrt().item()
        return not math.isfinite(self._norm)

    def after_apply(self, trainer: Trainable, step: int) -> bool:
        updates = [first / (second.sqrt() + 1e-8) for first, second in trainer.moments()]
        mine = [torch.stack([each.float().square().sum(), each.new_full((), each.numel()).float()]) for each in updates]
        squares, sizes = trainer.mesh.world.sum(torch.stack(mine)).unbind(1)
        self._size = trainer.learning_rate(step) * (squares / sizes).max().sqrt().item()
        if not math.isfinite(self._size):
            return True
        if self._before is None or len(self._warm_up) < _WARM_UP_STEPS - 2:
            return False
        jump, rise = abs(self._size - self._before[0]), self._norm - self._before[1]
        return rise > 0 and jump > sum(self._warm_up) / len(self._warm_up) / (_SENSITIVITY * math.sqrt(rise))

    def accept(self) -> None:
        if math.isfinite(self._size + self._norm):
            if self._before and len(self._warm_up) < _WARM_UP_STEPS - 2:
                self._warm_up.append(abs(self._size - self._before[0]))
            self._before = self._size, self._norm
