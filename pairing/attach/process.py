"""Attaches to a whole process of a user's command, through its forks and to its end, or to one call of a function."""

import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.utils.deterministic

from pairing.attach.calls import Entered
from pairing.attach.draws import DrawLog
from pairing.attach.hooks import hooked
from pairing.attach.leftovers import Leftovers
from pairing.attach.operator_trace import OperatorTrace
from pairing.attach.options import AttachOptions, Pin
from pairing.attach.pins import pin_generator
from pairing.attach.provenance import ProvenanceLog
from pairing.attach.signals import Signals
from pairing.attach.sink import Join, Sink, rank_and_world
from pairing.attach.source import Source
from pairing.compare.generators import TORCH
from pairing.compare.operators import allocates
from pairing.compare.streams import OPEN_SUFFIX
from pairing.hardware.gpus import gpu_module
from pairing.probe.digest import Digests
from pairing.probe.dispatch import OperatorMode, draws

_SIBLING_SECONDS = 20


def leave_process(options: AttachOptions) -> NoReturn:
    """Ends the script before it can save or upload anything, once no other rank can still need this one."""

    def others_run() -> bool:
        return any(Path(options.folder).glob(f"*{OPEN_SUFFIX}"))

    deadline, is_distributed = time.monotonic() + _SIBLING_SECONDS, rank_and_world()[1] > 1
    while is_distributed and others_run() and time.monotonic() < deadline:
        time.sleep(0.02)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    # A child of multiprocessing with no process group may have siblings that have not yet begun.
    if not others_run() and (is_distributed or not multiprocessing.parent_process()):
        options.stop_file.touch()
        time.sleep(_SIBLING_SECONDS)
    os._exit(0)


def attach_to_process(
    options: AttachOptions, leftovers: Leftovers, signals: Signals, draw_log: DrawLog | None, join: Join | None
) -> None:
    """Hooks torch for the rest of this process's life. A forked child gets a source of its own."""

    def open_sink(
        options: AttachOptions, device: torch.device, digests: Digests, provenance: ProvenanceLog | None
    ) -> Sink:
        def close(source: Source = sources[-1]) -> None:
            if not (options.keep_block_of or source.is_closed):
                threading._shutdown()  # type: ignore[attr-defined]  # A thread may still be saving.
            error = getattr(sys, "last_value", None)  # A wrapper script may hide the exit status.
            signal = signals.that_stopped_it(has_planned_end=bool(options.stop_after or options.has_limit))
            source.close(f"{type(error).__name__}: {error}" if error else "", signal)

        # Unlike atexit, this also runs in a forked multiprocessing child.
        multiprocessing.util.Finalize(None, close, exitpriority=100)
        return Sink(options, device, digests, provenance, trace, join)

    def start_afresh() -> None:
        for inherited in sources:
            inherited.abandon()
        sources.append(Source(options, partial(leave_process, options), open_sink))
        sources[-1].leftovers = leftovers.read

    sources: list[Source] = []
    start_afresh()
    os.register_at_fork(after_in_child=start_afresh)
    signals.current_step = lambda: sources[-1].step
    pin_torch(options)
    # Collecting the stack would unhook, and that fails once Python is shutting down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(stack := ExitStack()))
    stack.enter_context(hooked(lambda: sources[-1]))
    trace = stack.enter_context(OperatorTrace(options, rank_and_world()[0])) if options.trace_to else None

    def place() -> tuple[int, int] | None:
        return None if trace and trace.target else (rank_and_world()[0], sources[-1].step)

    if draw_log:
        draw_log.place = place
        stack.enter_context(_TorchDraws(draw_log))


class _Stop(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


def _stop() -> NoReturn:
    raise _Stop


def attach_to_call(function: Callable[[], object], options: AttachOptions) -> None:
    """Whatever tensors the function returns are probed too, at the site `return`."""
    with ExitStack() as stack, suppress(_Stop):
        trace = OperatorTrace(options, rank_and_world()[0]) if options.trace_to else None
        source = Source(options, _stop, partial(Sink, trace=trace))
        stack.callback(source.close)
        stack.enter_context(hooked(lambda: source))
        stack.enter_context(trace or nullcontext())
        source.leave_module(Entered("return"), function())


class _TorchDraws(OperatorMode):
    def __init__(self, log: DrawLog) -> None:
        super().__init__()
        self._log = log

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if draws(operator, args, kwargs) and not _is_private(kwargs.get("generator")):
            self._log.note(TORCH, torch.initial_seed)
        return operator(*args, **kwargs)


def _is_private(generator: torch.Generator | None) -> bool:
    defaults = torch.default_generator, *gpu_module().default_generators
    return generator is not None and all(generator._cdata != each._cdata for each in defaults)  # type: ignore[attr-defined, union-attr]


class _ZeroNewMemory(OperatorMode):
    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        return result.zero_() if allocates(str(operator)) else result


def pin_torch(options: AttachOptions) -> None:
    """The pins that need torch, and `--deterministic`."""
    if options.deterministic or Pin.OPERATOR in options.pins:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # If it may only warn, attention does so, and keeps its nondeterministic backward pass.
        torch.use_deterministic_algorithms(True, warn_only=options.pins_leniently and not options.deterministic)
        torch.backends.cudnn.benchmark = False
        ignore = vars(torch._C)["_set_cudnn_benchmark"] = lambda _enabled: None  # The script may turn it on later.
        vars(type(torch.backends.cudnn))["benchmark"].setter = ignore
        # That would also fill new memory, which is a cause of its own.
        torch.utils.deterministic.fill_uninitialized_memory = options.deterministic  # type: ignore[attr-defined]
    pin_generator(options, Pin.TORCH, torch.initial_seed(), torch.manual_seed, torch.manual_seed)
    if Pin.THREADS in options.pins:
        torch.set_num_threads(1)
        vars(torch)["set_num_threads"] = lambda _count: None
    if Pin.MEMORY in options.pins:
        _ZeroNewMemory().__enter__()
