"""Turns what happens in a user's training loop into a stream of probes.

Outside lock-step it waits for a device twice a step: before the optimizer steps, and after.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from pairing.attach.calls import Calls, Entered, InputDigests
from pairing.attach.copies import Copies
from pairing.attach.finiteness import Finiteness
from pairing.attach.lineage import Lineage
from pairing.attach.names import Names
from pairing.attach.options import AttachOptions
from pairing.attach.provenance import ProvenanceLog
from pairing.attach.sink import Sink
from pairing.attach.state import StateLog
from pairing.attach.steps import Steps
from pairing.attach.tensors import fused_gradient, is_computed, overwrite, plain_parts, tensors_in
from pairing.attach.traffic import Traffic
from pairing.compare.state import Moment
from pairing.compare.streams import Ending, Save, StepEnd
from pairing.probe.digest import Digest, Digests
from pairing.probe.dispatch import never_compiled
from pairing.probe.keys import NO_CONTEXT, Call, Context, Phase, ProbeKey
from pairing.probe.tensors import unobserved

_MOST_EARLY_SAVES = 100
_RECEIVED = Context(is_received=True)
_CONTEXT_OF = {call: Context(call) for call in Call}
_NO_LAST_UPDATE = "no optimizer stepped after the last backward pass, so later weights were not compared"
_GradientHook = Callable[[Tensor | None], Tensor | None]


def _addresses(value: object) -> set[int]:
    return {part.data_ptr() for tensor in tensors_in(value) for part in plain_parts(tensor)}


class _Observing:
    """One thread at a time, unobserved. Its digests are launched before the script can write to their tensors."""

    def __init__(self, digests: Digests) -> None:
        self._digests, self._lock, self._entered = digests, threading.RLock(), list[unobserved]()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._entered.append(entered := unobserved())
        entered.__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            self._digests.launch()
        finally:
            self._entered.pop().__exit__()
            self._lock.release()


class Source:
    """A step is one optimizer step. `stop` ends the script early, and does not return."""

    def __init__(
        self, options: AttachOptions, stop: Callable[[], NoReturn], open_sink: Callable[..., Sink] = Sink
    ) -> None:
        self.options, self.names, self.calls = options, Names(), Calls()
        self.digests = digests = Digests()
        self.observing, self.traffic = _Observing(digests), Traffic()
        self.takes_every_probe = options.trace_format > 1
        self.steps = Steps(digests, options.max_passes if self.takes_every_probe else None)
        self.lineage = Lineage(digests).__enter__() if options.paired or options.reruns_a_pair else None
        self.provenance = (
            ProvenanceLog(digests, self.lineage, self.traffic) if options.paired and self.lineage else None
        )
        self.leftovers: Callable[[], list[str]] = list
        self.notes: dict[str, None] = {}
        self.captured: WeakSet[Optimizer] | None = None
        """While a CUDA graph is being captured: the optimizers that have stepped in it."""
        self.is_closed = False
        self._state = StateLog(self.names, self.steps, digests, self.traffic, options.equalized_buffers)
        self._copies, self._finiteness = Copies(self.names, self.steps, digests), Finiteness(digests)
        self._inputs = InputDigests(digests, options.reuses_digests and not options.inject)
        self._open_sink, self._stop = partial(open_sink, options, digests=digests, provenance=self.provenance), stop
        self._given_gradients: set[int] = set()
        self._sink: Sink | None = None
        self._handles: list[RemovableHandle] = []
        self._backward_hooks: dict[str, _GradientHook] = {}
        self._input_handles = WeakIdKeyDictionary()
        self._early_saves: list[Save] = []
        self._unrepeated_block: list[object] = []
        self._has_computed = False
        self._begin_step(0)

    @property
    def is_on(self) -> bool:
        """Nothing is computed while a graph is captured, and waiting for the device would break it."""
        return not self.is_closed and self.captured is None

    @property
    def is_between_calls(self) -> bool:
        """The script's own code is running: no module, backward pass or optimizer is."""
        is_outside = self.calls.innermost is None and torch._C._current_graph_task_id() < 0
        return self.takes_every_probe and is_outside and not self._has_computed

    def note_unseen_code(self, note: str) -> None:
        """Compiled code, or a CUDA graph."""
        self.notes[note] = None
        if self.lineage:
            self.lineage.go_blind()

    def abandon(self) -> None:
        """With no last probes, as in a forked child, which has a source of its own."""
        self.is_closed = True
        if self.lineage:
            self.lineage.close()

    def enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered:
        call = self.calls.kind_of_next()
        is_outermost = self.calls.innermost is None and call is not Call.RECOMPUTATION
        with self.observing:
            self._stop_if(is_outermost and self.steps.is_at_limit and call is Call.TRAINING)
            site = self.names.of(module) or self._adopt(module, call)
            if call is Call.RECOMPUTATION:
                self._state.before_recomputing(module)
            elif call is Call.TRAINING:
                self._copies.trained.add(module)
            inputs = tensors_in((args, kwargs) if kwargs else args, depth=not kwargs)
            entered = Entered(site, call, self._enter(site, inputs, call, is_outermost), module)
            if self.provenance:
                self.provenance.enter_module(module, entered, (args, kwargs), is_outermost)
            return entered

    def enter_function(self, site: str, arguments: object) -> Entered:
        """A compiled one. It may be the whole step, and then no module is ever seen to be called."""
        call = self.calls.kind_of_next()
        with self.observing:
            stepped = {id(each) for each in self.steps.parameters()} if self.step == 0 else set()
            for module in self.names.modules if stepped else ():
                if not (self.names.of(module) or stepped.isdisjoint(map(id, module._parameters.values()))):
                    self._adopt(module, call)
            return Entered(site, call, self._enter(site, tensors_in(arguments), call, is_outermost=True))

    def leave_module(self, entered: Entered, outputs: object) -> None:
        site, call, inputs, _ = entered
        with self.observing:
            for tensor in tensors_in(outputs):
                parts = self._add(Phase.FORWARD, site, tensor, _CONTEXT_OF[call], inputs)
                if is_computed(tensor):
                    self._inputs.remember(tensor, parts)
                    # A hook on a tensor adds no node to the graph, so gradients add up as they would have.
                    tensor.register_hook(self._backward_hook(site))
                self._resolve(Phase.FORWARD)

    def before_backward(self, roots: object, gradients: object, *, probes_loss: bool = True) -> None:
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint's own backward pass.
            return
        with self.observing:
            self._stop_if(self.steps.is_at_limit)
            self._given_gradients = _addresses(gradients)
            for tensor in tensors_in(roots) if probes_loss else ():
                if tensor.numel() == 1:
                    self._add(Phase.FORWARD, "loss", tensor)
                    self._resolve(Phase.FORWARD)
            on_loss = self._sink.stream.add_pass if self._sink and not self.steps.has_optimizer else None
            self.steps.note_backward(tensors_in(roots), on_loss)

    def after_backward(self) -> None:
        if torch._C._current_graph_task_id() < 0:
            with self.observing:
                self._state.after_backward()
                self._finiteness.end(Phase.GRADIENT, counts=not self.steps.has_optimizer)
                self._resolve(Phase.GRADIENT, waits=not self.steps.has_optimizer)
                if self._sink and not self.steps.has_optimizer:
                    self._sink.stream.end_pass()
                self._stop_if(
                    self.steps.is_at_limit and not self.traffic.received
                )  # A pipeline's stage has more to send.

    def before_update(self, optimizer: Optimizer) -> None:
        with self.observing:
            for name, parameter in (parameters := self._parameters(optimizer)):
                if (gradient := self._gradient_of(parameter, parameter.grad)) is not None:
                    self._add(Phase.REDUCED, name, gradient, _RECEIVED)
            self._finiteness.end(Phase.REDUCED, counts=True)
            self._leave_step_0()
            if self.provenance:
                self.provenance.before_update(optimizer, self.names)
            sink = None if self._has_computed else self._sink  # L-BFGS computes several times in a step.
            if sink:
                self._has_computed = True
                self.steps.note_step(optimizer)
                self._state.before_update(sink.stream, self.step, optimizer, parameters)
                self._look_at_copies(self.step)
            self._resolve(Phase.REDUCED, waits=True)
            if sink:
                self._stop_if(sink.end_compute(self.step, self.steps.loss))

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._has_computed:  # It never called its closure, or it was compiled or captured.
            self.before_update(optimizer)
        with self.observing:
            for name, parameter in (parameters := self._parameters(optimizer)):
                for tensor in tensors_in([parameter, *optimizer.state.get(parameter, {}).values()]):
                    self._add(Phase.UPDATE, name, tensor, _RECEIVED)
            for name, buffer in self.names.buffers_beside([each for _, each in parameters]).items():
                self._add(Phase.UPDATE, name, buffer, _RECEIVED)
            if self._sink:
                self._state.after_update(self._sink.stream, self.step, optimizer, parameters)
            copies = self._add_copies()
            self._end_step(complete=True)
            for parameter in copies:
                self._copies.note_probed(parameter)

    def on_save(self, save: Save) -> None:
        with self.observing:
            if self._sink and not self.is_closed:
                self._sink.stream.add_save(save)
            elif len(self._early_saves) < _MOST_EARLY_SAVES:
                self._early_saves.append(save)

    def on_recomputed(self, site: str, first: Digest, again: Digest) -> None:
        def compare(place: list[object]) -> None:
            if not self._unrepeated_block and int(first) != int(again):
                self._unrepeated_block = place

        with self.observing:
            self.digests.then(partial(compare, [self.step, self._ordinal, site]))

    def close(self, error: str = "", signal: str = "", *, is_stopped: bool = False) -> None:
        try:
            self._close(error, signal, is_stopped)
        finally:  # Not sooner: the last step's mismatch is asked about as the sink closes.
            self.abandon()

    def _close(self, error: str, signal: str, is_stopped: bool) -> None:
        with self.observing:
            if self.is_closed:
                return
            if any(phase is Phase.GRADIENT for phase, _ in self._occurrences):
                self.notes[_NO_LAST_UPDATE] = None
            # After an error on a GPU, every later call to it fails too.
            with suppress(*[RuntimeError] * bool(error)):
                self._take_last_probes(has_finished=not (is_stopped or error or signal))
            self.is_closed = True
            for handle in self._handles:
                handle.remove()
            if self._sink:
                notes = [*self.notes, *self.steps.notes()]
                ending = Ending(0, error, notes, self.leftovers(), self._unrepeated_block, signal)
                has_optimizer, not_finite = self.steps.has_optimizer, self._finiteness.first_not_finite
                self._sink.close(replace(ending, has_optimizer=has_optimizer, not_finite=not_finite))

    def _take_last_probes(self, has_finished: bool) -> None:
        self._leave_step_0()
        if self._sink:
            self._state.write(self._sink.stream, self.step, Moment.END)
            if has_finished:
                self._look_at_copies(step=None)
                self._add_copies()
        if self._occurrences:
            self._end_step(complete=False)
        self.digests.wait()

    def _adopt(self, module: nn.Module, call: Call) -> str:
        for parameter in self.names.adopt(module):
            name = self.names.of(parameter) or ""
            self._add(Phase.INIT, name, parameter, _CONTEXT_OF[call])
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                hook = self._gradient_hook(Phase.GRADIENT, name, weakref.ref(parameter))
                self._handles.append(parameter.register_hook(hook))
        self._resolve(Phase.INIT)
        return self.names.of(module) or ""

    def _enter(self, site: str, inputs: list[Tensor], call: Call, is_outermost: bool) -> Digest:
        if is_outermost:
            self._inputs.forget()
            for tensor in inputs:
                if not is_computed(tensor):  # One that was computed is no input to the job.
                    self._probe_input(site, tensor, call)
            if call is Call.TRAINING and self._sink:
                self._state.start_training(self._sink.stream, max(self.step, 1))
        return self._inputs.of(inputs)

    def _probe_input(self, site: str, tensor: Tensor, call: Call) -> None:
        is_sent = bool(self.traffic.received) and any(
            each.untyped_storage() in self.traffic.received for each in plain_parts(tensor)
        )
        # Data needs no gradient. An activation that a pipeline stage has received does.
        self._add(Phase.INPUT, site, tensor, Context(call, is_received=is_sent or tensor.requires_grad))
        self._resolve(Phase.INPUT)
        is_activation = call is Call.TRAINING and tensor.requires_grad and not isinstance(tensor, nn.Parameter)
        if is_activation and self.takes_every_probe and tensor not in self._input_handles:
            self._input_handles[tensor] = tensor.register_hook(self._backward_hook(f"{site}.input"))

    def _look_at_copies(self, step: int | None) -> None:
        if self.takes_every_probe:
            self._copies.look(step)

    def _add_copies(self) -> list[Tensor]:
        for site, parameter in (changed := self._copies.changed()):
            self._add(Phase.UPDATE, site, parameter, _RECEIVED)
        return [parameter for _, parameter in changed]

    def _stop_if(self, is_over: bool) -> None:
        if is_over:
            self.close(is_stopped=True)
            self._stop()

    def _backward_hook(self, site: str) -> _GradientHook:
        if site not in self._backward_hooks:
            self._backward_hooks[site] = self._gradient_hook(Phase.BACKWARD, site)
        return self._backward_hooks[site]

    def _gradient_hook(self, phase: Phase, site: str, parameter: weakref.ref[Tensor] | None = None) -> _GradientHook:
        def hook(given: Tensor | None) -> Tensor | None:
            gradient = self._gradient_of(parameter(), given) if parameter else given
            if gradient is None or not self.is_on:
                return None
            with self.observing:
                is_sent = self._given_gradients and self._given_gradients & _addresses(gradient)
                self._add(phase, site, gradient, _RECEIVED if is_sent else NO_CONTEXT)
                return self._resolve(phase, shared=given)

        never_compiled(hook, nor_their_callees=True)  # A compiled step may run the backward pass.
        return unserializable_hook(hook)  # type: ignore[no-any-return]

    def _gradient_of(self, parameter: Tensor | None, given: Tensor | None) -> Tensor | None:
        fused = fused_gradient(parameter, given) if parameter is not None and self.takes_every_probe else None
        return given if fused is None else fused

    def _parameters(self, optimizer: Optimizer) -> list[tuple[str, Tensor]]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return [(self.names.of(parameter) or self.names.name_loose(parameter), parameter) for parameter in parameters]

    def _add(
        self, phase: Phase, site: str, tensor: Tensor, context: Context = NO_CONTEXT, inputs: Digest | None = None
    ) -> list[Digest]:
        """Takes a probe of each part. `_resolve` must follow before the script goes on."""
        digests = []
        for part in plain_parts(tensor):
            if not self.step and phase is not Phase.INIT:
                self._leave_step_0(part.device)
            sink, occurrence = self._sink or self._open(part.device), self._occurrences.get((phase, site), 0)
            key = ProbeKey(self.step, 0, phase, site, occurrence, sink.rank)
            self._occurrences[phase, site] = occurrence + 1
            if self.provenance:
                self.provenance.add_probe(key, context, part.device)
            if not self._finiteness.is_settled and context.call is Call.TRAINING:
                self._finiteness.note(key, part)
            digests.append(sink.add(key, self._ordinal, part, context, inputs))
            if self.lineage:
                self.lineage.note_probe(part, digests[-1])
            self._ordinal += 1
        if not digests and phase is not Phase.INIT:
            self.notes["tensors whose values cannot be read, as under vmap, were skipped"] = None
        return digests

    def _resolve(self, phase: Phase, *, waits: bool = False, shared: Tensor | None = None) -> Tensor | None:
        """Overwrites in place. A gradient may be `shared` with other nodes, so its replacement is returned instead."""
        for part, right in self._sink.replacements(self.step, phase, waits=waits) if self._sink else ():
            if part is shared:
                return right
            self.digests.launch()
            overwrite(part, right)
        return None

    def _open(self, device: torch.device) -> Sink:
        self._sink = sink = self._open_sink(device)
        self._state.write(sink.stream, 0, Moment.END)
        while self._early_saves:
            sink.stream.add_save(self._early_saves.pop(0))
        return sink

    def _leave_step_0(self, device: torch.device | None = None) -> None:
        if self.step == 0:
            if device and not self._sink:
                self._open(device)
            self._end_step(complete=True)

    def _end_step(self, complete: bool) -> None:
        if self._sink:
            self._resolve(Phase.UPDATE, waits=True)
            end = StepEnd(self.step, complete, self.steps.loss, time.perf_counter() - self._began)
            self._begin_step(self.step + 1)
            for log in filter(None, (self.provenance, self.lineage) if complete else ()):
                log.end_step(end.step)
            self._stop_if(self._sink.end_step(end))

    def _begin_step(self, step: int) -> None:
        self.step, self._ordinal, self._began = step, 0, time.perf_counter()
        self._occurrences: dict[tuple[Phase, str], int] = {}
        self.steps.loss, self._has_computed = None, False
        for handle in self._input_handles.values() if step > 1 else ():
            handle.remove()
        self._input_handles = WeakIdKeyDictionary() if step > 1 else self._input_handles
