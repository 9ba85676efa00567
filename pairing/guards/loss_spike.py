"""Rolls back when the loss spikes, and skips the batch if it spikes again."""

import math

from pairing.guards.guard import Guard
from pairing.store.training import HISTORY, is_spike
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients


class LossSpike(Guard):
    name = "loss-spike"
    looks_back = skips = True

    def __init__(self) -> None:
        self._losses: list[float] = []

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        self._loss = trainer.mesh.world.sum(gradients.loss).item()
        return is_spike(self._loss, self._losses)

    def accept(self) -> None:
        # A skipped batch counts too, or a lasting rise would have every later batch skipped.
        if math.isfinite(self._loss):
            self._losses = [*self._losses, self._loss][-HISTORY:]
