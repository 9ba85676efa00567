"""The kinds of run and of workload, and where the code of each is. This is the only list of them.

That code is imported when it is first asked for. So what every feature stands on imports none of them.
"""

from enum import StrEnum
from functools import cache
from itertools import chain
from pkgutil import resolve_name
from typing import Any

from pairing.probe.keys import Role, WorkloadKind


class RunKind(StrEnum):
    PAIR = "pair"
    TRAIN = "train"
    RECORD = "record"
    CHECK = "check"
    """The reference is the first run."""
    VERIFY = "verify"
    """The reference is the trace."""
    SWEEP = "sweep"
    """It has nodes in place of sides."""
    WATCH = "watch"
    """Every rank of the user's job is a suspect."""
    DIFF = "diff"
    """A pair whose bits are meant to differ."""
    GUARDED = "guarded"
    """A user's job that runs the guards itself."""

    @property
    def roles(self) -> tuple[Role, ...]:
        if self in (RunKind.WATCH, RunKind.GUARDED):
            return (Role.SUSPECT,)
        return (Role.REFERENCE,) if self in (RunKind.TRAIN, RunKind.RECORD, RunKind.SWEEP) else tuple(Role)

    def name_of(self, role: Role) -> str:
        names = {RunKind.CHECK: ("first run", "later run"), RunKind.VERIFY: ("trace", "new run")}.get(self, tuple(Role))
        return names[role is Role.SUSPECT]

    @property
    def rules(self) -> Any:
        """Its subclass of `Rules`."""
        return _load(_RULES_AND_VIEW[self][0])

    @property
    def view(self) -> Any:
        """Its subclass of `RunView`."""
        return _load(_RULES_AND_VIEW[self][1])


_RULES_AND_VIEW = {
    RunKind.PAIR: ("pair.verdict.pair_rules:PairRules", "pair.pair_view:PairView"),
    RunKind.TRAIN: ("guards.alarms:TrainRules", "guards.train_view:TrainView"),
    RunKind.RECORD: ("check.check_rules:RecordRules", "check.check_view:RecordView"),
    RunKind.CHECK: ("check.check_rules:CheckRules", "check.check_view:CheckView"),
    RunKind.VERIFY: ("check.check_rules:VerifyRules", "check.check_view:VerifyView"),
    RunKind.SWEEP: ("sweep.node_verdicts:SweepRules", "sweep.sweep_view:SweepView"),
    RunKind.WATCH: ("watch.watch_rules:WatchRules", "watch.watch_view:WatchView"),
    RunKind.DIFF: ("diff.diff_rules:DiffRules", "diff.diff_view:DiffView"),
    RunKind.GUARDED: ("guards.guarded_rules:GuardedRules", "guards.guarded_view:GuardedView"),
}
_WORKLOADS = {
    WorkloadKind.BUILT_IN: "builtin.job_workload:BuiltIn",
    WorkloadKind.SCRIPT: "script.script_workload:Script",
}


def workload_class(kind: WorkloadKind) -> Any:
    return _load(_WORKLOADS[kind])


def load_features() -> None:
    """Then every kind of event is defined."""
    for name in chain(*_RULES_AND_VIEW.values(), _WORKLOADS.values()):
        _load(name)


@cache
def _load(name: str) -> Any:
    return resolve_name(f"pairing.{name}")
