"""Attaches to a whole process of a user's command, through its forks and to its end, or to one call of a function."""

import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import torch

from pairing.attach.hooks import hooked
from pairing.attach.leftovers import Leftovers
from pairing.attach.options import AttachOptions
from pairing.attach.signals import Signals
from pairing.attach.sink import Recorder, rank_and_world, zoom_for
from pairing.attach.source import Sink, Source
from pairing.attach.torch_pins import pin_torch
from pairing.compare.streams import OPEN_SUFFIX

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


def watch_process(
    options: AttachOptions, signals: Signals, open_sink: Callable[[Source, torch.device], Sink], stack: ExitStack
) -> None:
    """Hooks torch for the rest of this process's life. A forked child gets a source of its own."""

    def open_and_close_at_exit(source: Source, device: torch.device) -> Sink:
        def close() -> None:
            error = getattr(sys, "last_value", None)  # A wrapper script may hide the exit status.
            signal = signals.that_stopped_it(has_planned_end=bool(options.stop_after or options.has_limit))
            source.close(f"{type(error).__name__}: {error}" if error else "", signal)

        # Unlike atexit, this also runs in a forked multiprocessing child.
        multiprocessing.util.Finalize(None, close, exitpriority=100)
        return open_sink(source, device)

    def start_afresh() -> None:
        sources[0].is_closed = True
        sources[0] = Source(open_and_close_at_exit, is_paired=options.paired)

    sources = [Source(open_and_close_at_exit, is_paired=options.paired)]
    signals.current_step = lambda: sources[0].step
    os.register_at_fork(after_in_child=start_afresh)
    pin_torch(options)
    stack.enter_context(hooked(lambda: sources[0]))
    vars(torch)["_pairing_hooks"] = stack  # Collecting the stack would unhook.


def attach_to_process(options: AttachOptions, leftovers: Leftovers, signals: Signals) -> None:
    def open_sink(source: Source, device: torch.device) -> Sink:
        recorder = Recorder(options, source, device, zoom, lambda: leave_process(options))
        recorder.leftovers = leftovers.read
        return recorder

    stack = ExitStack()
    watch_process(options, signals, open_sink, stack)
    zoom = zoom_for(options, stack)


class _Stop(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


def _stop() -> NoReturn:
    raise _Stop


def watch_call(function: Callable[[], object], options: AttachOptions) -> None:
    """Whatever tensors the function returns are probed too, at the site `return`."""
    with ExitStack() as stack, suppress(_Stop):
        source = Source(lambda source, device: Recorder(options, source, device, zoom, _stop))
        stack.callback(source.close)
        stack.enter_context(hooked(lambda: source))
        zoom = zoom_for(options, stack)
        source.leave_module("return", 0, function())
