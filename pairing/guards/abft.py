"""Checksums the forward matmuls of the blocks' linear layers: the rows of C = XWᵀ must add up to X(Wᵀ1).

The bound is sound wherever products are accumulated in float32. For inner size k and n outputs, the matmul and
the two sums here can be off by (2k + 2n) · 2⁻²⁴ · |X|(|W|ᵀ1), and rounding C to its own type adds u · |C|1.
A bound without that last term raises false alarms in bfloat16.
"""

import torch
from torch import Tensor

from pairing.guards.guard import Guard
from pairing.probe.keys import ProbeKey
from pairing.probe.tap import Compute
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients

_FLOAT32 = torch.finfo(torch.float32)
_SECOND_ORDER = 1.02


@torch.no_grad()
def fails_checksum(inputs: Tensor, weight: Tensor, outputs: Tensor) -> Tensor:
    n, k = weight.shape
    x, w, c = inputs.float(), weight.float(), outputs.float()
    magnitude = x.abs() @ w.abs().sum(0)
    rounding = (k + n) * _FLOAT32.eps * magnitude + torch.finfo(outputs.dtype).eps / 2 * c.abs().sum(-1)
    error = (c.sum(-1) - x @ w.sum(0)).abs()
    is_wrong = ~error.isfinite() | (error > _SECOND_ORDER * rounding + n * k * _FLOAT32.tiny)
    return (is_wrong & magnitude.isfinite()).any()  # What was wrong before this matmul is not its error.


class Abft(Guard):
    name = "abft"
    is_proof = True

    def begin(self, trainer: Trainable, step: int) -> None:
        self._failures: list[Tensor] = []

    def around_matmul(self, key: ProbeKey, compute: Compute, inputs: Tensor, weight: Tensor) -> Compute:
        def checked() -> Tensor:
            outputs = compute()
            self._failures.append(fails_checksum(inputs, weight, outputs))
            return outputs

        return checked

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        return bool(torch.stack(self._failures).any())
