"""What the hooks tell of a user's training loop, and the probes that follow from it.

Outside lock-step it waits for a device twice a step: before the optimizer steps, and after.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pairing.compare.streams import Ending, Extra
from pairing.probe.digest import Digests
from pairing.probe.keys import RECEIVED, CallKind, Context, Phase, new_tuple
from pairing.probe.parts import is_computed, tensors_in
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.probes.call_sampler import CallSampler
from pairing.script.probes.copies import Copies
from pairing.script.probes.emitter import Emitter
from pairing.script.probes.finiteness import Finiteness
from pairing.script.probes.gradients import GradientProbes, InputGradients
from pairing.script.probes.lineage import Lineage
from pairing.script.probes.module_calls import Calls, Entered, InputDigests
from pairing.script.probes.names import Names
from pairing.script.probes.placements import Placements
from pairing.script.probes.side_records import Recomputations, Saves
from pairing.script.probes.sink import Sink
from pairing.script.probes.state_log import StateLog
from pairing.script.probes.step_clock import StepClock
from pairing.script.probes.step_sampler import StepSampler
from pairing.script.probes.traffic import Traffic

_CONTEXT_OF = {call: Context(call) for call in CallKind}
_TRAINING, _RECOMPUTATION, _FORWARD, _UPDATE = CallKind.TRAINING, CallKind.RECOMPUTATION, Phase.FORWARD, Phase.UPDATE
_NO_LAST_UPDATE = "no optimizer stepped after the last backward pass, so later weights were not compared"


class Source:
    """One process's. `stop` ends the script early, and does not return."""

    def __init__(
        self, options: LaunchOptions, stop: Callable[[], NoReturn], open_sink: Callable[..., Sink] = Sink
    ) -> None:
        self.options, self.names, self.calls, self.traffic = options, Names(), Calls(), Traffic()
        self.digests = digests = Digests()
        self.clock = StepClock(digests, options.limit.passes)
        self.emitter = Emitter(
            self.clock, digests, lambda device: open_sink(options, device, digests, self.provenance), self._stop
        )
        self.saves = Saves(self.emitter)
        self.recomputations = Recomputations(
            self.emitter, self.clock, digests, self.names, self.calls, lambda: self.is_on
        )
        self.is_closed, self._leave = False, stop
        self._captured: WeakSet[Optimizer] | None = None
        self._inputs = InputDigests(digests, options.probing.reuses_digests and not options.faults.specs)
        sees_fused = Extra.FUSED_GRADIENTS not in options.probing.without
        self._gradients = GradientProbes(self.emitter, lambda: self.is_on, sees_fused=sees_fused)
        self.provenance = self._install(options)

    def _install(self, options: LaunchOptions) -> CallSampler | None:
        """The observers that this launch asks for."""
        emitter, clock, digests, names = self.emitter, self.clock, self.digests, self.names
        log = StateLog(
            lambda: emitter.sink.stream if emitter.sink else None, digests, keeps_operands=options.joins_a_pair
        )
        steps = StepSampler(log, names, clock, digests, self.traffic, options.pins.equalized_buffers)
        emitter.subscribe(steps, self.saves, self.recomputations, self._gradients, Finiteness(clock, digests))
        if not (options.joins_a_pair or options.is_a_diff):
            emitter.subscribe(Placements(log, options.pins.placements))
        if Extra.INPUT_GRADIENTS not in options.probing.without:
            emitter.subscribe(InputGradients(self._gradients))
        if Extra.COPIES not in options.probing.without:
            emitter.subscribe(Copies(emitter, names, clock, digests))
        if options.follows_lineage:
            emitter.subscribe(lineage := Lineage(digests).__enter__())
            if options.joins_a_pair:
                emitter.subscribe(calls := CallSampler(log, digests, lineage, self.traffic))
                return calls
        return None

    @property
    def is_on(self) -> bool:
        """Nothing is computed while a graph is captured, and waiting for the device would break it."""
        return not self.is_closed and self._captured is None

    @property
    def is_between_calls(self) -> bool:
        """The script's own code is running: no module, backward pass or optimizer is."""
        return self.calls.innermost is None and torch._C._current_graph_task_id() < 0 and not self.clock.has_computed

    def note_unseen_code(self, note: str = "") -> None:
        if note:
            self.emitter.note(note)
        for observer in self.emitter.observers:
            observer.on_unseen_code()

    def note_capture(self, stepped: WeakSet[Optimizer] | None) -> None:
        """A CUDA graph's has begun, and the optimizers that step in it go into that set. None ends it."""
        self._captured = stepped

    def note_unseen_step(self, optimizer: Optimizer) -> None:
        if self._captured is not None:
            self._captured.add(optimizer)

    def enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered:
        call, site = self.calls.kind_of_next(), self.names.of(module)
        is_outermost = self.calls.innermost is None and call is not _RECOMPUTATION
        # Most calls are given what the module before returned, so there is nothing to read.
        is_plain = call is _TRAINING and not (is_outermost or kwargs or self.emitter.tells_every_call)
        if site and is_plain and (inputs := self._inputs.known(args)) is not None:
            self.names.trained.add(id(module))
            return new_tuple(Entered, (site, call, inputs, module))
        with self.emitter:
            if is_outermost and self.clock.is_at_limit and call is _TRAINING:
                self._stop()
            site = site or self.names.of(module) or self._adopt(module, call)
            if call is _TRAINING:
                self.names.trained.add(id(module))
            return self._enter(Entered(site, call, None, module), args, kwargs, is_outermost)

    def enter_function(self, site: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered:
        """A compiled one. It may be the whole step, and then no module is ever seen to be called."""
        call = self.calls.kind_of_next()
        with self.emitter:
            if self.clock.step == 0 and (stepped := set(map(id, self.clock.parameters()))):
                for module in self.names.modules:
                    if not (self.names.of(module) or stepped.isdisjoint(map(id, module._parameters.values()))):
                        self._adopt(module, call)
            return self._enter(Entered(site, call), args, kwargs, is_outermost=True)

    def leave_module(self, entered: Entered, outputs: object) -> None:
        site, call, inputs, _ = entered
        with (emitter := self.emitter):
            for tensor in tensors_in(outputs):
                parts = emitter.add(_FORWARD, site, tensor, _CONTEXT_OF[call], inputs)
                if is_computed(tensor):
                    self._inputs.remember(tensor, parts)
                    self._gradients.watch(site, tensor)
                emitter.resolve(_FORWARD)

    def before_backward(self, roots: object, gradients: object, *, probes_loss: bool = True) -> None:
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint's own backward pass.
            return
        with (emitter := self.emitter):
            if self.clock.is_at_limit:
                self._stop()
            self._gradients.note_given(gradients)
            for tensor in tensors_in(roots):
                if probes_loss and tensor.numel() == 1:
                    emitter.add(Phase.FORWARD, "loss", tensor)
                    emitter.resolve(Phase.FORWARD)
            on_loss = emitter.sink.stream.add_pass if emitter.sink and not self.clock.has_optimizer else None
            self.clock.note_backward(tensors_in(roots), on_loss)

    def after_backward(self) -> None:
        if torch._C._current_graph_task_id() >= 0:
            return
        with (emitter := self.emitter):
            for observer in emitter.observers:
                observer.after_backward()
            emitter.resolve(Phase.GRADIENT, waits=not self.clock.has_optimizer)
            if emitter.sink and not self.clock.has_optimizer:
                emitter.sink.stream.end_pass()
            if self.clock.is_at_limit and not self.traffic.received:  # A pipeline's stage has more to send.
                self._stop()

    def before_update(self, optimizer: Optimizer) -> None:
        with (emitter := self.emitter):
            for name, parameter in (parameters := self.names.of_parameters(optimizer)):
                if (gradient := self._gradients.gradient_of(parameter, parameter.grad)) is not None:
                    emitter.add(Phase.REDUCED, name, gradient, RECEIVED)
            if not (sink := emitter.sink):
                return
            emitter.leave_step_0()
            for observer in emitter.observers:
                observer.before_update(optimizer, parameters)
            if is_first := not self.clock.has_computed:  # L-BFGS computes several times in a step.
                self.clock.note_step(optimizer)
            emitter.resolve(Phase.REDUCED, waits=True)
            if is_first and sink.end_compute(self.clock.step, self.clock.loss):
                self._stop()

    def after_update(self, optimizer: Optimizer) -> None:
        if not self.clock.has_computed:  # It never called its closure, or it was compiled or captured.
            self.before_update(optimizer)
        with (emitter := self.emitter):
            for name, parameter in (parameters := self.names.of_parameters(optimizer)):
                emitter.add(Phase.UPDATE, name, parameter, RECEIVED)
                self._add_state(name, optimizer.state.get(parameter, {}))
            for name, buffer in self.names.buffers_beside([each for _, each in parameters]).items():
                self._add_buffer(name, buffer)
            for observer in emitter.observers:
                observer.after_update(optimizer, parameters)
            emitter.end_step(complete=True)

    def close(self, error: str = "", signal: str = "", *, is_stopped: bool = False) -> None:
        try:
            with self.emitter:
                if not self.is_closed:
                    self._close(Ending(error=error, signal=signal), has_finished=not (is_stopped or error or signal))
        finally:  # Not sooner: the last step's mismatch is asked about as the sink closes.
            self.abandon()

    def abandon(self) -> None:
        """With no last probes, as in a forked child, which has a source of its own."""
        self.is_closed = True
        for observer in self.emitter.observers:
            observer.on_abandon()

    def _close(self, ending: Ending, has_finished: bool) -> None:
        emitter = self.emitter
        if any(phase is Phase.GRADIENT for phase, _ in self.clock.occurrences):
            emitter.note(_NO_LAST_UPDATE)
        try:
            emitter.leave_step_0()
            for observer in emitter.observers:
                observer.before_close(has_finished)
            if self.clock.occurrences:
                emitter.end_step(complete=False)
            self.digests.wait()
        except RuntimeError:
            if not ending.error:  # After an error on a GPU, every later call to it fails too.
                raise
        self.is_closed = True
        if emitter.sink:
            ending = replace(
                ending, notes=[*emitter.notes, *self.clock.notes()], has_optimizer=self.clock.has_optimizer
            )
            for observer in emitter.observers:
                ending = observer.amend(ending)
            emitter.sink.close(ending)

    def _stop(self) -> NoReturn:
        self.close(is_stopped=True)
        self._leave()

    def _add_state(self, name: str, state: Mapping[str, object]) -> None:
        for tensor in tensors_in([*state.values()]):
            self.emitter.add(_UPDATE, name, tensor, RECEIVED)

    def _add_buffer(self, name: str, buffer: Tensor) -> None:
        self.emitter.add(Phase.UPDATE, name, buffer, RECEIVED)

    def _adopt(self, module: nn.Module, call: CallKind) -> str:
        for parameter in self.names.adopt(module):
            self.emitter.add(Phase.INIT, name := self.names.of(parameter) or "", parameter, _CONTEXT_OF[call])
            self._gradients.watch_parameter(name, parameter)
        self.emitter.resolve(Phase.INIT)
        return self.names.of(module) or ""

    def _enter(self, entered: Entered, args: tuple[Any, ...], kwargs: dict[str, Any], is_outermost: bool) -> Entered:
        (site, call, _, module), inputs = entered, tensors_in((args, kwargs) if kwargs else args, depth=not kwargs)
        if is_outermost:
            self._inputs.forget()
            for tensor in inputs:
                if not is_computed(tensor):  # One that was computed is no input to the job.
                    # Data needs no gradient. An activation that a pipeline's stage has received does.
                    is_received = tensor.requires_grad or self.traffic.has_received(tensor)
                    self.emitter.add(Phase.INPUT, site, tensor, Context(call, is_received))
                    self.emitter.resolve(Phase.INPUT)
        entered = Entered(site, call, self._inputs.of(inputs), module)
        for on_call in self.emitter.on_call:
            on_call(entered, (args, kwargs), is_outermost)
        return entered
