"""Probes what a rank computed by itself, before a collective mixes it with the other ranks' work."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from pairing.guarded.parallelism import is_fully_sharded, plain_name
from pairing.guarded.sends import sends
from pairing.probe.keys import Phase

Probing = Callable[[Phase, str, Tensor], object]


class ProbeHooks:
    """No hook lies inside a module, so compiled code is cut into the same graphs as without them."""

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor], has_peers: bool, probe: Probing) -> None:
        self._probe, self._hooks, self._has_peers = probe, ExitStack(), has_peers
        self._leaves = {each: name for name, each in parameters.items()}
        self._is_on = False
        for name, module in model.named_modules():
            if is_fully_sharded(module):
                self._learn_unsharded(name, module)

    @contextmanager
    def on(self) -> Iterator[None]:
        with self._hooks:
            self._is_on = True
            self._hooks.callback(setattr, self, "_is_on", False)
            if self._has_peers:
                self._hooks.enter_context(sends().shown_to(self._on_send))
            for leaf, name in self._leaves.items():
                self._hook(leaf, name)
            yield

    def _hook(self, leaf: Tensor, name: str) -> None:
        def probe(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._probe(Phase.GRADIENT, name, gradient)

        if leaf.requires_grad:
            self._hooks.enter_context(leaf.register_hook(probe))

    def _learn_unsharded(self, prefix: str, module: nn.Module) -> None:
        """FSDP computes with other parameters than the optimizer's. They are in place only while the module runs."""

        def learn(*_: object) -> None:
            handle.remove()
            for name, leaf in module.named_parameters(prefix):
                if leaf not in self._leaves:
                    self._leaves[leaf] = plain_name(name)
                    if self._is_on:
                        self._hook(leaf, plain_name(name))

        handle = module.register_forward_pre_hook(torch.compiler.disable(learn))

    def _on_send(self, collective: str, tensor: Tensor) -> None:
        phase = Phase.BACKWARD if torch._C._current_graph_task_id() >= 0 else Phase.FORWARD
        self._probe(phase, f"input of {collective}", tensor)
