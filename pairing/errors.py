"""The one error that is the user's to fix, and the ways in which a run can fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

USAGE_EXIT_CODE = 2


class UsageError(ValueError):
    """Says in one line what was wrong, where, and what to do. The command line exits 2 on it."""


@contextmanager
def file_errors(what: str) -> Iterator[None]:
    """Reports a file that cannot be opened or decoded as a usage error about `what`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{what}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{what}: this is not UTF-8 text; save it as UTF-8") from error


class Failure(StrEnum):
    """How a side came to fail."""

    USAGE = "usage"
    WORKLOAD = "workload"
    KILLED = "killed"
    LOST = "lost"
    STALLED = "stalled"
    UNTRAINED = "untrained"
    """In a sweep, a script ran to its end and trained less than was asked."""
