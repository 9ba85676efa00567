"""What any process of a launch, a DataLoader's worker too, does besides computing. They all append to one file."""

import json
import os
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

FILE = "observed.log"
_MOST_NOTED = 20_000


class Seen(StrEnum):
    WROTE = "wrote"
    """The file, where in it the writing began, and the line."""
    RENAMED = "renamed"
    READ_LEFTOVER = "read leftover"
    FOUND_LEFTOVER = "found leftover"
    """It only asked whether the file is there. Native code may then have read it."""
    REWROTE = "rewrote"
    """A file from before the launch, which it had read."""
    MADE_FOLDER = "made folder"
    RECEIVED = "received"
    """The length and a checksum of how an HTTP response's body began."""
    FETCHED_WITH = "fetched with"
    """The command line of a program such as curl."""
    LISTED = "listed"
    SEEDED_BY_SYSTEM = "seeded by system"
    """The line that made a private generator with no seed."""
    FIRST_DREW = "first drew"
    """A global generator, and a checksum of its state as a process first drew from it."""
    DREW = "drew"
    """The generator, the line, the rank, the step, and how often that line has drawn in it."""
    RAN_A_THREAD = "ran a thread"
    """The script's own code ran in one, or started one."""
    TOOK_A_TURN = "took a turn"
    """A `Turn`."""
    HELD_BACK = "held back"
    """A `Hold`, and its `Turn`."""


class Turn(NamedTuple):
    """One thread drew from a global generator, and the next draw was another thread's."""

    rank: int
    generator: str
    thread: str
    number: int
    """Among that thread's draws."""
    line: str
    next_thread: str
    next_line: str


class Hold(StrEnum):
    """What came of holding a draw back."""

    OVERTAKEN = "overtaken"
    AWAITED = "awaited"
    """The other thread waited, so something orders the two."""
    IGNORED = "ignored"
    """The other thread neither drew nor waited."""


class Observations:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, FILE)
        self._noted: set[tuple[object, ...]] = set()

    def note(self, kind: Seen, *values: object) -> None:
        if (entry := (kind, *values)) in self._noted or len(self._noted) >= _MOST_NOTED:
            return
        self._noted.add(entry)
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.write(descriptor, json.dumps(entry).encode() + b"\n")
        os.close(descriptor)


def read_observations(folder: Path, *kinds: Seen) -> list[tuple[Any, ...]]:
    """In order, and each once. With several kinds, each entry begins with its own."""
    lines = (folder / FILE).read_text().splitlines() if (folder / FILE).exists() else []
    entries = (tuple(json.loads(line)) for line in dict.fromkeys(lines) if line.endswith("]"))
    return [entry[len(kinds) == 1 :] for entry in entries if entry[0] in kinds]
