"""ZeRO-1: each element of the model has one owner, which keeps its master weight and AdamW moments.

A parameter that tensor parallelism splits is shared out among the data-parallel ranks. One that every
rank holds whole (a norm) is shared out among all ranks, so a single reduce-scatter also sums the partial
gradients that sequence parallelism leaves it with, and no norm or distance counts an element twice.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from pairing.builtin.architecture import Architecture
from pairing.builtin.mesh import Mesh
from pairing.config.job import Job
from pairing.probe.collectives import Group
from pairing.probe.tensors import is_lazy

_BUCKET_ELEMENTS = 1 << 25
States = Mapping[str, Sequence[Tensor]]
"""By parameter: its master weight and its two moments."""


@dataclass(frozen=True)
class _Bucket:
    """Parameters that travel in one collective, as the columns of a [ranks, width] matrix."""

    group: Group
    sizes: dict[str, int]

    def width(self, name: str) -> int:
        return -(-self.sizes[name] // self.group.size)

    def own(self, name: str, flat: Tensor) -> Tensor:
        return flat[self.group.rank * self.width(name) :][: self.width(name)]

    def reduce(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.group.size == 1:
            return {name: gradients[name].reshape(-1) for name in self.sizes}
        columns = [_padded(gradients[name], self.group.size * self.width(name)) for name in self.sizes]
        row = self.group.reduce_scatter(torch.cat([each.view(self.group.size, -1) for each in columns], 1))[0]
        return {
            name: part[: max(self.sizes[name] - self.group.rank * len(part), 0)]
            for name, part in self._split(row).items()
        }

    @torch.no_grad()
    def gather(self, shards: dict[str, Tensor], into: dict[str, Tensor]) -> None:
        if self.group.size == 1:
            flat = shards
        else:
            row = torch.cat([_padded(shards[name].to(into[name].dtype), self.width(name)) for name in self.sizes])
            flat = self._split(self.group.all_gather(row[None]))
        for name, size in self.sizes.items():
            if is_lazy(into[name]) or flat[name].data_ptr() != into[name].data_ptr():
                into[name].copy_(flat[name].reshape(-1)[:size].view(into[name].shape))

    def _split(self, rows: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.sizes, rows.split([self.width(name) for name in self.sizes], -1), strict=True))


def _padded(tensor: Tensor, size: int) -> Tensor:
    flat = tensor.reshape(-1)
    return F.pad(flat, (0, size - len(flat))) if len(flat) < size else flat


class ShardedAdamW:
    def __init__(self, job: Job, architecture: Architecture, mesh: Mesh, weights: dict[str, Tensor]) -> None:
        """`weights` are in float32. A rank that owns a whole parameter keeps that tensor as its master."""
        self._job = job
        layout = architecture.weights()
        self._is_matrix = {name: len(weight.shape) == 2 for name, weight in layout.items()}
        self._buckets: list[_Bucket] = []
        for group, is_split in ((mesh.dp, True), (mesh.world, False)):
            self._buckets.append(_Bucket(group, {}))
            for name in (name for name in weights if (layout[name].split is not None) == is_split):
                if sum(self._buckets[-1].sizes.values()) >= _BUCKET_ELEMENTS:
                    self._buckets.append(_Bucket(group, {}))
                self._buckets[-1].sizes[name] = weights[name].numel()

        self.masters: dict[str, Tensor] = {}
        for name, weight in weights.items():
            bucket = self._bucket_of(name)
            shard = bucket.own(name, weight.view(-1))
            self.masters[name] = shard if bucket.group.size == 1 and not is_lazy(shard) else shard.clone()
        self.first_moments = {name: torch.zeros_like(shard) for name, shard in self.masters.items()}
        self.second_moments = {name: torch.zeros_like(shard) for name, shard in self.masters.items()}

    def _bucket_of(self, name: str) -> _Bucket:
        return next(bucket for bucket in self._buckets if name in bucket.sizes)

    def start_again(self, name: str, weight: Tensor) -> None:
        self.masters[name].copy_(self._bucket_of(name).own(name, weight.view(-1)))
        self.first_moments[name].zero_()
        self.second_moments[name].zero_()

    def state_of(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        return self.masters[name], self.first_moments[name], self.second_moments[name]

    def state(self) -> dict[tuple[str, int], Tensor]:
        """By parameter, and by place in `state_of`."""
        return {(name, part): tensor for name in self.masters for part, tensor in enumerate(self.state_of(name))}

    def reduce(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """This rank's shard of each gradient, summed over ranks."""
        shards = {name: shard for bucket in self._buckets for name, shard in bucket.reduce(gradients).items()}
        return {name: shards[name] for name in self.masters}

    def step(self, step: int, lr: float, gradients: dict[str, Tensor], states: States) -> None:
        first = next(iter(self.masters.values()))
        fused, counter_device = (False, torch.device("cpu")) if is_lazy(first) else (True, first.device)
        for is_matrix in (True, False):
            names = [name for name in states if self._is_matrix[name] == is_matrix]
            masters, first_moments, second_moments = ([states[name][part] for name in names] for part in range(3))
            adamw(
                masters,
                [gradients[name] for name in names],
                first_moments,
                second_moments,
                [],
                [torch.full((), step - 1.0, device=counter_device) for _ in names],
                fused=fused,
                foreach=False,
                amsgrad=False,
                beta1=self._job.beta1,
                beta2=self._job.beta2,
                lr=lr,
                weight_decay=self._job.weight_decay if is_matrix else 0.0,
                eps=1e-8,
                maximize=False,
            )

    def gather(self, shards: dict[str, Tensor], into: dict[str, Tensor]) -> None:
        """Fills each tensor of `into` from all of its owners' shards."""
        for bucket in self._buckets:
            bucket.gather(shards, into)

    def gather_afresh(self, like: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The working weights as the masters give them now, in new memory, one bucket at a time."""
        for bucket in self._buckets:
            if weights := {name: torch.empty_like(like[name]) for name in bucket.sizes}:
                bucket.gather(self.masters, weights)
                yield from weights.items()
