"""The start of a watched process: waits for it to import torch, and only then attaches."""

import sys
from functools import partial

from pairing.script.hooks.file_access import watch_files
from pairing.script.hooks.imports import AfterImport, import_our_xxhash
from pairing.script.hooks.signals import Signals
from pairing.script.hooks.threads import watch_threads
from pairing.script.launch.instruments import LaunchOptions, Pin
from pairing.script.launch.observations import Observations, Turn
from pairing.script.lines.line_log import LineLog
from pairing.script.pins.clock import watch_the_clock
from pairing.script.pins.draws import DrawLog
from pairing.script.pins.leftovers import Leftovers
from pairing.script.pins.seeds import pin_before_torch


def start() -> None:
    options = LaunchOptions.from_environment()
    observations = Observations(options.scratch.folder)
    pin_before_torch(options)
    leftovers = Leftovers(options, observations)
    watch_files(options, observations)
    if not (options.connects or options.is_a_diff):
        watch_threads(observations)
    lines, draw_log = LineLog(options.scratch.folder) if options.logs_lines else None, None
    if lines or Pin.CLOCK in options.pins:
        watch_the_clock(lines, options.pins.stopped_clocks if Pin.CLOCK in options.pins else ())
    if options.logs_draws:
        draw_log = DrawLog(observations, lines, map(Turn._make, options.pins.held_turns))
    (signals := Signals()).listen()
    AfterImport("torch", lambda _: _attach(options, leftovers, signals, draw_log)).__enter__()


def _attach(options: LaunchOptions, leftovers: Leftovers, signals: Signals, draw_log: DrawLog | None) -> None:
    try:
        import_our_xxhash()
        from pairing.script.hooks.attach import attach_to_process

        attach = partial(attach_to_process, options, leftovers, signals, draw_log)
        # A pair takes the worker's libraries, which checking a script must do without.
        if options.is_a_diff:
            from pairing.diff.diff_source import DiffSource

            attach(make_source=DiffSource)
        elif options.connects:
            from pairing.pair.worker.script_rank import join_the_pair

            attach(join=join_the_pair)
        else:
            attach()
    except ImportError as error:
        package = "sdc-pairing, as on this worker" if options.connects else "xxhash"
        options.scratch.refuse(
            f"the command's Python lacks {error.name}; with `{sys.executable} -m pip`, install {package}"
        )
