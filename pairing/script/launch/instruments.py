"""Which instruments the processes of a user's command are to install. It is in a file that their environment names.

They read it as they start, so this needs only the standard library.
"""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NoReturn

from pairing.errors import USAGE_EXIT_CODE

OPTIONS_VARIABLE = "PAIRING_LAUNCH"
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
class Scratch:
    """Where and when a launch runs. The runner fills it in."""

    folder: str = ""
    """The launch's own, where each process writes its stream."""
    directory: str = ""
    """Where the command starts."""
    launched: float = 0
    earlier_launches: list[float] = field(default_factory=list)
    """When the first launch and this one began. A file changed between the two is a leftover."""

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def run_dir(self) -> Path:
        return self.path / "run_dir"

    @property
    def stop_file(self) -> Path:
        """Asks the runner to end the whole command, so that nothing after the training runs."""
        return self.path / "stop"

    @property
    def problem_file(self) -> Path:
        """Where a process says why it cannot be probed as asked."""
        return self.path / "problem"

    @property
    def strikes_file(self) -> Path:
        """Where a process lists the injected faults that have changed a value."""
        return self.path / "strikes"

    def note_strike(self, spec: str) -> None:
        with self.strikes_file.open("a", encoding="utf-8") as file:
            file.write(f"{spec}\0")

    def display(self, path: str) -> str:
        """An absolute path as the user would write it, and the same in every launch."""
        return path.replace(str(self.run_dir), "{run_dir}").removeprefix(self.directory + os.sep)

    def refuse(self, problem: str) -> NoReturn:
        self.problem_file.write_text(problem)
        os._exit(USAGE_EXIT_CODE)


@dataclass(frozen=True)
class Limit:
    step: int | None = None
    """The last step to run,"""
    passes: int | None = None
    """or the last backward pass while there is no optimizer,"""
    from_process: int = 0
    """in all but a rank's first few processes."""
    is_the_coordinators: bool = False
    """In a pair, the coordinator has a last step or a duration, and says when to stop."""


@dataclass(frozen=True)
class Probing:
    without: list[str] = field(default_factory=list)
    """Each an `Extra` that a stored trace lacks."""
    reuses_digests: bool = False
    """A module's input may take the digest just made of it. That misses a write through `.data`, so no rerun does."""
    trace_file: str = ""
    """An unfinished trace that every stream is appended to as well."""


@dataclass(frozen=True)
class Saving:
    """What must be the same in every run, besides the probes."""

    files: list[str] = field(default_factory=list)
    saves: bool = True
    """The tensors and arrays that the script saves."""


@dataclass(frozen=True)
class Pins:
    """What a launch holds still, or does otherwise than the script would."""

    names: list[str] = field(default_factory=list)
    starts_as: dict[str, str] = field(default_factory=dict)
    """For a pinned generator: the folder of the launch whose start it is to have."""
    deterministic: bool = False
    is_lenient: bool = False
    """An operator that has no deterministic form runs all the same."""
    compiled: str = Compiled.AS_IS
    reversed_listings: list[str] = field(default_factory=list)
    """Lines whose directory listings are to come in reverse."""
    equalized_buffers: list[str] = field(default_factory=list)
    """As each step begins, the replicas of these take the first one's value."""
    stopped_clocks: list[str] = field(default_factory=list)
    """With `Pin.CLOCK`, the lines for which the clock stands still."""
    placements: dict[str, str] = field(default_factory=dict)
    """By their names in the recorded state: how some weights and inputs are to lie in memory."""
    held_turns: list[list[Any]] = field(default_factory=list)
    """Each a `Turn` whose earlier draw is to wait for its later one."""

    def __contains__(self, pin: Pin) -> bool:
        return pin in self.names


@dataclass(frozen=True)
class Faults:
    specs: list[str] = field(default_factory=list)
    seed: int = 0
    attempt: int = 0


@dataclass(frozen=True)
class Tracing:
    """Logs the operators on the way to some probes. With no targets it is off."""

    targets: list[list[int]] = field(default_factory=list)
    """The process, rank, step and ordinal of each. They are all of one step."""
    goes_on: bool = False
    """Otherwise the launch ends there."""
    measure_against: str = ""
    """The folder of an earlier such launch, to measure that probe's tensor against."""
    stores_block: bool = False
    """With that, it also repeats the operators that led to the probe there, and stores them with their inputs."""
    keep_block_of: str = ""
    """Or the folder of one whose block's inputs are to be kept, for the attribution that the process then joins."""


@dataclass(frozen=True)
class LaunchOptions:
    """A field for each instrument. A process installs only those that are asked for."""

    scratch: Scratch = Scratch()
    limit: Limit = Limit()
    probing: Probing = Probing()
    saving: Saving = Saving()
    pins: Pins = Pins()
    faults: Faults = Faults()
    tracing: Tracing = Tracing()
    logs_draws: bool = False
    """Note the lines that draw from a global generator."""
    logs_lines: bool = False
    """Also trace the script's own lines, with their variables."""
    joins_a_pair: bool = False
    follows_lineage: bool = False
    """A pair's first launch needs that. Its reruns do too, since torch then takes other routes through operators."""
    is_a_diff: bool = False
    """Its operators go on a tape, and its probes are digested on the host, since the other side's device may differ."""

    def save(self) -> str:
        (path := self.scratch.path / "options.json").write_text(json.dumps(asdict(self)))
        return str(path)

    @classmethod
    def from_environment(cls) -> "LaunchOptions":
        stored = json.loads(Path(os.environ[OPTIONS_VARIABLE]).read_text())
        parts = {name: type(getattr(cls, name))(**part) for name, part in stored.items() if isinstance(part, dict)}
        return cls(**stored | parts)

    @property
    def connects(self) -> bool:
        """Whether its ranks talk to a coordinator."""
        return self.joins_a_pair or bool(self.tracing.keep_block_of)

    def logging(self, tracing: Tracing) -> "LaunchOptions":
        """With every log that a diagnosis reads."""
        return replace(self, tracing=tracing, logs_draws=True, logs_lines=True)

    def up_to(self, step: int | None, from_process: int | None = None) -> "LaunchOptions":
        process = self.limit.from_process if from_process is None else from_process
        return replace(self, limit=replace(self.limit, step=step, from_process=process))

    def with_pins(self, **changes: Any) -> "LaunchOptions":
        return replace(self, pins=replace(self.pins, **changes))
