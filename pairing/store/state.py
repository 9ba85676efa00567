"""Everything that is known about a run so far, folded from its events. Each part has a module of its own."""

from collections.abc import Iterable
from copy import copy

from pairing.config.job import earliest
from pairing.errors import Failure, UsageError
from pairing.probe.keys import Role, Workload, layer_of
from pairing.store.events import (
    Checkpointed,
    Covered,
    Ended,
    Event,
    Failed,
    Joined,
    NodeJoined,
    Resumed,
    RunKind,
    Sized,
    Started,
    Step,
    Untrained,
)
from pairing.store.findings import Findings
from pairing.store.handshake import Handshake
from pairing.store.series import Cell, Series
from pairing.store.sweep import Sweep
from pairing.store.training import Training


class RunState:
    def __init__(self, started: Started) -> None:
        self.started, self.kind, self.job = started, started.kind, started.job
        self.injected = started.job.inject + started.trace_injected
        self.handshake = Handshake(started.roles)
        self.training = Training(started.roles, started.job.has_rounds)
        self.findings = Findings(started.job.mode if self.is_pair else None)
        self.series = Series()
        self.sweep = Sweep(started.nodes) if started.nodes else None
        self.covered: Covered | None = None
        self.untrained: Untrained | None = None
        self.checkpoint: Checkpointed | None = None
        self.failure: Failed | None = None
        self.ended: Ended | None = None
        self.interruptions: list[Failed | None] = []
        """What stopped the run before each time that it resumed, where that is known."""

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
            case Sized():
                self.job = event.job
            case Joined():
                self.handshake.add(event)
            case NodeJoined():
                self.handshake.workload = event.ranks[0].workload
            case Step():
                self.series.add(event, self._where_errors_began(event))
            case Covered():
                self.covered = event
            case Untrained():
                self.untrained = self.untrained or event
            case Checkpointed():
                self.checkpoint = event
            case Failed():
                self.failure = self.failure or event  # Later failures follow from the first.
            case Ended():
                self.ended = event
            case Resumed():
                self.interruptions.append(self.failure)
                self.failure = self.ended = None
        self.training.apply(event)
        self.findings.apply(event)
        if self.sweep:
            self.sweep.apply(event)

    def as_if_killed(self) -> "RunState":
        """A copy to judge by, in which the evidence so far is all that there will be."""
        state, findings = copy(self), copy(self.findings)
        state.findings, findings.attributions = findings, list(findings.attributions)
        findings.cut_off_attribution()
        return state

    @property
    def is_pair(self) -> bool:
        return self.kind is RunKind.PAIR

    @property
    def compares(self) -> bool:
        return len(self.kind.roles) == 2

    @property
    def is_script(self) -> bool:
        return self.handshake.workload is Workload.SCRIPT

    @property
    def num_ranks(self) -> int:
        return max(self.job.num_ranks, *map(len, self.handshake.ranks.values()))

    @property
    def planned_steps(self) -> int | None:
        is_built_in = self.handshake.workload is Workload.BUILT_IN
        return earliest(self.job.planned_steps, self.job.max_steps) if is_built_in else self.job.step_limit

    @property
    def usage_problem(self) -> str | None:
        """What a worker found wrong with the job, where the coordinator could not have known."""
        if self.sweep:
            problem = None
            for ended in (node.ended for node in self.sweep.nodes if node.is_connected):
                if not (ended and ended.failure is Failure.USAGE):
                    return None
                problem = problem or ended.detail
            return problem
        if not (failed := self.failure) or failed.failure is not Failure.USAGE:
            return None
        return f"on the {failed.role}: {failed.detail}" if self.is_pair else failed.detail

    @property
    def output(self) -> str:
        """The end of what a failed command printed. In a sweep, that of the first node that has any."""
        ends = [node.ended for node in self.sweep.nodes] if self.sweep else [self.failure]
        return next((each.output for each in ends if each and each.output), "")

    def hosts(self, role: Role) -> str:
        names = sorted({joined.host for joined in self.handshake.ranks[role].values()})
        return ", ".join(names) or (f"the {role}" if self.is_pair else "this host")

    def _where_errors_began(self, step: Step) -> Iterable[Cell]:
        if self.findings.isolates_errors:
            return [(each.rank, each.phase, each.layer, each.tensors) for each in step.mismatched]
        if self.findings.drifted_apart:
            return []
        if first := self.findings.first_in(step.step):
            return [(each.rank, each.phase, layer_of(each.site), 1) for each in first.mismatches]
        alarms = (alarm for alarm in self.training.alarms[-len(self.job.guard) :] if alarm.step == step.step)
        places = {(each.rank, each.phase, layer_of(each.site or "")) for each in alarms}
        return [(rank, phase, layer, 1) for rank, phase, layer in places if rank is not None and phase]
