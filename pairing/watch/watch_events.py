"""What a watch stores, and the state that it adds up to."""

import copy
import time
from collections import Counter
from typing import Literal, Self

from pydantic import Field

from pairing.attribution.conclusions import Convicted, Outcome
from pairing.hardware.inventory import Device
from pairing.probe.keys import Phase
from pairing.record import Event, Fact, Record
from pairing.sampling.routes import Route
from pairing.store.handshake import Joined
from pairing.store.state import Part, RunState
from pairing.watch.job.channel import Check

OnFault = Literal["stop", "continue", "correct"]


class WatchBegan(Fact):
    event: Literal["watch-began"] = "watch-began"
    budget: float
    on_fault: OnFault


class Checking(Record):
    """The checking that some ranks have done. Their figures add up."""

    runs: dict[Check, int] = {}
    wrong: dict[Check, int] = {}
    corrected: int = 0
    job_seconds: float = 0
    own_seconds: float = 0
    checkable_seconds: float = 0
    checked_seconds: float = 0
    kernels: int = 0
    kernels_checked: int = 0

    def __add__(self, other: Self) -> Self:
        counts = {name: Counter(getattr(self, name)) + Counter(getattr(other, name)) for name in ("runs", "wrong")}
        sums = {name: value + getattr(other, name) for name, value in self if name not in counts}
        return self.model_copy(update=counts | sums)

    def share_of_the_job(self, seconds: float) -> float:
        return seconds / self.job_seconds if self.job_seconds else 0


class FromNode(Event):
    """The coordinator fills these in."""

    node: int = 0
    host: str = ""


class NodeChecked(FromNode):
    """A node's totals since it began. Each takes the place of the last."""

    event: Literal["node-checked"] = "node-checked"
    steps: int
    is_active: bool
    work: Checking
    unseen: tuple[str, ...] = ()


class Hit(FromNode, Fact):
    """A check that failed. It is a suspicion, and accuses nobody."""

    event: Literal["hit"] = "hit"
    number: int = 0
    time: float = Field(default_factory=time.time)
    check: Check
    route: Route | None = None
    rank: int
    step: int
    phase: Phase
    site: str
    """The operator, the weight, or the block."""
    source: str | None = None
    device: Device | None = None
    place: int | None = None
    """The number of its core or GPU."""
    case: int | None = None
    """The node's number for the saved call."""
    tied: tuple[str, ...] = ()
    """The hosts of replicas that differ with no majority. `host` and `rank` are then only the first of them."""

    @property
    def hosts(self) -> tuple[str, ...]:
        return self.tied or (self.host,)


class Concluded(Fact):
    event: Literal["concluded"] = "concluded"
    time: float = Field(default_factory=time.time)
    hit: int
    outcome: Outcome
    detail: str
    attribution: int | None = None
    witness: str = ""
    """The device that had the reference's part."""
    convicted: Convicted | None = None


class Deferred(Fact):
    """A hit cannot be tested while the job runs."""

    event: Literal["deferred"] = "deferred"
    hit: int
    why: str


class Acted(FromNode, Fact):
    event: Literal["acted"] = "acted"
    action: Literal["stopped", "correcting"]
    step: int | None = None
    detail: str = ""
    """The operator that is corrected, or why it could not be."""


class Unwatched(FromNode, Fact):
    event: Literal["unwatched"] = "unwatched"
    why: str


class JobEnded(FromNode, Fact):
    event: Literal["job-ended"] = "job-ended"
    exit_code: int


class WatchState(Part):
    events = (WatchBegan,)

    def __init__(self, state: RunState) -> None:
        self.nodes: dict[int, NodeChecked] = {}
        self.unwatched: dict[int, Unwatched] = {}
        self.ranks: dict[tuple[str, str], Joined] = {}
        """One for each host and device."""
        self.jobs_ended: set[int] = set()
        """By node."""
        self.has_stopped = False

    @property
    def work(self) -> Checking:
        return sum((each.work for each in self.nodes.values()), Checking())

    def apply(self, event: Event) -> None:
        match event:
            case NodeChecked():
                self.nodes[event.node] = event
                if event.is_active:
                    self.unwatched.pop(event.node, None)
            case Unwatched():
                self.unwatched.setdefault(event.node, event)
            case JobEnded():
                self.jobs_ended.add(event.node)
            case Joined():
                self.ranks.setdefault((event.host, event.device.id), event)

    def stopped(self) -> Self:
        (stopped := copy.copy(self)).has_stopped = True
        return stopped
