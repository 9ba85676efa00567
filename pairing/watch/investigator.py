"""Has a watch's hits tested, one at a time, and acts on what the tests show."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import structlog

from pairing.attribution.attributions import Attribution, Stage, attributions_of
from pairing.attribution.conclusions import Conclusion, Convicted, lead_to_trust
from pairing.attribution.operator_tests import lone_core
from pairing.attribution.progress import Conversation, Progress, TesterId
from pairing.attribution.reproducer import next_folder
from pairing.attribution.requests import Parcel, Problem
from pairing.compare.mismatch import Mismatch
from pairing.config.options import parse_duration
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import Assembler, in_parts
from pairing.probe.keys import Role
from pairing.report.summary import headline
from pairing.sampling.routes import Route
from pairing.store.folder import Journal
from pairing.verdict.rules import judge
from pairing.watch.hit_investigation import HitInvestigation
from pairing.watch.messages import Order
from pairing.watch.watch_events import Concluded, Deferred, Hit, OnFault
from pairing.watch.watched_nodes import TesterAddress, WatchedNode, witnesses_for

log = structlog.get_logger()
_SECONDS_FOR_A_TESTER = 300
"""Beyond what a request itself may take: to import torch, or to compute in float64."""
_LIKELIEST_FIRST = (Route.REPEAT, Route.FLOAT64, Route.SHUFFLE, Route.WITHOUT_NANS)
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 3600
"""Between the cases of an operator whose hits come to nothing."""


class Investigator:
    def __init__(self, journal: Journal, nodes: Mapping[int, WatchedNode], on_fault: OnFault) -> None:
        self._journal, self._nodes, self._on_fault = journal, nodes, on_fault
        self._queue: list[Hit] = []
        self._deferred: list[Hit] = []
        self._current: tuple[HitInvestigation, Conversation] | None = None
        self._assemblers: dict[TesterId, Assembler] = defaultdict(Assembler)
        self._heard = 0.0
        self._settled: set[tuple[object, ...]] = set()
        """The operators that need no more cases: each by itself, or with the one device that it is settled on."""
        self._num_fruitless: Counter[str] = Counter()
        self.standing: list[Order] = []
        """For nodes that join later."""

    @property
    def is_busy(self) -> bool:
        return bool(self._current or self._queue or any(self._is_testable(each) for each in self._deferred))

    def record(self, hit: Hit) -> Hit:
        hit = hit.model_copy(update={"number": len(self._journal.state.all(Hit)) + 1})
        self._journal.record(hit)
        log.warning("a check failed", **hit.model_dump(mode="json", include={"check", "site", "host", "rank", "step"}))
        return hit

    def add(self, hit: Hit) -> None:
        """Healthy kernels can fail a check by another route, so such a hit goes on record only after its test.

        One that waits behind another of its operator goes on record at its turn, since that may yet explain it.
        """
        ahead = [*self._queue, *([self._current[0].hit] if self._current else [])]
        is_news = hit.route is Route.REPEAT and not self._is_settled(hit) and all(x.site != hit.site for x in ahead)
        self._queue.append(self.record(hit) if is_news else hit)

    def to_all(self, order: Order) -> None:
        self.standing.append(order)
        for node in self._nodes.values():
            node.order(order)

    def tick(self, *, may_begin: bool) -> None:
        if self._current:
            investigation, conversation = self._current
            is_late = time.monotonic() > self._heard + conversation.seconds_granted + _SECONDS_FOR_A_TESTER
            for tester in list(filter(conversation.awaits, conversation.requests)):
                if conversation.awaits(tester) and (is_late or investigation.addresses[tester].node.is_gone):
                    self._answer(tester, Problem(detail="its node did not answer"))
            return
        self._queue += [each for each in self._deferred if self._is_testable(each)]
        self._deferred = [each for each in self._deferred if not self._is_testable(each)]
        for hit in list(filter(self._is_settled, self._queue)):
            self._queue.remove(hit)
            self._nodes[hit.node].order(Order(what="discard", case=hit.case or 0))
        self._queue.sort(key=lambda each: _LIKELIEST_FIRST.index(each.route))
        if self._queue and may_begin:
            hit = self._queue.pop(0)
            self._begin(self.record(hit) if hit.route is Route.REPEAT and not hit.number else hit)

    def on_part(self, node: WatchedNode, part: pb.Part) -> None:
        """An answer that was given up on is dropped."""
        if self._current:
            investigation, conversation = self._current
            sender = TesterAddress(node, part.rank, part.place if part.HasField("place") else None)
            for tester in filter(conversation.awaits, conversation.requests):
                if investigation.addresses[tester] == sender:
                    if answer := self._assemblers[tester].add(part):
                        self._answer(tester, answer)
                    return

    def _answer(self, tester: TesterId, answer: Parcel) -> None:
        assert self._current
        self._heard = time.monotonic()
        self._current[1].answer(tester, answer)

    def _is_testable(self, hit: Hit) -> bool:
        return self._nodes[hit.node].job_ended_at is not None

    def _is_settled(self, hit: Hit) -> bool:
        return not self._settled.isdisjoint({(), (hit.site, hit.route), (hit.site, hit.node, hit.device)})

    def _begin(self, hit: Hit) -> None:
        def record(found: Attribution) -> None:
            if investigation and investigation.hit.number:
                self._journal.record(found)

        def send(tester: TesterId, request: Parcel) -> None:
            assert investigation
            node, rank, place = investigation.addresses[tester]
            self._assemblers.pop(tester, None)
            for message in in_parts(request, rank, place):
                node.connection.post(message)

        investigation: HitInvestigation | None = None
        state, nodes = self._journal.state, list(self._nodes.values())
        mismatch = Mismatch(step=hit.step, ordinal=0, rank=hit.rank, phase=hit.phase, site=hit.site)
        start = Attribution(number=len(attributions_of(state).all) + 1, mismatch=mismatch, ranks=(hit.rank,))
        is_a_gpu = hit.device and hit.device.kind != "cpu"
        suspect = TesterAddress(self._nodes[hit.node], hit.rank, hit.place if is_a_gpu else None)
        progress = Progress(start, record, parse_duration(state.job.attribution_budget))
        needs_a_rate = self._on_fault == "correct"
        investigation = HitInvestigation(
            hit, suspect, witnesses_for(suspect, nodes), progress, needs_a_rate=needs_a_rate
        )
        held = [each.device.id for each in suspect.node.ranks.values()]
        held += [
            each.device.id for witness in witnesses_for(suspect, nodes)[:3] for each in witness.node.ranks.values()
        ]
        steps = investigation.steps(held, partial(self._on_conclusion, investigation))
        self._current, self._heard = (investigation, Conversation(steps, send, self._finish)), time.monotonic()
        self._current[1].begin()

    def _finish(self) -> None:
        assert self._current
        (investigation, _), self._current = self._current, None
        hit, node = investigation.hit, self._nodes[investigation.hit.node]
        if why := investigation.obstacle:
            is_a_gpu = hit.device and hit.device.kind != "cpu"
            can_wait = is_a_gpu and node.job_ended_at is None and not node.is_gone
            if not hit.number and hit.route is Route.FLOAT64:
                hit = self.record(hit)
            if investigation.hit.number and attributions_of(self._journal.state).under_way:
                investigation.progress.store(stage=Stage.DONE, obstacle=why)
            if can_wait:
                self._deferred.append(hit)
                if hit.number:
                    self._journal.record(Deferred(hit=hit.number, why=why))
            else:
                if hit.number:
                    self._journal.record(Concluded(hit=hit.number, outcome="undecided", detail=why))
                self._try_again_later(hit)
        if hit not in self._deferred:
            node.order(Order(what="discard", case=hit.case or 0))
        if why or not self._queue:
            for each in self._nodes.values():
                each.order(Order(what="release"))

    def _on_conclusion(self, investigation: HitInvestigation, conclusion: Conclusion) -> Path:
        hit, state, found = investigation.hit, self._journal.state, investigation.progress.found
        folder = self._journal.folder.path / next_folder(attributions_of(state).all, found.number)
        if not hit.number and conclusion.outcome == "not-reproduced":
            self._dismiss(hit, investigation)
            return folder
        if not hit.number:
            investigation.hit = hit = self.record(hit)
        investigation.progress.store()
        addresses = {role: investigation.addresses[tester] for role, tester in investigation.testers.items()}
        witness, convicted = addresses.get(Role.REFERENCE), None
        if role := conclusion.culprit:
            joined, core = addresses[role].joined, alone.core if (alone := lone_core(found, role)) else None
            device = hit.device if role is Role.SUSPECT and hit.device else joined.device
            convicted = Convicted(
                role=role, host=joined.host, rank=joined.rank, device=device, core=core, evidence=conclusion.evidence
            )
        facts = {"outcome": conclusion.outcome, "detail": conclusion.detail, "convicted": convicted}
        self._journal.record(Concluded(hit=hit.number, attribution=found.number, witness=_name_of(witness), **facts))
        log.warning("tested", outcome=conclusion.outcome, site=hit.site, host=hit.host, detail=conclusion.detail)
        if role and convicted:
            self._settled.add((hit.site, addresses[role].node.number, convicted.device))
            self._act(addresses[role], convicted, hit.site, lead_to_trust(found, role, investigation.bounds))
        elif conclusion.outcome == "software":
            self._mute(hit.site, *Route)
        elif conclusion.outcome == "diverged":
            self._settled.add((hit.site, hit.node, hit.device))
        if conclusion.outcome in ("not-reproduced", "undecided") or role is Role.REFERENCE:
            self._try_again_later(hit)
        return folder

    def _dismiss(self, hit: Hit, investigation: HitInvestigation) -> None:
        """A healthy kernel does that too, so this route cannot check it. Unless float64 saw a fault that has passed."""
        bounds = investigation.bounds
        if hit.route is Route.FLOAT64 and bounds and bounds.beyond == 0:
            hit, detail = self.record(hit), "its saved rows gave a result within rounding when they were computed again"
            self._journal.record(Concluded(hit=hit.number, outcome="not-reproduced", detail=detail))
            self._try_again_later(hit)
        else:
            self._mute(hit.site, hit.route or Route.SHUFFLE)
            for node in self._nodes.values():
                node.order(Order(what="resume", op=hit.site))

    def _mute(self, operator: str, *routes: Route) -> None:
        self._settled |= {(operator, route) for route in routes}
        self.to_all(Order(what="mute", op=operator, routes=routes))

    def _try_again_later(self, hit: Hit) -> None:
        pause = min(_FIRST_PAUSE * (2 ** min(self._num_fruitless[hit.site], 20) - 1), _LONGEST_PAUSE)
        self._num_fruitless[hit.site] += 1
        for what in ("resume", "focus") if hit.number else ("resume",):
            self._nodes[hit.node].order(Order(what=what, op=hit.site, ranks=[hit.rank], seconds=pause))

    def _act(self, culprit: TesterAddress, convicted: Convicted, operator: str, lead: int | None) -> None:
        state = self._journal.state
        culprit.node.order(Order(what="convicted", text=f"{headline(state)} {judge(state).reason}"))
        self.to_all(Order(what="convicted"))
        if self._on_fault == "correct" and lead:
            ranks = [rank for rank, joined in culprit.node.ranks.items() if joined.device.id == convicted.device.id]
            culprit.node.order(Order(what="correct", op=operator, lead=lead, ranks=ranks or [culprit.rank]))
        elif self._on_fault != "continue":
            self.stop(
                f"{operator} errs too often there for a result to be verified" if self._on_fault == "correct" else ""
            )

    def stop(self, why: str) -> None:
        if () not in self._settled:
            self._settled.add(())
            self.to_all(Order(what="stop", text=why))


def _name_of(witness: TesterAddress | None) -> str:
    if not witness:
        return ""
    core = f", core {witness.place}" if witness.place is not None else ""
    return f"{witness.joined.host}, {witness.joined.device.id}{core}"
