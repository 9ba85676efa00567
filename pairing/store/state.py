"""Everything that is known about a run so far, folded from its events."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.probe.keys import Role, WorkloadKind
from pairing.record import Event, Fact
from pairing.store.events import Ended, Failed, Resumed, Sized, Started, Step, WorkerJoined
from pairing.store.findings import Findings
from pairing.store.handshake import Handshake, Joined
from pairing.store.kinds import RunKind, workload_class
from pairing.store.series import Series
from pairing.store.training import Training
from pairing.store.workloads import Workload
from pairing.text import with_its_host, with_names

_Fact = TypeVar("_Fact", bound=Fact)
_Part = TypeVar("_Part", bound="Part")


class Part:
    """What one feature makes of a run's events. It is made at the first of its own, and is given all from then on."""

    events: ClassVar[tuple[type[Event], ...]]

    def __init__(self, state: "RunState") -> None: ...

    def apply(self, event: Event) -> None:
        raise NotImplementedError

    def stopped(self) -> Self:
        """What stands if the run stops now. This one stays as it is."""
        return self


@cache
def _parts_that_own(kind: type[Event]) -> list[type[Part]]:
    return [part for part in Part.__subclasses__() if issubclass(kind, part.events)]


class RunState:
    def __init__(self, started: Started) -> None:
        self.started, self.kind = started, started.kind
        self.job: Comparison = started.job
        self.injected = started.job.inject + started.trace_injected
        self.handshake = Handshake(started.roles)
        self.training = Training(started.roles, started.job.has_rounds)
        self.findings = Findings(started.job.mode if self.kind in (RunKind.PAIR, RunKind.DIFF) else None)
        self.series = Series()
        self.workload_kind: WorkloadKind | None = None
        """Known once a rank has joined."""
        self.failure: Failed | None = None
        self.ended: Ended | None = None
        self.interruptions: list[Failed | None] = []
        """What stopped the run before each time that it resumed, where that is known."""
        self._facts: dict[type[Fact], list[Any]] = defaultdict(list)
        self._parts: dict[type[Part], Any] = {}

    @classmethod
    def of(cls, events: Iterable[Event]) -> "RunState":
        stream = iter(events)
        if not isinstance(started := next(stream, None), Started):
            raise UsageError("this run's events do not begin with its start")
        state = cls(started)
        for event in stream:
            state.apply(event)
        return state

    def apply(self, event: Event) -> None:
        match event:
            case Step():
                self.series.add(event, self.findings.origins_in(event), self.findings.frequency_in(event))
            case Fact():
                self._facts[type(event)].append(event)
            case Sized():
                self.job = event.job
            case Joined():
                self.handshake.add(event)
                self.resolve_workload(event.workload)
            case Failed():
                self.failure = self.failure or event  # Later failures follow from the first.
            case Ended():
                self.stop()
                self.ended = event
            case Resumed():
                self.stop()
                self.interruptions.append(self.failure)
                self.failure = self.ended = None
        self.training.apply(event)
        self.findings.apply(event)
        for kind in _parts_that_own(type(event)):
            self.part(kind)
        for part in self._parts.values():
            part.apply(event)

    def all(self, kind: type[_Fact]) -> list[_Fact]:
        return self._facts[kind]

    def last(self, kind: type[_Fact]) -> _Fact | None:
        return next(reversed(self.all(kind)), None)

    def part(self, kind: type[_Part]) -> _Part:
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: _Part = self._parts[kind]
        return part

    def resolve_workload(self, kind: WorkloadKind) -> None:
        self.workload_kind = kind

    @property
    def workload(self) -> "Workload":
        """Before a rank has joined, only the built-in job's own options can tell which it is."""
        kind = self.workload_kind or (WorkloadKind.BUILT_IN if isinstance(self.job, Job) else None)
        return workload_class(kind)(self) if kind else Workload(self)

    def stop(self) -> None:
        """The evidence so far is all that there will be."""
        self._parts = {kind: part.stopped() for kind, part in self._parts.items()}

    def as_if_killed(self) -> "RunState":
        """A copy to judge by."""
        (state := copy.copy(self)).stop()
        return state

    @property
    def compares(self) -> bool:
        return len(self.kind.roles) == 2

    @property
    def num_ranks(self) -> int:
        return max(self.workload.num_ranks, *map(len, self.handshake.ranks.values()))

    def hosts(self, role: Role) -> str:
        """What a reader is to call a side."""
        workers = sorted({each.host for each in self.all(WorkerJoined) if each.role is role})
        known = self.handshake.hosts(role) or ", ".join(workers)
        if node := self.started.node_names.get(role):
            return with_its_host(node, known)
        return known or (f"the {role}" if self.kind in (RunKind.PAIR, RunKind.DIFF) else "this host")

    def with_names(self, text: str) -> str:
        """A sweep's pairing speaks of its nodes, as the sweep does."""
        return with_names(text, {role: self.hosts(role) for role in self.started.node_names})
