"""A watch's coordinator: admits the nodes, stores what they report, and ends when their jobs and its tests have."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

import structlog
from grpc import StatusCode

from pairing.attribution.conclusions import Outcome
from pairing.pair.coordinator.router import Connection, PeerId, Refusal, Router
from pairing.pair.coordinator.runs import TICK_SECONDS, Stops, end_of
from pairing.pair.coordinator.runs import Check as Inspection
from pairing.pair.coordinator.watchdog import SILENT_SECONDS
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.probe.keys import Phase, Role
from pairing.report.liveness import Liveness
from pairing.report.result import result_json
from pairing.store.events import Ended, Step
from pairing.store.folder import Journal
from pairing.store.handshake import Joined
from pairing.verdict.rules import judge, rules_of
from pairing.watch.investigator import Investigator
from pairing.watch.job.channel import Check
from pairing.watch.messages import FROM_A_NODE, WATCHER, Order, Recomputed, Weights
from pairing.watch.replica_vote import ComparedWeight, ReplicaVote, by_device
from pairing.watch.watch_events import (
    Acted,
    Checking,
    Concluded,
    FromNode,
    Hit,
    JobEnded,
    NodeChecked,
    Unwatched,
    WatchBegan,
    WatchState,
)
from pairing.watch.watched_nodes import WatchedNode

log = structlog.get_logger()
_SECONDS_SILENT, _SECONDS_BROKEN = 60, 20
_SECONDS_FOR_OTHERS = 15
"""How long a first hit waits for a second node to join, and a node whose job has ended for the rest."""
_LONGEST_INTERVAL = 20
"""Between a node's stored totals. That is 4,320 a day, of under 1 KB each."""
_MOST_REPORTED = 8
"""Of the hits that have no saved call, for each kind of check."""
_MOST_WEIGHTS = 3
_WENT_SILENT = "its `pairing watch` went silent"


class WatchRun:
    def __init__(self, journal: Journal, began: WatchBegan, expects_others: bool, has_left: Callable[[], bool]) -> None:
        """`has_left` says whether the node that serves this coordinator has."""
        self._journal, self._state, self._expects_others, self._has_left = (
            journal,
            journal.state,
            expects_others,
            has_left,
        )
        self._router, self._nodes, self._vote = Router((Role.SUSPECT,)), dict[int, WatchedNode](), ReplicaVote()
        self._router.on_connected, self._router.on_message = self._on_connected, self._on_message
        self._investigator = Investigator(journal, self._nodes, began.on_fault)
        self._began = self._stored = self._ticked = time.monotonic()
        self._first_rank_joined = math.inf
        journal.record(began)

    def router_for(self, hello: pb.Hello) -> Router:
        if hello.role != WATCHER or hello.HasField("rank"):
            raise Refusal(StatusCode.INVALID_ARGUMENT, "this is a watch; join it with `pairing watch --coordinator`")
        hello.role = Role.SUSPECT
        return self._router

    def liveness(self) -> Liveness:
        return Liveness(is_alive=True)

    async def supervise(self, signals: Stops, checks: Sequence[Inspection]) -> None:
        """A signal is the job's business. It may go on for a while, and is watched until it has ended."""
        while not (self._state.ended or self._has_left() or self._is_done()):
            await asyncio.sleep(TICK_SECONDS)
            self._tick(time.monotonic())
        self._compare_weights(math.inf)
        for node in self._nodes.values():
            if node.job_ended_at is None:
                has_left = "the coordinator's node left before this one's job had ended"
                self._lose(node, _WENT_SILENT if _seconds_unheard(node) > SILENT_SECONDS else has_left)
        self._store_totals()
        self._journal.record(Ended())

    async def shut_down(self, restart: bool) -> None:
        self._router.is_closing = True
        for node in self._nodes.values():
            self._send_off(node)
        await self._router.wait_for_hang_ups()

    def _is_done(self) -> bool:
        has_ended = all(node.is_gone or node.job_ended_at for node in self._nodes.values())
        return any(node.job_ended_at for node in self._nodes.values()) and has_ended and not self._investigator.is_busy

    def _tick(self, now: float) -> None:
        if now - self._ticked > 1:
            self._router.allow_for_pause(now - self._ticked)
        self._ticked = now
        for node in self._nodes.values():
            connection = node.connection
            if now - connection.heard > _SECONDS_SILENT or now - (connection.broken_since or now) > _SECONDS_BROKEN:
                self._lose(node, _WENT_SILENT)
            elif now > (node.job_ended_at or now) + _SECONDS_FOR_OTHERS and not self._investigator.is_busy:
                self._send_off(node)
        self._compare_weights(now)
        has_company = sum(bool(node.ranks) for node in self._nodes.values()) > 1 or not self._expects_others
        self._investigator.tick(may_begin=has_company or now > self._first_rank_joined + _SECONDS_FOR_OTHERS)
        if now - self._stored > min(max((now - self._began) / 60, 1), _LONGEST_INTERVAL):
            self._stored = now
            self._store_totals()

    def _lose(self, node: WatchedNode, why: str) -> None:
        if not node.is_gone and node.job_ended_at is None:
            self._journal.record(Unwatched(node=node.number, host=node.host, why=why))
        node.is_gone, node.totals = True, node.totals and node.totals.model_copy(update={"is_active": False})

    def _send_off(self, node: WatchedNode) -> None:
        if node.is_gone and node.job_ended_at:
            return
        state, judgement, node.is_gone = self._state, judge(self._state), False
        end = end_of(state, rules_of(state).hosts(judgement), judgement, is_about_it=False)
        if node.job_ended_at is None:
            end.headline = (state.ended and state.ended.cut_short) or "the coordinator has ended"
        node.order(Order(what="result", text=result_json(state)))
        node.connection.post(pb.Message(end=end))
        node.is_gone = True

    def _store_totals(self) -> None:
        watch = self._state.part(WatchState)
        for node in self._nodes.values():
            if node.totals:
                work = node.totals.work + Checking(runs={Check.REPLICAS: node.replica_checks})
                if (totals := node.totals.model_copy(update={"work": work})) != watch.nodes.get(node.number):
                    self._journal.record(totals)
        if (steps := max((each.steps for each in watch.nodes.values()), default=0)) > self._state.training.steps:
            last = self._state.training.last_step
            self._journal.record(Step(step=steps, seconds=time.time() - (last or self._state.started).time))

    def _on_connected(self, connection: Connection) -> None:
        node = self._nodes[connection.peer_id.node] = WatchedNode(connection)
        for order in self._investigator.standing:
            node.order(order)

    def _on_message(self, peer_id: PeerId, message: pb.Message) -> None:
        node = self._nodes[peer_id.node]
        node.is_gone &= node.job_ended_at is not None
        if message.HasField("part"):
            return self._investigator.on_part(node, message.part)
        said = FROM_A_NODE.validate_json(message.event)
        if isinstance(said, FromNode):
            said = said.model_copy(update={"node": node.number, "host": node.host})
        match said:
            case NodeChecked():
                was_active, node.totals = node.totals and node.totals.is_active, said
                if was_active != said.is_active:
                    self._store_totals()
            case Hit() if said.rank in node.ranks:
                self._investigator.add(said)
            case Weights():
                self._vote.add(node.number, said, time.monotonic())
            case Recomputed():
                self._on_recomputation(node, said)
            case Joined():
                if any(said.rank in each.ranks for each in self._nodes.values()):
                    self._vote.forget()
                node.ranks[said.rank] = said
                self._first_rank_joined = min(self._first_rank_joined, time.monotonic())
                self._journal.record(said)
            case Acted() | Unwatched() | JobEnded():
                self._on_news(node, said)
        return None

    def _on_news(self, node: WatchedNode, news: Acted | Unwatched | JobEnded) -> None:
        self._journal.record(news)
        if isinstance(news, JobEnded):
            node.job_ended_at = time.monotonic()
            self._store_totals()
        elif isinstance(news, Unwatched):
            log.warning("no longer watched", host=node.host, why=news.why)
        elif news.action == "stopped":
            self._investigator.stop(news.detail)

    def _on_recomputation(self, node: WatchedNode, said: Recomputed) -> None:
        hit = _hit_on(node, said.rank, Check.RECOMPUTE, said.step, Phase.FORWARD, "a checkpointed block", said.source)
        if said.is_every_time:
            detail = (
                "the same tensor differed from its first forward pass in 3 steps in a row, as when the block draws "
            )
            self._report(hit, "software", detail + "random numbers or changes its state; it is no longer compared")
        else:
            self._report(hit, "undecided", "its recomputation differed from its first forward pass, but not every time")

    def _compare_weights(self, now: float) -> None:
        for weight in self._vote.close(now):
            for number, _ in weight.holders:
                self._nodes[number].replica_checks += 1
            if weight.odd:
                self._on_unequal_weights(weight)

    def _on_unequal_weights(self, weight: ComparedWeight) -> None:
        """Replicas that have parted stay apart, so each weight is reported once, and a few end the check."""
        earlier = [each.site for each in self._state.all(Hit) if each.check is Check.REPLICAS]
        if Order(what="mute-replicas") in self._investigator.standing or weight.name in earlier:
            return
        place = weight.step, Phase.UPDATE, weight.name, weight.source
        odd = [_hit_on(self._nodes[number], rank, Check.REPLICAS, *place) for number, rank in sorted(weight.odd)]
        hits, (outcome, detail) = by_device(odd, is_tied=weight.is_tied), weight.explain()
        for hit in hits:
            self._report(hit, outcome, detail)
        for number, rank in () if weight.excuse else weight.odd:
            self._nodes[number].order(Order(what="focus", op=Phase.UPDATE, ranks=[rank]))
        if weight.excuse or len({*earlier, weight.name}) == _MOST_WEIGHTS or len(earlier) + len(hits) >= _MOST_REPORTED:
            self._investigator.to_all(Order(what="mute-replicas"))

    def _report(self, hit: Hit, outcome: Outcome, detail: str) -> None:
        """One with no saved call. What software explains is reported once, whichever ranks saw it."""
        hits = {each.number: each for each in self._state.all(Hit) if each.check is hit.check}
        explained = {
            hits[x.hit].source for x in self._state.all(Concluded) if x.hit in hits and x.outcome == "software"
        }
        if hit.source not in explained and len(hits) < _MOST_REPORTED:
            self._journal.record(Concluded(hit=self._investigator.record(hit).number, outcome=outcome, detail=detail))


def _seconds_unheard(node: WatchedNode) -> float:
    return math.inf if node.connection.broken_since else time.monotonic() - node.connection.heard


def _hit_on(node: WatchedNode, rank: int, check: Check, step: int, phase: Phase, site: str, source: str | None) -> Hit:
    device = joined.device if (joined := node.ranks.get(rank)) else None
    facts = {"step": step, "phase": phase, "site": site, "source": source, "device": device}
    return Hit.model_validate(facts | {"node": node.number, "host": node.host, "rank": rank, "check": check})
