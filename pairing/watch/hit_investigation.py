"""Hands one hit's saved call to attribution."""

from collections.abc import Sequence

from pairing.attribution.attributions import Attribution, IsolatedOperator
from pairing.attribution.investigation import Investigation
from pairing.attribution.progress import Progress, Steps, TesterId, ask_one
from pairing.attribution.requests import OperatorCase
from pairing.sampling.routes import Route
from pairing.watch.messages import FetchCase
from pairing.watch.watch_events import Hit
from pairing.watch.watched_nodes import TesterAddress


class HitInvestigation(Investigation[TesterAddress]):
    def __init__(
        self,
        hit: Hit,
        suspect: TesterAddress,
        witnesses: Sequence[TesterAddress],
        progress: Progress[Attribution],
        *,
        needs_a_rate: bool,
    ) -> None:
        is_intermittent = hit.route is Route.REPEAT
        super().__init__(
            suspect,
            witnesses,
            progress,
            is_intermittent=is_intermittent,
            needs_a_rate=needs_a_rate,
            likely_core=hit.place,
        )
        self.hit = hit

    def fetch(self, suspect: TesterId) -> Steps[tuple[OperatorCase, IsolatedOperator]]:
        case = yield from ask_one(suspect, FetchCase(number=self.hit.case or 0), OperatorCase)
        return case, IsolatedOperator.of(case.call.name, self.hit.source, self.hit.rank, case.call.inputs)
