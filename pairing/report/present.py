"""The one account of a run's present state. The page, `status`, the report and the metrics all read it."""

from dataclasses import dataclass, replace
from typing import Literal

from pairing.probe.keys import Role
from pairing.report.liveness import Liveness
from pairing.report.sweep import progress_of_sweep
from pairing.store.events import RunKind
from pairing.store.state import RunState
from pairing.verdict.explanation import count, describe_progress
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import caught_by_guards, host_of, judge

Life = Literal["ended", "killed", "stalled", "restarting", "attributing", "running"]


@dataclass(frozen=True)
class Present:
    life: Life
    status: str
    """One word: the verdict, or else what is going on. Silence never reads as health."""
    host: str
    reason: str
    action: str = ""
    warning: str = ""
    """Trouble that `status` does not show, since a finding stands."""

    @property
    def is_over(self) -> bool:
        return self.life in ("ended", "killed")


def present_of(state: RunState, liveness: Liveness) -> Present:
    judgement, life = judge(state), _life_of(state, liveness)
    final = Present(
        life, judgement.verdict or "finished", host_of(state, judgement), judgement.reason, judgement.action
    )
    trouble = _trouble(state, liveness, final)
    if finding := _alarm(state, final) or _investigation(state, judgement, final):
        return replace(finding, warning=trouble.reason if trouble else "")
    if state.sweep and life == "killed" and judgement.verdict is Verdict.DIVERGED:  # No pairing will follow.
        final = replace(final, action="pair it with a healthy node, or sweep again")
    if life == "ended" or judgement.verdict in (Verdict.FAULTY, Verdict.DIVERGED):
        return replace(final, warning=trouble.reason if trouble else "")
    return trouble or _so_far(state, liveness, final)


def _life_of(state: RunState, liveness: Liveness) -> Life:
    if state.ended:
        return "restarting" if liveness.is_restarting else "ended"
    if not liveness.is_alive:
        return "killed"
    return "stalled" if liveness.stalled else "attributing" if state.findings.attributing else "running"


def _trouble(state: RunState, liveness: Liveness, final: Present) -> Present | None:
    match final.life:
        case "killed":
            done = "" if state.sweep else f" after {count(state.training.steps, 'step')}"
            return replace(final, status="killed", reason=f"The run was killed{done}.", action="this clears nothing")
        case "restarting":
            return replace(final, status="restarting", action="it resumes from its last checkpoint")
        case "stalled":
            stuck = [name for name, doing in liveness.nodes.items() if doing == "stalled"]
            hosts = stuck[:4] if state.sweep else [state.hosts(Role(name)) for name in stuck]
            reason = liveness.stalled + " Nothing new is being compared." * state.compares
            action = "look at that node; it is given up at --timeout" if stuck else "look at the run's processes"
            return replace(final, status="stalled", host=", ".join(hosts) or final.host, reason=reason, action=action)
    return None


def _alarm(state: RunState, final: Present) -> Present | None:
    if not (steps := caught_by_guards(state)):
        return None
    reason = f"The guards caught a wrong computation in {len(steps):,} of {max(state.training.steps, *steps):,} steps"
    reason += f", first in step {min(steps):,}."
    reason += f" {final.reason}" if state.ended and state.ended.cut_short else ""
    return replace(final, status="alarm", reason=reason, action="pair this node with a healthy one")


def _investigation(state: RunState, judgement: Judgement, final: Present) -> Present | None:
    """A mismatch whose tests are still to come has no verdict yet."""
    findings = state.findings
    if judgement.verdict is not Verdict.DIVERGED or state.ended or final.life == "killed":
        return None
    waiting = replace(final, status="investigating", action="wait for the verdict")
    if state.sweep:
        return waiting
    if state.kind is RunKind.CHECK and findings.first:
        return replace(waiting, status="diagnosing", reason=f"The runs first differ at {findings.first}.")
    if not (state.is_pair and findings.first and state.job.max_replays):
        return None
    if found := findings.attributing:
        doing = f"attribution is under way: {describe_progress(found)}"
        doing = (
            doing if findings.replays or found.block_tries or found.operator else "both sides are computing it again"
        )
    elif state.is_script:
        doing = "once the script has ended, both sides rerun it up to there"
    elif (
        findings.replays
        or findings.attributions
        or (findings.state_checks and not findings.in_step(state.training.steps + 1))
    ):
        return None
    else:
        doing = "both sides are computing it again"
    return replace(waiting, reason=f"The sides first differ at {findings.first}; {doing}.")


def _so_far(state: RunState, liveness: Liveness, final: Present) -> Present:
    steps, status = state.training.steps, "running"
    if state.sweep:
        is_compared = any(node.rounds_compared for node in state.sweep.nodes)
        counts = progress_of_sweep(state)[2].capitalize()
        reason = f"{counts}. The sweep is not over, so no node is yet a match."
        status = status if is_compared else "waiting"
    elif not steps:
        status, reason = "waiting", "No step has been compared yet, so nothing is known about this node."
    elif state.interruptions and "loading" in liveness.nodes.values():
        status, reason = "restarting", f"It is loading, to resume. {steps:,} steps were done before."
    elif not state.compares:
        status, reason = "training", f"Unpaired, at step {steps:,}. Nothing is being compared."
    else:
        reason = f"{steps:,} steps agree. The run is not over, so this is not yet a match."
    return replace(final, status=status, reason=reason, action="")
