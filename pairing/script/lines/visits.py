"""A visit is one execution of one of the script's own statements. Each process appends its visits to a file."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

MAIN_THREAD = "MainThread"
RETURNED = "what it returns"
"""Stands among the variables for the value that a statement returns or yields."""


class Did(StrEnum):
    """What else a visit did."""

    PROBED = "probed"
    """The rank, the step and the ordinal."""
    DREW = "drew"
    """A global generator, and its state before the visit first drew from it."""
    SEEDED = "seeded"
    """A global generator, and its new state."""
    SAVED_STATE = "saved state"
    """A global generator, and the state that it asked for."""
    SEEDED_BY_SYSTEM = "seeded by system"
    """It made a private generator with no seed."""
    READ_THE_CLOCK = "read the clock"
    """The line that did."""
    BRANCHED = "branched"
    LISTED = "listed"
    READ_A_FILE = "read a file"
    WAITED = "waited"
    """For another thread or process."""
    SENT = "sent"


class Kind(StrEnum):
    """Begins the fingerprint of a value."""

    DATA = "d"
    SET = "s"
    GENERATOR = "g"
    MODULE = "m"
    OPTIMIZER = "o"
    OPAQUE = "x"
    """A library's object, whose state cannot be seen."""


class Read(NamedTuple):
    fingerprint: str
    changed_in: list[int]
    """The latest visits that changed the value, or a part of it, in place."""

    @property
    def kind(self) -> Kind:
        return Kind(self.fingerprint[0])


@dataclass(eq=False)
class Visit:
    process: int
    number: int
    thread: str
    step: int
    line: str
    caller: int | None
    """The visit that is waiting for this one's function, perhaps through a library."""
    previous: int | None
    """In the same call of its function."""
    calls: list[str]
    reads: dict[str, Read]
    writes: dict[str, str] = field(default_factory=dict)
    """The fingerprints of the variables that it changed."""
    did: list[list[Any]] = field(default_factory=list)
    repetition: int = 0
    """How often its thread had visited that line before, in that step."""
    ended: int = 0
    """Its place in its process's order, in which a call ends before the statement that made it."""

    def noted(self, what: Did) -> list[tuple[Any, ...]]:
        return [tuple(values) for kind, *values in self.did if kind == what]


@dataclass
class Process:
    visits: dict[int, Visit] = field(default_factory=dict)
    forked_from: int | None = None
    """A forked child numbers its visits on from its parent's."""
    library_seeds: list[tuple[int, str, str]] = field(default_factory=list)
    """Those that no visit made: the number of the latest visit, the generator and its new state."""


def visits_file(folder: str, process: int) -> Path:
    return Path(folder, f"visits-{process}.log")


def read_visits(folder: Path) -> dict[int, Process]:
    processes = {}
    for path in sorted(folder.glob("visits-*.log")):
        process = processes[pid := int(path.stem.partition("-")[2])] = Process()
        counts: Counter[tuple[str, int, str]] = Counter()
        for place, (kind, number, *rest) in enumerate(_entries(path)):
            if kind == "begin":
                thread, step, line, caller, previous, calls, reads = rest
                reads = {name: Read(*each) for name, each in reads.items()}
                visit = Visit(pid, number, thread, step, line, caller, previous, calls, reads)
                process.visits[number], visit.repetition = visit, counts[thread, step, line]
                counts[thread, step, line] += 1
            elif kind == "forked":
                process.forked_from = number
            elif kind == "library seed":
                process.library_seeds.append((number, *rest))
            elif number in process.visits and kind == "end":
                process.visits[number].writes, process.visits[number].ended = rest[0], place
            elif number in process.visits:
                process.visits[number].did.append([kind, *rest])
    return processes


def _entries(path: Path) -> Iterator[list[Any]]:
    """The last may be cut off, since a rerun is killed once it has come far enough."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))
