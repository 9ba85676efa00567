"""The events of a run: its one stored format. The result, metrics and page are all views of these."""

import time
from array import array
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationInfo, model_validator
from xxhash import xxh3_64_hexdigest

from pairing.compare.mismatch import Difference, Mismatch, Record
from pairing.compare.streams import SCRIPT
from pairing.compare.tallies import Tally, Unmatched
from pairing.config.job import Allowable, Job
from pairing.errors import Failure
from pairing.probe.keys import Phase, Role, Workload
from pairing.store.attribution import Attribution

FORMAT = 1
_YEAR_3000 = 32_503_680_000


class RunKind(StrEnum):
    PAIR = "pair"
    TRAIN = "train"
    RECORD = "record"
    CHECK = "check"
    """The reference is the first run."""
    VERIFY = "verify"
    """The reference is the trace."""
    SWEEP = "sweep"
    """It has nodes in place of sides."""

    @property
    def roles(self) -> tuple[Role, ...]:
        return (Role.REFERENCE,) if self in (RunKind.TRAIN, RunKind.RECORD, RunKind.SWEEP) else tuple(Role)

    def name_of(self, role: Role) -> str:
        names = {RunKind.CHECK: ("first run", "later run"), RunKind.VERIFY: ("trace", "new run")}.get(self, tuple(Role))
        return names[role is Role.SUSPECT]


class Started(Record):
    event: Literal["started"] = "started"
    format: int = FORMAT
    time: float = Field(default_factory=time.time, ge=0, le=_YEAR_3000)
    job: Job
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


class Sized(Record):
    """The job, now that the devices it must fill are known."""

    event: Literal["sized"] = "sized"
    job: Job


class Checkpointed(Record):
    """Every rank has saved this step. Until this is stored, the checkpoint before it counts."""

    event: Literal["checkpointed"] = "checkpointed"
    step: int
    digests: dict[Role, tuple[int, ...]]


class Resumed(Record):
    event: Literal["resumed"] = "resumed"
    time: float = Field(default_factory=time.time)


class Device(Record):
    kind: str
    id: str
    name: str = ""
    serial: str = ""
    pci_address: str = ""


class System(Record):
    """A machine as its operating system names it, whatever `--host` calls it."""

    name: str
    boot_id: str = ""


class Joined(Record):
    """One rank's side of the handshake."""

    event: Literal["joined"] = "joined"
    role: Role
    rank: int
    num_ranks: int
    host: str
    device: Device
    other_devices: tuple[Device, ...] = ()
    """The further accelerators that a script's rank computes on."""
    host_devices: tuple[Device, ...] = ()
    identity: dict[str, str] = {}
    environment: dict[str, str] = {}
    num_layers: int = 0
    system: System | None = None
    software: dict[str, str] = {}
    """The versions of what it has loaded. A name that is missing here is unknown, and so no difference."""
    notes: tuple[str, ...] = ()
    workload: Workload

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.device, *self.other_devices

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Older files do not name the workload, but only a script's have a digest of its main file."""
        return {"workload": Workload.SCRIPT if SCRIPT in fields.get("environment", ()) else Workload.BUILT_IN} | fields


class Health(Record):
    event: Literal["health"] = "health"
    time: float = Field(default_factory=time.time)
    role: Role
    rank: int
    counters: dict[str, float]


class Detected(Record):
    """A mismatch, stored before its tensor is fetched. The `Mismatch` that follows it takes its place."""

    event: Literal["detected"] = "detected"
    mismatch: Mismatch


class Step(Record):
    """The totals of one step, over all ranks."""

    event: Literal["step"] = "step"
    step: int
    time: float = Field(default_factory=time.time)
    complete: bool = True
    """False where the run stopped before the update, or where a step that is done again finds more."""
    compared: tuple[Tally, ...] = ()
    mismatched: tuple[Tally, ...] = ()
    unmatched: tuple[Unmatched, ...] = ()
    losses: dict[Role, float] = {}
    seconds: float = 0
    waiting_seconds: float = 0
    wire_bytes: int = 0
    noise_to_signal: float | None = None
    drift: float | None = None
    drift_by_layer: dict[str, float] = {}
    checksums: dict[Role, int] | None = None
    """For a job in rounds: of all of each side's digests. Those of a round's steps add up to its digest in a sweep."""


class Replayed(Record):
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


class Corrupted(Record):
    """A tensor of the built-in job's state that is no longer what its rank wrote there."""

    rank: int
    site: str
    part: Literal["master weight", "first moment", "second moment", "working weight"]


class StateChecked(Record):
    """After a mismatch, one side compared its state with its own last digests."""

    event: Literal["state-checked"] = "state-checked"
    step: int
    role: Role
    corrupted: tuple[Corrupted, ...] = ()


class Provenance(Record):
    """What fed the first differing tensor of a script, on one rank. Only names that both sides have are compared."""

    event: Literal["provenance"] = "provenance"
    role: Role
    rank: int
    generators: dict[str, str] = {}
    """As `compare/generators.py` describes."""
    operands: dict[str, str] = {}
    has_unseen_operands: bool = False
    """It comes from the loss's code, whose labels no probe has seen."""
    follows_collective: bool = False
    device: Device | None = None
    """The one that holds it."""
    operators: str = ""
    """A digest of the operators and arguments that computed it, and all that its rank sent before. Empty if unseen."""


class Voted(Record):
    """What a trace from a third machine made of the first divergence."""

    event: Literal["voted"] = "voted"
    against: Role | None = None
    abstained: str = ""


class Covered(Record):
    """What was seen of a user's script."""

    event: Literal["covered"] = "covered"
    phases: tuple[Phase, ...]
    modules: int
    parameters: int
    notes: tuple[str, ...] = ()


class Warned(Record):
    """Something that may be wrong with a script, though its runs agree."""

    event: Literal["warned"] = "warned"
    kind: Allowable
    detail: str
    source: str | None = None


class Untrained(Record):
    """A script ran to its end, and its runs may agree, but no training was tested."""

    event: Literal["untrained"] = "untrained"
    detail: str


class BackwardPasses(Record):
    """Of a script with no optimizer, which is one long step."""

    event: Literal["backward-passes"] = "backward-passes"
    role: Role
    count: int
    losses: tuple[float, ...]


class Cause(Record):
    kind: str
    detail: str
    confirmed: bool
    fix: str


class Diagnosed(Record):
    """One divergence of a script, traced to its operator and cause. The first is that of the runs as they are."""

    event: Literal["diagnosed"] = "diagnosed"
    mismatch: Mismatch
    cause: Cause
    op: str | None = None
    source: str | None = None
    difference: Difference | None = None
    is_from_eager_rerun: bool = False
    """Its mismatch lies inside compiled code, where the runs themselves had no probe."""


class Flawed(Diagnosed):
    """A script is shown to be wrong in a way that both runs share. `mismatch` says only where that shows."""

    event: Literal["flawed"] = "flawed"  # type: ignore[assignment]


class Alarm(Record):
    """A guard's alarm, and what the replay made of it."""

    event: Literal["alarm"] = "alarm"
    step: int
    guard: str
    outcome: Literal["corruption", "repeated", "skipped", "unresolved"]
    """Only corruption, a replay that differed, accuses anyone. Skipped is repeated, with the batch dropped."""
    fault_step: int | None = None
    rank: int | None = None
    phase: Phase | None = None
    site: str | None = None


class Scores(Record):
    event: Literal["scores"] = "scores"
    questions: int
    accuracy: dict[str, float]
    disagreement: dict[str, float]


class Finished(Record):
    event: Literal["finished"] = "finished"
    role: Role
    final_digest: str

    @classmethod
    def of_ranks(cls, role: Role, digests: list[int]) -> "Finished":
        return cls(role=role, final_digest=xxh3_64_hexdigest(array("Q", digests)))


class Failed(Record):
    event: Literal["failed"] = "failed"
    failure: Failure
    role: Role
    rank: int | None = None
    detail: str
    output: str = ""
    """The end of what a user's command printed."""
    peer: Literal["passed", "failed", "unfinished"] | None = None
    """After a crash: what the other side made of the same work, where that was seen."""


class Ended(Record):
    event: Literal["ended"] = "ended"
    time: float = Field(default_factory=time.time)
    cut_short: str | None = None
    """Why the run did not reach its planned end."""
    is_unwritten: bool = Field(default=False, exclude=True)
    """That is because its folder could not be written."""


class NodeConnected(Record):
    """In a sweep, a worker has taken this place among the nodes."""

    event: Literal["node-connected"] = "node-connected"
    node: int
    host: str
    part: str = ""
    """The cores or GPUs that it has, such as `core 3`, where the devices of one host vote."""


class NodeJoined(Record):
    event: Literal["node-joined"] = "node-joined"
    node: int | None = None
    """None for a trace."""
    group: int
    """The nodes of a group have the same job and environment, and vote among themselves."""
    ranks: tuple[Joined, ...]


class RoundsDone(Record):
    event: Literal["rounds-done"] = "rounds-done"
    time: float = Field(default_factory=time.time)
    nodes: dict[int, tuple[int, int]]
    """For each node that has got further: how many rounds it has done, and how many of those were compared."""


class Dissent(Record):
    """A node's digest of a round is not the majority's. In a tie there is no majority, and every node dissents."""

    event: Literal["dissent"] = "dissent"
    node: int
    round: int
    digest: int
    majority: int | None = None


class NodeEnded(Record):
    """It runs no more rounds. If it is lost after that, a second such event follows."""

    event: Literal["node-ended"] = "node-ended"
    node: int
    failure: Failure | None = None
    detail: str = ""
    output: str = ""
    is_gone: bool = False
    """It cannot be paired either."""


class PairingBegan(Record):
    event: Literal["pairing-began"] = "pairing-began"
    number: int
    nodes: dict[Role, int]
    rounds: tuple[int, ...]


class Conviction(Record):
    role: Role
    rank: int | None = None
    device: Device | None = None
    core: int | None = None
    seen_once: bool
    steady_in: int | None = None
    """The round in which its operator erred, if that gives the same wrong result every time."""


class PairingEnded(Record):
    """What a sweep keeps of a pairing. That has a run folder of its own."""

    event: Literal["pairing-ended"] = "pairing-ended"
    number: int
    verdict: str
    reason: str
    action: str
    conviction: Conviction | None = None
    odd_side: Role | None = None
    """It gave an odd result once, and that convicts nobody."""
    failed: Role | None = None
    digests: dict[int, int] = {}
    """By round: what both nodes gave, if they agreed throughout."""
    facts: tuple[tuple[str, str], ...] = ()
    result: dict[str, Any] = {}
    """Its `first_divergence`, `attribution` and `reproducer`."""


Event = Annotated[
    Started
    | Sized
    | Checkpointed
    | Resumed
    | Joined
    | Health
    | Detected
    | Mismatch
    | Step
    | Replayed
    | StateChecked
    | Provenance
    | Voted
    | Attribution
    | Covered
    | Warned
    | BackwardPasses
    | Untrained
    | Diagnosed
    | Flawed
    | Alarm
    | Scores
    | Finished
    | Failed
    | Ended
    | NodeConnected
    | NodeJoined
    | RoundsDone
    | Dissent
    | NodeEnded
    | PairingBegan
    | PairingEnded,
    Field(discriminator="event"),
]
parse_event: Callable[[str | bytes], Event] = TypeAdapter(Event).validate_json
