"""What a watch's processes tell one another and do not store: rank and agent, agent and coordinator, and testers."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from pairing.attribution.requests import Parcel, RawCall
from pairing.attribution.tester_process import HowToLaunch
from pairing.hardware.inventory import Device
from pairing.probe.keys import Phase
from pairing.record import Record
from pairing.sampling.routes import Route
from pairing.store.handshake import Joined
from pairing.watch.watch_events import Acted, Checking, Hit, JobEnded, NodeChecked, Unwatched

WATCHER = "watcher"
"""A node's role in its `Hello`, which no other kind of coordinator admits."""


class RankHello(Record):
    event: Literal["hello"]
    rank: int
    num_ranks: int
    machine: dict[str, Any]
    launch: HowToLaunch


class RankTotals(Record):
    event: Literal["totals"]
    steps: int
    work: Checking
    unseen: list[str]
    free_bytes: int | None


class CallFile(Record):
    """A call whose check failed, or with `float64` a sample that is still to be judged."""

    event: Literal["saved-call"]
    route: Route
    file: str
    """It holds the bytes of the inputs, and then of a sample's outputs."""
    description: dict[str, Any]
    tensors: list[tuple[str, list[int]]]
    """The type and shape of each."""
    step: int
    phase: Phase
    source: str | None
    device: Device | None
    """If it is not the rank's first."""
    place: int | None

    def read(self, folder: Path, *, is_to_be_judged: bool) -> RawCall:
        data = (folder / self.file).read_bytes()
        return RawCall(
            description=self.description, layouts=self.tensors, is_to_be_judged=is_to_be_judged, tensors=data
        )


class Recomputed(Record):
    event: Literal["recomputed"]
    step: int
    source: str | None
    is_every_time: bool
    rank: int = 0


class Weights(Record):
    event: Literal["weights"]
    step: int
    source: str | None
    excuse: str
    digests: list[tuple[str, int, int, int]]
    """Each weight's name, its group's checksum and size, and its digest."""
    rank: int = 0


class Correcting(Record):
    event: Literal["correcting"]
    op: str
    step: int


class CannotCorrect(Record):
    event: Literal["cannot-correct"]
    why: str
    step: int


class GaveUp(Record):
    event: Literal["gave-up"]
    why: str


RankMessage = RankHello | RankTotals | CallFile | Recomputed | Weights | Correcting | CannotCorrect | GaveUp
NodeMessage = Joined | NodeChecked | Hit | Recomputed | Weights | Acted | Unwatched | JobEnded
FROM_A_RANK = TypeAdapter[RankMessage](Annotated[RankMessage, Field(discriminator="event")])
FROM_A_NODE = TypeAdapter[NodeMessage](Annotated[NodeMessage, Field(discriminator="event")])


class Order(Record):
    """To a node. Its agent keeps `convicted`, `discard`, `release` and `result`, and passes the rest on to ranks."""

    what: Literal[
        "stop",
        "correct",
        "mute",
        "mute-replicas",
        "focus",
        "resume",
        "judged",
        "convicted",
        "discard",
        "release",
        "result",
    ]
    ranks: tuple[int, ...] | None = None
    """None for all."""
    op: str = ""
    routes: tuple[Route, ...] = ()
    seconds: float = 0
    lead: int = 0
    case: int = 0
    text: str = ""
    """With `convicted`, the line for this node's mark, if it is the culprit."""


class FetchCase(Parcel):
    number: int
