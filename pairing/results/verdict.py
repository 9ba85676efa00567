"""The verdict: a pure function of a run's events."""

import math
from dataclasses import dataclass
from enum import StrEnum

from pairing.job.keys import Role
from pairing.job.watch import SCRIPT
from pairing.results.events import Device, Failure
from pairing.results.state import Origin, RunState


class Verdict(StrEnum):
    MATCH = "match"
    DIVERGED = "diverged"
    FAULTY = "faulty"
    NOT_COMPARABLE = "not-comparable"
    INCONCLUSIVE = "inconclusive"
    WORKLOAD_FAILED = "workload-failed"


EXIT_CODES = {
    None: 0,
    Verdict.MATCH: 0,
    Verdict.DIVERGED: 10,
    Verdict.FAULTY: 11,
    Verdict.NOT_COMPARABLE: 12,
    Verdict.INCONCLUSIVE: 13,
    Verdict.WORKLOAD_FAILED: 14,
}


_FOLLOWS_FROM = {"OMP_NUM_THREADS": "threads", "MKL_NUM_THREADS": "threads", "ATEN_CPU_CAPABILITY": "CPU capability"}


@dataclass(frozen=True)
class Culprit:
    role: Role
    hosts: tuple[str, ...]
    rank: int | None
    device: Device | None

    @property
    def host(self) -> str:
        return ", ".join(self.hosts)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict | None
    """None for an unpaired run that finished."""
    reason: str
    action: str
    """What to do next."""
    culprit: Culprit | None = None

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]


def judge(state: RunState) -> Judgement:
    """The first rule that applies."""
    return (
        _another_job(state)
        or _accusation(state)
        or _another_environment(state)
        or _divergence(state)
        or _workload_failure(state)
        or _cut_short(state)
        or _agreement(state)
    )


def accused(state: RunState) -> dict[Role, set[int]]:
    """The ranks of each side that have been shown wrong. Software that wavers casts doubt on both sides."""
    found: dict[Role, set[int]] = {}
    for replay in state.replays:
        # Failing to repeat accuses a side only if the other has passed the same test.
        was_contested = sum(other.step == replay.step and other.times > 0 for other in state.replays) == 2
        # A script may be deterministic in one environment only, as with one thread and with several.
        is_unfair = state.started.kind != "live" or (
            state.is_script and environment_differences(state).keys() - {"command"}
        )
        if replay.wavered or (replay.unrepeated and is_unfair):
            return {role: set() for role in Role}
        if replay.unrepeated and was_contested:
            found.setdefault(replay.role, set()).update(replay.unrepeated)
    if state.vote and state.vote.against and state.first:
        found.setdefault(state.vote.against, set()).update(state.first.ranks)
    return found


def host_of(state: RunState, judgement: Judgement) -> str:
    """The host that a verdict is about."""
    return judgement.culprit.host if judgement.culprit else state.hosts(state.started.roles[-1])


def describe(origin: Origin) -> str:
    first = origin.mismatch
    ranks = f"rank {origin.rank}" if origin.rank is not None else f"{len(origin.ranks)} ranks together"
    return f"step {first.step}, {ranks}, {first.phase} {first.site}"


def _list(differences: dict[str, tuple[str, str]]) -> str:
    return "; ".join(f"{name} ({ours} against {theirs})" for name, (ours, theirs) in differences.items())


def environment_differences(state: RunState) -> dict[str, tuple[str, str]]:
    """Those that `--vary` does not excuse."""
    excused = {*state.started.vary, *(_FOLLOWS_FROM.get(name) for name in state.started.vary)}
    if state.started.kind == "verify":  # Trying new code against an old trace is what it is for.
        excused.add(SCRIPT)
    found = state.differences(lambda joined: joined.environment)
    return {name: values for name, values in found.items() if name not in excused}


def _another_job(state: RunState) -> Judgement | None:
    if not (differences := state.differences(lambda joined: joined.identity)):
        return None
    reason = f"{_sides(state).capitalize()} differ in {_list(differences)}."
    return Judgement(Verdict.NOT_COMPARABLE, reason, f"give both the same {', '.join(differences)}")


def _accusation(state: RunState) -> Judgement | None:
    if len(sides := accused(state)) != 1 or state.first is None:
        return None
    ((role, ranks),) = sides.items()
    guilty = [joined for rank, joined in state.ranks[role].items() if rank in ranks]
    hosts = tuple(sorted({joined.host for joined in guilty}))
    lone = guilty[0] if len(guilty) == 1 else None
    culprit = Culprit(role, hosts, lone.rank if lone else None, lone.device if lone else None)

    why = f"a stored trace agrees with the {role.peer} there, and outvotes the {role}"
    for replay in reversed(state.replays):
        if replay.role is role and replay.unrepeated:
            times = f" {replay.times} times" if replay.times > 1 else ""
            why = (
                f"the {role} failed to repeat its own step {replay.step} while the {role.peer} repeated its own{times}"
            )
    reason = f"The sides first differ at {describe(state.first)}; {why}"
    if role is Role.REFERENCE:
        action = "take the reference out of service, and pair the suspect with another node"
        return Judgement(Verdict.FAULTY, f"{reason}, which does not accuse the suspect.", action, culprit)
    return Judgement(Verdict.FAULTY, f"{reason}.", "take it out of service", culprit)


def _another_environment(state: RunState) -> Judgement | None:
    differences = environment_differences(state)
    is_early = state.first and state.first.mismatch.step <= 1
    if not (state.first and is_early and differences) or state.started.kind == "check" or accused(state):
        return None
    reason = f"Bits differ from {describe(state.first)}, and {_sides(state)} differ in {_list(differences)}."
    return Judgement(Verdict.NOT_COMPARABLE, reason, f"give both the same {', '.join(differences)}")


def _sides(state: RunState) -> str:
    return {"live": "the sides", "check": "the runs", "verify": "the trace and this run"}[state.started.kind]


def _divergence(state: RunState) -> Judgement | None:
    if state.first:
        where = f"{_sides(state).capitalize()} first differ at {describe(state.first)}"
        where += ", where their probes or shapes part" if state.first.mismatch.parted else ""
    elif len(set(state.final_digests.values())) > 1:
        where = f"The final parameters of {_sides(state)} differ, though no probe did"
    else:
        return None
    why, action = _explanation(state)
    differences = environment_differences(state)
    aside = f" (they also differ in {_list(differences)})" if differences else ""
    return Judgement(Verdict.DIVERGED, f"{where}; {why}{aside}.", action)


def _explanation(state: RunState) -> tuple[str, str]:
    """Why a divergence accuses nobody, and what to do next."""
    if state.diagnoses:
        cause = state.diagnoses[0].cause
        return cause.detail if cause.confirmed or cause.kind == "unknown" else f"perhaps {cause.detail}", cause.fix
    if accused(state):
        why = "neither can be relied on to repeat itself, so the job or its software is not deterministic"
        return f"{why} and nobody is accused", "find the cause with `pairing check`, then pair again"
    if state.started.kind != "live":
        action = "if the code is unchanged and passes `pairing check`, pair this node with a healthy one"
        return "the code, its inputs or the hardware has changed", action
    action = "record this job on a third node, and pair again with --trace to learn which is wrong"
    abstained = f" (the trace did not vote: {state.vote.abstained})" if state.vote else ""
    if len([replay for replay in state.replays if replay.times]) > 1:
        return f"both repeat themselves, so the fault is repeatable{abstained}: {action}", action
    return f"it was not replayed, so nobody is accused{abstained}: {action}", action


def _workload_failure(state: RunState) -> Judgement | None:
    losses = state.losses[Role.REFERENCE]
    was_skipped = any(alarm.outcome == "skipped" and alarm.step == len(losses) for alarm in state.alarms)
    if losses and not math.isfinite(losses[-1]) and not was_skipped:
        reason = f"The reference's loss is not finite at step {len(losses)}."
        return Judgement(Verdict.WORKLOAD_FAILED, reason, "check the data, or lower the learning rate")
    if state.failure and state.failure.failure is Failure.WORKLOAD:
        return Judgement(Verdict.WORKLOAD_FAILED, _failure(state), "read its log, fix the job and run again")
    return None


def _failure(state: RunState) -> str:
    failed = state.failure
    assert failed
    joined = state.ranks[failed.role].get(failed.rank) if failed.rank is not None else None
    devices = "; ".join(dict.fromkeys(each.device.id for each in state.ranks[failed.role].values()))
    place = (
        f"rank {joined.rank} on {joined.host}, {joined.device.id}"
        if joined
        else f"{state.hosts(failed.role)}, {devices}"
    )
    who = f"The {failed.role} ({place})" if state.ranks[failed.role] else f"The {failed.role}"
    if state.started.kind != "live" or (state.covered and not state.paired):
        who = "The command"
    return f"{who} {failed.detail.rstrip('.')}."


def _cut_short(state: RunState) -> Judgement | None:
    if state.failure:
        reason = _failure(state)
    elif state.ended is None:
        reason = f"The run has not ended, or its coordinator was killed; {state.steps:,} steps are done."
    elif state.ended.cut_short:
        reason = f"The run was cut short after {state.steps:,} steps: {state.ended.cut_short}."
    elif state.paired and not state.compared.overall().tensors:
        reason = "Nothing was compared: no torch module or optimizer ran in a Python process that could be watched."
    else:
        return None
    return Judgement(Verdict.INCONCLUSIVE, reason, "this clears nothing; let a run reach its end")


def _agreement(state: RunState) -> Judgement:
    if caught := {alarm.step for alarm in state.alarms if alarm.outcome in ("corruption", "unresolved")}:
        reason = f"Ran {state.steps:,} steps under guard; in {len(caught):,} of them a computation went wrong."
        return Judgement(None, reason, "pair this node with a healthy one")
    if not state.paired:
        return Judgement(None, f"Ran {state.steps:,} steps unpaired.", "nothing was compared")
    compared = state.compared.overall()
    reason = f"No fault seen: all {compared.tensors:,} tensors of {state.steps:,} steps agree bit for bit"
    if state.steps > 3 and state.started.kind != "check":  # The rule of three.
        reason += f", which bounds the fault rate at {3 / state.steps:.2g} a step with 95% confidence"
    action = "soak it for longer to catch rarer faults" if state.started.kind == "live" else "nothing to fix"
    return Judgement(Verdict.MATCH, f"{reason}.", f"no fault seen; {action}")
