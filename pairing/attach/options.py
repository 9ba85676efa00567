"""What Pairing tells the processes of a user's command, through a file named in their environment.

They read it as they start, so this needs only the standard library.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NoReturn

from pairing.compare.streams import TRACE_FORMAT
from pairing.errors import USAGE_EXIT_CODE

OPTIONS_VARIABLE = "PAIRING_WATCH"
XXHASH_VARIABLE = "PAIRING_XXHASH_FOLDER"


class Pin(StrEnum):
    """A source of nondeterminism that a rerun can hold still. Each is also a kind of cause."""

    TORCH = "unseeded-torch"
    PYTHON = "unseeded-python"
    NUMPY = "unseeded-numpy"
    CLOCK = "clock-seed"
    HASH = "hash-order"
    DATA = "data"
    MEMORY = "uninitialized-memory"
    OPERATOR = "nondeterministic-op"
    THREADS = "threads"
    ENVIRONMENT = "environment"
    LEFTOVER = "leftover-state"


class Compiled(StrEnum):
    """How a launch treats `torch.compile`. All but the first are for reruns."""

    AS_IS = "as is"
    EAGER = "eager"
    EAGER_FROM_OUTSIDE = "eager from outside"
    """With just the probes that the compiled code has."""
    BY_GRAPH = "by graph"
    """Compiled, with a probe on the outputs of each graph."""


@dataclass(frozen=True)
class AttachOptions:
    folder: str = ""
    """The launch's own scratch folder, where each process writes its stream."""
    stop_after: int | None = None
    """The last step to run,"""
    stop_from_process: int = 0
    """in all but a rank's first few processes."""
    max_passes: int | None = None
    """While it has made no optimizer: the last backward pass to run."""
    deterministic: bool = False
    trace_format: int = TRACE_FORMAT
    """It takes just the probes that a trace of this format holds."""
    trace_file: str = ""
    """An unfinished trace that every stream is appended to as well."""
    compare: list[str] = field(default_factory=list)
    """Files that must be the same in every run."""
    compares_saves: bool = True
    """So must the tensors and arrays that it saves."""
    compiled: str = Compiled.AS_IS
    reuses_digests: bool = False
    """A module's input may take the digest just made of it. That misses a write through `.data`, so no rerun does."""
    logs_draws: bool = False
    """Note the lines that draw from a generator, or seed one from the clock."""
    reversed_listings: list[str] = field(default_factory=list)
    """Lines whose directory listings are to come in reverse."""
    equalized_buffers: list[str] = field(default_factory=list)
    """As each step begins, the replicas of these take the first one's value."""
    launched: float = 0
    directory: str = ""
    """Where the command starts."""
    pins: list[str] = field(default_factory=list)
    starts_as: dict[str, str] = field(default_factory=dict)
    """For a pinned generator: the folder of the launch whose start it is to have."""
    pins_leniently: bool = False
    """An operator that has no deterministic form runs all the same."""
    earlier_launches: list[float] = field(default_factory=list)
    """When the first launch and this one began. A file changed between the two is a leftover."""
    trace_to: list[list[int]] = field(default_factory=list)
    """The process, rank, step and ordinal of each probe to trace operators up to. They are all of one step."""
    goes_on: bool = False
    """Otherwise the launch ends there."""
    measure_against: str = ""
    """The folder of an earlier operator trace, to measure that probe's tensor against."""
    keep_block_of: str = ""
    """Or the folder of one whose block's inputs are to be kept, for the attribution that the process then joins."""
    inject: list[str] = field(default_factory=list)
    seed: int = 0
    attempt: int = 0
    paired: bool = False
    reruns_a_pair: bool = False
    """It watches its operators as that launch did, since torch then takes other routes through some."""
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
    def run_dir(self) -> Path:
        return Path(self.folder, "run_dir")

    def display(self, path: str) -> str:
        """An absolute path as the user would write it, and the same in every launch."""
        return path.replace(str(self.run_dir), "{run_dir}").removeprefix(self.directory + os.sep)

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
