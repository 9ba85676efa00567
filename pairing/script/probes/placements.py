"""How a script's weights and inputs lie in memory. Kernels are chosen by that, so equal values can round otherwise."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pairing.compare.placement import Placement, name_of
from pairing.compare.recorded_state import Item
from pairing.operators.logged import CPU_ALIGNMENT
from pairing.probe.digest import Digest
from pairing.probe.keys import CallKind, Context, Phase, ProbeKey
from pairing.probe.tensors import is_lazy
from pairing.script.probes.observer import Observer
from pairing.script.probes.state_log import StateLog


class Placements(Observer):
    """It records them, after it has moved those that a rerun wants otherwise."""

    phases = Phase.INIT, Phase.INPUT

    def __init__(self, log: StateLog, wanted: Mapping[str, str]) -> None:
        self._log, self._wanted = log, wanted

    def on_probe(self, key: ProbeKey, tensor: Tensor, context: Context, digest: Digest) -> None:
        if (key.phase is Phase.INPUT and context.call is not CallKind.TRAINING) or is_lazy(tensor):
            return
        if wanted := self._wanted.get(name := name_of(key)):
            _move(tensor, Placement.parse(wanted))
        strides = () if tensor.is_contiguous() else tensor.stride()
        self._log.note(Item.PLACEMENT, name, str(Placement(tensor.data_ptr() % CPU_ALIGNMENT, strides)))


def _move(tensor: Tensor, placement: Placement) -> None:
    strides = placement.strides or torch.empty(tensor.shape, device="meta").stride()
    if len(strides) == tensor.ndim and all(strides):
        offset = placement.misalignment // tensor.element_size()
        last = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        tensor.data = tensor.new_empty(offset + last + 1).as_strided(tensor.shape, strides, offset).copy_(tensor)
