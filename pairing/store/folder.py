"""The run folder: append-only events, the result, samples of wrong values, and logs."""

import fcntl
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from pydantic import ValidationError
from safetensors.numpy import load, save

from pairing.compare.mismatch import Mismatch
from pairing.errors import UsageError, file_errors
from pairing.files import atomic_write
from pairing.record import Event
from pairing.store.events import FORMAT, Ended, Resumed, Started, Step, parse_event
from pairing.store.state import RunState

RESULT_FILE, REPORT_FILE = "result.json", "report.html"
MAX_SAMPLES = 32
_LONGEST_EVENT = 32 << 20
# These are large and rarely change, so a step leaves out those that equal the previous step's.
_CARRIED = frozenset({"compared", "mismatched"})


def check_unused(path: Path | None) -> None:
    with file_errors(f"--out {path}"):
        if path and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(f"--out {path} already exists and is never overwritten; name a new folder")


def fresh_path() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


class _Order:
    """A run starts once, completes each step once, and after its end can only resume."""

    def __init__(self) -> None:
        self._latest: Event | None = None
        self._step = -1

    def admits(self, event: Event) -> bool:
        latest, self._latest = self._latest, event
        if latest and (isinstance(event, Started) or (isinstance(latest, Ended) and not isinstance(event, Resumed))):
            return False
        if isinstance(event, Step) and event.complete:
            before, self._step = self._step, event.step
            return event.step > before
        return True


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.events_file = path / "events.jsonl"
        self.trace_file = path / "vote.trace"
        self.logs = path / "logs"
        self._previous: Step | None = None
        self._num_samples = 0

    @classmethod
    def create(cls, path: Path | None) -> "RunFolder":
        check_unused(path)
        folder = cls(path or fresh_path())
        with file_errors(f"--out {folder.path}"):
            folder.logs.mkdir(parents=True)  # Of two runs that race for one folder, this stops the second.
        return folder

    def reopen(self) -> None:
        """Makes a stopped run's folder ready for more events."""
        with self.events_file.open("r+b") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        for name in (RESULT_FILE, REPORT_FILE):
            (self.path / name).unlink(missing_ok=True)
        self._num_samples = len(list(self.path.glob("samples/*")))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Marks the run as alive, with a lock that goes with the process however that dies."""
        with self.events_file.open("ab") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def is_in_use(self) -> bool:
        if not self.events_file.is_file():  # Opening a FIFO would wait for ever.
            return False
        try:
            with self.events_file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def append(self, event: Event) -> None:
        unchanged = set()
        if isinstance(event, Step):
            if self._previous:
                unchanged = {name for name in _CARRIED if getattr(event, name) == getattr(self._previous, name)}
            self._previous = event
        with self.events_file.open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json(exclude=unchanged, exclude_none=True) + "\n")

    def events(self) -> Iterator[Event]:
        """The stored events, less a last line that a kill or a full disk cut short."""
        return iter(self.follow().__next__, None)

    def follow(self) -> Iterator[Event | None]:
        """It never ends, and gives None whenever no further event is stored yet."""
        if not self.events_file.is_file():
            raise UsageError(f"{self.path} is not a run folder: it has no events.jsonl, or that is no plain file")
        previous: Step | None = None
        order = _Order()
        with file_errors(str(self.events_file)), self.events_file.open("rb") as file:
            for number in count(1):
                while not (line := file.readline(_LONGEST_EVENT)).endswith(b"\n"):
                    if len(line) == _LONGEST_EVENT:
                        raise UsageError(f"{self.events_file}, line {number} is over {_LONGEST_EVENT >> 20} MiB long")
                    file.seek(-len(line), os.SEEK_CUR)
                    yield None
                try:
                    event = parse_event(line)
                except ValidationError as error:
                    raise UsageError(
                        f"{self.events_file}, line {number} is damaged, or from a newer Pairing"
                    ) from error
                if isinstance(event, Started) and event.format > FORMAT:
                    raise UsageError(f"{self.path} has format {event.format}; upgrade Pairing to open it")
                if not order.admits(event):
                    raise UsageError(
                        f"{self.events_file}, line {number} repeats earlier events, as when a file is doubled or "
                        "two are joined; restore the original"
                    )
                if isinstance(event, Step):
                    if previous:
                        for name in _CARRIED - event.model_fields_set:
                            vars(event)[name] = getattr(previous, name)  # Nothing else has seen this event yet.
                    previous = event
                yield event

    def write(self, name: str, content: bytes) -> None:
        """Writes a whole file or none of it."""
        target = self.path / name
        target.parent.mkdir(exist_ok=True)
        with atomic_write(target) as unfinished:
            unfinished.write_bytes(content)

    def add_sample(self, mismatch: Mismatch, sample: bytes) -> None:
        if self._num_samples < MAX_SAMPLES:
            self._num_samples += 1
            name = f"samples/step{mismatch.step}-probe{mismatch.ordinal}-rank{mismatch.rank}.safetensors"
            self.write(name, save(load(sample), metadata={"mismatch": mismatch.model_dump_json()}))


Watcher = Callable[[Event], None]


class Journal:
    """A run in progress: each event goes to the run folder, to the state, and to whoever is watching."""

    def __init__(
        self, folder: RunFolder, start: Started | RunState, write_outputs: Callable[[RunState, RunFolder], None]
    ) -> None:
        """Begins a new run, or resumes the one whose state was read from the folder."""
        self.folder, self._write_outputs = folder, write_outputs
        self.state = RunState(start) if isinstance(start, Started) else start
        self.watchers: list[Watcher] = []
        self._alive = ExitStack()
        with file_errors(f"--out {folder.path}"):
            self._alive.enter_context(folder.in_use())
            if isinstance(start, RunState):
                folder.reopen()
                start.apply(resumed := Resumed())
            folder.append(start if isinstance(start, Started) else resumed)

    def record(self, event: Event, sample: bytes = b"") -> None:
        if self.state.ended:
            return
        try:
            self.folder.append(event)
            if sample and isinstance(event, Mismatch):
                self.folder.add_sample(event, sample)
        except OSError as error:
            # What was found still counts, but a run without a record must not pass.
            if not isinstance(event, Ended):
                self._announce(event)
            event = self._unwritten(error)
        self._announce(event)
        if isinstance(event, Ended):
            self._write_result()
            self._alive.close()

    def _announce(self, event: Event) -> None:
        self.state.apply(event)
        for watcher in self.watchers:
            watcher(event)

    def _write_result(self) -> None:
        try:
            self._write_outputs(self.state, self.folder)
        except OSError as error:
            self.state.apply(self._unwritten(error))

    def _unwritten(self, error: OSError) -> Ended:
        return Ended(cut_short=f"cannot write to {self.folder.path} ({error.strerror})", is_unwritten=True)
