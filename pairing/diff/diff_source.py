"""A script's probes in a diff. Two programs that differ must still find each other's, so each has a name of its own."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import psutil
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pairing.diff.declaring import Declaring
from pairing.diff.diff_side import LOSS_SCALE, DiffSide
from pairing.diff.precision import Declared
from pairing.diff.tape import Label, Tape
from pairing.pair.worker.script_rank import join_the_pair
from pairing.probe.keys import RECEIVED, CallKind, Context, Phase, ProbeKey
from pairing.probe.parts import is_computed, named_tensors_in, plain_parts, tensors_in
from pairing.probe.tensors import is_lazy
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.probes.copies import Copies
from pairing.script.probes.gradients import GradientProbes
from pairing.script.probes.module_calls import Entered
from pairing.script.probes.sink import Join, Sink
from pairing.script.probes.source import Source

_WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b")
# Both sides keep their copies, and one of them runs its step three times in float64.
_MEMORY_FOR_A_COPY = 8
_OF_A_WEIGHT = {
    Phase.INIT: "its initial value",
    Phase.GRADIENT: "its gradient",
    Phase.REDUCED: "its gradient, as the optimizer gets it",
    Phase.UPDATE: "its value after the update",
}


class _Call(NamedTuple):
    entered: Entered
    name: str
    """The same on both sides, and for no other call of the step."""
    modules: tuple[str, ...]
    is_wrapped: bool
    """It lies just inside a wrapper of the same name, which is probed in its place."""
    discrete: Counter[str]


class DiffSource(Source):
    def __init__(
        self,
        options: LaunchOptions,
        stop: Callable[[], NoReturn],
        open_sink: Callable[..., Sink],
        join: Callable[..., Any] = join_the_pair,
    ) -> None:
        self.tape, self._declaring = Tape(self._modules, self._on_discrete, self._on_copy), Declaring()
        self._available_bytes = psutil.virtual_memory().available
        self._is_in_backward, self._num_passes = False, 0
        self._begin_step(0)
        with_our_side: Join = partial(join, make_side=partial(DiffSide, self))
        super().__init__(options, stop, partial(open_sink, join=with_our_side))

    def _install(self, options: LaunchOptions) -> None:
        """A `torch.autograd.grad` that one side calls as part of its forward pass must not shift the gradients."""
        self._gradients = GradientProbes(self.emitter, lambda: self.is_on and self._is_in_backward, sees_fused=True)
        self.emitter.subscribe(
            self._gradients, Copies(self.emitter, self.names, self.clock, self.digests), self.tape.__enter__()
        )

    def _begin_step(self, step: int) -> None:
        self._step, self._numbers = step, Counter[tuple[str, CallKind]]()
        self._calls: dict[int, _Call] = {}
        self._labels: dict[str, Label] = {"loss": Label((), "the loss")}

    def step_facts(self) -> dict[str, float]:
        passes, self._num_passes = self._num_passes, 0
        return {
            "number of backward passes in a step": passes,
            "number of optimizers": len(self.clock.optimizers),
            LOSS_SCALE: self.clock.last_scale or 1,
        }

    def declared(self) -> Declared:
        return self._declaring.declared(self.tape.graph if self.tape.has_compiled_code else None)

    def label_of(self, key: ProbeKey) -> tuple[str, Label]:
        """With the site by which the other side knows it."""
        if label := self._labels.get(key.site):
            is_a_gradient = key.phase is Phase.BACKWARD
            return key.site, label._replace(words=f"the gradient of {label.words}") if is_a_gradient else label
        site = _WRAPPERS.sub("", key.site)
        return site, Label((site,), _OF_A_WEIGHT[key.phase])

    def _refuse(self, problem: str) -> NoReturn:
        self.options.scratch.refuse(problem)

    def before_backward(self, roots: object, gradients: object, *, probes_loss: bool = True) -> None:
        if self.tape not in _get_current_dispatch_mode_stack():
            self._refuse("a diff sees only the thread that imported torch, and the command trains in another")
        super().before_backward(roots, gradients, probes_loss=probes_loss)
        self._is_in_backward = True
        self._num_passes += torch._C._current_graph_task_id() < 0

    def after_backward(self) -> None:
        self._is_in_backward = torch._C._current_graph_task_id() >= 0  # A checkpoint has a backward pass of its own.
        super().after_backward()

    def leave_module(self, entered: Entered, outputs: object) -> None:
        if (call := self._calls.get(id(entered))) and not call.is_wrapped:
            with self.emitter:
                for name, tensor in named_tensors_in(outputs):
                    self._add(Phase.FORWARD, call, f"output {name}".strip(), tensor)

    def _enter(self, entered: Entered, args: tuple[Any, ...], kwargs: dict[str, Any], is_outermost: bool) -> Entered:
        """An input that its caller has computed is probed too. Then the caller's error is not the callee's."""
        inputs = [*named_tensors_in(args), *named_tensors_in(kwargs)]
        if any(map(is_lazy, tensors := [tensor for _, tensor in inputs])):
            self._refuse("a diff does not run on XLA, whose operators cannot be followed one by one")
        self._declaring.note_call(entered.module, tensors, is_outermost=is_outermost)
        if (call := self._begin_call(entered)).is_wrapped:
            return entered
        for name, tensor in inputs:
            if is_outermost and not is_computed(tensor):
                self._add(Phase.INPUT, call, f"input {name}".strip(), tensor)
            elif any(map(self.tape.is_unprobed_activation, plain_parts(tensor))):
                self._add(Phase.FORWARD, call, f"input {name}".strip(), tensor, is_optional=True)
        for observer in self.emitter.observers:
            observer.on_call(entered, (args, kwargs), is_outermost)
        return entered

    def _begin_call(self, entered: Entered) -> _Call:
        if self.emitter.sink:
            self.emitter.leave_step_0()
        if self._step != (step := max(self.clock.step, 1)):
            self._begin_step(step)
        site, outer = _WRAPPERS.sub("", entered.site), self._modules()
        name = "(model)" if entered.module is not None and self._is_a_model(entered.module, site) else site
        is_wrapped = outer[-1:] == (site,)
        self._numbers[name, entered.call] += not is_wrapped
        modules = outer if is_wrapped else (*outer, site)
        call = _Call(entered, f"{name} {self._numbers[name, entered.call]}", modules, is_wrapped, Counter())
        self._calls[id(entered)] = call
        return call

    def _is_a_model(self, module: nn.Module, site: str) -> bool:
        """Its site is its class, which may have another name on the other side."""
        return site == type(self.names.root_of(module)).__name__ and next(module.parameters(), None) is not None

    def _add(
        self,
        phase: Phase,
        call: _Call,
        which: str,
        tensor: Tensor,
        *,
        is_optional: bool = False,
        is_taken_over: bool = False,
    ) -> None:
        site = f"{call.name} {which}"
        self._labels[site] = Label(call.modules, f"the {which} of {call.modules[-1]}", is_optional, is_taken_over)
        is_received = phase is Phase.INPUT and (tensor.requires_grad or self.traffic.has_received(tensor))
        self.emitter.add(phase, site, tensor, Context(call.entered.call, is_received))
        if is_computed(tensor):
            self._gradients.watch(site, tensor)
        self.emitter.resolve(phase)

    def _add_state(self, name: str, state: Mapping[str, object]) -> None:
        name = _WRAPPERS.sub("", name)
        for key, value in state.items():
            self._labels[site := f"{name} {key}"] = Label((name,), f"the optimizer's {key} for it")
            for tensor in tensors_in(value):
                self.emitter.add(Phase.UPDATE, site, tensor, RECEIVED)

    def _add_buffer(self, name: str, buffer: Tensor) -> None:
        """One that never changes, such as a mask, may rightly be another on the other side."""
        if any(map(self.tape.may_have_written, plain_parts(buffer))):
            super()._add_buffer(name, buffer)

    def _adopt(self, module: nn.Module, call: CallKind) -> str:
        for weight in self.names.root_of(module).parameters():
            self._declaring.note_weight(weight)
        return super()._adopt(module, call)

    def _modules(self) -> tuple[str, ...]:
        call = self._calls.get(id(self.calls.innermost))
        return call.modules if call else ()

    def _on_discrete(self, operator: str, tensor: Tensor) -> None:
        """Outside all modules, a draw makes the data, and that must be the same."""
        if self.is_on and (call := self._calls.get(id(self.calls.innermost))):
            call.discrete[operator] += 1
            with self.emitter:
                which = f"{operator} {call.discrete[operator]}"
                self._add(Phase.FORWARD, call, which, tensor, is_optional=True, is_taken_over=True)

    def _on_copy(self, bytes_of_the_step: int) -> None:
        if bytes_of_the_step * _MEMORY_FOR_A_COPY > self._available_bytes:
            self._refuse(
                f"a diff of one step needs more than the {self._available_bytes / 2**30:.1f} GiB of memory that this "
                "host has free; give both commands fewer layers, or a smaller batch"
            )
