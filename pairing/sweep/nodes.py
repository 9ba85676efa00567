"""A sweep's events, and what they add up to: its nodes, their dissent, and the pairings that followed."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count, filterfalse
from typing import Any, Literal

from pydantic import Field

from pairing.errors import Failure
from pairing.hardware.inventory import Device
from pairing.probe.keys import Role
from pairing.record import Event, Record
from pairing.store.handshake import Joined
from pairing.store.state import Part, RunState
from pairing.text import with_its_host, with_names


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


@dataclass(eq=False)
class Node:
    number: int
    name: str
    """Its host, or its part of this host. No two nodes have the same."""
    host: str | None = None
    part: str = ""
    is_connected: bool = False
    group: int | None = None
    ranks: tuple[Joined, ...] = ()
    began: float | None = None
    """When its first rounds were counted."""
    rounds_done: int = 0
    rounds_compared: int = 0
    dissent: dict[int, int] = field(default_factory=dict)
    """Its digest of each round in which that is not the majority's."""
    ended: NodeEnded | None = None
    is_gone: bool = False
    pairings: list["Pairing"] = field(default_factory=list)

    @property
    def title(self) -> str:
        return with_its_host(self.name, self.host)

    @property
    def core(self) -> int | None:
        kind, _, number = self.part.partition(" ")
        return int(number) if kind == "core" else None

    @property
    def devices(self) -> list[Device]:
        return list({device.id: device for each in self.ranks for device in each.devices}.values())

    @property
    def failure(self) -> Failure | None:
        return self.ended.failure if self.ended else None

    @property
    def is_free(self) -> bool:
        return bool(self.ended) and not self.is_gone and all(each.ended for each in self.pairings)

    def rounds_unlike(self, other: "Node") -> Iterator[int]:
        """Those in which the two gave different digests."""
        last = min(self.rounds_compared, other.rounds_compared)
        yield from (each for each, digest in self.dissent.items() if each <= last and other.dissent.get(each) != digest)
        yield from (each for each in other.dissent if each <= last and each not in self.dissent)


@dataclass(eq=False)
class Pairing:
    number: int
    nodes: dict[Role, Node]
    rounds: tuple[int, ...]
    ended: PairingEnded | None = None

    @property
    def folder(self) -> str:
        return f"pairings/{self.number}"

    def role_of(self, node: Node) -> Role:
        return Role.SUSPECT if self.nodes[Role.SUSPECT] is node else Role.REFERENCE

    def with_names(self, text: str) -> str:
        return with_names(text, {role: node.title for role, node in self.nodes.items()})

    @property
    def names(self) -> dict[Role, str]:
        return {role: node.name for role, node in self.nodes.items()}

    def peer_of(self, node: Node) -> Node:
        return self.nodes[self.role_of(node).peer]


class Sweep(Part):
    events = (NodeConnected, NodeJoined, NodeEnded)

    def __init__(self, state: RunState) -> None:
        names, self._state = state.started.nodes or (), state
        self.nodes = [Node(number, name or f"node {number + 1}", name or None) for number, name in enumerate(names)]
        self.trace: Node | None = None
        """It gives the majority's digest in every round."""
        self.groups: dict[int, list[Node]] = {}
        self.majorities: dict[tuple[int | None, int], int | None] = {}
        """By group and round, where some node dissents."""
        self.pairings: list[Pairing] = []
        self.latest: RoundsDone | None = None
        self._names: set[str] = set()

    def digest_of(self, node: Node, disputed_round: int) -> int | None:
        return node.dissent.get(disputed_round, self.majorities.get((node.group, disputed_round)))

    def apply(self, event: Event) -> None:
        match event:
            case NodeConnected():
                node, name = self.nodes[event.node], event.part or event.host
                numbered = (f"{name} #{number}" for number in count(2))
                node.name = next(filterfalse(self._names.__contains__, chain([name], numbered)))
                self._names.add(node.name)
                node.host, node.part, node.is_connected = event.host, event.part, True
            case NodeJoined():
                if event.node is None:
                    self.trace = node = Node(-1, "the trace", rounds_compared=sys.maxsize, is_gone=True)
                else:
                    node = self.nodes[event.node]
                node.group, node.ranks = event.group, event.ranks
                self._state.resolve_workload(event.ranks[0].workload)
                self.groups.setdefault(event.group, []).append(node)
            case RoundsDone():
                self.latest = event
                for number, counts in event.nodes.items():
                    node = self.nodes[number]
                    (node.rounds_done, node.rounds_compared), node.began = counts, node.began or event.time
            case Dissent():
                node = self.nodes[event.node]
                node.dissent[event.round], self.majorities[node.group, event.round] = event.digest, event.majority
                node.rounds_compared = max(node.rounds_compared, event.round)
                node.rounds_done = max(node.rounds_done, event.round)
            case NodeEnded():
                node = self.nodes[event.node]
                node.ended, node.is_gone = node.ended or event, event.is_gone
            case PairingBegan():
                nodes = {role: self.nodes[number] for role, number in event.nodes.items()}
                self.pairings.append(pairing := Pairing(event.number, nodes, event.rounds))
                for node in nodes.values():
                    node.pairings.append(pairing)
            case PairingEnded():
                self.pairings[event.number - 1].ended = event


def sweep_of(state: RunState) -> Sweep:
    return state.part(Sweep)
