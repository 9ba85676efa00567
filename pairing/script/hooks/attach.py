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
from typing import NoReturn

import torch
import torch.utils.deterministic

from pairing.compare.streams import OPEN_SUFFIX
from pairing.probe.digest import Digests
from pairing.script.hooks.signals import Signals
from pairing.script.hooks.torch_hooks import hooked
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.pins.draws import DrawLog
from pairing.script.pins.leftovers import Leftovers
from pairing.script.pins.torch_pins import logging_draws, pin_torch
from pairing.script.probes.call_sampler import CallSampler
from pairing.script.probes.module_calls import Entered
from pairing.script.probes.operator_trace import OperatorTrace
from pairing.script.probes.probe_visits import ProbeVisits
from pairing.script.probes.sink import Join, Sink, rank_and_world
from pairing.script.probes.source import Source

_SIBLING_SECONDS = 20


def leave_process(options: LaunchOptions) -> NoReturn:
    """Ends the script before it can save or upload anything, once no other rank can still need this one."""

    def others_run() -> bool:
        return any(options.scratch.path.glob(f"*{OPEN_SUFFIX}"))

    deadline, is_distributed = time.monotonic() + _SIBLING_SECONDS, rank_and_world()[1] > 1
    while is_distributed and others_run() and time.monotonic() < deadline:
        time.sleep(0.02)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    # A child of multiprocessing with no process group may have siblings that have not yet begun.
    if not others_run() and (is_distributed or not multiprocessing.parent_process()):
        options.scratch.stop_file.touch()
        time.sleep(_SIBLING_SECONDS)
    os._exit(0)


def attach_to_process(
    options: LaunchOptions,
    leftovers: Leftovers,
    signals: Signals,
    draw_log: DrawLog | None,
    make_source: Callable[[LaunchOptions, Callable[[], NoReturn], Callable[..., Sink]], Source] = Source,
    join: Join | None = None,
) -> None:
    """Hooks torch for the rest of this process's life. A forked child gets a source of its own."""

    def open_sink(
        options: LaunchOptions,
        device: torch.device,
        digests: Digests,
        provenance: CallSampler | None,
        join: Join | None = join,
    ) -> Sink:
        def close(source: Source = sources[-1]) -> None:
            if not (options.tracing.keep_block_of or source.is_closed):
                threading._shutdown()  # type: ignore[attr-defined]  # A thread may still be saving.
            error = getattr(sys, "last_value", None)  # A wrapper script may hide the exit status.
            signal = signals.that_stopped_it(
                has_planned_end=bool(options.limit.step or options.limit.is_the_coordinators)
            )
            source.close(f"{type(error).__name__}: {error}" if error else "", signal)

        # Unlike atexit, this also runs in a forked multiprocessing child.
        multiprocessing.util.Finalize(None, close, exitpriority=100)
        return Sink(options, device, digests, provenance, trace, join)

    def start_afresh() -> None:
        for inherited in sources:
            inherited.abandon()
        sources.append(make_source(options, partial(leave_process, options), open_sink))
        sources[-1].emitter.subscribe(leftovers, *([ProbeVisits(lines, sources[-1].clock, options)] if lines else []))

    sources: list[Source] = []
    lines = draw_log.lines if draw_log else None
    start_afresh()
    os.register_at_fork(after_in_child=start_afresh)
    signals.follow(lambda: sources[-1].clock.step)
    pin_torch(options)
    # Collecting the stack would unhook, and that fails once Python is shutting down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(stack := ExitStack()))
    stack.enter_context(hooked(lambda: sources[-1], options.probing.without))
    trace = stack.enter_context(OperatorTrace(options, rank_and_world()[0], lines)) if options.tracing.targets else None

    def place() -> tuple[int, int] | None:
        return None if trace and trace.target else (rank_and_world()[0], sources[-1].clock.step)

    if draw_log:
        draw_log.follow(place)
        stack.enter_context(logging_draws(draw_log))


class _Stop(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


def _stop() -> NoReturn:
    raise _Stop


def attach_to_call(function: Callable[[], object], options: LaunchOptions) -> None:
    """Whatever tensors the function returns are probed too, at the site `return`."""
    with ExitStack() as stack, suppress(_Stop):
        trace = OperatorTrace(options, rank_and_world()[0]) if options.tracing.targets else None
        source = Source(options, _stop, partial(Sink, trace=trace))
        stack.callback(source.close)
        stack.enter_context(hooked(lambda: source))
        stack.enter_context(trace or nullcontext())
        source.leave_module(Entered("return"), function())
