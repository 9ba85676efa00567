"""Shows a listener what this rank hands to a collective, whoever calls it: DTensor, FSDP or compiled code."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pairing.probe.dispatch import never_compiled
from pairing.probe.parts import tensors_in

Listener = Callable[[str, Tensor], object]
_COLLECTIVES = {
    "all-reduce": ("allreduce_", "allreduce_coalesced_"),
    "reduce-scatter": ("_reduce_scatter_base_", "reduce_scatter_", "reduce_scatter_tensor_coalesced_"),
    "all-gather": ("_allgather_base_", "allgather_", "allgather_into_tensor_coalesced_"),
    "all-to-all": ("alltoall_base_", "alltoall_"),
}


class _Sends:
    """Its kernels stay for the life of the process, since another thread may be inside one."""

    def __init__(self) -> None:
        self._listeners: dict[int, Listener] = {}
        self._library = torch.library.Library("c10d", "IMPL")
        for kind, names in _COLLECTIVES.items():
            for name in names:
                self._install(kind, getattr(torch.ops.c10d, name).default)

    @contextmanager
    def shown_to(self, listener: Listener) -> Iterator[None]:
        """Those of this thread, and of autograd's."""
        self._listeners[thread := threading.get_ident()] = listener
        try:
            yield
        finally:
            self._listeners.pop(thread, None)

    def _install(self, kind: str, operator: Any) -> None:
        """`KernelOverrides` would hold the GIL in the collective, while gloo's own threads wait for it."""
        beneath = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

        def kernel(keys: Any, /, *args: Any) -> Any:
            is_backward = torch._C._current_graph_task_id() >= 0
            for thread, listener in list(self._listeners.items()):
                if is_backward or thread == threading.get_ident():
                    for tensor in _own_results(kind, args):
                        listener(kind, tensor)
            return operator.redispatch(keys & beneath, *args)

        never_compiled(kernel, nor_their_callees=True)
        self._library.impl(operator, kernel, "BackendSelect", with_keyset=True)


sends = cache(_Sends)


def _own_results(kind: str, args: tuple[Any, ...]) -> list[Tensor]:
    """Two kinds are left out, since a healthy replay can send them otherwise. Both have probes of their own."""
    if kind == "all-reduce":  # DDP's buckets of gradients change after its first step.
        node = torch._C._current_autograd_node()
        return [] if node and node.name() == "torch::autograd::AccumulateGrad" else tensors_in(args[0])
    # FSDP gathers weights in place, and not the same ones in every attempt.
    outputs = [each.untyped_storage() for each in tensors_in(args[0])] if kind == "all-gather" else []
    return [each for each in tensors_in(args[1]) if each.untyped_storage() not in outputs]
