"""Has a stored block tested in new processes on this host, and records it if the host computes wrongly."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pairing.attribution.attributions import Attribution, IsolatedOperator, attributions_of
from pairing.attribution.conclusions import Conclusion
from pairing.attribution.progress import Obstacle, Progress, TesterId
from pairing.attribution.reproducer import next_folder
from pairing.attribution.this_host import SECONDS_FOR_A_STAGE, Place, as_stored
from pairing.check.alone.stored_block import BlockInvestigation, StoredBlock
from pairing.compare.mismatch import Mismatch
from pairing.operators.logged import Operator
from pairing.probe.keys import Role
from pairing.store.folder import Journal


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
            return stored.converse(stored.depends_on_layout(tester, position, other), {tester: Place(rank)})
        except Obstacle:
            return False

    def investigate(self, stored: StoredBlock, mismatch: Mismatch, position: int | None) -> TestedOperator:
        """As a watch tests a hit. Only a host that computes wrongly gets an attribution on record."""
        self._tell("running its operators alone, in a new process, on each core or device")
        journal, rank = self._journal, mismatch.rank
        concluded: list[Conclusion] = []

        def record(found: Attribution) -> None:
            if concluded and concluded[0].is_miscomputed:
                journal.record(as_stored(found, concluded[0]))

        def on_conclusion(conclusion: Conclusion) -> Path:
            folder = journal.folder.path / next_folder(attributions_of(journal.state).all, start.number)
            concluded.append(conclusion)
            progress.store()
            if conclusion.is_miscomputed:
                host = journal.state.handshake.ranks[Role.SUSPECT][rank].host
                journal.record(stored.miscomputed(host, investigation, conclusion))
            return folder

        start = Attribution(number=len(attributions_of(journal.state).all) + 1, mismatch=mismatch, ranks=(rank,))
        seconds = min(max(self._deadline - time.monotonic(), 0), SECONDS_FOR_A_STAGE)
        investigation = BlockInvestigation(stored, rank, position, progress := Progress(start, record, seconds))
        stored.investigate(investigation, on_conclusion)
        untested = Conclusion("not-reproduced", investigation.obstacle)
        return TestedOperator(concluded[0] if concluded else untested, progress.found.operator)
