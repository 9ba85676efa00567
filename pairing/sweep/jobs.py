"""What a round is for each workload, and so which job each node of a sweep gets, and each pairing."""

from collections.abc import Iterator, Sequence

from pairing.builtin.job_workload import BuiltIn, accept_before_workers_join
from pairing.builtin.round_plan import OPERATORS, describe_coverage, place_of, round_at
from pairing.builtin.sizing import sized
from pairing.config.comparison import Comparison
from pairing.config.job import DEFAULT_ROUNDS, DEFAULT_STEPS, ROUND_TYPES, Job
from pairing.config.network import ServerOptions
from pairing.errors import UsageError
from pairing.hardware.inventory import Capacity
from pairing.probe.faults import parse_fault, with_fields
from pairing.probe.keys import Role, WorkloadKind
from pairing.script.script_workload import Script
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.sweep.nodes import Node, Pairing

_ROUNDS_IN_A_PAIRING = 8
"""Fewer are repeated to make as many, which gives an intermittent fault more chances to show."""
_FILLS_THE_GPUS = {"dp": 0, "model": "auto"}


def check_sweep(job: Comparison, server: ServerOptions, *, saves_trace: bool, has_command: bool) -> None:
    (Script.accept if has_command else accept_before_workers_join)(job, RunKind.SWEEP)
    if server.resume or server.restarts:
        raise UsageError("a sweep takes no --resume or --restarts; its rounds are independent, so begin a new one")
    if saves_trace and (server.trace or job.inject):
        raise UsageError("--save-trace keeps what healthy nodes agree on, so it goes with neither --trace nor --inject")
    if isinstance(job, Job) and job.round and (saves_trace or server.trace):
        raise UsageError("--round goes with no trace, whose rounds are the first ones in their order")


def is_aimed_at(spec: str, name: str) -> bool:
    """A core or a GPU is named by its number alone."""
    return parse_fault(spec).node in (name, name.rpartition(" ")[2].partition(",")[0])


def misaimed_fault(job: Comparison, names: Sequence[str]) -> str | None:
    """Why one of the job's faults would be planted on none of the nodes with these names."""
    for spec in job.inject:
        if not any(is_aimed_at(spec, name) for name in names):
            return f"--inject {spec}: no such node; the first is {names[0]}"
    return None


def with_faults_of(job: Comparison, node: Node) -> Comparison:
    """A node runs as a suspect, so the other nodes' faults become the reference's."""
    faults = (
        with_fields(spec, node=None, role=Role.SUSPECT if is_aimed_at(spec, node.name) else Role.REFERENCE)
        for spec in job.inject
    )
    return job.model_copy(update={"inject": tuple(faults)})


def rounds_to_pair(suspect: Node, reference: Node) -> tuple[int, ...]:
    return tuple(sorted(suspect.rounds_unlike(reference))[:_ROUNDS_IN_A_PAIRING])


class Rounds:
    """A script's are all the same launch."""

    after_a_match = "run `pairing check` on it, and sweep again"

    def __init__(self, job: Comparison) -> None:
        self._job = job

    @classmethod
    def job_for(cls, asked: Comparison, capacity: Capacity) -> Comparison:
        job = Script.accept(asked, RunKind.SWEEP)
        if job.duration:  # A command that never ends would have no round to vote on. A trace has its own length.
            has_limit = {"steps", "max_steps"} & asked.model_fields_set
            return job if has_limit else job.model_copy(update={"max_steps": DEFAULT_STEPS})
        return job.model_copy(update={"rounds": job.rounds or 1})

    @property
    def planned(self) -> int | None:
        """Until a worker joins, the count is the built-in job's. A script's is then set by `job_for`."""
        return self._job.rounds or (None if self._job.duration else DEFAULT_ROUNDS)

    def describe(self, place: int) -> str:
        return f"round {place:,}"

    def coverage(self, nodes: Sequence[Node]) -> str:
        return f"the command, up to its step {limit:,}" if (limit := self._job.step_limit) else "the whole command"

    def place_of(self, step: int) -> int:
        return 1

    def job_of(self, pairing: Pairing) -> Comparison:
        faults = (
            moved
            for role, node in pairing.nodes.items()
            for spec in self._job.inject
            if is_aimed_at(spec, node.name)
            for moved in self._in_the_pairing(with_fields(spec, node=None, role=role), pairing)
        )
        changes = {"preset": None, "duration": None, "rounds": None, "fail_fast": True, "inject": tuple(faults)}
        return self._job.model_copy(update=changes)

    def _in_the_pairing(self, spec: str, pairing: Pairing) -> Iterator[str]:
        yield spec


class JobRounds(Rounds):
    """The built-in job's go through the data types and the scales."""

    after_a_match = "sweep again"
    _job: Job

    @classmethod
    def job_for(cls, asked: Comparison, capacity: Capacity) -> Job:
        """Each node is sized for itself. One that has lost a GPU then differs in its job, and shrinks nobody else's."""
        job = BuiltIn.accept(asked, RunKind.SWEEP)
        defaults = _FILLS_THE_GPUS if capacity.gpus and job.device != "cpu" else {}
        changes = {name: value for name, value in defaults.items() if name not in job.model_fields_set}
        return sized(job.model_copy(update=changes | {"round_type": job.round_type or ROUND_TYPES}), [capacity])

    @property
    def planned(self) -> int | None:
        return self._job.planned_rounds

    def describe(self, place: int) -> str:
        return f"round {(found := round_at(self._job, place)).number:,} ({found.type})"

    def coverage(self, nodes: Sequence[Node]) -> str:
        types = [node.ranks[0].identity.get(OPERATORS, "").split(", ") for node in nodes]
        shared = ", ".join(name for name in types[0] if all(name in each for each in types))
        return describe_coverage(self._job, min(node.rounds_compared for node in nodes), shared)

    def place_of(self, step: int) -> int:
        return place_of(self._job, max(step, 1))[0]

    def job_of(self, pairing: Pairing) -> Comparison:
        numbers = tuple(round_at(self._job, place).number for place in pairing.rounds)
        return super().job_of(pairing).model_copy(update={"round": numbers, "rounds": _ROUNDS_IN_A_PAIRING})

    def _in_the_pairing(self, spec: str, pairing: Pairing) -> Iterator[str]:
        """A pairing counts its steps from 1, so a drill's `step=` moves with its rounds."""
        if (steps := parse_fault(spec).step) is None:
            yield spec
            return
        for index, place in enumerate(pairing.rounds):
            length = self._job.steps_per_round
            first, last = max(steps.start, (place - 1) * length + 1), min(steps.stop - 1, place * length)
            if first <= last:
                shift = (index + 1 - place) * length
                yield with_fields(spec, step=f"{first + shift}..{last + shift}")


ROUNDS_OF: dict[WorkloadKind, type[Rounds]] = {WorkloadKind.SCRIPT: Rounds, WorkloadKind.BUILT_IN: JobRounds}


def rounds_of(state: RunState) -> Rounds:
    return (JobRounds if isinstance(state.workload, BuiltIn) else Rounds)(state.job)
