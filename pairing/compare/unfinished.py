"""A trace that is still being recorded, or whose recording was killed: one file that every rank appends to.

Its first line is the manifest. Each other has a stream's name, a CRC-32 of all that stream's lines so far, and its
next line. So the file is readable at every moment, whichever process is killed.
"""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pairing.compare.streams import END_OF_PASS, LONGEST_LINE, Ending, StreamId, encode_line
from pairing.config.job import MAX_RANKS

_LINE = re.compile(rb"(\d{1,9})-(\d{1,9})\.jsonl ([0-9a-f]{8}) (.*)\n?")


@dataclass
class _Unpacked:
    path: Path
    checksum: int = 0
    size: int = 0
    is_torn: bool = False
    has_ended: bool = False
    after_step: list[int] = field(default_factory=list)
    """Its size after each step from the first on,"""
    after_pass: list[int] = field(default_factory=list)
    """and after each backward pass that no optimizer was there for."""

    def add(self, checksum: int, line: bytes) -> None:
        if self.is_torn:
            raise ValueError("a line is damaged, missing or doubled")
        self.checksum = zlib.crc32(line, self.checksum)
        if self.checksum != checksum:  # That is a kill's work only if no line follows.
            self.is_torn = True
        elif line == END_OF_PASS:
            self.after_pass.append(self.size)
        else:
            with self.path.open("ab") as file:
                self.size += file.write(line + b"\n")
            self.has_ended = line.startswith(b'{"ending"')
            if line.startswith(b'{"step_end"') and (end := json.loads(line)["step_end"])["complete"] and end["step"]:
                self.after_step.append(self.size)

    @property
    def finished(self) -> list[int]:
        return self.after_step or self.after_pass

    def cut_after(self, count: int) -> None:
        with self.path.open("r+b") as file:
            file.truncate(file.seek(self.finished[count - 1]))
            file.write(encode_line({"ending": asdict(Ending(final_digest=None))}) + b"\n")


def unpack_finished_steps(file: BinaryIO, folder: Path) -> int:
    """Writes the streams as if the run had been stopped after the last step that all ranks finished, and gives that.

    With no optimizer, those are backward passes. `file` stands after the manifest.
    """
    streams: dict[StreamId, _Unpacked] = {}
    for identity, checksum, line in _lines(file):
        if identity not in streams:
            streams[identity] = _Unpacked(folder / f"{identity.process}-{identity.rank}.jsonl")
        streams[identity].add(checksum, line)
    # A shell wrapper may run several processes in turn. The last one that got anywhere is the one to cut.
    last = max((identity.process for identity, each in streams.items() if each.finished), default=0)
    count = min((len(each.finished) for identity, each in streams.items() if identity.process == last), default=0)
    for identity, each in streams.items():
        if identity.process == last and count:
            each.cut_after(count)
        elif identity.process > last or not each.has_ended:
            each.path.unlink(missing_ok=True)
    return count


def _lines(file: BinaryIO) -> Iterator[tuple[StreamId, int, bytes]]:
    num_unnamed = 0
    for line in iter(partial(file.readline, 2 * LONGEST_LINE), b""):
        if found := _LINE.fullmatch(line):
            yield StreamId(int(found[1]), int(found[2])), int(found[3], 16), found[4]
        elif (num_unnamed := num_unnamed + 1) > MAX_RANKS:  # A kill can tear one line of each rank.
            raise ValueError("these are not a trace's lines")
