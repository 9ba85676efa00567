"""Loaded by every Python process of a watched command, because its folder leads PYTHONPATH.

It loads the `pairing` that started the command, whatever is installed here, and then the user's own
`sitecustomize`. It must parse on older Pythons, to be able to say that one is too old.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, folders: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    watch_file = os.environ.get("PAIRING_WATCH")
    if watch_file:
        if sys.version_info[:2] >= (3, 11):  # noqa: UP036
            _load("pairing", [os.path.normpath(os.path.join(here, "..", "..", ".."))])
            importlib.import_module("pairing.bootstrap").start()
        else:
            with open(os.path.join(os.path.dirname(watch_file), "too-old"), "w") as note:
                note.write(sys.executable)
    _load("sitecustomize", sys.path)


_boot()
