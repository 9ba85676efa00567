"""Turns what happens in a user's training loop into a stream of probes."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from pairing.attach.names import Names
from pairing.attach.provenance import ProvenanceLog
from pairing.attach.tensors import digest_in, overwrite, plain_parts, tensors_in, unobserved
from pairing.compare.streams import Ending, StepEnd
from pairing.probe.keys import Phase, ProbeKey


class Sink(Protocol):
    """Where the probes go: a file, or the peer. To stop the script early, it does not return."""

    rank: int

    def __call__(self, key: ProbeKey, tensor: Tensor, inputs: int, /) -> Tensor: ...

    def end_compute(self, step: int, loss: float | None) -> None: ...

    def end_step(self, end: StepEnd) -> None: ...

    def close(self, ending: Ending) -> None: ...


def _is_computed(tensor: Tensor) -> bool:
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # Raised for a view that was made, and then written to, without gradients.
        return False


class Source:
    """A step is one optimizer step. The sink is opened at the first probe, when the rank is known."""

    def __init__(self, open_sink: Callable[["Source", torch.device], Sink], *, is_paired: bool = False) -> None:
        self.names = Names()
        self.provenance = ProvenanceLog() if is_paired else None
        self.notes: dict[str, None] = {}
        self.is_closed = self.has_failed = False
        self.calls = threading.local()
        self._open_sink = open_sink
        self._sink: Sink | None = None
        self._lock = threading.RLock()
        self._handles: list[RemovableHandle] = []
        self._unrepeated_block: list[object] = []
        self._loss: float | None = None
        self._has_computed = False
        self._begin_step(0)

    @property
    def site(self) -> str | None:
        """The module that this thread is inside."""
        return getattr(self.calls, "site", None)

    @property
    def module(self) -> nn.Module | None:
        return getattr(self.calls, "module", None)

    def enter_module(self, module: nn.Module, arguments: object) -> tuple[str, int]:
        """Returns the module's site, and a digest of its inputs."""
        with self._lock, unobserved():
            if self.names.of(module) is None:
                for parameter in self.names.adopt(module):
                    self._start_watching(parameter)
            site = self.names.of(module) or ""
            inputs = list(tensors_in(arguments))
            if self.site is None and torch._C._current_graph_task_id() < 0:  # Not a recomputation.
                for tensor in inputs:
                    if not _is_computed(tensor):  # Otherwise it is no input to the job, but computed by it.
                        self._probe(Phase.INPUT, site, tensor)
            digest = digest_in(inputs)
            if self.provenance:
                self.provenance.enter_module(module, site, arguments, digest, is_outermost=self.site is None)
            return site, digest

    def leave_module(self, site: str, inputs: int, outputs: object) -> None:
        with self._lock, unobserved():
            for tensor in tensors_in(outputs):
                self._probe(Phase.FORWARD, site, tensor, inputs)
                if _is_computed(tensor):
                    # A hook on a tensor adds no node to the graph, so gradients add up as they would have.
                    tensor.register_hook(self._gradient_hook(Phase.BACKWARD, site))

    def on_backward(self, roots: object) -> None:
        with self._lock, unobserved():
            for tensor in tensors_in(roots):
                if tensor.numel() == 1 and torch._C._current_graph_task_id() < 0:
                    self._probe(Phase.FORWARD, "loss", tensor)
                    self._loss = (self._loss or 0.0) + sum(float(part.sum()) for part in plain_parts(tensor))

    def before_update(self, optimizer: Optimizer) -> None:
        with self._lock, unobserved():
            for name, parameter in self._parameters(optimizer):
                if parameter.grad is not None:
                    self._probe(Phase.REDUCED, name, parameter.grad)
            self._leave_step_0()
            if self.provenance:
                self.provenance.before_update(optimizer)
            if self._sink and not self._has_computed:  # L-BFGS computes several times in a step.
                self._has_computed = True
                self._sink.end_compute(self.step, self._loss)

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._has_computed:  # It never called its closure.
            self.before_update(optimizer)
        with self._lock, unobserved():
            for name, parameter in self._parameters(optimizer):
                for tensor in tensors_in([parameter, list(optimizer.state.get(parameter, {}).values())]):
                    self._probe(Phase.UPDATE, name, tensor)
            for name, buffer in self.names.buffers_beside([each for _, each in self._parameters(optimizer)]).items():
                self._probe(Phase.UPDATE, name, buffer)
            self._end_step(complete=True)

    def on_unrepeated_block(self, site: str) -> None:
        self._unrepeated_block = self._unrepeated_block or [self.step, self._occurrences.total(), site]

    def close(self, error: str = "", signal: str = "") -> None:
        with self._lock, unobserved():
            if self.is_closed:
                return
            self.has_failed = bool(error or signal)
            self._leave_step_0()
            if any(phase is Phase.GRADIENT for phase, _ in self._occurrences):
                self.notes["no optimizer stepped after the last backward pass, so later weights were not compared"] = (
                    None
                )
            if self._occurrences:
                self._end_step(complete=False)
            self.is_closed = True
            for handle in self._handles:
                handle.remove()
            if self._sink:
                self._sink.close(Ending(0, error, list(self.notes), [], self._unrepeated_block, signal))

    def _start_watching(self, parameter: Tensor) -> None:
        name = self.names.of(parameter) or ""
        self._probe(Phase.INIT, name, parameter)
        if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
            self._handles.append(parameter.register_hook(self._gradient_hook(Phase.GRADIENT, name)))

    def _gradient_hook(self, phase: Phase, site: str) -> Callable[[Tensor | None], Tensor | None]:
        def hook(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or self.is_closed:
                return None
            with self._lock, unobserved():
                return self._probe(phase, site, gradient, is_shared=True)

        return unserializable_hook(hook)  # type: ignore[no-any-return]

    def _parameters(self, optimizer: Optimizer) -> list[tuple[str, Tensor]]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            if self.names.of(parameter) is None:  # It belongs to no module that has run.
                self.names.add_parameter(parameter, f"parameter#{self.names.num_parameters}")
        return [(self.names.of(parameter) or "", parameter) for parameter in parameters]

    def _probe(
        self, phase: Phase, site: str, tensor: Tensor, inputs: int = 0, *, is_shared: bool = False
    ) -> Tensor | None:
        """Overwrites in place. A gradient may be shared with other nodes, so it is replaced instead."""
        parts = plain_parts(tensor)
        if not parts and phase is not Phase.INIT:
            self.notes["tensors whose values cannot be read, as under vmap, were skipped"] = None
        for part in parts:
            if phase is not Phase.INIT:
                self._leave_step_0(part.device)
            self._sink = self._sink or self._open_sink(self, part.device)
            key = ProbeKey(self.step, 0, phase, site, self._occurrences[phase, site], self._sink.rank)
            self._occurrences[phase, site] += 1
            if self.provenance:
                self.provenance.add_probe(key)
            if (kept := self._sink(key, part, inputs)) is not part:
                if is_shared and type(tensor) is Tensor and (kept.layout, kept.dtype) == (tensor.layout, tensor.dtype):
                    return kept
                overwrite(part, kept)
        return None

    def _leave_step_0(self, device: torch.device | None = None) -> None:
        if self.step == 0:
            if device and not self._sink:
                self._sink = self._open_sink(self, device)
            self._end_step(complete=True)

    def _end_step(self, complete: bool) -> None:
        if self._sink:
            end = StepEnd(self.step, complete, self._loss, time.perf_counter() - self._began)
            self._begin_step(self.step + 1)
            if self.provenance and complete:
                self.provenance.end_step(end.step)
            self._sink.end_step(end)

    def _begin_step(self, step: int) -> None:
        self.step, self._began = step, time.perf_counter()
        self._occurrences: Counter[tuple[Phase, str]] = Counter()
        self._loss = None
        self._has_computed = False
