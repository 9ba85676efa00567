"""Holds one source of nondeterminism still, in a rerun: a generator, the order of listings, or files that an earlier
launch wrote. The runs under test are never pinned.
"""

import errno
import os
import random
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from pairing.attach.options import AttachOptions, Pin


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


def pin_before_torch(pins: Collection[str]) -> None:
    if Pin.PYTHON in pins:
        random.seed(0)
    if Pin.NUMPY in pins:
        with suppress(ImportError):
            import numpy

            numpy.random.seed(0)
    if Pin.DATA in pins:
        _sort_listings()
        _seed_private_generators()


def _sort_listings() -> None:
    listdir, scandir = os.listdir, os.scandir

    def sorted_scandir(path: Any = ".") -> Listing:
        with scandir(path) as entries:
            return Listing(sorted(entries, key=lambda entry: entry.name))

    vars(os).update(listdir=lambda path=".": sorted(listdir(path)), scandir=sorted_scandir)


def _seed_private_generators() -> None:
    """The global generators exist by now, so they stay as they were."""
    seeds, seed = count(1), random.Random.seed

    def counted_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, next(seeds) if a is None else a, version)

    random.Random.seed = counted_seed  # type: ignore[method-assign]
    with suppress(ImportError):
        import numpy.random.bit_generator

        vars(numpy.random.bit_generator)["randbits"] = lambda _bits: next(seeds)


_MOST_NAMED = 20
_MOST_REMEMBERED = 100_000
_NOT_STATE = ("/proc/", "/sys/", "/dev/")


class Leftovers:
    """Notices a launch reading what an earlier one wrote, and can hide such files from it."""

    def __init__(self, options: AttachOptions, hide: bool) -> None:
        self._opened: dict[str, None] = {}
        self._judges_late = options.paired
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
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        name = os.path.abspath(os.fsdecode(path))
        if name.startswith((self._scratch, *_NOT_STATE)) or "__pycache__" in name:
            return False
        try:
            status = self._stat(name)
        except (OSError, ValueError):
            return False
        return stat.S_ISREG(status.st_mode) and self._since <= status.st_mtime < self._until

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or arguments[2] & os.O_ACCMODE != os.O_RDONLY or isinstance(arguments[0], int):
            return
        name = os.path.abspath(os.fsdecode(arguments[0]))
        if os.path.exists(name) if self._judges_late else self._is_leftover(name):
            if self._hide:
                self._refuse(name)
            if len(self._opened) < _MOST_REMEMBERED:
                self._opened[name] = None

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
