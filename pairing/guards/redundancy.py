"""The guards that compute something twice. No data can raise their alarms."""

import torch
from torch import Tensor

from pairing.guards.guard import Guard, Guardable
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import ProbeKey
from pairing.probe.loop import Gradients, Totals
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
            self._digests.launch()  # A user's model may go on to rotate them in place.
            return first

        return twice

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        return any(int(first) != int(second) for first, second in self._pairs)


_FLOAT32 = torch.finfo(torch.float32)
_SECOND_ORDER = 1.02
_PARTIAL_SUMS = 4
"""An allowance for a GPU's matmul that adds up parts in half precision, in units of that type's rounding."""


def _coarser_rounding(outputs: Tensor) -> float:
    """What torch's settings let a matmul lose of |X||W|ᵀ, beyond float32 sums of exact products."""
    matmul = (torch.backends.mkldnn if outputs.is_cpu else torch.backends.cuda).matmul
    lost = {"tf32": 2.0**-8, "bf16": 2.0**-5}.get(matmul.fp32_precision, 0)
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(outputs.dtype)
    if name and not outputs.is_cpu and getattr(matmul, f"allow_{name}_reduced_precision_reduction"):
        lost += _PARTIAL_SUMS * torch.finfo(outputs.dtype).eps / 2
    return lost


@torch.no_grad()
def fails_checksum(inputs: Tensor, weight: Tensor, outputs: Tensor, bias: Tensor | None = None) -> Tensor:
    n, k = weight.shape
    x, w, c = inputs.float(), weight.float(), outputs.float()
    b = w.new_zeros(1) if bias is None else bias.float()
    magnitude = x.abs() @ w.abs().sum(0) + b.abs().sum()
    own = torch.finfo(outputs.dtype)
    rounding = ((k + n) * _FLOAT32.eps + _coarser_rounding(outputs)) * magnitude
    # The product may be rounded before the bias is added, and again after.
    rounding += own.eps / 2 * ((1 if bias is None else 2) * c.abs().sum(-1) + b.abs().sum() + n * own.tiny)
    error = (c.sum(-1) - x @ w.sum(0) - b.sum()).abs()
    # An input that was not finite is no error of this matmul, and nor is a result that may truly overflow.
    return (error > _SECOND_ORDER * rounding + n * k * _FLOAT32.tiny).where(error.isfinite(), magnitude < own.max).any()


class Abft(Guard):
    """Checksums the forward matmuls of linear layers: the rows of C = XWᵀ must add up to X(Wᵀ1).

    The bound is sound wherever products are accumulated in float32. For inner size k and n outputs, the matmul and
    the two sums here can be off by (2k + 2n) · 2⁻²⁴ · |X|(|W|ᵀ1), and rounding C to its own type adds u · |C|1.
    A bound without that last term raises false alarms in bfloat16.
    """

    name = "abft"
    is_proof = True

    def begin(self, trainer: Guardable, step: int) -> None:
        self._failures: list[Tensor] = []

    def around_matmul(self, key: ProbeKey, compute: Compute, *operands: Tensor) -> Compute:
        inputs, weight, *bias = operands

        def checked() -> Tensor:
            outputs = compute()
            self._failures.append(fails_checksum(inputs, weight, outputs, *bias))
            return outputs

        return checked

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        return bool(torch.stack(self._failures).any())
