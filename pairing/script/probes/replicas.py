"""Which ranks of a script are meant to hold the same value of each parameter and buffer."""

from collections.abc import Container, Iterator
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from pairing.compare.recorded_state import Item, State
from pairing.probe.parts import overwrite
from pairing.script.probes.names import Names


def replica_groups(names: Names, parameters: list[tuple[str, Tensor]], *, is_isolated: bool) -> State:
    """`is_isolated`: the step has sent and received nothing, so its model is neither sharded nor a pipeline's stage."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return {}
    wrapped = dict(_under_ddp(names))
    found: State = {
        (Item.BUFFER_REPLICAS, name): [dist.get_process_group_ranks(group)] for name, _, group in _unsynchronized(names)
    }
    for site, parameter in parameters:
        if groups := [*wrapped.get(id(parameter), []), *_replicated(parameter)]:
            found[Item.REPLICAS, site] = groups
        elif is_isolated and type(parameter) is nn.Parameter:
            found[Item.ISOLATED, site] = [list(range(dist.get_world_size()))]
    return found


def equalize_buffers(names: Names, wanted: Container[str]) -> None:
    """Gives each replica the first one's value. Every rank must call it at the same point."""
    for name, buffer, group in _unsynchronized(names):
        if name in wanted:
            size = torch.tensor(buffer.numel(), device=buffer.device)
            dist.broadcast(size, group=group, group_src=0)
            first = buffer.flatten().clone() if size == buffer.numel() else buffer.new_empty(int(size))
            dist.broadcast(first, group=group, group_src=0)
            if size == buffer.numel():
                overwrite(buffer, first.view(buffer.shape))


def _unsynchronized(names: Names) -> Iterator[tuple[str, Tensor, dist.ProcessGroup]]:
    """torch's own norms do not read their running statistics in the calls that update them."""
    groups: dict[int, dist.ProcessGroup] = {}
    statistics = {id(each) for module in names.modules if _is_torchs_norm(module) for each in module.buffers()}
    for wrapper in names.modules:
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and not wrapper.broadcast_buffers:
            replicated = (
                each for name, each in wrapper.module.named_buffers() if name not in wrapper.parameters_to_ignore
            )
            groups |= dict.fromkeys(map(id, replicated), wrapper.process_group)
        elif hasattr(type(wrapper), "_get_fsdp_state"):  # FSDP2 puts its own dimensions of the mesh first.
            for mesh in islice(filter(None, (getattr(each, "device_mesh", None) for each in wrapper.parameters())), 1):
                groups |= dict.fromkeys(map(id, wrapper.buffers()), mesh.get_group(0))
    for name, buffer in names.buffers().items():
        if id(buffer) in groups and id(buffer) not in statistics and type(buffer) is Tensor:
            yield name, buffer, groups[id(buffer)]


def _is_torchs_norm(module: nn.Module) -> bool:
    return isinstance(module, _NormBase) and type(module).__module__.startswith("torch.")


def ddp_wrappers(names: Names) -> list[nn.parallel.DistributedDataParallel]:
    return [each for each in names.modules if isinstance(each, nn.parallel.DistributedDataParallel)]


def _under_ddp(names: Names) -> Iterator[tuple[int, list[list[int]]]]:
    for wrapper in ddp_wrappers(names):
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        for name, parameter in wrapper.module.named_parameters():
            if name not in wrapper.parameters_to_ignore:
                yield id(parameter), [ranks]


def _replicated(parameter: Tensor) -> Iterator[list[int]]:
    """A DTensor's, along each dimension of its mesh."""
    for dimension, placement in enumerate(getattr(parameter, "placements", ())):
        if placement.is_replicate():
            yield dist.get_process_group_ranks(parameter.device_mesh.get_group(dimension))  # type: ignore[attr-defined]
