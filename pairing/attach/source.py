"""Turns what happens in a user's training loop into a stream of probes."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from pairing.attach.names import Names
from pairing.attach.options import AttachOptions
from pairing.attach.provenance import ProvenanceLog
from pairing.attach.sink import Sink
from pairing.attach.tensors import digest_in, overwrite, plain_parts, tensors_in
from pairing.compare.streams import Ending, StepEnd
from pairing.probe.keys import NO_CONTEXT, Call, Context, Phase, ProbeKey
from pairing.probe.tensors import unobserved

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


class Source:
    """A step is one optimizer step. `stop` ends the script early, and does not return."""

    def __init__(
        self, options: AttachOptions, stop: Callable[[], NoReturn], open_sink: Callable[..., Sink] = Sink
    ) -> None:
        self.names = Names()
        self.provenance = ProvenanceLog() if options.paired else None
        self.leftovers: Callable[[], list[str]] = list
        self.notes: dict[str, None] = {}
        self.is_closed = False
        self.calls = _InnermostCall()
        self._open_sink, self._stop = partial(open_sink, options, provenance=self.provenance), stop
        self._given_gradients: set[int] = set()
        self._sink: Sink | None = None
        self._lock = threading.RLock()
        self._handles: list[RemovableHandle] = []
        self._unrepeated_block: list[object] = []
        self._loss: float | None = None
        self._has_computed = False
        self._begin_step(0)

    def enter_module(self, module: nn.Module, arguments: object) -> tuple[str, Context]:
        """Returns the module's site, and the context of its outputs."""
        call = self._kind_of_call()
        with self._lock, unobserved():
            if self.names.of(module) is None:
                for parameter in self.names.adopt(module):
                    self._start_watching(parameter, call)
            site = self.names.of(module) or ""
            inputs = list(tensors_in(arguments))
            if is_outermost := self.calls.site is None and call is not Call.RECOMPUTATION:
                for tensor in inputs:
                    if not _is_computed(tensor):  # Otherwise it is no input to the job, but computed by it.
                        # Data needs no gradient. An activation that a pipeline stage has received does.
                        self._probe(Phase.INPUT, site, tensor, Context(call, is_received=tensor.requires_grad))
            context = Context(call, inputs=digest_in(inputs))
            if self.provenance:
                self.provenance.enter_module(module, site, arguments, context, is_outermost)
            return site, context

    def leave_module(self, site: str, context: Context, outputs: object) -> None:
        with self._lock, unobserved():
            for tensor in tensors_in(outputs):
                self._probe(Phase.FORWARD, site, tensor, context)
                if _is_computed(tensor):
                    # A hook on a tensor adds no node to the graph, so gradients add up as they would have.
                    tensor.register_hook(self._gradient_hook(Phase.BACKWARD, site))

    def on_backward(self, roots: object, gradients: object) -> None:
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint's own backward pass.
            return
        with self._lock, unobserved():
            self._given_gradients = _addresses(gradients)
            for tensor in tensors_in(roots):
                if tensor.numel() == 1:
                    self._probe(Phase.FORWARD, "loss", tensor)
                    self._loss = (self._loss or 0.0) + sum(float(part.sum()) for part in plain_parts(tensor))

    def before_update(self, optimizer: Optimizer) -> None:
        with self._lock, unobserved():
            for name, parameter in self._parameters(optimizer):
                if parameter.grad is not None:
                    self._probe(Phase.REDUCED, name, parameter.grad, _AFTER_REDUCTION)
            self._leave_step_0()
            if self.provenance:
                self.provenance.before_update(optimizer, self.names)
            if self._sink and not self._has_computed:  # L-BFGS computes several times in a step.
                self._has_computed = True
                self._stop_if(self._sink.end_compute(self.step, self._loss))

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._has_computed:  # It never called its closure.
            self.before_update(optimizer)
        with self._lock, unobserved():
            for name, parameter in self._parameters(optimizer):
                for tensor in tensors_in([parameter, list(optimizer.state.get(parameter, {}).values())]):
                    self._probe(Phase.UPDATE, name, tensor, _AFTER_REDUCTION)
            for name, buffer in self.names.buffers_beside([each for _, each in self._parameters(optimizer)]).items():
                self._probe(Phase.UPDATE, name, buffer, _AFTER_REDUCTION)
            self._end_step(complete=True)

    def on_unrepeated_block(self, site: str) -> None:
        self._unrepeated_block = self._unrepeated_block or [self.step, self._ordinal, site]

    def close(self, error: str = "", signal: str = "") -> None:
        with self._lock, unobserved():
            if self.is_closed:
                return
            self._leave_step_0()
            if any(phase is Phase.GRADIENT for phase, _ in self._occurrences):
                self.notes[_NO_LAST_UPDATE] = None
            if self._occurrences:
                self._end_step(complete=False)
            self.is_closed = True
            for handle in self._handles:
                handle.remove()
            if self._sink:
                self._sink.close(Ending(0, error, list(self.notes), self.leftovers(), self._unrepeated_block, signal))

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
            self.close()
            self._stop()

    def _start_watching(self, parameter: Tensor, call: Call) -> None:
        name = self.names.of(parameter) or ""
        self._probe(Phase.INIT, name, parameter, Context(call))
        if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
            self._handles.append(parameter.register_hook(self._gradient_hook(Phase.GRADIENT, name)))

    def _gradient_hook(self, phase: Phase, site: str) -> Callable[[Tensor | None], Tensor | None]:
        def hook(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or self.is_closed:
                return None
            with self._lock, unobserved():
                is_given = bool(self._given_gradients and self._given_gradients & _addresses(gradient))
                return self._probe(phase, site, gradient, Context(is_received=is_given), is_shared=True)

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
            self._sink = self._sink or self._open_sink(part.device)
            key = ProbeKey(self.step, 0, phase, site, self._occurrences[phase, site], self._sink.rank)
            self._occurrences[phase, site] += 1
            self._ordinal += 1
            if self.provenance:
                self.provenance.add_probe(key, context.call)
            if (kept := self._sink(key, self._ordinal - 1, part, context)) is not part:
                if is_shared and type(tensor) is Tensor and (kept.layout, kept.dtype) == (tensor.layout, tensor.dtype):
                    return kept
                overwrite(part, kept)
        return None

    def _leave_step_0(self, device: torch.device | None = None) -> None:
        if self.step == 0:
            if device and not self._sink:
                self._sink = self._open_sink(device)
            self._end_step(complete=True)

    def _end_step(self, complete: bool) -> None:
        if self._sink:
            end = StepEnd(self.step, complete, self._loss, time.perf_counter() - self._began)
            self._begin_step(self.step + 1)
            if self.provenance and complete:
                self.provenance.end_step(end.step)
            self._stop_if(self._sink.end_step(end))

    def _begin_step(self, step: int) -> None:
        self.step, self._ordinal, self._began = step, 0, time.perf_counter()
        self._occurrences: Counter[tuple[Phase, str]] = Counter()
        self._loss = None
        self._has_computed = False
