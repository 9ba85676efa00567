"""Writes a file so that another process reads all of it or none of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a hidden path to write to, which becomes `path` if the block ends with no error."""
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    partial.replace(path)
