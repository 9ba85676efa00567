"""A trace: one run's streams and how to repeat it. It is a zip file once its recording has ended."""

import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from pydantic import Field

from pairing.compare.streams import TRACE_FORMAT, Stream, StreamId, read_streams, whole_lines
from pairing.compare.unfinished import unpack_finished_steps
from pairing.config.comparison import Comparison
from pairing.config.job import AnyJob, Job
from pairing.config.secrets import without_arguments
from pairing.errors import UsageError, file_errors
from pairing.files import atomic_write
from pairing.record import Record

MAX_TRACE_BYTES = 8 << 30
_MANIFEST = "trace.json"
_MAX_MANIFEST_BYTES = 16 << 20
_START_OF_UNFINISHED = b'{"format":'


class _Version(Record):
    format: int


class Manifest(_Version):
    format: int = TRACE_FORMAT
    job: AnyJob
    command: tuple[str, ...] = ()
    """Stored without its arguments, and for the record only: a command that comes from a file is never run."""
    deterministic: bool = False
    num_streams: int = 0
    files: dict[str, str] = Field(default_factory=dict)
    """The digests of those that the command wrote."""
    compare: tuple[str, ...] = ()
    """Those that must be the same."""
    rounds: tuple[int, ...] = ()
    """In a sweep's trace, whose streams hold no probes: the digest of each round."""
    is_cut_short: bool = False
    """Its job failed or was killed. The job's `max_steps` is then the last step that it finished."""

    def as_json(self, indent: int | None = None) -> str:
        return self.model_copy(update={"command": without_arguments(self.command)}).model_dump_json(indent=indent)


@dataclass(frozen=True)
class Trace:
    manifest: Manifest
    streams: dict[StreamId, Stream]
    path: Path | None = None

    @property
    def lacks(self) -> list[str]:
        return sorted({extra for stream in self.streams.values() for extra in stream.lacks})


def check_traceable(job: Comparison) -> None:
    if isinstance(job, Job) and job.guard:
        raise UsageError("a trace is of a run with no replays; drop --guard")
    if job.duration:
        raise UsageError("a trace needs a fixed length; use --steps in place of --duration")


def check_writable(path: Path, flag: str = "--trace") -> None:
    if path.exists():
        raise UsageError(f"{flag} {path} already exists and is never overwritten; name a new file")
    with file_errors(f"{flag} {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.unlink()


def begin_trace(path: Path, manifest: Manifest) -> None:
    """The ranks append to it from here on."""
    with file_errors(f"--trace {path}"), path.open("x", encoding="utf-8") as file:
        file.write(manifest.as_json())


def write_trace(path: Path, manifest: Manifest, streams: Path) -> None:
    with file_errors(f"--trace {path}"), atomic_write(path) as partial, partial.open("wb") as file:
        _pack(file, manifest, streams)


def is_unfinished(path: Path) -> bool:
    with file_errors(f"--trace {path}"):
        if path.exists() and not path.is_file():
            raise UsageError(f"--trace {path} is not a plain file")
        with path.open("rb") as file:
            return file.read(len(_START_OF_UNFINISHED)) == _START_OF_UNFINISHED


def keep_finished_steps(path: Path) -> int:
    """Packs an unfinished trace, or removes it if no step finished. Gives their number."""
    with _refusing_damage(path), _finished_part(path) as (manifest, streams):
        if manifest.job.max_steps:
            write_trace(path, manifest, streams)
        else:
            path.unlink()
        return manifest.job.max_steps or 0


def open_trace(path: Path, *, of_a_sweep: bool = False) -> Trace:
    with _refusing_damage(path):
        trace = _read(zipfile.ZipFile(_packed_copy(path) if is_unfinished(path) else path), path)
    if bool(trace.manifest.rounds) != of_a_sweep:
        maker = (
            "`pairing record`; a sweep needs one from --save-trace" if of_a_sweep else "a sweep; use `pairing sweep`"
        )
        raise UsageError(f"--trace {path} is from {maker}")
    return trace


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, TypeError, ValueError, RuntimeError) as why:
        raise UsageError(f"--trace {path} is truncated, damaged or not a trace; record it again") from why


def _pack(file: IO[bytes], manifest: Manifest, streams: Path) -> None:
    paths = sorted(each for each in streams.glob("*.jsonl") if each.stat().st_size)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, manifest.model_copy(update={"num_streams": len(paths)}).as_json(indent=2))
        for stream in paths:
            archive.write(stream, stream.name)


@contextmanager
def _finished_part(path: Path) -> Iterator[tuple[Manifest, Path]]:
    with path.open("rb") as file, tempfile.TemporaryDirectory(prefix="pairing-") as folder:
        manifest = _parse_manifest(file.readline(_MAX_MANIFEST_BYTES), path)
        job = manifest.job.model_copy(update={"max_steps": unpack_finished_steps(file, Path(folder)) or None})
        yield manifest.model_copy(update={"job": job, "is_cut_short": True, "compare": ()}), Path(folder)


def _packed_copy(path: Path) -> IO[bytes]:
    """The file itself is left alone, since its recording may still be going on."""
    _check_size(path, path.stat().st_size, MAX_TRACE_BYTES)
    with _finished_part(path) as (manifest, streams):
        if not manifest.job.max_steps:
            raise UsageError(f"--trace {path} holds no finished step; record it again")
        _pack(copy := tempfile.TemporaryFile(), manifest, streams)  # noqa: SIM115  # The trace reads from it.
        return copy


def _check_size(path: Path, size: int, limit: int, what: str = "") -> None:
    if size > limit:
        raise UsageError(f"--trace {path}{what} unpacks to over the limit of {limit >> 20:,} MiB")


def _parse_manifest(text: bytes, path: Path) -> Manifest:
    if (version := _Version.model_validate_json(text).format) > TRACE_FORMAT:
        raise UsageError(f"--trace {path} has format {version}; upgrade Pairing to open it")
    return Manifest.model_validate_json(text)


def _read(archive: zipfile.ZipFile, path: Path) -> Trace:
    """Reads every member to its end, which checks it against its CRC."""
    members = archive.infolist()
    _check_size(path, sum(each.file_size for each in members), MAX_TRACE_BYTES)
    _check_size(path, archive.getinfo(_MANIFEST).file_size, _MAX_MANIFEST_BYTES, ": its manifest")
    # zipfile unpacks the other methods with no bound on the size.
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members):
        raise ValueError("another compression")
    with archive.open(_MANIFEST) as file:
        manifest = _parse_manifest(file.read(_MAX_MANIFEST_BYTES), path)
    stored = [each for each in members if each.filename.endswith(".jsonl") and "/" not in each.filename]
    if not len(stored) == manifest.num_streams > 0:
        raise ValueError("a stream is missing or doubled")
    for member in stored:
        _check_order(whole_lines(zipfile.Path(archive, member.filename)), member.file_size)
    trace = Trace(manifest, read_streams(zipfile.Path(archive)), path)
    if len(trace.streams) != manifest.num_streams or not all(
        stream.ending and sum(1 for _ in chain(stream, stream.step_ends(), stream.saves(), stream.state_at()))
        for stream in trace.streams.values()
    ):
        raise ValueError("a stream is doubled or unfinished")
    return trace


def _check_order(lines: Iterator[bytes], size: int) -> None:
    """Stops at the first line that does not follow on, so that a doubled stream is never compared."""
    size -= len(header := next(lines, b""))
    step, ordinal, last_ended, has_ended = -1, 0, -1, not json.loads(header)
    for line in lines:
        size, entry = size - len(line), json.loads(line)
        if "digests" in entry:
            expected = ordinal if entry["step"] == step else 0
            follows_on = entry["step"] >= max(step, last_ended + 1) and entry["ordinal"] == expected
            step, ordinal = entry["step"], expected + len(entry["digests"])
        elif "step_end" in entry:
            follows_on, last_ended = entry["step_end"]["step"] > last_ended, entry["step_end"]["step"]
        else:
            follows_on = any(kind in entry for kind in ("header", "state", "saved", "pass", "ending"))
        if has_ended or not follows_on:
            raise ValueError("a line does not follow on")
        has_ended = "ending" in entry
    if size:
        raise ValueError("a line has no end")
