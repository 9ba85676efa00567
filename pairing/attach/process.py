"""Watches a whole process of a user's command, through its forks and to its end."""

import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import torch

from pairing.attach.hooks import hooked
from pairing.attach.leftovers import Leftovers
from pairing.attach.recording import Recorder, rank_and_world, zoom_for
from pairing.attach.signals import Signals
from pairing.attach.source import Sink, Source
from pairing.attach.torch_pins import pin_torch
from pairing.job.watch import Watch
from pairing.results.streams import OPEN_SUFFIX

_SIBLING_SECONDS = 20


def leave_process(watch: Watch) -> NoReturn:
    """Ends the script before it can save or upload anything, once no other rank can still need this one."""

    def others_run() -> bool:
        return any(Path(watch.folder).glob(f"*{OPEN_SUFFIX}"))

    deadline, is_distributed = time.monotonic() + _SIBLING_SECONDS, rank_and_world()[1] > 1
    while is_distributed and others_run() and time.monotonic() < deadline:
        time.sleep(0.02)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    # A child of multiprocessing with no process group may have siblings that have not yet begun.
    if not others_run() and (is_distributed or not multiprocessing.parent_process()):
        watch.stop_file.touch()
        time.sleep(_SIBLING_SECONDS)
    os._exit(0)


def watch_process(
    watch: Watch, signals: Signals, open_sink: Callable[[Source, torch.device], Sink], stack: ExitStack
) -> None:
    """Hooks torch for the rest of this process's life. A forked child gets a source of its own."""

    def open_and_close_at_exit(source: Source, device: torch.device) -> Sink:
        def close() -> None:
            error = getattr(sys, "last_value", None)  # A wrapper script may hide the exit status.
            signal = signals.that_stopped_it(has_planned_end=bool(watch.stop_after or watch.has_limit))
            source.close(f"{type(error).__name__}: {error}" if error else "", signal)

        # Unlike atexit, this also runs in a forked multiprocessing child.
        multiprocessing.util.Finalize(None, close, exitpriority=100)
        return open_sink(source, device)

    def start_afresh() -> None:
        sources[0].is_closed = True
        sources[0] = Source(open_and_close_at_exit, is_paired=watch.paired)

    sources = [Source(open_and_close_at_exit, is_paired=watch.paired)]
    signals.current_step = lambda: sources[0].step
    os.register_at_fork(after_in_child=start_afresh)
    pin_torch(watch)
    stack.enter_context(hooked(lambda: sources[0]))
    vars(torch)["_pairing_hooks"] = stack  # Collecting the stack would unhook.


def attach_to_process(watch: Watch, leftovers: Leftovers, signals: Signals) -> None:
    def open_sink(source: Source, device: torch.device) -> Sink:
        recorder = Recorder(watch, source, device, zoom, lambda: leave_process(watch))
        recorder.leftovers = leftovers.read
        return recorder

    stack = ExitStack()
    watch_process(watch, signals, open_sink, stack)
    zoom = zoom_for(watch, stack)
