"""The start of a watched process: waits for it to import torch, and only then attaches."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from pairing.attach.leftovers import Leftovers
from pairing.attach.options import XXHASH_VARIABLE, AttachOptions, Pin
from pairing.attach.pins import pin_before_torch
from pairing.attach.signals import Signals
from pairing.errors import USAGE_EXIT_CODE


class _AfterImport:
    """An import hook that finds nothing itself, and calls back when one module has run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback
        self._is_finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_then_call_back(module: ModuleType) -> None:
                run(module)
                self._callback()

            spec.loader.exec_module = run_then_call_back  # type: ignore[method-assign]
        return spec


def start() -> None:
    options = AttachOptions.from_environment()
    leftovers = Leftovers(options, hide=Pin.LEFTOVER in options.pins)
    pin_before_torch(options.pins)
    (signals := Signals()).listen()
    sys.meta_path.insert(0, _AfterImport("torch", lambda: _attach(options, leftovers, signals)))


def _attach(options: AttachOptions, leftovers: Leftovers, signals: Signals) -> None:
    # By name, since pairing a script takes the worker's link, which checking one must do without.
    entry = "pairing.worker.script_rank" if options.paired else "pairing.attach.process"
    try:
        _import_our_xxhash()
        importlib.import_module(entry).attach_to_process(options, leftovers, signals)
    except ImportError as error:
        package = "sdc-pairing, as on this worker" if options.paired else "xxhash"
        refuse(options, f"the command's Python lacks {error.name}; with `{sys.executable} -m pip`, install {package}")


def _import_our_xxhash() -> None:
    """Lends Pairing's own copy to an environment without one. That works under the same Python version."""
    if not importlib.util.find_spec("xxhash"):
        spec = PathFinder.find_spec("xxhash", [os.environ[XXHASH_VARIABLE]])
        if spec and spec.loader:
            sys.modules["xxhash"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)


def refuse(options: AttachOptions, problem: str) -> NoReturn:
    Path(options.problem_file).write_text(problem)
    os._exit(USAGE_EXIT_CODE)
