"""The events of a sweep."""

import time
from typing import Any, Literal

from pydantic import Field

from pairing.errors import Failure
from pairing.probe.keys import Role
from pairing.record import Event, Record
from pairing.store.handshake import Device, Joined


class NodeConnected(Event):
    """In a sweep, a worker has taken this place among the nodes."""

    event: Literal["node-connected"] = "node-connected"
    node: int
    host: str
    part: str = ""
    """The cores or GPUs that it has, such as `core 3`, where the devices of one host vote."""


class NodeJoined(Event):
    event: Literal["node-joined"] = "node-joined"
    node: int | None = None
    """None for a trace."""
    group: int
    """The nodes of a group have the same job and environment, and vote among themselves."""
    ranks: tuple[Joined, ...]


class RoundsDone(Event):
    event: Literal["rounds-done"] = "rounds-done"
    time: float = Field(default_factory=time.time)
    nodes: dict[int, tuple[int, int]]
    """For each node that has got further: how many rounds it has done, and how many of those were compared."""


class Dissent(Event):
    """A node's digest of a round is not the majority's. In a tie there is no majority, and every node dissents."""

    event: Literal["dissent"] = "dissent"
    node: int
    round: int
    digest: int
    majority: int | None = None


class NodeEnded(Event):
    """It runs no more rounds. If it is lost after that, a second such event follows."""

    event: Literal["node-ended"] = "node-ended"
    node: int
    failure: Failure | None = None
    detail: str = ""
    output: str = ""
    is_gone: bool = False
    """It cannot be paired either."""


class PairingBegan(Event):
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


class PairingEnded(Event):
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
