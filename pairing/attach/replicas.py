"""Which ranks of a script are meant to hold the same value of each parameter."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from pairing.attach.names import Names
from pairing.compare.state import Item, State


def replica_groups(names: Names, parameters: list[tuple[str, Tensor]], *, is_isolated: bool) -> State:
    """`is_isolated`: the step has sent and received nothing, so its model is neither sharded nor a pipeline's stage."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return {}
    wrapped = dict(_under_ddp(names))
    found: State = {}
    for site, parameter in parameters:
        if groups := [*wrapped.get(id(parameter), []), *_replicated(parameter)]:
            found[Item.REPLICAS, site] = groups
        elif is_isolated and type(parameter) is nn.Parameter:
            found[Item.ISOLATED, site] = [list(range(dist.get_world_size()))]
    return found


def _under_ddp(names: Names) -> Iterator[tuple[int, list[list[int]]]]:
    for wrapper in names.modules:
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            ranks = dist.get_process_group_ranks(wrapper.process_group)
            for name, parameter in wrapper.module.named_parameters():
                if name not in wrapper.parameters_to_ignore:
                    yield id(parameter), [ranks]


def _replicated(parameter: Tensor) -> Iterator[list[int]]:
    """A DTensor's, along each dimension of its mesh."""
    for dimension, placement in enumerate(getattr(parameter, "placements", ())):
        if placement.is_replicate():
            yield dist.get_process_group_ranks(parameter.device_mesh.get_group(dimension))  # type: ignore[attr-defined]


def count_collectives() -> int | None:
    """None where a backend does not count them."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    try:
        groups: Iterable[Any] = dist.distributed_c10d._world.pg_map
        return sum(group._get_sequence_number_for_group() for group in groups)
    except RuntimeError:
        return None
