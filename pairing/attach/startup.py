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
from pairing.attach.pins import pin_before_torch
from pairing.attach.signals import Signals
from pairing.job.errors import USAGE_EXIT_CODE
from pairing.job.watch import BORROW_VARIABLE, Pin, Watch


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
    watch = Watch.from_environment()
    leftovers = Leftovers(watch, hide=Pin.LEFTOVER in watch.pins)
    pin_before_torch(watch.pins)
    (signals := Signals()).listen()
    sys.meta_path.insert(0, _AfterImport("torch", lambda: _attach(watch, leftovers, signals)))


def _attach(watch: Watch, leftovers: Leftovers, signals: Signals) -> None:
    # By name, since pairing a script takes the worker's link, which checking one must do without.
    entry = "pairing.worker.script_rank" if watch.paired else "pairing.attach.process"
    try:
        _borrow_xxhash()
        importlib.import_module(entry).attach_to_process(watch, leftovers, signals)
    except ImportError as error:
        package = "sdc-pairing, as on this worker" if watch.paired else "xxhash"
        refuse(watch, f"the command's Python lacks {error.name}; with `{sys.executable} -m pip`, install {package}")


def _borrow_xxhash() -> None:
    """Lends Pairing's own copy to an environment without one. That works under the same Python version."""
    if not importlib.util.find_spec("xxhash"):
        spec = PathFinder.find_spec("xxhash", [os.environ[BORROW_VARIABLE]])
        if spec and spec.loader:
            sys.modules["xxhash"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)


def refuse(watch: Watch, problem: str) -> NoReturn:
    Path(watch.problem_file).write_text(problem)
    os._exit(USAGE_EXIT_CODE)
