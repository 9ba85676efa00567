"""Notices a launch reading what an earlier one wrote, and can hide such files from it. The files stay as they are."""

import errno
import os
import stat
import sys
import zlib
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from pairing.compare.streams import Ending
from pairing.probe.callers import line_that_asked
from pairing.script.hooks.downloads import Downloads, watch_downloads
from pairing.script.hooks.file_access import PATH_TYPES, Listing, absolute, is_state
from pairing.script.hooks.imports import AfterImport
from pairing.script.launch.instruments import LaunchOptions, Pin
from pairing.script.launch.observations import Observations, Seen, read_observations
from pairing.script.probes.observer import Observer

NATIVE_WRITE = "pairing.write"
"""An audit event for a file that native code is about to write."""
_OPENS_A_DATABASE = "sqlite3.connect"
_MOST_NAMED = 20
_MOST_REMEMBERED = 100_000
_MOST_LOOKED_AT = 1000


class Leftovers(Observer):
    """A leftover is a file that changed between the start of the first launch and that of this one, and no download."""

    def __init__(self, options: LaunchOptions, observations: Observations) -> None:
        self._opened: dict[str, None] = {}
        self._judges_late, self._observations = options.joins_a_pair, observations
        self._hides, self._scratch = Pin.LEFTOVER in options.pins, os.path.dirname(options.scratch.folder)
        self._folder, self._stat, self._scandir = options.scratch.folder, os.stat, os.scandir
        if not options.scratch.earlier_launches:
            _watch_the_first_launch(options.scratch.launched, Observations(self._scratch))
            return
        (self._since, self._until), first = options.scratch.earlier_launches, Path(self._scratch)
        self._downloads = Downloads(first)
        self._rewritten = {path for (path,) in read_observations(first, Seen.REWROTE)}
        self._made = {path for (path,) in read_observations(first, Seen.MADE_FOLDER)}
        sys.addaudithook(self._audit)
        if self._hides:
            self._hide()
        elif not options.joins_a_pair:
            _replace_in_os(stat=self._noting_stat)

    def amend(self, ending: Ending) -> Ending:
        """In a paired run, they are the files that it read and that a rerun would find changed."""
        read = filter(self._is_leftover, self._opened) if self._judges_late else self._opened
        return replace(ending, leftovers=list(read)[:_MOST_NAMED])

    def _status_if_changed(self, path: object) -> os.stat_result | None:
        if not isinstance(path, PATH_TYPES) or (name := absolute(path)).startswith(self._scratch) or not is_state(name):
            return None
        try:
            status = self._stat(name)
        except (OSError, ValueError):
            return None
        return status if self._since <= status.st_mtime < self._until else None

    def _is_leftover(self, path: object) -> bool:
        status = self._status_if_changed(path)
        return bool(status and stat.S_ISREG(status.st_mode)) and absolute(path) not in self._downloads

    def _is_hidden(self, path: Any) -> bool:
        """What the first launch found there is an input, even if it then wrote it again."""
        if self._is_leftover(path):
            return absolute(path) not in self._rewritten
        is_new_folder = isinstance(path, PATH_TYPES) and absolute(path) in self._made and self._status_if_changed(path)
        return bool(is_new_folder) and all(map(self._is_hidden, self._inside(path)))

    def _is_unlisted(self, path: Any) -> bool:
        """Also any folder of nothing else, such as `checkpoint-500`."""
        return self._is_hidden(path) or (bool(inside := self._inside(path)) and all(map(self._is_hidden, inside)))

    def _inside(self, path: Any) -> list[Any]:
        try:
            with self._scandir(path) as entries:
                return [entry.path for entry in islice(entries, _MOST_LOOKED_AT)]
        except OSError:
            return []

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == _OPENS_A_DATABASE or (event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY)
        if not is_read or isinstance(arguments[0], int):
            return
        name = absolute(arguments[0])
        if self._hides and self._is_hidden(name):
            _refuse(name)
        if os.path.exists(name) if self._judges_late else self._is_leftover(name):
            if len(self._opened) < _MOST_REMEMBERED:
                self._opened[name] = None
            if not self._judges_late and (line := line_that_asked()):
                self._observations.note(Seen.READ_LEFTOVER, name, line)

    def _noting_stat(self, path: Any, **options: Any) -> os.stat_result:
        status = self._stat(path, **options)
        if self._since <= status.st_mtime < self._until and self._is_leftover(path) and (line := line_that_asked()):
            self._observations.note(Seen.FOUND_LEFTOVER, absolute(path), line)
        return status

    def _hide(self) -> None:
        listdir, mkdir = os.listdir, os.mkdir

        def hiding_stat(path: Any, **options: Any) -> os.stat_result:
            if options.get("dir_fd") is None and self._is_hidden(path):
                _refuse(path)
            return self._stat(path, **options)

        def hiding_mkdir(path: Any, *args: Any, **options: Any) -> None:
            if options.get("dir_fd") is not None or not self._is_hidden(path):
                return mkdir(path, *args, **options)
            for folder in self._made.intersection(map(str, (here := Path(absolute(path)), *here.parents))):
                os.utime(folder)  # That makes it this launch's, for every process.
            return None

        def hiding_listdir(path: Any = ".") -> list[Any]:
            names = listdir(path)
            return (
                names if isinstance(path, int) else [n for n in names if not self._is_unlisted(os.path.join(path, n))]
            )

        def hiding_scandir(path: Any = ".") -> Listing:
            with self._scandir(path) as entries:
                return Listing([each for each in entries if isinstance(path, int) or not self._is_unlisted(each.path)])

        _replace_in_os(stat=hiding_stat, mkdir=hiding_mkdir, listdir=hiding_listdir, scandir=hiding_scandir)
        AfterImport("sqlite3", self._hide_databases).__enter__()

    def _hide_databases(self, sqlite3: ModuleType) -> None:
        """One is read and written in place, so this launch gets a new one instead."""
        connect = sqlite3.connect

        def connect_afresh(database: Any, *args: Any, **options: Any) -> Any:
            if self._is_hidden(database):
                database = os.path.join(self._folder, f"{zlib.crc32(os.fsencode(absolute(database)))}.sqlite")
            return connect(database, *args, **options)

        vars(sqlite3)["connect"] = sqlite3.dbapi2.connect = connect_afresh


def _watch_the_first_launch(launched: float, notes: Observations) -> None:
    """For what the later ones must know of its files."""
    read: set[str] = set()

    def on_write(path: Any) -> None:
        if isinstance(path, PATH_TYPES) and (name := absolute(path)) in read and _is_from_before(name, launched):
            notes.note(Seen.REWROTE, name)

    def on_open(path: Any, _mode: object, flags: int) -> None:
        access = flags & os.O_ACCMODE
        if access != os.O_WRONLY and isinstance(path, PATH_TYPES) and len(read) < _MOST_REMEMBERED:
            read.add(absolute(path))
        if access != os.O_RDONLY:
            on_write(path)

    def on_mkdir(path: Any, *_: object) -> None:
        if is_state(f"{(name := absolute(path))}/") and not os.path.exists(name):
            notes.note(Seen.MADE_FOLDER, name)

    handlers: dict[str, Callable[..., None]] = {
        "open": on_open,
        "os.rename": lambda _source, target, *_: on_write(target),
        "os.mkdir": on_mkdir,
        _OPENS_A_DATABASE: lambda path: on_open(path, None, os.O_RDWR),
        NATIVE_WRITE: on_write,
    }
    sys.addaudithook(lambda event, arguments: event in handlers and handlers[event](*arguments))
    watch_downloads(notes)


def _is_from_before(path: str, launched: float) -> bool:
    return os.path.exists(path) and os.path.getmtime(path) < launched


def _refuse(path: Any) -> NoReturn:
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _replace_in_os(**functions: Callable[..., Any]) -> None:
    """shutil looks a function up in these sets, to learn which arguments it takes."""
    for name, function in functions.items():
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if getattr(os, name) in supported:
                supported.add(function)
    vars(os).update(functions)
