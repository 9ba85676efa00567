"""Has a saved call tested in new processes on this host, for a check or for a job's guards."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pairing.attribution.attributions import Attribution
from pairing.attribution.conclusions import Conclusion, Convicted, conclude
from pairing.attribution.investigation import Investigation
from pairing.attribution.operator_tests import lone_core
from pairing.attribution.progress import Steps, TesterId
from pairing.attribution.requests import Parcel
from pairing.attribution.tester_process import HowToLaunch, TesterProcess
from pairing.hardware.inventory import Device
from pairing.probe.keys import Role
from pairing.record import Fact, Record

SECONDS_FOR_A_STAGE = 40
_SECONDS_UNTIL_STUCK = 600
_T = TypeVar("_T")


class Miscomputed(Fact):
    """This host computes an operator wrongly. If no device is convicted, its software may be at fault."""

    event: Literal["miscomputed"] = "miscomputed"
    detail: str
    attribution: int
    convicted: Convicted | None = None


class Place(NamedTuple):
    rank: int
    place: int | None = None
    """One core or GPU. With none, the rank's own."""


class ThisHost(Record):
    """As one rank sees it, and as `where_it_computes` gives it."""

    launch: HowToLaunch
    device: Device
    other_gpus: dict[int, Device]

    def places(self, rank: int) -> tuple[Place, list[Place]]:
        """The suspect, and its witnesses."""
        return Place(rank), [Place(rank, each) for each in self.other_gpus]

    def investigate(self, investigation: Investigation[Place], on_conclusion: Callable[[Conclusion], Path]) -> None:
        held = [each.id for each in (self.device, *self.other_gpus.values())]
        self.converse(investigation.steps(held, on_conclusion), investigation.addresses)

    def miscomputed(self, host: str, investigation: Investigation[Place], conclusion: Conclusion) -> Miscomputed:
        found = as_stored(investigation.progress.found, conclusion)
        if not (role := conclusion.culprit):
            return Miscomputed(detail=conclusion.detail, attribution=found.number)
        if role is Role.REFERENCE:
            conclusion = conclude(found, None)
        (rank, place), alone = investigation.addresses[investigation.testers[role]], lone_core(found, Role.SUSPECT)
        convicted = Convicted(
            role=Role.SUSPECT,
            host=host,
            rank=rank,
            device=self.device if place is None else self.other_gpus.get(place, self.device),
            core=alone.core if alone else None,
            evidence=conclusion.evidence,
        )
        return Miscomputed(detail=conclusion.detail, attribution=found.number, convicted=convicted)

    def converse(self, steps: Steps[_T], places: Mapping[TesterId, Place]) -> _T:
        """Answers a procedure's requests. A tester that is stuck is ended, which is an obstacle like any other."""
        testers: dict[Place, TesterProcess] = {}

        def ask(place: Place, request: Parcel) -> Parcel:
            if place not in testers:
                testers[place] = TesterProcess(self.launch, place.place)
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


def as_stored(found: Attribution, conclusion: Conclusion) -> Attribution:
    """Whichever device errs is stored as the suspect, since no user chose the roles."""
    return found.swapped() if conclusion.culprit is Role.REFERENCE else found
