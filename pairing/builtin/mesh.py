"""The ranks of one side, their groups, and the collectives of sequence parallelism."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pairing.probe.collectives import ALONE, Group

# The coordinator decides when a rank has taken too long, so collectives must outwait any timeout.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


def join_process_group(backend: str, store: dist.Store, rank: int, size: int) -> None:
    store.set_timeout(_COLLECTIVE_TIMEOUT)  # NCCL waits on the store at a group's first collective.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)


@dataclass(frozen=True)
class Mesh:
    """Rank r is tensor-parallel rank r % tp of data-parallel replica r // tp. A spare replica comes last."""

    world: Group = ALONE
    """The ranks that train one model together. The spare replica is a world of its own."""
    tp: Group = ALONE
    dp: Group = ALONE
    all_ranks: Group = ALONE
    dp_with_spare: Group = ALONE
    """The data-parallel group, with the spare."""
    cpu_group: Group = ALONE
    """The ranks that must agree on whether an update was overwritten. Its collectives wait for no device."""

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
