"""The start of a watched process: waits for it to import torch, and only then attaches."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from pairing.attach.options import XXHASH_VARIABLE, AttachOptions, Pin
from pairing.attach.pins import Leftovers, pin_before_torch
from pairing.attach.signals import Signals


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
    if "torch" in sys.modules:  # A .pth file runs before this, and may have imported it.
        _attach(options, leftovers, signals)
    else:
        sys.meta_path.insert(0, _AfterImport("torch", lambda: _attach(options, leftovers, signals)))


def _attach(options: AttachOptions, leftovers: Leftovers, signals: Signals) -> None:
    try:
        _import_our_xxhash()
        from pairing.attach.process import attach_to_process

        if options.connects:  # That takes the worker's libraries, which checking a script must do without.
            from pairing.worker.script_rank import join_the_pair
        attach_to_process(options, leftovers, signals, join_the_pair if options.connects else None)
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
