"""Admits the workers of a sweep, and notices each one that is missing, gone, stuck or left far behind."""

import time
from collections import Counter
from collections.abc import Container, Iterator

from grpc import StatusCode as Code

from pairing.config.network import ServerOptions
from pairing.config.options import parse_duration
from pairing.errors import Failure
from pairing.pair.coordinator.router import Connection, PeerId, Refusal, Router
from pairing.pair.coordinator.watchdog import LOADING_SECONDS, SILENT_SECONDS
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import HEARTBEAT_SECONDS
from pairing.probe.keys import Role, WorkloadKind
from pairing.sweep.nodes import Node, Sweep


class NodeRouter(Router):
    def __init__(self, sweep: Sweep, workload: WorkloadKind | None) -> None:
        """With no `workload`, the first worker decides it."""
        super().__init__(())
        self.workload, self.last_joined = workload, time.monotonic()
        self._sweep, self._places = sweep, dict[str, PeerId]()
        self._named = {node.host: node for node in sweep.nodes if node.host}

    def connection_of(self, node: Node) -> Connection | None:
        return self.connections.get(PeerId(Role.SUSPECT, None, node.number))

    def _place_of(self, hello: pb.Hello) -> PeerId:
        if hello.role:
            raise Refusal(Code.INVALID_ARGUMENT, "this run is a sweep; start the worker with no --role")
        if hello.worker not in self._places:
            node = self._free_node(hello.part or hello.host)
            if self.workload not in (None, hello.workload):
                how = "the command" if self.workload is WorkloadKind.SCRIPT else "no command"
                raise Refusal(Code.FAILED_PRECONDITION, f"this sweep's workers each need {how} after --")
            self.workload, self.last_joined = WorkloadKind(hello.workload), time.monotonic()
            self._places[hello.worker] = PeerId(Role.SUSPECT, None, node.number)
        return self._places[hello.worker]

    def _free_node(self, name: str) -> Node:
        nodes = self._sweep.nodes
        node = self._named.get(name) if self._named else next(iter(nodes[len(self._places) :][:1]), None)
        if not node:
            why = f"names no node {name[:80]}; see --host" if self._named else f"already has its {len(nodes):,} nodes"
            raise Refusal(Code.FAILED_PRECONDITION, f"this sweep {why}")
        if node.is_connected or node.ended:
            why = "a worker of" if node.is_connected else "given up on"
            raise Refusal(Code.ALREADY_EXISTS, f"this sweep has {why} it")
        return node


class NodeWatchdog:
    def __init__(self, sweep: Sweep, router: NodeRouter, options: ServerOptions) -> None:
        self._sweep, self._router, self._awake = sweep, router, time.monotonic()
        self._timeout, self._reconnect = parse_duration(options.timeout), parse_duration(options.reconnect)
        self._num_finished: Counter[int | None] = Counter()
        self._half_finished: dict[int | None, float] = {}
        """When half of a group had. None stands for all nodes, and counts for one that has no peers."""

    def note_finished(self, node: Node) -> None:
        for group in {None, node.group}:
            self._num_finished[group] += 1
            if 2 * self._num_finished[group] >= len(self._sweep.nodes if group is None else self._sweep.groups[group]):
                self._half_finished.setdefault(group, time.monotonic())

    def inspect(self) -> Iterator[tuple[Node, Failure, str]]:
        """The nodes to give up on."""
        now = time.monotonic()
        paused, self._awake = now - self._awake, now
        if paused > HEARTBEAT_SECONDS:
            self._router.allow_for_pause(paused)
            self._router.last_joined = min(self._router.last_joined + paused, now)
            self._half_finished = {group: since + paused for group, since in self._half_finished.items()}
        for node in self._sweep.nodes:
            if not node.is_gone and (trouble := self._trouble_of(node, now)):
                yield node, *trouble

    def silent_nodes(self, but: Container[Node]) -> dict[Node, float]:
        """With their seconds of silence, long before they are given up."""
        now, connections = time.monotonic(), {node: self._router.connection_of(node) for node in self._sweep.nodes}
        quiet = {node: now - each.heard for node, each in connections.items() if each and not node.is_gone}
        return {node: seconds for node, seconds in quiet.items() if seconds > SILENT_SECONDS and node not in but}

    def _trouble_of(self, node: Node, now: float) -> tuple[Failure, str] | None:
        timeout = self._timeout
        if not (connection := self._router.connection_of(node)):
            is_late = now - self._router.last_joined > timeout
            return (Failure.STALLED, f"did not join within {timeout:g} s") if is_late else None
        if connection.broken_since and now - connection.broken_since > self._reconnect:
            return Failure.LOST, "was lost: its connection broke and did not come back"
        if now - connection.heard > max(timeout, SILENT_SECONDS):
            return Failure.STALLED, f"was frozen or cut off for {now - connection.heard:.0f} s"
        if node.ended:
            return None
        if now - connection.progressed > max(timeout, 0 if node.ranks else LOADING_SECONDS):
            return Failure.STALLED, f"made no progress for {now - connection.progressed:.0f} s"
        has_peers = node.group is not None and len(self._sweep.groups[node.group]) > 1
        if now - self._half_finished.get(node.group if has_peers else None, now) > timeout:
            return Failure.STALLED, f"had not finished {timeout:g} s after half of the nodes had"
        return None
