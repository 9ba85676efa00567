"""One process's probes as JSON Lines: the inside of a trace. It needs only the standard library.

The first line describes the process, and the last how it ended. Each line between holds a run of probes,
or closes a step. A run leaves out its keys if they repeat the run before. A script's stream also has lines for its
state, for what it saves, for a new header once it computes on a further accelerator and, while it has no optimizer,
for each backward pass.
"""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from pairing.compare.recorded_state import Item, Moment, State
from pairing.probe.keys import CallKind, Context, Phase, Probe, ProbeKey

_OF_WEIGHTS = frozenset({Phase.INIT, Phase.UPDATE})
_LONGEST_RUN = 4096
LONGEST_LINE = 16 << 20
OPEN_SUFFIX = ".open"
TRACE_LINK = "trace"
"""In a folder of streams, a link to the unfinished trace that each line is to be appended to as well."""
END_OF_PASS = b'{"pass_end":true}'
"""Only in an unfinished trace: a script with no optimizer has finished a backward pass."""
TRACE_FORMAT = 3
"""Format 2 is never unfinished, and has no saved arrays. Format 1 also has fewer probes and no state. It does not say
which calls had no gradients, and its checksum of a shape also covers the key.
"""
SCRIPT = "script"
"""The entry of a watched process's environment that holds a digest of its main file."""
MODULE = "module "
"""Begins the names, among its software, of the modules that are not installed packages."""
COPY, GRAPH = " (copy)", "compiled graph "
"""The end of the site of a parameter that is updated by hand, and the start of a compiled graph's."""
COMPILED = "code under torch.compile was compared from outside only: its inputs, outputs and gradients"
INNER_INPUTS = "the tensors passed between modules"

Folder = Path | zipfile.Path


class Extra(StrEnum):
    """Probes that a stored stream may lack. A run that is compared with it leaves them out too."""

    COMPILED_FUNCTIONS = "compiled functions"
    COPIES = "copies"
    FUSED_GRADIENTS = "fused gradients"
    INPUT_GRADIENTS = "input gradients"
    PASSES = "passes"
    """A script with no optimizer was not stopped after a number of backward passes."""


class StreamId(NamedTuple):
    process: int
    """A shell wrapper may run several processes, one after another, as the same rank."""
    rank: int


class Save(NamedTuple):
    file: str
    source: str | None
    step: int | None
    """None if another thread made it."""
    digests: dict[str, int]


@dataclass(frozen=True)
class StepEnd:
    step: int
    complete: bool
    loss: float | None = None
    seconds: float = 0


@dataclass(frozen=True)
class Ending:
    final_digest: int | None = 0
    """None if the stream was cut back to its last finished step."""
    error: str = ""
    """An exception that nothing caught."""
    notes: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    unrepeated_block: list[Any] = field(default_factory=list)
    """The step, ordinal and site at which a checkpointed block was first recomputed differently."""
    signal: str = ""
    """One that asked the process to stop, if it then ended before its planned last step."""
    has_optimizer: bool = False
    not_finite: str = ""
    """If no step had finite gradients: the first tensor that was not finite."""


class StreamWriter:
    def __init__(self, folder: Path, rank: int, header: dict[str, Any]) -> None:
        for process in count():
            self.id, self._path = StreamId(process, rank), folder / f"{process}-{rank}.jsonl"
            try:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
                break
            except FileExistsError:
                continue
        self._path.with_suffix(OPEN_SUFFIX).touch()
        self.weights: dict[str, int] = {}
        """The digest of each parameter as it was last probed."""
        self._run: list[Probe] = []
        self._keys: list[object] = []
        self._trace = os.open(link, os.O_WRONLY | os.O_APPEND) if (link := folder / TRACE_LINK).exists() else None
        self._checksum = 0
        self._write(header | {"format": TRACE_FORMAT})

    def add(self, probes: list[Probe]) -> None:
        self.weights.update(
            {x.key.site: x.digest for x in probes if x.key.phase in _OF_WEIGHTS and not x.key.occurrence}
        )
        self._run += probes
        while len(self._run) >= _LONGEST_RUN:
            self._run, rest = self._run[:_LONGEST_RUN], self._run[_LONGEST_RUN:]
            self.flush()
            self._run = rest

    def replace_header(self, header: dict[str, Any]) -> None:
        self._write({"header": header})

    def add_state(self, step: int, moment: Moment, changed: State) -> None:
        self._write({"state": [step, moment, [[*key, value] for key, value in changed.items()]]})

    def add_save(self, save: Save) -> None:
        self._write({"saved": save})

    def add_pass(self, loss: float | None) -> None:
        self._write({"pass": loss})

    def end_pass(self) -> None:
        if self._trace is not None:
            self.flush()
            self._append_to_trace(self._trace, END_OF_PASS)

    def end_step(self, end: StepEnd) -> None:
        self.flush()
        self._write({"step_end": asdict(end)})

    def close(self, ending: Ending) -> None:
        self.flush()
        self._write({"ending": asdict(ending)})
        os.close(self._descriptor)
        if self._trace is not None:
            os.close(self._trace)
        self._path.with_suffix(OPEN_SUFFIX).unlink()

    def flush(self) -> None:
        run, self._run = self._run, []
        if not run:
            return
        line: dict[str, object] = {"step": run[0].key.step, "ordinal": run[0].ordinal}
        keys: list[object] = [
            (
                key.micro_batch,
                key.phase,
                key.site,
                key.occurrence,
                elements,
                signature,
                context.call,
                context.is_received,
            )
            for key, _, elements, signature, _, context in run
        ]
        if keys != self._keys:
            line["keys"] = self._keys = keys
        line["digests"] = [
            f"{each.digest:x} {inputs:x}" if (inputs := each.context.inputs) else f"{each.digest:x}" for each in run
        ]
        self._write(line)

    def _write(self, line: object) -> None:
        # Unbuffered, so that a forked child has nothing of ours to write a second time.
        data = (text := encode_line(line)) + b"\n"
        while data:
            data = data[os.write(self._descriptor, data) :]
        if self._trace is not None:
            self._append_to_trace(self._trace, text)

    def _append_to_trace(self, descriptor: int, text: bytes) -> None:
        """In one write, since all ranks share the file. The line break comes first, to end a line that a kill tore."""
        self._checksum = zlib.crc32(text, self._checksum)
        with suppress(OSError):  # A full disk must not fail the job. Packing the trace will report it.
            os.write(descriptor, b"\n%s %08x %s" % (self._path.name.encode(), self._checksum, text))


def encode_line(line: object) -> bytes:
    return json.dumps(line, separators=(",", ":")).encode()


class Stream:
    """A stored stream. `ending` is None if its process was cut off."""

    def __init__(self, path: Folder, rank: int) -> None:
        self._path, self._rank = path, rank
        lines = whole_lines(path)
        self.header: dict[str, Any] = json.loads(next(lines, b"{}"))
        self.knows_calls = self.header.get("format", 1) > 1
        self.lacks = [] if self.knows_calls else list(Extra)
        last = b"{}"
        for last in lines:
            if last.startswith(b'{"header"'):
                self.header |= json.loads(last)["header"]
        ending = json.loads(last).get("ending")
        self.ending = Ending(**ending) if ending else None

    def __iter__(self) -> Iterator[Probe]:
        keys: Sequence[Any] = []
        for line in map(json.loads, whole_lines(self._path)):
            if "digests" in line:
                keys = line.get("keys", keys)
                for offset, (fields, digests) in enumerate(zip(keys, line["digests"], strict=True)):
                    fields = fields if self.knows_calls else [*fields[:5], 0, CallKind.TRAINING, False]
                    micro_batch, phase, site, occurrence, elements, signature, call, is_received = fields
                    key = ProbeKey(line["step"], micro_batch, Phase(phase), site, occurrence, self._rank)
                    digest, *inputs = (int(each, 16) for each in digests.split())
                    context = Context(CallKind(call), is_received, *inputs)
                    yield Probe(key, line["ordinal"] + offset, elements, signature, digest, context)

    @property
    def is_compiled(self) -> bool:
        return bool(self.ending and COMPILED in self.ending.notes)

    def step_ends(self) -> Iterator[StepEnd]:
        return (StepEnd(**each) for each in self._entries("step_end"))

    def last_finished_step(self) -> int:
        return max((end.step for end in self.step_ends() if end.complete), default=0)

    def saves(self) -> Iterator[Save]:
        return map(Save._make, self._entries("saved"))

    def pass_losses(self) -> Iterator[float | None]:
        return self._entries("pass")

    def state_changes(self) -> Iterator[tuple[int, Moment, State]]:
        for step, moment, changed in self._entries("state"):
            yield step, Moment(moment), {(Item(item), name): value for item, name, value in changed}

    def state_at(self, step: float = math.inf, moment: Moment = Moment.END) -> State:
        so_far = takewhile(lambda entry: entry[:2] <= (step, moment), self.state_changes())
        return {key: value for *_, changed in so_far for key, value in changed.items()}

    def _entries(self, kind: str) -> Iterator[Any]:
        start = f'{{"{kind}"'.encode()
        return (json.loads(line)[kind] for line in whole_lines(self._path) if line.startswith(start))


def whole_lines(path: Folder) -> Iterator[bytes]:
    with path.open("rb") as file:
        while (line := file.readline(LONGEST_LINE)).endswith(b"\n"):
            yield line


def read_streams(folder: Folder) -> dict[StreamId, Stream]:
    found = {}
    for path in folder.iterdir():
        if path.name.endswith(".jsonl"):
            identity = StreamId(*map(int, path.name.removesuffix(".jsonl").split("-")))
            if (stream := Stream(path, identity.rank)).header:
                found[identity] = stream
    return dict(sorted(found.items()))
