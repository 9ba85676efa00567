"""The job that each node of a sweep gets, and the job of a pairing."""

from collections.abc import Iterator

from pairing.config.job import DEFAULT_STEPS, ROUND_TYPES, Job
from pairing.config.preflight import check_built_in_options, check_script_options
from pairing.config.presets import for_script, sized
from pairing.config.rounds import round_at
from pairing.hardware.inventory import Capacity
from pairing.probe.faults import parse_fault, with_fields
from pairing.probe.keys import Role, Workload
from pairing.store.sweep import Node, Pairing

_ROUNDS_IN_A_PAIRING = 8
"""Fewer are repeated to make as many, which gives an intermittent fault more chances to show."""
_FILLS_THE_GPUS = {"dp": 0, "model": "auto"}


def job_for(asked: Job, workload: Workload, capacity: Capacity) -> Job:
    """Each node is sized for itself. One that has lost a GPU then differs in its job, and shrinks nobody else's."""
    if workload is Workload.SCRIPT:
        job = for_script(asked)
        check_script_options(job.model_copy(update={"rounds": None}), paired=True)
        if job.duration:  # A command that never ends would have no round to vote on. A trace has its own length.
            has_limit = {"steps", "max_steps"} & asked.model_fields_set
            return job if has_limit else job.model_copy(update={"max_steps": DEFAULT_STEPS})
        return job.model_copy(update={"rounds": job.rounds or 1})
    check_built_in_options(asked, is_sweep=True)
    defaults = _FILLS_THE_GPUS if capacity.gpus and asked.device != "cpu" else {}
    changes = {name: value for name, value in defaults.items() if name not in asked.model_fields_set}
    return sized(asked.model_copy(update=changes | {"round_type": asked.round_type or ROUND_TYPES}), [capacity])


def is_aimed_at(spec: str, name: str) -> bool:
    """A core or a GPU is named by its number alone."""
    return parse_fault(spec).node in (name, name.rpartition(" ")[2].partition(",")[0])


def with_faults_of(job: Job, node: Node) -> Job:
    """A node runs as a suspect, so the other nodes' faults become the reference's."""
    roles = {spec: Role.SUSPECT if is_aimed_at(spec, node.name) else Role.REFERENCE for spec in job.inject}
    return job.model_copy(update={"inject": tuple(with_fields(spec, node=None, role=roles[spec]) for spec in roles)})


def rounds_to_pair(suspect: Node, reference: Node) -> tuple[int, ...]:
    return tuple(sorted(suspect.rounds_unlike(reference))[:_ROUNDS_IN_A_PAIRING])


def job_of_pairing(job: Job, pairing: Pairing, workload: Workload) -> Job:
    """A script's rounds are all the same launch."""
    changes: dict[str, object] = {"preset": None, "duration": None, "rounds": None, "fail_fast": True}
    if workload is Workload.BUILT_IN:
        changes["round"] = tuple(round_at(job, place).number for place in pairing.rounds)
        changes["rounds"] = _ROUNDS_IN_A_PAIRING
    return job.model_copy(update=changes | {"inject": tuple(_faults_in(job, pairing, workload))})


def _faults_in(job: Job, pairing: Pairing, workload: Workload) -> Iterator[str]:
    """A pairing counts its steps from 1, so a drill's `step=` moves with its rounds."""
    length = job.steps_per_round
    for role, node in pairing.nodes.items():
        for spec in (with_fields(each, node=None, role=role) for each in job.inject if is_aimed_at(each, node.name)):
            if workload is Workload.SCRIPT or (steps := parse_fault(spec).step) is None:
                yield spec
                continue
            for index, place in enumerate(pairing.rounds):
                first, last = max(steps.start, (place - 1) * length + 1), min(steps.stop - 1, place * length)
                shift = (index + 1 - place) * length
                if first <= last:
                    yield with_fields(spec, step=f"{first + shift}..{last + shift}")
