"""The fields that a watch adds to the result."""

from pairing.probe.keys import Phase
from pairing.record import Record
from pairing.watch.job.channel import Check
from pairing.watch.watch_rules import Suspicion


class CheckCounts(Record):
    runs: int
    wrong: int


class WatchCoverage(Record):
    """`checkable` and `checked` are shares of the job's compute."""

    checkable: float
    checked: float
    kernels: int
    kernels_checked: int
    unseen: list[str]


class HitResult(Record):
    check: Check
    host: str
    rank: int | None
    """None for replicas that differ with no majority. `host` then lists all of theirs."""
    step: int
    phase: Phase
    site: str
    source: str | None
    outcome: str
    detail: str
    seconds_to_conclude: float | None


class WatchFields(Record):
    checks: dict[Check, CheckCounts] = {}
    coverage: WatchCoverage | None = None
    overhead: float = 0
    hits: list[HitResult] = []
    watched: bool = False


def hit_result(suspicion: Suspicion) -> HitResult:
    hit, concluded = suspicion
    facts = hit.model_dump(include={"check", "host", "rank", "step", "phase", "site", "source"})
    facts |= {"host": ", ".join(hit.tied), "rank": None} if hit.tied else {}
    seconds = max(concluded.time - hit.time, 0) if concluded else None
    return HitResult(
        **facts, outcome=suspicion.outcome, detail=concluded.detail if concluded else "", seconds_to_conclude=seconds
    )
