"""What Pairing tells the processes of a user's command, through a file named in their environment.

They read it as they start, so this needs only the standard library.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NoReturn

from pairing.errors import USAGE_EXIT_CODE

OPTIONS_VARIABLE = "PAIRING_WATCH"
XXHASH_VARIABLE = "PAIRING_XXHASH_FOLDER"


class Pin(StrEnum):
    """A source of nondeterminism that a rerun can hold still. Each is also a kind of cause."""

    TORCH = "unseeded-torch"
    PYTHON = "unseeded-python"
    NUMPY = "unseeded-numpy"
    HASH = "hash-order"
    DATA = "data"
    MEMORY = "uninitialized-memory"
    OPERATOR = "nondeterministic-op"
    THREADS = "threads"
    ENVIRONMENT = "environment"
    LEFTOVER = "leftover-state"


@dataclass(frozen=True)
class AttachOptions:
    folder: str = ""
    """The launch's own scratch folder, where each process writes its stream."""
    stop_after: int | None = None
    """The last step to run,"""
    stop_from_process: int = 0
    """in all but a rank's first few processes."""
    deterministic: bool = False
    pins: list[str] = field(default_factory=list)
    earlier_launches: list[float] = field(default_factory=list)
    """When the first launch and this one began. A file changed between the two is a leftover."""
    trace_to: list[list[int]] = field(default_factory=list)
    """The process, rank, step and ordinal of each probe to trace operators up to. They are all of one step."""
    measure_against: str = ""
    """The folder of an earlier operator trace, to measure that probe's tensor against."""
    keep_block_of: str = ""
    """Or the folder of one whose block's inputs are to be kept, for the attribution that the process then joins."""
    inject: list[str] = field(default_factory=list)
    seed: int = 0
    attempt: int = 0
    paired: bool = False
    has_limit: bool = False
    """In a paired run, whether the coordinator has a last step or a duration."""

    def save(self) -> str:
        path = Path(self.folder, "options.json")
        path.write_text(json.dumps(asdict(self)))
        return str(path)

    @classmethod
    def from_environment(cls) -> "AttachOptions":
        return cls(**json.loads(Path(os.environ[OPTIONS_VARIABLE]).read_text()))

    @property
    def connects(self) -> bool:
        """Whether its ranks talk to a coordinator."""
        return self.paired or bool(self.keep_block_of)

    @property
    def stop_file(self) -> Path:
        """Asks the launcher to end the whole command, so that nothing after the training runs."""
        return Path(self.folder, "stop")

    @property
    def problem_file(self) -> Path:
        """Where a process says why it cannot be watched as asked."""
        return Path(self.folder, "problem")

    def refuse(self, problem: str) -> NoReturn:
        self.problem_file.write_text(problem)
        os._exit(USAGE_EXIT_CODE)
