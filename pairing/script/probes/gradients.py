"""Probes gradients as the backward pass computes them. A hook on a tensor adds no node, so no sum changes."""

import weakref
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from pairing.probe.dispatch import never_compiled
from pairing.probe.keys import NO_CONTEXT, RECEIVED, CallKind, Phase
from pairing.probe.parts import is_computed, plain_parts, tensors_in
from pairing.script.probes.emitter import Emitter
from pairing.script.probes.module_calls import Entered
from pairing.script.probes.observer import Observer

_Hook = Callable[[Tensor | None], Tensor | None]
_OUR_HOOK = -1
"""torch numbers its own from 0."""


def _addresses(value: object) -> set[int]:
    return {part.data_ptr() for tensor in tensors_in(value) for part in plain_parts(tensor)}


class GradientProbes(Observer):
    def __init__(self, emitter: Emitter, is_on: Callable[[], bool], *, sees_fused: bool) -> None:
        self._emitter, self._is_on, self._sees_fused = emitter, is_on, sees_fused
        self._given: set[int] = set()
        self._hooks: dict[str, _Hook] = {}
        self._handles: list[RemovableHandle] = []

    def note_given(self, gradients: object) -> None:
        """Those that a backward pass starts from. In a pipeline, the next stage sent them."""
        self._given = _addresses(gradients)

    def watch(self, site: str, activation: Tensor) -> None:
        """As `register_hook` does, but with no handle, which takes as long to make as the rest of a probe."""
        if type(activation) is Tensor and activation._backward_hooks is None and (node := activation.grad_fn):
            activation._backward_hooks = OrderedDict({_OUR_HOOK: self._hook_at(site)})
            node._register_hook_dict(activation)
        else:
            self.watch_until_removed(site, activation)

    def watch_until_removed(self, site: str, activation: Tensor) -> RemovableHandle:
        handle: RemovableHandle = activation.register_hook(self._hook_at(site))
        return handle

    def watch_parameter(self, site: str, parameter: Tensor) -> None:
        if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
            self._handles.append(parameter.register_hook(self._hook(Phase.GRADIENT, site, weakref.ref(parameter))))

    def gradient_of(self, parameter: Tensor | None, given: Tensor | None) -> Tensor | None:
        """Megatron and Transformer Engine add it to `main_grad`, and hand autograd none, or unwritten memory."""
        is_fused = given is None or getattr(parameter, "grad_added_to_main_grad", False)
        fused = getattr(parameter, "main_grad", None) if is_fused and self._sees_fused else None
        return given if fused is None else fused

    def before_close(self, has_finished: bool) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook_at(self, site: str) -> _Hook:
        return self._hooks.get(site) or self._hooks.setdefault(site, self._hook(Phase.BACKWARD, site))

    def _hook(self, phase: Phase, site: str, parameter: weakref.ref[Tensor] | None = None) -> _Hook:
        def hook(given: Tensor | None) -> Tensor | None:
            gradient = self.gradient_of(parameter(), given) if parameter else given
            if gradient is None or not self._is_on():
                return None
            with self._emitter:
                is_sent = self._given and self._given & _addresses(gradient)
                self._emitter.add(phase, site, gradient, RECEIVED if is_sent else NO_CONTEXT)
                return self._emitter.resolve(phase, shared=given)

        never_compiled(hook, nor_their_callees=True)  # A compiled step may run the backward pass.
        return unserializable_hook(hook)  # type: ignore[no-any-return]


class InputGradients(Observer):
    """Of the activations that a pipeline's stage is given. They are what it sends back."""

    def __init__(self, gradients: GradientProbes) -> None:
        self._gradients, self._handles = gradients, WeakIdKeyDictionary()

    def on_call(self, entered: Entered, arguments: object, is_outermost: bool) -> None:
        if is_outermost and entered.call is CallKind.TRAINING:
            for tensor in tensors_in(arguments):
                is_activation = tensor.requires_grad and not (is_computed(tensor) or isinstance(tensor, nn.Parameter))
                if is_activation and tensor not in self._handles:
                    self._handles[tensor] = self._gradients.watch_until_removed(f"{entered.site}.input", tensor)

    def after_step(self, step: int) -> None:
        while step and self._handles:
            self._handles.popitem()[1].remove()
