"""The verdict on a pair, with its reason and what to do next. Each clause states only what was observed."""

from collections.abc import Iterator
from dataclasses import replace

from pairing.attribution.attributions import attributions_of
from pairing.attribution.in_words import describe_outcome, describe_progress
from pairing.attribution.operator_tests import error_rate, sides_that_vary, sign_of_software
from pairing.builtin.job_workload import StateChecked
from pairing.compare.mismatch import Divergence
from pairing.errors import Failure
from pairing.pair.verdict.evidence import (
    Voted,
    culprit_of,
    evidence_of,
    gave_the_peers_value,
    have_equal_causes,
    may_be_rounding,
    odd_result_of,
    peer_of,
    unequal_causes,
)
from pairing.probe.keys import Role
from pairing.store.events import Failed
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit, Judgement, Verdict, action_against
from pairing.verdict.rules import Rules, beyond_rounding, sentence
from pairing.verdict.warnings import RunWarning, advice_on_a_lone_crash, describe_side, shared_hardware

_CHECK = "find the cause with `pairing check`, then pair again"
_TRACE = "record this job on a third node, and pair again with --trace to learn which is wrong"


class PairRules(Rules):
    tests_hardware = True

    def judge(self) -> Judgement:
        action = "pair it with another node" if self.is_on_one_device else "soak it for longer to catch rarer faults"
        found = (
            self._another_job()
            or self._accusation()
            or (None if evidence_of(self._state) else self._another_environment())
            or self._divergence()
            or beyond_rounding(self._state)
            or self._flaw()
            or self._too_little_was_tested()
            or self._agreement(action)
        )
        return replace(found, reason=self._state.with_names(found.reason), action=self._state.with_names(found.action))

    def hosts(self, judgement: Judgement) -> str:
        state = self._state
        if culprit := judgement.culprit:
            return culprit.name or state.hosts(culprit.role)
        if judgement.verdict is Verdict.DIVERGED:  # Either may be wrong.
            return " and ".join(dict.fromkeys(map(state.hosts, reversed(Role))))
        return state.hosts(state.failure.role if state.failure and state.failure.peer != "failed" else Role.SUSPECT)

    def warnings(self) -> Iterator[RunWarning]:
        yield from shared_hardware(self._state, "both sides")
        for failed in filter(None, [*self._state.interruptions, self._state.failure]):
            if failed.failure is not Failure.USAGE and failed.peer != "failed":
                when = "" if failed is self._state.failure else "before the run resumed, "
                advice = f". So {found}" if (found := advice_on_a_lone_crash(failed)) else ""
                yield RunWarning("side-failed", when + self._describe(failed) + advice)
        yield from super().warnings()

    @property
    def usage_problem(self) -> str | None:
        failed, problem = self._state.failure, super().usage_problem
        return f"on the {failed.role}: {problem}" if failed and problem else None

    def _who_failed(self, failed: Failed) -> str:
        return describe_side(self._state, failed)

    def _was_investigated(self) -> bool:
        return super()._was_investigated() or bool(self._state.all(StateChecked) or self._state.all(Voted))

    def _explain_divergence(self) -> tuple[str, str]:
        state = self._state
        if state.findings.first and state.findings.first.mismatch.is_saved:
            return "all else agrees, and no probe shows how that was computed, so nobody is accused", _CHECK
        if found := attributions_of(state).under_way:
            why = f"attribution is under way: {describe_progress(found)}"
            return why, "attribution is under way; wait for its verdict"
        if evidence := evidence_of(state):
            statements = "; but ".join({each.role: each.statement for each in evidence}.values())
            return f"{statements}; the evidence conflicts, so nobody is accused", "pair each node with a third"
        if not (divergence := state.findings.first):
            return "no probe that differed is on record, so nobody is accused", "pair them again"

        found = attributions_of(state).first
        observed = [*unequal_causes(state, divergence), _repeatability(state, divergence)]
        why = "; ".join(filter(None, [*observed, describe_outcome(found) if found else "", "nobody is accused"]))
        if (vote := state.last(Voted)) and vote.abstained:
            why += f" (the trace did not vote: {vote.abstained})"
        action = _next_step(state, divergence)
        return f"{why}: {action}" if action == _TRACE else why, action

    def _accusation(self) -> Judgement | None:
        state, attributions = self._state, attributions_of(self._state)
        if not (state.findings.first and (culprit := culprit_of(state))):
            return None
        reason = f"The sides first differ at {state.findings.first}; {_explain_accusation(culprit)}"
        # In a sweep's pairing, nobody chose the reference for being healthy.
        is_the_trusted_node = culprit.role is Role.REFERENCE and not state.started.node_names
        reason += ", which does not accuse the suspect." if is_the_trusted_node else "."
        if not culprit.device and len(state.handshake.ranks[culprit.role]) > 1:
            reason += f" More than one {'rank' if culprit.hosts else 'host'} may have erred, or sent the wrong value."
        # Without checksums, a run folder does not show that the replay was right.
        if culprit.seen_once and all(replay.checksums for replay in state.findings.replays):
            reason += " It was seen once."
        for found in attributions.all:
            if found.is_under_way:
                reason += f" Attribution is under way for another device: {describe_progress(found)}."
            elif found is attributions.first and not culprit.attribution and (outcome := describe_outcome(found)):
                reason += f" {sentence(outcome)}"
        action = action_against(state, culprit)
        if not culprit.hosts:
            action = f"one of the {culprit.role}'s hosts errs; pair each alone to learn which"
        elif is_the_trusted_node:
            action = f"{action_against(state, culprit, 'the reference')}; pair the suspect with another node"
        return Judgement(Verdict.FAULTY, reason + self._later_failure(), action, culprit)


def _explain_accusation(culprit: Culprit) -> str:
    if not ((found := culprit.attribution) and found.operator):
        return culprit.evidence[0].statement
    ours, theirs = (error_rate(found, role, culprit.role) for role in (culprit.role, culprit.role.peer))
    where = f"the {culprit.role}" + ("" if culprit.core is None else f"'s core {culprit.core}")
    return (
        f"on equal inputs, {found.operator.name} was wrong in {ours.wrong:,} of {ours.runs:,} runs on {where}, "
        f"and in none of {theirs.runs:,} on the {culprit.role.peer}"
    )


def _repeatability(state: RunState, divergence: Divergence) -> str:
    if len(varied := state.findings.sides_that_varied) == 2:
        return "neither repeats itself, as when the job or its software is not deterministic"
    if varied:
        replay = next(each for each in state.findings.replays if each.unrepeated or each.flaky)
        observed = f"the {replay.role} did not repeat its step {replay.step}"
        if not (peer := peer_of(state, replay)):
            return f"{observed}, and the {replay.role.peer} was not replayed"
        observed += f" while the {peer.role} repeated its own {peer.times} of {peer.times} times"
        if not gave_the_peers_value(replay, peer):
            return f"{observed}, but its replays did not all give the {peer.role}'s value"
        if replay.flaky:
            return f"{observed}, but its reruns took another path or gave several results, as software does"
        if may_be_rounding(state, divergence):
            return f"{observed}, but the difference is as small and widespread as another kernel's rounding"
        if odd_result_of(state):
            doubt = state.workload.doubt_about_operators(divergence)
            return f"the odd result was on the {replay.role}, {state.hosts(replay.role)}: {observed}, but {doubt}"
        return observed

    replays = {replay.role: replay for replay in state.findings.replays if replay.step == divergence.mismatch.step}
    match [role for role, replay in replays.items() if replay.times]:
        case [_, _] if have_equal_causes(state, divergence):
            what = "fault" if state.workload.is_deterministic else "difference"
            return f"both repeat themselves, so the {what} is repeatable"
        case [_, _]:
            return "both repeat themselves"
        case [role]:
            return f"the {role} repeats itself, and {_lack_of_a_replay(state, role.peer)}"
    return _lack_of_a_replay(state, None)


def _lack_of_a_replay(state: RunState, role: Role | None) -> str:
    if failed := [replay for replay in state.findings.replays if replay.failure and role in (None, replay.role)]:
        return " and ".join(f"the {replay.role}'s rerun {replay.failure}" for replay in failed)
    if state.failure or not state.ended:
        return "no replay of it has finished"
    return f"{f'the {role}' if role else 'it'} was not replayed"


def _next_step(state: RunState, divergence: Divergence) -> str:
    varied = state.findings.sides_that_varied
    if not have_equal_causes(state, divergence):
        return "give both nodes the same seeds, data and software, then pair again"
    if not state.job.max_replays:
        return "pair again without --max-replays 0, to learn which is wrong"
    if found := attributions_of(state).first:
        if found.points_to_software:
            return "pair each node with a third" if state.workload.is_deterministic else _CHECK
        if sign_of_software(found):
            return "run that operator deterministically, or pair each node with a third"
        if sides_that_vary(found):
            return "pair again with a longer --attribution-budget"
        if found.differences and not state.last(Voted):
            return _TRACE
    if state.workload.is_deterministic:
        return "pair each node with a third" if len(varied) == 2 or state.last(Voted) else _TRACE
    if len(varied) == 1:
        return f"run `pairing check` on the {min(varied)}'s node, and pair the built-in job to test its hardware"
    return _CHECK if varied else "look for a setting or file that differs between the nodes, or pair each with a third"
