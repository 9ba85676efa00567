"""The ranks of one side, their groups, and the collectives among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pairing.hardware.gpus import is_gpu
from pairing.probe.transfers import to_host

# The coordinator decides when a rank has taken too long, so collectives must outwait any timeout.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
# torch 2.13 renames these, and warns at the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def join_process_group(backend: str, store: dist.Store, rank: int, size: int) -> None:
    store.set_timeout(_COLLECTIVE_TIMEOUT)  # NCCL waits on the store at a group's first collective.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)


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
        """NCCL adds along a ring that follows the host's links. So GPUs only exchange parts, and add them by rank."""
        if self.size == 1:
            return partial
        if is_gpu(partial.device.type):
            parts = self._collect(dist.all_to_all_single, partial, len(partial))
            return parts.view(self.size, -1, *parts.shape[1:]).sum(0)
        return self._collect(_reduce_scatter, partial, len(partial) // self.size)

    def send_to_last(self, tensor: Tensor, source: int) -> None:
        """Fills the last rank's tensor from that of rank `source`."""
        if self.rank == source:
            dist.send(tensor, group=self.processes, group_dst=self.size - 1)
        elif self.rank == self.size - 1:
            dist.recv(tensor, group=self.processes, group_src=source)

    def check_a_known_sum(self, device: torch.device) -> None:
        """Some runtimes' collectives return their input, with no error."""
        shares = torch.full((self.size,), self.rank + 1.0).to(device)
        if self.all_gather(self.reduce_scatter(shares)).tolist() != [self.size * (self.size + 1) / 2] * self.size:
            raise RuntimeError(f"the collectives on {device} do not add up")

    def _collect(self, collective: Callable[..., object], source: Tensor, length: int) -> Tensor:
        staged = to_host(source)[0] if dist.get_backend(self.processes) == "gloo" else source
        result = staged.new_empty(length, *staged.shape[1:])
        collective(result, staged.contiguous(), group=self.processes)
        return result.to(source.device)

    def sum(self, value: Tensor) -> Tensor:
        """Adds up in rank order, so every rank gets the same bits."""
        return self.all_gather(value[None]).sum(0)

    def gather_integers(self, values: Sequence[int], device: torch.device) -> Tensor:
        """[ranks, values], on the CPU."""
        return self.all_gather(torch.tensor([values], dtype=torch.int32, device=device)).cpu()


@dataclass(frozen=True)
class Mesh:
    """Rank r is tensor-parallel rank r % tp of data-parallel replica r // tp. A spare replica comes last."""

    world: Group = Group()
    """The ranks that train one model together. The spare replica is a world of its own."""
    tp: Group = Group()
    dp: Group = Group()
    all_ranks: Group = Group()
    dp_with_spare: Group = Group()
    """The data-parallel group, with the spare."""
    cpu_group: Group = Group()
    """The ranks that must agree on whether an update was overwritten. Its collectives wait for no device."""
    num_training: int = 1

    @property
    def is_spare(self) -> bool:
        return self.all_ranks.rank >= self.num_training

    def without_spare(self) -> "Mesh":
        return replace(self, all_ranks=self.world, dp_with_spare=self.dp)

    def with_cpu_group(self) -> "Mesh":
        if not dist.is_initialized() or dist.get_backend() == "gloo" or self.all_ranks.size == 1:
            return replace(self, cpu_group=self.all_ranks)
        processes = dist.new_group(None, _COLLECTIVE_TIMEOUT, "gloo")
        return replace(self, cpu_group=replace(self.all_ranks, processes=processes))

    @classmethod
    def of_process_group(cls, tp: int, dp: int) -> "Mesh":
        """`DeviceMesh` cannot give its groups our timeout on every backend, so torch's subgroups are used instead."""

        def join(members: list[range], size: int, place: int) -> Group:
            if len(members[0]) in (1, dist.get_world_size()):
                return Group(size, place)
            mine, _ = dist.new_subgroups_by_enumeration([list(each) for each in members if each], _COLLECTIVE_TIMEOUT)
            return Group(size, place, mine)

        return cls.of_rank(dist.get_rank(), dist.get_world_size(), tp, dp, join)

    @classmethod
    def of_rank(cls, rank: int, size: int, tp: int, dp: int, join: Callable[[list[range], int, int], Group]) -> "Mesh":
        """`join` takes all groups of one kind, and the size of this rank's and its place there."""

        def mine(members: list[range]) -> Group:
            own = next((ranks for ranks in members if rank in ranks), range(rank, rank + 1))
            return join(members, len(own), own.index(rank))

        training = tp * dp
        data = mine([range(first, training, tp) for first in range(tp)])
        return cls(
            world=mine([range(training), range(training, size)]),
            tp=mine([range(first, first + tp) for first in range(0, size, tp)]),
            dp=data,
            all_ranks=mine([range(size)]),
            dp_with_spare=mine([range(first, size, tp) for first in range(tp)]) if size > training else data,
            num_training=training,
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
