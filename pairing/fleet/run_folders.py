"""Finds the run folders under some paths, through links too, and tells when one has lost events."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pairing.errors import UsageError
from pairing.fleet.notes import NOTES_FILE
from pairing.store.state import RunState

_DEEPEST = 100
_START_OF_A_RESULT = re.compile(rb'\{\s*"format": \d+,\s*"verdict": "?([\w-]+)')


def run_folders(
    paths: Iterable[Path], on_damage: Callable[[str], object], on_notes: Callable[[Path], object]
) -> Iterator[Path]:
    """Each once, however many links lead to it. A sweep speaks for its own pairings."""
    seen: set[tuple[int, int]] = set()

    def under(folder: Path, depth: int) -> Iterator[Path]:
        try:
            status = folder.stat()
            if (identity := (status.st_dev, status.st_ino)) in seen:
                return
            seen.add(identity)
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in listing}
        except OSError as error:
            on_damage(f"{folder}: {error.strerror}")
            return
        is_a_run = "events.jsonl" in entries or (
            "result.json" in entries and ("logs" in entries or stored_verdict(folder) is not None)
        )
        if NOTES_FILE in entries:
            on_notes(folder / NOTES_FILE)
        if is_a_run:
            yield folder
        for name in sorted(name for name, entry in entries.items() if _may_be_a_folder(entry)):
            if depth == _DEEPEST:
                on_damage(f"{folder / name}: it is over {_DEEPEST} folders deep")
            elif not (is_a_run and name in ("pairings", "events.jsonl")):
                yield from under(folder / name, depth + 1)

    for path in paths:
        if path.name == NOTES_FILE:  # As `runs/*` has it.
            on_notes(path)
        elif path.is_dir():
            yield from under(path, 0)
        else:
            raise UsageError(f"{path} is not a folder")


def _may_be_a_folder(entry: "os.DirEntry[str]") -> bool:
    """A link that leads nowhere may have led to one, on a disk that is not mounted."""
    return os.path.isdir(entry) or not os.path.exists(entry) if entry.is_symlink() else entry.is_dir()


def stored_verdict(folder: Path) -> str | None:
    """From the start of `result.json`, if that is Pairing's."""
    try:
        if not (path := folder / "result.json").is_file():
            return None
        with path.open("rb") as file:
            found = _START_OF_A_RESULT.match(file.read(256))
    except OSError:
        return None
    return found[1].decode() if found else None


def check_whole(folder: Path, state: RunState, verdict: str | None) -> None:
    """A run that has lost events must not stand in a device's record with a milder verdict."""
    if state.training.last_step and not any(state.handshake.ranks.values()):
        raise UsageError("events are missing: it has steps, but no rank joined")
    if not state.ended and (stored := stored_verdict(folder)) not in (None, "null", verdict):
        raise UsageError(f"events are missing: its result.json says {stored}, but the events stop before its end")
