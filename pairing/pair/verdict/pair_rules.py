"""The verdict on a pair."""

from collections.abc import Iterator

from pairing.attribution.attributions import attributions_of
from pairing.attribution.in_words import describe_outcome, describe_progress
from pairing.builtin.job_workload import StateChecked
from pairing.errors import Failure
from pairing.pair.verdict.evidence import Voted, culprit_of, evidence_of
from pairing.pair.verdict.explanation import explain_accusation, explain_divergence
from pairing.probe.keys import Role
from pairing.store.events import Failed
from pairing.verdict.judgement import Judgement, Verdict, action_against
from pairing.verdict.rules import Rules, sentence
from pairing.verdict.warnings import RunWarning, advice_on_a_lone_crash, describe_side, shared_hardware


class PairRules(Rules):
    tests_hardware = True

    def judge(self) -> Judgement:
        action = "pair it with another node" if self._is_on_one_device else "soak it for longer to catch rarer faults"
        return (
            self._another_job()
            or self._accusation()
            or (None if evidence_of(self._state) else self._another_environment())
            or self._divergence()
            or self._flaw()
            or self._too_little_was_tested()
            or self._agreement(action)
        )

    def hosts(self, judgement: Judgement) -> str:
        state = self._state
        if culprit := judgement.culprit:
            return culprit.host or state.hosts(culprit.role)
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
        return explain_divergence(self._state)

    def _accusation(self) -> Judgement | None:
        state, attributions = self._state, attributions_of(self._state)
        if not (state.findings.first and (culprit := culprit_of(state))):
            return None
        reason = f"The sides first differ at {state.findings.first}; {explain_accusation(culprit)}"
        reason += ", which does not accuse the suspect." if culprit.role is Role.REFERENCE else "."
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
        elif culprit.role is Role.REFERENCE:
            action = f"{action_against(state, culprit, 'the reference')}; pair the suspect with another node"
        return Judgement(Verdict.FAULTY, reason + self._later_failure(), action, culprit)
