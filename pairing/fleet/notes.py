"""Operators' notes on devices. They lie beside the run folders, one on each line of a file, and change no standing."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic import Field, ValidationError

from pairing.errors import UsageError, file_errors
from pairing.record import Record

NOTES_FILE = "pairing-notes.jsonl"
_LONGEST_TEXT, _LARGEST_FILE, _LATEST_TIME = 1000, 64 << 20, 1e11


class Note(Record):
    time: float = Field(ge=0, le=_LATEST_TIME)
    device: str
    """Its name in the history."""
    text: str


def add_note(folder: Path, device: str, text: str) -> None:
    if not 0 < len(text := text.strip()) <= _LONGEST_TEXT:
        raise UsageError(f"--note takes a text of 1 to {_LONGEST_TEXT:,} characters")
    note = Note(time=time.time(), device=device, text=text.encode(errors="replace").decode())
    with file_errors(str(path := folder / NOTES_FILE)), path.open("ab") as file:
        file.write(f"\n{note.model_dump_json()}\n".encode())  # An editor may have left the last line open.


def read_notes(paths: Iterable[Path], on_damage: Callable[[str], object]) -> list[Note]:
    """The oldest first, and each once."""
    notes = {note: None for path in paths for note in _read(path, on_damage)}
    return sorted(notes, key=lambda note: note.time)


def _read(path: Path, on_damage: Callable[[str], object]) -> Iterator[Note]:
    try:
        with file_errors(str(path)):
            if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
                raise UsageError(f"{path}: it is no file of at most {_LARGEST_FILE >> 20} MiB")
            lines = path.read_text("utf-8-sig").split("\n")
    except UsageError as error:
        on_damage(str(error))
        return
    for number, line in enumerate(lines, start=1):
        try:
            yield from [Note.model_validate_json(line)] if line.strip() else ()
        except ValidationError:
            on_damage(f"{path}: line {number} is no note")
