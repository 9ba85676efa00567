"""The nodes of a watched job, as its coordinator knows them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pairing.pair.coordinator.router import Connection
from pairing.pair.protocol.wire import announce
from pairing.store.handshake import Joined, in_environment
from pairing.watch.messages import Order
from pairing.watch.watch_events import NodeChecked

_NO_PART_OF_A_KERNEL = {"threads", "NCCL", "NCCL_ALGO", "NCCL_PROTO"}


@dataclass(eq=False)
class WatchedNode:
    connection: Connection
    ranks: dict[int, Joined] = field(default_factory=dict)
    totals: NodeChecked | None = None
    """The latest, which may not be stored yet."""
    replica_checks: int = 0
    job_ended_at: float | None = None
    is_gone: bool = False

    @property
    def number(self) -> int:
        return self.connection.peer_id.node

    @property
    def host(self) -> str:
        return self.connection.hello.host

    def order(self, order: Order) -> None:
        if not self.is_gone:
            self.connection.post(announce(order))


class TesterAddress(NamedTuple):
    node: WatchedNode
    rank: int
    place: int | None = None
    """One core or GPU. With none, the rank's own."""

    @property
    def joined(self) -> Joined:
        return self.node.ranks[self.rank]


def witnesses_for(suspect: TesterAddress, nodes: list[WatchedNode]) -> list[TesterAddress]:
    """Other devices with the same software: one on each other node, and then one on the suspect's own."""
    ours, found = suspect.joined, []
    for node in sorted(nodes, key=lambda each: each is suspect.node):
        alike = (each for each in node.ranks.values() if in_environment(ours, each).keys() <= _NO_PART_OF_A_KERNEL)
        is_another_cpu = node is not suspect.node and ours.device.kind == "cpu"
        other = next((each for each in alike if is_another_cpu or each.device.id != ours.device.id), None)
        if other and not node.is_gone:
            found.append(TesterAddress(node, other.rank))
    return found
