"""After a launch: the digests of the files that it wrote."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_64

from pairing.probe.callers import text_of
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.launch.observations import Seen, read_observations

MAX_FILES = 1000
MAX_UNASKED_BYTES = 256 << 20
"""Of a file that is no array, and so may be a log."""
_ARRAY_SUFFIXES = (".npy", ".bin", ".raw", ".safetensors", ".onnx", ".gguf")
# NumPy's native code writes these, and no hook or audit event tells them from any other file.
_WRITES_AN_ARRAY = re.compile(r"\b(tofile|tobytes|memmap|open_memmap)\(")
_ZIP_OR_PICKLE = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]")


class WrittenFile(NamedTuple):
    digest: str
    source: str | None
    """The line that wrote it."""
    is_array: bool = False
    """It holds numbers alone, with no room for a time."""


def outputs_of(options: LaunchOptions) -> dict[str, WrittenFile]:
    """Those that the script's own code wrote, and those named by `--compare`. A file left from before is none."""
    folder, written = options.scratch.path, dict[str, tuple[int, str | None]]()
    for kind, name, *rest in read_observations(folder, Seen.WROTE, Seen.RENAMED):
        if kind == Seen.WROTE:
            written.setdefault(name, (rest[0], rest[1]))
        elif name in written:
            written[rest[0]] = written.pop(name)
    asked = {
        os.path.abspath(name.replace("{run_dir}", str(options.scratch.run_dir))): name for name in options.saving.files
    }
    outputs = {}
    for path in dict.fromkeys([*asked, *list(written)[:MAX_FILES]]):
        start, source = written.get(path, (0, None))
        with suppress(OSError):
            status = os.stat(path)
            is_new = status.st_mtime >= options.scratch.launched and os.path.isfile(path)
            is_array = is_new and _is_array(path, source)
            if is_array or (is_new and (path in asked or status.st_size - start <= MAX_UNASKED_BYTES)):
                outputs[asked.get(path) or options.scratch.display(path)] = WrittenFile(
                    _digest(path, start), source, is_array
                )
    return outputs


def _is_array(path: str, source: str | None) -> bool:
    if not (path.endswith(_ARRAY_SUFFIXES) or (source and _WRITES_AN_ARRAY.search(text_of(source)))):
        return False
    with open(path, "rb") as file:
        return not _ZIP_OR_PICKLE.match(file.read(4))


def _digest(path: str, start: int) -> str:
    digest = xxh3_64()
    with open(path, "rb") as file:
        file.seek(start)
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
