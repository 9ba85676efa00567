"""Watches the files that a script reads, writes and lists, and can hide from a rerun what an earlier launch wrote."""

import errno
import linecache
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import Any

from pairing.attach.callers import line_that_asked
from pairing.attach.observations import Observations, Seen
from pairing.attach.options import AttachOptions

_MOST_NAMED = 20
_MOST_REMEMBERED = 100_000
_NOT_STATE = re.compile(r"^/(proc|sys|dev)/|/(__pycache__|torchinductor_[^/]*|\.triton|torch_extensions|\.nv)/")
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "NUMBA_CACHE_DIR")
_Path = (str, bytes, os.PathLike)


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


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _is_state(name: str) -> bool:
    """A compiler's cache changes no result."""
    caches = tuple(_absolute(folder) + os.sep for folder in filter(None, map(os.environ.get, _COMPILER_CACHES)))
    return not (_NOT_STATE.search(name) or name.startswith(caches))


def watch_files(options: AttachOptions, observations: Observations) -> None:
    """Those that the script's own code writes or lists."""
    run_dir = str(options.run_dir)

    def on_open(path: object, _mode: object, flags: int) -> None:
        if not (flags & os.O_ACCMODE and isinstance(path, _Path) and _is_state(name := _absolute(path))):
            return
        if (name.startswith(run_dir) or not name.startswith(os.path.dirname(options.folder))) and (
            line := line_that_asked()
        ):
            start = os.path.getsize(name) if flags & os.O_APPEND and os.path.exists(name) else 0
            observations.note(Seen.WROTE, name, start, line)

    def on_rename(source: Any, target: Any, *_: object) -> None:
        if line_that_asked():
            observations.note(Seen.RENAMED, _absolute(source), _absolute(target))

    def on_listing(_path: object) -> None:
        if line := line_that_asked():
            file, _, number = line.rpartition(":")
            if "sorted(" not in linecache.getline(file, int(number)):
                observations.note(Seen.LISTED, line)

    handlers: dict[str, Any] = {
        "open": on_open,
        "os.rename": on_rename,
        "os.listdir": on_listing,
        "os.scandir": on_listing,
    }
    sys.addaudithook(lambda event, arguments: event in handlers and handlers[event](*arguments))


class Leftovers:
    """Notices a launch reading what an earlier one wrote, and can hide such files from it."""

    def __init__(self, options: AttachOptions, observations: Observations, hide: bool) -> None:
        self._opened: dict[str, None] = {}
        self._judges_late, self._observations = options.paired, observations
        self._hide, self._stat = hide, os.stat
        self._scratch = os.path.dirname(options.folder)
        if options.earlier_launches:
            self._since, self._until = options.earlier_launches
            sys.addaudithook(self._audit)
            if hide:
                self._hide_from_listings()

    def read(self) -> list[str]:
        """In a paired run, the files that it read and that a rerun would find changed."""
        return list(filter(self._is_leftover, self._opened) if self._judges_late else self._opened)[:_MOST_NAMED]

    def _is_leftover(self, path: object) -> bool:
        if not isinstance(path, _Path) or (name := _absolute(path)).startswith(self._scratch) or not _is_state(name):
            return False
        try:
            status = self._stat(name)
        except (OSError, ValueError):
            return False
        return stat.S_ISREG(status.st_mode) and self._since <= status.st_mtime < self._until

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or arguments[2] & os.O_ACCMODE != os.O_RDONLY or isinstance(arguments[0], int):
            return
        name = _absolute(arguments[0])
        if self._hide and self._is_leftover(name):
            self._refuse(name)
        if os.path.exists(name) if self._judges_late else self._is_leftover(name):
            if len(self._opened) < _MOST_REMEMBERED:
                self._opened[name] = None
            if not self._judges_late and (line := line_that_asked()):
                self._observations.note(Seen.READ_LEFTOVER, name, line)

    def _refuse(self, path: Any) -> None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def _is_hidden(self, path: Any) -> bool:
        """A leftover, or a folder of nothing else, such as `checkpoint-500`."""
        try:
            with self._scandir(path) as entries:
                inside = [entry.path for _, entry in zip(range(1000), entries, strict=False)]
        except OSError:
            return self._is_leftover(path)
        return bool(inside) and all(map(self._is_leftover, inside))

    def _hide_from_listings(self) -> None:
        """Nothing on disk is touched: the files are the user's."""
        listdir, self._scandir = os.listdir, os.scandir

        def hiding_stat(path: Any, **options: Any) -> os.stat_result:
            if options.get("dir_fd") is None and self._is_leftover(path):
                self._refuse(path)
            return self._stat(path, **options)

        def hiding_listdir(path: Any = ".") -> list[Any]:
            names = listdir(path)
            return names if isinstance(path, int) else [n for n in names if not self._is_hidden(os.path.join(path, n))]

        def hiding_scandir(path: Any = ".") -> "Listing":
            with self._scandir(path) as entries:
                return Listing([each for each in entries if isinstance(path, int) or not self._is_hidden(each.path)])

        vars(os).update(stat=hiding_stat, listdir=hiding_listdir, scandir=hiding_scandir)
