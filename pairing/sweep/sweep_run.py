"""A sweep on the coordinator: hands out the job, counts the votes, and runs the pairings on the same port."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import structlog
from grpc import StatusCode as Code

from pairing.attribution.attributions import BeyondRounding
from pairing.compare.trace import Trace
from pairing.config.comparison import Comparison
from pairing.config.network import ServerOptions
from pairing.config.options import parse_duration
from pairing.errors import Failure, UsageError
from pairing.pair.coordinator.router import Connection, PeerId, Refusal, Router
from pairing.pair.coordinator.runs import TICK_SECONDS, Check, PairedRun, Stops, end_of
from pairing.pair.coordinator.supervisor import capacity_in
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.probe.keys import Role, WorkloadKind
from pairing.record import Event
from pairing.report.liveness import Liveness
from pairing.report.outputs import write_outputs
from pairing.store.events import Ended, Failed, Sized, Started, Struck, parse_event
from pairing.store.folder import Journal, RunFolder
from pairing.store.handshake import Joined
from pairing.sweep.admission import NodeRouter, NodeWatchdog
from pairing.sweep.disputes import next_pairings
from pairing.sweep.jobs import ROUNDS_OF, rounds_to_pair, with_faults_of
from pairing.sweep.node_verdicts import differences_between, judge_nodes, misaimed_fault_in
from pairing.sweep.nodes import (
    Dissent,
    Node,
    NodeConnected,
    NodeEnded,
    NodeJoined,
    Pairing,
    PairingBegan,
    RoundsDone,
    sweep_of,
)
from pairing.sweep.outcomes import outcome_of, unwritable_pairing
from pairing.sweep.sweep_traces import node_to_save, ranks_in, save_trace
from pairing.sweep.voting import Vote
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import rules_of

log = structlog.get_logger()
_TALLY_SECONDS = 1, 30
"""The counts of rounds are stored after a hundredth of the time so far, within these bounds."""
_LEFT_EARLY = Judgement(
    Verdict.INCONCLUSIVE, "It did its rounds, and left before the sweep ended.", "read its verdict in the run folder"
)


class SweepRun:
    def __init__(
        self,
        journal: Journal,
        options: ServerOptions,
        workload: WorkloadKind | None,
        trace: Trace | None,
        save_to: Path | None,
    ) -> None:
        self._journal, self._state, self._sweep = journal, journal.state, sweep_of(journal.state)
        self._options, self._save_to = options, save_to
        self._router = NodeRouter(self._sweep, ranks_in(trace)[0].workload if trace else workload)
        self._router.on_connected, self._router.on_message = self._on_connected, self._on_message
        self._watchdog = NodeWatchdog(self._sweep, self._router, options)
        self._jobs: dict[Node, Comparison] = {}
        self._joining: dict[Node, list[Joined]] = defaultdict(list)
        self._to_come = set(self._sweep.nodes)
        """Those that may yet join any group."""
        self._votes: list[Vote] = []
        self._pairs: dict[int, PairedRun] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._told: set[Node] = set()
        self._began = self._tallied = time.monotonic()
        self._has_news = False
        if trace:
            self._votes.append(Vote(trace.manifest.rounds))
            journal.record(NodeJoined(group=0, ranks=ranks_in(trace)))

    def router_for(self, hello: pb.Hello) -> Router:
        if not hello.pairing:
            return self._router
        if hello.pairing not in self._pairs:
            raise Refusal(Code.FAILED_PRECONDITION, "that pairing has ended")
        return self._pairs[hello.pairing].router_for(hello)

    def liveness(self) -> Liveness:
        silent = {} if self._state.ended else self._watchdog.silent_nodes(but=self._told)
        troubles = [f"{node.title} has been frozen or cut off for {seconds:.0f} s." for node, seconds in silent.items()]
        troubles += filter(None, (pair.liveness().stalled for pair in self._pairs.values()))
        return Liveness(True, " ".join(troubles[:3]), {node.name: "stalled" for node in silent})

    async def supervise(self, signals: Stops, checks: Sequence[Check]) -> None:
        while not (signals or self._state.ended or self._is_done()):
            await asyncio.sleep(TICK_SECONDS)
            for failed in filter(None, (check() for check in checks)):
                node = self._sweep.nodes[failed.rank or 0]
                self._end_node(node, failed.failure, f"was lost: its {failed.detail}", is_gone=True)
            for node, failure, detail in self._watchdog.inspect():
                self._end_node(node, failure, detail, is_gone=True)
            shortest, longest = _TALLY_SECONDS
            if (now := time.monotonic()) - self._tallied > min(max((now - self._began) / 100, shortest), longest):
                self._tally()
            if self._has_news:
                self._act_on_news(signals)
        is_cut_short = not self._is_done()
        await asyncio.gather(*self._tasks)
        self._tally()
        stop = next((f"stopped by {name}" for name, _ in signals), None)
        self._journal.record(Ended(cut_short=stop if is_cut_short else None))

    async def shut_down(self, restart: bool) -> None:
        self._router.is_closing = True
        for node, judgement in judge_nodes(self._state).items():
            self._tell(node, judgement)
        await self._router.wait_for_hang_ups()
        if self._save_to and (clear := node_to_save(self._state)) and clear.group is not None:
            save_trace(self._save_to, self._jobs[clear], clear, self._votes[clear.group].majorities)

    def _is_done(self) -> bool:
        return not (self._has_news or self._pairs) and all(node.ended for node in self._sweep.nodes)

    def _on_connected(self, connection: Connection) -> None:
        node, hello = self._sweep.nodes[connection.peer_id.node], connection.hello
        self._journal.record(NodeConnected(node=node.number, host=hello.host, part=hello.part))
        if problem := misaimed_fault_in(self._state):
            return self._journal.record(Ended(cut_short=problem))
        try:
            job = ROUNDS_OF[WorkloadKind(hello.workload)].job_for(self._state.started.job, capacity_in(hello))
        except UsageError as error:
            return self._end_node(node, Failure.USAGE, str(error), is_gone=True)
        if not self._jobs:
            self._journal.record(Sized(job=job))
        self._jobs[node] = job
        assignment = pb.Assignment(
            job=with_faults_of(job, node).model_dump_json(),
            timeout_seconds=parse_duration(self._options.timeout),
            reconnect_seconds=parse_duration(self._options.reconnect),
            command_label=self._router.command_label(hello),
        )
        return connection.post(pb.Message(assignment=assignment))

    def _on_message(self, peer_id: PeerId, message: pb.Message) -> None:
        node = self._sweep.nodes[peer_id.node]
        if self._state.ended or node.is_gone:
            return
        if message.HasField("exit"):
            outcome, failure = message.exit, Failure(message.exit.failure) if message.exit.failure else None
            is_gone = outcome.was_asked_to_stop or failure is Failure.USAGE
            self._end_node(node, failure, outcome.detail, outcome.output, is_gone=is_gone)
        elif message.HasField("round") and node.group is not None and not node.ended:
            vote = self._votes[node.group]
            self._record(vote.cast(node.number, message.round))
            self._record(vote.close_rounds(len(self._to_come)))
        elif message.HasField("event"):
            self._on_event(node, parse_event(message.event))
        else:
            raise ValueError(f"a node sends no {message.WhichOneof('body')} now")

    def _on_event(self, node: Node, event: Event) -> None:
        match event:
            case Joined() if node in self._to_come:
                self._joining[node].append(event)
                if len(self._joining[node]) >= event.num_ranks:
                    self._join(node, tuple(sorted(self._joining.pop(node), key=lambda each: each.rank)))
            case BeyondRounding():
                self._journal.record(event.model_copy(update={"node": node.number}))
            case Struck():
                if event not in self._state.all(Struck):
                    self._journal.record(event)
            case _:
                raise ValueError("a node sends no such event now")

    def _join(self, node: Node, ranks: tuple[Joined, ...]) -> None:
        if problem := _not_its_own_gpu(node, ranks, self._sweep.nodes):
            return self._end_node(node, Failure.USAGE, problem, is_gone=True)
        groups = self._sweep.groups
        group = next((each for each in groups if not differences_between(groups[each][0].ranks, ranks)), len(groups))
        if group == len(self._votes):
            self._votes.append(Vote())
        self._votes[group].join(node.number)
        self._journal.record(NodeJoined(node=node.number, group=group, ranks=ranks))
        return self._close_rounds_without(node)

    def _end_node(self, node: Node, failure: Failure | None, detail: str, output: str = "", *, is_gone: bool) -> None:
        if node.is_gone or node in self._told:
            return
        if failure:
            log.warning("a node failed", node=node.title, why=detail)
        elif not node.ranks:
            raise ValueError("a node ended before it joined")
        else:
            self._watchdog.note_finished(node)
        if node.group is not None:
            self._votes[node.group].leave(node.number)
        self._record([NodeEnded(node=node.number, failure=failure, detail=detail, output=output, is_gone=is_gone)])
        self._close_rounds_without(node)

    def _close_rounds_without(self, node: Node) -> None:
        self._to_come.discard(node)
        for vote in self._votes:
            self._record(vote.close_rounds(len(self._to_come)))

    def _record(self, news: Iterable[Event]) -> None:
        has_a_new_outlier = False
        for event in news:
            has_a_new_outlier |= isinstance(event, Dissent) and not self._sweep.nodes[event.node].dissent
            self._journal.record(event)
            self._has_news = True
        if has_a_new_outlier:  # It is a suspect only once the others are known to have done that round.
            self._tally()

    def _tally(self) -> None:
        counts, self._tallied = dict[int, tuple[int, int]](), time.monotonic()
        for node in self._sweep.nodes:
            if node.group is not None:
                vote = self._votes[node.group]
                now = vote.rounds_done[node.number], vote.rounds_compared(node.number)
                counts |= {node.number: now} if now != (node.rounds_done, node.rounds_compared) else {}
        if counts:
            self._record([RoundsDone(nodes=counts)])

    def _act_on_news(self, signals: Stops) -> None:
        """A node that is convicted or given up hears so at once, since nothing more is asked of it."""
        if any(node.ended for node in self._sweep.nodes):
            self._tally()
            has_usage_problem = bool(rules_of(self._state).usage_problem)
            for node, judgement in judge_nodes(self._state).items():
                if node.is_gone and node.ended and not (node.ended.failure or judgement.culprit):
                    self._tell(node, _LEFT_EARLY)
                elif judgement.culprit or (node.is_gone and not has_usage_problem):
                    self._tell(node, judgement)
            for suspect, reference in next_pairings(self._sweep):
                self._begin_pairing(suspect, reference, signals)
        self._has_news = False

    def _begin_pairing(self, suspect: Node, reference: Node, signals: Stops) -> None:
        number, nodes = len(self._sweep.pairings) + 1, {Role.REFERENCE: reference.number, Role.SUSPECT: suspect.number}
        self._journal.record(PairingBegan(number=number, nodes=nodes, rounds=rounds_to_pair(suspect, reference)))
        if self._state.ended:  # The disk is full.
            return
        pairing, workload = self._sweep.pairings[-1], suspect.ranks[0].workload
        job = ROUNDS_OF[workload](self._jobs[suspect]).job_of(pairing)
        started = Started(job=job, node_names=pairing.names, command_line=self._state.started.command_line)
        try:
            journal = Journal(RunFolder.create(self._journal.folder.path / pairing.folder), started, write_outputs)
        except UsageError as error:
            log.warning("cannot pair", suspect=suspect.title, why=str(error))
            self._record([unwritable_pairing(pairing, str(error).rpartition(": ")[2])])
            return
        self._pairs[number] = PairedRun(journal, self._options)
        log.info("pairing", suspect=suspect.title, reference=reference.title, out=str(journal.folder.path))
        for role, node in pairing.nodes.items():
            self._post(node, pb.Message(pairing=pb.Pairing(number=number, role=role)))
        self._tasks.add(asyncio.create_task(self._pair(pairing, journal, signals)))

    async def _pair(self, pairing: Pairing, journal: Journal, signals: Stops) -> None:
        def lost_node() -> Failed | None:
            lost = (role for role, node in pairing.nodes.items() if node.is_gone)
            return next((Failed(failure=Failure.LOST, role=role, detail="was lost") for role in lost), None)

        try:
            await self._pairs[pairing.number].supervise(signals, [lost_node])
            await self._pairs[pairing.number].shut_down(restart=False)
            self._record([outcome_of(pairing, journal.state, journal.folder)])
        finally:
            del self._pairs[pairing.number]

    def _tell(self, node: Node, judgement: Judgement) -> None:
        if node not in self._told:
            self._told.add(node)
            self._post(node, pb.Message(end=end_of(self._state, node.title, judgement, is_about_it=True)))

    def _post(self, node: Node, message: pb.Message) -> None:
        if connection := self._router.connection_of(node):
            connection.post(message)


def _not_its_own_gpu(node: Node, ranks: Sequence[Joined], nodes: Sequence[Node]) -> str | None:
    """On one host a node is named after its GPU, and a script may choose another device."""
    if not node.part.startswith("GPU"):
        return None
    if any(each.device.kind == "cpu" for each in ranks):
        return "the command computes on the CPU, and not on that GPU; to test the CPU, pass --device cpu"
    taken = {device.id for other in nodes for device in other.devices}
    chosen = (device.id for each in ranks for device in each.devices if device.id in taken)
    return next((f"the command chose {each}, which another node has" for each in chosen), None)
