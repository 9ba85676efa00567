"""Scales the loss by a power of two, chosen so that a flipped exponent bit tends to shrink a gradient.

The scale is divided out before clipping, which is exact unless a value was subnormal. It leaves less room above,
so a forward fault that clipping would have absorbed can overflow. An overflow therefore raises the alarm.
"""

import torch
from torch import Tensor

from pairing.guards.guard import Guard
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients

_STEPS_BETWEEN_CHOICES = 100
_LARGEST_POWER = 40
# Scaled gradients stay below 2⁶⁰, so that neither a spike nor a square overflows.
_LARGEST_EXPONENT = 127 + 60
_SAMPLE = 1 << 16


def best_power(gradients: list[Tensor]) -> int:
    """The k that minimises Σ_j P(exponent bit j of g · 2^k is 0) · (2^(2^j) − 1)²."""
    sample = torch.cat([each.reshape(-1)[:: each.numel() // _SAMPLE + 1].float().cpu() for each in gradients])
    counts = ((sample.view(torch.int32) >> 23) & 0xFF).bincount(minlength=256).tolist()
    present = {exponent: count for exponent, count in enumerate(counts) if count and 0 < exponent < 255}
    harm = [sum((2**2**bit - 1) ** 2 for bit in range(8) if not exponent >> bit & 1) for exponent in range(256)]
    powers = range(max(min(_LARGEST_POWER, _LARGEST_EXPONENT - max(present, default=0)), 0) + 1)
    return min(powers, key=lambda power: sum(count * harm[exponent + power] for exponent, count in present.items()))


class GradientScaling(Guard):
    name = "gradient-scaling"

    def __init__(self) -> None:
        self._powers = {0: 0}
        """By the step after which each holds, so that a replay scales as the first attempt did."""
        self._proposal: dict[int, int] = {}

    def begin(self, trainer: Trainable, step: int) -> None:
        trainer.loss_scale = 2.0 ** self._powers[max(since for since in self._powers if since < step)]

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        self._proposal = {}
        if step % _STEPS_BETWEEN_CHOICES == 1:
            mine = torch.tensor([best_power(list(gradients.shards.values()))], device=gradients.square.device)
            self._proposal = {step: int(trainer.mesh.all_ranks.all_gather(mine)[: trainer.mesh.num_training].min())}
        return not gradients.square.isfinite()

    def accept(self) -> None:
        self._powers = dict(list((self._powers | self._proposal).items())[-2:])
