"""Loaded by every Python process of a command that Pairing runs, because its folder leads PYTHONPATH.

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
    options_file, is_watched = os.environ.get("PAIRING_LAUNCH"), "PAIRING_WATCH" in os.environ
    if (options_file or is_watched) and sys.version_info[:2] >= (3, 11):
        _load("pairing", [os.path.normpath(os.path.join(here, "..", "..", ".."))])
        importlib.import_module("pairing.bootstrap" if options_file else "pairing.watch.job.entry").start()
    elif options_file:
        with open(os.path.join(os.path.dirname(options_file), "too-old"), "w") as note:
            note.write(sys.executable)
    _load("sitecustomize", sys.path)


_boot()
