"""The verdict: a pure function of a run's events."""

import math
from itertools import takewhile
from typing import get_args

from pairing.compare.mismatch import Mismatch
from pairing.config.job import Allowable
from pairing.config.rounds import OPERATORS, describe_coverage
from pairing.errors import Failure
from pairing.probe.keys import Role
from pairing.store.events import RunKind
from pairing.store.handshake import in_job, listed
from pairing.store.state import RunState
from pairing.verdict.causes import environment_differences
from pairing.verdict.evidence import Culprit, culprit_of, evidence_of, sides_that_varied
from pairing.verdict.explanation import (
    count,
    describe_outcome,
    describe_progress,
    explain_accusation,
    explain_divergence,
)
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.sweep import hosts_of_sweep, judge_sweep
from pairing.verdict.warnings import (
    advice_on_a_lone_crash,
    deciding_flaws,
    describe_failure,
    sides_share_a_device,
    warnings_about_the_script,
    warnings_of,
)

# The ranks' own clocks and the coordinator's can disagree by this much on how long a run took.
_CLOCK_SLACK_SECONDS = 0.5
MAKE_ROOM = "give the run a folder that it can write to, with room to spare, and run it again"


def judge(state: RunState) -> Judgement:
    """The first rule that applies."""
    if state.sweep:
        return judge_sweep(state)
    return (
        _another_job(state)
        or _accusation(state)
        or _another_environment(state)
        or _divergence(state)
        or _flaw(state)
        or _unresolved_alarm(state)
        or _workload_failure(state)
        or _cut_short(state)
        or _too_little_training(state)
        or _strict_warning(state)
        or _agreement(state)
    )


def host_of(state: RunState, judgement: Judgement) -> str:
    """The hosts that a verdict is about."""
    if state.sweep:
        return hosts_of_sweep(state)
    if culprit := judgement.culprit:
        return culprit.host or state.hosts(culprit.role)
    if judgement.verdict is Verdict.DIVERGED and state.is_pair:  # Either may be wrong.
        return " and ".join(dict.fromkeys(map(state.hosts, reversed(Role))))
    if state.failure and state.is_pair and state.failure.peer != "failed":
        return state.hosts(state.failure.role)
    return state.hosts(state.kind.roles[-1])


def _sides(state: RunState) -> str:
    return {RunKind.CHECK: "the runs", RunKind.VERIFY: "the trace and this run"}.get(state.kind, "the sides")


def _another_job(state: RunState) -> Judgement | None:
    if not (differences := state.handshake.differences(in_job)):
        return None
    reason = f"{_sides(state).capitalize()} differ in {listed(differences)}."
    return Judgement(Verdict.NOT_COMPARABLE, reason, f"give both the same {', '.join(differences)}")


def _accusation(state: RunState) -> Judgement | None:
    if not (state.findings.first and (culprit := culprit_of(state))):
        return None
    reason = f"The sides first differ at {state.findings.first}; {explain_accusation(culprit)}"
    reason += ", which does not accuse the suspect." if culprit.role is Role.REFERENCE else "."
    if not culprit.device and len(state.handshake.ranks[culprit.role]) > 1:
        reason += f" More than one {'rank' if culprit.hosts else 'host'} may have erred, or sent the wrong value."
    # Without checksums, a run folder does not show that the replay was right.
    if culprit.seen_once and all(replay.checksums for replay in state.findings.replays):
        reason += " It was seen once."
    for found in state.findings.attributions:
        if found.is_under_way:
            reason += f" Attribution is under way for another device: {describe_progress(found)}."
        elif (
            found is state.findings.first_attribution
            and not culprit.attribution
            and (outcome := describe_outcome(found))
        ):
            reason += f" {_sentence(outcome)}"
    return Judgement(Verdict.FAULTY, reason + _later_failure(state), _action_against(state, culprit), culprit)


def _action_against(state: RunState, culprit: Culprit) -> str:
    if not culprit.hosts:
        return f"one of the {culprit.role}'s hosts errs; pair each alone to learn which"
    it = "the reference" if culprit.role is Role.REFERENCE else "it"
    steps = [] if culprit.seen_once and state.is_script else [f"take {it} out of service"]
    steps += [f"seen once: soak again before returning {it}"] * culprit.seen_once
    steps += ["pair the suspect with another node"] * (culprit.role is Role.REFERENCE)
    return "; ".join(steps)


def _another_environment(state: RunState) -> Judgement | None:
    differences, first = environment_differences(state), state.findings.first
    if not (first and first.mismatch.step <= 1 and differences) or state.kind is RunKind.CHECK:
        return None
    if sides_that_varied(state) or evidence_of(state):
        return None
    reason = f"Bits differ from {first}, and {_sides(state)} differ in {listed(differences)}."
    return Judgement(Verdict.NOT_COMPARABLE, reason, f"give both the same {', '.join(differences)}")


def _divergence(state: RunState) -> Judgement | None:
    if first := state.findings.first:
        where = f"{_sides(state).capitalize()} first differ at {first}{_how_it_differs(state, first.mismatch)}"
    elif counted := state.findings.mismatched.overall().tensors:
        where = f"The totals of {_sides(state)} count {counted:,} mismatched"
    elif state.findings.replays or state.findings.state_checks or state.findings.vote:
        where = "A mismatch was investigated"
    # A script's final digest covers a model that one side alone has evaluated.
    elif len(set(state.training.final_digests.values())) > 1 and not state.findings.unmatched:
        where = f"The final parameters of {_sides(state)} differ"
    else:
        return None
    why, action = explain_divergence(state)
    if state.ended and state.ended.is_unwritten:  # No advice follows from tests that could not be finished.
        why, action = "nobody is accused", MAKE_ROOM
    differences = environment_differences(state)
    aside = f" (they also differ in {listed(differences)})" if differences else ""
    may_be_meant = (
        first and first.mismatch.is_saved and not any(each.cause.confirmed for each in state.findings.diagnoses)
    )
    allow = " If that file may differ, pass --allow files-differ." if may_be_meant else ""
    return Judgement(Verdict.DIVERGED, f"{where}; {why}{aside}.{_later_failure(state)}{allow}", action)


def _flaw(state: RunState) -> Judgement | None:
    for flaw in deciding_flaws(state)[:1]:
        kind = flaw.cause.kind
        intended = f" If that is intended, pass --allow {kind}." if kind in get_args(Allowable) else ""
        return Judgement(Verdict.DIVERGED, _sentence(flaw.cause.detail) + intended, flaw.cause.fix)
    return None


def _unresolved_alarm(state: RunState) -> Judgement | None:
    alarms = () if state.started.passes_unresolved_alarms else state.training.alarms
    for alarm in (each for each in alarms if each.outcome == "unresolved"):
        reason = f"{alarm.guard} raised an alarm in step {alarm.step:,}, and no replay put that step right."
        return Judgement(Verdict.DIVERGED, reason, "do not trust these weights; pair this node with a healthy one")
    return None


def _how_it_differs(state: RunState, mismatch: Mismatch) -> str:
    if mismatch.only_on:
        return f", which only the {state.kind.name_of(mismatch.only_on)} has"
    if mismatch.desynchronized:
        return ", where their probes or shapes differ"
    return ", where the reference's tensor did not arrive with its digest" * mismatch.fetch_failed


def _later_failure(state: RunState) -> str:
    if state.ended and state.ended.is_unwritten:
        return f" Then the run was cut short: {state.ended.cut_short}."
    return f" Then {describe_failure(state, state.failure)}." if state.failure else ""


def _workload_failure(state: RunState) -> Judgement | None:
    losses = state.training.losses[Role.REFERENCE]
    if losses and not math.isfinite(losses[-1]) and not state.training.was_skipped(len(losses)):
        first = len(losses) + 1 - sum(1 for _ in takewhile(lambda loss: not math.isfinite(loss), reversed(losses)))
        reason = f"The {state.kind.name_of(Role.REFERENCE)}'s loss is not finite at step {first}, nor after it."
        reason += f" {_sentence(state.untrained.detail)}" if state.untrained else ""
        return Judgement(Verdict.WORKLOAD_FAILED, reason, "check the data, or lower the learning rate")
    if (failed := state.failure) and failed.failure is Failure.WORKLOAD:
        action = advice_on_a_lone_crash(failed) or "read its log, fix the job and run again"
        return Judgement(Verdict.WORKLOAD_FAILED, _sentence(describe_failure(state, failed)), action)
    return None


def _sentence(clause: str) -> str:
    """An operator's name keeps its case."""
    return f"{clause}." if clause.startswith("aten.") else f"{clause[0].upper()}{clause[1:]}."


def _cut_short(state: RunState) -> Judgement | None:
    action = "let a run reach its end"
    if state.failure:
        reason = _sentence(describe_failure(state, state.failure))
        action = advice_on_a_lone_crash(state.failure) or action
    elif state.ended is None:
        reason = f"The run has not ended, or its coordinator was killed; {state.training.steps:,} steps are done."
    elif state.ended.cut_short:
        reason = f"The run was cut short after {count(state.training.steps, 'step')}: {state.ended.cut_short}."
        action = MAKE_ROOM if state.ended.is_unwritten else action
    elif state.compares and not state.findings.compared.overall().tensors:
        reason = "Nothing was compared: no torch module or optimizer ran in a Python process that could be watched."
    else:
        return None
    return Judgement(Verdict.INCONCLUSIVE, reason, f"this clears nothing; {action}")


def _too_little_training(state: RunState) -> Judgement | None:
    shortfall = None if state.started.may_end_early else _shortfall(state)
    if not (clauses := list(filter(None, [shortfall, state.untrained.detail if state.untrained else None]))):
        return None
    action = "find out why it does not train"
    if not state.untrained:
        action = "find out why it ended, or ask for less: --max-steps is only a cap"
    return Judgement(Verdict.INCONCLUSIVE, " ".join(map(_sentence, clauses)), f"this clears nothing; {action}")


def _strict_warning(state: RunState) -> Judgement | None:
    for warning in warnings_about_the_script(state)[:1] if state.started.strict else ():
        reason = f"No tensor differs, but --strict makes the warning {warning.kind} a failure."
        return Judgement(Verdict.DIVERGED, reason, "fix what the warning below names")
    return None


def length_of(state: RunState) -> str:
    steps, passes = state.findings.steps_compared, state.training.num_passes
    return count(passes, "backward pass", "backward passes") if passes and not steps else count(steps, "step")


def caught_by_guards(state: RunState) -> set[int]:
    """The steps in which a computation went wrong."""
    return {alarm.step for alarm in state.training.alarms if alarm.outcome in ("corruption", "unresolved")}


def _agreement(state: RunState) -> Judgement:
    done = count(state.training.steps, "step")
    if caught := caught_by_guards(state):
        reason = f"Ran {done} under guard; in {len(caught):,} of them a computation went wrong."
        return Judgement(None, reason, "pair this node with a healthy one")
    if state.kind is RunKind.RECORD:
        action = "recorded a trace; compare a later run with it by `pairing verify`"
        return Judgement(None, f"Recorded the digests of {done}.", action)
    if not state.compares:
        return Judgement(None, f"Ran {done} unpaired.", "nothing was compared")

    steps, is_one_device = state.findings.steps_compared, sides_share_a_device(state)
    tensors = state.findings.compared.overall().tensors
    reason = f"No fault seen: all {tensors:,} tensors of {length_of(state)} agree bit for bit"
    if steps > 3 and state.kind is not RunKind.CHECK:  # The rule of three.
        rate = "rate of faults that strike one side alone" if is_one_device else "fault rate"
        reason += f", which bounds the {rate} at {3 / steps:.2g} a step with 95% confidence"
    limits = [shortfall] if (shortfall := _shortfall(state)) else []
    reason += f", but {shortfall}" if shortfall else ""
    limits += ["both ran on the same device, so a fault that repeats there cannot show"] * is_one_device
    if not state.is_pair:
        action = "read the warning below" if warnings_of(state) else "nothing to fix"
    else:
        action = "pair it with another node" if is_one_device else "soak it for longer to catch rarer faults"
    seen = f"no fault seen, but {', and '.join(limits)}" if limits else "no fault seen"
    reason += f". The rounds covered {coverage_of(state)}" if state.job.has_rounds else ""
    return Judgement(Verdict.MATCH, f"{reason}.", f"{seen}; {action}")


def coverage_of(state: RunState) -> str:
    matmul_types = "".join(
        {each.identity.get(OPERATORS, "") for each in state.handshake.ranks[Role.REFERENCE].values()}
    )
    return describe_coverage(state.job, state.training.steps // state.job.steps_per_round, matmul_types)


def _shortfall(state: RunState) -> str | None:
    """How far a script fell short of `--steps` and `--duration`, if it ended before either."""
    job, seconds = state.job, state.training.seconds
    steps = (state.findings.steps_compared if state.compares else state.training.steps) or state.training.num_passes
    if not state.is_script or (job.step_limit and steps >= job.step_limit):
        return None
    if job.duration_seconds and seconds >= job.duration_seconds - _CLOCK_SLACK_SECONDS:
        return None
    parts = [f"{steps:,} of the {job.steps:,} steps"] if job.steps else []
    parts += [f"{seconds:,.1f} s ({count(steps, 'step')}) of the {job.duration}"] if job.duration else []
    return f"it ended after {' and '.join(parts)} asked for" if parts else None
