"""The verdict: a pure function of a run's events."""

import math
from dataclasses import dataclass
from enum import StrEnum

from pairing.job.keys import Role
from pairing.results.events import Device, Failure, Joined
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


@dataclass(frozen=True)
class Culprit:
    role: Role
    host: str
    rank: int | None
    device: Device | None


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
    """The ranks of each side that have been shown wrong."""
    found: dict[Role, set[int]] = {}
    for replay in state.replays:
        # Failing to repeat accuses a side only if the other has been put to the same test.
        if replay.unrepeated and sum(other.step == replay.step for other in state.replays) == 2:
            found.setdefault(replay.role, set()).update(replay.unrepeated)
    return found


def describe(origin: Origin) -> str:
    first = origin.mismatch
    ranks = f"rank {origin.rank}" if origin.rank is not None else f"{len(origin.ranks)} ranks together"
    return f"step {first.step}, {ranks}, {first.phase} {first.site}"


def _list(differences: dict[str, tuple[str, str]]) -> str:
    return "; ".join(f"{name} ({ours} against {theirs})" for name, (ours, theirs) in differences.items())


def _environment(joined: Joined) -> dict[str, str]:
    return joined.environment


def _another_job(state: RunState) -> Judgement | None:
    if not (differences := state.differences(lambda joined: joined.identity)):
        return None
    reason = f"The reference and the suspect differ in {_list(differences)}."
    return Judgement(Verdict.NOT_COMPARABLE, reason, f"give both sides the same {', '.join(differences)}")


def _accusation(state: RunState) -> Judgement | None:
    if len(sides := accused(state)) != 1 or state.first is None:
        return None
    ((role, ranks),) = sides.items()
    guilty = [joined for rank, joined in state.ranks[role].items() if rank in ranks]
    host = ", ".join(sorted({joined.host for joined in guilty})) or state.hosts(role)
    lone = guilty[0] if len(guilty) == 1 else None
    culprit = Culprit(role, host, lone.rank if lone else None, lone.device if lone else None)

    step = next(replay.step for replay in state.replays if replay.role is role and replay.unrepeated)
    reason = (
        f"The sides first differ at {describe(state.first)}; "
        f"the {role} failed to repeat its own step {step} while the {role.peer} repeated its own"
    )
    if role is Role.REFERENCE:
        action = "take the reference out of service, and pair the suspect with another node"
        return Judgement(Verdict.FAULTY, f"{reason}, which does not accuse the suspect.", action, culprit)
    return Judgement(Verdict.FAULTY, f"{reason}.", "take it out of service", culprit)


def _another_environment(state: RunState) -> Judgement | None:
    differences = state.differences(_environment)
    if not (differences and state.first and state.first.mismatch.step <= 1) or accused(state):
        return None
    reason = f"Bits differ from {describe(state.first)}, and the sides differ in {_list(differences)}."
    return Judgement(Verdict.NOT_COMPARABLE, reason, f"give both sides the same {', '.join(differences)}")


def _divergence(state: RunState) -> Judgement | None:
    if state.first:
        where = f"The sides first differ at {describe(state.first)}"
    elif len(set(state.final_digests.values())) > 1:
        where = "The sides' final parameters differ, though no probe did"
    else:
        return None
    action = "pair each node with a third to learn which is wrong"
    if accused(state):
        why = "neither repeats itself, so the job or its software is not deterministic and nobody is accused"
        action = "make the job deterministic, then pair again"
    elif len(state.replays) > 1:
        why = f"both repeat themselves, so the fault is repeatable: {action}"
    else:
        why = f"it was not replayed, so nobody is accused: {action}"
    differences = state.differences(_environment)
    aside = f" (they also differ in {_list(differences)})" if differences else ""
    return Judgement(Verdict.DIVERGED, f"{where}; {why}{aside}.", action)


def _workload_failure(state: RunState) -> Judgement | None:
    losses = state.losses[Role.REFERENCE]
    if losses and not math.isfinite(losses[-1]):
        reason = f"The reference's loss is not finite at step {len(losses)}."
        return Judgement(Verdict.WORKLOAD_FAILED, reason, "check the data, or lower the learning rate")
    if state.failure and state.failure.failure is Failure.WORKLOAD:
        return Judgement(Verdict.WORKLOAD_FAILED, _failure(state), "read its log, fix the job and run again")
    return None


def _failure(state: RunState) -> str:
    failed = state.failure
    assert failed
    joined = state.ranks[failed.role].get(failed.rank) if failed.rank is not None else None
    place = f"rank {joined.rank} on {joined.host}, {joined.device.id}" if joined else state.hosts(failed.role)
    who = f"The {failed.role} ({place})" if state.ranks[failed.role] else f"The {failed.role}"
    return f"{who} {failed.detail.rstrip('.')}."


def _cut_short(state: RunState) -> Judgement | None:
    if state.failure:
        reason = _failure(state)
    elif state.ended is None:
        reason = f"The run has not ended, or its coordinator was killed; {state.steps:,} steps are done."
    elif state.ended.cut_short:
        reason = f"The run was cut short after {state.steps:,} steps: {state.ended.cut_short}."
    elif state.paired and not state.compared.overall().tensors:
        reason = "Nothing was compared."
    else:
        return None
    return Judgement(Verdict.INCONCLUSIVE, reason, "this clears nothing; let a run reach its end")


def _agreement(state: RunState) -> Judgement:
    if not state.paired:
        return Judgement(None, f"Ran {state.steps:,} steps unpaired.", "nothing was compared")
    compared = state.compared.overall()
    reason = f"No fault seen: all {compared.tensors:,} tensors of {state.steps:,} steps agree bit for bit"
    if state.steps > 3:  # The rule of three.
        reason += f", which bounds the fault rate at {3 / state.steps:.2g} a step with 95% confidence"
    return Judgement(Verdict.MATCH, f"{reason}.", "no fault seen; soak it for longer to catch rarer faults")
