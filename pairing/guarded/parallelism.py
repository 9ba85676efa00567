"""How a user's model is spread over ranks, and the arithmetic that must know it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pairing.probe.collectives import ALONE, Group
from pairing.probe.digest import digest
from pairing.probe.parts import plain_parts
from pairing.probe.tensors import unobserved

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


def group_of(processes: "dist.ProcessGroup | None") -> Group:
    if not (dist.is_available() and dist.is_initialized()):
        return ALONE
    return Group(dist.get_world_size(processes), dist.get_rank(processes), processes)


def plain_name(name: str) -> str:
    """As it was before DDP, torch.compile or activation checkpointing wrapped the model."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS).removeprefix("module.")


def is_fully_sharded(module: nn.Module) -> bool:
    """By FSDP2's interface, since importing it takes seconds."""
    return hasattr(module, "set_requires_gradient_sync")


def is_tensor_parallel(model: nn.Module) -> bool:
    own_dimensions = any(map(is_fully_sharded, model.modules()))
    placements = (getattr(each, "placements", ()) for each in model.parameters())
    return any(sum(not place.is_replicate() for place in each) > own_dimensions for each in placements)


def unequal_replica(model: nn.Module, of_all_ranks: Callable[[Any], list[Any]]) -> str | None:
    """The first weight that DDP should have kept equal on its ranks, and has not."""
    wrappers = (each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel))
    if not (ddp := next(wrappers, None)):
        return None
    named = {name: x for name, x in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
    with unobserved():
        ours = [[digest(part) for part in plain_parts(each)] for each in named.values()]
    replicas = dist.get_process_group_ranks(ddp.process_group)
    digests_of: dict[tuple[int, ...], list[list[int]]] = {}
    for group, theirs in of_all_ranks((tuple(replicas), ours)):
        for name, one, other in zip(named, digests_of.setdefault(group, theirs), theirs, strict=False):
            if one != other:
                return plain_name(name)
    return None


def _by_mesh(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Those that have a gradient. No operator takes DTensors of two meshes, or beside plain tensors."""
    groups = defaultdict(list)
    for each in parameters:
        if each.grad is not None:
            groups[getattr(each.grad, "device_mesh", None)].append(each)
    return list(groups.values())


@torch.no_grad()
def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """With the bits that `clip_grad_norm_` gives. A replicated gradient counts once, and a sharded one as a whole."""
    norms = []
    for group in _by_mesh(parameters):
        gradients = (each.grad for each in group if each.grad is not None)
        norm = nn.utils.get_total_norm([each._values() if each.is_sparse else each for each in gradients])
        norms.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    return norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)


def clip_gradients(parameters: Iterable[Tensor], most: float, norm: Tensor) -> None:
    for group in _by_mesh(parameters):
        nn.utils.clip_grads_with_norm_(group, most, norm)
