"""The guards that compute something twice. No data can raise their alarms."""

import torch
from torch import Tensor

from pairing.guards.guard import Guard, Guardable
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import ProbeKey
from pairing.probe.loop import Gradients
from pairing.probe.tap import Compute


class QkRecompute(Guard):
    """Computes the query and key path twice. The softmax after it can hide an error there from every other guard."""

    name = "qk-recompute"
    is_proof = True

    def begin(self, trainer: Guardable, step: int) -> None:
        self._digests, self._pairs = Digests(), list[tuple[Digest, Digest]]()

    def around_path(self, key: ProbeKey, compute: Compute) -> Compute:
        def twice() -> Tensor:
            first = compute()
            with torch.no_grad():
                self._pairs.append((self._digests.add(first), self._digests.add(compute())))
            return first

        return twice

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients) -> bool:
        return any(int(first) != int(second) for first, second in self._pairs)


_FLOAT32 = torch.finfo(torch.float32)
_SECOND_ORDER = 1.02


@torch.no_grad()
def fails_checksum(inputs: Tensor, weight: Tensor, outputs: Tensor) -> Tensor:
    n, k = weight.shape
    x, w, c = inputs.float(), weight.float(), outputs.float()
    magnitude = x.abs() @ w.abs().sum(0)
    own = torch.finfo(outputs.dtype)
    rounding = (k + n) * _FLOAT32.eps * magnitude + own.eps / 2 * (c.abs().sum(-1) + n * own.tiny)
    error = (c.sum(-1) - x @ w.sum(0)).abs()
    # An input that was not finite is no error of this matmul, and nor is a result that may truly overflow.
    return (error > _SECOND_ORDER * rounding + n * k * _FLOAT32.tiny).where(error.isfinite(), magnitude < own.max).any()


class Abft(Guard):
    """Checksums the forward matmuls of the blocks' linear layers: the rows of C = XWᵀ must add up to X(Wᵀ1).

    The bound is sound wherever products are accumulated in float32. For inner size k and n outputs, the matmul and
    the two sums here can be off by (2k + 2n) · 2⁻²⁴ · |X|(|W|ᵀ1), and rounding C to its own type adds u · |C|1.
    A bound without that last term raises false alarms in bfloat16.
    """

    name = "abft"
    is_proof = True

    def begin(self, trainer: Guardable, step: int) -> None:
        self._failures: list[Tensor] = []

    def around_matmul(self, key: ProbeKey, compute: Compute, inputs: Tensor, weight: Tensor) -> Compute:
        def checked() -> Tensor:
            outputs = compute()
            self._failures.append(fails_checksum(inputs, weight, outputs))
            return outputs

        return checked

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients) -> bool:
        return bool(torch.stack(self._failures).any())
