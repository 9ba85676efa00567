"""A trace: one run's streams and how to repeat it, in a zip file."""

import zipfile
import zlib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pydantic import Field

from pairing.compare.mismatch import Record
from pairing.compare.streams import TRACE_FORMAT, Stream, StreamId, read_streams
from pairing.config.job import Job
from pairing.config.secrets import redact
from pairing.errors import UsageError, file_errors
from pairing.files import atomic_write

MAX_TRACE_BYTES = 8 << 30
_MANIFEST = "trace.json"


class _Version(Record):
    format: int


class Manifest(_Version):
    format: int = TRACE_FORMAT
    job: Job
    command: tuple[str, ...] = ()
    """For the record only: a command that comes from a file is never run."""
    deterministic: bool = False
    num_streams: int = 0
    files: dict[str, str] = Field(default_factory=dict)
    """The digests of those that the command wrote."""
    compare: tuple[str, ...] = ()
    """Those that must be the same."""
    rounds: tuple[int, ...] = ()
    """In a sweep's trace, whose streams hold no probes: the digest of each round."""


@dataclass(frozen=True)
class Trace:
    manifest: Manifest
    streams: dict[StreamId, Stream]
    path: Path | None = None


def check_traceable(job: Job) -> None:
    if job.guard:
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


def write_trace(path: Path, manifest: Manifest, streams: Path) -> None:
    with (
        file_errors(f"--trace {path}"),
        atomic_write(path) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        archive.writestr(
            _MANIFEST, manifest.model_copy(update={"command": redact(manifest.command)}).model_dump_json(indent=2)
        )
        for stream in sorted(streams.glob("*.jsonl")):
            archive.write(stream, stream.name)


def open_trace(path: Path, *, of_a_sweep: bool = False) -> Trace:
    """Reads every member to its end, which checks it against its CRC."""
    with file_errors(f"--trace {path}"):
        path.open("rb").close()
    try:
        archive = zipfile.ZipFile(path)
        if sum(member.file_size for member in archive.infolist()) > MAX_TRACE_BYTES:
            raise UsageError(f"--trace {path} unpacks to over the limit of {MAX_TRACE_BYTES >> 30} GiB")
        if (version := _Version.model_validate_json(archive.read(_MANIFEST)).format) > TRACE_FORMAT:
            raise UsageError(f"--trace {path} has format {version}; upgrade Pairing to open it")
        manifest = Manifest.model_validate_json(archive.read(_MANIFEST))
        trace = Trace(manifest, read_streams(zipfile.Path(archive)), path)
        is_whole = len(trace.streams) == trace.manifest.num_streams > 0
        if not is_whole or not all(
            stream.ending and sum(1 for _ in chain(stream, stream.step_ends(), stream.saves(), stream.state_at()))
            for stream in trace.streams.values()
        ):
            raise ValueError("a stream is missing or unfinished")
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"--trace {path} is truncated, damaged or not a trace; record it again") from error
    if bool(manifest.rounds) != of_a_sweep:
        maker = (
            "`pairing record`; a sweep needs one from --save-trace" if of_a_sweep else "a sweep; use `pairing sweep`"
        )
        raise UsageError(f"--trace {path} is from {maker}")
    return trace
