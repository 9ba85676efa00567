"""The events that any kind of run may have. Events are a run's one stored format, and each output is a view of them."""

import time
from array import array
from collections.abc import Callable, Container
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationInfo, model_validator
from xxhash import xxh3_64_hexdigest

from pairing.compare.mismatch import Mismatch
from pairing.compare.tallies import Tally, Unmatched
from pairing.config.comparison import Comparison
from pairing.config.job import AnyJob
from pairing.errors import Failure
from pairing.probe.keys import Role
from pairing.record import Event, Fact, RankFact
from pairing.store.kinds import RunKind, load_features

FORMAT = 1
_YEAR_3000 = 32_503_680_000


class Started(Event):
    event: Literal["started"] = "started"
    format: int = FORMAT
    time: float = Field(default_factory=time.time, ge=0, le=_YEAR_3000)
    job: AnyJob
    kind: RunKind = RunKind.PAIR
    vary: tuple[str, ...] = ()
    """Environment variables that differ on purpose."""
    trace_injected: tuple[str, ...] = ()
    """The faults that were planted when the trace was recorded."""
    strict: bool = False
    """A warning about the script gives `diverged`."""
    may_end_early: bool = False
    """For older runs only, as are the next two: a script that ends before its `--steps` or `--duration` can match."""
    trusts_replay_alone: bool = False
    """A replay convicts a script's device whatever its operators were."""
    passes_unresolved_alarms: bool = False
    nodes: tuple[str, ...] | None = None
    """Of a sweep: the name of each, or nothing where any worker may take that place."""
    node_names: dict[Role, str] = {}
    """Of a pairing within a sweep: what that calls each side."""
    command_line: tuple[str, ...] = ()
    """Whole, secrets and all. A view that may leave the machine shows only its `public_line`."""

    @property
    def roles(self) -> tuple[Role, ...]:
        return self.kind.roles

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Older folders keep the rules that they were judged by.

        The oldest have the one kind `live` for a pair, a training run and a recording.
        """
        if info.mode == "json":
            fields = dict.fromkeys(("may_end_early", "trusts_replay_alone", "passes_unresolved_alarms"), True) | fields
        if fields.get("kind", "live") != "live":
            return fields
        alone = RunKind.RECORD if "record" in fields.get("command_line", ())[:1] else RunKind.TRAIN
        return fields | {"kind": alone if fields.get("roles") == [Role.REFERENCE] else RunKind.PAIR}


class Sized(Event):
    """The job, now that the devices it must fill are known."""

    event: Literal["sized"] = "sized"
    job: AnyJob


class WorkerJoined(Fact):
    """Its ranks join later, once both sides are there and the job has loaded."""

    event: Literal["worker-joined"] = "worker-joined"
    role: Role
    host: str


class Struck(RankFact):
    """In a drill: the places in `--inject` of faults that have changed a value. No verdict depends on it.

    One with none says only that strikes are being reported.
    """

    event: Literal["struck"] = "struck"
    faults: tuple[int, ...] = ()

    @classmethod
    def of(cls, job: Comparison, specs: Container[str]) -> "Struck":
        return cls(faults=[place for place, spec in enumerate(job.inject) if spec in specs])


class Checkpointed(Fact):
    """Every rank has saved this step. Until this is stored, the checkpoint before it counts."""

    event: Literal["checkpointed"] = "checkpointed"
    step: int
    digests: dict[Role, tuple[int, ...]]


class Resumed(Event):
    event: Literal["resumed"] = "resumed"
    time: float = Field(default_factory=time.time)


class Health(Event):
    event: Literal["health"] = "health"
    time: float = Field(default_factory=time.time)
    role: Role
    rank: int
    counters: dict[str, float]


class Detected(Event):
    """A mismatch, stored before its tensor is fetched. The `Mismatch` that follows it takes its place."""

    event: Literal["detected"] = "detected"
    mismatch: Mismatch


class Step(Event):
    """The totals of one step, over all ranks."""

    event: Literal["step"] = "step"
    step: int
    time: float = Field(default_factory=time.time)
    complete: bool = True
    """False where the run stopped before the update, or where a step that is done again finds more."""
    compared: tuple[Tally, ...] = ()
    mismatched: tuple[Tally, ...] = ()
    unmatched: tuple[Unmatched, ...] = ()
    non_finite: int | None = None
    """Wrong elements that are NaN or infinite on either side. They have no part in a severity."""
    losses: dict[Role, float] = {}
    seconds: float = 0
    waiting_seconds: float = 0
    wire_bytes: int = 0
    noise_to_signal: float | None = None
    drift: float | None = None
    drift_by_layer: dict[str, float] = {}
    checksums: dict[Role, int] | None = None
    """For a job in rounds: of all of each side's digests. Those of a round's steps add up to its digest in a sweep."""


class Replayed(Event):
    """One side ran a step again. `unrepeated` holds the ranks that first differed from themselves."""

    event: Literal["replayed"] = "replayed"
    step: int
    role: Role
    unrepeated: tuple[int, ...] = ()
    times: int = 1
    """0 if it could not be run again."""
    flaky: bool = Field(default=False, alias="wavered")
    """It gave its first result again too, or took another path. Software does that; a passing fault does not."""
    checksums: tuple[int, ...] = ()
    """Of the value that the first attempt gave, then of each replay's. Empty where unknown."""
    failure: str = ""
    """How a script's rerun failed."""


class Scores(Fact):
    event: Literal["scores"] = "scores"
    questions: int
    accuracy: dict[str, float]
    disagreement: dict[str, float]


class Finished(Event):
    event: Literal["finished"] = "finished"
    role: Role
    final_digest: str

    @classmethod
    def of_ranks(cls, role: Role, digests: list[int]) -> "Finished":
        return cls(role=role, final_digest=xxh3_64_hexdigest(array("Q", digests)))


class Failed(Event):
    event: Literal["failed"] = "failed"
    failure: Failure
    role: Role
    rank: int | None = None
    detail: str
    output: str = ""
    """The end of what a user's command printed."""
    peer: Literal["passed", "failed", "unfinished"] | None = None
    """After a crash: what the other side made of the same work, where that was seen."""


class Ended(Event):
    event: Literal["ended"] = "ended"
    time: float = Field(default_factory=time.time)
    cut_short: str | None = None
    """Why the run did not reach its planned end."""
    is_unwritten: bool = Field(default=False, exclude=True)
    """That is because its folder could not be written."""


def parse_event(line: str | bytes) -> Event:
    return _parser()(line)


@cache
def _parser() -> Callable[[str | bytes], Event]:
    def kinds_of(base: type[Event]) -> list[type[Event]]:
        return [each for kind in base.__subclasses__() for each in (kind, *kinds_of(kind))]

    load_features()
    kinds = tuple(kind for kind in kinds_of(Event) if "event" in kind.__annotations__)
    any_event: Any = Annotated[reduce(or_, kinds), Field(discriminator="event")]
    return TypeAdapter(any_event).validate_json
