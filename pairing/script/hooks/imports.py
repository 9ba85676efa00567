"""Waits for a script to import a module, so that watching imports nothing that the script does not."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from pairing.script.launch.instruments import XXHASH_VARIABLE


class AfterImport:
    """An import hook that finds nothing itself, and calls back when one module has run."""

    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name, self._callback = name, callback
        self._is_finding = False

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)
        if module := sys.modules.get(self._name):  # A .pth file runs before this, and may have imported it.
            self._callback(module)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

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
                self._callback(module)

            spec.loader.exec_module = run_then_call_back  # type: ignore[method-assign]
        return spec


def import_our_xxhash() -> None:
    """Imports Pairing's own copy, if the script's environment has none. That works under the same Python version."""
    if not importlib.util.find_spec("xxhash"):
        spec = PathFinder.find_spec("xxhash", [os.environ[XXHASH_VARIABLE]])
        if spec and spec.loader:
            sys.modules["xxhash"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
