"""How one micro-batch flows through the model: each collective, with its probe just before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pairing.builtin.mesh import GatherSequence, Mesh, ScatterSequence
from pairing.probe.keys import Phase, ProbeKey
from pairing.probe.tap import Compute, Tap

_Watch = Callable[[Tensor], Tensor]


class _Probe(torch.autograd.Function):
    """In the graph whether or not anything watches, so gradients always add up in the same order."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, on_forward: _Watch | None, on_backward: _Watch | None) -> Tensor:
        ctx.on_backward = on_backward
        return on_forward(tensor.detach()) if on_forward else tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_backward(gradient) if ctx.on_backward else gradient, None, None


@dataclass(frozen=True)
class Flow:
    mesh: Mesh
    tap: Tap
    step: int
    micro_batch: int = 0
    occurrence: int = 0
    """1 in the second pass of sharpness-aware minimisation."""

    def key(self, phase: Phase, site: str, occurrence: int = 0) -> ProbeKey:
        rank = self.mesh.all_ranks.rank
        return ProbeKey(self.step, self.micro_batch, phase, site, self.occurrence + occurrence, rank)

    def watch(self, phase: Phase, site: str, tensor: Tensor) -> Tensor:
        """Probes a tensor that is outside the autograd graph."""
        return self.tap(self.key(phase, site), tensor)

    def watch_all(self, phase: Phase, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        kept = self.tap.together({self.key(phase, site): tensor for site, tensor in tensors.items()})
        return {key.site: tensor for key, tensor in kept.items()}

    def probe(self, site: str, tensor: Tensor, *, forward: bool = True, backward: bool = True) -> Tensor:
        """Probes a tensor of the graph now, and its gradient later."""
        probed: Tensor = _Probe.apply(
            tensor,
            (lambda value: self.watch(Phase.FORWARD, site, value)) if forward else None,
            (lambda gradient: self.watch(Phase.BACKWARD, site, gradient)) if backward else None,
        )
        return probed

    def linear(self, site: str, inputs: Tensor, weight: Tensor) -> Tensor:
        return self.tap.around_matmul(self.key(Phase.FORWARD, site), lambda: F.linear(inputs, weight), inputs, weight)()

    def path(self, site: str, compute: Compute) -> Tensor:
        return self.tap.around_path(self.key(Phase.FORWARD, site), compute)()

    def block(self, site: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        self.tap.at_block(self.key(Phase.FORWARD, site), inputs, outputs := self.probe(site, outputs))
        return outputs

    def enter(self, site: str, shard: Tensor) -> Tensor:
        """Into a tensor-parallel layer: [S/tp, B, H] to [S, B, H]."""
        return self.probe(site, GatherSequence.apply(shard, self.mesh.tp), forward=False)

    def leave(self, site: str, partial: Tensor) -> Tensor:
        """Out of a tensor-parallel layer: [S, B, H] to [S/tp, B, H]."""
        return self.scatter(self.probe(site, partial, backward=False))

    def scatter(self, partial: Tensor) -> Tensor:
        shard: Tensor = ScatterSequence.apply(partial, self.mesh.tp)
        return shard
