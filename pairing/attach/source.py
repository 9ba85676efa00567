"""Turns what happens in a user's training loop into a stream of probes."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from pairing.attach.copies import Copies
from pairing.attach.names import Names
from pairing.attach.options import AttachOptions
from pairing.attach.provenance import ProvenanceLog
from pairing.attach.sink import Sink
from pairing.attach.state import StateLog
from pairing.attach.steps import Steps
from pairing.attach.tensors import digest_in, overwrite, plain_parts, tensors_in
from pairing.compare.state import Moment
from pairing.compare.streams import Ending, Save, StepEnd
from pairing.probe.dispatch import never_compiled
from pairing.probe.keys import NO_CONTEXT, Call, Context, Phase, ProbeKey
from pairing.probe.tensors import unobserved

_MOST_EARLY_SAVES = 100
_AFTER_REDUCTION = Context(is_received=True)
_NO_LAST_UPDATE = "no optimizer stepped after the last backward pass, so later weights were not compared"


def _is_computed(tensor: Tensor) -> bool:
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # Raised for a view that was made, and then written to, without gradients.
        return False


def _addresses(value: object) -> set[int]:
    return {part.data_ptr() for tensor in tensors_in(value) for part in plain_parts(tensor)}


class _InnermostCall(threading.local):
    """The module that this thread is inside."""

    site: str | None = None
    module: nn.Module | None = None
    call = Call.TRAINING
    is_unwatched = False

    @contextmanager
    def unwatched(self, is_wanted: bool = True) -> Iterator[None]:
        before, self.is_unwatched = self.is_unwatched, self.is_unwatched or is_wanted
        try:
            yield
        finally:
            self.is_unwatched = before


class Source:
    """A step is one optimizer step. `stop` ends the script early, and does not return."""

    def __init__(
        self, options: AttachOptions, stop: Callable[[], NoReturn], open_sink: Callable[..., Sink] = Sink
    ) -> None:
        self.options, self.names = options, Names()
        self.takes_every_probe = options.trace_format > 1
        self.steps = Steps(options.max_passes if self.takes_every_probe else None)
        self.provenance = ProvenanceLog() if options.paired else None
        self.leftovers: Callable[[], list[str]] = list
        self.notes: dict[str, None] = {}
        self.received: WeakSet[torch.UntypedStorage] = WeakSet()
        """What other ranks have sent into."""
        self.is_closed = False
        self.calls = _InnermostCall()
        self._state, self._copies = StateLog(self.names, self.steps), Copies(self.names, self.steps)
        self._open_sink, self._stop = partial(open_sink, options, provenance=self.provenance), stop
        self._given_gradients: set[int] = set()
        self._sink: Sink | None = None
        self._lock = threading.RLock()
        self._handles: list[RemovableHandle] = []
        self._input_handles = WeakIdKeyDictionary()
        self._early_saves: list[Save] = []
        self._unrepeated_block: list[object] = []
        self._has_computed = False
        self._begin_step(0)

    @property
    def is_between_calls(self) -> bool:
        """The script's own code is running: no module, backward pass or optimizer is."""
        is_outside = self.calls.site is None and torch._C._current_graph_task_id() < 0
        return self.takes_every_probe and is_outside and not self._has_computed

    def enter_module(self, module: nn.Module, arguments: object) -> tuple[str, Context]:
        """Returns the module's site, and the context of its outputs."""
        call = self._kind_of_call()
        is_outermost = self.calls.site is None and call is not Call.RECOMPUTATION
        with self._lock, unobserved():
            self._stop_if(is_outermost and self.steps.is_at_limit and call is Call.TRAINING)
            self._adopt(module, call)
            site = self.names.of(module) or ""
            if call is Call.RECOMPUTATION:
                self._state.before_recomputing(module)
            elif call is Call.TRAINING:
                self._copies.trained.add(module)
            context = self._enter(site, arguments, call, is_outermost)
            if self.provenance:
                self.provenance.enter_module(module, site, arguments, context, is_outermost)
            return site, context

    def enter_function(self, site: str, arguments: object) -> Context:
        """A compiled one. It may be the whole step, and then no module is ever seen to be called."""
        call = self._kind_of_call()
        with self._lock, unobserved():
            stepped = {id(each) for each in self.steps.parameters()} if self.step == 0 else set()
            for module in self.names.modules if stepped else ():
                if not stepped.isdisjoint(map(id, module._parameters.values())):
                    self._adopt(module, call)
            return self._enter(site, arguments, call, is_outermost=True)

    def leave_module(self, site: str, context: Context, outputs: object) -> None:
        with self._lock, unobserved():
            for tensor in tensors_in(outputs):
                self._probe(Phase.FORWARD, site, tensor, context)
                if _is_computed(tensor):
                    # A hook on a tensor adds no node to the graph, so gradients add up as they would have.
                    tensor.register_hook(self._gradient_hook(Phase.BACKWARD, site))

    def before_backward(self, roots: object, gradients: object, *, probes_loss: bool = True) -> None:
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint's own backward pass.
            return
        with self._lock, unobserved():
            self._stop_if(self.steps.is_at_limit)
            self._given_gradients = _addresses(gradients)
            for tensor in tensors_in(roots) if probes_loss else ():
                if tensor.numel() == 1:
                    self._probe(Phase.FORWARD, "loss", tensor)
            loss = self.steps.note_backward(tensors_in(roots))
            if self._sink and not self.steps.has_optimizer:
                self._sink.stream.add_pass(loss)

    def after_backward(self) -> None:
        if torch._C._current_graph_task_id() < 0:
            with self._lock, unobserved():
                self._state.after_backward()
                self._stop_if(self.steps.is_at_limit and not self.received)  # A pipeline's stage has more to send.

    def before_update(self, optimizer: Optimizer) -> None:
        with self._lock, unobserved():
            for name, parameter in (parameters := self._parameters(optimizer)):
                if parameter.grad is not None:
                    self._probe(Phase.REDUCED, name, parameter.grad, _AFTER_REDUCTION)
            self._leave_step_0()
            if self.provenance:
                self.provenance.before_update(optimizer, self.names)
            if self._sink and not self._has_computed:  # L-BFGS computes several times in a step.
                self._has_computed = True
                self.steps.note_step(optimizer)
                self._state.before_update(self._sink.stream, self.step, optimizer, parameters)
                self._stop_if(self._sink.end_compute(self.step, self.steps.loss))

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._has_computed:  # It never called its closure, or it was compiled.
            self.before_update(optimizer)
        with self._lock, unobserved():
            for name, parameter in (parameters := self._parameters(optimizer)):
                for tensor in tensors_in([parameter, list(optimizer.state.get(parameter, {}).values())]):
                    self._probe(Phase.UPDATE, name, tensor, _AFTER_REDUCTION)
            for name, buffer in self.names.buffers_beside([each for _, each in parameters]).items():
                self._probe(Phase.UPDATE, name, buffer, _AFTER_REDUCTION)
            self._probe_copies(self.step)
            if self._sink:
                self._state.after_update(self._sink.stream, self.step, optimizer, parameters)
            self._end_step(complete=True)

    def on_save(self, save: Save) -> None:
        with self._lock:
            if self._sink and not self.is_closed:
                self._sink.stream.add_save(save)
            elif len(self._early_saves) < _MOST_EARLY_SAVES:
                self._early_saves.append(save)

    def on_unrepeated_block(self, site: str) -> None:
        self._unrepeated_block = self._unrepeated_block or [self.step, self._ordinal, site]

    def close(self, error: str = "", signal: str = "", *, is_stopped: bool = False) -> None:
        with self._lock, unobserved():
            if self.is_closed:
                return
            self._leave_step_0()
            if self._sink:
                self._state.write(self._sink.stream, self.step, Moment.END)
                if not (is_stopped or error or signal):
                    self._probe_copies(step=None)
            if any(phase is Phase.GRADIENT for phase, _ in self._occurrences):
                self.notes[_NO_LAST_UPDATE] = None
            if self._occurrences:
                self._end_step(complete=False)
            self.is_closed = True
            for handle in self._handles:
                handle.remove()
            if self._sink:
                notes = [*self.notes, *self.steps.notes()]
                self._sink.close(Ending(0, error, notes, self.leftovers(), self._unrepeated_block, signal))

    def _adopt(self, module: nn.Module, call: Call) -> None:
        for parameter in self.names.adopt(module) if self.names.of(module) is None else ():
            name = self.names.of(parameter) or ""
            self._probe(Phase.INIT, name, parameter, Context(call))
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                self._handles.append(parameter.register_hook(self._gradient_hook(Phase.GRADIENT, name)))

    def _enter(self, site: str, arguments: object, call: Call, is_outermost: bool) -> Context:
        inputs = list(tensors_in(arguments))
        # A tensor that was computed is no input to the job.
        for tensor in (each for each in inputs if is_outermost and not _is_computed(each)):
            is_sent = bool(self.received) and any(
                each.untyped_storage() in self.received for each in plain_parts(tensor)
            )
            # Data needs no gradient. An activation that a pipeline stage has received does.
            self._probe(Phase.INPUT, site, tensor, Context(call, is_received=is_sent or tensor.requires_grad))
            is_activation = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
            if is_activation and self.takes_every_probe and tensor not in self._input_handles:
                self._input_handles[tensor] = tensor.register_hook(self._gradient_hook(Phase.BACKWARD, f"{site}.input"))
        if is_outermost and call is Call.TRAINING and self._sink:
            self._state.start_training(self._sink.stream, max(self.step, 1))
        return Context(call, inputs=digest_in(inputs))

    def _probe_copies(self, step: int | None) -> None:
        for site, parameter in self._copies.updated(step) if self.takes_every_probe else ():
            self._probe(Phase.UPDATE, site, parameter, _AFTER_REDUCTION)

    def _kind_of_call(self) -> Call:
        if torch._C._current_graph_task_id() >= 0:
            return Call.RECOMPUTATION
        if torch.is_grad_enabled():
            return Call.TRAINING
        # A reentrant checkpoint runs its first pass inside an autograd function. That also turns forward gradients off.
        is_in_a_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        return self.calls.call if is_in_a_function else Call.NO_GRAD

    def _stop_if(self, is_over: bool) -> None:
        if is_over:
            self.close(is_stopped=True)
            self._stop()

    def _gradient_hook(self, phase: Phase, site: str) -> Callable[[Tensor | None], Tensor | None]:
        def hook(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or self.is_closed:
                return None
            with self._lock, unobserved():
                is_given = bool(self._given_gradients and self._given_gradients & _addresses(gradient))
                return self._probe(phase, site, gradient, Context(is_received=is_given), is_shared=True)

        never_compiled(hook, nor_their_callees=True)  # A compiled step may run the backward pass.
        return unserializable_hook(hook)  # type: ignore[no-any-return]

    def _parameters(self, optimizer: Optimizer) -> list[tuple[str, Tensor]]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            if self.names.of(parameter) is None:  # It belongs to no module that has run.
                self.names.add_parameter(parameter, f"parameter#{self.names.num_parameters}")
        return [(self.names.of(parameter) or "", parameter) for parameter in parameters]

    def _probe(
        self, phase: Phase, site: str, tensor: Tensor, context: Context = NO_CONTEXT, *, is_shared: bool = False
    ) -> Tensor | None:
        """Overwrites in place. A gradient may be shared with other nodes, so it is replaced instead."""
        parts = plain_parts(tensor)
        if not parts and phase is not Phase.INIT:
            self.notes["tensors whose values cannot be read, as under vmap, were skipped"] = None
        for part in parts:
            if phase is not Phase.INIT:
                self._leave_step_0(part.device)
            sink = self._sink or self._open(part.device)
            key = ProbeKey(self.step, 0, phase, site, self._occurrences[phase, site], sink.rank)
            self._occurrences[phase, site] += 1
            self._ordinal += 1
            if self.provenance:
                self.provenance.add_probe(key, context)
            if (kept := sink(key, self._ordinal - 1, part, context)) is not part:
                if is_shared and type(tensor) is Tensor and (kept.layout, kept.dtype) == (tensor.layout, tensor.dtype):
                    return kept
                overwrite(part, kept)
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
            end = StepEnd(self.step, complete, self.steps.loss, time.perf_counter() - self._began)
            self._begin_step(self.step + 1)
            if self.provenance and complete:
                self.provenance.end_step(end.step)
            self._stop_if(self._sink.end_step(end))

    def _begin_step(self, step: int) -> None:
        self.step, self._ordinal, self._began = step, 0, time.perf_counter()
        self._occurrences: Counter[tuple[Phase, str]] = Counter()
        self.steps.loss, self._has_computed = None, False
        for handle in self._input_handles.values() if step > 1 else ():
            handle.remove()
        self._input_handles = WeakIdKeyDictionary() if step > 1 else self._input_handles
