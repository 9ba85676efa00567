"""The start of a watched process: waits for it to import torch, and only then attaches."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder

from pairing.attach.clock import watch_the_clock
from pairing.attach.draws import DrawLog
from pairing.attach.files import watch_files
from pairing.attach.imports import AfterImport
from pairing.attach.leftovers import Leftovers
from pairing.attach.observations import Observations
from pairing.attach.options import XXHASH_VARIABLE, AttachOptions, Pin
from pairing.attach.pins import pin_before_torch
from pairing.attach.signals import Signals


def start() -> None:
    options = AttachOptions.from_environment()
    observations = Observations(options.folder)
    pin_before_torch(options)
    leftovers = Leftovers(options, observations)
    watch_files(options, observations)
    if options.logs_draws or Pin.CLOCK in options.pins:
        watch_the_clock(observations, is_stopped=Pin.CLOCK in options.pins)
    draw_log = DrawLog(observations) if options.logs_draws else None
    (signals := Signals()).listen()
    AfterImport("torch", lambda _: _attach(options, leftovers, signals, draw_log)).__enter__()


def _attach(options: AttachOptions, leftovers: Leftovers, signals: Signals, draw_log: DrawLog | None) -> None:
    try:
        _import_our_xxhash()
        from pairing.attach.process import attach_to_process

        if options.connects:  # That takes the worker's libraries, which checking a script must do without.
            from pairing.worker.script_rank import join_the_pair
        attach_to_process(options, leftovers, signals, draw_log, join_the_pair if options.connects else None)
    except ImportError as error:
        package = "sdc-pairing, as on this worker" if options.connects else "xxhash"
        options.refuse(f"the command's Python lacks {error.name}; with `{sys.executable} -m pip`, install {package}")


def _import_our_xxhash() -> None:
    """Imports Pairing's own copy, if the script's environment has none. That works under the same Python version."""
    if not importlib.util.find_spec("xxhash"):
        spec = PathFinder.find_spec("xxhash", [os.environ[XXHASH_VARIABLE]])
        if spec and spec.loader:
            sys.modules["xxhash"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
