"""The ranks of one side, their groups, and the collectives among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pairing.probe.digest import to_host

# torch 2.13 renames these, and warns at the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Group:
    """Collectives along dimension 0. None of them writes to its input, which a tap may still hold."""

    size: int = 1
    rank: int = 0
    processes: dist.ProcessGroup | None = None

    def all_gather(self, shard: Tensor) -> Tensor:
        if self.size == 1:
            return shard
        return self._collect(_all_gather, shard, len(shard) * self.size)

    def reduce_scatter(self, partial: Tensor) -> Tensor:
        if self.size == 1:
            return partial
        return self._collect(_reduce_scatter, partial, len(partial) // self.size)

    def check_a_known_sum(self, device: torch.device) -> None:
        """Some runtimes' collectives return their input, with no error."""
        shares = torch.full((self.size,), self.rank + 1.0).to(device)
        if self.all_gather(self.reduce_scatter(shares)).tolist() != [self.size * (self.size + 1) / 2] * self.size:
            raise RuntimeError(f"the collectives on {device} do not add up")

    def _collect(self, collective: Callable[..., object], source: Tensor, length: int) -> Tensor:
        staged = to_host(source) if dist.get_backend(self.processes) == "gloo" else source
        result = staged.new_empty(length, *staged.shape[1:])
        collective(result, staged.contiguous(), group=self.processes)
        return result.to(source.device)

    def sum(self, value: Tensor) -> Tensor:
        """Adds up in rank order, so every rank gets the same bits."""
        return self.all_gather(value[None]).sum(0)


@dataclass(frozen=True)
class Mesh:
    """Rank r is tensor-parallel rank r % tp of data-parallel replica r // tp."""

    world: Group = Group()
    tp: Group = Group()
    dp: Group = Group()

    @classmethod
    def of_process_group(cls, tp: int) -> "Mesh":
        size, rank = dist.get_world_size(), dist.get_rank()

        def mine(members: list[range]) -> Group:
            ranks = next(each for each in members if rank in each)
            if len(ranks) in (1, size):
                return Group(len(ranks), ranks.index(rank))
            processes, _ = dist.new_subgroups_by_enumeration([list(each) for each in members])
            return Group(len(ranks), ranks.index(rank), processes)

        return cls(
            world=Group(size, rank),
            tp=mine([range(first, first + tp) for first in range(0, size, tp)]),
            dp=mine([range(first, size, tp) for first in range(tp)]),
        )


class GatherSequence(torch.autograd.Function):
    """From each rank's part of the sequence to all of it."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.reduce_scatter(gradient), None


class ScatterSequence(torch.autograd.Function):
    """From each rank's partial sum over the whole sequence to the full sum over its own part."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.reduce_scatter(partial)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_gather(gradient), None
