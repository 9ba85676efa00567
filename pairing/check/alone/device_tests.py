"""Has a stored block tested in new processes on this host, and records it if the host computes wrongly."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypeVar

from pairing.attribution.attributions import Attribution, IsolatedOperator, attributions_of
from pairing.attribution.conclusions import Conclusion, Convicted, conclude
from pairing.attribution.operator_tests import lone_core
from pairing.attribution.progress import Obstacle, Progress, Steps, TesterId
from pairing.attribution.reproducer import next_folder
from pairing.attribution.requests import Parcel
from pairing.attribution.tester_process import TesterProcess
from pairing.check.alone.stored_block import BlockInvestigation, Place, StoredBlock
from pairing.check.check_events import Miscomputed
from pairing.compare.mismatch import Mismatch
from pairing.operators.logged import Operator
from pairing.probe.keys import Role
from pairing.store.folder import Journal

_SECONDS_FOR_A_STAGE = 40
_SECONDS_UNTIL_STUCK = 600
_T = TypeVar("_T")


class TestedOperator(NamedTuple):
    conclusion: Conclusion
    operator: IsolatedOperator | None


class DeviceTests:
    def __init__(self, journal: Journal, deadline: float, tell: Callable[[str], object]) -> None:
        self._journal, self._deadline, self._tell = journal, deadline, tell

    def depends_on_layout(self, stored: StoredBlock, rank: int, position: int, other: Operator) -> bool:
        self._tell(f"running {other.name} alone, with its inputs laid out as in each run")
        tester = TesterId(Role.SUSPECT, rank)
        try:
            return _converse(stored, stored.depends_on_layout(tester, position, other), {tester: Place(rank)})
        except Obstacle:
            return False

    def investigate(self, stored: StoredBlock, mismatch: Mismatch, position: int | None) -> TestedOperator:
        """As a watch tests a hit. Only a host that computes wrongly gets an attribution on record."""
        self._tell("running its operators alone, in a new process, on each core or device")
        journal, rank = self._journal, mismatch.rank
        concluded: list[Conclusion] = []

        def record(found: Attribution) -> None:
            if concluded and concluded[0].is_miscomputed:
                journal.record(found.swapped() if concluded[0].culprit is Role.REFERENCE else found)

        def on_conclusion(conclusion: Conclusion) -> Path:
            folder = journal.folder.path / next_folder(attributions_of(journal.state).all, start.number)
            concluded.append(conclusion)
            progress.store()
            if conclusion.is_miscomputed:
                journal.record(self._miscomputed(stored, investigation, conclusion))
            return folder

        start = Attribution(number=len(attributions_of(journal.state).all) + 1, mismatch=mismatch, ranks=(rank,))
        seconds = min(max(self._deadline - time.monotonic(), 0), _SECONDS_FOR_A_STAGE)
        investigation = BlockInvestigation(stored, rank, position, progress := Progress(start, record, seconds))
        held = [each.id for each in (stored.device, *stored.other_gpus.values())]
        _converse(stored, investigation.steps(held, on_conclusion), investigation.addresses)
        untested = Conclusion("not-reproduced", investigation.obstacle)
        return TestedOperator(concluded[0] if concluded else untested, progress.found.operator)

    def _miscomputed(
        self, stored: StoredBlock, investigation: BlockInvestigation, conclusion: Conclusion
    ) -> Miscomputed:
        """Whichever device errs is stored as the suspect, since no user chose the roles."""
        found = investigation.progress.found
        if not (role := conclusion.culprit):
            return Miscomputed(detail=conclusion.detail, attribution=found.number)
        if role is Role.REFERENCE:
            conclusion = conclude(found := found.swapped(), None)
        rank, place = investigation.addresses[investigation.testers[role]]
        alone, ranks = lone_core(found, Role.SUSPECT), self._journal.state.handshake.ranks[Role.SUSPECT]
        convicted = Convicted(
            role=Role.SUSPECT,
            host=ranks[rank].host,
            rank=rank,
            device=stored.device if place is None else stored.other_gpus.get(place, stored.device),
            core=alone.core if alone else None,
            evidence=conclusion.evidence,
        )
        return Miscomputed(detail=conclusion.detail, attribution=found.number, convicted=convicted)


def _converse(stored: StoredBlock, steps: Steps[_T], places: Mapping[TesterId, Place]) -> _T:
    """Answers a procedure's requests. A tester that is stuck is ended, which is an obstacle like any other."""
    testers: dict[Place, TesterProcess] = {}

    def ask(place: Place, request: Parcel) -> Parcel:
        if place not in testers:
            testers[place] = TesterProcess(stored.launch, place.place)
            stack.callback(testers[place].close)
        (timer := threading.Timer(_SECONDS_UNTIL_STUCK, testers[place].close)).start()
        try:
            return testers[place].ask(request)
        finally:
            timer.cancel()

    with ExitStack() as stack:
        try:
            requests = next(steps)
            while True:
                requests = steps.send({each: ask(places[each], request) for each, request in requests.items()})
        except StopIteration as end:
            result: _T = end.value
            return result
