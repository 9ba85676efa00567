"""Watches the files that a script's own code writes, and the folders that it lists."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from pairing.probe.callers import line_that_asked
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.launch.observations import Observations, Seen

_NOT_STATE = re.compile(r"^/(proc|sys|dev)/|/(__pycache__|torchinductor_[^/]*|\.triton|torch_extensions|\.nv)/")
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "NUMBA_CACHE_DIR")
PATH_TYPES = (str, bytes, os.PathLike)


class Listing:
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: "list[os.DirEntry[Any]]") -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "Iterator[os.DirEntry[Any]]":
        return self

    def __next__(self) -> "os.DirEntry[Any]":
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def is_state(name: str) -> bool:
    """A compiler's cache changes no result."""
    caches = tuple(absolute(folder) + os.sep for folder in filter(None, map(os.environ.get, _COMPILER_CACHES)))
    return not (_NOT_STATE.search(name) or name.startswith(caches))


def watch_files(options: LaunchOptions, observations: Observations) -> None:
    """Those that the script's own code writes or lists."""
    run_dir = str(options.scratch.run_dir)

    def on_open(path: object, _mode: object, flags: int) -> None:
        if not (flags & os.O_ACCMODE and isinstance(path, PATH_TYPES) and is_state(name := absolute(path))):
            return
        if (name.startswith(run_dir) or not name.startswith(os.path.dirname(options.scratch.folder))) and (
            line := line_that_asked()
        ):
            start = os.path.getsize(name) if flags & os.O_APPEND and os.path.exists(name) else 0
            observations.note(Seen.WROTE, name, start, line)

    def on_rename(source: Any, target: Any, *_: object) -> None:
        if line_that_asked():
            observations.note(Seen.RENAMED, absolute(source), absolute(target))

    def on_listing(_path: object) -> None:
        if line := line_that_asked():
            observations.note(Seen.LISTED, line)

    handlers: dict[str, Any] = {
        "open": on_open,
        "os.rename": on_rename,
        "os.listdir": on_listing,
        "os.scandir": on_listing,
    }
    sys.addaudithook(lambda event, arguments: event in handlers and handlers[event](*arguments))
